//! The `Scan` operator.

use pulsenn_graph::{Builder, Dim, Error, Result, Value};

use super::to_tensors;
use super::unroll::{ScanOutputs, build_empty_scan_outputs, prevents_unrolling};
use crate::import::{
    Importer, NodeContext, OnnxValue, normalize_axis, reject_attribute, require_known,
};
use crate::load::Subgraph;
use crate::ops::subgraph::{BodyBuilder, InputKind};

/// The operands of a `Scan` node.
struct Scan<'a> {
    graph: &'a Subgraph,
    initial_states: &'a [Value],
    /// Scanned forwards along axis 0.
    scan_inputs: &'a [Value],
}

pub(super) fn convert_scan(
    importer: &mut Importer,
    node: &NodeContext<'_>,
) -> Result<Vec<OnnxValue>> {
    let outputs = match node.opset() {
        9.. => convert_unbatched_scan(importer, node, node.all_inputs()?, "scan_input_directions")?,
        _ => convert_batched_scan(importer, node)?,
    };
    Ok(outputs.into_iter().map(OnnxValue::Tensor).collect())
}

/// In opset 8 every operand and output has a leading batch axis, which is unrolled.
fn convert_batched_scan(importer: &mut Importer, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    if node.has_input(0) {
        return Err(Error::unsupported("the input sequence_lens is not implemented"));
    }
    let (_, shape) = node.input_with_min_rank(&importer.builder, 1, 1)?;
    let batch_size = require_known(&shape[0])?;
    if batch_size == 0 {
        return Err(Error::unsupported("an empty batch is not implemented in opset 8"));
    }
    let graph = node.required_attr("body", NodeContext::graph_attr)?;
    let mut batched_outputs = ScanOutputs::new(graph.outputs.len());
    for batch_index in 0..batch_size {
        let operands = (1..node.inputs.len())
            .map(|index| importer.builder.index(node.input(index)?, 0, batch_index));
        let operands = operands.collect::<Result<_>>()?;
        let outputs = importer.with_iteration(batch_index as usize, |importer| {
            convert_unbatched_scan(importer, node, operands, "directions")
        })?;
        batched_outputs
            .collect_iteration(&mut outputs.into_iter().map(OnnxValue::Tensor).collect())?;
    }
    batched_outputs.stack_slices(&mut importer.builder)
}

/// `directions_name` is the attribute that holds the direction of each scan input.
fn convert_unbatched_scan(
    importer: &mut Importer,
    node: &NodeContext<'_>,
    mut operands: Vec<Value>,
    directions_name: &str,
) -> Result<Vec<Value>> {
    let graph = node.required_attr("body", NodeContext::graph_attr)?;
    let scan_input_count = node.required_attr("num_scan_inputs", NodeContext::positive_attr)?;
    let state_count = (operands.len().checked_sub(scan_input_count))
        .filter(|&state_count| state_count <= graph.outputs.len())
        .ok_or_else(|| Error::invalid("num_scan_inputs does not match the inputs and the body"))?;
    let read_list_element = |name: &str, index: usize| match node.ints_attr(name)? {
        Some(values) => (values.get(index).copied())
            .ok_or_else(|| Error::invalid(format!("the attribute {name:?} is too short"))),
        None => Ok(0),
    };
    let apply_direction =
        |builder: &mut Builder, x: Value, name: &str, index: usize| match read_list_element(
            name, index,
        )? {
            0 => Ok(x),
            1 => builder.reverse(x, 0),
            direction => Err(reject_attribute(name, direction)),
        };
    let builder = &mut importer.builder;
    let (initial_states, scan_inputs) = operands.split_at_mut(state_count);
    for (index, x) in scan_inputs.iter_mut().enumerate() {
        let axis = read_list_element("scan_input_axes", index)?;
        *x = builder.move_axis(*x, normalize_axis(axis, builder.ty(*x).rank())?, 0)?;
        *x = apply_direction(builder, *x, directions_name, index)?;
    }
    let trip_count = builder.shape(scan_inputs[0])[0].clone();
    let scan = Scan { graph, initial_states, scan_inputs };
    let mut outputs = match scan.build_primitive(importer, &trip_count) {
        Err(error) if !prevents_unrolling(&error, &trip_count) => {
            scan.unroll_iterations(importer, require_known(&trip_count)?)?
        }
        result => result?,
    };
    let builder = &mut importer.builder;
    for (index, y) in outputs[state_count..].iter_mut().enumerate() {
        let axis = read_list_element("scan_output_axes", index)?;
        *y = apply_direction(builder, *y, "scan_output_directions", index)?;
        *y = builder.move_axis(*y, 0, normalize_axis(axis, builder.ty(*y).rank())?)?;
    }
    Ok(outputs)
}

impl Scan<'_> {
    /// Returns a new body with an input for each operand, and those inputs.
    fn create_body(&self, outer: &Builder) -> (BodyBuilder, Vec<OnnxValue>) {
        let mut body = BodyBuilder::new(outer);
        let states = self.initial_states.iter().map(|&state| (state, InputKind::State));
        let operands = states.chain(self.scan_inputs.iter().map(|&x| (x, InputKind::Scanned)));
        let inputs = operands.map(|(x, kind)| OnnxValue::Tensor(body.add_input(outer, x, kind)));
        let inputs = inputs.collect();
        (body, inputs)
    }

    fn build_primitive(&self, importer: &mut Importer, trip_count: &Dim) -> Result<Vec<Value>> {
        let (mut body, inputs) = self.create_body(&importer.builder);
        body.capture_slots(importer, &self.graph.captures)?;
        let outputs = to_tensors(&body.import_subgraph(importer, self.graph, inputs)?)?;
        body.hoist_random_inputs(importer, Some(trip_count))?;
        body.into_scan(&mut importer.builder, &outputs, trip_count.clone())
    }

    fn unroll_iterations(&self, importer: &mut Importer, trip_count: i64) -> Result<Vec<Value>> {
        let scan_output_count = self.graph.outputs.len() - self.initial_states.len();
        if trip_count == 0 {
            let (body, inputs) = self.create_body(&importer.builder);
            let scan_outputs =
                build_empty_scan_outputs(importer, self.graph, body, inputs, scan_output_count)?;
            return Ok([self.initial_states, &scan_outputs].concat());
        }
        let mut values: Vec<_> =
            self.initial_states.iter().copied().map(OnnxValue::Tensor).collect();
        let mut scan_outputs = ScanOutputs::new(scan_output_count);
        for index in 0..trip_count {
            for &scan_input in self.scan_inputs {
                values.push(OnnxValue::Tensor(importer.builder.index(scan_input, 0, index)?));
            }
            values = importer.with_iteration(index as usize, |importer| {
                importer.import_subgraph(self.graph, values)
            })?;
            importer.keep_alive(&values);
            scan_outputs.collect_iteration(&mut values)?;
        }
        Ok([to_tensors(&values)?, scan_outputs.stack_slices(&mut importer.builder)?].concat())
    }
}
