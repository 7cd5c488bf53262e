//! Prometheus metrics. Label values come only from the settings or the code, so clients cannot add series.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use foldhash::HashMap;
use parking_lot::RwLock;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use spendstop_detect::watch::CallStatus;
use spendstop_store::CallAttribution;

use super::Settlement;

const DURATION_BUCKETS_SECONDS: [f64; 12] = [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0];

type Labels = Vec<(&'static str, String)>;
type DollarCounter = Counter<f64, AtomicU64>;

/// This node's cumulative counters and histograms.
pub struct Metrics {
    calls: Family<Labels, Counter>,
    refusals: Family<Labels, Counter>,
    warnings: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    spend: Family<Labels, DollarCounter>,
    duration: Family<Labels, Histogram, fn() -> Histogram>,
    /// Caches the metric handles for each label set, because building labels costs more than recording a call.
    series_cache: RwLock<HashMap<SeriesKey, Series>>,
}

#[derive(PartialEq, Eq, Hash)]
struct SeriesKey {
    policy: Arc<str>,
    upstream: Option<Arc<str>>,
    model: Option<Arc<str>>,
    outcome: &'static str,
    is_exact: bool,
}

struct Series {
    calls: Counter,
    input_tokens: Counter,
    output_tokens: Counter,
    spend: DollarCounter,
    duration: Histogram,
}

/// The cumulative metrics, plus gauges that are sampled for one scrape.
pub struct MetricsSnapshot(Registry);

impl Default for Metrics {
    fn default() -> Self {
        Self {
            calls: Family::default(),
            refusals: Family::default(),
            warnings: Family::default(),
            tokens: Family::default(),
            spend: Family::default(),
            duration: Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS_SECONDS)),
            series_cache: RwLock::default(),
        }
    }
}

fn to_labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_owned())).into()
}

impl Metrics {
    pub(super) fn record_settlement(&self, settlement: &Settlement) {
        let CallAttribution { upstream, model, warning, .. } = settlement.attribution;
        let charge = settlement.charge;
        let policy = settlement.policy.map_or_else(Arc::default, |policy| policy.name.clone());
        if settlement.status == CallStatus::Refused {
            return self.record_refusal(&policy, settlement.outcome);
        }
        if let Some(guard) = warning {
            self.warnings.get_or_create(&to_labels([("policy", &policy), ("guard", guard)])).inc();
        }
        let series_key = SeriesKey {
            policy,
            upstream: upstream.clone(),
            model: model.clone(),
            outcome: settlement.outcome,
            is_exact: charge.is_exact,
        };
        let record_call = |series: &Series| {
            series.calls.inc();
            series.input_tokens.inc_by(charge.input_tokens);
            series.output_tokens.inc_by(charge.output_tokens);
            series.spend.inc_by(charge.cost.to_float());
            series.duration.observe((settlement.ended_at - settlement.started_at) as f64 / 1000.0);
        };
        let is_cached = self.series_cache.read().get(&series_key).map(record_call).is_some();
        if !is_cached {
            record_call(
                self.series_cache
                    .write()
                    .entry(series_key)
                    .or_insert_with_key(|series_key| self.create_series(series_key)),
            );
        }
    }

    pub fn record_refusal(&self, policy: &str, guard: &str) {
        self.refusals.get_or_create(&to_labels([("policy", policy), ("guard", guard)])).inc();
    }

    fn create_series(&self, series_key: &SeriesKey) -> Series {
        let SeriesKey { policy, upstream, model, outcome, is_exact } = series_key;
        let upstream = upstream.as_deref().unwrap_or_default();
        let model = model.as_deref().unwrap_or_default();
        let build_labels =
            |name, value| to_labels([("policy", policy), ("upstream", upstream), ("model", model), (name, value)]);
        Series {
            calls: self.calls.get_or_create_owned(&build_labels("outcome", outcome)),
            input_tokens: self.tokens.get_or_create_owned(&build_labels("direction", "input")),
            output_tokens: self.tokens.get_or_create_owned(&build_labels("direction", "output")),
            spend: self.spend.get_or_create_owned(&build_labels("exact", if *is_exact { "true" } else { "false" })),
            duration: self.duration.get_or_create_owned(&to_labels([("upstream", upstream)])),
        }
    }

    pub(super) fn take_snapshot(&self, dropped_spans: Counter) -> MetricsSnapshot {
        let mut registry = Registry::with_prefix("spendstop");
        registry.register("calls", "Admitted calls that have completed", self.calls.clone());
        registry.register("refusals", "Calls that a guard refused", self.refusals.clone());
        registry.register("warnings", "Calls that were served with a guard's warning", self.warnings.clone());
        registry.register("tokens", "Tokens charged", self.tokens.clone());
        registry.register("spend_dollars", "US dollars charged; where not exact, an upper bound", self.spend.clone());
        registry.register(
            "call_duration_seconds",
            "Time from a call's admission to its completion",
            self.duration.clone(),
        );
        registry.register("spans_dropped", "Spans that could not be exported", dropped_spans);
        MetricsSnapshot(registry)
    }
}

impl MetricsSnapshot {
    /// Adds a gauge with one series for each pair of labels and value in `samples`.
    pub fn add_gauge<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = ([(&'static str, &'a str); N], f64)>,
    ) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        samples.into_iter().for_each(|(pairs, value)| _ = family.get_or_create(&to_labels(pairs)).set(value));
        self.0.register(name, help, family);
    }

    /// Encodes the snapshot in the Prometheus text format.
    pub fn encode_text(&self) -> String {
        let mut text = String::new();
        _ = prometheus_client::encoding::prometheus_text::encode(&mut text, &self.0);
        text
    }
}
