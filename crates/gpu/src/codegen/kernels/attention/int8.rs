//! The second GEMM of int8 attention: quantizes the weights, and multiplies them by the values.

use super::{AttentionKernel, ScoreVector, VALUES};
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::kernels::register_tile::{Multiplication, RegisterTile, ThreadGrid};
use crate::codegen::kernels::shared_tile::{
    OperandAxes, SharedTile, emit_k_loop, emit_vector_loader,
};
use crate::ir::{INT8_KEY_BLOCK, INT8_MIN_ABS_MAX, INT8_ZERO_POINT};

/// The functions `(batch, column, key block)` that load the two operands after the values.
const LOADERS: [&str; 2] = ["load_value_scales", "load_value_sums"];

pub(super) fn emit_value_loaders(kernel: &AttentionKernel<'_>, shader: &mut ShaderBuilder) {
    let rank = kernel.batch_axes.len();
    let axes = OperandAxes { batch: &kernel.batch_axes, outer: &[rank + 1], k: &[rank] };
    for (name, operand) in LOADERS.into_iter().zip(&kernel.dispatch.operands[VALUES + 1..]) {
        emit_vector_loader(shader, name, operand, axes, false);
    }
}

/// Adds one key block's weighted values to `output`. `weights` and `max_weights` have an entry for
/// each of the thread's rows. The quantized weights pass through `weight_tile`.
pub(super) fn emit_weighted_sum(
    shader: &mut ShaderBuilder,
    grid: ThreadGrid,
    weights: &[ScoreVector],
    max_weights: &[String],
    [weight_tile, value_tile]: [&SharedTile; 2],
    output: &RegisterTile,
) {
    let emit_scale = |max_weight| {
        shader.emit_let(format!(
            "max({max_weight}, {INT8_MIN_ABS_MAX:e}) / {}.0",
            2 * INT8_ZERO_POINT
        ))
    };
    let scales: Vec<_> = max_weights.iter().map(emit_scale).collect();
    let quantize = |(ScoreVector { variable, .. }, scale): (&ScoreVector, &String)| {
        format!(
            "bitcast<i32>(pack4xI8(vec4<i32>(round({variable} / {scale})) - {INT8_ZERO_POINT}))"
        )
    };
    let packed: Vec<_> = weights.iter().zip(&scales).map(quantize).collect();
    for (block_index, rows) in packed.chunks(4).enumerate() {
        let (start, stride) = (weight_tile.offset + block_index * grid.m, weight_tile.row_stride());
        emit!(
            shader,
            "tiles[{start}u + thread_n * {stride}u + thread_m] = vec4({});",
            rows.join(", ")
        );
    }
    let (m, n) = (weight_tile.outer_len, value_tile.outer_len);
    let dots = RegisterTile::new(shader, grid, Multiplication::PackedInt8, m, n);
    let k_end = format!("(key + {INT8_KEY_BLOCK}u) / 4u");
    emit_k_loop(shader, &[(value_tile, "column")], "key / 4u"..&k_end, None, |shader| {
        dots.emit_multiply(shader, weight_tile, "0u", value_tile);
    });
    for ((output_row, dot_row), scale) in output.rows.iter().zip(&dots.rows).zip(scales) {
        for (vector_index, (acc, dot)) in output_row.iter().zip(dot_row).enumerate() {
            let arguments = format!(
                "(batch, column + {}, key / {INT8_KEY_BLOCK}u)",
                grid.format_column(vector_index)
            );
            let [value_scales, value_sums] =
                LOADERS.map(|loader| shader.emit_let(format!("{loader}{arguments}")));
            // The sums of the values compensate for the weights' zero point.
            emit!(
                shader,
                "{acc} += vec4<f32>({dot} + {INT8_ZERO_POINT} * {value_sums}) * {value_scales} * {scale};"
            );
        }
    }
}
