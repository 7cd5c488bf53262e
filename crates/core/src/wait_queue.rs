//! FIFO queues of calls that wait for other calls to release their holds.
//!
//! Each scope has its own queue, so an exhausted key does not delay other keys. Sequence numbers are global across
//! the queues, so two calls cannot deadlock.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::limits::{Scope, ScopeId};

/// A call's position in the global arrival order.
pub type SequenceNumber = u64;

/// One queue per scope. `W` is the handle that wakes a waiting call.
#[derive(Debug)]
pub struct WaitQueues<W> {
    queues: HashMap<ScopeId, BTreeMap<SequenceNumber, W>>,
}

impl<W> Default for WaitQueues<W> {
    fn default() -> Self {
        Self { queues: HashMap::default() }
    }
}

impl<W: Clone> WaitQueues<W> {
    pub fn has_earlier_waiter(&self, sequence_number: SequenceNumber, scope: &ScopeId) -> bool {
        self.peek_front(scope).is_some_and(|(front_number, _)| *front_number < sequence_number)
    }

    /// Returns whether the call was not already in the queue of `scope`.
    pub fn enqueue(&mut self, sequence_number: SequenceNumber, scope: &ScopeId, waker: &W) -> bool {
        self.queues.entry(scope.clone()).or_default().insert(sequence_number, waker.clone()).is_none()
    }

    /// Removes the call. If it was at the front, returns the waker of the new front.
    pub fn remove_waiter(&mut self, sequence_number: SequenceNumber, scope: &ScopeId) -> Option<&W> {
        let had_earlier_waiter = self.has_earlier_waiter(sequence_number, scope);
        let queue = self.queues.get_mut(scope)?;
        queue.remove(&sequence_number)?;
        if queue.is_empty() {
            self.queues.remove(scope);
        }
        self.peek_front(scope).filter(|_| !had_earlier_waiter).map(|(_, waker)| waker)
    }

    /// Iterates over the calls to wake when a hold is released in `scopes`.
    pub fn front_waiters(&self, scopes: &[Scope]) -> impl Iterator<Item = &W> {
        scopes.iter().filter_map(|scope| self.peek_front(&scope.id)).map(|(_, waker)| waker)
    }

    fn peek_front(&self, scope: &ScopeId) -> Option<(&SequenceNumber, &W)> {
        self.queues.get(scope)?.first_key_value()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serves_each_scope_in_arrival_order() {
        let mut wait_queues = WaitQueues::default();
        let scope = ScopeId::Key("a".into());
        for sequence_number in [3, 1, 2] {
            assert!(wait_queues.enqueue(sequence_number, &scope, &sequence_number));
        }
        assert!(wait_queues.has_earlier_waiter(4, &scope) && !wait_queues.has_earlier_waiter(1, &scope));
        assert!(!wait_queues.has_earlier_waiter(4, &ScopeId::Deployment));
        assert_eq!(wait_queues.remove_waiter(2, &scope), None);
        assert_eq!(wait_queues.remove_waiter(1, &scope), Some(&3));
        assert_eq!(wait_queues.remove_waiter(3, &scope), None);
        assert!(wait_queues.queues.is_empty());
    }
}
