//! Runs an ONNX model whole or as a stream, with the same result.
//!
//! ```
//! # fn main() -> Result<(), pulsenn::Error> {
//! # std::env::set_current_dir("../..").unwrap();
//! let model = pulsenn::Model::load("examples/denoise/model.onnx")?;
//! let mut stream = model.stream().axis("noisy", 1).build()?;
//! let chunk = pulsenn::Tensor::new(&[1, 512], &[0.0f32; 512])?;
//! let ready = stream.push(&[chunk.view()])?;
//! # Ok(()) }
//! ```

#![forbid(unsafe_code)]

// The tests share a file with those of the public interface.
#[cfg(test)]
extern crate self as pulsenn;

mod atomic_file;
mod attention;
pub mod check;
mod chunked;
pub mod compress;
mod device;
mod dynamic_shapes;
mod error;
pub mod frames;
mod model;
mod nested;
mod offline;
mod options;
mod port;
mod profile;
mod specialize;
mod stream;
pub mod survey;

#[doc(hidden)]
pub use atomic_file::AtomicFile;
pub use attention::{Attended, Attention, AttentionInputs, AttentionOptions};
#[doc(hidden)]
pub use device::Compiler;
pub use device::Device;
pub use error::{Error, Result};
pub use model::Model;
pub use options::{Options, external_files};
pub use port::{Port, Size};
pub use profile::StepTime;
pub use pulsenn_cpu::Precision;
#[doc(hidden)]
pub use pulsenn_cpu::Resampler;
pub use pulsenn_graph::{DType, Element, Tensor, TensorView};
pub use pulsenn_onnx::{Form, Nested};
pub use stream::{Batch, Filter, Ready, Stft, Stream, StreamBuilder, StreamOutput, Window};
