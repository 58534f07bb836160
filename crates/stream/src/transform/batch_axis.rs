//! Converts a graph for one stream to a graph for a batch of streams.
//!
//! Every value that depends on an input gets a leading batch axis, with one index for each stream.
//! No operator works along that axis, so streams cannot affect each other, whatever the model does
//! with a batch axis of its own.

use pulsenn_graph::op::{Body, Scan};
use pulsenn_graph::{Builder, Def, Dim, Graph, Node, Op, Result, Type, Value};

/// A value of the batched graph.
#[derive(Clone, Copy)]
struct Operand {
    value: Value,
    /// Whether it has the batch axis. Otherwise all streams share it.
    is_batched: bool,
}

/// Returns `graph` with a leading axis of `batch_size` on every input and output.
pub(crate) fn add_batch_axis(graph: &Graph, batch_size: usize) -> Result<Graph> {
    add_batch_axis_to_inputs(graph, batch_size, &vec![true; graph.inputs().len()])
}

/// Like [`add_batch_axis`], but an input is left unchanged where `is_input_batched` is false.
fn add_batch_axis_to_inputs(
    graph: &Graph,
    batch_size: usize,
    is_input_batched: &[bool],
) -> Result<Graph> {
    let mut batcher = Batcher { builder: Builder::new(), batch_size };
    let mut value_map = vec![None; graph.value_count()];
    for (port, &is_batched) in graph.inputs().iter().zip(is_input_batched) {
        let ty = graph.ty(port.value);
        let ty = if is_batched {
            Type::new(ty.dtype, batcher.batched_shape(&ty.shape))
        } else {
            ty.clone()
        };
        value_map[port.value.index()] =
            Some(Operand { value: batcher.builder.input(&port.name, ty), is_batched });
    }
    for value in graph.values() {
        if let Def::Constant(tensor) = graph.def(value) {
            value_map[value.index()] = Some(Operand {
                value: batcher.builder.constant(tensor.clone()),
                is_batched: false,
            });
        }
    }
    for node in graph.nodes() {
        batcher.builder.set_origin(node.origin.clone());
        let operands: Vec<_> =
            node.inputs.iter().flat_map(|value| value_map[value.index()]).collect();
        let is_batched = operands.iter().any(|operand| operand.is_batched);
        let outputs = match is_batched {
            true => batcher.emit_node(node, &operands)?,
            false => batcher.builder.add_many(node.op.clone(), &list_values(&operands))?,
        };
        for (original, value) in node.outputs.iter().zip(outputs) {
            value_map[original.index()] = Some(Operand { value, is_batched });
        }
    }
    for port in graph.outputs() {
        if let Some(output) = value_map[port.value.index()] {
            let output = batcher.expand_to_batch(output)?;
            batcher.builder.output(&port.name, output);
        }
    }
    Ok(batcher.builder.finish())
}

fn list_values(operands: &[Operand]) -> Vec<Value> {
    operands.iter().map(|operand| operand.value).collect()
}

struct Batcher {
    builder: Builder,
    batch_size: usize,
}

impl Batcher {
    fn batched_shape(&self, shape: &[Dim]) -> Vec<Dim> {
        [&[self.batch_size.into()], shape].concat()
    }

    /// Broadcasts an unbatched operand along the batch axis.
    fn expand_to_batch(&mut self, Operand { value, is_batched }: Operand) -> Result<Value> {
        if is_batched {
            Ok(value)
        } else {
            self.builder.expand(value, &self.batched_shape(self.builder.shape(value)))
        }
    }

    /// Merges the batch axis of `value`, which is at `axis`, with the next axis.
    fn merge_batch_axis(&mut self, value: Value, axis: usize) -> Result<Value> {
        let size = &self.builder.shape(value)[axis + 1] * self.batch_size;
        self.builder.reshape_axes(value, axis..axis + 2, [size])
    }

    /// Splits the batch axis out of `axis`, and moves it to the front.
    fn split_batch_axis(&mut self, value: Value, axis: usize) -> Result<Value> {
        let size = self.builder.shape(value)[axis].div_floor(self.batch_size);
        let value =
            self.builder.reshape_axes(value, axis..axis + 1, [self.batch_size.into(), size])?;
        self.builder.move_axis(value, axis, 0)
    }

    /// Emits `node`, of which at least one operand is batched, with batched outputs.
    fn emit_node(&mut self, node: &Node, operands: &[Operand]) -> Result<Vec<Value>> {
        let (mut op, inputs) = (node.op.clone(), list_values(operands));
        let is_batched: Vec<_> = operands.iter().map(|operand| operand.is_batched).collect();
        let output = match (&mut op, &is_batched[..]) {
            (Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_), _)
            | (Op::MatMul | Op::Fourier { .. }, _) => {
                let align_rank = |operand: &Operand| match operand.is_batched {
                    true => Ok(operand.value),
                    false => self.builder.unsqueeze(operand.value, 0),
                };
                let inputs = operands.iter().map(align_rank).collect::<Result<Vec<_>>>()?;
                self.builder.add(op, &inputs)?
            }
            (Op::Reshape(shape) | Op::Expand(shape), _) => {
                *shape = self.batched_shape(shape);
                self.builder.add(op, &inputs)?
            }
            (Op::Transpose(perm), _) => {
                *perm = [0].into_iter().chain(perm.iter().map(|axis| axis + 1)).collect();
                self.builder.add(op, &inputs)?
            }
            (Op::Reduce { axes, .. }, _) => {
                axes.iter_mut().for_each(|axis| *axis += 1);
                self.builder.add(op, &inputs)?
            }
            (Op::Gather { axis }, [true, false]) => {
                self.builder.add(Op::Gather { axis: *axis + 1 }, &inputs)?
            }
            (&mut Op::Gather { axis }, [false, true]) => {
                let gathered = self.builder.add(op, &inputs)?;
                self.builder.move_axis(gathered, axis, 0)?
            }
            (Op::Slice { axis, .. } | Op::Pad { axis, .. } | Op::Unfold { axis, .. }, _)
            | (Op::Concat { axis } | Op::CumSum { axis } | Op::GatherElements { axis }, _)
            | (Op::TopK { axis, .. } | Op::Softmax { axis, .. } | Op::Normalize { axis, .. }, _) => {
                *axis += 1;
                let inputs = operands
                    .iter()
                    .map(|&operand| self.expand_to_batch(operand))
                    .collect::<Result<Vec<_>>>()?;
                return self.builder.add_many(op, &inputs);
            }
            (Op::Conv { .. } | Op::Pool { .. }, [true] | [true, false]) => {
                let merged = self.merge_batch_axis(inputs[0], 0)?;
                let output = self.builder.add(op, &[&[merged], &inputs[1..]].concat())?;
                self.split_batch_axis(output, 0)?
            }
            (Op::Scatter { .. }, _) => self.emit_scatter(op, operands)?,
            // The last operand is a GRU's bias, which must be shared, or an LSTM's cell state.
            (Op::Rnn { .. }, [_, false, _, is_last_batched])
                if !is_last_batched || node.outputs.len() == 3 =>
            {
                return self.emit_rnn(op, operands, node.outputs.len());
            }
            (Op::Scan(scan), _) => return self.emit_scan(scan, operands),
            _ => return self.emit_for_each_stream(node, operands),
        };
        Ok(vec![output])
    }

    fn emit_scatter(&mut self, op: Op, operands: &[Operand]) -> Result<Value> {
        let (data, updates) =
            (self.expand_to_batch(operands[0])?, self.expand_to_batch(operands[2])?);
        let Operand { value: indices, is_batched } = operands[1];
        let mut shape = self.builder.shape(indices).to_vec();
        let index_rank = shape.pop().and_then(|dim| dim.size()).unwrap_or(0);
        if !is_batched {
            // The batch axis becomes part of each updated slice, so constant indices stay constant.
            let data = self.builder.move_axis(data, 0, index_rank)?;
            let updates = self.builder.move_axis(updates, 0, shape.len())?;
            let output = self.builder.add(op, &[data, indices, updates])?;
            return self.builder.move_axis(output, index_rank, 0);
        }
        shape.push(1.into());
        let batch_indices = self.builder.add(Op::Range { len: self.batch_size.into() }, &[])?;
        let batch_indices = self
            .builder
            .reshape(batch_indices, self.batched_shape(&vec![1.into(); shape.len() - 1]))?;
        let batch_indices = self.builder.expand(batch_indices, &shape)?;
        let indices = self.builder.concat(&[batch_indices, indices], shape.len() - 1)?;
        self.builder.add(op, &[data, indices, updates])
    }

    /// Merges the batch axis with the RNN's own. An LSTM has three outputs and two states, and a GRU
    /// has two outputs and one state.
    fn emit_rnn(
        &mut self,
        op: Op,
        operands: &[Operand],
        output_count: usize,
    ) -> Result<Vec<Value>> {
        let mut inputs = list_values(operands);
        let gates = self.expand_to_batch(operands[0])?;
        let gates = self.builder.move_axis(gates, 0, 1)?;
        inputs[0] = self.merge_batch_axis(gates, 1)?;
        for index in 2..=output_count {
            let state = self.expand_to_batch(operands[index])?;
            inputs[index] = self.merge_batch_axis(state, 0)?;
        }
        let outputs = self.builder.add_many(op, &inputs)?.into_iter().enumerate();
        outputs
            .map(|(index, output)| self.split_batch_axis(output, usize::from(index == 0)))
            .collect()
    }

    fn emit_scan(&mut self, scan: &Scan, operands: &[Operand]) -> Result<Vec<Value>> {
        let (mut inputs, mut is_input_batched) = (Vec::new(), Vec::new());
        for (index, &operand) in operands.iter().enumerate() {
            let is_state = index < scan.state_count;
            is_input_batched.push(operand.is_batched || is_state);
            inputs.push(if is_state {
                self.expand_to_batch(operand)?
            } else if operand.is_batched && index < scan.state_count + scan.scan_input_count {
                self.builder.move_axis(operand.value, 0, 1)?
            } else {
                operand.value
            });
        }
        let body =
            Body::new(add_batch_axis_to_inputs(&scan.body, self.batch_size, &is_input_batched)?);
        let mut outputs =
            self.builder.add_many(Op::Scan(Scan { body, ..scan.clone() }), &inputs)?;
        for scan_output in &mut outputs[scan.state_count..] {
            *scan_output = self.builder.move_axis(*scan_output, 1, 0)?;
        }
        Ok(outputs)
    }

    /// The fallback for any operator: one copy of `node` for each stream.
    fn emit_for_each_stream(&mut self, node: &Node, operands: &[Operand]) -> Result<Vec<Value>> {
        let mut output_slices = vec![Vec::new(); node.outputs.len()];
        for batch_index in 0..self.batch_size {
            let slice_operand = |operand: &Operand| match operand.is_batched {
                true => self.builder.index(operand.value, 0, batch_index),
                false => Ok(operand.value),
            };
            let inputs = operands.iter().map(slice_operand).collect::<Result<Vec<_>>>()?;
            let outputs = self.builder.add_many(node.op.clone(), &inputs)?;
            output_slices.iter_mut().zip(outputs).for_each(|(slices, output)| slices.push(output));
        }
        output_slices.iter().map(|slices| self.builder.stack(slices, 0)).collect()
    }
}
