//! The interface to the two matmuls of flash attention, and its f32 implementation.

use super::matmul::Matmul;
use super::panel::Panel;
use super::{Attention, KvBlock};
use crate::simd::SimdExt;

/// The operands for one pair of a query panel and a KV block.
pub(super) struct TileContext<'a> {
    pub attention: &'a Attention,
    pub arena: *const f32,
    pub panel: &'a Panel,
    pub block: &'a KvBlock,
    /// A panel matrix with a row for each key of `block`.
    pub scores: *mut f32,
}

/// An implementation of the two matmuls. Its methods must be `#[inline(always)]`.
pub(super) trait MatmulBackend: Send + Sync + 'static {
    /// The value of [`Kernel::profile_suffix`](crate::Kernel::profile_suffix).
    const PROFILE_SUFFIX: &str = "";
    /// Vectors per query panel.
    const PANEL_VECTORS: usize;
    /// Whether it reads the keys and values through the pointers of a [`KvBlock`].
    const READS_IN_PLACE: bool = true;

    /// Converts the panel matrix of scaled queries in place to the format that
    /// [`compute_scores`](Self::compute_scores) reads.
    ///
    /// # Safety
    /// The matrix belongs to the panel, and the arena is valid for `required_arena_len`.
    #[inline(always)]
    unsafe fn prepare_queries<S: SimdExt>(
        &self,
        _: S,
        _: &Attention,
        _: *const f32,
        _: &Panel,
        _: *mut f32,
    ) {
    }

    /// Writes the dot products of the block's keys and the panel's queries to `context.scores`.
    ///
    /// # Safety
    /// The pointers of `context` are valid, and `queries` is the output of `prepare_queries`.
    unsafe fn compute_scores<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        queries: *const f32,
    );

    /// Adds the block's values to `acc`, weighted by the softmax weights in `context.scores`.
    ///
    /// # Safety
    /// The pointers of `context` are valid, and `acc` is a panel matrix with a row per channel.
    unsafe fn accumulate_values<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        acc: *mut f32,
    );
}

/// Matmuls in `f32` on the SIMD registers.
pub(super) struct F32Backend;

impl TileContext<'_> {
    /// `scores = lhs * rhs`, where `lhs` is the block's keys if `operand` is 0, and its values if
    /// 1.
    #[inline(always)]
    pub fn scores_matmul<S: SimdExt>(&self, operand: usize, rhs: *const f32) -> Matmul {
        Matmul {
            rows: self.block.keys.len(),
            k: [self.attention.qk_head_dim, self.attention.v_head_dim][operand],
            vectors: self.panel.vector_offsets::<S>().len(),
            lhs: self.block.starts[operand],
            lhs_strides: [self.block.strides[operand], 1],
            rhs,
            rhs_stride: self.panel.row_stride,
            out: self.scores,
            out_stride: self.panel.row_stride,
            accumulate: false,
        }
    }

    /// `acc += transpose(lhs) * scores`, with `lhs` as in [`scores_matmul`](Self::scores_matmul).
    #[inline(always)]
    pub fn output_matmul<S: SimdExt>(&self, operand: usize, acc: *mut f32) -> Matmul {
        let scores = self.scores_matmul::<S>(operand, self.scores);
        let lhs_strides = [1, self.block.strides[operand]];
        Matmul { rows: scores.k, k: scores.rows, lhs_strides, out: acc, accumulate: true, ..scores }
    }
}

impl MatmulBackend for F32Backend {
    const PANEL_VECTORS: usize = 2;

    #[inline(always)]
    unsafe fn compute_scores<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        queries: *const f32,
    ) {
        // SAFETY: the caller guarantees that all three matrices are valid.
        unsafe { context.scores_matmul::<S>(0, queries).run(simd) }
    }

    #[inline(always)]
    unsafe fn accumulate_values<S: SimdExt>(
        &self,
        simd: S,
        context: &TileContext<'_>,
        acc: *mut f32,
    ) {
        // SAFETY: the caller guarantees that all three matrices are valid.
        unsafe { context.output_matmul::<S>(1, acc).run(simd) }
    }
}
