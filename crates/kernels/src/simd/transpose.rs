//! In-register transposition of a `LANES` x `LANES` block.

use fearless_simd::prelude::*;

use super::{SimdExt, Vector};
use crate::aligned_buffer::CACHE_LINE_LEN;

/// Transposes the first `LANES` vectors of `block`.
#[inline(always)]
pub(crate) fn transpose_block<S: SimdExt>(
    mut block: [Vector<S>; CACHE_LINE_LEN],
) -> [Vector<S>; CACHE_LINE_LEN] {
    if let Some(transposed) = S::try_transpose(block) {
        return transposed;
    }
    block = interleave_rows::<S>(interleave_rows::<S>(block));
    if S::LANES >= 8 {
        block = interleave_rows::<S>(block);
    }
    if S::LANES >= 16 {
        block = interleave_rows::<S>(block);
    }
    block
}

/// Returns the transpose of the block whose row `r` is `load_row(r)`.
#[inline(always)]
pub(crate) fn load_transposed<S: SimdExt>(
    simd: S,
    load_row: impl Fn(usize) -> Vector<S>,
) -> [Vector<S>; CACHE_LINE_LEN] {
    let mut block = [simd.splat(0.0); CACHE_LINE_LEN];
    for lane in 0..S::LANES {
        block[lane] = load_row(lane);
    }
    transpose_block::<S>(block)
}

/// One perfect shuffle of the block's elements. `log2(LANES)` of them transpose it.
#[inline(always)]
fn interleave_rows<S: SimdExt>(block: [Vector<S>; CACHE_LINE_LEN]) -> [Vector<S>; CACHE_LINE_LEN] {
    let mut interleaved = block;
    for row in 0..S::LANES / 2 {
        (interleaved[2 * row], interleaved[2 * row + 1]) =
            block[row].interleave(block[row + S::LANES / 2]);
    }
    interleaved
}
