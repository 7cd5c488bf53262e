//! Alerts on spend: a budget that crosses a threshold or is exhausted, and a call billed above its hold.

use std::sync::Arc;

use jiff::ToSpan;
use serde::{Deserialize, Serialize};
use spendstop_core::amounts::Resource;
use spendstop_core::ledger::QuotaStatus;
use spendstop_core::limits::{Quota, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::window::{DAY_MS, Millis, NEVER, Window, to_timestamp};
use spendstop_store::{CallAttribution, Document, Result, Store};

use super::{Alert, exhaustion};
use crate::secret;
use crate::settings::Settings;
use crate::state::Gateway;
use crate::state::raised_alerts::BudgetAlertKey;
use crate::telemetry::Settlement;

/// The threshold of a budget that is spent and refuses calls.
pub(super) const SPENT_PERCENT: u8 = 100;
/// Below this spent ratio, a budget that refuses a call may still admit smaller ones, so its alert can close early.
const MIN_SPENT_RATIO: f64 = 0.9;
const FORECAST_WINDOW_DAYS: i64 = 7;
/// The spend rate over the first minutes of a window is too noisy to extrapolate.
const MIN_FORECAST_WINDOW_MS: Millis = 600_000;
const MAX_FORECAST_MS: Millis = 3650 * DAY_MS;

/// The highest threshold that any node has raised for one budget and window.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct RaisedThreshold {
    percent: u8,
    #[serde(rename = "alert")]
    alert_id: String,
}

impl Document for RaisedThreshold {
    const KIND: &'static str = "raised";
}

/// Whether a quota is a budget that an operator monitors: spend over a day or longer, not of an end user or a run.
pub fn is_budget(quota: Quota, scope: &ScopeId) -> bool {
    let is_day_or_longer = quota.window as u8 >= Window::Day as u8;
    quota.resource == Resource::Spend && is_day_or_longer && !matches!(scope, ScopeId::User(_) | ScopeId::Run(_))
}

pub fn get_spent_ratio(status: &QuotaStatus) -> f64 {
    status.spent as f64 / status.quota.limit.max(1) as f64
}

pub(super) fn is_nearly_spent(status: &QuotaStatus) -> bool {
    get_spent_ratio(status) >= MIN_SPENT_RATIO
}

/// Returns when a budget will be exhausted at the spend rate of its window so far, if that is before it resets.
/// For a `total` budget, the rate is that of the last week.
pub async fn forecast_exhaustion(store: &Store, scope: &ScopeId, status: &QuotaStatus) -> Result<Option<Millis>> {
    let now = store.now();
    let today = store.today();
    let (start_date, spent) = match status.quota.window.find_start_date(today) {
        Some(start_date) => (start_date, status.spent),
        None => {
            let start_date = today.saturating_sub((FORECAST_WINDOW_DAYS - 1).days());
            (start_date, store.get_scope_usage(scope, Some(start_date)).await?.spent_usd.0)
        }
    };
    let started_at =
        store.calendar().get_day_start(start_date).max(store.get_first_key_creation_time(scope).unwrap_or(0));
    let elapsed_ms = (now - started_at).max(MIN_FORECAST_WINDOW_MS);
    let remaining_ms = status.unspent_amount() as f64 / spent as f64 * elapsed_ms as f64;
    let exhausted_at = (remaining_ms < MAX_FORECAST_MS as f64).then(|| now + remaining_ms as Millis);
    Ok(exhausted_at.filter(|&exhausted_at| exhausted_at < status.resets_at))
}

/// Returns the highest configured threshold that the budget has crossed, as a percentage.
fn find_crossed_threshold(settings: &Settings, status: &QuotaStatus) -> Option<u8> {
    let thresholds = settings.alerts.budget_thresholds.iter().map(|threshold| threshold.0);
    let crossed_threshold = thresholds.filter(|&threshold| get_spent_ratio(status) >= threshold).reduce(f64::max);
    crossed_threshold.filter(|_| status.spent > 0).map(|threshold| (threshold * 100.0).round() as u8)
}

fn build_alert_key(scope: &ScopeId, status: &QuotaStatus, threshold_percent: u8) -> BudgetAlertKey {
    BudgetAlertKey { scope: scope.clone(), window_end: status.resets_at, limit: status.quota.limit, threshold_percent }
}

fn format_record_id(key: &BudgetAlertKey) -> String {
    let (kind, name) = key.scope.to_parts();
    format!("{kind}/{name}/{}/{}", key.window_end, key.limit)
}

/// Raises an alert for each budget of the settled call that has crossed a threshold.
pub(crate) fn check_budget_thresholds(gateway: &Arc<Gateway>, settlement: &Settlement) {
    for &status in settlement.quota_statuses {
        let scope = &settlement.scopes[status.scope_index].id;
        if !is_budget(status.quota, scope) {
            continue;
        }
        let Some(threshold_percent) = find_crossed_threshold(&gateway.settings, &status) else { continue };
        let key = build_alert_key(scope, &status, threshold_percent);
        if gateway.shared.raised_alerts.insert_if_absent(&key, settlement.ended_at) {
            let gateway = gateway.clone();
            gateway
                .tasks()
                .clone()
                .spawn(async move { raise_threshold_alert(&gateway.settings, &gateway.store, &key, &status).await });
        }
    }
}

/// Makes a budget's threshold alert match its corrected spend. It closes the alert of a threshold that is not crossed
/// any more, so that it can be raised again, and opens that of the highest threshold that is.
pub async fn update_threshold_alert(
    settings: &Settings,
    store: &Store,
    scope: &ScopeId,
    status: &QuotaStatus,
) -> Result<()> {
    let is_spent = is_nearly_spent(status) && exhaustion::is_exhausted(store, scope, status.quota).await?;
    let threshold_percent = is_spent.then_some(SPENT_PERCENT).or(find_crossed_threshold(settings, status));
    let key = build_alert_key(scope, status, threshold_percent.unwrap_or(0));
    let take_if_higher = |record: &mut Option<RaisedThreshold>| {
        Result::Ok(record.take_if(|record| record.percent > key.threshold_percent))
    };
    if let Some(record) = store.update_record(&format_record_id(&key), key.window_end, take_if_higher).await? {
        Alert::close(&record.alert_id, settings, store).await?;
    }
    match threshold_percent {
        Some(_) => raise_threshold_alert(settings, store, &key, status).await,
        None => Ok(()),
    }
}

/// Makes this node look up each budget's alert in the store again. Call it after [`update_threshold_alert`].
pub fn clear_alert_cache(gateway: &Gateway) {
    gateway.shared.raised_alerts.clear();
}

pub(super) async fn raise_threshold_alert(
    settings: &Settings,
    store: &Store,
    key: &BudgetAlertKey,
    status: &QuotaStatus,
) -> Result<()> {
    // The forecast can need a usage report, so it is not computed for an alert that is already raised.
    let record = store.get_record::<RaisedThreshold>(&format_record_id(key)).await?;
    if record.is_some_and(|record| record.percent >= key.threshold_percent) {
        return Ok(());
    }
    raise_alert_once(settings, store, key, build_budget_alert(store, key, status).await).await
}

async fn build_budget_alert(store: &Store, key: &BudgetAlertKey, status: &QuotaStatus) -> Alert {
    let quota = status.quota;
    let spent = Usd(status.spent);
    let (message, exhausted_at) = match key.threshold_percent {
        SPENT_PERCENT => {
            (format!("The budget of {quota} is spent: ${spent} is used, and calls are being refused."), None)
        }
        percent => (
            format!("Past {percent}% of the budget of {quota}: ${spent} is used."),
            forecast_exhaustion(store, &key.scope, status).await.ok().flatten(),
        ),
    };
    let forecast =
        exhausted_at.map(|time| format!("At the current rate, the budget runs out at {:.0}.", to_timestamp(time)));
    Alert {
        observed_value: spent.to_float(),
        baseline_value: Usd(quota.limit).to_float(),
        closed_at: (key.window_end != NEVER).then(|| to_timestamp(key.window_end)),
        reasons: forecast.into_iter().collect(),
        ..Alert::new("budget", &key.scope, store.now(), message)
    }
}

/// Raises a breach alert, at most once a day for each key. `action` says how the gateway contained the breach.
pub(crate) fn report_breach(
    gateway: &Arc<Gateway>,
    attribution: &CallAttribution,
    held: Usd,
    charged: Usd,
    action: &str,
) {
    let now = gateway.store.now();
    let key = BudgetAlertKey {
        scope: ScopeId::Key(attribution.key.clone()),
        window_end: gateway.store.calendar().get_day_range(now).end,
        limit: 0,
        threshold_percent: 0,
    };
    if !gateway.shared.raised_alerts.insert_if_absent(&key, now) {
        return;
    }
    let model = attribution.model.as_deref().unwrap_or_default();
    let message =
        format!("A call to `{model}` was billed ${charged}, and exceeded its hold of ${held} in cost or tokens.");
    let alert = Alert {
        observed_value: charged.to_float(),
        baseline_value: held.to_float(),
        actions_taken: vec![action.to_owned()],
        ..Alert::new("breach", &key.scope, now, message)
    };
    let gateway = gateway.clone();
    gateway
        .tasks()
        .clone()
        .spawn(async move { raise_alert_once(&gateway.settings, &gateway.store, &key, alert).await });
}

/// Opens `alert` unless a node has already raised this threshold or a higher one, and closes a lower one's alert.
async fn raise_alert_once(settings: &Settings, store: &Store, key: &BudgetAlertKey, alert: Alert) -> Result<()> {
    let record_id = format_record_id(key);
    let new_record =
        RaisedThreshold { percent: key.threshold_percent, alert_id: secret::generate_ordered_id(store.now()) };
    let replace_if_higher = |record: &mut Option<RaisedThreshold>| {
        let is_higher = record.as_ref().is_none_or(|record| record.percent < new_record.percent);
        Result::Ok(is_higher.then(|| record.replace(new_record.clone())))
    };
    let Some(previous_record) = store.update_record(&record_id, key.window_end, replace_if_higher).await? else {
        return Ok(());
    };
    if let Some(previous_record) = previous_record {
        _ = Alert::close(&previous_record.alert_id, settings, store).await;
    }
    Alert { id: new_record.alert_id.clone(), ..alert }.open_in_store(settings, store).await?;
    // A higher threshold that was raised concurrently could not close this alert, because it was not open yet.
    if store.get_record::<RaisedThreshold>(&record_id).await?.is_some_and(|record| record != new_record) {
        Alert::close(&new_record.alert_id, settings, store).await?;
    }
    Ok(())
}
