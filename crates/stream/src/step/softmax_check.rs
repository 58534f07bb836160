//! Emits the run-time checks that a softmax over a window equals the softmax over all keys.

use pulsenn_graph::op::{Binary, Reduction, Unary};
use pulsenn_graph::{DType, Error, Op, Result, Value};

use super::StepBuilder;
use crate::analysis::{ReceptiveField, ScoreRole, SoftmaxCheck, Span, StreamRule};

/// The frames that one step of an attention covers.
#[derive(Clone, Copy)]
pub(super) struct AttentionSpans {
    pub queries: Span,
    pub keys: Span,
    /// The last key in the window of each of `queries`.
    pub latest_keys: Span,
}

impl StepBuilder<'_> {
    /// Adds the failure flags of `check` to the step.
    pub(super) fn emit_softmax_check(
        &mut self,
        check: &SoftmaxCheck,
        spans: AttentionSpans,
    ) -> Result<()> {
        let softmax = &self.analysis.graph.nodes()[check.node_index];
        let (scores, mask_value) = (softmax.inputs[0], check.mask_value as f32);
        let key_time = &self.analysis.time_axes(scores)[check.key_time_index];
        let queries =
            ReceptiveField::identity().shifted(check.query_offset).input_span(spans.queries);
        let order_spans =
            |keys| if check.key_time_index == 0 { [keys, queries] } else { [queries, keys] };

        if let Some(min_row_bias) = check.min_row_bias {
            let row_max = if spans.keys.is_empty() {
                self.builder.scalar(DType::F32, f64::NEG_INFINITY)
            } else {
                let bias = self.emit_bias(scores, &order_spans(spans.keys))?;
                let bias = self.builder.cast(bias, DType::F32)?;
                let bias =
                    self.mask_absent_frames(bias, key_time, spans.keys, f64::NEG_INFINITY)?;
                self.builder.reduce(Reduction::Max, bias, &[key_time.axis])?
            };
            let is_masked =
                self.builder.binary_scalar(Binary::LessOrEqual, row_max, min_row_bias)?;
            let message = format!(
                "all keys of a query are masked with the finite value {mask_value:e}, so its \
                 softmax covers the whole input, including future frames, and cannot stream. Leave \
                 each query an unmasked key (remove leading padding), mask with -inf, or run the \
                 model on the whole input"
            );
            self.add_failure_flag(is_masked, Error::invalid(message).with_origin(&softmax.origin))?;
        }
        if let Some(max_score) = check.max_score.filter(|_| !spans.latest_keys.is_empty()) {
            let spans = order_spans(spans.latest_keys);
            let (biased, bias) =
                (self.emit_value(scores, &spans)?, self.emit_bias(scores, &spans)?);
            let unbiased = self.builder.binary(Binary::Sub, biased, bias)?;
            let magnitude = self.builder.unary(Unary::Abs, unbiased)?;
            let limit = self.builder.scalar(self.builder.ty(magnitude).dtype, max_score);
            let exceeds_limit = self.builder.binary(Binary::Less, limit, magnitude)?;
            let message = format!(
                "an attention score exceeds {max_score:.0} in magnitude, so the mask value \
                 {mask_value:e} no longer excludes future frames, and it cannot stream. Mask with \
                 -inf, or run the model on the whole input"
            );
            self.add_failure_flag(
                exceeds_limit,
                Error::invalid(message).with_origin(&softmax.origin),
            )?;
        }
        Ok(())
    }

    /// Emits `F32[1]`, which is 1 if any element of `condition` is true or 1, and 0 otherwise.
    fn emit_any(&mut self, condition: Value) -> Result<Value> {
        let flags = self.builder.cast(condition, DType::F32)?;
        let flags = self.builder.reshape(flags, [self.builder.ty(flags).element_count()])?;
        self.builder.reduce(Reduction::Max, flags, &[0])
    }

    /// Makes the step fail with `error` if any element of the `Bool` tensor `condition` is true.
    fn add_failure_flag(&mut self, condition: Value, error: Error) -> Result<()> {
        let flag = self.emit_any(condition)?;
        // Layers that share a mask share its flag.
        let is_new = self.failure_flags.iter().all(|(other, _)| *other != flag);
        if is_new && self.builder.as_scalar(flag) != Some(0.0) {
            self.failure_flags.push((flag, error));
        }
        Ok(())
    }

    /// Declares the failure flags as one output, if there are any, and returns the error of each.
    ///
    /// No flag is set if the floats among `chunks` are all NaN. They give NaN whichever keys a query
    /// averages, as they do in the whole run.
    pub(super) fn add_failure_output(&mut self, chunks: &[Value]) -> Result<Vec<Error>> {
        let (flags, errors): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.failure_flags).into_iter().unzip();
        if !flags.is_empty() {
            let mut flags = self.builder.concat(&flags, 0)?;
            let mut number_flags = Vec::new();
            for &chunk in chunks {
                if self.builder.ty(chunk).dtype.is_float() {
                    let is_nan = self.builder.unary(Unary::IsNan, chunk)?;
                    let is_number = self.builder.unary(Unary::Not, is_nan)?;
                    number_flags.push(self.emit_any(is_number)?);
                }
            }
            if !number_flags.is_empty() {
                let number_flags = self.builder.concat(&number_flags, 0)?;
                let has_number = self.emit_any(number_flags)?;
                flags = self.builder.binary(Binary::Mul, flags, has_number)?;
            }
            self.builder.output("failure flags", flags);
        }
        Ok(errors)
    }

    /// Emits `spans` of `value` with every score replaced by zero. The result broadcasts to the
    /// shape of those spans. It does not read the scores, which would prevent attention fusion.
    fn emit_bias(&mut self, value: Value, spans: &[Span]) -> Result<Value> {
        let (analysis, role) = (self.analysis, self.analysis.score_role(value));
        let Some(node_index) =
            analysis.producer_index(value).filter(|_| role != ScoreRole::Independent)
        else {
            return self.emit_value(value, spans);
        };
        if let Some(&bias) = self.biases.get(&(value, spans.to_vec())) {
            return Ok(bias);
        }
        let (node, ty) = (&analysis.graph.nodes()[node_index], analysis.graph.ty(value));
        let unit_shape = vec![1.into(); ty.rank()];
        if role == ScoreRole::Score {
            return self.builder.full(ty.dtype, &unit_shape, 0.0);
        }
        let operand_spans = |operand: usize| -> Vec<_> {
            let mut spans = spans.to_vec();
            if let StreamRule::Slice { time_index, start, .. } =
                analysis.node_infos[node_index].rule
            {
                spans[time_index] =
                    ReceptiveField::identity().shifted(start).input_span(spans[time_index]);
            }
            analysis.node_infos[node_index].routes[operand]
                .iter()
                .map(|&time_index| spans[time_index])
                .collect()
        };
        let emit_operand = |(operand, &input)| self.emit_bias(input, &operand_spans(operand));
        let operands =
            node.inputs.iter().enumerate().map(emit_operand).collect::<Result<Vec<_>>>()?;
        let bias = match (&node.op, &analysis.node_infos[node_index].rule) {
            (Op::Expand(_), _) | (_, StreamRule::Slice { .. }) => operands[0],
            (Op::Reshape(_) | Op::Slice { .. }, _)
                if self.builder.ty(operands[0]).element_count().is(1) =>
            {
                self.builder.reshape(operands[0], unit_shape)?
            }
            (Op::Reshape(_) | Op::Slice { .. }, _) => {
                let operand_shape = analysis.span_shape(node.inputs[0], &operand_spans(0));
                let operand = self.builder.expand(operands[0], &operand_shape)?;
                match node.op {
                    Op::Reshape(_) => {
                        self.builder.reshape(operand, analysis.span_shape(value, spans))?
                    }
                    _ => self.builder.add(node.op.clone(), &[operand])?,
                }
            }
            (op, _) => self.builder.add(op.clone(), &operands)?,
        };
        self.biases.insert((value, spans.to_vec()), bias);
        Ok(bias)
    }
}
