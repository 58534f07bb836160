//! The indices of `MaxPool`, and the operators that scatter windows back into an image.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, DType, Dim, Op, Result, Value, ensure};

use super::generator::{build_diagonal_offsets, build_iota};
use super::indexing::read_indices;
use super::reduction::find_extremum_index;
use super::sliding_window::SlidingWindow;
use super::{Operator, single_output};
use crate::import::{NodeContext, require_known, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("MaxUnpool", 3, "kernel_shape pads strides", convert_max_unpool),
    single_output("Col2Im", 3, "dilations pads strides", convert_col2im),
];

/// Pads `x` with `fill`, and returns the elements of each window along a new last axis.
fn unfold_windows(
    builder: &mut Builder,
    window: &SlidingWindow,
    x: Value,
    fill: f64,
) -> Result<Value> {
    let (mut x, rank) = (window.pad_input(builder, x, fill)?, builder.ty(x).rank());
    for (axis, &kernel_size) in window.kernel_shape.iter().enumerate() {
        x = builder.add(
            Op::Unfold {
                axis: axis + 2,
                size: require_size(&window.dilated_size(axis))?,
                step: window.strides[axis],
            },
            &[x],
        )?;
        x = builder.add(
            Op::Slice {
                axis: axis + 3,
                start: 0.into(),
                len: kernel_size.into(),
                step: window.dilations[axis] as i64,
            },
            &[x],
        )?;
        x = builder.move_axis(x, axis + 3, rank + axis)?;
    }
    builder.reshape_axes(
        x,
        rank..2 * rank - 2,
        [window.kernel_shape.iter().copied().product::<Dim>()],
    )
}

/// The flat index into `x` of the first maximum of each window.
pub(super) fn build_max_pool_indices(
    builder: &mut Builder,
    window: &SlidingWindow,
    x: Value,
    is_column_major: bool,
) -> Result<Value> {
    let (shape, rank) = (builder.shape(x).to_vec(), builder.ty(x).rank());
    let perm: Vec<_> = (0..rank)
        .map(|axis| if is_column_major && axis >= 2 { rank + 1 - axis } else { axis })
        .collect();
    let offsets = build_iota(builder, builder.ty(x).element_count(), 0)?;
    let offsets = builder.reshape(offsets, perm.iter().map(|&axis| &shape[axis]))?;
    let offsets = builder.transpose(offsets, &perm)?;
    // In `F64`, the padding is below the minimum of every integer type.
    let promoted = builder.cast(x, DType::F64)?;
    let values = unfold_windows(builder, window, promoted, f64::NEG_INFINITY)?;
    let offsets = unfold_windows(builder, window, offsets, -1.0)?;
    let max_indices = find_extremum_index(builder, values, rank, true)?;
    let max_offsets = builder.add(Op::GatherElements { axis: rank }, &[offsets, max_indices])?;
    builder.squeeze(max_offsets, rank)
}

fn convert_max_unpool(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, mut shape) = node.input_with_min_rank(builder, 0, 3)?;
    let offsets = read_indices(builder, node, 1)?;
    node.required_attr("kernel_shape", NodeContext::ints_attr)?;
    let window = SlidingWindow::from_attributes(
        node,
        node.positive_list_attr("kernel_shape", shape.len() - 2)?,
    )?;
    for (axis, len) in shape[2..].iter_mut().enumerate() {
        *len = (&*len - 1) * window.strides[axis] + window.dilated_size(axis)
            - window.pads[axis].iter().sum::<Dim>();
    }
    if node.has_input(2) {
        shape = node.dims_input(builder, 2)?;
    }
    let count = builder.ty(x).element_count();
    let zeros = builder.full(builder.ty(x).dtype, &[shape.iter().product()], 0.0)?;
    let operands =
        [zeros, builder.reshape(offsets, [&count, &1.into()])?, builder.reshape(x, [count])?];
    let flat = builder.add(Op::Scatter { combine: None }, &operands)?;
    builder.reshape(flat, shape)
}

/// A transposed convolution with one-hot filters, each of which places one channel at one kernel
/// position.
fn convert_col2im(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, [batch_size, depth, _]) = node.input_with_rank(builder, 0)?;
    let image_shape = node.dims_input(builder, 1)?;
    let block_shape = node.dims_input(builder, 2)?;
    ensure!(
        image_shape.len() == block_shape.len(),
        "blocks of {block_shape:?} do not match an image of {image_shape:?}"
    );
    let block_len = block_shape.iter().product::<Dim>();
    let window = SlidingWindow::from_attributes(
        node,
        block_shape.iter().map(require_size).collect::<Result<_>>()?,
    )?;
    let channels = depth.div_floor(&block_len);
    let mut block_counts = Vec::new();
    let mut crops = Vec::new();
    for (axis, len) in image_shape.iter().enumerate() {
        let (stride, [before, after]) = (window.strides[axis], &window.pads[axis]);
        let last_start = len + before + after - window.dilated_size(axis);
        block_counts.push(last_start.div_floor(stride) + 1);
        crops.push([require_known(before)?, require_known(&(after - last_start.modulo(stride)))?]);
    }
    let x = builder
        .reshape(x, [&[&batch_size * &channels, block_len.clone()], &block_counts[..]].concat())?;
    let offsets = build_diagonal_offsets(builder, &block_len, &block_len)?;
    let identity = builder.binary_scalar(Binary::Equal, offsets, 0.0)?;
    let identity = builder.cast(identity, builder.ty(x).dtype)?;
    let filters = builder.reshape(identity, [&[block_len, 1.into()], &block_shape[..]].concat())?;
    let SlidingWindow { strides, dilations, .. } = window;
    let planes =
        builder.add(Op::ConvTranspose { strides, dilations, groups: 1, crops }, &[x, filters])?;
    builder.reshape_axes(planes, 0..2, [batch_size, channels])
}
