//! Deserializes scalar settings from their text.

use std::fmt;

use serde::Deserializer;
use serde::de::{self, Visitor};

/// Deserializes a number or a string by parsing its text, so that `0.1` is not rounded to a binary fraction.
pub fn deserialize_scalar<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &'static str,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    deserializer.deserialize_any(ScalarVisitor { expected, parse })
}

struct ScalarVisitor<F> {
    expected: &'static str,
    parse: F,
}

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for ScalarVisitor<F> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// Deserializes one of `keywords`, ignoring case.
pub fn deserialize_keyword<'de, D: Deserializer<'de>, T: Copy>(
    deserializer: D,
    keywords: &[(&str, T)],
) -> Result<T, D::Error> {
    deserialize_scalar(deserializer, "a keyword in quotes", |text| {
        let matching_entry = keywords.iter().find(|(keyword, _)| keyword.eq_ignore_ascii_case(text.trim()));
        matching_entry.map(|(_, value)| *value).ok_or_else(|| {
            let valid_keywords: Vec<_> = keywords.iter().map(|(keyword, _)| format!("`{keyword}`")).collect();
            format!("unknown value `{text}`, expected one of {}", valid_keywords.join(", "))
        })
    })
}
