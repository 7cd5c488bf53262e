//! The queue in which calls wait for one of an upstream's concurrency permits.

use std::sync::Arc;

use parking_lot::Mutex;
use spendstop_core::queue::{FairQueue, FlowKey};
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_core::wait_queue::SequenceNumber;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::settings::UpstreamSettings;

const QUEUE_FULL_REASON: &str = "its queue is full";

/// Limits an upstream's calls in flight to `concurrency`, and queues further calls fairly.
pub struct UpstreamQueue {
    /// A waiting call receives its permit through the channel. Shedding a call drops its sender.
    queue: Mutex<FairQueue<oneshot::Sender<UpstreamPermit>>>,
    upstream_name: Arc<str>,
}

/// A concurrency permit. Dropping it transfers it to the next waiting call.
pub struct UpstreamPermit(Option<Arc<UpstreamQueue>>);

/// Removes a call from the queue on drop, so that a disconnected client does not occupy queue capacity.
struct QueueEntryGuard<'a> {
    upstream_queue: &'a UpstreamQueue,
    flow_key: &'a FlowKey,
    sequence_number: SequenceNumber,
}

impl UpstreamQueue {
    pub fn new(upstream: &UpstreamSettings) -> Self {
        Self {
            queue: Mutex::new(FairQueue::new(upstream.concurrency, upstream.queue_capacity)),
            upstream_name: upstream.name.clone(),
        }
    }

    /// Waits for a permit until `deadline`. Refuses if the deadline passes or the queue sheds the call.
    pub async fn acquire_permit(
        self: &Arc<Self>,
        flow_key: &FlowKey,
        sequence_number: SequenceNumber,
        deadline: Instant,
    ) -> Result<UpstreamPermit, Refusal> {
        let receiver = {
            let mut queue = self.queue.lock();
            if queue.try_acquire_slot() {
                return Ok(UpstreamPermit(Some(self.clone())));
            }
            let (sender, receiver) = oneshot::channel();
            queue.enqueue(flow_key, sequence_number, sender);
            receiver
        };
        let _entry_guard = QueueEntryGuard { upstream_queue: self, flow_key, sequence_number };
        let wait_result = timeout_at(deadline, receiver).await;
        wait_result
            .map_err(|_| self.build_busy_refusal("no concurrency permit became available within the policy's `wait`"))?
            .map_err(|_| self.build_busy_refusal(QUEUE_FULL_REASON))
    }

    /// Refuses a call that the queue would shed, so that no hold is written for it.
    pub fn check_capacity(&self, flow_key: &FlowKey) -> Result<(), Refusal> {
        if self.queue.lock().would_shed(flow_key) { Err(self.build_busy_refusal(QUEUE_FULL_REASON)) } else { Ok(()) }
    }

    pub fn has_available_permit(&self) -> bool {
        self.queue.lock().has_free_slot()
    }

    /// Returns the number of calls in flight and the number of calls waiting.
    pub fn get_load(&self) -> (u64, u64) {
        self.queue.lock().get_load()
    }

    /// Applies reloaded limits, and gives any added permits to waiting calls.
    pub fn resize(self: &Arc<Self>, upstream: &UpstreamSettings) {
        self.queue.lock().resize(upstream.concurrency, upstream.queue_capacity);
        let dequeue_waiter = || self.queue.lock().dequeue_for_free_slot();
        std::iter::from_fn(dequeue_waiter).for_each(|waiter| _ = waiter.send(UpstreamPermit(Some(self.clone()))));
    }

    fn build_busy_refusal(&self, reason: &str) -> Refusal {
        let name = &self.upstream_name;
        Guard::Queue.refuse(format!(
            "Upstream `{name}` is busy: {reason}. Retry shortly, or raise `concurrency` or `queue` in [upstreams.{name}]."
        ))
    }
}

impl Drop for UpstreamPermit {
    fn drop(&mut self) {
        let Some(upstream_queue) = self.0.take() else { return };
        loop {
            let Some(waiter) = upstream_queue.queue.lock().release_slot() else { return };
            match waiter.send(Self(Some(upstream_queue.clone()))) {
                Ok(()) => return,
                // The waiter has been cancelled. Clear the permit, so that dropping it does not recurse.
                Err(mut undelivered_permit) => undelivered_permit.0 = None,
            }
        }
    }
}

impl Drop for QueueEntryGuard<'_> {
    fn drop(&mut self) {
        self.upstream_queue.queue.lock().cancel_waiter(self.flow_key, self.sequence_number);
    }
}
