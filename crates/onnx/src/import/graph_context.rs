//! Analysis state and constant evaluation for the graph or body that is being built.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;

use pulsenn_graph::{Def, Error, ErrorKind, Graph, Result, Tensor, Type, Value, reference};
use rustc_hash::FxHashMap;

use super::LoopCounter;
use super::data_dependent::QueryState;
use super::random_input::RandomState;

/// Maximum number of elements of a tensor that is computed during an import.
pub(super) const MAX_EVALUATED_ELEMENTS: usize = 1 << 26;

/// State that all nodes of the main graph, or of one control-flow body, share.
#[derive(Default)]
pub(crate) struct GraphContext {
    pub is_body: bool,
    /// `Some` in the body of a `Loop`.
    pub loop_counter: Option<LoopCounter>,
    /// Query results, and constants that a converter needed but the builder did not fold.
    evaluated: RefCell<FxHashMap<Value, Tensor>>,
    /// Memoizes [`is_configuration`](Self::is_configuration), indexed by value.
    configuration_flags: RefCell<Vec<bool>>,
    /// `Some` in the main graph of a staged import.
    query_state: Option<RefCell<QueryState>>,
    pub(super) random_state: RefCell<RandomState>,
}

impl GraphContext {
    /// `model_seed` seeds the random constants of nodes without a `seed` attribute.
    pub fn for_main_graph(is_staged: bool, model_seed: u64) -> Self {
        let mut context = Self { query_state: is_staged.then(RefCell::default), ..Self::default() };
        context.random_state.get_mut().model_seed = model_seed;
        context
    }

    pub fn for_body(loop_counter: Option<LoopCounter>) -> Self {
        Self { is_body: true, loop_counter, ..Self::default() }
    }

    pub(super) fn query_state(&self) -> Option<RefMut<'_, QueryState>> {
        self.query_state.as_ref().map(RefCell::borrow_mut)
    }

    pub(super) fn set_evaluated(&self, value: Value, contents: Tensor) {
        self.evaluated.borrow_mut().insert(value, contents);
    }

    pub(super) fn get_evaluated(&self, value: Value) -> Option<Tensor> {
        self.evaluated.borrow().get(&value).cloned()
    }

    /// Computes `value` with the reference evaluator. Fails with `NeedsInput` if it depends on a
    /// graph input.
    pub(super) fn evaluate_constant(&self, graph: &Graph, value: Value) -> Result<Tensor> {
        if let Some(tensor) = graph.as_constant(value) {
            return Ok(tensor.clone());
        }
        let mut evaluated = self.evaluated.borrow_mut();
        let ancestors = find_ancestors(graph, value, |value| evaluated.contains_key(&value));
        if let Some(&index) = ancestors.input_indices.first() {
            let name = &graph.inputs()[index].name;
            let message = format!("the output shape depends on the contents of input {name:?}");
            return Err(Error::new(ErrorKind::NeedsInput(index), message));
        }
        let find_tensor = |evaluated: &FxHashMap<Value, Tensor>, value: Value| {
            graph.as_constant(value).or_else(|| evaluated.get(&value)).cloned()
        };
        for node in ancestors.node_indices.into_iter().map(|index| &graph.nodes()[index]) {
            node.outputs.iter().try_for_each(|&value| ensure_evaluable(graph.ty(value)))?;
            let operands: Vec<_> =
                node.inputs.iter().flat_map(|&input| find_tensor(&evaluated, input)).collect();
            let results = reference::apply(&node.op, &Vec::from_iter(&operands))?;
            evaluated.extend(node.outputs.iter().copied().zip(results));
        }
        find_tensor(&evaluated, value).ok_or_else(|| Error::invalid("an operand has no value"))
    }

    /// Whether `value` depends only on sizes, constants and single-integer inputs, such as a
    /// sample rate. Such a value rarely changes between runs.
    pub fn is_configuration(&self, graph: &Graph, value: Value) -> bool {
        let mut flags = self.configuration_flags.borrow_mut();
        for new_value in graph.values_from(flags.len()) {
            let ty = graph.ty(new_value);
            let flag = match *graph.def(new_value) {
                Def::Input(_) => !ty.dtype.is_float() && ty.element_count().is(1),
                Def::Constant(_) => true,
                Def::Node(index, _) => {
                    graph.nodes()[index].inputs.iter().all(|operand| flags[operand.index()])
                }
            };
            flags.push(flag);
        }
        flags[value.index()]
    }
}

/// Rejects a tensor that is too large to compute during an import.
fn ensure_evaluable(ty: &Type) -> Result<()> {
    if ty.element_count().size().is_some_and(|count| count > MAX_EVALUATED_ELEMENTS) {
        return Err(Error::unsupported(format!(
            "{ty} exceeds the limit of {MAX_EVALUATED_ELEMENTS} elements for a tensor that a shape \
             depends on"
        )));
    }
    Ok(())
}

/// The nodes and graph inputs that a value is computed from.
#[derive(Default)]
struct Ancestors {
    node_indices: BTreeSet<usize>,
    input_indices: BTreeSet<usize>,
}

/// Traverses `graph` backwards from `value`, and stops at node outputs for which `is_evaluated`.
fn find_ancestors(graph: &Graph, value: Value, is_evaluated: impl Fn(Value) -> bool) -> Ancestors {
    let (mut ancestors, mut pending) = (Ancestors::default(), vec![value]);
    while let Some(value) = pending.pop() {
        match *graph.def(value) {
            Def::Input(index) => drop(ancestors.input_indices.insert(index)),
            Def::Node(index, _) if !is_evaluated(value) && ancestors.node_indices.insert(index) => {
                pending.extend(&graph.nodes()[index].inputs);
            }
            _ => {}
        }
    }
    ancestors
}
