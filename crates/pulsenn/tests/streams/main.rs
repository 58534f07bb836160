//! Streams through the public interface, on small ONNX files.

mod derived;
mod docs;
mod float_lengths;
mod refusals;
mod stateful;
mod waveforms;

use pulsenn::{Ready, Tensor};

fn make_tensor(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values).unwrap()
}

/// The elements of one output.
fn get_values(ready: pulsenn::Result<Ready<'_>>, output: usize) -> Vec<f32> {
    ready.unwrap().get(output).unwrap().as_slice().unwrap().to_vec()
}

#[track_caller]
fn assert_error_contains<T: std::fmt::Debug>(
    result: pulsenn::Result<T>,
    fragments: &[&str],
) -> pulsenn::Error {
    let error = result.unwrap_err();
    assert!(fragments.iter().all(|fragment| error.to_string().contains(fragment)), "{error}");
    error
}
