//! The reconciliation report for one bill: a table of days, followed by conclusions.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rust_decimal::Decimal;
use serde::{Serialize, Serializer};
use spendstop_core::money::Usd;

use super::bill::Provider;
use super::compare::{DayComparison, DayStatus, SignedUsd};
use super::recorded_spend::Correction;
use crate::cli::table::{self, format_row};
use crate::cli::text::print_paragraph;

/// The comparison of one provider's bill with the recorded spend.
#[derive(Serialize)]
pub struct Report {
    #[serde(serialize_with = "serialize_provider_kind")]
    provider: Provider,
    upstreams: Vec<String>,
    #[serde(rename = "within_tolerance")]
    pub is_within_tolerance: bool,
    bypassed_usd: Usd,
    days: Vec<DayComparison>,
    /// `None` without `--correct`. `days` reflects the state after these corrections.
    corrections: Option<Vec<Correction>>,
}

fn serialize_provider_kind<S: Serializer>(provider: &Provider, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(provider.kind().name())
}

impl Report {
    pub fn new(
        provider: Provider,
        upstreams: Vec<String>,
        days: Vec<DayComparison>,
        corrections: Option<Vec<Correction>>,
    ) -> Self {
        let is_within_tolerance =
            !days.iter().any(|day| matches!(day.status, DayStatus::Bypassed | DayStatus::Overcounted));
        let bypassed_usd = sum_absolute_drift(days.iter().filter(|day| day.status == DayStatus::Bypassed));
        Self { provider, upstreams, is_within_tolerance, bypassed_usd, days, corrections }
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let provider = self.provider;
        let upstreams = self.upstreams.join(", ");
        let date_range = self
            .days
            .first()
            .zip(self.days.last())
            .map(|(first_day, last_day)| format!("{} to {}", first_day.day, last_day.day));
        let title = format!(
            "{provider}'s bill and the recorded spend of upstream {upstreams}, {} in UTC",
            date_range.unwrap_or_default()
        );
        print_paragraph(out, "", &title)?;
        let mut rows = vec![format_row([&"DAY", &"VERDICT", &"RECORDED", &"UPPER BOUND", &"BILL", &"DRIFT"])];
        let has_spend = |day: &&DayComparison| day.bill_usd > Usd::ZERO || day.recorded_usd > Some(Usd::ZERO);
        for day in self.days.iter().filter(has_spend) {
            rows.push(format_comparison_row(
                &day.day,
                get_status_label(day.status),
                day.recorded_usd.zip(day.bounded_usd),
                day.bill_usd,
            ));
        }
        let iter_logged_days = || self.days.iter().filter(|day| day.status != DayStatus::NotInLog);
        let sum_column = |get_amount: fn(&DayComparison) -> Option<Usd>| {
            iter_logged_days().filter_map(get_amount).fold(Usd::ZERO, Usd::saturating_add)
        };
        let recorded_totals = (sum_column(|day| day.recorded_usd), sum_column(|day| day.bounded_usd));
        rows.push(format_comparison_row(&"(total)", "", Some(recorded_totals), sum_column(|day| Some(day.bill_usd))));
        table::print_table(out, 2, &rows)?;
        writeln!(out)?;
        self.build_conclusions().iter().try_for_each(|sentence| print_paragraph(out, "", sentence))?;
        writeln!(out)
    }

    fn build_conclusions(&self) -> Vec<String> {
        let days_with_status = |status| self.days.iter().filter(move |day| day.status == status);
        let format_drift = |status| {
            days_with_status(status)
                .next()
                .map(|_| format_dollars(SignedUsd(sum_absolute_drift(days_with_status(status)).0.into())))
        };
        let provider = self.provider;
        let subaccount_term = self.provider.subaccount_term();
        let mut conclusions = Vec::new();
        conclusions.extend(format_drift(DayStatus::Bypassed).map(|amount| {
            format!(
                "${amount} BYPASSED THE GATEWAY: {provider} billed it, but the gateway did not record it. Another \
             client uses this account, or a price in the settings is too low. On those days the bill by \
             {subaccount_term} is: {}. Use `--{subaccount_term}` to compare only the gateway's {subaccount_term}.",
                format_subaccount_totals(days_with_status(DayStatus::Bypassed))
            )
        }));
        conclusions.extend(format_drift(DayStatus::Overcounted).map(|amount| {
            format!(
                "Recorded spend is ${amount} ABOVE THE BILL on days when upper bounds do not explain it. A price in \
             the settings is too high, or some calls are on another bill. Those days are never corrected."
            )
        }));
        conclusions.extend(format_drift(DayStatus::Bounds).map(|amount| match self.corrections {
            None => format!(
                "${amount} of recorded spend is upper-bound estimates that the provider did not bill. `--correct` \
                 reduces them where possible."
            ),
            Some(_) => format!(
                "${amount} of upper-bound estimates remains: the bill does not attribute cost to callers, does not \
                 cover their day, or may include them in the next day."
            ),
        }));
        conclusions.extend(days_with_status(DayStatus::NotInLog).next_back().map(|last_day| {
            format!(
                "The call log no longer has all calls of {}, so days up to that date are not compared. \
                 `call_log` in the settings controls its retention.",
                last_day.day
            )
        }));
        conclusions
            .extend(format_drift(DayStatus::Open).map(|_| "The bill of an open day may still increase.".to_owned()));
        conclusions.extend(self.corrections.as_ref().map(|corrections| {
            let reduction_nanos = corrections
                .iter()
                .map(|correction| SignedUsd::from_difference(correction.cost_usd, correction.previous_usd).0)
                .sum();
            format!(
                "Charges lowered: {}, by ${} in total.",
                corrections.len(),
                format_dollars(SignedUsd(reduction_nanos))
            )
        }));
        conclusions.extend(
            self.is_within_tolerance
                .then(|| "No day that was compared has unexplained drift above the tolerance.".to_owned()),
        );
        conclusions
    }
}

/// Sums the drift of `days`, ignoring its sign.
fn sum_absolute_drift<'a>(days: impl Iterator<Item = &'a DayComparison>) -> Usd {
    SignedUsd(days.filter_map(|day| day.drift_usd).map(|drift| drift.0.abs()).sum()).clamp_to_unsigned()
}

fn format_subaccount_totals<'a>(days: impl Iterator<Item = &'a DayComparison>) -> String {
    let mut nanos_by_subaccount = BTreeMap::<_, i128>::new();
    days.flat_map(|day| &day.billed_by_subaccount)
        .for_each(|(name, amount)| *nanos_by_subaccount.entry(name).or_default() += amount.0);
    nanos_by_subaccount
        .into_iter()
        .map(|(name, amount)| format!("{name} ${}", format_dollars(SignedUsd(amount))))
        .collect::<Vec<_>>()
        .join(", ")
}

/// `recorded` is the total recorded spend and the part of it that is an upper bound, if the log covers the day.
fn format_comparison_row(
    label: &dyn ToString,
    status: &str,
    recorded: Option<(Usd, Usd)>,
    bill_usd: Usd,
) -> Vec<String> {
    let format_usd = |amount: Usd| format_dollars(SignedUsd(amount.0.into()));
    let Some((recorded_usd, bounded_usd)) = recorded else {
        return format_row([label, &status, &"?", &"?", &format_usd(bill_usd), &"?"]);
    };
    let drift = format_dollars(SignedUsd::from_difference(recorded_usd, bill_usd));
    format_row([label, &status, &format_usd(recorded_usd), &format_usd(bounded_usd), &format_usd(bill_usd), &drift])
}

/// Formats `amount` with four decimal places, so that a column's decimal points align.
fn format_dollars(amount: SignedUsd) -> String {
    format!("{:.4}", Decimal::from_i128_with_scale(amount.0, 9).round_dp(4))
}

fn get_status_label(status: DayStatus) -> &'static str {
    match status {
        DayStatus::Agrees => "agrees",
        DayStatus::Open => "open",
        DayStatus::Bounds => "bounds",
        DayStatus::Bypassed => "BYPASSED",
        DayStatus::Overcounted => "OVERCOUNTED",
        DayStatus::NotInLog => "not in log",
    }
}
