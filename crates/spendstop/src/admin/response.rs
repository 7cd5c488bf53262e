//! Success responses other than `200 OK` with JSON.

use aide::OperationOutput;
use aide::generate::GenContext;
use aide::openapi::{self, MediaType, Operation};
use axum::Json;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use schemars::JsonSchema;
use serde::Serialize;
use spendstop_upstream::body::Body;

type DocumentedResponses = Vec<(Option<openapi::StatusCode>, openapi::Response)>;

/// A `201 Created` response with a JSON body.
pub struct Created<T>(pub T);

/// A `200 OK` response whose body is not JSON.
pub struct RawResponse {
    pub content_type: &'static str,
    pub body: Body,
}

impl<T: Serialize> IntoResponse for Created<T> {
    fn into_response(self) -> Response {
        (StatusCode::CREATED, Json(self.0)).into_response()
    }
}

impl<T: JsonSchema> OperationOutput for Created<T> {
    type Inner = T;

    fn inferred_responses(context: &mut GenContext, operation: &mut Operation) -> DocumentedResponses {
        let response = Json::<T>::operation_response(context, operation);
        response.map(|response| (Some(openapi::StatusCode::Code(201)), response)).into_iter().collect()
    }
}

impl IntoResponse for RawResponse {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, self.content_type)], axum::body::Body::new(self.body)).into_response()
    }
}

impl OperationOutput for RawResponse {
    type Inner = ();

    fn inferred_responses(_: &mut GenContext, _: &mut Operation) -> DocumentedResponses {
        let response = openapi::Response {
            description: "The file contents.".to_owned(),
            content: [("*/*".to_owned(), MediaType::default())].into(),
            ..openapi::Response::default()
        };
        vec![(Some(openapi::StatusCode::Code(200)), response)]
    }
}
