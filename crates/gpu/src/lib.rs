//! The GPU back end, on wgpu: Vulkan, Metal and DirectX 12.
//!
//! A [`Compiler`] lowers a graph to a list of dispatches, which are plain data (`ir`). `codegen`
//! generates a shader for each, `link` assigns device memory, and a [`Program`] runs them (`device`).

mod codegen;
mod compiler;
mod device;
mod ir;
mod link;
mod lower;
mod self_test;

pub use compiler::{Compiler, HostCompiler, HostFunction};
pub use device::{Arena, CacheSizes, Capabilities, Gpu, Program, ShaderSource, StepInfo};
pub use lower::AttentionCall;
pub use self_test::{KernelReport, benchmark_kernels};
