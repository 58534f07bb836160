//! Row-wise access to the lhs of an indirect GEMM, for kernels that pack or quantize it.

use crate::gemm::select::find_constant_stride;
use crate::gemm::{Gemm, KSegment};
use crate::simd::SimdExt;

pub(crate) struct LhsRows {
    segments: Vec<KSegment>,
    /// `[segments, m]` arena offsets.
    indirection: Vec<u32>,
    m: usize,
}

/// A row-major matrix in the arena.
#[derive(Clone, Copy)]
pub(crate) struct StridedMatrix {
    pub offset: usize,
    pub row_stride: usize,
}

impl LhsRows {
    pub fn new(gemm: &mut Gemm) -> Self {
        let indirection = gemm.merge_segments();
        Self { segments: gemm.segments.clone(), indirection, m: gemm.out_rows.len() }
    }

    /// Returns the lhs as a plain matrix, if it has one contiguous segment and a constant row
    /// stride.
    pub fn as_matrix(&self) -> Option<StridedMatrix> {
        let [KSegment { len, stride: 1 }] = self.segments[..] else { return None };
        let row_stride =
            find_constant_stride(&self.indirection).filter(|&row_stride| row_stride >= len)?;
        Some(StridedMatrix { offset: self.indirection[0] as usize, row_stride })
    }

    /// Returns the address of `row` as contiguous elements, zero-padded to `padded_len`. The row is
    /// copied to `dst` only if it is not already in that form.
    ///
    /// # Safety
    /// `row` is in range, `lhs` is the arena plus the group's offset, `padded_len >= k`, and `dst`
    /// is writable for `padded_len` elements.
    #[inline(always)]
    pub unsafe fn gather_row<S: SimdExt>(
        &self,
        simd: S,
        lhs: *const f32,
        row: usize,
        padded_len: usize,
        dst: *mut f32,
    ) -> *const f32 {
        let mut offset = 0;
        // SAFETY: the segments end within `required_arena_len`, and their lengths sum to at most
        // `padded_len`.
        unsafe {
            for (index, &KSegment { len, stride }) in self.segments.iter().enumerate() {
                let src = lhs.add(self.indirection[index * self.m + row] as usize);
                match stride {
                    1 if len == padded_len => return src,
                    1 => simd.copy_elements(src, dst.add(offset), len),
                    _ => (0..len).for_each(|i| *dst.add(offset + i) = *src.add(i * stride)),
                }
                offset += len;
            }
            simd.fill_with(dst.add(offset), padded_len - offset, |_| simd.splat(0.0));
        }
        dst
    }
}
