//! The baseline of one signal: its median level and its daily peaks.
//!
//! Only days and steps with usage count, so a key that is idle for a month retains its baseline.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::rules::{ReferencePeak, Shape, ShapeLevels};

/// Today and the preceding seven days.
const HISTORY_DAYS: usize = 8;
/// Fewer days than this are not a reliable reference.
const MIN_DAYS: usize = 3;
/// The weight of a peak reached during an alert, so that an equal surge alerts again and much smaller ones do not.
/// A peak that recurs on a second day, such as that of a nightly job, has full weight.
const ALERTED_WEIGHT: f32 = 0.25;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Baseline {
    levels: VecDeque<Level>,
    days: VecDeque<DailyPeaks>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct DailyPeaks {
    day_index: i32,
    peaks: [Level; 4],
    alerted_peaks: [Level; 4],
}

/// A multiple of the signal's floor, encoded logarithmically in one byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Level(u8);

impl Baseline {
    /// Records a step outside any alert. The median covers the last `max_steps` steps with usage.
    pub fn record_step(&mut self, day_index: i32, shape_levels: &ShapeLevels, max_steps: usize) {
        let level = shape_levels[Shape::Spike as usize];
        if level > 0.0 {
            push_bounded(&mut self.levels, max_steps, Level::from_value(level));
            if self.days.back().is_none_or(|last_day| last_day.day_index < day_index) {
                push_bounded(&mut self.days, HISTORY_DAYS, DailyPeaks { day_index, ..DailyPeaks::default() });
            }
        }
        self.days
            .back_mut()
            .into_iter()
            .for_each(|today| raise_peaks(&mut today.peaks, shape_levels.map(Level::from_value)));
    }

    /// Records a step during an alert. It starts no new day, so an alert that spans midnight is not a recurrence.
    pub fn record_alerted_step(&mut self, shape_levels: &ShapeLevels) {
        self.days
            .back_mut()
            .into_iter()
            .for_each(|today| raise_peaks(&mut today.alerted_peaks, shape_levels.map(Level::from_value)));
    }

    /// Makes today's alerted peaks part of the normal peaks of every day.
    pub fn promote_alerted_peaks(&mut self) {
        let Some(alerted_peaks) = self.days.back().map(|today| today.alerted_peaks) else { return };
        self.days.iter_mut().for_each(|day| raise_peaks(&mut day.peaks, alerted_peaks));
    }

    /// Replaces each day index that is later than `day_index`, so that the next day starts a new entry.
    pub fn rewind_to_day(&mut self, day_index: i32) {
        self.days.iter_mut().for_each(|day| day.day_index = day.day_index.min(day_index));
    }

    pub fn step_count(&self) -> usize {
        self.levels.len()
    }

    /// Returns the median of the steps with usage. Panics if there are none.
    pub fn compute_median(&self) -> f32 {
        Vec::from(self.levels.clone()).select_nth_unstable(self.levels.len() / 2).1.to_value()
    }

    pub fn compute_reference_peak(&self, shape: Shape, reference_peak: ReferencePeak) -> f32 {
        let day_count = self.days.len().saturating_sub(usize::from(reference_peak == ReferencePeak::BeforeToday));
        let mut max_normal_peak = Level::default();
        let mut max_alerted_peak = Level::default();
        let mut highest_peak = Level::default();
        let mut second_highest_peak = Level::default();
        for (index, day) in self.days.iter().enumerate() {
            let peak = day.peaks[shape as usize];
            let alerted_peak = day.alerted_peaks[shape as usize];
            max_alerted_peak = max_alerted_peak.max(alerted_peak);
            if index < day_count {
                max_normal_peak = max_normal_peak.max(peak);
                let peak = peak.max(alerted_peak);
                second_highest_peak = second_highest_peak.max(highest_peak.min(peak));
                highest_peak = highest_peak.max(peak);
            }
        }
        match reference_peak {
            // Until a daily pattern has occurred twice, only the highest peak reflects it.
            ReferencePeak::SecondHighest if day_count >= MIN_DAYS => second_highest_peak.to_value(),
            ReferencePeak::BeforeToday if day_count < MIN_DAYS => f32::INFINITY,
            _ => max_normal_peak.max(second_highest_peak).to_value().max(max_alerted_peak.to_value() * ALERTED_WEIGHT),
        }
    }
}

impl Level {
    const STEPS_PER_OCTAVE: f32 = 8.0;
    const FLOOR_CODE: f32 = 96.0;

    fn from_value(value: f32) -> Self {
        Self(if value > 0.0 { (value.log2() * Self::STEPS_PER_OCTAVE + Self::FLOOR_CODE).round() as u8 } else { 0 })
    }

    fn to_value(self) -> f32 {
        ((f32::from(self.0) - Self::FLOOR_CODE) / Self::STEPS_PER_OCTAVE).exp2()
    }
}

fn raise_peaks(peaks: &mut [Level; 4], levels: [Level; 4]) {
    peaks.iter_mut().zip(levels).for_each(|(peak, level)| *peak = level.max(*peak));
}

/// Appends to a ring buffer that never allocates more than `capacity` items. Returns the evicted item, if any.
pub fn push_bounded<T>(buffer: &mut VecDeque<T>, capacity: usize, item: T) -> Option<T> {
    let evicted_item = if buffer.len() >= capacity { buffer.pop_front() } else { None };
    buffer.reserve_exact(capacity.saturating_sub(buffer.len()));
    buffer.push_back(item);
    evicted_item
}
