//! Primitives for pattern matching on a graph.

use crate::op::{Binary, Unary};
use crate::{Graph, Op, Value};

/// The operands of the node that produces `value`, if its operator is `op`.
pub(super) fn match_op<'a>(graph: &'a Graph, value: Value, op: &Op) -> Option<&'a [Value]> {
    graph.producer(value).filter(|node| node.op == *op).map(|node| node.inputs.as_slice())
}

/// `x`, if `value` is `function(x)`.
pub(super) fn match_unary(graph: &Graph, value: Value, function: Unary) -> Option<Value> {
    Some(match_op(graph, value, &Op::Unary(function))?[0])
}

/// `[lhs, rhs]`, if `value` is `function(lhs, rhs)`.
pub(super) fn match_binary(graph: &Graph, value: Value, function: Binary) -> Option<[Value; 2]> {
    match_op(graph, value, &Op::Binary(function))?.try_into().ok()
}

/// The operands in both orders, if `value` is a result of the commutative `function`.
pub(super) fn match_commutative(
    graph: &Graph,
    value: Value,
    function: Binary,
) -> impl Iterator<Item = (Value, Value)> + use<> {
    match_binary(graph, value, function).into_iter().flat_map(|pair| permute_pair(&pair))
}

/// Both orders of the two values in `pair`.
pub(super) fn permute_pair(pair: &[Value]) -> [(Value, Value); 2] {
    [(pair[0], pair[1]), (pair[1], pair[0])]
}
