//! A bounded map that evicts its least recently used entries.

use std::borrow::Borrow;
use std::hash::Hash;

use foldhash::HashMap;

/// An approximate LRU cache of two generations, which are swapped when the current one is full.
///
/// It retains between half of its capacity and all of it, in the most recently used entries.
#[derive(Debug)]
pub struct LruCache<K, V> {
    generation_capacity: usize,
    current_generation: HashMap<K, V>,
    previous_generation: HashMap<K, V>,
}

impl<K: Hash + Eq, V> LruCache<K, V> {
    pub fn new(capacity: usize) -> Self {
        Self {
            generation_capacity: capacity / 2,
            current_generation: HashMap::default(),
            previous_generation: HashMap::default(),
        }
    }

    /// Returns the value of `key`, and marks the entry as recently used.
    pub fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        if let Some((key, value)) = self.previous_generation.remove_entry(key) {
            self.insert(key, value);
        }
        self.current_generation.get_mut(key)
    }

    pub fn insert(&mut self, key: K, value: V) -> &mut V {
        self.previous_generation.remove(&key);
        if self.current_generation.len() >= self.generation_capacity && !self.current_generation.contains_key(&key) {
            std::mem::swap(&mut self.previous_generation, &mut self.current_generation);
            self.current_generation.clear();
        }
        self.current_generation.entry(key).insert_entry(value).into_mut()
    }

    pub fn get_or_insert_with(&mut self, key: K, create_value: impl FnOnce() -> V) -> &mut V {
        let value = self
            .current_generation
            .remove(&key)
            .or_else(|| self.previous_generation.remove(&key))
            .unwrap_or_else(create_value);
        self.insert(key, value)
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.generation_capacity * 2);
    }
}

impl<K: Hash + Eq> LruCache<K, ()> {
    /// Marks `key` as recently used. Returns `true` if it was not in the cache.
    pub fn insert_if_absent(&mut self, key: K) -> bool {
        let is_absent = self.get(&key).is_none();
        if is_absent {
            self.insert(key, ());
        }
        is_absent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retains_recently_used_entry_under_eviction() {
        let mut cache = LruCache::new(4);
        cache.insert(0, "hot");
        for key in 1..100 {
            cache.insert(key, "cold");
            assert_eq!(cache.get(&0), Some(&mut "hot"));
        }
        assert!(cache.get(&1).is_none() && cache.current_generation.len() + cache.previous_generation.len() <= 4);
    }
    #[test]
    fn insert_if_absent_returns_true_only_for_uncached_keys() {
        let mut cache = LruCache::new(4);
        let results = [1, 1, 2, 3, 1, 4, 5, 2].map(|key| cache.insert_if_absent(key));
        assert_eq!(results, [true, false, true, true, false, true, true, true]);
    }
}
