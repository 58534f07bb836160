//! The attention kernel for any head size on any adapter, and for the backward pass.

use pulsenn_graph::DType;
use pulsenn_graph::op::Binary;

use super::{AttentionKernel, AttentionTile, ScoreVector, VALUES, int8};
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::kernels::all_reduce::emit_all_reduce;
use crate::codegen::kernels::register_tile::{Multiplication, RegisterTile, ThreadGrid};
use crate::codegen::kernels::shared_tile::{SharedTile, assign_tile_offsets, emit_k_loop};
use crate::ir::INT8_KEY_BLOCK;

/// The keys of a tile.
const KEY_COUNT: usize = INT8_KEY_BLOCK;
/// The threads that share a query. Each has one vector of its scores.
const THREADS_PER_ROW: usize = KEY_COUNT / 4;

#[derive(Clone, Copy)]
struct Variant {
    query_count: usize,
    /// The threads along the queries.
    threads_m: usize,
    /// The K extent of the operand tiles.
    k_len: usize,
    max_column_count: usize,
}

/// Fastest first. The last one needs under 16 KiB of workgroup memory.
const VARIANTS: [Variant; 2] = [
    Variant { query_count: 64, threads_m: 16, k_len: 16, max_column_count: 128 },
    Variant { query_count: 16, threads_m: 4, k_len: 16, max_column_count: 64 },
];

pub(super) fn generate_variants(
    kernel: &AttentionKernel<'_>,
) -> impl Iterator<Item = (ShaderBuilder, AttentionTile)> {
    VARIANTS.into_iter().map(|variant| generate_variant(kernel, variant))
}

/// Combines each of `variables`, one per row, among the threads that share those rows.
fn emit_row_all_reduce(shader: &mut ShaderBuilder, variables: &[String], function: Binary) {
    emit_all_reduce(shader, variables, function, DType::F32, "1u"..&format!("{THREADS_PER_ROW}u"));
}

/// The variables of the online softmax, for each of the thread's rows.
struct SoftmaxState {
    row_maxima: Vec<String>,
    /// The sums of the thread's own weights.
    row_sums: Vec<String>,
}

impl SoftmaxState {
    /// Replaces `scores` by their weights, and rescales `output` to the new maxima. Returns the
    /// largest weight of each row in this tile.
    fn emit_update(
        &self,
        shader: &mut ShaderBuilder,
        scores: &[ScoreVector],
        output: &RegisterTile,
    ) -> Vec<String> {
        let emit_max =
            |scores: &ScoreVector| shader.emit_var(&format!("max_component({})", scores.variable));
        let tile_maxima: Vec<_> = scores.iter().map(emit_max).collect();
        emit_row_all_reduce(shader, &tile_maxima, Binary::Max);
        let update_row = |(row, tile_max): (usize, &String)| {
            let (scores, row_max, row_sum) =
                (&scores[row].variable, &self.row_maxima[row], &self.row_sums[row]);
            let new_max = shader.emit_let(format!("max({row_max}, {tile_max})"));
            let rescale = shader.emit_let(format!("exp({row_max} - {new_max})"));
            output.rows[row].iter().for_each(|acc| emit!(shader, "{acc} *= {rescale};"));
            emit!(
                shader,
                "{row_max} = {new_max};\n{scores} = exp({scores} - {new_max});\n\
                 {row_sum} = {row_sum} * {rescale} + dot({scores}, vec4(1.0));"
            );
            format!("exp({tile_max} - {new_max})")
        };
        tile_maxima.iter().enumerate().map(update_row).collect()
    }
}

fn generate_variant(
    kernel: &AttentionKernel<'_>,
    variant: Variant,
) -> (ShaderBuilder, AttentionTile) {
    let Variant { query_count, threads_m, k_len, max_column_count } = variant;
    let (is_int8, grid) = (kernel.op.is_int8(), ThreadGrid { m: threads_m, n: THREADS_PER_ROW });
    let column_count = kernel.sizes.v_head_dim.next_multiple_of(4 * grid.n).min(max_column_count);
    let tile = AttentionTile { query_count, key_count: KEY_COUNT, column_count };
    let mut shader = kernel.start_shader(grid.m * grid.n, tile);
    grid.emit_coordinates(&mut shader);

    // The values, and each pair of queries and keys, use the same memory in turn.
    let k_len = if is_int8 { KEY_COUNT / 4 } else { k_len };
    let attach_operand = |shader: &mut ShaderBuilder, operand_index: usize, outer_len: usize| {
        kernel.attach_operand(shader, operand_index, SharedTile::new(outer_len, k_len, true, false))
    };
    let values = attach_operand(&mut shader, VALUES, column_count);
    let (mut operands_end, mut pairs) = (values.vector_count(), Vec::new());
    for &index in kernel.list_query_operands() {
        let mut tiles = [
            attach_operand(&mut shader, index, query_count),
            attach_operand(&mut shader, index + 1, KEY_COUNT),
        ];
        operands_end = operands_end.max(assign_tile_offsets(&mut tiles, 0));
        let head_dim = kernel.dispatch.operands[index].shape[kernel.batch_axes.len() + 1];
        pairs.push((tiles, shader.add_parameter(head_dim)));
    }
    let (mut weights, vector_type, multiplication) = if is_int8 {
        int8::emit_value_loaders(kernel, &mut shader);
        (SharedTile::new(query_count, k_len, false, false), "vec4<i32>", Multiplication::PackedInt8)
    } else {
        (SharedTile::new(query_count, KEY_COUNT, true, false), "vec4<f32>", Multiplication::F32)
    };
    shader.declare_shared("tiles", vector_type, assign_tile_offsets([&mut weights], operands_end));

    let output =
        RegisterTile::new(&mut shader, grid, Multiplication::F32, query_count, column_count);
    let [row_maxima, row_sums] = ["lowest_visible_score()", "0.0"]
        .map(|initial| output.rows.iter().map(|_| shader.emit_var(initial)).collect());
    let softmax = SoftmaxState { row_maxima, row_sums };
    shader.emit_block(
        &format!("for (var key = key_first; key < key_end; key += {KEY_COUNT}u)"),
        |shader| {
            let emit_dots = |([queries, keys], head_dim): &([SharedTile; 2], String)| {
                let dots = RegisterTile::new(shader, grid, multiplication, query_count, KEY_COUNT);
                emit_k_loop(
                    shader,
                    &[(queries, "row"), (keys, "key")],
                    "0u"..head_dim,
                    None,
                    |shader| {
                        dots.emit_multiply(shader, queries, "base", keys);
                    },
                );
                dots
            };
            let dots: Vec<_> = pairs.iter().map(emit_dots).collect();
            let emit_scores = |row: usize| {
                let dots: String =
                    dots.iter().map(|dots| format!(", vec4<f32>({})", dots.rows[row][0])).collect();
                let (query, first_key) = (grid.format_row(row), grid.format_column(0));
                let variable = shader.emit_var(&format!(
                    "compute_scores(batch, row + {query}, key + {first_key}{dots})"
                ));
                ScoreVector { variable, query, first_key }
            };
            let scores: Vec<_> = (0..output.rows.len()).map(emit_scores).collect();
            kernel.emit_band_mask(shader, tile, &scores);
            if kernel.get_softmax().is_some() {
                let max_weights = softmax.emit_update(shader, &scores, &output);
                if is_int8 {
                    return int8::emit_weighted_sum(
                        shader,
                        grid,
                        &scores,
                        &max_weights,
                        [&weights, &values],
                        &output,
                    );
                }
            }
            for (row, ScoreVector { variable, .. }) in scores.iter().enumerate() {
                // The row order of `SharedTile::emit_store`.
                let stored_row =
                    format!("({}u + thread_m)", row % 4 * query_count / 4 + row / 4 * grid.m);
                emit!(
                    shader,
                    "tiles[{}u + {stored_row} * {}u + thread_n] = {variable};",
                    weights.offset,
                    weights.row_stride()
                );
            }
            let tile_end = format!("min(key + {KEY_COUNT}u, key_end)");
            emit_k_loop(shader, &[(&values, "column")], "key"..&tile_end, None, |shader| {
                output.emit_multiply(shader, &weights, "(k_start - key) / 4u", &values);
            });
        },
    );
    if kernel.get_softmax().is_some() {
        emit_row_all_reduce(&mut shader, &softmax.row_sums, Binary::Add);
    }
    output.emit_stores(&mut shader, &[&softmax.row_sums, &softmax.row_maxima]);
    (shader, tile)
}
