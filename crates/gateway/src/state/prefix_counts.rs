//! The input token counts that providers reported for recent large prompts.

use std::time::Duration;

use parking_lot::Mutex;
use spendstop_core::lru::LruCache;
use spendstop_core::usage::Usage;
use spendstop_protocol::{Prefix, PromptDigest, PromptPrefixes};
use tokio::time::Instant;

const MAX_ENTRIES: usize = 1 << 15;
/// Limits how long a count is used after the provider points a model's alias at another tokenizer.
const COUNT_TTL: Duration = Duration::from_hours(1);

/// Keyed by the prompt's digest. A missing entry only makes a hold larger.
pub struct PrefixCounts(Mutex<LruCache<u128, ReportedCount>>);

#[derive(Clone, Copy)]
struct ReportedCount {
    token_count: u64,
    expires_at: Instant,
}

impl Default for PrefixCounts {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_ENTRIES)))
    }
}

impl PrefixCounts {
    /// Returns the longest of `prefixes` that has a reported count, with that count.
    pub fn find_longest_prefix(&self, prefixes: &PromptPrefixes) -> Option<(Prefix, u64)> {
        let now = Instant::now();
        let mut counts = self.0.lock();
        prefixes.iter_longest_first().find_map(|prefix| {
            let count = counts.get(&prefix.digest).filter(|count| count.expires_at > now)?;
            Some((prefix, count.token_count))
        })
    }

    /// Records the input tokens of a call, unless `usage` may omit some.
    pub fn record_usage(&self, prompt: &PromptDigest, usage: &Usage) {
        let is_reliable = usage.is_complete() && !usage.is_ambiguous && usage.passes.len() <= 1;
        let token_count = usage.input.map_or(0, |input| input.total());
        if is_reliable && token_count >= prompt.min_token_count {
            self.0.lock().insert(prompt.digest, ReportedCount { token_count, expires_at: Instant::now() + COUNT_TTL });
        }
    }
}
