//! Graph inputs, outputs and states, and the nodes that run on the host.

use std::ops::Range;

use pulsenn_graph::{Builder, Node, Origin, Result, Tensor, Value, ensure};

use super::Lowering;
use crate::HostCompiler;
use crate::ir::{
    BINDING_ALIGNMENT, Buffer, DenseTensor, Expression, HostCall, StateUpdate, StepKind,
    StorageClass, align_binding,
};

impl Lowering<'_> {
    /// Allocates `value` at the byte offset `next_offset`, advances that, and returns its range.
    fn allocate_port(
        &mut self,
        value: Value,
        storage_class: fn(usize) -> StorageClass,
        next_offset: &mut usize,
    ) -> Result<Range<usize>> {
        let (dtype, shape) = (self.graph.ty(value).dtype, self.get_shape(value));
        let (start, byte_len) = (*next_offset, shape.iter().product::<usize>() * dtype.size());
        self.capabilities.check_binding_size(byte_len)?;
        let buffer = Buffer::new(storage_class(start), byte_len);
        self.values[value.index()] = Some(Expression::load(buffer, dtype, &shape));
        *next_offset += align_binding(byte_len);
        Ok(start..start + byte_len)
    }

    pub(super) fn lower_inputs(&mut self, states: &[(usize, usize)]) -> Result<()> {
        // The arena starts with the error flag.
        let (graph, mut state_bytes, mut input_bytes) = (self.graph, 0, BINDING_ALIGNMENT);
        for &(input_index, output_index) in states {
            let value = graph.inputs()[input_index].value;
            let (input_type, output_type) =
                (graph.ty(value), graph.ty(graph.outputs()[output_index].value));
            ensure!(
                input_type == output_type,
                "state input {input_index} is {input_type}, but its output is {output_type}"
            );
            let range = self.allocate_port(value, StorageClass::State, &mut state_bytes)?;
            self.module.states.push(range);
        }
        for port in graph.inputs() {
            let range = match self.values[port.value.index()] {
                Some(_) => 0..0,
                None => self.allocate_port(port.value, StorageClass::Input, &mut input_bytes)?,
            };
            self.module.inputs.push(range);
        }
        (self.module.state_bytes, self.module.input_bytes) = (state_bytes, input_bytes);
        Ok(())
    }

    pub(super) fn lower_outputs(&mut self, states: &[(usize, usize)]) {
        for (output_index, port) in self.graph.outputs().iter().enumerate() {
            self.origin = Origin { name: port.name.as_str().into(), op: "output".into() };
            let value = self.get_expression(port.value);
            let buffer = (value.element_count() > 0).then(|| self.materialize_row_major(&value));
            let mut is_state = false;
            for (&(_, state_output), range) in states.iter().zip(&self.module.states) {
                if state_output == output_index {
                    is_state = true;
                    let update = |source| StateUpdate { source, byte_offset: range.start };
                    self.module.state_updates.extend(buffer.clone().map(update));
                }
            }
            self.module.outputs.push(buffer.filter(|_| !is_state));
        }
    }

    /// Compiles `node` for the CPU as a graph of its own, and returns its results.
    pub(super) fn lower_host_call(
        &mut self,
        node: &Node,
        host_compiler: HostCompiler<'_>,
    ) -> Result<Vec<Expression>> {
        let (graph, mut builder, mut inputs) = (self.graph, Builder::new(), Vec::new());
        builder.set_origin(node.origin.clone());
        let add_operand = |&value: &Value| {
            let (ty, shape) = (graph.ty(value), self.get_shape(value));
            match graph.as_constant(value) {
                Some(tensor) => builder.constant(tensor.clone()),
                None if shape.contains(&0) => builder.constant(Tensor::zeros(ty.dtype, &shape)),
                None => {
                    let expression = self.get_expression(value);
                    let buffer = self.materialize_row_major(&expression);
                    inputs.push(DenseTensor { buffer, dtype: ty.dtype, shape });
                    builder.input("operand", ty.clone())
                }
            }
        };
        let operands: Vec<_> = node.inputs.iter().map(add_operand).collect();
        for result in builder.add_many(node.op.clone(), &operands)? {
            builder.output("result", result);
        }
        let allocate_output = |&value: &Value| {
            let (dtype, shape) = (graph.ty(value).dtype, self.get_shape(value));
            let buffer = Buffer::new_scratch(dtype, &shape);
            (buffer.clone(), Expression::load(buffer, dtype, &shape))
        };
        let (outputs, results) = node.outputs.iter().map(allocate_output).unzip();
        let name = match node.inputs.first() {
            Some(&value) => format!("{} of {}", node.op.name(), graph.ty(value)),
            None => node.op.name().to_string(),
        };
        let call = HostCall { name, function: host_compiler(builder.finish())?, inputs, outputs };
        self.push_step(StepKind::Host(call), node.origin.clone());
        Ok(results)
    }
}
