//! Lowers `ConvTranspose` to `Conv` by polyphase decomposition.
//!
//! Along an axis of stride `s`, output `q * s + p` is a short filter over the inputs up to `q`, and
//! the filter depends only on the phase `p`. One convolution computes all phases as extra channels,
//! which are then interleaved. No tap multiplies the zeros of an upsampled input.

use super::{evaluate_constant, is_constant};
use crate::op::PadMode;
use crate::{Builder, Dim, Op, Result, Tensor, Type, Value, reference};

const ZERO_PADDING: PadMode = PadMode::Constant(0.0);

/// Rewrites a `ConvTranspose` whose weights have a static, non-empty shape.
pub(super) fn lower_conv_transpose(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    let Op::ConvTranspose { strides, dilations, groups, crops } = op else { return Ok(None) };
    let Some(weight_shape) = builder.ty(operands[1]).static_shape() else { return Ok(None) };
    if weight_shape.contains(&0) {
        return Ok(None);
    }
    let operand_types = [builder.ty(operands[0]), builder.ty(operands[1])];
    let output_type = op.infer_types(&operand_types, &mut Vec::new())?.remove(0);
    let spatial_rank = strides.len();
    let (group_channels, group_filters) = (weight_shape[0] / groups, weight_shape[1]);
    let mut x = operands[0];
    // The weights become [groups, channels, filters, phases, taps, phases, taps, ..].
    let mut weights = builder.reshape_axes(operands[1], 0..1, [*groups, group_channels])?;
    let (mut phase_dilations, mut tap_counts) = (Vec::new(), Vec::new());
    for i in 0..spatial_rank {
        let (stride, kernel_size) = (strides[i], weight_shape[i + 2]);
        let compute_lag = |tap: usize| tap * dilations[i] / stride;
        let max_lag = compute_lag(kernel_size - 1);
        let dilation = (0..kernel_size).map(compute_lag).fold(0, num_integer::gcd).max(1);
        let tap_count = max_lag / dilation + 1;
        Type::new(output_type.dtype, [stride, tap_count]).validate()?;
        let mut indices = vec![kernel_size as i64; stride * tap_count];
        for tap in 0..kernel_size {
            let phase = tap * dilations[i] % stride;
            indices[phase * tap_count + tap_count - 1 - compute_lag(tap) / dilation] = tap as i64;
        }
        let indices = Tensor::new(&[stride, tap_count], &indices)?;
        weights = gather_taps(builder, weights, 3 + 2 * i, indices)?;

        let start = crops[i][0].div_euclid(stride as i64);
        let end = (&output_type.shape[i + 2] + crops[i][0]).div_ceil(stride);
        let end_padding = end - &builder.shape(x)[i + 2];
        x = builder.pad(x, i + 2, max_lag as i64 - start, end_padding, ZERO_PADDING)?;
        phase_dilations.push(dilation);
        tap_counts.push(tap_count);
    }
    let phase_axes = (0..spatial_rank).map(|i| 3 + 2 * i);
    let tap_axes = (0..spatial_rank).map(|i| 4 + 2 * i);
    let perm: Vec<_> = [0].into_iter().chain(phase_axes).chain([2, 1]).chain(tap_axes).collect();
    let weights = builder.transpose(weights, &perm)?;
    let filter_count = groups * strides.iter().product::<usize>() * group_filters;
    let weights =
        builder.reshape(weights, [filter_count, group_channels].into_iter().chain(tap_counts))?;
    let conv =
        Op::Conv { strides: vec![1; spatial_rank], dilations: phase_dilations, groups: *groups };
    let y = builder.add(conv, &[x, weights])?;

    let upsampled_dims: Vec<Dim> =
        builder.shape(y)[2..].iter().zip(strides).map(|(len, &stride)| len * stride).collect();
    let channel_dims = [&[*groups], strides.as_slice(), &[group_filters]].concat();
    let y = builder.reshape_axes(y, 1..2, channel_dims)?;
    let interleaved_axes = (0..spatial_rank).flat_map(|i| [spatial_rank + 3 + i, 2 + i]);
    let perm: Vec<_> = [0, 1, spatial_rank + 2].into_iter().chain(interleaved_axes).collect();
    let y = builder.transpose(y, &perm)?;
    let mut y = builder.reshape(y, output_type.shape[..2].iter().chain(&upsampled_dims))?;
    for (i, &stride) in strides.iter().enumerate() {
        let start = crops[i][0].rem_euclid(stride as i64);
        y = builder.slice(y, i + 2, start, &output_type.shape[i + 2])?;
    }
    Ok(Some(y))
}

/// Gathers `weights` along `axis`, where an index equal to the axis's size selects zero. A constant
/// is folded whatever its size.
fn gather_taps(
    builder: &mut Builder,
    weights: Value,
    axis: usize,
    indices: Tensor,
) -> Result<Value> {
    let pad = Op::Pad { axis, before: 0.into(), after: 1.into(), mode: ZERO_PADDING };
    let has_zeros =
        indices.to_i64s().into_iter().any(|index| builder.shape(weights)[axis].is(index));
    // A quantized weight cannot encode the added zeros, so it is dequantized here and not in each
    // run.
    if (builder.as_constant(weights).is_some() || (has_zeros && is_constant(builder, weights)))
        && let Some(tensor) = evaluate_constant(builder, weights)
    {
        let padded = reference::apply(&pad, &[&tensor])?.remove(0);
        let gathered = reference::apply(&Op::Gather { axis }, &[&padded, &indices])?.remove(0);
        return Ok(builder.constant(gathered));
    }
    let padded = if has_zeros { builder.add(pad, &[weights])? } else { weights };
    let indices = builder.constant(indices);
    builder.add(Op::Gather { axis }, &[padded, indices])
}
