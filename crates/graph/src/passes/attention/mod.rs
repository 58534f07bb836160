//! Fuses attention that is decomposed into two `MatMul`s and a softmax.

mod band;
mod chain;
mod operands;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;

use self::band::ScoreShape;
use self::chain::{
    ChainMatcher, MAX_ABSORBING_BIAS, MAX_MASKING_BIAS, ScoreChain, ScoreOp, ScoreStep,
};
use crate::op::{Attention, Band, Binary};
use crate::{Bindings, DType, Dim, Graph, Node, Op, Result, Value};

/// The most conditions that a conjunction is split into.
const MAX_CONDITION_COUNT: usize = 8;

/// Replaces decomposed `F32` attention of static shape by [`Op::Attention`], except in bodies.
///
/// An attention whose scores or weights have other uses is not fused. Streaming analyzes the
/// decomposed form, so each back end runs this pass on the graphs that it receives.
pub fn fuse_attention(graph: Graph) -> Result<Graph> {
    let chains = ChainMatcher { graph: &graph, use_counts: graph.use_counts() };
    let mut matcher = AttentionMatcher { chains, diagonal_cache: FxHashMap::default() };
    let matmuls = graph.nodes().iter().filter(|node| node.op == Op::MatMul);
    let matches: FxHashMap<_, _> = matmuls
        .filter_map(|node| Some((node.outputs[0], matcher.match_attention(node)?)))
        .collect();
    if matches.is_empty() {
        return Ok(graph);
    }
    let fused = graph.rebuild(&Bindings::new(), |builder, node, value_map| {
        let Some(matched) = node.outputs.first().and_then(|output| matches.get(output)) else {
            return Ok(None);
        };
        Ok(Some(vec![operands::build_attention(builder, &graph, matched, node, value_map)?]))
    })?;
    fused.verify()?;
    Ok(fused)
}

/// One attention, in terms of the old graph's values.
struct AttentionMatch<'a> {
    attention: Attention,
    qk_matmul: &'a Node,
    /// Applying these to zeros yields the bias operand.
    bias_steps: Vec<ScoreStep>,
}

/// A mask that is equivalent to a [`Band`].
#[derive(Clone, Copy)]
struct BandMask {
    band: Band,
    /// Whether the keys outside the band get minus infinity, and not a finite bias.
    is_infinite: bool,
}

struct AttentionMatcher<'a> {
    chains: ChainMatcher<'a>,
    /// Results of [`band::evaluate_diagonals`]. Layers usually share their masks.
    diagonal_cache: FxHashMap<(Value, ScoreShape), Option<Vec<f64>>>,
}

impl<'a> AttentionMatcher<'a> {
    /// Matches an attention that ends in `value_matmul`, the product of the weights and the values.
    fn match_attention(&mut self, value_matmul: &Node) -> Option<AttentionMatch<'a>> {
        let graph = self.chains.graph;
        let ScoreChain { qk_matmul, steps, zeroed } =
            self.chains.match_chain(value_matmul.inputs[0])?;
        let is_supported = |&value: &Value| {
            let ty = graph.ty(value);
            ty.dtype == DType::F32 && ty.static_shape().is_some_and(|shape| !shape.contains(&0))
        };
        let count_heads =
            |node: &Node| graph.shape(node.outputs[0]).iter().rev().skip(2).product::<Dim>();
        if !qk_matmul.inputs.iter().chain(&value_matmul.inputs).all(is_supported)
            || count_heads(qk_matmul) != count_heads(value_matmul)
        {
            return None;
        }

        let (mut scale, mut softcap) = (1.0, None);
        let mut bias_steps: Vec<ScoreStep> = Vec::new();
        for step in steps {
            match step.op {
                ScoreOp::Scale(factor) => {
                    let is_linear = |step: &ScoreStep| {
                        matches!(
                            step.op,
                            ScoreOp::AddBias(_)
                                | ScoreOp::Scale(_)
                                | ScoreOp::MaskedFill { fill: f64::NEG_INFINITY, .. }
                        )
                    };
                    if !(factor as f32).is_normal() || !bias_steps.iter().all(is_linear) {
                        return None;
                    }
                    scale *= factor;
                    softcap = softcap.map(|cap: f64| cap * factor);
                    if !bias_steps.is_empty() {
                        bias_steps.push(step);
                    }
                }
                ScoreOp::Tanh if softcap.is_none() && bias_steps.is_empty() => softcap = Some(1.0),
                ScoreOp::Tanh => return None,
                op => bias_steps
                    .extend(self.split_mask(op).into_iter().map(|op| ScoreStep { op, ..step })),
            }
        }
        let [query_count, key_count] =
            *graph.ty(qk_matmul.outputs[0]).static_shape()?.last_chunk()?;
        let band = self.extract_band(&mut bias_steps, ScoreShape { query_count, key_count });
        // A fill value that does not absorb the score must be the only nonzero bias.
        let get_fill = |step: &ScoreStep| match step.op {
            ScoreOp::MaskedFill { fill, .. } => Some(fill),
            _ => None,
        };
        let mut fills = bias_steps.iter().filter_map(get_fill);
        let small_fill = fills.find(|&fill| fill > MAX_ABSORBING_BIAS || fill.is_nan());
        if let Some(fill) = small_fill
            && (fill >= 0.0 || bias_steps.iter().any(|step| get_fill(step) != small_fill))
        {
            return None;
        }
        let attention = Attention {
            scale: Some(scale as f32).filter(|scale| scale.is_normal())?,
            softcap: softcap.map(|cap| cap as f32),
            band,
            floor: small_fill.unwrap_or(MAX_ABSORBING_BIAS) as f32,
            zeroed,
        };
        Some(AttentionMatch { attention, qk_matmul, bias_steps })
    }

    /// Splits a mask into one `MaskedFill` per condition, so that some can become bands.
    fn split_mask(&self, op: ScoreOp) -> Vec<ScoreOp> {
        let graph = self.chains.graph;
        let (condition, keep_if, fill) = match op {
            ScoreOp::MaskedFill { condition, keep_if, fill } => (condition, keep_if, fill),
            ScoreOp::AddBias(bias) => {
                let select = graph.producer(bias).filter(|node| node.op == Op::Select);
                let Some(&[condition, if_true, if_false]) = select.map(|node| &node.inputs[..])
                else {
                    return vec![op];
                };
                match [if_true, if_false].map(|value| self.chains.match_splat(value)) {
                    [Some(0.0), Some(fill @ f64::NEG_INFINITY)] => (condition, true, fill),
                    [Some(fill @ f64::NEG_INFINITY), Some(0.0)] => (condition, false, fill),
                    _ => return vec![op],
                }
            }
            _ => return vec![op],
        };
        let connective = Op::Binary(if keep_if { Binary::And } else { Binary::Or });
        let (mut worklist, mut masks) = (vec![condition], Vec::new());
        while let Some(condition) = worklist.pop() {
            let is_below_limit = worklist.len() + masks.len() < MAX_CONDITION_COUNT;
            match graph.producer(condition) {
                Some(node) if node.op == connective && is_below_limit => {
                    worklist.extend(&node.inputs)
                }
                _ => masks.push(ScoreOp::MaskedFill { condition, keep_if, fill }),
            }
        }
        masks
    }

    /// Removes the `steps` that a band can replace, and returns that band.
    fn extract_band(&mut self, steps: &mut Vec<ScoreStep>, shape: ScoreShape) -> Band {
        let masks: Vec<_> = steps.iter().map(|step| self.match_band(step.op, shape)).collect();
        let intersection = masks
            .iter()
            .try_fold(Band::default(), |band, mask| Some(band.intersect((*mask)?.band)));
        // A finite bias does not mask anything in a row where every key has it.
        let has_no_empty_row = |band: &Band| {
            (0..shape.query_count).all(|query| !band.key_range(query, shape.key_count).is_empty())
        };
        if let Some(band) = intersection.filter(has_no_empty_row) {
            steps.clear();
            return band;
        }
        // Whether the later steps all map minus infinity to itself.
        let mut preserves_infinity = true;
        let mut intersection = Band::default();
        for (index, mask) in masks.into_iter().enumerate().rev() {
            match (mask, steps[index].op) {
                (Some(mask), ScoreOp::AddBias(_) | ScoreOp::MaskedFill { .. })
                    if (mask.is_infinite && preserves_infinity) || mask.band == Band::default() =>
                {
                    intersection = intersection.intersect(mask.band);
                    steps.remove(index);
                }
                (_, ScoreOp::AddBias(_) | ScoreOp::MaskedFill { fill: f64::NEG_INFINITY, .. }) => {}
                _ => preserves_infinity = false,
            }
        }
        intersection
    }

    /// Matches an `op` that masks all keys outside a band and leaves the other scores unchanged.
    fn match_band(&mut self, op: ScoreOp, shape: ScoreShape) -> Option<BandMask> {
        let graph = self.chains.graph;
        let mask = match op {
            ScoreOp::AddBias(mask) | ScoreOp::MaskedFill { condition: mask, .. } => mask,
            ScoreOp::ClampMin(_) => {
                return Some(BandMask { band: Band::default(), is_infinite: false });
            }
            _ => return None,
        };
        let evaluate = || band::evaluate_diagonals(graph, mask, shape);
        let diagonals =
            self.diagonal_cache.entry((mask, shape)).or_insert_with(evaluate).as_ref()?;
        let biases = diagonals.iter().map(|&element| match op {
            ScoreOp::MaskedFill { keep_if, fill, .. } if (element != 0.0) != keep_if => {
                fill.min(-1.0)
            }
            ScoreOp::MaskedFill { .. } => 0.0,
            _ => element,
        });
        let biases: Vec<_> = biases.collect();
        let start = biases.iter().position(|&bias| bias == 0.0)?;
        let end = start + biases[start..].iter().take_while(|&&bias| bias == 0.0).count();
        let outside_biases = || biases[..start].iter().chain(&biases[end..]);
        let to_distance = |diagonal: usize| diagonal as i64 + 1 - shape.query_count as i64;
        let band = Band {
            first: (start > 0).then(|| to_distance(start)),
            last: (end < biases.len()).then(|| to_distance(end - 1)),
        };
        let is_infinite = outside_biases().all(|&bias| bias == f64::NEG_INFINITY);
        outside_biases()
            .all(|&bias| bias <= MAX_MASKING_BIAS)
            .then_some(BandMask { band, is_infinite })
    }
}
