//! Attention whose two matmuls use int8 arithmetic.
//!
//! Keys and softmax weights are quantized to unsigned bytes, and queries and values to signed
//! bytes. The signed scales are chosen so that no four products that AVX2 adds in 16 bits saturate.
//! The integer sums are therefore exact, and identical on every instruction set.

use fearless_simd::prelude::*;

use super::backend::{MatmulBackend, TileContext};
use super::int8_quantize::{
    K_STEP, KEY_ZERO_POINT, MAX_QUANTIZED, MIN_ABS_MAX, QuantizedKv, compute_signed_scale,
    load_row_or_zero, quantize_rows,
};
use super::panel::Panel;
use super::{Attention, KV_BLOCK_LEN};
use crate::reduce::reduce_op::{FastMax, Sum, reduce_vectors};
use crate::simd::convert::IntVector;
use crate::simd::{SimdExt, Vector, math};

/// An int8 matmul whose output is two vectors wide. It may write `rows` rounded up to 8.
struct Int8Matmul<S: SimdExt> {
    rows: usize,
    k_steps: usize,
    /// One row per four values of `k`, with one element per output row.
    lhs: *const f32,
    lhs_stride: usize,
    row_scales: *const f32,
    rhs: *const f32,
    rhs_stride: usize,
    lane_scales: [Vector<S>; 2],
    initial_acc: [IntVector<S>; 2],
    out: *mut f32,
    out_stride: usize,
}

impl<S: SimdExt> Int8Matmul<S> {
    /// Writes the dequantized accumulators plus `base(address, v)`, where `address` is the
    /// destination and `v` the vector's index in its row.
    ///
    /// # Safety
    /// `lhs`, `rhs` and `row_scales` are readable, and `out` is writable.
    #[inline(always)]
    unsafe fn run<const IS_LHS_SIGNED: bool>(
        &self,
        simd: S,
        base: impl Fn(*const f32, usize) -> Vector<S>,
    ) {
        let mr = if S::MAX_MR[1] >= 8 { 8 } else { 4 };
        for row in (0..self.rows).step_by(mr) {
            let mut acc = [self.initial_acc; 8];
            let (mut lhs, mut rhs) = (self.lhs.wrapping_add(row), self.rhs);
            // SAFETY: every access is within this tile's part of an operand.
            unsafe {
                for _ in 0..self.k_steps {
                    for r in 0..mr {
                        let [a, b] = [lhs.add(r), lhs.add(self.lhs_stride + r)];
                        let lhs_values = [simd.splat(*a).bitcast(), simd.splat(*b).bitcast()];
                        for v in 0..2 {
                            let [a, b] =
                                [rhs.add(v * S::LANES), rhs.add(self.rhs_stride + v * S::LANES)];
                            let rhs_values = [simd.load(a).bitcast(), simd.load(b).bitcast()];
                            acc[r][v] = match IS_LHS_SIGNED {
                                true => simd.dot_i8x8(acc[r][v], rhs_values, lhs_values),
                                false => simd.dot_i8x8(acc[r][v], lhs_values, rhs_values),
                            };
                        }
                    }
                    lhs = lhs.wrapping_add(2 * self.lhs_stride);
                    rhs = rhs.wrapping_add(2 * self.rhs_stride);
                }
                for r in 0..mr {
                    let scale = simd.splat(*self.row_scales.add(row + r));
                    for v in 0..2 {
                        let dst = self.out.add((row + r) * self.out_stride + v * S::LANES);
                        let sum = acc[r][v].to_float::<Vector<S>>() * self.lane_scales[v];
                        simd.store(dst, sum.mul_add(scale, base(dst, v)));
                    }
                }
            }
        }
    }
}

/// `prepare_queries` quantizes a panel's queries in place and appends three rows: their scales, the
/// correction for the keys' zero point, and their dot products with the mean key.
impl MatmulBackend for QuantizedKv {
    const PANEL_VECTORS: usize = 2;
    const READS_IN_PLACE: bool = false;

    #[inline(always)]
    unsafe fn prepare_queries<S: SimdExt>(
        &self,
        simd: S,
        attn: &Attention,
        arena: *const f32,
        panel: &Panel,
        queries: *mut f32,
    ) {
        let (k_steps, row_stride) = (attn.qk_head_dim.div_ceil(K_STEP), panel.row_stride);
        for lane in panel.vector_offsets::<S>() {
            // SAFETY: the matrix is padded to a multiple of 16 rows, which covers the three
            // appended rows.
            unsafe {
                let (rows, mean) = (queries.add(lane), arena.add(self.group_offset(panel.group)));
                let mean_dot = reduce_vectors::<S, Sum>(
                    simd,
                    attn.qk_head_dim,
                    #[inline(always)]
                    |row| simd.load(rows.add(row * row_stride)) * *mean.add(row),
                );
                let scale = compute_signed_scale(
                    simd,
                    k_steps,
                    #[inline(always)]
                    |row| load_row_or_zero(simd, rows, row_stride, attn.qk_head_dim, row),
                );
                quantize_rows(
                    simd,
                    k_steps,
                    #[inline(always)]
                    |row| load_row_or_zero(simd, rows, row_stride, attn.qk_head_dim, row),
                    simd.splat(1.0) / scale,
                    0,
                    rows,
                    row_stride,
                );
                let mut zero_point_sum = IntVector::<S>::splat(simd, 0);
                for row in 0..2 * k_steps {
                    let zero_points = IntVector::<S>::splat(simd, KEY_ZERO_POINT * 0x0101_0101);
                    zero_point_sum = simd.dot_i8x4(
                        zero_point_sum,
                        zero_points,
                        simd.load(rows.add(row * row_stride)).bitcast(),
                    );
                }
                for (index, parameter) in
                    [scale, (-zero_point_sum).bitcast(), mean_dot].into_iter().enumerate()
                {
                    simd.store(rows.add((2 * k_steps + index) * row_stride), parameter);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn compute_scores<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        queries: *const f32,
    ) {
        let TileContext { attention, arena, panel, block, scores } = *context;
        let (k_steps, row_stride) = (attention.qk_head_dim.div_ceil(K_STEP), panel.row_stride);
        for lane in panel.vector_offsets::<S>().step_by(2) {
            // SAFETY: reads past the last key stay within the block, and their scores go to
            // padding.
            unsafe {
                let keys = arena.add(
                    self.block_offset(panel.group, block.keys.start)
                        + block.keys.start % KV_BLOCK_LEN,
                );
                let mut query_params = [[simd.splat(0.0); 2]; 3];
                for index in 0..6 {
                    let row = queries.add((2 * k_steps + index / 2) * row_stride + lane);
                    query_params[index / 2][index % 2] = simd.load(row.add(index % 2 * S::LANES));
                }
                Int8Matmul::<S> {
                    rows: block.keys.len(),
                    k_steps,
                    lhs: keys,
                    lhs_stride: KV_BLOCK_LEN,
                    row_scales: keys.add(self.values_offset() - KV_BLOCK_LEN),
                    rhs: queries.add(lane),
                    rhs_stride: row_stride,
                    lane_scales: query_params[0],
                    initial_acc: [query_params[1][0].bitcast(), query_params[1][1].bitcast()],
                    out: scores.add(lane),
                    out_stride: row_stride,
                }
                .run::<false>(
                    simd,
                    #[inline(always)]
                    |_, v| query_params[2][v],
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate_values<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        acc: *mut f32,
    ) {
        let TileContext { attention, arena, panel, block, scores } = *context;
        let (first, len, row_stride) =
            (block.keys.start % KV_BLOCK_LEN, block.keys.len(), 2 * S::LANES);
        let (skipped, mut scales) = (first % K_STEP, [simd.splat(0.0); 2]);
        let k_steps = (skipped + len).div_ceil(K_STEP);
        // SAFETY: the scores are sized for a whole block, and `acc` is padded.
        unsafe {
            if skipped > 0 {
                scores.copy_to(scores.add(skipped * row_stride), len * row_stride);
                scores.write_bytes(0, skipped * row_stride);
            }
            scores
                .add((skipped + len) * row_stride)
                .write_bytes(0, (k_steps * K_STEP - skipped - len) * row_stride);
            for v in 0..2 {
                let rows = scores.add(v * S::LANES);
                let abs_max = reduce_vectors::<S, FastMax>(
                    simd,
                    k_steps * K_STEP,
                    #[inline(always)]
                    |key| simd.load(rows.add(key * row_stride)),
                );
                scales[v] = math::clamp_min::<S>(abs_max, simd.splat(MIN_ABS_MAX)) / MAX_QUANTIZED;
                quantize_rows(
                    simd,
                    k_steps,
                    #[inline(always)]
                    |key| simd.load(rows.add(key * row_stride)),
                    simd.splat(1.0) / scales[v],
                    0,
                    rows,
                    row_stride,
                );
            }
            let values =
                arena.add(self.block_offset(panel.group, block.keys.start) + self.values_offset());
            Int8Matmul::<S> {
                rows: attention.v_head_dim,
                k_steps,
                lhs: values.add(first / K_STEP * 2 * self.padded_v_dim),
                lhs_stride: self.padded_v_dim,
                row_scales: values.add(KV_BLOCK_LEN / 4 * self.padded_v_dim),
                rhs: scores,
                rhs_stride: row_stride,
                lane_scales: scales,
                initial_acc: [IntVector::<S>::splat(simd, 0); 2],
                out: acc,
                out_stride: row_stride,
            }
            .run::<true>(
                simd,
                #[inline(always)]
                |dst, _| simd.load(dst),
            );
        }
    }
}
