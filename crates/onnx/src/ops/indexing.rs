//! Gather and scatter operators, whose indices are data.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, DType, Dim, Op, Result, Value, ensure};

use super::generator::{build_iota, dim_to_scalar};
use super::{Operator, single_output};
use crate::import::{NodeContext, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("Gather", 2, "axis", |builder, node| {
        let (x, indices) = (node.input(0)?, read_indices(builder, node, 1)?);
        builder.add(Op::Gather { axis: node.axis_attr(0, builder.ty(x).rank())? }, &[x, indices])
    }),
    single_output("GatherElements", 2, "axis", |builder, node| {
        let (x, indices) = (node.input(0)?, read_indices(builder, node, 1)?);
        builder.add(
            Op::GatherElements { axis: node.axis_attr(0, builder.ty(x).rank())? },
            &[x, indices],
        )
    }),
    single_output("GatherND", 2, "batch_dims", convert_gather_nd),
    single_output("ScatterND", 3, "reduction", |builder, node| {
        let operands = [node.input(0)?, read_indices(builder, node, 1)?, node.input(2)?];
        scatter_with_reduction(builder, node, operands, |builder, operands, combine| {
            builder.add(Op::Scatter { combine }, &operands)
        })
    }),
    single_output("ScatterElements", 3, "axis reduction", convert_scatter_elements),
    single_output("Scatter", 3, "axis", convert_scatter_elements),
    single_output("OneHot", 3, "axis", convert_one_hot),
    single_output("ReverseSequence", 2, "batch_axis time_axis", convert_reverse_sequence),
    single_output("TensorScatter", 3, "axis mode", convert_tensor_scatter),
];

/// Reads the integer input `index` as `I64`.
pub(super) fn read_indices(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    index: usize,
) -> Result<Value> {
    let indices = node.input(index)?;
    ensure!(
        builder.ty(indices).dtype.is_integer(),
        "input {index}: expected integers, got {}",
        builder.ty(indices)
    );
    builder.cast(indices, DType::I64)
}

/// Applies the node's `reduction` attribute. `write` scatters `[data, indices, updates]` with an
/// optional combining function.
fn scatter_with_reduction(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    [x, indices, updates]: [Value; 3],
    write: impl Fn(&mut Builder, [Value; 3], Option<Binary>) -> Result<Value>,
) -> Result<Value> {
    use Binary::*;
    if node.string_attr("reduction")? != Some("mean") {
        let options = [
            ("none", None),
            ("add", Some(Add)),
            ("mul", Some(Mul)),
            ("max", Some(Max)),
            ("min", Some(Min)),
        ];
        return write(builder, [x, indices, updates], node.enum_attr("reduction", &options)?);
    }
    let dtype = builder.ty(x).dtype;
    let sum_dtype = if dtype.is_float() { DType::F64 } else { DType::I64 };
    let (x, updates) = (builder.cast(x, sum_dtype)?, builder.cast(updates, sum_dtype)?);
    let [data_ones, update_ones] = [x, updates]
        .map(|value| builder.shape(value).to_vec())
        .map(|shape| builder.full(sum_dtype, &shape, 1.0));
    let counts = write(builder, [data_ones?, indices, update_ones?], Some(Add))?;
    let mut sums = write(builder, [x, indices, updates], Some(Add))?;
    if !dtype.is_float() {
        // The mean of integers rounds down.
        let remainders = builder.binary(Mod, sums, counts)?;
        sums = builder.binary(Sub, sums, remainders)?;
    }
    let means = builder.binary(Div, sums, counts)?;
    builder.cast(means, dtype)
}

/// The index along `axis` of each element of `shape`, as a tensor that broadcasts to `shape`.
pub(super) fn build_axis_indices(
    builder: &mut Builder,
    shape: &[Dim],
    axis: usize,
) -> Result<Value> {
    build_iota(builder, &shape[axis], shape.len() - axis - 1)
}

/// Adds `len` to each negative element of `indices`.
fn wrap_negative_indices(builder: &mut Builder, indices: Value, len: &Dim) -> Result<Value> {
    let len = dim_to_scalar(builder, len, DType::I64)?;
    let is_negative = builder.binary_scalar(Binary::Less, indices, 0.0)?;
    let wrapped = builder.binary(Binary::Add, indices, len)?;
    builder.select(is_negative, wrapped, indices)
}

fn convert_gather_nd(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let (_, indices_shape) = node.input_with_min_rank(builder, 1, 1)?;
    let (indices, tuple_axis) = (read_indices(builder, node, 1)?, indices_shape.len() - 1);
    let batch_dims = require_size(&node.int_attr("batch_dims")?.unwrap_or(0).into())?;
    let tuple_len = require_size(&indices_shape[tuple_axis])?;
    let is_valid = batch_dims <= tuple_axis && batch_dims + tuple_len <= shape.len();
    ensure!(
        is_valid,
        "cannot index {} with {} after {batch_dims} batch axes",
        builder.ty(x),
        builder.ty(indices)
    );
    if (batch_dims, tuple_len) == (0, 1) {
        let indices = builder.squeeze(indices, tuple_axis)?;
        return builder.add(Op::Gather { axis: 0 }, &[x, indices]);
    }
    let mut flat_indices = builder.full(DType::I64, &indices_shape[..tuple_axis], 0.0)?;
    for (axis, len) in shape[..batch_dims + tuple_len].iter().enumerate() {
        let index = match axis.checked_sub(batch_dims) {
            None => build_axis_indices(builder, &indices_shape[..tuple_axis], axis)?,
            // The gather checks bounds, so that an invalid index cannot address another row.
            Some(component) => {
                let operands =
                    [build_iota(builder, len, 0)?, builder.index(indices, tuple_axis, component)?];
                builder.add(Op::Gather { axis: 0 }, &operands)?
            }
        };
        let len = dim_to_scalar(builder, len, DType::I64)?;
        let scaled = builder.binary(Binary::Mul, flat_indices, len)?;
        flat_indices = if axis == 0 {
            builder.expand(index, &indices_shape[..tuple_axis])?
        } else {
            builder.binary(Binary::Add, scaled, index)?
        };
    }
    let rows = builder.reshape_axes(
        x,
        0..batch_dims + tuple_len,
        [shape[..batch_dims + tuple_len].iter().product::<Dim>()],
    )?;
    builder.add(Op::Gather { axis: 0 }, &[rows, flat_indices])
}

/// Writes `updates` into `x` at `indices` along `axis`. The shape of `indices` is a prefix of the
/// shape of `updates`.
pub(super) fn scatter_along_axis(
    builder: &mut Builder,
    [x, indices, updates]: [Value; 3],
    axis: usize,
    combine: Option<Binary>,
) -> Result<Value> {
    let shape = builder.shape(indices).to_vec();
    ensure!(axis < shape.len(), "cannot index {} with {}", builder.ty(x), builder.ty(indices));
    let mut components = Vec::new();
    for index_axis in 0..shape.len() {
        let index = if index_axis == axis {
            indices
        } else {
            build_axis_indices(builder, &shape, index_axis)?
        };
        components.push(builder.expand(index, &shape)?);
    }
    let tuples = builder.stack(&components, shape.len())?;
    builder.add(Op::Scatter { combine }, &[x, tuples, updates])
}

fn convert_scatter_elements(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let operands = [node.input(0)?, read_indices(builder, node, 1)?, node.input(2)?];
    let axis = node.axis_attr(0, builder.ty(operands[0]).rank())?;
    scatter_with_reduction(builder, node, operands, |builder, operands, combine| {
        scatter_along_axis(builder, operands, axis, combine)
    })
}

fn convert_one_hot(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let indices = node.input(0)?;
    let depth = node.dim_input(builder, 1)?;
    let (values, [_]) = node.input_with_rank(builder, 2)?;
    let rank = builder.ty(indices).rank();
    let (axis, mut indices) = (node.axis_attr(-1, rank + 1)?, builder.cast(indices, DType::I64)?);
    if node.opset() >= 11 {
        indices = wrap_negative_indices(builder, indices, &depth)?;
    }
    let indices = builder.unsqueeze(indices, axis)?;
    let classes = build_iota(builder, depth, rank - axis)?;
    let is_hot = builder.binary(Binary::Equal, indices, classes)?;
    let (off, on) = (builder.index(values, 0, 0)?, builder.index(values, 0, 1)?);
    builder.select(is_hot, on, off)
}

/// Reverses the first `lengths[i]` steps of each batch entry `i` of `x`, which is `[steps, batch,
/// ..]`.
fn reverse_prefixes(builder: &mut Builder, x: Value, lengths: Value) -> Result<Value> {
    let shape = builder.shape(x).to_vec();
    let lengths = builder.reshape_axes(lengths, 1..1, vec![1; shape.len() - 2])?;
    let step = build_axis_indices(builder, &shape, 0)?;
    let last = builder.binary_scalar(Binary::Sub, lengths, 1.0)?;
    let is_in_prefix = builder.binary(Binary::Less, step, lengths)?;
    let mirrored = builder.binary(Binary::Sub, last, step)?;
    let source_indices = builder.select(is_in_prefix, mirrored, step)?;
    let source_indices = builder.expand(source_indices, &shape)?;
    builder.add(Op::GatherElements { axis: 0 }, &[x, source_indices])
}

fn convert_reverse_sequence(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, _) = node.input_with_min_rank(builder, 0, 2)?;
    let time_axis = node.bool_attr_or("time_axis", false)?;
    ensure!(
        time_axis != node.bool_attr_or("batch_axis", true)?,
        "batch_axis and time_axis must differ"
    );
    let x = builder.move_axis(x, time_axis.into(), 0)?;
    let lengths = read_indices(builder, node, 1)?;
    let reversed = reverse_prefixes(builder, x, lengths)?;
    builder.move_axis(reversed, 0, time_axis.into())
}

fn convert_tensor_scatter(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (cache, shape) = node.input_with_min_rank(builder, 0, 2)?;
    let (update, update_shape) = node.input_with_min_rank(builder, 1, shape.len())?;
    let axis = node.axis_attr(-2, shape.len())?;
    let mut write_indices = build_axis_indices(builder, &update_shape[..=axis], axis)?;
    if node.has_input(2) {
        let starts = read_indices(builder, node, 2)?;
        let starts = builder.reshape_axes(starts, 1..1, vec![1; axis])?;
        write_indices = builder.binary(Binary::Add, starts, write_indices)?;
    }
    if node.enum_attr("mode", &[("linear", false), ("circular", true)])? {
        let len = dim_to_scalar(builder, &shape[axis], DType::I64)?;
        write_indices = builder.binary(Binary::Mod, write_indices, len)?;
    }
    let write_indices = builder.expand(write_indices, &update_shape[..=axis])?;
    scatter_along_axis(builder, [cache, write_indices, update], axis, None)
}
