//! Emits a span of a stateless node's outputs from spans of its operands, by its streaming rule.

use pulsenn_graph::op::{Binary, Body};
use pulsenn_graph::{Bindings, Builder, DType, Dim, Error, Node, Op, Result, Value};

use super::softmax_check::AttentionSpans;
use super::{StepBuilder, StepPosition};
use crate::analysis::{History, KEY, ReceptiveField, Span, StreamRule};

impl StepBuilder<'_> {
    /// Emits the outputs of node `node_index`, for one span of each of its time axes.
    pub(super) fn emit_node(&mut self, node_index: usize, spans: &[Span]) -> Result<Vec<Value>> {
        let analysis = self.analysis;
        let (node, span) = (&analysis.graph.nodes()[node_index], spans[0]);
        let time_axes = analysis.time_axes(node.outputs[0]);
        let output = match analysis.node_infos[node_index].rule {
            StreamRule::NoTimeAxis => {
                return self.emit_op(node, &self.bind_final_lengths(&node.op)?, &[]);
            }
            StreamRule::Framewise => {
                let operands = self.emit_routed_operands(node_index, spans)?;
                let op = match &node.op {
                    Op::Reshape(_) => Op::Reshape(analysis.span_shape(node.outputs[0], spans)),
                    Op::Expand(_) => Op::Expand(analysis.span_shape(node.outputs[0], spans)),
                    op if spans.len() > 1 => op.clone(),
                    op => substitute_frame_count(op, &time_axes[0].len.dim, span.len())?,
                };
                return self.builder.add_many(op, &operands);
            }
            StreamRule::Windowed(field) => {
                return self.emit_op(node, &node.op, &[field.input_span(span)]);
            }
            StreamRule::Prefix(frame_count) => {
                return self.emit_op(node, &node.op, &[Span::new(0, frame_count)]);
            }
            StreamRule::Suffix(frame_count) => self.emit_suffix(node, frame_count)?,
            StreamRule::Slice { time_index, start, step } => {
                let mut input_spans = spans.to_vec();
                input_spans[time_index] =
                    ReceptiveField::sliding(step, start, 1).input_span(spans[time_index]);
                let input = self.emit_value(node.inputs[0], &input_spans)?;
                let (axis, len) = (time_axes[time_index].axis, spans[time_index].len().into());
                self.builder.add(Op::Slice { axis, start: 0.into(), len, step }, &[input])?
            }
            StreamRule::Identity { operand } => self.emit_value(node.inputs[operand], spans)?,
            StreamRule::Reshape(field) => self.emit_reshape(node, field, span)?,
            StreamRule::Pad { before, suffix_len } => {
                self.emit_pad(node, before, suffix_len, span)?
            }
            StreamRule::Concat { streamed_operand, before } => {
                self.emit_concat(node, streamed_operand, before, span)?
            }
            StreamRule::Positions => self.emit_clamped_positions(&time_axes[0], span)?,
            StreamRule::TableLookup { time_index, start, step } => {
                let table = self.emit_routed_operands(node_index, spans)?[0];
                let indices =
                    self.emit_clamped_positions(&time_axes[time_index], spans[time_index])?;
                let indices = self.builder.binary_scalar(Binary::Mul, indices, step as f64)?;
                let indices = self.builder.binary_scalar(Binary::Add, indices, start as f64)?;
                self.builder
                    .add(Op::Gather { axis: time_axes[time_index].axis }, &[table, indices])?
            }
            StreamRule::Gather { field, is_exact } => {
                self.emit_gather(node, field, is_exact, span)?
            }
            StreamRule::Scatter { time_component } => {
                self.emit_scatter(node, time_component, span)?
            }
            StreamRule::CompareLength { .. } if self.is_final() => {
                return self.emit_op(node, &node.op, spans);
            }
            // Before the end of the stream, every position that is computed is below the length.
            StreamRule::CompareLength { position_operand }
                if node.op == Op::Binary(Binary::Min) =>
            {
                self.emit_value(node.inputs[position_operand], spans)?
            }
            StreamRule::CompareLength { position_operand } => {
                let result = position_operand == 0 && node.op != Op::Binary(Binary::Equal);
                self.builder.full(
                    DType::Bool,
                    &analysis.span_shape(node.outputs[0], spans),
                    result.into(),
                )?
            }
            StreamRule::Softmax { key_time_index } => {
                let scores = self.emit_routed_operands(node_index, spans)?[0];
                let (key_time, keys) = (&time_axes[key_time_index], spans[key_time_index]);
                let scores = self.mask_absent_frames(scores, key_time, keys, f64::NEG_INFINITY)?;
                self.builder.add(node.op.clone(), &[scores])?
            }
            StreamRule::Attention(window) => self.emit_attention(node_index, window, span)?,
            StreamRule::Recurrent { .. } | StreamRule::CumSum | StreamRule::ReduceOverTime => {
                return Err(Error::invalid(
                    "a stateful node cannot be evaluated for an arbitrary span",
                ));
            }
        };
        Ok(vec![output])
    }

    /// Substitutes the input lengths in `op`, if this is the final step.
    fn bind_final_lengths(&self, op: &Op) -> Result<Op> {
        op.bind(self.final_lengths().unwrap_or(&Bindings::new()))
    }

    /// Emits the same `spans` of every operand of `node`.
    pub(super) fn emit_operands(&mut self, node: &Node, spans: &[Span]) -> Result<Vec<Value>> {
        node.inputs.iter().map(|&value| self.emit_value(value, spans)).collect()
    }

    /// Applies `op` to `spans` of the operands of `node`.
    fn emit_op(&mut self, node: &Node, op: &Op, spans: &[Span]) -> Result<Vec<Value>> {
        let operands = self.emit_operands(node, spans)?;
        self.builder.add_many(op.clone(), &operands)
    }

    /// Emits each operand of node `node_index` for those of `spans` that its time axes map to.
    fn emit_routed_operands(&mut self, node_index: usize, spans: &[Span]) -> Result<Vec<Value>> {
        let (analysis, node) = (self.analysis, &self.analysis.graph.nodes()[node_index]);
        let emit_operand = |(&value, route): (&Value, &Vec<usize>)| {
            let mut operand_spans: Vec<_> =
                route.iter().map(|&time_index| spans[time_index]).collect();
            // An operand that is constant over time has no route, and any frames of it will do.
            if route.len() < analysis.time_axes(value).len() {
                let outer_len = analysis.time_axes(node.outputs[0])[0].outer_len as i64;
                operand_spans.push(Span::new(0, spans[0].len() * outer_len));
            }
            self.emit_value(value, &operand_spans)
        };
        node.inputs.iter().zip(&analysis.node_infos[node_index].routes).map(emit_operand).collect()
    }

    fn emit_suffix(&mut self, node: &Node, frame_count: i64) -> Result<Value> {
        let end = self.spec.after.produced(node.inputs[0]);
        let span = Span::new((end - frame_count).max(0), end);
        let mut op = self.bind_final_lengths(&node.op)?;
        if let Op::Slice { start, .. } = &mut op {
            *start = &*start - span.start;
        }
        Ok(self.emit_op(node, &op, &[span])?[0])
    }

    /// Flattens the input frames, slices out the elements of `span`, and restores the output shape.
    fn emit_reshape(&mut self, node: &Node, field: ReceptiveField, span: Span) -> Result<Value> {
        let (input_frame_size, output_frame_size) =
            (field.first.denominator, field.first.numerator);
        let input_span = field.input_span(span);
        let input = self.emit_value(node.inputs[0], &[input_span])?;
        let row_len = Dim::from(input_span.len() * input_frame_size);
        let row_count = self.builder.ty(input).element_count().div_floor(&row_len);
        let rows = self.builder.reshape(input, [row_count, row_len])?;
        let offset = span.start * output_frame_size - input_span.start * input_frame_size;
        let rows = self.builder.slice(rows, 1, offset, span.len() * output_frame_size)?;
        self.builder.reshape(rows, self.analysis.span_shape(node.outputs[0], &[span]))
    }

    fn emit_pad(&mut self, node: &Node, before: i64, suffix_len: i64, span: Span) -> Result<Value> {
        let Op::Pad { axis, mode, .. } = node.op else {
            return Err(Error::invalid(format!("expected a Pad node, got {}", node.op.name())));
        };
        let input_len = self.spec.after.produced(node.inputs[0]);
        let requested = Span::new(span.start - before, span.end - before);
        let (left_len, right_len) = ((-requested.start).max(0), (requested.end - input_len).max(0));
        let mut input_span = requested.clipped(input_len);
        if right_len > 0 {
            input_span.start = input_span.start.min(input_len - suffix_len).max(0);
        }
        let input = self.emit_value(node.inputs[0], &[input_span])?;
        let padded = match left_len + right_len {
            0 => input,
            _ => self.builder.pad(input, axis, left_len, right_len, mode)?,
        };
        self.builder.slice(padded, axis, requested.start - input_span.start + left_len, span.len())
    }

    fn emit_concat(
        &mut self,
        node: &Node,
        streamed_operand: usize,
        before: i64,
        span: Span,
    ) -> Result<Value> {
        let input_len = self.spec.after.produced(node.inputs[streamed_operand]);
        let input_span = Span::new(span.start - before, span.end - before).clipped(input_len);
        let start = if span.start < before { 0 } else { streamed_operand };
        let end = if self.is_final() { node.inputs.len() } else { streamed_operand + 1 };
        let operands =
            node.inputs[start..end].iter().map(|&value| self.emit_value(value, &[input_span]));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        self.builder.concat(&operands, self.analysis.time_axes(node.outputs[0])[0].axis)
    }

    fn emit_gather(
        &mut self,
        node: &Node,
        field: ReceptiveField,
        is_exact: bool,
        span: Span,
    ) -> Result<Value> {
        let (data, mut data_span) = (node.inputs[0], field.input_span(span));
        if self.is_final() {
            let Span { start, end, .. } = self.available_frames(data);
            data_span = Span::new(start.max(data_span.start.min(end - 2)), end);
        }
        let (frames, indices) =
            (self.emit_value(data, &[data_span])?, self.emit_value(node.inputs[1], &[span])?);
        let first_frame = Span::new(data_span.start, data_span.start + 1);
        let first_position = self.emit_positions(&self.analysis.time_axes(data)[0], first_frame)?;
        let first_position = self.builder.reshape(first_position, [0; 0])?;
        let mut indices = self.builder.binary(Binary::Sub, indices, first_position)?;
        if self.is_final() || !is_exact {
            // An index before `data_span` must fail, instead of counting from its end.
            let [zero, out_of_range] =
                [0, data_span.len()].map(|index| self.builder.scalar(DType::I64, index as f64));
            let is_negative = self.builder.binary(Binary::Less, indices, zero)?;
            indices = self.builder.select(is_negative, out_of_range, indices)?;
        }
        self.builder.add(node.op.clone(), &[frames, indices])
    }

    /// Replaces `time_component` of the indices by positions relative to `span`.
    fn emit_scatter(&mut self, node: &Node, time_component: usize, span: Span) -> Result<Value> {
        let (analysis, indices) = (self.analysis, node.inputs[1]);
        let components = analysis.split_scatter_indices(indices).unwrap_or_default().into_iter();
        let mut components =
            components.map(|value| self.emit_value(value, &[span])).collect::<Result<Vec<_>>>()?;
        let shape = self.builder.shape(components[time_component]).to_vec();
        let offsets = self.builder.add(Op::Range { len: span.len().into() }, &[])?;
        let offsets =
            self.reshape_to_axis(offsets, analysis.time_axes(indices)[0].axis, shape.len())?;
        components[time_component] = self.builder.expand(offsets, &shape)?;
        let indices = self.builder.concat(&components, shape.len() - 1)?;
        let data = self.emit_value(node.inputs[0], &[span])?;
        let updates = self.emit_value(node.inputs[2], &[span])?;
        self.builder.add(node.op.clone(), &[data, indices, updates])
    }

    fn emit_attention(
        &mut self,
        node_index: usize,
        window: ReceptiveField,
        queries: Span,
    ) -> Result<Value> {
        let (analysis, at_capacity) = (self.analysis, self.spec.at_capacity);
        let (node, info) = (&analysis.graph.nodes()[node_index], &analysis.node_infos[node_index]);
        let key_time = |operand: usize| {
            let time_index = info.routes[operand].iter().position(|&role| role == KEY).unwrap_or(0);
            &analysis.time_axes(node.inputs[operand])[time_index]
        };
        let (mut keys, mut latest_keys) =
            (window.input_span(queries), window.last_frame_only().input_span(queries));
        keys.start += at_capacity.count_unfilled_frames(analysis, node_index);
        let is_repeating = matches!(self.spec.position, StepPosition::Repeating { .. });
        if !is_repeating {
            let key_count =
                self.final_lengths().and_then(|lengths| key_time(0).len.dim.bind(lengths).known());
            [keys, latest_keys] =
                [keys, latest_keys].map(|span| span.clipped(key_count.unwrap_or(i64::MAX)));
        }
        let is_cached = window.history == History::KvCache;
        if is_cached {
            let capacity =
                window.input_span(Span::new(0, at_capacity.processed[node_index].unwrap_or(0))).end;
            keys = Span {
                start: 0,
                end: if is_repeating { capacity } else { keys.end },
                filled_end: Some(keys.end),
            };
        }
        for check in &info.softmax_checks {
            self.emit_softmax_check(check, AttentionSpans { queries, keys, latest_keys })?;
        }
        let mut operands = self.emit_routed_operands(node_index, &[queries, keys])?;
        // A softmax already gives absent keys zero weight.
        let is_softmax = |&value: &Value| {
            analysis
                .producer_info(value)
                .is_some_and(|info| matches!(info.rule, StreamRule::Softmax { .. }))
        };
        if !node.inputs.iter().any(is_softmax) {
            for (index, operand) in operands.iter_mut().enumerate() {
                // The unwritten frames of a KV cache are zero.
                if !is_cached || info.routes[index].len() > 1 {
                    *operand = self.mask_absent_frames(*operand, key_time(index), keys, 0.0)?;
                }
            }
        }
        self.builder.add(node.op.clone(), &operands)
    }
}

/// Replaces `len` by `frame_count` in `op` and its bodies. Every symbolic dim must be a multiple of `len`.
fn substitute_frame_count(op: &Op, len: &Dim, frame_count: i64) -> Result<Op> {
    let substitute = |dim: &Dim| match dim.known() {
        Some(_) => Ok(dim.clone()),
        None => dim.div_exact(len).map(|multiple| multiple * frame_count).ok_or_else(|| {
            Error::unsupported(format!("its dim {dim} is not a multiple of its frame count {len}"))
        }),
    };
    let mut op = op.clone();
    for dim in op.dims_mut() {
        *dim = substitute(dim)?;
    }
    for body in op.bodies_mut() {
        let (mut builder, mut value_map) = (Builder::new(), vec![None; body.value_count()]);
        for port in body.inputs() {
            let mut ty = body.ty(port.value).clone();
            ty.shape = ty.shape.iter().map(substitute).collect::<Result<_>>()?;
            value_map[port.value.index()] = Some(builder.input(&port.name, ty));
        }
        for value in body.values() {
            if let Some(tensor) = body.as_constant(value) {
                value_map[value.index()] = Some(builder.constant(tensor.clone()));
            }
        }
        for node in body.nodes() {
            builder.set_origin(node.origin.clone());
            let operands: Vec<_> =
                node.inputs.iter().flat_map(|value| value_map[value.index()]).collect();
            let outputs =
                builder.add_many(substitute_frame_count(&node.op, len, frame_count)?, &operands)?;
            for (value, output) in node.outputs.iter().zip(outputs) {
                value_map[value.index()] = Some(output);
            }
        }
        for output in body.outputs().iter().flat_map(|port| value_map[port.value.index()]) {
            builder.output("", output);
        }
        *body = Body::new(builder.finish());
    }
    Ok(op)
}
