//! A slab allocator that backs packed weights with huge pages, which few tensors would fill alone.
//!
//! Huge pages raised a memory-bound GEMV from 31 to 38 GB/s on a Zen 3, and from 32 to 37 on a Zen
//! 5. Consecutively packed weights are adjacent, so prefetching continues into the next layer.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::aligned_buffer::CACHE_LINE_LEN;

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The largest base page size of any supported system.
const MAX_PAGE_BYTES: usize = 64 << 10;
/// Elements of address space per slab. Only pages that are written become resident.
const SLAB_LEN: usize = 8 << 20;
/// The prefix of a slab that uses base pages, so a model that fits a 512 KiB L2 cache takes no huge
/// page.
const SMALL_PAGE_PREFIX_BYTES: usize = 512 << 10;
/// A model of only smaller tensors would not fill a huge page, and larger tensors fill their own.
const ALLOCATION_LENS: RangeInclusive<usize> = 12 << 10..=2 << 20;

/// The slab that new allocations come from.
static CURRENT_SLAB: Mutex<CurrentSlab> =
    Mutex::new(CurrentSlab { slab: Weak::new(), used_len: 0 });

struct CurrentSlab {
    slab: Weak<Slab>,
    /// Offset of the first unallocated element.
    used_len: usize,
}

/// Calls `madvise` on the aligned pages of `page_bytes` within `len` elements at `start`. Failures
/// are ignored.
///
/// # Safety
/// The elements are allocated, and their contents are unused if `advice` discards them.
unsafe fn advise_pages(start: *const f32, len: usize, page_bytes: usize, advice: libc::c_int) {
    let alignment_offset = start.addr().wrapping_neg() % page_bytes;
    let byte_len =
        (len * size_of::<f32>()).saturating_sub(alignment_offset) / page_bytes * page_bytes;
    if byte_len > 0 {
        // SAFETY: the range is within the allocation.
        unsafe {
            libc::madvise(start.cast_mut().byte_add(alignment_offset).cast(), byte_len, advice)
        };
    }
}

pub(crate) fn request_huge_pages(elements: &[f32]) {
    // SAFETY: `MADV_HUGEPAGE` preserves the contents.
    unsafe { advise_pages(elements.as_ptr(), elements.len(), HUGE_PAGE_BYTES, libc::MADV_HUGEPAGE) }
}

/// A zeroed allocation that [`SlabAllocation`]s subdivide. It is only accessed through raw
/// pointers.
struct Slab(*mut [f32]);

// SAFETY: a slab only frees its memory, and its allocations are disjoint.
unsafe impl Send for Slab {}
// SAFETY: as above.
unsafe impl Sync for Slab {}

impl Drop for Slab {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::into_raw`, and the last allocation has been dropped.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

/// An exclusive range of a slab. Dropping it returns its pages to the system.
pub(crate) struct SlabAllocation {
    slab: Arc<Slab>,
    offset: usize,
    len: usize,
}

impl SlabAllocation {
    /// Allocates `len` zeros, or returns `None` if `len` is outside [`ALLOCATION_LENS`].
    pub fn new(len: usize) -> Option<Self> {
        if !ALLOCATION_LENS.contains(&len) {
            return None;
        }
        let mut current = CURRENT_SLAB.lock().unwrap_or_else(PoisonError::into_inner);
        let reusable = current.slab.upgrade().filter(|_| current.used_len + len <= SLAB_LEN);
        let slab = reusable.unwrap_or_else(|| {
            let elements = vec![0.0; SLAB_LEN].into_boxed_slice();
            let alignment_offset = (elements.as_ptr().addr() + SMALL_PAGE_PREFIX_BYTES)
                .wrapping_neg()
                % HUGE_PAGE_BYTES;
            let alignment_offset = alignment_offset / size_of::<f32>();
            request_huge_pages(&elements[alignment_offset..]);
            let slab = Arc::new(Slab(Box::into_raw(elements)));
            *current = CurrentSlab { slab: Arc::downgrade(&slab), used_len: alignment_offset };
            slab
        });
        let offset = current.used_len;
        current.used_len += len.next_multiple_of(CACHE_LINE_LEN);
        Some(Self { slab, offset, len })
    }

    pub fn as_mut_ptr(&self) -> *mut f32 {
        self.slab.0.cast::<f32>().wrapping_add(self.offset)
    }
}

impl Drop for SlabAllocation {
    fn drop(&mut self) {
        // SAFETY: the range belongs to this allocation, and is never reused.
        unsafe { advise_pages(self.as_mut_ptr(), self.len, MAX_PAGE_BYTES, libc::MADV_DONTNEED) }
    }
}
