//! Matches a `MatMul` whose lhs is quantized with a scale and a zero point computed at run time.

use super::is_constant;
use super::matching::{match_binary, match_commutative, match_op, match_unary, permute_pair};
use crate::op::{Binary, Unary};
use crate::{Builder, DType, Graph, Op, Result, Value};

/// The operands of `clamp(round(x / scale) + zero_point, 0, 255) - zero_point`, where neither
/// `scale` nor `zero_point` is a constant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DynamicQuantization {
    /// The tensor that is quantized.
    pub x: Value,
    /// An `F32` scalar.
    pub scale: Value,
    /// An `F32` scalar, cast from `U8`.
    pub zero_point: Value,
}

/// The source of `value` before any reshapes and casts from `U8` to `F32`.
fn strip_conversions(graph: &Graph, mut value: Value) -> Value {
    while let Some(node) = graph.producer(value) {
        match node.op {
            Op::Reshape(_) => {}
            Op::Cast(DType::F32) if graph.ty(node.inputs[0]).dtype == DType::U8 => {}
            _ => break,
        }
        value = node.inputs[0];
    }
    value
}

fn has_same_source(graph: &Graph, a: Value, b: Value) -> bool {
    strip_conversions(graph, a) == strip_conversions(graph, b)
}

impl DynamicQuantization {
    /// Matches `quantized` against the expression in the type's description.
    fn match_quantized(graph: &Graph, quantized: Value) -> Option<Self> {
        let match_cast = |value, dtype| Some(match_op(graph, value, &Op::Cast(dtype))?[0]);
        let match_bound = |value: Value, function: Binary, bound: f64| {
            match_commutative(graph, value, function)
                .find_map(|(x, other)| (graph.as_scalar(other) == Some(bound)).then_some(x))
        };
        let [converted, zero_point] = match_binary(graph, quantized, Binary::Sub)?;
        let clamped = match_cast(match_cast(converted, DType::F32)?, DType::U8)?;
        let shifted = match_bound(match_bound(clamped, Binary::Min, 255.0)?, Binary::Max, 0.0)?;
        let (rounded, _) = match_commutative(graph, shifted, Binary::Add)
            .find(|&(_, offset)| has_same_source(graph, offset, zero_point))?;
        let scaled = match_unary(graph, rounded, Unary::Round)?;
        let [x, scale] = match_binary(graph, scaled, Binary::Div)?;
        let is_dynamic_scalar =
            |value: Value| graph.ty(value).element_count().is(1) && !is_constant(graph, value);
        (is_dynamic_scalar(scale)
            && is_dynamic_scalar(zero_point)
            && graph.ty(strip_conversions(graph, zero_point)).dtype == DType::U8
            && graph.ty(x) == graph.ty(quantized))
        .then_some(Self { x, scale, zero_point })
    }

    /// Matches `value` against a dynamically quantized tensor multiplied by its own scale.
    pub fn find(graph: &Graph, value: Value) -> Option<Self> {
        match_commutative(graph, value, Binary::Mul).find_map(|(quantized, scale)| {
            Self::match_quantized(graph, quantized)
                .filter(|matched| has_same_source(graph, scale, matched.scale))
        })
    }
}

/// The operands of `(lhs @ rhs) * combined_scale`, with `combined_scale = lhs_scale * rhs_scale`.
struct ScaledMatMul {
    lhs: Value,
    rhs: Value,
    lhs_scale: Value,
    rhs_scale: Value,
    combined_scale: Value,
}

/// Requires a dynamically quantized lhs, and a constant rhs with one scale or one per column.
fn match_scaled_matmul(
    graph: &Graph,
    matmul: Value,
    combined_scale: Value,
) -> Option<ScaledMatMul> {
    let &[lhs, rhs] = match_op(graph, matmul, &Op::MatMul)? else { return None };
    let lhs_scale = DynamicQuantization::match_quantized(graph, lhs)?.scale;
    let (_, rhs_scale) =
        match_commutative(graph, strip_conversions(graph, combined_scale), Binary::Mul)
            .find(|&(scale, _)| has_same_source(graph, scale, lhs_scale))?;
    let (scale_count, leading_dims) = graph.shape(combined_scale).split_last()?;
    let is_per_column = leading_dims.iter().all(|size| size.is(1))
        && (scale_count.is(1) || graph.shape(matmul).last() == Some(scale_count));
    (is_per_column && graph.as_constant(rhs_scale).is_some() && is_constant(graph, rhs))
        .then_some(ScaledMatMul { lhs, rhs, lhs_scale, rhs_scale, combined_scale })
}

/// Moves the scales from the result of a quantized `MatMul` to its operands, so that the following
/// operators can fuse into its epilogue.
pub(super) fn hoist_scales(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    if *op != Op::Binary(Binary::Mul) {
        return Ok(None);
    }
    let mut candidates = permute_pair(operands).into_iter();
    let matched =
        candidates.find_map(|(matmul, scale)| match_scaled_matmul(builder, matmul, scale));
    let Some(matched) = matched else { return Ok(None) };
    let scale_shape = builder.shape(matched.combined_scale).to_vec();
    let rhs_scale = builder.reshape(matched.rhs_scale, scale_shape)?;
    let lhs = builder.binary(Binary::Mul, matched.lhs, matched.lhs_scale)?;
    let rhs = builder.binary(Binary::Mul, matched.rhs, rhs_scale)?;
    builder.matmul(lhs, rhs).map(Some)
}
