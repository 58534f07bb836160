//! The phase of a spectrum. ONNX has no `atan2`, so exporters decompose it.
//!
//! PyTorch's decomposition differs from `atan2` only where an operand is exactly zero: it gives -pi
//! on the negative real axis, and NaN at the origin. A spectrum has exact zeros in its DC and
//! Nyquist bins and in silent frames, so there the importer restores `atan2`. Elsewhere the graph
//! keeps its literal meaning.

use std::f64::consts::PI;

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{Builder, Graph, Node, Op, Result, Tensor, Value, passes, reference};

/// The most nodes that are searched between a Fourier transform and an operand of `atan2`.
const MAX_VISIT_COUNT: usize = 64;
/// The relative error of pi in `bfloat16` is 3e-4.
const PI_TOLERANCE: f64 = 1e-3;
/// The residual that 8-bit weights can leave in [`is_fourier_basis`], relative to the signal.
const BASIS_TOLERANCE: f64 = 0.05;

/// The producer of `value`, skipping casts between float types.
fn find_producer(graph: &Graph, value: Value) -> Option<&Node> {
    graph.producer(strip_float_casts(graph, value))
}

fn strip_float_casts(graph: &Graph, mut value: Value) -> Value {
    while let Some(Node { op: Op::Cast(dtype), inputs, .. }) = graph.producer(value)
        && dtype.is_float()
        && graph.ty(inputs[0]).dtype.is_float()
    {
        value = inputs[0];
    }
    value
}

/// The operands of the producer of `value`, without float casts, if its operator is `op`.
fn match_op<const N: usize>(graph: &Graph, value: Value, op: Op) -> Option<[Value; N]> {
    let node = find_producer(graph, value).filter(|node| node.op == op)?;
    let operands = <[Value; N]>::try_from(node.inputs.as_slice()).ok()?;
    Some(operands.map(|operand| strip_float_casts(graph, operand)))
}

/// Whether `weights` has the filters of consecutive frequencies along `axis`, as cosines, as sines,
/// or as interleaved pairs, under any window.
///
/// At each tap, the filters `a, builder, c, d` of four consecutive frequencies satisfy `a + c = 2
/// builder cos(t)` and `builder + d = 2 c cos(t)`, so `c (a + c) = builder (builder + d)`.
fn is_fourier_basis(weights: &Tensor, axis: usize) -> bool {
    let get_filter = |index: usize| {
        let slice = Op::Slice { axis, start: index.into(), len: 1.into(), step: 1 };
        Some(reference::apply(&slice, &[weights]).ok()?[0].to_f64s())
    };
    [1, 2].into_iter().any(|stride| {
        let [Some(a), Some(builder), Some(c), Some(d)] =
            [0, 1, 2, 3].map(|bin| get_filter(bin * stride))
        else {
            return false;
        };
        let (mut residual, mut energy) = (0.0, 0.0);
        for tap in 0..a.len() {
            residual += (c[tap] * (a[tap] + c[tap]) - builder[tap] * (builder[tap] + d[tap])).abs();
            energy += builder[tap] * builder[tap] + c[tap] * c[tap];
        }
        residual < BASIS_TOLERANCE * energy
    })
}

/// Whether `node` is a DFT, or a convolution or `MatMul` with a constant Fourier basis.
fn is_fourier_transform(graph: &Graph, node: &Node) -> bool {
    let has_basis = |input_index: usize, axis: usize| {
        let weights = node.inputs[input_index];
        passes::is_constant(graph, weights)
            && passes::evaluate_constant(graph, weights).is_some_and(|w| is_fourier_basis(&w, axis))
    };
    let rank = graph.ty(node.outputs[0]).rank();
    match node.op {
        Op::Fourier { .. } => true,
        Op::Conv { .. } => has_basis(1, 0),
        Op::MatMul => has_basis(1, rank - 1) || has_basis(0, rank - 2),
        _ => false,
    }
}

/// Whether `value` derives from a Fourier transform through elementwise operators and data
/// movement.
fn is_spectrum(graph: &Graph, value: Value) -> bool {
    let (mut visited, mut next) = (vec![value], 0);
    while let Some(&value) = visited.get(next).filter(|_| next < MAX_VISIT_COUNT) {
        next += 1;
        let Some(node) = graph.producer(value) else { continue };
        let moves_data = matches!(
            node.op,
            Op::Reshape(_)
                | Op::Transpose(_)
                | Op::Expand(_)
                | Op::Slice { .. }
                | Op::Concat { .. }
                | Op::Pad { .. }
                | Op::Gather { .. }
        );
        if moves_data || node.op.is_elementwise() {
            for input in &node.inputs {
                if !visited.contains(input) {
                    visited.push(*input);
                }
            }
        } else if is_fourier_transform(graph, node) {
            return true;
        }
    }
    false
}

/// Whether `value` is `angle + offset`, with `offset` pi or -pi.
fn is_shifted_angle(graph: &Graph, value: Value, angle: Value, offset: f64) -> bool {
    let is_near = |constant: Value, expected: f64| {
        graph
            .as_scalar(constant)
            .is_some_and(|actual| (actual / expected - 1.0).abs() < PI_TOLERANCE)
    };
    match match_op(graph, value, Op::Binary(Binary::Add)) {
        Some([a, builder]) => {
            (a == angle && is_near(builder, offset)) || (builder == angle && is_near(a, offset))
        }
        None => match_op(graph, value, Op::Binary(Binary::Sub))
            .is_some_and(|[a, builder]| a == angle && is_near(builder, -offset)),
    }
}

/// `[y, x]`, if the `Where` with these operands is the last node of
/// `where(x < 0, where(y > 0, angle + pi, angle - pi), angle)` with `angle = atan(y / x)`.
fn match_decomposed_atan2(graph: &Graph, operands: [Value; 3]) -> Option<[Value; 2]> {
    let [is_left, left_angle, angle] = operands.map(|operand| strip_float_casts(graph, operand));
    let [mut ratio] = match_op(graph, angle, Op::Unary(Unary::Atan))?;
    let [is_upper, upper_angle, lower_angle] = match_op(graph, left_angle, Op::Select)?;
    let [x, x_bound] = match_op(graph, is_left, Op::Binary(Binary::Less))?;
    let [y_bound, y] = match_op(graph, is_upper, Op::Binary(Binary::Less))?;
    // `build_atan` has wrapped the quotient.
    if let Some([is_empty, fill, quotient]) = match_op(graph, ratio, Op::Select)
        && fill == x
        && match_op::<2>(graph, is_empty, Op::Binary(Binary::And)).is_some()
    {
        ratio = quotient;
    }
    let is_match = match_op(graph, ratio, Op::Binary(Binary::Div))? == [y, x]
        && [x_bound, y_bound].iter().all(|&bound| graph.as_scalar(bound) == Some(0.0))
        && is_shifted_angle(graph, upper_angle, angle, PI)
        && is_shifted_angle(graph, lower_angle, angle, -PI);
    is_match.then_some([y, x])
}

/// `y / divisor`, or `x` where both `x` and `y` are zero.
fn build_slope(builder: &mut Builder, y: Value, x: Value, divisor: Value) -> Result<Value> {
    let [is_x_zero, is_y_zero] = [x, y].map(|part| builder.binary_scalar(Binary::Equal, part, 0.0));
    let is_empty = builder.binary(Binary::And, is_x_zero?, is_y_zero?)?;
    let quotient = builder.binary(Binary::Div, y, divisor)?;
    builder.select(is_empty, x, quotient)
}

/// `atan2(y, x)`, with a zero of either sign taken as positive.
fn build_atan2(builder: &mut Builder, y: Value, x: Value) -> Result<Value> {
    let abs_x = builder.unary(Unary::Abs, x)?;
    let slope = build_slope(builder, y, x, abs_x)?;
    let angle = builder.unary(Unary::Atan, slope)?;
    let [is_left, is_lower] = [x, y].map(|part| builder.binary_scalar(Binary::Less, part, 0.0));
    let [minus_pi, plus_pi] =
        [-PI, PI].map(|constant| builder.scalar(builder.ty(x).dtype, constant));
    let half_turn = builder.select(is_lower?, minus_pi, plus_pi)?;
    let left_angle = builder.binary(Binary::Sub, half_turn, angle)?;
    builder.select(is_left?, left_angle, angle)
}

/// `Where`, or `atan2` if `operands` complete its decomposition over a spectrum.
pub(super) fn build_where(builder: &mut Builder, operands: [Value; 3]) -> Result<Value> {
    let literal = builder.select(operands[0], operands[1], operands[2])?;
    let Some([y, x]) = match_decomposed_atan2(builder, operands) else { return Ok(literal) };
    if !is_spectrum(builder, y) || !is_spectrum(builder, x) {
        return Ok(literal);
    }
    let ty = builder.ty(literal).clone();
    let [y, x] = [y, x].map(|part| builder.cast(part, ty.dtype));
    let phase = build_atan2(builder, y?, x?)?;
    builder.expand(phase, &ty.shape)
}

/// The result of the `DFT` or `STFT` from which `value` is sliced.
fn find_dft_result(graph: &Graph, mut value: Value) -> Option<Value> {
    for _ in 0..MAX_VISIT_COUNT {
        let node = graph.producer(value)?;
        match node.op {
            Op::Fourier { .. } => return Some(value),
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Slice { .. }
            | Op::Concat { .. }
            | Op::Cast(_) => value = node.inputs[0],
            _ => return None,
        }
    }
    None
}

/// `Atan`, except that an empty bin of a `DFT` or `STFT` has a phase of 0 and not NaN.
///
/// This covers hand-written forms of `atan2`. Whether a silent bin is exactly zero depends on how
/// the transform rounds, so such a model can work in its source framework without handling 0 / 0.
pub(super) fn build_atan(builder: &mut Builder, mut ratio: Value) -> Result<Value> {
    let quotient = builder.producer(ratio).filter(|node| node.op == Op::Binary(Binary::Div));
    if let Some(&[y, x]) = quotient.map(|node| node.inputs.as_slice())
        && find_dft_result(builder, x)
            .is_some_and(|spectrum| find_dft_result(builder, y) == Some(spectrum))
    {
        ratio = build_slope(builder, y, x, x)?;
    }
    builder.unary(Unary::Atan, ratio)
}
