//! How each operator is rewritten to ignore the padding of a growing axis.

use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{DType, Def, Dim, Error, Node, Op, Result, Tensor, Value, ensure};

use super::{PaddedValue, Rewriter};

impl Rewriter<'_> {
    pub(super) fn emit_node(
        &mut self,
        node: &Node,
        operands: &[PaddedValue],
    ) -> Result<Vec<PaddedValue>> {
        let source = self.source;
        let mut inputs: Vec<_> = operands.iter().map(|operand| operand.value).collect();
        let mut values = node.inputs.iter().chain(&node.outputs);
        if values.all(|&value| self.growing_axes(value).is_empty()) && node.op.is_concrete() {
            let outputs = self.builder.add_many(node.op.clone(), &inputs)?;
            return Ok(outputs.into_iter().map(PaddedValue::from).collect());
        }
        ensure!(node.outputs.len() == 1, "it has a growing axis and several outputs");
        let output = node.outputs[0];
        for dim in source.shape(output).iter().filter(|dim| dim.known().is_none()) {
            ensure!(has_unit_slope(dim), "{dim} grows at another rate than the caches");
        }
        let shape = |operand: usize| source.shape(node.inputs[operand]);
        let is_growing = |operand: usize, axis: usize| shape(operand)[axis].known().is_none();
        let is_zero_padded = |operand: usize| {
            operands[operand].has_zero_padding
                || source.as_scalar(node.inputs[operand]) == Some(0.0)
        };
        let (op, mut has_zero_padding) = (node.op.bind(&self.at_capacity)?, false);
        // A rule either adjusts `inputs` for `op`, or emits a replacement.
        let mut replacement = None;
        match &node.op {
            Op::Dims { shape, values } => {
                let sizes =
                    values.iter().map(|dim| self.emit_dim(dim)).collect::<Result<Vec<_>>>()?;
                let sizes = self.builder.concat(&sizes, 0)?;
                replacement = Some(self.builder.reshape(sizes, shape.iter().copied())?);
            }
            Op::Range { len } => replacement = Some(self.emit_padded_range(len)),
            Op::CumSum { .. } | Op::Unary(_) => {}
            Op::Expand(_) => {
                has_zero_padding = is_zero_padded(0)
                    && self.growing_axes(node.inputs[0]) == self.growing_axes(output);
            }
            Op::Cast(_) | Op::Transpose(_) => has_zero_padding = is_zero_padded(0),
            Op::Select => {
                has_zero_padding =
                    is_zero_padded(1) && is_zero_padded(2) && self.branches_match_output(node)
            }
            Op::Binary(Binary::Div | Binary::Mod | Binary::Rem)
                if !source.ty(output).dtype.is_float() =>
            {
                inputs[1] = self.fill_padding(
                    node.inputs[1],
                    inputs[1],
                    &self.growing_axes(node.inputs[1]),
                    1.0,
                )?;
            }
            Op::Binary(Binary::Mul) => {
                has_zero_padding = is_zero_padded(0)
                    && source.as_scalar(node.inputs[1]).is_some_and(f64::is_finite);
            }
            Op::Binary(_) => {}
            Op::Reshape(_) => {
                ensure!(
                    self.list_growing_layout(node.inputs[0]) == self.list_growing_layout(output),
                    "it reshapes a growing axis"
                );
                has_zero_padding = is_zero_padded(0);
            }
            Op::Slice { axis, start, len, step } => {
                if start.known().is_none() || (len.known().is_none() && !is_growing(0, *axis)) {
                    let positions = self.emit_padded_range(len);
                    let (last_position, start) =
                        (self.emit_dim(&(len - 1))?, self.emit_dim(start)?);
                    let positions = self.builder.binary(Binary::Min, positions, last_position)?;
                    let offsets =
                        self.builder.binary_scalar(Binary::Mul, positions, *step as f64)?;
                    let indices = self.builder.binary(Binary::Add, offsets, start)?;
                    replacement =
                        Some(self.builder.add(Op::Gather { axis: *axis }, &[inputs[0], indices])?);
                }
                has_zero_padding =
                    is_zero_padded(0) && len.known().is_some() && !is_growing(0, *axis);
            }
            Op::Concat { axis }
                if !(0..inputs.len() - 1).any(|operand| is_growing(operand, *axis)) => {}
            Op::Concat { axis } => {
                ensure!(
                    is_growing(0, *axis),
                    "it concatenates frames on both sides of a growing axis"
                );
                replacement =
                    Some(self.emit_concat(op.clone(), &inputs, *axis, &shape(0)[*axis])?);
            }
            Op::Pad { axis, .. } if node.op.is_concrete() && !is_growing(0, *axis) => {}
            // Zeros after a cache, which the scatter that extends the cache overwrites.
            Op::Pad { .. }
                if matches!(source.def(node.inputs[0]), Def::Input(_))
                    && self.builder.ty(inputs[0]).shape
                        == source.ty(output).bind(&self.at_capacity).shape =>
            {
                replacement = Some(inputs[0]);
            }
            Op::Gather { axis } => {
                inputs[1] = self.fill_padding(
                    node.inputs[1],
                    inputs[1],
                    &self.growing_axes(node.inputs[1]),
                    0.0,
                )?;
                if is_growing(0, *axis) {
                    inputs[1] = self.emit_checked_indices(inputs[1], &shape(0)[*axis])?;
                }
            }
            Op::Softmax { axis, log } if is_growing(0, *axis) => {
                inputs[0] =
                    self.fill_padding(node.inputs[0], inputs[0], &[*axis], f64::NEG_INFINITY)?;
                has_zero_padding = !log && self.growing_axes(output).len() == 1;
            }
            Op::Softmax { .. } => {}
            Op::Normalize { axis: first_axis, .. }
                if self.growing_axes(output).iter().all(|axis| axis < first_axis) => {}
            Op::Reduce { reduction, axes } => {
                replacement = Some(self.emit_reduction(node, inputs[0], *reduction, axes)?)
            }
            Op::MatMul => {
                for operand in 0..2 {
                    let k_axis = shape(operand).len() - 1 - operand;
                    if is_growing(operand, k_axis) && !operands[operand].has_zero_padding {
                        inputs[operand] = self.fill_padding(
                            node.inputs[operand],
                            inputs[operand],
                            &[k_axis],
                            0.0,
                        )?;
                    }
                }
            }
            _ => return Err(Error::unsupported("it needs the true size of a growing axis")),
        }
        let value = replacement.map_or_else(|| self.builder.add(op, &inputs), Ok)?;
        Ok(vec![PaddedValue { value, has_zero_padding }])
    }

    /// The axes of `source_value` whose size depends on the past length.
    fn growing_axes(&self, source_value: Value) -> Vec<usize> {
        let shape = self.source.shape(source_value);
        (0..shape.len()).filter(|&axis| shape[axis].known().is_none()).collect()
    }

    /// Whether each branch of `select` is a scalar, or has the same growing axes as the output.
    fn branches_match_output(&self, select: &Node) -> bool {
        let output_axes = self.growing_axes(select.outputs[0]);
        let is_match = |&branch: &Value| {
            self.source.as_scalar(branch).is_some() || self.growing_axes(branch) == output_axes
        };
        select.inputs[1..].iter().all(is_match)
    }

    /// Returns the size of each growing axis of `source_value`, and the product of the axes before it.
    fn list_growing_layout(&self, source_value: Value) -> Vec<(Dim, Dim)> {
        let shape = self.source.shape(source_value);
        let describe_axis = |axis: usize| (shape[axis].clone(), shape[..axis].iter().product());
        self.growing_axes(source_value).into_iter().map(describe_axis).collect()
    }

    /// Emits the indices of an axis of size `len`, including its padding.
    fn emit_padded_range(&mut self, len: &Dim) -> Value {
        self.index_constants.emit_range(
            &mut self.builder,
            0,
            len.bind(&self.at_capacity).size().unwrap_or(0),
        )
    }

    /// Emits the run-time value of `dim`, as an `I64` vector of one element.
    pub(super) fn emit_dim(&mut self, dim: &Dim) -> Result<Value> {
        let (slope, offset) = fit_affine(dim)
            .ok_or_else(|| Error::unsupported(format!("{dim} is not affine in the past length")))?;
        let offset = self.builder.constant(Tensor::vector(&[offset]));
        if slope == 0 {
            return Ok(offset);
        }
        let scaled = self.builder.binary_scalar(Binary::Mul, self.past_len, slope as f64)?;
        self.builder.binary(Binary::Add, scaled, offset)
    }

    /// Replaces the padding of `value` along `axes` by `fill`. `value` is the rewritten `source_value`.
    fn fill_padding(
        &mut self,
        source_value: Value,
        mut value: Value,
        axes: &[usize],
        fill: f64,
    ) -> Result<Value> {
        for &axis in axes {
            let (ty, len) = (
                self.builder.ty(value).clone(),
                self.emit_dim(&self.source.shape(source_value)[axis])?,
            );
            let indices = self.emit_padded_range(&ty.shape[axis]);
            let is_padding = self.builder.binary(Binary::LessOrEqual, len, indices)?;
            let mut mask_shape = vec![Dim::from(1); ty.rank()];
            mask_shape[axis] = ty.shape[axis].clone();
            let (is_padding, fill) = (
                self.builder.reshape(is_padding, mask_shape)?,
                self.builder.scalar(ty.dtype, fill),
            );
            value = self.builder.select(is_padding, fill, value)?;
        }
        Ok(value)
    }

    /// Adjusts `indices` into a growing axis of size `len`. A negative index counts from the true
    /// end, and an index into the padding is moved out of range, so that it fails.
    pub(super) fn emit_checked_indices(&mut self, indices: Value, len: &Dim) -> Result<Value> {
        let (len, padded_len) =
            (self.emit_dim(len)?, len.bind(&self.at_capacity).known().unwrap_or(0));
        let len = self.builder.reshape(len, [0; 0])?;
        let [zero, out_of_range] =
            [0, padded_len].map(|index| self.builder.scalar(DType::I64, index as f64));
        let is_negative = self.builder.binary(Binary::Less, indices, zero)?;
        let wrapped = self.builder.binary(Binary::Add, indices, len)?;
        let indices = self.builder.select(is_negative, wrapped, indices)?;
        let is_below = self.builder.binary(Binary::Less, indices, zero)?;
        let is_above = self.builder.binary(Binary::LessOrEqual, len, indices)?;
        let is_invalid = self.builder.binary(Binary::Or, is_below, is_above)?;
        self.builder.select(is_invalid, out_of_range, indices)
    }

    /// Concatenates `inputs`, of which the first has the growing size `first_len`, and removes the
    /// padding between it and the others.
    fn emit_concat(
        &mut self,
        op: Op,
        inputs: &[Value],
        axis: usize,
        first_len: &Dim,
    ) -> Result<Value> {
        let concatenated = self.builder.add(op, inputs)?;
        let len = self.builder.shape(concatenated)[axis].clone();
        let first_end = self.emit_dim(first_len)?;
        let padding_len = self.emit_dim(&(first_len.bind(&self.at_capacity) - first_len))?;
        let indices = self.emit_padded_range(&len);
        let shifted = self.builder.binary(Binary::Add, indices, padding_len)?;
        let shifted = self.builder.binary_scalar(
            Binary::Min,
            shifted,
            len.known().unwrap_or(0) as f64 - 1.0,
        )?;
        let is_in_first = self.builder.binary(Binary::Less, indices, first_end)?;
        let indices = self.builder.select(is_in_first, indices, shifted)?;
        self.builder.add(Op::Gather { axis }, &[concatenated, indices])
    }

    fn emit_reduction(
        &mut self,
        node: &Node,
        input: Value,
        reduction: Reduction,
        axes: &[usize],
    ) -> Result<Value> {
        let (source_value, dtype) = (node.inputs[0], self.builder.ty(input).dtype);
        let identity = match reduction {
            Reduction::Sum | Reduction::Mean => 0.0,
            Reduction::Product => 1.0,
            Reduction::Max if dtype == DType::Bool => 0.0,
            Reduction::Max => f64::NEG_INFINITY,
            Reduction::Min => f64::INFINITY,
        };
        let mut growing_axes = self.growing_axes(source_value);
        growing_axes.retain(|axis| axes.contains(axis));
        let input = self.fill_padding(source_value, input, &growing_axes, identity)?;
        if reduction != Reduction::Mean || growing_axes.is_empty() {
            return self.builder.reduce(reduction, input, axes);
        }
        let count = self
            .emit_dim(&axes.iter().map(|&axis| &self.source.shape(source_value)[axis]).product())?;
        let (sum, count) =
            (self.builder.reduce(Reduction::Sum, input, axes)?, self.builder.cast(count, dtype)?);
        self.builder.binary(Binary::Div, sum, count)
    }
}

/// Returns the slope and the offset of `dim`, if it is an affine function of at most one symbol.
fn fit_affine(dim: &Dim) -> Option<(i64, i64)> {
    let Some(symbol) = dim.symbols().pop_first() else { return Some((0, dim.known()?)) };
    let (slope, offset) = (dim.evaluate(1).checked_sub(dim.evaluate(0))?, dim.evaluate(0));
    (Dim::symbol(&symbol) * slope + offset == *dim).then_some((slope, offset))
}

/// Whether `dim` is the past length plus a constant.
pub(super) fn has_unit_slope(dim: &Dim) -> bool {
    matches!(fit_affine(dim), Some((1, _)))
}
