//! Convolution and transposed convolution.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, Op, Result, Value, ensure};

use super::sliding_window::{AutoPad, SlidingWindow};
use super::{Operator, single_output};
use crate::import::{NodeContext, require_known, require_size};

pub(super) const CONV_ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    single_output("Conv", 3, CONV_ATTRIBUTES, convert_conv),
    single_output(
        "ConvTranspose",
        3,
        "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
        convert_conv_transpose,
    ),
];

/// Combines `x`, which is `[batch, channels, ..]`, with a `vector` of one element for each channel.
/// Returns `x` if `vector` is `None`.
pub(super) fn apply_per_channel(
    builder: &mut Builder,
    function: Binary,
    x: Value,
    vector: Option<Value>,
) -> Result<Value> {
    let Some(vector) = vector else { return Ok(x) };
    let spatial_rank = builder.ty(x).rank().saturating_sub(2);
    let vector = builder.reshape(
        vector,
        [vec![builder.ty(vector).element_count()], vec![1.into(); spatial_rank]].concat(),
    )?;
    builder.binary(function, x, vector)
}

/// Convolves `x` with `w`, using the attributes of `node` and no bias.
pub(super) fn build_conv(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    x: Value,
    w: Value,
) -> Result<Value> {
    let window =
        SlidingWindow::from_weights(builder, node, x, w)?.resolve_auto_pad(builder.shape(x));
    let padded = window.pad_input(builder, x, 0.0)?;
    let groups = node.positive_attr("group")?.unwrap_or(1);
    builder.add(
        Op::Conv { strides: window.strides, dilations: window.dilations, groups },
        &[padded, w],
    )
}

pub(super) fn convert_conv(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let result = build_conv(builder, node, node.input(0)?, node.input(1)?)?;
    apply_per_channel(builder, Binary::Add, result, node.optional_input(2)?)
}

fn convert_conv_transpose(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let ((x, shape), w) = (node.input_with_min_rank(builder, 0, 3)?, node.input(1)?);
    let (window, rank) = (SlidingWindow::from_weights(builder, node, x, w)?, shape.len() - 2);
    let output_padding = node.ints_attr("output_padding")?.map_or(vec![0; rank], <[i64]>::to_vec);
    ensure!(
        output_padding.len() == rank,
        "expected {rank} values of output_padding, got {output_padding:?}"
    );
    let output_shape = node.ints_attr("output_shape")?;
    ensure!(
        output_shape.is_none_or(|output_shape| [rank, rank + 2].contains(&output_shape.len())),
        "output_shape does not match an input of {}",
        builder.ty(x)
    );
    let mut crops = Vec::new();
    for (axis, len) in shape[2..].iter().enumerate() {
        let full_len = (len - 1) * window.strides[axis]
            + window.dilated_size(axis)
            + require_size(&output_padding[axis].into())?;
        let [before, after] = match output_shape {
            Some(output_shape) => {
                let total = full_len - output_shape[output_shape.len() - rank + axis];
                if require_known(&total)? < 0 {
                    [0.into(), total]
                } else {
                    window.split_padding(total)
                }
            }
            None if window.auto_pad == AutoPad::Explicit => window.pads[axis].clone(),
            None => window.split_padding((full_len - len * window.strides[axis]).max_with(0)),
        };
        crops.push([require_known(&before)?, require_known(&(after - output_padding[axis]))?]);
    }
    let SlidingWindow { strides, dilations, .. } = window;
    let groups = node.positive_attr("group")?.unwrap_or(1);
    let result = builder.add(Op::ConvTranspose { strides, dilations, groups, crops }, &[x, w])?;
    apply_per_channel(builder, Binary::Add, result, node.optional_input(2)?)
}
