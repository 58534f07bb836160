//! Reductions, pooling, softmax and normalization.

use pulsenn_graph::op::{Binary, Reduction};

use super::Lowering;
use crate::ir::{Dispatch, Expression, KernelOp, ReduceKind, ReduceOp, Window};

/// Softmax and normalization re-evaluate an operand of up to this many terms in each pass.
const MAX_RECOMPUTED_TERMS: usize = 12;
/// With fewer rows than this, adjacent threads take elements of one row in any layout.
const MIN_ROWS_ACROSS_THREADS: usize = 8;

impl Lowering<'_> {
    /// Defers the kernel for `kind` over `axes` of `operand`. The result is in row-major order.
    pub(super) fn defer_reduce(
        &mut self,
        kind: ReduceKind,
        operand: Expression,
        axes: &[usize],
    ) -> Expression {
        let (reduced_axes, row_axes): (Vec<_>, Vec<_>) =
            (0..operand.shape.len()).partition(|axis| axes.contains(axis));
        let is_across_rows = operand.innermost_axis().is_some_and(|axis| row_axes.contains(&axis))
            && operand.count_along(&row_axes) >= MIN_ROWS_ACROSS_THREADS;
        let op = KernelOp::Reduce(ReduceOp { kind, row_axes, reduced_axes, is_across_rows });
        let dtype = operand.dtype();
        self.defer_dispatch(Dispatch::new(op, vec![operand], Vec::new()), dtype)
    }

    pub(super) fn defer_sum(&mut self, operand: Expression, axes: &[usize]) -> Expression {
        self.defer_reduce(ReduceKind::Reduce(Reduction::Sum), operand, axes)
    }

    /// Applies `kind` over `axes` of `x`. The result keeps the memory layout of `x`.
    pub(super) fn lower_row_op(
        &mut self,
        kind: ReduceKind,
        x: &Expression,
        axes: &[usize],
    ) -> Expression {
        let is_single_pass = matches!(kind, ReduceKind::Reduce(_));
        let x = match is_single_pass || x.term.term_count <= MAX_RECOMPUTED_TERMS {
            true => self.materialize_if_pending(x).upcast(),
            false => self.materialize(x).upcast(),
        };
        let dim_order = x.dim_order();
        let axes: Vec<_> =
            (0..dim_order.len()).filter(|&axis| axes.contains(&dim_order[axis])).collect();
        self.defer_reduce(kind, x.transpose(&dim_order), &axes).transpose_inverse(&dim_order)
    }

    /// Reduces `axes` of `x` to size 1.
    pub(super) fn lower_reduce(
        &mut self,
        reduction: Reduction,
        x: &Expression,
        axes: &[usize],
    ) -> Expression {
        let result = self.lower_row_op(ReduceKind::Reduce(reduction), x, axes);
        if reduction != Reduction::Mean {
            return result;
        }
        result.binary_scalar(Binary::Div, (x.element_count() / result.element_count()) as f64)
    }

    /// Pools `x`, which is `[batch, channels, spatial..]`, with one of `windows` per spatial axis.
    pub(super) fn lower_pool(
        &mut self,
        reduction: Reduction,
        x: &Expression,
        windows: &[Window],
    ) -> Expression {
        let mut unfolded = self.materialize_unless_cheap(x);
        for (index, &window) in windows.iter().enumerate() {
            unfolded = unfolded.unfold(2 + 2 * index, window);
        }
        let window_axes: Vec<_> = (0..windows.len()).map(|index| 3 + 2 * index).collect();
        let result_axes = (0..unfolded.shape.len()).filter(|axis| !window_axes.contains(axis));
        let result_axes: Vec<_> = result_axes.map(Some).collect();
        self.lower_reduce(reduction, &unfolded, &window_axes).select_axes(&result_axes)
    }
}
