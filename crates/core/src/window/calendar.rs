//! Computes window expiry times in a time zone.

use std::ops::Range;

use jiff::ToSpan;
use jiff::civil::Date;
use jiff::tz::TimeZone;

use super::{Expiries, Millis, NEVER, SLIDING_WINDOWS_MS, to_timestamp};

/// Maps timestamps to the days, weeks and months of one time zone.
#[derive(Clone, Debug)]
pub struct Calendar {
    zone: TimeZone,
    /// A date that starts at the given time, which is before its midnight in `zone`.
    early_start: Option<(Date, Millis)>,
    /// The most recently resolved day. Time zone arithmetic is too slow to repeat for every call.
    cached_day: CalendarDay,
}

#[derive(Clone, Debug, Default)]
struct CalendarDay {
    date: Date,
    range_ms: Range<Millis>,
    /// The ends of the day, week and month ignore `early_start`, so that earlier calls count until the zone's midnight.
    day_end_ms: Millis,
    week_end_ms: Millis,
    month_end_ms: Millis,
}

impl Calendar {
    pub fn new(zone: TimeZone) -> Self {
        Self::with_early_start(zone, None)
    }

    /// `early_start` is the date on which `zone` replaced a zone further east, and the time at which that date had
    /// already started. It keeps the calendar from returning to a day, week or month that has ended.
    pub fn with_early_start(zone: TimeZone, early_start: Option<(Date, Millis)>) -> Self {
        Self { zone, early_start, cached_day: CalendarDay::default() }
    }

    /// Returns the time at which a call admitted at `admitted_at` expires from each window.
    pub fn compute_expiries(&mut self, admitted_at: Millis) -> Expiries {
        // Rounding up to a bucket boundary retains usage slightly longer, so no interval can exceed the limit.
        let sliding_expiries = SLIDING_WINDOWS_MS
            .map(|[length_ms, bucket_ms]| admitted_at - admitted_at.rem_euclid(bucket_ms) + bucket_ms + length_ms);
        let day = self.resolve_day(admitted_at);
        [
            sliding_expiries[0],
            sliding_expiries[1],
            sliding_expiries[2],
            day.day_end_ms,
            day.week_end_ms,
            day.month_end_ms,
            NEVER,
        ]
    }

    /// Returns the time range of the local day that contains `timestamp_ms`.
    pub fn get_day_range(&mut self, timestamp_ms: Millis) -> Range<Millis> {
        self.resolve_day(timestamp_ms).range_ms.clone()
    }

    pub fn get_date(&mut self, timestamp_ms: Millis) -> Date {
        self.resolve_day(timestamp_ms).date
    }

    /// Returns the first instant of `date`, which is later than midnight if daylight saving skips midnight.
    pub fn get_day_start(&self, date: Date) -> Millis {
        let midnight_ms = self.get_midnight(date);
        let early_start = self.early_start.filter(|&(early_date, _)| date <= early_date);
        early_start.map_or(midnight_ms, |(_, start_ms)| start_ms.min(midnight_ms))
    }

    fn get_midnight(&self, date: Date) -> Millis {
        self.zone.to_timestamp(date.into()).map_or(NEVER, |start| start.as_millisecond())
    }

    fn resolve_day(&mut self, timestamp_ms: Millis) -> &CalendarDay {
        if !self.cached_day.range_ms.contains(&timestamp_ms) {
            let local_date = self.zone.to_datetime(to_timestamp(timestamp_ms)).date();
            let early_start = self.early_start.filter(|&(_, start_ms)| start_ms <= timestamp_ms);
            let date = early_start.map_or(local_date, |(early_date, _)| early_date.max(local_date));
            let get_start_after = |date: Date, days: i8| self.get_midnight(date.saturating_add(days.days()));
            self.cached_day = CalendarDay {
                date,
                range_ms: self.get_day_start(date)..self.get_day_start(date.saturating_add(1.day())),
                day_end_ms: get_start_after(date, 1),
                week_end_ms: get_start_after(date, 7 - date.weekday().to_monday_zero_offset()),
                month_end_ms: get_start_after(date.last_of_month(), 1),
            };
        }
        &self.cached_day
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::window::Window;

    fn format_expiry(zone: &str, admitted_at: &str, window: Window) -> String {
        let admitted_at = admitted_at.parse::<Timestamp>().unwrap().as_millisecond();
        to_timestamp(Calendar::new(TimeZone::get(zone).unwrap()).compute_expiries(admitted_at)[window as usize])
            .to_string()
    }

    #[test]
    fn calendar_windows_end_at_local_midnight() {
        let sunday_night = "2027-01-31T15:59:59Z";
        for window in [Window::Day, Window::Week, Window::Month] {
            assert_eq!(format_expiry("Asia/Taipei", sunday_night, window), "2027-01-31T16:00:00Z");
        }
        let monday = "2027-01-31T16:00:00Z";
        assert_eq!(format_expiry("Asia/Taipei", monday, Window::Day), "2027-02-01T16:00:00Z");
        assert_eq!(format_expiry("Asia/Taipei", monday, Window::Week), "2027-02-07T16:00:00Z");
        assert_eq!(format_expiry("Asia/Taipei", monday, Window::Month), "2027-02-28T16:00:00Z");
    }

    #[test]
    fn daylight_saving_yields_days_of_23_and_25_hours() {
        assert_eq!(format_expiry("America/New_York", "2026-03-08T05:00:00Z", Window::Day), "2026-03-09T04:00:00Z");
        assert_eq!(format_expiry("America/New_York", "2026-11-01T04:00:00Z", Window::Day), "2026-11-02T05:00:00Z");
    }

    #[test]
    fn day_without_midnight_starts_at_offset_transition() {
        assert_eq!(format_expiry("America/Santiago", "2026-09-05T12:00:00Z", Window::Day), "2026-09-06T04:00:00Z");
    }

    #[test]
    fn sliding_windows_retain_usage_for_their_full_length() {
        assert_eq!(format_expiry("UTC", "2027-01-01T00:00:00.999Z", Window::Second), "2027-01-01T00:00:02Z");
        assert_eq!(format_expiry("UTC", "2027-01-01T00:00:00.001Z", Window::Minute), "2027-01-01T00:01:01Z");
        assert_eq!(format_expiry("UTC", "2027-01-01T00:00:30Z", Window::Hour), "2027-01-01T01:01:00Z");
    }
}
