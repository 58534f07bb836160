//! Matches the chain of nodes from `Q K^T` through the softmax to the attention weights.

use crate::op::{Binary, Unary, Zeroed};
use crate::{DType, Graph, Node, Op, Value};

/// The most nodes on either side of the softmax.
const MAX_CHAIN_LENGTH: usize = 24;
/// A key with at most this bias has zero softmax weight next to an unbiased key.
pub(super) const MAX_MASKING_BIAS: f64 = -1e8;
/// Adding a score to at most this bias leaves the bias unchanged in `f32`.
pub(super) const MAX_ABSORBING_BIAS: f64 = -1e30;
/// A fill value up to this one counts as a mask if the same keys' weights are then set to zero.
const MAX_ZEROED_FILL: f64 = -1e4;

/// The effect of one node on the scores.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScoreOp {
    Scale(f64),
    Tanh,
    AddBias(Value),
    /// Retains the scores where `condition` equals `keep_if`, and selects `fill` elsewhere.
    MaskedFill {
        condition: Value,
        keep_if: bool,
        fill: f64,
    },
    /// A lower bound of at most [`MAX_ABSORBING_BIAS`].
    ClampMin(f64),
}

/// One node of a [`ScoreChain`].
#[derive(Clone, Copy)]
pub(super) struct ScoreStep {
    pub op: ScoreOp,
    /// The scores after `op`.
    pub output: Value,
}

/// The first half of a decomposed attention.
pub(super) struct ScoreChain<'a> {
    pub qk_matmul: &'a Node,
    /// In execution order, up to the softmax.
    pub steps: Vec<ScoreStep>,
    pub zeroed: Zeroed,
}

/// A `Select` after the softmax, which retains `weights` where `condition` equals `keep_if` and
/// selects zero elsewhere.
#[derive(Clone, Copy)]
struct WeightMask {
    condition: Value,
    keep_if: bool,
    weights: Value,
}

pub(super) struct ChainMatcher<'a> {
    pub graph: &'a Graph,
    pub use_counts: Vec<usize>,
}

impl<'a> ChainMatcher<'a> {
    /// The chain that ends in `weights`, unless one of its values has a use outside the chain.
    pub fn match_chain(&self, weights: Value) -> Option<ScoreChain<'a>> {
        let graph = self.graph;
        let mut node = self.find_producer(weights, 1)?;
        let mask = if node.op == Op::Select { Some(self.match_weight_mask(node)?) } else { None };
        let predicate = mask
            .filter(|mask| !mask.keep_if)
            .and_then(|mask| graph.producer(mask.condition))
            .filter(|predicate| self.use_counts[predicate.outputs[0].index()] == 1);
        let mut zeroed = Zeroed::Never;
        if let Some(WeightMask { weights, .. }) = mask {
            if predicate
                .is_some_and(|node| node.op == Op::Unary(Unary::IsNan) && node.inputs == [weights])
            {
                zeroed = Zeroed::NonFinite;
            }
            node = self.find_producer(weights, 1 + usize::from(zeroed == Zeroed::NonFinite))?;
        }
        let scores = *node.inputs.first()?;
        if node.op != (Op::Softmax { axis: graph.ty(scores).rank().checked_sub(1)?, log: false }) {
            return None;
        }
        if predicate.is_some_and(|node| {
            (&node.op, node.inputs[0]) == (&Op::Binary(Binary::Equal), scores)
                && self.match_splat(node.inputs[1]) == Some(f64::NEG_INFINITY)
        }) {
            zeroed = Zeroed::FullyMasked;
        }
        let use_count = 1 + usize::from(zeroed == Zeroed::FullyMasked);
        let mut chain = self.match_scores(scores, use_count, MAX_CHAIN_LENGTH)?;
        if let (Some(mask), Zeroed::Never) = (mask, zeroed) {
            // The only other supported weight mask repeats the last mask of the scores.
            let ScoreStep { op: ScoreOp::MaskedFill { condition, keep_if, fill }, output } =
                chain.steps.last_mut()?
            else {
                return None;
            };
            let is_same_mask = graph.shape(*output) == graph.shape(mask.weights)
                && (*condition, *keep_if) == (mask.condition, mask.keep_if)
                && *fill <= MAX_ZEROED_FILL;
            if !is_same_mask {
                return None;
            }
            (*fill, zeroed) = (f64::NEG_INFINITY, Zeroed::FullyMasked);
        }
        Some(ScoreChain { zeroed, ..chain })
    }

    fn match_weight_mask(&self, select: &Node) -> Option<WeightMask> {
        let keep_if = self.match_splat(select.inputs[2]) == Some(0.0);
        let [weights, zero] =
            if keep_if { [1, 2] } else { [2, 1] }.map(|index| select.inputs[index]);
        (self.match_splat(zero) == Some(0.0)
            && self.graph.shape(weights) == self.graph.shape(select.outputs[0]))
        .then_some(WeightMask { condition: select.inputs[0], keep_if, weights })
    }

    /// The constant in `value`, if it is a scalar or a broadcast scalar.
    pub fn match_splat(&self, value: Value) -> Option<f64> {
        match self.graph.producer(value) {
            Some(Node { op: Op::Expand(_), inputs, .. }) => self.graph.as_scalar(inputs[0]),
            _ => self.graph.as_scalar(value),
        }
    }

    /// The producer of `value`, skipping casts and reshapes of the batch axes. `value` must have
    /// `use_count` uses, and each skipped value one.
    fn find_producer(&self, mut value: Value, mut use_count: usize) -> Option<&'a Node> {
        let matrix_dims = |value: Value| self.graph.shape(value).last_chunk::<2>();
        for _ in 0..MAX_CHAIN_LENGTH {
            let is_supported =
                matches!(self.graph.ty(value).dtype, DType::F32 | DType::F16 | DType::BF16);
            if !is_supported || self.use_counts[value.index()] != use_count {
                return None;
            }
            let node = self.graph.producer(value)?;
            match node.op {
                Op::Cast(_) | Op::Reshape(_)
                    if matrix_dims(node.inputs[0]) == matrix_dims(value) => {}
                _ => return Some(node),
            }
            (value, use_count) = (node.inputs[0], 1);
        }
        None
    }

    /// Follows `scores` back to a `MatMul`, through at most `max_length` nodes.
    fn match_scores(
        &self,
        scores: Value,
        use_count: usize,
        max_length: usize,
    ) -> Option<ScoreChain<'a>> {
        let node = self.find_producer(scores, use_count).filter(|_| max_length > 0)?;
        let output = node.outputs[0];
        let follow_input = |index: usize, op: ScoreOp| {
            if self.graph.ty(node.inputs[index]) != self.graph.ty(output) {
                return None;
            }
            let mut chain = self.match_scores(node.inputs[index], 1, max_length - 1)?;
            chain.steps.push(ScoreStep { op, output });
            Some(chain)
        };
        let splat = |index: usize| self.match_splat(node.inputs[index]);
        match node.op {
            Op::MatMul => {
                Some(ScoreChain { qk_matmul: node, steps: Vec::new(), zeroed: Zeroed::Never })
            }
            Op::Unary(Unary::Tanh) => follow_input(0, ScoreOp::Tanh),
            Op::Binary(Binary::Div) => follow_input(0, ScoreOp::Scale(splat(1)?.recip())),
            Op::Binary(function) => [0, 1].into_iter().find_map(|index| {
                let op = match function {
                    Binary::Mul => ScoreOp::Scale(splat(1 - index)?),
                    Binary::Add => ScoreOp::AddBias(node.inputs[1 - index]),
                    Binary::Max => {
                        ScoreOp::ClampMin(splat(1 - index).filter(|&x| x <= MAX_ABSORBING_BIAS)?)
                    }
                    _ => return None,
                };
                follow_input(index, op)
            }),
            Op::Select => [1, 2].into_iter().find_map(|index| {
                let (condition, keep_if, fill) = (node.inputs[0], index == 1, splat(3 - index)?);
                follow_input(index, ScoreOp::MaskedFill { condition, keep_if, fill })
            }),
            _ => None,
        }
    }
}
