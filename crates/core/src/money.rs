//! US dollar amounts, stored as integer nano-dollars so that sums are exact.

use std::fmt;
use std::str::FromStr;

use rust_decimal::Decimal;
use rust_decimal::prelude::ToPrimitive;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::setting;

pub const NANOS_PER_DOLLAR: u64 = 1_000_000_000;
const MAX_DOLLARS: u64 = 1_000_000_000;

/// An amount in nano-dollars. It is formatted in dollars, as a decimal with full precision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Usd(pub u64);

impl Usd {
    pub const ZERO: Self = Self(0);

    pub const fn from_dollars(dollars: u64) -> Self {
        Self(dollars * NANOS_PER_DOLLAR)
    }

    /// Rounds an externally supplied amount to the nearest nano-dollar. A negative amount becomes zero.
    pub fn from_float(dollars: f64) -> Self {
        Self((dollars * NANOS_PER_DOLLAR as f64).round() as u64)
    }

    /// Converts to dollars for metrics and statistics. The ledger never uses floats.
    pub fn to_float(self) -> f64 {
        self.0 as f64 / NANOS_PER_DOLLAR as f64
    }

    pub fn saturating_add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }

    pub fn saturating_mul(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }

    /// Multiplies by `numerator / denominator`, rounding up and saturating.
    pub fn mul_div_ceil(self, numerator: u64, denominator: u64) -> Self {
        let nanos = (u128::from(self.0) * u128::from(numerator)).div_ceil(denominator.into());
        Self(nanos.try_into().unwrap_or(u64::MAX))
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fraction = self.0 % NANOS_PER_DOLLAR;
        let mut digit_count = 9;
        while digit_count > 2 && fraction.is_multiple_of(10) {
            fraction /= 10;
            digit_count -= 1;
        }
        write!(f, "{}.{fraction:0digit_count$}", self.0 / NANOS_PER_DOLLAR)
    }
}

impl FromStr for Usd {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let dollars = Decimal::from_str(text.trim().trim_start_matches('$'))
            .map_err(|_| format!("`{text}` is not an amount of dollars; use a format such as 5 or 1200.50"))?;
        if dollars < Decimal::ZERO || dollars > MAX_DOLLARS.into() {
            return Err(format!("an amount of dollars must be between 0 and {MAX_DOLLARS}"));
        }
        let nanos = dollars * Decimal::from(NANOS_PER_DOLLAR);
        match nanos.to_u64() {
            Some(integer_nanos) if nanos.is_integer() => Ok(Self(integer_nanos)),
            _ => Err(format!("{text} has more than nine decimal places")),
        }
    }
}

crate::impl_json_schema!(Usd, { "type": ["string", "number"], "description": "US dollars. The gateway writes a decimal string." });

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        setting::deserialize_scalar(deserializer, "an amount of dollars", str::parse)
    }
}

/// Serializes an amount as integer nano-dollars. Unlike the decimal form, this is not limited to `MAX_DOLLARS`.
pub mod nanos {
    use super::*;

    pub fn serialize<S: Serializer>(amount: &Usd, serializer: S) -> Result<S::Ok, S::Error> {
        amount.0.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Usd, D::Error> {
        u64::deserialize(deserializer).map(Usd)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_at_least_two_decimals_without_losing_precision() {
        let formatted_amounts = [0, 1, 50_000_000, 1_234_500_000].map(|nanos| Usd(nanos).to_string());
        assert_eq!(formatted_amounts, ["0.00", "0.000000001", "0.05", "1.2345"]);
    }

    #[test]
    fn parses_amounts_exactly() {
        assert_eq!("0.1".parse(), Ok(Usd(100_000_000)));
        assert_eq!(" $5 ".parse(), Ok(Usd::from_dollars(5)));
        assert_eq!("100000000.000000001".parse(), Ok(Usd(100_000_000_000_000_001)));
    }

    #[test]
    fn rejects_ambiguous_out_of_range_and_inexact_amounts() {
        for text in ["1,000", "0,5", "-1", "NaN", "inf", "", "0.0000000001", "1000000001"] {
            assert!(text.parse::<Usd>().is_err(), "{text}");
        }
    }
}
