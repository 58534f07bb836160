//! Score processing that all attention kernels share: skipping masked keys, softcap, bias and
//! zeroed rows.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{Attention, ZeroedRows};
use crate::simd::{Mask, SimdExt, Vector, math};

/// The first pass skips keys whose bias is at most the first threshold. That is exact unless a row
/// ends with no score above [`MIN_UNMASKED_SCORE`]. A second pass then skips only minus infinity.
pub(super) const SKIP_THRESHOLDS: [f32; 2] = [-1e8, f32::NEG_INFINITY];
pub(super) const MIN_UNMASKED_SCORE: f32 = SKIP_THRESHOLDS[0] / 2.0;

/// The initial running maximum. Unlike minus infinity, subtracting it does not produce NaN.
pub(super) const INITIAL_MAX: f32 = f32::MIN;

impl Attention {
    /// The address of the biases of `row`.
    #[inline(always)]
    pub(super) fn bias_row_ptr(&self, arena: *const f32, row: usize) -> *const f32 {
        match &self.bias {
            Some(bias) => bias.source.base_ptr(arena).wrapping_add(bias.row_offsets[row] as usize),
            None => arena,
        }
    }

    /// Trims `keys` to the first and last key for which any of `rows` has a bias above
    /// `skip_threshold`. Returns that range and whether any bias in it is nonzero, or `None` if it
    /// is empty. `keys` is at most one block.
    ///
    /// # Safety
    /// `arena` is valid for `required_arena_len` and the over-read padding.
    #[inline(always)]
    pub(super) unsafe fn trim_masked_keys<S: SimdExt>(
        &self,
        simd: S,
        arena: *const f32,
        rows: Range<usize>,
        keys: Range<usize>,
        skip_threshold: f32,
    ) -> Option<(Range<usize>, bool)> {
        if keys.is_empty() || self.bias.is_none() {
            return (!keys.is_empty()).then_some((keys, false));
        }
        let (mut visible_bits, mut nonzero_bits, mut previous_row) = (0u64, 0u64, std::ptr::null());
        for row in rows {
            let biases = self.bias_row_ptr(arena, row);
            if std::mem::replace(&mut previous_row, biases) == biases {
                continue;
            }
            for offset in (0..keys.len()).step_by(S::LANES) {
                // SAFETY: the vector starts within the row.
                let bias = unsafe { simd.load(biases.add(keys.start + offset)) };
                visible_bits |= (!bias.simd_le(skip_threshold)).to_bitmask() << offset;
                nonzero_bits |= (!bias.simd_eq(0.0)).to_bitmask() << offset;
            }
        }
        let low_bits = |end: usize| u64::MAX >> (u64::BITS as usize - end);
        let visible_bits = visible_bits & low_bits(keys.len());
        let (start, end) =
            (visible_bits.trailing_zeros() as usize, visible_bits.checked_ilog2()? as usize + 1);
        Some((keys.start + start..keys.start + end, (nonzero_bits & low_bits(end)) >> start != 0))
    }

    #[inline(always)]
    pub(super) fn apply_softcap<S: SimdExt>(&self, simd: S, scores: Vector<S>) -> Vector<S> {
        match self.softcap {
            Some(cap) => math::tanh(simd, scores * cap.recip()) * cap,
            None => scores,
        }
    }

    #[inline(always)]
    pub(super) fn add_bias<S: SimdExt>(&self, scores: Vector<S>, bias: Vector<S>) -> Vector<S> {
        bias.simd_le(self.mask_threshold).select(bias, scores + bias)
    }

    /// The mask of the rows whose output is zero, given the sums of their softmax weights.
    #[inline(always)]
    pub(super) fn is_zeroed<S: SimdExt>(&self, simd: S, exp_sums: Vector<S>) -> Mask<S> {
        match self.zeroed_rows {
            ZeroedRows::Never => simd.mask_first(0),
            ZeroedRows::FullyMasked => exp_sums.simd_eq(0.0),
            ZeroedRows::NonFinite => !exp_sums.simd_gt(0.0),
        }
    }
}
