//! A decomposed `atan2` over a spectrum gives what `atan2` gives.

use std::f64::consts::{PI, TAU};

use pulsenn_graph::Tensor;
use pulsenn_testing::onnx::Case;

/// The decomposition of `phase = atan2(im, re)` by both of PyTorch's exporters.
const ATAN2: &str = "
    slope = Div(im, re) angle = Atan(slope) is_upper = Greater(im, 0.0) is_left = Less(re, 0.0)
    upper = Add(angle, 3.1415927) lower = Sub(angle, 3.1415927)
    left = Where(is_upper, upper, lower) phase = Where(is_left, left, angle)";

const BIN_COUNT: usize = 5;
/// A frame whose DC and Nyquist bins are negative, and a silent frame.
const FRAMES: [[f64; 8]; 2] = [[-3.0, 1.0, -2.0, 0.5, -4.0, 2.0, -1.0, -0.25], [0.0; 8]];

/// `[re, im]` of the filter for `bin` at `tap`, with exact zeros.
fn compute_basis(bin: usize, tap: usize) -> [f64; 2] {
    let angle = -TAU * (bin * tap) as f64 / 8.0;
    [angle.cos(), angle.sin()].map(|x| if x.abs() < 1e-9 { 0.0 } else { x })
}

fn compute_expected_phases() -> Vec<f64> {
    let compute_phase = |frame: &[f64; 8], bin: usize| {
        let [re, im] = [0, 1].map(|part| {
            (0..8).fold(0.0, |sum, tap| sum + frame[tap] * compute_basis(bin, tap)[part])
        });
        im.atan2(re)
    };
    FRAMES.iter().flat_map(|frame| (0..BIN_COUNT).map(|bin| compute_phase(frame, bin))).collect()
}

/// The filters for `rows`, each a bin and 0 for the real or 1 for the imaginary part.
fn format_filters(rows: impl Iterator<Item = (usize, usize)>) -> String {
    let weights = rows.flat_map(|(bin, part)| (0..8).map(move |tap| compute_basis(bin, tap)[part]));
    format!("{:?}", weights.collect::<Vec<_>>())
}

fn run_phase(transform: &str, atan2: &str) -> Vec<f64> {
    let samples = FRAMES.as_flattened();
    let text = format!("(x: f32[B=2, 8] = {samples:?}) -> phase {{ {transform} {atan2} }}");
    let case = Case::new(&text);
    let [concrete, symbolic] = [case.run(), case.run_bound()].map(|results| results.unwrap());
    assert_eq!(concrete, symbolic, "{text}");
    concrete[0].to_f64s()
}

#[test]
fn decomposed_atan2_over_a_spectrum_matches_atan2() {
    let bins = || 0..BIN_COUNT;
    let [cosines, sines] = [0, 1].map(|part| format_filters(bins().map(|bin| (bin, part))));
    let stacked = format_filters(bins().map(|bin| (bin, 0)).chain(bins().map(|bin| (bin, 1))));
    let interleaved = format_filters(bins().flat_map(|bin| [(bin, 0), (bin, 1)]));
    let split = "re = Gather(z, 0, axis=-1) im = Gather(z, 1, axis=-1)";
    let transforms = [
        format!("s = Unsqueeze(x, [2]) z = DFT(s, onesided=1) {split}"),
        format!("s = Unsqueeze(x, [2]) f = DFT(s) z = Slice(f, [0], [5], [1]) {split}"),
        format!("s = STFT(x, 8, _, 8) z = Mul(s, 0.25) {split}"),
        format!(
            "s = Unsqueeze(x, [1]) c = Reshape({cosines}, [5, 1, 8]) d = Reshape({sines}, [5, 1, 8])
             re = Conv(s, c) im = Conv(s, d)"
        ),
        format!(
            "s = Unsqueeze(x, [1]) w = Reshape({stacked}, [10, 1, 8]) z = Conv(s, w)
             re, im = Split(z, axis=1, num_outputs=2)"
        ),
        format!(
            "w = Reshape({interleaved}, [10, 8]) f = Gemm(x, w, transB=1)
             z = Reshape(f, [-1, 5, 2]) {split}"
        ),
    ];
    let decompositions = [
        ATAN2.into(),
        ATAN2.replace("phase =", "raw =") + " is_nan = IsNaN(raw) phase = Where(is_nan, 0.0, raw)",
        ATAN2.replace("Sub(angle, 3.1415927)", "Add(-3.1415927, angle)"),
        ATAN2.replace(
            "angle = Atan(slope)",
            "s64 = Cast(slope, to=11) a = Atan(s64) angle = Cast(a, to=1)",
        ),
    ];
    let expected = compute_expected_phases();
    assert_eq!([expected[0], expected[BIN_COUNT - 1], expected[BIN_COUNT]], [PI, PI, 0.0]);
    for transform in &transforms {
        for atan2 in &decompositions {
            let actual = run_phase(transform, atan2);
            let is_close = actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-5);
            assert!(actual.len() == expected.len() && is_close, "{transform} {atan2}: {actual:?}");
        }
    }
}

#[test]
fn two_sided_dft_of_a_real_signal_matches_the_complex_dft() {
    for len in 1..=9 {
        let text = format!(
            "(x: f32[2, {len}, 1] ~) -> real, complex {{
                real = DFT(x) padded = Pad(x, [0, 0, 0, 0, 0, 1]) complex = DFT(padded)
            }}"
        );
        let results = Case::new(&text).run().unwrap();
        assert_eq!(results[0].ty(), results[1].ty());
        let mut pairs = results[0].to_f64s().into_iter().zip(results[1].to_f64s());
        assert!(pairs.all(|(a, b)| (a - b).abs() < 1e-6), "length {len}");
    }
}

#[test]
fn other_graphs_keep_their_literal_meaning() {
    let text = format!("(re: f32[2] = [-1, 0], im: f32[2] = [0, 0]) -> phase {{ {ATAN2} }}");
    let phases =
        Case::new(&text).run().unwrap().iter().flat_map(Tensor::to_f64s).collect::<Vec<_>>();
    assert!((phases[0] + PI).abs() < 1e-6 && phases[1].is_nan(), "{phases:?}");

    let weights: Vec<_> = (0..80).map(|index| f64::from(index * index).sin()).collect();
    let linear = format!(
        "w = Reshape({weights:?}, [8, 10]) z = MatMul(x, w) re, im = Split(z, axis=1, num_outputs=2)"
    );
    assert!(run_phase(&linear, ATAN2)[BIN_COUNT].is_nan());

    let stft = "z = STFT(x, 8, _, 8) re = Gather(z, 0, axis=-1) im = Gather(z, 1, axis=-1)";
    let variants = [
        (ATAN2.replace("3.1415927", "3.0"), -3.0),
        (ATAN2.replace("Greater(im, 0.0)", "Greater(im, 0.5)"), -PI),
        (ATAN2.replace("Greater(im, 0.0)", "Greater(re, 0.0)"), -PI),
    ];
    for (nodes, expected) in variants {
        assert!((run_phase(stft, &nodes)[0] - expected).abs() < 1e-6, "{nodes}");
    }
}
