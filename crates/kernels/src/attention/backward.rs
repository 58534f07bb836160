//! The backward pass of attention. It recomputes each block's softmax weights from the saved
//! log-sum-exps.

use std::ops::Range;

use super::backend::{MatmulBackend, TileContext};
use super::masks::INITIAL_MAX;
use super::matmul::Matmul;
use super::panel::{Panel, padded_matrix_len};
use super::{Attention, KV_BLOCK_LEN, StridedRows};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, SimdKernel, max_row_end};
use crate::reduce::reduce_op::{Sum, reduce_vectors};
use crate::simd::{SimdExt, math};
use crate::{Isa, Kernel};

/// Query rows per panel, which is `k` of the matmuls for dK and dV.
const PANEL_ROWS: usize = 64;
/// An odd number of cache lines, which avoids cache set conflicts within a column.
const PANEL_STRIDE: usize = PANEL_ROWS + CACHE_LINE_LEN;

/// The gradient buffers of an [`Attention`], whose outputs and log-sum-exps are inputs here.
#[derive(Clone, Debug)]
pub struct AttentionGradients {
    /// Input: for each row, the offset of the output's gradient.
    pub d_out_rows: Vec<u32>,
    /// Output: for each row, the offset of the query's gradient.
    pub d_query_rows: Vec<u32>,
    /// Output: the keys' gradients. `row_stride` is a multiple of 16, and the padding between rows
    /// is overwritten.
    pub d_keys: StridedRows,
    /// Output: the values' gradients, with the same constraints as `d_keys`.
    pub d_values: StridedRows,
}

/// One task per group, since all rows of a group accumulate into the same dK and dV.
struct BackwardKernel<P> {
    attention: Attention,
    gradients: AttentionGradients,
    backend: P,
    /// The end offset of each buffer in the scratch, in the order that `backpropagate_panel` names
    /// them.
    scratch_ends: [usize; 8],
}

/// The scratch stride of rows of `len` elements: an odd number of cache lines.
fn padded_row_stride(len: usize) -> usize {
    len.next_multiple_of(CACHE_LINE_LEN) | CACHE_LINE_LEN
}

pub(super) fn build_kernel<P: MatmulBackend>(
    attention: Attention,
    gradients: AttentionGradients,
    backend: P,
    isa: Isa,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let (attn, grads) = (&attention, &gradients);
    assert!(
        attn.kv_segments.len() == 1 && attn.softcap.is_none() && attn.log_sum_exp_offsets.is_some(),
        "the backward pass requires one KV segment, log_sum_exp_offsets and no softcap"
    );
    assert_eq!(
        [grads.d_out_rows.len(), grads.d_query_rows.len()],
        [attn.out_rows.len(); 2],
        "d_out_rows and d_query_rows must have one entry per row"
    );
    let mut required_arena_len = required_arena_len
        .max(max_row_end(&grads.d_out_rows, attn.v_head_dim))
        .max(max_row_end(&grads.d_query_rows, attn.qk_head_dim));
    for (rows, len) in [(&grads.d_keys, attn.qk_head_dim), (&grads.d_values, attn.v_head_dim)] {
        assert!(
            rows.row_stride >= len && rows.row_stride % CACHE_LINE_LEN == 0,
            "row_stride must be a multiple of 16, and at least the head dimension {len}"
        );
        assert_eq!(
            rows.group_offsets.len(),
            attn.group_count(),
            "group_offsets must have one entry per group"
        );
        required_arena_len = required_arena_len
            .max(max_row_end(&rows.group_offsets, attn.kv_segments[0].len * rows.row_stride));
    }
    let [block_len, qk_len, v_len] = [KV_BLOCK_LEN, attn.qk_head_dim, attn.v_head_dim]
        .map(|row_count| padded_matrix_len(row_count, PANEL_STRIDE));
    let [queries_len, d_out_len] =
        [attn.qk_head_dim, attn.v_head_dim].map(|len| PANEL_ROWS * padded_row_stride(len));
    let mut scratch_ends = [
        4 * PANEL_STRIDE,
        block_len,
        block_len,
        qk_len,
        v_len,
        qk_len.max(v_len),
        queries_len,
        d_out_len,
    ];
    (1..scratch_ends.len()).for_each(|index| scratch_ends[index] += scratch_ends[index - 1]);
    let requirements = KernelRequirements {
        task_count: attn.group_count(),
        scratch_len: scratch_ends[7],
        required_arena_len,
    };
    BackwardKernel { attention, gradients, backend, scratch_ends }.compile(isa, requirements)
}

impl<P: MatmulBackend> SimdKernel for BackwardKernel<P> {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let (attn, grads) = (&self.attention, &self.gradients);
        for group in tasks {
            // SAFETY: the gradients end within `required_arena_len`, and the rows belong to
            // `group`.
            unsafe {
                for rows in [&grads.d_keys, &grads.d_values] {
                    let start = arena.wrapping_add(rows.group_offsets[group] as usize);
                    start.write_bytes(0, attn.kv_segments[0].len * rows.row_stride);
                }
                let end = (group + 1) * attn.rows_per_group();
                for first in (group * attn.rows_per_group()..end).step_by(PANEL_ROWS) {
                    let panel =
                        Panel::new(attn, first..end.min(first + PANEL_ROWS), PANEL_STRIDE, scratch);
                    self.backpropagate_panel(simd, arena, scratch, &panel);
                }
            }
        }
    }
}

impl<P: MatmulBackend> BackwardKernel<P> {
    /// Writes dQ for the rows of `panel`, and accumulates their contribution to dK and dV.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the panel's key bounds are the first two rows of the scratch.
    #[inline(always)]
    unsafe fn backpropagate_panel<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        panel: &Panel,
    ) {
        let (attn, grads) = (&self.attention, &self.gradients);
        let [log_sum_exps, deltas] = [2, 3].map(|row| scratch.wrapping_add(row * PANEL_STRIDE));
        let [weights, d_scores, queries, d_out, acc, queries_row_major, d_out_row_major, _] =
            self.scratch_ends.map(|start| scratch.wrapping_add(start));
        let saved_offsets = attn.log_sum_exp_offsets.as_deref().unwrap_or_default();
        // SAFETY: `build_kernel` sized each scratch buffer, and included all tables in
        // `required_arena_len`.
        unsafe {
            panel.pack_rows(simd, arena, &attn.query_rows, attn.qk_head_dim, attn.scale, queries);
            self.backend.prepare_queries(simd, attn, arena, panel, queries);
            panel.pack_rows(simd, arena, &grads.d_out_rows, attn.v_head_dim, 1.0, d_out);
            panel.pack_rows(simd, arena, &attn.out_rows, attn.v_head_dim, 1.0, acc);
            for lane in panel.vector_offsets::<S>() {
                let delta = reduce_vectors::<S, Sum>(
                    simd,
                    attn.v_head_dim,
                    #[inline(always)]
                    |offset| {
                        simd.load(d_out.add(offset * PANEL_STRIDE + lane))
                            * simd.load(acc.add(offset * PANEL_STRIDE + lane))
                    },
                );
                simd.store(deltas.add(lane), delta);
            }
            acc.write_bytes(0, attn.qk_head_dim * PANEL_STRIDE);
            for lane in 0..PANEL_ROWS {
                let row = panel.row_index(lane);
                let log_sum_exp = *arena.add(saved_offsets[row] as usize);
                *log_sum_exps.add(lane) =
                    if log_sum_exp < INITIAL_MAX { INITIAL_MAX } else { log_sum_exp };
                let query = arena.add(attn.query_rows[row] as usize);
                simd.fill_with(
                    queries_row_major.add(lane * padded_row_stride(attn.qk_head_dim)),
                    attn.qk_head_dim,
                    #[inline(always)]
                    |offset| simd.load(query.add(offset)) * attn.scale,
                );
                let d_out_row = arena.add(grads.d_out_rows[row] as usize);
                simd.copy_elements(
                    d_out_row,
                    d_out_row_major.add(lane * padded_row_stride(attn.v_head_dim)),
                    attn.v_head_dim,
                );
            }

            for block in attn.kv_blocks(arena, panel.group, panel.any_visible.clone()) {
                let (rows, keys) = (panel.rows.clone(), block.keys.clone());
                let Some((keys, is_biased)) =
                    attn.trim_masked_keys(simd, arena, rows, keys, f32::NEG_INFINITY)
                else {
                    continue;
                };
                let block = &block.slice(keys);
                let forward = TileContext { attention: attn, arena, panel, block, scores: weights };
                let backward = TileContext { scores: d_scores, ..forward };
                self.backend.compute_scores(simd, &forward, queries);
                panel.apply_mask(simd, attn, arena, &block.keys, is_biased, weights);
                backward.scores_matmul::<S>(1, d_out).run(simd);
                for lane in panel.vector_offsets::<S>() {
                    let (log_sum_exp, delta) =
                        (simd.load(log_sum_exps.add(lane)), simd.load(deltas.add(lane)));
                    for offset in (0..block.keys.len()).map(|key| key * PANEL_STRIDE + lane) {
                        let weight = math::exp_nonpositive(
                            simd,
                            simd.load(weights.add(offset)) - log_sum_exp,
                        );
                        simd.store(weights.add(offset), weight);
                        simd.store(
                            d_scores.add(offset),
                            weight * (simd.load(d_scores.add(offset)) - delta),
                        );
                    }
                }
                backward.output_matmul::<S>(0, acc).run(simd);
                for (lhs, rhs, len, out) in [
                    (d_scores, queries_row_major, attn.qk_head_dim, &grads.d_keys),
                    (weights, d_out_row_major, attn.v_head_dim, &grads.d_values),
                ] {
                    let start =
                        out.group_offsets[panel.group] as usize + block.keys.start * out.row_stride;
                    Matmul {
                        rows: block.keys.len(),
                        k: panel.rows.len(),
                        vectors: len.div_ceil(S::LANES),
                        lhs,
                        lhs_strides: [PANEL_STRIDE, 1],
                        rhs,
                        rhs_stride: padded_row_stride(len),
                        out: arena.add(start),
                        out_stride: out.row_stride,
                        accumulate: true,
                    }
                    .run(simd);
                }
            }

            for lane in panel.vector_offsets::<S>() {
                panel.unpack_rows(
                    simd,
                    arena,
                    &grads.d_query_rows,
                    attn.qk_head_dim,
                    lane,
                    #[inline(always)]
                    |offset| simd.load(acc.add(offset * PANEL_STRIDE + lane)) * attn.scale,
                );
            }
        }
    }
}
