//! The reference implementation: slow, simple evaluation for constant folding, and the test oracle
//! of every optimized path.
//!
//! Each operator computes floats in `f64` and rounds its results once.

mod arithmetic;
mod attention;
mod data_movement;
mod grid_sample;
mod indexing;
mod layers;

use crate::op::Scan;
use crate::{Def, Dim, Error, ErrorKind, Graph, Op, Result, Tensor, Type, ensure, ensure_memory};

/// A typical operator's scratch memory per element of its largest tensor.
const SCRATCH_BYTES_PER_ELEMENT: usize = 16;

/// Runs `graph`, which must have no symbolic dims.
pub fn run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run_observed(graph, inputs, |_, _| {})
}

/// Like [`run`], and calls `observe` with the index and the results of each node.
pub fn run_observed(
    graph: &Graph,
    inputs: &[Tensor],
    mut observe: impl FnMut(usize, &[Tensor]),
) -> Result<Vec<Tensor>> {
    let (expected, actual) = (graph.inputs().len(), inputs.len());
    ensure!(expected == actual, "expected {expected} inputs, got {actual}");
    for (port, input) in graph.inputs().iter().zip(inputs) {
        let (expected, actual) = (graph.ty(port.value), input.ty());
        ensure!(*expected == actual, "expected input {:?} of {expected}, got {actual}", port.name);
    }
    let mut remaining_uses = graph.use_counts();
    let mut tensors: Vec<_> = graph
        .values()
        .map(|value| match graph.def(value) {
            Def::Input(index) => Some(inputs[*index].clone()),
            Def::Constant(tensor) => Some(tensor.clone()),
            Def::Node(..) => None,
        })
        .collect();
    for (node_index, node) in graph.nodes().iter().enumerate() {
        let operands: Vec<_> =
            node.inputs.iter().flat_map(|value| &tensors[value.index()]).collect();
        let results =
            apply(&node.op, &operands).map_err(|error| error.with_origin(&node.origin))?;
        observe(node_index, &results);
        for (value, result) in node.outputs.iter().zip(results) {
            tensors[value.index()] = Some(result);
        }
        for value in &node.inputs {
            remaining_uses[value.index()] -= 1;
            tensors[value.index()].take_if(|_| remaining_uses[value.index()] == 0);
        }
    }
    Ok(graph.outputs().iter().flat_map(|port| tensors[port.value.index()].clone()).collect())
}

/// Applies `op`, which must have no symbolic dims, to `operands`.
pub fn apply(op: &Op, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    // A reshaped weight stays in its file.
    if let Op::Reshape(_) = op {
        return evaluate_op(op, operands);
    }
    let loaded: Vec<_> = operands.iter().map(|tensor| tensor.load_transient()).collect();
    let results = evaluate_op(op, &Vec::from_iter(&loaded));
    operands.iter().try_for_each(|tensor| tensor.check_file()).and(results)
}

fn evaluate_op(op: &Op, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
    if !op.is_concrete() {
        return Err(Error::new(ErrorKind::NeedsSizes, "a dim is still symbolic"));
    }
    let operand_types: Vec<_> = operands.iter().map(|tensor| tensor.ty()).collect();
    let result_types =
        op.infer_types(&operand_types.iter().collect::<Vec<_>>(), &mut Vec::new())?;
    let Some(first_type) = result_types.first() else { return Ok(Vec::new()) };
    let (dtype, shape) = (first_type.dtype, &first_type.static_shape().unwrap_or_default());
    if !matches!(op, Op::Reshape(_)) {
        let types = result_types.iter().chain(&operand_types);
        let max_count = types.filter_map(|ty| ty.element_count().size()).max();
        ensure_memory(max_count.unwrap_or(0).saturating_mul(SCRATCH_BYTES_PER_ELEMENT))?;
    }
    if result_types.iter().all(|ty| ty.element_count().is(0)) {
        return Ok(allocate_results(&result_types));
    }
    Ok(vec![match op {
        Op::Dims { values, .. } => Tensor::from_elements(shape, values.iter().map(get_constant)),
        Op::Range { .. } => Tensor::from_elements(shape, 0i64..),
        Op::Unary(function) => arithmetic::unary(*function, operands[0]),
        Op::Binary(function) => arithmetic::binary(*function, operands[0], operands[1], shape)?,
        Op::Cast(_) => arithmetic::cast(operands[0], dtype),
        Op::Reduce { reduction, .. } => arithmetic::reduce(*reduction, operands[0], shape),
        Op::CumSum { axis } => arithmetic::cumsum(operands[0], *axis),
        Op::TopK { axis, largest, .. } => {
            return arithmetic::top_k(operands[0], *axis, *largest, shape);
        }
        Op::MatMul => arithmetic::matmul(operands[0], operands[1], shape),
        Op::Select => data_movement::select(operands, shape),
        Op::Reshape(_) => operands[0].reshaped(shape),
        Op::Transpose(_) | Op::Expand(_) | Op::Slice { .. } | Op::Unfold { .. } => {
            data_movement::copy_strided(op, operands[0], shape)
        }
        Op::Concat { axis } => data_movement::concat(operands, *axis, shape),
        Op::Pad { axis, before, mode, .. } => {
            data_movement::pad(operands[0], *axis, get_constant(before), *mode, shape)
        }
        Op::Gather { axis } => data_movement::gather(operands[0], operands[1], *axis, shape)?,
        Op::GatherElements { axis } => {
            data_movement::gather_elements(operands[0], operands[1], *axis)?
        }
        Op::Scatter { combine } => data_movement::scatter(operands, *combine)?,
        Op::Conv { .. } | Op::ConvTranspose { .. } => layers::conv(op, operands, shape),
        Op::Pool { reduction, window, strides, dilations } => {
            layers::pool(*reduction, operands[0], window, strides, dilations, shape)
        }
        Op::Attention(attributes) => attention::attention(attributes, operands, shape),
        Op::GridSample(attributes) => grid_sample::grid_sample(*attributes, operands, shape),
        Op::Softmax { axis, log } => layers::softmax(operands[0], *axis, *log),
        Op::Normalize { axis, center, epsilon } => {
            layers::normalize(operands[0], *axis, *center, *epsilon)
        }
        Op::Rnn { cell, reverse } => return Ok(layers::rnn(*cell, *reverse, operands, shape)),
        Op::Fourier { transform, n } => layers::dft(*transform, *n, operands[0], shape),
        Op::If { then, otherwise } => {
            let body = if operands[0].bytes()[0] != 0 { then } else { otherwise };
            return run(body, &clone_tensors(&operands[1..]));
        }
        Op::Scan(scan) => return run_scan(scan, operands, &result_types),
    }])
}

fn run_scan(scan: &Scan, operands: &[&Tensor], result_types: &[Type]) -> Result<Vec<Tensor>> {
    let (mut inputs, mut outputs) = (clone_tensors(operands), allocate_results(result_types));
    let state_count = scan.state_count;
    for iteration in 0..get_constant(&scan.steps) as usize {
        for index in state_count..state_count + scan.scan_input_count {
            inputs[index] = Tensor::zeros(operands[index].dtype(), &operands[index].shape()[1..]);
            let slice = inputs[index].bytes_mut();
            slice.copy_from_slice(
                &operands[index].bytes()[iteration * slice.len()..][..slice.len()],
            );
        }
        for (index, result) in run(&scan.body, &inputs)?.into_iter().enumerate() {
            if index < state_count {
                inputs[index] = result;
            } else {
                let len = result.byte_len();
                outputs[index].bytes_mut()[iteration * len..][..len]
                    .copy_from_slice(result.bytes());
            }
        }
    }
    outputs[..state_count].clone_from_slice(&inputs[..state_count]);
    Ok(outputs)
}

fn clone_tensors(tensors: &[&Tensor]) -> Vec<Tensor> {
    tensors.iter().map(|&tensor| tensor.clone()).collect()
}

fn allocate_results(types: &[Type]) -> Vec<Tensor> {
    types.iter().map(|ty| Tensor::zeros(ty.dtype, &ty.static_shape().unwrap_or_default())).collect()
}

/// The value of an attribute of a concrete operator.
fn get_constant(dim: &Dim) -> i64 {
    dim.known().unwrap_or_default()
}
