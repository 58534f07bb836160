//! Bit-exact strided copies.

mod inner_loop;
mod tasks;

use std::ops::Range;

use crate::kernel::{KernelRequirements, SimdKernel};
use crate::{Isa, Kernel, Source};

/// One axis of a [`CopyRegion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CopyAxis {
    /// The number of indices.
    pub len: usize,
    /// The stride in the source. Zero broadcasts.
    pub src_stride: isize,
    /// The stride in the destination.
    pub dst_stride: isize,
}

/// For every multi-index `i`, `arena[dst_offset + sum(i * dst_stride)] = source[src_offset + sum(i
/// * src_stride)]`.
///
/// No two indices may write the same element. A region may overlap its own source only if both have
/// the same strides and `dst_offset < src_offset`, as when a history buffer is shifted down.
#[derive(Clone, Debug)]
pub struct CopyRegion {
    /// The buffer that `src_offset` indexes.
    pub source: Source,
    /// The source offset of index zero.
    pub src_offset: usize,
    /// The arena offset of index zero.
    pub dst_offset: usize,
    /// In any order. With no axes, one element is copied.
    pub axes: Vec<CopyAxis>,
}

/// Copies of 4-byte elements of any type.
#[derive(Clone, Debug)]
pub struct StridedCopy {
    /// Copied in order, so a region may read or overwrite what an earlier one wrote.
    pub regions: Vec<CopyRegion>,
}

impl StridedCopy {
    /// Builds the kernel for `isa`. It has a single task unless the regions are independent.
    ///
    /// # Panics
    /// If a region accesses a negative offset, or exceeds its constant.
    pub fn build(mut self, isa: Isa) -> Box<dyn Kernel> {
        self.regions.retain(|region| region.axes.iter().all(|axis| axis.len > 0));
        let get_end = |region: &CopyRegion| {
            region.source.required_arena_len(region.read_range().end).max(region.write_range().end)
        };
        let required_arena_len = self.regions.iter().map(get_end).max().unwrap_or(0);
        let mut kernel = tasks::CopyKernel::new(self.is_independent());
        for region in self.regions {
            kernel.add_region(isa, region.simplify());
        }
        let requirements = KernelRequirements {
            task_count: kernel.task_count(),
            scratch_len: 0,
            required_arena_len,
        };
        kernel.compile(isa, requirements)
    }

    /// Whether no write range overlaps another write range or an arena read range.
    fn is_independent(&self) -> bool {
        let mut write_ranges: Vec<_> = self.regions.iter().map(CopyRegion::write_range).collect();
        write_ranges.sort_unstable_by_key(|range| range.start);
        let is_unwritten = |read_range: Range<usize>| {
            let next = write_ranges.partition_point(|range| range.end <= read_range.start);
            write_ranges.get(next).is_none_or(|range| range.start >= read_range.end)
        };
        let arena_regions =
            self.regions.iter().filter(|region| matches!(region.source, Source::Arena));
        write_ranges.windows(2).all(|pair| pair[0].end <= pair[1].start)
            && arena_regions.map(CopyRegion::read_range).all(is_unwritten)
    }
}

impl CopyRegion {
    fn read_range(&self) -> Range<usize> {
        self.access_range(self.src_offset, |axis| axis.src_stride)
    }

    fn write_range(&self) -> Range<usize> {
        self.access_range(self.dst_offset, |axis| axis.dst_stride)
    }

    fn access_range(&self, first: usize, stride: impl Fn(&CopyAxis) -> isize) -> Range<usize> {
        let (mut low, mut high) = (first, first);
        for axis in &self.axes {
            let extent_len = (axis.len - 1) * stride(axis).unsigned_abs();
            if stride(axis) < 0 {
                low = low
                    .checked_sub(extent_len)
                    .expect("a region must not access a negative offset");
            } else {
                high += extent_len;
            }
        }
        low..high + 1
    }

    /// Returns the equivalent region with the fewest axes, ordered to write ascending addresses.
    fn simplify(mut self) -> Self {
        self.axes.retain(|axis| axis.len > 1);
        for axis in self.axes.iter_mut().filter(|axis| axis.dst_stride < 0) {
            (self.src_offset, self.dst_offset) =
                axis.advance_offsets((self.src_offset, self.dst_offset), axis.len - 1);
            (axis.src_stride, axis.dst_stride) = (-axis.src_stride, -axis.dst_stride);
        }
        self.axes.sort_by_key(|axis| -axis.dst_stride);
        self.axes.dedup_by(|inner, outer| {
            let len = inner.len as isize;
            let is_mergeable = outer.src_stride == inner.src_stride * len
                && outer.dst_stride == inner.dst_stride * len;
            if is_mergeable {
                *outer = CopyAxis { len: outer.len * inner.len, ..*inner };
            }
            is_mergeable
        });
        self
    }
}

impl CopyAxis {
    /// An axis of length 1.
    const SINGLE: CopyAxis = CopyAxis { len: 1, src_stride: 1, dst_stride: 1 };

    /// Advances a source and a destination offset by `steps` indices.
    fn advance_offsets(&self, (src, dst): (usize, usize), steps: usize) -> (usize, usize) {
        let steps = steps as isize;
        (
            src.wrapping_add_signed(steps * self.src_stride),
            dst.wrapping_add_signed(steps * self.dst_stride),
        )
    }
}

/// The source and destination offsets of every multi-index, in row-major order.
fn enumerate_offsets(first: (usize, usize), axes: &[CopyAxis]) -> Vec<(usize, usize)> {
    axes.iter().fold(vec![first], |starts, axis| {
        let expand = |start| (0..axis.len).map(move |index| axis.advance_offsets(start, index));
        starts.into_iter().flat_map(expand).collect()
    })
}
