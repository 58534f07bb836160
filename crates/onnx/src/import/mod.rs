//! Visits the nodes of a model in topological order, and calls each operator's converter.

mod data_dependent;
mod graph_context;
mod loop_counter;
mod node_context;
mod partition;
mod promote_fp16;
pub(crate) mod random_input;
pub(crate) mod stage;
mod sub_byte;
mod value;

use std::rc::Rc;

use pulsenn_graph::{Builder, Error, Graph, Result, Value, ensure};

use self::partition::Partitioner;
use self::promote_fp16::promote_fp16;
use crate::load::{Model, Node, Subgraph};
use crate::ops::{self, Converter};
use crate::{Input, Nested, QueryResolver, StageEnd};
pub(crate) use graph_context::GraphContext;
pub(crate) use loop_counter::LoopCounter;
pub(crate) use node_context::{
    NodeContext, normalize_axis, reject_attribute, require_known, require_size,
};
pub(crate) use sub_byte::{cast_to_element_type, get_integer_range};
pub(crate) use value::OnnxValue;

/// Maximum number of nodes that one import visits, counting each iteration of an unrolled loop.
const MAX_VISITED_NODES: usize = 1 << 22;

/// The state of one import.
pub(crate) struct Importer<'a> {
    /// The main graph or the control-flow body that is being built.
    pub builder: Builder,
    pub context: Rc<GraphContext>,
    /// The current value of each ONNX name, indexed by slot.
    pub values: Vec<OnnxValue>,
    visited_node_count: usize,
    /// `Some` in a staged import.
    partitioner: Option<Partitioner<'a>>,
}

/// Imports `model` as a single graph. Also returns the nesting of each output.
pub(crate) fn import_graph(
    model: &Model,
    inputs: &[Nested<&Input>],
) -> Result<(Graph, Vec<Nested<()>>)> {
    let (importer, nesting) = import_main_graph(model, inputs, None)?;
    Ok((promote_fp16(importer.builder.finish())?, nesting))
}

/// Imports `model` with a graph break at each data-dependent shape. `resolver` receives the stages.
pub(crate) fn import_stages<'a>(
    model: &'a Model,
    inputs: &[Nested<&Input>],
    resolver: &'a mut QueryResolver<'a>,
) -> Result<()> {
    let (mut importer, nesting) = import_main_graph(model, inputs, Some(resolver))?;
    let outputs: Vec<_> = importer.builder.outputs().iter().map(|port| port.value).collect();
    importer.end_stage(&outputs, StageEnd::Outputs(nesting)).map(drop)
}

fn import_main_graph<'a>(
    model: &'a Model,
    inputs: &[Nested<&Input>],
    resolver: Option<&'a mut QueryResolver<'a>>,
) -> Result<(Importer<'a>, Vec<Nested<()>>)> {
    let mut builder = Builder::new();
    let arguments = add_model_inputs(&mut builder, model, inputs)?;
    let partitioner = resolver.map(|resolver| Partitioner::new(model, resolver, &builder));
    let mut importer = Importer {
        builder,
        context: Rc::new(GraphContext::for_main_graph(partitioner.is_some(), model.random_seed)),
        values: vec![OnnxValue::Absent; model.slots],
        visited_node_count: 0,
        partitioner,
    };
    let outputs = importer.import_subgraph(&model.graph, arguments)?;
    let mut nesting = Vec::new();
    for (port, output) in model.outputs.iter().zip(outputs) {
        let tensors = match output {
            OnnxValue::Tensor(value) | OnnxValue::SubByte(value, _) => Nested::Tensor(value),
            OnnxValue::Absent => Nested::Absent,
            sequence => Nested::Sequence(ops::unpack_sequence(&mut importer.builder, &sequence)?),
        };
        nesting.push(tensors.map(|&value| importer.builder.output(&port.name, value)));
    }
    Ok((importer, nesting))
}

/// Adds a graph input for each tensor in `inputs`, and returns the value of each model input.
fn add_model_inputs(
    builder: &mut Builder,
    model: &Model,
    inputs: &[Nested<&Input>],
) -> Result<Vec<OnnxValue>> {
    let (expected, actual) = (model.inputs.len(), inputs.len());
    ensure!(expected == actual, "expected {expected} inputs, got {actual}");
    let mut arguments = Vec::new();
    for (port, input) in model.inputs.iter().zip(inputs) {
        let tensors = input.try_map(|input| {
            let value = match input {
                Input::Type(ty) => ty.validate().map(|()| builder.input(&port.name, ty.clone()))?,
                Input::Constant(tensor) => {
                    builder.input(&port.name, tensor.ty());
                    builder.constant(tensor.clone())
                }
            };
            cast_to_element_type(builder, value, builder.ty(value).dtype, port.form.bits)
        })?;
        arguments.push(match tensors {
            Nested::Tensor(value) if !port.form.sequence => OnnxValue::new(value, port.form.bits),
            Nested::Sequence(values) if port.form.sequence => OnnxValue::Sequence(Rc::new(values)),
            Nested::Absent if port.form.optional => OnnxValue::Absent,
            _ => {
                let expected = if port.form.sequence { "a sequence" } else { "a tensor" };
                return Err(Error::invalid(format!("input {:?} must be {expected}", port.name)));
            }
        });
    }
    Ok(arguments)
}

impl Importer<'_> {
    /// Adds the nodes of `graph` to the current builder, and returns the outputs of `graph`.
    pub fn import_subgraph(
        &mut self,
        graph: &Subgraph,
        inputs: Vec<OnnxValue>,
    ) -> Result<Vec<OnnxValue>> {
        let (expected, actual) = (graph.inputs.len(), inputs.len());
        ensure!(expected == actual, "the body takes {expected} inputs, got {actual}");
        self.visited_node_count += graph.nodes.len() + 1;
        if self.visited_node_count > MAX_VISITED_NODES {
            return Err(Error::unsupported(format!(
                "the unrolled loops exceed the limit of {MAX_VISITED_NODES} nodes"
            )));
        }
        self.add_pending_uses(graph);
        graph.inputs.iter().zip(inputs).for_each(|(&slot, input)| self.values[slot] = input);
        for (slot, tensor, bits) in &graph.weights {
            self.values[*slot] = OnnxValue::new(self.builder.constant(tensor.clone()), *bits);
        }
        let outer_origin = self.builder.origin().clone();
        let result = graph.nodes.iter().try_for_each(|node| {
            self.builder.set_origin(node.origin.clone());
            self.retry_with_queries(|importer| importer.convert_node(node))
                .map_err(|error| error.with_origin(&node.origin))?;
            self.release_uses(partition::list_used_slots(node));
            Ok(())
        });
        self.release_uses(&graph.outputs);
        self.builder.set_origin(outer_origin);
        result.map(|()| graph.outputs.iter().map(|&slot| self.values[slot].clone()).collect())
    }

    fn convert_node(&mut self, definition: &Node) -> Result<()> {
        let read_slot =
            |slot: &Option<usize>| slot.map_or(OnnxValue::Absent, |slot| self.values[slot].clone());
        let inputs = definition.inputs.iter().map(read_slot).collect();
        let mut node =
            NodeContext { definition, inputs, context: self.context.clone(), output_bits: None };
        sub_byte::propagate_bit_width(&mut node)?;
        let wrap_output = |value: Value| OnnxValue::new(value, node.output_bits);
        let outputs = match definition.operator.converter {
            Converter::SingleOutput(convert) => {
                vec![wrap_output(convert(&mut self.builder, &node)?)]
            }
            Converter::MultiOutput(convert) => {
                convert(&mut self.builder, &node)?.into_iter().map(wrap_output).collect()
            }
            Converter::WithImporter(convert) => convert(self, &node)?,
        };
        let mut outputs = outputs.into_iter();
        for (index, slot) in definition.outputs.iter().enumerate() {
            match (slot, outputs.next()) {
                (Some(slot), Some(output)) => self.values[*slot] = output,
                (Some(_), None) => {
                    return Err(Error::unsupported(format!("the operator has no output {index}")));
                }
                (None, _) => {}
            }
        }
        Ok(())
    }
}
