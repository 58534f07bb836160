//! FFTs against a direct DFT.

use std::f64::consts::TAU;

use pulsenn_kernels::{Fft, FftKind};

use crate::case::{TOLERANCE, run_cases};

/// The real and imaginary parts of element `i` of the full complex input.
fn get_input_element(kind: FftKind, row: &[f64], n: usize, i: usize) -> (f64, f64) {
    match kind {
        FftKind::RealForward => (row[i], 0.0),
        FftKind::RealInverse if i == 0 || 2 * i == n => (row[2 * i], 0.0),
        FftKind::RealInverse if 2 * i > n => (row[2 * (n - i)], -row[2 * (n - i) + 1]),
        _ => (row[2 * i], row[2 * i + 1]),
    }
}

#[test]
fn fft_matches_dft() {
    run_cases(150, |case| {
        let (row_count, n) = (case.random_size(3), case.random_size(200).max(1));
        let (complex_len, half_spectrum_len, inverse_scale) =
            (2 * n, 2 * (n / 2 + 1), 1.0 / n as f64);
        let (kind, input_row_len, output_row_len, full_angle, scale) = case.choose(&[
            (FftKind::Forward, complex_len, complex_len, -TAU, 1.0),
            (FftKind::Inverse, complex_len, complex_len, TAU, inverse_scale),
            (FftKind::RealForward, n, half_spectrum_len, -TAU, 1.0),
            (FftKind::RealInverse, half_spectrum_len, n, TAU, inverse_scale),
        ]);
        let values = case.random_values(row_count * input_row_len);
        let (input_offset, output_offset) =
            (case.append_values(&values), case.reserve(row_count * output_row_len));
        for (r, j) in (0..row_count).flat_map(|r| (0..output_row_len).map(move |j| (r, j))) {
            let row = case.read_row(input_offset + r * input_row_len, input_row_len);
            let (k, part) = if kind == FftKind::RealInverse { (j, 0) } else { (j / 2, j % 2) };
            let term = |i| {
                let (re, im) = get_input_element(kind, &row, n, i);
                let (sin, cos) = (full_angle * (i * k) as f64 / n as f64).sin_cos();
                [re * cos - im * sin, re * sin + im * cos][part]
            };
            let sum: f64 = (0..n).map(term).sum();
            case.expect_near(
                output_offset + r * output_row_len + j,
                sum * scale,
                TOLERANCE * n as f64 * scale,
            );
        }
        case.check_kernel(Fft { kind, n, row_count, input_offset, output_offset }.build(case.isa));
    });
}
