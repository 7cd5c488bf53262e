//! The only thread that writes to the database.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rusqlite::Connection;
use spendstop_core::money::Usd;
use spendstop_core::window::{Calendar, Millis};

use super::aggregates::{self, PendingAggregates};
use super::state::SharedState;
use super::watchdog::{WriterStatus, monitor_writer, stall_error};
use super::{calls, records, transfer};
use crate::backend::{MAX_RECOVERED_CALLS, TransferItem};
use crate::cache::RecordCache;
use crate::call::GATEWAY_DIED;
use crate::records::RawRecord;
use crate::{CallRecord, CallResult, IN_FLIGHT, Options, Result, Retention, StoreError};

/// How long a charge may wait to share a sync with a hold. If a crash loses the charge, the call is charged its hold.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(10);
/// Under load, syncs are up to this far apart, so that each commits many holds. A single call never waits for it.
const GROUP_COMMIT_INTERVAL: Duration = Duration::from_millis(4);
const AGGREGATION_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_PRUNE_INTERVAL: Duration = Duration::from_secs(600);
/// How many more rows one pass may delete than were added. The limit keeps pruning from stalling holds.
const EXTRA_PRUNED_ROWS: i64 = 5_000;
/// A report aggregates up to this many calls in memory, which is cheaper than a sync.
const MAX_UNAGGREGATED_REPORT_CALLS: i64 = 200;

pub enum PendingWrite {
    InsertCall(CallRecord),
    FinishCall(i64, CallResult),
    /// Deletes the row of a call that was never sent.
    VoidCall(i64),
    /// Keeps the call's hold open, with a note that describes how to settle it.
    DeferCall(i64, String),
    PutRecord(RawRecord),
    /// Makes every record that has been put visible to reads.
    MergeStagedRecords,
    SwapRecord {
        record: RawRecord,
        expected: Option<Vec<u8>>,
        is_swapped: Arc<AtomicBool>,
    },
}

pub struct Writer {
    database: Connection,
    cache: Arc<RecordCache>,
    calendar: Calendar,
    retention: Retention,
    in_flight: BTreeMap<i64, CallRecord>,
    pending_aggregates: PendingAggregates,
    last_call_id: i64,
    last_aggregated_id: i64,
    /// True if there are writes that the stored aggregates do not include, or expired rows to delete.
    needs_maintenance: bool,
    /// The writes of the current transaction. After a failed commit, it keeps those that must be retried.
    pending_writes: Vec<PendingWrite>,
}

impl Writer {
    pub fn new(database: Connection, options: &Options, calendar: Calendar, cache: Arc<RecordCache>) -> Self {
        Self {
            database,
            cache,
            calendar,
            retention: options.retention,
            in_flight: BTreeMap::new(),
            pending_aggregates: PendingAggregates::default(),
            last_call_id: 0,
            last_aggregated_id: 0,
            needs_maintenance: false,
            pending_writes: Vec::new(),
        }
    }

    /// Marks each call that the previous process left in flight, and did not defer, as charged its hold. Returns the
    /// first `MAX_RECOVERED_CALLS` of them.
    pub fn charge_orphaned_holds(&self) -> Result<Vec<CallRecord>> {
        let mut update = self.database.prepare(
            "UPDATE calls SET outcome = ? WHERE id IN (SELECT id FROM unsummed_calls WHERE outcome = ?)
             AND id NOT IN (SELECT id FROM jobs) RETURNING *",
        )?;
        let rows = update.query_map([GATEWAY_DIED, IN_FLIGHT], calls::from_row)?;
        let mut orphaned_calls = rows.collect::<rusqlite::Result<Vec<_>>>()?;
        if !orphaned_calls.is_empty() {
            let call_count = orphaned_calls.len();
            tracing::warn!(calls = call_count, "the gateway stopped with calls in flight; each is charged its hold");
        }
        orphaned_calls.truncate(MAX_RECOVERED_CALLS);
        Ok(orphaned_calls)
    }

    /// Aggregates the calls that the previous process did not. Returns the last call ID, and the deferred calls with
    /// their notes. Call it after `charge_orphaned_holds`.
    pub fn recover(&mut self, now: Millis) -> Result<(i64, Vec<(CallRecord, String)>)> {
        self.reload_writer_state(now)?;
        self.aggregate_and_prune(now)?;
        let read_note = |id: i64| self.database.query_row("SELECT note FROM jobs WHERE id = ?", [id], |row| row.get(0));
        let deferred_calls = self.in_flight.values().map(|call| Ok((call.clone(), read_note(call.id)?)));
        Ok((self.last_call_id, deferred_calls.collect::<Result<_>>()?))
    }

    fn reload_writer_state(&mut self, now: Millis) -> Result<()> {
        let sql = "SELECT max(through, coalesce((SELECT max(id) FROM calls), 0)) FROM summed";
        self.last_call_id = self.database.query_row(sql, [], |row| row.get(0))?;
        self.last_aggregated_id = self.last_call_id;
        self.in_flight = BTreeMap::new();
        self.pending_aggregates = PendingAggregates::default();
        calls::read_unaggregated(&self.database)?.into_iter().for_each(|call| self.track_call(call, now));
        Ok(())
    }

    fn track_call(&mut self, call: CallRecord, now: Millis) {
        match call.is_in_flight() {
            true => _ = self.in_flight.insert(call.id, call),
            false => self.pending_aggregates.add_call(&call, &mut self.calendar, now),
        }
    }

    pub fn spawn(self, shared: Arc<SharedState>, data_dir: PathBuf) -> Result<JoinHandle<()>> {
        let builder = std::thread::Builder::new().name("ledger".to_owned());
        builder
            .spawn(move || monitor_writer(&shared, || self.run(&shared, &data_dir)))
            .map_err(|error| StoreError::Failed(error.to_string()))
    }

    fn run(mut self, shared: &SharedState, data_dir: &Path) {
        let mut last_maintenance = Instant::now();
        loop {
            let (mut state, _) = shared.lock();
            state.writer_status = WriterStatus::Unmonitored;
            if state.sync_waiters.is_empty() && state.pending_writes.is_empty() && !state.is_closing {
                let idle_timeout = match (state.error.is_some(), self.needs_maintenance) {
                    (true, _) => RETRY_INTERVAL,
                    (false, true) => AGGREGATION_INTERVAL,
                    (false, false) => IDLE_PRUNE_INTERVAL,
                };
                state.is_writer_idle = true;
                shared.writer_wakeup.wait_for(&mut state, idle_timeout);
                state.is_writer_idle = false;
            }
            if state.sync_waiters.is_empty() && !state.is_closing {
                shared.writer_wakeup.wait_for(&mut state, MAX_WRITE_DELAY);
            }
            self.pending_writes.append(&mut state.pending_writes);
            state.round += 1;
            state.writer_status = WriterStatus::Writing;
            state.committing_waiters = std::mem::take(&mut state.sync_waiters);
            let tasks = std::mem::take(&mut state.writer_tasks);
            let round_start = Instant::now();
            let now = shared.now(&mut state);
            let is_closing = state.is_closing;
            let was_failing = state.error.is_some();
            drop(state);

            let result = self.commit(was_failing, now);
            let mut state = shared.lock().0;
            let sync_waiters = std::mem::take(&mut state.committing_waiters);
            let quorum = (sync_waiters.len() > 1).then(|| sync_waiters.len() + state.sync_waiters.len());
            // A commit that completes after its timeout does not end the stall, so `/readyz` does not flap on a slow disk.
            let has_timed_out = state.writer_status == WriterStatus::TimedOut;
            let result = if has_timed_out { Err(stall_error()) } else { result };
            state.is_stalled = has_timed_out;
            state.error = result.clone().err();
            drop(state);
            if result.is_err() != was_failing && !has_timed_out {
                match &result {
                    Err(error) => {
                        tracing::error!(%error, "cannot write to the database; calls are refused until a write succeeds")
                    }
                    Ok(()) => tracing::info!("the database is writable again"),
                }
            }
            sync_waiters.notify_all(&result);
            if result.is_ok() {
                tasks.into_iter().for_each(|task| task(&mut self, shared));
            }
            if result.is_ok() && (is_closing || last_maintenance.elapsed() >= AGGREGATION_INTERVAL) {
                self.needs_maintenance = true;
                _ = self
                    .run_maintenance(shared)
                    .inspect_err(|error| tracing::warn!(%error, "cannot aggregate or prune the call log"));
                last_maintenance = Instant::now();
            }
            if is_closing {
                return super::database::close(&self.database, data_dir);
            }
            if let Some(quorum) = quorum {
                shared.wait_for_quorum(quorum, round_start + GROUP_COMMIT_INTERVAL);
            }
        }
    }

    fn commit(&mut self, was_failing: bool, now: Millis) -> Result<()> {
        if self.pending_writes.is_empty() && !was_failing {
            return Ok(());
        }
        if let Err(error) = self.write_transaction(was_failing) {
            // Charges and puts have already taken effect in memory, so they are retried. The other writes fail.
            let must_retry = |write: &PendingWrite| match write {
                PendingWrite::FinishCall(id, _) | PendingWrite::VoidCall(id) | PendingWrite::DeferCall(id, _) => {
                    self.in_flight.contains_key(id)
                }
                PendingWrite::PutRecord(_) => true,
                PendingWrite::InsertCall(_) | PendingWrite::MergeStagedRecords | PendingWrite::SwapRecord { .. } => {
                    false
                }
            };
            self.pending_writes.retain(must_retry);
            return Err(error.into());
        }
        self.needs_maintenance = true;
        let mut committed_writes = std::mem::take(&mut self.pending_writes);
        for write in committed_writes.drain(..) {
            match write {
                PendingWrite::InsertCall(call) => {
                    self.last_call_id = call.id;
                    self.track_call(call, now);
                }
                PendingWrite::FinishCall(id, result) => {
                    if let Some(call) = self.in_flight.remove(&id) {
                        self.track_call(CallRecord { result, ..call }, now);
                    }
                }
                PendingWrite::VoidCall(id) => _ = self.in_flight.remove(&id),
                PendingWrite::SwapRecord { record, is_swapped, .. } if is_swapped.load(Ordering::Relaxed) => {
                    self.cache.apply_local_change(&record)
                }
                PendingWrite::PutRecord(record) => self.cache.apply_local_change(&record),
                PendingWrite::SwapRecord { .. } | PendingWrite::DeferCall(..) | PendingWrite::MergeStagedRecords => {}
            }
        }
        self.pending_writes = committed_writes;
        Ok(())
    }

    fn write_transaction(&mut self, was_failing: bool) -> rusqlite::Result<()> {
        let transaction = self.database.transaction()?;
        if was_failing {
            // Only a write shows whether the disk has recovered.
            transaction.execute_batch("INSERT INTO skipped VALUES (0); DELETE FROM skipped WHERE id = 0;")?;
        }
        let mut statements = calls::CallStatements::new(&transaction)?;
        for write in &self.pending_writes {
            match write {
                PendingWrite::InsertCall(call) => statements.insert_call(call)?,
                PendingWrite::FinishCall(id, result) => statements.update_result(*id, result)?,
                PendingWrite::VoidCall(id) => {
                    _ = transaction.prepare_cached("DELETE FROM calls WHERE id = ?")?.execute([id])?
                }
                PendingWrite::DeferCall(id, note) => {
                    _ = transaction.execute("REPLACE INTO jobs VALUES (?, ?)", (id, note))?
                }
                PendingWrite::PutRecord(record) => records::stage(&transaction, record)?,
                PendingWrite::MergeStagedRecords => records::merge_staged(&transaction)?,
                PendingWrite::SwapRecord { record, expected, is_swapped } => {
                    is_swapped.store(
                        records::compare_and_swap(&transaction, record, expected.as_deref())?,
                        Ordering::Relaxed,
                    );
                }
            }
        }
        drop(statements);
        transaction.commit()
    }

    pub fn aggregate_if_lagging(&mut self, shared: &SharedState) -> Result<()> {
        if self.last_call_id - self.last_aggregated_id > MAX_UNAGGREGATED_REPORT_CALLS {
            self.run_maintenance(shared)
        } else {
            Ok(())
        }
    }

    pub fn run_maintenance(&mut self, shared: &SharedState) -> Result<()> {
        if self.needs_maintenance {
            let now = shared.lock().1;
            self.aggregate_and_prune(now)?;
            let mut state = shared.lock().0;
            state.evict_idle_scopes();
            state.has_staged_records =
                state.pending_writes.iter().any(|write| matches!(write, PendingWrite::PutRecord(_)));
        }
        Ok(())
    }

    /// Writes the pending aggregates, and deletes rows that are past their retention. It deletes only aggregated calls.
    fn aggregate_and_prune(&mut self, now: Millis) -> rusqlite::Result<()> {
        let transaction = self.database.transaction()?;
        self.pending_aggregates.write_to(&transaction, 1, self.retention, now)?;
        transaction.execute("UPDATE summed SET through = ?, time = ?", [self.last_call_id, now])?;
        transaction.execute("DELETE FROM skipped", [])?;
        for id in self.in_flight.keys() {
            transaction.prepare_cached("INSERT INTO skipped VALUES (?)")?.execute([id])?;
        }
        transaction.execute("DELETE FROM jobs WHERE id NOT IN skipped", [])?;
        records::merge_staged(&transaction)?;
        let new_call_count = self.last_call_id - self.last_aggregated_id;
        let Retention { max_age, max_calls } = self.retention;
        let min_time_ms = now - max_age.as_millis() as Millis;
        let max_pruned_id = self.last_call_id - max_calls as i64;
        let has_more = calls::prune(&transaction, EXTRA_PRUNED_ROWS + new_call_count, min_time_ms, max_pruned_id)?
            | aggregates::prune_expired(&transaction, EXTRA_PRUNED_ROWS + 4 * new_call_count, now)?;
        transaction.commit()?;
        self.pending_aggregates = PendingAggregates::default();
        self.last_aggregated_id = self.last_call_id;
        self.needs_maintenance = has_more;
        Ok(())
    }

    pub fn correct_cost(
        &mut self,
        shared: &SharedState,
        call_id: i64,
        cost: Usd,
        is_exact: bool,
    ) -> Result<Option<CallRecord>> {
        self.run_maintenance(shared)?;
        let Some(old_call) = calls::get(&self.database, call_id)? else { return Ok(None) };
        let Some(new_call) = old_call.with_corrected_cost(cost, is_exact) else { return Ok(None) };
        // The scopes are loaded before the commit, so that no task loads the corrected spend and then has it amended
        // a second time. Only this thread evicts scopes, so they stay loaded while the mutex is released.
        let now = shared.load_and_lock(&old_call.scopes)?.1;

        let transaction = self.database.transaction()?;
        calls::CallStatements::new(&transaction)?.update_result(call_id, &new_call.result)?;
        for (call, sign) in [(&new_call, 1), (&old_call, -1)] {
            let mut call_aggregates = PendingAggregates::default();
            call_aggregates.add_call(call, &mut self.calendar, now);
            call_aggregates.write_to(&transaction, sign, self.retention, now)?;
        }
        transaction.commit()?;

        let expiries = self.calendar.compute_expiries(old_call.time_ms);
        let old_amounts = old_call.result.charge.to_amounts();
        let new_amounts = new_call.result.charge.to_amounts();
        let (mut state, now) = shared.lock();
        for (scope, windows) in old_call.scopes.iter() {
            state.ledger.amend_charge(scope, &windows.mask_expiries(&expiries), old_amounts, new_amounts, now);
        }
        Ok(Some(old_call))
    }

    /// Does not update the in-memory ledger, so the store must be reopened before it admits a call.
    pub fn import_items(&mut self, items: Vec<TransferItem>) -> Result<()> {
        self.rewrite_database(|database| items.iter().try_for_each(|item| transfer::import_item(database, item)))
    }

    pub fn erase_data(&mut self) -> Result<()> {
        self.rewrite_database(transfer::erase_data)
    }

    fn rewrite_database(&mut self, rewrite: impl FnOnce(&Connection) -> rusqlite::Result<()>) -> Result<()> {
        let transaction = self.database.transaction()?;
        rewrite(&transaction)?;
        records::merge_staged(&transaction)?;
        transaction.commit()?;
        self.reload_writer_state(0)
    }
}
