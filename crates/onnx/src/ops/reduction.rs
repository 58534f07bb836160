//! Reductions, cumulative operators, top-k and softmax.

use pulsenn_graph::op::Reduction::{self, *};
use pulsenn_graph::op::{Binary, PadMode, Unary};
use pulsenn_graph::{Builder, DType, Op, Result, Value};

use super::arithmetic::{select_or_fill, with_compute_dtype};
use super::generator::dim_to_scalar;
use super::indexing::build_axis_indices;
use super::layout::{flatten_to_matrix, squeeze_axes};
use super::subgraph::{BodyBuilder, InputKind};
use super::{Operator, multi_output, single_output};
use crate::import::{NodeContext, normalize_axis, require_size};

macro_rules! reduction {
    ($name:literal, $build:expr) => {
        single_output($name, 2, "axes keepdims noop_with_empty_axes", |builder, node| {
            convert_reduce(builder, node, $build)
        })
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    reduction!("ReduceSum", |builder, x, axes| builder.reduce(Sum, x, axes)),
    reduction!("ReduceMean", |builder, x, axes| builder.reduce(Mean, x, axes)),
    reduction!("ReduceProd", |builder, x, axes| builder.reduce(Product, x, axes)),
    reduction!("ReduceMax", |builder, x, axes| reduce_min_or_max(builder, Max, x, axes)),
    reduction!("ReduceMin", |builder, x, axes| reduce_min_or_max(builder, Min, x, axes)),
    reduction!("ReduceL1", |builder, x, axes| build_p_norm(builder, x, 1.0, |builder, x| builder
        .reduce(Sum, x, axes))),
    reduction!("ReduceL2", |builder, x, axes| build_p_norm(builder, x, 2.0, |builder, x| builder
        .reduce(Sum, x, axes))),
    reduction!("ReduceSumSquare", |builder, x, axes| {
        let squares = builder.binary(Binary::Mul, x, x)?;
        builder.reduce(Sum, squares, axes)
    }),
    reduction!("ReduceLogSum", |builder, x, axes| {
        let sum = builder.reduce(Sum, x, axes)?;
        builder.unary(Unary::Log, sum)
    }),
    reduction!("ReduceLogSumExp", build_log_sum_exp),
    single_output("ArgMax", 1, "axis keepdims select_last_index", |builder, node| {
        convert_arg_extremum(builder, node, true)
    }),
    single_output("ArgMin", 1, "axis keepdims select_last_index", |builder, node| {
        convert_arg_extremum(builder, node, false)
    }),
    // Results are always sorted, which `sorted = 0` permits.
    multi_output("TopK", 2, "axis k largest sorted", convert_top_k),
    single_output("CumSum", 2, "exclusive reverse", |builder, node| {
        convert_cumulative(builder, node, 0.0, |builder, x, axis| {
            builder.add(Op::CumSum { axis }, &[x])
        })
    }),
    single_output("CumProd", 2, "exclusive reverse", |builder, node| {
        convert_cumulative(builder, node, 1.0, build_cumulative_product)
    }),
    single_output("LogCumSumExp", 1, "axis", |builder, node| {
        with_compute_dtype(builder, node.input(0)?, |builder, x| {
            build_log_cumsum_exp(builder, x, node.axis_attr(0, builder.ty(x).rank())?)
        })
    }),
    single_output("Softmax", 1, "axis", |builder, node| {
        convert_softmax_family(builder, node, |builder, x, axis| {
            builder.add(Op::Softmax { axis, log: false }, &[x])
        })
    }),
    single_output("LogSoftmax", 1, "axis", |builder, node| {
        convert_softmax_family(builder, node, |builder, x, axis| {
            builder.add(Op::Softmax { axis, log: true }, &[x])
        })
    }),
    single_output("Hardmax", 1, "axis", |builder, node| {
        convert_softmax_family(builder, node, build_hardmax)
    }),
];

/// Builds a function of a tensor along one axis.
type AxisFn = fn(&mut Builder, Value, usize) -> Result<Value>;

fn convert_reduce(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    build: fn(&mut Builder, Value, &[usize]) -> Result<Value>,
) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    let mut axes = node.axes_attr_or_input(builder, 1, shape.len())?.unwrap_or_default();
    if !node.bool_attr_or("noop_with_empty_axes", false)? && axes.is_empty() {
        axes.extend(0..shape.len());
    }
    let reduced = build(builder, x, &axes)?;
    if node.bool_attr_or("keepdims", true)? {
        Ok(reduced)
    } else {
        squeeze_axes(builder, reduced, &axes)
    }
}

/// The maximum of no elements is the minimum of the dtype, and vice versa.
fn reduce_min_or_max(
    builder: &mut Builder,
    reduction: Reduction,
    x: Value,
    axes: &[usize],
) -> Result<Value> {
    let reduced = builder.reduce(reduction, x, axes)?;
    let ty = builder.ty(reduced).clone();
    match reduction {
        _ if !builder.ty(x).element_count().is(0) => Ok(reduced),
        Max if ty.dtype == DType::Bool => builder.full(ty.dtype, &ty.shape, 0.0),
        Max => builder.full(ty.dtype, &ty.shape, f64::NEG_INFINITY),
        _ => builder.full(ty.dtype, &ty.shape, f64::INFINITY),
    }
}

/// Reads the attribute `p` of an Lp norm.
pub(super) fn read_norm_order(node: &NodeContext<'_>) -> Result<f64> {
    Ok(node.positive_attr("p")?.unwrap_or(2) as f64)
}

/// The `p`-norm of `x`. `sum` selects the axes or windows to sum over.
pub(super) fn build_p_norm(
    builder: &mut Builder,
    x: Value,
    p: f64,
    sum: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    with_compute_dtype(builder, x, |builder, x| {
        let magnitudes = if p == 2.0 { x } else { builder.unary(Unary::Abs, x)? };
        let powers = builder.binary_scalar(Binary::Pow, magnitudes, p)?;
        let total = sum(builder, powers)?;
        if p == 2.0 {
            builder.unary(Unary::Sqrt, total)
        } else {
            builder.binary_scalar(Binary::Pow, total, 1.0 / p)
        }
    })
}

/// Replaces infinities and NaNs in `x` by 0.
fn zero_non_finite(builder: &mut Builder, x: Value) -> Result<Value> {
    let magnitude = builder.unary(Unary::Abs, x)?;
    let is_finite = builder.binary_scalar(Binary::Less, magnitude, f64::INFINITY)?;
    select_or_fill(builder, is_finite, x, 0.0)
}

fn build_log_sum_exp(builder: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    with_compute_dtype(builder, x, |builder, x| {
        let max = builder.reduce(Max, x, axes)?;
        let max = zero_non_finite(builder, max)?;
        let shifted = builder.binary(Binary::Sub, x, max)?;
        let exponentials = builder.unary(Unary::Exp, shifted)?;
        let sum = builder.reduce(Sum, exponentials, axes)?;
        let log = builder.unary(Unary::Log, sum)?;
        builder.binary(Binary::Add, log, max)
    })
}

/// The first index of the maximum of `x` along `axis` if `largest`, or else of the minimum. The
/// axis is kept with size 1.
pub(super) fn find_extremum_index(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    largest: bool,
) -> Result<Value> {
    Ok(builder.add_many(Op::TopK { axis, k: 1.into(), largest }, &[x])?[1])
}

fn convert_arg_extremum(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    largest: bool,
) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let axis = node.axis_attr(0, shape.len())?;
    let index = if node.bool_attr_or("select_last_index", false)? {
        let reversed = builder.reverse(x, axis)?;
        let last = dim_to_scalar(builder, &shape[axis] - 1, DType::I64)?;
        let reversed_index = find_extremum_index(builder, reversed, axis, largest)?;
        builder.binary(Binary::Sub, last, reversed_index)?
    } else {
        find_extremum_index(builder, x, axis, largest)?
    };
    if node.bool_attr_or("keepdims", true)? { Ok(index) } else { builder.squeeze(index, axis) }
}

fn convert_top_k(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let x = node.input(0)?;
    let k = node.int_attr("k")?.map_or_else(|| node.dim_input(builder, 1), |k| Ok(k.into()))?;
    let axis = node.axis_attr(-1, builder.ty(x).rank())?;
    let largest = node.bool_attr_or("largest", true)?;
    builder.add_many(Op::TopK { axis, k, largest }, &[x])
}

/// Applies the inclusive forward scan `build` with the attributes `exclusive` and `reverse`.
/// `identity` is the first output of an exclusive scan.
fn convert_cumulative(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    identity: f64,
    build: AxisFn,
) -> Result<Value> {
    let (x, reverse) = (node.input(0)?, node.bool_attr_or("reverse", false)?);
    let axis = normalize_axis(node.int_input(builder, 1)?, builder.ty(x).rank())?;
    let mut x = if reverse { builder.reverse(x, axis)? } else { x };
    if node.bool_attr_or("exclusive", false)? {
        x = builder.pad(x, axis, 1, -1, PadMode::Constant(identity))?;
    }
    let totals = build(builder, x, axis)?;
    if reverse { builder.reverse(totals, axis) } else { Ok(totals) }
}

/// Hillis-Steele scan: each round doubles the number of factors in every product.
fn build_cumulative_product(builder: &mut Builder, mut x: Value, axis: usize) -> Result<Value> {
    let len = require_size(&builder.shape(x)[axis])? as i64;
    for distance in (0..).map(|round| 1 << round).take_while(|&distance| distance < len) {
        let shifted = builder.pad(x, axis, distance, -distance, PadMode::Constant(1.0))?;
        x = builder.binary(Binary::Mul, x, shifted)?;
    }
    Ok(x)
}

/// A sequential scan of `logaddexp`, which is accurate for any range of elements.
fn build_log_cumsum_exp(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let x = builder.move_axis(x, axis, 0)?;
    let ty = builder.ty(x).clone();
    let initial = builder.full(ty.dtype, &ty.shape[1..], f64::NEG_INFINITY)?;
    let mut scan_body = BodyBuilder::new(builder);
    let total = scan_body.add_input(builder, initial, InputKind::State);
    let next = scan_body.add_input(builder, x, InputKind::Scanned);
    let body = &mut scan_body.builder;
    let max = body.binary(Binary::Max, total, next)?;
    let min = body.binary(Binary::Min, total, next)?;
    let shift = zero_non_finite(body, max)?;
    let difference = body.binary(Binary::Sub, min, shift)?;
    let correction = body.unary(Unary::Softplus, difference)?;
    let total = body.binary(Binary::Add, max, correction)?;
    let totals = scan_body.into_scan(builder, &[total, total], ty.shape[0].clone())?[1];
    builder.move_axis(totals, 0, axis)
}

/// Applies `build` along `axis`. Before opset 13, that axis and all later ones are flattened into
/// one.
fn convert_softmax_family(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    build: AxisFn,
) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let axis = node.axis_attr(if node.opset() < 13 { 1 } else { -1 }, shape.len())?;
    if node.opset() >= 13 || axis + 1 == shape.len() {
        return build(builder, x, axis);
    }
    let rows = flatten_to_matrix(builder, x, axis)?;
    let result = build(builder, rows, 1)?;
    builder.reshape(result, shape)
}

fn build_hardmax(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let ty = builder.ty(x).clone();
    let max_index = find_extremum_index(builder, x, axis, true)?;
    let index = build_axis_indices(builder, &ty.shape, axis)?;
    let is_max = builder.binary(Binary::Equal, max_index, index)?;
    builder.cast(is_max, ty.dtype)
}
