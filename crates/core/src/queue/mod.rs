//! An upstream's concurrency slots, with a bounded queue that is fair between tenants and between a tenant's keys.

mod stride;

use std::collections::VecDeque;

pub use self::stride::FlowKey;
use self::stride::{STRIDE, StrideScheduler};
use crate::wait_queue::SequenceNumber;

/// A two-level weighted fair queue. `W` is the handle that grants a slot to a waiting call.
#[derive(Debug)]
pub struct FairQueue<W> {
    slot_count: u64,
    in_flight_count: u64,
    queue_capacity: u64,
    waiting_count: u64,
    tenants: StrideScheduler<StrideScheduler<VecDeque<(SequenceNumber, W)>>>,
}

impl<W> FairQueue<W> {
    pub fn new(slot_count: u64, queue_capacity: u64) -> Self {
        Self { slot_count, in_flight_count: 0, queue_capacity, waiting_count: 0, tenants: StrideScheduler::default() }
    }

    /// Changes the limits without evicting any call. Call [`Self::dequeue_for_free_slot`] afterwards.
    pub fn resize(&mut self, slot_count: u64, queue_capacity: u64) {
        self.slot_count = slot_count;
        self.queue_capacity = queue_capacity;
    }

    /// Returns the number of calls in flight and the number waiting.
    pub fn get_load(&self) -> (u64, u64) {
        (self.in_flight_count, self.waiting_count)
    }

    pub fn has_free_slot(&self) -> bool {
        self.in_flight_count < self.slot_count
    }

    pub fn try_acquire_slot(&mut self) -> bool {
        let has_free_slot = self.has_free_slot();
        self.in_flight_count += u64::from(has_free_slot);
        has_free_slot
    }

    /// Returns whether a new call of `flow_key` would be shed on enqueue.
    pub fn would_shed(&self, flow_key: &FlowKey) -> bool {
        if self.has_free_slot() || self.waiting_count < self.queue_capacity {
            return false;
        }
        let (tenant_index, key_index) = self.find_flow_indices(flow_key);
        self.tenants.would_be_most_loaded(tenant_index, flow_key)
            && tenant_index.is_none_or(|tenant_index| {
                self.tenants.flows[tenant_index].queue.would_be_most_loaded(key_index, flow_key)
            })
    }

    /// Enqueues `waiter`. If the queue overflows, sheds and returns the newest waiter of the most loaded key of the
    /// most loaded tenant, which may be `waiter` itself.
    pub fn enqueue(&mut self, flow_key: &FlowKey, sequence_number: SequenceNumber, waiter: W) -> Option<W> {
        let (tenant_index, key_index) = self.find_flow_indices(flow_key);
        let tenant_index = self.tenants.add_waiter(tenant_index, flow_key);
        let key_scheduler = &mut self.tenants.flows[tenant_index].queue;
        let key_index = key_scheduler.add_waiter(key_index, flow_key);
        key_scheduler.flows[key_index].queue.push_back((sequence_number, waiter));
        self.waiting_count += 1;
        if self.waiting_count <= self.queue_capacity {
            return None;
        }
        let shed_tenant_index = self.tenants.find_most_loaded(Some(tenant_index))?;
        let key_scheduler = &self.tenants.flows[shed_tenant_index].queue;
        let key_index = key_scheduler.find_most_loaded((shed_tenant_index == tenant_index).then_some(key_index))?;
        self.remove_waiter(shed_tenant_index, key_index, key_scheduler.flows[key_index].queue.len() - 1)
    }

    /// Removes a waiter, and returns whether it was still queued.
    pub fn cancel_waiter(&mut self, flow_key: &FlowKey, sequence_number: SequenceNumber) -> bool {
        let (Some(tenant_index), Some(key_index)) = self.find_flow_indices(flow_key) else { return false };
        let index = self.tenants.flows[tenant_index].queue.flows[key_index]
            .queue
            .iter()
            .position(|(waiter_number, _)| *waiter_number == sequence_number);
        index.and_then(|index| self.remove_waiter(tenant_index, key_index, index)).is_some()
    }

    /// Releases a slot, and returns the waiter that acquires it, if any.
    pub fn release_slot(&mut self) -> Option<W> {
        self.in_flight_count -= 1;
        self.dequeue_for_free_slot()
    }

    /// If a slot is free, acquires it for the next waiter and returns that waiter.
    pub fn dequeue_for_free_slot(&mut self) -> Option<W> {
        let tenant_index = self.tenants.find_next_flow().filter(|_| self.try_acquire_slot())?;
        let key_scheduler = &mut self.tenants.flows[tenant_index].queue;
        let key_index = key_scheduler.find_next_flow()?;
        let stride = STRIDE / key_scheduler.flows[key_index].flow_key.priority;
        key_scheduler.advance_flow(key_index, stride);
        self.tenants.advance_flow(tenant_index, stride);
        self.remove_waiter(tenant_index, key_index, 0)
    }

    fn find_flow_indices(&self, flow_key: &FlowKey) -> (Option<usize>, Option<usize>) {
        let is_same_tenant = |other_key: &FlowKey| {
            other_key.tenant == flow_key.tenant && (flow_key.tenant.is_some() || other_key.key == flow_key.key)
        };
        let tenant_index = self.tenants.flows.iter().position(|flow| is_same_tenant(&flow.flow_key));
        let find_key_index = |tenant_index: usize| {
            self.tenants.flows[tenant_index].queue.flows.iter().position(|flow| flow.flow_key.key == flow_key.key)
        };
        (tenant_index, tenant_index.and_then(find_key_index))
    }

    fn remove_waiter(&mut self, tenant_index: usize, key_index: usize, index: usize) -> Option<W> {
        let key_scheduler = &mut self.tenants.flows[tenant_index].queue;
        let (_, waiter) = key_scheduler.flows[key_index].queue.remove(index)?;
        key_scheduler.remove_waiter(key_index);
        self.tenants.remove_waiter(tenant_index);
        self.waiting_count -= 1;
        Some(waiter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `a1` as key `a` with sequence number 1. Keys `s` and `t` share a tenant, and `p` has priority 2.
    fn parse_flow_key(call: &str) -> FlowKey {
        let key = call[..1].into();
        let priority = if call.starts_with('p') { 2 } else { 1 };
        FlowKey { tenant: call.starts_with(['s', 't']).then(|| "acme".into()), key, priority }
    }

    fn build_saturated_queue<'a>(queue_capacity: u64) -> FairQueue<&'a str> {
        let mut queue = FairQueue::new(1, queue_capacity);
        assert!(queue.try_acquire_slot() && !queue.try_acquire_slot());
        queue
    }

    /// Returns the calls that were shed.
    fn enqueue_all<'a>(queue: &mut FairQueue<&'a str>, calls: &'a str) -> Vec<&'a str> {
        let enqueue_call = |call: &'a str| {
            let is_shed_predicted = queue.would_shed(&parse_flow_key(call));
            let shed_call = queue.enqueue(&parse_flow_key(call), call[1..].parse().unwrap(), call);
            assert_eq!(is_shed_predicted, shed_call == Some(call), "{call}");
            shed_call
        };
        calls.split(' ').filter_map(enqueue_call).collect()
    }

    fn get_service_order(calls: &str) -> String {
        let mut queue = build_saturated_queue(99);
        enqueue_all(&mut queue, calls);
        let served_calls: Vec<_> = std::iter::from_fn(|| queue.release_slot()).collect();
        assert!(queue.try_acquire_slot() && !queue.try_acquire_slot());
        served_calls.join(" ")
    }

    #[test]
    fn round_robins_between_tenants_and_their_keys() {
        assert_eq!(get_service_order("a1 a2 a3 b4 b5"), "a1 b4 a2 b5 a3");
        assert_eq!(get_service_order("s1 s2 t3 t4 a5 a6 a7"), "s1 a5 t3 a6 s2 a7 t4");
    }

    #[test]
    fn higher_priority_gets_larger_share_without_starvation() {
        assert_eq!(get_service_order("a1 a2 a3 p4 p5 p6 p7"), "p4 a1 p5 p6 a2 p7 a3");
    }

    #[test]
    fn new_flows_do_not_starve_a_waiting_flow() {
        let mut queue = build_saturated_queue(99);
        enqueue_all(&mut queue, "a1 a2 a3 b4 c5");
        let serve_and_requeue = |_| {
            let served_call = queue.release_slot().unwrap();
            if !served_call.starts_with('a') {
                enqueue_all(&mut queue, served_call);
            }
            served_call
        };
        assert_eq!((0..9).map(serve_and_requeue).collect::<Vec<_>>().join(" "), "a1 b4 c5 a2 b4 c5 a3 b4 c5");
    }

    #[test]
    fn overflow_sheds_newest_call_of_most_loaded_flow() {
        assert_eq!(enqueue_all(&mut build_saturated_queue(3), "a1 a2 a3 a4 b5 b6"), ["a4", "a3", "b6"]);
        assert_eq!(enqueue_all(&mut build_saturated_queue(3), "s1 s2 t3 a4 t5"), ["s2", "t5"]);
    }

    #[test]
    fn cancelled_waiter_frees_capacity_once() {
        let mut queue = build_saturated_queue(1);
        enqueue_all(&mut queue, "a1");
        assert!(queue.cancel_waiter(&parse_flow_key("a"), 1) && !queue.cancel_waiter(&parse_flow_key("a"), 1));
        assert_eq!(enqueue_all(&mut queue, "b2 c3"), ["c3"]);
    }

    #[test]
    fn resize_takes_effect_as_slots_are_released() {
        let mut queue = build_saturated_queue(9);
        enqueue_all(&mut queue, "a1 a2");
        queue.resize(2, 9);
        assert_eq!([queue.dequeue_for_free_slot(), queue.dequeue_for_free_slot()], [Some("a1"), None]);
        queue.resize(1, 9);
        assert_eq!([queue.release_slot(), queue.release_slot()], [None, Some("a2")]);
    }
}
