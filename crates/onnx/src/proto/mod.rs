//! The ONNX protobuf schema, as typed messages for the importer and as a lossless field tree for
//! editing.

mod schema;
pub(crate) mod wire;

pub use schema::*;

/// The deepest nesting of messages that `prost` decodes.
pub(crate) const MAX_DEPTH: usize = 100;
