//! Lowers graph nodes to the dispatch IR.
//!
//! A value stays an expression until several kernels read it or it exceeds a size limit. A GEMM, a
//! reduction or attention stays pending, so that the operators after it become its epilogue.

mod attention;
mod attention_api;
mod attention_int8;
mod fourier;
mod gemm;
mod gemm_tiling;
mod grid_sample;
mod indexing;
mod materialize;
mod nodes;
mod ports;
mod prepare;
mod reduce;
mod rnn;
mod uses;

use pulsenn_graph::{DType, Def, Graph, Origin, Result, Value};
use rustc_hash::FxHashMap;

pub use self::attention_api::AttentionCall;
pub(crate) use self::gemm_tiling::list_gemm_tiles;
pub(crate) use self::prepare::prepare_graph;
use crate::ir::{Buffer, Dispatch, Expression, Module};
use crate::{Capabilities, Compiler, HostCompiler};

struct Lowering<'a> {
    compiler: &'a Compiler,
    capabilities: Capabilities,
    graph: &'a Graph,
    /// By value index.
    values: Vec<Option<Expression>>,
    /// Dispatches that are not emitted yet, by the buffer of their result.
    pending: FxHashMap<Buffer, PendingDispatch>,
    /// The node that is being lowered.
    origin: Origin,
    module: Module,
}

#[derive(Clone)]
struct PendingDispatch {
    dispatch: Dispatch,
    /// The dtype of its accumulator.
    dtype: DType,
    origin: Origin,
}

/// Lowers `graph`, which [`prepare_graph`] returned. The parameters are those of
/// [`Compiler::compile`].
pub(crate) fn lower_graph(
    compiler: &Compiler,
    graph: &Graph,
    states: &[(usize, usize)],
    host_compiler: HostCompiler<'_>,
) -> Result<Module> {
    let mut lowering = Lowering::new(compiler, graph, states)?;
    let mut is_output = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|port| is_output[port.value.index()] = true);
    let is_shared = uses::find_shared_values(graph);
    let feeds_only_gemms = uses::find_gemm_operands(graph);
    let stores_fp16 =
        compiler.allows_fp16 && compiler.capabilities.cooperative_matrix_size.is_some();
    for node in graph.nodes() {
        lowering.origin = node.origin.clone();
        let results = match lowering.lower_node(node) {
            Some(results) => results,
            None => lowering
                .lower_host_call(node, host_compiler)
                .map_err(|error| error.with_origin(&node.origin))?,
        };
        for (value, mut result) in node.outputs.iter().zip(results) {
            // A GEMM would round it on load. Rounding it on store halves the memory traffic.
            if stores_fp16
                && feeds_only_gemms[value.index()]
                && result.dtype() == DType::F32
                && lowering.reads_pending(&result)
            {
                result = result.cast(DType::F16).cast(DType::F32);
            }
            if is_output[value.index()] && result.element_count() > 0 {
                let buffer = lowering.materialize_row_major(&result);
                result = Expression::load(buffer, result.dtype(), &result.shape);
            } else if is_shared[value.index()] {
                result = lowering.materialize_unless_cheap(&result);
            }
            lowering.values[value.index()] = Some(result);
        }
    }
    lowering.lower_outputs(states);
    Ok(lowering.module)
}

impl<'a> Lowering<'a> {
    fn new(compiler: &'a Compiler, graph: &'a Graph, states: &[(usize, usize)]) -> Result<Self> {
        let mut lowering = Lowering {
            compiler,
            capabilities: compiler.capabilities,
            graph,
            values: vec![None; graph.value_count()],
            pending: FxHashMap::default(),
            origin: Origin::default(),
            module: Module::default(),
        };
        lowering.lower_inputs(states)?;
        Ok(lowering)
    }

    fn get_shape(&self, value: Value) -> Vec<usize> {
        self.graph.ty(value).static_shape().unwrap_or_default()
    }

    fn get_expression(&mut self, value: Value) -> Expression {
        let lower_constant = || match self.graph.def(value) {
            Def::Constant(tensor) => Expression::from_tensor(tensor),
            _ => unreachable!("nodes are lowered in topological order"),
        };
        self.values[value.index()].get_or_insert_with(lower_constant).clone()
    }
}
