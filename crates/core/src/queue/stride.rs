//! Stride scheduling: one level of the fair queue.

use std::sync::Arc;

/// The least common multiple of the priorities 1 to 10, so that every stride is an integer.
pub(super) const STRIDE: u64 = 2520;

/// Identifies the flow that a call is queued in.
#[derive(Clone, Debug)]
pub struct FlowKey {
    /// A key without a tenant is scheduled as a tenant of its own.
    pub tenant: Option<Arc<str>>,
    pub key: Arc<str>,
    /// The weight that determines the flow's share of the slots and of a full queue.
    pub priority: u64,
}

/// The flows that have waiting calls. The flow with the earliest virtual deadline is served next.
#[derive(Debug)]
pub(super) struct StrideScheduler<T> {
    pub(super) flows: Vec<Flow<T>>,
    /// The deadline of the last flow served. A new flow starts after it, so it cannot starve existing flows.
    virtual_time: u64,
}

#[derive(Debug)]
pub(super) struct Flow<T> {
    pub(super) flow_key: FlowKey,
    virtual_deadline: u64,
    waiting_count: u64,
    pub(super) queue: T,
}

impl<T> Default for StrideScheduler<T> {
    fn default() -> Self {
        Self { flows: Vec::new(), virtual_time: 0 }
    }
}

impl<T: Default> StrideScheduler<T> {
    pub(super) fn find_next_flow(&self) -> Option<usize> {
        (0..self.flows.len()).min_by_key(|&index| self.flows[index].virtual_deadline)
    }

    pub(super) fn add_waiter(&mut self, existing_index: Option<usize>, flow_key: &FlowKey) -> usize {
        let index = existing_index.unwrap_or_else(|| {
            let virtual_deadline = self.virtual_time + STRIDE / flow_key.priority;
            self.flows.push(Flow {
                flow_key: flow_key.clone(),
                virtual_deadline,
                waiting_count: 0,
                queue: T::default(),
            });
            self.flows.len() - 1
        });
        self.flows[index].waiting_count += 1;
        self.flows[index].flow_key.priority = self.flows[index].flow_key.priority.max(flow_key.priority);
        index
    }

    pub(super) fn advance_flow(&mut self, index: usize, stride: u64) {
        self.virtual_time = self.flows[index].virtual_deadline;
        self.flows[index].virtual_deadline += stride;
    }

    pub(super) fn remove_waiter(&mut self, index: usize) {
        self.flows[index].waiting_count -= 1;
        if self.flows[index].waiting_count == 0 {
            self.flows.remove(index);
        }
    }

    /// Finds the flow with the most waiters relative to its priority. Ties resolve to `caller_index`.
    pub(super) fn find_most_loaded(&self, caller_index: Option<usize>) -> Option<usize> {
        (0..self.flows.len()).max_by_key(|&index| (self.flows[index].compute_load(0), Some(index) == caller_index))
    }

    pub(super) fn would_be_most_loaded(&self, caller_index: Option<usize>, flow_key: &FlowKey) -> bool {
        let load =
            caller_index.map_or(STRIDE / flow_key.priority, |caller_index| self.flows[caller_index].compute_load(1));
        self.flows.iter().all(|flow| flow.compute_load(0) <= load)
    }
}

impl<T> Flow<T> {
    fn compute_load(&self, additional_count: u64) -> u64 {
        (self.waiting_count + additional_count) * STRIDE / self.flow_key.priority
    }
}
