//! Test support that several crates share: random graphs, assertions, ONNX model builders and a
//! guard-page allocator. It is a dev-dependency only.

#![allow(missing_docs)]

#[cfg(feature = "graph")]
mod assertions;
#[cfg(unix)]
mod guard_allocator;
#[cfg(feature = "model")]
mod model_builder;
#[cfg(feature = "onnx")]
pub mod onnx;
#[cfg(feature = "graph")]
pub mod random_graph;
#[cfg(feature = "stream")]
pub mod random_stream;

#[cfg(feature = "graph")]
pub use assertions::assert_close;
#[cfg(unix)]
pub use guard_allocator::GuardAllocator;
#[cfg(feature = "model")]
pub use model_builder::ModelBuilder;
