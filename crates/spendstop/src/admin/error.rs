//! The error type of the admin API, and its JSON representation.

use aide::OperationOutput;
use aide::generate::GenContext;
use aide::openapi::{self, Operation};
use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use schemars::JsonSchema;
use serde::Serialize;
use spendstop_store::StoreError;

pub type HandlerResult<T> = Result<T, ApiError>;

/// An error response with the body `{"error": {"message": ...}}`.
pub struct ApiError {
    status: StatusCode,
    message: String,
}

/// The request failed. `error.message` describes the cause.
#[derive(Serialize, JsonSchema)]
struct ErrorResponse {
    error: ErrorDetail,
}

#[derive(Serialize, JsonSchema)]
struct ErrorDetail {
    message: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::new(StatusCode::CONFLICT, message)
    }
}

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Invalid(message) => Self::bad_request(message),
            _ => Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("the store is unavailable: {error}")),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(ErrorResponse { error: ErrorDetail { message: self.message } })).into_response()
    }
}

impl OperationOutput for ApiError {
    type Inner = ();

    fn operation_response(context: &mut GenContext, operation: &mut Operation) -> Option<openapi::Response> {
        Json::<ErrorResponse>::operation_response(context, operation)
    }
}

/// Converts the errors that axum generates, which are empty or plain text, to the JSON format of [`ApiError`].
pub async fn convert_errors_to_json(response: Response) -> Response {
    let status = response.status();
    let is_json =
        response.headers().get(header::CONTENT_TYPE).is_some_and(|content_type| content_type == "application/json");
    match status {
        StatusCode::METHOD_NOT_ALLOWED => ApiError::new(status, "method not allowed for this route").into_response(),
        StatusCode::BAD_REQUEST if !is_json => ApiError::bad_request("the path is not UTF-8").into_response(),
        _ => response,
    }
}
