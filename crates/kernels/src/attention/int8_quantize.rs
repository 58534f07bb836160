//! Quantization for [int8 attention](super::int8): the layout of the quantized keys and values, and
//! the kernel that writes them.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Attention, KV_BLOCK_LEN};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::reduce::reduce_op::{Max, Sum, reduce_vectors};
use crate::simd::convert::IntVector;
use crate::simd::transpose::load_transposed;
use crate::simd::{SimdExt, Vector, math};
use crate::{Isa, Kernel};

/// The maximum unsigned quantized value, and the maximum sum of the magnitudes of four signed
/// values before rounding. 180 * (180 + 2) is just below 2^15.
pub(super) const MAX_QUANTIZED: f32 = 180.0;
/// The quantized value of a key element that equals the mean.
pub(super) const KEY_ZERO_POINT: i32 = 90;
/// Values of `k` per step of the matmul, which fill two 32-bit elements.
pub(super) const K_STEP: usize = 8;
/// A lower bound on the magnitude that a scale is derived from, which keeps inverse scales finite.
pub(super) const MIN_ABS_MAX: f32 = 1e-30;

/// The arena layout of the quantized keys and values. Each group stores its mean key and then its
/// blocks. A block stores the quantized keys and their scales, one column per key, and then the
/// quantized values and their scales, one column per channel.
#[derive(Clone, Copy)]
pub(super) struct QuantizedKv {
    start: usize,
    /// The head dimensions, rounded up to cache lines.
    padded_qk_dim: usize,
    pub padded_v_dim: usize,
    block_count: usize,
}

impl QuantizedKv {
    pub fn new(attn: &Attention, start: usize) -> Self {
        assert_eq!(attn.kv_segments.len(), 1, "int8 attention requires exactly one KV segment");
        let [padded_qk_dim, padded_v_dim] =
            [attn.qk_head_dim, attn.v_head_dim].map(|len| len.next_multiple_of(CACHE_LINE_LEN));
        Self {
            start,
            padded_qk_dim,
            padded_v_dim,
            block_count: attn.kv_segments[0].len.div_ceil(KV_BLOCK_LEN),
        }
    }

    /// The offset of the values within a block.
    pub fn values_offset(&self) -> usize {
        (self.padded_qk_dim / 4 + 1) * KV_BLOCK_LEN
    }

    /// The arena offset of `group`, which is also the end of the previous group.
    pub fn group_offset(&self, group: usize) -> usize {
        self.start + group * (self.padded_qk_dim + self.block_count * self.block_len())
    }

    fn block_len(&self) -> usize {
        self.values_offset() + (KV_BLOCK_LEN / 4 + 1) * self.padded_v_dim
    }

    #[inline(always)]
    pub fn block_offset(&self, group: usize, key: usize) -> usize {
        self.group_offset(group) + self.padded_qk_dim + key / KV_BLOCK_LEN * self.block_len()
    }

    /// Builds the kernel that quantizes the keys and values, with one task per group.
    pub fn build_quantizer(
        self,
        attention: Attention,
        isa: Isa,
        required_arena_len: usize,
    ) -> Box<dyn Kernel> {
        let requirements = KernelRequirements {
            task_count: attention.group_count(),
            scratch_len: self.padded_qk_dim * CACHE_LINE_LEN,
            required_arena_len,
        };
        KvQuantizer { attention, layout: self }.compile(isa, requirements)
    }
}

/// Quantizes `k_steps * 8` rows as `load_row(i) * inverse_scale + zero_point`, and packs four rows
/// into the bytes of one element. Each step reads its eight rows before it writes, so it works in
/// place.
///
/// # Safety
/// `dst` is writable for two vectors per step, `row_stride` apart.
#[inline(always)]
pub(super) unsafe fn quantize_rows<S: SimdExt>(
    simd: S,
    k_steps: usize,
    load_row: impl Fn(usize) -> Vector<S>,
    inverse_scale: Vector<S>,
    zero_point: i32,
    dst: *mut f32,
    row_stride: usize,
) {
    for k_step in 0..k_steps {
        let mut packed = [IntVector::<S>::splat(simd, 0); 2];
        for row in 0..K_STEP {
            let rounded = load_row(k_step * K_STEP + row)
                .mul_add(inverse_scale, math::ROUNDING_BIAS + zero_point as f32);
            packed[row / 4] |= (rounded.bitcast::<IntVector<S>>() & 0xff) << (row as u32 % 4 * 8);
        }
        for index in 0..2 {
            // SAFETY: the caller guarantees two writable vectors per step.
            unsafe {
                simd.store(dst.add((2 * k_step + index) * row_stride), packed[index].bitcast())
            };
        }
    }
}

/// The per-lane scale that quantizes `k_steps * 8` rows to signed bytes without saturating
/// `dot_i8x8`.
#[inline(always)]
pub(super) fn compute_signed_scale<S: SimdExt>(
    simd: S,
    k_steps: usize,
    load_row: impl Fn(usize) -> Vector<S>,
) -> Vector<S> {
    let mut range = simd.splat(MIN_ABS_MAX);
    for first in (0..k_steps).flat_map(|k_step| [k_step * K_STEP, k_step * K_STEP + 2]) {
        let (mut sum, mut abs_max) = (simd.splat(0.0), simd.splat(0.0));
        for row in [0, 1, 4, 5] {
            let magnitude = load_row(first + row).abs();
            (sum, abs_max) = (sum + magnitude, abs_max.max(magnitude));
        }
        range = math::max::<S>(range, math::clamp_min::<S>(sum, abs_max * (MAX_QUANTIZED / 127.0)));
    }
    range / MAX_QUANTIZED
}

/// Loads a vector of row `row`, or zeros if `row >= row_count`.
///
/// # Safety
/// `src` is readable for a vector in each of `row_count` rows.
#[inline(always)]
pub(super) unsafe fn load_row_or_zero<S: SimdExt>(
    simd: S,
    src: *const f32,
    row_stride: usize,
    row_count: usize,
    row: usize,
) -> Vector<S> {
    // SAFETY: `row` is below `row_count`.
    if row < row_count { unsafe { simd.load(src.add(row * row_stride)) } } else { simd.splat(0.0) }
}

struct KvQuantizer {
    attention: Attention,
    layout: QuantizedKv,
}

impl SimdKernel for KvQuantizer {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let (attn, layout) = (&self.attention, &self.layout);
        let (segment, one) = (&attn.kv_segments[0], simd.splat(1.0));
        for group in tasks {
            // SAFETY: the keys, values and quantized data end within `required_arena_len`, and the
            // scratch is sized for `LANES` transposed keys.
            unsafe {
                // Keys often have a large common component, which would waste quantization range.
                let (keys, mean) = (
                    arena.add(segment.keys.group_offsets[group] as usize),
                    arena.add(layout.group_offset(group)),
                );
                for offset in (0..attn.qk_head_dim).step_by(S::LANES) {
                    let sum = reduce_vectors::<S, Sum>(
                        simd,
                        segment.len,
                        #[inline(always)]
                        |key| simd.load(keys.add(key * segment.keys.row_stride + offset)),
                    );
                    let average = sum / segment.len as f32;
                    simd.store(
                        mean.add(offset),
                        average.is_finite().select(average, simd.splat(0.0)),
                    );
                }
                for key in (0..segment.len).step_by(S::LANES) {
                    for offset in (0..attn.qk_head_dim).step_by(S::LANES) {
                        let transposed = load_transposed(
                            simd,
                            #[inline(always)]
                            |r| {
                                let row = keys
                                    .add((key + r).min(segment.len - 1) * segment.keys.row_stride);
                                simd.load(row.add(offset)) - simd.load(mean.add(offset))
                            },
                        );
                        for row in 0..S::LANES {
                            simd.store(
                                scratch.add((offset + row) * CACHE_LINE_LEN),
                                transposed[row],
                            );
                        }
                    }
                    let abs_max = reduce_vectors::<S, Max>(
                        simd,
                        attn.qk_head_dim,
                        #[inline(always)]
                        |row| simd.load(scratch.add(row * CACHE_LINE_LEN)).abs(),
                    );
                    let scale = math::clamp_min::<S>(abs_max, simd.splat(MIN_ABS_MAX))
                        / KEY_ZERO_POINT as f32;
                    let dst = arena.add(layout.block_offset(group, key) + key % KV_BLOCK_LEN);
                    quantize_rows(
                        simd,
                        attn.qk_head_dim.div_ceil(K_STEP),
                        #[inline(always)]
                        |row| {
                            load_row_or_zero(simd, scratch, CACHE_LINE_LEN, attn.qk_head_dim, row)
                        },
                        one / scale,
                        KEY_ZERO_POINT,
                        dst,
                        KV_BLOCK_LEN,
                    );
                    simd.store(dst.add(layout.values_offset() - KV_BLOCK_LEN), scale);
                }
                for block in attn.kv_blocks(arena, group, 0..segment.len) {
                    let (len, row_stride) = (block.keys.len(), block.strides[1]);
                    for offset in (0..attn.v_head_dim).step_by(S::LANES) {
                        let src = block.starts[1].add(offset);
                        let dst = arena.add(
                            layout.block_offset(group, block.keys.start)
                                + layout.values_offset()
                                + offset,
                        );
                        let scale = compute_signed_scale(
                            simd,
                            KV_BLOCK_LEN / K_STEP,
                            #[inline(always)]
                            |key| load_row_or_zero(simd, src, row_stride, len, key),
                        );
                        quantize_rows(
                            simd,
                            KV_BLOCK_LEN / K_STEP,
                            #[inline(always)]
                            |key| load_row_or_zero(simd, src, row_stride, len, key),
                            one / scale,
                            0,
                            dst,
                            layout.padded_v_dim,
                        );
                        simd.store(dst.add(KV_BLOCK_LEN / 4 * layout.padded_v_dim), scale);
                    }
                }
            }
        }
    }
}
