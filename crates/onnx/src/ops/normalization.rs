//! Normalization operators.

use pulsenn_graph::op::Binary::{Add, Div, Equal, Mul, Pow, Sub};
use pulsenn_graph::op::{PadMode, Reduction, Unary};
use pulsenn_graph::{Builder, DType, Dim, Op, Result, Value};

use super::arithmetic::{apply_optional, apply_scalar_ops, get_compute_dtype, with_compute_dtype};
use super::convolution::apply_per_channel;
use super::reduction::{build_p_norm, read_norm_order};
use super::{Operator, multi_output, single_output};
use crate::import::{NodeContext, reject_attribute};

pub(super) const OPERATORS: &[Operator] = &[
    multi_output(
        "BatchNormalization",
        5,
        "epsilon momentum spatial training_mode",
        convert_batch_norm,
    ),
    single_output("InstanceNormalization", 3, "epsilon", |builder, node| {
        let normalized =
            build_normalization(builder, node.input(0)?, 2, true, read_epsilon(node)?)?;
        let scaled = apply_per_channel(builder, Mul, normalized, Some(node.input(1)?))?;
        apply_per_channel(builder, Add, scaled, Some(node.input(2)?))
    }),
    multi_output("LayerNormalization", 3, "axis epsilon stash_type", |builder, node| {
        convert_layer_norm(builder, node, true)
    }),
    multi_output("RMSNormalization", 2, "axis epsilon stash_type", |builder, node| {
        convert_layer_norm(builder, node, false)
    }),
    multi_output("SimplifiedLayerNormalization", 2, "axis epsilon stash_type", |builder, node| {
        convert_layer_norm(builder, node, false)
    }),
    single_output("GroupNormalization", 3, "epsilon num_groups stash_type", convert_group_norm),
    single_output("LpNormalization", 1, "axis p", convert_lp_norm),
    single_output("MeanVarianceNormalization", 1, "axes epsilon", convert_mean_variance_norm),
    single_output("LRN", 1, "alpha beta bias size", convert_lrn),
];

fn read_epsilon(node: &NodeContext<'_>) -> Result<f64> {
    node.float_attr_or("epsilon", 1e-5)
}

/// Layer normalization of `x` over `axis` and all later axes if `center`, and RMS normalization
/// otherwise. The primitive accumulates in at least the precision that `stash_type` can request.
pub(super) fn build_normalization(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    center: bool,
    epsilon: f64,
) -> Result<Value> {
    builder.add(Op::Normalize { axis, center, epsilon: epsilon as f32 }, &[x])
}

/// The mean and the variance of `x` over `axes`.
fn build_moments(builder: &mut Builder, x: Value, axes: &[usize]) -> Result<[Value; 2]> {
    let mean = builder.reduce(Reduction::Mean, x, axes)?;
    let centered = builder.binary(Sub, x, mean)?;
    let squares = builder.binary(Mul, centered, centered)?;
    Ok([mean, builder.reduce(Reduction::Mean, squares, axes)?])
}

/// `sqrt(variance + epsilon)`.
fn build_std(builder: &mut Builder, variance: Value, epsilon: f64) -> Result<Value> {
    let variance = builder.binary_scalar(Add, variance, epsilon)?;
    builder.unary(Unary::Sqrt, variance)
}

fn convert_batch_norm(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    if !node.bool_attr_or("spatial", true)? {
        return Err(reject_attribute("spatial", 0));
    }
    let x = node.input(0)?;
    let mut read_as_f64 = |index: usize| builder.cast(node.input(index)?, DType::F64);
    let gamma = read_as_f64(1)?;
    let bias = read_as_f64(2)?;
    let mut statistics = [read_as_f64(3)?, read_as_f64(4)?];
    let mut results = vec![x];
    if node.bool_attr_or("training_mode", false)? {
        let axes: Vec<_> = (0..builder.ty(x).rank()).filter(|&axis| axis != 1).collect();
        let (momentum, x) = (node.float_attr_or("momentum", 0.9)?, builder.cast(x, DType::F64)?);
        for (statistic, batch_statistic) in
            statistics.iter_mut().zip(build_moments(builder, x, &axes)?)
        {
            let old_term = builder.binary_scalar(Mul, *statistic, momentum)?;
            *statistic =
                builder.reshape(batch_statistic, [builder.ty(batch_statistic).element_count()])?;
            let new_term = builder.binary_scalar(Mul, *statistic, 1.0 - momentum)?;
            let running = builder.binary(Add, old_term, new_term)?;
            results.push(builder.cast(running, builder.ty(node.input(3)?).dtype)?);
        }
    }
    let std = build_std(builder, statistics[1], read_epsilon(node)?)?;
    let scale = builder.binary(Div, gamma, std)?;
    let scaled_mean = builder.binary(Mul, statistics[0], scale)?;
    let shift = builder.binary(Sub, bias, scaled_mean)?;
    results[0] = with_compute_dtype(builder, x, |builder, x| {
        let scale = builder.cast(scale, builder.ty(x).dtype)?;
        let shift = builder.cast(shift, builder.ty(x).dtype)?;
        let scaled = apply_per_channel(builder, Mul, x, Some(scale))?;
        apply_per_channel(builder, Add, scaled, Some(shift))
    })?;
    Ok(results)
}

fn convert_layer_norm(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    center: bool,
) -> Result<Vec<Value>> {
    let (x, gamma) = (node.input(0)?, node.input(1)?);
    let axis = node.axis_attr(-1, builder.ty(x).rank())?;
    let normalized = build_normalization(builder, x, axis, center, read_epsilon(node)?)?;
    let normalized = builder.cast(normalized, builder.ty(gamma).dtype)?;
    let scaled = builder.binary(Mul, normalized, gamma)?;
    let mut results = vec![apply_optional(builder, Add, scaled, node.optional_input(2)?)?];
    if node.has_output(1) || node.has_output(2) {
        let stash_dtype = node.dtype_attr("stash_type")?.unwrap_or(DType::F32);
        let statistics =
            build_norm_statistics(builder, x, axis, center, read_epsilon(node)?, stash_dtype)?;
        // `SimplifiedLayerNormalization` has no output for the mean.
        results.extend(&statistics[usize::from(!center)..]);
    }
    Ok(results)
}

/// The mean and the inverse standard deviation that [`build_normalization`] applies, in `dtype`.
/// Without `center`, the mean is 0.
pub(super) fn build_norm_statistics(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    center: bool,
    epsilon: f64,
    dtype: DType,
) -> Result<[Value; 2]> {
    let x = builder.cast(x, get_compute_dtype(dtype))?;
    let axes = Vec::from_iter(axis..builder.ty(x).rank());
    let [mean, variance] = if center {
        build_moments(builder, x, &axes)?
    } else {
        let squares = builder.binary(Mul, x, x)?;
        let mean_square = builder.reduce(Reduction::Mean, squares, &axes)?;
        let ty = builder.ty(mean_square).clone();
        [builder.full(ty.dtype, &ty.shape, 0.0)?, mean_square]
    };
    let std = build_std(builder, variance, epsilon)?;
    let inverse_std = builder.unary(Unary::Recip, std)?;
    Ok([builder.cast(mean, dtype)?, builder.cast(inverse_std, dtype)?])
}

fn convert_group_norm(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 2)?;
    let group_count = node.required_attr("num_groups", NodeContext::positive_attr)?;
    let grouped =
        builder.reshape_axes(x, 1..2, [group_count.into(), shape[1].div_floor(group_count)])?;
    let mut result = build_normalization(builder, grouped, 2, true, read_epsilon(node)?)?;
    // Before opset 21, the scale and the bias belong to groups instead of channels.
    if node.opset() >= 21 {
        result = builder.reshape(result, &shape)?;
    }
    result = apply_per_channel(builder, Mul, result, Some(node.input(1)?))?;
    result = apply_per_channel(builder, Add, result, Some(node.input(2)?))?;
    builder.reshape(result, shape)
}

fn convert_lp_norm(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let axis = node.axis_attr(-1, builder.ty(x).rank())?;
    let norm = build_p_norm(builder, x, read_norm_order(node)?, |builder, x| {
        builder.reduce(Reduction::Sum, x, &[axis])
    })?;
    let is_zero = builder.binary_scalar(Equal, norm, 0.0)?;
    let quotient = builder.binary(Div, x, norm)?;
    builder.select(is_zero, norm, quotient)
}

fn convert_mean_variance_norm(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let axes = node.axes_attr_or_input(builder, 1, builder.ty(x).rank())?.unwrap_or(vec![0, 2, 3]);
    with_compute_dtype(builder, x, |builder, x| {
        let [mean, variance] = build_moments(builder, x, &axes)?;
        let (centered, std) = (builder.binary(Sub, x, mean)?, build_std(builder, variance, 0.0)?);
        let std = builder.binary_scalar(Add, std, node.float_attr_or("epsilon", 1e-9)?)?;
        builder.binary(Div, centered, std)
    })
}

fn convert_lrn(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, _) = node.input_with_min_rank(builder, 0, 2)?;
    let size = node.required_attr("size", NodeContext::positive_attr)?;
    let alpha = node.float_attr_or("alpha", 1e-4)?;
    let beta = node.float_attr_or("beta", 0.75)?;
    let bias = node.float_attr_or("bias", 1.0)?;
    with_compute_dtype(builder, x, |builder, x| {
        let squares = builder.binary(Mul, x, x)?;
        let padded =
            builder.pad(squares, 1, Dim::from((size - 1) / 2), size / 2, PadMode::Constant(0.0))?;
        let windows = builder.add(Op::Unfold { axis: 1, size, step: 1 }, &[padded])?;
        let means = builder.reduce(Reduction::Mean, windows, &[2])?;
        let means = builder.squeeze(means, 2)?;
        let divisor = apply_scalar_ops(builder, means, &[(Mul, alpha), (Add, bias), (Pow, beta)])?;
        builder.binary(Div, x, divisor)
    })
}
