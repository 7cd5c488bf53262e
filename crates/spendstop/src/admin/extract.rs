//! Request extractors that reject invalid input with an [`ApiError`].

use aide::OperationInput;
use aide::generate::GenContext;
use aide::openapi::{Operation, ReferenceOr};
use aide::operation::{ParamLocation, add_parameters, parameters_from_schema};
use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use bytes::Bytes;
use http::request::Parts;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::error::{ApiError, HandlerResult};

const MAX_REJECTION_CHARS: usize = 400;

/// A JSON request body. `Content-Type` is ignored, and an empty body is parsed as `{}`.
pub struct JsonBody<T>(pub T);

/// The parsed query string.
pub struct QueryParams<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> HandlerResult<Self> {
        parse_json(&read_body(request, state).await?).map(Self)
    }
}

pub async fn read_body(request: Request, state: &(impl Send + Sync)) -> HandlerResult<Bytes> {
    Bytes::from_request(request, state)
        .await
        .map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))
}

/// Parses an empty `body` as `{}`.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> HandlerResult<T> {
    Json::from_bytes(if body.is_empty() { b"{}" } else { body })
        .map(|Json(value)| value)
        .map_err(|rejection| convert_rejection(&rejection.body_text()))
}

impl<T: JsonSchema> OperationInput for JsonBody<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        Json::<T>::operation_input(context, operation);
        if let Some(ReferenceOr::Item(body)) = &mut operation.request_body {
            body.required = false;
            body.description = Some("An empty body is equivalent to `{}`.".to_owned());
        }
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for QueryParams<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> HandlerResult<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(query)| Self(query))
            .map_err(|rejection| convert_rejection(&rejection.body_text()))
    }
}

impl<T: JsonSchema> OperationInput for QueryParams<T> {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        // An inline schema keeps `T`, which nothing references, out of `components.schemas`.
        let schema = T::json_schema(&mut context.schema);
        let parameters = parameters_from_schema(context, schema, ParamLocation::Query);
        add_parameters(context, operation, parameters);
    }
}

/// Strips axum's generic prefix from `rejection_text`, and truncates the remainder, which may echo the input.
fn convert_rejection(rejection_text: &str) -> ApiError {
    let cause = rejection_text.split_once(": ").map_or(rejection_text, |(_, cause)| cause);
    ApiError::bad_request(cause.chars().take(MAX_REJECTION_CHARS).collect::<String>())
}
