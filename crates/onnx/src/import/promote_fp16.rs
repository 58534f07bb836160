//! Promotes `float16` and `bfloat16` arithmetic to `float32`.
//!
//! Exported models rely on this: a decomposed variance or sum of exponentials overflows or
//! underflows if every intermediate result is rounded to 16 bits.

use pulsenn_graph::op::Body;
use pulsenn_graph::{Bindings, DType, Graph, Op, Result, Value};
use rustc_hash::FxHashMap;

fn is_fp16(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn contains_fp16(graph: &Graph) -> bool {
    graph.values().any(|value| is_fp16(graph.ty(value).dtype))
        || graph.nodes().iter().any(|node| node.op.bodies().any(|body| contains_fp16(body)))
}

/// Rewrites `graph` so that a result is rounded to 16 bits only where it reaches an output, a
/// `Cast`, a control-flow body or a stored tensor.
pub(super) fn promote_fp16(graph: Graph) -> Result<Graph> {
    if contains_fp16(&graph) { promote_nodes(&graph) } else { Ok(graph) }
}

fn promote_nodes(graph: &Graph) -> Result<Graph> {
    let mut unrounded = FxHashMap::<Value, Value>::default();
    graph.rebuild(&Bindings::new(), |builder, node, value_map| {
        let mut operands: Vec<_> =
            node.inputs.iter().map(|value| value_map[value.index()]).collect();
        let list_fp16_inputs =
            || node.inputs.iter().filter(|&&value| is_fp16(graph.ty(value).dtype));
        let needs_promotion = match node.op {
            Op::Cast(_) => false,
            Op::Scan(_) | Op::If { .. } => {
                let mut op = node.op.clone();
                for body in op.bodies_mut() {
                    *body = Body::new(promote_nodes(body)?);
                }
                return builder.add_many(op, &operands).map(Some);
            }
            // Data movement stays in 16 bits, which keeps weights and KV caches small.
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Expand(_)
            | Op::Slice { .. }
            | Op::Concat { .. }
            | Op::Pad { .. }
            | Op::Unfold { .. }
            | Op::Gather { .. }
            | Op::GatherElements { .. }
            | Op::Scatter { combine: None } => {
                list_fp16_inputs().all(|value| unrounded.contains_key(value))
            }
            _ => true,
        };
        if !needs_promotion || list_fp16_inputs().next().is_none() {
            return Ok(None);
        }
        for (operand, original) in operands.iter_mut().zip(&node.inputs) {
            match unrounded.get(original) {
                Some(&promoted) => *operand = promoted,
                None if is_fp16(graph.ty(*original).dtype) => {
                    *operand = builder.cast(*operand, DType::F32)?
                }
                None => {}
            }
        }
        let mut results = builder.add_many(node.op.clone(), &operands)?;
        for (result, &original) in results.iter_mut().zip(&node.outputs) {
            let dtype = graph.ty(original).dtype;
            if is_fp16(dtype) {
                unrounded.insert(original, *result);
                *result = builder.cast(*result, dtype)?;
            }
        }
        Ok(Some(results))
    })
}
