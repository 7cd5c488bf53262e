//! Tracks one signal per step, and keeps an alert open during a surge.

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

use super::baseline::Baseline;
use super::finding::Finding;
use super::rules::{
    ReferencePeak, Rule, STEPS_PER_HOUR, Shape, ShapeLevels, SignalConfig, WARM_UP_STEPS, WINDOW_STEPS, compute_mean,
    compute_shape_levels,
};
use super::{DAY_MS, HOUR_MS, REBASELINE_AFTER_MS};

/// A step enters the baseline one hour late, so that a surge is never compared with its own start.
const LEARNING_LAG_STEPS: usize = STEPS_PER_HOUR;
/// After this number of empty steps, further empty steps do not change the state.
pub const HISTORY_STEPS: usize = WINDOW_STEPS + LEARNING_LAG_STEPS;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SurgeDetector {
    /// The recent steps, oldest first. All levels are multiples of the signal's floor.
    steps: [f32; HISTORY_STEPS],
    baseline: Baseline,
    alert: Option<OpenAlert>,
    /// The number of steps that belong to an alert and have not yet entered the baseline.
    alerted_step_count: u8,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct OpenAlert {
    opened_at: Millis,
    /// The alert stays open while the hourly mean exceeds this, because rules stop matching once a surge levels off.
    sustain_level: f32,
    /// The last time at which a rule matched or `sustain_level` was exceeded.
    last_exceeded_at: Millis,
}

impl SurgeDetector {
    pub fn is_open(&self) -> bool {
        self.alert.is_some()
    }

    /// Replaces each stored time that is later than `now`.
    pub fn rewind_to(&mut self, now: Millis) {
        self.baseline.rewind_to_day(now.div_euclid(DAY_MS) as i32);
        if let Some(alert) = &mut self.alert {
            alert.opened_at = alert.opened_at.min(now);
            alert.last_exceeded_at = alert.last_exceeded_at.min(now);
        }
    }

    pub fn close_alert(&mut self) {
        self.alert = None;
    }

    /// Processes the step that ended at `time`. Returns a finding if it opens an alert.
    pub fn process_step(&mut self, config: &SignalConfig, value: f64, time: Millis) -> Option<Finding> {
        if value == 0.0 && self.steps == [0.0; HISTORY_STEPS] && !self.is_open() {
            return None;
        }
        self.steps.copy_within(1.., 0);
        self.steps[HISTORY_STEPS - 1] = value as f32 / config.floor;
        self.update_baseline(config, time);
        let window = self.steps.last_chunk().expect("HISTORY_STEPS exceeds WINDOW_STEPS");
        // No shape exceeds its highest step, so skip the computation below the floor, where most keys stay.
        let shape_levels = window.iter().any(|&step| step >= 1.0).then(|| compute_shape_levels(window));
        let violated_rule = shape_levels
            .and_then(|shape_levels| config.rules.iter().find(|rule| self.violates_rule(rule, &shape_levels)));
        let hourly_mean = self.compute_hourly_mean();
        let mut finding = None;
        match (self.alert, violated_rule) {
            (Some(alert), _) if time - alert.opened_at >= REBASELINE_AFTER_MS => {
                self.baseline.promote_alerted_peaks();
                self.alert = None;
                self.alerted_step_count = 0;
            }
            (Some(alert), _) if violated_rule.is_some() || hourly_mean > alert.sustain_level => {
                self.alert = Some(OpenAlert { last_exceeded_at: time, ..alert })
            }
            // Closing only after an hour merges repeated bursts into one alert.
            (Some(alert), _) if time - alert.last_exceeded_at >= HOUR_MS => self.close_alert(),
            (None, Some(rule)) if value > 0.0 => {
                self.alert = Some(OpenAlert {
                    opened_at: time,
                    last_exceeded_at: time,
                    sustain_level: (hourly_mean / 2.0).max(2.0 * self.baseline.compute_median()),
                });
                finding = Some(self.build_finding(config, rule, time));
            }
            _ => {}
        }
        if self.is_open() {
            self.alerted_step_count = LEARNING_LAG_STEPS as u8;
        }
        finding
    }

    fn compute_hourly_mean(&self) -> f32 {
        compute_mean(&self.steps[HISTORY_STEPS - STEPS_PER_HOUR..])
    }

    fn update_baseline(&mut self, config: &SignalConfig, time: Millis) {
        let lagged_levels = compute_shape_levels(self.steps.first_chunk().expect("HISTORY_STEPS exceeds WINDOW_STEPS"));
        if self.alerted_step_count > 0 {
            self.alerted_step_count -= 1;
            self.baseline.record_alerted_step(&lagged_levels);
        } else {
            self.baseline.record_step(
                (time - HOUR_MS - 1).div_euclid(DAY_MS) as i32,
                &lagged_levels,
                config.baseline_step_count,
            );
        }
    }

    fn violates_rule(&self, rule: &Rule, shape_levels: &ShapeLevels) -> bool {
        let level = shape_levels[rule.shape as usize];
        let step_count = self.baseline.step_count();
        if level < 1.0
            || step_count < rule.warm_up_steps
            || level <= rule.peak_multiplier * self.baseline.compute_reference_peak(rule.shape, rule.reference_peak)
        {
            return false;
        }
        let median = self.baseline.compute_median();
        level > rule.baseline_multiplier * median && (median >= 1.0 || step_count >= WARM_UP_STEPS)
    }

    fn build_finding(&self, config: &SignalConfig, rule: &Rule, time: Millis) -> Finding {
        let level = if rule.shape == Shape::Spike { self.steps[HISTORY_STEPS - 1] } else { self.compute_hourly_mean() };
        let to_value = |level: f32| f64::from(level * config.floor);
        let observed = to_value(level);
        let baseline = to_value(self.baseline.compute_median());
        let peak = to_value(self.baseline.compute_reference_peak(Shape::Spike, ReferencePeak::Highest));
        let SignalConfig { signal, format_value, unit, .. } = *config;
        Finding {
            signal,
            time,
            observed,
            baseline,
            message: format!(
                "Observed {} {unit} {}, against a baseline of {}.",
                format_value(observed),
                rule.description,
                format_value(baseline)
            ),
            reasons: vec![format!(
                "peak: the highest baseline level of its last week was {} {unit}",
                format_value(peak)
            )],
            keys: Vec::new(),
        }
    }
}
