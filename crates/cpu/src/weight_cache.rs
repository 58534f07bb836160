//! Packed weights, shared by every program that needs the same packing.

use std::any::{Any, TypeId};
use std::sync::{Arc, Weak};

use pulsenn_graph::sync::Mutex;
use pulsenn_graph::{Storage, Weight};
use rustc_hash::FxHashMap;

/// The packed type, and everything that the packing depends on.
type CacheKey = (TypeId, Vec<usize>);

struct CacheEntry {
    /// Prevents the addresses in the key from being reused.
    tensors: Vec<Weak<Storage>>,
    value: Weak<dyn Any + Send + Sync>,
    /// Keeps a small value alive although no program holds it.
    _retained: Option<Arc<dyn Any + Send + Sync>>,
}

/// Appends the numbers to `key` that distinguish `weight` from any other while its tensors live.
fn append_identity(weight: &Weight, key: &mut Vec<usize>) {
    key.extend(weight.tensors().iter().map(|tensor| Arc::as_ptr(tensor.storage()).addr()));
    key.extend([weight.dtype as usize, weight.palette_width()]);
    for parameter in [&weight.zero_point, &weight.scale] {
        key.push(parameter.as_ref().map_or(usize::MAX, |parameter| parameter.axes.len()));
        key.extend(parameter.iter().flat_map(|parameter| parameter.axes.as_flattened()));
    }
}

#[derive(Default)]
pub(crate) struct WeightCache(Mutex<FxHashMap<CacheKey, CacheEntry>>);

impl WeightCache {
    /// The result of `pack`, which is called unless a live program holds one for the same `weights`
    /// and `layout`.
    pub fn get_or_pack<T: Any + Send + Sync>(
        &self,
        weights: &[&Weight],
        layout: Vec<usize>,
        pack: impl FnOnce() -> T,
    ) -> Arc<T> {
        self.get_or_insert(weights, layout, false, pack)
    }

    /// The result of `test`, which is called once for each `weight` and `layout`.
    pub fn get_or_test(
        &self,
        weight: &Weight,
        layout: Vec<usize>,
        test: impl FnOnce() -> bool,
    ) -> bool {
        *self.get_or_insert(&[weight], layout, true, test)
    }

    fn get_or_insert<T: Any + Send + Sync>(
        &self,
        weights: &[&Weight],
        mut layout: Vec<usize>,
        retains_value: bool,
        compute: impl FnOnce() -> T,
    ) -> Arc<T> {
        weights.iter().for_each(|weight| append_identity(weight, &mut layout));
        let key = (TypeId::of::<T>(), layout);
        let mut entries = self.0.lock();
        if let Some(value) =
            entries.get(&key).and_then(|entry| entry.value.upgrade()?.downcast().ok())
        {
            return value;
        }
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| {
                entry.value.strong_count() > 0
                    && entry.tensors.iter().all(|tensor| tensor.strong_count() > 0)
            });
        }
        let value = Arc::new(compute());
        let tensors = weights.iter().flat_map(|weight| weight.tensors());
        let entry = CacheEntry {
            tensors: tensors.map(|tensor| Arc::downgrade(tensor.storage())).collect(),
            value: Arc::<T>::downgrade(&value),
            _retained: retains_value.then(|| value.clone() as _),
        };
        entries.insert(key, entry);
        value
    }
}
