//! Bounds the bias that masks add to attention scores, to find the keys that have zero weight.

use pulsenn_graph::op::{Attention, Binary};
use pulsenn_graph::{Op, Value};

use super::interval::Interval;
use super::range_analysis::{Positions, Query, RangeAnalysis};

/// A bias at or below this masks its key. The weakest mask value that models use is -1e4.
pub(super) const MASK_THRESHOLD: f64 = -9e3;
/// A mask value that no score or position bias reaches. Attention fusion assumes the same.
pub(super) const STRONG_MASK_THRESHOLD: f64 = Attention::MASK_THRESHOLD as f64;

impl RangeAnalysis<'_> {
    /// Whether a softmax of `scores` has zero weight everywhere at `positions`.
    pub fn is_masked(&mut self, scores: Value, positions: Positions) -> bool {
        self.compute_max_bias(scores, positions) <= self.mask_threshold
    }

    /// Returns an upper bound on `scores` at `positions`, in which unbounded terms count as zero.
    pub fn compute_max_bias(&mut self, scores: Value, positions: Positions) -> f64 {
        let evaluate =
            |ranges: &mut Self| Interval::constant(ranges.evaluate_max_bias(scores, positions));
        self.memoize(scores, Query::MaxBias, positions, evaluate).range[1]
    }

    fn evaluate_max_bias(&mut self, value: Value, positions: Positions) -> f64 {
        let stream = self.stream;
        let zero_if_unbounded = |bound: f64| if bound == f64::INFINITY { 0.0 } else { bound };
        let upper_bound = self.compute_interval(value, positions).range[1];
        let leaf_bias = zero_if_unbounded(upper_bound);
        let Some(node_index) =
            stream.producer_index(value).filter(|_| stream.time_axes(value).len() > 1)
        else {
            return leaf_bias;
        };
        let node = &stream.graph.nodes()[node_index];
        let bias = |ranges: &mut Self, operand: usize| {
            let positions = ranges.map_positions(node_index, operand, positions);
            ranges.compute_max_bias(node.inputs[operand], positions)
        };
        let interval = |ranges: &mut Self, operand: usize| {
            ranges.evaluate_operand(node_index, operand, positions, 0)
        };
        let positive_range = |ranges: &mut Self, operand: usize| {
            Some(interval(ranges, operand).range).filter(|&[min, max]| min > 0.0 && max.is_finite())
        };
        let max_bias = match node.op {
            Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_) | Op::Slice { .. } => bias(self, 0),
            Op::Cast(_) if stream.graph.ty(node.inputs[0]).dtype.is_float() => bias(self, 0),
            Op::Select => match interval(self, 0).is_nonzero() {
                Some(condition) => bias(self, if condition { 1 } else { 2 }),
                None => bias(self, 1).max(bias(self, 2)),
            },
            Op::Binary(Binary::Add) => bias(self, 0) + bias(self, 1),
            Op::Binary(Binary::Sub) => {
                bias(self, 0) + zero_if_unbounded(-interval(self, 1).range[0])
            }
            Op::Binary(Binary::Min) => bias(self, 0).min(bias(self, 1)),
            Op::Binary(Binary::Max) => bias(self, 0).max(bias(self, 1)),
            Op::Binary(Binary::Div) => positive_range(self, 1)
                .map_or(leaf_bias, |[_, max_divisor]| bias(self, 0) / max_divisor),
            Op::Binary(Binary::Mul) => match (positive_range(self, 0), positive_range(self, 1)) {
                (_, Some([min_factor, _])) => bias(self, 0) * min_factor,
                (Some([min_factor, _]), _) => bias(self, 1) * min_factor,
                _ => leaf_bias,
            },
            _ => leaf_bias,
        };
        max_bias.min(upper_bound)
    }
}
