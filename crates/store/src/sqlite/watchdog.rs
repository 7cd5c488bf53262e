//! Detects a stalled disk, and fails the tasks that wait for the writer.
//!
//! A blocked sync cannot be cancelled, so a second thread polls the writer's progress. Calls therefore need no timer.
//! A refused call drops its reservation, which queues a void behind its hold, so a hold that becomes durable later is
//! deleted.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::state::{LedgerState, SharedState};
use super::writer::PendingWrite;
use crate::StoreError;

const WRITE_TIMEOUT: Duration = Duration::from_secs(5);
/// Polls are counted instead of elapsed time, so that a process that was suspended does not report a stall.
const POLLS_PER_TIMEOUT: u32 = 10;

/// What the writer is doing in its current round.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WriterStatus {
    /// It waits for work, or runs an offline task that has no time limit.
    Unmonitored,
    Writing,
    /// The round has exceeded `WRITE_TIMEOUT`, and its waiters have been failed.
    TimedOut,
}

pub fn stall_error() -> StoreError {
    StoreError::Unreachable(format!("a write to the database did not complete within {WRITE_TIMEOUT:?}"))
}

/// Calls `run_writer` on this thread, and monitors it from another thread until it returns.
pub fn monitor_writer(shared: &SharedState, run_writer: impl FnOnce()) {
    thread::scope(|scope| {
        let (_stop_sender, stop_receiver) = mpsc::channel();
        let builder = thread::Builder::new().name("ledger-watchdog".to_owned());
        if let Err(error) = builder.spawn_scoped(scope, move || poll_writer(shared, &stop_receiver)) {
            tracing::error!(%error, "cannot start the watchdog thread, so a stalled disk will not be detected");
        }
        run_writer();
    });
}

fn poll_writer(shared: &SharedState, stop_receiver: &mpsc::Receiver<()>) {
    let mut previous_round = None;
    let mut poll_count = 0;
    while stop_receiver.recv_timeout(WRITE_TIMEOUT / POLLS_PER_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
        let mut state = shared.lock().0;
        let round = (state.writer_status == WriterStatus::Writing).then_some(state.round);
        poll_count = if round.is_some() && round == previous_round { poll_count + 1 } else { 0 };
        previous_round = round;
        if poll_count == POLLS_PER_TIMEOUT {
            let was_stalled = state.is_stalled;
            fail_waiters(&mut state);
            drop(state);
            if !was_stalled {
                tracing::error!(error = %stall_error(), "the disk is stalled; calls are refused until it recovers");
            }
        }
    }
}

fn fail_waiters(state: &mut LedgerState) {
    state.writer_status = WriterStatus::TimedOut;
    state.is_stalled = true;
    state.error = Some(stall_error());
    // These have not started, and their callers are told that they failed, so they must not take effect later.
    state.pending_writes.retain(|write| !matches!(write, PendingWrite::SwapRecord { .. }));
    for waiters in [&mut state.committing_waiters, &mut state.sync_waiters] {
        std::mem::take(waiters).notify_all(&Err(stall_error()));
    }
    state.writer_tasks.clear();
}
