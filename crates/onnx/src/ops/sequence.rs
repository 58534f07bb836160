//! Sequence and optional operators, which are resolved during the import.

use std::rc::Rc;

use pulsenn_graph::{Builder, DType, Dim, Error, Op, Result, Value, ensure};

use super::generator::dim_to_scalar;
use super::indexing::read_indices;
use super::slicing::split_axis;
use super::{Operator, VARIADIC, single_output, with_importer};
use crate::import::{Importer, NodeContext, OnnxValue, normalize_axis, require_size};

/// Maximum length of a sequence that an operator creates.
const MAX_LENGTH: usize = 1 << 20;

pub(super) const OPERATORS: &[Operator] = &[
    with_importer("Identity", 1, "", |_, node| Ok(vec![node.onnx_input(0).clone()])),
    // A sequence takes its element type from its elements.
    with_importer("SequenceEmpty", 0, "dtype", |_, _| Ok(wrap_sequence(Vec::new()))),
    with_importer("SequenceConstruct", VARIADIC, "", |_, node| {
        node.all_inputs().map(wrap_sequence)
    }),
    with_importer("SequenceInsert", 3, "", convert_sequence_insert),
    with_importer("SequenceErase", 2, "", |importer, node| {
        let builder = &mut importer.builder;
        let mut elements = unpack_sequence(builder, node.onnx_input(0))?;
        let index = if node.has_input(1) { node.int_input(builder, 1)? } else { -1 };
        elements.remove(normalize_position(index, elements.len(), 0)?);
        Ok(wrap_sequence(elements))
    }),
    single_output("SequenceAt", 2, "", convert_sequence_at),
    single_output("SequenceLength", 1, "", |builder, node| {
        let len = match node.onnx_input(0) {
            OnnxValue::StackedSequence(stacked) => builder.shape(*stacked)[0].clone(),
            other => unpack_sequence(builder, other)?.len().into(),
        };
        dim_to_scalar(builder, len, DType::I64)
    }),
    with_importer("SplitToSequence", 2, "axis keepdims", convert_split_to_sequence),
    single_output("ConcatFromSequence", 1, "axis new_axis", convert_concat_from_sequence),
    with_importer("SequenceMap", VARIADIC, "body", convert_sequence_map),
    with_importer("Optional", 1, "type", |_, node| Ok(vec![node.onnx_input(0).clone()])),
    single_output("OptionalHasElement", 1, "", |builder, node| {
        Ok(builder.scalar(DType::Bool, node.has_input(0).into()))
    }),
    with_importer("OptionalGetElement", 1, "", |_, node| {
        ensure!(node.has_input(0), "the optional is empty");
        Ok(vec![node.onnx_input(0).clone()])
    }),
];

fn wrap_sequence(elements: Vec<Value>) -> Vec<OnnxValue> {
    vec![OnnxValue::Sequence(Rc::new(elements))]
}

fn require_sequence_len(dim: &Dim) -> Result<usize> {
    match require_size(dim)? {
        len @ 0..=MAX_LENGTH => Ok(len),
        len => Err(Error::unsupported(format!(
            "a sequence of {len} exceeds the limit of {MAX_LENGTH}"
        ))),
    }
}

/// Returns the tensors of the sequence `value`.
pub(crate) fn unpack_sequence(builder: &mut Builder, value: &OnnxValue) -> Result<Vec<Value>> {
    match value {
        OnnxValue::Sequence(elements) => Ok(elements.to_vec()),
        OnnxValue::StackedSequence(stacked) => {
            (0..require_sequence_len(&builder.shape(*stacked)[0])?)
                .map(|index| builder.index(*stacked, 0, index))
                .collect()
        }
        OnnxValue::LoopSequence { .. } => {
            Err(Error::unsupported("the node reads a sequence that its loop appends to"))
        }
        OnnxValue::Tensor(_) | OnnxValue::SubByte(..) | OnnxValue::Absent => {
            Err(Error::invalid("expected a sequence"))
        }
    }
}

/// Counts a negative `index` from the end of a sequence of `len`, and checks that it is below `len
/// + extra_positions`.
fn normalize_position(index: i64, len: usize, extra_positions: usize) -> Result<usize> {
    let position = usize::try_from(if index < 0 { index + len as i64 } else { index }).ok();
    let build_error = || Error::invalid(format!("position {index} is outside a sequence of {len}"));
    position.filter(|&position| position < len + extra_positions).ok_or_else(build_error)
}

fn convert_sequence_insert(
    importer: &mut Importer,
    node: &NodeContext<'_>,
) -> Result<Vec<OnnxValue>> {
    let (builder, element) = (&mut importer.builder, node.input(1)?);
    if let (&OnnxValue::LoopSequence { state_index, ref appended }, false) =
        (node.onnx_input(0), node.has_input(2))
    {
        let appended = [&appended[..], &[element]].concat();
        return Ok(vec![OnnxValue::LoopSequence { state_index, appended }]);
    }
    let mut elements = unpack_sequence(builder, node.onnx_input(0))?;
    let index = if node.has_input(2) { node.int_input(builder, 2)? } else { elements.len() as i64 };
    elements.insert(normalize_position(index, elements.len(), 1)?, element);
    Ok(wrap_sequence(elements))
}

fn convert_sequence_at(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    match node.onnx_input(0) {
        OnnxValue::StackedSequence(stacked) => {
            let index = read_indices(builder, node, 1)?;
            let index = builder.reshape(index, [0; 0])?;
            builder.add(Op::Gather { axis: 0 }, &[*stacked, index])
        }
        OnnxValue::Sequence(elements) => {
            Ok(elements[normalize_position(node.int_input(builder, 1)?, elements.len(), 0)?])
        }
        other => unpack_sequence(builder, other).and(Err(Error::invalid("expected a sequence"))),
    }
}

fn convert_split_to_sequence(
    importer: &mut Importer,
    node: &NodeContext<'_>,
) -> Result<Vec<OnnxValue>> {
    let builder = &mut importer.builder;
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let axis = node.axis_attr(0, shape.len())?;
    let sizes = match node.optional_input(1)? {
        Some(sizes) if builder.ty(sizes).rank() > 0 => node.dims_input(builder, 1)?,
        split_input => {
            let part_len =
                if split_input.is_some() { node.dim_input(builder, 1)? } else { 1.into() };
            ensure!(
                part_len.known().is_none_or(|part_len| part_len > 0),
                "split must be positive, got {part_len}"
            );
            if part_len.is(1) && shape[axis].known().is_none() {
                let keeps_axis = split_input.is_some() || node.bool_attr_or("keepdims", true)?;
                let x = if keeps_axis { builder.unsqueeze(x, axis + 1)? } else { x };
                return Ok(vec![OnnxValue::StackedSequence(builder.move_axis(x, axis, 0)?)]);
            }
            let count =
                shape[axis].div_exact(&part_len).unwrap_or_else(|| shape[axis].div_ceil(&part_len));
            (0..require_sequence_len(&count)?)
                .map(|index| part_len.min_with(&shape[axis] - &part_len * index))
                .collect()
        }
    };
    let mut parts = split_axis(builder, x, axis, &sizes)?;
    if !node.has_input(1) && !node.bool_attr_or("keepdims", true)? {
        parts = parts.into_iter().map(|part| builder.squeeze(part, axis)).collect::<Result<_>>()?;
    }
    Ok(wrap_sequence(parts))
}

fn convert_concat_from_sequence(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let axis = node.required_attr("axis", NodeContext::int_attr)?;
    let has_new_axis = node.bool_attr_or("new_axis", false)?;
    if let OnnxValue::StackedSequence(stacked) = *node.onnx_input(0) {
        let axis = normalize_axis(axis, builder.ty(stacked).rank() - usize::from(!has_new_axis))?;
        let stacked = builder.move_axis(stacked, 0, axis)?;
        let get_joined_len =
            |builder: &Builder| &builder.shape(stacked)[axis] * &builder.shape(stacked)[axis + 1];
        return if has_new_axis {
            Ok(stacked)
        } else {
            builder.reshape_axes(stacked, axis..axis + 2, [get_joined_len(builder)])
        };
    }
    let elements = unpack_sequence(builder, node.onnx_input(0))?;
    let first = elements.first().ok_or_else(|| Error::invalid("the sequence is empty"))?;
    let axis = normalize_axis(axis, builder.ty(*first).rank() + usize::from(has_new_axis))?;
    if has_new_axis { builder.stack(&elements, axis) } else { builder.concat(&elements, axis) }
}

fn convert_sequence_map(importer: &mut Importer, node: &NodeContext<'_>) -> Result<Vec<OnnxValue>> {
    let body = node.required_attr("body", NodeContext::graph_attr)?;
    let builder = &mut importer.builder;
    let len = unpack_sequence(builder, node.onnx_input(0))?.len();
    let mut input_sequences = Vec::new();
    for value in &node.inputs {
        let elements = value
            .to_tensor()
            .map(|tensor| vec![tensor; len])
            .or_else(|_| unpack_sequence(builder, value))?;
        ensure!(
            elements.len() == len,
            "the input sequences have {len} and {} elements",
            elements.len()
        );
        input_sequences.push(elements);
    }
    let mut results = vec![Vec::new(); body.outputs.len()];
    for index in 0..len {
        let inputs =
            input_sequences.iter().map(|elements| OnnxValue::Tensor(elements[index])).collect();
        let outputs =
            importer.with_iteration(index, |importer| importer.import_subgraph(body, inputs))?;
        for (result, value) in results.iter_mut().zip(outputs) {
            result.push(value.to_tensor()?);
        }
    }
    Ok(results.into_iter().flat_map(wrap_sequence).collect())
}
