//! ONNX models for the importer's tests and the fuzzer.

mod mutation;
mod notation;

pub use mutation::mutate_model;
pub use notation::{Case, list_operators};
