//! Matrix multiplication and determinants.

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{Builder, DType, Error, Op, Result, Value, ensure};

use super::arithmetic::{apply_optional, fold_binary, select_or_fill};
use super::einsum::convert_einsum;
use super::generator::build_iota;
use super::indexing::read_indices;
use super::layout::squeeze_axes;
use super::reduction::find_extremum_index;
use super::{Operator, VARIADIC, single_output};
use crate::import::{NodeContext, require_size};

/// Limits the graph size: each column of a determinant adds about a dozen nodes.
const MAX_DETERMINANT_ORDER: usize = 1024;

pub(super) const OPERATORS: &[Operator] = &[
    single_output("MatMul", 2, "", |builder, node| {
        build_matmul(builder, node.input(0)?, node.input(1)?)
    }),
    single_output("Gemm", 3, "alpha beta transA transB", convert_gemm),
    single_output("Einsum", VARIADIC, "equation", convert_einsum),
    single_output("GroupedMatMul", 4, "transB", convert_grouped_matmul),
    single_output("Det", 1, "", convert_det),
];

/// `np.matmul`: a vector is a row as `lhs` and a column as `rhs`.
pub(super) fn build_matmul(builder: &mut Builder, lhs: Value, rhs: Value) -> Result<Value> {
    let ranks = [lhs, rhs].map(|x| builder.ty(x).rank());
    ensure!(!ranks.contains(&0), "cannot multiply {} by {}", builder.ty(lhs), builder.ty(rhs));
    let rhs = if ranks[1] == 1 { builder.unsqueeze(rhs, 1)? } else { rhs };
    let y = builder.matmul(lhs, rhs)?;
    let rank = builder.ty(y).rank();
    let added_axes: Vec<_> =
        (0..2).filter(|&side| ranks[side] == 1).map(|side| rank - 2 + side).collect();
    if added_axes.is_empty() { Ok(y) } else { squeeze_axes(builder, y, &added_axes) }
}

/// Swaps the last two axes of `x`.
pub(super) fn transpose_matrix(builder: &mut Builder, x: Value) -> Result<Value> {
    let rank = builder.ty(x).rank();
    ensure!(rank >= 2, "expected a matrix, got {}", builder.ty(x));
    builder.move_axis(x, rank - 1, rank - 2)
}

/// `alpha * lhs * rhs`, with the attributes `transA` and `transB` applied to the operands.
pub(super) fn build_scaled_matmul(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    mut operands: [Value; 2],
) -> Result<Value> {
    for (operand, name) in operands.iter_mut().zip(["transA", "transB"]) {
        if node.int_attr(name)?.unwrap_or(0) != 0 && builder.ty(*operand).rank() > 1 {
            *operand = transpose_matrix(builder, *operand)?;
        }
    }
    let y = build_matmul(builder, operands[0], operands[1])?;
    builder.binary_scalar(Binary::Mul, y, node.float_attr_or("alpha", 1.0)?)
}

pub(super) fn convert_gemm(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let operands = [node.input(0)?, node.input_with_rank::<2>(builder, 1)?.0];
    let y = build_scaled_matmul(builder, node, operands)?;
    let beta = node.float_attr_or("beta", 1.0)?;
    let Some(bias) = node.optional_input(2)?.filter(|_| beta != 0.0) else { return Ok(y) };
    let bias = builder.binary_scalar(Binary::Mul, bias, beta)?;
    builder.binary(Binary::Add, y, bias)
}

fn convert_grouped_matmul(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let x = node.input_with_rank::<2>(builder, 0)?.0;
    let weights = node.input_with_rank::<3>(builder, 1)?.0;
    let group_indices = read_indices(builder, node, 2)?;
    let operands = [
        builder.reshape_axes(x, 1..1, [1, 1])?,
        builder.add(Op::Gather { axis: 0 }, &[weights, group_indices])?,
    ];
    let y = build_scaled_matmul(builder, node, operands)?;
    let y = builder.squeeze(y, 2)?;
    let bias = node
        .optional_input(3)?
        .map(|bias| builder.add(Op::Gather { axis: 0 }, &[bias, group_indices]))
        .transpose()?;
    apply_optional(builder, Binary::Add, y, bias)
}

/// Gaussian elimination with partial pivoting, one column at a time.
fn convert_det(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 2)?;
    let (row_axis, column_axis) = (shape.len() - 2, shape.len() - 1);
    ensure!(
        shape[row_axis] == shape[column_axis],
        "expected square matrices, got {}",
        builder.ty(x)
    );
    let order = require_size(&shape[row_axis])?;
    if order > MAX_DETERMINANT_ORDER {
        return Err(Error::unsupported(format!(
            "an order of {order} exceeds the limit of {MAX_DETERMINANT_ORDER}"
        )));
    }
    let mut submatrix = builder.cast(x, DType::F64)?;
    let mut factors = vec![builder.full(
        DType::F64,
        &builder.ty(x).with_axis(row_axis, 1).with_axis(column_axis, 1).shape,
        1.0,
    )?];
    for remaining_count in (0..order).rev() {
        let first_column = builder.slice(submatrix, column_axis, 0, 1)?;
        let magnitudes = builder.unary(Unary::Abs, first_column)?;
        let pivot_index = find_extremum_index(builder, magnitudes, row_axis, true)?;
        let gather_indices =
            builder.expand(pivot_index, &builder.ty(submatrix).with_axis(row_axis, 1).shape)?;
        let first_row = builder.slice(submatrix, row_axis, 0, 1)?;
        let pivot_row =
            builder.add(Op::GatherElements { axis: row_axis }, &[submatrix, gather_indices])?;
        let row_indices = build_iota(builder, remaining_count + 1, 1)?;
        let is_pivot_row = builder.binary(Binary::Equal, row_indices, pivot_index)?;
        let swapped = builder.select(is_pivot_row, first_row, submatrix)?;
        let pivot = builder.slice(pivot_row, column_axis, 0, 1)?;
        let is_unswapped = builder.binary_scalar(Binary::Equal, pivot_index, 0.0)?;
        let negated = builder.unary(Unary::Neg, pivot)?;
        factors.push(builder.select(is_unswapped, pivot, negated)?);
        let lower_rows = builder.slice(swapped, row_axis, 1, remaining_count)?;
        let is_nonzero = builder.cast(pivot, DType::Bool)?;
        let first_column = builder.slice(lower_rows, column_axis, 0, 1)?;
        let divisor = select_or_fill(builder, is_nonzero, pivot, 1.0)?;
        let multipliers = builder.binary(Binary::Div, first_column, divisor)?;
        let scaled_rows = builder.binary(Binary::Mul, multipliers, pivot_row)?;
        let eliminated = builder.binary(Binary::Sub, lower_rows, scaled_rows)?;
        submatrix = builder.slice(eliminated, column_axis, 1, remaining_count)?;
    }
    let determinant = fold_binary(builder, Binary::Mul, &factors)?;
    let determinant = builder.reshape(determinant, &shape[..row_axis])?;
    builder.cast(determinant, builder.ty(x).dtype)
}
