//! The rules that define a surge of each signal.
//!
//! Real traffic is too bursty for any multiple of the mean or the standard deviation to separate a surge from a busy
//! hour. A rule therefore requires a shape in the recent steps to exceed both a multiple of the baseline median and a
//! multiple of the same shape's earlier peak.

use super::finding::{Signal, format_dollars, format_number};
use super::{HOUR_MS, SLOT_MS};

pub const STEPS_PER_HOUR: usize = (HOUR_MS / SLOT_MS) as usize;
const STEPS_PER_DAY: usize = 24 * STEPS_PER_HOUR;
/// Until this number of steps is recorded, a baseline below the floor is treated as test traffic and opens no alert.
pub const WARM_UP_STEPS: usize = 6 * STEPS_PER_HOUR;
/// One hour, plus the preceding half hour from which an increase is measured.
pub const WINDOW_STEPS: usize = STEPS_PER_HOUR + 3;

/// A statistic of the recent steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The last step.
    Spike,
    /// The hour's minimum, minus the maximum of the preceding twenty minutes.
    Step,
    /// The plateau, minus the maximum of the preceding half hour. It tolerates dips and gradual increases.
    Ramp,
    /// The mean of the lower half of the hour's steps, regardless of the rate of increase.
    Plateau,
}

/// A value for each [`Shape`].
pub type ShapeLevels = [f32; 4];

pub fn compute_shape_levels(steps: &[f32; WINDOW_STEPS]) -> ShapeLevels {
    let [earliest_prior, middle_prior, latest_prior, hour_steps @ ..] = *steps;
    let last_step = hour_steps[STEPS_PER_HOUR - 1];
    // Steps are non-negative, so their bit patterns have the same order and are faster to sort.
    let mut bits = hour_steps.map(f32::to_bits);
    bits.sort_unstable();
    let sorted_steps = bits.map(f32::from_bits);
    let plateau = compute_mean(&sorted_steps[..STEPS_PER_HOUR / 2]);
    let step_increase = sorted_steps[0] - middle_prior.max(latest_prior);
    let ramp_increase = plateau - earliest_prior.max(middle_prior).max(latest_prior);
    [last_step, step_increase, ramp_increase, plateau]
}

pub fn compute_mean(steps: &[f32]) -> f32 {
    steps.iter().sum::<f32>() / steps.len() as f32
}

/// Selects the daily peak that a shape must exceed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReferencePeak {
    Highest,
    /// Prevents one outlier day from suppressing the rule for a week.
    SecondHighest,
    /// Excludes today, because a ramp of many hours would keep raising today's peak.
    BeforeToday,
}

#[derive(Debug)]
pub struct Rule {
    pub shape: Shape,
    pub baseline_multiplier: f32,
    pub reference_peak: ReferencePeak,
    pub peak_multiplier: f32,
    /// The minimum number of recorded steps with usage.
    pub warm_up_steps: usize,
    /// The words that follow "Observed 90 requests a minute" in a finding.
    pub description: &'static str,
}

const VOLUME_RULES: [Rule; 4] = [
    Rule {
        shape: Shape::Step,
        baseline_multiplier: 7.0,
        reference_peak: ReferencePeak::SecondHighest,
        peak_multiplier: 3.0,
        warm_up_steps: 10,
        description: "throughout an hour",
    },
    Rule {
        shape: Shape::Ramp,
        baseline_multiplier: 4.0,
        reference_peak: ReferencePeak::Highest,
        peak_multiplier: 2.5,
        warm_up_steps: WARM_UP_STEPS,
        description: "in a one-hour ramp",
    },
    Rule {
        shape: Shape::Plateau,
        baseline_multiplier: 7.0,
        reference_peak: ReferencePeak::BeforeToday,
        peak_multiplier: 5.0,
        warm_up_steps: STEPS_PER_DAY,
        description: "over an hour",
    },
    Rule {
        shape: Shape::Spike,
        baseline_multiplier: 7.0,
        reference_peak: ReferencePeak::Highest,
        peak_multiplier: 10.0,
        warm_up_steps: WARM_UP_STEPS,
        description: "over ten minutes",
    },
];

/// The mean size of calls varies much less than their rate.
const SIZE_RULES: [Rule; 1] = [Rule {
    shape: Shape::Spike,
    baseline_multiplier: 3.0,
    reference_peak: ReferencePeak::Highest,
    peak_multiplier: 2.0,
    warm_up_steps: 10,
    description: "in the latest calls",
}];

/// How one signal is evaluated and formatted.
#[derive(Debug)]
pub struct SignalConfig {
    pub signal: Signal,
    pub rules: &'static [Rule],
    /// The level below which no shape opens an alert, regardless of the baseline.
    pub floor: f32,
    /// The number of steps that the baseline median covers. Each is stored in one byte.
    pub baseline_step_count: usize,
    pub format_value: fn(f64) -> String,
    pub unit: &'static str,
}

pub const REQUESTS_CONFIG: SignalConfig = SignalConfig {
    signal: Signal::Requests,
    rules: &VOLUME_RULES,
    floor: 5.0,
    baseline_step_count: 7 * STEPS_PER_DAY,
    format_value: format_number,
    unit: "requests a minute",
};
pub const CONCURRENCY_CONFIG: SignalConfig = SignalConfig {
    signal: Signal::Concurrency,
    rules: &VOLUME_RULES,
    floor: 1.0,
    baseline_step_count: 3 * STEPS_PER_DAY,
    format_value: format_number,
    unit: "calls in flight",
};
pub const SPEND_CONFIG: SignalConfig = SignalConfig {
    signal: Signal::Spend,
    rules: &VOLUME_RULES,
    floor: 0.5,
    baseline_step_count: 7 * STEPS_PER_DAY,
    format_value: format_dollars,
    unit: "an hour",
};
pub const INPUT_TOKENS_CONFIG: SignalConfig = SignalConfig {
    signal: Signal::InputTokens,
    rules: &SIZE_RULES,
    floor: 1000.0,
    baseline_step_count: STEPS_PER_DAY / 2,
    format_value: format_number,
    unit: "input tokens a call",
};
pub const OUTPUT_TOKENS_CONFIG: SignalConfig = SignalConfig {
    signal: Signal::OutputTokens,
    rules: &SIZE_RULES,
    floor: 250.0,
    baseline_step_count: STEPS_PER_DAY / 2,
    format_value: format_number,
    unit: "output tokens a call",
};
