//! Detects a spend increase that is significant over 24 hours but not in any single hour.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

use super::baseline::push_bounded;
use super::finding::{Finding, Signal, format_dollars};
use super::{DAY_MS, HOUR_MS, REBASELINE_AFTER_MS};

/// Today, yesterday, and the seven days with which they are compared.
const HISTORY_DAYS: usize = 9;
const WARM_UP_DAYS: usize = 3;
const FLOOR_DOLLARS: f32 = 1.0;
const BASELINE_MULTIPLIER: f32 = 3.0;
const PEAK_MULTIPLIER: f32 = 2.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SlowSpendDetector {
    /// Dollars by hour of the day, for the 24 hours up to `current_hour`.
    hourly_spend: [f32; 24],
    current_hour: i64,
    /// The index and the dollars of each day with spend.
    daily_spend: VecDeque<(i32, f32)>,
    open_since: Option<Millis>,
}

impl SlowSpendDetector {
    pub fn is_open(&self) -> bool {
        self.open_since.is_some()
    }

    /// Replaces each stored time that is later than `now`.
    pub fn rewind_to(&mut self, now: Millis) {
        self.open_since = self.open_since.map(|open_since| open_since.min(now));
        self.current_hour = self.current_hour.min(now.div_euclid(HOUR_MS));
        self.daily_spend.retain(|(day, _)| i64::from(*day) <= now.div_euclid(DAY_MS));
    }

    /// Processes the slot that ended at `time`. Returns a finding if it opens an alert.
    pub fn process_slot(&mut self, slot_spend: f32, time: Millis) -> Option<Finding> {
        if slot_spend == 0.0 && !self.is_open() {
            return None;
        }
        let today = (time - 1).div_euclid(DAY_MS) as i32;
        let trailing_spend = self.add_hourly_spend(slot_spend, (time - 1).div_euclid(HOUR_MS));
        match (self.open_since, self.daily_spend.back_mut()) {
            // Wait twice as long before rebaselining, because a brief surge also stays in the trailing sum for a day.
            (Some(opened_at), _) if time - opened_at >= 2 * REBASELINE_AFTER_MS => {
                self.daily_spend.iter_mut().for_each(|(_, dollars)| *dollars = trailing_spend);
            }
            (Some(_), _) => {}
            (None, Some((day, dollars))) if *day == today => *dollars += slot_spend,
            (None, _) => drop(push_bounded(&mut self.daily_spend, HISTORY_DAYS, (today, slot_spend))),
        }
        let Some((median_spend, peak_spend)) = self.find_exceeded_baseline(trailing_spend, today) else {
            self.open_since = None;
            return None;
        };
        if self.is_open() {
            return None;
        }
        self.open_since = Some(time);
        // Today and yesterday contain the start of the anomaly, so remove them from the baseline.
        self.daily_spend.retain(|(day, _)| *day < today - 1);
        Some(Finding {
            signal: Signal::Spend,
            time,
            observed: trailing_spend.into(),
            baseline: median_spend.into(),
            message: format!(
                "Observed {} spent in 24 hours, against a baseline of {}.",
                format_dollars(trailing_spend.into()),
                format_dollars(median_spend.into())
            ),
            reasons: vec![format!(
                "peak: the highest daily spend of its last week was {}",
                format_dollars(peak_spend.into())
            )],
            keys: Vec::new(),
        })
    }

    /// Adds `slot_spend` to `hour`, and returns the sum of the last 24 hours.
    fn add_hourly_spend(&mut self, slot_spend: f32, hour: i64) -> f32 {
        let to_index = |hour: i64| hour.rem_euclid(24) as usize;
        (self.current_hour.max(hour - 24) + 1..=hour)
            .for_each(|elapsed_hour| self.hourly_spend[to_index(elapsed_hour)] = 0.0);
        self.current_hour = hour;
        self.hourly_spend[to_index(hour)] += slot_spend;
        self.hourly_spend.iter().sum()
    }

    /// Returns the median and the peak daily spend if `trailing_spend` exceeds the thresholds of both.
    ///
    /// Yesterday overlaps `trailing_spend`, so it is excluded.
    fn find_exceeded_baseline(&self, trailing_spend: f32, today: i32) -> Option<(f32, f32)> {
        let iter_past_spend =
            || self.daily_spend.iter().filter(|(day, _)| *day < today - 1).map(|(_, dollars)| *dollars);
        // Hysteresis: an open alert has a lower threshold, so that a sum near the threshold does not reopen it.
        let trailing_spend = if self.is_open() { trailing_spend * 1.5 } else { trailing_spend };
        let peak_spend = iter_past_spend().fold(0.0, f32::max);
        if trailing_spend < FLOOR_DOLLARS
            || trailing_spend <= PEAK_MULTIPLIER * peak_spend
            || iter_past_spend().count() < WARM_UP_DAYS
        {
            return None;
        }
        let mut past_spend: Vec<_> = iter_past_spend().collect();
        past_spend.sort_unstable_by(f32::total_cmp);
        let median_spend = past_spend[past_spend.len() / 2];
        (trailing_spend > BASELINE_MULTIPLIER * median_spend).then_some((median_spend, peak_spend))
    }
}
