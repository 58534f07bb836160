//! GEMMs, depthwise convolutions and Toom-Cook convolutions.

use std::sync::Arc;

use pulsenn_kernels::{
    Activation, AlignedBuffer, DepthwiseConv, Epilogue, Gemm, GemmRhs, GroupOffsets, KSegment,
    PackedF32, ToomCook,
};

use crate::case::{TOLERANCE, TestCase, run_cases, sigmoid};
use crate::quantized;

/// A random epilogue, whose residuals may alias `out_rows`.
fn random_epilogue(case: &mut TestCase, out_rows: &[u32], columns: usize) -> Epilogue {
    let residual = |case: &mut TestCase| {
        let rows = if case.one_in(3) {
            out_rows.to_vec()
        } else {
            case.reserve_rows(out_rows.len(), columns)
        };
        rows.iter().for_each(|&row| case.fill_random(row as usize, columns, 1));
        rows
    };
    let leaky = Activation::Leaky(case.random_values(columns));
    let (clamp, relu) = (Activation::Clamp(-0.5, 0.25), Activation::Clamp(0.0, f32::INFINITY));
    let smooth = [Activation::Sigmoid, Activation::Tanh, Activation::Silu, Activation::Gelu];
    Epilogue {
        bias: case.random_option(|case| case.random_values(columns)),
        scale: case.random_option(|_| 0.75),
        pre_activation_residual: case.random_option(residual),
        activation: case.choose(&[&smooth[..], &[Activation::None, clamp, relu, leaky]].concat()),
        post_activation_residual: case.random_option(residual),
    }
}

/// Expects the epilogue of the sum of `terms` at `row` and `column`, which is counted over all
/// groups.
fn expect_output(
    case: &mut TestCase,
    epilogue: &Epilogue,
    out_rows: &[u32],
    row: usize,
    column: usize,
    terms: Vec<f64>,
) {
    let get_offset = |rows: &[u32]| rows[row] as usize + column;
    let residual = |rows: &Option<Vec<u32>>| {
        rows.as_ref().map_or(0.0, |rows| case.read_value(get_offset(rows)))
    };
    let bias = epilogue.bias.as_ref().map_or(0.0, |bias| f64::from(bias[column]));
    let x = (terms.iter().sum::<f64>() + bias) * f64::from(epilogue.scale.unwrap_or(1.0))
        + residual(&epilogue.pre_activation_residual);
    let activated = match &epilogue.activation {
        Activation::None => x,
        Activation::Clamp(low, high) => x.clamp(f64::from(*low), f64::from(*high)),
        Activation::Leaky(slopes) => x.max(0.0) + x.min(0.0) * f64::from(slopes[column]),
        Activation::Sigmoid => sigmoid(x),
        Activation::Tanh => x.tanh(),
        Activation::Gelu => crate::math::eval_unary(pulsenn_kernels::Unary::Gelu, x),
        Activation::Silu => x * sigmoid(x),
    };
    let magnitude = 1.0 + terms.iter().map(|term| term.abs()).sum::<f64>();
    case.expect_near(
        get_offset(out_rows),
        activated + residual(&epilogue.post_activation_residual),
        TOLERANCE * magnitude,
    );
}

/// Fills a random lhs. Returns its indirection buffer, and the offset between consecutive groups.
fn random_lhs_rows(
    case: &mut TestCase,
    m: usize,
    segments: &[KSegment],
    groups: usize,
) -> (Vec<u32>, usize) {
    let (mut starts, mut row_stride) = (Vec::new(), 0);
    for segment in segments {
        starts.push(row_stride);
        row_stride += (segment.len * segment.stride).max(1) + case.choose(&[0, 0, 2]);
    }
    let mut rows = Vec::new();
    for row in case.reserve_rows(m, groups * row_stride) {
        for (segment, start) in segments.iter().zip(&starts) {
            let start = row as usize + start;
            (0..groups).for_each(|g| {
                case.fill_random(start + g * row_stride, segment.len, segment.stride)
            });
            rows.push(start as u32);
        }
    }
    (rows, row_stride)
}

/// Returns dense `[groups, k, n]` weights, which are sometimes banded, and the same weights as an
/// rhs.
fn random_rhs(case: &mut TestCase, [groups, k, n]: [usize; 3]) -> (Vec<f32>, GemmRhs) {
    if case.one_in(3) {
        return quantized::random_rhs(case, [groups, k, n]);
    }
    let mut weights = case.random_values(groups * k * n);
    if case.one_in(3) {
        let rows = case.reserve_rows(k, groups * n);
        for (index, &weight) in weights.iter().enumerate() {
            case.arena[rows[index / n % k] as usize + index / n / k * n + index % n] = weight;
        }
        return (weights, GemmRhs::Arena { rows });
    }
    if case.one_in(3) {
        let is_outside_band = |index: usize| (index / n % k).abs_diff(index % n * k / n) > 2;
        (0..weights.len())
            .filter(|&index| is_outside_band(index))
            .for_each(|index| weights[index] = 0.0);
    }
    let make_offsets =
        |count: usize, stride: usize| (0..count).map(|i| i * stride).collect::<Vec<_>>();
    let packed = PackedF32::new(
        case.isa,
        &weights,
        &make_offsets(groups, k * n),
        &make_offsets(k, n),
        &make_offsets(n, 1),
    );
    (weights, GemmRhs::F32(Arc::new(packed)))
}

/// Checks a GEMM of this shape with a random rhs type and epilogue.
pub fn check_gemm(case: &mut TestCase, [groups, m, n]: [usize; 3], segments: Vec<KSegment>) {
    let k = segments.iter().map(|segment| segment.len).sum();
    let (indirection, row_stride) = random_lhs_rows(case, m, &segments, groups);
    let (weights, rhs) = random_rhs(case, [groups, k, n]);
    quantized::quantize_lhs(case, &rhs);
    let out_rows = case.reserve_rows(m, groups * n);
    let epilogue = random_epilogue(case, &out_rows, groups * n);
    for (row, g) in (0..m).flat_map(|row| (0..groups).map(move |g| (row, g))) {
        let mut lhs = Vec::new();
        for (segment, &start) in segments.iter().zip(&indirection[row * segments.len()..]) {
            let start = start as usize + g * row_stride;
            lhs.extend((0..segment.len).map(|i| case.read_value(start + i * segment.stride)));
        }
        for j in 0..n {
            let terms = (0..k).map(|i| lhs[i] * f64::from(weights[(g * k + i) * n + j]));
            expect_output(case, &epilogue, &out_rows, row, g * n + j, terms.collect());
        }
    }
    let group =
        |g| GroupOffsets { lhs: (g * row_stride) as u32, rhs: (g * n) as u32, out: (g * n) as u32 };
    let groups = (0..groups).map(group).collect();
    case.check_kernel(
        Gemm { n, segments, indirection, out_rows, groups, rhs, epilogue }.build(case.isa),
    );
}

#[test]
fn gemm_matches_reference() {
    run_cases(700, |case| {
        let (m, n, groups) =
            (case.random_size(250), case.random_size(150), case.choose(&[1, 1, 1, 2, 3]));
        let segment = |case: &mut TestCase| KSegment {
            len: case.random_size(70),
            stride: case.choose(&[1, 1, 1, 1, 0, 3]),
        };
        let segments: Vec<_> = (0..case.random_size(4)).map(|_| segment(case)).collect();
        check_gemm(case, [groups, m, n], segments);
    });
}

#[test]
fn depthwise_conv_matches_reference() {
    run_cases(200, |case| {
        let (m, channels, taps) =
            (case.random_size(250), case.random_size(150), case.choose(&[0, 1, 2, 3, 5, 7, 9, 15]));
        let pool = case.random_rows(m + taps, channels);
        let image_width = case.random_size(60).max(1);
        let sliding_offset = |index: usize| {
            pool[(index / taps + index % taps + index / taps / image_width) % pool.len()]
        };
        let indirection: Vec<_> = match case.one_in(3) {
            true => (0..m * taps).map(|_| case.choose(&pool)).collect(),
            false => (0..m * taps).map(sliding_offset).collect(),
        };
        let weights = Arc::new(AlignedBuffer::from_slice(&case.random_values(taps * channels)));
        let out_rows = case.reserve_rows(m, channels);
        let epilogue = random_epilogue(case, &out_rows, channels);
        for (row, c) in (0..m).flat_map(|row| (0..channels).map(move |c| (row, c))) {
            let input = |tap| case.read_value(indirection[row * taps + tap] as usize + c);
            let terms =
                (0..taps).map(|tap| input(tap) * f64::from(weights[tap * channels + c])).collect();
            expect_output(case, &epilogue, &out_rows, row, c, terms);
        }
        case.check_kernel(
            DepthwiseConv { channels, taps, indirection, out_rows, weights, epilogue }
                .build(case.isa),
        );
    });
}

#[test]
fn toom_cook_conv_matches_reference() {
    run_cases(100, |case| {
        let (taps, tile_count, n) =
            (case.random_usize(2..=5), case.random_size(130), case.random_size(50));
        let segment_lens: Vec<_> = (0..case.random_size(3)).map(|_| case.random_size(40)).collect();
        let (outputs, k) = (ToomCook::POINTS + 1 - taps, segment_lens.iter().sum::<usize>());
        let lens = segment_lens.iter().cycle().take(tile_count * segment_lens.len());
        let indirection: Vec<_> =
            lens.flat_map(|&len| case.random_rows(ToomCook::POINTS, len)).collect();
        let (weights, out_rows) =
            (case.random_values(taps * k * n), case.reserve_rows(tile_count * outputs, n));
        let epilogue = random_epilogue(case, &out_rows, n);
        for (row, j) in (0..out_rows.len()).flat_map(|row| (0..n).map(move |j| (row, j))) {
            let mut sum = 0.0;
            for tap in 0..taps {
                let first =
                    row / outputs * segment_lens.len() * ToomCook::POINTS + row % outputs + tap;
                let values = (0..).zip(&segment_lens).flat_map(|(index, &len)| {
                    case.read_row(indirection[first + index * ToomCook::POINTS] as usize, len)
                });
                let column = weights[tap * k * n..].iter().skip(j).step_by(n);
                sum += values.zip(column).map(|(x, &weight)| x * f64::from(weight)).sum::<f64>();
            }
            // The error depends on all inputs of a tile. Two canceling terms add their magnitude to
            // the tolerance.
            let magnitude = 4.0 * ((taps * k) as f64).sqrt();
            expect_output(case, &epilogue, &out_rows, row, j, vec![sum, magnitude, -magnitude]);
        }
        let value = |index: usize| {
            let term = |tap| {
                ToomCook::filter_coefficient(taps, index / (k * n), tap)
                    * weights[tap * k * n + index % (k * n)]
            };
            (0..taps).map(term).sum()
        };
        let values: Vec<f32> = (0..ToomCook::POINTS * k * n).map(value).collect();
        let make_offsets =
            |count: usize, stride: usize| (0..count).map(|i| i * stride).collect::<Vec<_>>();
        let packed = PackedF32::new(
            case.isa,
            &values,
            &make_offsets(ToomCook::POINTS, k * n),
            &make_offsets(k, n),
            &make_offsets(n, 1),
        );
        let rhs = GemmRhs::F32(Arc::new(packed));
        case.check_kernel(
            ToomCook { taps, n, segment_lens, indirection, out_rows, rhs, epilogue }
                .build(case.isa),
        );
    });
}
