//! The graph rewrites that precede lowering.

use pulsenn_graph::{Error, ErrorKind, Graph, Op, Result, passes};

/// Loops are unrolled up to this many nodes. A longer one would be bound by dispatch latency, and
/// runs on the CPU.
const MAX_UNROLLED_NODES: usize = 1024;
/// Kernels divide indices below 2³¹. This bound leaves a margin for threads past the last element.
const MAX_ELEMENT_COUNT: usize = 1 << 30;

/// Checks that every value of `graph` has a static size within the limit, unrolls loops, rewrites
/// transposed convolutions and fuses decomposed attention.
pub(crate) fn prepare_graph(graph: &Graph) -> Result<Graph> {
    for ty in graph.values().map(|value| graph.ty(value)) {
        if ty.static_shape().is_none() {
            return Err(Error::new(ErrorKind::NeedsSizes, format!("cannot plan a value of {ty}")));
        }
        if ty.element_count().size().is_none_or(|count| count > MAX_ELEMENT_COUNT) {
            return Err(Error::unsupported(format!(
                "{ty} exceeds the GPU's limit of {MAX_ELEMENT_COUNT} elements"
            )));
        }
    }
    let mut graph = graph.clone();
    if graph.nodes().iter().any(|node| matches!(node.op, Op::Scan(_))) {
        graph = unroll_loops(&graph)?;
    }
    if graph.nodes().iter().any(|node| matches!(node.op, Op::ConvTranspose { .. })) {
        graph = passes::simplify(&graph)?;
    }
    passes::fuse_attention(graph)
}

fn unroll_loops(graph: &Graph) -> Result<Graph> {
    passes::rewrite_nodes(graph, |builder, node, operands| match &node.op {
        Op::Scan(scan) => {
            passes::unroll_scan(builder, (scan, operands), MAX_UNROLLED_NODES, unroll_loops)
        }
        _ => Ok(None),
    })
}
