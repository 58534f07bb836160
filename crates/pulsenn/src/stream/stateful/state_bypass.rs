//! Finds dependence between frames that does not pass through a model's state ports.
//!
//! Calling such a model chunk by chunk loses that dependence at each chunk boundary, although its
//! ports look like those of a stateful model.

use std::sync::Arc;

use pulsenn_graph::op::Cell;
use pulsenn_graph::{Bindings, Dim, Graph, Node, Op, Value};

struct BypassAnalysis<'a> {
    graph: &'a Graph,
    /// The symbol of the chunk's length.
    length: &'a Arc<str>,
    /// Binds `length` to twice itself.
    doubled_length: Bindings,
    /// For each value, whether it is computed from a state input.
    reads_state: Vec<bool>,
    /// For each value without a time axis, whether it is computed from frames of the chunk.
    is_chunk_summary: Vec<bool>,
}

/// Whether `graph` processes a sequence of `length` frames, and the result for a chunk of it depends
/// on other frames in a way that the inputs `state_inputs` do not carry. `returns_sequence` says
/// that its outputs are sequences, even if its guards give them fixed sizes.
pub(super) fn has_state_bypass(
    graph: &Graph,
    length: &Arc<str>,
    state_inputs: &[Value],
    returns_sequence: bool,
) -> bool {
    let mut doubled_length = Bindings::new();
    doubled_length.insert(length.clone(), Dim::symbol(length) * 2);
    let mut analysis = BypassAnalysis {
        graph,
        length,
        doubled_length,
        reads_state: vec![false; graph.value_count()],
        is_chunk_summary: vec![false; graph.value_count()],
    };
    state_inputs.iter().for_each(|value| analysis.reads_state[value.index()] = true);
    // A model that maps each chunk to one result, such as a voice detector, has no whole run to equal.
    let mut is_sequence_model =
        returns_sequence || graph.outputs().iter().any(|port| analysis.has_time_axis(port.value));
    let mut has_bypass = false;
    for node in graph.nodes() {
        is_sequence_model |= matches!(node.op, Op::Rnn { .. } | Op::Scan(_))
            && analysis.is_recurrent_over_time(node);
        has_bypass |= analysis.is_bypass(node);
        analysis.propagate_flags(node);
    }
    is_sequence_model && has_bypass
}

impl BypassAnalysis<'_> {
    fn is_time(&self, dim: &Dim) -> bool {
        dim.bind(&self.doubled_length) != *dim
    }

    /// Whether the sizes `dim` of successive chunks add up to that of their concatenation.
    fn is_additive(&self, dim: &Dim) -> bool {
        !self.is_time(dim) || dim.bind(&self.doubled_length) == dim.clone() * 2
    }

    fn has_time_axis(&self, value: Value) -> bool {
        self.graph.shape(value).iter().any(|dim| self.is_time(dim))
    }

    fn is_recurrent_over_time(&self, node: &Node) -> bool {
        match &node.op {
            Op::Scan(scan) => self.is_time(&scan.steps),
            _ => self.is_time(&self.graph.shape(node.inputs[0])[0]),
        }
    }

    fn propagate_flags(&mut self, node: &Node) {
        let reads_state = node.inputs.iter().any(|value| self.reads_state[value.index()]);
        let reads_frames = node
            .inputs
            .iter()
            .any(|&value| self.has_time_axis(value) || self.is_chunk_summary[value.index()]);
        for &value in &node.outputs {
            self.reads_state[value.index()] = reads_state;
            self.is_chunk_summary[value.index()] = reads_frames && !self.has_time_axis(value);
        }
    }

    fn is_bypass(&self, node: &Node) -> bool {
        let (graph, result) = (self.graph, node.outputs[0]);
        let is_along_time = |axis: usize| self.is_time(&graph.shape(node.inputs[0])[axis]);
        let are_states =
            |values: &[Value]| values.iter().all(|value| self.reads_state[value.index()]);
        let has_additive_shape = || graph.shape(result).iter().all(|dim| self.is_additive(dim));
        let time_axis_count = graph.shape(result).iter().filter(|dim| self.is_time(dim)).count();
        let reads_summary = node.inputs.iter().any(|value| self.is_chunk_summary[value.index()]);
        if time_axis_count > 1 || (time_axis_count == 1 && reads_summary) {
            return true;
        }
        match &node.op {
            Op::Dims { values, .. } => values.iter().any(|dim| self.is_time(dim)),
            Op::Range { len } => self.is_time(len),
            Op::Pad { axis, .. }
            | Op::CumSum { axis }
            | Op::TopK { axis, .. }
            | Op::Softmax { axis, .. }
            | Op::GatherElements { axis } => is_along_time(*axis),
            Op::Gather { axis } => is_along_time(*axis) && time_axis_count > 0,
            Op::Reduce { axes, .. } => axes.iter().any(|&axis| is_along_time(axis)),
            Op::Normalize { axis, .. } => (*axis..graph.ty(result).rank()).any(is_along_time),
            Op::MatMul => is_along_time(graph.ty(node.inputs[0]).rank() - 1),
            Op::Scatter { .. } => is_along_time(0),
            // Only a state may precede the frames.
            Op::Concat { axis } if self.is_time(&graph.shape(result)[*axis]) => {
                !are_states(&node.inputs[..node.inputs.len() - 1])
                    || !self.is_time(&graph.shape(node.inputs[node.inputs.len() - 1])[*axis])
            }
            // A fixed count of frames must be the last ones: the first differ from chunk to chunk.
            Op::Slice { axis, start, len, .. } if is_along_time(*axis) && !self.is_time(len) => {
                !self.is_time(start)
            }
            Op::Slice { axis, step, .. } if is_along_time(*axis) => {
                *step < 0 || !has_additive_shape()
            }
            // A window that no state extends loses frames at the start of each chunk.
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Unfold { .. } => {
                !has_additive_shape()
            }
            Op::Rnn { cell, reverse } if self.is_recurrent_over_time(node) => {
                *reverse || !are_states(&node.inputs[2..if *cell == Cell::Lstm { 4 } else { 3 }])
            }
            Op::Scan(scan) if self.is_recurrent_over_time(node) => {
                !are_states(&node.inputs[..scan.state_count])
            }
            Op::Scan(_) | Op::If { .. } => node.op.bodies().any(|body| {
                let operands = &node.inputs[node.inputs.len() - body.inputs().len()..];
                let ports = body.inputs().iter().zip(operands);
                let states = ports.filter(|(_, operand)| self.reads_state[operand.index()]);
                let states: Vec<_> = states.map(|(port, _)| port.value).collect();
                has_state_bypass(body, self.length, &states, false)
            }),
            _ => false,
        }
    }
}
