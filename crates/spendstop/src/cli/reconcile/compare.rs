//! Compares one day of recorded spend with the bill, and computes how far its upper bounds can be reduced.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use jiff::ToSpan;
use jiff::civil::Date;
use serde::{Serialize, Serializer};
use spendstop_core::money::Usd;

use super::bill::{Bill, CENT, DailyBill};
use super::recorded_spend::{BudgetGroup, Correction, RecordedSpend};

/// The allowed difference between a day's bill and its recorded spend.
#[derive(Clone, Copy)]
pub enum Tolerance {
    /// In billionths of a percent, because the value is parsed as `Usd`.
    Percent(u64),
    Dollars(Usd),
}

/// The result of comparing one day.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DayStatus {
    Agrees,
    /// Recorded spend exceeds a bill that may still increase.
    Open,
    /// Recorded spend exceeds the bill by no more than its upper-bound charges.
    Bounds,
    /// The bill exceeds recorded spend.
    Bypassed,
    /// The exact charges alone exceed the bill.
    Overcounted,
    NotInLog,
}

/// A signed amount in nanodollars.
#[derive(Clone, Copy)]
pub struct SignedUsd(pub i128);

/// One day of a report. The recorded amounts are `None` if the call log no longer covers the day.
#[derive(Serialize)]
pub struct DayComparison {
    pub day: Date,
    #[serde(rename = "books_usd")]
    pub recorded_usd: Option<Usd>,
    pub bounded_usd: Option<Usd>,
    pub bill_usd: Usd,
    /// The bill minus the recorded spend.
    pub drift_usd: Option<SignedUsd>,
    #[serde(rename = "closed")]
    pub is_closed: bool,
    #[serde(rename = "verdict")]
    pub status: DayStatus,
    /// The bill of each project or workspace.
    #[serde(rename = "parts")]
    pub billed_by_subaccount: BTreeMap<String, SignedUsd>,
}

pub fn compare_day(recorded_spend: &RecordedSpend, bill: &Bill, day: Date, tolerance: Tolerance) -> DayComparison {
    let empty_bill = DailyBill::default();
    let charges = recorded_spend.get_charges(day);
    let daily_bill = bill.get_daily_bill(day).unwrap_or(&empty_bill);
    let bill_usd = daily_bill.total_cost();
    let allowed_drift =
        tolerance.compute_allowed_drift(daily_bill.total_cost()).saturating_add(daily_bill.max_rounding_error);
    let is_closed = bill.is_day_closed(day) && charges.is_none_or(|charges| charges.held_cost == Usd::ZERO);
    let status = match charges {
        None => DayStatus::NotInLog,
        Some(charges) if bill_usd > charges.total_cost().saturating_add(allowed_drift) => DayStatus::Bypassed,
        Some(charges) if charges.total_cost() <= bill_usd.saturating_add(allowed_drift) => DayStatus::Agrees,
        Some(_) if !is_closed => DayStatus::Open,
        Some(charges) if charges.exact_cost <= bill_usd.saturating_add(allowed_drift) => DayStatus::Bounds,
        Some(_) => DayStatus::Overcounted,
    };
    DayComparison {
        day,
        recorded_usd: charges.map(|charges| charges.total_cost()),
        bounded_usd: charges.map(|charges| charges.bounded_cost()),
        bill_usd,
        drift_usd: charges.map(|charges| SignedUsd::from_difference(charges.total_cost(), bill_usd)),
        is_closed,
        status,
        billed_by_subaccount: daily_bill
            .nanos_by_subaccount
            .iter()
            .map(|(name, nanos)| (name.clone(), SignedUsd((*nanos).into())))
            .collect(),
    }
}

/// The bill does not attribute cost to calls, so any budget group may account for all of the billed amount beyond the
/// exact charges. Each group's upper bounds are therefore scaled down only until they sum to that amount.
pub fn plan_corrections(
    recorded_spend: &RecordedSpend,
    bill: &Bill,
    date: Date,
    tolerance: Tolerance,
) -> Vec<Correction> {
    // A bill below the exact charges is incomplete, so it is no evidence about the upper bounds.
    let comparison = compare_day(recorded_spend, bill, date, tolerance);
    let is_trusted = comparison.is_closed
        && !comparison.billed_by_subaccount.is_empty()
        && matches!(comparison.status, DayStatus::Agrees | DayStatus::Bounds);
    let Some((charges, daily_bill)) =
        recorded_spend.get_charges(date).zip(bill.get_daily_bill(date)).filter(|_| is_trusted)
    else {
        return Vec::new();
    };
    // Unrecorded cost on the next day may belong to calls of this day that were billed after midnight.
    let late_billed_usd = compare_day(recorded_spend, bill, date + 1.day(), tolerance)
        .drift_usd
        .map_or(Usd::ZERO, SignedUsd::clamp_to_unsigned);
    let max_billed_usd =
        daily_bill.total_cost().saturating_add(daily_bill.max_rounding_error).saturating_add(late_billed_usd);
    let retained_usd = SignedUsd::from_difference(charges.exact_cost, max_billed_usd).clamp_to_unsigned();
    let mut totals_by_group = BTreeMap::<_, (Usd, u64)>::new();
    for (budget_group, upper_bound) in charges.upper_bounds.values() {
        let (sum, call_count) = totals_by_group.entry(budget_group).or_default();
        *sum = sum.saturating_add(*upper_bound);
        *call_count += 1;
    }
    let is_exact = totals_by_group.len() == 1 || retained_usd == Usd::ZERO;
    let plan_correction = |(&call_id, (budget_group, previous_usd)): (&i64, &(BudgetGroup, Usd))| {
        let (group_total, call_count) = totals_by_group[budget_group];
        // An earlier correction may have rounded each call up by one nanodollar.
        let exceeds_bill = group_total > retained_usd.saturating_add(Usd(call_count));
        exceeds_bill.then(|| Correction {
            day: date,
            call_id,
            previous_usd: *previous_usd,
            cost_usd: previous_usd.mul_div_ceil(retained_usd.0, group_total.0),
            is_exact,
        })
    };
    charges.upper_bounds.iter().filter_map(plan_correction).collect()
}

impl Tolerance {
    fn compute_allowed_drift(self, bill: Usd) -> Usd {
        match self {
            Self::Percent(percent) => bill.mul_div_ceil(percent, Usd::from_dollars(100).0).max(CENT),
            Self::Dollars(dollars) => dollars,
        }
    }
}

impl FromStr for Tolerance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let result = match text.trim().strip_suffix('%') {
            Some(percent) => percent.parse().map(|Usd(billionths)| Self::Percent(billionths)),
            None => text.parse().map(Self::Dollars),
        };
        result.map_err(|_| "expected a percentage such as 2%, or dollars such as 0.50")
    }
}

impl SignedUsd {
    /// Returns `to - from`.
    pub fn from_difference(from: Usd, to: Usd) -> Self {
        Self(i128::from(to.0) - i128::from(from.0))
    }

    pub fn clamp_to_unsigned(self) -> Usd {
        Usd(self.0.max(0).try_into().unwrap_or(u64::MAX))
    }
}

impl fmt::Display for SignedUsd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.0 < 0 { "-" } else { "" }, Self(self.0.abs()).clamp_to_unsigned())
    }
}

impl Serialize for SignedUsd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
