//! Converts a graph over a time axis to step graphs with explicit state, and runs them.
//!
//! 1. `analysis` finds each value's time axis and each node's receptive field, or refuses the graph.
//! 2. `schedule` relates the input lengths to one tick count, and computes in integers how many
//!    frames of each value exist at any tick.
//! 3. `step` builds the ordinary graph that advances a stream from one tick to another. It computes
//!    exactly the frames in between, so there are no warm-up frames to mask or drop.
//! 4. `run` buffers the input, and selects and runs steps on any [`Backend`], for one stream or for
//!    a batch.
//!
//! `transform` adds a batch axis to a step, and gives a stateful model a static KV cache.

#![forbid(unsafe_code)]

mod analysis;
mod error;
mod kv_cache;
mod lru_cache;
mod run;
mod schedule;
mod step;
mod transform;

pub use error::{Error, Result};
pub use kv_cache::KvCacheLayout;
pub use lru_cache::LruCache;
pub use run::{
    Backend, BatchMembers, BatchScheduler, CompiledStep, FrameQueue, Limits, Plan, Program, Runner,
    StagedStep,
};
pub use schedule::timing::Timing;
pub use transform::static_kv_cache::StaticCacheGraph;
