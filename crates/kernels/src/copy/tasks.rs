//! Lowers simplified copy regions to a flat list of tasks.

use std::ops::Range;

use super::inner_loop::CopyLoop;
use super::{CopyAxis, CopyRegion, enumerate_offsets};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::index::gather::Gather;
use crate::kernel::SimdKernel;
use crate::simd::SimdExt;
use crate::{Isa, Source};

/// The maximum elements per gather, which keeps its offset table small relative to the data.
const MAX_GATHER_LEN: usize = 1024;
/// The target elements per task: 64 KiB, which amortizes the cost of dispatch to a thread.
const TASK_LEN: usize = 16 * 1024;
/// Elements per block of a large transpose: 16 KiB.
const TRANSPOSE_BLOCK_LEN: usize = 4096;

/// An inner loop that is repeated along one axis.
struct CopyTask {
    /// An index into [`CopyKernel::inner_loops`].
    loop_index: usize,
    src_offset: usize,
    dst_offset: usize,
    repeats: CopyAxis,
}

pub(super) struct CopyKernel {
    inner_loops: Vec<(Source, CopyLoop)>,
    tasks: Vec<CopyTask>,
    /// Whether the tasks may run in any order. Otherwise the kernel reports a single task.
    is_independent: bool,
}

impl CopyKernel {
    pub fn new(is_independent: bool) -> Self {
        Self { inner_loops: Vec::new(), tasks: Vec::new(), is_independent }
    }

    pub fn task_count(&self) -> usize {
        if self.is_independent { self.tasks.len().max(1) } else { 1 }
    }

    /// Appends the tasks that copy `region`, which must be simplified.
    pub fn add_region(&mut self, isa: Isa, region: CopyRegion) {
        let (inner_loop, outer) = CopyLoop::select_loop(isa, &region.axes);
        if let CopyLoop::Transpose { src_axis, dst_axis } = inner_loop
            && let Some(parts) = split_transpose(&region, [src_axis, dst_axis])
        {
            return parts.into_iter().for_each(|part| self.add_region(isa, part));
        }
        let tile = GatherTile::new(isa, &region).filter(|_| !inner_loop.is_vectorized(isa));
        if let Some(tile) = tile {
            let (gather, negative_extent) = tile.build_gather(isa);
            if gather.estimate_cost() * inner_loop.element_count()
                < inner_loop.estimate_cost(isa) * tile.element_count()
            {
                let start = (region.src_offset - negative_extent, region.dst_offset);
                self.add_tasks(
                    region.source,
                    CopyLoop::Gather(gather, tile.element_count()),
                    start,
                    &tile.outer,
                );
                return tile
                    .remainder
                    .into_iter()
                    .for_each(|remainder| self.add_region(isa, remainder.simplify()));
            }
        }
        self.add_tasks(region.source, inner_loop, (region.src_offset, region.dst_offset), &outer);
    }

    fn add_tasks(
        &mut self,
        source: Source,
        inner_loop: CopyLoop,
        first: (usize, usize),
        axes: &[CopyAxis],
    ) {
        let (repeated_axis, outer) = axes.split_last().unwrap_or((&CopyAxis::SINGLE, &[]));
        let max_repeats = TASK_LEN.div_ceil(inner_loop.element_count());
        for start in enumerate_offsets(first, outer) {
            for index in (0..repeated_axis.len).step_by(max_repeats) {
                let (src_offset, dst_offset) = repeated_axis.advance_offsets(start, index);
                let repeats =
                    CopyAxis { len: max_repeats.min(repeated_axis.len - index), ..*repeated_axis };
                self.tasks.push(CopyTask {
                    loop_index: self.inner_loops.len(),
                    src_offset,
                    dst_offset,
                    repeats,
                });
            }
        }
        self.inner_loops.push((source, inner_loop));
    }
}

/// Blocks the longer axis of a large transpose, so that each cache line is fully used while it is
/// in the L1 cache. Returns `None` if the transpose is too small.
fn split_transpose(
    region: &CopyRegion,
    [src_axis, dst_axis]: [CopyAxis; 2],
) -> Option<Vec<CopyRegion>> {
    let (short, long) =
        if src_axis.len < dst_axis.len { (src_axis, dst_axis) } else { (dst_axis, src_axis) };
    let len = (TRANSPOSE_BLOCK_LEN / short.len).max(1).next_multiple_of(4 * CACHE_LINE_LEN);
    if long.len < 2 * len {
        return None;
    }
    let is_long = |axis: &CopyAxis| {
        (axis.len, axis.src_stride, axis.dst_stride) == (long.len, long.src_stride, long.dst_stride)
    };
    let axis_index = region.axes.iter().position(is_long)?;
    let (mut blocked, mut remainder) = (region.clone(), region.clone());
    blocked.axes[axis_index].len = len;
    let (src_stride, dst_stride) = (long.src_stride * len as isize, long.dst_stride * len as isize);
    blocked.axes.insert(
        axis_index.min(region.axes.len() - 2),
        CopyAxis { len: long.len / len, src_stride, dst_stride },
    );
    remainder.axes[axis_index].len %= len;
    (remainder.src_offset, remainder.dst_offset) =
        long.advance_offsets((remainder.src_offset, remainder.dst_offset), long.len / len * len);
    let has_remainder = remainder.axes[axis_index].len > 0;
    Some([blocked].into_iter().chain(has_remainder.then(|| remainder.simplify())).collect())
}

/// The innermost axes of a region that write up to [`MAX_GATHER_LEN`] contiguous elements.
struct GatherTile {
    inner: Vec<CopyAxis>,
    outer: Vec<CopyAxis>,
    /// The region that remains if an axis was split unevenly.
    remainder: Option<CopyRegion>,
}

impl GatherTile {
    fn new(isa: Isa, region: &CopyRegion) -> Option<Self> {
        let (read_range, write_range) = (region.read_range(), region.write_range());
        let is_disjoint =
            read_range.end <= write_range.start || write_range.end <= read_range.start;
        let is_shift = region.axes.iter().all(|axis| axis.src_stride == axis.dst_stride);
        // Splitting an axis reorders the writes, and an in-place shift depends on their order.
        if (is_shift && !is_disjoint) || u32::try_from(read_range.len()).is_err() {
            return None;
        }
        let mut tile =
            GatherTile { inner: Vec::new(), outer: region.axes.clone(), remainder: None };
        while let Some(&axis) =
            tile.outer.last().filter(|axis| axis.dst_stride as usize == tile.element_count())
        {
            let max_len = MAX_GATHER_LEN / tile.element_count();
            let len = match axis.len <= max_len {
                true => axis.len,
                false if max_len >= isa.lanes() => max_len - max_len % isa.lanes(),
                false => max_len,
            };
            tile.inner.insert(0, CopyAxis { len, ..axis });
            tile.outer.pop();
            if len < axis.len {
                if !axis.len.is_multiple_of(len) {
                    let mut remainder = region.clone();
                    remainder.axes[tile.outer.len()].len %= len;
                    (remainder.src_offset, remainder.dst_offset) = axis.advance_offsets(
                        (remainder.src_offset, remainder.dst_offset),
                        axis.len / len * len,
                    );
                    tile.remainder = Some(remainder);
                }
                let (src_stride, dst_stride) =
                    (axis.src_stride * len as isize, axis.dst_stride * len as isize);
                tile.outer.push(CopyAxis { len: axis.len / len, src_stride, dst_stride });
                break;
            }
        }
        (tile.element_count() > 1).then_some(tile)
    }

    fn element_count(&self) -> usize {
        self.inner.iter().map(|axis| axis.len).product()
    }

    /// Returns the gather, and the distance from its base down from the tile's first source
    /// element.
    fn build_gather(&self, isa: Isa) -> (Gather, usize) {
        let get_negative_extent =
            |axis: &CopyAxis| (axis.len - 1) * axis.src_stride.min(0).unsigned_abs();
        let negative_extent = self.inner.iter().map(get_negative_extent).sum();
        let offsets = enumerate_offsets((negative_extent, 0), &self.inner)
            .into_iter()
            .map(|(src, _)| src as u32);
        (Gather::new(isa, offsets.collect()), negative_extent)
    }
}

impl SimdKernel for CopyKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        _: *mut f32,
        task_range: Range<usize>,
        _: bool,
    ) {
        let tasks = match self.is_independent || task_range.is_empty() {
            true => self.tasks.get(task_range).unwrap_or_default(),
            false => &self.tasks,
        };
        for task in tasks {
            let (source, inner_loop) = &self.inner_loops[task.loop_index];
            // SAFETY: a task stays within its region, whose bounds were checked against its
            // constant or included in `required_arena_len`.
            unsafe {
                inner_loop.run(
                    simd,
                    source.base_ptr(arena).add(task.src_offset),
                    arena.add(task.dst_offset),
                    task.repeats,
                );
            }
        }
    }
}
