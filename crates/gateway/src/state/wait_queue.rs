//! Queues calls that would be admitted if other calls released their holds or their concurrency permits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::wait_queue::{SequenceNumber, WaitQueues};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// An expiring window or another node can free budget without a notification, so waiters also poll.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct BudgetWaitQueue {
    next_sequence_number: AtomicU64,
    queues: Mutex<Queues>,
}

/// A call that waits for holds already has its permit. In one queue, it could deadlock with an earlier call that has none.
#[derive(Default)]
struct Queues {
    holds: WaitQueues<Arc<Notify>>,
    permits: WaitQueues<Arc<Notify>>,
}

/// One call's position in arrival order. Dropping it wakes the first waiter of each of its scopes, so it must be
/// dropped after the call's hold is released.
pub struct BudgetWaiter {
    pub sequence_number: SequenceNumber,
    pub scopes: Arc<[Scope]>,
    wait_queue: Arc<BudgetWaitQueue>,
    /// Set while the call is in the queue of any scope.
    notify: Option<Arc<Notify>>,
    /// Whether the call has been delayed by the holds of other calls.
    pub has_waited_for_holds: bool,
}

impl BudgetWaitQueue {
    pub fn register_waiter(self: &Arc<Self>, scopes: Arc<[Scope]>) -> BudgetWaiter {
        let sequence_number = self.next_sequence_number.fetch_add(1, Ordering::Relaxed);
        BudgetWaiter { sequence_number, scopes, wait_queue: self.clone(), notify: None, has_waited_for_holds: false }
    }
}

impl BudgetWaiter {
    /// Whether no earlier call is waiting for holds in any of this call's scopes.
    pub fn is_at_front(&self) -> bool {
        let queues = self.wait_queue.queues.lock();
        !self.scopes.iter().any(|scope| queues.holds.has_earlier_waiter(self.sequence_number, &scope.id))
    }

    /// Returns the index of a scope in which an earlier call is waiting for a concurrency permit.
    pub fn find_contended_scope(&self) -> Option<usize> {
        let queues = self.wait_queue.queues.lock();
        self.scopes.iter().position(|scope| queues.permits.has_earlier_waiter(self.sequence_number, &scope.id))
    }

    /// Joins the queues of `insufficient_scopes`, and returns when the hold should be tried again.
    pub async fn wait_for_release(&mut self, insufficient_scopes: &[ScopeId], deadline: Instant) {
        self.has_waited_for_holds |=
            self.wait_in_queues(|queues| &mut queues.holds, insufficient_scopes, deadline).await;
    }

    /// Joins the queues of `full_scopes`, and returns when a concurrency permit may be available.
    pub async fn wait_for_permit(&mut self, full_scopes: &[ScopeId], deadline: Instant) {
        self.wait_in_queues(|queues| &mut queues.permits, full_scopes, deadline).await;
    }

    /// Queues the call in `blocking_scopes` and behind earlier calls, and leaves all other queues. Returns whether it slept.
    async fn wait_in_queues(
        &mut self,
        select_queues: fn(&mut Queues) -> &mut WaitQueues<Arc<Notify>>,
        blocking_scopes: &[ScopeId],
        deadline: Instant,
    ) -> bool {
        let notify = self.notify.get_or_insert_default();
        let mut has_just_joined = false;
        let mut is_queued = false;
        {
            let mut all_queues = self.wait_queue.queues.lock();
            let queues = select_queues(&mut all_queues);
            for Scope { id, .. } in self.scopes.iter() {
                if blocking_scopes.contains(id) || queues.has_earlier_waiter(self.sequence_number, id) {
                    has_just_joined |= queues.enqueue(self.sequence_number, id, notify);
                    is_queued = true;
                } else if let Some(next_waiter) = queues.remove_waiter(self.sequence_number, id) {
                    next_waiter.notify_one();
                }
            }
        }
        // A release before `enqueue` sent no notification, so a new waiter retries once to avoid a lost wakeup.
        let should_sleep = is_queued && !has_just_joined;
        if should_sleep {
            _ = timeout_at(deadline.min(Instant::now() + POLL_INTERVAL), notify.notified()).await;
        }
        should_sleep
    }

    pub fn leave_queues(&mut self) {
        if self.notify.take().is_none() {
            return;
        }
        let Queues { holds, permits } = &mut *self.wait_queue.queues.lock();
        for queues in [holds, permits] {
            for scope in self.scopes.iter() {
                if let Some(next_waiter) = queues.remove_waiter(self.sequence_number, &scope.id) {
                    next_waiter.notify_one();
                }
            }
        }
    }
}

impl Drop for BudgetWaiter {
    fn drop(&mut self) {
        self.leave_queues();
        let Queues { holds, permits } = &*self.wait_queue.queues.lock();
        holds
            .front_waiters(&self.scopes)
            .chain(permits.front_waiters(&self.scopes))
            .for_each(|waiter| waiter.notify_one());
    }
}
