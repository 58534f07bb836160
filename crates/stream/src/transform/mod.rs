//! Graph-to-graph transforms for streams.

pub(crate) mod batch_axis;
pub(crate) mod static_kv_cache;
