//! The state between steps: frame histories, recurrent states and accumulators.

use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{DType, Dim, Error, Node, Op, Result, Type, Value};

use super::{FrameBuffer, StepBuilder};
use crate::analysis::{Availability, Span, StreamAnalysis, StreamRule};
use crate::schedule::Progress;

/// What a state tensor holds.
enum StateSlot {
    /// The retained frames of a model value.
    History(Value),
    /// A node's recurrent state or accumulator.
    Node { node_index: usize, state_index: usize },
}

/// Float sums accumulate in `f64`, so that they do not drift over hours, and integer sums in 64
/// bits, so that the sum of a mean does not overflow.
fn choose_accumulator_dtype(dtype: DType) -> DType {
    match dtype {
        _ if dtype.is_float() => DType::F64,
        DType::Bool | DType::U64 => dtype,
        _ => DType::I64,
    }
}

fn count_bytes(ty: &Type) -> usize {
    ty.element_count().size().unwrap_or(0).saturating_mul(ty.dtype.size())
}

impl StreamAnalysis {
    /// Returns the state tensors at `progress`, apart from KV caches, in the order of a step's ports.
    fn list_state_slots(&self, progress: &Progress) -> Vec<(StateSlot, Type)> {
        let mut slots = Vec::new();
        for value in self.graph.values().filter(|&value| !progress.history(value).is_empty()) {
            slots.push((
                StateSlot::History(value),
                self.buffer_type(value, progress.history(value).len()),
            ));
        }
        for (node_index, (node, info)) in
            self.graph.nodes().iter().zip(&self.node_infos).enumerate()
        {
            let output_type = self.graph.ty(node.outputs[0]);
            let accumulator_type =
                || output_type.with_dtype(choose_accumulator_dtype(output_type.dtype));
            let types = match (&info.rule, &node.op) {
                _ if progress.processed[node_index].is_none() => continue,
                (StreamRule::Recurrent { state_operands }, _) => state_operands
                    .iter()
                    .map(|&operand| self.graph.ty(node.inputs[operand]).clone())
                    .collect(),
                (StreamRule::CumSum, Op::CumSum { axis }) => {
                    vec![accumulator_type().with_axis(*axis, 1)]
                }
                (StreamRule::ReduceOverTime, _) => vec![accumulator_type()],
                _ => continue,
            };
            for (state_index, ty) in types.into_iter().enumerate() {
                slots.push((StateSlot::Node { node_index, state_index }, ty));
            }
        }
        slots
    }

    /// Converts `state` from the layout at `old` to that at `new`, whose histories start earlier.
    /// The added frames are before frame 0, and are zero.
    pub fn extend_histories(&self, mut state: &[u8], old: &Progress, new: &Progress) -> Vec<u8> {
        let mut extended = Vec::new();
        for ((slot, old_type), (_, new_type)) in
            self.list_state_slots(old).iter().zip(self.list_state_slots(new))
        {
            let row_count = match *slot {
                StateSlot::History(value) if *old_type != new_type => {
                    let shape = old_type.static_shape().unwrap_or_default();
                    shape[..self.time_axes(value)[0].buffer_axis()].iter().product()
                }
                _ => 1,
            };
            for _ in 0..row_count {
                let (row, rest) = state.split_at(count_bytes(old_type) / row_count);
                extended.resize(extended.len() + count_bytes(&new_type) / row_count - row.len(), 0);
                extended.extend_from_slice(row);
                state = rest;
            }
        }
        extended
    }

    /// Returns the size of the state at `progress`, with KV caches that are full at `at_capacity`.
    pub fn count_state_bytes(&self, progress: &Progress, at_capacity: &Progress) -> usize {
        let caches = self
            .cached_values
            .iter()
            .map(|&value| self.cache_type(value, at_capacity.produced(value)));
        let types = self.list_state_slots(progress).into_iter().map(|(_, ty)| ty).chain(caches);
        types.fold(0, |total, ty| total.saturating_add(count_bytes(&ty)))
    }
}

impl StepBuilder<'_> {
    /// Declares the state before the step, and returns the size of each tensor.
    pub(super) fn add_state_inputs(&mut self) -> Vec<usize> {
        let (analysis, before) = (self.analysis, self.spec.before);
        let add_input = |(slot, ty): (StateSlot, Type)| {
            let (byte_count, input) = (count_bytes(&ty), self.builder.input("state", ty));
            match slot {
                StateSlot::Node { node_index, .. } => self.node_states[node_index].push(input),
                StateSlot::History(value)
                    if *analysis.availability(value) == Availability::AfterPrefix =>
                {
                    self.untimed_values[value.index()] = Some(input);
                }
                StateSlot::History(value) => {
                    let first_frame = before.history(value).start;
                    self.frame_buffers[value.index()] =
                        Some(FrameBuffer { frames: input, first_frame });
                }
            }
            byte_count
        };
        analysis.list_state_slots(before).into_iter().map(add_input).collect()
    }

    /// Declares the state after the step, and returns the size of each tensor.
    pub(super) fn add_state_outputs(&mut self) -> Result<Vec<usize>> {
        let (analysis, after) = (self.analysis, self.spec.after);
        let add_output = |(slot, ty): (StateSlot, Type)| {
            let output = match slot {
                StateSlot::Node { node_index, state_index } => {
                    self.node_states[node_index][state_index]
                }
                StateSlot::History(value)
                    if *analysis.availability(value) == Availability::AfterPrefix =>
                {
                    self.emit_value(value, &[])?
                }
                StateSlot::History(value) => {
                    let origin = analysis.graph.producer(value).map(|node| node.origin.clone());
                    self.builder.set_origin(origin.unwrap_or_default());
                    self.slice_buffer(value, after.history(value))?
                }
            };
            self.builder.output("state", output);
            Ok(count_bytes(&ty))
        };
        analysis.list_state_slots(after).into_iter().map(add_output).collect()
    }

    /// Advances node `node_index` by `span`, which may be empty, and returns the outputs that exist.
    pub(super) fn emit_stateful_node(
        &mut self,
        node_index: usize,
        span: Span,
    ) -> Result<Vec<Option<Value>>> {
        let node = &self.analysis.graph.nodes()[node_index];
        match (&self.analysis.node_infos[node_index].rule, &node.op) {
            (StreamRule::Recurrent { state_operands }, _) => {
                self.emit_recurrent(node_index, state_operands, span)
            }
            (_, Op::CumSum { axis }) => Ok(vec![self.emit_cumsum(node_index, *axis, span)?]),
            (_, Op::Reduce { reduction, .. }) => {
                Ok(vec![self.emit_reduction(node_index, *reduction, span)?])
            }
            (_, Op::MatMul) => Ok(vec![self.emit_reduction(node_index, Reduction::Sum, span)?]),
            (_, op) => {
                Err(Error::invalid(format!("expected a stateful operator, got {}", op.name())))
            }
        }
    }

    fn emit_recurrent(
        &mut self,
        node_index: usize,
        state_operands: &[usize],
        span: Span,
    ) -> Result<Vec<Option<Value>>> {
        let (analysis, node) = (self.analysis, &self.analysis.graph.nodes()[node_index]);
        if self.spec.before.processed[node_index].is_none() {
            let initial_states =
                state_operands.iter().map(|&operand| self.emit_value(node.inputs[operand], &[]));
            self.node_states[node_index] = initial_states.collect::<Result<_>>()?;
        }
        let is_state =
            |&output: &usize| *analysis.availability(node.outputs[output]) == Availability::AtEnd;
        let state_outputs: Vec<_> = (0..node.outputs.len()).filter(is_state).collect();
        let mut outputs = vec![None; node.outputs.len()];
        if !span.is_empty() {
            let emit_operand =
                |(operand, &value)| match state_operands.iter().position(|&other| other == operand)
                {
                    Some(state_index) => Ok(self.node_states[node_index][state_index]),
                    None => self.emit_value(value, &[span]),
                };
            let operands =
                node.inputs.iter().enumerate().map(emit_operand).collect::<Result<Vec<_>>>()?;
            let mut op = node.op.clone();
            if let Op::Scan(scan) = &mut op {
                scan.steps = span.len().into();
            }
            let results = self.builder.add_many(op, &operands)?;
            self.node_states[node_index] =
                state_outputs.iter().map(|&output| results[output]).collect();
            outputs = results.into_iter().map(Some).collect();
        }
        for (&output, &state) in state_outputs.iter().zip(&self.node_states[node_index]) {
            outputs[output] = Some(state);
        }
        Ok(outputs)
    }

    /// Returns the accumulator of node `node_index` for results of type `ty`. In the node's first
    /// step it is filled with `identity`.
    fn emit_accumulator(&mut self, node_index: usize, ty: &Type, identity: f64) -> Result<Value> {
        if self.node_states[node_index].is_empty() {
            let accumulator =
                self.builder.full(choose_accumulator_dtype(ty.dtype), &ty.shape, identity)?;
            self.node_states[node_index].push(accumulator);
        }
        Ok(self.node_states[node_index][0])
    }

    fn emit_cumsum(&mut self, node_index: usize, axis: usize, span: Span) -> Result<Option<Value>> {
        let input = self.analysis.graph.nodes()[node_index].inputs[0];
        let ty = self.analysis.graph.ty(input).with_axis(axis, 1);
        let accumulator = self.emit_accumulator(node_index, &ty, 0.0)?;
        if span.is_empty() {
            return Ok(None);
        }
        let frames = self.emit_value(input, &[span])?;
        let mut sums = self.builder.cast(frames, choose_accumulator_dtype(ty.dtype))?;
        if span.len() > 1 {
            sums = self.builder.add(Op::CumSum { axis }, &[sums])?;
        }
        sums = self.builder.binary(Binary::Add, sums, accumulator)?;
        self.node_states[node_index][0] = self.builder.slice(sums, axis, span.len() - 1, 1)?;
        self.builder.cast(sums, ty.dtype).map(Some)
    }

    /// Accumulates `span`, and in the final step returns the result.
    fn emit_reduction(
        &mut self,
        node_index: usize,
        reduction: Reduction,
        span: Span,
    ) -> Result<Option<Value>> {
        let node = &self.analysis.graph.nodes()[node_index];
        let ty = self.analysis.graph.ty(node.outputs[0]);
        let (function, identity) = match reduction {
            Reduction::Sum | Reduction::Mean => (Binary::Add, 0.0),
            Reduction::Product => (Binary::Mul, 1.0),
            Reduction::Max if ty.dtype == DType::Bool => (Binary::Max, 0.0),
            Reduction::Max => (Binary::Max, f64::NEG_INFINITY),
            Reduction::Min => (Binary::Min, f64::INFINITY),
        };
        let mut accumulator = self.emit_accumulator(node_index, ty, identity)?;
        if !span.is_empty() {
            let partial = self.emit_partial_reduction(node, span)?;
            let partial = self.builder.cast(partial, choose_accumulator_dtype(ty.dtype))?;
            accumulator = self.builder.binary(function, accumulator, partial)?;
            self.node_states[node_index][0] = accumulator;
        }
        let Some(lengths) = self.final_lengths() else { return Ok(None) };
        if let Op::Reduce { reduction: Reduction::Mean, axes } = &node.op {
            let shape = self.analysis.graph.shape(node.inputs[0]);
            let count = axes.iter().map(|&axis| &shape[axis]).product::<Dim>().bind(lengths);
            // The mean of no integers is zero.
            let count = count.known().unwrap_or(0).max(i64::from(!ty.dtype.is_float()));
            accumulator = self.builder.binary_scalar(Binary::Div, accumulator, count as f64)?;
        }
        self.builder.cast(accumulator, ty.dtype).map(Some)
    }

    /// Applies `node` to `span` of its operands, with a mean replaced by a sum.
    fn emit_partial_reduction(&mut self, node: &Node, span: Span) -> Result<Value> {
        let mut operands = self.emit_operands(node, &[span])?;
        for operand in &mut operands {
            let dtype = match self.builder.ty(*operand).dtype {
                DType::F16 | DType::BF16 | DType::F32 => DType::F32,
                dtype if node.op == Op::MatMul => dtype,
                dtype => choose_accumulator_dtype(dtype),
            };
            *operand = self.builder.cast(*operand, dtype)?;
        }
        let mut op = node.op.clone();
        if let Op::Reduce { reduction: reduction @ Reduction::Mean, .. } = &mut op {
            *reduction = Reduction::Sum;
        }
        self.builder.add(op, &operands)
    }
}
