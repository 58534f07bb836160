//! The standalone attention call, forward and backward.

use pulsenn_graph::op::{Attention, Band, Binary, Reduction, Zeroed};
use pulsenn_graph::{Builder, DType, Result, Tensor, TensorView, Type};

use super::Lowering;
use super::attention::{BackwardInputs, is_at_most};
use crate::ir::{Buffer, Expression};
use crate::link::link_module;
use crate::{Arena, Compiler};

/// The arguments of [`Compiler::run_attention`]. The caller validates the shapes.
#[derive(Clone, Copy)]
pub struct AttentionCall<'a> {
    /// Queries `[batch, heads, queries, head_dim]`, keys and values. The head count of the keys
    /// and values divides that of the queries.
    pub operands: [TensorView<'a>; 3],
    /// `Bool`s that are true for visible keys, or an additive bias.
    pub mask: Option<TensorView<'a>>,
    /// The factor of the dot products.
    pub scale: f32,
    /// The keys that each query may attend to.
    pub band: Band,
    /// For the backward pass: the output, the log-sum-exp and the output's gradient.
    pub saved: Option<[TensorView<'a>; 3]>,
}

impl Compiler {
    /// Returns the output and each query's log-sum-exp or, with `call.saved`, the gradients of the
    /// three operands.
    pub fn run_attention(&self, arena: &mut Arena, call: AttentionCall<'_>) -> Result<Vec<Tensor>> {
        let AttentionCall { operands, mask, scale, band, saved } = call;
        let inputs: Vec<_> =
            operands.into_iter().chain(mask).chain(saved.into_iter().flatten()).collect();
        let mut ports = Builder::new();
        for input in &inputs {
            ports.input("", Type::new(input.dtype(), input.shape().iter().copied()));
        }
        let mut lowering = Lowering::new(self, &ports, &[])?;
        let expressions: Vec<_> =
            ports.inputs().iter().map(|port| lowering.get_expression(port.value)).collect();
        let (operands, saved) = expressions.split_at(3 + usize::from(mask.is_some()));
        let (floor, zeroed) = (f32::NEG_INFINITY, Zeroed::FullyMasked);
        let attention = Attention { scale, softcap: None, band, floor, zeroed };
        let results = lowering.lower_attention_call(&attention, operands, saved);
        lowering.module.outputs =
            results.iter().map(|result| Some(lowering.materialize_row_major(result))).collect();

        let program = link_module(self, lowering.module)?;
        let mut outputs: Vec<_> =
            results.iter().map(|result| Tensor::zeros(result.dtype(), &result.shape)).collect();
        program.init_arena(arena);
        program.run_borrowed(arena, &inputs, &mut outputs)?;
        Ok(outputs)
    }
}

/// Converts `mask` to an `F32` bias, which is -inf for masked keys.
fn convert_mask_to_bias(mask: &Expression) -> Expression {
    let bias = mask.cast(DType::F32);
    let masked = bias.full_like(f64::NEG_INFINITY);
    match mask.dtype() {
        DType::Bool => mask.select(&bias.full_like(0.0), &masked),
        _ => is_at_most(&bias, Attention::MASK_THRESHOLD).select(&masked, &bias),
    }
}

impl Lowering<'_> {
    /// `inputs` are the operands and the optional mask. `saved` is empty for the forward pass.
    fn lower_attention_call(
        &mut self,
        attention: &Attention,
        inputs: &[Expression],
        saved: &[Expression],
    ) -> Vec<Expression> {
        let (rows_shape, dtype) = (&inputs[0].shape[..3], inputs[0].dtype());
        // The query heads that share a key-value head get an axis of their own.
        let group_heads = |x: &Expression| {
            let group_count = inputs[1].shape[1].min(x.shape[1]);
            let leading = [x.shape[0], group_count, x.shape[1] / group_count];
            x.reshape(&[&leading, &x.shape[2..]].concat())
        };
        let mut operands: Vec<_> = inputs.iter().map(group_heads).collect();
        if let Some(mask) = operands.get_mut(3) {
            *mask = convert_mask_to_bias(mask);
        }
        let quantized = (self.compiler.uses_int8_attention)
            .then(|| self.quantize_queries_and_keys(&operands[0], &operands[1]));
        // The int8 scores exclude the mean key, which offsets each log-sum-exp.
        let apply_mean_offset = |log_sum_exp: Expression, function: Binary| match &quantized {
            Some(quantized) => {
                let offsets =
                    quantized.mean_dots.binary_scalar(Binary::Mul, attention.scale.into());
                log_sum_exp.binary(function, &offsets.reshape(rows_shape))
            }
            None => log_sum_exp,
        };
        let [output, log_sum_exp, output_gradient] = saved else {
            let buffer = Buffer::new_scratch(DType::F32, rows_shape);
            let log_sum_exp = Expression::load(buffer.clone(), DType::F32, rows_shape);
            let output = match &quantized {
                Some(quantized) => {
                    self.lower_int8_attention(attention, &operands, quantized, buffer)
                }
                None => self.lower_attention(attention, &operands, Some(buffer)),
            };
            let output_shape = [rows_shape, &inputs[2].shape[3..]].concat();
            let output = self.materialize(&output.cast(dtype)).reshape(&output_shape);
            return vec![output, apply_mean_offset(log_sum_exp, Binary::Add)];
        };
        let log_sum_exp = self.materialize(&apply_mean_offset(log_sum_exp.clone(), Binary::Sub));
        let backward_inputs = BackwardInputs {
            scored_operands: match &quantized {
                Some(quantized) => [&quantized.queries, &quantized.keys]
                    .map(|rows| self.materialize(&rows.dequantize())),
                None => [operands[0].clone(), operands[1].clone()],
            },
            output: group_heads(output).upcast(),
            log_sum_exp: group_heads(&log_sum_exp.unsqueeze(3)).upcast(),
            output_gradient: group_heads(output_gradient).upcast(),
        };
        let gradients = self.lower_attention_backward(attention, &operands, &backward_inputs);
        let sum_over_group = |(mut gradient, input): (Expression, &Expression)| {
            if gradient.element_count() != input.element_count() {
                gradient = self.lower_reduce(Reduction::Sum, &gradient, &[2]);
            }
            gradient.cast(dtype).reshape(&input.shape)
        };
        gradients.into_iter().zip(inputs).map(sum_over_group).collect()
    }
}
