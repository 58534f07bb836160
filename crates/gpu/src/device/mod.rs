//! Everything that calls wgpu: the adapter, its caches, device memory and the executor.

mod adapter;
mod arena;
mod capabilities;
mod executor;
mod pipeline_cache;
mod profiler;
mod program;
mod states;
mod transfer;
mod weight_cache;

use pulsenn_graph::{Error, ErrorKind};

pub use self::adapter::Gpu;
pub use self::arena::Arena;
pub use self::capabilities::Capabilities;
pub use self::pipeline_cache::{CacheSizes, ShaderSource};
pub(crate) use self::program::{
    BufferSlice, CompiledDispatch, CompiledHostCall, DeviceBuffer, Readback, Segment,
};
pub use self::program::{Program, StepInfo};
pub(crate) use self::weight_cache::WeightCache;

pub(crate) fn device_error(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Device, message)
}
