//! Grid sampling: a table of taps for each point, and a weighted sum of them for each channel.

use pulsenn_graph::DType;
use pulsenn_graph::op::Binary::{self, Add, And, Less, LessOrEqual, Max, Min, Mod, Mul, Sub};
use pulsenn_graph::op::{GridPadding, GridSample, Interpolation, Unary};

use super::Lowering;
use crate::ir::Expression;

/// The coefficient of cubic convolution, as in ONNX's `GridSample`.
const CUBIC_A: f64 = -0.75;

/// The source position and the weight of each tap.
struct Taps {
    positions: Expression,
    weights: Expression,
}

/// Applies each operator of `steps` to `x` in turn, with its scalar as the rhs.
fn apply_scalar_ops(x: &Expression, steps: &[(Binary, f64)]) -> Expression {
    steps.iter().fold(x.clone(), |x, &(function, scalar)| x.binary_scalar(function, scalar))
}

/// The integer coordinates around `coordinate`, which is broadcast along `tap_axis`.
fn compute_taps(interpolation: Interpolation, coordinate: &Expression, tap_axis: usize) -> Taps {
    if interpolation == Interpolation::Nearest {
        let positions = coordinate.unary(Unary::Round);
        return Taps { positions, weights: coordinate.full_like(1.0) };
    }
    let tap_index = Expression::iota(&coordinate.shape, tap_axis).cast(DType::F32);
    let tap_offset = tap_index.binary_scalar(Sub, (coordinate.shape[tap_axis] / 2 - 1) as f64);
    let floor = coordinate.unary(Unary::Floor);
    let distance = coordinate.binary(Sub, &floor).binary(Sub, &tap_offset).unary(Unary::Abs);
    let evaluate_polynomial = |coefficients: &[f64]| {
        let horner_step =
            |sum: Expression, &next: &f64| sum.binary(Mul, &distance).binary_scalar(Add, next);
        coefficients[1..].iter().fold(distance.full_like(coefficients[0]), horner_step)
    };
    let weights = if interpolation == Interpolation::Linear {
        evaluate_polynomial(&[-1.0, 1.0])
    } else {
        let inner = evaluate_polynomial(&[CUBIC_A + 2.0, -CUBIC_A - 3.0, 0.0, 1.0]);
        let outer = evaluate_polynomial(&[1.0, -5.0, 8.0, -4.0].map(|factor| factor * CUBIC_A));
        distance.binary_scalar(LessOrEqual, 1.0).select(&inner, &outer)
    };
    Taps { positions: floor.binary(Add, &tap_offset), weights }
}

/// The index in `0..len` that the integer `coordinate` reads, or -1 for zero padding.
fn resolve_padding(padding: GridPadding, coordinate: &Expression, len: usize) -> Expression {
    let last_index = len as f64 - 1.0;
    let reflect = |margin: f64| {
        let width = (last_index + 2.0 * margin).max(1.0);
        let phase =
            apply_scalar_ops(coordinate, &[(Add, margin), (Mod, 2.0 * width), (Sub, width)]);
        coordinate.full_like(width - margin).binary(Sub, &phase.unary(Unary::Abs))
    };
    let clamp =
        |x: &Expression| apply_scalar_ops(&x.cast(DType::I32), &[(Max, 0.0), (Min, last_index)]);
    match padding {
        GridPadding::Border => clamp(coordinate),
        GridPadding::ReflectAtCenters => clamp(&reflect(0.0)),
        GridPadding::ReflectAtEdges => clamp(&reflect(0.5)),
        GridPadding::Zeros => {
            let is_nonnegative = coordinate.full_like(0.0).binary(LessOrEqual, coordinate);
            let is_in_range =
                is_nonnegative.binary(And, &coordinate.binary_scalar(LessOrEqual, last_index));
            let index = clamp(coordinate);
            is_in_range.select(&index, &index.full_like(-1.0))
        }
    }
}

impl Lowering<'_> {
    /// Samples `image`, which is `[batch, channels, spatial..]`, at one of `coordinates` per
    /// spatial axis.
    pub(super) fn lower_grid_sample(
        &mut self,
        sample: GridSample,
        image: &Expression,
        coordinates: &[Expression],
    ) -> Expression {
        let taps_per_axis = match sample.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Linear => 2,
            Interpolation::Cubic => 4,
        };
        let batch_size = image.shape[0];
        let point_count = coordinates[0].element_count() / batch_size;
        let [table_shape, coordinate_shape] = [taps_per_axis, 1]
            .map(|len| [vec![batch_size, point_count], vec![len; coordinates.len()]].concat());
        let mut table: Option<Taps> = None;
        for (axis, (coordinate, &len)) in (2..).zip(coordinates.iter().zip(&image.shape[2..])) {
            let coordinate = self.materialize_unless_cheap(coordinate).upcast();
            let coordinate = coordinate.reshape(&coordinate_shape).expand(&table_shape);
            let Taps { positions, mut weights } =
                compute_taps(sample.interpolation, &coordinate, axis);
            let mut indices = resolve_padding(sample.padding, &positions, len);
            if let Some(outer) = table {
                let is_padding = outer.positions.binary(Min, &indices).binary_scalar(Less, 0.0);
                let flat = outer.positions.binary_scalar(Mul, len as f64).binary(Add, &indices);
                indices = is_padding.select(&indices.full_like(-1.0), &flat);
                weights = weights.binary(Mul, &outer.weights);
            }
            let [positions, weights] = [indices, weights]
                .map(|x| Expression::load(self.copy_to_buffer(&x), x.dtype(), &table_shape));
            table = Some(Taps { positions, weights });
        }
        let tap_count = table_shape[2..].iter().product();
        let shape = [batch_size, image.shape[1], point_count, tap_count];
        let Taps { positions, weights } = table.expect("an image has a spatial axis");
        let [positions, weights] = [positions, weights]
            .map(|x| x.reshape(&[batch_size, 1, point_count, tap_count]).expand(&shape));
        let indices = vec![
            (0..1, Expression::iota(&shape, 0)),
            (1..2, Expression::iota(&shape, 1)),
            (2..image.shape.len(), positions.binary_scalar(Max, 0.0)),
        ];
        let pixels = self.materialize_unless_cheap(image).upcast().gather_flat(&shape, indices);
        let terms = pixels.binary(Mul, &weights);
        let terms = positions.binary_scalar(Less, 0.0).select(&terms.full_like(0.0), &terms);
        self.defer_sum(terms, &[3]).reshape(&[&shape[..2], &coordinates[0].shape[1..]].concat())
    }
}
