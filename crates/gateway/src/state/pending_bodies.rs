//! Limits the requests of one key whose bodies are in memory but that the ledger's `concurrency` does not count yet.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use spendstop_core::policy::{OnConcurrencyLimit, Policy};
use spendstop_core::refusal::{Guard, Refusal};

/// The maximum number of calls of one key that wait for a concurrency permit on one node.
pub const MAX_QUEUED_CALLS: u64 = 256;
const MIN_PENDING_BODIES: u64 = 16;
/// Applies to a policy with no `concurrency`, as in watch mode.
const DEFAULT_MAX_PENDING_BODIES: u64 = 1024;

#[derive(Default)]
pub struct PendingBodyLimiter {
    counts_by_key: Mutex<HashMap<Arc<str>, u64>>,
}

/// Released on drop.
pub struct PendingBodyPermit {
    limiter: Arc<PendingBodyLimiter>,
    key: Arc<str>,
}

impl PendingBodyLimiter {
    pub fn acquire_permit(self: &Arc<Self>, key: Arc<str>, policy: &Policy) -> Result<PendingBodyPermit, Refusal> {
        let mut max_count = policy.limits.concurrency.unwrap_or(DEFAULT_MAX_PENDING_BODIES).max(MIN_PENDING_BODIES);
        if policy.on_concurrency_limit == OnConcurrencyLimit::Wait {
            // A burst that fits the queue must also be able to send its bodies at once.
            max_count += MAX_QUEUED_CALLS;
        }
        self.try_acquire_permit(&key, max_count).ok_or_else(|| {
            let setting = policy.describe_setting("concurrency");
            Guard::Concurrency
                .refuse(format!("Key `{key}` is already sending {max_count} calls. Retry shortly, or raise {setting}."))
        })
    }

    /// Returns `None` if `key` already has `max_count` permits.
    pub fn try_acquire_permit(self: &Arc<Self>, key: &Arc<str>, max_count: u64) -> Option<PendingBodyPermit> {
        let mut counts = self.counts_by_key.lock();
        let count = counts.entry(key.clone()).or_default();
        if *count >= max_count {
            return None;
        }
        *count += 1;
        Some(PendingBodyPermit { limiter: self.clone(), key: key.clone() })
    }
}

impl Drop for PendingBodyPermit {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.limiter.counts_by_key.lock().entry(self.key.clone()) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}
