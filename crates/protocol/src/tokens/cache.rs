//! Counts the tokens of a request's texts.
//!
//! Each request of a conversation repeats the earlier turns, so the count of each text is cached.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use parking_lot::Mutex;
use siphasher::sip128::SipHasher13;
use spendstop_core::lru::LruCache;

use crate::tokens::cancellation::is_cancelled;
use crate::tokens::o200k;

const MAX_CACHE_ENTRIES: usize = 1 << 16;
/// Tokenizing a shorter text is as fast as a cache lookup.
const MIN_CACHED_TEXT_BYTES: usize = 16;

/// Keyed by a hash with a secret key, so that a client cannot construct a collision.
static COUNT_CACHE: LazyLock<Mutex<LruCache<u128, u64>>> =
    LazyLock::new(|| Mutex::new(LruCache::new(MAX_CACHE_ENTRIES)));
static HASH_KEY: LazyLock<[u64; 2]> = LazyLock::new(|| [0, 1].map(|index| RandomState::new().hash_one(index)));

/// A text in a request body, which is decoded only if its count is not cached.
pub struct LazyText<'a, Decode> {
    pub raw_bytes: &'a [u8],
    /// Part of the cache key, because the same bytes decode differently as a string and as JSON.
    pub is_json: bool,
    pub decode: Decode,
}

impl<'a, Decode: FnOnce() -> Cow<'a, str>> LazyText<'a, Decode> {
    /// Returns the byte count, which is an upper bound, if counting is cancelled.
    pub fn count_tokens(self) -> u64 {
        let byte_count = self.raw_bytes.len() as u64;
        self.count_tokens_until(|_, _| false).unwrap_or(byte_count)
    }

    /// Returns `None` as soon as `should_stop` returns true for the token count and the byte count so far, or
    /// counting is cancelled.
    fn count_tokens_until(self, mut should_stop: impl FnMut(u64, u64) -> bool) -> Option<u64> {
        if is_cancelled() {
            return None;
        }
        let [first_key, second_key] = *HASH_KEY;
        let hasher = SipHasher13::new_with_keys(first_key, second_key ^ u64::from(self.is_json));
        let cache_key = (self.raw_bytes.len() >= MIN_CACHED_TEXT_BYTES).then(|| hasher.hash(self.raw_bytes).as_u128());
        if let Some(cached_count) = cache_key.and_then(|cache_key| COUNT_CACHE.lock().get(&cache_key).copied()) {
            return Some(cached_count);
        }
        let text = (self.decode)();
        let mut token_count = 0;
        let mut byte_count = 0;
        for (word_bytes, word_tokens) in o200k::count_tokens_by_word(&text) {
            if should_stop(token_count, byte_count) || is_cancelled() {
                return None;
            }
            byte_count += word_bytes;
            token_count += word_tokens;
        }
        cache_key.into_iter().for_each(|cache_key| _ = COUNT_CACHE.lock().insert(cache_key, token_count));
        Some(token_count)
    }
}

/// Whether `texts`, whose total length is at most `remaining_bytes`, have at most `limit` tokens.
pub fn is_within_limit<'a>(
    texts: impl Iterator<Item = LazyText<'a, impl FnOnce() -> Cow<'a, str>>>,
    mut remaining_bytes: u64,
    mut limit: u64,
) -> bool {
    for text in texts {
        let text_bytes = text.raw_bytes.len() as u64;
        let mut exceeds_limit = false;
        // No token is shorter than a byte.
        let is_decided = |tokens, counted_bytes| {
            exceeds_limit = tokens > limit;
            exceeds_limit || tokens + remaining_bytes.saturating_sub(counted_bytes) <= limit
        };
        let Some(tokens) = text.count_tokens_until(is_decided) else { return !exceeds_limit && !is_cancelled() };
        let Some(remaining_tokens) = limit.checked_sub(tokens) else { return false };
        limit = remaining_tokens;
        remaining_bytes = remaining_bytes.saturating_sub(text_bytes);
    }
    true
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::CancellationFlag;

    fn to_lazy_text<'a>(text: &'a str) -> LazyText<'a, impl FnOnce() -> Cow<'a, str>> {
        LazyText { raw_bytes: text.as_bytes(), is_json: false, decode: move || text.into() }
    }

    pub fn count_tokens(text: &str) -> u64 {
        to_lazy_text(text).count_tokens()
    }

    #[test]
    fn cancellation_stops_counting_within_one_word_and_caches_nothing() {
        let text = "a cancelled count ".repeat(100);
        let cancellation_flag = CancellationFlag::default();
        let mut word_count = 0;
        let cancel_counting = |_, _| {
            word_count += 1;
            cancellation_flag.cancel();
            false
        };
        cancellation_flag.clone().run_cancellable(|| {
            assert_eq!(to_lazy_text(&text).count_tokens_until(cancel_counting), None);
            assert_eq!(count_tokens(&text), text.len() as u64);
            assert!(!is_within_limit([to_lazy_text(&text)].into_iter(), text.len() as u64, 1_000));
        });
        assert_eq!(word_count, 1);
        assert_eq!(count_tokens(&text), 301);
    }

    #[test]
    fn early_exit_and_cache_agree_with_full_count() {
        for text in ["the plain words ".repeat(300), "q7 漢字🙂".repeat(300), " ".repeat(20_000)] {
            let token_count = o200k::count_tokens_by_word(&text).map(|(_, tokens)| tokens).sum::<u64>();
            let is_within = |limit| is_within_limit([to_lazy_text(&text)].into_iter(), text.len() as u64, limit);
            for _ in 0..2 {
                assert!(
                    !is_within(token_count / 2)
                        && is_within(text.len() as u64 - 1)
                        && is_within(token_count)
                        && !is_within(token_count - 1)
                );
                assert_eq!(count_tokens(&text), token_count);
            }
        }
    }
}
