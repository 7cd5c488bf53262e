//! Serves the dashboard's static files, which are embedded in the binary.

use axum::response::{IntoResponse, Response};
use http::header;

/// Allows only same-origin scripts and styles, so client-supplied text cannot execute, and forbids framing.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

#[derive(rust_embed::Embed)]
#[folder = "dashboard"]
struct DashboardAssets;

/// Returns `None` if `path` is not a dashboard file.
pub fn serve_file(path: &str) -> Option<Response> {
    let file_name = if path == "/" { "index.html" } else { path.strip_prefix("/dashboard/")? };
    let media_type = match file_name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    Some((headers, DashboardAssets::get(file_name)?.data).into_response())
}
