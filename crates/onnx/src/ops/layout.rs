//! Operators that reshape, transpose, concatenate or repeat their whole input.

use pulsenn_graph::{Builder, CompactSort, Dim, Relation, Result, Sign, Value, ensure};

use super::{Operator, VARIADIC, single_output};
use crate::import::{NodeContext, normalize_axis};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("Reshape", 2, "allowzero", convert_reshape),
    single_output("Flatten", 1, "axis", convert_flatten),
    single_output("Squeeze", 2, "axes", convert_squeeze),
    single_output("Unsqueeze", 2, "axes", convert_unsqueeze),
    single_output("Transpose", 1, "perm", convert_transpose),
    single_output("Expand", 2, "", |builder, node| {
        broadcast_with_shape(builder, node.input(0)?, &node.dims_input(builder, 1)?)
    }),
    single_output("Tile", 2, "", convert_tile),
    single_output("Concat", VARIADIC, "axis", |builder, node| {
        let axis = normalize_axis(
            node.required_attr("axis", NodeContext::int_attr)?,
            builder.ty(node.input(0)?).rank(),
        )?;
        builder.concat(&node.all_inputs()?, axis)
    }),
    single_output("DepthToSpace", 1, "blocksize mode", convert_depth_to_space),
    single_output("SpaceToDepth", 1, "blocksize mode", convert_space_to_depth),
];

fn convert_reshape(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, requested) = (node.input(0)?, node.dims_input(builder, 1)?);
    let (ty, mut shape) = (builder.ty(x).clone(), requested.clone());
    if !node.bool_attr_or("allowzero", false)? {
        for (axis, dim) in shape.iter_mut().enumerate().filter(|(_, dim)| dim.is(0)) {
            ensure!(axis < ty.rank(), "cannot reshape {ty} to {requested:?}");
            *dim = ty.shape[axis].clone();
        }
        guard_against_computed_zeros(builder, &shape, &ty.shape)?;
    }
    if let Some(inferred_axis) = shape.iter().position(|dim| dim.is(-1)) {
        shape[inferred_axis] = 1.into();
        let (count, other_count) = (ty.element_count(), shape.iter().product::<Dim>());
        shape[inferred_axis] =
            count.div_exact(&other_count).unwrap_or_else(|| count.div_floor(&other_count));
        let may_match = other_count.known().is_none_or(|other_count| other_count > 0)
            && (&shape[inferred_axis] * other_count - count)
                .known()
                .is_none_or(|remainder| remainder == 0);
        ensure!(may_match, "cannot reshape {ty} to {requested:?}");
    }
    builder.reshape(x, shape)
}

/// A symbolic dim of the target `shape` that evaluates to 0 copies a dim of `input_shape`, as a
/// constant 0 does. Adds a guard that it is positive wherever that copy can give a valid shape
/// that differs, which requires a -1 or a second 0 in `shape`.
fn guard_against_computed_zeros(
    builder: &mut Builder,
    shape: &[Dim],
    input_shape: &[Dim],
) -> Result<()> {
    let is_positive = |dim: &&Dim| (*dim - 1).sign() == Sign::NonNegative;
    if shape.len() - shape.iter().filter(is_positive).count() < 2 {
        return Ok(());
    }
    for (dim, input_dim) in shape.iter().zip(input_shape) {
        if dim.known().is_none() && dim != input_dim {
            builder.assume(dim - 1, Relation::NonNegative)?;
        }
    }
    Ok(())
}

/// Reshapes `x` to a matrix, with the axes before `axis` as its rows.
pub(super) fn flatten_to_matrix(builder: &mut Builder, x: Value, axis: usize) -> Result<Value> {
    let (rows, columns) = builder.shape(x).split_at(axis);
    builder.reshape(x, [rows.iter().product::<Dim>(), columns.iter().product()])
}

fn convert_flatten(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, axis) = (node.input(0)?, node.int_attr("axis")?.unwrap_or(1));
    let rank = builder.ty(x).rank();
    flatten_to_matrix(
        builder,
        x,
        if axis == rank as i64 { rank } else { normalize_axis(axis, rank)? },
    )
}

/// Removes `axes`, which must have size 1.
pub(super) fn squeeze_axes(builder: &mut Builder, x: Value, axes: &[usize]) -> Result<Value> {
    let remaining = builder.shape(x).iter().enumerate().filter(|(axis, _)| !axes.contains(axis));
    builder.reshape(x, remaining.map(|(_, dim)| dim.clone()).collect::<Vec<_>>())
}

fn convert_squeeze(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    let axes = match node.axes_attr_or_input(builder, 1, shape.len())? {
        Some(axes) => axes,
        None => {
            for dim in shape.iter().filter(|dim| dim.known().is_none()) {
                builder.assume(dim - 2, Relation::NonNegative)?;
            }
            (0..shape.len()).filter(|&axis| shape[axis].is(1)).collect()
        }
    };
    for &axis in &axes {
        let dim = &shape[axis];
        ensure!(
            dim.known().is_none_or(|size| size == 1),
            "axis {axis} of {} is not 1",
            builder.ty(x)
        );
        builder.assume(dim - 1, Relation::Zero)?;
    }
    squeeze_axes(builder, x, &axes)
}

fn convert_unsqueeze(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, mut shape) = node.input_with_min_rank(builder, 0, 0)?;
    let added_count = node.dims_attr_or_input(builder, "axes", 1)?.map_or(0, |axes| axes.len());
    let mut axes =
        node.axes_attr_or_input(builder, 1, shape.len() + added_count)?.unwrap_or_default();
    axes.compact_sort_by(Ord::cmp);
    axes.into_iter().for_each(|axis| shape.insert(axis, 1.into()));
    builder.reshape(x, shape)
}

fn convert_transpose(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let rank = builder.ty(x).rank();
    let perm: Vec<_> = match node.ints_attr("perm")? {
        Some(perm) => perm.iter().map(|&axis| normalize_axis(axis, rank)).collect::<Result<_>>()?,
        None => (0..rank).rev().collect(),
    };
    builder.transpose(x, &perm)
}

/// Broadcasts `x` and `shape` against each other.
fn broadcast_with_shape(builder: &mut Builder, x: Value, shape: &[Dim]) -> Result<Value> {
    let x = builder.with_rank(x, shape.len())?;
    let mut result = builder.shape(x).to_vec();
    for (dim, target) in result.iter_mut().rev().zip(shape.iter().rev()) {
        if !target.is(1) {
            *dim = target.clone();
        }
    }
    builder.expand(x, &result)
}

/// Repeats `axis` `count` times: each element if `per_element`, as `np.repeat` does, and otherwise
/// the whole axis, as `np.tile` does.
pub(super) fn repeat_axis(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    count: &Dim,
    per_element: bool,
) -> Result<Value> {
    let (len, new_axis) = (&builder.shape(x)[axis] * count, axis + usize::from(per_element));
    let x = builder.unsqueeze(x, new_axis)?;
    let x = builder.expand(x, &builder.ty(x).with_axis(new_axis, count).shape)?;
    builder.reshape_axes(x, axis..axis + 2, [len])
}

fn convert_tile(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, repeats) = (node.input(0)?, node.dims_input(builder, 1)?);
    ensure!(
        repeats.len() == builder.ty(x).rank(),
        "cannot repeat {} by {repeats:?}",
        builder.ty(x)
    );
    repeats
        .iter()
        .enumerate()
        .try_fold(x, |x, (axis, count)| repeat_axis(builder, x, axis, count, false))
}

/// Returns `blocksize`, and whether `mode` is `DCR`, in which the position within a block is the
/// outer factor of the depth.
fn read_block_layout(node: &NodeContext<'_>) -> Result<(Dim, bool)> {
    let block_size = node.required_attr("blocksize", NodeContext::positive_attr)?;
    Ok((block_size.into(), node.enum_attr("mode", &[("DCR", true), ("CRD", false)])?))
}

fn convert_depth_to_space(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, [batch_size, depth, height, width]) = node.input_with_rank(builder, 0)?;
    let (block_size, is_dcr) = read_block_layout(node)?;
    let depth = depth.div_floor(&block_size * &block_size);
    let (factors, perm) = match is_dcr {
        true => ([&block_size, &block_size, &depth], [0, 3, 4, 1, 5, 2]),
        false => ([&depth, &block_size, &block_size], [0, 1, 4, 2, 5, 3]),
    };
    let x = builder.reshape_axes(x, 1..2, factors)?;
    let x = builder.transpose(x, &perm)?;
    builder.reshape(x, [batch_size, depth, height * &block_size, width * &block_size])
}

fn convert_space_to_depth(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, [batch_size, depth, height, width]) = node.input_with_rank(builder, 0)?;
    let (block_size, is_dcr) = read_block_layout(node)?;
    let (height, width) = (height.div_floor(&block_size), width.div_floor(&block_size));
    let x = builder.reshape_axes(x, 2..4, [&height, &block_size, &width, &block_size])?;
    let x = builder.transpose(x, if is_dcr { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })?;
    builder.reshape(x, [batch_size, depth * &block_size * &block_size, height, width])
}
