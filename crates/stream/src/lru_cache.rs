//! A thread-safe LRU cache for a small number of entries.

use pulsenn_graph::sync::Mutex;

/// Retains the most recently used values. A lookup is a linear search.
pub struct LruCache<K, V> {
    capacity: usize,
    /// More than `capacity` entries are retained while their costs add up to no more than this.
    max_cost: usize,
    /// Ordered from the least to the most recently used.
    entries: Mutex<Vec<Entry<K, V>>>,
}

struct Entry<K, V> {
    key: K,
    value: V,
    cost: usize,
}

impl<K: PartialEq, V: Clone> LruCache<K, V> {
    /// An empty cache for up to `capacity` entries.
    pub fn new(capacity: usize) -> Self {
        Self::with_budget(capacity, 0)
    }

    /// An empty cache for `capacity` entries, and for more while their total cost is at most `max_cost`.
    pub fn with_budget(capacity: usize, max_cost: usize) -> Self {
        Self { capacity, max_cost, entries: Mutex::default() }
    }

    /// Returns the most recently used value that satisfies `predicate`, and marks it as used.
    pub fn find(&self, predicate: impl Fn(&K, &V) -> bool) -> Option<V> {
        let mut entries = self.entries.lock();
        let index = entries.iter().rposition(|entry| predicate(&entry.key, &entry.value))?;
        entries[index..].rotate_left(1);
        entries.last().map(|entry| entry.value.clone())
    }

    /// Adds an entry, and evicts the least recently used one if the cache is full.
    pub fn insert(&self, key: K, value: V) {
        self.insert_with_cost(key, value, 1);
    }

    /// Adds an entry, and evicts the least recently used ones while the cache exceeds its budget.
    pub fn insert_with_cost(&self, key: K, value: V, cost: usize) {
        let mut entries = self.entries.lock();
        entries.push(Entry { key, value, cost });
        let mut total_cost: usize = entries.iter().map(|entry| entry.cost).sum();
        while entries.len() > self.capacity && total_cost > self.max_cost {
            total_cost -= entries.remove(0).cost;
        }
    }

    /// Returns the value for `key`, calling `create` on a miss. No lock is held while `create` runs.
    pub fn get_or_try_insert_with<E>(
        &self,
        key: K,
        create: impl FnOnce(&K) -> Result<V, E>,
    ) -> Result<V, E> {
        if let Some(value) = self.find(|other, _| *other == key) {
            return Ok(value);
        }
        let value = create(&key)?;
        self.insert(key, value.clone());
        Ok(value)
    }
}
