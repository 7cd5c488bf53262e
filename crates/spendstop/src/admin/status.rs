//! Handlers for the gateway's status, its metrics and database backups.

use std::io::Read;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use http::StatusCode;
use jiff::civil::Date;
use schemars::JsonSchema;
use serde::Serialize;
use spendstop_core::ledger::QuotaStatus;
use spendstop_core::limits::ScopeId;
use spendstop_core::money::Usd;
use spendstop_core::refusal::Guard;
use spendstop_detect::watch::Signal;
use spendstop_gateway::alerts::Alert;
use spendstop_gateway::telemetry::MetricsSnapshot;
use spendstop_upstream::Upstream;
use spendstop_upstream::body::{self, Body};
use tokio::sync::mpsc;

use super::controls::ControlState;
use super::error::{ApiError, HandlerResult};
use super::response::RawResponse;
use super::state::AdminState;

const BACKUP_CHUNK_BYTES: u64 = 1 << 20;

/// The status of the store, the upstreams and the nodes.
#[derive(Serialize, JsonSchema)]
pub struct StatusReport {
    version: &'static str,
    store: String,
    /// The store error that causes calls to be refused, if there is one.
    #[serde(rename = "store_fault")]
    store_error: Option<String>,
    /// Whether the deployment scope is frozen.
    #[serde(rename = "frozen")]
    is_frozen: bool,
    control: ControlState,
    #[schemars(with = "spendstop_core::window::DateSchema")]
    prices_date: Date,
    /// The current date in the configured time zone.
    #[schemars(with = "spendstop_core::window::DateSchema")]
    today: Date,
    policies: Vec<PolicyState>,
    /// The state of each upstream on this node.
    upstreams: Vec<UpstreamState>,
    /// The nodes that share the store.
    gateways: Vec<GatewayState>,
}

#[derive(Serialize, JsonSchema)]
struct PolicyState {
    name: Arc<str>,
    watch_mode: bool,
}

#[derive(Serialize, JsonSchema)]
struct UpstreamState {
    name: Arc<str>,
    kind: &'static str,
    #[serde(rename = "breaker_open")]
    is_breaker_open: bool,
    #[serde(rename = "in_flight")]
    in_flight_count: u64,
    concurrency: u64,
    #[serde(rename = "waiting")]
    queued_count: u64,
    #[serde(rename = "queue")]
    queue_capacity: u64,
}

#[derive(Serialize, JsonSchema)]
struct GatewayState {
    name: String,
    #[serde(rename = "same_settings")]
    has_same_settings: bool,
}

pub async fn get_status(State(admin): State<Arc<AdminState>>) -> Json<StatusReport> {
    let settings = admin.get_settings();
    let store = &admin.store;
    let nodes = store.list_nodes().await.unwrap_or_default().into_iter().filter(|node| !node.name.is_empty());
    let policies = settings
        .policies
        .values()
        .map(|policy| PolicyState { name: policy.name.clone(), watch_mode: policy.shadow_policy.is_some() });
    Json(StatusReport {
        version: env!("CARGO_PKG_VERSION"),
        store: store.display_name(),
        store_error: store.current_error().map(|error| error.to_string()),
        is_frozen: store
            .refuse_if_frozen([ScopeId::Deployment].into_iter())
            .is_err_and(|refusal| refusal.guard == Guard::Frozen),
        control: admin.get_control_state(&ScopeId::Deployment),
        prices_date: settings.prices.date,
        today: store.today(),
        policies: policies.collect(),
        upstreams: admin.get_gateway().iter().flat_map(|gateway| &gateway.upstreams).map(describe_upstream).collect(),
        gateways: nodes
            .map(|node| GatewayState { has_same_settings: node.settings_digest == settings.digest, name: node.name })
            .collect(),
    })
}

fn describe_upstream(upstream: &Arc<Upstream>) -> UpstreamState {
    let (in_flight_count, queued_count) = upstream.queue.get_load();
    UpstreamState {
        name: upstream.settings.name.clone(),
        kind: upstream.settings.kind.name(),
        is_breaker_open: upstream.is_breaker_open(),
        in_flight_count,
        concurrency: upstream.settings.concurrency,
        queued_count,
        queue_capacity: upstream.settings.queue_capacity,
    }
}

/// Returns the node-local metrics even if the store is unavailable.
pub async fn get_metrics(State(admin): State<Arc<AdminState>>) -> HandlerResult<RawResponse> {
    let gateway = admin.get_gateway().ok_or_else(|| ApiError::not_found("only a running gateway has metrics"))?;
    let mut metrics = gateway.telemetry().snapshot_metrics();
    let Json(status) = get_status(State(admin.clone())).await;
    add_status_gauges(&mut metrics, &status);
    add_upstream_gauges(&mut metrics, &status.upstreams);

    let tenant_scopes = gateway.settings.tenants.keys().map(|name| ScopeId::Tenant(name.as_str().into()));
    let scope_ids = admin.list_shared_scopes().into_iter().chain(tenant_scopes).collect();
    add_budget_gauges(&mut metrics, &admin.get_budget_statuses(scope_ids).await.unwrap_or_default());

    if let Ok(alerts) = Alert::list_open(&admin.store).await {
        let signals = Signal::ALL.map(Signal::name).into_iter().chain(["budget", "breach", "upper_bounds"]);
        let samples = signals
            .map(|signal| ([("signal", signal)], alerts.iter().filter(|alert| alert.signal == signal).count() as f64));
        metrics.add_gauge("alerts_open", "Open alerts", samples);
    }
    Ok(RawResponse {
        content_type: "text/plain; version=0.0.4; charset=utf-8",
        body: Bytes::from(metrics.encode_text()).into(),
    })
}

fn add_status_gauges(metrics: &mut MetricsSnapshot, status: &StatusReport) {
    metrics.add_gauge("store_up", "Whether the store is writable", [([], f64::from(status.store_error.is_none()))]);
    metrics.add_gauge("frozen", "Whether the deployment is frozen", [([], f64::from(status.is_frozen))]);
    metrics.add_gauge("buffered_bytes", "Bytes of large bodies in memory", [([], body::get_buffered_bytes() as f64)]);
    let mismatch_count = status.gateways.iter().filter(|gateway| !gateway.has_same_settings).count();
    metrics.add_gauge(
        "gateways_differing",
        "Nodes on this store with different settings",
        [([], mismatch_count as f64)],
    );
    let samples = status.policies.iter().map(|policy| ([("policy", &*policy.name)], f64::from(policy.watch_mode)));
    metrics.add_gauge("watch_mode", "Whether a policy is in watch mode and enforces no limits", samples);
}

fn add_upstream_gauges(metrics: &mut MetricsSnapshot, upstreams: &[UpstreamState]) {
    let mut add_gauge = |name, help, get_value: fn(&UpstreamState) -> u64| {
        let samples = upstreams.iter().map(|upstream| ([("upstream", &*upstream.name)], get_value(upstream) as f64));
        metrics.add_gauge(name, help, samples);
    };
    add_gauge("upstream_in_flight", "Calls that hold a concurrency permit", |upstream| upstream.in_flight_count);
    add_gauge("upstream_slots", "The upstream's `concurrency` setting", |upstream| upstream.concurrency);
    add_gauge("upstream_waiting", "Calls in the upstream's queue", |upstream| upstream.queued_count);
    add_gauge("upstream_breaker_open", "Whether the breaker is open", |upstream| upstream.is_breaker_open.into());
}

fn add_budget_gauges(metrics: &mut MetricsSnapshot, budgets: &[(ScopeId, QuotaStatus)]) {
    let mut add_gauge = |name, help, get_amount: fn(&QuotaStatus) -> u64| {
        let samples = budgets.iter().map(|(scope_id, status)| {
            let (scope_kind, scope_name) = scope_id.to_parts();
            let labels = [("scope", scope_kind), ("name", scope_name), ("window", status.quota.window.name())];
            (labels, Usd(get_amount(status)).to_float())
        });
        metrics.add_gauge(name, help, samples);
    };
    add_gauge("budget_limit_dollars", "Configured budget limit, including grants", |status| status.quota.limit);
    add_gauge("budget_spent_dollars", "Amount of a budget spent by all nodes", |status| status.spent);
    add_gauge("budget_held_dollars", "Amount of a budget held by all nodes", |status| status.held);
}

/// Streams a backup of the database. The temporary file in the data directory is unlinked once it is open.
pub async fn download_backup(State(admin): State<Arc<AdminState>>) -> HandlerResult<RawResponse> {
    let to_api_error = |error: std::io::Error| {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("cannot create the backup: {error}"))
    };
    let temp_dir = tempfile::Builder::new()
        .prefix(spendstop_store::BACKUP_DIRECTORY_PREFIX)
        .tempdir_in(&admin.get_settings().data_dir)
        .map_err(to_api_error)?;
    let backup_path = temp_dir.path().join(spendstop_store::BACKUP_FILE_NAME);
    admin.store.write_backup(backup_path.clone()).await?;
    let file = std::fs::File::open(backup_path).map_err(to_api_error)?;
    let (sender, receiver) = mpsc::channel(2);
    tokio::task::spawn_blocking(move || {
        let read_chunk = || {
            let mut chunk = Vec::new();
            match (&file).take(BACKUP_CHUNK_BYTES).read_to_end(&mut chunk) {
                Ok(0) => None,
                Ok(_) => Some(Ok(Bytes::from(chunk))),
                Err(error) => Some(Err(Guard::Store.refuse(error.to_string()))),
            }
        };
        std::iter::from_fn(read_chunk).try_for_each(|chunk| sender.blocking_send(chunk))
    });
    Ok(RawResponse { content_type: "application/vnd.sqlite3", body: Body::from_stream(Bytes::new(), receiver) })
}
