//! The replay report: the calls that the limits would have refused, and the spend that this would have saved.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use serde_json::{Value, json};
use spendstop_core::money::Usd;
use spendstop_core::refusal::Guard;
use spendstop_core::window::{Millis, to_timestamp};
use spendstop_detect::watch::CallStatus;

use super::alert::Alert;
use super::timeline::Burst;
use crate::cli::table::{self, format_row};

const MAX_PRINTED_ROWS: usize = 30;
const MAX_RETAINED_ALERTS: usize = 200;

/// Totals, refusals and alerts of one replay.
#[derive(Default)]
pub struct Report {
    time_range_ms: Option<(Millis, Millis)>,
    totals: Totals,
    refusals_by_key: HashMap<Arc<str>, Vec<RefusalSummary>>,
    alerts: Vec<Alert>,
}

#[derive(Default, Serialize)]
struct Totals {
    #[serde(rename = "calls")]
    call_count: u64,
    cost_usd: Usd,
    #[serde(rename = "refused")]
    refused_count: u64,
    saved_usd: Usd,
    /// Calls that were already refused in the log. Their cost is unknown, so no limit is applied to them.
    #[serde(rename = "refused_in_log")]
    refused_in_log_count: u64,
    #[serde(rename = "unpriced")]
    unpriced_count: u64,
    /// Responses with more output tokens than the policy allows.
    #[serde(rename = "cut_short")]
    truncated_count: u64,
    alert_count: u64,
}

/// The refusals of one key by one guard and settings table.
struct RefusalSummary {
    guard: Guard,
    settings_table: String,
    first_refusal_ms: Millis,
    call_count: u64,
    saved_cost: Usd,
}

/// Collects alerts separately from the `Report`, because the detectors run on another thread.
#[derive(Default)]
pub struct AlertCollector {
    retained_alerts: Vec<Alert>,
    total_count: u64,
}

impl AlertCollector {
    pub fn add(&mut self, alert: Alert) {
        self.total_count += 1;
        if self.retained_alerts.len() < MAX_RETAINED_ALERTS {
            self.retained_alerts.push(alert);
        }
    }
}

impl Report {
    pub fn record_burst(&mut self, burst: &Burst) {
        let group = burst.group;
        let totals = &mut self.totals;
        self.time_range_ms =
            Some((self.time_range_ms.map_or(burst.start_ms, |(start_ms, _)| start_ms), burst.start_ms));
        add_saturating(&mut totals.call_count, burst.call_count);
        match group.cost {
            _ if group.status == CallStatus::Refused => {
                add_saturating(&mut totals.refused_in_log_count, burst.call_count)
            }
            Some(cost) => totals.cost_usd = totals.cost_usd.saturating_add(cost.saturating_mul(burst.call_count)),
            None => add_saturating(&mut totals.unpriced_count, burst.call_count),
        }
    }

    pub fn record_refusals(&mut self, burst: &Burst, call_count: u64, guard: Guard, settings_table: &str) {
        let summaries = self.refusals_by_key.entry(burst.group.caller.key.clone()).or_default();
        let index = summaries
            .iter()
            .position(|summary| summary.guard == guard && summary.settings_table == settings_table)
            .unwrap_or_else(|| {
                summaries.push(RefusalSummary {
                    guard,
                    settings_table: settings_table.to_owned(),
                    first_refusal_ms: burst.start_ms,
                    call_count: 0,
                    saved_cost: Usd::ZERO,
                });
                summaries.len() - 1
            });
        let summary = &mut summaries[index];
        let totals = &mut self.totals;
        let saved_cost = burst.group.amounts_per_call().spend.saturating_mul(call_count);
        add_saturating(&mut summary.call_count, call_count);
        add_saturating(&mut totals.refused_count, call_count);
        summary.saved_cost = summary.saved_cost.saturating_add(saved_cost);
        totals.saved_usd = totals.saved_usd.saturating_add(saved_cost);
    }

    pub fn record_admissions(&mut self, burst: &Burst, call_count: u64) {
        if burst.group.output_tokens > burst.group.caller.policy.output_tokens {
            add_saturating(&mut self.totals.truncated_count, call_count);
        }
    }

    pub fn set_alerts(&mut self, collector: AlertCollector) {
        self.alerts = collector.retained_alerts;
        self.totals.alert_count = collector.total_count;
    }

    pub fn to_json(&self) -> Value {
        let refusals = self.get_sorted_refusals().into_iter().map(|(key, summary)| {
            json!({
                "key": key,
                "guard": summary.guard.name(),
                "table": summary.settings_table,
                "first": to_timestamp(summary.first_refusal_ms),
                "refused": summary.call_count,
                "saved_usd": summary.saved_cost,
            })
        });
        let mut report = json!(self.totals);
        report["from"] = json!(self.time_range_ms.map(|(start_ms, _)| to_timestamp(start_ms)));
        report["to"] = json!(self.time_range_ms.map(|(_, end_ms)| to_timestamp(end_ms)));
        report["refusals"] = refusals.collect();
        report["alerts"] = self.alerts.iter().map(Alert::to_json).collect();
        report
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Some((start_ms, end_ms)) = self.time_range_ms else { return writeln!(out, "The log has no calls.") };
        let Totals { call_count, cost_usd, refused_count, saved_usd, alert_count, .. } = self.totals;
        writeln!(
            out,
            "{call_count} calls from {:.0} to {:.0} cost ${cost_usd}.",
            to_timestamp(start_ms),
            to_timestamp(end_ms)
        )?;
        writeln!(out, "These limits would have refused {refused_count} of them, and saved ${saved_usd}.")?;
        let notes = [
            (self.totals.refused_in_log_count, "Already refused in the log, and not replayed"),
            (
                self.totals.unpriced_count,
                "Counted as free, because the line has neither `cost_usd` nor tokens and a priced `model`",
            ),
            (self.totals.truncated_count, "Truncated by `output_tokens`, which is not counted as a saving"),
        ];
        for (call_count, note) in notes.into_iter().filter(|(call_count, _)| *call_count > 0) {
            writeln!(out, "{note}: {call_count}.")?;
        }
        self.print_refusals(out)?;
        match alert_count {
            0 => writeln!(out, "\nNo alerts.")?,
            total_count if total_count > MAX_RETAINED_ALERTS as u64 => {
                writeln!(out, "\nThe first {MAX_RETAINED_ALERTS} of {total_count} alerts; --alerts prints all:")?
            }
            _ => writeln!(out, "\nAlerts:")?,
        }
        self.alerts.iter().try_for_each(|alert| alert.print(out))
    }

    fn print_refusals(&self, out: &mut impl Write) -> io::Result<()> {
        let refusals = self.get_sorted_refusals();
        if refusals.is_empty() {
            return Ok(());
        }
        let mut rows = vec![format_row([&"KEY", &"GUARD", &"SET IN", &"FIRST", &"REFUSED", &"SAVED USD"])];
        rows.extend(refusals.iter().take(MAX_PRINTED_ROWS).map(|(key, summary)| {
            format_row([
                key,
                &summary.guard.name(),
                &format!("[{}]", summary.settings_table),
                &format!("{:.0}", to_timestamp(summary.first_refusal_ms)),
                &summary.call_count,
                &summary.saved_cost,
            ])
        }));
        writeln!(out)?;
        table::print_table(out, 4, &rows)?;
        if refusals.len() > MAX_PRINTED_ROWS {
            writeln!(out, "… and {} more, which --json prints.", refusals.len() - MAX_PRINTED_ROWS)?;
        }
        Ok(())
    }

    /// Returns every key's refusals, sorted by saved cost in descending order.
    fn get_sorted_refusals(&self) -> Vec<(&str, &RefusalSummary)> {
        let mut refusals: Vec<_> = self
            .refusals_by_key
            .iter()
            .flat_map(|(key, summaries)| summaries.iter().map(move |summary| (&**key, summary)))
            .collect();
        refusals.sort_by_key(|&(key, summary)| (Reverse((summary.saved_cost, summary.call_count)), key));
        refusals
    }
}

fn add_saturating(total: &mut u64, call_count: u64) {
    *total = total.saturating_add(call_count);
}
