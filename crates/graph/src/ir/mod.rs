//! The intermediate representation: SSA graphs, and the symbolic types of their values.

mod dim;
mod graph;
mod types;

pub use dim::{Bindings, Dim, Sign};
pub(crate) use dim::{FloatOp, SymbolicFloat};
pub use graph::{Def, Graph, Guard, Node, Origin, Port, Relation, Value};
pub use types::{MAX_ELEMENTS, MAX_RANK, Type};
