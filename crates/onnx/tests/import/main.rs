//! Importer tests. Each model is written in the notation of `pulsenn_testing::onnx`, imported, and
//! run by the reference evaluator.

mod control_flow;
mod errors;
mod file_changes;
mod files;
mod float_lengths;
mod operators;
mod phase;
mod symbolic_dims;
