//! A bounded store for things that are asked for in rounds, as a model's layers are.

use std::collections::BTreeMap;

pub struct Kept<T> {
    entries: Vec<Entry<T>>,
    by_hash: BTreeMap<u64, usize>,
    last_used: usize,
    /// The weight that may still be added.
    room: usize,
    budget: usize,
}

struct Entry<T> {
    value: T,
    hash: u64,
    weight: usize,
}

impl<T> Kept<T> {
    pub const fn new(budget: usize) -> Self {
        Self { entries: Vec::new(), by_hash: BTreeMap::new(), last_used: 0, room: budget, budget }
    }

    /// It is most often the last one used or the one after it, which saves working out its hash.
    pub fn find(&mut self, is_wanted: impl Fn(&T) -> bool, hash: impl FnOnce() -> u64) -> Option<&T> {
        let is_at = |at: &usize| self.entries.get(*at).is_some_and(|entry| is_wanted(&entry.value));
        let near = [self.last_used, self.last_used + 1].into_iter().find(is_at);
        self.last_used = near.or_else(|| self.by_hash.get(&hash()).copied().filter(is_at))?;
        Some(&self.entries[self.last_used].value)
    }

    /// Makes room by dropping entries at random. Dropping the oldest would make a round that is one too long always miss.
    pub fn add(&mut self, value: T, hash: u64, weight: usize) {
        if weight > self.budget || self.by_hash.contains_key(&hash) {
            return;
        }
        while self.room < weight {
            let at = (hash % self.entries.len() as u64) as usize;
            let dropped = self.entries.swap_remove(at);
            self.room += dropped.weight;
            self.by_hash.remove(&dropped.hash);
            self.by_hash.extend(self.entries.get(at).map(|moved| (moved.hash, at)));
        }
        (self.last_used, self.room) = (self.entries.len(), self.room - weight);
        self.by_hash.insert(hash, self.last_used);
        self.entries.push(Entry { value, hash, weight });
    }
}
