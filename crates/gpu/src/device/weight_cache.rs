//! Weights on the device, uploaded once for all programs of a model.

use std::sync::{Arc, Weak};

use half::f16;
use pulsenn_graph::sync::Mutex;
use pulsenn_graph::{Result, Storage, Tensor};
use rustc_hash::FxHashMap;

use super::Gpu;
use crate::ir::WeightPacking;

#[derive(Default)]
pub(crate) struct WeightCache(Mutex<FxHashMap<WeightKey, CachedWeight>>);

#[derive(PartialEq, Eq, Hash)]
struct WeightKey {
    storage_address: usize,
    packing: Option<WeightPacking>,
}

struct CachedWeight {
    /// Prevents the reuse of the key's address, and tells whether the tensor is still live.
    storage: Weak<Storage>,
    buffer: wgpu::Buffer,
}

fn pack_tensor(tensor: &Tensor, packing: &WeightPacking) -> Vec<u8> {
    let WeightPacking { shape, source_map, to_fp16 } = packing;
    let (size, bytes) = (tensor.dtype().size(), tensor.bytes());
    let mut packed = Vec::with_capacity(bytes.len());
    match tensor.as_slice::<f32>() {
        Some(values) if *to_fp16 => {
            source_map
                .for_each(shape, |index| packed.extend(f16::from_f32(values[index]).to_ne_bytes()));
        }
        Some(values) => {
            source_map.for_each(shape, |index| packed.extend(values[index].to_ne_bytes()))
        }
        None => source_map.for_each(shape, |index| packed.extend(&bytes[index * size..][..size])),
    }
    packed
}

impl WeightCache {
    /// Returns the device buffer that holds `tensor` with `packing` applied.
    pub fn get_or_upload(
        &self,
        gpu: &Gpu,
        tensor: &Tensor,
        packing: Option<&WeightPacking>,
    ) -> Result<wgpu::Buffer> {
        let storage_address = Arc::as_ptr(tensor.storage()).addr();
        let key = WeightKey { storage_address, packing: packing.cloned() };
        let mut entries = self.0.lock();
        if let Some(entry) = entries.get(&key) {
            return Ok(entry.buffer.clone());
        }
        let loaded = tensor.load_transient();
        let packed = packing.map(|packing| pack_tensor(&loaded, packing));
        let bytes = packed.as_deref().unwrap_or(loaded.bytes());
        tensor.check_file()?;
        let buffer = gpu.upload_buffer(bytes, wgpu::BufferUsages::STORAGE)?;
        entries.insert(
            key,
            CachedWeight { storage: Arc::downgrade(tensor.storage()), buffer: buffer.clone() },
        );
        Ok(buffer)
    }

    /// Releases the buffers whose tensors have been dropped.
    pub fn evict_unused(&self) {
        self.0.lock().retain(|_, entry| entry.storage.strong_count() > 0);
    }

    pub fn total_bytes(&self) -> usize {
        self.0.lock().values().map(|entry| entry.buffer.size() as usize).sum()
    }
}
