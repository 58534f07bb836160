//! Constant subgraphs that the builder leaves unfolded, such as the dequantization of a weight.

use crate::{Graph, Tensor, Value, reference};

/// The maximum number of nodes in a constant subgraph.
const MAX_NODE_COUNT: usize = 32;

/// Whether `value` is a constant, or is computed from constants by a few nodes.
pub fn is_constant(graph: &Graph, value: Value) -> bool {
    is_constant_within(graph, value, &mut { MAX_NODE_COUNT })
}

/// Each visited node decrements `node_budget`.
fn is_constant_within(graph: &Graph, value: Value, node_budget: &mut usize) -> bool {
    let Some(node) = graph.producer(value) else { return graph.as_constant(value).is_some() };
    if *node_budget == 0 {
        return false;
    }
    *node_budget -= 1;
    node.outputs.len() == 1
        && node.inputs.iter().all(|&operand| is_constant_within(graph, operand, node_budget))
        && node.op.is_concrete()
}

/// The contents of `value`, which must satisfy [`is_constant`]. Returns `None` if evaluation fails.
pub fn evaluate_constant(graph: &Graph, value: Value) -> Option<Tensor> {
    let Some(node) = graph.producer(value) else { return graph.as_constant(value).cloned() };
    let operands = node.inputs.iter().map(|&operand| evaluate_constant(graph, operand));
    let operands = operands.collect::<Option<Vec<_>>>()?;
    reference::apply(&node.op, &operands.iter().collect::<Vec<_>>()).ok()?.pop()
}
