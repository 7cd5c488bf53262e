//! Detects when an HTTP/2 connection has no active requests, even if the peer stops reading.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::service::{Service, service_fn};
use tokio_util::task::TaskTracker;

/// Every refusal is smaller than this, so only an authenticated client can keep a connection open by not reading.
const SMALL_RESPONSE_BYTES: u64 = 16 << 10;
/// The time allowed to flush buffered data on a connection that has sent only small responses.
const SMALL_FLUSH_GRACE_PERIOD: Duration = Duration::from_secs(1);
const LARGE_FLUSH_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Counts the active requests of one connection.
#[derive(Clone, Default)]
pub struct ActivityTracker {
    active_requests: TaskTracker,
    has_sent_large_response: Arc<AtomicBool>,
}

impl ActivityTracker {
    /// Tracks each request of `service` until its response is ready or, if large or streamed, until its body is dropped.
    pub fn wrap_service<S, B>(
        &self,
        service: S,
    ) -> impl Service<
        Request<Incoming>,
        Response = Response<impl Body<Data = B::Data, Error = B::Error> + Send + use<S, B>>,
        Error = Infallible,
        Future: Send + 'static,
    > + use<S, B>
    where
        S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send + 'static>,
        B: Body + Send + 'static,
    {
        let activity = self.clone();
        service_fn(move |request| {
            let request_token = activity.active_requests.token();
            let has_sent_large_response = activity.has_sent_large_response.clone();
            let response_future = service.call(request);
            async move {
                let response = response_future.await?;
                let body_size = response.body().size_hint().exact();
                has_sent_large_response.fetch_or(body_size > Some(SMALL_RESPONSE_BYTES), Ordering::Relaxed);
                let request_token =
                    body_size.is_none_or(|body_size| body_size > SMALL_RESPONSE_BYTES).then_some(request_token);
                // The closure exists only to tie the lifetime of `request_token` to the body.
                Ok(response.map(|body| body.map_err(move |error| (&request_token, error).1)))
            }
        })
    }

    /// Waits until no request is active and the flush grace period has elapsed.
    pub async fn wait_until_idle(&self) {
        self.active_requests.close();
        loop {
            self.active_requests.wait().await;
            let has_sent_large_response = self.has_sent_large_response.load(Ordering::Relaxed);
            let grace_period =
                if has_sent_large_response { LARGE_FLUSH_GRACE_PERIOD } else { SMALL_FLUSH_GRACE_PERIOD };
            tokio::time::sleep(grace_period).await;
            if self.active_requests.is_empty() {
                return;
            }
        }
    }
}
