//! Runs a gateway in the test's own runtime. Time moves only when the test calls [`Fixture::advance_time`].

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use serde_json::{Value, json};
use spendstop_core::money::Usd;
use spendstop_core::window::{Millis, NEVER};
use spendstop_gateway::alerts::Alert;
use spendstop_gateway::secret::hash_secret;
use spendstop_gateway::settings::{ProviderSelection, Settings};
use spendstop_gateway::{Gateway, GatewayHandle, handlers, jobs};
use spendstop_store::{CallQuery, CallRecord, Key, Options, Store};
use spendstop_upstream::Upstream;
use spendstop_upstream::body::Body;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;

use crate::fake_upstream::{FakeUpstream, INPUT_TOKENS, OUTPUT_TOKENS, TEST_TIMEOUT};

pub const CHAT_PATH: &str = "/v1/chat/completions";
/// The cost of a call that ends in `respond_ok` or `finish`, at the prices of [`BASE_SETTINGS`].
pub const CALL_COST: Usd = Usd(INPUT_TOKENS * 1_000 + OUTPUT_TOKENS * 10_000);
/// One upstream, whose fake is [`Fixture::upstream`]`("primary")`. Further keys of its table can be appended.
pub const PRIMARY: &str = "[upstreams.primary]\nkind = 'openai'\nurl = 'http://primary/v1'\nmodels = ['*']\n";
pub const BACKUP: &str = "[upstreams.backup]\nkind = 'openai'\nurl = 'http://backup/v1'\nmodels = ['*']\n";

/// Ends inside the table of the policy `test`. A call with the default output limit holds a little over $0.01.
const BASE_SETTINGS: &str = "
data_dir = 'data'
[models.model]
input = 1
output = 10
context = 200000
[policies.test]
extends = 'agent'
output_tokens = 1000
min_output_tokens = 100
";
/// 2030-06-15 12:00 UTC.
const START_TIME_MS: Millis = 1_907_755_200_000;
/// Real time, after which the paused clock may skip ahead and trip [`TEST_TIMEOUT`].
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Fixture {
    pub handle: GatewayHandle,
    pub store: Arc<Store>,
    /// By the host of the upstream's URL.
    fake_upstreams: Mutex<HashMap<String, Arc<FakeUpstream>>>,
    clock_ms: Arc<AtomicI64>,
    pub directory: TempDir,
    _watchdog: mpsc::Sender<()>,
}

/// A request in flight. It makes progress whether or not the test awaits it.
pub struct PendingCall(JoinHandle<Response<Body>>);

pub struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Fixture {
    /// `policy` has further settings of the policy `test`, which the key `app` has. `tables` follows it in the file.
    pub async fn start(policy: &str, tables: &str) -> Self {
        Self::start_in(TempDir::new().unwrap(), policy, tables).await
    }

    pub async fn start_in(directory: TempDir, policy: &str, tables: &str) -> Self {
        // Tokio does not advance a paused clock by itself while a blocking task runs. Without this one, every wait for
        // the store's thread would look idle, and fire all pending timeouts.
        let (watchdog, watchdog_receiver) = mpsc::channel();
        tokio::task::spawn_blocking(move || _ = watchdog_receiver.recv_timeout(WATCHDOG_TIMEOUT));

        let settings = load_settings(&directory, policy, tables);
        let clock_ms = Arc::new(AtomicI64::new(START_TIME_MS));
        let store_clock_ms = clock_ms.clone();
        let options = Options {
            clock: Some(Arc::new(move || store_clock_ms.load(Ordering::SeqCst))),
            ..settings.to_store_options()
        };
        let store = Arc::new(Store::open(&settings.data_dir, options).await.unwrap());
        let gateway = Gateway::new(settings.clone(), store.clone(), TaskTracker::new()).unwrap();
        let handle = Arc::new(ArcSwap::from_pointee(gateway));
        let fixture =
            Self { handle, store, fake_upstreams: Mutex::default(), clock_ms, directory, _watchdog: watchdog };
        fixture.install_settings(settings);
        jobs::recover_calls(&fixture.handle.load());
        tokio::spawn(jobs::run_job_supervisor(fixture.handle.clone()));
        fixture.create_key("app", "test", None).await;
        fixture
    }

    pub fn reload(&self, policy: &str, tables: &str) {
        self.install_settings(load_settings(&self.directory, policy, tables));
    }

    fn install_settings(&self, settings: Arc<Settings>) {
        let mut gateway = self.handle.load().with_settings(settings).unwrap();
        for upstream in &mut gateway.upstreams {
            let connector = self.upstream(upstream.settings.url.host().unwrap()).create_connector();
            *upstream =
                Arc::new(Upstream::with_connector(upstream.settings.clone(), Some(upstream), connector).unwrap());
        }
        self.handle.store(Arc::new(gateway));
    }

    /// Returns the fake behind the upstream URL `http://HOST/`.
    pub fn upstream(&self, host: &str) -> Arc<FakeUpstream> {
        self.fake_upstreams.lock().entry(host.to_owned()).or_default().clone()
    }

    /// The key's secret is `ssk-NAME`.
    pub async fn create_key(&self, name: &str, policy: &str, tenant: Option<&str>) {
        let key = Key {
            name: name.into(),
            hash: hash_secret(&format!("ssk-{name}")),
            policy: policy.to_owned(),
            tenant: tenant.map(Into::into),
            created_at_ms: self.store.now(),
            expires_at_ms: None,
            revoked_at_ms: None,
        };
        self.save_key(key).await;
    }

    pub async fn save_key(&self, key: Key) {
        let replace_key = |record: &mut Option<Key>| spendstop_store::Result::Ok(record.replace(key.clone()));
        self.store.update_record(&key.name, NEVER, replace_key).await.unwrap();
    }

    pub fn start_request(&self, key: &str, path: &str, headers: &[(&str, &str)], body: Value) -> PendingCall {
        let mut request = Request::post(path).header("authorization", format!("Bearer ssk-{key}"));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let request = request.body(Full::new(Bytes::from(body.to_string()))).unwrap();
        PendingCall(tokio::spawn(handlers::handle_request(
            self.handle.load_full(),
            Ipv4Addr::LOCALHOST.into(),
            request,
        )))
    }

    /// Starts a chat completion whose prompt is the key's name. `overrides` replaces fields of its body.
    pub fn start_chat(&self, key: &str, overrides: Value) -> PendingCall {
        let mut body = json!({ "model": "model", "messages": [{ "role": "user", "content": key }] });
        body.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        self.start_request(key, CHAT_PATH, &[], body)
    }

    /// Sends a plain chat completion with the key `app`, and waits for its response.
    pub async fn send_chat(&self) -> TestResponse {
        self.start_chat("app", json!({})).read_response().await
    }

    /// Lets every task run until it waits for the clock or for the test.
    pub async fn run_until_idle(&self) {
        // Each round lets a call pass one durable write, and the longest chain of writes is shorter than this.
        for _ in 0..8 {
            for _ in 0..50 {
                tokio::task::yield_now().await;
            }
            self.store.flush().await.unwrap();
        }
    }

    pub async fn advance_time(&self, duration: Duration) {
        self.run_until_idle().await;
        self.clock_ms.fetch_add(duration.as_millis() as Millis, Ordering::SeqCst);
        tokio::time::advance(duration).await;
        self.run_until_idle().await;
    }

    /// Returns the call log, oldest first.
    pub async fn list_calls(&self) -> Vec<CallRecord> {
        self.run_until_idle().await;
        self.store.list_calls(CallQuery::default()).await.unwrap().calls
    }

    pub async fn list_outcomes(&self) -> Vec<String> {
        self.list_calls().await.into_iter().map(|call| call.result.outcome.into_owned()).collect()
    }

    /// The sum of the call log, which includes the holds of calls in flight.
    pub async fn get_total_cost(&self) -> Usd {
        Usd(self.list_calls().await.iter().map(|call| call.result.charge.cost.0).sum())
    }

    pub async fn list_alert_signals(&self) -> Vec<String> {
        self.run_until_idle().await;
        Alert::list_open(&self.store).await.unwrap().into_iter().map(|alert| alert.signal).collect()
    }

    /// Sums the series of one metric.
    pub async fn get_metric(&self, name: &str) -> f64 {
        self.run_until_idle().await;
        let text = self.handle.load().telemetry().snapshot_metrics().encode_text();
        let series = text.lines().filter(|line| line.starts_with(&format!("{name}{{")));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

fn load_settings(directory: &TempDir, policy: &str, tables: &str) -> Arc<Settings> {
    let path = directory.path().join("spendstop.toml");
    std::fs::write(&path, format!("{BASE_SETTINGS}{policy}\n{tables}")).unwrap();
    Arc::new(Settings::load(Some(&path), ProviderSelection::WithApiKey).unwrap())
}

impl PendingCall {
    /// Whether the response's head has been returned.
    pub fn has_response(&self) -> bool {
        self.0.is_finished()
    }

    /// Drops the request's future, as the listener does when a client disconnects.
    pub fn disconnect(self) {
        self.0.abort();
    }

    pub async fn read_head(self) -> Response<Body> {
        tokio::time::timeout(TEST_TIMEOUT, self.0).await.expect("the gateway did not respond").unwrap()
    }

    pub async fn read_response(self) -> TestResponse {
        TestResponse::read_body(self.read_head().await).await
    }
}

impl TestResponse {
    pub async fn read_body(response: Response<Body>) -> Self {
        let (head, body) = response.into_parts();
        let body = tokio::time::timeout(TEST_TIMEOUT, body.collect()).await.expect("the body did not end").unwrap();
        Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body: String::from_utf8_lossy(&body.to_bytes()).into_owned(),
        }
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn get_status_and_guard(&self) -> (u16, Option<&str>) {
        (self.status, self.get_header("x-spendstop-guard"))
    }
}
