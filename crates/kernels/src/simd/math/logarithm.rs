//! The logarithm and the functions that are built on it.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};

use fearless_simd::prelude::*;

use super::exponential::{LN_2_HIGH, LN_2_LOW, exp, exp_parts};
use super::{
    ROUNDING_BIAS, apply_scalar_fallback, clamp, clamp_min, eval_polynomial, odd_reciprocal_series,
};
use crate::simd::{FRACTION_BITS, SimdExt, Vector};

/// The exponent multiplies the error of the logarithm, so larger ones use the scalar fallback.
const MAX_VECTOR_EXPONENT: f32 = 4.0;
/// Scaling any fraction by 2 to this exponent overflows, and by its negation underflows.
const SATURATING_EXPONENT: f32 = 200.0;

/// `ln(1 + x)`, by `N` terms of the series of `2 atanh(x / (2 + x))`.
#[inline(always)]
fn log_1p<S: SimdExt, const N: usize>(simd: S, x: Vector<S>) -> Vector<S> {
    let s = x / (x + 2.0);
    (s + s) * eval_polynomial(simd, s * s, const { odd_reciprocal_series::<N>(1.0) })
}

/// Returns an integer `exponent` and a `remainder` within ±ln 2 / 2, such that `ln x = exponent *
/// ln 2 + remainder`. `x` must be positive and normal.
#[inline(always)]
fn log_parts<S: SimdExt>(simd: S, x: Vector<S>) -> (Vector<S>, Vector<S>) {
    let bits: S::i32s = x.bitcast();
    let exponent = (bits - FRAC_1_SQRT_2.to_bits() as i32) >> FRACTION_BITS;
    let fraction: Vector<S> = (bits - (exponent << FRACTION_BITS)).bitcast();
    (exponent.to_float(), log_1p::<S, 5>(simd, fraction - 1.0))
}

#[inline(always)]
pub(crate) fn log<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let is_denormal = x.simd_lt(f32::MIN_POSITIVE);
    let (exponent, remainder) =
        log_parts(simd, is_denormal.select(x * (1 << FRACTION_BITS) as f32, x));
    let exponent = is_denormal.select(exponent - FRACTION_BITS as f32, exponent);
    let finite = exponent.mul_add(LN_2_HIGH, exponent.mul_add(LN_2_LOW, remainder));
    let non_positive_result =
        x.simd_eq(0.0).select(simd.splat(f32::NEG_INFINITY), simd.splat(f32::NAN));
    x.simd_gt(0.0).select(x.simd_lt(f32::INFINITY).select(finite, x), non_positive_result)
}

#[inline(always)]
pub(crate) fn softplus<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    clamp_min::<S>(x, simd.splat(0.0)) + log_1p::<S, 7>(simd, exp(simd, -x.abs()))
}

/// C's `powf`.
#[inline(always)]
pub(crate) fn pow<S: SimdExt>(simd: S, x: Vector<S>, y: Vector<S>) -> Vector<S> {
    /// Keeps 12 bits of a number, so that its product with an exponent is exact.
    const HIGH_BITS: u32 = !0 << 12;
    let (exponent, remainder) = log_parts(simd, x);
    // The integer part of `y * exponent` bypasses the exponential, which would amplify its rounding
    // error.
    let high: Vector<S> = (y.bitcast::<S::u32s>() & HIGH_BITS).bitcast();
    let integer_part = high.mul_add(exponent, ROUNDING_BIAS) - ROUNDING_BIAS;
    let fractional_part = (y - high).mul_add(exponent, high * exponent - integer_part);
    let (fraction, carry) = exp_parts(simd, y.mul_add(remainder, fractional_part * LN_2));
    let result = simd.ldexp(
        fraction,
        clamp(simd, integer_part + carry, -SATURATING_EXPONENT, SATURATING_EXPONENT),
    );

    let is_normal = x.simd_ge(f32::MIN_POSITIVE) & x.simd_lt(f32::INFINITY);
    let is_zero = x.bitcast::<S::u32s>().simd_eq(0) & y.simd_gt(0.0);
    let is_vectorized = (is_normal & y.abs().simd_le(MAX_VECTOR_EXPONENT)) | is_zero;
    apply_scalar_fallback::<S>(is_zero.select(x, result), !is_vectorized, [x, y], libm::powf)
}
