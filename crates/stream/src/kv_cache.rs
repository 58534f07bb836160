//! The KV cache: frames that are retained for the whole stream, each written once at its position.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, DType, Graph, Op, Result, Tensor, Value, row_major_strides};
use rustc_hash::FxHashMap;

/// The initial capacity has one frame for this many graph nodes. Each doubling recompiles every
/// step, which is slow for a large model.
const NODES_PER_FRAME: usize = 8;
const MIN_INITIAL_CAPACITY: usize = 32;
pub(crate) const MAX_INITIAL_CAPACITY: usize = 256;

/// Layout of a KV cache, `[outer_len, capacity, ..]`. Unwritten frames are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCacheLayout {
    /// The product of the axes before the time axis.
    pub outer_len: usize,
    /// The size of the time axis, in frames.
    pub capacity: usize,
}

impl KvCacheLayout {
    /// Initial capacity in frames if the caller gives none: 32 to 256, by the node count of `graph`.
    pub fn choose_initial_capacity(graph: &Graph) -> usize {
        let frame_count = graph.nodes().len() / NODES_PER_FRAME;
        frame_count.next_power_of_two().clamp(MIN_INITIAL_CAPACITY, MAX_INITIAL_CAPACITY)
    }

    /// Zeroes the first `frame_count` frames of `cache`.
    pub(crate) fn clear_frames(self, cache: &mut [u8], frame_count: usize) {
        let row_bytes = cache.len() / self.outer_len.max(1);
        let used_bytes = row_bytes / self.capacity.max(1) * frame_count.min(self.capacity);
        cache.chunks_mut(row_bytes.max(1)).for_each(|row| row[..used_bytes].fill(0));
    }

    /// Copies as many frames as both hold, between tensors that differ only in their capacity.
    pub fn copy_frames(self, source: &[u8], target: &mut [u8]) {
        let [source_stride, target_stride] =
            [source.len(), target.len()].map(|len| len / self.outer_len.max(1));
        let len = source_stride.min(target_stride);
        let target_rows = target.chunks_mut(target_stride.max(1));
        for (source_row, target_row) in source.chunks(source_stride.max(1)).zip(target_rows) {
            target_row[..len].copy_from_slice(&source_row[..len]);
        }
    }
}

/// The operands of one write to a KV cache.
pub(crate) struct CacheWrite {
    pub cache: Value,
    pub frames: Value,
    /// The position of the first of `frames`, as one `I64` element.
    pub start: Value,
    pub time_axis: usize,
}

/// Deduplicated index constants. A builder shares only small constants, so without this the layers
/// of a model would each recompute what they derive from indices, such as the attention mask.
#[derive(Default)]
pub(crate) struct IndexConstants {
    /// By start and length.
    ranges: FxHashMap<(i64, usize), Value>,
    /// By the shape whose coordinates they list.
    coordinates: FxHashMap<Vec<usize>, Value>,
}

impl IndexConstants {
    /// Returns the `I64` vector `start..start + len`.
    pub fn emit_range(&mut self, builder: &mut Builder, start: i64, len: usize) -> Value {
        let create = || builder.constant(Tensor::from_elements(&[len], start..));
        *self.ranges.entry((start, len)).or_insert_with(create)
    }

    /// Emits `write` as a scatter, and returns the updated cache.
    pub fn emit_cache_write(&mut self, builder: &mut Builder, write: CacheWrite) -> Result<Value> {
        let CacheWrite { cache, frames, start, time_axis } = write;
        let shape = builder.ty(frames).static_shape().unwrap_or_default();
        let (indexed_shape, index_rank) = (&shape[..=time_axis], time_axis + 1);
        let strides = row_major_strides(indexed_shape);
        let unravel_index = |index: usize| {
            indexed_shape
                .iter()
                .zip(&strides)
                .map(move |(len, stride)| (index / stride % len) as i64)
        };
        let elements = (0..indexed_shape.iter().product()).flat_map(unravel_index);
        let indices_shape = [indexed_shape, &[index_rank]].concat();
        let create = || builder.constant(Tensor::from_elements(&indices_shape, elements));
        let coordinates = *self.coordinates.entry(indexed_shape.to_vec()).or_insert_with(create);

        let one_hot = (0..index_rank).map(|axis| i64::from(axis == time_axis));
        let one_hot = builder.constant(Tensor::from_i64s(DType::I64, &[index_rank], one_hot));
        let offset = builder.binary(Binary::Mul, one_hot, start)?;
        let indices = builder.binary(Binary::Add, coordinates, offset)?;
        builder.add(Op::Scatter { combine: None }, &[cache, indices, frames])
    }
}
