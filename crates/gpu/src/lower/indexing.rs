//! Scatter, cumulative sum and top-k.

use pulsenn_graph::op::{Binary, Reduction, Unary};
use pulsenn_graph::{DType, Tensor};

use super::Lowering;
use crate::ir::{Buffer, Dispatch, Expression, KernelOp};

/// The top-k kernel compares all pairs of a row. The CPU sorts a longer row faster.
const MAX_TOP_K_ROW_LEN: usize = 4096;
/// The scatter kernel applies its updates serially. The CPU applies more than this many faster.
const MAX_SCATTER_UPDATES: usize = 1 << 14;

/// For each flat index over `sizes`, the last of the tuples in `indices` that addresses it, or -1.
/// Returns `None` if a tuple is out of range.
fn find_last_updates(sizes: &[usize], indices: &Tensor) -> Option<Tensor> {
    let mut last_updates = vec![-1; sizes.iter().product()];
    for (update_index, tuple) in (0..).zip(indices.to_i64s().chunks(sizes.len())) {
        let flat_index = tuple.iter().zip(sizes).try_fold(0, |outer, (&index, &len)| {
            let len = len as i64;
            (-len..len).contains(&index).then(|| outer * len + index.rem_euclid(len))
        })?;
        last_updates[flat_index as usize] = update_index;
    }
    Some(Tensor::vector::<i32>(&last_updates))
}

impl Lowering<'_> {
    /// Returns `x` as a matrix `[axis, all other axes]`, and the permutation that this applied.
    fn flatten_around_axis(&mut self, x: &Expression, axis: usize) -> (Expression, Vec<usize>) {
        let x = self.materialize_unless_cheap(x).upcast();
        let mut permutation = x.dim_order();
        permutation.retain(|&other| other != axis);
        permutation.insert(0, axis);
        let shape = [x.shape[axis], x.element_count() / x.shape[axis]];
        (x.transpose(&permutation).reshape(&shape), permutation)
    }

    pub(super) fn lower_cumsum(&mut self, x: &Expression, axis: usize) -> Expression {
        let (matrix, permutation) = self.flatten_around_axis(x, axis);
        let dtype = matrix.dtype();
        let output = Buffer::new_scratch(dtype, &x.shape);
        self.push_dispatch(Dispatch::new(KernelOp::CumSum, vec![matrix], vec![output.clone()]));
        Expression::load(output, dtype, &x.transpose(&permutation).shape)
            .transpose_inverse(&permutation)
    }

    /// The index of the first maximum along `axis`. NaN ranks above every number.
    fn lower_argmax(&mut self, x: &Expression, axis: usize) -> Expression {
        let (x, maximum) = (x.upcast(), self.lower_reduce(Reduction::Max, x, &[axis]));
        let mut is_maximum = x.binary(Binary::Equal, &self.materialize(&maximum));
        // The maximum is NaN if any element is.
        if x.dtype() == DType::F32 {
            is_maximum = is_maximum.binary(Binary::Or, &x.unary(Unary::IsNan));
        }
        let index = Expression::iota(&x.shape, axis);
        let candidates = is_maximum.select(&index, &index.full_like(x.shape[axis] as f64 - 1.0));
        self.lower_reduce(Reduction::Min, &candidates, &[axis])
    }

    /// Returns the values and their indices, or `None` if `axis` exceeds the kernel's limit.
    pub(super) fn lower_top_k(
        &mut self,
        x: &Expression,
        axis: usize,
        k: usize,
        largest: bool,
    ) -> Option<Vec<Expression>> {
        let (row_len, x) = (x.shape[axis], self.materialize_unless_cheap(x));
        let indices = if k == 1 && largest {
            self.lower_argmax(&x, axis)
        } else if row_len <= MAX_TOP_K_ROW_LEN {
            let (matrix, mut permutation) = self.flatten_around_axis(&x, axis);
            let output = Buffer::new_scratch(DType::I32, &[matrix.shape[1], k]);
            let (op, rows) = (KernelOp::TopK { k, largest }, matrix.transpose_matrices());
            self.push_dispatch(Dispatch::new(op, vec![rows], vec![output.clone()]));
            permutation.rotate_left(1);
            let shape = x.slice(axis, 0, k, 1).transpose(&permutation).shape;
            Expression::load(output, DType::I32, &shape).transpose_inverse(&permutation)
        } else {
            return None;
        };
        let indices = self.materialize(&indices).cast(DType::I64);
        Some(vec![x.gather_axis(axis, &indices.check_index(row_len, &self.origin)), indices])
    }

    /// Returns `None` if there is no kernel for `combine` or for this many updates. With
    /// `constant_indices` and no `combine`, the scatter becomes a gather.
    pub(super) fn lower_scatter(
        &mut self,
        data: &Expression,
        indices: &Expression,
        updates: &Expression,
        constant_indices: Option<&Tensor>,
        combine: Option<Binary>,
    ) -> Option<Expression> {
        let indexed_sizes = &data.shape[..*indices.shape.last()?];
        let row_count: usize = indexed_sizes.iter().product();
        let row_len = data.element_count() / row_count;
        let update_count = indices.element_count() / indexed_sizes.len();
        let mut matrices = [(data, row_count), (updates, update_count)]
            .map(|(x, row_count)| self.materialize_if_pending(x).reshape(&[row_count, row_len]));
        if combine.is_none()
            && let Some(indices) = constant_indices
            && let Some(last_updates) = find_last_updates(indexed_sizes, indices)
        {
            let last_updates =
                Expression::from_tensor(&last_updates).unsqueeze(1).expand(&[row_count, row_len]);
            let is_unchanged = last_updates.binary_scalar(Binary::Less, 0.0);
            let update_rows = last_updates.binary_scalar(Binary::Max, 0.0);
            let result = self.combine_within_limits(&mut matrices, |x| {
                is_unchanged.select(&x[0], &x[1].gather_axis(0, &update_rows))
            });
            return Some(result.reshape(&data.shape));
        }
        let is_supported =
            matches!(combine, None | Some(Binary::Add | Binary::Mul | Binary::Min | Binary::Max));
        if update_count > MAX_SCATTER_UPDATES || !is_supported {
            return None;
        }
        let [matrix, updates] = matrices.each_ref().map(Expression::upcast);
        let indices =
            self.materialize_unless_cheap(indices).reshape(&[update_count, indexed_sizes.len()]);
        let get_index = |axis: usize| {
            indices.slice(1, axis as i64, 1, 1).check_index(indexed_sizes[axis], &self.origin)
        };
        let rows = (1..indexed_sizes.len()).fold(get_index(0), |outer, axis| {
            let scaled = outer.binary_scalar(Binary::Mul, indexed_sizes[axis] as f64);
            scaled.binary(Binary::Add, &get_index(axis))
        });
        let output = self.copy_to_buffer(&matrix);
        let op = KernelOp::Scatter { row_count, combine };
        self.push_dispatch(Dispatch::new(op, vec![rows, updates], vec![output.clone()]));
        Some(Expression::load(output, matrix.dtype(), &data.shape))
    }
}
