//! Flash attention for many query rows: each KV block is multiplied with each panel of a query
//! tile.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::backend::{MatmulBackend, TileContext};
use super::masks::{INITIAL_MAX, MIN_UNMASKED_SCORE, SKIP_THRESHOLDS};
use super::panel::{Panel, padded_matrix_len};
use super::{Attention, KV_BLOCK_LEN, KvBlock, KvSegment, intersect_ranges};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::reduce::reduce_op::{FastMax, Sum, reduce_vectors};
use crate::simd::{SimdExt, math};
use crate::{Isa, Kernel};

/// The panels of a tile reuse each KV block while it is cached.
const PANELS_PER_TILE: usize = 8;
/// Rows whose stride is a multiple of this many elements map to few cache sets.
const CACHE_ALIASING_STRIDE: usize = 256;

/// One task per query tile. The scratch contains the scores of a block, a [`PanelState`] per panel,
/// and a block's packed keys and values.
struct FlashKernel<P> {
    attention: Attention,
    backend: P,
    tiles_per_group: usize,
}

/// The online softmax state of a panel, in the scratch.
#[derive(Clone, Copy)]
struct PanelState {
    maxima: *mut f32,
    exp_sums: *mut f32,
    key_bounds: *mut f32,
    queries: *mut f32,
    acc: *mut f32,
}

/// The scratch offset of the state of panel number `panel`.
fn state_offset(attn: &Attention, row_stride: usize, panel: usize) -> usize {
    let state_len = 4 * row_stride
        + padded_matrix_len(attn.qk_head_dim, row_stride)
        + padded_matrix_len(attn.v_head_dim, row_stride);
    padded_matrix_len(KV_BLOCK_LEN, row_stride) + panel * state_len
}

fn has_cache_aliasing(stride: usize, len: usize) -> bool {
    stride > len.next_multiple_of(CACHE_LINE_LEN) && stride.is_multiple_of(CACHE_ALIASING_STRIDE)
}

pub(super) fn build_kernel<P: MatmulBackend>(
    attention: Attention,
    backend: P,
    isa: Isa,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let row_stride = P::PANEL_VECTORS * isa.lanes();
    let tiles_per_group = attention.rows_per_group().div_ceil(PANELS_PER_TILE * row_stride);
    let (attn, panel_count) =
        (&attention, attention.rows_per_group().div_ceil(row_stride).min(PANELS_PER_TILE));
    let has_cache_aliasing = |segment: &KvSegment| {
        has_cache_aliasing(segment.keys.row_stride, attn.qk_head_dim)
            || has_cache_aliasing(segment.values.row_stride, attn.v_head_dim)
    };
    let packs_kv =
        P::READS_IN_PLACE && panel_count > 1 && attn.kv_segments.iter().any(has_cache_aliasing);
    let packed_kv_len = if packs_kv {
        KV_BLOCK_LEN * (attn.qk_head_dim + attn.v_head_dim + 2 * CACHE_LINE_LEN)
    } else {
        0
    };
    let scratch_len = state_offset(attn, row_stride, panel_count) + packed_kv_len;
    let requirements = KernelRequirements {
        task_count: attention.group_count() * tiles_per_group,
        scratch_len,
        required_arena_len,
    };
    FlashKernel { attention, backend, tiles_per_group }.compile(isa, requirements)
}

impl<P: MatmulBackend> SimdKernel for FlashKernel<P> {
    const PROFILE_SUFFIX: &str = P::PROFILE_SUFFIX;

    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let (attn, row_stride) = (&self.attention, P::PANEL_VECTORS * S::LANES);
        let states: [PanelState; PANELS_PER_TILE] = std::array::from_fn(|panel| {
            let row = |row| {
                scratch.wrapping_add(state_offset(attn, row_stride, panel) + row * row_stride)
            };
            let acc = row(4).wrapping_add(padded_matrix_len(attn.qk_head_dim, row_stride));
            PanelState {
                maxima: row(0),
                exp_sums: row(1),
                key_bounds: row(2),
                queries: row(4),
                acc,
            }
        });
        let mut panels = [Panel::EMPTY; PANELS_PER_TILE];
        for task in tasks {
            let group = task / self.tiles_per_group;
            let start = group * attn.rows_per_group()
                + task % self.tiles_per_group * PANELS_PER_TILE * row_stride;
            let rows = start
                ..(start + PANELS_PER_TILE * row_stride).min((group + 1) * attn.rows_per_group());
            let panels = &mut panels[..rows.len().div_ceil(row_stride)];
            // SAFETY: the scratch has a state per panel, and all blocks end within
            // `required_arena_len`.
            unsafe {
                for (index, (panel, state)) in panels.iter_mut().zip(states).enumerate() {
                    let first = start + index * row_stride;
                    *panel = Panel::new(
                        attn,
                        first..rows.end.min(first + row_stride),
                        row_stride,
                        state.key_bounds,
                    );
                    panel.pack_rows(
                        simd,
                        arena,
                        &attn.query_rows,
                        attn.qk_head_dim,
                        attn.scale,
                        state.queries,
                    );
                    self.backend.prepare_queries(simd, attn, arena, panel, state.queries);
                }
                let any_visible = panels.iter().fold(
                    panels[0].any_visible.clone(),
                    |all, Panel { any_visible, .. }| {
                        all.start.min(any_visible.start)..all.end.max(any_visible.end)
                    },
                );
                for skip_threshold in SKIP_THRESHOLDS {
                    for state in &states[..panels.len()] {
                        std::slice::from_raw_parts_mut(state.maxima, row_stride).fill(INITIAL_MAX);
                        state.exp_sums.write_bytes(0, row_stride);
                        state.acc.write_bytes(0, attn.v_head_dim * row_stride);
                    }
                    for mut block in attn.kv_blocks(arena, group, any_visible.clone()) {
                        if P::READS_IN_PLACE && panels.len() > 1 {
                            pack_kv_block(
                                simd,
                                attn,
                                &mut block,
                                scratch.add(state_offset(attn, row_stride, panels.len())),
                            );
                        }
                        for (panel, state) in panels.iter().zip(states) {
                            let keys = intersect_ranges(&block.keys, &panel.any_visible);
                            let trimmed = attn.trim_masked_keys(
                                simd,
                                arena,
                                panel.rows.clone(),
                                keys,
                                skip_threshold,
                            );
                            let Some((keys, is_biased)) = trimmed else { continue };
                            let block = &block.slice(keys);
                            let context = TileContext {
                                attention: attn,
                                arena,
                                panel,
                                block,
                                scores: scratch,
                            };
                            self.backend.compute_scores(simd, &context, state.queries);
                            panel.apply_mask(simd, attn, arena, &block.keys, is_biased, scratch);
                            update_softmax(simd, &context, row_stride, state);
                            self.backend.accumulate_values(simd, &context, state.acc);
                        }
                    }
                    let has_unmasked_score = |(panel, state): (&Panel, PanelState)| {
                        (0..panel.rows.len())
                            .all(|lane| *state.maxima.add(lane) > MIN_UNMASKED_SCORE)
                    };
                    if attn.bias.is_none() || panels.iter().zip(states).all(has_unmasked_score) {
                        break;
                    }
                }
                for (panel, state) in panels.iter().zip(states) {
                    write_output(simd, attn, arena, panel, state);
                }
            }
        }
    }
}

/// Packs the keys and the values of `block` to `dst` if their strides cause cache aliasing, and
/// points `block` at the copies.
///
/// # Safety
/// `block` is readable, and `dst` is writable for it with each row rounded up to a cache line.
#[inline(always)]
unsafe fn pack_kv_block<S: SimdExt>(
    simd: S,
    attn: &Attention,
    block: &mut KvBlock,
    mut dst: *mut f32,
) {
    for (operand, len) in [attn.qk_head_dim, attn.v_head_dim].into_iter().enumerate() {
        let (src, stride, packed_stride) =
            (block.starts[operand], block.strides[operand], len.next_multiple_of(CACHE_LINE_LEN));
        if has_cache_aliasing(stride, len) {
            for key in 0..block.keys.len() {
                // SAFETY: the caller guarantees that both rows are valid.
                unsafe {
                    simd.copy_elements(src.add(key * stride), dst.add(key * packed_stride), len)
                };
            }
            (block.starts[operand], block.strides[operand]) = (dst, packed_stride);
            dst = dst.wrapping_add(KV_BLOCK_LEN * packed_stride);
        }
    }
}

/// One online softmax step: replaces the scores by weights, and rescales the accumulators to the
/// new maximum.
///
/// # Safety
/// The pointers of `context` are valid, and `row_stride` and `state` belong to its panel.
#[inline(always)]
unsafe fn update_softmax<S: SimdExt>(
    simd: S,
    context: &TileContext<'_>,
    row_stride: usize,
    state: PanelState,
) {
    let count = context.block.keys.len();
    for lane in context.panel.vector_offsets::<S>() {
        // SAFETY: `lane + LANES <= row_stride`.
        unsafe {
            let (scores, previous_max) =
                (context.scores.add(lane), simd.load(state.maxima.add(lane)));
            let block_max = reduce_vectors::<S, FastMax>(
                simd,
                count,
                #[inline(always)]
                |key| simd.load(scores.add(key * row_stride)),
            );
            let max = math::clamp_min::<S>(block_max, previous_max);
            let block_sum = reduce_vectors::<S, Sum>(
                simd,
                count,
                #[inline(always)]
                |key| {
                    let weight =
                        math::exp_nonpositive(simd, simd.load(scores.add(key * row_stride)) - max);
                    simd.store(scores.add(key * row_stride), weight);
                    weight
                },
            );
            let mut exp_sum = simd.load(state.exp_sums.add(lane));
            if (!max.simd_eq(previous_max) & !exp_sum.simd_eq(0.0)).any_true() {
                let correction = math::exp_nonpositive(simd, previous_max - max);
                exp_sum *= correction;
                for channel in 0..context.attention.v_head_dim {
                    let acc = state.acc.add(channel * row_stride + lane);
                    simd.store(acc, simd.load(acc) * correction);
                }
            }
            simd.store(state.maxima.add(lane), max);
            simd.store(state.exp_sums.add(lane), exp_sum + block_sum);
        }
    }
}

/// Normalizes and stores the outputs of `panel`, and their log-sum-exps if requested.
///
/// # Safety
/// `state` belongs to `panel`, and `arena` is valid for `required_arena_len`.
#[inline(always)]
unsafe fn write_output<S: SimdExt>(
    simd: S,
    attn: &Attention,
    arena: *mut f32,
    panel: &Panel,
    state: PanelState,
) {
    for lane in panel.vector_offsets::<S>() {
        // SAFETY: the accumulators are padded, and the outputs end within `required_arena_len`.
        unsafe {
            let exp_sum = simd.load(state.exp_sums.add(lane));
            let (is_zero, inverse_sum) = (attn.is_zeroed(simd, exp_sum), simd.splat(1.0) / exp_sum);
            panel.unpack_rows(
                simd,
                arena,
                &attn.out_rows,
                attn.v_head_dim,
                lane,
                #[inline(always)]
                |channel| {
                    let acc = simd.load(state.acc.add(channel * panel.row_stride + lane));
                    is_zero.select(simd.splat(0.0), acc * inverse_sum)
                },
            );
            if let Some(table) = &attn.log_sum_exp_offsets {
                let log_sum_exps = simd.load(state.maxima.add(lane)) + math::log(simd, exp_sum);
                let offsets = &table[panel.rows.start + lane..panel.rows.end];
                for (&offset, &log_sum_exp) in offsets.iter().zip(log_sum_exps.as_slice()) {
                    *arena.add(offset as usize) = log_sum_exp;
                }
            }
        }
    }
}
