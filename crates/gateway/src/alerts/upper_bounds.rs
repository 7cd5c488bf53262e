//! The alert on the daily total that an upstream's failed calls were charged as upper bounds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spendstop_core::limits::ScopeId;
use spendstop_core::money::Usd;
use spendstop_core::usage::Charge;
use spendstop_core::window::{Millis, to_timestamp};
use spendstop_store::{Document, Result, Store};

use super::Alert;
use crate::outcome::Outcome;
use crate::settings::Settings;
use crate::state::Gateway;
use crate::telemetry::Settlement;

const SIGNAL: &str = "upper_bounds";

/// The upper bounds of one upstream's failed calls on one day, over all nodes.
#[derive(Default, Deserialize, Serialize)]
struct DailyLoss {
    total_nanos: u64,
    /// The total in the last alert, or 0. The alert is replaced each time that the total doubles.
    alerted_nanos: u64,
}

impl Document for DailyLoss {
    const KIND: &'static str = "daily_loss";
}

/// Whether a call failed and was charged an upper bound, which the provider may not have billed.
pub fn is_failure_bound(outcome_name: &str, charge: &Charge) -> bool {
    let failure_outcomes = [Outcome::Lost, Outcome::Timeout, Outcome::GatewayCrashed];
    !charge.is_exact && charge.cost > Usd::ZERO && failure_outcomes.iter().any(|outcome| outcome.name() == outcome_name)
}

/// Adds a failed call's upper bound to its upstream's daily total, and raises the alert if that is high enough.
pub(crate) fn check_upper_bounds(gateway: &Arc<Gateway>, settlement: &Settlement) {
    if is_failure_bound(settlement.outcome, &settlement.charge)
        && let Some(upstream) = &settlement.attribution.upstream
        && gateway.shared.pending_losses.add_loss(upstream, settlement.charge.cost)
    {
        let gateway = gateway.clone();
        let upstream = upstream.clone();
        gateway.tasks().clone().spawn(async move {
            while let Some(loss) = gateway.shared.pending_losses.take_loss(&upstream) {
                if let Err(error) = add_daily_loss(&gateway, &upstream, loss).await {
                    tracing::warn!(%upstream, %error, "could not update the daily total of upper bounds");
                }
            }
        });
    }
}

async fn add_daily_loss(gateway: &Gateway, upstream: &Arc<str>, loss: Usd) -> Result<()> {
    let Gateway { store, settings, .. } = gateway;
    let threshold = settings.alerts.upper_bounds_threshold;
    let (record_id, day_end) = get_record_id_and_expiry(store, upstream);
    let add_loss = |record: &mut Option<DailyLoss>| {
        let record = record.get_or_insert_default();
        record.total_nanos = record.total_nanos.saturating_add(loss.0);
        if record.total_nanos < threshold.0.max(record.alerted_nanos.saturating_mul(2)) {
            return Result::Ok(None);
        }
        record.alerted_nanos = record.total_nanos;
        Ok(Some(Usd(record.total_nanos)))
    };
    let Some(total) = store.update_record(&record_id, day_end, add_loss).await? else { return Ok(()) };
    let scope = ScopeId::Upstream(upstream.clone());
    Alert::close_matching(SIGNAL, &scope, settings, store).await?;
    let message = format!("Failed calls were charged ${total} today as upper bounds, which may not have been billed.");
    let remedy = format!(
        "If the provider did not bill them, run `spendstop correct --bounds --upstream {upstream} --since {} --reason TEXT`.",
        store.today(),
    );
    let alert = Alert {
        observed_value: total.to_float(),
        baseline_value: threshold.to_float(),
        closed_at: Some(to_timestamp(day_end)),
        reasons: vec![remedy],
        ..Alert::new(SIGNAL, &scope, store.now(), message)
    };
    alert.open(gateway).await
}

/// Subtracts `amount` from today's total of `upstream`, and closes its alert if the rest is below the threshold.
pub async fn record_write_off(settings: &Settings, store: &Store, upstream: &Arc<str>, amount: Usd) -> Result<()> {
    let (record_id, day_end) = get_record_id_and_expiry(store, upstream);
    let subtract_amount = |record: &mut Option<DailyLoss>| {
        let record = record.get_or_insert_default();
        record.total_nanos = record.total_nanos.saturating_sub(amount.0);
        let is_below_threshold = record.total_nanos < settings.alerts.upper_bounds_threshold.0.max(1);
        record.alerted_nanos = if is_below_threshold { 0 } else { record.alerted_nanos.min(record.total_nanos) };
        Result::Ok(is_below_threshold)
    };
    if store.update_record(&record_id, day_end, subtract_amount).await? {
        Alert::close_matching(SIGNAL, &ScopeId::Upstream(upstream.clone()), settings, store).await?;
    }
    Ok(())
}

fn get_record_id_and_expiry(store: &Store, upstream: &str) -> (String, Millis) {
    let day_end = store.calendar().get_day_range(store.now()).end;
    (format!("{upstream}/{day_end}"), day_end)
}
