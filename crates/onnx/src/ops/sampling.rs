//! Operators that interpolate at coordinates that are data.

use pulsenn_graph::op::Binary::{Add, Mul, Sub};
use pulsenn_graph::op::{GridPadding, GridSample, Interpolation};
use pulsenn_graph::{Builder, DType, Dim, Error, Op, Result, Value, ensure};

use super::arithmetic::{apply_scalar_ops, fold_binary, with_compute_dtype};
use super::convolution::apply_per_channel;
use super::generator::build_iota;
use super::matmul::transpose_matrix;
use super::sliding_window::SlidingWindow;
use super::{Operator, single_output};
use crate::import::{NodeContext, require_size};

/// Each spatial axis multiplies the number of elements that a sample reads.
const MAX_SPATIAL_AXES: usize = 3;

pub(super) const OPERATORS: &[Operator] = &[
    single_output("GridSample", 2, "align_corners mode padding_mode", convert_grid_sample),
    single_output("AffineGrid", 2, "align_corners", convert_affine_grid),
    single_output(
        "DeformConv",
        5,
        "dilations group kernel_shape offset_group pads strides",
        convert_deform_conv,
    ),
];

/// Interpolates `x`, which is `[batch, channels, ..]`. `coordinates` has one tensor for each
/// spatial axis, and they broadcast to `[batch, ..]`.
pub(super) fn build_grid_sample(
    builder: &mut Builder,
    x: Value,
    coordinates: &[Value],
    interpolation: Interpolation,
    padding: GridPadding,
) -> Result<Value> {
    let broadcast = fold_binary(builder, Add, coordinates)?;
    let (shape, mut operands) = (builder.shape(broadcast).to_vec(), vec![x]);
    for &coordinate in coordinates {
        operands.push(builder.expand(coordinate, &shape)?);
    }
    builder.add(Op::GridSample(GridSample { interpolation, padding }), &operands)
}

fn convert_grid_sample(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let ((x, shape), grid) = (node.input_with_min_rank(builder, 0, 3)?, node.input(1)?);
    let (rank, align_corners) = (shape.len() - 2, node.bool_attr_or("align_corners", false)?);
    let is_valid =
        builder.ty(grid).rank() == rank + 2 && builder.shape(grid)[rank + 1] == rank.into();
    ensure!(
        is_valid,
        "a grid of {} does not match an input of {}",
        builder.ty(grid),
        builder.ty(x)
    );
    if rank > MAX_SPATIAL_AXES || !builder.ty(x).dtype.is_float() {
        return Err(Error::unsupported(format!("sampling {} is not implemented", builder.ty(x))));
    }
    let interpolations = [
        ("linear", Interpolation::Linear),
        ("bilinear", Interpolation::Linear),
        ("nearest", Interpolation::Nearest),
        ("cubic", Interpolation::Cubic),
        ("bicubic", Interpolation::Cubic),
    ];
    let interpolation = node.enum_attr("mode", &interpolations)?;
    let margin = if align_corners { 0.0 } else { 0.5 };
    let padding_modes = [
        ("zeros", GridPadding::Zeros),
        ("border", GridPadding::Border),
        (
            "reflection",
            if align_corners { GridPadding::ReflectAtCenters } else { GridPadding::ReflectAtEdges },
        ),
    ];
    let padding = node.enum_attr("padding_mode", &padding_modes)?;
    with_compute_dtype(builder, x, |builder, x| {
        let (grid, mut coordinates) = (builder.cast(grid, builder.ty(x).dtype)?, Vec::new());
        for (axis, len) in shape[2..].iter().enumerate() {
            let coordinate = builder.index(grid, rank + 1, rank - 1 - axis)?;
            let width = require_size(len)? as f64 - 1.0 + 2.0 * margin;
            coordinates.push(apply_scalar_ops(
                builder,
                coordinate,
                &[(Add, 1.0), (Mul, width / 2.0), (Sub, margin)],
            )?);
        }
        build_grid_sample(builder, x, &coordinates, interpolation, padding)
    })
}

/// `start + step * index` for `len` indices, followed by `trailing_axes` axes of size 1.
pub(super) fn build_linear_ramp(
    builder: &mut Builder,
    dtype: DType,
    len: usize,
    trailing_axes: usize,
    [start, step]: [f64; 2],
) -> Result<Value> {
    let indices = build_iota(builder, len, trailing_axes)?;
    let indices = builder.cast(indices, dtype)?;
    apply_scalar_ops(builder, indices, &[(Mul, step), (Add, start)])
}

fn convert_affine_grid(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (theta, [batch_size, rank, _]) = node.input_with_rank(builder, 0)?;
    let sizes = node.dims_input(builder, 1)?;
    ensure!(
        &rank + 2 == sizes.len().into(),
        "{} does not match a size of {sizes:?}",
        builder.ty(theta)
    );
    let (spatial_shape, align_corners) = (&sizes[2..], node.bool_attr_or("align_corners", false)?);
    with_compute_dtype(builder, theta, |builder, theta| {
        let (dtype, mut columns) = (builder.ty(theta).dtype, Vec::new());
        for (trailing_axes, len) in spatial_shape.iter().rev().enumerate() {
            let len = require_size(len)?;
            let step = 2.0 / (len as f64 - f64::from(align_corners)).max(1.0);
            let ramp = build_linear_ramp(
                builder,
                dtype,
                len,
                trailing_axes,
                [if align_corners { -1.0 } else { step / 2.0 - 1.0 }, step],
            )?;
            columns.push(builder.expand(ramp, spatial_shape)?);
        }
        columns.push(builder.full(dtype, spatial_shape, 1.0)?);
        let coordinates = builder.stack(&columns, spatial_shape.len())?;
        let coordinates =
            builder.reshape(coordinates, [spatial_shape.iter().product(), &rank + 1])?;
        let theta = transpose_matrix(builder, theta)?;
        let transformed = builder.matmul(coordinates, theta)?;
        builder.reshape(transformed, [&[batch_size], spatial_shape, &[rank]].concat())
    })
}

fn convert_deform_conv(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 3)?;
    let w = node.input(1)?;
    let offsets = node.input(2)?;
    let (window, rank) = (SlidingWindow::from_weights(builder, node, x, w)?, shape.len() - 2);
    let is_valid = builder.ty(offsets).rank() == shape.len() && rank <= MAX_SPATIAL_AXES;
    ensure!(
        is_valid,
        "offsets of {} do not match an input of {}",
        builder.ty(offsets),
        builder.ty(x)
    );
    let groups = node.positive_attr("group")?.unwrap_or(1);
    let offset_groups = node.positive_attr("offset_group")?.unwrap_or(1);
    let output_shape = builder.shape(offsets)[2..].to_vec();
    let filter_count = builder.shape(w)[0].clone();
    let (image_count, kernel_shape) = (
        &shape[0] * offset_groups,
        window.kernel_shape.iter().map(|&size| Dim::from(size)).collect::<Vec<_>>(),
    );
    let result = with_compute_dtype(builder, x, |builder, x| {
        let dtype = builder.ty(x).dtype;
        let (w, offsets) = (builder.cast(w, dtype)?, builder.cast(offsets, dtype)?);
        let offsets = builder.reshape_axes(
            offsets,
            0..2,
            [std::slice::from_ref(&image_count), &kernel_shape, &[rank.into()]].concat(),
        )?;
        let mut coordinates = Vec::new();
        for (axis, len) in output_shape.iter().enumerate() {
            let pad_before = require_size(&window.pads[axis][0])? as f64;
            let later_axes = rank - 1 - axis;
            let terms = [
                build_linear_ramp(
                    builder,
                    dtype,
                    window.kernel_shape[axis],
                    later_axes + rank,
                    [-pad_before, window.dilations[axis] as f64],
                )?,
                build_linear_ramp(
                    builder,
                    dtype,
                    require_size(len)?,
                    later_axes,
                    [0.0, window.strides[axis] as f64],
                )?,
                builder.index(offsets, rank + 1, axis)?,
            ];
            coordinates.push(fold_binary(builder, Add, &terms)?);
        }
        let x =
            builder.reshape_axes(x, 0..2, [&image_count, &shape[1].div_floor(offset_groups)])?;
        let mut columns =
            build_grid_sample(builder, x, &coordinates, Interpolation::Linear, GridPadding::Zeros)?;
        if let Some(mask) = node.optional_input(4)? {
            let mask = builder.reshape(mask, builder.ty(columns).with_axis(1, 1).shape)?;
            let mask = builder.cast(mask, dtype)?;
            columns = builder.binary(Mul, columns, mask)?;
        }
        let patch_len = builder.shape(w)[1..].iter().product::<Dim>();
        let columns = builder.reshape(
            columns,
            [&shape[0], &groups.into(), &patch_len, &output_shape.iter().product()],
        )?;
        let w = builder.reshape(w, [groups.into(), filter_count.div_floor(groups), patch_len])?;
        let y = builder.matmul(w, columns)?;
        builder.reshape(y, [&[shape[0].clone(), filter_count], &output_shape[..]].concat())
    })?;
    apply_per_channel(builder, Add, result, node.optional_input(3)?)
}
