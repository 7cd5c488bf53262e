//! Recorded spend per UTC day. It is computed from the call log, because the daily rollups use the settings' time zone.

use std::collections::BTreeMap;

use anyhow::Context;
use http::Method;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use serde_json::json;
use spendstop_core::money::Usd;
use spendstop_store::IN_FLIGHT;

use super::bill::Provider;
use super::{to_utc_date, to_utc_midnight};
use crate::cli::client::Client;

/// The charges that the gateway recorded for the upstreams of one bill.
pub struct RecordedSpend {
    charges_by_day: BTreeMap<Date, DailyCharges>,
    /// The last day for which the log may have dropped calls.
    last_incomplete_day: Option<Date>,
}

/// The charges of one UTC day.
#[derive(Default)]
pub struct DailyCharges {
    pub exact_cost: Usd,
    /// Charges that are upper bounds, by call ID.
    pub upper_bounds: BTreeMap<i64, (BudgetGroup, Usd)>,
    /// The holds of calls that are still in flight.
    pub held_cost: Usd,
}

/// Calls with equal values share all budgets whose windows are longer than a day.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct BudgetGroup {
    caller: Caller,
    /// A UTC day can span two months or two weeks in the settings' time zone.
    month_and_week: (i8, i8),
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Caller {
    key: String,
    tenant: Option<String>,
    user: Option<String>,
    run_id: Option<String>,
    upstream: Option<String>,
}

/// A reduction of one call's upper-bound charge.
#[derive(Serialize)]
pub struct Correction {
    pub day: Date,
    #[serde(rename = "call")]
    pub call_id: i64,
    #[serde(rename = "was_usd")]
    pub previous_usd: Usd,
    pub cost_usd: Usd,
    /// If false, the new cost is also an upper bound.
    #[serde(rename = "exact")]
    pub is_exact: bool,
}

#[derive(Deserialize)]
struct LoggedCall {
    id: i64,
    time: Timestamp,
    #[serde(flatten)]
    caller: Caller,
    cost_usd: Usd,
    #[serde(rename = "exact")]
    is_exact: bool,
    outcome: String,
}

impl RecordedSpend {
    pub async fn fetch(
        client: &Client,
        time_zone: &TimeZone,
        upstreams: &[String],
        since: Date,
    ) -> anyhow::Result<Self> {
        let since_parameter = ("since", Some(time_zone.to_datetime(to_utc_midnight(since)?).date().to_string()));
        let rollup_total = Usd::deserialize(
            &client.get_json("/admin/usage", std::slice::from_ref(&since_parameter)).await?["spent_usd"],
        )?;
        let mut charges_by_day = BTreeMap::<_, DailyCharges>::new();
        let mut logged_total = Usd::ZERO;
        let mut oldest_day = None;
        let record_call = |call| {
            let call: LoggedCall = serde_json::from_value(call)?;
            let day = to_utc_date(call.time);
            let has_ended = call.outcome != IN_FLIGHT;
            if has_ended {
                logged_total = logged_total.saturating_add(call.cost_usd);
                oldest_day = oldest_day.or(Some(day));
            }
            if call.cost_usd > Usd::ZERO && call.caller.upstream.as_ref().is_some_and(|name| upstreams.contains(name)) {
                let charges = charges_by_day.entry(day).or_default();
                match (has_ended, call.is_exact) {
                    (false, _) => charges.held_cost = charges.held_cost.saturating_add(call.cost_usd),
                    (true, true) => charges.exact_cost = charges.exact_cost.saturating_add(call.cost_usd),
                    (true, false) => {
                        let date = time_zone.to_datetime(call.time).date();
                        let month_and_week = (date.month(), date.iso_week_date().week());
                        charges
                            .upper_bounds
                            .insert(call.id, (BudgetGroup { caller: call.caller, month_and_week }, call.cost_usd));
                    }
                }
            }
            Ok(())
        };
        client.for_each_item("/admin/calls", &[since_parameter, ("limit", Some("10000".into()))], record_call).await?;
        // Rollups are never deleted, and the log drops its oldest calls first, so a lower log total means missing calls.
        Ok(Self {
            charges_by_day,
            last_incomplete_day: (logged_total < rollup_total)
                .then(|| oldest_day.unwrap_or(to_utc_date(Timestamp::now()))),
        })
    }

    /// Returns `None` if the log may be missing calls of `day`.
    pub fn get_charges(&self, day: Date) -> Option<&DailyCharges> {
        static NO_CHARGES: DailyCharges =
            DailyCharges { exact_cost: Usd::ZERO, upper_bounds: BTreeMap::new(), held_cost: Usd::ZERO };
        self.last_incomplete_day
            .is_none_or(|last_day| last_day < day)
            .then(|| self.charges_by_day.get(&day).unwrap_or(&NO_CHARGES))
    }

    pub async fn apply_corrections(
        &mut self,
        client: &Client,
        corrections: &[Correction],
        provider: Provider,
    ) -> anyhow::Result<()> {
        for (applied_count, &Correction { day, call_id, cost_usd, is_exact, .. }) in corrections.iter().enumerate() {
            let reason = format!("reconciled with {provider}'s bill for {day}");
            let body = json!({ "cost_usd": cost_usd, "exact": is_exact, "reason": reason });
            let result =
                client.request_json(Method::POST, &format!("/admin/calls/{call_id}/correction"), Some(body)).await;
            result.with_context(|| {
                format!("{applied_count} of {} charges were corrected; run the command again", corrections.len())
            })?;
            let charges = self.charges_by_day.entry(day).or_default();
            if is_exact {
                charges.upper_bounds.remove(&call_id);
                charges.exact_cost = charges.exact_cost.saturating_add(cost_usd);
            } else {
                charges.upper_bounds.entry(call_id).and_modify(|(_, upper_bound)| *upper_bound = cost_usd);
            }
        }
        Ok(())
    }
}

impl DailyCharges {
    pub fn bounded_cost(&self) -> Usd {
        self.upper_bounds.values().fold(self.held_cost, |sum, (_, upper_bound)| sum.saturating_add(*upper_bound))
    }

    pub fn total_cost(&self) -> Usd {
        self.exact_cost.saturating_add(self.bounded_cost())
    }
}
