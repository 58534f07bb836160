//! The state updates of GRU and LSTM cells.

use fearless_simd::prelude::*;

use crate::simd::math::{sigmoid, tanh};
use crate::simd::{SimdExt, Vector};

/// Returns a GRU's next state, from the update gate `z`, the candidate's pre-activation `n` and the
/// state `h`.
#[inline(always)]
pub(super) fn update_gru<S: SimdExt>(
    simd: S,
    z: Vector<S>,
    n: Vector<S>,
    h: Vector<S>,
) -> Vector<S> {
    // The tanh has the longest latency, so only one operation depends on it.
    tanh(simd, n).mul_add(simd.splat(1.0) - z, z * h)
}

/// Returns an LSTM's next `(h, c)`, from the pre-activations of its gates and the cell state `c`.
#[inline(always)]
pub(super) fn update_lstm<S: SimdExt>(
    simd: S,
    [i, o, f, g]: [Vector<S>; 4],
    c: Vector<S>,
) -> (Vector<S>, Vector<S>) {
    lstm_with_activated_gates(simd, [sigmoid(simd, i), sigmoid(simd, o), f, g], c)
}

/// [`update_lstm`] where the sigmoid is already applied to `i` and `o`.
#[inline(always)]
pub(super) fn lstm_with_activated_gates<S: SimdExt>(
    simd: S,
    [i, o, f, g]: [Vector<S>; 4],
    c: Vector<S>,
) -> (Vector<S>, Vector<S>) {
    let c = i.mul_add(tanh(simd, g), sigmoid(simd, f) * c);
    (o * tanh(simd, c), c)
}
