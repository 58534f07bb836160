//! Fuses a rotary position embedding that is decomposed as `x * cos + rotate_half(x) * sin`.

use super::matching::{match_commutative, match_unary, permute_pair};
use crate::op::{Binary, Unary};
use crate::{Builder, Graph, Op, Result, Tensor, Value};

/// `x`, if `value` is `concat(-x2, x1)`, where `x1` and `x2` are the halves of the last axis of
/// `x`.
fn match_rotate_half(graph: &Graph, value: Value) -> Option<Value> {
    let (axis, concat) = (graph.ty(value).rank().checked_sub(1)?, graph.producer(value)?);
    let &[negated, first_half] = &concat.inputs[..] else { return None };
    let second_slice = graph.producer(match_unary(graph, negated, Unary::Neg)?)?;
    let (first_slice, half_len) = (graph.producer(first_half)?, &graph.shape(first_half)[axis]);
    let slice_from = |start| Op::Slice { axis, start, len: half_len.clone(), step: 1 };
    let is_match = concat.op == Op::Concat { axis }
        && first_slice.op == slice_from(0.into())
        && second_slice.op == slice_from(half_len.clone())
        && first_slice.inputs == second_slice.inputs
        && graph.shape(first_slice.inputs[0]) == graph.shape(value);
    is_match.then(|| first_slice.inputs[0])
}

/// `[x, cos, sin]`, if `cos_term` is `x * cos` and `sin_term` is `rotate_half(x) * sin`.
fn match_rotary_terms(graph: &Graph, sin_term: Value, cos_term: Value) -> Option<[Value; 3]> {
    let (x, sin) = match_commutative(graph, sin_term, Binary::Mul)
        .find_map(|(rotated, sin)| Some((match_rotate_half(graph, rotated)?, sin)))?;
    let (_, cos) = match_commutative(graph, cos_term, Binary::Mul).find(|pair| pair.0 == x)?;
    let has_head_dim = |table: Value| graph.shape(table).last() == graph.shape(x).last();
    (has_head_dim(cos) && has_head_dim(sin) && graph.ty(x).dtype.is_float())
        .then_some([x, cos, sin])
}

/// Rewrites a rotary embedding as one elementwise chain over `x` and a reversed view of it. The
/// negation moves to the sine table, which all heads and layers share.
pub(super) fn fuse_rotary_embedding(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    if *op != Op::Binary(Binary::Add) {
        return Ok(None);
    }
    let matched = permute_pair(operands)
        .into_iter()
        .find_map(|(sin_term, cos_term)| match_rotary_terms(builder, sin_term, cos_term));
    let Some(matched) = matched else { return Ok(None) };
    let axis = builder.ty(matched[0]).rank() - 1;
    let head_dim = builder.shape(matched[0])[axis].clone();
    let [x, cos, sin] = matched.map(|value| {
        builder.reshape_axes(value, axis..axis + 1, [2.into(), head_dim.div_floor(2)])
    });
    let rotated = builder.rotate_pairs(x?, [cos?, sin?], axis)?;
    builder.reshape_axes(rotated, axis..axis + 2, [head_dim]).map(Some)
}

impl Builder {
    /// Rotates the pairs of `x` along `axis`, which has size 2. `cos` and `sin` broadcast to `x`.
    pub fn rotate_pairs(&mut self, x: Value, [cos, sin]: [Value; 2], axis: usize) -> Result<Value> {
        let mut shape = vec![1; self.ty(x).rank()];
        shape[axis] = 2;
        let signs = self.constant(Tensor::from_f64s(self.ty(sin).dtype, &shape, [-1.0, 1.0]));
        let (sin, swapped) = (self.binary(Binary::Mul, sin, signs)?, self.reverse(x, axis)?);
        let cos_term = self.binary(Binary::Mul, x, cos)?;
        let sin_term = self.binary(Binary::Mul, swapped, sin)?;
        self.binary(Binary::Add, cos_term, sin_term)
    }
}
