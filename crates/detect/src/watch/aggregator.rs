//! Aggregates the calls of one process between flushes to the histories.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use spendstop_core::money::Usd;
use spendstop_core::window::Millis;

use super::sketch::{Sketch, TemplateHashes};
use super::{DAY_MS, HOUR_MS, SLOT_MS, Subject};

/// The limit per key. The prompts of a key with a higher rate are sampled.
const MAX_PROMPTS_PER_BATCH: usize = 32;
/// Duplicates are not stored, so without this limit every prompt of a key that repeats itself would be sketched.
const MAX_SKETCHES_PER_BATCH: usize = 8 * MAX_PROMPTS_PER_BATCH;
/// A prompt reuses a template if one of this number of the key's preceding prompts also had it.
const RECENT_PROMPT_COUNT: usize = 4;

/// The outcome of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallStatus {
    Ok,
    Error,
    Timeout,
    /// The gateway refused the call. It counts only toward the request rate.
    Refused,
}

/// One completed call, or several identical calls.
#[derive(Clone, Copy, Debug)]
pub struct CallSample<'a> {
    /// Must be close to the current time, so use the end time of a long call.
    pub time: Millis,
    pub key: &'a Arc<str>,
    pub tenant: Option<&'a Arc<str>>,
    /// The number of calls. The following amounts are per call.
    pub call_count: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cost: Usd,
    pub latency_ms: u64,
    pub status: CallStatus,
    /// `None` for a key that runs batch jobs, which excludes it from both sweep detectors.
    pub prompt: Option<Sketch>,
}

/// Accumulates call samples into one batch per key.
#[derive(Debug, Default)]
pub struct SampleAggregator {
    batches_by_key: HashMap<Arc<str>, SampleBatch>,
    /// Retained across batches, because a low-rate key has only one prompt per batch.
    recent_prompts: HashMap<Arc<str>, RecentPrompts>,
    last_pruned_at: Millis,
}

/// The samples of one subject that one process collected since its last flush.
#[derive(Clone, Debug)]
pub struct SampleBatch {
    subject: Subject,
    tenant: Option<Arc<str>>,
    pub(super) last_call_at: Millis,
    pub(super) slots: SlotCounters,
    pub(super) prompts: Vec<PromptSample>,
    sketch_count: usize,
}

/// Usage counters by slot index, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct SlotCounters(pub Vec<(i64, UsageCounters)>);

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct UsageCounters {
    pub request_count: f64,
    pub success_count: f64,
    pub error_count: f64,
    pub timeout_count: f64,
    /// Token counts include only successful calls, because those of a failed call are upper bounds.
    pub input_tokens: f64,
    pub output_tokens: f64,
    pub spend_usd: f64,
    pub busy_ms: f64,
}

#[derive(Clone, Debug)]
pub(super) struct PromptSample {
    pub time: Millis,
    pub key: Arc<str>,
    pub sketch: Sketch,
    /// For each template hash, whether one of the key's recent prompts also had it.
    pub reuses_template: [bool; 2],
    pub input_tokens: f32,
    pub output_tokens: f32,
}

#[derive(Debug, Default)]
struct RecentPrompts {
    last_used_at: Millis,
    /// The prompt hash and the template hashes of each recent prompt, newest first.
    prompts: [(u32, TemplateHashes); RECENT_PROMPT_COUNT],
}

impl SampleAggregator {
    /// Returns whether a sketch of the next prompt of `key` would be used.
    pub fn needs_prompt(&self, key: &str) -> bool {
        self.batches_by_key.get(key).is_none_or(|batch| {
            batch.prompts.len() < MAX_PROMPTS_PER_BATCH && batch.sketch_count < MAX_SKETCHES_PER_BATCH
        })
    }

    pub fn add_sample(&mut self, sample: &CallSample) {
        let batch = match self.batches_by_key.get_mut(sample.key) {
            Some(batch) => batch,
            None => {
                let batch = SampleBatch {
                    tenant: sample.tenant.cloned(),
                    ..SampleBatch::new(Subject::Key(sample.key.clone()))
                };
                self.batches_by_key.entry(sample.key.clone()).or_insert(batch)
            }
        };
        batch.last_call_at = batch.last_call_at.max(sample.time);
        batch.sketch_count += usize::from(sample.prompt.is_some());
        batch.slots.add_to_slot(sample.time.div_euclid(SLOT_MS), &UsageCounters::from_sample(sample));
        if let Some(sketch) = sample.prompt.filter(|_| batch.prompts.len() < MAX_PROMPTS_PER_BATCH)
            && let Some(reuses_template) =
                self.recent_prompts.entry(sample.key.clone()).or_default().record_prompt(&sketch, sample.time)
        {
            let input_tokens = sample.input_tokens as f32;
            let output_tokens = sample.output_tokens as f32;
            let key = sample.key.clone();
            batch.prompts.push(PromptSample {
                time: sample.time,
                key,
                sketch,
                reuses_template,
                input_tokens,
                output_tokens,
            });
        }
    }

    /// Drains the batches of all keys, followed by merged batches for their tenants and the deployment.
    ///
    /// Keys come first, so that a new key is compared with peer histories that do not yet include its prompts.
    pub fn take_batches(&mut self) -> Vec<SampleBatch> {
        let mut batches: Vec<_> = self.batches_by_key.drain().map(|(_, batch)| batch).collect();
        batches.sort_unstable_by(|left, right| left.subject.cmp(&right.subject));
        let mut parent_batches = BTreeMap::new();
        for batch in &batches {
            for subject in batch.peer_subjects() {
                parent_batches
                    .entry(subject)
                    .or_insert_with_key(|subject| SampleBatch::new(subject.clone()))
                    .merge_batch(batch);
            }
        }
        batches.extend(parent_batches.into_values());
        if let Some(now) =
            batches.last().map(SampleBatch::last_call_at).filter(|now| now - self.last_pruned_at >= HOUR_MS)
        {
            self.recent_prompts.retain(|_, recent_prompts| now - recent_prompts.last_used_at < DAY_MS);
            self.last_pruned_at = now;
        }
        batches
    }
}

impl SampleBatch {
    fn new(subject: Subject) -> Self {
        Self {
            subject,
            tenant: None,
            last_call_at: Millis::MIN,
            slots: SlotCounters::default(),
            prompts: Vec::new(),
            sketch_count: 0,
        }
    }

    pub fn subject(&self) -> &Subject {
        &self.subject
    }

    pub fn last_call_at(&self) -> Millis {
        self.last_call_at
    }

    /// Iterates over the tenant and the deployment of a key subject, in that order.
    pub fn peer_subjects(&self) -> impl Iterator<Item = Subject> + use<> {
        let deployment = matches!(self.subject, Subject::Key(_)).then_some(Subject::Deployment);
        self.tenant.clone().map(Subject::Tenant).into_iter().chain(deployment)
    }

    fn merge_batch(&mut self, child_batch: &Self) {
        self.last_call_at = self.last_call_at.max(child_batch.last_call_at);
        child_batch.slots.0.iter().for_each(|(slot, counters)| self.slots.add_to_slot(*slot, counters));
        self.prompts.extend_from_slice(&child_batch.prompts);
    }
}

impl SlotCounters {
    pub fn add_to_slot(&mut self, slot: i64, counters: &UsageCounters) {
        match self.0.binary_search_by_key(&slot, |(slot, _)| *slot) {
            Ok(index) => self.0[index].1.add_counters(counters),
            Err(index) => {
                self.0.reserve_exact(1);
                self.0.insert(index, (slot, *counters));
            }
        }
    }
}

impl UsageCounters {
    fn from_sample(sample: &CallSample) -> Self {
        let request_count = sample.call_count as f64;
        let count_with_status = |status| if sample.status == status { request_count } else { 0.0 };
        let sent_count = request_count - count_with_status(CallStatus::Refused);
        Self {
            request_count,
            success_count: count_with_status(CallStatus::Ok),
            error_count: count_with_status(CallStatus::Error),
            timeout_count: count_with_status(CallStatus::Timeout),
            input_tokens: count_with_status(CallStatus::Ok) * sample.input_tokens as f64,
            output_tokens: count_with_status(CallStatus::Ok) * sample.output_tokens as f64,
            spend_usd: sent_count * sample.cost.to_float(),
            busy_ms: sent_count * sample.latency_ms as f64,
        }
    }

    pub fn add_counters(&mut self, other: &Self) {
        self.request_count += other.request_count;
        self.success_count += other.success_count;
        self.error_count += other.error_count;
        self.timeout_count += other.timeout_count;
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.spend_usd += other.spend_usd;
        self.busy_ms += other.busy_ms;
    }
}

impl RecentPrompts {
    /// Returns whether each template hash is reused, or `None` for a duplicate prompt, as in every step of an agent.
    fn record_prompt(&mut self, sketch: &Sketch, time: Millis) -> Option<[bool; 2]> {
        self.last_used_at = time;
        if self.prompts.iter().any(|(prompt_hash, _)| *prompt_hash == sketch.prompt_hash) {
            return None;
        }
        let templates = sketch.template_hashes();
        let is_reused = |index: usize| {
            self.prompts.iter().any(|(_, previous_templates)| {
                previous_templates[index].is_some() && previous_templates[index] == templates[index]
            })
        };
        let reuses_template = [is_reused(0), is_reused(1)];
        self.prompts.rotate_right(1);
        self.prompts[0] = (sketch.prompt_hash, templates);
        Some(reuses_template)
    }
}
