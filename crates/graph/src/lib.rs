//! Tensors, symbolic dims, operators and graphs, with their passes and reference evaluation.
//!
//! Only a [`Builder`] creates a [`Graph`]. It infers every type and folds constants. A pass copies
//! one graph into a new builder.

#![forbid(unsafe_code)]

mod builder;
mod compact_sort;
mod error;
mod ir;
pub mod op;
pub mod passes;
pub mod reference;
pub mod sync;
mod tensor;

pub use builder::Builder;
pub use compact_sort::CompactSort;
pub use error::{Error, ErrorDetails, ErrorKind, Result};
pub use ir::{
    Bindings, Def, Dim, Graph, Guard, MAX_ELEMENTS, MAX_RANK, Node, Origin, Port, Relation, Sign,
    Type, Value,
};
pub use op::Op;
pub use tensor::{
    BufferPool, DType, Element, QuantParam, Storage, Tensor, TensorView, Weight, WeightFile,
    ensure_memory, row_major_strides,
};
