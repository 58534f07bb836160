//! Reductions, softmax and normalization.

use std::sync::Arc;

use pulsenn_kernels::{AlignedBuffer, Binary, Normalize, Reduce, Reduction, Softmax};

use crate::case::{TOLERANCE, TestCase, run_cases};
use crate::math::eval_binary;

/// Appends `len` random values to the arena, a few of which are sometimes `special`. Returns their
/// offset.
fn random_dense_input(case: &mut TestCase, len: usize, special: f32) -> usize {
    let mut values = case.random_values(len);
    if len > 0 && case.one_in(3) {
        (0..case.random_size(len.min(20))).for_each(|_| values[case.random_usize(..len)] = special);
    }
    case.append_values(&values)
}

fn check_reduction(
    case: &mut TestCase,
    reduction: Reduction,
    shape: [usize; 3],
    input_offset: usize,
) {
    let [outer, len, inner] = shape;
    let (scale, output_offset) = (case.choose(&[1.0, -0.25]), case.reserve(outer * inner));
    for index in 0..outer * inner {
        let values = (0..len).map(|i| {
            case.read_value(input_offset + (index / inner * len + i) * inner + index % inner)
        });
        let squares = values.clone().map(|x| x * x).sum();
        let (value, magnitude) = match reduction {
            Reduction::Sum => (values.clone().sum(), values.map(f64::abs).sum()),
            Reduction::SumSquares => (squares, squares),
            Reduction::Max => {
                (values.fold(f64::NEG_INFINITY, |a, b| eval_binary(Binary::Max, a, b)), 0.0)
            }
            Reduction::Min => {
                (values.fold(f64::INFINITY, |a, b| eval_binary(Binary::Min, a, b)), 0.0)
            }
        };
        case.expect_near(output_offset + index, value * f64::from(scale), TOLERANCE * magnitude);
    }
    case.check_kernel(
        Reduce { reduction, scale, outer, len, inner, input_offset, output_offset }.build(case.isa),
    );
}

#[test]
fn reduce_matches_reference() {
    run_cases(400, |case| {
        let (len, inner) =
            (case.random_size(6000), case.random_option(|case| case.random_size(40)).unwrap_or(1));
        let outer = case.random_size(2 + 3000 / (len * inner).max(1));
        let special = case.choose(&[f32::NAN, f32::INFINITY]);
        let input_offset = random_dense_input(case, outer * len * inner, special);
        let all = [Reduction::Sum, Reduction::SumSquares, Reduction::Max, Reduction::Min];
        let reduction = case.choose(&all);
        check_reduction(case, reduction, [outer, len, inner], input_offset);
    });
}

#[test]
fn long_sums_stay_accurate() {
    for inner in [1, 2] {
        run_cases(1, |case| {
            let input_offset = case.append_values(&vec![0.1; 1_000_003 * inner]);
            check_reduction(case, Reduction::Sum, [1, 1_000_003, inner], input_offset);
        });
    }
}

fn random_shape(case: &mut TestCase) -> (usize, usize) {
    let n = case.random_size(3000);
    (case.random_size(2 + 3000 / n.max(1)), n)
}

#[test]
fn softmax_matches_reference() {
    run_cases(300, |case| {
        let ((row_count, n), log) = (random_shape(case), case.one_in(2));
        let special = case.choose(&[f32::NEG_INFINITY, f32::NAN]);
        let input_offset = random_dense_input(case, row_count * n, special);
        let offset = case.choose(&[0.0, 500.0, -500.0]);
        case.arena[input_offset..].iter_mut().for_each(|value| *value += offset);
        let output_offset = if case.one_in(2) { input_offset } else { case.reserve(row_count * n) };
        for r in 0..row_count {
            let row = case.read_row(input_offset + r * n, n);
            let total: f64 = row.iter().map(|x| x.exp()).sum();
            for (j, x) in row.into_iter().enumerate() {
                let weight = x.exp() / total;
                let (value, magnitude) =
                    if log { (weight.ln(), 1.0 - weight.ln()) } else { (weight, weight) };
                case.expect_near(output_offset + r * n + j, value, TOLERANCE * magnitude);
            }
        }
        case.check_kernel(
            Softmax { log, row_count, n, input_offset, output_offset }.build(case.isa),
        );
    });
}

#[test]
fn normalize_matches_reference() {
    run_cases(300, |case| {
        let ((row_count, n), center, epsilon) = (random_shape(case), case.one_in(2), 1e-3);
        let input_offset = random_dense_input(case, row_count * n, f32::NAN);
        let random_columns =
            |case: &mut TestCase| Arc::new(AlignedBuffer::from_slice(&case.random_values(n)));
        let (scale, bias) =
            (case.random_option(random_columns), case.random_option(random_columns));
        let residual_offset =
            case.random_option(|case| random_dense_input(case, row_count * n, 0.0));
        let separate = case.reserve(row_count * n);
        let output_offset =
            case.choose(&[separate, input_offset, residual_offset.unwrap_or(separate)]);
        for r in 0..row_count {
            let row = case.read_row(input_offset + r * n, n);
            let mean = if center { row.iter().sum::<f64>() / n as f64 } else { 0.0 };
            let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / n as f64;
            let inverse_deviation = (variance + f64::from(epsilon)).sqrt().recip();
            for (j, x) in row.into_iter().enumerate() {
                let value = (x - mean)
                    * inverse_deviation
                    * scale.as_ref().map_or(1.0, |s| f64::from(s[j]))
                    + bias.as_ref().map_or(0.0, |bias| f64::from(bias[j]))
                    + residual_offset.map_or(0.0, |residual_offset| {
                        case.read_value(residual_offset + r * n + j)
                    });
                case.expect_near(
                    output_offset + r * n + j,
                    value,
                    TOLERANCE * (1.0 + inverse_deviation),
                );
            }
        }
        let normalize = Normalize {
            center,
            epsilon,
            row_count,
            n,
            scale,
            bias,
            residual_offset,
            input_offset,
            output_offset,
        };
        case.check_kernel(normalize.build(case.isa));
    });
}
