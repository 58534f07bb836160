//! Random quantized weights for the GEMM tests, and error bounds for GEMMs that quantize their lhs.

use std::sync::Arc;

use half::{bf16, f16};
use pulsenn_kernels::{
    DotKind, Epilogue, Gemm, GemmRhs, GroupOffsets, KSegment, LhsQuantization, PackedDot,
    PackedInt4, PackedWeightOnly, WeightEncoding,
};

use crate::case::{TestCase, run_cases};

/// An lhs scale at which both int8 and `bfloat16` quantization are exact.
const LHS_SCALE: f32 = 1.0 / 128.0;

/// Returns dense `[groups, k, n]` weights, and the same weights as a quantized rhs.
pub fn random_rhs(case: &mut TestCase, shape: [usize; 3]) -> (Vec<f32>, GemmRhs) {
    if case.one_in(3) {
        let kind = case.choose(&[
            DotKind::I16x2,
            DotKind::I8x4,
            DotKind::I8x4ReducedRange,
            DotKind::Bf16x2,
        ]);
        let (weights, packed) = random_dot_weights(case, shape, kind);
        return (
            weights,
            GemmRhs::Dot { weights: packed, lhs_quantization: LhsQuantization::Static(LHS_SCALE) },
        );
    }
    let ([groups, k, n], palette_len) = (shape, case.choose(&[2, 16, 17, 256]));
    let palette = WeightEncoding::Palette(case.random_values(palette_len));
    let encoding = case.choose(&[
        WeightEncoding::F16,
        WeightEncoding::Bf16,
        WeightEncoding::Int8,
        WeightEncoding::Int4,
        palette,
    ]);
    let random_qvalue = |case: &mut TestCase| match (
        &encoding,
        case.random_values(1)[0] * case.choose(&[1.0, 1e-5]),
    ) {
        (WeightEncoding::F16, x) => (f16::from_f32(x).to_bits(), f16::from_f32(x).to_f32()),
        (WeightEncoding::Bf16, x) => (bf16::from_f32(x).to_bits(), bf16::from_f32(x).to_f32()),
        (WeightEncoding::Int8, _) => Some(case.rng.i8(..)).map(|x| (x as u16, x.into())).unwrap(),
        (WeightEncoding::Int4, _) => Some(case.rng.u16(..16)).map(|x| (x, x.into())).unwrap(),
        (WeightEncoding::Palette(table), _) => Some(case.random_usize(..palette_len))
            .map(|index| (index as u16, table[index]))
            .unwrap(),
    };
    let qdata: Vec<(u16, f32)> = (0..groups * k * n).map(|_| random_qvalue(case)).collect();
    let (block_len, is_uniform) = (case.choose(&[1, 7, 24, 32, 1000]), case.one_in(2));
    let random_quant_params = |case: &mut TestCase| match encoding {
        WeightEncoding::Int8 | WeightEncoding::Int4 => [
            case.random_values(1)[0] / 64.0,
            if is_uniform { 8.0 } else { case.random_usize(..16) as f32 },
        ],
        _ => [case.random_values(1)[0], 0.0],
    };
    let quant_params: Vec<_> = qdata.iter().map(|_| random_quant_params(case)).collect();
    let get_quant_params =
        |g: usize, i: usize, j: usize| quant_params[(g * k + i / block_len * block_len) * n + j];
    let weight = |(index, &(_, number)): (usize, &(u16, f32))| {
        let [scale, zero_point] = get_quant_params(index / n / k, index / n % k, index % n);
        (number - zero_point) * scale
    };
    let get_qvalue = |g: usize, i: usize, j: usize| qdata[(g * k + i) * n + j].0;
    let rhs = match encoding {
        WeightEncoding::Int4 if block_len % 8 == 0 && !case.one_in(4) => GemmRhs::Int4(
            PackedInt4::new(case.isa, shape, block_len, get_qvalue, get_quant_params).into(),
        ),
        _ => GemmRhs::WeightOnly(
            PackedWeightOnly::new(
                case.isa,
                shape,
                encoding.clone(),
                block_len,
                get_qvalue,
                get_quant_params,
            )
            .into(),
        ),
    };
    (qdata.iter().enumerate().map(weight).collect(), rhs)
}

fn random_dot_weights(
    case: &mut TestCase,
    [groups, k, n]: [usize; 3],
    kind: DotKind,
) -> (Vec<f32>, Arc<PackedDot>) {
    // Half of the reduced-range weights are at their limits, where saturation would show first.
    let max =
        if kind == DotKind::I8x4ReducedRange { DotKind::REDUCED_RANGE_MAX as i8 } else { i8::MAX };
    let min = if kind == DotKind::I8x4ReducedRange { -max } else { i8::MIN };
    let qdata: Vec<i8> = (0..groups * k * n).map(|_| case.rng.i8(..).clamp(min, max)).collect();
    let random_quant_params =
        |case: &mut TestCase| (case.random_values(1)[0] / 128.0, case.rng.i8(..));
    let quant_params: Vec<_> = (0..groups * n).map(|_| random_quant_params(case)).collect();
    let weight = |index: usize| match (kind, quant_params[index / n / k * n + index % n]) {
        (DotKind::Bf16x2, _) => f32::from(qdata[index]) / 128.0,
        (_, (scale, zero_point)) => (f32::from(qdata[index]) - f32::from(zero_point)) * scale,
    };
    let get_qvalue = |g: usize, i: usize, j: usize| match (kind, (g * k + i) * n + j) {
        (DotKind::Bf16x2, index) => bf16::from_f32(weight(index)).to_bits(),
        (_, index) => qdata[index] as u16,
    };
    let packed =
        PackedDot::new(case.isa, [groups, k, n], kind, get_qvalue, |g, j| quant_params[g * n + j]);
    ((0..qdata.len()).map(weight).collect(), Arc::new(packed))
}

/// Rounds the arena's values to multiples of [`LHS_SCALE`], as `LhsQuantization::Static` requires.
pub fn quantize_lhs(case: &mut TestCase, rhs: &GemmRhs) {
    if let GemmRhs::Dot { .. } = rhs {
        for value in case.arena.iter_mut().filter(|value| !value.is_nan()) {
            *value = (*value / LHS_SCALE).round().min(127.0) * LHS_SCALE;
        }
    }
}

#[test]
fn qgemm_error_is_within_half_a_quantization_step_and_propagates_nan() {
    run_cases(100, |case| {
        let (m, k, n) = (case.random_size(20), case.random_size(3000), case.random_size(40));
        let (kind, level_count) = case.choose(&[
            (DotKind::I16x2, 2000.0),
            (DotKind::I8x4, 127.0),
            (DotKind::Bf16x2, 128.0),
        ]);
        let indirection = case.random_rows(m, k);
        let (weights, packed) = random_dot_weights(case, [1, k, n], kind);
        let out_rows = case.reserve_rows(m, n);
        for (&row, &out) in indirection.iter().zip(&out_rows) {
            let row_scale = case.choose(&[0.0, 1e-20, 1.0, 1e20, f32::NAN]);
            case.arena[row as usize..][..k].iter_mut().for_each(|value| *value *= row_scale);
            for (j, lhs) in (0..n).zip(std::iter::repeat(case.read_row(row as usize, k))) {
                let column = || (0..k).map(|i| f64::from(weights[i * n + j]));
                let sum = column().zip(lhs).map(|(weight, x)| weight * x).sum();
                let tolerance =
                    column().map(f64::abs).sum::<f64>() * f64::from(row_scale) * 0.51 / level_count;
                case.expect_near(out as usize + j, sum, if k == 0 { 0.0 } else { tolerance });
            }
        }
        let gemm = Gemm {
            n,
            segments: vec![KSegment { len: k, stride: 1 }],
            indirection,
            out_rows,
            groups: vec![GroupOffsets::default()],
            rhs: GemmRhs::Dot { weights: packed, lhs_quantization: LhsQuantization::PerRowDynamic },
            epilogue: Epilogue::default(),
        };
        case.check_kernel(gemm.build(case.isa));
    });
}

#[test]
fn int4_gemv_has_f32_accuracy_at_any_scale_and_propagates_nan() {
    run_cases(100, |case| {
        let (m, k, n) = (case.random_size(5), case.random_size(700), case.random_size(90));
        let (block_len, indirection) =
            (case.choose(&[8, 24, 32, 128, 1000]), case.random_rows(m, k));
        let qdata: Vec<u16> = (0..k * n).map(|_| case.rng.u16(..16)).collect();
        let (scales, out_rows) = (case.random_values(k * n), case.reserve_rows(m, n));
        for (&row, &out) in indirection.iter().zip(&out_rows) {
            let row_scale = case.choose(&[0.0, 1e-25, 1.0, 1e25, f32::NAN]);
            case.arena[row as usize..][..k].iter_mut().for_each(|value| *value *= row_scale);
            for (j, lhs) in (0..n).zip(std::iter::repeat(case.read_row(row as usize, k))) {
                let weight = |i: usize| {
                    (f64::from(qdata[i * n + j]) - 7.0) * f64::from(scales[i / block_len * n + j])
                };
                let sum = lhs.iter().enumerate().map(|(i, x)| weight(i) * x).sum();
                let tolerance = f64::from(row_scale) * 4e-6 * (k as f64).sqrt();
                case.expect_near(out as usize + j, sum, if k == 0 { 0.0 } else { tolerance });
            }
        }
        let get_quant_params = |_, i: usize, j: usize| [scales[i / block_len * n + j], 7.0];
        let weights = PackedInt4::new(
            case.isa,
            [1, k, n],
            block_len,
            |_, i, j| qdata[i * n + j],
            get_quant_params,
        );
        let gemm = Gemm {
            n,
            segments: vec![KSegment { len: k, stride: 1 }],
            indirection,
            out_rows,
            groups: vec![GroupOffsets::default()],
            rhs: GemmRhs::Int4(weights.into()),
            epilogue: Epilogue::default(),
        };
        case.check_kernel(gemm.build(case.isa));
    });
}
