//! The CPU back end: it chooses layouts and kernels for a graph, and runs them over one arena.
//!
//! A [`Compiler`] prepares a graph, lowers each node to steps over named buffers, and links the
//! steps into a [`Program`] once the buffers have offsets.

mod attention_api;
mod compiler;
mod denormals;
mod element_storage;
mod exec;
mod fork;
mod link;
mod lower;
mod precision;
mod prepare;
mod singularities;
mod weight_cache;

pub use attention_api::AttentionCall;
pub use compiler::Compiler;
pub use exec::Arena;
pub use exec::program::{Program, StepInfo};
pub use precision::Precision;
pub use pulsenn_kernels::{Isa, Resampler, plan_real_ffts};
