//! Quantization, dequantization, and integer matmul and convolution.

use pulsenn_graph::op::Binary::{Add, Div, Equal, Max, Min, Mul, Sub};
use pulsenn_graph::op::{Reduction, Unary};
use pulsenn_graph::{Builder, DType, Dim, Error, Result, Value, ensure};

use super::arithmetic::{apply_optional, apply_scalar_ops, get_compute_dtype};
use super::convolution::{CONV_ATTRIBUTES, apply_per_channel, build_conv};
use super::layout::repeat_axis;
use super::matmul::build_matmul;
use super::{Operator, multi_output, single_output};
use crate::import::{NodeContext, get_integer_range, require_size};
use crate::load::Bits;

pub(super) const OPERATORS: &[Operator] = &[
    // `saturate` applies only to 8-bit floats, which are unsupported.
    single_output(
        "QuantizeLinear",
        3,
        "axis block_size output_dtype precision saturate",
        convert_quantize_linear,
    ),
    single_output("DequantizeLinear", 3, "axis block_size output_dtype", convert_dequantize_linear),
    multi_output("DynamicQuantizeLinear", 1, "", |builder, node| {
        quantize_dynamically(builder, node.input(0)?).map(Vec::from)
    }),
    single_output("MatMulInteger", 4, "", |builder, node| {
        build_integer_matmul(
            builder,
            [node.input(0)?, node.input(1)?],
            [node.optional_input(2)?, node.optional_input(3)?],
        )
    }),
    single_output("ConvInteger", 4, CONV_ATTRIBUTES, |builder, node| {
        build_integer_conv(builder, node, [0, 1], [2, 3])
    }),
    single_output("QLinearMatMul", 8, "", |builder, node| {
        let accumulators = build_integer_matmul(
            builder,
            [node.input(0)?, node.input(3)?],
            [node.optional_input(2)?, node.optional_input(5)?],
        )?;
        let scales = [reshape_per_row(builder, node.input(1)?)?, node.input(4)?];
        requantize_accumulators(builder, node, accumulators, scales)
    }),
    single_output("QLinearConv", 9, CONV_ATTRIBUTES, |builder, node| {
        let accumulators = build_integer_conv(builder, node, [0, 3], [2, 5])?;
        let accumulators = apply_per_channel(builder, Add, accumulators, node.optional_input(8)?)?;
        let scales = [
            node.input(1)?,
            append_unit_axes(builder, node.input(4)?, builder.ty(accumulators).rank() - 2)?,
        ];
        requantize_accumulators(builder, node, accumulators, scales)
    }),
];

/// Reshapes the scalar or vector `x` to a vector followed by `axis_count` axes of size 1.
fn append_unit_axes(builder: &mut Builder, x: Value, axis_count: usize) -> Result<Value> {
    builder.reshape(x, [vec![builder.ty(x).element_count()], vec![1.into(); axis_count]].concat())
}

/// Reshapes a vector of quantization parameters for an lhs to a column, with one for each row.
fn reshape_per_row(builder: &mut Builder, x: Value) -> Result<Value> {
    if builder.ty(x).rank() == 1 && !builder.ty(x).element_count().is(1) {
        builder.unsqueeze(x, 1)
    } else {
        Ok(x)
    }
}

/// `x - zero_point` in `dtype`.
pub(super) fn subtract_zero_point(
    builder: &mut Builder,
    x: Value,
    zero_point: Option<Value>,
    dtype: DType,
) -> Result<Value> {
    let (x, zero_point) = (
        builder.cast(x, dtype)?,
        zero_point.map(|zero_point| builder.cast(zero_point, dtype)).transpose()?,
    );
    apply_optional(builder, Sub, x, zero_point)
}

/// Rounds `scaled`, adds `zero_point`, and saturates to `dtype`, restricted to `bits` if `Some`.
fn round_and_saturate(
    builder: &mut Builder,
    scaled: Value,
    zero_point: Option<Value>,
    dtype: DType,
    bits: Bits,
) -> Result<Value> {
    if !dtype.is_integer() || dtype.size() > 2 {
        return Err(Error::unsupported(format!("quantizing to {dtype} is not implemented")));
    }
    let (min, max) = get_integer_range(dtype, bits);
    let compute_dtype = get_compute_dtype(builder.ty(scaled).dtype);
    let (scaled, zero_point) = (
        builder.cast(scaled, compute_dtype)?,
        zero_point.map(|zero_point| builder.cast(zero_point, compute_dtype)).transpose()?,
    );
    let rounded = builder.unary(Unary::Round, scaled)?;
    let shifted = apply_optional(builder, Add, rounded, zero_point)?;
    let clamped = apply_scalar_ops(builder, shifted, &[(Max, min), (Min, max)])?;
    builder.cast(clamped, dtype)
}

/// Calls `build` with the node's input, scale and zero point, in shapes that broadcast.
fn with_quant_params(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    build: impl FnOnce(&mut Builder, Value, Value, Option<Value>) -> Result<Value>,
) -> Result<Value> {
    let (mut x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    let block_size = require_size(&node.int_attr("block_size")?.unwrap_or(0).into())?;
    let mut broadcast_parameter = |index: usize| {
        let parameter = node.input(index)?;
        if builder.ty(parameter).element_count().is(1) {
            return builder.reshape(parameter, [0; 0]);
        }
        let axis = node.axis_attr(1, shape.len())?;
        if block_size == 0 {
            return append_unit_axes(builder, parameter, shape.len() - axis - 1);
        }
        ensure!(
            builder.ty(parameter).rank() == shape.len(),
            "{} does not match the blocks of {shape:?}",
            builder.ty(parameter)
        );
        // If the blocks divide the axis, they get a separate axis and the parameters broadcast.
        if let Some(block_count) = shape[axis].div_exact(&block_size.into()) {
            x = builder.reshape_axes(
                node.input(0)?,
                axis..axis + 1,
                [block_count, block_size.into()],
            )?;
            return builder.unsqueeze(parameter, axis + 1);
        }
        let repeated = repeat_axis(builder, parameter, axis, &block_size.into(), true)?;
        builder.slice(repeated, axis, 0, &shape[axis])
    };
    let (scale, zero_point) =
        (broadcast_parameter(1)?, node.has_input(2).then(|| broadcast_parameter(2)).transpose()?);
    let result = build(builder, x, scale, zero_point)?;
    builder.reshape(result, shape)
}

/// Reads the data type attribute `name`, where 0 means unset.
fn read_optional_dtype(node: &NodeContext<'_>, name: &str) -> Result<Option<DType>> {
    if node.int_attr(name)? == Some(0) { Ok(None) } else { node.dtype_attr(name) }
}

fn convert_quantize_linear(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    with_quant_params(builder, node, |builder, x, scale, zero_point| {
        let dtype = match (zero_point, node.int_attr("output_dtype")?) {
            (Some(zero_point), _) => builder.ty(zero_point).dtype,
            (_, None | Some(0)) => DType::U8,
            _ => node.required_attr("output_dtype", NodeContext::storage_dtype_attr)?,
        };
        let precision = read_optional_dtype(node, "precision")?.unwrap_or(builder.ty(scale).dtype);
        let (x, scale) = (builder.cast(x, precision)?, builder.cast(scale, precision)?);
        let scaled = builder.binary(Div, x, scale)?;
        round_and_saturate(builder, scaled, zero_point, dtype, node.output_bits)
    })
}

fn convert_dequantize_linear(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    with_quant_params(builder, node, |builder, x, scale, zero_point| {
        let dtype = read_optional_dtype(node, "output_dtype")?.unwrap_or(builder.ty(scale).dtype);
        let x = subtract_zero_point(builder, x, zero_point, DType::F32)?;
        let scale = builder.cast(scale, DType::F32)?;
        let result = builder.binary(Mul, x, scale)?;
        builder.cast(result, dtype)
    })
}

/// Quantizes `x` to `uint8` over a range that includes 0. Returns the quantized values, the scale
/// and the zero point.
pub(super) fn quantize_dynamically(builder: &mut Builder, x: Value) -> Result<[Value; 3]> {
    let axes = Vec::from_iter(0..builder.ty(x).rank());
    let mut build_bound = |reduction, function| {
        let bound = builder.reduce(reduction, x, &axes)?;
        let bound = builder.reshape(bound, [0; 0])?;
        builder.binary_scalar(function, bound, 0.0)
    };
    let (min, max) = (build_bound(Reduction::Min, Min)?, build_bound(Reduction::Max, Max)?);
    let range = builder.binary(Sub, max, min)?;
    let is_constant = builder.binary_scalar(Equal, range, 0.0)?;
    let one = builder.scalar(builder.ty(x).dtype, 1.0);
    let scale = builder.binary_scalar(Div, range, 255.0)?;
    let scale = builder.select(is_constant, one, scale)?;
    let negated_min = builder.unary(Unary::Neg, min)?;
    let zero_point = builder.binary(Div, negated_min, scale)?;
    let scaled = builder.binary(Div, x, scale)?;
    let zero_point = round_and_saturate(builder, zero_point, None, DType::U8, None)?;
    Ok([round_and_saturate(builder, scaled, Some(zero_point), DType::U8, None)?, scale, zero_point])
}

/// The `I32` matmul of the lhs and rhs in `operands`, after subtracting their `zero_points`.
pub(super) fn build_integer_matmul(
    builder: &mut Builder,
    operands: [Value; 2],
    zero_points: [Option<Value>; 2],
) -> Result<Value> {
    let lhs_zero_point =
        zero_points[0].map(|zero_point| reshape_per_row(builder, zero_point)).transpose()?;
    let lhs = subtract_zero_point(builder, operands[0], lhs_zero_point, DType::I32)?;
    let rhs = subtract_zero_point(builder, operands[1], zero_points[1], DType::I32)?;
    build_matmul(builder, lhs, rhs)
}

/// The `I32` convolution of the node inputs at `operand_indices`, after subtracting those at
/// `zero_point_indices`.
fn build_integer_conv(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    operand_indices: [usize; 2],
    zero_point_indices: [usize; 2],
) -> Result<Value> {
    let (w, weight_shape): (_, Vec<Dim>) =
        node.input_with_min_rank(builder, operand_indices[1], 3)?;
    let filter_zero_point = node
        .optional_input(zero_point_indices[1])?
        .map(|zero_point| append_unit_axes(builder, zero_point, weight_shape.len() - 1))
        .transpose()?;
    let x = subtract_zero_point(
        builder,
        node.input(operand_indices[0])?,
        node.optional_input(zero_point_indices[0])?,
        DType::I32,
    )?;
    let w = subtract_zero_point(builder, w, filter_zero_point, DType::I32)?;
    build_conv(builder, node, x, w)
}

/// Quantizes `accumulators`, whose operands had `scales`, with the output scale and zero point in
/// inputs 6 and 7.
fn requantize_accumulators(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    accumulators: Value,
    scales: [Value; 2],
) -> Result<Value> {
    let mut cast_to_f32 = |x: Value| builder.cast(x, DType::F32);
    let accumulators = cast_to_f32(accumulators)?;
    let lhs_scale = cast_to_f32(scales[0])?;
    let rhs_scale = cast_to_f32(scales[1])?;
    let output_scale = cast_to_f32(node.input(6)?)?;
    let scale = builder.binary(Mul, lhs_scale, rhs_scale)?;
    let (scale, zero_point) = (builder.binary(Div, scale, output_scale)?, node.input(7)?);
    let scaled = builder.binary(Mul, accumulators, scale)?;
    round_and_saturate(builder, scaled, Some(zero_point), builder.ty(zero_point).dtype, None)
}
