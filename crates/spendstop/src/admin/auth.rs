//! Token authentication for the admin listener.

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use http::{HeaderName, HeaderValue, Method, StatusCode, header};
use hyper::body::Body as _;
use spendstop_gateway::secret;
use spendstop_protocol::ApiFamily;
use spendstop_store::KeyHash;

use super::access::Tokens;
use super::dashboard;
use super::error::ApiError;

/// Requires the admin token even for `GET`, because a backup contains the key hashes and the fingerprint secret.
pub const BACKUP_PATH: &str = "/admin/backup";
const READ_ONLY_HEADER: HeaderName = HeaderName::from_static("x-spendstop-read-only");

#[derive(Clone, Copy)]
struct TokenHashes {
    admin: KeyHash,
    read_only: KeyHash,
}

/// Requires one of `tokens` on every route of `router`, and serves the dashboard's static files.
///
/// The static files contain no data, so they need no token. The page sends the token that the user enters.
pub fn require_tokens(router: Router, tokens: &Tokens) -> Router {
    let token_hashes =
        TokenHashes { admin: secret::hash_secret(&tokens.admin), read_only: secret::hash_secret(&tokens.read_only) };
    router.layer(middleware::from_fn_with_state(token_hashes, check_token))
}

async fn check_token(State(token_hashes): State<TokenHashes>, request: Request, next: Next) -> Response {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let has_body = !request.body().is_end_stream();
    let can_write = has_token(&request, token_hashes.admin);
    let can_read = has_token(&request, token_hashes.read_only);
    let mut response = match dashboard::serve_file(request.uri().path()).filter(|_| is_read) {
        Some(file_response) => file_response,
        None if can_write || (can_read && is_read && request.uri().path() != BACKUP_PATH) => next.run(request).await,
        None if can_read => {
            ApiError::new(StatusCode::FORBIDDEN, "the token is read-only; this operation requires the admin token")
                .into_response()
        }
        None => {
            ApiError::new(StatusCode::UNAUTHORIZED, "the admin API requires a token in `Authorization: Bearer TOKEN`")
                .into_response()
        }
    };
    // After a client error the request body may be unread, so the connection cannot be reused.
    if has_body && response.status().is_client_error() {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if can_read && !can_write {
        headers.insert(READ_ONLY_HEADER, HeaderValue::from_static("true"));
    }
    response
}

fn has_token(request: &Request, expected_hash: KeyHash) -> bool {
    ApiFamily::find_header_keys(request.headers()).any(|token| secret::hash_secret(token) == expected_hash)
}
