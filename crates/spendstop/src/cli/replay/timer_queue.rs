//! A queue of items that become due at a timestamp of the log.

use std::collections::BTreeMap;

use spendstop_core::window::Millis;

/// Items ordered by due time.
pub struct TimerQueue<T> {
    /// The key is the due time and a sequence number, so items with equal due times keep their insertion order.
    items: BTreeMap<(Millis, u64), T>,
    sequence_number: u64,
}

impl<T> TimerQueue<T> {
    pub fn new() -> Self {
        Self { items: BTreeMap::new(), sequence_number: 0 }
    }

    pub fn schedule(&mut self, due_ms: Millis, item: T) {
        self.sequence_number += 1;
        self.items.insert((due_ms, self.sequence_number), item);
    }

    pub fn pop_due(&mut self, now_ms: Millis) -> Option<T> {
        self.items.first_entry().filter(|entry| entry.key().0 <= now_ms).map(|entry| entry.remove())
    }
}
