//! Attention and its gradients.

use pulsenn_graph::DType;
use pulsenn_graph::op::{Attention, Band, Binary, Reduction, Unary};

use super::Lowering;
use super::gemm::MAX_GEMV_ROWS;
use crate::ir::{
    AffineMap, AttentionOp, AttentionWeights, Buffer, Dispatch, Expression, KernelOp, ReduceKind,
};

/// The inputs of the backward pass, besides the forward operands.
pub(super) struct BackwardInputs {
    /// The queries and keys that the forward pass scored. They are dequantized if it ran in int8.
    pub scored_operands: [Expression; 2],
    pub output: Expression,
    /// `[.., queries, 1]`.
    pub log_sum_exp: Expression,
    pub output_gradient: Expression,
}

/// Whether `bias` is at most `threshold`, without a float comparison that involves -inf.
pub(super) fn is_at_most(bias: &Expression, threshold: f32) -> Expression {
    let is_masked = bias.is_negative_infinity();
    if threshold == f32::NEG_INFINITY {
        return is_masked;
    }
    is_masked.binary(Binary::Or, &bias.binary_scalar(Binary::LessOrEqual, threshold.into()))
}

/// The input of the softmax inside the band, from the `dot_products` of queries and keys.
pub(super) fn compute_scores(
    attention: &Attention,
    dot_products: &Expression,
    bias: Option<&Expression>,
) -> Expression {
    let mut scores = dot_products.binary_scalar(Binary::Mul, attention.scale.into());
    if let Some(softcap) = attention.softcap.map(f64::from) {
        let saturated = scores.binary_scalar(Binary::Div, softcap).unary(Unary::Tanh);
        scores = saturated.binary_scalar(Binary::Mul, softcap);
    }
    match bias.map(|bias| bias.expand(&scores.shape)) {
        Some(bias) => {
            is_at_most(&bias, attention.floor).select(&bias, &scores.binary(Binary::Add, &bias))
        }
        None => scores,
    }
}

/// Sets `scores` outside `band` to -inf.
fn mask_outside_band(scores: Expression, band: Band) -> Expression {
    if band == Band::default() {
        return scores;
    }
    let batch_rank = scores.shape.len() - 2;
    let [query_count, key_count] = [0, 1].map(|axis| scores.shape[batch_rank + axis] as i64);
    let first = band.first.map_or(-query_count, |first| first.clamp(-query_count, key_count));
    let last = band.last.map_or(key_count, |last| last.clamp(-query_count, key_count));
    let strides = std::iter::repeat_n(0, batch_rank).chain([-1, 1]);
    let diagonal = AffineMap::new(&scores.shape, -first, strides);
    let band_width = (last + 1 - first).max(0) as usize;
    scores.select_in_range(diagonal, band_width, &scores.full_like(f64::NEG_INFINITY))
}

/// `[broadcast leading axes of operands.., queries, keys]`.
pub(super) fn get_scores_shape(operands: &[Expression]) -> Vec<usize> {
    let batch_rank = operands[0].shape.len() - 2;
    let axis_len = |axis: usize| operands.iter().map(|x| x.shape[axis]).max().unwrap_or(1);
    let matrix_shape = [0, 1].map(|index| operands[index].shape[batch_rank]);
    (0..batch_rank).map(axis_len).chain(matrix_shape).collect()
}

/// Upcasts `x`, and broadcasts it to the leading axes of `scores_shape`.
pub(super) fn broadcast_batch(x: &Expression, scores_shape: &[usize]) -> Expression {
    let batch_rank = scores_shape.len() - 2;
    x.upcast().expand(&[&scores_shape[..batch_rank], &x.shape[batch_rank..]].concat())
}

impl Lowering<'_> {
    /// `operands` are queries, keys, values and an optional bias. `log_sum_exp` is written when the
    /// result is materialized.
    pub(super) fn lower_attention(
        &mut self,
        attention: &Attention,
        operands: &[Expression],
        log_sum_exp: Option<Buffer>,
    ) -> Expression {
        let (shape, zeroed) = (get_scores_shape(operands), attention.zeroed);
        let bias = operands.get(3).map(|bias| self.materialize_unless_cheap(bias).upcast());
        let last_axis = shape.len() - 1;
        // Decoding: two GEMVs around a softmax.
        if shape[last_axis - 1] <= MAX_GEMV_ROWS && log_sum_exp.is_none() {
            let keys = operands[1].upcast().transpose_matrices();
            let dot_products =
                self.lower_matmul(&broadcast_batch(&operands[0], &shape), &keys, false);
            let scores = compute_scores(attention, &dot_products, bias.as_ref());
            let scores = self.materialize(&mask_outside_band(scores, attention.band));
            let softmax = ReduceKind::Softmax { log: false, zeroed };
            let weights = self.lower_row_op(softmax, &scores, &[last_axis]);
            return self.lower_matmul(&weights, &operands[2].upcast(), false);
        }
        let allows_fp16 = self.allows_fp16(&operands[..3]);
        let prepare_operand = |x| broadcast_batch(&self.materialize_unless_cheap(x), &shape);
        let mut operands: Vec<_> = operands[..3].iter().map(prepare_operand).collect();
        // The result takes the layout of the queries, so merging the heads needs no copy.
        let mut dim_order = operands[0].dim_order();
        dim_order.retain(|&axis| axis != last_axis);
        dim_order.push(last_axis);
        let dot_products = Expression::from_accumulator(0, DType::F32, &shape);
        operands.push(compute_scores(attention, &dot_products, bias.as_ref()));
        let op = KernelOp::Attention(AttentionOp {
            weights: AttentionWeights::Softmax(zeroed),
            band: attention.band,
            allows_fp16,
            dim_order: dim_order.clone(),
        });
        let dispatch = Dispatch::new(op, operands, log_sum_exp.into_iter().collect());
        self.defer_dispatch(dispatch, DType::F32).transpose_inverse(&dim_order)
    }

    /// The gradients of the queries, keys and values in `operands`, with the leading axes of the
    /// scores. Each is one dispatch, which recomputes the weights from the log-sum-exp.
    pub(super) fn lower_attention_backward(
        &mut self,
        attention: &Attention,
        operands: &[Expression],
        inputs: &BackwardInputs,
    ) -> [Expression; 3] {
        let shape = get_scores_shape(operands);
        let [q, k, v] = [0, 1, 2].map(|index| broadcast_batch(&operands[index], &shape));
        let [scored_q, scored_k] =
            inputs.scored_operands.each_ref().map(|x| broadcast_batch(x, &shape));
        let output_gradient = broadcast_batch(&inputs.output_gradient, &shape);
        let row_terms = inputs.output.binary(Binary::Mul, &output_gradient);
        let row_dots = self.lower_reduce(Reduction::Sum, &row_terms, &[shape.len() - 1]);

        let [dot_products, weight_gradient] =
            [0, 1].map(|index| Expression::from_accumulator(index, DType::F32, &shape));
        let scores = compute_scores(attention, &dot_products, operands.get(3));
        let weights = scores.binary(Binary::Sub, &inputs.log_sum_exp).unary(Unary::Exp);
        let weights = scores.is_negative_infinity().select(&scores.full_like(0.0), &weights);
        let score_gradient = weight_gradient
            .binary(Binary::Sub, &self.materialize(&row_dots))
            .binary(Binary::Mul, &weights)
            .binary_scalar(Binary::Mul, attention.scale.into());

        let mut defer_gradient = |operands: &[&Expression], band: Band| {
            let op = KernelOp::Attention(AttentionOp {
                weights: AttentionWeights::Scores,
                band,
                allows_fp16: false,
                dim_order: (0..shape.len()).collect(),
            });
            let operands = operands.iter().copied().cloned().collect();
            self.defer_dispatch(Dispatch::new(op, operands, Vec::new()), DType::F32)
        };
        let band = attention.band;
        let transposed_band = Band {
            first: band.last.map(i64::saturating_neg),
            last: band.first.map(i64::saturating_neg),
        };
        let [score_gradient_t, weights_t] =
            [&score_gradient, &weights].map(Expression::transpose_matrices);
        [
            defer_gradient(
                &[&scored_q, &scored_k, &k, &output_gradient, &v, &score_gradient],
                band,
            ),
            defer_gradient(
                &[&scored_k, &scored_q, &q, &v, &output_gradient, &score_gradient_t],
                transposed_band,
            ),
            defer_gradient(&[&scored_k, &scored_q, &output_gradient, &weights_t], transposed_band),
        ]
    }
}
