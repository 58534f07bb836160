//! Canonicalizes quantized layers to the form that back ends have kernels for: a float `MatMul` or
//! `Conv` whose rhs is a [`Weight`](crate::Weight).

use super::{evaluate_constant, is_constant};
use crate::op::{Binary, PadMode};
use crate::{Builder, DType, Graph, Op, Result, Tensor, Value};

/// The maximum number of nodes between a value and the cast that it derives from.
const MAX_DEPTH: usize = 16;
/// A scale or zero point is folded if the weight has at least this many elements per parameter.
const MIN_ELEMENTS_PER_PARAM: usize = 8;

fn is_8_bit(dtype: DType) -> bool {
    matches!(dtype, DType::I8 | DType::U8)
}

/// Whether every element of the result of `op` is zero or an element of its first operand.
fn is_data_movement(op: &Op) -> bool {
    matches!(
        op,
        Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Slice { .. }
            | Op::Unfold { .. }
            | Op::Pad { mode: PadMode::Constant(0.0) | PadMode::Edge | PadMode::Reflect, .. }
    )
}

/// The source type, if `value` is a cast from an 8-bit integer type.
fn match_8_bit_cast(graph: &Graph, value: Value) -> Option<DType> {
    let node = graph.producer(value).filter(|node| matches!(node.op, Op::Cast(_)))?;
    Some(graph.ty(node.inputs[0]).dtype).filter(|&dtype| is_8_bit(dtype))
}

/// Whether `zero_point` is a scalar that `dtype` can represent.
fn is_scalar_zero_point(graph: &Graph, mut zero_point: Value, dtype: DType) -> bool {
    while let Some(node) = graph.producer(zero_point).filter(|node| is_data_movement(&node.op)) {
        zero_point = node.inputs[0];
    }
    let is_representable = match graph.as_scalar(zero_point) {
        Some(value) => Tensor::from_f64s(dtype, &[], [value]).to_f64s() == [value],
        None => match_8_bit_cast(graph, zero_point) == Some(dtype),
    };
    is_representable && graph.ty(zero_point).element_count().is(1)
}

/// The scale of the float tensor `value`, if it is dequantized from 8 bits with one scale and one
/// zero point. Its elements and 0 are then multiples of the scale, within a range of 255 times the
/// scale.
pub fn find_quantization_scale(graph: &Graph, mut value: Value) -> Option<f32> {
    let mut scale = 1.0;
    for _ in 0..MAX_DEPTH {
        let node = graph.producer(value)?;
        match node.op {
            Op::Cast(_) => return match_8_bit_cast(graph, value).map(|_| scale),
            Op::Binary(Binary::Mul) if scale == 1.0 => {
                scale = graph.as_scalar(node.inputs[1]).filter(|&scale| scale > 1e-30)? as f32;
            }
            Op::Binary(Binary::Sub) => {
                let dtype = match_8_bit_cast(graph, node.inputs[0])?;
                return is_scalar_zero_point(graph, node.inputs[1], dtype).then_some(scale);
            }
            ref op if is_data_movement(op) => {}
            _ => return None,
        }
        value = node.inputs[0];
    }
    None
}

/// Whether the integer tensor `value` holds 8-bit values or differences of them.
fn is_8_bit_operand(graph: &Graph, value: Value, depth: usize) -> bool {
    let Some(node) = graph.producer(value).filter(|_| depth < MAX_DEPTH) else {
        let is_in_range = |tensor: &Tensor| tensor.to_i64s().iter().all(|value| value.abs() <= 255);
        return graph.as_constant(value).is_some_and(is_in_range);
    };
    let is_8_bit_input = |index: usize| is_8_bit_operand(graph, node.inputs[index], depth + 1);
    match node.op {
        Op::Cast(_) => is_8_bit(graph.ty(node.inputs[0]).dtype),
        Op::Binary(Binary::Sub) => is_8_bit_input(0) && is_8_bit_input(1),
        ref op => is_data_movement(op) && is_8_bit_input(0),
    }
}

/// Whether `value` is a `MatMul` or `Conv` of 8-bit operands, optionally plus constants.
fn is_8_bit_gemm(graph: &Graph, value: Value, depth: usize) -> bool {
    let Some(node) = graph.producer(value).filter(|_| depth < MAX_DEPTH) else { return false };
    match node.op {
        Op::Binary(Binary::Add) => {
            is_8_bit_gemm(graph, node.inputs[0], depth + 1)
                && graph.as_constant(node.inputs[1]).is_some()
        }
        Op::MatMul | Op::Conv { .. } => {
            node.inputs.iter().all(|&operand| is_8_bit_operand(graph, operand, depth + 1))
        }
        ref op => is_data_movement(op) && is_8_bit_gemm(graph, node.inputs[0], depth + 1),
    }
}

/// Rebuilds the subgraph of `value` in `F32`, back to its casts and constants.
fn rebuild_in_f32(builder: &mut Builder, value: Value) -> Result<Value> {
    let Some(node) = builder.producer(value).cloned() else {
        return builder.cast(value, DType::F32);
    };
    if let Op::Cast(_) = node.op {
        return builder.cast(node.inputs[0], DType::F32);
    }
    let operands = node.inputs.iter().map(|&operand| rebuild_in_f32(builder, operand));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    builder.add_with_origin(node.op, &operands, node.origin)
}

/// Rewrites an 8-bit `MatMul` or `Conv` whose `I32` result is cast to `F32` as a float operator.
pub(super) fn convert_integer_gemm_to_float(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    let is_match = *op == Op::Cast(DType::F32)
        && builder.ty(operands[0]).dtype == DType::I32
        && is_8_bit_gemm(builder, operands[0], 0);
    is_match.then(|| rebuild_in_f32(builder, operands[0])).transpose()
}

/// Constant-folds the second operand of a dequantization node: packed palette indices become `U8`,
/// and packed zero points or low-precision scales become plain constants.
pub(super) fn fold_quant_params(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    let &[data, param] = operands else { return Ok(None) };
    let Some(producer) = builder.producer(param) else { return Ok(None) };
    let count_elements =
        |value: Value| builder.ty(value).element_count().size().unwrap_or(usize::MAX);
    let is_u8_constant = matches!(producer.op, Op::Cast(_))
        && builder.ty(producer.inputs[0]).dtype == DType::U8
        && builder.as_constant(producer.inputs[0]).is_some();
    let is_palette =
        *op == Op::Gather { axis: 0 } && count_elements(data) <= 256 && !is_u8_constant;
    let is_quant_param = matches!(op, Op::Binary(Binary::Sub | Binary::Mul))
        && count_elements(param) <= count_elements(data) / MIN_ELEMENTS_PER_PARAM;
    if !(is_palette || is_quant_param)
        || !is_constant(builder, param)
        || !is_constant(builder, data)
    {
        return Ok(None);
    }
    let Some(tensor) = evaluate_constant(builder, param) else { return Ok(None) };
    let mut folded = builder.constant(tensor.clone());
    if is_palette {
        let indices = tensor.to_i64s();
        if !indices.iter().all(|index| (0..256).contains(index)) {
            return Ok(None);
        }
        let indices = builder.constant(Tensor::from_i64s(DType::U8, tensor.shape(), indices));
        folded = builder.cast(indices, DType::I64)?;
    }
    builder.add(op.clone(), &[data, folded]).map(Some)
}
