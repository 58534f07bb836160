//! Builds the body of a `Scan` or `If` primitive as a separate graph.

use std::rc::Rc;

use pulsenn_graph::op::{Body, Scan};
use pulsenn_graph::passes::is_constant;
use pulsenn_graph::{Bindings, Builder, DType, Def, Dim, Graph, Op, Result, Type, Value};

use crate::import::{GraphContext, Importer, LoopCounter, OnnxValue};
use crate::load::{Slot, Subgraph};

/// How a body input relates to its operand in the enclosing graph.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum InputKind {
    /// A loop-carried state, whose initial value is the operand.
    State,
    /// One slice of the operand's leading axis in each iteration.
    Scanned,
    /// The operand itself.
    Invariant,
}

/// A body under construction.
pub(super) struct BodyBuilder {
    pub builder: Builder,
    /// The outer operand and the kind of each input of `builder`.
    inputs: Vec<(Value, InputKind)>,
    context: Rc<GraphContext>,
    /// The value inside the body of each captured slot.
    captures: Vec<(Slot, OnnxValue)>,
}

/// A `Gather` at the loop counter, which a scanned input replaces.
struct GatheredFrames {
    /// The output of the `Gather` in the body.
    frame: Value,
    /// The frames of all iterations in the enclosing graph, along a leading axis.
    stacked_frames: Value,
}

impl BodyBuilder {
    pub fn new(outer: &Builder) -> Self {
        let mut builder = Builder::new();
        builder.set_origin(outer.origin().clone());
        let context = Rc::new(GraphContext::for_body(None));
        Self { builder, inputs: Vec::new(), context, captures: Vec::new() }
    }

    /// The outer operand of each body input.
    pub fn operands(&self) -> Vec<Value> {
        self.inputs.iter().map(|&(operand, _)| operand).collect()
    }

    pub fn count_inputs(&self, kind: InputKind) -> usize {
        self.inputs.iter().filter(|input| input.1 == kind).count()
    }

    /// Adds a body input for `operand`, a value of `outer`.
    pub fn add_input(&mut self, outer: &Builder, operand: Value, kind: InputKind) -> Value {
        let ty = outer.ty(operand);
        self.inputs.push((operand, kind));
        let shape = &ty.shape[usize::from(kind == InputKind::Scanned)..];
        self.builder.input("", Type::new(ty.dtype, shape))
    }

    /// Adds the iteration number of a loop with `trip_count` iterations as a scanned input.
    pub fn add_loop_counter(&mut self, outer: &mut Builder, trip_count: &Dim) -> Result<Value> {
        let indices = outer.add(Op::Range { len: trip_count.clone() }, &[])?;
        let value = self.add_input(outer, indices, InputKind::Scanned);
        let counter = LoopCounter { value, trip_count: trip_count.clone() };
        self.context = Rc::new(GraphContext::for_body(Some(counter)));
        Ok(value)
    }

    /// Makes the outer `value` available in the body. Constants and sizes are copied so that they
    /// still fold, and so are the nodes that decode a weight, so that it stays in low precision.
    fn capture_tensor(&mut self, outer: &Builder, value: Value) -> Result<Value> {
        if let Some(tensor) = outer.as_constant(value) {
            return Ok(self.builder.constant(tensor.clone()));
        }
        if is_constant(outer, value) && has_low_precision_source(outer, value) {
            return self.copy_expression(outer, value);
        }
        let (Some(dims), Some(shape)) =
            (outer.symbolic_elements(value), outer.ty(value).static_shape())
        else {
            return Ok(self.add_input(outer, value, InputKind::Invariant));
        };
        let sizes = self.builder.symbolic_tensor(&shape, dims)?;
        self.builder.cast(sizes, outer.ty(value).dtype)
    }

    fn copy_expression(&mut self, outer: &Builder, value: Value) -> Result<Value> {
        let Some(node) = outer.producer(value) else { return self.capture_tensor(outer, value) };
        let operands = node.inputs.iter().map(|&operand| self.copy_expression(outer, operand));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        self.builder.add(node.op.clone(), &operands)
    }

    /// Makes the tensors of the outer `value` available in the body.
    pub fn capture_value(&mut self, outer: &Builder, value: &OnnxValue) -> Result<OnnxValue> {
        use OnnxValue::*;
        let mut capture = |tensor: &Value| self.capture_tensor(outer, *tensor);
        Ok(match value {
            Tensor(tensor) => Tensor(capture(tensor)?),
            SubByte(tensor, bits) => SubByte(capture(tensor)?, *bits),
            StackedSequence(tensor) => StackedSequence(capture(tensor)?),
            Sequence(tensors) => {
                Sequence(Rc::new(tensors.iter().map(capture).collect::<Result<_>>()?))
            }
            // Any use of this value fails, after which the enclosing loop is unrolled.
            LoopSequence { .. } => LoopSequence { state_index: usize::MAX, appended: Vec::new() },
            Absent => Absent,
        })
    }

    /// Captures the current values of `slots` for [`import_subgraph`](Self::import_subgraph).
    pub fn capture_slots(&mut self, importer: &Importer, slots: &[Slot]) -> Result<()> {
        for &slot in slots {
            let value = self.capture_value(&importer.builder, &importer.values[slot])?;
            self.captures.push((slot, value));
        }
        Ok(())
    }

    /// Adds the nodes of `graph` to the body, and returns its outputs. The slots that `graph` reads
    /// from enclosing graphs must have been captured.
    pub fn import_subgraph(
        &mut self,
        importer: &mut Importer,
        graph: &Subgraph,
        inputs: Vec<OnnxValue>,
    ) -> Result<Vec<OnnxValue>> {
        let mut swap_scopes = |importer: &mut Importer| {
            std::mem::swap(&mut importer.builder, &mut self.builder);
            std::mem::swap(&mut importer.context, &mut self.context);
            for (slot, value) in &mut self.captures {
                std::mem::swap(&mut importer.values[*slot], value);
            }
        };
        swap_scopes(importer);
        let outputs = importer.import_subgraph(graph, inputs);
        swap_scopes(importer);
        outputs
    }

    /// Creates the outer operand of each random input that the imported subgraph added. With a
    /// `trip_count`, the operand is scanned, so that each iteration gets new numbers.
    pub fn hoist_random_inputs(
        &mut self,
        importer: &mut Importer,
        trip_count: Option<&Dim>,
    ) -> Result<()> {
        for (_, input) in self.context.take_random_inputs() {
            let (input, kind) = match trip_count {
                Some(trip_count) => (input.with_iteration_axis(trip_count), InputKind::Scanned),
                None => (input, InputKind::Invariant),
            };
            let operand = importer.context.add_random_input(&mut importer.builder, input)?;
            self.inputs.push((operand, kind));
        }
        Ok(())
    }

    /// Adds a `Scan` of `trip_count` iterations to `outer`, and returns its outputs. `outputs` are
    /// the next states followed by the scan outputs. Unused inputs other than states are dropped,
    /// and frames that the body gathers at the loop counter become scanned inputs.
    pub fn into_scan(
        mut self,
        outer: &mut Builder,
        outputs: &[Value],
        trip_count: Dim,
    ) -> Result<Vec<Value>> {
        let gathers = self.find_gathered_frames(outer)?;
        // `finish` renumbers values, so the gathered frames are tracked as extra outputs.
        let frames = gathers.iter().map(|gather| &gather.frame);
        outputs.iter().chain(frames).for_each(|&value| self.builder.output("", value));
        let original = self.builder.finish();
        let frames: Vec<_> =
            original.outputs()[outputs.len()..].iter().map(|port| port.value).collect();
        let is_used = find_used_inputs(&original, outputs.len(), &frames);

        let mut body = BodyBuilder::new(outer);
        let mut arguments: Vec<_> = original.inputs().iter().map(|port| port.value).collect();
        let mut frame_inputs = Vec::new();
        for kind in [InputKind::State, InputKind::Scanned, InputKind::Invariant] {
            let inputs = self.inputs.iter().enumerate().filter(|(_, input)| input.1 == kind);
            for (index, &(operand, _)) in inputs {
                let ty = original.ty(arguments[index]);
                arguments[index] = match kind == InputKind::State || is_used[index] {
                    true => body.add_input(outer, operand, kind),
                    // A placeholder that `finish` removes.
                    false => body.builder.full(ty.dtype, &ty.shape, 0.0)?,
                };
            }
            for gather in gathers.iter().filter(|_| kind == InputKind::Scanned) {
                frame_inputs.push(body.add_input(outer, gather.stacked_frames, kind));
            }
        }
        let results = body.builder.inline_with(
            &original,
            &arguments,
            &Bindings::new(),
            |builder, node, _| {
                let index = frames.iter().position(|frame| node.outputs.contains(frame));
                let Some(index) = index else { return Ok(None) };
                Ok(Some(vec![builder.reshape(frame_inputs[index], original.shape(frames[index]))?]))
            },
        )?;
        results[..outputs.len()].iter().for_each(|&value| body.builder.output("", value));
        let operands = body.operands();
        let scan = Scan {
            state_count: body.count_inputs(InputKind::State),
            scan_input_count: body.count_inputs(InputKind::Scanned),
            body: Body::new(body.builder.finish()),
            steps: trip_count,
        };
        outer.add_many(Op::Scan(scan), &operands)
    }

    /// Finds each `Gather` of a loop-invariant tensor at consecutive indices that advance with the
    /// loop counter, and adds its frames for all iterations to `outer`.
    fn find_gathered_frames(&self, outer: &mut Builder) -> Result<Vec<GatheredFrames>> {
        let Some(counter) = &self.context.loop_counter else { return Ok(Vec::new()) };
        let mut gathers = Vec::new();
        for node in self.builder.nodes() {
            let Op::Gather { axis } = node.op else { continue };
            let data = match *self.builder.def(node.inputs[0]) {
                Def::Input(index) if self.inputs[index].1 == InputKind::Invariant => {
                    self.inputs[index].0
                }
                Def::Constant(ref tensor) => outer.constant(tensor.clone()),
                _ => continue,
            };
            let Some(indices) = counter.match_affine(&self.builder, node.inputs[1]) else {
                continue;
            };
            let (hop, offsets) = (indices.stride, indices.offsets);
            let is_consecutive =
                offsets.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
            let Some(&start @ 0..) = offsets.first().filter(|_| hop > 0 && is_consecutive) else {
                continue;
            };
            let len = counter.trip_count.clone();
            let frames = if offsets.len() == 1 {
                outer.add(Op::Slice { axis, start: start.into(), len, step: hop }, &[data])?
            } else {
                let suffix = outer.slice(data, axis, start, &outer.shape(data)[axis] - start)?;
                let unfold = Op::Unfold { axis, size: offsets.len(), step: hop as usize };
                let frames = outer.add(unfold, &[suffix])?;
                outer.slice(frames, axis, 0, len)?
            };
            let stacked_frames = outer.move_axis(frames, axis, 0)?;
            gathers.push(GatheredFrames { frame: node.outputs[0], stacked_frames });
        }
        Ok(gathers)
    }
}

/// Whether the constant `value` is computed from an 8-bit integer or 16-bit float tensor.
fn has_low_precision_source(graph: &Graph, value: Value) -> bool {
    match graph.producer(value) {
        Some(node) => node.inputs.iter().any(|&operand| has_low_precision_source(graph, operand)),
        None => matches!(graph.ty(value).dtype, DType::I8 | DType::U8 | DType::F16 | DType::BF16),
    }
}

/// For each input of `graph`, whether the first `output_count` outputs depend on it other than
/// through the values in `replaced`.
fn find_used_inputs(graph: &Graph, output_count: usize, replaced: &[Value]) -> Vec<bool> {
    let mut is_used = vec![false; graph.value_count()];
    graph.outputs()[..output_count].iter().for_each(|port| is_used[port.value.index()] = true);
    for node in graph.nodes().iter().rev() {
        if node.outputs.iter().any(|value| is_used[value.index()] && !replaced.contains(value)) {
            node.inputs.iter().for_each(|value| is_used[value.index()] = true);
        }
    }
    graph.inputs().iter().map(|port| is_used[port.value.index()]).collect()
}
