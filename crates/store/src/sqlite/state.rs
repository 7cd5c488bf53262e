//! The state that calls share with the writer thread: the in-memory ledger and the queue of pending writes.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rusqlite::Connection;
use spendstop_core::ledger::Ledger;
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::window::{Calendar, DAY_MS, Millis, MonotonicClock};
use tokio::sync::oneshot;

use super::aggregates;
use super::on_demand::{LoadRequest, LoadedSpend, OnDemandScopes};
use super::waiters::SyncWaiters;
use super::watchdog::{WriterStatus, stall_error};
use super::writer::{PendingWrite, Writer};
use crate::backend::{StoreFuture, closed_error, ready_future, run_blocking};
use crate::scopes::ScopeList;
use crate::{Clock, Result, StoreError};

/// If the database's last timestamp is further ahead of the clock than this, it is assumed to come from a wrong clock.
const MAX_CLOCK_REGRESSION_MS: Millis = 3 * DAY_MS;

type WriterTask = Box<dyn FnOnce(&mut Writer, &SharedState) + Send>;

/// The locked state, and the time at which it was locked.
pub type LockedState<'a> = (MutexGuard<'a, LedgerState>, Millis);

pub struct SharedState {
    /// Every call takes this mutex, so no I/O may happen while it is held.
    state: Mutex<LedgerState>,
    pub writer_wakeup: Condvar,
    /// Reads the spend of on-demand scopes.
    spend_connection: Mutex<Connection>,
    clock: Clock,
}

/// Writes are queued under the same mutex as the ledger, so the database receives them in the order of the decisions.
pub struct LedgerState {
    pub ledger: Ledger,
    pub calendar: Calendar,
    monotonic_clock: MonotonicClock,
    pub last_call_id: i64,
    on_demand_scopes: OnDemandScopes,
    /// How many times the writer has drained `pending_writes`.
    pub round: u64,
    pub pending_writes: Vec<PendingWrite>,
    /// The tasks that wait for `pending_writes` to be durable.
    pub sync_waiters: SyncWaiters,
    /// The tasks that wait for the commit in progress. They stay here so that the watchdog can fail them.
    pub committing_waiters: SyncWaiters,
    /// The number of `sync_waiters` at which the writer is woken.
    quorum: usize,
    /// The writer runs these after it has committed `pending_writes`.
    pub writer_tasks: Vec<WriterTask>,
    pub has_staged_records: bool,
    pub error: Option<StoreError>,
    pub writer_status: WriterStatus,
    /// True from a write timeout until a commit completes in time. Meanwhile, nothing waits for the writer.
    pub is_stalled: bool,
    pub is_writer_idle: bool,
    pub is_closing: bool,
}

/// Returns a clock that continues from the database's last timestamp if `clock_ms` is behind it.
pub fn resume_clock(database: &Connection, clock_ms: Millis) -> Result<MonotonicClock> {
    let sql = "SELECT max(time, coalesce((SELECT time FROM calls ORDER BY id DESC LIMIT 1), 0)) FROM summed";
    let last_time_ms: Millis = database.query_row(sql, [], |row| row.get(0))?;
    let earliest_ms = if last_time_ms - clock_ms < MAX_CLOCK_REGRESSION_MS { last_time_ms } else { clock_ms };
    Ok(MonotonicClock::new(clock_ms, earliest_ms))
}

impl SharedState {
    pub fn load(
        database: Connection,
        calendar: Calendar,
        clock: Clock,
        monotonic_clock: MonotonicClock,
        last_call_id: i64,
    ) -> Result<Self> {
        let state = LedgerState {
            ledger: aggregates::load_ledger(&database)?,
            calendar,
            monotonic_clock,
            last_call_id,
            on_demand_scopes: OnDemandScopes::default(),
            round: 0,
            pending_writes: Vec::new(),
            sync_waiters: SyncWaiters::default(),
            committing_waiters: SyncWaiters::default(),
            quorum: 1,
            writer_tasks: Vec::new(),
            has_staged_records: false,
            error: None,
            writer_status: WriterStatus::Unmonitored,
            is_stalled: false,
            is_writer_idle: false,
            is_closing: false,
        };
        Ok(Self {
            state: Mutex::new(state),
            writer_wakeup: Condvar::new(),
            spend_connection: Mutex::new(database),
            clock,
        })
    }

    pub fn lock(&self) -> LockedState<'_> {
        let mut state = self.state.lock();
        let now = self.now(&mut state);
        (state, now)
    }

    /// Runs `action` under the mutex once every one of `scopes` is in the ledger. It reads any that is missing on the
    /// blocking thread pool.
    pub async fn with_scopes_loaded<T>(
        self: &Arc<Self>,
        scopes: &[Scope],
        action: impl FnOnce(&mut LedgerState, Millis) -> T,
    ) -> Result<T> {
        let mut loaded_spend = None;
        loop {
            let request = match self.lock_if_loaded(scopes.iter().map(|scope| &scope.id), loaded_spend) {
                Ok((mut state, now)) => return Ok(action(&mut state, now)),
                Err(request) => request,
            };
            let shared = self.clone();
            loaded_spend = Some(run_blocking(move || request.read(&shared.spend_connection.lock())).await?);
        }
    }

    /// Locks the state once every one of `scopes` is in the ledger. It reads any that is missing on this thread.
    pub fn load_and_lock(&self, scopes: &ScopeList) -> Result<LockedState<'_>> {
        let mut loaded_spend = None;
        loop {
            match self.lock_if_loaded(scopes.iter_ids(), loaded_spend) {
                Ok(locked_state) => return Ok(locked_state),
                Err(request) => loaded_spend = Some(request.read(&self.spend_connection.lock())?),
            }
        }
    }

    /// Applies `loaded_spend`. If any of `scopes` is still missing, unlocks the state and returns a request for them.
    fn lock_if_loaded<'a>(
        &self,
        scopes: impl Iterator<Item = &'a ScopeId>,
        loaded_spend: Option<LoadedSpend>,
    ) -> std::result::Result<LockedState<'_>, LoadRequest> {
        let (mut state, now) = self.lock();
        let LedgerState { on_demand_scopes, ledger, round, .. } = &mut *state;
        if let Some(loaded_spend) = loaded_spend {
            on_demand_scopes.insert(loaded_spend, ledger, *round);
        }
        match on_demand_scopes.touch(scopes, *round) {
            Some(request) => Err(request),
            None => Ok((state, now)),
        }
    }

    pub fn now(&self, state: &mut LedgerState) -> Millis {
        state.monotonic_clock.advance_to((self.clock)())
    }

    /// Queues a write that no task waits for. It is committed with the next sync, or after `MAX_WRITE_DELAY`.
    pub fn enqueue_write(&self, state: &mut LedgerState, write: PendingWrite) {
        state.pending_writes.push(write);
        if std::mem::take(&mut state.is_writer_idle) {
            self.writer_wakeup.notify_one();
        }
    }

    /// Returns a future that resolves when the writes that are queued so far are durable.
    pub fn request_sync(&self, state: &mut LedgerState) -> impl Future<Output = Result<()>> + use<> {
        if state.is_stalled {
            let mut waiters = SyncWaiters::default();
            let sync = waiters.register();
            waiters.notify_all(&Err(stall_error()));
            return sync;
        }
        if state.sync_waiters.len() + 1 >= state.quorum {
            self.writer_wakeup.notify_one();
        }
        // A reservation can outlive the writer. Registering with a list that is dropped fails the future at once.
        if state.is_closing { SyncWaiters::default().register() } else { state.sync_waiters.register() }
    }

    /// Group commit: blocks until `quorum` tasks wait for a sync, or until `deadline`. When every client is waiting, no
    /// more writes can arrive, so a longer delay would gain nothing.
    pub fn wait_for_quorum(&self, quorum: usize, deadline: Instant) {
        let mut state = self.state.lock();
        state.quorum = quorum;
        let is_below_quorum = |state: &mut LedgerState| state.sync_waiters.len() < quorum && !state.is_closing;
        self.writer_wakeup.wait_while_until(&mut state, is_below_quorum, deadline);
        state.quorum = 1;
    }

    /// Makes every record that has been put visible to reads.
    pub fn merge_staged_records(&self) -> StoreFuture<()> {
        let mut state = self.state.lock();
        if !state.has_staged_records {
            return ready_future(Ok(()));
        }
        if state.is_stalled {
            return ready_future(Err(stall_error()));
        }
        state.pending_writes.push(PendingWrite::MergeStagedRecords);
        Box::pin(self.request_sync(&mut state))
    }

    /// Runs `task` on the writer thread, after the writes that are queued so far are committed.
    pub fn run_on_writer<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut Writer, &Self) -> Result<T> + Send + 'static,
    ) -> StoreFuture<T> {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.state.lock();
        if state.is_stalled {
            return ready_future(Err(stall_error()));
        }
        state.writer_tasks.push(Box::new(|writer, shared| _ = sender.send(task(writer, shared))));
        let sync = self.request_sync(&mut state);
        Box::pin(async {
            sync.await?;
            receiver.await.map_err(|_| closed_error())?
        })
    }

    pub fn close(&self) {
        self.state.lock().is_closing = true;
        self.writer_wakeup.notify_one();
    }
}

impl LedgerState {
    /// Keeps the loaded ones of `scopes` in the ledger until the writes of this round are aggregated.
    pub fn touch_scopes(&mut self, scopes: &ScopeList) {
        self.on_demand_scopes.touch(scopes.iter_ids(), self.round);
    }

    /// Call it only when the stored rollups include every call that finished before this round.
    pub fn evict_idle_scopes(&mut self) {
        self.on_demand_scopes.evict_idle(&mut self.ledger, self.round);
    }
}
