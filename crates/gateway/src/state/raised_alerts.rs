//! Remembers which budget and breach alerts this node has raised, so that a call does not have to query the store.

use parking_lot::Mutex;
use spendstop_core::limits::ScopeId;
use spendstop_core::lru::LruCache;
use spendstop_core::window::{Millis, Window};

const CACHE_CAPACITY: usize = 16_384;
/// An entry expires, because a correction on another node can close an alert that must later be raised again.
const ENTRY_TTL_MS: Millis = 10_000;

pub struct RaisedAlertCache {
    /// The time at which each alert was last looked up in the store.
    alerts: Mutex<LruCache<BudgetAlertKey, Millis>>,
    /// The time at which each budget's refusal was last stored, and the amount that was spent then.
    refusals: Mutex<LruCache<(BudgetAlertKey, Window), (Millis, u64)>>,
}

/// Identifies one threshold of one budget in one window.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct BudgetAlertKey {
    pub scope: ScopeId,
    pub window_end: Millis,
    pub limit: u64,
    pub threshold_percent: u8,
}

impl Default for RaisedAlertCache {
    fn default() -> Self {
        Self { alerts: Mutex::new(LruCache::new(CACHE_CAPACITY)), refusals: Mutex::new(LruCache::new(CACHE_CAPACITY)) }
    }
}

impl RaisedAlertCache {
    /// Returns whether `key` was absent or had expired.
    pub fn insert_if_absent(&self, key: &BudgetAlertKey, now: Millis) -> bool {
        let mut alerts = self.alerts.lock();
        let is_absent = alerts.get(key).is_none_or(|inserted_at| now - *inserted_at >= ENTRY_TTL_MS);
        if is_absent {
            alerts.insert(key.clone(), now);
        }
        is_absent
    }

    /// Returns whether the refusal must be stored: the budget has no recent one with the same `spent` amount.
    pub fn insert_refusal(&self, key: &BudgetAlertKey, window: Window, spent: u64, now: Millis) -> bool {
        let key = (key.clone(), window);
        let mut refusals = self.refusals.lock();
        let is_new = refusals.get(&key).is_none_or(|&mut (inserted_at, previous_spent)| {
            now - inserted_at >= ENTRY_TTL_MS || previous_spent != spent
        });
        if is_new {
            refusals.insert(key, (now, spent));
        }
        is_new
    }

    pub fn clear(&self) {
        self.alerts.lock().clear();
        self.refusals.lock().clear();
    }
}
