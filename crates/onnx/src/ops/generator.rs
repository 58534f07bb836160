//! Operators whose outputs are generated from attributes and shapes.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, DType, Dim, Error, Op, Relation, Result, Tensor, Value, ensure};

use super::{Operator, single_output};
use crate::DynamicShapeOp;
use crate::import::{NodeContext, require_known};

pub(super) const OPERATORS: &[Operator] = &[
    single_output(
        "Constant",
        0,
        "value value_float value_floats value_int value_ints",
        convert_constant,
    ),
    single_output("ConstantOfShape", 1, "value", convert_constant_of_shape),
    single_output("Shape", 1, "start end", convert_shape),
    single_output("Size", 1, "", |builder, node| {
        builder.symbolic_tensor(&[], vec![builder.ty(node.input(0)?).element_count()])
    }),
    single_output("Range", 3, "stash_type", convert_range),
    single_output("EyeLike", 1, "dtype k", convert_eye_like),
];

fn convert_constant(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let candidates = [
        node.tensor_attr("value")?.cloned(),
        node.float_attr("value_float")?.map(|value| Tensor::scalar(value as f32)),
        node.floats_attr("value_floats")?.map(Tensor::vector),
        node.int_attr("value_int")?.map(Tensor::scalar),
        node.ints_attr("value_ints")?.map(Tensor::vector),
    ];
    ensure!(node.definition.attributes.len() <= 1, "the node has more than one value attribute");
    let tensor = candidates.into_iter().flatten().next();
    Ok(builder.constant(tensor.ok_or_else(|| Error::invalid("the node has no value attribute"))?))
}

fn convert_constant_of_shape(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let fill = builder
        .constant(node.tensor_attr("value")?.cloned().unwrap_or_else(|| Tensor::scalar(0f32)));
    let fill = builder.reshape(fill, [0; 0])?;
    builder.expand(fill, &node.dims_input(builder, 0)?)
}

fn convert_shape(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let shape = builder.shape(node.input(0)?);
    let rank = shape.len() as i64;
    let clamp_axis =
        |axis: i64| (if axis < 0 { axis + rank } else { axis }).clamp(0, rank) as usize;
    let start = clamp_axis(node.int_attr("start")?.unwrap_or(0));
    let end = clamp_axis(node.int_attr("end")?.unwrap_or(rank));
    let dims = shape[start..end.max(start)].to_vec();
    builder.symbolic_tensor(&[dims.len()], dims)
}

/// `0, 1, .., len - 1` as `I64`, followed by `trailing_axes` axes of size 1.
pub(super) fn build_iota(
    builder: &mut Builder,
    len: impl Into<Dim>,
    trailing_axes: usize,
) -> Result<Value> {
    let indices = builder.add(Op::Range { len: len.into() }, &[])?;
    builder.reshape_axes(indices, 1..1, vec![1; trailing_axes])
}

/// `dim` as a rank-0 tensor of `dtype`.
pub(super) fn dim_to_scalar(
    builder: &mut Builder,
    dim: impl Into<Dim>,
    dtype: DType,
) -> Result<Value> {
    let value = builder.symbolic_tensor(&[], vec![dim.into()])?;
    builder.cast(value, dtype)
}

/// Returns 0 if `count` is negative, and otherwise `count` with a guard that it is not.
pub(super) fn clamp_to_non_negative(builder: &mut Builder, count: Dim) -> Result<Dim> {
    if builder.is_negative(&count)? == Some(true) {
        return Ok(0.into());
    }
    builder.assume(count.clone(), Relation::NonNegative)?;
    Ok(count)
}

/// Returns a scalar input of `Range` as a dim, also if it is a float that holds a size or an
/// integer.
fn match_integer_dim(builder: &Builder, mut value: Value) -> Option<Dim> {
    loop {
        if let Some(dims) = builder.symbolic_elements(value) {
            return <[Dim; 1]>::try_from(dims).ok().map(|[dim]| dim);
        }
        if let Some(scalar) = builder.as_scalar(value) {
            return (scalar.fract() == 0.0).then(|| (scalar as i64).into());
        }
        let preserves_value =
            |op: &Op| matches!(op, Op::Reshape(_) | Op::Cast(DType::F32 | DType::F64));
        value = builder.producer(value).filter(|node| preserves_value(&node.op))?.inputs[0];
    }
}

/// Computes the length of a `Range` from `start`, `limit` and `delta`.
const RANGE_LENGTH: DynamicShapeOp = DynamicShapeOp {
    name: "Range",
    function: |operands| {
        let scalars: Vec<_> = operands.iter().flat_map(Tensor::to_f64s).collect();
        ensure!(operands.iter().all(|x| x.len() == 1), "expected 3 scalars, got {}", scalars.len());
        let len = ((scalars[1] - scalars[0]) / scalars[2]).ceil();
        ensure!(len.is_finite(), "delta must not be 0, and start and limit must be finite");
        Ok((len as usize, Vec::new()))
    },
};

fn convert_range(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (start, limit, delta) = (node.input(0)?, node.input(1)?, node.input(2)?);
    let dtype = builder.ty(start).dtype;
    let len = match [start, limit, delta].map(|value| match_integer_dim(builder, value)) {
        [Some(start), Some(limit), Some(delta)] if require_known(&delta)? != 0 => {
            clamp_to_non_negative(builder, (limit - start).div_ceil(delta))?
        }
        _ => {
            node.context
                .apply_dynamic_op(builder, RANGE_LENGTH, &[start, limit, delta], |_| Vec::new())?
                .count
        }
    };
    let compute_dtype = match dtype {
        DType::F16 | DType::BF16 => node.dtype_attr("stash_type")?.unwrap_or(DType::F32),
        _ => dtype,
    };
    let mut result = build_iota(builder, len, 0)?;
    result = builder.cast(result, compute_dtype)?;
    for (function, operand) in [(Binary::Mul, delta), (Binary::Add, start)] {
        let operand = builder.reshape(operand, [0; 0])?;
        let operand = builder.cast(operand, compute_dtype)?;
        result = builder.binary(function, result, operand)?;
    }
    builder.cast(result, dtype)
}

/// The column index minus the row index, for each element of a `rows` by `columns` matrix.
pub(super) fn build_diagonal_offsets(
    builder: &mut Builder,
    rows: &Dim,
    columns: &Dim,
) -> Result<Value> {
    let (rows, columns) = (build_iota(builder, rows, 1)?, build_iota(builder, columns, 0)?);
    builder.binary(Binary::Sub, columns, rows)
}

fn convert_eye_like(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, [rows, columns]) = node.input_with_rank(builder, 0)?;
    let offsets = build_diagonal_offsets(builder, &rows, &columns)?;
    let is_on_diagonal =
        builder.binary_scalar(Binary::Equal, offsets, node.int_attr("k")?.unwrap_or(0) as f64)?;
    builder.cast(is_on_diagonal, node.dtype_attr("dtype")?.unwrap_or(builder.ty(x).dtype))
}
