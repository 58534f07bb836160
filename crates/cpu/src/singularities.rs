//! Finds the values whose sign and magnitude near zero decide a result.
//!
//! An absolute error of 1e-7 or a flushed denormal is harmless, until the value is the operand of a
//! root, a logarithm or a division.

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{Graph, Node, Op, Value};

/// For each value of `graph`, whether it reaches an operator that is singular at zero along a path
/// that keeps small values small.
pub(crate) fn find_singular_operands(graph: &Graph) -> Vec<bool> {
    let mut is_singular = vec![false; graph.value_count()];
    for node in graph.nodes().iter().rev() {
        let propagates = node.outputs.iter().any(|value| is_singular[value.index()])
            && preserves_small_values(graph, node);
        let operands = if propagates { &node.inputs } else { get_singular_operands(graph, node) };
        operands.iter().for_each(|value| is_singular[value.index()] = true);
    }
    is_singular
}

/// For each value of `graph`, whether its sign shows in an output with no GEMM in between. The reader
/// of that output may be singular.
pub(crate) fn find_output_sources(graph: &Graph) -> Vec<bool> {
    let mut is_source = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|port| is_source[port.value.index()] = true);
    for node in graph.nodes().iter().rev() {
        if node.outputs.iter().any(|value| is_source[value.index()])
            && !matches!(node.op, Op::MatMul | Op::Conv { .. } | Op::Binary(Binary::Max))
            && preserves_small_values(graph, node)
        {
            node.inputs.iter().for_each(|value| is_source[value.index()] = true);
        }
    }
    is_source
}

/// The operands of `node` at whose zero it has a pole or the end of its domain.
fn get_singular_operands<'a>(graph: &Graph, node: &'a Node) -> &'a [Value] {
    let has_singular_node = |body: &Graph| find_singular_operands(body).contains(&true);
    match node.op {
        Op::Unary(Unary::Sqrt | Unary::Log | Unary::Recip) => &node.inputs,
        Op::Binary(Binary::Div) => &node.inputs[1..],
        Op::Binary(Binary::Pow) if !has_natural_exponent(graph, node) => &node.inputs[..1],
        _ if node.op.bodies().any(|body| has_singular_node(body)) => &node.inputs,
        _ => &[],
    }
}

fn has_natural_exponent(graph: &Graph, power: &Node) -> bool {
    graph
        .as_scalar(power.inputs[1])
        .is_some_and(|exponent| exponent >= 0.0 && exponent.fract() == 0.0)
}

/// Whether an error near zero in an operand of `node` remains one in its result. A square hides it:
/// the sign is lost, and the error falls below that of the other terms.
fn preserves_small_values(graph: &Graph, node: &Node) -> bool {
    match node.op {
        Op::Unary(function) => matches!(
            function,
            Unary::Neg | Unary::Abs | Unary::Sqrt | Unary::Log | Unary::Recip | Unary::Tanh
        ),
        Op::Binary(Binary::Mul) => node.inputs[0] != node.inputs[1],
        Op::Binary(Binary::Pow) => !has_natural_exponent(graph, node),
        Op::Softmax { .. } | Op::Normalize { .. } | Op::Attention(_) | Op::Rnn { .. } => false,
        _ => true,
    }
}
