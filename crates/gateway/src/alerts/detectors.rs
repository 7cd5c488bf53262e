//! Merges this node's call samples into the anomaly detectors' histories, which all nodes share.
//!
//! A history is updated by compare-and-swap, so exactly one node opens each alert.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use spendstop_core::limits::ScopeId;
use spendstop_core::window::{DAY_MS, Millis};
use spendstop_detect::watch::{AlertChange, History, SLOT_MS, SampleBatch, Signal, Subject};
use spendstop_store::{Document, Record, Result, ScanQuery};
use tokio_util::sync::CancellationToken;

use super::Alert;
use crate::state::{Gateway, GatewayHandle};

/// The history of a subject that is inactive for this long expires.
const HISTORY_TTL_MS: Millis = 35 * DAY_MS;
const MIN_FLUSH_INTERVAL_MS: Millis = 30_000;
/// The flush interval grows with the subject count, so that history writes do not delay holds.
const FLUSH_INTERVAL_PER_SUBJECT_MS: Millis = 50;
const MAX_CONCURRENT_UPDATES: usize = 16;
const EVALUATION_BATCH_SIZE: usize = 5_000;
/// An evaluation that is further ahead than this was scheduled while the clock was wrong, so it is due.
const MAX_EVALUATION_DELAY_MS: Millis = 6 * SLOT_MS;

/// The encoding version of [`DetectorState`]. Postcard stores its fields and `Signal` variants by position.
const FORMAT_VERSION: u8 = 1;

#[derive(Default, Deserialize, Serialize)]
struct DetectorState {
    /// A serialized [`History`], which has a separately versioned format.
    history: Vec<u8>,
    /// The signal and ID of each open alert.
    open_alerts: Vec<(Signal, String)>,
    policy_name: Option<Arc<str>>,
}

/// Schedules the evaluation of a subject that may make no more calls. The record ID is `TIMESTAMP/SUBJECT`.
#[derive(Deserialize, Serialize)]
struct PendingEvaluation;

impl Record for DetectorState {
    const KIND: &'static str = "history";

    fn encode(&self) -> Vec<u8> {
        postcard::to_vec(&(FORMAT_VERSION, self)).expect("`DetectorState` is serializable")
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[FORMAT_VERSION])?).ok()
    }
}

impl Document for PendingEvaluation {
    const KIND: &'static str = "due";
}

/// The effects of one history update.
#[derive(Default)]
struct EvaluationResult {
    opened_alerts: Vec<(Signal, Alert)>,
    closed_alert_ids: Vec<String>,
    policy_name: Option<Arc<str>>,
    next_evaluation_at: Option<Millis>,
}

/// Flushes samples periodically until `cancellation` is cancelled.
///
/// A flush in progress is not cancelled, because it holds the only copy of the samples that it took.
pub async fn run_detector_loop(gateway_handle: GatewayHandle, cancellation: CancellationToken) {
    let mut subject_count = 0;
    loop {
        // Flush just after each slot ends, because other nodes wait only a limited time for this node's samples.
        let next_slot_delay_ms = SLOT_MS - gateway_handle.load().store.now().rem_euclid(SLOT_MS) + 1_000;
        let delay_ms =
            MIN_FLUSH_INTERVAL_MS.max(subject_count as Millis * FLUSH_INTERVAL_PER_SUBJECT_MS).min(next_slot_delay_ms);
        if cancellation
            .run_until_cancelled(tokio::time::sleep(Duration::from_millis(delay_ms.unsigned_abs())))
            .await
            .is_none()
        {
            return;
        }
        let gateway = gateway_handle.load_full();
        subject_count = flush_sample_batches(&gateway).await;
        _ = evaluate_idle_subjects(&gateway).await;
    }
}

/// Merges the buffered samples, and returns the subject count. Samples stay buffered while the store is unavailable.
pub async fn flush_sample_batches(gateway: &Gateway) -> usize {
    let batches =
        if gateway.store.current_error().is_none() { gateway.telemetry().take_sample_batches() } else { Vec::new() };
    let key_batch_count = batches.partition_point(|batch| matches!(batch.subject(), Subject::Key(_)));
    for batch_group in [&batches[..key_batch_count], &batches[key_batch_count..]] {
        let merge_or_log = async |batch| {
            if let Err(error) = merge_batch(gateway, batch).await {
                tracing::warn!(%error, "cannot update a baseline");
            }
        };
        stream::iter(batch_group).for_each_concurrent(MAX_CONCURRENT_UPDATES, merge_or_log).await;
    }
    batches.len()
}

/// Merges `batch` into its subject's history. Peer histories are loaded only if the first attempt needs them.
async fn merge_batch(gateway: &Gateway, batch: &SampleBatch) -> Result<()> {
    let mut peer_histories = None::<Vec<History>>;
    loop {
        let mut needs_peers = false;
        let ingest_batch = |history: &mut History| {
            needs_peers = peer_histories.is_none() && history.needs_peers(batch);
            (!needs_peers).then(|| history.ingest_batch(batch, &peer_histories.iter().flatten().collect::<Vec<_>>()))
        };
        update_history(gateway, batch.subject(), ingest_batch).await?;
        if !needs_peers {
            return Ok(());
        }
        let peer_states = gateway
            .store
            .get_records::<DetectorState>(batch.peer_subjects().map(|peer| peer.to_id()).collect())
            .await?;
        peer_histories =
            Some(peer_states.iter().flatten().filter_map(|state| History::from_bytes(&state.history).ok()).collect());
    }
}

async fn evaluate_idle_subjects(gateway: &Gateway) -> Result<()> {
    let store = &gateway.store;
    let now = gateway.store.now();
    let mut due_evaluations = store
        .scan_records::<PendingEvaluation>(ScanQuery { limit: EVALUATION_BATCH_SIZE, ..ScanQuery::default() })
        .await?;
    let future_ids = format_evaluation_id(now, "")..format_evaluation_id(now + MAX_EVALUATION_DELAY_MS, "");
    due_evaluations.retain(|(id, _)| !future_ids.contains(id));
    let evaluate_subject = async |(id, _): &(String, PendingEvaluation)| {
        if let Some(subject) = id.split_once('/').and_then(|(_, subject)| Subject::from_id(subject)) {
            update_history(gateway, &subject, |history| Some(history.evaluate_until(now))).await?;
        }
        store.delete_record::<PendingEvaluation>(id).await
    };
    stream::iter(&due_evaluations)
        .for_each_concurrent(MAX_CONCURRENT_UPDATES, async |evaluation| _ = evaluate_subject(evaluation).await)
        .await;
    Ok(())
}

fn format_evaluation_id(timestamp_ms: Millis, subject_id: &str) -> String {
    format!("{timestamp_ms:011x}/{subject_id}")
}

/// Applies `update` to the history of `subject`, and opens and closes the resulting alerts.
/// If `update` returns `None`, nothing is written.
async fn update_history(
    gateway: &Gateway,
    subject: &Subject,
    mut update: impl FnMut(&mut History) -> Option<Vec<AlertChange>>,
) -> Result<()> {
    let store = &gateway.store;
    let subject_id = subject.to_id();
    let now = gateway.store.now();
    let scope = match subject.clone() {
        Subject::Key(name) => ScopeId::Key(name),
        Subject::Tenant(name) => ScopeId::Tenant(name),
        Subject::Deployment => ScopeId::Deployment,
    };
    let update_state = |stored_state: &mut Option<DetectorState>| {
        let mut history =
            stored_state.as_ref().and_then(|state| History::from_bytes(&state.history).ok()).unwrap_or_default();
        let previous_evaluation_at = history.next_evaluation_time();
        history.rewind_if_ahead(store.now());
        let Some(changes) = update(&mut history) else { return Result::Ok(EvaluationResult::default()) };
        let state = stored_state.get_or_insert_default();
        if let Subject::Key(key) = subject {
            state.policy_name = gateway.telemetry().get_action_policy(key).or(state.policy_name.take());
        }
        let next_evaluation_at =
            history.next_evaluation_time().filter(|&evaluation_at| Some(evaluation_at) != previous_evaluation_at);
        Ok(EvaluationResult { next_evaluation_at, ..state.apply_changes(&history, changes, &scope, now) })
    };
    let EvaluationResult { opened_alerts, closed_alert_ids, policy_name, next_evaluation_at } =
        store.update_record(&subject_id, now + HISTORY_TTL_MS, update_state).await?;
    if let Some(evaluation_at) = next_evaluation_at {
        store.put_record(format_evaluation_id(evaluation_at, &subject_id), &PendingEvaluation, now + HISTORY_TTL_MS);
    }
    for (signal, mut alert) in opened_alerts {
        let subject_key = if let ScopeId::Key(key) = &scope { Some((key.clone(), policy_name.clone())) } else { None };
        let sweep_keys =
            alert.keys.clone().into_iter().map(|key| (key.clone(), gateway.telemetry().get_action_policy(&key)));
        // An error-rate alert triggers no action, because the client rarely causes upstream errors.
        for (key, policy_name) in subject_key.into_iter().chain(sweep_keys).filter(|_| signal != Signal::Errors) {
            alert.apply_policy_action(&key, policy_name.as_deref(), gateway).await?;
        }
        alert.open(gateway).await?;
    }
    for alert_id in closed_alert_ids {
        Alert::close(&alert_id, &gateway.settings, store).await?;
    }
    Ok(())
}

impl DetectorState {
    fn apply_changes(
        &mut self,
        history: &History,
        changes: Vec<AlertChange>,
        scope: &ScopeId,
        now: Millis,
    ) -> EvaluationResult {
        let mut result = EvaluationResult { policy_name: self.policy_name.clone(), ..EvaluationResult::default() };
        let mut close_alerts = |open_alerts: &mut Vec<(Signal, String)>, should_close: &dyn Fn(Signal) -> bool| {
            result
                .closed_alert_ids
                .extend(open_alerts.extract_if(.., |(signal, _)| should_close(*signal)).map(|(_, id)| id));
        };
        for change in changes {
            match change {
                AlertChange::Closed(signal) => {
                    close_alerts(&mut self.open_alerts, &|open_signal| open_signal == signal)
                }
                AlertChange::Opened(finding) => {
                    let base_alert = Alert::new(finding.signal.name(), scope, now, finding.message);
                    self.open_alerts.push((finding.signal, base_alert.id.clone()));
                    let alert = Alert {
                        observed_value: finding.observed,
                        baseline_value: finding.baseline,
                        reasons: finding.reasons,
                        keys: finding.keys,
                        ..base_alert
                    };
                    result.opened_alerts.push((finding.signal, alert));
                }
            }
        }
        // An undecodable history restarts empty, so it would never report these alerts as closed.
        close_alerts(&mut self.open_alerts, &|signal| !history.open_signals().any(|open_signal| open_signal == signal));
        self.history = history.to_bytes();
        result
    }
}
