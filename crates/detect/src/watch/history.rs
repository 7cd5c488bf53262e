//! The persistent detector state of one subject, and the order in which its detectors run.

use std::{fmt, mem};

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

use super::aggregator::{SampleBatch, SlotCounters, UsageCounters};
use super::distributed_sweep::DistributedSweepDetector;
use super::failures::FailureRateDetector;
use super::finding::{AlertChange, Finding, Signal};
use super::rules::{CONCURRENCY_CONFIG, INPUT_TOKENS_CONFIG, OUTPUT_TOKENS_CONFIG, REQUESTS_CONFIG, SPEND_CONFIG};
use super::slow_spend::SlowSpendDetector;
use super::surge::{HISTORY_STEPS, SurgeDetector};
use super::sweep::SweepDetector;
use super::{GRACE_PERIOD_MS, HOUR_MS, SLOT_MS, Subject};

/// The first byte of a stored history. Increment it on any change to a stored type or to prompt hashing.
const FORMAT_VERSION: u8 = 1;
/// The mean size of fewer calls is too noisy, so slots are accumulated until they contain this number of calls.
const MIN_CALLS_PER_SIZE_SAMPLE: f64 = 20.0;

/// The state of all detectors for one subject. Postcard stores its fields, and those of nested types, by position.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// The slots to which other nodes may still add samples.
    pending_slots: SlotCounters,
    /// The first slot that has not been evaluated.
    next_slot: Option<i64>,
    last_used_at: Millis,
    requests: SurgeDetector,
    concurrency: SurgeDetector,
    spend: SurgeDetector,
    slow_spend: SlowSpendDetector,
    pending_size_sample: UsageCounters,
    input_tokens: SurgeDetector,
    output_tokens: SurgeDetector,
    failures: FailureRateDetector,
    sweep: Option<Box<SweepDetector>>,
    /// Empty except in the history of the deployment.
    distributed_sweep: DistributedSweepDetector,
    /// Whether an alert has been reported as open, indexed by [`Signal`].
    open_alerts: [bool; Signal::ALL.len()],
}

/// The stored bytes are corrupt or have another format version. The caller should start a new history.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HistoryDecodeError;

impl History {
    /// Adds `batch`, evaluates the completed slots, and returns the resulting alert changes.
    ///
    /// `peers` are the histories of [`SampleBatch::peer_subjects`], in order. They are used only if
    /// [`Self::needs_peers`] is true.
    pub fn ingest_batch(&mut self, batch: &SampleBatch, peers: &[&Self]) -> Vec<AlertChange> {
        for (slot, counters) in &batch.slots.0 {
            self.pending_slots.add_to_slot(self.next_slot.map_or(*slot, |next_slot| next_slot.max(*slot)), counters);
        }
        let mut changes = self.evaluate_until(batch.last_call_at);
        for prompt in &batch.prompts {
            let sweep = self.sweep.get_or_insert_with(|| Box::new(SweepDetector::new(prompt.time)));
            let Some(new_word_count) = sweep.add_prompt(prompt) else { continue };
            // The prompt distribution of a tenant or the deployment shifts with its mix of active keys, so it is
            // only used as a peer baseline.
            let finding = match batch.subject() {
                Subject::Key(_) => sweep.evaluate_window(peers.iter().filter_map(|peer| peer.sweep.as_deref())),
                Subject::Tenant(_) => None,
                Subject::Deployment => self.distributed_sweep.add_prompt(prompt, new_word_count, sweep),
            };
            if let Some(finding) = finding {
                // A second sweep replaces the alert of the first, so that its keys are also reported.
                changes.extend(
                    mem::take(&mut self.open_alerts[Signal::Sweep as usize])
                        .then_some(AlertChange::Closed(Signal::Sweep)),
                );
                self.update_alerts([Some(finding)], &mut changes);
            }
        }
        if !batch.prompts.is_empty() {
            self.update_alerts([], &mut changes);
        }
        changes
    }

    /// Moves the history back to `now` if it was updated while the clock was ahead, and keeps its baselines. Otherwise
    /// no slot would be evaluated until the clock reached that time again.
    pub fn rewind_if_ahead(&mut self, now: Millis) {
        let current_slot = now.div_euclid(SLOT_MS);
        // Another node may have read the clock slightly later than this one.
        let max_slot = current_slot + 1;
        self.pending_slots.0.retain(|(slot, _)| *slot <= max_slot);
        if self.next_slot.is_none_or(|next_slot| next_slot <= max_slot) {
            return;
        }
        self.next_slot = Some(current_slot);
        self.last_used_at = self.last_used_at.min(now);
        for detector in [
            &mut self.requests,
            &mut self.concurrency,
            &mut self.spend,
            &mut self.input_tokens,
            &mut self.output_tokens,
        ] {
            detector.rewind_to(now);
        }
        self.slow_spend.rewind_to(now);
        self.failures.rewind_to(now);
        self.sweep.iter_mut().for_each(|sweep| sweep.rewind_to(now));
        self.distributed_sweep.rewind_to(now);
    }

    /// Returns whether `batch` has prompts of a key that has no baseline of its own yet.
    pub fn needs_peers(&self, batch: &SampleBatch) -> bool {
        let is_warm = self.sweep.as_ref().is_some_and(|sweep| sweep.is_warm());
        !is_warm && !batch.prompts.is_empty() && batch.peer_subjects().next().is_some()
    }

    /// Returns when to call [`Self::evaluate_until`] if no batch arrives first, or `None` if no slot is pending and no
    /// alert is open.
    pub fn next_evaluation_time(&self) -> Option<Millis> {
        let slot = if self.open_alerts.contains(&true) { self.next_slot } else { None };
        slot.or(self.pending_slots.0.first().map(|(slot, _)| *slot)).map(|slot| (slot + 1) * SLOT_MS + GRACE_PERIOD_MS)
    }

    /// Evaluates the slots that are complete at `now`, which also closes the alerts of an idle subject.
    pub fn evaluate_until(&mut self, now: Millis) -> Vec<AlertChange> {
        let mut changes = Vec::new();
        let end_slot = (now - GRACE_PERIOD_MS).div_euclid(SLOT_MS);
        while let Some(&(slot, counters)) = self.pending_slots.0.first().filter(|(slot, _)| *slot < end_slot) {
            self.pending_slots.0.remove(0);
            self.evaluate_idle_slots(slot, &mut changes);
            self.evaluate_slot(slot, &counters, &mut changes);
        }
        self.evaluate_idle_slots(end_slot, &mut changes);
        changes
    }

    pub fn open_signals(&self) -> impl Iterator<Item = Signal> {
        Signal::ALL.into_iter().filter(|&signal| self.open_alerts[signal as usize])
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_vec(&(FORMAT_VERSION, self)).expect("every field of a history is serializable")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, HistoryDecodeError> {
        postcard::from_bytes(bytes.strip_prefix(&[FORMAT_VERSION]).ok_or(HistoryDecodeError)?)
            .map_err(|_| HistoryDecodeError)
    }

    /// Evaluates the empty slots before `end_slot`. Only the first `HISTORY_STEPS` and the last can change any state.
    fn evaluate_idle_slots(&mut self, end_slot: i64, changes: &mut Vec<AlertChange>) {
        let first_slot = *self.next_slot.get_or_insert(end_slot);
        let first_skipped_slot = first_slot + HISTORY_STEPS as i64;
        for slot in (first_slot..end_slot.min(first_skipped_slot))
            .chain((end_slot > first_skipped_slot).then_some(end_slot - 1))
        {
            self.evaluate_slot(slot, &UsageCounters::default(), changes);
        }
    }

    fn evaluate_slot(&mut self, slot: i64, counters: &UsageCounters, changes: &mut Vec<AlertChange>) {
        let time = (slot + 1) * SLOT_MS;
        self.next_slot = Some(slot + 1);
        if counters.request_count > 0.0 {
            self.last_used_at = time;
        } else if time - self.last_used_at >= HOUR_MS {
            // These detectors advance only on calls, so an idle subject's alerts would otherwise stay open.
            self.input_tokens.close_alert();
            self.output_tokens.close_alert();
            self.failures.close_alert();
        }
        self.sweep.iter_mut().for_each(|sweep| sweep.close_if_idle(time));
        self.distributed_sweep.remove_expired(time);
        self.pending_size_sample.add_counters(counters);
        let size_sample = (self.pending_size_sample.success_count >= MIN_CALLS_PER_SIZE_SAMPLE)
            .then(|| mem::take(&mut self.pending_size_sample));
        let get_rate_factor = |unit_ms: Millis| unit_ms as f64 / SLOT_MS as f64;
        let findings = [
            self.requests.process_step(&REQUESTS_CONFIG, counters.request_count * get_rate_factor(60_000), time),
            self.concurrency.process_step(&CONCURRENCY_CONFIG, counters.busy_ms * get_rate_factor(1), time),
            self.spend.process_step(&SPEND_CONFIG, counters.spend_usd * get_rate_factor(HOUR_MS), time),
            self.slow_spend.process_slot(counters.spend_usd as f32, time),
            size_sample.and_then(|sample| {
                self.input_tokens.process_step(&INPUT_TOKENS_CONFIG, sample.input_tokens / sample.success_count, time)
            }),
            size_sample.and_then(|sample| {
                self.output_tokens.process_step(
                    &OUTPUT_TOKENS_CONFIG,
                    sample.output_tokens / sample.success_count,
                    time,
                )
            }),
            self.failures.process_slot(counters, time),
        ];
        self.update_alerts(findings, changes);
    }

    /// Merges the states of the detectors into one alert per signal.
    fn update_alerts<const N: usize>(&mut self, findings: [Option<Finding>; N], changes: &mut Vec<AlertChange>) {
        for finding in findings.into_iter().flatten() {
            if !mem::replace(&mut self.open_alerts[finding.signal as usize], true) {
                changes.push(AlertChange::Opened(finding));
            }
        }
        for signal in Signal::ALL {
            if self.open_alerts[signal as usize] && !self.is_signal_active(signal) {
                self.open_alerts[signal as usize] = false;
                changes.push(AlertChange::Closed(signal));
            }
        }
    }

    fn is_signal_active(&self, signal: Signal) -> bool {
        match signal {
            Signal::Requests => self.requests.is_open(),
            Signal::InputTokens => self.input_tokens.is_open(),
            Signal::OutputTokens => self.output_tokens.is_open(),
            Signal::Concurrency => self.concurrency.is_open(),
            Signal::Spend => self.spend.is_open() || self.slow_spend.is_open(),
            Signal::Errors => self.failures.is_open(),
            Signal::Sweep => {
                self.sweep.as_ref().is_some_and(|sweep| sweep.is_open()) || self.distributed_sweep.is_open()
            }
        }
    }
}

impl fmt::Display for HistoryDecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the stored history is corrupt or has an unsupported format version")
    }
}

impl std::error::Error for HistoryDecodeError {}
