//! Selects the rhs layout, the inner loop and the blocking of a validated [`Gemm`], and plans its
//! tasks.

use std::ops::Range;
use std::sync::Arc;

use super::driver::{
    ByteRange, DequantizePanel, GemmKernel, GemmTask, KSlice, PackRhsFn, PanelPrefetch, RhsSource,
    transpose_table,
};
use super::epilogue::OutputWriter;
use super::microkernel::{InnerLoopKind, cover_rows, pack_rhs};
use super::pack::rhs_f32::{Panel, panel_vectors, split_columns};
use super::{Gemm, GemmRhs, KSegment, PackedF32, gemv};
use crate::cpu_info::dispatch_isa;
use crate::kernel::KernelRequirements;
use crate::simd::SimdExt;
use crate::{AlignedBuffer, Isa};

/// lhs elements per row block: 192 KiB, which stay in a 512 KiB L2 cache with one rhs panel.
const LHS_BLOCK_LEN: usize = 48 * 1024;
/// The block height is a multiple of this, which the maximum MR of every tile width divides.
const BLOCK_ROWS_STEP: usize = 24;
/// The minimum rows per block, which amortize loading a panel from memory.
const MIN_BLOCK_ROWS: usize = 96;
/// The maximum rows per block, which bounds the output's working set and leaves tasks for threads.
pub(crate) const MAX_BLOCK_ROWS: usize = 192;
/// An arena rhs is read in place if it spans at most this many elements, 16 KiB. A larger one is
/// packed, since large strides cause cache set conflicts.
const MAX_IN_PLACE_LEN: usize = 4096;
/// It is also read in place for up to this many lhs rows, since one tile then reads it only once.
const MAX_IN_PLACE_ROWS: usize = 6;
/// Weights larger than this, 384 KiB, do not stay in a 512 KiB L2 cache between calls.
pub(crate) const L2_WEIGHTS_LEN: usize = 96 * 1024;
/// An lhs larger than this, 1 MiB, is assumed to exceed the L2 cache.
const L2_LHS_LEN: usize = 256 * 1024;
/// Such an lhs is prefetched this many elements ahead, whose compute time exceeds the memory
/// latency.
const LHS_PREFETCH_LEN: usize = 1024;
/// The bounds on that prefetch distance in rows. The minimum is the maximum MR.
const MIN_PREFETCH_ROWS: usize = 8;
const MAX_PREFETCH_ROWS: usize = 48;
const CACHE_LINE_BYTES: usize = 64;
/// The cost of adding adjacent lanes once, in FMAs: two shuffles and an addition on other pipes.
const LANE_REDUCTION_COST: usize = 2;

impl Gemm {
    /// Plans the tasks of the f32 driver. `self` must be validated and non-empty.
    pub(crate) fn plan_tasks(mut self, isa: Isa) -> GemmKernel {
        let required_arena_len = self.required_arena_len();
        let (m, k, n, lanes) = (self.out_rows.len(), self.k(), self.n, isa.lanes());
        let indirection = self.merge_segments();
        let RhsLayout { rhs_source, mut panels, loop_kind, stride } = self.select_rhs_layout(isa);
        let stride = |panel: &Panel| stride.unwrap_or(panel.stride(lanes));

        let mut k_slices = Vec::new();
        let mut panel_slices: Vec<Range<usize>> = Vec::with_capacity(panels.len());
        for (index, panel) in panels.iter().enumerate() {
            if index > 0 && panels[index - 1].k_range == panel.k_range {
                panel_slices.push(panel_slices[index - 1].clone());
            } else {
                let start = k_slices.len();
                k_slices.extend(slice_segments(&self.segments, m, panel.k_range.clone()));
                panel_slices.push(start..k_slices.len());
            }
        }
        let rhs_source = match (loop_kind, &rhs_source) {
            (InnerLoopKind::KPacked { k_pack, vectors }, RhsSource::Prepacked(packed)) => {
                let k_slices = panel_slices.iter().map(|range| &k_slices[range.clone()]);
                RhsSource::Constant(Arc::new(repack_k_packed(
                    packed,
                    k_pack,
                    vectors,
                    &mut panels,
                    k_slices,
                )))
            }
            _ => rhs_source,
        };

        let max_block_rows = (LHS_BLOCK_LEN / k.max(1)).clamp(MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
        let block_rows = m.div_ceil(m.div_ceil(max_block_rows)).next_multiple_of(BLOCK_ROWS_STEP);
        let lhs_exceeds_l2 = self.groups.len() * m * k > L2_LHS_LEN;
        let prefetch_distance =
            (LHS_PREFETCH_LEN / k.max(1)).clamp(MIN_PREFETCH_ROWS, MAX_PREFETCH_ROWS);
        let mut tasks = Vec::new();
        for start in (0..m).step_by(block_rows) {
            for (panel, k_slices) in panels.iter().zip(&panel_slices) {
                let (group, nr_vectors) =
                    (self.groups[panel.group], panel.columns.len().div_ceil(lanes));
                let (row_count, k) = (block_rows.min(m - start), panel.k_range.len());
                let next_panel = match &rhs_source {
                    RhsSource::Prepacked(packed) => {
                        let panel_len = k * stride(panel);
                        let start = packed.data.as_ptr().wrapping_add(panel.offset + panel_len);
                        ByteRange { start, len: panel_len * size_of::<f32>() }
                    }
                    RhsSource::Quantized(weights) => {
                        weights.next_panel_range(panel.offset, stride(panel))
                    }
                    _ => ByteRange { start: std::ptr::null(), len: 0 },
                };
                let tile_count =
                    row_count.div_ceil(dispatch_isa!(isa, S => S::MAX_MR[nr_vectors - 1]));
                let k_stride = next_panel.len.div_ceil(tile_count * k.max(1)).min(CACHE_LINE_BYTES);
                let tiles = cover_rows(isa, loop_kind, nr_vectors, start..start + row_count);
                tasks.extend(tiles.map(|(rows, microkernel)| GemmTask {
                    microkernel,
                    prefetch: PanelPrefetch {
                        start: next_panel.start.addr()
                            + k * k_stride
                                * ((rows.start - start) / row_count.div_ceil(tile_count)),
                        tile_stride: k * k_stride,
                        k_stride,
                    },
                    rows,
                    k_slices: k_slices.clone(),
                    lhs: group.lhs as usize,
                    rhs: panel.offset,
                    rhs_stride: stride(panel),
                    out: group.out as usize + panel.columns.start,
                    column: panel.group * n + panel.columns.start,
                    last_lanes: panel.columns.len() - (nr_vectors - 1) * lanes,
                    panel_count: 1,
                    panel_strides: Default::default(),
                    prefetch_distance: if lhs_exceeds_l2 && panel.columns.start == 0 {
                        prefetch_distance
                    } else {
                        0
                    },
                }));
            }
        }
        if m == 1 && matches!(rhs_source, RhsSource::Prepacked(_)) {
            tasks = gemv::merge_gemv_tasks(isa, tasks, n);
        }
        let scratch_len = match rhs_source {
            RhsSource::PackAtRuntime(..) | RhsSource::Quantized(_) => {
                k * panels.iter().map(stride).max().unwrap_or(0)
            }
            _ => 0,
        };
        let requirements =
            KernelRequirements { task_count: tasks.len(), scratch_len, required_arena_len };
        let output = OutputWriter::new(self.epilogue, self.out_rows, self.groups.len() * n);
        GemmKernel {
            tasks,
            k_slices,
            indirection,
            rhs_source,
            output,
            requirements,
            prefetches_next_panel: loop_kind == InnerLoopKind::OuterProductPrefetch,
        }
    }

    /// Removes empty segments and merges those that are contiguous in every row. Returns the
    /// indirection buffer of the remaining segments, as `[segments, m]`.
    pub(crate) fn merge_segments(&mut self) -> Vec<u32> {
        let m = self.out_rows.len();
        let table = transpose_table(&self.indirection, self.segments.len());
        let (mut segments, mut indirection) =
            (Vec::<KSegment>::new(), Vec::with_capacity(table.len()));
        for (next, starts) in self.segments.iter().zip(table.chunks(m)).filter(|(s, _)| s.len > 0) {
            if let Some(last) = segments.last_mut() {
                let previous: &[u32] = &indirection[indirection.len() - m..];
                let gap = starts[0].saturating_sub(previous[0]) as usize;
                let stride = if last.len == 1 { gap } else { last.stride };
                let is_adjacent =
                    |(&a, &b): (&u32, &u32)| a as usize + last.len * stride == b as usize;
                if (next.len == 1 || next.stride == stride)
                    && previous.iter().zip(starts).all(is_adjacent)
                {
                    *last = KSegment { len: last.len + next.len, stride };
                    continue;
                }
            }
            segments.push(*next);
            indirection.extend_from_slice(starts);
        }
        self.segments = segments;
        indirection
    }

    pub(crate) fn select_rhs_layout(&self, isa: Isa) -> RhsLayout {
        let rows = match &self.rhs {
            GemmRhs::Arena { rows } => rows,
            GemmRhs::F32(packed) => {
                let (rhs_source, panels) =
                    (RhsSource::Prepacked(packed.clone()), packed.panels.clone());
                let exceeds_l2 =
                    packed.data.len() > L2_WEIGHTS_LEN && self.out_rows.len() > MAX_IN_PLACE_ROWS;
                let loop_kind = match self.select_inner_loop(isa) {
                    InnerLoopKind::KPacked { .. } if panels.len() > self.groups.len() => {
                        InnerLoopKind::OuterProduct
                    }
                    InnerLoopKind::OuterProduct if exceeds_l2 => {
                        InnerLoopKind::OuterProductPrefetch
                    }
                    loop_kind => loop_kind,
                };
                return RhsLayout { rhs_source, panels, loop_kind, stride: None };
            }
            GemmRhs::WeightOnly(weights) => {
                return self.select_dequantized_layout(isa, weights.clone());
            }
            GemmRhs::Int4(weights) => return self.select_dequantized_layout(isa, weights.clone()),
            GemmRhs::Dot { .. } => unreachable!("a Dot rhs is built by qgemm"),
        };
        let is_small = |stride| {
            self.out_rows.len() <= MAX_IN_PLACE_ROWS || rows.len() * stride <= MAX_IN_PLACE_LEN
        };
        let stride = find_constant_stride(rows).filter(|&stride| is_small(stride));
        let (rhs_source, first) = match stride {
            Some(_) => (RhsSource::Arena, rows[0] as usize),
            None => (
                RhsSource::PackAtRuntime(
                    rows.clone(),
                    dispatch_isa!(isa, S => pack_rhs::<S> as PackRhsFn),
                ),
                0,
            ),
        };
        let mut panels = Vec::new();
        for (group, offsets) in self.groups.iter().enumerate() {
            for columns in split_columns(self.n, isa.lanes(), panel_vectors(isa)) {
                let offset = offsets.rhs as usize + first + columns.start;
                panels.push(Panel { group, columns, k_range: 0..rows.len(), offset });
            }
        }
        // A contiguous column vector already has the k-packed layout with `k_pack = LANES`.
        let has_full_vectors = |s: &KSegment| s.stride == 1 && s.len.is_multiple_of(isa.lanes());
        let is_column_vector =
            self.n == 1 && stride == Some(1) && self.segments.iter().all(has_full_vectors);
        let loop_kind = if is_column_vector {
            InnerLoopKind::KPacked { k_pack: isa.lanes(), vectors: 1 }
        } else {
            InnerLoopKind::OuterProduct
        };
        RhsLayout { rhs_source, panels, loop_kind, stride }
    }

    fn select_dequantized_layout(&self, isa: Isa, weights: Arc<dyn DequantizePanel>) -> RhsLayout {
        let (nr_vectors, padded_n) = (panel_vectors(isa) * isa.lanes(), weights.padded_n());
        let panel = |group: usize, first: usize| Panel {
            group,
            columns: first..self.n.min(first + nr_vectors),
            k_range: 0..self.k(),
            offset: group * padded_n + first,
        };
        let panels = (0..self.groups.len())
            .flat_map(|g| (0..self.n).step_by(nr_vectors).map(move |first| panel(g, first)));
        let (rhs_source, panels) = (RhsSource::Quantized(weights), panels.collect());
        let exceeds_l2 = self.groups.len() * self.k() * self.n > L2_WEIGHTS_LEN;
        let loop_kind = if exceeds_l2 {
            InnerLoopKind::OuterProductPrefetch
        } else {
            InnerLoopKind::OuterProduct
        };
        RhsLayout { rhs_source, panels, loop_kind, stride: None }
    }

    /// Selects the cheapest inner loop for constant weights.
    fn select_inner_loop(&self, isa: Isa) -> InnerLoopKind {
        let is_contiguous = self.segments.iter().all(|s| s.stride == 1 || s.len == 1);
        let (n, lanes) = (self.n, isa.lanes());
        // In units of half an FMA. A tile that is one vector wide needs one load per FMA.
        let cost = |&(k_pack, vectors): &(usize, usize)| {
            let steps =
                |s: &KSegment| s.len.div_ceil(k_pack) + usize::from(!s.len.is_multiple_of(k_pack));
            let reduction_steps = (1..=k_pack.ilog2()).map(|round| vectors.div_ceil(1 << round));
            self.segments.iter().map(steps).sum::<usize>() * (2 * vectors).max(3)
                + 2 * LANE_REDUCTION_COST * reduction_steps.sum::<usize>()
        };
        let is_wide = lanes >= 16 && self.out_rows.len() > MAX_IN_PLACE_ROWS;
        let is_supported = |&(k_pack, vectors): &(usize, usize)| match vectors {
            _ if k_pack == 1 => true,
            1 => is_contiguous,
            3 => is_contiguous && is_wide && k_pack <= 8,
            _ => false,
        };
        let candidates = [1, 2, 4, 8, 16].map(|k_pack| (k_pack, (k_pack * n).div_ceil(lanes)));
        match candidates.into_iter().filter(is_supported).min_by_key(cost) {
            None | Some((1, _)) => InnerLoopKind::OuterProduct,
            Some((k_pack, vectors)) => InnerLoopKind::KPacked { k_pack, vectors },
        }
    }
}

/// The source and the panels of the rhs, and the inner loop that reads them.
pub(crate) struct RhsLayout {
    pub rhs_source: RhsSource,
    pub panels: Vec<Panel>,
    loop_kind: InnerLoopKind,
    /// The row stride of every panel, if they are not dense.
    pub stride: Option<usize>,
}

pub(crate) fn find_constant_stride(rows: &[u32]) -> Option<usize> {
    let first = *rows.first()?;
    let stride = rows.get(1).map_or(Some(0), |second| second.checked_sub(first))?;
    rows.windows(2)
        .all(|pair| pair[1].checked_sub(pair[0]) == Some(stride))
        .then_some(stride as usize)
}

/// Intersects the segments with `k_range`, for an indirection buffer of `m` rows.
fn slice_segments(
    segments: &[KSegment],
    m: usize,
    k_range: Range<usize>,
) -> impl Iterator<Item = KSlice> {
    let mut next = 0;
    segments.iter().enumerate().filter_map(move |(index, &KSegment { len, stride })| {
        let first = next;
        next += len;
        let (start, end) = (first.max(k_range.start), next.min(k_range.end));
        (start < end).then(|| KSlice {
            table_offset: index * m,
            start_offset: (start - first) * stride,
            len: end - start,
            stride,
        })
    })
}

/// Repacks panels that span all columns for [`InnerLoopKind::KPacked`], and updates their offsets.
fn repack_k_packed<'a>(
    packed: &PackedF32,
    k_pack: usize,
    vectors: usize,
    panels: &mut [Panel],
    k_slices: impl Iterator<Item = &'a [KSlice]>,
) -> AlignedBuffer {
    let (lanes, row_stride) = (packed.isa.lanes(), vectors * packed.isa.lanes());
    let mut data = Vec::new();
    for (panel, k_slices) in panels.iter_mut().zip(k_slices) {
        let mut rows = packed.data[panel.offset..].chunks(panel.stride(lanes));
        panel.offset = data.len();
        for slice in k_slices {
            let start = data.len();
            data.resize(start + slice.len.div_ceil(k_pack) * row_stride, 0.0);
            for (i, row) in rows.by_ref().take(slice.len).enumerate() {
                for column in panel.columns.clone() {
                    data[start + i / k_pack * row_stride + column * k_pack + i % k_pack] =
                        row[column];
                }
            }
        }
    }
    AlignedBuffer::from_slice(&data)
}
