//! The inner loops of a strided copy.

use fearless_simd::prelude::*;

use super::CopyAxis;
use crate::Isa;
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::index::gather::Gather;
use crate::simd::SimdExt;
use crate::simd::transpose::transpose_block;

/// The fixed cost of a loop, including its partial store, in scalar copies.
const LOOP_OVERHEAD: usize = 2;
/// The cost per vector of a transposed block, in scalar copies: a load, a store, and up to four
/// shuffles.
const TRANSPOSE_COST: usize = 3;

pub(super) enum CopyLoop {
    /// Copies this many contiguous elements.
    Contiguous(usize),
    /// Broadcasts one element to this many contiguous ones.
    Fill(usize),
    /// Copies one element at a time.
    Scalar(CopyAxis),
    /// `src_axis` is contiguous in the source, and `dst_axis` in the destination.
    Transpose { src_axis: CopyAxis, dst_axis: CopyAxis },
    /// Interleaves two source rows, `row_stride` apart, into `len` contiguous pairs.
    Interleave { len: usize, row_stride: isize },
    /// Deinterleaves `len` contiguous pairs into two destination rows, `row_stride` apart.
    Deinterleave { len: usize, row_stride: isize },
    /// Gathers this many contiguous elements through an offset table.
    Gather(Gather, usize),
}

impl CopyLoop {
    /// Selects the cheapest loop without an offset table for the `axes` of a simplified region.
    /// Also returns the remaining outer axes.
    pub fn select_loop(isa: Isa, axes: &[CopyAxis]) -> (CopyLoop, Vec<CopyAxis>) {
        let mut outer = axes.to_vec();
        let last = outer.pop().unwrap_or(CopyAxis::SINGLE);
        match (last.src_stride, last.dst_stride) {
            (1, 1) => return (CopyLoop::Contiguous(last.len), outer),
            (0, 1) => return (CopyLoop::Fill(last.len), outer),
            _ => {}
        }
        if let (Some(index), 1) =
            (outer.iter().position(|axis| axis.src_stride == 1), last.dst_stride)
        {
            let transpose = match (outer[index], last) {
                (
                    CopyAxis { len, dst_stride: 2, .. },
                    CopyAxis { len: 2, src_stride: row_stride, .. },
                ) => CopyLoop::Interleave { len, row_stride },
                (
                    CopyAxis { len: 2, dst_stride: row_stride, .. },
                    CopyAxis { len, src_stride: 2, .. },
                ) => CopyLoop::Deinterleave { len, row_stride },
                (src_axis, dst_axis) => CopyLoop::Transpose { src_axis, dst_axis },
            };
            if transpose.estimate_cost(isa) < transpose.element_count() {
                outer.remove(index);
                return (transpose, outer);
            }
        }
        // An in-place shift depends on the order of the writes. Otherwise the longer axis is
        // innermost.
        let is_shift = axes.iter().all(|axis| axis.src_stride == axis.dst_stride);
        let mut last = last;
        if let Some(longest) = outer
            .last_mut()
            .filter(|axis| !is_shift && last.len < CACHE_LINE_LEN && axis.len > last.len)
        {
            std::mem::swap(longest, &mut last);
        }
        (CopyLoop::Scalar(last), outer)
    }

    /// The number of elements that the loop writes.
    pub fn element_count(&self) -> usize {
        match self {
            CopyLoop::Contiguous(len) | CopyLoop::Fill(len) | CopyLoop::Gather(_, len) => *len,
            CopyLoop::Scalar(axis) => axis.len,
            CopyLoop::Interleave { len, .. } | CopyLoop::Deinterleave { len, .. } => 2 * len,
            CopyLoop::Transpose { src_axis, dst_axis } => src_axis.len * dst_axis.len,
        }
    }

    /// The estimated time of the loop, in scalar copies.
    pub fn estimate_cost(&self, isa: Isa) -> usize {
        let lanes = isa.lanes();
        match self {
            CopyLoop::Contiguous(len) | CopyLoop::Fill(len) => len.div_ceil(lanes) + LOOP_OVERHEAD,
            CopyLoop::Scalar(axis) => axis.len + LOOP_OVERHEAD,
            CopyLoop::Transpose { src_axis, dst_axis } => {
                src_axis.len.div_ceil(lanes) * dst_axis.len.next_multiple_of(lanes) * TRANSPOSE_COST
            }
            CopyLoop::Interleave { len, .. } | CopyLoop::Deinterleave { len, .. } => {
                2 * (len.div_ceil(lanes) + LOOP_OVERHEAD)
            }
            CopyLoop::Gather(gather, _) => gather.estimate_cost(),
        }
    }

    /// Whether the loop already moves whole vectors, so that a gather cannot be faster.
    pub fn is_vectorized(&self, isa: Isa) -> bool {
        matches!(self, CopyLoop::Contiguous(len) | CopyLoop::Fill(len) if *len >= isa.lanes())
    }

    /// Runs the loop once per index of `repeats`.
    ///
    /// # Safety
    /// Every element that the repeated loop accesses is valid, and the source has over-read
    /// padding.
    #[inline(always)]
    pub unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        src: *const f32,
        dst: *mut f32,
        repeats: CopyAxis,
    ) {
        macro_rules! repeat {
            (|$src:ident, $dst:ident| $body:expr) => {
                for index in 0..repeats.len as isize {
                    // SAFETY: the caller guarantees that every accessed element is valid.
                    unsafe {
                        let $src = src.offset(index * repeats.src_stride);
                        let $dst = dst.offset(index * repeats.dst_stride);
                        $body
                    }
                }
            };
        }
        match *self {
            CopyLoop::Contiguous(len) if len == S::LANES => {
                repeat!(|src, dst| simd.store(dst, simd.load(src)))
            }
            CopyLoop::Contiguous(len) => repeat!(|src, dst| simd.copy_elements(src, dst, len)),
            CopyLoop::Fill(len) => repeat!(|src, dst| {
                let value = simd.splat(*src);
                simd.fill_with(
                    dst,
                    len,
                    #[inline(always)]
                    |_| value,
                )
            }),
            CopyLoop::Scalar(axis) => repeat!(|src, dst| for index in 0..axis.len as isize {
                *dst.offset(index * axis.dst_stride) = *src.offset(index * axis.src_stride);
            }),
            CopyLoop::Transpose { src_axis, dst_axis } => {
                repeat!(|src, dst| transpose_matrix(simd, src, dst, src_axis, dst_axis))
            }
            CopyLoop::Interleave { len, row_stride } => {
                repeat!(|src, dst| interleave_rows(simd, src, row_stride, dst, len))
            }
            CopyLoop::Deinterleave { len, row_stride } => {
                repeat!(|src, dst| deinterleave_rows(simd, src, dst, row_stride, len))
            }
            CopyLoop::Gather(ref gather, _) => repeat!(|src, dst| gather.run(simd, src, dst)),
        }
    }
}

/// # Safety
/// As for [`CopyLoop::run`].
#[inline(always)]
unsafe fn interleave_rows<S: SimdExt>(
    simd: S,
    src: *const f32,
    row_stride: isize,
    dst: *mut f32,
    len: usize,
) {
    for index in (0..len).step_by(S::LANES) {
        let remaining = 2 * (len - index);
        // SAFETY: both vectors start within their rows, and only `len` pairs are stored.
        unsafe {
            let (low, high) =
                simd.load(src.add(index)).interleave(simd.load(src.offset(row_stride).add(index)));
            simd.store_partial(dst.add(2 * index), low, S::LANES.min(remaining));
            if remaining > S::LANES {
                simd.store_partial(
                    dst.add(2 * index + S::LANES),
                    high,
                    S::LANES.min(remaining - S::LANES),
                );
            }
        }
    }
}

/// # Safety
/// As for [`CopyLoop::run`].
#[inline(always)]
unsafe fn deinterleave_rows<S: SimdExt>(
    simd: S,
    src: *const f32,
    dst: *mut f32,
    row_stride: isize,
    len: usize,
) {
    for index in (0..len).step_by(S::LANES) {
        let count = S::LANES.min(len - index);
        // SAFETY: `count` pairs are in range, and only they are stored.
        unsafe {
            let (first, second) = simd.load_deinterleaved(src.add(2 * index), count);
            simd.store_partial(dst.add(index), first, count);
            simd.store_partial(dst.offset(row_stride).add(index), second, count);
        }
    }
}

/// # Safety
/// As for [`CopyLoop::run`].
#[inline(always)]
unsafe fn transpose_matrix<S: SimdExt>(
    simd: S,
    src: *const f32,
    dst: *mut f32,
    src_axis: CopyAxis,
    dst_axis: CopyAxis,
) {
    for row in (0..src_axis.len).step_by(S::LANES) {
        for column in (0..dst_axis.len).step_by(S::LANES) {
            let (rows, columns) = (src_axis.len - row, S::LANES.min(dst_axis.len - column));
            // SAFETY: a block at the edge repeats its last source row, over-reads by less than
            // `OVERREAD_PADDING`, and stores only the rows and columns that are in range.
            unsafe {
                let mut src = src.add(row).offset(column as isize * dst_axis.src_stride);
                let mut block = [simd.splat(0.0); CACHE_LINE_LEN];
                for lane in 0..S::LANES {
                    block[lane] = simd.load(src);
                    if lane + 1 < columns {
                        src = src.offset(dst_axis.src_stride);
                    }
                }
                block = transpose_block::<S>(block);
                let mut dst = dst.add(column).offset(row as isize * src_axis.dst_stride);
                for lane in 0..S::LANES {
                    if lane < rows {
                        simd.store_partial(dst, block[lane], columns);
                    }
                    dst = dst.wrapping_offset(src_axis.dst_stride);
                }
            }
        }
    }
}
