//! The state that calls share with the worker thread: the commands for the next batch, and the store's time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use spendstop_core::window::{Calendar, Millis};
use tokio::sync::oneshot;

use super::command::{Command, ResponseSender};
use super::stored_call::StoredCall;
use crate::backend::{MAX_PENDING_REFUSALS, NodeInfo, StoreFuture, closed_error};
use crate::{CallRecord, Clock, StoreError};

pub struct CommandQueue {
    pub state: Mutex<QueueState>,
    pub worker_wakeup: Condvar,
    pub clock: Option<Clock>,
    start_instant: Instant,
    /// The store's time at `start_instant`. With a custom `clock`, it is the store's latest time instead.
    start_time_ms: AtomicI64,
}

#[derive(Default)]
pub struct QueueState {
    pub commands: VecDeque<Command>,
    pub error: Option<StoreError>,
    pub node: NodeInfo,
    pub deferred_calls: Vec<StoredCall>,
    pub recovered_calls: Vec<CallRecord>,
    pub next_maintenance_ms: Millis,
    /// Set during a migration to another store, for which the holds of every dead node must be charged immediately.
    pub is_exporting: bool,
    /// Replaces the worker's calendar before its next batch.
    pub new_calendar: Option<Calendar>,
    pub is_closing: bool,
}

/// Returns the sender for a command, and the future of its result.
pub fn response_channel<T: Send + 'static>() -> (ResponseSender<T>, StoreFuture<T>) {
    let (sender, receiver) = oneshot::channel();
    (Some(sender), Box::pin(async { receiver.await.map_err(|_| closed_error())? }))
}

impl QueueState {
    pub fn close(&mut self) {
        self.commands.clear();
        self.error = Some(closed_error());
    }
}

impl CommandQueue {
    pub fn new(clock: Option<Clock>) -> Self {
        Self {
            state: Mutex::default(),
            worker_wakeup: Condvar::new(),
            clock,
            start_instant: Instant::now(),
            start_time_ms: 0.into(),
        }
    }

    pub fn now(&self) -> Millis {
        let store_time_ms = self.start_time_ms.load(Ordering::Relaxed);
        match &self.clock {
            Some(clock) => clock().max(store_time_ms),
            None => store_time_ms + self.start_instant.elapsed().as_millis() as Millis,
        }
    }

    pub fn set_time(&self, now: Millis) {
        let elapsed_ms = if self.clock.is_some() { 0 } else { self.start_instant.elapsed().as_millis() as Millis };
        self.start_time_ms.store(now - elapsed_ms, Ordering::Relaxed);
    }

    /// Returns whether the command was queued. During an outage, only commands that must not be lost are queued.
    pub fn enqueue(&self, mut command: Command) -> bool {
        let mut state = self.state.lock();
        let is_excess_refusal =
            matches!(command, Command::LogRefusal(_)) && state.commands.len() >= MAX_PENDING_REFUSALS;
        let is_queued = !is_excess_refusal && state.error.as_ref().is_none_or(|error| command.fail(error));
        if is_queued {
            state.commands.push_back(command);
            self.worker_wakeup.notify_one();
        }
        is_queued
    }

    /// Queues the command that `build_command` returns, and returns the future of its result.
    pub fn request<T: Send + 'static>(
        &self,
        build_command: impl FnOnce(ResponseSender<T>) -> Command,
    ) -> StoreFuture<T> {
        let (sender, response) = response_channel();
        self.enqueue(build_command(sender));
        response
    }
}
