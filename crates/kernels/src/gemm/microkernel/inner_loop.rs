//! The three inner loops that accumulate a register tile.

use fearless_simd::prelude::*;

use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::gemm::driver::{KSlice, PrefetchCursor};
use crate::simd::{SimdExt, Vector};

/// Independent accumulators that saturate two FMA pipes of latency 4.
const MIN_ACCUMULATORS: usize = 8;
/// The maximum partial sums per output of a small tile. Such a tile is bound by its two loads per
/// FMA, so four are enough.
const MAX_ACC_SETS: usize = 4;
/// The maximum elements of a slice that are prefetched.
const MAX_PREFETCH_LEN: usize = 6 * CACHE_LINE_LEN;

/// The operands of one tile.
#[derive(Clone, Copy)]
pub(crate) struct TileOperands<'a> {
    pub k_slices: &'a [KSlice],
    /// The indirection buffer, starting at the tile's first row.
    pub indirection: *const u32,
    pub lhs: *const f32,
    pub rhs: *const f32,
    pub rhs_stride: usize,
    pub bias: *const f32,
    /// This tile's share of the next rhs panel.
    pub prefetch: PrefetchCursor,
    /// How many rows ahead to prefetch the lhs, or 0. Those rows must exist.
    pub prefetch_distance: usize,
}

pub(crate) trait InnerLoop {
    /// Whether each column reads its own lhs element, so that a task may span several panels.
    const IS_DEPTHWISE: bool = false;

    /// Returns the bias plus the sum over `k_slices`.
    ///
    /// # Safety
    /// `operands` belongs to a task that was planned for this loop and tile shape.
    unsafe fn accumulate_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        simd: S,
        operands: TileOperands,
    ) -> [[Vector<S>; NR_VECTORS]; MR];
}

/// Broadcasts one element of each lhs row and multiplies it by a row of the panel. With `PREFETCH`,
/// it also prefetches the next panel, on which that panel's first tile would otherwise stall.
pub(crate) struct OuterProduct<const PREFETCH: bool>;

impl<const PREFETCH: bool> InnerLoop for OuterProduct<PREFETCH> {
    #[inline(always)]
    unsafe fn accumulate_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        simd: S,
        TileOperands {
            k_slices,
            indirection,
            lhs,
            mut rhs,
            rhs_stride,
            bias,
            mut prefetch,
            prefetch_distance,
        }: TileOperands,
    ) -> [[Vector<S>; NR_VECTORS]; MR] {
        let acc_sets = const { count_acc_sets(MR * NR_VECTORS) };
        let mut acc = [[[simd.splat(0.0); NR_VECTORS]; MR]; MAX_ACC_SETS];
        // SAFETY: the slices are within the lhs rows, and their lengths sum to the panel's row
        // count.
        unsafe {
            acc[0] = [load_row(simd, bias); MR];
            for slice in k_slices {
                if prefetch_distance > 0 {
                    prefetch_slice::<S, MR>(
                        simd,
                        lhs,
                        indirection.add(slice.table_offset + prefetch_distance),
                        slice,
                    );
                }
                let row_offsets = load_row_offsets::<MR>(indirection.add(slice.table_offset));
                let (mut lhs_ptr, stride) = (lhs.add(slice.start_offset), slice.stride);
                for _ in 0..slice.len / acc_sets {
                    for set in 0..acc_sets {
                        if PREFETCH {
                            prefetch.prefetch_next(simd);
                        }
                        accumulate_step::<S, MR, NR_VECTORS, 1>(
                            simd,
                            &mut acc[set],
                            lhs_ptr,
                            &row_offsets,
                            rhs,
                        );
                        (lhs_ptr, rhs) =
                            (lhs_ptr.wrapping_add(stride), rhs.wrapping_add(rhs_stride));
                    }
                }
                for set in 0..acc_sets - 1 {
                    if set < slice.len % acc_sets {
                        accumulate_step::<S, MR, NR_VECTORS, 1>(
                            simd,
                            &mut acc[set],
                            lhs_ptr,
                            &row_offsets,
                            rhs,
                        );
                        (lhs_ptr, rhs) =
                            (lhs_ptr.wrapping_add(stride), rhs.wrapping_add(rhs_stride));
                    }
                }
            }
        }
        merge_acc_sets::<S, MR, NR_VECTORS>(acc, acc_sets)
    }
}

/// For small `n` and contiguous slices: each column occupies `K_PACK` adjacent lanes of `VECTORS`
/// vectors. The lanes accumulate consecutive values of `k`, and are reduced at the end.
pub(crate) struct KPacked<const K_PACK: usize, const VECTORS: usize>;

impl<const K_PACK: usize, const VECTORS: usize> InnerLoop for KPacked<K_PACK, VECTORS> {
    #[inline(always)]
    unsafe fn accumulate_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        simd: S,
        TileOperands { k_slices, indirection, lhs, mut rhs, bias, prefetch_distance, .. }: TileOperands,
    ) -> [[Vector<S>; NR_VECTORS]; MR] {
        let acc_sets = const { count_acc_sets(MR * VECTORS) };
        let (zero, row_stride) = (simd.splat(0.0), VECTORS * S::LANES);
        let mut acc = [[[zero; VECTORS]; MR]; MAX_ACC_SETS];
        // SAFETY: the panel has a row per `K_PACK` elements of a slice, rounded up, and a slice's
        // last load over-reads by less than `OVERREAD_PADDING`.
        unsafe {
            for slice in k_slices {
                if prefetch_distance > 0 {
                    prefetch_slice::<S, MR>(
                        simd,
                        lhs,
                        indirection.add(slice.table_offset + prefetch_distance),
                        slice,
                    );
                }
                let row_offsets = load_row_offsets::<MR>(indirection.add(slice.table_offset));
                let mut lhs_ptr = lhs.add(slice.start_offset);
                let (full_steps, remainder) = (slice.len / K_PACK, slice.len % K_PACK);
                for _ in 0..full_steps / acc_sets {
                    for set in 0..acc_sets {
                        accumulate_step::<S, MR, VECTORS, K_PACK>(
                            simd,
                            &mut acc[set],
                            lhs_ptr,
                            &row_offsets,
                            rhs,
                        );
                        (lhs_ptr, rhs) = (lhs_ptr.add(K_PACK), rhs.add(row_stride));
                    }
                }
                for _ in 0..full_steps % acc_sets {
                    accumulate_step::<S, MR, VECTORS, K_PACK>(
                        simd,
                        &mut acc[0],
                        lhs_ptr,
                        &row_offsets,
                        rhs,
                    );
                    (lhs_ptr, rhs) = (lhs_ptr.add(K_PACK), rhs.add(row_stride));
                }
                if remainder > 0 {
                    let remainder_mask = simd
                        .load_repeated::<K_PACK>(LANE_INDICES.as_ptr())
                        .simd_lt(remainder as f32);
                    let weights = load_row::<S, VECTORS>(simd, rhs);
                    for r in 0..MR {
                        let lhs_vector = remainder_mask.select(
                            simd.load_repeated::<K_PACK>(lhs_ptr.add(row_offsets[r])),
                            zero,
                        );
                        for v in 0..VECTORS {
                            acc[0][r][v] = lhs_vector.mul_add(weights[v], acc[0][r][v]);
                        }
                    }
                    rhs = rhs.add(row_stride);
                }
            }
            let mut acc = merge_acc_sets::<S, MR, VECTORS>(acc, acc_sets);
            let mut tile = [load_row::<S, NR_VECTORS>(simd, bias); MR];
            for r in 0..MR {
                for round in 0..K_PACK.ilog2() {
                    let count = VECTORS.div_ceil(1 << round);
                    for v in 0..count.div_ceil(2) {
                        let second = acc[r][(2 * v + 1).min(count - 1)];
                        let (even, odd) = acc[r][2 * v].deinterleave(second);
                        acc[r][v] = even + odd;
                    }
                }
                for v in 0..NR_VECTORS {
                    tile[r][v] += acc[r][v];
                }
            }
            tile
        }
    }
}

const LANE_INDICES: [f32; 16] =
    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// Multiplies a vector of each lhs row by the same columns of the panel, with one slice per tap.
pub(crate) struct Depthwise;

impl InnerLoop for Depthwise {
    const IS_DEPTHWISE: bool = true;

    #[inline(always)]
    unsafe fn accumulate_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        simd: S,
        TileOperands { k_slices, indirection, lhs, mut rhs, rhs_stride, bias, .. }: TileOperands,
    ) -> [[Vector<S>; NR_VECTORS]; MR] {
        // SAFETY: the panel has a row per slice, and only a row's last vector over-reads.
        unsafe {
            let mut acc = [load_row(simd, bias); MR];
            for slice in k_slices {
                let row_offsets = load_row_offsets::<MR>(indirection.add(slice.table_offset));
                let weights = load_row::<S, NR_VECTORS>(simd, rhs);
                for r in 0..MR {
                    let lhs_vector = load_row::<S, NR_VECTORS>(simd, lhs.add(row_offsets[r]));
                    for v in 0..NR_VECTORS {
                        acc[r][v] = lhs_vector[v].mul_add(weights[v], acc[r][v]);
                    }
                }
                rhs = rhs.wrapping_add(rhs_stride);
            }
            acc
        }
    }
}

/// Prefetches the start of `slice` in the `MR` rows of `table`, and later entries of `table`. The
/// hardware prefetcher covers the rest of a longer slice.
///
/// # Safety
/// `table` is readable for `MR` entries.
#[inline(always)]
unsafe fn prefetch_slice<S: SimdExt, const MR: usize>(
    simd: S,
    lhs: *const f32,
    table: *const u32,
    slice: &KSlice,
) {
    simd.prefetch_l1(table.wrapping_add(2 * CACHE_LINE_LEN).cast());
    let (mut lhs_ptr, extent_len) =
        (lhs.wrapping_add(slice.start_offset), slice.len * slice.stride);
    // SAFETY: the caller upholds the same preconditions.
    let table = unsafe { std::slice::from_raw_parts(table, MR) };
    // Slices this short are convolution windows, which share cache lines.
    if extent_len <= CACHE_LINE_LEN / 4 {
        return simd.prefetch_l1(lhs_ptr.wrapping_add(table[MR - 1] as usize));
    }
    for _ in 0..extent_len.min(MAX_PREFETCH_LEN).div_ceil(CACHE_LINE_LEN) {
        table.iter().for_each(|&row| simd.prefetch_l2(lhs_ptr.wrapping_add(row as usize)));
        lhs_ptr = lhs_ptr.wrapping_add(CACHE_LINE_LEN);
    }
}

/// The number of accumulator sets, a power of two, for a tile of `vectors` accumulators.
const fn count_acc_sets(vectors: usize) -> usize {
    match MIN_ACCUMULATORS / vectors {
        0 | 1 => 1,
        2 | 3 => 2,
        _ => MAX_ACC_SETS,
    }
}

/// Sums the first `acc_sets` accumulator sets pairwise.
#[inline(always)]
fn merge_acc_sets<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
    sets: [[[Vector<S>; NR_VECTORS]; MR]; MAX_ACC_SETS],
    acc_sets: usize,
) -> [[Vector<S>; NR_VECTORS]; MR] {
    let mut acc = sets[0];
    for r in 0..MR {
        for v in 0..NR_VECTORS {
            if acc_sets > 1 {
                acc[r][v] += sets[1][r][v];
            }
            if acc_sets > 2 {
                acc[r][v] += sets[2][r][v] + sets[3][r][v];
            }
        }
    }
    acc
}

/// Adds the products of `K_PACK` elements of each lhs row and one row of the panel to `acc`.
///
/// # Safety
/// `lhs` is readable for `K_PACK` elements at each of `row_offsets`, and `rhs` for `NR_VECTORS`
/// vectors.
#[inline(always)]
unsafe fn accumulate_step<
    S: SimdExt,
    const MR: usize,
    const NR_VECTORS: usize,
    const K_PACK: usize,
>(
    simd: S,
    acc: &mut [[Vector<S>; NR_VECTORS]; MR],
    lhs: *const f32,
    row_offsets: &[usize; MR],
    rhs: *const f32,
) {
    // SAFETY: the caller guarantees that both operands are readable.
    unsafe {
        let weights = load_row::<S, NR_VECTORS>(simd, rhs);
        for r in 0..MR {
            let lhs_ptr = lhs.add(row_offsets[r]);
            let lhs_vector = if K_PACK == 1 {
                simd.splat(*lhs_ptr)
            } else {
                simd.load_repeated::<K_PACK>(lhs_ptr)
            };
            for v in 0..NR_VECTORS {
                acc[r][v] = lhs_vector.mul_add(weights[v], acc[r][v]);
            }
        }
    }
}

/// # Safety
/// `src` is readable for `NR_VECTORS` vectors.
#[inline(always)]
unsafe fn load_row<S: SimdExt, const NR_VECTORS: usize>(
    simd: S,
    src: *const f32,
) -> [Vector<S>; NR_VECTORS] {
    let mut row = [simd.splat(0.0); NR_VECTORS];
    for v in 0..NR_VECTORS {
        // SAFETY: the caller guarantees `NR_VECTORS` readable vectors.
        row[v] = unsafe { simd.load(src.add(v * S::LANES)) };
    }
    row
}

/// # Safety
/// `table` is readable for `MR` entries.
#[inline(always)]
unsafe fn load_row_offsets<const MR: usize>(table: *const u32) -> [usize; MR] {
    let mut row_offsets = [0; MR];
    for r in 0..MR {
        // SAFETY: the caller guarantees `MR` readable entries.
        row_offsets[r] = unsafe { *table.add(r) } as usize;
    }
    row_offsets
}
