//! Contrib operators with quantized weights. Each dequantizes in the graph, and the back end fuses
//! that into the matmul.

use pulsenn_graph::op::Binary::{Add, Mul, Sub};
use pulsenn_graph::op::Cell;
use pulsenn_graph::{Builder, DType, Dim, Error, Op, Result, Tensor, Value, ensure};

use super::ensure_disabled;
use crate::import::{NodeContext, OnnxValue, reject_attribute};
use crate::ops::arithmetic::{apply_optional, with_compute_dtype};
use crate::ops::indexing::read_indices;
use crate::ops::layout::repeat_axis;
use crate::ops::matmul::{build_matmul, transpose_matrix};
use crate::ops::quantization::{build_integer_matmul, quantize_dynamically, subtract_zero_point};
use crate::ops::rnn::convert_rnn;

/// Reads the attribute `bits`, which must be 2, 4 or 8.
fn read_bit_width(node: &NodeContext<'_>) -> Result<usize> {
    match node.positive_attr("bits")?.unwrap_or(4) {
        bits @ (2 | 4 | 8) => Ok(bits),
        bits => Err(reject_attribute("bits", bits)),
    }
}

/// The zero point of packed `bits`-bit values: mid-range, or 0 if input 3 supplies zero points.
fn get_implicit_zero_point(node: &NodeContext<'_>, bits: usize) -> f32 {
    if node.has_input(3) { 0.0 } else { (1 << (bits - 1)) as f32 }
}

/// Unpacks `bytes` into `row_count` rows of `bits`-bit values, low bits first, and subtracts
/// `zero_point`. It is written as a table lookup, which lets the back end keep the weights packed.
fn unpack_values(
    builder: &mut Builder,
    bytes: Value,
    row_count: &Dim,
    bits: usize,
    zero_point: f32,
) -> Result<Value> {
    let ty = builder.ty(bytes);
    ensure!(ty.dtype == DType::U8, "expected packed bytes, got {ty}");
    let values_per_byte = 8 / bits;
    let entries = (0..256 * values_per_byte).map(|index| {
        let (byte, shift) = (index / values_per_byte, index % values_per_byte * bits);
        (byte >> shift & ((1 << bits) - 1)) as f32 - zero_point
    });
    let table = builder.constant(Tensor::from_elements(&[256, values_per_byte], entries));
    let bytes = builder.cast(bytes, DType::I64)?;
    let values = builder.add(Op::Gather { axis: 0 }, &[table, bytes])?;
    // A division cannot recover the row length if `row_count` is 0.
    let row_len = match builder.shape(values) {
        [first, rest @ ..] if first == row_count => rest.iter().product(),
        _ => builder.ty(values).element_count().div_floor(row_count),
    };
    builder.reshape(values, [row_count, &row_len])
}

pub(super) fn convert_matmul_n_bits(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Value> {
    let read_size = |name| node.required_attr(name, NodeContext::positive_attr).map(Dim::from);
    let (k, n, block_size) = (read_size("K")?, read_size("N")?, read_size("block_size")?);
    let bits = read_bit_width(node)?;
    ensure_disabled(node, "weight_prepacked")?;
    if node.has_input(4) {
        return Err(Error::unsupported("the input g_idx is not implemented"));
    }
    let block_count = k.div_ceil(&block_size);
    let reshape_per_block = |builder: &mut Builder, x: Value| {
        let x = builder.cast(x, DType::F32)?;
        builder.reshape(x, [&n, &block_count, &1.into()])
    };
    let values =
        unpack_values(builder, node.input(1)?, &n, bits, get_implicit_zero_point(node, bits))?;
    let mut values = builder.reshape(values, [&n, &block_count, &block_size])?;
    if let Some(mut zero_points) = node.optional_input(3)? {
        if builder.ty(zero_points).dtype == DType::U8 {
            zero_points = unpack_values(builder, zero_points, &n, bits, 0.0)?;
            zero_points = builder.slice(zero_points, 1, 0, &block_count)?;
        }
        zero_points = reshape_per_block(builder, zero_points)?;
        values = builder.binary(Sub, values, zero_points)?;
    }
    let scales = reshape_per_block(builder, node.input(2)?)?;
    let weights = builder.binary(Mul, values, scales)?;
    let weights = builder.reshape(weights, [n, block_count * block_size])?;
    let weights = builder.slice(weights, 1, 0, k)?;
    let weights = transpose_matrix(builder, weights)?;
    let y = with_compute_dtype(builder, node.input(0)?, |builder, x| {
        build_matmul(builder, x, weights)
    })?;
    apply_optional(builder, Add, y, node.optional_input(5)?)
}

/// Gathers rows of a matrix that is block-quantized along its rows, and dequantizes only those.
pub(super) fn convert_gather_block_quantized(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Value> {
    for (name, supported_axis) in [("gather_axis", 0), ("quantize_axis", 1)] {
        let axis = node.int_attr(name)?.unwrap_or(supported_axis);
        if axis != supported_axis && axis != supported_axis - 2 {
            return Err(reject_attribute(name, axis));
        }
    }
    let bits = read_bit_width(node)?;
    let block_size = node.positive_attr("block_size")?.unwrap_or(128);
    let indices = read_indices(builder, node, 1)?;
    let (scales, [_, block_count]) = node.input_with_rank(builder, 2)?;
    let indices_shape = builder.shape(indices).to_vec();
    let row_count = builder.ty(indices).element_count();
    let indices = builder.reshape(indices, [&row_count])?;
    let gather_rows = |builder: &mut Builder, table: Value| {
        let ty = builder.ty(table);
        ensure!(ty.rank() == 2, "expected a table of 2 axes, got {ty}");
        builder.add(Op::Gather { axis: 0 }, &[table, indices])
    };
    // An input is either a tensor of sub-byte integers, or a `uint8` tensor of packed values.
    let gather_quantized = |builder: &mut Builder, index: usize| match *node.onnx_input(index) {
        OnnxValue::SubByte(table, _) => {
            gather_rows(builder, table).and_then(|rows| builder.cast(rows, DType::F32))
        }
        _ => {
            let bytes = gather_rows(builder, node.input(index)?)?;
            unpack_values(builder, bytes, &row_count, bits, get_implicit_zero_point(node, bits))
        }
    };
    let mut y = gather_quantized(builder, 0)?;
    let row_len = builder.shape(y)[1].clone();
    let expand_blocks = |builder: &mut Builder, per_block: Value| {
        let per_block = builder.slice(per_block, 1, 0, &block_count)?;
        let repeated = repeat_axis(builder, per_block, 1, &block_size.into(), true)?;
        builder.slice(repeated, 1, 0, &row_len)
    };
    if node.has_input(3) {
        let zero_points = gather_quantized(builder, 3)?;
        let zero_points = expand_blocks(builder, zero_points)?;
        y = builder.binary(Sub, y, zero_points)?;
    }
    let (dtype, scales) = (builder.ty(scales).dtype, gather_rows(builder, scales)?);
    let scales = builder.cast(scales, DType::F32)?;
    let scales = expand_blocks(builder, scales)?;
    y = builder.binary(Mul, y, scales)?;
    y = builder.cast(y, dtype)?;
    builder.reshape(y, [indices_shape, vec![row_len]].concat())
}

/// Converts the integer `accumulators` to float, multiplies them by both `scales` and adds `bias`.
fn dequantize_accumulators(
    builder: &mut Builder,
    accumulators: Value,
    [lhs_scale, rhs_scale]: [Value; 2],
    bias: Option<Value>,
) -> Result<Value> {
    let scale = builder.binary(Mul, lhs_scale, rhs_scale)?;
    let y = with_compute_dtype(builder, scale, |builder, scale| {
        let accumulators = builder.cast(accumulators, builder.ty(scale).dtype)?;
        builder.binary(Mul, accumulators, scale)
    })?;
    apply_optional(builder, Add, y, bias)
}

pub(super) fn convert_matmul_integer_to_float(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Value> {
    let zero_points = [node.optional_input(4)?, node.optional_input(5)?];
    let accumulators =
        build_integer_matmul(builder, [node.input(0)?, node.input(1)?], zero_points)?;
    let scales = [node.input(2)?, node.input(3)?];
    dequantize_accumulators(builder, accumulators, scales, node.optional_input(6)?)
}

pub(super) fn convert_dynamic_quantize_matmul(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Value> {
    let [lhs, lhs_scale, lhs_zero_point] = quantize_dynamically(builder, node.input(0)?)?;
    let zero_points = [Some(lhs_zero_point), node.optional_input(3)?];
    let accumulators = build_integer_matmul(builder, [lhs, node.input(1)?], zero_points)?;
    let scales = [lhs_scale, node.input(2)?];
    dequantize_accumulators(builder, accumulators, scales, node.optional_input(4)?)
}

/// A float LSTM on the dequantized weights. The activations are not quantized.
pub(super) fn convert_dynamic_quantize_lstm(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Vec<Value>> {
    let mut float_node = node.clone();
    for (weights_index, scale_index) in [(1, 8), (2, 10)] {
        let (quantized, [direction_count, _, _]) = node.input_with_rank(builder, weights_index)?;
        let mut reshape_per_column = |x: Value| {
            let column_count = builder.ty(x).element_count().div_floor(&direction_count);
            builder.reshape(x, [&direction_count, &1.into(), &column_count])
        };
        let scale = reshape_per_column(node.input(scale_index)?)?;
        let zero_point = reshape_per_column(node.input(scale_index + 1)?)?;
        let centered = subtract_zero_point(builder, quantized, Some(zero_point), DType::F32)?;
        let weights = builder.binary(Mul, centered, scale)?;
        float_node.inputs[weights_index] = OnnxValue::Tensor(transpose_matrix(builder, weights)?);
    }
    convert_rnn(builder, &float_node, Some(Cell::Lstm))
}
