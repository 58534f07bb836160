//! Quantized GEMM in int8 or bf16. A block of lhs rows is gathered, quantized and packed into the
//! scratch, and then multiplied by every rhs panel.
//!
//! Each row has its own scale, so its result is independent of the other rows and a stream equals
//! an offline run.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::driver::PrefetchCursor;
use super::epilogue::{OutputWriter, TileColumns};
use super::microkernel::int8::{DOT_MR, DotMicrokernels, DotOperands};
use super::pack::lhs::LhsRows;
use super::pack::rhs_dot::{ColumnParams, DotKind, PackedDot};
use super::pack::rhs_f32::panel_vectors;
use super::{Gemm, GroupOffsets, LhsQuantization};
use crate::aligned_buffer::{CACHE_LINE_LEN, pad_stride};
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::convert::{IntVector, round_to_bf16};
use crate::simd::{SimdExt, Vector};
use crate::{Isa, Kernel};

/// Packed lhs vectors per row block: 192 KiB of AVX2's smallest L2 cache of 512 KiB, and twice that
/// of the 1 MiB that AVX-512 cores have.
const BLOCK_VECTORS: usize = 6 * 1024;
/// The bounds on the rows per block.
const MIN_BLOCK_ROWS: usize = 8 * DOT_MR;
const MAX_BLOCK_ROWS: usize = 24 * DOT_MR;
/// Up to this many remaining rows are faster on the single-row microkernel than in a full tile.
const MAX_SINGLE_ROWS: usize = 2;

/// One task per panel, group and row block.
struct QGemmKernel {
    weights: Arc<PackedDot>,
    lhs_quantization: LhsQuantization,
    lhs: LhsRows,
    m: usize,
    block_rows: usize,
    /// Elements per packed row. Its [`RowQuantParams`] follow them, within `lhs_stride`.
    k_steps: usize,
    lhs_stride: usize,
    groups: Vec<GroupOffsets>,
    output: OutputWriter,
    microkernels: DotMicrokernels,
}

/// The dequantized row is `(packed + offset) * scale`.
#[derive(Clone, Copy)]
struct RowQuantParams {
    scale: f32,
    offset: i32,
    /// The sum of `packed + offset` over the row.
    sum: i32,
}

pub(crate) fn build_kernel(
    isa: Isa,
    mut gemm: Gemm,
    weights: Arc<PackedDot>,
    lhs_quantization: LhsQuantization,
) -> Box<dyn Kernel> {
    let (required_arena_len, m, k_steps) =
        (gemm.required_arena_len(), gemm.out_rows.len(), weights.k_steps());
    let lhs = LhsRows::new(&mut gemm);
    let Gemm { n, groups, out_rows, epilogue, .. } = gemm;
    // A padded stride avoids cache set conflicts between the rows of a tile.
    let lhs_stride = pad_stride(k_steps + CACHE_LINE_LEN);
    let max_block_rows =
        (BLOCK_VECTORS * isa.lanes().max(8) / lhs_stride).clamp(MIN_BLOCK_ROWS, MAX_BLOCK_ROWS);
    let block_rows = m.div_ceil(m.div_ceil(max_block_rows)).next_multiple_of(DOT_MR);
    let width = panel_vectors(isa) * isa.lanes();
    let task_count = m.div_ceil(block_rows) * groups.len() * n.div_ceil(width);
    let scratch_len = block_rows * lhs_stride
        + DOT_MR * width
        + 2 * (k_steps * weights.kind.values_per_lane() + CACHE_LINE_LEN);
    let (output, microkernels) =
        (OutputWriter::new(epilogue, out_rows, groups.len() * n), weights.select_microkernels());
    QGemmKernel {
        weights,
        lhs_quantization,
        lhs,
        m,
        block_rows,
        k_steps,
        lhs_stride,
        groups,
        output,
        microkernels,
    }
    .compile(isa, KernelRequirements { task_count, scratch_len, required_arena_len })
}

impl QGemmKernel {
    /// Quantizes and packs the lhs row `src` into `dst`, and returns its parameters. A non-finite
    /// element makes a dynamic per-row scale NaN.
    ///
    /// # Safety
    /// `src` is a gathered row, `dst` is writable for `k_steps` elements, and `arena` is valid for
    /// `required_arena_len`.
    #[inline(always)]
    unsafe fn quantize_lhs_row<S: SimdExt, const VALUES_PER_LANE: usize>(
        &self,
        simd: S,
        arena: *const f32,
        src: *const f32,
        dst: *mut f32,
    ) -> RowQuantParams {
        // SAFETY: both rows are padded to whole vectors.
        unsafe {
            let load = |k_step: usize, position: usize| {
                simd.load(src.add(k_step * VALUES_PER_LANE + position * S::LANES))
            };
            let chunks = || (0..self.k_steps).step_by(S::LANES);
            if self.weights.kind == DotKind::Bf16x2 {
                for k_step in chunks() {
                    let low = round_to_bf16::<S>(load(k_step, 0)).to_bits() >> 16;
                    let high = round_to_bf16::<S>(load(k_step, 1)).to_bits();
                    simd.store(dst.add(k_step), (low | high).bitcast());
                }
                return RowQuantParams { scale: 1.0, offset: 0, sum: 0 };
            }
            if let LhsQuantization::PerTensorDynamic { scale_offset, zero_point_offset } =
                self.lhs_quantization
            {
                let (scale, low) =
                    (*arena.add(scale_offset as usize), -*arena.add(zero_point_offset as usize));
                // NaN quantizes to the minimum, and padding must stay 0 even if `scale` is 0.
                let k = self.weights.shape[1];
                return self.pack_quantized::<S, VALUES_PER_LANE>(
                    simd,
                    scale,
                    low as i32,
                    dst,
                    #[inline(always)]
                    |k_step, position| {
                        let quantized = (load(k_step, position) / scale).round_ties_even();
                        let quantized = quantized
                            .simd_gt(low)
                            .select(quantized.min(low + 255.0), simd.splat(low));
                        let is_in_row = simd.mask_first(
                            k.saturating_sub(k_step * VALUES_PER_LANE + position * S::LANES),
                        );
                        is_in_row.select(quantized, simd.splat(0.0))
                    },
                );
            }
            let zero = simd.splat(0.0);
            let (mut low, mut high, mut nan_check) =
                ([zero; VALUES_PER_LANE], [zero; VALUES_PER_LANE], [zero; VALUES_PER_LANE]);
            for k_step in chunks().take_while(|_| {
                VALUES_PER_LANE == 4 || self.lhs_quantization == LhsQuantization::PerRowDynamic
            }) {
                for position in 0..VALUES_PER_LANE {
                    let x = load(k_step, position);
                    (low[position], high[position]) = (low[position].min(x), high[position].max(x));
                    nan_check[position] = x.mul_add(zero, nan_check[position]);
                }
            }
            for position in 1..VALUES_PER_LANE {
                (low[0], high[0]) = (low[0].min(low[position]), high[0].max(high[position]));
                nan_check[0] += nan_check[position];
            }
            let (low, high) = (low[0].reduce_min(), high[0].reduce_max());
            // `I16x2` uses as many levels as the `i32` accumulators allow, which is at least 255.
            let level_count =
                (i32::MAX as usize / (256 * VALUES_PER_LANE * self.k_steps).max(1)).min(0x7fff);
            let scale = match (self.lhs_quantization, VALUES_PER_LANE) {
                (LhsQuantization::Static(scale), _) => scale,
                (_, 2) => high.max(-low) / level_count as f32,
                _ => high / 254.0 - low / 254.0,
            };
            let inverse = if scale.abs() >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 };
            let min_quantized = (simd.splat(low) * inverse).round_ties_even()[0] as i32;
            self.pack_quantized::<S, VALUES_PER_LANE>(
                simd,
                scale + nan_check[0].reduce_sum(),
                min_quantized,
                dst,
                #[inline(always)]
                |k_step, position| (load(k_step, position) * inverse).round_ties_even(),
            )
        }
    }

    /// Packs the integers that `quantize(k_step, position)` returns, none of which is below
    /// `min_quantized`.
    ///
    /// # Safety
    /// `dst` is writable for `k_steps` elements.
    #[inline(always)]
    unsafe fn pack_quantized<S: SimdExt, const VALUES_PER_LANE: usize>(
        &self,
        simd: S,
        scale: f32,
        min_quantized: i32,
        dst: *mut f32,
        quantize: impl Fn(usize, usize) -> Vector<S>,
    ) -> RowQuantParams {
        let offset = if VALUES_PER_LANE == 2 {
            0
        } else {
            min_quantized.wrapping_sub(self.weights.min_lhs_value())
        };
        let (bits, mut sum) = (32 / VALUES_PER_LANE as u32, IntVector::<S>::splat(simd, 0));
        for k_step in (0..self.k_steps).step_by(S::LANES) {
            let mut packed = IntVector::<S>::splat(simd, 0);
            for position in 0..VALUES_PER_LANE {
                let quantized: IntVector<S> = quantize(k_step, position).to_int();
                sum += quantized;
                packed |= ((quantized - offset) & ((1 << bits) - 1)) << (position as u32 * bits);
            }
            // SAFETY: `k_steps` is a multiple of `LANES`.
            unsafe { simd.store(dst.add(k_step), packed.bitcast()) };
        }
        RowQuantParams { scale, offset, sum: sum.reduce_sum() }
    }

    /// Quantizes and packs `rows` into the scratch. Each row is gathered one iteration before it is
    /// read, since a load that spans several recent stores defeats store forwarding.
    ///
    /// # Safety
    /// `rows` is in range, and `arena` and `scratch` are as for [`Kernel::run`].
    #[inline(always)]
    unsafe fn pack_lhs_block<S: SimdExt>(
        &self,
        simd: S,
        arena: *const f32,
        group: GroupOffsets,
        rows: Range<usize>,
        scratch: *mut f32,
    ) {
        let (len, mut gathered) = (self.k_steps * self.weights.kind.values_per_lane(), None);
        // SAFETY: the scratch contains a packed block, then a tile of accumulators, then two
        // gathered rows.
        unsafe {
            let buffers = scratch
                .add(self.block_rows * self.lhs_stride + DOT_MR * S::PANEL_VECTORS * S::LANES);
            for row in 0..=rows.len() {
                let previous = gathered;
                if row < rows.len() {
                    let (lhs, buffer) = (
                        arena.add(group.lhs as usize),
                        buffers.add(row % 2 * (len + CACHE_LINE_LEN)),
                    );
                    gathered = Some(self.lhs.gather_row(simd, lhs, rows.start + row, len, buffer));
                }
                let Some(src) = previous else { continue };
                let dst = scratch.add((row - 1) * self.lhs_stride);
                dst.add(self.k_steps).cast::<RowQuantParams>().write(
                    match self.weights.kind.values_per_lane() {
                        4 => self.quantize_lhs_row::<S, 4>(simd, arena, src, dst),
                        _ => self.quantize_lhs_row::<S, 2>(simd, arena, src, dst),
                    },
                );
            }
        }
    }

    /// Converts `MR` x `NR_VECTORS` accumulators to `f32`. `column` is counted over padded panels.
    ///
    /// # Safety
    /// The accumulators are within the tile at `acc`, and `row_params` belongs to their first row.
    #[inline(always)]
    unsafe fn dequantize_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        &self,
        simd: S,
        column: usize,
        row_params: *const RowQuantParams,
        acc: *const f32,
    ) -> [[Vector<S>; NR_VECTORS]; MR] {
        let mut tile = [[simd.splat(0.0); NR_VECTORS]; MR];
        // SAFETY: the column parameters are padded to whole panels.
        unsafe {
            for v in 0..NR_VECTORS {
                for r in 0..MR {
                    tile[r][v] = simd.load(acc.add((r * S::PANEL_VECTORS + v) * S::LANES));
                }
            }
            if self.weights.kind == DotKind::Bf16x2 {
                return tile;
            }
            for v in 0..NR_VECTORS {
                let offset = column + v * S::LANES;
                let ColumnParams { scales, zero_points, sums: column_sums } =
                    &self.weights.column_params;
                let scales = simd.load(scales.as_ptr().add(offset));
                let zero_points: IntVector<S> =
                    simd.load(zero_points.as_ptr().add(offset)).bitcast();
                let column_sums: IntVector<S> =
                    simd.load(column_sums.as_ptr().add(offset)).bitcast();
                for r in 0..MR {
                    let row = row_params.byte_add(r * self.lhs_stride * size_of::<f32>()).read();
                    let sum = tile[r][v].bitcast::<IntVector<S>>() + column_sums * row.offset
                        - zero_points * row.sum;
                    tile[r][v] = sum.to_float::<Vector<S>>() * (scales * row.scale);
                }
            }
        }
        tile
    }

    /// Adds the bias to `tile`, applies the epilogue and stores it.
    ///
    /// # Safety
    /// As for [`OutputWriter::write_tile`].
    #[inline(always)]
    unsafe fn write_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        &self,
        simd: S,
        mut tile: [[Vector<S>; NR_VECTORS]; MR],
        tile_columns: TileColumns,
        row: usize,
        arena: *mut f32,
    ) {
        // SAFETY: the caller upholds the same preconditions.
        unsafe {
            for v in 0..NR_VECTORS {
                let bias =
                    simd.load(self.output.bias.as_ptr().add(tile_columns.column + v * S::LANES));
                for r in 0..MR {
                    tile[r][v] += bias;
                }
            }
            self.output.write_tile(simd, tile, tile_columns, row, arena);
        }
    }
}

impl SimdKernel for QGemmKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        backwards: bool,
    ) {
        let (k_steps, lhs_stride, n) = (self.k_steps, self.lhs_stride, self.weights.shape[2]);
        let (width, DotMicrokernels { single_row, full_tile }) =
            (S::PANEL_VECTORS * S::LANES, self.microkernels);
        let (panels_per_group, mut packed_index) = (n.div_ceil(width), None);
        // SAFETY: a tile of accumulators follows the packed block in the scratch. A full tile may
        // read past the last row but not past the block, and those accumulators are unused.
        unsafe {
            let acc = scratch.add(self.block_rows * lhs_stride);
            let row_params =
                |row: usize| scratch.add(row * lhs_stride + k_steps).cast::<RowQuantParams>();
            for index in 0..tasks.len() {
                let task = if backwards { tasks.end - 1 - index } else { tasks.start + index };
                let (block_and_group, first) =
                    (task / panels_per_group, task % panels_per_group * width);
                let (g, start) = (
                    block_and_group % self.groups.len(),
                    block_and_group / self.groups.len() * self.block_rows,
                );
                let (group, block_row_count) =
                    (self.groups[g], self.block_rows.min(self.m - start));
                if packed_index.replace(block_and_group) != Some(block_and_group) {
                    self.pack_lhs_block(
                        simd,
                        arena,
                        group,
                        start..start + block_row_count,
                        scratch,
                    );
                }
                let (panel, mut row) = (g * panels_per_group + task % panels_per_group, 0);
                let columns = g * n + first..g * n + n.min(first + width);
                let rhs = self.weights.panel_ptr(panel, k_steps, width);
                let next = self.weights.panel_ptr(panel + 1, k_steps, width);
                let bytes = (next.addr() - rhs.addr()) / k_steps.max(1);
                let mut prefetch = PrefetchCursor {
                    address: next.cast::<f32>(),
                    stride: bytes
                        .div_ceil((block_row_count / DOT_MR).max(1))
                        .min(CACHE_LINE_LEN * size_of::<f32>()),
                };
                while row < block_row_count {
                    let (microkernel, rows) = if block_row_count - row <= MAX_SINGLE_ROWS {
                        (single_row, 1)
                    } else {
                        (full_tile, DOT_MR)
                    };
                    let (row_count, out) =
                        (rows.min(block_row_count - row), group.out as usize + first);
                    self.output.prefetch_rows(
                        simd,
                        start + row..start + row + row_count,
                        arena.add(out),
                        width,
                    );
                    let lhs = scratch.add(row * lhs_stride);
                    microkernel(DotOperands { lhs, lhs_stride, k_steps, rhs, acc, prefetch });
                    prefetch.address =
                        prefetch.address.wrapping_byte_add(prefetch.stride * k_steps);
                    if row_count == DOT_MR && columns.len() == width {
                        for v in (0..width).step_by(2 * S::LANES) {
                            let tile_columns = TileColumns {
                                out: out + v,
                                column: columns.start + v,
                                last_lanes: S::LANES,
                            };
                            let tile = self.dequantize_tile::<S, DOT_MR, 2>(
                                simd,
                                panel * width + v,
                                row_params(row),
                                acc.add(v),
                            );
                            self.write_tile(simd, tile, tile_columns, start + row, arena);
                        }
                        row += rows;
                        continue;
                    }
                    for r in 0..row_count {
                        for v in (0..columns.len()).step_by(S::LANES) {
                            let last_lanes = S::LANES.min(columns.len() - v);
                            let tile_columns =
                                TileColumns { out: out + v, column: columns.start + v, last_lanes };
                            let tile = self.dequantize_tile::<S, 1, 1>(
                                simd,
                                panel * width + v,
                                row_params(row + r),
                                acc.add(r * width + v),
                            );
                            self.write_tile(simd, tile, tile_columns, start + row + r, arena);
                        }
                    }
                    row += rows;
                }
            }
        }
    }
}
