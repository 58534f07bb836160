//! Operators that compute on both floats and integers.

use std::cmp::Ordering;

use super::data_movement;
use super::indexing::{compute_broadcast_offsets, iter_axis_slices};
use crate::op::{Binary, Reduction, Unary};
use crate::{CompactSort, DType, Error, Result, Tensor};

/// The type that elements are computed in: `f64` for floats, and `i128` for integers and `Bool`.
pub(super) trait Number: Copy + PartialOrd + From<i32> {
    const LOWEST: Self;
    const HIGHEST: Self;
    fn read_tensor(x: &Tensor) -> Vec<Self>;
    fn write_tensor(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = Self>,
    ) -> Tensor;
    fn try_apply(self, function: Binary, other: Self) -> Option<Self>;

    fn apply(self, function: Binary, other: Self) -> Self {
        self.try_apply(function, other).unwrap_or(0.into())
    }

    fn reduce(reduction: Reduction, values: impl ExactSizeIterator<Item = Self>) -> Self {
        let count = i32::try_from(values.len()).unwrap_or(i32::MAX).into();
        let (identity, function) = match reduction {
            Reduction::Sum | Reduction::Mean => (0.into(), Binary::Add),
            Reduction::Product => (1.into(), Binary::Mul),
            Reduction::Max => (Self::LOWEST, Binary::Max),
            Reduction::Min => (Self::HIGHEST, Binary::Min),
        };
        let accumulator =
            values.fold(identity, |accumulator, value| accumulator.apply(function, value));
        if reduction == Reduction::Mean {
            accumulator.apply(Binary::Div, count)
        } else {
            accumulator
        }
    }
}

impl Number for f64 {
    const LOWEST: f64 = f64::NEG_INFINITY;
    const HIGHEST: f64 = f64::INFINITY;

    fn read_tensor(x: &Tensor) -> Vec<f64> {
        x.to_f64s()
    }

    fn write_tensor(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = f64>,
    ) -> Tensor {
        Tensor::from_f64s(dtype, shape, values)
    }

    #[inline]
    fn try_apply(self, function: Binary, other: f64) -> Option<f64> {
        Some(function.apply_float(self, other))
    }
}

impl Number for i128 {
    const LOWEST: i128 = i64::MIN as i128;
    const HIGHEST: i128 = u64::MAX as i128;

    fn read_tensor(x: &Tensor) -> Vec<i128> {
        let extend =
            |value: i64| if x.dtype() == DType::U64 { (value as u64).into() } else { value.into() };
        x.to_i64s().into_iter().map(extend).collect()
    }

    fn write_tensor(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = i128>,
    ) -> Tensor {
        Tensor::from_i64s(dtype, shape, values.into_iter().map(|value| value as i64))
    }

    fn try_apply(self, function: Binary, other: i128) -> Option<i128> {
        // Wrapping to 66 bits preserves every element type's result, and prevents overflow.
        function.apply_integer(self, other).map(|result| result << 62 >> 62)
    }
}

/// Evaluates an expression with a type name bound to a tensor's [`Number`].
macro_rules! with_number {
    ($tensor:expr, $name:ident => $body:expr) => {
        if $tensor.dtype().is_float() {
            type $name = f64;
            $body
        } else {
            type $name = i128;
            $body
        }
    };
}

pub(super) fn unary(function: Unary, x: &Tensor) -> Tensor {
    let dtype = function.result_dtype(x.dtype());
    if x.dtype().is_float() {
        f64::write_tensor(
            dtype,
            x.shape(),
            f64::read_tensor(x).into_iter().map(|x| function.apply_float(x)),
        )
    } else {
        i128::write_tensor(
            dtype,
            x.shape(),
            i128::read_tensor(x).into_iter().map(|x| function.apply_integer(x)),
        )
    }
}

pub(super) fn binary(function: Binary, a: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
    // Large weights pass through here, so the offset table has one entry per row, not per element.
    let (&len, outer) = shape.split_last().unwrap_or((&1, &[]));
    let [lhs_offsets, rhs_offsets] = [a, b].map(|x| {
        let width = x.shape().last().copied().unwrap_or(1);
        let rows = compute_broadcast_offsets(&x.shape()[..outer.len()], outer).into_iter();
        rows.flat_map(move |row| (0..len).map(move |i| row * width + i.min(width - 1)))
    });
    with_number!(a, N => {
        let (lhs, rhs, mut is_defined) = (N::read_tensor(a), N::read_tensor(b), true);
        let results = lhs_offsets.zip(rhs_offsets).map(|(i, j)| {
            let result = lhs[i].try_apply(function, rhs[j]);
            is_defined &= result.is_some();
            result.unwrap_or(0.into())
        });
        let result = N::write_tensor(function.result_dtype(a.dtype()), shape, results);
        is_defined.then_some(result).ok_or_else(|| Error::invalid("integer division by zero"))
    })
}

pub(super) fn cast(x: &Tensor, dtype: DType) -> Tensor {
    if x.dtype().is_float() || dtype.is_float() {
        f64::write_tensor(dtype, x.shape(), f64::read_tensor(x))
    } else {
        i128::write_tensor(dtype, x.shape(), i128::read_tensor(x))
    }
}

pub(super) fn reduce(reduction: Reduction, x: &Tensor, shape: &[usize]) -> Tensor {
    with_number!(x, N => {
        let mut groups = vec![Vec::new(); shape.iter().product()];
        compute_broadcast_offsets(shape, x.shape()).into_iter().zip(N::read_tensor(x)).for_each(|(offset, value)| groups[offset].push(value));
        N::write_tensor(x.dtype(), shape, groups.into_iter().map(|group| N::reduce(reduction, group.into_iter())))
    })
}

pub(super) fn cumsum(x: &Tensor, axis: usize) -> Tensor {
    with_number!(x, N => {
        let mut values = N::read_tensor(x);
        for offsets in iter_axis_slices(x.shape(), axis) {
            for pair in offsets.windows(2) {
                values[pair[1]] = values[pair[1]].apply(Binary::Add, values[pair[0]]);
            }
        }
        N::write_tensor(x.dtype(), x.shape(), values)
    })
}

pub(super) fn top_k(
    x: &Tensor,
    axis: usize,
    largest: bool,
    shape: &[usize],
) -> Result<Vec<Tensor>> {
    /// NaN compares greater than every number.
    fn compare_values<N: Number>(a: N, b: N) -> Ordering {
        let is_nan = |value: N| value.partial_cmp(&value).is_none();
        a.partial_cmp(&b).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
    }
    let mut indices = vec![0; shape.iter().product()];
    with_number!(x, N => {
        let values = N::read_tensor(x);
        for (input_offsets, output_offsets) in iter_axis_slices(x.shape(), axis).zip(iter_axis_slices(shape, axis)) {
            let mut ranked: Vec<_> = (0..input_offsets.len()).collect();
            ranked.compact_sort_by(|&a, &b| {
                let ascending = compare_values(values[input_offsets[a]], values[input_offsets[b]]);
                if largest { ascending.reverse() } else { ascending }
            });
            output_offsets.into_iter().zip(ranked).for_each(|(offset, index)| indices[offset] = index as i64);
        }
    });
    let indices = Tensor::from_elements(shape, indices);
    Ok(vec![data_movement::gather_elements(x, &indices, axis)?, indices])
}

pub(super) fn matmul(a: &Tensor, b: &Tensor, shape: &[usize]) -> Tensor {
    let batch_rank = shape.len() - 2;
    let (m, k, n) = (shape[batch_rank], a.shape()[batch_rank + 1], shape[batch_rank + 1]);
    let [lhs_offsets, rhs_offsets] =
        [a, b].map(|x| compute_broadcast_offsets(&x.shape()[..batch_rank], &shape[..batch_rank]));
    with_number!(a, N => {
        let (lhs, rhs) = (N::read_tensor(a), N::read_tensor(b));
        let mut accumulators = vec![N::from(0); lhs_offsets.len() * m * n];
        for (row, accumulators) in accumulators.chunks_mut(n.max(1)).enumerate() {
            for i in 0..k {
                let scale = lhs[(lhs_offsets[row / m] * m + row % m) * k + i];
                for (accumulator, &value) in accumulators.iter_mut().zip(&rhs[(rhs_offsets[row / m] * k + i) * n..]) {
                    *accumulator = accumulator.apply(Binary::Add, scale.apply(Binary::Mul, value));
                }
            }
        }
        N::write_tensor(a.dtype(), shape, accumulators)
    })
}
