//! A provider's bill, from either its API or a CSV export.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;

use anyhow::{Context, ensure};
use jiff::ToSpan;
use jiff::civil::Date;
use spendstop_core::money::{NANOS_PER_DOLLAR, Usd};
use spendstop_protocol::{ApiFamily, ProviderKind};

pub const CENT: Usd = Usd(NANOS_PER_DOLLAR / 100);
/// The subaccount of a line item that names no project or workspace.
const DEFAULT_SUBACCOUNT: &str = "default";

/// A provider whose bills can be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Provider {
    OpenAi,
    Anthropic,
}

/// One row of a bill.
pub struct LineItem {
    pub day: Date,
    /// The ID and the name of the project or workspace, where available.
    pub subaccount_identifiers: Vec<String>,
    /// In nanodollars; negative for a credit. `None` only records that the bill covers the day.
    pub amount_nanos: Option<i64>,
}

/// Billed amounts per UTC day.
pub struct Bill {
    pub provider: Provider,
    pub first_day: Date,
    pub last_day: Date,
    /// The bill is known to have been created on or after this day.
    earliest_creation_date: Date,
    billed_by_day: BTreeMap<Date, DailyBill>,
}

/// The billed amounts of one UTC day.
#[derive(Default)]
pub struct DailyBill {
    /// Nanodollars per project or workspace.
    pub nanos_by_subaccount: BTreeMap<String, i64>,
    /// The maximum error of the sum, if the line items were rounded to cents.
    pub max_rounding_error: Usd,
}

impl Provider {
    pub const ALL: [Self; 2] = [Self::OpenAi, Self::Anthropic];

    pub fn kind(self) -> ProviderKind {
        match self {
            Self::OpenAi => ProviderKind::OpenAi,
            Self::Anthropic => ProviderKind::Anthropic,
        }
    }

    pub fn api_family(self) -> ApiFamily {
        match self {
            Self::OpenAi => ApiFamily::OpenAi,
            Self::Anthropic => ApiFamily::Anthropic,
        }
    }

    pub fn admin_key_variable(self) -> &'static str {
        match self {
            Self::OpenAi => "OPENAI_ADMIN_KEY",
            Self::Anthropic => "ANTHROPIC_ADMIN_KEY",
        }
    }

    /// The provider's term for a subdivision of an account.
    pub fn subaccount_term(self) -> &'static str {
        match self {
            Self::OpenAi => "project",
            Self::Anthropic => "workspace",
        }
    }
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::OpenAi { "OpenAI" } else { "Anthropic" })
    }
}

impl LineItem {
    fn iter_subaccount_names(&self) -> impl Iterator<Item = &str> {
        self.subaccount_identifiers
            .iter()
            .map(String::as_str)
            .chain(self.subaccount_identifiers.is_empty().then_some(DEFAULT_SUBACCOUNT))
    }

    fn subaccount_label(&self) -> &str {
        self.subaccount_identifiers.first().map_or(DEFAULT_SUBACCOUNT, String::as_str)
    }

    fn belongs_to(&self, subaccount: &str) -> bool {
        self.iter_subaccount_names().any(|name| name.to_lowercase() == subaccount.trim().to_lowercase())
    }

    fn matches_filter(&self, subaccounts: &[String]) -> bool {
        subaccounts.is_empty() || subaccounts.iter().any(|subaccount| self.belongs_to(subaccount))
    }
}

impl Bill {
    /// Sums the line items of `subaccounts` (projects or workspaces), or all line items if `subaccounts` is empty.
    pub fn new(
        provider: Provider,
        line_items: &[LineItem],
        subaccounts: &[String],
        date_range: RangeInclusive<Date>,
        earliest_creation_date: Date,
    ) -> anyhow::Result<Self> {
        let iter_charges = || line_items.iter().filter(|line_item| line_item.amount_nanos.is_some());
        // A misspelled subaccount would produce an empty bill, which `--correct` would then apply.
        for subaccount in subaccounts {
            let known_names: BTreeSet<_> = iter_charges().flat_map(LineItem::iter_subaccount_names).collect();
            let subaccount_term = provider.subaccount_term();
            ensure!(
                iter_charges().any(|line_item| line_item.belongs_to(subaccount)),
                "{provider}'s bill has no {subaccount_term} {subaccount:?}, only {known_names:?}"
            );
        }
        let mut billed_by_day: BTreeMap<_, _> =
            line_items.iter().map(|line_item| (line_item.day, DailyBill::default())).collect();
        for line_item in iter_charges().filter(|line_item| line_item.matches_filter(subaccounts)) {
            let sum = billed_by_day
                .entry(line_item.day)
                .or_default()
                .nanos_by_subaccount
                .entry(line_item.subaccount_label().to_owned())
                .or_default();
            *sum = sum.saturating_add(line_item.amount_nanos.unwrap_or_default());
        }
        Ok(Self {
            provider,
            first_day: *date_range.start(),
            last_day: *date_range.end(),
            earliest_creation_date,
            billed_by_day,
        })
    }

    /// An export has no creation date, so the day of its last charge is used as a lower bound.
    pub fn from_export(
        provider: Provider,
        line_items: &[LineItem],
        subaccounts: &[String],
        today: Date,
    ) -> anyhow::Result<Self> {
        let iter_days = || line_items.iter().map(|line_item| line_item.day);
        let (first_day, last_day) =
            iter_days().min().zip(iter_days().max()).context("the file has no rows under its header")?;
        let iter_charges = || line_items.iter().filter(|line_item| line_item.amount_nanos.is_some());
        let earliest_creation_date =
            iter_charges().map(|line_item| line_item.day).max().unwrap_or(first_day).min(today);
        let mut bill =
            Self::new(provider, line_items, subaccounts, first_day..=last_day.min(today), earliest_creation_date)?;
        if line_items
            .iter()
            .filter_map(|line_item| line_item.amount_nanos)
            .all(|amount| amount % CENT.0.cast_signed() == 0)
        {
            for line_item in iter_charges().filter(|line_item| line_item.matches_filter(subaccounts)) {
                let daily_bill = bill.billed_by_day.entry(line_item.day).or_default();
                daily_bill.max_rounding_error = daily_bill.max_rounding_error.saturating_add(CENT.mul_div_ceil(1, 2));
            }
        }
        Ok(bill)
    }

    pub fn get_daily_bill(&self, day: Date) -> Option<&DailyBill> {
        self.billed_by_day.get(&day)
    }

    /// Neither provider marks a day as final, so a day counts as closed once the entire following day has passed.
    pub fn is_day_closed(&self, day: Date) -> bool {
        day + 1.day() < self.earliest_creation_date
    }
}

impl DailyBill {
    pub fn total_cost(&self) -> Usd {
        Usd(self
            .nanos_by_subaccount
            .values()
            .fold(0_i64, |sum, amount| sum.saturating_add(*amount))
            .max(0)
            .cast_unsigned())
    }
}

/// Parses a decimal or scientific `number` of units. It uses `f64` because providers send more digits and larger
/// exponents than a decimal type accepts, such as `0E-6176`.
pub fn parse_nanodollars(number: &str, units_per_dollar: u32) -> Option<i64> {
    let dollars = number.parse::<f64>().ok()? / f64::from(units_per_dollar);
    (dollars.abs() <= 1e9).then(|| Usd::from_float(dollars.abs()).0.cast_signed() * dollars.signum() as i64)
}

pub fn check_currency(currency: &str) -> anyhow::Result<()> {
    ensure!(currency.is_empty() || currency.eq_ignore_ascii_case("usd"), "the currency is {currency:?}, not USD");
    Ok(())
}
