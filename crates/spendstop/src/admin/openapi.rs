//! Configures `aide`, which derives the OpenAPI document from the types of the handlers.
//!
//! `aide` collects schemas in a thread-local context while routes are defined. The functions here therefore take
//! `define_routes` as a callback, and configure that context before calling it.

use aide::axum::ApiRouter;
use aide::generate::{self, GenContext};
use aide::openapi::{OpenApi, Operation, SecurityScheme};
use aide::operation::{ParamLocation, add_parameters, parameters_from_schema};
use aide::transform::TransformOpenApi;
use aide::util::iter_operations_mut;
use axum::Router;
use schemars::generate::SchemaSettings;
use schemars::json_schema;

use super::error::ApiError;

const SECURITY_SCHEME_NAME: &str = "token";

/// Skips the response schemas, which would slow the start of every CLI command.
pub fn build_router_without_document<S>(define_routes: fn() -> ApiRouter<S>) -> Router<S> {
    generate::infer_responses(false);
    let router = define_routes().into();
    generate::reset_context();
    router
}

/// Builds the OpenAPI document for the routes that `define_routes` returns.
pub fn build_document<S: Clone + Send + Sync + 'static>(define_routes: fn() -> ApiRouter<S>) -> OpenApi {
    // OpenAPI 3.1 uses JSON Schema 2020-12, but `aide` defaults to draft 7.
    let schema_settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    generate::in_context(|context| context.schema = schema_settings.into_generator());
    let mut document = OpenApi::default();
    _ = define_routes().finish_api_with(&mut document, add_document_metadata);
    for (path, path_item) in document.paths.iter_mut().flat_map(|paths| &mut paths.paths) {
        for (method, operation) in path_item.as_item_mut().into_iter().flat_map(iter_operations_mut) {
            operation.operation_id = Some(format_operation_id(method, path));
            generate::in_context(|context| add_path_parameters(context, operation, path));
        }
    }
    document
}

fn add_document_metadata(document: TransformOpenApi<'_>) -> TransformOpenApi<'_> {
    let bearer_scheme = SecurityScheme::Http {
        scheme: "bearer".to_owned(),
        bearer_format: None,
        description: None,
        extensions: Default::default(),
    };
    document
        .title("spendstop admin API")
        .version(env!("CARGO_PKG_VERSION"))
        .security_scheme(SECURITY_SCHEME_NAME, bearer_scheme)
        .security_requirement(SECURITY_SCHEME_NAME)
        .default_response::<ApiError>()
}

/// For example, `GET /admin/keys/{name}` has the ID `get_keys_name`. Generated clients use it as a method name.
fn format_operation_id(method: &str, path: &str) -> String {
    let segments =
        path.split(|character: char| !character.is_alphanumeric()).filter(|segment| !matches!(*segment, "" | "admin"));
    [method].into_iter().chain(segments).collect::<Vec<_>>().join("_")
}

/// Declares each `{name}` in `path`. `aide` cannot infer a parameter's name from a `Path<String>` extractor.
fn add_path_parameters(context: &mut GenContext, operation: &mut Operation, path: &str) {
    for name in path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')) {
        let schema = json_schema!({ "properties": { name: { "type": "string" } }, "required": [name] });
        let parameters = parameters_from_schema(context, schema, ParamLocation::Path);
        add_parameters(context, operation, parameters);
    }
}
