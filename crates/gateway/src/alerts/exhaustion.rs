//! Tracks which budgets are refusing calls.
//!
//! A budget can refuse every call with much of it unspent, because each call needs its whole hold. The spent ratio
//! therefore cannot show exhaustion, so the latest refusal is stored and compared with the ledger. An admitted call
//! writes nothing.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spendstop_core::amounts::Resource;
use spendstop_core::ledger::QuotaStatus;
use spendstop_core::limits::{Limits, Quota, Scope, ScopeId, UNLIMITED};
use spendstop_core::money::Usd;
use spendstop_core::refusal::{InsufficientBudget, Refusal};
use spendstop_core::window::{Millis, NEVER, Window, to_timestamp};
use spendstop_store::{Document, Result, ScanQuery, Store};

use super::Alert;
use super::budgets::{self, SPENT_PERCENT};
use crate::settings::Settings;
use crate::state::raised_alerts::BudgetAlertKey;
use crate::state::{Gateway, GatewayHandle};

/// A budget that alternately refuses large calls and admits small ones raises one alert in this interval.
const MIN_ALERT_INTERVAL_MS: Millis = 3_600_000;
const RECOVERY_POLL_INTERVAL: Duration = Duration::from_secs(5);
const SCAN_PAGE_SIZE: usize = 1_000;

/// The latest refusal by one budget. Its ID is `KIND/NAME/WINDOW`, and its amounts are in nano-dollars.
#[derive(Clone, Copy, Deserialize, Serialize)]
struct BudgetRefusal {
    limit: u64,
    spent: u64,
    required: u64,
    /// The number of calls that the window had admitted.
    admitted_count: u64,
    window_end: Millis,
    alerted_at: Option<Millis>,
}

impl Document for BudgetRefusal {
    const KIND: &'static str = "budget_refusal";
}

/// The open alert of a budget that refuses calls although it is not spent. It has the ID of its [`BudgetRefusal`].
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct RefusalAlert {
    alert_id: String,
    limit: u64,
}

impl Document for RefusalAlert {
    const KIND: &'static str = "budget_refusal_alert";
}

fn format_record_id(scope: &ScopeId, window: Window) -> String {
    let (kind, name) = scope.to_parts();
    format!("{kind}/{name}/{}", window.name())
}

fn parse_record_id(record_id: &str) -> Option<(ScopeId, Window)> {
    let (scope, window) = record_id.rsplit_once('/')?;
    let (kind, name) = scope.split_once('/')?;
    ScopeId::from_parts(kind, name).zip(Window::from_name(window))
}

/// Returns the status of `budget`, and the number of calls that its window has admitted.
async fn read_window_usage(store: &Store, scope: &ScopeId, budget: Quota) -> Result<(QuotaStatus, u64)> {
    let quotas = vec![budget, Quota { resource: Resource::Requests, limit: UNLIMITED, ..budget }];
    let scopes = [Scope { id: scope.clone(), limits: Arc::new(Limits { quotas, ..Limits::default() }) }];
    let statuses = store.get_quota_statuses(scopes.into()).await?;
    Ok((statuses[0], statuses[1].spent + statuses[1].held))
}

/// Returns, for each of `budgets`, whether it has refused a call and has not since reset, been raised, been corrected
/// by enough to pay for that call, or admitted a paid call.
pub async fn find_exhausted_budgets(store: &Store, budgets: &[(&ScopeId, Quota)]) -> Result<Vec<bool>> {
    if budgets.is_empty() {
        return Ok(Vec::new());
    }
    let record_ids = budgets.iter().map(|(scope, budget)| format_record_id(scope, budget.window)).collect();
    let refusals = store.get_records::<BudgetRefusal>(record_ids).await?;
    let now = store.now();
    let mut results = vec![false; budgets.len()];
    for (index, &(scope, budget)) in budgets.iter().enumerate() {
        let refusal = refusals[index].filter(|refusal| now < refusal.window_end && budget.limit <= refusal.limit);
        let Some(refusal) = refusal else { continue };
        let (status, admitted_count) = read_window_usage(store, scope, budget).await?;
        // A free call changes only the count, and a call that was already in flight changes only the spend.
        let has_admitted_call = admitted_count > refusal.admitted_count && status.spent != refusal.spent;
        results[index] = !has_admitted_call && refusal.required > status.unspent_amount();
    }
    Ok(results)
}

/// Like [`find_exhausted_budgets`], for one budget.
pub async fn is_exhausted(store: &Store, scope: &ScopeId, budget: Quota) -> Result<bool> {
    Ok(find_exhausted_budgets(store, &[(scope, budget)]).await? == [true])
}

/// Marks each budget that caused `refusal` as exhausted, and raises its alert.
#[cold]
pub(crate) fn report_refusal(gateway: &Arc<Gateway>, refusal: &Refusal) {
    let insufficient_budgets = refusal.reached_limit.iter().flat_map(|limit| &limit.insufficient_budgets);
    for budget in insufficient_budgets.filter(|budget| budgets::is_budget(budget.quota, &budget.scope)) {
        let now = gateway.store.now();
        let window_end = gateway.store.calendar().compute_expiries(now)[budget.quota.window as usize];
        let scope = budget.scope.clone();
        let key = BudgetAlertKey { scope, window_end, limit: budget.quota.limit, threshold_percent: SPENT_PERCENT };
        if gateway.shared.raised_alerts.insert_refusal(&key, budget.quota.window, budget.spent, now) {
            let gateway = gateway.clone();
            let budget = budget.clone();
            gateway.tasks().clone().spawn(async move { save_refusal(&gateway, &key, budget).await });
        }
    }
}

async fn save_refusal(gateway: &Gateway, key: &BudgetAlertKey, budget: InsufficientBudget) -> Result<()> {
    let Gateway { store, settings, .. } = gateway;
    let InsufficientBudget { scope, quota, required, .. } = budget;
    let BudgetAlertKey { window_end, limit, .. } = *key;
    let (status, admitted_count) = read_window_usage(store, &scope, quota).await?;
    let is_spent = budgets::is_nearly_spent(&status);
    let now = store.now();
    let record_id = format_record_id(&scope, quota.window);
    let replace_refusal = |record: &mut Option<BudgetRefusal>| {
        let same_budget = record.filter(|record| record.window_end == window_end && record.limit == limit);
        let alerted_at = same_budget.and_then(|record| record.alerted_at);
        let is_alert_due = !is_spent && alerted_at.is_none_or(|time| now - time >= MIN_ALERT_INTERVAL_MS);
        let alerted_at = if is_alert_due { Some(now) } else { alerted_at };
        *record = Some(BudgetRefusal { limit, spent: status.spent, required, admitted_count, window_end, alerted_at });
        Result::Ok(is_alert_due)
    };
    let is_alert_due = store.update_record(&record_id, window_end, replace_refusal).await?;
    if is_spent {
        close_refusal_alert(settings, store, &record_id).await?;
        return budgets::raise_threshold_alert(settings, store, key, &status).await;
    }
    if is_alert_due {
        open_refusal_alert(settings, store, &record_id, key, build_refusal_alert(key, &status, required, now)).await?;
    }
    Ok(())
}

fn build_refusal_alert(key: &BudgetAlertKey, status: &QuotaStatus, required: u64, now: Millis) -> Alert {
    let message = format!(
        "The budget of {} is refusing calls: ${} is left, and a call required ${}.",
        status.quota,
        Usd(status.unspent_amount()),
        Usd(required)
    );
    Alert {
        observed_value: Usd(status.spent).to_float(),
        baseline_value: Usd(key.limit).to_float(),
        closed_at: (key.window_end != NEVER).then(|| to_timestamp(key.window_end)),
        ..Alert::new("budget", &key.scope, now, message)
    }
}

/// Opens `alert`, unless the budget has an open one for the same limit.
async fn open_refusal_alert(
    settings: &Settings,
    store: &Store,
    record_id: &str,
    key: &BudgetAlertKey,
    alert: Alert,
) -> Result<()> {
    if let Some(record) = store.get_record::<RefusalAlert>(record_id).await? {
        let previous_alert = store.get_record::<Alert>(&record.alert_id).await?;
        if record.limit == key.limit && previous_alert.is_some_and(|alert| alert.is_open(store.now())) {
            return Ok(());
        }
        Alert::close(&record.alert_id, settings, store).await?;
    }
    let new_record = RefusalAlert { alert_id: alert.id.clone(), limit: key.limit };
    alert.open_in_store(settings, store).await?;
    let replace_record = |record: &mut Option<RefusalAlert>| Ok(record.replace(new_record.clone()));
    store.update_record(record_id, key.window_end, replace_record).await.map(drop)
}

async fn close_refusal_alert(settings: &Settings, store: &Store, record_id: &str) -> Result<()> {
    let take_record = |record: &mut Option<RefusalAlert>| Result::Ok(record.take());
    match store.update_record(record_id, NEVER, take_record).await? {
        Some(record) => Alert::close(&record.alert_id, settings, store).await.map(drop),
        None => Ok(()),
    }
}

/// Closes the refusal alert of each budget that is not exhausted any more.
pub async fn close_recovered_alerts(settings: &Settings, store: &Store) -> Result<()> {
    let mut after = None;
    loop {
        let query = ScanQuery { after, limit: SCAN_PAGE_SIZE, ..ScanQuery::default() };
        let mut records = store.scan_records::<RefusalAlert>(query).await?;
        for (record_id, record) in &records {
            let Some((scope, window)) = parse_record_id(record_id) else { continue };
            if !is_exhausted(store, &scope, Quota { resource: Resource::Spend, window, limit: record.limit }).await? {
                close_refusal_alert(settings, store, record_id).await?;
            }
        }
        if records.len() < SCAN_PAGE_SIZE {
            return Ok(());
        }
        after = records.pop().map(|(record_id, _)| record_id);
    }
}

/// Polls for budgets that admit calls again, because the call that shows it can be on any node.
pub(crate) async fn run_recovery_loop(handle: GatewayHandle) {
    loop {
        tokio::time::sleep(RECOVERY_POLL_INTERVAL).await;
        let gateway = handle.load_full();
        _ = close_recovered_alerts(&gateway.settings, &gateway.store).await;
    }
}
