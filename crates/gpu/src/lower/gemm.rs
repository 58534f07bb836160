//! Matrix multiplication and convolution, as contractions of two expressions (implicit GEMM).

use pulsenn_graph::DType;
use pulsenn_graph::op::Binary;

use super::Lowering;
use super::gemm_tiling::GemmSizes;
use crate::ir::{
    AffineMap, Buffer, Dispatch, Expression, GemmAxes, GemmOp, KernelOp, StorageClass,
    WeightPacking, Window,
};

/// With M or N at most this, a tile would be mostly padding, and the reduce kernel runs a GEMV.
pub(super) const MAX_GEMV_ROWS: usize = 4;
/// From this many input channels on, a convolution first copies its input to channels-last.
const MIN_CHANNELS_FOR_TRANSPOSE: usize = 16;

/// The role of an axis in a GEMM.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Batch,
    M,
    N,
    K,
}

/// Returns `x` with each weight that it reads in full repacked with its axes in `dim_order`. With
/// `to_fp16`, an `x` that is a single `F32` load is stored as `F16`.
pub(super) fn pack_weights(x: &Expression, dim_order: &[usize], to_fp16: bool) -> Expression {
    let to_fp16 = to_fp16 && x.dtype() == DType::F32 && x.as_load().is_some();
    let repack = |load: &Expression| {
        let (buffer, map) = load.as_load()?;
        let StorageClass::Weight(tensor, None) = buffer.storage_class() else { return None };
        let axes = load.shape.iter().zip(&map.strides);
        let shape: Vec<_> = axes.map(|(&len, &stride)| if stride == 0 { 1 } else { len }).collect();
        let transposed = load.expand(&shape).transpose(dim_order);
        let (shape, source_map) = (transposed.shape.clone(), transposed.as_load()?.1.clone());
        let reads_all = transposed.element_count() == tensor.len()
            && source_map.offset == 0
            && source_map.max_value(&shape) == Some(tensor.len() - 1);
        if !reads_all || (source_map == AffineMap::row_major(&shape) && !to_fp16) {
            return None;
        }
        let dtype = if to_fp16 { DType::F16 } else { load.dtype() };
        let packing = Some(WeightPacking { shape, source_map, to_fp16 });
        let buffer =
            Buffer::new(StorageClass::Weight(tensor.clone(), packing), tensor.len() * dtype.size());
        Some(Expression::load(buffer, dtype, &transposed.shape).transpose_inverse(dim_order))
    };
    x.replace_loads(false, &repack).cast(x.dtype())
}

impl Lowering<'_> {
    /// Whether a GEMM may round `operands` to `f16`: the precision permits it, or it is exact.
    pub(super) fn allows_fp16(&self, operands: &[Expression]) -> bool {
        self.compiler.allows_fp16 || operands.iter().all(Expression::is_exact_in_fp16)
    }

    /// Sums `lhs * rhs` over the K axes, which come last and are removed. Both operands have one
    /// axis for each of `roles`.
    fn lower_contraction(
        &mut self,
        lhs: &Expression,
        rhs: &Expression,
        roles: &[Role],
        allows_fp16: bool,
    ) -> Expression {
        // Axis 0 is the split-K index.
        let terms = lhs.binary(Binary::Mul, rhs).unsqueeze(0);
        let find_axes = |role: Role| -> Vec<_> {
            (0..terms.shape.len())
                .filter(|&axis| axis.checked_sub(1).map_or(Role::Batch, |axis| roles[axis]) == role)
                .collect()
        };
        let [batch, m, n, k] = [Role::Batch, Role::M, Role::N, Role::K].map(find_axes);
        let sizes = GemmSizes {
            batch_count: terms.count_along(&batch),
            m: terms.count_along(&m),
            n: terms.count_along(&n),
            k: terms.count_along(&k),
        };
        let (dtype, mut shape) = (terms.dtype(), terms.shape.clone());
        let result_shape = shape[1..shape.len() - k.len()].to_vec();
        if sizes.m.min(sizes.n) <= MAX_GEMV_ROWS || dtype == DType::I64 {
            return self.defer_sum(terms, &k).reshape(&result_shape);
        }
        let (tile, split_len) = self.select_gemm_tile(sizes, allows_fp16 && dtype == DType::F32);
        shape[0] = sizes.k.div_ceil(split_len);
        let operands = [lhs, rhs].map(|operand| operand.unsqueeze(0).expand(&shape)).into();
        let op = KernelOp::Gemm(GemmOp { axes: GemmAxes { batch, m, n, k }, tile, split_len });
        let mut result = self.defer_dispatch(Dispatch::new(op, operands, Vec::new()), dtype);
        if shape[0] > 1 {
            result = self.defer_sum(result, &[0]);
        }
        result.reshape(&result_shape)
    }

    pub(super) fn lower_matmul(
        &mut self,
        lhs: &Expression,
        rhs: &Expression,
        allows_fp16: bool,
    ) -> Expression {
        let batch_rank = lhs.shape.len() - 2;
        // A batch axis along which the rhs is broadcast extends M.
        let get_role = |axis: usize| if rhs.varies_along(axis) { Role::Batch } else { Role::M };
        let roles: Vec<_> =
            (0..batch_rank).map(get_role).chain([Role::M, Role::N, Role::K]).collect();
        let m_axes: Vec<_> = (0..=batch_rank).filter(|&axis| roles[axis] == Role::M).collect();
        let mut prepare_operand =
            |x: &Expression, reads_per_element: usize| match reads_per_element <= MAX_GEMV_ROWS {
                true => self.materialize_if_pending(x),
                false => self.materialize_unless_cheap(x),
            };
        let (m, n) = (lhs.count_along(&m_axes), rhs.shape[batch_rank + 1]);
        let (lhs, mut rhs) = (prepare_operand(lhs, n), prepare_operand(rhs, m));
        if allows_fp16 {
            rhs = pack_weights(&rhs, &rhs.dim_order(), true);
        }
        let with_batch_axes = |matrix_axes: [Option<usize>; 3]| -> Vec<_> {
            (0..batch_rank).map(Some).chain(matrix_axes).collect()
        };
        let (row_axis, column_axis) = (Some(batch_rank), Some(batch_rank + 1));
        let lhs = lhs.select_axes(&with_batch_axes([row_axis, None, column_axis]));
        let rhs = rhs.select_axes(&with_batch_axes([None, column_axis, row_axis]));
        self.lower_contraction(&lhs, &rhs, &roles, allows_fp16)
    }

    /// Convolves `x`, with one of `windows` per spatial axis. The result is stored channels-last.
    pub(super) fn lower_conv(
        &mut self,
        x: &Expression,
        weights: &Expression,
        windows: &[Window],
        group_count: usize,
    ) -> Expression {
        let spatial_rank = windows.len();
        let allows_fp16 = self.allows_fp16(&[x.clone(), weights.clone()]);
        let (output_channels, input_channels) = (weights.shape[0] / group_count, weights.shape[1]);
        let channels_last: Vec<_> = [0].into_iter().chain(2..spatial_rank + 2).chain([1]).collect();
        let mut x = self.materialize_unless_cheap(x);
        let weights = self.materialize_unless_cheap(weights);
        if windows.iter().any(|window| window.size > 1)
            && output_channels > MAX_GEMV_ROWS
            && input_channels >= MIN_CHANNELS_FOR_TRANSPOSE
            && x.innermost_axis() != Some(1)
        {
            x = self.copy_with_layout(&x, &channels_last);
        }
        let split_groups = |x: &Expression, axis: usize| {
            let mut shape = x.shape.clone();
            shape.splice(axis..=axis, [group_count, x.shape[axis] / group_count]);
            x.reshape(&shape)
        };
        // [batch, groups, input channels, (positions, taps) for each spatial axis]
        let mut x = split_groups(&x, 1);
        for (index, &window) in windows.iter().enumerate() {
            x = x.unfold(3 + 2 * index, window);
        }
        // [groups, output channels, input channels, taps for each spatial axis]
        let weights = split_groups(&weights, 0);

        let (mut roles, mut x_axes, mut weight_axes) = (Vec::new(), Vec::new(), Vec::new());
        let mut add_axis = |role: Role, x_axis: Option<usize>, weight_axis: Option<usize>| {
            roles.push(role);
            x_axes.push(x_axis);
            weight_axes.push(weight_axis);
        };
        add_axis(Role::M, Some(0), None);
        (0..spatial_rank).for_each(|index| add_axis(Role::M, Some(3 + 2 * index), None));
        add_axis(Role::Batch, Some(1), Some(0));
        add_axis(Role::N, None, Some(1));
        (0..spatial_rank).for_each(|index| add_axis(Role::K, Some(4 + 2 * index), Some(3 + index)));
        add_axis(Role::K, Some(2), Some(2));

        // Adjacent threads take adjacent output channels, so that axis is packed innermost.
        let weight_order: Vec<_> =
            (0..roles.len()).map(|axis| (axis + spatial_rank + 3) % roles.len()).collect();
        let weights = weights.select_axes(&weight_axes);
        let weights = pack_weights(&weights, &weight_order, self.compiler.allows_fp16);
        let y = self.lower_contraction(&x.select_axes(&x_axes), &weights, &roles, allows_fp16);
        let shape = [&y.shape[..=spatial_rank], &[group_count * output_channels]].concat();
        y.reshape(&shape).transpose_inverse(&channels_last)
    }
}
