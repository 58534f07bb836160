//! Access to the tensor contents that determine shapes.
//!
//! In a staged import, a converter that needs an unknown run-time value records a pending query and
//! fails. The importer then ends the stage, obtains the result and calls the converter again.

use pulsenn_graph::{
    Builder, DType, Def, Dim, Error, ErrorKind, Graph, Node, Op, Result, Tensor, Type, Value,
};
use rustc_hash::FxHashMap;

use super::GraphContext;
use crate::{DynamicShapeOp, ShapeQuery};

/// Maximum number of `Concat`, `Reshape` and `Cast` nodes through which a shape tensor is traced.
const MAX_TRACE_DEPTH: usize = 8;

/// A query with its operands.
pub(super) struct QueryRequest {
    pub query: ShapeQuery,
    pub operands: Vec<Value>,
    /// The output types of a [`DynamicShapeOp`]. Empty for other queries.
    pub output_types: Vec<Type>,
}

/// The result of a `Sizes` or `Count` query.
#[derive(Clone)]
pub(super) struct ResolvedQuery {
    pub sizes: Vec<Dim>,
    /// The graph inputs that receive the outputs of a [`DynamicShapeOp`].
    pub outputs: Vec<Value>,
}

/// The outputs of a [`DynamicShapeOp`] in the graph.
pub(crate) struct DynamicOutputs {
    /// The number of selected items, which may be symbolic.
    pub count: Dim,
    pub values: Vec<Value>,
}

/// The queries of a staged import.
#[derive(Default)]
pub(super) struct QueryState {
    pub pending: Option<QueryRequest>,
    pub has_graph_break: bool,
    resolved: FxHashMap<(&'static str, Vec<Value>), ResolvedQuery>,
    /// Memoizes [`depends_on_input`](Self::depends_on_input), indexed by value.
    input_dependence: Vec<bool>,
}

impl QueryRequest {
    fn new(query: ShapeQuery, operand: Value) -> Self {
        Self { query, operands: vec![operand], output_types: Vec::new() }
    }

    fn cache_key(&self) -> (&'static str, Vec<Value>) {
        let name = if let ShapeQuery::Count(op) = self.query { op.name } else { "" };
        (name, self.operands.clone())
    }
}

impl QueryState {
    /// Whether `value` is computed from the contents of a graph input.
    pub fn depends_on_input(&mut self, graph: &Graph, value: Value) -> bool {
        let flags = &mut self.input_dependence;
        for new_value in graph.values_from(flags.len()) {
            flags.push(match *graph.def(new_value) {
                Def::Input(_) => true,
                Def::Constant(_) => false,
                Def::Node(index, _) => {
                    graph.nodes()[index].inputs.iter().any(|operand| flags[operand.index()])
                }
            });
        }
        flags[value.index()]
    }

    pub fn record_result(&mut self, request: &QueryRequest, result: ResolvedQuery) {
        self.resolved.insert(request.cache_key(), result);
    }
}

impl GraphContext {
    /// Returns the contents of `value`, which may take a query.
    pub fn resolve_tensor(&self, graph: &Graph, value: Value) -> Result<Tensor> {
        self.try_evaluate(graph, value)?
            .ok_or_else(|| self.defer_query(QueryRequest::new(ShapeQuery::Contents, value)))
    }

    /// Returns the elements of the integer tensor `value`. Data-dependent ones may be symbolic.
    pub fn resolve_dims(&self, builder: &Builder, value: Value) -> Result<Vec<Dim>> {
        self.trace_dims(builder, value, MAX_TRACE_DEPTH)
    }

    fn trace_dims(&self, builder: &Builder, value: Value, depth: usize) -> Result<Vec<Dim>> {
        if let Some(dims) = builder.symbolic_elements(value) {
            return Ok(dims);
        }
        if let Some(tensor) = self.try_evaluate(builder, value)? {
            return Ok(tensor.to_i64s().into_iter().map(Dim::from).collect());
        }
        // Querying the parts separately keeps static elements static, and gives a scalar that
        // several shapes use a single symbol.
        let preserves_elements = |node: &&Node| match node.op {
            Op::Reshape(_) | Op::Concat { axis: 0 } => true,
            Op::Cast(DType::I64) => builder.ty(node.inputs[0]).dtype == DType::I32,
            _ => false,
        };
        let Some(node) = builder.producer(value).filter(preserves_elements).filter(|_| depth > 0)
        else {
            return Ok(self.look_up_query(QueryRequest::new(ShapeQuery::Sizes, value))?.sizes);
        };
        let parts = node.inputs.iter().map(|&part| self.trace_dims(builder, part, depth - 1));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Applies `op` to `operands`: now if they are constant, and otherwise between two stages.
    /// `infer_types` maps the count to the output types.
    pub fn apply_dynamic_op(
        &self,
        builder: &mut Builder,
        op: DynamicShapeOp,
        operands: &[Value],
        infer_types: impl FnOnce(&Dim) -> Vec<Type>,
    ) -> Result<DynamicOutputs> {
        let constants = operands.iter().map(|&operand| self.try_evaluate(builder, operand));
        if let Some(tensors) = constants.collect::<Result<Option<Vec<_>>>>()? {
            let (count, outputs) = op.apply(&tensors)?;
            let values = outputs.into_iter().map(|tensor| builder.constant(tensor)).collect();
            return Ok(DynamicOutputs { count: count.into(), values });
        }
        let result = self.look_up_query(QueryRequest {
            query: ShapeQuery::Count(op),
            operands: operands.to_vec(),
            output_types: infer_types(&Dim::symbol(DynamicShapeOp::COUNT_SYMBOL)),
        })?;
        Ok(DynamicOutputs { count: result.sizes.iter().sum(), values: result.outputs })
    }

    /// Returns the contents of `value`, or `None` if a stage must compute them.
    fn try_evaluate(&self, graph: &Graph, value: Value) -> Result<Option<Tensor>> {
        let Some(mut state) = self.query_state() else {
            return self.evaluate_constant(graph, value).map(Some);
        };
        if state.depends_on_input(graph, value) {
            return Ok(self.get_evaluated(value));
        }
        match self.evaluate_constant(graph, value) {
            Err(error) if error.kind == ErrorKind::NeedsSizes && state.has_graph_break => Ok(None),
            result => result.map(Some),
        }
    }

    fn look_up_query(&self, request: QueryRequest) -> Result<ResolvedQuery> {
        let key = request.cache_key();
        let result = self.query_state().and_then(|state| state.resolved.get(&key).cloned());
        result.ok_or_else(|| self.defer_query(request))
    }

    /// Records `request` as pending, and returns the error that aborts the converter. The caller of
    /// the import sees that error only if the node exceeds the limit on queries.
    fn defer_query(&self, request: QueryRequest) -> Error {
        if let Some(mut state) = self.query_state() {
            state.pending = Some(request);
        }
        Error::unsupported("the output shape depends on too many computed values")
    }
}
