//! Per-node rate limits on work that no budget pays for: failed authentication, the `/spendstop` routes and logging.

use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use spendstop_core::amounts::Resource;
use spendstop_core::limits::Quota;
use spendstop_core::lru::LruCache;
use spendstop_core::policy::Policy;
use spendstop_core::refusal::{Guard, Refusal, Retry};
use spendstop_core::window::{Millis, Window};

const MAX_COUNTERS: usize = 8192;
const MAX_AUTH_FAILURES_PER_SECOND: u64 = 100;
const MAX_RUN_READS_PER_SECOND: u64 = 500;
const MIN_WRITES_PER_MINUTE: u64 = 600;
const SECOND_MS: Millis = 1_000;
const MINUTE_MS: Millis = 60_000;

#[derive(Default)]
pub struct LocalRateLimiter {
    auth_failures: FixedWindowCounters<IpAddr>,
    writes: FixedWindowCounters<Arc<str>>,
    run_reads: FixedWindowCounters<Arc<str>>,
    held_calls: FixedWindowCounters<Arc<str>>,
}

struct FixedWindowCounters<K>(Mutex<LruCache<K, WindowCount>>);

#[derive(Default)]
struct WindowCount {
    window_index: Millis,
    count: u64,
}

impl<K: Hash + Eq> Default for FixedWindowCounters<K> {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_COUNTERS)))
    }
}

impl<K: Hash + Eq> FixedWindowCounters<K> {
    /// Returns the count of `key` in the window after adding `amount`.
    fn increment(&self, key: K, window_index: Millis, amount: u64) -> u64 {
        let mut counters = self.0.lock();
        let counter = counters.get_or_insert_with(key, WindowCount::default);
        if counter.window_index != window_index {
            *counter = WindowCount { window_index, count: 0 };
        }
        counter.count += amount;
        counter.count
    }
}

impl LocalRateLimiter {
    pub fn record_auth_failure(&self, peer: IpAddr, now: Millis) {
        self.auth_failures.increment(peer, now / SECOND_MS, 1);
    }

    pub fn is_auth_throttled(&self, peer: IpAddr, now: Millis) -> bool {
        self.auth_failures.increment(peer, now / SECOND_MS, 0) >= MAX_AUTH_FAILURES_PER_SECOND
    }

    /// Counts a call of `key` that waited for holds, and returns whether it is the first in this minute.
    pub fn should_log_held_call(&self, key: &Arc<str>, now: Millis) -> bool {
        self.held_calls.increment(key.clone(), now / MINUTE_MS, 1) == 1
    }

    /// Reads have a separate limit, because each `spendstop run` polls its run once a second.
    pub fn check_run_read(&self, key: &Arc<str>, now: Millis) -> Result<(), Refusal> {
        if self.run_reads.increment(key.clone(), now / SECOND_MS, 1) <= MAX_RUN_READS_PER_SECOND {
            return Ok(());
        }
        Err(Guard::Requests.refuse(format!("Key `{key}` may read its runs {MAX_RUN_READS_PER_SECOND} times a second.")))
    }

    /// Limits opening runs, validating plans and handoffs to the policy's request rate, counted apart from model calls.
    pub fn check_write(&self, key: &Arc<str>, policy: &Policy, now: Millis) -> Result<(), Refusal> {
        let to_rate = |quota: &Quota| quota.limit.saturating_mul(if quota.window == Window::Second { 60 } else { 1 });
        let rates = policy.limits.quotas.iter().filter(|quota| quota.resource == Resource::Requests).map(to_rate);
        let max_per_minute = rates.min().unwrap_or(u64::MAX).max(MIN_WRITES_PER_MINUTE);
        if self.writes.increment(key.clone(), now / MINUTE_MS, 1) <= max_per_minute {
            return Ok(());
        }
        let setting = policy.describe_setting("requests");
        let delay = Duration::from_millis((MINUTE_MS - now % MINUTE_MS).unsigned_abs());
        let message =
            format!("Key `{key}` may use runs, plans and handoffs {max_per_minute} times a minute. See {setting}.");
        Err(Guard::Requests.refuse(message).with_retry(Retry::After(delay)))
    }
}
