//! Graph passes. Each preserves a graph's results and makes it cheaper to run.

mod affine_folding;
mod attention;
mod constants;
mod conv_transpose;
mod decomposed_ops;
mod dynamic_quantization;
mod matching;
mod merge_rnns;
mod quantization;
mod rotary;
#[cfg(test)]
mod tests;
mod unroll;

pub use attention::fuse_attention;
pub use constants::{evaluate_constant, is_constant};
pub use dynamic_quantization::DynamicQuantization;
pub use merge_rnns::merge_rnns;
pub use quantization::find_quantization_scale;
pub use unroll::unroll_scan;

use self::affine_folding::AffineFolding;
use crate::op::Body;
use crate::{Bindings, Builder, Graph, Node, Op, Result, Value};

/// Returns the replacement for an operator and its operands, or `None` if the pattern does not
/// match.
type PatternRewrite = fn(&mut Builder, &Op, &[Value]) -> Result<Option<Value>>;

/// The first rewrite that matches a node replaces it.
const PATTERN_REWRITES: [PatternRewrite; 10] = [
    decomposed_ops::fuse_normalization,
    decomposed_ops::fuse_silu,
    decomposed_ops::fuse_softmax,
    decomposed_ops::fuse_gelu,
    rotary::fuse_rotary_embedding,
    decomposed_ops::sink_matmul_scales,
    conv_transpose::lower_conv_transpose,
    quantization::convert_integer_gemm_to_float,
    dynamic_quantization::hoist_scales,
    quantization::fold_quant_params,
];

/// Applies every device-independent pass. The result contains no [`Op::ConvTranspose`] whose
/// weights have a static shape.
pub fn simplify(graph: &Graph) -> Result<Graph> {
    let mut affine_folding = AffineFolding::new(graph);
    let graph = rewrite_nodes(graph, |builder, node, operands| {
        if node.op.bodies().next().is_some() {
            let mut op = node.op.clone();
            for body in op.bodies_mut() {
                *body = Body::new(simplify(body)?);
            }
            return builder.add_many(op, operands).map(Some);
        }
        Ok(affine_folding.fold_node(builder, node, operands)?.map(|value| vec![value]))
    })?;
    rewrite_nodes(&graph, |builder, node, operands| {
        for rewrite in PATTERN_REWRITES {
            if let Some(value) = rewrite(builder, &node.op, operands)? {
                return Ok(Some(vec![value]));
            }
        }
        Ok(None)
    })
}

/// Rebuilds and verifies `graph`. `rewrite` receives each old node with its operands in the new
/// graph, and returns the node's new results, or `None` to copy the node.
pub fn rewrite_nodes(
    graph: &Graph,
    mut rewrite: impl FnMut(&mut Builder, &Node, &[Value]) -> Result<Option<Vec<Value>>>,
) -> Result<Graph> {
    let rebuilt = graph.rebuild(&Bindings::new(), |builder, node, value_map| {
        let operands: Vec<_> = node.inputs.iter().map(|value| value_map[value.index()]).collect();
        rewrite(builder, node, &operands)
    })?;
    rebuilt.verify()?;
    Ok(rebuilt)
}
