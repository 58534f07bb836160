//! Sine, cosine and arctangent.

use std::f32::consts::{FRAC_1_PI, FRAC_PI_2, FRAC_PI_4, SQRT_2};

use fearless_simd::prelude::*;

use super::{ROUNDING_BIAS, apply_scalar_fallback, eval_polynomial, odd_reciprocal_series};
use crate::simd::{SimdExt, Vector};

/// π in three parts. The first two have 8 and 11 bits.
const PI_PARTS: [f32; 3] = {
    let (high, middle) = (201.0 / 64.0, 2029.0 / (1 << 21) as f64);
    [high as f32, middle as f32, (std::f64::consts::PI - high - middle) as f32]
};
/// Up to this angle, the multiple of π / 2 has at most 13 bits, so its products with the first two
/// parts are exact.
const MAX_VECTOR_ANGLE: f32 = 8192.0;

/// `sin(x + shift * π)`, where `shift` is 0 or 0.5.
#[inline(always)]
fn shifted_sine<S: SimdExt>(simd: S, x: Vector<S>, shift: f32) -> Vector<S> {
    /// The Taylor series of `sin(r) / r` in `r^2`, accurate to 6e-8 up to π / 2.
    const TAYLOR: [f32; 6] =
        [1.0, -1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0, -1.0 / 39_916_800.0];
    let rounded = x.mul_add(FRAC_1_PI, shift) + ROUNDING_BIAS;
    let pi_multiple = rounded - ROUNDING_BIAS - shift;
    let mut remainder = x;
    for part in PI_PARTS {
        remainder = pi_multiple.mul_add(-part, remainder);
    }
    let sine = remainder * eval_polynomial(simd, remainder * remainder, TAYLOR);
    // An odd multiple of π flips the sign.
    (sine.bitcast::<S::u32s>() ^ (rounded.bitcast::<S::u32s>() << 31)).bitcast()
}

#[inline(always)]
pub(crate) fn sin<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let is_large = x.abs().simd_gt(MAX_VECTOR_ANGLE);
    apply_scalar_fallback::<S>(shifted_sine(simd, x, 0.0), is_large, [x, x], |x, _| libm::sinf(x))
}

#[inline(always)]
pub(crate) fn cos<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    let is_large = x.abs().simd_gt(MAX_VECTOR_ANGLE);
    apply_scalar_fallback::<S>(shifted_sine(simd, x, 0.5), is_large, [x, x], |x, _| libm::cosf(x))
}

#[inline(always)]
pub(crate) fn atan<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    // Subtracting the nearest multiple of π / 4 reduces the tangent to within ±(√2 - 1).
    let (magnitude, one) = (x.abs(), simd.splat(1.0));
    let (is_large, is_medium) = (magnitude.simd_gt(SQRT_2 + 1.0), magnitude.simd_gt(SQRT_2 - 1.0));
    let numerator = is_large.select(-one, is_medium.select(magnitude - 1.0, magnitude));
    let tangent = numerator / is_large.select(magnitude, is_medium.select(magnitude + 1.0, one));
    let base_angle = is_medium.select(simd.splat(FRAC_PI_4), simd.splat(0.0));
    let series =
        eval_polynomial(simd, tangent * tangent, const { odd_reciprocal_series::<8>(-1.0) });
    tangent.mul_add(series, is_large.select(simd.splat(FRAC_PI_2), base_angle)).copysign(x)
}
