//! int4 GEMV in integer arithmetic, with the accuracy of `f32`.
//!
//! Each block of an lhs row is quantized to 24 bits, which matches the rounding error of its
//! largest element, and split into three int8 limbs. Multiplying the limbs by the weights costs a
//! third of the `f32` FMAs.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::epilogue::OutputWriter;
use super::pack::lhs::LhsRows;
use super::pack::rhs_f32::panel_vectors;
use super::pack::rhs_int4::{PackedInt4, VALUES_PER_U32};
use super::pack::rhs_weight_only::MAX_PANEL_VECTORS;
use super::{Gemm, GroupOffsets};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::convert::IntVector;
use crate::simd::{SimdExt, Vector};
use crate::{Isa, Kernel};

/// From this many rows, dequantizing a panel once is cheaper than multiplying the limbs of each
/// row.
pub(crate) const MIN_GEMM_ROWS: usize = 8;
const LIMB_COUNT: usize = 3;
/// The quantized value of a block's largest magnitude. Three signed limbs represent slightly more.
const MAX_QUANTIZED: f32 = (127 << 16) as f32;
/// A lower bound on a block's magnitude, which keeps its scale a normal number.
const MIN_ABS_MAX: f32 = 1e-30;
/// In elements. Streaming from memory on a Zen 5 needed the full 4 KiB.
const PREFETCH_DISTANCE: usize = 1024;

/// One task per panel and group. The scratch contains a packed row for each lhs row, and one
/// gathered row.
struct Int4GemvKernel {
    weights: Arc<PackedInt4>,
    lhs: LhsRows,
    m: usize,
    /// `k` rounded up to whole blocks.
    padded_k: usize,
    /// Elements per limb of a packed row. The scale and the sum of each block follow the limbs.
    limb_stride: usize,
    packed_row_stride: usize,
    groups: Vec<GroupOffsets>,
    output: OutputWriter,
}

pub(crate) fn build_kernel(isa: Isa, mut gemm: Gemm, weights: Arc<PackedInt4>) -> Box<dyn Kernel> {
    let (required_arena_len, m, lhs) =
        (gemm.required_arena_len(), gemm.out_rows.len(), LhsRows::new(&mut gemm));
    let Gemm { n, groups, out_rows, epilogue, .. } = gemm;
    let padded_k = weights.block_count() * weights.block_len;
    let limb_stride = (padded_k + CACHE_LINE_LEN) / size_of::<f32>();
    let packed_row_stride =
        (LIMB_COUNT * limb_stride + 2 * weights.block_count()).next_multiple_of(CACHE_LINE_LEN);
    let task_count = groups.len() * n.div_ceil(panel_vectors(isa) * isa.lanes());
    let output = OutputWriter::new(epilogue, out_rows, groups.len() * n);
    let requirements = KernelRequirements {
        task_count,
        scratch_len: m * packed_row_stride + padded_k + CACHE_LINE_LEN,
        required_arena_len,
    };
    Int4GemvKernel { weights, lhs, m, padded_k, limb_stride, packed_row_stride, groups, output }
        .compile(isa, requirements)
}

impl Int4GemvKernel {
    /// Quantizes the lhs row `src` into limbs and block parameters.
    ///
    /// # Safety
    /// `src` is a gathered row of `padded_k` elements, and `packed_row` is writable for
    /// `packed_row_stride`.
    #[inline(always)]
    unsafe fn quantize_lhs_row<S: SimdExt>(&self, simd: S, src: *const f32, packed_row: *mut f32) {
        /// Adding this makes each byte equal to its signed limb plus 128.
        const LIMB_BIAS: i32 = 0x80_8080;
        let (block_len, zero) = (self.weights.block_len, simd.splat(0.0));
        for (index, start) in (0..self.padded_k).step_by(block_len).enumerate() {
            // SAFETY: every vector starts within the row, and each limb has one vector of padding.
            unsafe {
                let (mut abs_maxima, mut sums) = (zero, zero);
                for offset in (0..block_len).step_by(S::LANES) {
                    let values = simd
                        .mask_first(block_len - offset)
                        .select(simd.load(src.add(start + offset)), zero);
                    (abs_maxima, sums) = (abs_maxima.max(values.abs()), sums + values);
                }
                let abs_max = abs_maxima.reduce_max().max(MIN_ABS_MAX);
                let block_params = packed_row.add(LIMB_COUNT * self.limb_stride + 2 * index);
                // An infinity or a NaN propagates to the output through the sum.
                (*block_params, *block_params.add(1)) =
                    (abs_max / MAX_QUANTIZED, sums.reduce_sum());
                for offset in (start..start + block_len).step_by(S::LANES) {
                    let quantized =
                        (simd.load(src.add(offset)) * (MAX_QUANTIZED / abs_max)).round_ties_even();
                    let limbs = (quantized.to_int::<IntVector<S>>() + LIMB_BIAS) ^ LIMB_BIAS;
                    for limb in 0..LIMB_COUNT {
                        let dst = packed_row.add(limb * self.limb_stride).cast::<u8>().add(offset);
                        simd.store_low_bytes(dst, limbs >> (8 * limb as u32));
                    }
                }
            }
        }
    }

    /// Multiplies `packed_row` by panel number `panel`, and stores the sums to `dst`.
    ///
    /// # Safety
    /// `panel` is in range, `packed_row` is initialized, and `dst` is writable for one row of the
    /// panel.
    #[inline(always)]
    unsafe fn compute_panel_row<S: SimdExt, const NR_VECTORS: usize>(
        &self,
        simd: S,
        panel: usize,
        packed_row: *const f32,
        dst: *mut f32,
    ) {
        let (weights, width) = (&*self.weights, NR_VECTORS * S::LANES);
        let (mut block, mut limbs) = (weights.panel_ptr::<S>(panel), packed_row.cast::<i32>());
        let mut totals = [simd.splat(0.0); NR_VECTORS];
        // SAFETY: the panel and the packed row have the same number of blocks.
        unsafe {
            for index in 0..weights.block_count() {
                let mut acc = [[IntVector::<S>::splat(simd, 0); LIMB_COUNT]; NR_VECTORS];
                for k_step in 0..weights.block_len / VALUES_PER_U32 {
                    for v in 0..NR_VECTORS {
                        let src = block.add(k_step * width + v * S::LANES);
                        simd.prefetch_l1(src.wrapping_add(PREFETCH_DISTANCE));
                        let packed: IntVector<S> = simd.load(src).bitcast();
                        let qdata = [packed & 0x0f0f_0f0f, (packed >> 4) & 0x0f0f_0f0f];
                        for limb in 0..LIMB_COUNT {
                            let limb_ptr = limbs.add(limb * self.limb_stride);
                            let bytes = [
                                IntVector::<S>::splat(simd, *limb_ptr),
                                IntVector::<S>::splat(simd, *limb_ptr.add(1)),
                            ];
                            acc[v][limb] = simd.dot_i8x8(acc[v][limb], qdata, bytes);
                        }
                    }
                    limbs = limbs.add(VALUES_PER_U32 / size_of::<i32>());
                }
                let block_params = packed_row.add(LIMB_COUNT * self.limb_stride + 2 * index);
                let (lhs_scale, lhs_sum) = (*block_params, *block_params.add(1));
                let end = block.add(weights.rows_per_block() * width);
                let mut prefetch_ptr = block.add(weights.block_len / VALUES_PER_U32 * width);
                while prefetch_ptr < end {
                    simd.prefetch_l1(prefetch_ptr.wrapping_add(PREFETCH_DISTANCE));
                    prefetch_ptr = prefetch_ptr.add(CACHE_LINE_LEN);
                }
                for v in 0..NR_VECTORS {
                    let [scale, zero_point] =
                        weights.load_quant_params(simd, block.add(v * S::LANES));
                    let mut dot: Vector<S> = acc[v][LIMB_COUNT - 1].to_float();
                    for limb in (0..LIMB_COUNT - 1).rev() {
                        dot = dot.mul_add(256.0, acc[v][limb].to_float::<Vector<S>>());
                    }
                    totals[v] =
                        dot.mul_add(lhs_scale, zero_point * -lhs_sum).mul_add(scale, totals[v]);
                }
                block = end;
            }
            for v in 0..NR_VECTORS {
                simd.store(dst.add(v * S::LANES), totals[v]);
            }
        }
    }
}

impl SimdKernel for Int4GemvKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let (n, width, mut quantized_group) =
            (self.weights.shape[2], S::PANEL_VECTORS * S::LANES, None);
        let (panels_per_group, mut totals) =
            (n.div_ceil(width), [simd.splat(0.0); MAX_PANEL_VECTORS]);
        let totals = totals.as_mut_ptr().cast::<f32>();
        for panel in tasks {
            let (g, first) = (panel / panels_per_group, panel % panels_per_group * width);
            let (group, columns) = (self.groups[g], g * n + first..g * n + n.min(first + width));
            // SAFETY: the scratch is sized for `m` packed rows and a gathered row, and all rows end
            // within `required_arena_len`.
            unsafe {
                let packed_row = |row: usize| scratch.add(row * self.packed_row_stride);
                if quantized_group.replace(g) != Some(g) {
                    for row in 0..self.m {
                        let lhs = arena.add(group.lhs as usize);
                        let src =
                            self.lhs.gather_row(simd, lhs, row, self.padded_k, packed_row(self.m));
                        self.quantize_lhs_row(simd, src, packed_row(row));
                    }
                }
                for row in 0..self.m {
                    match const { S::PANEL_VECTORS } {
                        2 => self.compute_panel_row::<S, 2>(simd, panel, packed_row(row), totals),
                        _ => self.compute_panel_row::<S, 4>(simd, panel, packed_row(row), totals),
                    }
                    let out = group.out as usize + first;
                    self.output.write_row(simd, totals, out, columns.clone(), row, arena);
                }
            }
        }
    }
}
