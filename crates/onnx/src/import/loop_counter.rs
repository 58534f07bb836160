//! Induction-variable analysis: indices that are affine functions of a loop's iteration number.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{DType, Dim, Graph, Op, Value};

/// Maximum number of nodes between an index and the loop counter.
const MAX_EXPRESSION_DEPTH: usize = 8;

/// The input of a loop body that counts from 0 to `trip_count - 1`.
#[derive(Clone)]
pub(crate) struct LoopCounter {
    pub value: Value,
    pub trip_count: Dim,
}

/// An integer tensor whose element `i` is `stride * counter + offsets[i]`.
pub(crate) struct AffineIndices {
    pub stride: i64,
    pub offsets: Vec<i64>,
}

impl LoopCounter {
    /// Returns `value` as an affine function of the counter, or `None` if it is not recognized as one.
    pub fn match_affine(&self, graph: &Graph, value: Value) -> Option<AffineIndices> {
        self.match_expression(graph, value, MAX_EXPRESSION_DEPTH)
    }

    fn match_expression(&self, graph: &Graph, value: Value, depth: usize) -> Option<AffineIndices> {
        if value == self.value {
            return Some(AffineIndices { stride: 1, offsets: vec![0] });
        }
        if let Some(tensor) = graph.as_constant(value) {
            let is_integer = tensor.dtype().is_integer();
            return is_integer.then(|| AffineIndices { stride: 0, offsets: tensor.to_i64s() });
        }
        let node = graph.producer(value)?;
        let match_operand = |index: usize| {
            self.match_expression(graph, *node.inputs.get(index)?, depth.checked_sub(1)?)
        };
        let (function, mut lhs, mut rhs) = match node.op {
            Op::Reshape(_) | Op::Cast(DType::I64 | DType::I32) => return match_operand(0),
            Op::Binary(function) => (function, match_operand(0)?, match_operand(1)?),
            _ => return None,
        };
        let is_lhs_constant_scalar = lhs.stride == 0 && lhs.offsets.len() == 1;
        if function.is_commutative() && (rhs.offsets.len() != 1 || is_lhs_constant_scalar) {
            std::mem::swap(&mut lhs, &mut rhs);
        }
        let &[rhs_offset] = rhs.offsets.as_slice() else { return None };
        let (apply, stride_operand): (fn(i64, i64) -> Option<i64>, _) = match function {
            Binary::Add => (i64::checked_add, rhs.stride),
            Binary::Sub => (i64::checked_sub, rhs.stride),
            Binary::Mul if rhs.stride == 0 => (i64::checked_mul, rhs_offset),
            _ => return None,
        };
        let offsets = lhs.offsets.into_iter().map(|offset| apply(offset, rhs_offset));
        Some(AffineIndices {
            stride: apply(lhs.stride, stride_operand)?,
            offsets: offsets.collect::<Option<_>>()?,
        })
    }
}
