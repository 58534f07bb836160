//! Fuses operators that an exporter has decomposed into primitives.

use super::matching::{match_binary, match_commutative, match_op, match_unary, permute_pair};
use crate::op::{Binary, Reduction, Unary};
use crate::{Builder, DType, Graph, Op, Result, Value};

/// Rewrites `x * sigmoid(x)`.
pub(super) fn fuse_silu(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    if *op != Op::Binary(Binary::Mul) {
        return Ok(None);
    }
    let is_silu =
        |&(x, gate): &(Value, Value)| match_unary(builder, gate, Unary::Sigmoid) == Some(x);
    let matched = permute_pair(operands).into_iter().find(is_silu);
    matched.map(|(x, _)| builder.unary(Unary::Silu, x)).transpose()
}

/// A product, split into a scalar constant and the remaining factors.
struct Factorization {
    coefficient: f64,
    factors: Vec<Value>,
}

impl Factorization {
    fn new(coefficient: f64) -> Self {
        Self { coefficient, factors: Vec::new() }
    }

    /// Multiplies by `value`, expanding at most `depth` levels of `Mul` and `Div` nodes.
    fn multiply_by(&mut self, graph: &Graph, value: Value, depth: usize) {
        let node = graph.producer(value).filter(|_| depth > 0);
        match (graph.as_scalar(value), node.map(|node| (&node.op, node.inputs.as_slice()))) {
            (Some(scalar), _) => self.coefficient *= scalar,
            (_, Some((Op::Binary(Binary::Mul), operands))) => {
                operands.iter().for_each(|&factor| self.multiply_by(graph, factor, depth - 1))
            }
            (_, Some((Op::Binary(Binary::Div), &[x, divisor])))
                if graph.as_scalar(divisor).is_some() =>
            {
                self.coefficient /= graph.as_scalar(divisor).unwrap_or(1.0);
                self.multiply_by(graph, x, depth - 1)
            }
            _ => self.factors.push(value),
        }
    }
}

/// Whether `gate` is `1 + erf(x / sqrt(2))`.
fn is_gelu_gate(graph: &Graph, x: Value, gate: Value) -> bool {
    match_commutative(graph, gate, Binary::Add).any(|(erf, one)| {
        let Some(erf_input) = match_unary(graph, erf, Unary::Erf) else { return false };
        let mut product = Factorization::new(std::f64::consts::SQRT_2);
        product.multiply_by(graph, erf_input, 1);
        graph.as_scalar(one) == Some(1.0)
            && product.factors == [x]
            && (product.coefficient - 1.0).abs() < 1e-7
    })
}

/// Rewrites `x * (1 + erf(x / sqrt(2))) / 2`, with the factors in any order.
pub(super) fn fuse_gelu(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    if *op != Op::Binary(Binary::Mul) {
        return Ok(None);
    }
    let mut product = Factorization::new(1.0);
    operands.iter().for_each(|&operand| product.multiply_by(builder, operand, 1));
    if product.coefficient != 0.5 || product.factors.len() != 2 {
        return Ok(None);
    }
    let mut candidates = permute_pair(&product.factors).into_iter();
    let matched = candidates.find(|&(x, gate)| is_gelu_gate(builder, x, gate));
    matched.map(|(x, _)| builder.unary(Unary::Gelu, x)).transpose()
}

/// The input and the axis, if `numerator / denominator` is a softmax.
fn match_softmax(graph: &Graph, numerator: Value, denominator: Value) -> Option<(Value, usize)> {
    let sum = graph.producer(denominator)?;
    let Op::Reduce { reduction: Reduction::Sum, axes } = &sum.op else { return None };
    let [x, max] = match_binary(graph, match_unary(graph, numerator, Unary::Exp)?, Binary::Sub)?;
    let reduce_max = Op::Reduce { reduction: Reduction::Max, axes: axes.clone() };
    (axes.len() == 1 && sum.inputs == [numerator] && match_op(graph, max, &reduce_max)? == [x])
        .then(|| (x, axes[0]))
}

/// Rewrites `e / sum(e)` with `e = exp(x - max(x))`, along one axis.
pub(super) fn fuse_softmax(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    if *op != Op::Binary(Binary::Div) {
        return Ok(None);
    }
    let matched = match_softmax(builder, operands[0], operands[1]);
    matched.map(|(x, axis)| builder.add(Op::Softmax { axis, log: false }, &[x])).transpose()
}

/// Moves scalar factors from a `MatMul`'s operands to its result, where they fuse into the
/// epilogue.
pub(super) fn sink_matmul_scales(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    if *op != Op::MatMul || builder.ty(operands[0]).dtype != DType::F32 {
        return Ok(None);
    }
    let split_scale = |value: Value| {
        match_commutative(builder, value, Binary::Mul)
            .find_map(|(x, scale)| Some((x, builder.as_scalar(scale)?)))
            .unwrap_or((value, 1.0))
    };
    let [(lhs, lhs_scale), (rhs, rhs_scale)] = [operands[0], operands[1]].map(split_scale);
    let scale = lhs_scale * rhs_scale;
    // A scale far from 1 may be what prevents the accumulators from overflowing.
    if [lhs, rhs] == operands
        || !(1e-4..1e4).contains(&scale.abs())
        || builder.as_constant(rhs).is_some()
    {
        return Ok(None);
    }
    let product = builder.matmul(lhs, rhs)?;
    builder.binary_scalar(Binary::Mul, product, scale).map(Some)
}

/// The operand and the first reduced axis, if `value` is a mean over trailing axes.
fn match_trailing_mean(graph: &Graph, value: Value) -> Option<(Value, usize)> {
    let node = graph.producer(value)?;
    let Op::Reduce { reduction: Reduction::Mean, axes } = &node.op else { return None };
    let first_axis = *axes.first()?;
    let is_trailing = graph.shape(value)[first_axis..].iter().all(|size| size.is(1));
    is_trailing.then_some((node.inputs[0], first_axis))
}

/// A division of `x` by its root mean square over `axis` and all later axes.
struct RmsNorm {
    x: Value,
    axis: usize,
    epsilon: f32,
}

/// Matches `divisor` against `sqrt(mean(x * x) + epsilon)`.
fn match_rms_norm(graph: &Graph, x: Value, divisor: Value) -> Option<RmsNorm> {
    let sum = match_unary(graph, divisor, Unary::Sqrt)?;
    match_commutative(graph, sum, Binary::Add).find_map(|(mean, epsilon)| {
        let (squares, axis) = match_trailing_mean(graph, mean)?;
        // The fused operator's epsilon is an `f32`, which may not represent that of a `float64` graph.
        let is_representable = |&epsilon: &f64| f64::from(epsilon as f32) == epsilon;
        let epsilon = graph.as_scalar(epsilon).filter(is_representable)? as f32;
        (match_binary(graph, squares, Binary::Mul)? == [x, x]).then_some(RmsNorm {
            x,
            axis,
            epsilon,
        })
    })
}

/// `x`, if `value` is `1 / x`.
fn match_reciprocal(graph: &Graph, value: Value) -> Option<Value> {
    match match_binary(graph, value, Binary::Div) {
        Some([one, x]) => (graph.as_scalar(one) == Some(1.0)).then_some(x),
        None => match_unary(graph, value, Unary::Recip),
    }
}

/// Rewrites an RMS normalization, or a layer normalization if the mean is subtracted first.
pub(super) fn fuse_normalization(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    let matched = match op {
        Op::Binary(Binary::Div) => match_rms_norm(builder, operands[0], operands[1]),
        Op::Binary(Binary::Mul) => permute_pair(operands)
            .into_iter()
            .find_map(|(x, scale)| match_rms_norm(builder, x, match_reciprocal(builder, scale)?)),
        _ => None,
    };
    let Some(RmsNorm { x, axis, epsilon }) = matched else { return Ok(None) };
    let (x, center) = match match_binary(builder, x, Binary::Sub) {
        Some([input, mean]) if match_trailing_mean(builder, mean) == Some((input, axis)) => {
            (input, true)
        }
        _ => (x, false),
    };
    builder.add(Op::Normalize { axis, center, epsilon }, &[x]).map(Some)
}
