//! Per-key locks for the two things that only one call at a time may use.
//!
//! - An unknown request field may raise the bill, so it is on probation for each key: calls that carry it are
//!   serialized until a few have settled within their holds.
//! - A conversation stored at the provider grows with each call, which changes the input size of the next call.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use spendstop_core::lru::LruCache;
use spendstop_core::refusal::{Guard, Refusal, quote_name};
use spendstop_protocol::{ParsedRequest, Reference};
use spendstop_store::Store;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

const PROBATION_CALL_COUNT: u8 = 3;
/// A key's further unknown fields stay on probation permanently.
const MAX_TRACKED_FIELDS_PER_KEY: usize = 256;
/// The fields of an evicted key go on probation again.
const MAX_TRACKED_KEYS: usize = 16_384;

#[derive(Default)]
pub struct KeyedLocks {
    state: Mutex<LockState>,
    release_notify: Notify,
}

struct LockState {
    held_locks: HashSet<LockId>,
    /// By key and field: the number of calls that have settled within their holds.
    probation_counts: LruCache<Arc<str>, HashMap<String, u8>>,
}

impl Default for LockState {
    fn default() -> Self {
        Self { held_locks: HashSet::default(), probation_counts: LruCache::new(MAX_TRACKED_KEYS) }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct LockId {
    key: Arc<str>,
    kind: LockKind,
    name: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LockKind {
    UnknownField,
    Conversation,
}

/// The locks of one call. They are released on drop.
pub struct KeyedLockGuard {
    locks: Arc<KeyedLocks>,
    key: Arc<str>,
    held_locks: Vec<LockId>,
    fields_on_probation: Vec<String>,
}

impl KeyedLocks {
    /// Takes all the locks that `request` needs in one step. Returns `None` if it has no unknown field or conversation.
    pub async fn acquire_locks(
        self: &Arc<Self>,
        store: &Store,
        key: &Arc<str>,
        request: &ParsedRequest,
        deadline: Instant,
    ) -> Result<Option<Box<KeyedLockGuard>>, Refusal> {
        if request.unknown_fields.is_empty() && list_conversations(request).next().is_none() {
            return Ok(None);
        }
        loop {
            let release = self.release_notify.notified();
            // Checked on every retry, because the call that held the lock may have been a breach.
            check_no_banned_field(store, key, request)?;
            let contended_lock = match self.try_acquire_locks(key, request) {
                Ok(guard) => return Ok(Some(Box::new(guard))),
                Err(contended_lock) => contended_lock,
            };
            timeout_at(deadline, release).await.map_err(|_| contended_lock.build_timeout_refusal())?;
        }
    }

    /// The error is a lock that another call holds.
    fn try_acquire_locks(self: &Arc<Self>, key: &Arc<str>, request: &ParsedRequest) -> Result<KeyedLockGuard, LockId> {
        let mut state = self.state.lock();
        let counts = state.probation_counts.get(key).map(|counts| &*counts);
        let is_on_probation = |field: &&String| {
            counts.and_then(|counts| counts.get(*field)).is_none_or(|&count| count < PROBATION_CALL_COUNT)
        };
        let fields_on_probation: Vec<_> = request.unknown_fields.iter().filter(is_on_probation).cloned().collect();
        let field_locks = fields_on_probation.iter().map(|field| (LockKind::UnknownField, field.as_str()));
        let held_locks: Vec<_> = field_locks
            .chain(list_conversations(request).map(|id| (LockKind::Conversation, id)))
            .map(|(kind, name)| LockId { key: key.clone(), kind, name: name.to_owned() })
            .collect();
        if let Some(contended_lock) = held_locks.iter().find(|lock| state.held_locks.contains(*lock)) {
            return Err(contended_lock.clone());
        }
        state.held_locks.extend(held_locks.iter().cloned());
        Ok(KeyedLockGuard { locks: self.clone(), key: key.clone(), held_locks, fields_on_probation })
    }
}

fn list_conversations(request: &ParsedRequest) -> impl Iterator<Item = &str> {
    request.references.iter().filter_map(Reference::conversation_id)
}

fn check_no_banned_field(store: &Store, key: &str, request: &ParsedRequest) -> Result<(), Refusal> {
    let banned_fields = store.get_banned_fields(key);
    let Some(field) = request.unknown_fields.iter().find(|field| banned_fields.contains(*field)) else { return Ok(()) };
    Err(Guard::UnknownFields.refuse(format!(
        "A call with {} was billed more than its hold, so this key may not send it until an operator runs \
         `spendstop keys clear`.",
        quote_name(field),
    )))
}

impl LockId {
    fn build_timeout_refusal(&self) -> Refusal {
        let kind = match self.kind {
            LockKind::UnknownField => "the unknown field",
            LockKind::Conversation => "the conversation",
        };
        Guard::Concurrency.refuse(format!(
            "Only one call at a time may use {kind} {}, and another call did not finish within the policy's `wait`.",
            quote_name(&self.name),
        ))
    }
}

impl KeyedLockGuard {
    /// The unknown fields to ban if this call is a breach.
    pub fn fields_on_probation(&self) -> &[String] {
        &self.fields_on_probation
    }

    /// Counts a call that settled within its hold towards the end of its fields' probation.
    pub fn record_success(&self) {
        if self.fields_on_probation.is_empty() {
            return;
        }
        let mut state = self.locks.state.lock();
        let counts = state.probation_counts.get_or_insert_with(self.key.clone(), HashMap::default);
        for field in &self.fields_on_probation {
            if counts.len() < MAX_TRACKED_FIELDS_PER_KEY || counts.contains_key(field) {
                let count = counts.entry(field.clone()).or_default();
                *count = count.saturating_add(1);
            }
        }
    }

    /// Releases the locks early. [`Self::fields_on_probation`] is unchanged.
    pub fn release_locks(&mut self) {
        if self.held_locks.is_empty() {
            return;
        }
        let mut state = self.locks.state.lock();
        for lock in self.held_locks.drain(..) {
            state.held_locks.remove(&lock);
        }
        self.locks.release_notify.notify_waiters();
    }
}

impl Drop for KeyedLockGuard {
    fn drop(&mut self) {
        self.release_locks();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evicts_probation_counts_of_least_recently_used_key() {
        let locks = Arc::<KeyedLocks>::default();
        for key_index in 0..=MAX_TRACKED_KEYS {
            let key = key_index.to_string().into();
            let fields_on_probation = vec!["field".to_owned()];
            KeyedLockGuard { locks: locks.clone(), key, held_locks: Vec::new(), fields_on_probation }.record_success();
        }
        let is_tracked = |key_index: usize| locks.state.lock().probation_counts.get(&*key_index.to_string()).is_some();
        assert_eq!([0, MAX_TRACKED_KEYS].map(is_tracked), [false, true]);
    }
}
