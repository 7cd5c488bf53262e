//! An upstream whose responses the test controls. It speaks real HTTP/1 over an in-memory pipe.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use spendstop_upstream::Connector;
use spendstop_upstream::body::{Body, BodyChunk};
use tokio::sync::{mpsc, oneshot};

/// Fails a test that would otherwise wait forever. It elapses only after the fixture's watchdog has expired.
pub const TEST_TIMEOUT: Duration = Duration::from_hours(24 * 365);
/// The usage that [`UpstreamCall::respond_ok`] reports.
pub const INPUT_TOKENS: u64 = 10;
pub const OUTPUT_TOKENS: u64 = 5;

/// The fake has no token counting, and [`FakeUpstream::request_count`] excludes these requests.
const COUNT_PATHS: [&str; 2] = ["/v1/responses/input_tokens", "/v1/messages/count_tokens"];

type Handler = Box<dyn FnMut(UpstreamCall) + Send>;

pub struct FakeUpstream {
    state: Arc<Mutex<State>>,
    calls: tokio::sync::Mutex<mpsc::UnboundedReceiver<UpstreamCall>>,
}

struct State {
    request_count: usize,
    /// If unset, requests wait for [`FakeUpstream::receive_call`].
    handler: Option<Handler>,
    call_sender: mpsc::UnboundedSender<UpstreamCall>,
}

/// A request that has reached the upstream. Dropping it closes the connection with no response.
pub struct UpstreamCall {
    pub path: String,
    pub body: Value,
    responder: oneshot::Sender<Response<Body>>,
}

/// The open body of a streamed response. Dropping it ends the stream.
pub struct EventStream(mpsc::Sender<BodyChunk>);

impl Default for FakeUpstream {
    fn default() -> Self {
        let (call_sender, calls) = mpsc::unbounded_channel();
        Self {
            state: Arc::new(Mutex::new(State { request_count: 0, handler: None, call_sender })),
            calls: calls.into(),
        }
    }
}

impl FakeUpstream {
    pub fn create_connector(&self) -> Connector {
        let state = self.state.clone();
        Connector::InProcess(Arc::new(move |stream| {
            let state = state.clone();
            let service = service_fn(move |request| dispatch_request(state.clone(), request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }))
    }

    /// Passes every later request to `handler`.
    pub fn set_handler(&self, handler: impl FnMut(UpstreamCall) + Send + 'static) {
        self.state.lock().handler = Some(Box::new(handler));
    }

    pub async fn receive_call(&self) -> UpstreamCall {
        let mut calls = self.calls.lock().await;
        tokio::time::timeout(TEST_TIMEOUT, calls.recv()).await.expect("no request reached the upstream").unwrap()
    }

    pub fn request_count(&self) -> usize {
        self.state.lock().request_count
    }
}

async fn dispatch_request(
    state: Arc<Mutex<State>>,
    request: Request<Incoming>,
) -> Result<Response<Body>, oneshot::error::RecvError> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    let (responder, response) = oneshot::channel();
    let call = UpstreamCall {
        path: head.uri.path().to_owned(),
        body: serde_json::from_slice(&body).unwrap_or_default(),
        responder,
    };
    if COUNT_PATHS.contains(&call.path.as_str()) {
        call.respond_error(404);
    } else {
        let mut state = state.lock();
        state.request_count += 1;
        match &mut state.handler {
            Some(handler) => handler(call),
            None => _ = state.call_sender.send(call),
        }
    }
    response.await
}

impl UpstreamCall {
    pub fn respond(self, status: u16, headers: &[(&'static str, &str)], body: impl ToString) {
        let mut response = Response::builder().status(status).header(header::CONTENT_TYPE, "application/json");
        for (name, value) in headers {
            response = response.header(HeaderName::from_static(name), *value);
        }
        _ = self.responder.send(response.body(Bytes::from(body.to_string()).into()).unwrap());
    }

    /// Responds with a chat completion.
    pub fn respond_ok(self) {
        let choice =
            json!({ "index": 0, "message": { "role": "assistant", "content": "Hello" }, "finish_reason": "stop" });
        self.respond(200, &[], json!({ "id": "chat-1", "choices": [choice], "usage": build_usage() }));
    }

    pub fn respond_error(self, status: u16) {
        self.respond(status, &[], json!({ "error": { "message": "scripted failure" } }));
    }

    /// Sends the head of a stream of server-sent events.
    pub fn start_stream(self) -> EventStream {
        let (sender, receiver) = mpsc::channel(10_000);
        let response = Response::builder().header(header::CONTENT_TYPE, "text/event-stream");
        _ = self.responder.send(response.body(Body::from_stream(Bytes::new(), receiver)).unwrap());
        EventStream(sender)
    }
}

impl EventStream {
    pub fn send_raw(&self, text: impl Into<String>) {
        _ = self.0.try_send(Ok(text.into().into()));
    }

    pub fn send_event(&self, data: Value) {
        self.send_raw(format!("data: {data}\n\n"));
    }

    /// Sends one chat completion chunk.
    pub fn send_text(&self, text: &str) {
        self.send_event(json!({ "id": "chat-1", "choices": [{ "index": 0, "delta": { "content": text } }] }));
    }

    /// Ends a chat completion normally, with its usage.
    pub fn finish(self) {
        self.send_event(json!({ "id": "chat-1", "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop" }] }));
        self.send_event(json!({ "id": "chat-1", "choices": [], "usage": build_usage() }));
        self.send_raw("data: [DONE]\n\n");
    }
}

fn build_usage() -> Value {
    json!({ "prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS })
}
