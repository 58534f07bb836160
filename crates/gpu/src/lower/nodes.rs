//! Selects the lowering of each operator, and lowers those that need no dispatch.

use pulsenn_graph::op::{Binary, PadMode, Reduction, Zeroed};
use pulsenn_graph::{DType, Node, Op};

use super::Lowering;
use super::uses::is_inlinable;
use crate::codegen::is_op_supported;
use crate::ir::{Expression, ReduceKind, Window};

/// An expression of up to this many terms is recomputed for each element that it is broadcast to.
const MAX_BROADCAST_TERMS: usize = 8;

/// Whether kernels can copy elements of `dtype`, but not compute with them.
fn is_copy_only(dtype: DType) -> bool {
    matches!(dtype, DType::F64 | DType::U64)
}

/// The window along each spatial axis.
fn zip_windows(sizes: &[usize], strides: &[usize], dilations: &[usize]) -> Vec<Window> {
    let make_window = |axis: usize| Window {
        size: sizes[axis],
        stride: strides[axis],
        dilation: dilations[axis],
    };
    (0..sizes.len()).map(make_window).collect()
}

impl Lowering<'_> {
    /// Returns the results of `node`, or `None` if it has no GPU kernel.
    pub(super) fn lower_node(&mut self, node: &Node) -> Option<Vec<Expression>> {
        let mut operands: Vec<_> =
            node.inputs.iter().map(|&value| self.get_expression(value)).collect();
        let dtype = self.graph.ty(*node.outputs.first()?).dtype;
        let shape = self.get_shape(node.outputs[0]);
        if shape.contains(&0) || operands.iter().any(|operand| operand.element_count() == 0) {
            let Op::Pad { mode: PadMode::Constant(fill), .. } = node.op else { return None };
            return Some(vec![operands[0].full_like(fill).expand(&shape)]);
        }
        let result = self.lower_to_expression(&node.op, &mut operands, &shape);
        // Other consumers reuse the operands that were materialized.
        for (value, operand) in node.inputs.iter().zip(&operands) {
            self.values[value.index()] = Some(operand.clone());
        }
        if result.is_some() || operands.iter().any(|operand| is_copy_only(operand.dtype())) {
            return result.map(|result| vec![result]);
        }
        let results = match (&node.op, &*operands) {
            (Op::TopK { axis, largest, .. }, [x]) => {
                return self.lower_top_k(x, *axis, shape[*axis], *largest);
            }
            (Op::Rnn { cell, reverse }, _) => self.lower_rnn(*cell, *reverse, &operands)?,
            _ => vec![self.lower_to_dispatch(node, &operands)?],
        };
        Some(results.iter().map(|result| result.cast(dtype)).collect())
    }

    /// Lowers a node with one result, which is returned in its accumulator's dtype.
    fn lower_to_dispatch(&mut self, node: &Node, operands: &[Expression]) -> Option<Expression> {
        Some(match (&node.op, operands) {
            (Op::MatMul, [lhs, rhs]) => {
                self.lower_matmul(&lhs.upcast(), &rhs.upcast(), self.allows_fp16(operands))
            }
            (Op::Conv { strides, dilations, groups }, [x, weights]) => {
                let windows = zip_windows(&weights.shape[2..], strides, dilations);
                self.lower_conv(&x.upcast(), &weights.upcast(), &windows, *groups)
            }
            (Op::Attention(attention), _) => self.lower_attention(attention, operands, None),
            (Op::GridSample(sample), [image, coordinates @ ..]) => {
                self.lower_grid_sample(*sample, image, coordinates)
            }
            (Op::Pool { reduction, window, strides, dilations }, [x]) => {
                self.lower_pool(*reduction, x, &zip_windows(window, strides, dilations))
            }
            // The sum of an integer mean must not overflow.
            (Op::Reduce { reduction: Reduction::Mean, axes }, [x]) if !x.dtype().is_float() => {
                self.lower_reduce(Reduction::Mean, &x.cast(DType::I64), axes)
            }
            (Op::Reduce { reduction, axes }, [x]) => self.lower_reduce(*reduction, x, axes),
            (&Op::Softmax { axis, log }, [x]) => {
                self.lower_row_op(ReduceKind::Softmax { log, zeroed: Zeroed::Never }, x, &[axis])
            }
            (&Op::Normalize { axis, center, epsilon }, [x]) => {
                let axes: Vec<_> = (axis..x.shape.len()).collect();
                self.lower_row_op(ReduceKind::Normalize { center, epsilon }, x, &axes)
            }
            (Op::CumSum { axis }, [x]) => self.lower_cumsum(x, *axis),
            (Op::Fourier { transform, n }, [x]) => self.lower_fourier(*transform, *n, x)?,
            (Op::Scatter { combine }, [data, indices, updates]) => {
                let constant_indices = self.graph.as_constant(node.inputs[1]);
                self.lower_scatter(data, indices, updates, constant_indices, *combine)?
            }
            _ => return None,
        })
    }

    /// Prepares `x` for a consumer that reads each of its elements several times.
    fn materialize_for_broadcast(&mut self, x: &Expression) -> Expression {
        match x.term.term_count <= MAX_BROADCAST_TERMS {
            true => self.materialize_if_pending(x),
            false => self.materialize_unless_cheap(x),
        }
    }

    /// Returns the result of `op`, of `shape`, or `None` if `op` needs a dispatch of its own. It
    /// may materialize `operands` in place.
    fn lower_to_expression(
        &mut self,
        op: &Op,
        operands: &mut [Expression],
        shape: &[usize],
    ) -> Option<Expression> {
        let (element_count, origin) = (shape.iter().product::<usize>(), self.origin.clone());
        for x in operands.iter_mut() {
            match op {
                Op::Reshape(_) if x.try_reshape(shape).is_some() => {}
                Op::Transpose(_) => {}
                _ if op.is_elementwise() && x.element_count() == element_count => {}
                Op::Expand(_)
                | Op::Unfold { .. }
                | Op::Gather { .. }
                | Op::GatherElements { .. } => *x = self.materialize_for_broadcast(x),
                _ if op.is_elementwise() => *x = self.materialize_for_broadcast(x),
                _ if is_inlinable(op) || matches!(op, Op::Pad { .. }) => {
                    *x = self.materialize_if_pending(x);
                }
                _ => return None,
            }
        }
        let combine: &dyn Fn(&[Expression]) -> Expression = match op {
            Op::Range { .. } => &|_| Expression::iota(shape, 0).cast(DType::I64),
            Op::Reshape(_) => &|x| x[0].reshape(shape),
            Op::Transpose(permutation) => &|x| x[0].transpose(permutation),
            Op::Expand(_) => &|x| x[0].expand(shape),
            Op::Slice { axis, start, step, .. } => {
                &|x| x[0].slice(*axis, start.known().unwrap_or(0), shape[*axis], *step)
            }
            Op::Unfold { axis, size, step } => {
                &|x| x[0].unfold(*axis, Window { size: *size, stride: *step, dilation: 1 })
            }
            Op::Pad { axis, before, mode, .. } => {
                &|x| x[0].pad(*axis, before.size().unwrap_or(0), shape[*axis], *mode)
            }
            Op::Concat { axis } => return Some(self.lower_concat(operands, *axis)),
            Op::Gather { axis } => &|x| {
                let to_index_axis = |result_axis: usize| {
                    result_axis.checked_sub(*axis).filter(|&axis| axis < x[1].shape.len())
                };
                let axes: Vec<_> = (0..shape.len()).map(to_index_axis).collect();
                let indices = x[1].select_axes(&axes).expand(shape);
                x[0].gather_axis(*axis, &indices.check_index(x[0].shape[*axis], &origin))
            },
            Op::GatherElements { axis } => {
                &|x| x[0].gather_axis(*axis, &x[1].check_index(x[0].shape[*axis], &origin))
            }
            _ if !op.is_elementwise() || !is_op_supported(op, operands[0].dtype()) => return None,
            Op::Binary(function @ (Binary::Div | Binary::Rem | Binary::Mod))
                if !operands[0].dtype().is_float() =>
            {
                &|x| x[0].binary(*function, &x[1].check_divisor(&origin))
            }
            _ => &|x| Expression::apply_op(op, &x.iter().collect::<Vec<_>>()),
        };
        Some(self.combine_within_limits(operands, combine))
    }

    /// Concatenates as a balanced tree, so that each of `parts` is copied O(log n) times.
    pub(super) fn lower_concat(&mut self, parts: &[Expression], axis: usize) -> Expression {
        if let [only] = parts {
            return only.clone();
        }
        let (first, second) = parts.split_at(parts.len() / 2);
        let mut subtrees = [self.lower_concat(first, axis), self.lower_concat(second, axis)];
        self.combine_within_limits(&mut subtrees, |x| x[0].concat(axis, &x[1]))
    }
}
