//! A stable sort with small code.
//!
//! The standard library's sort is instantiated for each element type and comparator, at about 4 KB
//! each in the WebAssembly file. Collecting a `BTreeMap` or `BTreeSet` instantiates it too, so the
//! library extends empty ones instead.

use std::cmp::Ordering;

/// Stable sorts that share one instantiation. They allocate, so they are for planning code only.
pub trait CompactSort<T> {
    /// As [`slice::sort_by`].
    fn compact_sort_by(&mut self, compare: impl Fn(&T, &T) -> Ordering);

    /// As [`slice::sort_by_key`].
    fn compact_sort_by_key<K: Ord>(&mut self, key: impl Fn(&T) -> K) {
        self.compact_sort_by(|a, b| key(a).cmp(&key(b)));
    }
}

impl<T> CompactSort<T> for [T] {
    fn compact_sort_by(&mut self, compare: impl Fn(&T, &T) -> Ordering) {
        for (a, b) in compute_swaps(self.len(), &|a, b| compare(&self[a], &self[b])) {
            self.swap(a, b);
        }
    }
}

/// The swaps that sort `len` items. `compare` takes two items by their original indices.
fn compute_swaps(len: usize, compare: &dyn Fn(usize, usize) -> Ordering) -> Vec<(usize, usize)> {
    let mut swaps = Vec::new();
    if (1..len).all(|index| compare(index - 1, index).is_le()) {
        return swaps;
    }
    let mut permutation = Vec::from_iter(0..len);
    permutation.sort_by(|&a, &b| compare(a, b));
    for cycle_start in 0..len {
        let mut index = cycle_start;
        while permutation[index] != cycle_start {
            let source = std::mem::replace(&mut permutation[index], index);
            swaps.push((index, source));
            index = source;
        }
        permutation[index] = index;
    }
    swaps
}

#[cfg(test)]
mod tests {
    use super::CompactSort;

    #[test]
    fn matches_the_standard_stable_sort() {
        let mut rng = fastrand::Rng::with_seed(0);
        for len in 0..100 {
            let mut actual: Vec<_> = (0..len).map(|index| (rng.u8(..9), index)).collect();
            let mut expected = actual.clone();
            actual.compact_sort_by_key(|item| item.0);
            expected.sort_by_key(|item| item.0);
            assert_eq!(actual, expected);
        }
    }
}
