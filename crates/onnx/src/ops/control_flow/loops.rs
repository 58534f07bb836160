//! The `Loop` operator.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, DType, Dim, Error, Graph, Op, Relation, Result, Value, ensure};

use super::unroll::{
    MAX_TRIP_COUNT, MAX_UNROLLED_ITERATIONS, ScanOutputs, build_empty_scan_outputs,
    prevents_unrolling,
};
use super::{get_static_condition, resolve_condition, to_tensors};
use crate::import::stage::is_data_dependent;
use crate::import::{Importer, NodeContext, OnnxValue, require_known};
use crate::load::Subgraph;
use crate::ops::generator::{clamp_to_non_negative, dim_to_scalar};
use crate::ops::subgraph::{BodyBuilder, InputKind};

/// The operands of a `Loop` node, other than its trip count.
struct Loop<'a> {
    graph: &'a Subgraph,
    /// Without this input, the condition that the body returns is ignored.
    initial_condition: Option<Value>,
    initial_states: &'a [OnnxValue],
}

pub(super) fn convert_loop(
    importer: &mut Importer,
    node: &NodeContext<'_>,
) -> Result<Vec<OnnxValue>> {
    let graph = node.required_attr("body", NodeContext::graph_attr)?;
    let initial_states = node.inputs.get(2..).unwrap_or_default();
    ensure!(graph.outputs.len() > initial_states.len(), "the body does not return every state");
    let builder = &mut importer.builder;
    let trip_count = node.has_input(0).then(|| node.dim_input(builder, 0)).transpose()?;
    let trip_count = trip_count.map(|count| clamp_to_non_negative(builder, count)).transpose()?;
    if let Some(count) = trip_count.as_ref().filter(|count| is_data_dependent(count)) {
        // A larger count breaks this guard, and is then checked against the limits as a constant.
        builder.assume(-count + MAX_UNROLLED_ITERATIONS, Relation::NonNegative)?;
    }
    let initial_condition = node.optional_input(1)?;
    let operands = Loop { graph, initial_condition, initial_states };
    let is_at_most = |count: &Dim, limit: i64| count.known().is_none_or(|count| count <= limit);
    if let Some(count) = trip_count.as_ref().filter(|count| is_at_most(count, MAX_TRIP_COUNT)) {
        let is_entered = match initial_condition {
            Some(condition) => get_static_condition(builder, condition)? == Some(true),
            None => true,
        };
        if is_entered {
            match operands.build_scan(importer, count, None) {
                Err(error) if !prevents_unrolling(&error, count) => {}
                result => return result,
            }
        }
        if initial_condition.is_some()
            && is_at_most(count, MAX_UNROLLED_ITERATIONS)
            && let Ok(outputs) = operands.build_scan(importer, count, initial_condition)
        {
            return Ok(outputs);
        }
    }
    operands.unroll_iterations(importer, trip_count.as_ref().map(require_known).transpose()?)
}

impl Loop<'_> {
    /// Converts the loop to a `Scan` primitive of `trip_count` iterations.
    ///
    /// With a `predicate`, the condition is an extra state with that initial value, and the other
    /// states are frozen once it is false. Without one, the body must always continue.
    fn build_scan(
        &self,
        importer: &mut Importer,
        trip_count: &Dim,
        predicate: Option<Value>,
    ) -> Result<Vec<OnnxValue>> {
        let outer = &mut importer.builder;
        let mut body = BodyBuilder::new(outer);
        let mut states = Vec::new();
        for (state_index, initial) in self.initial_states.iter().enumerate() {
            states.push(match initial {
                OnnxValue::Sequence(_) => {
                    OnnxValue::LoopSequence { state_index, appended: Vec::new() }
                }
                _ => {
                    OnnxValue::Tensor(body.add_input(outer, initial.to_tensor()?, InputKind::State))
                }
            });
        }
        let is_running = match predicate {
            Some(predicate) => body.add_input(outer, predicate, InputKind::State),
            None => body.builder.scalar(DType::Bool, 1.0),
        };
        let counter = body.add_loop_counter(outer, trip_count)?;
        let inputs = [&[counter, is_running].map(OnnxValue::Tensor), &states[..]].concat();
        body.capture_slots(importer, &self.graph.captures)?;
        let outputs = body.import_subgraph(importer, self.graph, inputs)?;

        let builder = &mut body.builder;
        let (mut next_states, mut slices) = (Vec::new(), Vec::new());
        for (index, pair) in states.iter().zip(&outputs[1..]).enumerate() {
            match pair {
                (&OnnxValue::Tensor(current), &OnnxValue::Tensor(next)) if predicate.is_some() => {
                    ensure!(builder.ty(current) == builder.ty(next), "a state changes its type");
                    let is_running = builder.reshape(is_running, [0; 0])?;
                    next_states.push(builder.select(is_running, next, current)?);
                }
                (OnnxValue::Tensor(_), &OnnxValue::Tensor(next)) => next_states.push(next),
                (
                    OnnxValue::LoopSequence { .. },
                    OnnxValue::LoopSequence { state_index, appended },
                ) if *state_index == index => slices.push(builder.stack(appended, 0)?),
                _ => return Err(Error::unsupported("a state is replaced by another sequence")),
            }
        }
        slices.extend(to_tensors(&outputs[1 + states.len()..])?);
        let condition = outputs[0].to_tensor()?;
        if predicate.is_some() {
            // Iterations after the exit still run, so they must not fail or produce scan outputs.
            ensure!(slices.is_empty() && !can_fail(builder), "the trip count depends on data");
            let condition = builder.reshape(condition, builder.shape(is_running).to_vec())?;
            next_states.push(builder.binary(Binary::And, is_running, condition)?);
        } else if self.initial_condition.is_some() {
            let always_continues = get_static_condition(builder, condition)? == Some(true);
            ensure!(always_continues, "the loop may exit early");
        }

        body.hoist_random_inputs(importer, Some(trip_count))?;
        let (builder, state_count) = (&mut importer.builder, next_states.len());
        let outputs = [next_states, slices].concat();
        let mut final_states = body.into_scan(builder, &outputs, trip_count.clone())?;
        let mut scan_outputs = final_states.split_off(state_count).into_iter();
        let mut final_states = final_states.into_iter();
        let mut results = Vec::new();
        for initial in self.initial_states {
            results.extend(match initial {
                OnnxValue::Sequence(prefix) => scan_outputs
                    .next()
                    .map(|appended| extend_sequence(builder, prefix, appended))
                    .transpose()?,
                _ => final_states.next().map(OnnxValue::Tensor),
            });
        }
        Ok(results.into_iter().chain(scan_outputs.map(OnnxValue::Tensor)).collect())
    }

    /// Inlines the body until the condition is false, at most `trip_count` times.
    fn unroll_iterations(
        &self,
        importer: &mut Importer,
        trip_count: Option<i64>,
    ) -> Result<Vec<OnnxValue>> {
        let mut states = self.initial_states.to_vec();
        let mut condition =
            self.initial_condition.unwrap_or_else(|| importer.builder.scalar(DType::Bool, 1.0));
        let scan_output_count = self.graph.outputs.len() - 1 - states.len();
        let mut scan_outputs = ScanOutputs::new(scan_output_count);
        for index in 0..trip_count.unwrap_or(i64::MAX) {
            if self.initial_condition.is_some() && !resolve_condition(importer, condition)? {
                break;
            }
            let counter = dim_to_scalar(&mut importer.builder, index, DType::I64)?;
            let inputs = [&[counter, condition].map(OnnxValue::Tensor), &states[..]].concat();
            states = importer.with_iteration(index as usize, |importer| {
                importer.import_subgraph(self.graph, inputs)
            })?;
            importer.keep_alive(&states);
            scan_outputs.collect_iteration(&mut states)?;
            condition = states.remove(0).to_tensor()?;
        }
        let scan_outputs = if scan_outputs.iteration_count > 0 {
            scan_outputs.stack_slices(&mut importer.builder)?
        } else {
            let outer = &mut importer.builder;
            let mut body = BodyBuilder::new(outer);
            let counter = body.add_loop_counter(outer, &0.into())?;
            let condition = body.add_input(outer, condition, InputKind::State);
            let mut inputs = [counter, condition].map(OnnxValue::Tensor).to_vec();
            for state in &states {
                inputs.push(body.capture_value(outer, state)?);
            }
            build_empty_scan_outputs(importer, self.graph, body, inputs, scan_output_count)?
        };
        Ok(states.into_iter().chain(scan_outputs.into_iter().map(OnnxValue::Tensor)).collect())
    }
}

/// Whether running `graph` can fail on some data, by an invalid index or an integer division by 0.
fn can_fail(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| match node.op {
        Op::Gather { .. } | Op::GatherElements { .. } | Op::Scatter { .. } => true,
        Op::Binary(Binary::Div | Binary::Rem | Binary::Mod) => {
            !graph.ty(node.outputs[0]).dtype.is_float()
        }
        _ => node.op.bodies().any(|body| can_fail(body)),
    })
}

/// The sequence of `prefix` followed by `appended`, which is `[iterations, elements, ..]`.
fn extend_sequence(builder: &mut Builder, prefix: &[Value], appended: Value) -> Result<OnnxValue> {
    let appended_count = builder.shape(appended)[..2].iter().product::<Dim>();
    let appended = builder.reshape_axes(appended, 0..2, [appended_count])?;
    let parts = prefix.iter().map(|&element| builder.unsqueeze(element, 0));
    let mut parts = parts.collect::<Result<Vec<_>>>()?;
    parts.push(appended);
    builder.concat(&parts, 0).map(OnnxValue::StackedSequence)
}
