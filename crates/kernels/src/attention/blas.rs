//! The two matmuls of attention on the system's BLAS.

use super::backend::{MatmulBackend, TileContext};
use super::matmul::Matmul;
use crate::blas::{Matrix, Sgemm};
use crate::simd::SimdExt;

/// The minimum rows per group that amortize a BLAS call for each KV block.
pub(super) const MIN_QUERIES: usize = 64;

/// Each call multiplies one KV block by up to 32 vectors of queries.
pub(super) struct BlasBackend;

impl MatmulBackend for BlasBackend {
    const PANEL_VECTORS: usize = 32;
    const PROFILE_SUFFIX: &str = " on BLAS";

    #[inline(always)]
    unsafe fn compute_scores<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        queries: *const f32,
    ) {
        // SAFETY: the caller guarantees that all three matrices are valid.
        unsafe { run_matmul(simd, context.scores_matmul::<S>(0, queries)) }
    }

    #[inline(always)]
    unsafe fn accumulate_values<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        acc: *mut f32,
    ) {
        // SAFETY: the caller guarantees that all three matrices are valid.
        unsafe { run_matmul(simd, context.output_matmul::<S>(1, acc)) }
    }
}

/// # Safety
/// As for [`Matmul::run`], and a BLAS is linked.
#[inline(always)]
unsafe fn run_matmul<S: SimdExt>(simd: S, matmul: Matmul) {
    let Matmul { rows, k, vectors, lhs, rhs, out, accumulate, .. } = matmul;
    // A BLAS rejects empty matrices and overlapping rows.
    let (is_lhs_transposed, row_stride) = match matmul.lhs_strides {
        [row_stride, 1] if row_stride >= k && rows * k > 0 => (false, row_stride),
        [1, row_stride] if row_stride >= rows && rows * k > 0 => (true, row_stride),
        // SAFETY: the caller upholds the same preconditions.
        _ => return unsafe { matmul.run(simd) },
    };
    let gemm = Sgemm {
        shape: [rows, k, vectors * S::LANES],
        lhs: Matrix { start: lhs, row_stride },
        is_lhs_transposed,
        rhs: Matrix { start: rhs, row_stride: matmul.rhs_stride },
        out: Matrix { start: out, row_stride: matmul.out_stride },
        accumulate,
    };
    // SAFETY: the matrices are those of `matmul`, in an arena of fewer than 2^31 elements.
    unsafe { gemm.run() }
}
