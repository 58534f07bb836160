//! The exponential and the functions that are built on it.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use fearless_simd::prelude::*;

use super::{ROUNDING_BIAS, clamp, clamp_max, clamp_min, eval_polynomial};
use crate::simd::{EXPONENT_BIAS, FRACTION_BITS, SimdExt, Vector};

/// The first 9 bits of ln 2, whose product with any exponent is exact.
pub(super) const LN_2_HIGH: f32 = 355.0 / 512.0;
pub(super) const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

/// The exponential of any lower input rounds to zero.
const UNDERFLOW: f32 = -104.5;
/// The exponential of this input overflows, and so does its nearest power of two.
const OVERFLOW: f32 = 89.0;
/// For larger `x`, `1 + exp(-x)` rounds to 1.
const SATURATION: f32 = 20.0;

/// The Taylor series of the exponential, accurate to 2e-7 within ±ln 2 / 2.
const TAYLOR: [f32; 7] = [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0];

/// `x = exponent * ln 2 + remainder`, with `remainder` within ±ln 2 / 2.
struct RangeReduction<S: SimdExt> {
    exponent: Vector<S>,
    remainder: Vector<S>,
    /// `2^exponent`, if `exponent` is in `-126..=128`.
    factor: Vector<S>,
}

#[inline(always)]
fn reduce_range<S: SimdExt>(x: Vector<S>) -> RangeReduction<S> {
    const BIASED_ROUNDING_BIAS: f32 = ROUNDING_BIAS + EXPONENT_BIAS as f32;
    let biased = x.mul_add(LOG2_E, BIASED_ROUNDING_BIAS);
    let exponent = biased - BIASED_ROUNDING_BIAS;
    // The error of `LN_2` is only 2e-9, so one step suffices with a fused multiply-add.
    let remainder = if S::HAS_FMA {
        exponent.mul_add(-LN_2, x)
    } else {
        exponent.mul_add(-LN_2_LOW, exponent.mul_add(-LN_2_HIGH, x))
    };
    RangeReduction {
        exponent,
        remainder,
        factor: (biased.bitcast::<S::u32s>() << FRACTION_BITS).bitcast(),
    }
}

/// Returns `(fraction, exponent)` with an integer `exponent`, such that `exp(x) = fraction *
/// 2^exponent`.
#[inline(always)]
pub(super) fn exp_parts<S: SimdExt>(simd: S, x: Vector<S>) -> (Vector<S>, Vector<S>) {
    let RangeReduction { exponent, remainder, .. } = reduce_range::<S>(x);
    (eval_polynomial(simd, remainder, TAYLOR), exponent)
}

#[inline(always)]
pub(crate) fn exp<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let (fraction, exponent) = exp_parts(simd, clamp(simd, x, UNDERFLOW, OVERFLOW));
    simd.ldexp(fraction, exponent)
}

/// `exp(x)` for `x <= 0`. Denormal results are flushed to zero.
#[inline(always)]
pub(crate) fn exp_nonpositive<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    /// Reduces to the exponent -127, whose bit pattern is that of zero.
    const FLUSH_THRESHOLD: f32 = -88.0;
    /// A minimax fit of the exponential, accurate to 1e-7 within ±ln 2 / 2.
    const MINIMAX: [f32; 6] =
        [1.0, 0.999_999_7, 0.499_991_48, 0.166_676_39, 0.041_898_16, 0.008_290_272];
    let RangeReduction { remainder, factor, .. } =
        reduce_range::<S>(clamp_min::<S>(x, simd.splat(FLUSH_THRESHOLD)));
    // Estrin's scheme shortens the dependency chain, whose latency bounds a softmax.
    let square = remainder * remainder;
    let [low, middle, high] = [
        remainder.mul_add(MINIMAX[1], MINIMAX[0]),
        remainder.mul_add(MINIMAX[3], MINIMAX[2]),
        remainder.mul_add(MINIMAX[5], MINIMAX[4]),
    ];
    high.mul_add(square, middle).mul_add(square, low) * factor
}

/// Returns `(even, odd)` of the [3/3] Padé approximant `exp(r) = (even + r * odd) / (even - r *
/// odd)`, accurate to 6e-9 for a reduced `r`. Its division merges with that of the sigmoid or tanh,
/// which shortens an RNN's dependency chain.
#[inline(always)]
fn eval_pade<S: SimdExt>(r: Vector<S>) -> (Vector<S>, Vector<S>) {
    let square = r * r;
    (square.mul_add(0.1, 1.0), square.mul_add(1.0 / 120.0, 0.5))
}

#[inline(always)]
pub(crate) fn sigmoid<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let RangeReduction { remainder, factor, .. } =
        reduce_range::<S>(-clamp(simd, x, -OVERFLOW, SATURATION));
    let (even, odd) = eval_pade::<S>(remainder);
    let (numerator, denominator) = (remainder.mul_add(odd, even), (-remainder).mul_add(odd, even));
    denominator / factor.mul_add(numerator, denominator)
}

#[inline(always)]
pub(crate) fn tanh<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let RangeReduction { remainder, factor, .. } =
        reduce_range::<S>(clamp(simd, x + x, -SATURATION, SATURATION));
    let (even, odd) = eval_pade::<S>(remainder);
    // Near zero `factor` is 1, so `factor_minus_one` is 0 and there is no cancellation.
    let (factor_minus_one, factor_plus_one) = (factor - 1.0, factor + 1.0);
    (factor_plus_one * remainder).mul_add(odd, factor_minus_one * even)
        / (factor_minus_one * remainder).mul_add(odd, factor_plus_one * even)
}

/// `erf(x) / x`, given `square = x^2`. It is constant past `SATURATION_POINT`, so its product with
/// `x` exceeds 1 there and must be clamped.
#[inline(always)]
fn erf_over_x<S: SimdExt>(simd: S, square: Vector<S>) -> Vector<S> {
    /// A rational minimax fit of `erf(x) / x` in `x^2`, accurate to 3e-8 up to `SATURATION_POINT`.
    const NUMERATOR: [f32; 6] = [
        FRAC_2_SQRT_PI,
        0.193_544_43,
        0.053_101_663,
        0.003_883_317_3,
        0.000_284_565_32,
        1.986_787_5e-6,
    ];
    const DENOMINATOR: [f32; 6] =
        [1.0, 0.504_856_8, 0.115_349_74, 0.015_207_197_5, 0.001_185_564_7, 3.742_019_5e-5];
    /// For larger inputs, `erf` rounds to 1.
    const SATURATION_POINT: f32 = 4.0;

    let square = clamp_max::<S>(square, simd.splat(SATURATION_POINT * SATURATION_POINT));
    eval_polynomial(simd, square, NUMERATOR) / eval_polynomial(simd, square, DENOMINATOR)
}

#[inline(always)]
pub(crate) fn erf<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    clamp(simd, x * erf_over_x(simd, x * x), -1.0, 1.0)
}

/// The error is relative to `x`, as it is for `x * (1 + erf(x / sqrt(2))) / 2`.
#[inline(always)]
pub(crate) fn gelu<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let scaled = x * (0.5 * FRAC_1_SQRT_2);
    x * clamp(simd, scaled.mul_add(erf_over_x(simd, x * (x * 0.5)), 0.5), 0.0, 1.0)
}
