//! Grid sampling, one point at a time.

use crate::Tensor;
use crate::op::{GridPadding, GridSample, Interpolation};

/// The integer coordinates that contribute to `coordinate`, each with its weight.
fn compute_taps(interpolation: Interpolation, coordinate: f64) -> Vec<(f64, f64)> {
    const CUBIC_A: f64 = -0.75;
    let (offsets, compute_weight): (_, fn(f64) -> f64) = match interpolation {
        Interpolation::Nearest => return vec![(coordinate.round_ties_even(), 1.0)],
        Interpolation::Linear => (0..=1, |d| 1.0 - d),
        Interpolation::Cubic => (-1..=2, |d| match d <= 1.0 {
            true => ((CUBIC_A + 2.0) * d - CUBIC_A - 3.0) * d * d + 1.0,
            false => (((d - 5.0) * d + 8.0) * d - 4.0) * CUBIC_A,
        }),
    };
    let base = coordinate.floor();
    let compute_tap =
        |offset: f64| (base + offset, compute_weight((coordinate - base - offset).abs()));
    offsets.map(f64::from).map(compute_tap).collect()
}

/// The index that the integer `coordinate` reads in an axis of size `len`, or `None` for zero
/// padding.
fn map_coordinate(padding: GridPadding, coordinate: f64, len: usize) -> Option<usize> {
    let last = len.checked_sub(1)? as f64;
    let reflect = |margin: f64| {
        let width = (last + 2.0 * margin).max(1.0);
        width - margin - ((coordinate + margin).rem_euclid(2.0 * width) - width).abs()
    };
    let coordinate = match padding {
        GridPadding::Zeros if !(0.0..=last).contains(&coordinate) => return None,
        GridPadding::Zeros | GridPadding::Border => coordinate,
        GridPadding::ReflectAtCenters => reflect(0.0),
        GridPadding::ReflectAtEdges => reflect(0.5),
    };
    Some(coordinate.clamp(0.0, last) as usize)
}

pub(super) fn grid_sample(attributes: GridSample, operands: &[&Tensor], shape: &[usize]) -> Tensor {
    let (image, spatial_shape) = (operands[0].to_f64s(), &operands[0].shape()[2..]);
    let coordinates: Vec<_> = operands[1..].iter().map(|tensor| tensor.to_f64s()).collect();
    let plane_len: usize = spatial_shape.iter().product();
    let point_count: usize = shape[2..].iter().product();
    let mut results = vec![0.0; shape.iter().product()];
    for point in 0..shape[0] * point_count {
        // Offsets in a plane, with their weights.
        let mut taps = vec![(0, 1.0)];
        for (coordinates, &len) in coordinates.iter().zip(spatial_shape) {
            let mut extended = Vec::new();
            for (coordinate, weight) in compute_taps(attributes.interpolation, coordinates[point]) {
                let Some(index) = map_coordinate(attributes.padding, coordinate, len) else {
                    continue;
                };
                extended.extend(taps.iter().map(|tap| (tap.0 * len + index, tap.1 * weight)));
            }
            taps = extended;
        }
        for plane in (0..shape[1]).map(|channel| point / point_count * shape[1] + channel) {
            results[plane * point_count + point % point_count] =
                taps.iter().fold(0.0, |sum, (offset, weight)| {
                    sum + weight * image[plane * plane_len + offset]
                });
        }
    }
    Tensor::from_f64s(operands[0].dtype(), shape, results)
}
