//! Buffers aligned to a cache line.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::OVERREAD_PADDING;

/// Elements in a 64-byte cache line, which is also the lane count of the widest vector.
pub(crate) const CACHE_LINE_LEN: usize = 16;
/// Elements allocated beyond `len`, for alignment and over-reads.
const EXTRA_LEN: usize = OVERREAD_PADDING + CACHE_LINE_LEN - 1;

/// Rounds `len` up to an odd number of cache lines. Rows with this stride avoid cache set
/// conflicts.
pub(crate) const fn pad_stride(len: usize) -> usize {
    (len.div_ceil(CACHE_LINE_LEN) | 1) * CACHE_LINE_LEN
}

/// A 64-byte aligned buffer that is followed by [`OVERREAD_PADDING`] readable elements.
pub struct AlignedBuffer {
    start: *mut f32,
    len: usize,
    /// Owns the allocation.
    _owner: Box<dyn Send + Sync>,
}

// SAFETY: the buffer owns its elements exclusively, as a `Vec` does.
unsafe impl Send for AlignedBuffer {}
// SAFETY: as above.
unsafe impl Sync for AlignedBuffer {}

impl AlignedBuffer {
    /// Allocates `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        let mut storage = vec![0.0; len.saturating_add(EXTRA_LEN)];
        #[cfg(target_os = "linux")]
        crate::slab::request_huge_pages(&storage);
        Self::from_allocation(storage.as_mut_ptr(), len, Box::new(storage))
    }

    /// Allocates `len` zeros for packed weights. On Linux, consecutive allocations share a slab of
    /// huge pages, so their lifetimes should be similar.
    pub(crate) fn zeroed_for_weights(len: usize) -> Self {
        #[cfg(target_os = "linux")]
        if let Some(allocation) = crate::slab::SlabAllocation::new(len.saturating_add(EXTRA_LEN)) {
            return Self::from_allocation(allocation.as_mut_ptr(), len, Box::new(allocation));
        }
        Self::zeroed(len)
    }

    fn from_allocation(base: *mut f32, len: usize, _owner: Box<dyn Send + Sync>) -> Self {
        let alignment_offset = (base.addr() / size_of::<f32>()).wrapping_neg() % CACHE_LINE_LEN;
        Self { start: base.wrapping_add(alignment_offset), len, _owner }
    }

    /// Allocates a bit-exact copy of `values`.
    pub fn from_slice(values: &[f32]) -> Self {
        let mut copy = Self::zeroed(values.len());
        copy.copy_from_slice(values);
        copy
    }

    /// The base pointer. Unlike the slice's pointer, it is also valid for the over-read padding.
    #[inline]
    pub fn as_ptr(&self) -> *const f32 {
        self.start
    }

    /// The base pointer. Unlike the slice's pointer, it is also valid for the over-read padding.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut f32 {
        self.start
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        // SAFETY: `_owner` keeps the `len` elements allocated, and they were initialized to zero.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for AlignedBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Clone for AlignedBuffer {
    fn clone(&self) -> Self {
        Self::from_slice(self)
    }
}

impl fmt::Debug for AlignedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AlignedBuffer({} elements)", self.len)
    }
}
