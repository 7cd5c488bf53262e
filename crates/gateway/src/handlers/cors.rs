//! CORS for the origins in `cors_origins`, so that a page can call the gateway from a browser.

use http::header::{self, HeaderValue};
use http::{HeaderMap, Response, StatusCode};
use spendstop_upstream::body::Body;

use crate::settings::Settings;

pub fn find_allowed_origin(settings: &Settings, headers: &HeaderMap) -> Option<HeaderValue> {
    let origins = settings.server.cors_origins.as_ref()?;
    headers.get(header::ORIGIN).filter(|origin| origin.to_str().is_ok_and(|origin| origins.matches(origin))).cloned()
}

/// A preflight request has no key, so it is not authenticated.
pub fn build_preflight_response(request_headers: &HeaderMap) -> Response<Body> {
    let mut response = Response::new(Body::default());
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    if let Some(requested_headers) = request_headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, requested_headers.clone());
    }
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    response
}

/// The gateway uses no cookies, so `Access-Control-Allow-Credentials` is never sent.
pub fn write_cors_headers(origin: HeaderValue, headers: &mut HeaderMap) {
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    headers.append(header::VARY, HeaderValue::from_static("origin"));
}
