//! Sum, maximum and minimum reductions over sequences of vectors and over rows.

use std::mem::MaybeUninit;
use std::ops::Range;

use fearless_simd::prelude::*;

use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::L1_BLOCK_LEN;
use crate::simd::{SimdExt, Vector, math};

/// Independent accumulators, which hide the latency of an addition.
const ACCUMULATOR_COUNT: usize = 4;
/// Vectors that are reduced sequentially. Blocks are then combined pairwise, so the error of a sum
/// grows with the logarithm of its length.
const BLOCK_LEN: usize = 64;
/// Rows of up to this many vectors use one accumulator each, since adjacent rows hide the latency.
const MAX_SHORT_ROW_VECTORS: usize = 8;

/// An associative and commutative binary operation.
pub(crate) trait ReduceOp: Send + Sync + 'static {
    const IDENTITY: f32;

    fn combine<S: SimdExt>(a: Vector<S>, b: Vector<S>) -> Vector<S>;

    /// Horizontal reduction of all lanes.
    fn reduce_lanes<S: SimdExt>(lanes: Vector<S>) -> f32;
}

macro_rules! define_reduce_ops {
    ($($(#[$doc:meta])* $name:ident: $identity:expr, $combine:expr, $reduce_lanes:expr;)*) => {$(
        $(#[$doc])*
        pub(crate) struct $name;

        impl ReduceOp for $name {
            const IDENTITY: f32 = $identity;

            #[inline(always)]
            fn combine<S: SimdExt>(a: Vector<S>, b: Vector<S>) -> Vector<S> {
                $combine(a, b)
            }

            #[inline(always)]
            fn reduce_lanes<S: SimdExt>(lanes: Vector<S>) -> f32 {
                $reduce_lanes(lanes)
            }
        }
    )*};
}

define_reduce_ops! {
    Sum: 0.0, std::ops::Add::add, SimdBase::reduce_sum;
    Max: f32::NEG_INFINITY, math::max::<S>, reduce_lanes_pairwise::<S, Self>;
    Min: f32::INFINITY, math::min::<S>, reduce_lanes_pairwise::<S, Self>;
    /// A faster [`Max`], whose result is unspecified if an input is NaN.
    FastMax: f32::NEG_INFINITY, math::clamp_min::<S>, SimdBase::reduce_max;
}

#[inline(always)]
fn reduce_lanes_pairwise<S: SimdExt, F: ReduceOp>(mut lanes: Vector<S>) -> f32 {
    for _ in 0..S::LANES.ilog2() {
        lanes = combine_adjacent_lanes::<S, F>(lanes, lanes);
    }
    lanes[0]
}

/// Reduces `load_vector(0)` to `load_vector(count - 1)` lane by lane. Each index is loaded once.
#[inline(always)]
pub(crate) fn reduce_vectors<S: SimdExt, F: ReduceOp>(
    simd: S,
    count: usize,
    load_vector: impl Fn(usize) -> Vector<S>,
) -> Vector<S> {
    let identity = simd.splat(F::IDENTITY);
    let (mut total, unrolled_count) = (identity, count - count % ACCUMULATOR_COUNT);
    if unrolled_count > 0 {
        // Pairwise summation: `pending` has one partial result per set bit of the block index.
        let mut pending = [const { MaybeUninit::uninit() }; usize::BITS as usize];
        let (mut depth, block_count) = (0, unrolled_count.div_ceil(BLOCK_LEN));
        for block in 0..block_count {
            let mut acc = [identity; ACCUMULATOR_COUNT];
            let (mut index, end) = (block * BLOCK_LEN, unrolled_count.min((block + 1) * BLOCK_LEN));
            while index < end {
                for i in 0..ACCUMULATOR_COUNT {
                    acc[i] = F::combine::<S>(acc[i], load_vector(index + i));
                }
                index += ACCUMULATOR_COUNT;
            }
            let [a, b, c, d] = acc;
            total = F::combine::<S>(F::combine::<S>(a, b), F::combine::<S>(c, d));
            for _ in
                0..if block + 1 == block_count { depth } else { block.trailing_ones() as usize }
            {
                depth -= 1;
                // SAFETY: every entry below `depth` is initialized.
                total = F::combine::<S>(total, unsafe { pending[depth].assume_init() });
            }
            pending[depth].write(total);
            depth += 1;
        }
    }
    for i in 0..ACCUMULATOR_COUNT - 1 {
        if unrolled_count + i < count {
            total = F::combine::<S>(total, load_vector(unrolled_count + i));
        }
    }
    total
}

/// Reduces each of `row_count` rows of `n` elements, where `row_count` is in `1..=LANES`. Lane `r`
/// of the result belongs to row `r`.
///
/// `load_vector(r, j)` returns the elements of row `r` from column `j`, and is called once for each
/// multiple of `LANES` below `n`. Lanes past `n` are ignored.
#[inline(always)]
pub(crate) fn reduce_rows<S: SimdExt, F: ReduceOp>(
    simd: S,
    row_count: usize,
    n: usize,
    load_vector: impl Fn(usize, usize) -> Vector<S>,
) -> Vector<S> {
    let (identity, full_vectors, remainder) = (simd.splat(F::IDENTITY), n / S::LANES, n % S::LANES);
    let remainder_mask = simd.mask_first(remainder);
    let (mut totals, mut total) = ([identity; CACHE_LINE_LEN], identity);
    let row_count = row_count.min(S::LANES);
    if remainder > 0 {
        for row in 0..row_count {
            total = remainder_mask.select(load_vector(row, n - remainder), identity);
            totals[row] = total;
        }
    }
    if full_vectors <= MAX_SHORT_ROW_VECTORS {
        for row in 0..row_count {
            total = totals[row];
            for vector in 0..full_vectors {
                total = F::combine::<S>(total, load_vector(row, vector * S::LANES));
            }
            totals[row] = total;
        }
    } else {
        for row in 0..row_count {
            let row_total = reduce_vectors::<S, F>(
                simd,
                full_vectors,
                #[inline(always)]
                |vector| load_vector(row, vector * S::LANES),
            );
            total = F::combine::<S>(totals[row], row_total);
            totals[row] = total;
        }
    }
    if row_count == 1 {
        return simd.splat(F::reduce_lanes::<S>(total));
    }
    reduce_each_vector::<S, F>(totals)
}

/// Reduces `totals[i]` horizontally into lane `i` of the result, for each `i` below `LANES`.
#[inline(always)]
pub(crate) fn reduce_each_vector<S: SimdExt, F: ReduceOp>(
    mut totals: [Vector<S>; CACHE_LINE_LEN],
) -> Vector<S> {
    // Loops of constant length unroll, which keeps the vectors in registers.
    macro_rules! combine_rounds {
        ($($pairs:literal)*) => {$(
            if S::LANES > $pairs {
                for pair in 0..$pairs {
                    totals[pair] = combine_adjacent_lanes::<S, F>(totals[2 * pair], totals[2 * pair + 1]);
                }
            }
        )*};
    }
    combine_rounds!(8 4 2 1);
    totals[0]
}

/// Combines adjacent lanes. `a` fills the low half of the result, and `b` the high half.
#[inline(always)]
fn combine_adjacent_lanes<S: SimdExt, F: ReduceOp>(a: Vector<S>, b: Vector<S>) -> Vector<S> {
    let (even, odd) = a.deinterleave(b);
    F::combine::<S>(even, odd)
}

/// A partition of rows into groups that [`reduce_rows`] handles in one call, and that stay in the
/// L1 cache between passes.
#[derive(Clone, Copy)]
pub(crate) struct RowGroups {
    row_count: usize,
    /// The last group may have fewer.
    pub rows_per_group: usize,
}

impl RowGroups {
    pub fn new(row_count: usize, n: usize, lanes: usize) -> Self {
        Self { row_count, rows_per_group: (L1_BLOCK_LEN / n.max(1)).clamp(1, lanes) }
    }

    pub fn group_count(self) -> usize {
        self.row_count.div_ceil(self.rows_per_group)
    }

    #[inline(always)]
    pub fn row_range(self, group: usize) -> Range<usize> {
        group * self.rows_per_group..self.row_count.min((group + 1) * self.rows_per_group)
    }
}
