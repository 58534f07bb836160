//! Fourier transforms, window functions and mel filter banks.

use std::f64::consts::TAU;

use pulsenn_graph::op::{Binary, PadMode, Transform};
use pulsenn_graph::{Builder, DType, Error, Op, Result, Tensor, Type, Value, ensure};

use super::{Operator, single_output};
use crate::import::{NodeContext, normalize_axis, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("DFT", 3, "axis inverse onesided", convert_dft),
    single_output("STFT", 4, "onesided", convert_stft),
    single_output("HannWindow", 1, "output_datatype periodic", |builder, node| {
        build_cosine_window(builder, node, [0.5, 0.5, 0.0])
    }),
    single_output("HammingWindow", 1, "alpha beta output_datatype periodic", |builder, node| {
        let (alpha, beta) =
            if node.opset() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
        build_cosine_window(
            builder,
            node,
            [node.float_attr_or("alpha", alpha)?, node.float_attr_or("beta", beta)?, 0.0],
        )
    }),
    single_output("BlackmanWindow", 1, "output_datatype periodic", |builder, node| {
        build_cosine_window(builder, node, [0.42, 0.5, 0.08])
    }),
    single_output("MelWeightMatrix", 5, "output_datatype", convert_mel_weight_matrix),
];

/// Truncates `axis` to `len`, or pads it with zeros.
fn pad_or_truncate(builder: &mut Builder, x: Value, axis: usize, len: usize) -> Result<Value> {
    let padding = len as i64 - require_size(&builder.shape(x)[axis])? as i64;
    builder.pad(x, axis, 0, padding, PadMode::Constant(0.0))
}

/// Extends the one-sided `spectrum` of a real signal to all `dft_length` bins. Unlike a complex
/// transform, this leaves the Nyquist bin exactly real, on which the sign of its phase depends.
fn append_conjugate_bins(
    builder: &mut Builder,
    spectrum: Value,
    dft_length: usize,
) -> Result<Value> {
    let bin_axis = builder.ty(spectrum).rank() - 2;
    let bins = builder.slice(spectrum, bin_axis, 1, (dft_length - 1) / 2)?;
    let mirrored = builder.reverse(bins, bin_axis)?;
    let signs = builder.constant(Tensor::from_f64s(builder.ty(spectrum).dtype, &[2], [1.0, -1.0]));
    let conjugates = builder.binary(Binary::Mul, mirrored, signs)?;
    builder.concat(&[spectrum, conjugates], bin_axis)
}

/// The DFT of `x`, which is `[.., len, 1]` if real and `[.., len, 2]` if complex.
fn build_fourier_transform(
    builder: &mut Builder,
    x: Value,
    dft_length: usize,
    inverse: bool,
    onesided: bool,
) -> Result<Value> {
    let last_axis = builder.ty(x).rank() - 1;
    let component_count = require_size(&builder.shape(x)[last_axis])?;
    ensure!(
        matches!(component_count, 1 | 2),
        "expected a last axis of 1 or 2, got {}",
        builder.ty(x)
    );
    let x = pad_or_truncate(
        builder,
        x,
        last_axis - 1,
        if inverse && onesided { dft_length / 2 + 1 } else { dft_length },
    )?;
    let (x, transform) = match (inverse, onesided) {
        (false, _) if component_count == 1 => {
            (builder.squeeze(x, last_axis)?, Transform::RealForward)
        }
        (false, _) => (pad_or_truncate(builder, x, last_axis, 2)?, Transform::Forward),
        (true, true) => (pad_or_truncate(builder, x, last_axis, 2)?, Transform::RealInverse),
        (true, false) => (pad_or_truncate(builder, x, last_axis, 2)?, Transform::Inverse),
    };
    let result = builder.add(Op::Fourier { transform, n: dft_length }, &[x])?;
    match transform {
        Transform::RealInverse => builder.unsqueeze(result, last_axis),
        Transform::RealForward if !onesided => append_conjugate_bins(builder, result, dft_length),
        Transform::Forward if onesided => {
            pad_or_truncate(builder, result, last_axis - 1, dft_length / 2 + 1)
        }
        _ => Ok(result),
    }
}

fn convert_dft(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 2)?;
    let inverse = node.bool_attr_or("inverse", false)?;
    let onesided = node.bool_attr_or("onesided", false)?;
    let axis = match node.has_input(2) {
        true => normalize_axis(node.int_input(builder, 2)?, shape.len())?,
        false => node.axis_attr(if node.opset() < 20 { 1 } else { -2 }, shape.len())?,
    };
    ensure!(
        axis + 1 < shape.len(),
        "axis must not be the last axis, which holds the real and imaginary parts"
    );
    let len = match node.has_input(1) {
        true => node.dim_input(builder, 1)?,
        false if inverse && onesided => (&shape[axis] - 1) * 2,
        false => shape[axis].clone(),
    };
    let x = builder.move_axis(x, axis, shape.len() - 2)?;
    let result = build_fourier_transform(builder, x, require_size(&len)?, inverse, onesided)?;
    builder.move_axis(result, shape.len() - 2, axis)
}

fn convert_stft(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (mut x, shape) = node.input_with_min_rank(builder, 0, 2)?;
    // PyTorch omits the last axis of a real signal.
    if shape.len() == 2 {
        x = builder.unsqueeze(x, 2)?;
    }
    let window = node.optional_input(2)?;
    let len = match window {
        _ if node.has_input(3) => node.dim_input(builder, 3)?,
        Some(window) => builder.ty(window).element_count(),
        None => return Err(Error::invalid("the input window or frame_length is required")),
    };
    let (len, step) = (require_size(&len)?, require_size(&node.dim_input(builder, 1)?)?);
    let mut frames =
        builder.add(Op::Unfold { axis: builder.ty(x).rank() - 2, size: len, step }, &[x])?;
    if let Some(window) = window {
        let window = builder.reshape(window, [len, 1])?;
        frames = builder.binary(Binary::Mul, frames, window)?;
    }
    build_fourier_transform(builder, frames, len, false, node.bool_attr_or("onesided", true)?)
}

/// A constant of `shape` in the node's `output_datatype`. `compute_element` takes a row-major
/// index.
fn build_constant_table(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    shape: &[usize],
    compute_element: impl Fn(usize) -> f64,
) -> Result<Value> {
    let dtype = node.dtype_attr("output_datatype")?.unwrap_or(DType::F32);
    Type::new(dtype, shape.iter().copied()).validate()?;
    Ok(builder.constant(Tensor::from_f64s(dtype, shape, (0..).map(compute_element))))
}

/// The window `a0 - a1 * cos(angle) + a2 * cos(2 * angle)`.
fn build_cosine_window(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    [a0, a1, a2]: [f64; 3],
) -> Result<Value> {
    let len = require_size(&node.dim_input(builder, 0)?)?;
    let period = len as f64 - f64::from(!node.bool_attr_or("periodic", true)?);
    build_constant_table(builder, node, &[len], |index| {
        let angle = TAU * index as f64 / period;
        a0 - a1 * angle.cos() + a2 * (2.0 * angle).cos()
    })
}

fn convert_mel_weight_matrix(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let band_count = require_size(&node.dim_input(builder, 0)?)?;
    let dft_length = require_size(&node.dim_input(builder, 1)?)?;
    let sample_rate = node.float_input(builder, 2)?;
    let to_mel = |hertz: f64| 2595.0 * (1.0 + hertz / 700.0).log10();
    let lower_mel = to_mel(node.float_input(builder, 3)?);
    let upper_mel = to_mel(node.float_input(builder, 4)?);
    let get_edge_bin = |index: usize| {
        let mel = lower_mel + (upper_mel - lower_mel) * index as f64 / (band_count + 2) as f64;
        (700.0 * (10f64.powf(mel / 2595.0) - 1.0) * (dft_length + 1) as f64 / sample_rate).floor()
    };
    build_constant_table(builder, node, &[dft_length / 2 + 1, band_count], |index| {
        let (bin, [left, center, right]) = (
            (index / band_count) as f64,
            [0, 1, 2].map(|offset| get_edge_bin(index % band_count + offset)),
        );
        match bin {
            _ if bin == center => 1.0,
            _ if bin < center => ((bin - left) / (center - left)).max(0.0),
            _ => ((right - bin) / (right - center)).max(0.0),
        }
    })
}
