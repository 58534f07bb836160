//! Decides which run-time checks make a windowed softmax equal the softmax over all keys.
//!
//! A step omits the masked keys outside the attention window. That is exact if their weights are
//! zero, which always holds for a mask value of minus infinity. A finite mask value has zero weight
//! only next to a much higher score, so each row needs an unmasked key, and the scores must be small
//! relative to the mask value. What cannot be proved here is checked by each step.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{DType, Node, Op, Value};

use super::StreamAnalysis;
use super::interval::Interval;
use super::mask_bias::STRONG_MASK_THRESHOLD;
use super::range_analysis::RangeAnalysis;

/// A key counts as unmasked if its bias is above this fraction of the mask value.
const UNMASKED_FRACTION: f64 = 1.0 / 16.0;
/// The score limit as a fraction of the mask value's magnitude. With [`UNMASKED_FRACTION`] it leaves
/// a gap of over 300 between an unmasked and a masked key, where `exp` underflows at 104.
const MAX_SCORE_FRACTION: f64 = 0.45;
/// The lowest finite fp16 number, which is the strongest finite mask of an fp16 model.
const FP16_MIN: f64 = -65504.0;
/// A product that is scaled by this much is a mask, not a score.
const MIN_MASK_FACTOR: f64 = 1e3;

/// The run-time checks for one softmax over keys.
#[derive(Clone, Debug)]
pub(crate) struct SoftmaxCheck {
    /// The index of the softmax node.
    pub node_index: usize,
    /// Which of the softmax's two time axes holds the keys.
    pub key_time_index: usize,
    /// The softmax's query frame minus that of the attention output.
    pub query_offset: i64,
    /// The highest bias of a key outside the window.
    pub mask_value: f64,
    /// Each row needs a key whose bias is above this, unless that is proved.
    pub min_row_bias: Option<f64>,
    /// The limit on a score's magnitude, if the mask value is small enough for scores to reach it.
    pub max_score: Option<f64>,
}

/// How a value contributes to the bias, which is the softmax input with all scores set to zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScoreRole {
    /// It does not depend on a score, so it contributes its own value.
    Independent,
    /// It is a product of queries and keys, or a nonlinear function of one, and counts as zero.
    Score,
    /// It scales, masks or moves scores, so its operator is applied to the operands' biases.
    Combined,
}

impl StreamAnalysis {
    /// The role of `value` in the bias of a softmax.
    pub fn score_role(&self, value: Value) -> ScoreRole {
        self.producer_info(value).map_or(ScoreRole::Independent, |info| info.score_role)
    }

    /// Returns the role of the output of `node`, which has two time axes.
    pub(super) fn classify_score_node(&self, node: &Node) -> ScoreRole {
        let has_score = |&value: &Value| self.score_role(value) != ScoreRole::Independent;
        let is_mask_factor = |&value: &Value| {
            self.graph.as_scalar(value).is_some_and(|factor| factor.abs() >= MIN_MASK_FACTOR)
        };
        match node.op {
            _ if !self.graph.ty(node.outputs[0]).dtype.is_float() => ScoreRole::Independent,
            Op::MatMul => ScoreRole::Score,
            _ if !node.inputs.iter().any(has_score) => ScoreRole::Independent,
            Op::Binary(Binary::Mul) if node.inputs.iter().any(is_mask_factor) => {
                ScoreRole::Independent
            }
            Op::Binary(Binary::Div) if has_score(&node.inputs[1]) => ScoreRole::Score,
            Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div)
            | Op::Binary(Binary::Min | Binary::Max)
            | Op::Select
            | Op::Cast(_)
            | Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Expand(_)
            | Op::Slice { .. } => ScoreRole::Combined,
            _ => ScoreRole::Score,
        }
    }

    /// Sets the limits of `check`, or returns `None` if its softmax needs no check. `own_key_bias`
    /// is a lower bound on the bias of each query's own key.
    pub(super) fn complete_softmax_check(
        &self,
        check: SoftmaxCheck,
        own_key_bias: f64,
    ) -> Option<SoftmaxCheck> {
        let (softmax, mask_value) = (&self.graph.nodes()[check.node_index], check.mask_value);
        if mask_value == f64::NEG_INFINITY {
            return None;
        }
        let min_row_bias = mask_value * UNMASKED_FRACTION;
        let checks_rows =
            own_key_bias <= min_row_bias && !self.zeroes_masked_weights(softmax, min_row_bias);
        let is_fp16 = (mask_value / FP16_MIN - 1.0).abs() < 0.01
            || self.graph.ty(softmax.inputs[0]).dtype == DType::F16;
        let checks_scores = mask_value > STRONG_MASK_THRESHOLD && !is_fp16;
        (checks_rows || checks_scores).then(|| SoftmaxCheck {
            min_row_bias: checks_rows.then_some(min_row_bias),
            max_score: checks_scores.then_some(-mask_value * MAX_SCORE_FRACTION),
            ..check
        })
    }

    /// Whether the only mask of `softmax` is applied again to its output, as zeros. A fully masked
    /// row is then zero for any number of keys.
    fn zeroes_masked_weights(&self, softmax: &Node, min_row_bias: f64) -> bool {
        let weights = softmax.outputs[0];
        let mut consumers = self.graph.nodes().iter().filter(|node| node.inputs.contains(&weights));
        let (Some(mask), Some(guard), None) =
            (self.graph.producer(softmax.inputs[0]), consumers.next(), consumers.next())
        else {
            return false;
        };
        if mask.op != Op::Select || guard.op != Op::Select || mask.inputs[0] != guard.inputs[0] {
            return false;
        }
        let (kept, replaced) = if guard.inputs[1] == weights { (1, 2) } else { (2, 1) };
        let any_position = [Interval::index(0, [0.0, f64::INFINITY]); 2];
        let inner_bias =
            RangeAnalysis::without_scores(self).compute_interval(mask.inputs[kept], any_position);
        self.graph.as_scalar(guard.inputs[replaced]) == Some(0.0)
            && inner_bias.range[0] > min_row_bias
    }
}
