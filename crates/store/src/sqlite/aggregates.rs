//! The `tallies` table of window buckets and the `sums` table of rollups. With them, startup need not scan the call log.

use rusqlite::{Connection, Row, params};
use spendstop_core::amounts::Amounts;
use spendstop_core::ledger::{Balance, Ledger};
use spendstop_core::limits::ScopeId;
use spendstop_core::money::Usd;
use spendstop_core::window::{Calendar, Millis, Window};

use crate::records::ScanQuery;
use crate::rollups::{self, PendingRollups, RollupRow, to_i64_saturating};
use crate::scopes::parse_scope;
use crate::{CallRecord, Result, Retention, StoreError};

/// The aggregates of the calls that have finished since the tables were last updated.
#[derive(Default)]
pub struct PendingAggregates {
    balances: Ledger,
    rollups: PendingRollups,
}

pub type Bucket = (ScopeId, Window, Millis, Amounts);

impl PendingAggregates {
    pub fn add_call(&mut self, call: &CallRecord, calendar: &mut Calendar, now: Millis) {
        self.rollups.add_call(call, 1, calendar);
        let expiries = calendar.compute_expiries(call.time_ms);
        let amounts = call.result.charge.to_amounts();
        for (scope, windows) in call.scopes.iter().filter(|(scope, _)| !rollups::is_loaded_on_demand(scope)) {
            self.balances.settle_hold(scope, &windows.mask_expiries(&expiries), Amounts::default(), amounts, now);
        }
    }

    /// Adds the aggregates to the tables, or subtracts them if `sign` is -1.
    pub fn write_to(
        &self,
        database: &Connection,
        sign: i64,
        retention: Retention,
        now: Millis,
    ) -> rusqlite::Result<()> {
        for (scope, window, expires_at_ms, spent) in
            self.balances.iter_buckets().filter(|(_, _, expires_at_ms, _)| *expires_at_ms > now)
        {
            add_bucket(database, (scope, window, expires_at_ms, spent), sign)?;
        }
        let apply_sign = |rollup_row: RollupRow| RollupRow {
            counters: rollup_row.counters.map(|counter| sign * counter),
            ..rollup_row
        };
        self.rollups.to_rows(retention).try_for_each(|rollup_row| add_rollup_row(database, &apply_sign(rollup_row)))
    }
}

// SQLite converts an integer sum that overflows to a float, so these statements clamp it with `min`.

pub fn add_bucket(
    database: &Connection,
    (scope, window, expires_at_ms, spent): (&ScopeId, Window, Millis, Amounts),
    sign: i64,
) -> rusqlite::Result<()> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO tallies VALUES (?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET
             requests = requests + excluded.requests,
             tokens = min(tokens + excluded.tokens, 9223372036854775807),
             spend = min(spend + excluded.spend, 9223372036854775807)",
    )?;
    let [requests, tokens, spend] =
        [spent.requests, spent.tokens, spent.spend.0].map(|amount| sign * to_i64_saturating(amount));
    let (kind, name) = scope.to_parts();
    upsert.execute(params![expires_at_ms, window.name(), kind, name, requests, tokens, spend]).map(drop)
}

pub fn add_rollup_row(database: &Connection, rollup_row: &RollupRow) -> rusqlite::Result<()> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO sums VALUES (?,?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET
             requests = requests + excluded.requests,
             input_tokens = min(input_tokens + excluded.input_tokens, 9223372036854775807),
             output_tokens = min(output_tokens + excluded.output_tokens, 9223372036854775807),
             cost = min(cost + excluded.cost, 9223372036854775807),
             bounded_cost = min(bounded_cost + excluded.bounded_cost, 9223372036854775807)",
    )?;
    let [requests, input_tokens, output_tokens, cost, bounded_cost, _] = rollup_row.counters;
    upsert
        .execute(params![
            rollup_row.rollup,
            rollup_row.name,
            rollup_row.expires_at_ms,
            requests,
            input_tokens,
            output_tokens,
            cost,
            bounded_cost
        ])
        .map(drop)
}

/// Reads a row of `SELECT * FROM sums`.
pub fn rollup_from_row(row: &Row) -> rusqlite::Result<RollupRow> {
    let (rollup, name, expires_at_ms, requests, input_tokens, output_tokens, cost, bounded_cost) = row.try_into()?;
    Ok(RollupRow {
        rollup,
        name,
        expires_at_ms,
        counters: [requests, input_tokens, output_tokens, cost, bounded_cost, 0],
    })
}

/// Reads a row of `SELECT * FROM tallies`.
pub fn bucket_from_row(row: &Row) -> Result<Bucket> {
    let get_text = |column_index| row.get_ref_unwrap(column_index).as_str().unwrap_or_default();
    let window = Window::from_name(get_text(1))
        .ok_or_else(|| StoreError::Failed(format!("the `tallies` table has the unknown window `{}`", get_text(1))))?;
    let scope = parse_scope(get_text(2), get_text(3))?;
    let [requests, tokens, spend] =
        [row.get(4)?, row.get(5)?, row.get(6)?].map(|amount: i64| amount.max(0).unsigned_abs());
    Ok((scope, window, row.get(0)?, Amounts { requests, tokens, spend: Usd(spend) }))
}

pub fn read_rollups(database: &Connection, rollup_names: &[String], prefix: &str) -> rusqlite::Result<Vec<RollupRow>> {
    let (start, end) = ScanQuery { prefix: prefix.to_owned(), ..ScanQuery::default() }.id_range();
    let mut select = database.prepare_cached("SELECT * FROM sums WHERE sheet = ? AND name >= ? AND name < ?")?;
    let mut rollup_rows = Vec::new();
    for rollup in rollup_names {
        for rollup_row in select.query_map([rollup, &start, &end], rollup_from_row)? {
            rollup_rows.push(rollup_row?);
        }
    }
    Ok(rollup_rows)
}

/// Returns the total spend of a scope that is loaded on demand.
pub fn read_on_demand_spend(database: &Connection, scope: &ScopeId) -> rusqlite::Result<Amounts> {
    let mut spent = Amounts::default();
    if let Some((rollup_name, prefix)) = rollups::find_spend_rows(scope) {
        read_rollups(database, &[rollup_name], &prefix)?.iter().for_each(|row| spent += row.to_spent_amounts());
    }
    Ok(spent)
}

pub fn load_ledger(database: &Connection) -> Result<Ledger> {
    let mut ledger = Ledger::default();
    for bucket in database.prepare("SELECT * FROM tallies")?.query_and_then([], bucket_from_row)? {
        let (scope, window, expires_at_ms, spent) = bucket?;
        ledger.restore_bucket(&scope, window, expires_at_ms, Balance { spent, ..Balance::default() });
    }
    Ok(ledger)
}

/// Deletes expired buckets, and up to `max_rows` expired records and rollup rows. Returns whether more may remain.
pub fn prune_expired(database: &Connection, max_rows: i64, now: Millis) -> rusqlite::Result<bool> {
    database.prepare_cached("DELETE FROM tallies WHERE expires <= ?")?.execute([now])?;
    let mut deleted_count = 0;
    for (table, primary_key) in [("records", "kind, id"), ("sums", "sheet, name")] {
        // A single DELETE with a subquery would scan the whole table.
        let mut select =
            database.prepare_cached(&format!("SELECT {primary_key} FROM {table} WHERE expires <= ? LIMIT ?"))?;
        let expired_keys = select.query_map([now, max_rows], |row| <(String, String)>::try_from(row))?;
        let mut delete = database.prepare_cached(&format!("DELETE FROM {table} WHERE ({primary_key}) = (?, ?)"))?;
        for row in expired_keys.collect::<rusqlite::Result<Vec<_>>>()? {
            deleted_count += delete.execute(row)?;
        }
    }
    Ok(deleted_count > 0)
}
