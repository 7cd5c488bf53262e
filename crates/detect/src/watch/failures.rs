//! Detects a statistically significant increase in errors and timeouts.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;
use statrs::distribution::{Binomial, DiscreteCDF};

use super::REBASELINE_AFTER_MS;
use super::aggregator::UsageCounters;
use super::baseline::push_bounded;
use super::finding::{Finding, Signal, divide_or_zero, format_percent};
use super::rules::STEPS_PER_HOUR;

const WARM_UP_CALLS: f32 = 100.0;
/// Failures are correlated, and with enough calls any change is significant. The test is therefore against this
/// multiple of the baseline odds, and against a rate of at least `MIN_TOLERATED_RATE`.
const BASELINE_ODDS_MULTIPLIER: f64 = 3.0;
const MIN_TOLERATED_RATE: f64 = 0.02;
const SIGNIFICANCE_LEVEL: f64 = 1e-6;
/// The baseline's decay per slot with calls, which gives a half-life of about 500 slots.
const DECAY_FACTOR: f32 = 0.9986;
/// An alert closes after this number of calls at a tolerated failure rate.
const MIN_CALLS_TO_CLOSE: f32 = 20.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FailureRateDetector {
    /// The most recent slots with calls. A slot is added to the baseline when it is evicted.
    recent_slots: VecDeque<CallCounts>,
    baseline: CallCounts,
    open_since: Option<Millis>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct CallCounts {
    sent_count: f32,
    failure_count: f32,
    timeout_count: f32,
}

impl FailureRateDetector {
    pub fn is_open(&self) -> bool {
        self.open_since.is_some()
    }

    /// Replaces each stored time that is later than `now`.
    pub fn rewind_to(&mut self, now: Millis) {
        self.open_since = self.open_since.map(|open_since| open_since.min(now));
    }

    /// Closes the alert and discards its calls, so that they never enter the baseline.
    pub fn close_alert(&mut self) {
        if self.open_since.take().is_some() {
            self.recent_slots.clear();
        }
    }

    /// Processes the slot that ended at `time`. Returns a finding if it opens an alert.
    pub fn process_slot(&mut self, counters: &UsageCounters, time: Millis) -> Option<Finding> {
        let failure_count = counters.error_count + counters.timeout_count;
        let slot = CallCounts {
            sent_count: (counters.success_count + failure_count) as f32,
            failure_count: failure_count as f32,
            timeout_count: counters.timeout_count as f32,
        };
        if slot.sent_count == 0.0 {
            return None;
        }
        if let Some(oldest_slot) =
            push_bounded(&mut self.recent_slots, STEPS_PER_HOUR, slot).filter(|_| !self.is_open())
        {
            self.baseline = oldest_slot.add_weighted(self.baseline, DECAY_FACTOR);
        }
        let odds = BASELINE_ODDS_MULTIPLIER * self.baseline.failure_rate();
        let tolerated_rate = (odds / (odds + 1.0 - self.baseline.failure_rate())).clamp(MIN_TOLERATED_RATE, 1.0);
        if let Some(opened_at) = self.open_since {
            let window_counts = self.iter_suffix_sums().last()?;
            let recent_counts =
                self.iter_suffix_sums().find(|counts| counts.sent_count >= MIN_CALLS_TO_CLOSE).unwrap_or(window_counts);
            if time - opened_at >= REBASELINE_AFTER_MS {
                self.baseline = CallCounts::default()
                    .add_weighted(window_counts, (WARM_UP_CALLS / window_counts.sent_count).max(1.0));
                self.close_alert();
            } else if recent_counts.failure_rate() <= tolerated_rate {
                self.close_alert();
            }
            return None;
        }
        if slot.failure_count == 0.0 || self.baseline.sent_count < WARM_UP_CALLS {
            return None;
        }
        let significant_counts =
            self.iter_suffix_sums().find(|counts| counts.is_significantly_above(tolerated_rate))?;
        self.open_since = Some(time);
        Some(self.build_finding(significant_counts, time))
    }

    /// Iterates over the totals of the last slot, the last two slots, and so on.
    fn iter_suffix_sums(&self) -> impl Iterator<Item = CallCounts> {
        self.recent_slots.iter().rev().scan(CallCounts::default(), |sum, slot| {
            *sum = sum.add_weighted(*slot, 1.0);
            Some(*sum)
        })
    }

    fn build_finding(&self, counts: CallCounts, time: Millis) -> Finding {
        let observed = counts.failure_rate();
        let baseline = self.baseline.failure_rate();
        let CallCounts { sent_count, failure_count, timeout_count } = counts;
        Finding {
            signal: Signal::Errors,
            time,
            observed,
            baseline,
            message: format!(
                "Observed failures in {} of {sent_count} calls, against a baseline of {}.",
                format_percent(observed),
                format_percent(baseline)
            ),
            reasons: vec![format!("errors: {}", failure_count - timeout_count), format!("timeouts: {timeout_count}")],
            keys: Vec::new(),
        }
    }
}

impl CallCounts {
    fn add_weighted(self, other: Self, weight: f32) -> Self {
        Self {
            sent_count: self.sent_count + weight * other.sent_count,
            failure_count: self.failure_count + weight * other.failure_count,
            timeout_count: self.timeout_count + weight * other.timeout_count,
        }
    }

    fn failure_rate(&self) -> f64 {
        divide_or_zero(self.failure_count, self.sent_count)
    }

    fn is_significantly_above(&self, rate: f64) -> bool {
        let compute_p_value = |binomial: Binomial| binomial.sf(self.failure_count as u64 - 1);
        self.failure_rate() > rate
            && Binomial::new(rate, self.sent_count as u64)
                .is_ok_and(|binomial| compute_p_value(binomial) < SIGNIFICANCE_LEVEL)
    }
}
