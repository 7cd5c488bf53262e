//! Applies a change of `timezone`, so that each day, week and month still has only one budget.
//!
//! A bucket is identified by its expiry, which is a midnight of the zone in which it was filled. In a zone further west
//! the same period ends later, so the bucket is moved to that later midnight. The current date is also kept, because
//! the buckets of the previous one may have been deleted. A zone further east needs neither.

use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};
use spendstop_core::window::{Calendar, DAY_MS, Millis, NEVER, Window};

use crate::records::{Document, RawRecord, Record, decode_record};
use crate::{Options, Result};

pub const RECORD_KIND: &str = <TimeZoneRecord as Record>::KIND;
pub const RECORD_ID: &str = "this";
/// For this long after a change, each gateway that starts moves buckets again, because gateways that were still
/// running have filled those of the previous zone.
const ROLLOUT_PERIOD_MS: Millis = 7 * DAY_MS;

/// The time zone of the ledger's calendar windows.
#[derive(Clone, Deserialize, Serialize)]
struct TimeZoneRecord {
    /// The IANA name.
    name: String,
    /// See [`Calendar::with_early_start`].
    early_start: Option<(Date, Millis)>,
    /// The name of the previous zone, and the time at which it was replaced.
    previous_zone: Option<(String, Millis)>,
}

impl Document for TimeZoneRecord {
    const KIND: &'static str = "time_zone";
}

/// What a backend must do about its time zone when it opens.
pub struct CalendarUpdate {
    pub calendar: Calendar,
    /// Replaces the stored record.
    pub new_record: Option<RawRecord>,
    pub expiry_mapping: Option<ExpiryMapping>,
}

/// Maps the expiries of the previous zone's buckets to the new zone.
#[derive(Clone)]
pub struct ExpiryMapping {
    previous_calendar: Calendar,
    new_calendar: Calendar,
    /// Whether the ledger can already have buckets of the new zone.
    is_repeated: bool,
    now: Millis,
}

impl CalendarUpdate {
    /// `stored_value` is the record `RECORD_ID` of `RECORD_KIND`.
    pub fn new(stored_value: Option<&[u8]>, options: &Options, now: Millis) -> Result<Self> {
        let new_zone = &options.time_zone;
        let unchanged = |calendar| Self { calendar, new_record: None, expiry_mapping: None };
        let encode_record = |record: &TimeZoneRecord| Some(RawRecord::new(RECORD_ID.to_owned(), Some(record), NEVER));
        let build_mapping = |previous_calendar, is_repeated| {
            Some(ExpiryMapping { previous_calendar, new_calendar: Calendar::new(new_zone.clone()), is_repeated, now })
        };
        let Some(new_name) = new_zone.iana_name() else { return Ok(unchanged(Calendar::new(new_zone.clone()))) };
        let mut new_record = TimeZoneRecord { name: new_name.to_owned(), early_start: None, previous_zone: None };

        let stored_record = stored_value.map(decode_record::<TimeZoneRecord>).transpose()?;
        let stored_zone = stored_record.as_ref().and_then(|record| TimeZone::get(&record.name).ok());
        let Some((stored_record, stored_zone)) = stored_record.zip(stored_zone) else {
            let new_record = encode_record(&new_record).filter(|_| options.can_change_time_zone);
            return Ok(Self { new_record, ..unchanged(Calendar::new(new_zone.clone())) });
        };
        let mut stored_calendar = Calendar::with_early_start(stored_zone, stored_record.early_start);
        if !options.can_change_time_zone {
            return Ok(unchanged(stored_calendar));
        }
        if stored_record.name == new_name {
            let recent_change = stored_record.previous_zone.filter(|(_, time)| now - time < ROLLOUT_PERIOD_MS);
            let previous_zone = recent_change.and_then(|(name, _)| TimeZone::get(&name).ok());
            let expiry_mapping = previous_zone.and_then(|zone| build_mapping(Calendar::new(zone), true));
            return Ok(Self { expiry_mapping, ..unchanged(stored_calendar) });
        }

        tracing::info!("`timezone` changed from {} to {new_name}; recorded spend is kept", stored_record.name);
        let today = stored_calendar.get_date(now);
        new_record.early_start = Some((today, stored_calendar.get_day_start(today)));
        new_record.previous_zone = Some((stored_record.name, now));
        Ok(Self {
            calendar: Calendar::with_early_start(new_zone.clone(), new_record.early_start),
            new_record: encode_record(&new_record),
            expiry_mapping: build_mapping(stored_calendar, false),
        })
    }
}

impl ExpiryMapping {
    /// Returns the later expiry that a bucket must be moved to, if any.
    pub fn find_new_expiry(&mut self, window: Window, expires_at_ms: Millis) -> Option<Millis> {
        if !matches!(window, Window::Day | Window::Week | Window::Month) {
            return None;
        }
        if self.is_repeated && self.new_calendar.get_day_range(expires_at_ms).start == expires_at_ms {
            return None;
        }
        let new_expiry = self.new_calendar.get_day_start(self.previous_calendar.get_date(expires_at_ms));
        (new_expiry > expires_at_ms.max(self.now)).then_some(new_expiry)
    }
}
