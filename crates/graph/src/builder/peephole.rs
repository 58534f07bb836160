//! Peephole rules, which look only at a new node and the producers of its operands.

use crate::op::{Binary, PadMode, Unary};
use crate::{Builder, DType, Dim, Op, Result, Sign, Type, Value};

impl Builder {
    /// A simpler value that equals `op` applied to `inputs`, whose type is `ty`.
    pub(super) fn apply_peephole(
        &mut self,
        op: &Op,
        inputs: &[Value],
        ty: &Type,
    ) -> Result<Option<Value>> {
        let Some(&x) = inputs.first() else { return Ok(None) };
        let has_same_type = self.ty(x) == ty;
        let producer_op = self
            .producer(x)
            .map(|node| (node.op.clone(), node.inputs.first().copied().unwrap_or(x)));
        let result = match (op, producer_op) {
            (
                Op::Cast(_) | Op::Reshape(_) | Op::Expand(_) | Op::Pad { .. } | Op::Reduce { .. },
                _,
            ) if has_same_type => x,
            (Op::Slice { start, .. }, _) if has_same_type && start.is(0) => x,
            // A slice of `min(size, T)` rows becomes one of `T` rows, with a guard.
            (Op::Slice { axis, start, len, step: 1 }, _)
                if start.is(0) && match_clamped_symbol(len, &self.shape(x)[*axis]).is_some() =>
            {
                let len =
                    match_clamped_symbol(len, &self.shape(x)[*axis]).unwrap_or_else(|| len.clone());
                self.slice(x, *axis, 0, len)?
            }
            (Op::Reshape(shape), Some((Op::Reshape(_), source))) => self.reshape(source, shape)?,
            (Op::Transpose(perm), Some((Op::Transpose(inner_attribute), source))) => self
                .transpose(
                    source,
                    &perm.iter().map(|&axis| inner_attribute[axis]).collect::<Vec<_>>(),
                )?,
            (Op::Transpose(perm), _)
                if perm.iter().filter(|&&a| !self.shape(x)[a].is(1)).is_sorted() =>
            {
                self.reshape(x, &ty.shape)?
            }
            (Op::Expand(shape), Some((Op::Expand(_), source))) => self.expand(source, shape)?,
            (
                Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. },
                Some((Op::Expand(_), source)),
            ) if self.ty(source).element_count().is(1) => {
                let scalar = self.reshape(source, [0; 0])?;
                self.expand(scalar, &ty.shape)?
            }
            (
                Op::Slice { axis, start, len, step },
                Some((
                    Op::Slice { axis: inner_axis, start: inner_start, step: inner_step, .. },
                    source,
                )),
                // A static slice is not merged, so that a stream need retain only that slice.
            ) if *axis == inner_axis
                && (start.known().is_some() || self.shape(x)[inner_axis].known().is_none()) =>
            {
                let (start, step) =
                    (inner_start + start * inner_step, step.saturating_mul(inner_step));
                self.add(Op::Slice { axis: *axis, start, len: len.clone(), step }, &[source])?
            }
            (Op::Slice { axis, start, len, step }, _) if len.is(1) && *step != 1 => {
                self.slice(x, *axis, start, 1)?
            }
            (
                Op::Slice { axis, start, len, step: 1 },
                Some((Op::Concat { axis: inner_axis }, _)),
            ) if *axis == inner_axis => {
                return self.simplify_slice_of_concat(x, *axis, start, len);
            }
            (
                Op::Pad { axis, before, after, mode: mode @ PadMode::Constant(_) },
                Some((
                    Op::Pad { axis: inner_axis, before: a, after: b, mode: inner_attribute },
                    source,
                )),
            ) if (*axis, *mode) == (inner_axis, inner_attribute) => {
                self.pad(source, *axis, before + a, after + b, *mode)?
            }
            (Op::Concat { axis }, _) => {
                let parts: Vec<_> =
                    inputs.iter().copied().filter(|&part| !self.shape(part)[*axis].is(0)).collect();
                match parts.len() {
                    1 => parts[0],
                    len if len == 0 || len == inputs.len() => return Ok(None),
                    _ => self.concat(&parts, *axis)?,
                }
            }
            (Op::Gather { axis }, _) => {
                return self.simplify_scalar_gather(x, *axis, inputs[1], ty);
            }
            (Op::Binary(function), _) => {
                return self.simplify_scalar_operand(*function, inputs, ty);
            }
            _ => return Ok(None),
        };
        Ok(Some(result))
    }

    /// Slices an operand of the concatenation directly, if the slice lies within that operand.
    fn simplify_slice_of_concat(
        &mut self,
        concat_result: Value,
        axis: usize,
        start: &Dim,
        len: &Dim,
    ) -> Result<Option<Value>> {
        /// Searching longer lists for each of as many slices would take quadratic time.
        const MAX_PARTS: usize = 256;
        let mut start = start.clone();
        let node = self.producer(concat_result).filter(|node| node.inputs.len() <= MAX_PARTS);
        for part in node.map(|node| node.inputs.clone()).unwrap_or_default() {
            let size = &self.shape(part)[axis];
            if start.sign() == Sign::NonNegative
                && (size - &start - len).sign() == Sign::NonNegative
            {
                return self.slice(part, axis, start, len).map(Some);
            }
            start = start - size;
        }
        Ok(None)
    }

    /// Rewrites a gather of one constant or symbolic index as a slice.
    fn simplify_scalar_gather(
        &mut self,
        x: Value,
        axis: usize,
        indices: Value,
        ty: &Type,
    ) -> Result<Option<Value>> {
        let Some([index]) =
            self.symbolic_elements(indices).and_then(|dims| <[Dim; 1]>::try_from(dims).ok())
        else {
            return Ok(None);
        };
        let len = &self.shape(x)[axis];
        let index = if index.sign() == Sign::Negative { index + len } else { index };
        // An index that is out of range is left to the gather, for its error message.
        if index.sign() == Sign::Negative || (&index - len).sign() == Sign::NonNegative {
            return Ok(None);
        }
        let slice = self.slice(x, axis, index, 1)?;
        self.reshape(slice, &ty.shape).map(Some)
    }

    /// Removes identity operations, and strength-reduces powers.
    fn simplify_scalar_operand(
        &mut self,
        function: Binary,
        inputs: &[Value],
        ty: &Type,
    ) -> Result<Option<Value>> {
        let (x, scalar) = match (self.as_scalar(inputs[0]), self.as_scalar(inputs[1])) {
            (_, Some(scalar)) => (inputs[0], scalar),
            (Some(scalar), _) if function.is_commutative() => (inputs[1], scalar),
            _ => return Ok(None),
        };
        Ok(Some(match (function, scalar) {
            (Binary::Add | Binary::Sub, 0.0) | (Binary::Mul | Binary::Div | Binary::Pow, 1.0) => x,
            (Binary::And, 1.0) | (Binary::Or, 0.0) if ty.dtype == DType::Bool => x,
            (Binary::Pow, 2.0) => self.binary(Binary::Mul, x, x)?,
            (Binary::Pow, 0.5) if ty.dtype.is_float() => self.unary(Unary::Sqrt, x)?,
            _ => return Ok(None),
        }))
    }
}

/// The symbol, if `len` is `min(symbol, size)` and `size` is a constant.
fn match_clamped_symbol(len: &Dim, size: &Dim) -> Option<Dim> {
    let symbol = Dim::symbol(len.symbols().first()?);
    (size.known().is_some() && *len == symbol.min_with(size)).then_some(symbol)
}
