//! Constructors for common nodes, each named after its operator.

use crate::op::{Binary, PadMode, Reduction, Unary};
use crate::{Builder, CompactSort, DType, Dim, Op, Result, Value, ensure};

impl Builder {
    /// Applies `function` to each element of `x`.
    pub fn unary(&mut self, function: Unary, x: Value) -> Result<Value> {
        self.add(Op::Unary(function), &[x])
    }

    /// Applies `function` to `a` and `b`, which broadcast as in NumPy.
    pub fn binary(&mut self, function: Binary, a: Value, b: Value) -> Result<Value> {
        self.add_broadcast(Op::Binary(function), &[a, b])
    }

    /// Applies `function` to `x` and the scalar `value`, converted to the type of `x`.
    pub fn binary_scalar(&mut self, function: Binary, x: Value, value: f64) -> Result<Value> {
        let value = self.scalar(self.ty(x).dtype, value);
        self.binary(function, x, value)
    }

    /// `a` where `condition` holds and `b` elsewhere, broadcast as in NumPy.
    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Result<Value> {
        self.add_broadcast(Op::Select, &[condition, a, b])
    }

    /// A batched matrix multiplication, whose batch axes broadcast as in NumPy.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.add_broadcast(Op::MatMul, &[a, b])
    }

    fn add_broadcast(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        let rank = inputs.iter().map(|&value| self.ty(value).rank()).max().unwrap_or(0);
        let inputs = inputs.iter().map(|&value| self.with_rank(value, rank));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        self.add(op, &inputs)
    }

    /// Adds leading axes of size 1 until `x` has at least `rank`.
    pub fn with_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        let Some(missing @ 1..) = rank.checked_sub(self.ty(x).rank()) else { return Ok(x) };
        let shape = [&vec![Dim::from(1); missing], self.shape(x)].concat();
        self.reshape(x, shape)
    }

    /// Converts the elements of `x` to `dtype`.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.add(Op::Cast(dtype), &[x])
    }

    /// The same elements in another shape.
    pub fn reshape<D: Into<Dim>>(
        &mut self,
        x: Value,
        shape: impl IntoIterator<Item = D>,
    ) -> Result<Value> {
        self.add(Op::Reshape(shape.into_iter().map(Into::into).collect()), &[x])
    }

    /// Replaces the range `axes` by axes of `sizes`, which must have the same element count.
    pub fn reshape_axes<D: Into<Dim>>(
        &mut self,
        x: Value,
        axes: std::ops::Range<usize>,
        sizes: impl IntoIterator<Item = D>,
    ) -> Result<Value> {
        ensure!(axes.end <= self.ty(x).rank(), "{} has no axes {axes:?}", self.ty(x));
        let mut shape = self.shape(x).to_vec();
        shape.splice(axes, sizes.into_iter().map(Into::into));
        self.reshape(x, shape)
    }

    /// Inserts `axis`, with size 1.
    pub fn unsqueeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.reshape_axes(x, axis..axis, [1])
    }

    /// Removes `axis`, which must have size 1.
    pub fn squeeze(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.reshape_axes(x, axis..axis + 1, [0; 0])
    }

    /// Permutes the axes: axis `i` of the result is axis `perm[i]` of `x`.
    pub fn transpose(&mut self, x: Value, perm: &[usize]) -> Result<Value> {
        self.add(Op::Transpose(perm.to_vec()), &[x])
    }

    /// Moves axis `from` to position `to`, and preserves the order of the others.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let mut perm: Vec<_> = (0..self.ty(x).rank()).filter(|&axis| axis != from).collect();
        perm.insert(to.min(perm.len()), from);
        self.transpose(x, &perm)
    }

    /// Broadcasts `x` to exactly `shape`.
    pub fn expand(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let x = self.with_rank(x, shape.len())?;
        self.add(Op::Expand(shape.to_vec()), &[x])
    }

    /// A tensor of `shape` filled with `value`.
    pub fn full(&mut self, dtype: DType, shape: &[Dim], value: f64) -> Result<Value> {
        let value = self.scalar(dtype, value);
        self.expand(value, shape)
    }

    /// The `len` consecutive indices of `axis` from `start`.
    pub fn slice(
        &mut self,
        x: Value,
        axis: usize,
        start: impl Into<Dim>,
        len: impl Into<Dim>,
    ) -> Result<Value> {
        self.add(Op::Slice { axis, start: start.into(), len: len.into(), step: 1 }, &[x])
    }

    /// Selects `index` along `axis`, and removes the axis.
    pub fn index(&mut self, x: Value, axis: usize, index: impl Into<Dim>) -> Result<Value> {
        let slice = self.slice(x, axis, index, 1)?;
        self.squeeze(slice, axis)
    }

    /// Reverses `axis`.
    pub fn reverse(&mut self, x: Value, axis: usize) -> Result<Value> {
        ensure!(axis < self.ty(x).rank(), "{} has no axis {axis}", self.ty(x));
        let len = self.shape(x)[axis].clone();
        self.add(Op::Slice { axis, start: &len - 1, len, step: -1 }, &[x])
    }

    /// Concatenates `parts` along `axis`.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        self.add(Op::Concat { axis }, parts)
    }

    /// Concatenates `parts` along a new `axis`.
    pub fn stack(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        let parts =
            parts.iter().map(|&part| self.unsqueeze(part, axis)).collect::<Result<Vec<_>>>()?;
        self.concat(&parts, axis)
    }

    /// Pads `axis`. A constant negative amount crops, after the other end has been padded.
    pub fn pad(
        &mut self,
        x: Value,
        axis: usize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
        mode: PadMode,
    ) -> Result<Value> {
        let split = |amount: Dim| match amount.known() {
            Some(..0) => (Dim::from(0), -amount),
            _ => (amount, Dim::from(0)),
        };
        let ((before, crop_before), (after, crop_after)) =
            (split(before.into()), split(after.into()));
        let padded = self.add(Op::Pad { axis, before, after, mode }, &[x])?;
        let len = &self.shape(padded)[axis] - &crop_before - crop_after;
        self.slice(padded, axis, crop_before, len)
    }

    /// Reduces `axes`, in any order, to size 1.
    pub fn reduce(&mut self, reduction: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        let mut axes = axes.to_vec();
        axes.compact_sort_by(Ord::cmp);
        self.add(Op::Reduce { reduction, axes }, &[x])
    }
}
