//! The value types of the settings file.
//!
//! Each type is validated during deserialization, because only then does an error include the line number.

mod patterns;
mod scalar;
mod schema;

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use bytesize::ByteSize;
use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::patterns::Patterns;
pub use self::scalar::{deserialize_keyword, deserialize_scalar};

/// An integer in the range `MIN..=MAX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Count<const MIN: u64 = 1, const MAX: u64 = 1_000_000_000>(pub u64);

impl<const MIN: u64, const MAX: u64> From<Count<MIN, MAX>> for u64 {
    fn from(count: Count<MIN, MAX>) -> Self {
        count.0
    }
}

impl<const MIN: u64, const MAX: u64> From<Count<MIN, MAX>> for Option<u64> {
    fn from(count: Count<MIN, MAX>) -> Self {
        Some(count.0)
    }
}

impl<'de, const MIN: u64, const MAX: u64> Deserialize<'de> for Count<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, "an integer", |text| match text.trim().parse() {
            Ok(count) if (MIN..=MAX).contains(&count) => Ok(Self(count)),
            _ => Err(format!("expected an integer from {MIN} to {MAX}, not {text}")),
        })
    }
}

/// A duration such as `"30s"`, `"15m"` or `"90d"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    const MAX_DURATION: SignedDuration = SignedDuration::from_hours(24 * 3650);

    pub fn from_millis(millis: i64) -> Self {
        Self(Duration::from_millis(millis.max(0).unsigned_abs()))
    }

    pub fn as_millis(self) -> i64 {
        self.0.as_millis() as i64
    }
}

impl std::str::FromStr for Period {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = text.trim().to_lowercase().parse::<Span>();
        match span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())) {
            Ok(duration) if !duration.is_negative() && duration <= Self::MAX_DURATION => {
                Ok(Self(duration.unsigned_abs()))
            }
            _ => Err(format!(
                r#"`{text}` is not a duration up to 3650 days; include a unit, as in "30s", "15m" or "90d""#
            )),
        }
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", SignedDuration::try_from(self.0).unwrap_or(SignedDuration::MAX))
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, r#"a duration such as "30s""#, str::parse)
    }
}

impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A fraction from 0 to 1, such as `0.8` or `"80%"`.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Share(pub f64);

impl<'de> Deserialize<'de> for Share {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, "a share such as 0.8", |text| {
            let (number, divisor) = text.trim().strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
            let share = number.trim().parse::<f64>().ok().map(|number| number / divisor);
            let share = share.filter(|share| (0.0..=1.0).contains(share));
            share.map(Self).ok_or_else(|| format!(r#"`{text}` is not a share; use a format such as 0.8 or "80%""#))
        })
    }
}

/// A setting that is `false`, `true`, or a table of options.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Switch<T> {
    #[default]
    Off,
    On,
    Configured(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Switch<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct SwitchVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for SwitchVisitor<T> {
            type Value = Switch<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("true, false, or a table")
            }

            fn visit_bool<E: de::Error>(self, is_on: bool) -> Result<Self::Value, E> {
                Ok(if is_on { Switch::On } else { Switch::Off })
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
                T::deserialize(MapAccessDeserializer::new(table)).map(Switch::Configured)
            }
        }

        deserializer.deserialize_any(SwitchVisitor(PhantomData))
    }
}

/// A byte size such as `"32KiB"`, from 64 to `MAX`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size<const MAX: u64 = { bytesize::GIB }>(pub u64);

impl<const MAX: u64> fmt::Display for Size<MAX> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ByteSize(self.0).fmt(f)
    }
}

impl<'de, const MAX: u64> Deserialize<'de> for Size<MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserialize_scalar(deserializer, r#"a size such as "32KiB""#, |text| match text.trim().parse() {
            Ok(ByteSize(bytes)) if (64..=MAX).contains(&bytes) => Ok(Self(bytes)),
            _ => Err(format!(
                r#"`{text}` is not a size from 64 bytes to {}; use a format such as "32KiB" or "8MiB""#,
                Self(MAX)
            )),
        })
    }
}

/// A validation error that involves several settings, with the path of the key to report it at.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct SettingsError {
    pub path: Vec<String>,
    pub message: String,
}

impl SettingsError {
    pub fn new(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: path.iter().map(|&key| key.to_owned()).collect(), message: message.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_value<T: serde::de::DeserializeOwned>(value: &str) -> Option<T> {
        toml::from_str::<std::collections::HashMap<String, T>>(&format!("x = {value}")).ok()?.remove("x")
    }

    #[test]
    fn periods_require_a_unit() {
        assert_eq!(parse_value(r#""15m""#), Some(Period(Duration::from_secs(900))));
        assert_eq!(parse_value(r#""30 Seconds""#), Some(Period(Duration::from_secs(30))));
        assert_eq!(parse_value(r#""2d""#), Some(Period(Duration::from_secs(172_800))));
        for invalid_value in ["30", r#""-5s""#, r#""1 month""#] {
            assert_eq!(parse_value::<Period>(invalid_value), None, "{invalid_value}");
        }
    }

    #[test]
    fn sizes_accept_binary_and_decimal_units() {
        assert_eq!(parse_value::<Size>(r#""32KiB""#), Some(Size(32_768)));
        assert_eq!(parse_value::<Size>(r#""32 kb""#), Some(Size(32_000)));
        assert_eq!(parse_value::<Size>("4096"), Some(Size(4096)));
        assert_eq!(parse_value::<Size>("32"), None);
    }

    #[test]
    fn counts_must_be_integers_in_range() {
        assert_eq!(parse_value::<Count>("1e6"), Some(Count(1_000_000)));
        for invalid_value in ["0", "-1", "1.5", "true"] {
            assert_eq!(parse_value::<Count>(invalid_value), None, "{invalid_value}");
        }
    }
}
