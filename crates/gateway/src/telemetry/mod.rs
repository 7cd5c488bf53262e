//! Feeds each [`Settlement`] to the metrics, the trace exporter and the anomaly detectors.

mod metrics;
mod settlement;
mod traces;

use std::sync::Arc;

use parking_lot::Mutex;
use spendstop_core::lru::LruCache;
use spendstop_core::policy::{OnAlert, Policy};
use spendstop_detect::watch::{CallSample, SampleAggregator, SampleBatch, Sketch};
use spendstop_protocol::{Billing, ParsedRequest};

pub use self::metrics::{Metrics, MetricsSnapshot};
pub use self::settlement::Settlement;
pub use self::traces::{Span, SpanExporter};

/// A longer prompt is truncated to this size before it is sketched.
const MAX_SKETCH_INPUT_BYTES: usize = 16 << 10;
const MAX_ACTION_POLICIES: usize = 100_000;

pub struct Telemetry {
    usage_aggregator: Mutex<SampleAggregator>,
    /// By key: the name of its policy, if that has an `on_alert` action. A JWT identity has no key record to look up.
    action_policies: Mutex<LruCache<Arc<str>, Arc<str>>>,
    pub metrics: Metrics,
    pub traces: SpanExporter,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self {
            usage_aggregator: Mutex::default(),
            action_policies: Mutex::new(LruCache::new(MAX_ACTION_POLICIES)),
            metrics: Metrics::default(),
            traces: SpanExporter::default(),
        }
    }
}

impl Telemetry {
    /// Returns a sketch of the last user message, if the sweep detector needs another sample from `key`.
    pub fn sketch_prompt(&self, key: &str, policy: &Policy, request: &ParsedRequest) -> Option<Sketch> {
        if policy.batch || request.billing != Billing::LimitedOutput || !self.usage_aggregator.lock().needs_prompt(key)
        {
            return None;
        }
        request.last_user_text(MAX_SKETCH_INPUT_BYTES).map(|text| Sketch::from_prompt(&text, request.turn_count()))
    }

    pub fn record_settlement(&self, settlement: &Settlement, span: Option<Box<Span>>) {
        let key = &settlement.attribution.key;
        self.usage_aggregator.lock().add_sample(&CallSample {
            time: settlement.ended_at,
            key,
            tenant: settlement.attribution.tenant.as_ref(),
            call_count: 1,
            input_tokens: settlement.charge.input_tokens,
            output_tokens: settlement.charge.output_tokens,
            cost: settlement.charge.cost,
            latency_ms: (settlement.ended_at - settlement.started_at).max(0).unsigned_abs(),
            status: settlement.status,
            prompt: settlement.prompt_sketch,
        });
        if let Some(policy) = settlement.policy.filter(|policy| policy.on_alert != OnAlert::Alert) {
            self.action_policies.lock().insert(key.clone(), policy.name.clone());
        }
        self.metrics.record_settlement(settlement);
        if let Some(span) = span {
            self.traces.end_span(*span, settlement);
        }
    }

    pub fn snapshot_metrics(&self) -> MetricsSnapshot {
        self.metrics.take_snapshot(self.traces.dropped_spans.clone())
    }

    /// Returns the samples collected since the last call, for the anomaly detectors.
    pub fn take_sample_batches(&self) -> Vec<SampleBatch> {
        self.usage_aggregator.lock().take_batches()
    }

    pub fn get_action_policy(&self, key: &str) -> Option<Arc<str>> {
        self.action_policies.lock().get(key).cloned()
    }
}
