//! Attention for few query rows, as in autoregressive decoding. Each key and value is read once, in
//! place.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::masks::{INITIAL_MAX, MIN_UNMASKED_SCORE, SKIP_THRESHOLDS};
use super::matmul::Matmul;
use super::{Attention, KV_BLOCK_LEN, KvBlock, intersect_ranges};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::reduce::reduce_op::{Sum, reduce_each_vector};
use crate::simd::{SimdExt, Vector, math};
use crate::{Isa, Kernel};

/// One task per group. The scratch contains a state per row: one block's scores, the running
/// maximum, the running sum, the scaled query and the output accumulators.
struct DecodeKernel {
    attention: Attention,
    /// Offsets within a row's state.
    query_offset: usize,
    acc_offset: usize,
    state_stride: usize,
}

/// Offsets within a row's state: the running maximum, broadcast to all lanes, and the per-lane
/// partial sums of the exponentials.
const MAX_OFFSET: usize = KV_BLOCK_LEN;
const EXP_SUM_OFFSET: usize = KV_BLOCK_LEN + CACHE_LINE_LEN;

pub(super) fn build_kernel(
    attention: Attention,
    isa: Isa,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let query_offset = EXP_SUM_OFFSET + CACHE_LINE_LEN;
    let acc_offset = query_offset + attention.qk_head_dim.next_multiple_of(CACHE_LINE_LEN);
    let state_stride = acc_offset + attention.v_head_dim.next_multiple_of(CACHE_LINE_LEN);
    let requirements = KernelRequirements {
        task_count: attention.group_count(),
        scratch_len: attention.rows_per_group() * state_stride,
        required_arena_len,
    };
    DecodeKernel { attention, query_offset, acc_offset, state_stride }.compile(isa, requirements)
}

impl SimdKernel for DecodeKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let attn = &self.attention;
        for group in tasks {
            let rows = group * attn.rows_per_group()..(group + 1) * attn.rows_per_group();
            let [any_visible, _] = attn.key_range_bounds(&rows);
            let row_states =
                || rows.clone().zip((0..).map(|r| scratch.wrapping_add(r * self.state_stride)));
            // SAFETY: the scratch has a state per row, and all blocks end within
            // `required_arena_len`.
            unsafe {
                for skip_threshold in SKIP_THRESHOLDS {
                    for (row, state) in row_states() {
                        self.init_state(simd, arena.add(attn.query_rows[row] as usize), state);
                    }
                    for block in attn.kv_blocks(arena, group, any_visible.clone()) {
                        let trimmed = attn.trim_masked_keys(
                            simd,
                            arena,
                            rows.clone(),
                            block.keys.clone(),
                            skip_threshold,
                        );
                        let Some((keys, is_biased)) = trimmed else { continue };
                        let block = block.slice(keys);
                        for (row, state) in row_states() {
                            self.update_softmax(simd, arena, &block, row, is_biased, state);
                        }
                        Matmul {
                            rows: rows.len(),
                            k: block.keys.len(),
                            vectors: attn.v_head_dim.div_ceil(S::LANES),
                            lhs: scratch,
                            lhs_strides: [self.state_stride, 1],
                            rhs: block.starts[1],
                            rhs_stride: block.strides[1],
                            out: scratch.add(self.acc_offset),
                            out_stride: self.state_stride,
                            accumulate: true,
                        }
                        .run(simd);
                    }
                    if attn.bias.is_none()
                        || row_states()
                            .all(|(_, state)| *state.add(MAX_OFFSET) > MIN_UNMASKED_SCORE)
                    {
                        break;
                    }
                }
                for (row, state) in row_states() {
                    self.write_output(simd, arena, row, state);
                }
            }
        }
    }
}

impl DecodeKernel {
    /// Resets a row's `state`, and stores its scaled `query` there.
    ///
    /// # Safety
    /// `query` is readable for `qk_head_dim` elements and the over-read padding, and `state` is a
    /// row's state.
    #[inline(always)]
    unsafe fn init_state<S: SimdExt>(&self, simd: S, query: *const f32, state: *mut f32) {
        let (attn, zero) = (&self.attention, simd.splat(0.0));
        // SAFETY: each field of a state is padded to whole vectors.
        unsafe {
            simd.store(state.add(MAX_OFFSET), simd.splat(INITIAL_MAX));
            simd.store(state.add(EXP_SUM_OFFSET), zero);
            for offset in (0..attn.qk_head_dim).step_by(S::LANES) {
                let elements = simd
                    .mask_first(attn.qk_head_dim - offset)
                    .select(simd.load(query.add(offset)), zero);
                simd.store(state.add(self.query_offset + offset), elements * attn.scale);
            }
            for offset in (0..attn.v_head_dim).step_by(S::LANES) {
                simd.store(state.add(self.acc_offset + offset), zero);
            }
        }
    }

    /// Returns the dot products of the zero-padded `query` with the first `min(count, LANES)` keys,
    /// one per lane.
    ///
    /// # Safety
    /// `query` and the keys are readable, rounded up to whole vectors.
    #[inline(always)]
    unsafe fn compute_dots<S: SimdExt>(
        &self,
        simd: S,
        query: *const f32,
        keys: *const f32,
        stride: usize,
        count: usize,
    ) -> Vector<S> {
        let (qk_head_dim, zero) = (self.attention.qk_head_dim, simd.splat(0.0));
        let (full_len, mut acc) = (qk_head_dim - qk_head_dim % S::LANES, [zero; CACHE_LINE_LEN]);
        // SAFETY: lanes past the last key repeat it, and each vector starts within its key.
        unsafe {
            for lane in 0..S::LANES {
                if full_len < qk_head_dim {
                    let elements = simd.load(keys.add(lane.min(count - 1) * stride + full_len));
                    let elements = simd.mask_first(qk_head_dim - full_len).select(elements, zero);
                    acc[lane] = elements * simd.load(query.add(full_len));
                }
            }
            let mut offset = 0;
            while offset < full_len {
                let query_vector = simd.load(query.add(offset));
                for lane in 0..S::LANES {
                    let elements = simd.load(keys.add(lane.min(count - 1) * stride + offset));
                    acc[lane] = elements.mul_add(query_vector, acc[lane]);
                }
                offset += S::LANES;
            }
        }
        reduce_each_vector::<S, Sum>(acc)
    }

    /// One online softmax step: stores the weights of `row` for `block` in `state`, and rescales
    /// the accumulators to the new maximum.
    ///
    /// # Safety
    /// `block` belongs to the group of `row`, and `state` is that row's state.
    #[inline(always)]
    unsafe fn update_softmax<S: SimdExt>(
        &self,
        simd: S,
        arena: *const f32,
        block: &KvBlock,
        row: usize,
        is_biased: bool,
        state: *mut f32,
    ) {
        let (attn, count, first) = (&self.attention, block.keys.len(), block.keys.start);
        let visible = intersect_ranges(attn.row_visible_keys(row), &block.keys);
        // SAFETY: a state is sized for a block's scores, and each bias vector starts within its
        // row.
        unsafe {
            let previous_max = simd.load(state.add(MAX_OFFSET));
            let mut maxima = previous_max;
            for offset in (0..count).step_by(S::LANES) {
                let stride = block.strides[0];
                let keys = block.starts[0].wrapping_add(offset * stride);
                let dots = self.compute_dots(
                    simd,
                    state.add(self.query_offset),
                    keys,
                    stride,
                    count - offset,
                );
                let mut scores = attn.apply_softcap(simd, dots);
                if is_biased {
                    scores = attn.add_bias::<S>(
                        scores,
                        simd.load(attn.bias_row_ptr(arena, row).add(first + offset)),
                    );
                }
                let is_visible = simd.mask_first(visible.end.saturating_sub(first + offset))
                    & !simd.mask_first(visible.start.saturating_sub(first + offset));
                scores = is_visible.select(scores, simd.splat(f32::NEG_INFINITY));
                maxima = math::clamp_min::<S>(scores, maxima);
                simd.store(state.add(offset), scores);
            }
            let max = simd.splat(maxima.reduce_max());
            let correction = math::exp_nonpositive(simd, previous_max - max);
            let mut exp_sum = simd.load(state.add(EXP_SUM_OFFSET)) * correction;
            for offset in (0..count).step_by(S::LANES) {
                let weights = math::exp_nonpositive(simd, simd.load(state.add(offset)) - max);
                simd.store(state.add(offset), weights);
                exp_sum += weights;
            }
            simd.store(state.add(MAX_OFFSET), max);
            simd.store(state.add(EXP_SUM_OFFSET), exp_sum);
            for offset in (self.acc_offset..self.acc_offset + attn.v_head_dim).step_by(S::LANES) {
                simd.store(state.add(offset), simd.load(state.add(offset)) * correction);
            }
        }
    }

    /// Normalizes and stores the output of `row`, and its log-sum-exp if requested.
    ///
    /// # Safety
    /// `state` is the state of `row`.
    #[inline(always)]
    unsafe fn write_output<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        row: usize,
        state: *mut f32,
    ) {
        let attn = &self.attention;
        // SAFETY: the row's outputs end within `required_arena_len`.
        unsafe {
            let exp_sum = simd.splat(simd.load(state.add(EXP_SUM_OFFSET)).reduce_sum());
            let (is_zero, inverse_sum) = (attn.is_zeroed(simd, exp_sum), simd.splat(1.0) / exp_sum);
            simd.fill_with(
                arena.wrapping_add(attn.out_rows[row] as usize),
                attn.v_head_dim,
                #[inline(always)]
                |offset| {
                    is_zero.select(
                        simd.splat(0.0),
                        simd.load(state.add(self.acc_offset + offset)) * inverse_sum,
                    )
                },
            );
            if let Some(offsets) = &attn.log_sum_exp_offsets {
                *arena.add(offsets[row] as usize) =
                    *state.add(MAX_OFFSET) + math::log(simd, exp_sum)[0];
            }
        }
    }
}
