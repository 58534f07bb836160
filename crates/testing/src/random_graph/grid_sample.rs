//! Grid sampling in every mode, at points inside and outside the image.

use fastrand::Rng;
use pulsenn_graph::op::{Binary, GridPadding, GridSample, Interpolation, Unary};
use pulsenn_graph::{Builder, DType, Graph, Op, Result, Type};

/// A graph whose inputs are an image and one coordinate tensor per spatial axis.
pub fn generate_grid_sample_graph(seed: u64) -> Result<Graph> {
    let (mut b, mut rng) = (Builder::new(), Rng::with_seed(seed));
    let (batch, rank) = (rng.usize(1..=2), rng.usize(1..=3));
    let spatial_shape: Vec<_> = (0..rank).map(|_| rng.usize(1..=6)).collect();
    let shape = [&[batch, rng.usize(1..=35)], &spatial_shape[..]].concat();
    let mut operands = vec![b.input("image", Type::new(DType::F32, shape))];
    let points = [batch, rng.usize(1..=3), rng.usize(1..=40)];
    for len in spatial_shape {
        let coordinates = b.input("", Type::new(DType::F32, points));
        // Half-integers are rounding ties, and integers lie on the reflection axes.
        let coordinates = b.binary_scalar(Binary::Mul, coordinates, 16.0 * len as f64)?;
        let coordinates =
            if rng.bool() { b.unary(Unary::Round, coordinates)? } else { coordinates };
        operands.push(b.binary_scalar(Binary::Mul, coordinates, [0.125, 0.5][rng.usize(..2)])?);
    }
    let interpolation =
        [Interpolation::Nearest, Interpolation::Linear, Interpolation::Cubic][rng.usize(..3)];
    let padding = [
        GridPadding::Zeros,
        GridPadding::Border,
        GridPadding::ReflectAtCenters,
        GridPadding::ReflectAtEdges,
    ][rng.usize(..4)];
    let samples = b.add(Op::GridSample(GridSample { interpolation, padding }), &operands)?;
    b.output("samples", samples);
    Ok(b.finish())
}
