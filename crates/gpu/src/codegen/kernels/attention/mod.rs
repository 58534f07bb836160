//! Flash attention: two tiled GEMMs around an online softmax, with no scores in device memory.
//!
//! A masked score is the finite `masked_score()` of `library.wgsl`, so the softmax does no arithmetic
//! on infinities. A row is fully masked if its sum of weights is zero.

mod cooperative;
mod general;
mod int8;

use pulsenn_graph::DType;
use pulsenn_graph::op::Zeroed;

use super::emit_vector_epilogue;
use super::shared_tile::{OperandAxes, SharedTile};
use crate::Capabilities;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::{Kernel, KernelStats};
use crate::ir::{AttentionOp, AttentionSizes, AttentionWeights, Dispatch};

/// The index of the values among the operands.
const VALUES: usize = 2;

struct AttentionKernel<'a> {
    capabilities: Capabilities,
    dispatch: &'a Dispatch,
    op: &'a AttentionOp,
    sizes: AttentionSizes,
    /// The leading axes of every operand.
    batch_axes: Vec<usize>,
}

/// The part of the problem that a workgroup takes in one iteration over the keys.
#[derive(Clone, Copy)]
struct AttentionTile {
    query_count: usize,
    key_count: usize,
    /// Columns of the result.
    column_count: usize,
}

/// A `vec4` variable of scores, with the WGSL of its position in the tile.
struct ScoreVector {
    variable: String,
    query: String,
    first_key: String,
}

/// Generates the first variant that fits the adapter's workgroup memory.
pub(super) fn generate_attention(
    capabilities: Capabilities,
    dispatch: &Dispatch,
    op: &AttentionOp,
) -> Kernel {
    let (sizes, batch_axes) =
        (op.get_sizes(&dispatch.operands), (0..op.dim_order.len() - 2).collect());
    let kernel = AttentionKernel { capabilities, dispatch, op, sizes, batch_axes };
    let general_type = if op.is_int8() { "int8" } else { "f32" };
    let cooperative = cooperative::generate_variants(&kernel).map(|variant| (variant, "f16"));
    let general = general::generate_variants(&kernel).map(|variant| (variant, general_type));
    let ((shader, tile), element_type) = cooperative
        .chain(general)
        .find(|((shader, _), _)| shader.workgroup_bytes <= capabilities.workgroup_bytes)
        .expect("the last general variant fits WebGPU's default limit");

    let AttentionSizes { batch_count, query_count, key_count, qk_head_dim, v_head_dim } = sizes;
    let visible_count: u64 =
        (0..query_count).map(|query| op.band.key_range(query, key_count).len() as u64).sum();
    shader.into_kernel(KernelStats::for_compute_bound(
        format!(
            "attention {batch_count}x{query_count}x{key_count}x{qk_head_dim} {element_type} {}x{}",
            tile.query_count, tile.key_count
        ),
        2 * batch_count as u64 * visible_count * (qk_head_dim + v_head_dim) as u64,
        batch_count
            * query_count.div_ceil(tile.query_count)
            * v_head_dim.div_ceil(tile.column_count),
    ))
}

impl AttentionKernel<'_> {
    /// The rows to set to zero, or `None` if the weights are not a softmax.
    fn get_softmax(&self) -> Option<Zeroed> {
        match self.op.weights {
            AttentionWeights::Softmax(zeroed) | AttentionWeights::Int8Softmax(zeroed) => {
                Some(zeroed)
            }
            AttentionWeights::Scores => None,
        }
    }

    /// The index of the queries of each pair of queries and keys among the operands.
    fn list_query_operands(&self) -> &'static [usize] {
        let has_second_pair = self.get_softmax().is_none() && self.dispatch.operands.len() > 4;
        if has_second_pair { &[0, 3] } else { &[0] }
    }

    /// Makes `tile` a tile of the operand `operand_index`.
    fn attach_operand(
        &self,
        shader: &mut ShaderBuilder,
        operand_index: usize,
        tile: SharedTile,
    ) -> SharedTile {
        let rank = self.batch_axes.len();
        let [outer, k] = if operand_index == VALUES { [rank + 1, rank] } else { [rank, rank + 1] };
        let axes = OperandAxes { batch: &self.batch_axes, outer: &[outer], k: &[k] };
        let operand = &self.dispatch.operands[operand_index];
        tile.attach_operand(shader, &format!("load_operand{operand_index}"), operand, axes)
    }

    /// Starts a shader with the functions `compute_scores` and `store_result`. It declares the
    /// workgroup's `batch`, first `row` and first `column`, and its keys `key_first..key_end`.
    fn start_shader(&self, thread_count: usize, tile: AttentionTile) -> ShaderBuilder {
        let mut shader = ShaderBuilder::new(self.capabilities, thread_count);
        self.emit_score_function(&mut shader);
        self.emit_store_function(&mut shader);
        let AttentionSizes { batch_count, query_count, key_count, v_head_dim, .. } = self.sizes;
        let clamp_diagonal =
            |diagonal: i64| diagonal.clamp(-(query_count as i64) - 1, key_count as i64) as usize;
        let [batch_count, query_tiles, column_tiles, key_count, band_first, band_last] = [
            batch_count,
            query_count.div_ceil(tile.query_count),
            v_head_dim.div_ceil(tile.column_count),
            key_count,
            clamp_diagonal(self.op.band.first.unwrap_or(i64::MIN)),
            clamp_diagonal(self.op.band.last.unwrap_or(i64::MAX)),
        ]
        .map(|value| shader.add_parameter(value));
        let AttentionTile { query_count: rows, key_count: keys, column_count: columns } = tile;
        // Under a causal mask the last queries have the most keys, so they are scheduled first.
        emit!(
            shader,
            "let key_count = {key_count};\nlet band = bitcast<vec2<i32>>(vec2({band_first}, {band_last}));\n\
             let batch = group % {batch_count};\n\
             let column = group / {batch_count} % {column_tiles} * {columns}u;\n\
             let row = ({query_tiles} - 1u - group / {batch_count} / {column_tiles}) * {rows}u;\n\
             let key_first = u32(max(bitcast<i32>(row + {band_first}), 0)) / {keys}u * {keys}u;\n\
             let key_end = min(u32(max(bitcast<i32>(row + {rows}u + {band_last}), 0)), key_count);"
        );
        shader
    }

    /// Emits `compute_scores`, which takes the dot products of one query and four keys, for each pair.
    fn emit_score_function(&self, shader: &mut ShaderBuilder) {
        let (rank, pair_count) = (self.batch_axes.len(), self.list_query_operands().len());
        let scores = self.dispatch.operands.last().expect("the scores are the last operand");
        let parameters: String =
            (0..pair_count).map(|pair| format!(", dots{pair}: vec4<f32>")).collect();
        let signature =
            format!("compute_scores(batch: u32, row: u32, key: u32{parameters}) -> vec4<f32>");
        shader.emit_function(&signature, |shader| {
            let groups = [("batch", &*self.batch_axes), ("row", &[rank]), ("key", &[rank + 1])];
            let point = shader.emit_point(&scores.shape, &groups);
            let points = shader.emit_lanes(&point, 2, 4);
            let lanes = [0, 1, 2, 3].map(|lane| {
                let dots = (0..pair_count).map(|pair| format!("dots{pair}[{lane}]")).collect();
                shader.emit_element_with(scores, &points[lane], dots)
            });
            // Only a bias can mask a score.
            let may_mask = self.get_softmax().is_some() && scores.has_select();
            let function = if may_mask { "make_scores_finite" } else { "" };
            emit!(shader, "return {function}(vec4({}));", lanes.join(", "));
        });
    }

    /// Masks `scores` past the last key or outside the band. Most tiles skip this.
    fn emit_band_mask(
        &self,
        shader: &mut ShaderBuilder,
        tile: AttentionTile,
        scores: &[ScoreVector],
    ) {
        let AttentionTile { query_count: rows, key_count: keys, .. } = tile;
        let header = format!(
            "if key + {keys}u > key_count || i32(key) - i32(row + {rows}u - 1u) < band.x || \
             i32(key + {keys}u - 1u) - i32(row) > band.y"
        );
        let masked = if self.get_softmax().is_some() { "masked_score()" } else { "0.0" };
        shader.emit_block(&header, |shader| {
            for ScoreVector { variable, query, first_key } in scores {
                let is_visible =
                    format!("is_key_visible(row + {query}, key + {first_key}, key_count, band)");
                emit!(shader, "{variable} = select(vec4({masked}), {variable}, {is_visible});");
            }
        });
    }

    /// Emits `store_result`, which takes four weighted sums of values, the sum of their weights, and
    /// the `row_max` that was subtracted from the scores.
    fn emit_store_function(&self, shader: &mut ShaderBuilder) {
        let signature = "store_result(batch: u32, row: u32, column: u32, acc: vec4<f32>, row_sum: f32, row_max: f32)";
        shader.emit_function(signature, |shader| {
            shader.emit_line("let is_fully_masked = bitcast<u32>(row_sum) == 0u;");
            if let Some(output) = self.dispatch.outputs.get(1) {
                let shape = [self.sizes.batch_count, self.sizes.query_count, 1];
                let point = shader.emit_point(&shape, &[("batch", &[0]), ("row", &[1]), ("column", &[2])]);
                let value = "select(row_max + precise_log(row_sum), f32_from_bits(0xff800000u), is_fully_masked)";
                shader.emit_store(output, DType::F32, &[point], &[value.into()]);
            }
            let result = match self.get_softmax() {
                None => "acc",
                Some(Zeroed::Never) => "select(acc / row_sum, vec4(make_nan()), is_fully_masked)",
                Some(Zeroed::FullyMasked) => "select(acc / row_sum, vec4(0.0), is_fully_masked)",
                Some(Zeroed::NonFinite) => "select(acc / row_sum, vec4(0.0), is_fully_masked | is_nan(row_sum))",
            };
            emit!(shader, "let result = {result};");
            let dim_order = &self.op.dim_order;
            let find_position = |axis: usize| dim_order.iter().position(|&other| other == axis);
            let positions: Vec<_> = (0..dim_order.len()).filter_map(find_position).collect();
            let (batch, matrix) = positions.split_at(self.batch_axes.len());
            emit_vector_epilogue(shader, self.dispatch, [batch, &matrix[..1], &matrix[1..]], "result");
        });
    }
}
