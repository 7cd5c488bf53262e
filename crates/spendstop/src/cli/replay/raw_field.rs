//! Lenient parsing of a log field, which may hold a number as a string or a string as a number.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Result, bail};
use serde::de::Visitor;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use spendstop_core::refusal::quote_name;

const MAX_COUNT: f64 = 1e15;

/// An optional JSON value whose type is checked when it is parsed.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct RawField<'a>(#[serde(borrow)] pub Option<&'a RawValue>);

impl<'a> RawField<'a> {
    /// Returns a string or a number as trimmed text. An empty string is treated as absent.
    pub fn parse_text(self, field_name: &str) -> Result<Option<Cow<'a, str>>> {
        let Some(json) = self.0.map(RawValue::get) else { return Ok(None) };
        let text: Cow<str> = match json.as_bytes()[0] {
            b'"' if !json.contains('\\') => json[1..json.len() - 1].trim().into(),
            b'"' => serde_json::Deserializer::from_str(json).deserialize_bytes(LossyStringVisitor)?.into(),
            b'-' | b'0'..=b'9' => json.into(),
            _ => bail!("`{field_name}` is neither a string nor a number"),
        };
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub fn parse_number(self, field_name: &str, max_value: f64) -> Result<Option<f64>> {
        let Some(text) = self.parse_text(field_name)? else { return Ok(None) };
        match text.trim_start_matches('$').parse() {
            Ok(number) if (0.0..=max_value).contains(&number) => Ok(Some(number)),
            _ => bail!("`{field_name}` is {}, which is not a plain number from 0 to {max_value}", quote_name(&text)),
        }
    }

    pub fn parse_integer(self, field_name: &str) -> Result<Option<u64>> {
        match self.parse_number(field_name, MAX_COUNT)? {
            Some(number) if number.fract() != 0.0 => bail!("`{field_name}` is {number}, which is not an integer"),
            number => Ok(number.map(|number| number as u64)),
        }
    }
}

/// Deserializes a string as bytes, because a truncated string may end in an unpaired surrogate.
struct LossyStringVisitor;

impl Visitor<'_> for LossyStringVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).trim().to_owned())
    }
}
