//! Query panels: rows that are stored transposed, one per lane.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::Attention;
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::simd::transpose::load_transposed;
use crate::simd::{SimdExt, Vector};

/// Consecutive rows of one group. A *panel matrix* has one row of `row_stride` elements per key or
/// channel, and is padded to a multiple of [`CACHE_LINE_LEN`] rows. Lanes past the last query
/// repeat it.
#[derive(Clone)]
pub(super) struct Panel {
    pub group: usize,
    pub rows: Range<usize>,
    pub row_stride: usize,
    /// The hull of the rows' visible keys. `all_visible` is their intersection.
    pub any_visible: Range<usize>,
    all_visible: Range<usize>,
    /// Two rows of `u32`: the start and the end of each lane's visible keys. Unused if all lanes
    /// have the same range.
    key_bounds: *mut f32,
}

/// Elements in a panel matrix of `row_count` rows.
pub(super) fn padded_matrix_len(row_count: usize, row_stride: usize) -> usize {
    row_count.next_multiple_of(CACHE_LINE_LEN) * row_stride
}

impl Panel {
    /// A panel without rows.
    pub const EMPTY: Panel = Panel {
        group: 0,
        rows: 0..0,
        row_stride: 0,
        any_visible: 0..0,
        all_visible: 0..0,
        key_bounds: std::ptr::null_mut(),
    };

    /// # Safety
    /// `rows.len()` is in `1..=row_stride`, and `key_bounds` is writable for `2 * row_stride`
    /// elements.
    #[inline(always)]
    pub unsafe fn new(
        attn: &Attention,
        rows: Range<usize>,
        row_stride: usize,
        key_bounds: *mut f32,
    ) -> Self {
        let (first, [any_visible, all_visible]) =
            (rows.start % attn.rows_per_group(), attn.key_range_bounds(&rows));
        let (mut query, mut head) = (first / attn.heads_per_group, first % attn.heads_per_group);
        for lane in 0..if any_visible == all_visible { 0 } else { row_stride } {
            let visible = &attn.visible_keys[query];
            // SAFETY: `lane` is below `row_stride`.
            unsafe {
                *key_bounds.add(lane) = f32::from_bits(visible.start as u32);
                *key_bounds.add(row_stride + lane) = f32::from_bits(visible.end as u32);
            }
            head += usize::from(lane + 1 < rows.len());
            if head == attn.heads_per_group {
                (query, head) = (query + 1, 0);
            }
        }
        Self {
            group: rows.start / attn.rows_per_group(),
            any_visible,
            rows,
            row_stride,
            all_visible,
            key_bounds,
        }
    }

    /// The lane offset of each vector that contains at least one row.
    #[inline(always)]
    pub fn vector_offsets<S: SimdExt>(&self) -> impl ExactSizeIterator<Item = usize> + use<S> {
        (0..self.rows.len().div_ceil(S::LANES)).map(|vector| vector * S::LANES)
    }

    #[inline(always)]
    pub fn row_index(&self, lane: usize) -> usize {
        (self.rows.start + lane).min(self.rows.end - 1)
    }

    /// Transposes `len` elements of each row at `row_offsets` into the panel matrix `matrix`,
    /// multiplied by `scale`.
    ///
    /// # Safety
    /// The rows are readable, rounded up to whole vectors, and `matrix` is a panel matrix of `len`
    /// rows.
    #[inline(always)]
    pub unsafe fn pack_rows<S: SimdExt>(
        &self,
        simd: S,
        arena: *const f32,
        row_offsets: &[u32],
        len: usize,
        scale: f32,
        matrix: *mut f32,
    ) {
        for lane in self.vector_offsets::<S>() {
            for offset in (0..len).step_by(S::LANES) {
                // SAFETY: each vector starts within its row, and the matrix is padded.
                unsafe {
                    let transposed = load_transposed(
                        simd,
                        #[inline(always)]
                        |r| {
                            simd.load(
                                arena.add(row_offsets[self.row_index(lane + r)] as usize + offset),
                            )
                        },
                    );
                    for i in 0..S::LANES {
                        simd.store(
                            matrix.add((offset + i) * self.row_stride + lane),
                            transposed[i] * scale,
                        );
                    }
                }
            }
        }
    }

    /// Transposes the vector of rows at `lane` back to `row_offsets`. `load_channel(c)` returns
    /// channel `c` of those rows.
    ///
    /// # Safety
    /// The rows are writable for `len` elements, and `load_channel` accepts indices up to `len`
    /// rounded up to whole vectors.
    #[inline(always)]
    pub unsafe fn unpack_rows<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        row_offsets: &[u32],
        len: usize,
        lane: usize,
        load_channel: impl Fn(usize) -> Vector<S>,
    ) {
        let starts = &row_offsets[self.rows.start + lane..self.rows.end];
        for offset in (0..len).step_by(S::LANES) {
            let transposed = load_transposed(
                simd,
                #[inline(always)]
                |r| load_channel(offset + r),
            );
            for r in 0..S::LANES {
                if let Some(&start) = starts.get(r) {
                    let count = S::LANES.min(len - offset);
                    // SAFETY: `offset + count <= len`.
                    unsafe {
                        simd.store_partial(arena.add(start as usize + offset), transposed[r], count)
                    };
                }
            }
        }
    }

    /// Applies the softcap, the bias and the visible key ranges to `scores` in place.
    ///
    /// # Safety
    /// `scores` is a panel matrix with a row for each of `keys`, and `arena` is valid for
    /// `required_arena_len`.
    #[inline(always)]
    pub unsafe fn apply_mask<S: SimdExt>(
        &self,
        simd: S,
        attn: &Attention,
        arena: *const f32,
        keys: &Range<usize>,
        is_biased: bool,
        scores: *mut f32,
    ) {
        for lane in self.vector_offsets::<S>() {
            let score_ptr =
                |key: usize| scores.wrapping_add((key - keys.start) * self.row_stride + lane);
            // SAFETY: the matrix is padded, and each bias vector starts within its row.
            unsafe {
                if attn.softcap.is_some() {
                    for key in keys.clone() {
                        simd.store(
                            score_ptr(key),
                            attn.apply_softcap(simd, simd.load(score_ptr(key))),
                        );
                    }
                }
                if is_biased {
                    let mut rows = [arena; CACHE_LINE_LEN];
                    for r in 0..S::LANES {
                        rows[r] = attn.bias_row_ptr(arena, self.row_index(lane + r));
                    }
                    if rows[..S::LANES].iter().all(|&row| row == rows[0]) {
                        for key in keys.clone() {
                            let bias = simd.splat(*rows[0].add(key));
                            simd.store(
                                score_ptr(key),
                                attn.add_bias::<S>(simd.load(score_ptr(key)), bias),
                            );
                        }
                    } else {
                        for key in keys.clone().step_by(S::LANES) {
                            let biases = load_transposed(
                                simd,
                                #[inline(always)]
                                |r| simd.load(rows[r].add(key)),
                            );
                            for i in 0..S::LANES {
                                let dst = score_ptr(key + i);
                                simd.store(dst, attn.add_bias::<S>(simd.load(dst), biases[i]));
                            }
                        }
                    }
                }
                let start: S::u32s = simd.load(self.key_bounds.add(lane)).bitcast();
                let end: S::u32s = simd.load(self.key_bounds.add(self.row_stride + lane)).bitcast();
                let leading = keys.start..keys.end.min(self.all_visible.start);
                for key in leading.chain(keys.start.max(self.all_visible.end)..keys.end) {
                    let is_visible = start.simd_le(key as u32) & end.simd_gt(key as u32);
                    let masked = simd.splat(f32::NEG_INFINITY);
                    simd.store(
                        score_ptr(key),
                        is_visible.select(simd.load(score_ptr(key)), masked),
                    );
                }
            }
        }
    }
}
