//! Convolutions that are large enough for the Winograd, Toom-Cook and depthwise kernels.

use fastrand::Rng;
use pulsenn_graph::op::{Binary, PadMode, Unary};
use pulsenn_graph::{Builder, DType, Graph, Op, Result, Type};

use super::random_tensor;

/// A padded 1-D or 2-D convolution, with a random bias, residual and GELU.
pub fn generate_convolution_graph(seed: u64) -> Result<Graph> {
    let (mut rng, mut b) = (Rng::with_seed(seed), Builder::new());
    let (channels, is_depthwise) = (rng.usize(16..40), seed % 4 == 3);
    let (sizes, taps) = match rng.bool() {
        true => (vec![rng.usize(150..260)], vec![rng.usize(2..12)]),
        false => {
            (vec![rng.usize(9..14), rng.usize(14..24)], vec![rng.usize(1..4), rng.usize(3..6)])
        }
    };
    let shape = [&[rng.usize(1..3), channels], &sizes[..]].concat();
    let input = b.input("x", Type::new(DType::F32, shape));
    let mut x = if rng.bool() { input } else { b.unary(Unary::Tanh, input)? };
    if rng.bool() && !is_depthwise {
        x = b.concat(&[x, input], 1)?;
    }
    let dilations: Vec<_> = taps.iter().map(|_| 1 + rng.usize(..5).saturating_sub(2)).collect();
    for (axis, (taps, dilation)) in taps.iter().zip(&dilations).enumerate() {
        let (total_padding, modes) =
            ((taps - 1) * dilation, [PadMode::Constant(0.0), PadMode::Reflect]);
        let before = rng.usize(..=total_padding);
        x = b.pad(
            x,
            axis + 2,
            before,
            total_padding - before,
            modes[usize::from(rng.u8(..4) == 0)],
        )?;
    }
    let groups = if is_depthwise { channels } else { 1 };
    let group_channels = b.shape(x)[1].size().unwrap_or(0) / groups;
    let weights =
        b.constant(random_tensor(&mut rng, &[&[channels, group_channels], &taps[..]].concat()));
    let op = Op::Conv { strides: vec![1; taps.len()], dilations, groups };
    let mut y = b.add(op, &[x, weights])?;
    if rng.bool() {
        let bias = b.constant(random_tensor(
            &mut rng,
            &[&[1, channels], &vec![1; taps.len()][..]].concat(),
        ));
        y = b.binary(Binary::Add, y, bias)?;
    }
    if rng.bool() {
        y = b.binary(Binary::Add, y, input)?;
    }
    if rng.bool() {
        let scaled = b.binary_scalar(Binary::Div, y, std::f64::consts::SQRT_2)?;
        let erf = b.unary(Unary::Erf, scaled)?;
        let gate = b.binary_scalar(Binary::Add, erf, 1.0)?;
        let gated = b.binary(Binary::Mul, y, gate)?;
        y = b.binary_scalar(Binary::Mul, gated, 0.5)?;
    }
    b.output("y", y);
    Ok(b.finish())
}
