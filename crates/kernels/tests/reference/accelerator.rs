//! GEMMs that are large enough for an accelerator, if the CPU or the build has one.

use std::sync::Arc;

use half::f16;
use pulsenn_kernels::{
    Epilogue, Gemm, GemmRhs, GroupOffsets, KSegment, PackedWeightOnly, WeightEncoding,
};

use crate::case::{TOLERANCE, TestCase, run_cases};
use crate::gemm::check_gemm;

/// Two segments whose lengths sum to `k`.
fn random_segments(case: &mut TestCase, k: usize) -> Vec<KSegment> {
    let first = if case.one_in(2) { k } else { case.random_usize(..=k) };
    [first, k - first].map(|len| KSegment { len, stride: case.choose(&[1, 1, 1, 2]) }).to_vec()
}

#[test]
fn accelerated_gemm_matches_reference() {
    run_cases(40, |case| {
        let has_blas = case.isa.name().ends_with("+blas");
        if !has_blas && !case.isa.name().starts_with("sme") {
            return;
        }
        let (m, n) = match (has_blas, case.random_usize(..3)) {
            (true, 0) => (case.random_usize(513..600), case.random_usize(32..70)),
            (true, _) => (case.random_usize(64..100), case.random_usize(32..300)),
            (false, 0) => (1, case.random_usize(32..300)),
            (false, _) => (case.random_usize(16..150), case.random_usize(32..100)),
        };
        let min_macs: usize = if has_blas { 1 << 20 } else { 1 << 17 };
        let k = min_macs.div_ceil(m * n).max(32) + case.random_usize(..8);
        let (segments, groups) = (random_segments(case, k), case.choose(&[1, 1, 2]));
        check_gemm(case, [groups, m, n], segments);
    });
}

/// The lhs rows and the weights are small integers times a power of two. Every partial sum is then
/// representable in fp16, so the result is exact in any summation order.
#[test]
fn fp16_gemm_is_exact_on_small_integers() {
    run_cases(40, |case| {
        let (m, k, n) = (case.random_size(140), case.random_size(600), case.random_size(140));
        let mut random_integers = |count: usize, max: i8| -> Vec<f32> {
            (0..count).map(|_| case.rng.i8(-max..=max).into()).collect()
        };
        let (rhs_integers, lhs_integers) =
            (random_integers(2 * k * n, 2), random_integers(m * k, 3));
        let scales = case.random_values(2 * n);
        let get_qvalue =
            |g, i, j| f16::from_f32(rhs_integers[(g * k + i) * n + j] * 8192.0).to_bits();
        let get_quant_params = |g, _, j| [scales[g * n + j] / 8192.0, 0.0];
        let weights = PackedWeightOnly::new(
            case.isa,
            [2, k, n],
            WeightEncoding::F16,
            k.max(1),
            get_qvalue,
            get_quant_params,
        );
        let (indirection, out_rows) = (case.reserve_rows(m, k), case.reserve_rows(m, 2 * n));
        for (index, (&row, &out)) in indirection.iter().zip(&out_rows).enumerate() {
            let row_scale = case.choose(&[0.0, 1.0, 1.0, 2f32.powi(-60), 2f32.powi(90), f32::NAN]);
            let lhs_integers = &lhs_integers[index * k..][..k];
            (0..k).for_each(|i| case.arena[row as usize + i] = lhs_integers[i] * row_scale);
            for (g, j) in (0..2 * n).map(|column| (column / n, column % n)) {
                let sum: f32 =
                    (0..k).map(|i| lhs_integers[i] * rhs_integers[(g * k + i) * n + j]).sum();
                let output_scale =
                    if k == 0 { 0.0 } else { f64::from(row_scale) * f64::from(scales[g * n + j]) };
                // Weights that are dequantized to f32 are scaled before they are summed.
                let magnitude = if case.isa.has_f16() { sum.abs().into() } else { 6.0 * k as f64 };
                let tolerance = TOLERANCE * magnitude * output_scale.abs();
                case.expect_near(
                    out as usize + g * n + j,
                    f64::from(sum) * output_scale,
                    tolerance,
                );
            }
        }
        let gemm = Gemm {
            n,
            segments: vec![KSegment { len: k, stride: 1 }],
            indirection,
            out_rows,
            groups: vec![
                GroupOffsets::default(),
                GroupOffsets { out: n as u32, ..GroupOffsets::default() },
            ],
            rhs: GemmRhs::WeightOnly(Arc::new(weights.with_fp16_arithmetic())),
            epilogue: Epilogue::default(),
        };
        case.check_kernel(gemm.build(case.isa));
    });
}
