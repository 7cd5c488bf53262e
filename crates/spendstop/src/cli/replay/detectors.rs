//! Runs the anomaly detectors on the log's timestamps, as a single-node gateway runs them on the clock.

use std::cell::RefCell;
use std::vec;

use indexmap::{IndexMap, IndexSet};
use spendstop_core::window::Millis;
use spendstop_detect::watch::{
    AlertChange, CallSample, CallStatus, GRACE_PERIOD_MS, History, SLOT_MS, SampleAggregator, SampleBatch, Subject,
};

use super::alert::Alert;
use super::calls::CallGroup;
use super::timeline::Burst;

/// The interval at which aggregated samples are added to the histories.
const PERIOD_MS: Millis = 60_000;

/// A burst and the number of its calls that were admitted.
pub struct BurstResult {
    group: CallGroup,
    admitted_count: u64,
}

impl BurstResult {
    pub fn new(&Burst { group, start_ms, call_count, .. }: &Burst, admitted_count: u64) -> Self {
        Self {
            group: CallGroup { start_ms, call_count, caller: group.caller.clone(), user_scope: None, ..*group },
            admitted_count,
        }
    }
}

/// The detector state of every key and tenant, and of the deployment.
#[derive(Default)]
pub struct Detectors {
    aggregator: SampleAggregator,
    histories: IndexMap<Subject, RefCell<History>, foldhash::fast::RandomState>,
    /// Indexes into `histories` of those that have a slot to evaluate or an alert to close.
    pending_indexes: IndexSet<usize, foldhash::fast::RandomState>,
    period_end_ms: Option<Millis>,
    /// The last slot whose grace period has passed.
    last_evaluated_slot: i64,
    opened_alerts: Vec<Alert>,
}

impl Detectors {
    /// Records the burst, and returns the alerts that opened before it.
    pub fn record_burst(&mut self, &BurstResult { ref group, admitted_count }: &BurstResult) -> vec::Drain<'_, Alert> {
        if self.period_end_ms.is_none_or(|period_end_ms| group.start_ms >= period_end_ms) {
            self.advance_to(group.start_ms);
        }
        for (call_count, status) in
            [(admitted_count, group.status), (group.call_count - admitted_count, CallStatus::Refused)]
        {
            if call_count > 0 {
                self.aggregator.add_sample(&CallSample {
                    time: group.start_ms,
                    key: &group.caller.key,
                    tenant: group.caller.tenant.as_ref(),
                    call_count,
                    input_tokens: group.input_tokens,
                    output_tokens: group.output_tokens,
                    cost: group.cost.unwrap_or_default(),
                    latency_ms: group.latency_ms,
                    status,
                    prompt: group
                        .request
                        .prompt_sketch
                        .filter(|_| status != CallStatus::Refused && !group.caller.policy.batch),
                });
            }
        }
        self.opened_alerts.drain(..)
    }

    /// Evaluates the last slot, even if the log ends before the slot does, and returns the remaining alerts.
    pub fn finish(&mut self) -> vec::Drain<'_, Alert> {
        self.period_end_ms
            .into_iter()
            .for_each(|period_end_ms| self.advance_to(period_end_ms + SLOT_MS + GRACE_PERIOD_MS));
        self.opened_alerts.drain(..)
    }

    fn advance_to(&mut self, now_ms: Millis) {
        self.period_end_ms = Some((now_ms.div_euclid(PERIOD_MS) + 1) * PERIOD_MS);
        self.aggregator.take_batches().iter().for_each(|batch| self.ingest_batch(batch));
        let completed_slot = (now_ms - GRACE_PERIOD_MS).div_euclid(SLOT_MS);
        if completed_slot != self.last_evaluated_slot {
            self.last_evaluated_slot = completed_slot;
            self.pending_indexes.retain(|&history_index| {
                let (subject, history) = self.histories.get_index_mut(history_index).expect("no history is removed");
                self.opened_alerts.extend(extract_opened_alerts(subject, history.get_mut().evaluate_until(now_ms)));
                history.get_mut().next_evaluation_time().is_some()
            });
        }
        self.opened_alerts.sort_by_key(|alert| alert.finding.time);
    }

    fn ingest_batch(&mut self, batch: &SampleBatch) {
        let subject = batch.subject();
        let history_index = self.histories.get_index_of(subject);
        let history_index =
            history_index.unwrap_or_else(|| self.histories.insert_full(subject.clone(), RefCell::default()).0);
        let mut history = self.histories[history_index].borrow_mut();
        let peer_subjects = history.needs_peers(batch).then(|| batch.peer_subjects()).into_iter().flatten();
        let peer_guards: Vec<_> = peer_subjects.filter_map(|peer| Some(self.histories.get(&peer)?.borrow())).collect();
        let peer_histories: Vec<_> = peer_guards.iter().map(|guard| &**guard).collect();
        let changes = history.ingest_batch(batch, &peer_histories);
        self.opened_alerts.extend(extract_opened_alerts(subject, changes));
        self.pending_indexes.insert(history_index);
    }
}

fn extract_opened_alerts(subject: &Subject, changes: Vec<AlertChange>) -> impl Iterator<Item = Alert> {
    changes.into_iter().filter_map(|change| match change {
        AlertChange::Opened(finding) => Some(Alert { subject: subject.clone(), finding }),
        AlertChange::Closed(_) => None,
    })
}
