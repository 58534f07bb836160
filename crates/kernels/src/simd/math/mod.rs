//! Elementwise functions of vectors.
//!
//! All propagate NaN, accept infinities, and have a relative error below 1e-6. For sine and cosine
//! that bound is absolute. Lanes are independent.

mod exponential;
mod logarithm;
mod trigonometry;

use fearless_simd::prelude::*;

pub(crate) use self::exponential::{erf, exp, exp_nonpositive, gelu, sigmoid, tanh};
pub(crate) use self::logarithm::{log, pow, softplus};
pub(crate) use self::trigonometry::{atan, cos, sin};
use super::{Mask, SimdExt, Vector};

/// Adding this to a number below 2^22 rounds it, and leaves the integer in the sum's low bits.
pub(crate) const ROUNDING_BIAS: f32 = (3 << 22) as f32;

/// Whether the ISA's minimum and maximum instructions return NaN when their second operand is NaN.
const PROPAGATES_SECOND_NAN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// `max(x, low)`, propagating a NaN in `x`.
#[inline(always)]
pub(crate) fn clamp_min<S: SimdExt>(x: Vector<S>, low: Vector<S>) -> Vector<S> {
    if PROPAGATES_SECOND_NAN { low.max(x) } else { x.simd_lt(low).select(low, x) }
}

/// `min(x, high)`, propagating a NaN in `x`.
#[inline(always)]
fn clamp_max<S: SimdExt>(x: Vector<S>, high: Vector<S>) -> Vector<S> {
    if PROPAGATES_SECOND_NAN { high.min(x) } else { x.simd_gt(high).select(high, x) }
}

#[inline(always)]
pub(crate) fn clamp<S: SimdExt>(simd: S, x: Vector<S>, low: f32, high: f32) -> Vector<S> {
    clamp_max::<S>(clamp_min::<S>(x, simd.splat(low)), simd.splat(high))
}

#[inline(always)]
pub(crate) fn max<S: SimdExt>(a: Vector<S>, b: Vector<S>) -> Vector<S> {
    b.is_nan().select(b, clamp_min::<S>(a, b))
}

#[inline(always)]
pub(crate) fn min<S: SimdExt>(a: Vector<S>, b: Vector<S>) -> Vector<S> {
    b.is_nan().select(b, clamp_max::<S>(a, b))
}

#[inline(always)]
pub(crate) fn leaky_relu<S: SimdExt>(x: Vector<S>, slope: Vector<S>) -> Vector<S> {
    x.simd_lt(0.0).select(x * slope, x)
}

#[inline(always)]
pub(crate) fn sign<S: SimdExt>(simd: S, x: Vector<S>) -> Vector<S> {
    x.abs().simd_gt(0.0).select(simd.splat(1.0).copysign(x), x)
}

/// Evaluates a polynomial by Horner's rule. `coefficients` starts with the constant term.
#[inline(always)]
fn eval_polynomial<S: SimdExt, const N: usize>(
    simd: S,
    x: Vector<S>,
    coefficients: [f32; N],
) -> Vector<S> {
    let mut sum = simd.splat(coefficients[N - 1]);
    for degree in (0..N - 1).rev() {
        sum = sum.mul_add(x, coefficients[degree]);
    }
    sum
}

/// The series `1 + sign * x / 3 + x^2 / 5 + ...`, which is `atanh(s) / s` for a sign of 1 and
/// `atan(s) / s` for -1, where `x = s^2`.
const fn odd_reciprocal_series<const N: usize>(sign: f32) -> [f32; N] {
    let mut coefficients = [1.0; N];
    let mut i = 1;
    while i < N {
        coefficients[i] = if i % 2 == 1 { sign } else { 1.0 } / (2 * i + 1) as f32;
        i += 1;
    }
    coefficients
}

/// Replaces the lanes of `result` in `fallback_mask` by `scalar_fn` of the `operands`.
#[inline(always)]
fn apply_scalar_fallback<S: SimdExt>(
    result: Vector<S>,
    fallback_mask: Mask<S>,
    operands: [Vector<S>; 2],
    scalar_fn: fn(f32, f32) -> f32,
) -> Vector<S> {
    #[cold]
    #[inline(never)]
    fn replace_lanes(
        result: &mut [f32],
        fallback_mask: u64,
        a: &[f32],
        b: &[f32],
        scalar_fn: fn(f32, f32) -> f32,
    ) {
        for lane in (0..result.len()).filter(|lane| fallback_mask >> lane & 1 == 1) {
            result[lane] = scalar_fn(a[lane], b[lane]);
        }
    }
    if !fallback_mask.any_true() {
        return result;
    }
    let (mut patched, [a, b]) = (result, operands);
    replace_lanes(
        patched.as_mut_slice(),
        fallback_mask.to_bitmask(),
        a.as_slice(),
        b.as_slice(),
        scalar_fn,
    );
    patched
}
