//! Virtual buffers, which linking maps to ranges of device memory.

use std::rc::Rc;

use pulsenn_graph::{DType, Tensor};

use super::AffineMap;

/// A virtual buffer. Clones refer to the same memory, and equality is identity.
#[derive(Clone)]
pub(crate) struct Buffer(Rc<BufferData>);

struct BufferData {
    storage_class: StorageClass,
    byte_len: usize,
}

pub(crate) enum StorageClass {
    /// In the arena, live from the first step that uses it to the last.
    Scratch,
    /// At this byte offset of the arena. Each run uploads it.
    Input(usize),
    /// At this byte offset of the state buffer.
    State(usize),
    /// In a device buffer of its own, shared by all programs of the model.
    Weight(Tensor, Option<WeightPacking>),
}

/// The layout change and conversion applied to a weight before it is uploaded.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct WeightPacking {
    pub shape: Vec<usize>,
    /// Maps an index of `shape` to the flat index in the source tensor.
    pub source_map: AffineMap,
    /// Whether `F32` elements are rounded to `F16`.
    pub to_fp16: bool,
}

impl Buffer {
    pub fn new(storage_class: StorageClass, byte_len: usize) -> Self {
        Self(Rc::new(BufferData { storage_class, byte_len }))
    }

    /// A new scratch buffer for a dense tensor of `dtype` and `shape`.
    pub fn new_scratch(dtype: DType, shape: &[usize]) -> Self {
        Self::new(StorageClass::Scratch, shape.iter().product::<usize>() * dtype.size())
    }

    pub fn storage_class(&self) -> &StorageClass {
        &self.0.storage_class
    }

    pub fn byte_len(&self) -> usize {
        self.0.byte_len
    }

    pub fn is_weight(&self) -> bool {
        matches!(self.storage_class(), StorageClass::Weight(..))
    }

    pub fn is_scratch(&self) -> bool {
        matches!(self.storage_class(), StorageClass::Scratch)
    }

    /// Whether it is a range of the arena. wgpu requires one access mode for all ranges of a device
    /// buffer in a dispatch, so these are bound read-write even where they are only read.
    pub fn is_in_arena(&self) -> bool {
        matches!(self.storage_class(), StorageClass::Scratch | StorageClass::Input(_))
    }
}

/// The size of the binding for `byte_len` bytes. Kernels access vectors of up to 16 bytes.
pub(crate) fn pad_to_vector(byte_len: usize) -> usize {
    byte_len.max(1).next_multiple_of(16)
}

/// Every graphics API accepts bindings at multiples of this byte offset.
pub(crate) const BINDING_ALIGNMENT: usize = 256;

pub(crate) fn align_binding(byte_len: usize) -> usize {
    byte_len.next_multiple_of(BINDING_ALIGNMENT)
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Buffer {}

impl std::hash::Hash for Buffer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        Rc::as_ptr(&self.0).hash(state);
    }
}
