//! Applies a [`CalendarUpdate`] to the database, in one transaction.

use rusqlite::Connection;
use spendstop_core::window::{Calendar, Millis};

use super::{aggregates, records};
use crate::time_zone::{CalendarUpdate, RECORD_ID, RECORD_KIND};
use crate::{Options, Result};

/// Returns the calendar that the ledger must use.
pub fn update_calendar(database: &mut Connection, options: &Options, now: Millis) -> Result<Calendar> {
    let stored_value = records::get(database, RECORD_KIND, RECORD_ID)?;
    let CalendarUpdate { calendar, new_record, expiry_mapping } =
        CalendarUpdate::new(stored_value.as_deref(), options, now)?;
    // No other gateway fills buckets and the transaction is atomic, so the buckets are moved only once.
    let Some(new_record) = new_record else { return Ok(calendar) };
    let Some(mut expiry_mapping) = expiry_mapping else {
        // If the disk is full, starting without the first record is better than not starting.
        _ = records::compare_and_swap(database, &new_record, stored_value.as_deref());
        return Ok(calendar);
    };
    let transaction = database.transaction()?;
    let buckets = transaction
        .prepare("SELECT * FROM tallies")?
        .query_and_then([], aggregates::bucket_from_row)?
        .collect::<Result<Vec<_>>>()?;
    for (scope, window, expires_at_ms, spent) in buckets {
        if let Some(new_expiry) = expiry_mapping.find_new_expiry(window, expires_at_ms) {
            aggregates::add_bucket(&transaction, (&scope, window, expires_at_ms, spent), -1)?;
            aggregates::add_bucket(&transaction, (&scope, window, new_expiry, spent), 1)?;
        }
    }
    records::compare_and_swap(&transaction, &new_record, stored_value.as_deref())?;
    transaction.commit()?;
    Ok(calendar)
}
