//! The comparison of a back end's results with the reference.

use pulsenn_graph::{Tensor, TensorView};

/// Asserts that `actual`, the bytes of a tensor like `expected`, is within 1e-4 of it, relative to
/// the largest magnitude if that exceeds 1. `context` is appended to the failure message.
pub fn assert_close(actual: &[u8], expected: &Tensor, context: impl Fn() -> String) {
    let actual =
        TensorView::from_bytes(expected.dtype(), expected.shape(), actual).unwrap().to_tensor();
    let abs_max =
        expected.to_f64s().iter().fold(1.0, |abs_max: f64, value| abs_max.max(value.abs()));
    for (index, (a, b)) in actual.to_f64s().into_iter().zip(expected.to_f64s()).enumerate() {
        assert!((a - b).abs() <= 1e-4 * abs_max, "element {index} is {a}, not {b}: {}", context());
    }
}
