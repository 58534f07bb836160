//! Splits the graph that is being built into stages, with a graph break at each query.

use std::collections::BTreeSet;

use pulsenn_graph::{Bindings, Builder, Def, Error, Graph, Guard, Op, Result, Value};
use rustc_hash::{FxHashMap, FxHashSet};

use super::data_dependent::{QueryRequest, ResolvedQuery};
use super::{Importer, OnnxValue, promote_fp16};
use crate::load::{Attribute, Model, Node, Slot, Subgraph};
use crate::{DynamicShapeOp, QueryResolver, QueryResult, ShapeQuery, Stage, StageEnd};

/// Maximum number of queries for one node. An operand issues one, or one for each concatenated part.
const MAX_QUERIES_PER_NODE: usize = 256;

/// Liveness and progress of a staged import.
pub(super) struct Partitioner<'a> {
    model: &'a Model,
    resolver: &'a mut QueryResolver<'a>,
    stage_count: usize,
    /// The number of the graph's guards that earlier stages check.
    checked_guard_count: usize,
    /// Values that are available as tensors after the stages so far.
    materialized: FxHashSet<Value>,
    /// The `external_inputs` of the next stage.
    external_inputs: Vec<Value>,
    /// The number of remaining uses of each slot.
    pending_use_counts: Vec<usize>,
    /// Values that are used later, but that no slot refers to.
    extra_live_values: Vec<Value>,
}

impl<'a> Partitioner<'a> {
    /// `graph` must already have the model's inputs.
    pub fn new(model: &'a Model, resolver: &'a mut QueryResolver<'a>, graph: &Graph) -> Self {
        Self {
            model,
            resolver,
            stage_count: 0,
            checked_guard_count: 0,
            materialized: FxHashSet::default(),
            external_inputs: graph.inputs().iter().map(|port| port.value).collect(),
            pending_use_counts: vec![0; model.slots],
            extra_live_values: Vec::new(),
        }
    }
}

/// The input slots of `node`, and the slots that its bodies capture.
pub(super) fn list_used_slots(node: &Node) -> impl Iterator<Item = &Slot> {
    let captures = node.attributes.iter().flat_map(|(_, attribute)| match attribute {
        Attribute::Graph(body) => &body.captures[..],
        _ => &[],
    });
    node.inputs.iter().flatten().chain(captures)
}

impl<'a> Importer<'a> {
    /// `None` in a single-graph import and inside a control-flow body, which is never partitioned.
    fn active_partitioner(&mut self) -> Option<&mut Partitioner<'a>> {
        self.partitioner.as_mut().filter(|_| !self.context.is_body)
    }

    /// Counts the slot uses in `graph`, and clears the values left by an earlier iteration of it.
    pub(super) fn add_pending_uses(&mut self, graph: &Subgraph) {
        let Some(partitioner) = self.active_partitioner() else { return };
        let slots = graph.nodes.iter().flat_map(list_used_slots).chain(&graph.outputs);
        slots.for_each(|&slot| partitioner.pending_use_counts[slot] += 1);
        for &slot in graph.nodes.iter().flat_map(|node| &node.outputs).flatten() {
            self.values[slot] = OnnxValue::Absent;
        }
    }

    pub(super) fn release_uses<'s>(&mut self, slots: impl IntoIterator<Item = &'s Slot>) {
        if let Some(partitioner) = self.active_partitioner() {
            slots.into_iter().for_each(|&slot| partitioner.pending_use_counts[slot] -= 1);
        }
    }

    /// Makes the next stage output `values`, which are used later but are not stored in a slot.
    pub fn keep_alive(&mut self, values: &[OnnxValue]) {
        if let Some(partitioner) = self.active_partitioner() {
            partitioner.extra_live_values.extend(values.iter().flat_map(OnnxValue::graph_values));
        }
    }

    /// Calls `attempt` until it leaves no pending query. Each query ends a stage.
    pub fn retry_with_queries<T>(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut result = attempt(self);
        for _ in 0..MAX_QUERIES_PER_NODE {
            let Some(request) = self.take_pending_query() else { return result };
            self.resolve_query(request)?;
            result = attempt(self);
        }
        self.take_pending_query();
        result
    }

    fn take_pending_query(&self) -> Option<QueryRequest> {
        self.context.query_state()?.pending.take()
    }

    fn resolve_query(&mut self, request: QueryRequest) -> Result<()> {
        let end = StageEnd::Query(request.query, self.builder.origin().clone());
        let sizes = match (request.query, self.end_stage(&request.operands, end)?) {
            (ShapeQuery::Contents, Some(QueryResult::Contents(tensor))) => {
                self.context.set_evaluated(request.operands[0], tensor);
                return Ok(());
            }
            (ShapeQuery::Sizes | ShapeQuery::Count(_), Some(QueryResult::Sizes(sizes))) => sizes,
            _ => return Err(Error::invalid("the query result does not match the kind of query")),
        };
        let mut bindings = Bindings::new();
        bindings.extend(
            sizes.first().map(|count| (DynamicShapeOp::COUNT_SYMBOL.into(), count.clone())),
        );
        let types = request.output_types.iter();
        let outputs: Vec<_> = types.map(|ty| self.builder.input("", ty.bind(&bindings))).collect();
        if let (Some(partitioner), Some(mut state)) =
            (&mut self.partitioner, self.context.query_state())
        {
            partitioner.external_inputs.clone_from(&outputs);
            state.record_result(&request, ResolvedQuery { sizes, outputs });
        }
        Ok(())
    }

    /// Ends the current stage, which computes `results` and all live values, and returns the
    /// resolver's result. Does nothing in a single-graph import.
    pub(super) fn end_stage(
        &mut self,
        results: &[Value],
        end: StageEnd,
    ) -> Result<Option<QueryResult>> {
        let (Some(partitioner), Some(mut state)) =
            (&mut self.partitioner, self.context.query_state())
        else {
            return Ok(None);
        };
        let graph: &Graph = &self.builder;
        let external_inputs = std::mem::take(&mut partitioner.external_inputs);
        let random_inputs = self.context.take_random_inputs();
        let materialized = &mut partitioner.materialized;
        materialized.extend(&external_inputs);
        materialized.extend(random_inputs.iter().map(|(value, _)| value));

        let mut outputs = BTreeSet::new();
        outputs.extend(results.iter().copied());
        let slots = self.values.iter().zip(&partitioner.pending_use_counts);
        let live_slots = slots.filter(|(_, use_count)| **use_count > 0);
        let live_values = live_slots.flat_map(|(value, _)| value.graph_values()).copied();
        let live_values = live_values.chain(partitioner.extra_live_values.drain(..));
        for mut value in live_values.filter(|_| matches!(end, StageEnd::Query(..))) {
            // A view is free in the stage that reads it, but would be a copy as an output here.
            while let Some(node) = graph.producer(value).filter(|node| is_view(&node.op))
                && !materialized.contains(&value)
            {
                value = node.inputs[0];
            }
            // Each stage recomputes weights and sizes, so that they remain constants.
            outputs.extend(state.depends_on_input(graph, value).then_some(value));
        }
        let outputs: Vec<_> =
            outputs.into_iter().filter(|value| !materialized.contains(value)).collect();

        let build_stage = || {
            let guards = &graph.guards()[partitioner.checked_guard_count..];
            let (graph_inputs, subgraph) = extract_subgraph(graph, materialized, &outputs, guards)?;
            let subgraph = promote_fp16(subgraph)?;
            partitioner.model.files.iter().try_for_each(|file| file.check())?;
            Ok(Stage {
                external_inputs: external_inputs.clone(),
                random_inputs: random_inputs.clone(),
                graph_inputs,
                graph: subgraph,
                graph_outputs: outputs.clone(),
                results: results.to_vec(),
                end: end.clone(),
            })
        };
        let result = (partitioner.resolver)(partitioner.stage_count, &build_stage)?;
        materialized
            .extend(outputs.into_iter().filter(|&value| state.depends_on_input(graph, value)));
        partitioner.stage_count += 1;
        partitioner.checked_guard_count = graph.guards().len();
        state.has_graph_break = true;
        Ok(result)
    }
}

fn is_view(op: &Op) -> bool {
    use Op::*;
    matches!(op, Reshape(_) | Transpose(_) | Expand(_) | Pad { .. } | Unfold { .. })
}

/// Copies the part of `graph` that computes `outputs` from `materialized` values, with `guards`.
/// Returns the values of `graph` that became its inputs, and the copy.
fn extract_subgraph(
    graph: &Graph,
    materialized: &FxHashSet<Value>,
    outputs: &[Value],
    guards: &[Guard],
) -> Result<(Vec<Value>, Graph)> {
    let (mut builder, mut value_map) = (Builder::new(), FxHashMap::default());
    let (mut inputs, mut node_indices) = (Vec::new(), BTreeSet::new());
    let mut pending = outputs.to_vec();
    while let Some(value) = pending.pop() {
        match graph.def(value) {
            _ if value_map.contains_key(&value) => {}
            Def::Constant(tensor) => {
                value_map.insert(value, builder.constant(tensor.clone()));
            }
            Def::Node(index, _) if !materialized.contains(&value) => {
                if node_indices.insert(*index) {
                    pending.extend(&graph.nodes()[*index].inputs);
                }
            }
            _ => {
                value_map.insert(value, builder.input("", graph.ty(value).clone()));
                inputs.push(value);
            }
        }
    }
    for guard in guards {
        builder.set_origin(guard.origin.clone());
        builder.assume(guard.dim.clone(), guard.relation)?;
    }
    for node in node_indices.into_iter().map(|index| &graph.nodes()[index]) {
        builder.set_origin(node.origin.clone());
        let operands: Vec<_> = node.inputs.iter().map(|value| value_map[value]).collect();
        let results = builder.add_many(node.op.clone(), &operands)?;
        value_map.extend(node.outputs.iter().copied().zip(results));
    }
    outputs.iter().for_each(|value| builder.output("", value_map[value]));
    Ok((inputs, builder.finish()))
}
