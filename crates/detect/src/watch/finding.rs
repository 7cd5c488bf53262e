//! The results that the detectors report.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

/// The metric that an alert concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Requests,
    InputTokens,
    OutputTokens,
    Concurrency,
    Spend,
    Errors,
    Sweep,
}

impl Signal {
    pub const ALL: [Self; 7] = [
        Self::Requests,
        Self::InputTokens,
        Self::OutputTokens,
        Self::Concurrency,
        Self::Spend,
        Self::Errors,
        Self::Sweep,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::InputTokens => "input_tokens",
            Self::OutputTokens => "output_tokens",
            Self::Concurrency => "concurrency",
            Self::Spend => "spend",
            Self::Errors => "errors",
            Self::Sweep => "sweep",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|signal| signal.name() == name)
    }
}

/// A change in the state of an alert. A subject has at most one open alert per signal.
#[derive(Clone, Debug, PartialEq)]
pub enum AlertChange {
    Opened(Finding),
    Closed(Signal),
}

/// The evidence for a new alert. It contains no prompt text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub signal: Signal,
    /// The end of the evaluated interval.
    pub time: Millis,
    /// `observed` and `baseline` are in the unit that `message` states.
    #[serde(rename = "seen")]
    pub observed: f64,
    #[serde(rename = "usual")]
    pub baseline: f64,
    /// One sentence, which does not name the subject.
    pub message: String,
    pub reasons: Vec<String>,
    /// The first keys that participated in a distributed sweep.
    pub keys: Vec<Arc<str>>,
}

/// Formats `number` with two decimals below 1, one below 10, and none otherwise.
pub(super) fn format_number(number: f64) -> String {
    let decimal_count = [10.0, 1.0].into_iter().filter(|&bound| number < bound).count();
    format!("{number:.decimal_count$}")
}

pub(super) fn format_dollars(amount: f64) -> String {
    let decimal_count = if amount < 0.01 { 4 } else { 2 };
    format!("${amount:.decimal_count$}")
}

pub(super) fn format_percent(share: f64) -> String {
    let decimal_count = usize::from(share > 0.0 && share < 0.1);
    format!("{:.decimal_count$}%", share * 100.0)
}

/// Returns 0 unless `denominator` is positive.
pub(super) fn divide_or_zero(numerator: impl Into<f64>, denominator: impl Into<f64>) -> f64 {
    let denominator = denominator.into();
    if denominator > 0.0 { numerator.into() / denominator } else { 0.0 }
}
