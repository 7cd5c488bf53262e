//! The HTTP edge of the gateway: routes a request to its handler, and builds the response.
//!
//! Only the listed routes are served. Proxying an unknown route would bypass the ceiling.

mod call;
mod cors;
mod handoff;
mod key_info;
mod plans;
mod respond;
mod runs;

use std::net::IpAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use percent_encoding::percent_decode_str;
use serde_json::json;
use spendstop_core::refusal::{Guard, Refusal, quote_name};
use spendstop_protocol::{ApiFamily, ClientKind, RouteMatch, normalize_request_uri};
use spendstop_upstream::body::Body;

use self::respond::{Annotations, HandlerResult};
use crate::guards::BodyLimit;
use crate::guards::plan::MAX_PLAN_BYTES;
use crate::pipeline::caller::Caller;
use crate::pipeline::runs::{identify_run, join_run_of_key};
use crate::request_body::{self, RequestBody};
use crate::state::Gateway;

const MAX_RUN_REQUEST_BYTES: usize = 32 << 10;

/// A route that requires a key.
enum Route {
    Provider(RouteMatch),
    Read(ReadRoute),
    Write(WriteRoute),
}

/// One of the gateway's own routes that has no body. Its refusals are not logged.
enum ReadRoute {
    KeyInfo,
    ListModels,
    GetModel(String),
    GetRun(String),
    StopRun(String),
}

/// One of the gateway's own routes that has a body.
enum WriteRoute {
    OpenRun,
    MintKey,
    ValidatePlan(String),
    Handoff,
}

/// Serves one request from the client at `peer`.
pub async fn handle_request(gateway: Arc<Gateway>, peer: IpAddr, request: Request<impl RequestBody>) -> Response<Body> {
    let (mut head, mut body) = request.into_parts();
    let origin = cors::find_allowed_origin(&gateway.settings, &head.headers);
    let mut response = if origin.is_some() && head.method == Method::OPTIONS {
        cors::build_preflight_response(&head.headers)
    } else if let Some(route) = find_route(&head).or_else(|| find_normalized_route(&mut head)) {
        handle_authenticated_route(&gateway, peer, route, &head, &mut body).await
    } else {
        handle_public_route(&gateway, &head)
    };
    if !response.status().is_success() && !Box::pin(request_body::discard_body(&mut body)).await {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    if let Some(origin) = origin {
        cors::write_cors_headers(origin, response.headers_mut());
    }
    response
}

fn find_route(head: &Parts) -> Option<Route> {
    if let Some(route_match) = RouteMatch::find(&head.method, &head.uri, &head.headers) {
        return Some(Route::Provider(route_match));
    }
    let decode_segment = |segment: &str| percent_decode_str(segment).decode_utf8_lossy().into_owned();
    let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
    Some(match (method, &head.uri.path().splitn(4, '/').collect::<Vec<_>>()[1..]) {
        ("GET", ["v1" | "v1beta", "models"]) => Route::Read(ReadRoute::ListModels),
        ("GET", ["v1" | "v1beta", "models", model]) if !model.is_empty() => {
            Route::Read(ReadRoute::GetModel(decode_segment(model)))
        }
        ("GET", ["spendstop", "me"]) => Route::Read(ReadRoute::KeyInfo),
        ("GET", ["spendstop", "runs", run]) => Route::Read(ReadRoute::GetRun(decode_segment(run))),
        ("DELETE", ["spendstop", "runs", run]) => Route::Read(ReadRoute::StopRun(decode_segment(run))),
        ("POST", ["spendstop", "runs"]) => Route::Write(WriteRoute::OpenRun),
        ("POST", ["spendstop", "keys"]) => Route::Write(WriteRoute::MintKey),
        ("POST", ["spendstop", "plans", plan]) => Route::Write(WriteRoute::ValidatePlan(decode_segment(plan))),
        ("POST", ["spendstop", "handoff"]) => Route::Write(WriteRoute::Handoff),
        _ => return None,
    })
}

/// Finds the route of a client whose base URL has a missing or repeated version, or extra slashes. If there is one,
/// `head.uri` is replaced with the normalized URI.
///
/// That URI never starts with `/spendstop`, so a reverse proxy's rules for those paths cannot be bypassed.
fn find_normalized_route(head: &mut Parts) -> Option<Route> {
    let normalized_uri = normalize_request_uri(&head.method, &head.uri)?;
    let original_uri = std::mem::replace(&mut head.uri, normalized_uri);
    let route = find_route(head);
    if route.is_none() {
        head.uri = original_uri;
    }
    route
}

async fn handle_authenticated_route(
    gateway: &Arc<Gateway>,
    peer: IpAddr,
    route: Route,
    head: &Parts,
    body: &mut impl RequestBody,
) -> Response<Body> {
    let api_family = match &route {
        Route::Provider(route_match) => route_match.api.route().api_family,
        _ => ApiFamily::from_request(head.uri.path(), &head.headers),
    };
    let mut caller = match gateway.authenticator().authenticate(head, peer).await {
        Ok(identity) => Caller::new(gateway, identity, &head.headers, api_family),
        Err(refusal) => {
            gateway.telemetry().metrics.record_refusal("", refusal.guard.name());
            return respond::build_client_refusal(ClientKind::from_headers(&head.headers), api_family, &refusal, &[]);
        }
    };
    match route {
        Route::Provider(route_match) => Box::pin(call::handle_call(&mut caller, route_match, body)).await,
        Route::Read(route) => {
            let result = Box::pin(handle_read_route(&mut caller, route)).await;
            result.unwrap_or_else(|refusal| respond::build_refusal(api_family, &refusal))
        }
        Route::Write(route) => {
            let mut annotations = Annotations::default();
            match Box::pin(handle_write_route(&mut caller, route, body, &mut annotations)).await {
                Ok(response) => response,
                Err(refusal) => Box::pin(respond::reject_call(&mut caller, refusal.into(), &annotations)).await,
            }
        }
    }
}

async fn handle_read_route(caller: &mut Caller<'_>, route: ReadRoute) -> HandlerResult {
    // A run's key must still be able to read its run after the run has ended.
    if !matches!(route, ReadRoute::GetRun(_) | ReadRoute::StopRun(_)) {
        join_run_of_key(caller).await?;
        caller.check_run_active()?;
    }
    match route {
        ReadRoute::KeyInfo => key_info::describe_key(caller).await,
        ReadRoute::ListModels => Ok(key_info::list_models(caller)),
        ReadRoute::GetModel(name) => key_info::get_model(caller, &name),
        ReadRoute::GetRun(name) => runs::get_run(caller, &name).await,
        ReadRoute::StopRun(name) => runs::stop_run(caller, &name).await,
    }
}

async fn handle_write_route(
    caller: &mut Caller<'_>,
    route: WriteRoute,
    body: &mut impl RequestBody,
    annotations: &mut Annotations,
) -> HandlerResult {
    let body_permit = caller.admit_body()?;
    caller.identify_user(None)?;
    identify_run(caller).await?;
    let limit = BodyLimit::from_policy(caller.policy());
    let limit = match route {
        WriteRoute::OpenRun | WriteRoute::MintKey => {
            limit.restrict_to(MAX_RUN_REQUEST_BYTES, "a request for a run or a key")
        }
        WriteRoute::ValidatePlan(_) => limit.restrict_to(MAX_PLAN_BYTES, "a plan"),
        WriteRoute::Handoff => limit,
    };
    let body = request_body::read_body(caller.blocking_queue(), caller.headers, body, limit).await?;
    if let WriteRoute::OpenRun | WriteRoute::MintKey = route {
        // These bodies are small, and `generate_run_id` applies the checks below.
        drop(body_permit);
    } else {
        let gateway = caller.gateway;
        caller.check_run_active()?;
        gateway.shared.rate_limiter.check_write(
            &caller.identity.rate_limit_key(),
            caller.policy(),
            gateway.store.now(),
        )?;
    }
    match route {
        WriteRoute::OpenRun => runs::open_run(caller, &body).await,
        WriteRoute::MintKey => runs::mint_key(caller, &body).await,
        WriteRoute::ValidatePlan(name) => {
            plans::validate_plan(caller, &name, &body, &mut annotations.plan_report).await
        }
        WriteRoute::Handoff => handoff::build_handoff(caller, body).await,
    }
}

fn handle_public_route(gateway: &Gateway, head: &Parts) -> Response<Body> {
    let path = head.uri.path();
    let is_read = matches!(head.method, Method::GET | Method::HEAD);
    let refusal = match path {
        "/healthz" if is_read => None,
        "/readyz" if is_read => gateway.store.current_error().map(Refusal::from),
        _ => Some(Guard::Route.refuse(format!(
            "This gateway does not serve {}. It serves only routes whose cost it can bound.",
            quote_name(&format!("{} {path}", head.method)),
        ))),
    };
    let Some(refusal) = refusal else { return respond::build_json_response(&json!({ "status": "ok" })) };
    let mut response = respond::build_refusal(ApiFamily::from_request(path, &head.headers), &refusal);
    // Clients that try a WebSocket first fall back to plain HTTP at once on 426, and retry on other statuses.
    if head.headers.get(header::UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
    {
        *response.status_mut() = StatusCode::UPGRADE_REQUIRED;
    }
    response
}
