//! Staged import: a graph break wherever a shape depends on a value computed at run time.
//!
//! Each stage but the last ends in a [`ShapeQuery`]. The following stages are valid for every run
//! with the same [`QueryResult`]. A result may be symbolic, so that one import serves all sizes.

use pulsenn_graph::{Dim, Graph, Origin, Result, Tensor, Value};

use crate::{Nested, RandomInput};

/// Prefix of the symbols that stand for run-time values. No exporter uses it in a dim name.
const DATA_SYMBOL_PREFIX: char = '\0';

/// The subgraph between two graph breaks.
///
/// Each [`Value`] in its lists identifies a tensor that a run keeps live from this stage on. It
/// identifies the same tensor in all stages that follow from the same query results.
pub struct Stage {
    /// The model's inputs in the first stage, and otherwise the outputs of the preceding
    /// [`DynamicShapeOp`], if any.
    pub external_inputs: Vec<Value>,
    /// Random tensors to generate before `graph` runs.
    pub random_inputs: Vec<(Value, RandomInput)>,
    /// The tensor for each input of `graph`.
    pub graph_inputs: Vec<Value>,
    /// The nodes to run, and the guards added since the previous stage.
    pub graph: Graph,
    /// The tensor that each output of `graph` defines.
    pub graph_outputs: Vec<Value>,
    /// The operands of the query, or the tensors of the model's outputs.
    pub results: Vec<Value>,
    /// How `results` are used.
    pub end: StageEnd,
}

/// How a [`Stage`] ends.
#[derive(Clone, Debug)]
pub enum StageEnd {
    /// The query that the importer needs resolved to continue, and the node that issued it.
    Query(ShapeQuery, Origin),
    /// The end of the model, with the nesting of the results in each model output.
    Outputs(Vec<Nested<()>>),
}

/// A request for the run-time value of a [`Stage`]'s results.
#[derive(Clone, Copy, Debug)]
pub enum ShapeQuery {
    /// The only result, as [`QueryResult::Contents`].
    Contents,
    /// The elements of the only result, as [`QueryResult::Sizes`].
    Sizes,
    /// The output count of an operator applied to the results, as [`QueryResult::Sizes`].
    Count(DynamicShapeOp),
}

/// The run-time value that a [`ShapeQuery`] requested.
#[derive(Clone, Debug, PartialEq)]
pub enum QueryResult {
    /// A constant tensor.
    Contents(Tensor),
    /// Integers. A positive one may be replaced by a symbol from [`QueryResult::symbol`].
    Sizes(Vec<Dim>),
}

impl QueryResult {
    /// The symbol for element `element_index` of the result that precedes stage `stage_index`.
    pub fn symbol(stage_index: usize, element_index: usize) -> Dim {
        Dim::symbol(&format!("{DATA_SYMBOL_PREFIX}{stage_index}.{element_index}"))
    }
}

/// Whether `dim` depends on a query result. Unlike an input size, it cannot be assumed to be large.
pub(crate) fn is_data_dependent(dim: &Dim) -> bool {
    dim.symbols().iter().any(|name| name.starts_with(DATA_SYMBOL_PREFIX))
}

/// The number of items that a [`DynamicShapeOp`] selected, and its output tensors.
pub type DynamicShapeOutput = (usize, Vec<Tensor>);

/// An operator whose output shapes depend on one count computed from its input data, such as
/// `NonZero`. It runs between two stages.
#[derive(Clone, Copy, Debug)]
pub struct DynamicShapeOp {
    /// Identifies `function`.
    pub(crate) name: &'static str,
    pub(crate) function: fn(&[Tensor]) -> Result<DynamicShapeOutput>,
}

impl DynamicShapeOp {
    /// The placeholder for the count in the output types.
    pub(crate) const COUNT_SYMBOL: &str = "\0count";

    /// Runs the operator on `operands`.
    pub fn apply(&self, operands: &[Tensor]) -> Result<DynamicShapeOutput> {
        (self.function)(operands)
    }
}

/// Resolves the queries of a staged import.
///
/// It is called once for each stage, with the stage's index and a function that builds the stage,
/// which it can skip for a cached stage. It returns the query's result, or `None` for the last stage.
pub type QueryResolver<'a> =
    dyn FnMut(usize, &dyn Fn() -> Result<Stage>) -> Result<Option<QueryResult>> + 'a;
