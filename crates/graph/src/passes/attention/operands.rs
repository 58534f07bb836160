//! Builds a matched attention, with operands that broadcast instead of repeating elements.

use super::AttentionMatch;
use super::chain::{ScoreOp, ScoreStep};
use crate::op::{Attention, Binary};
use crate::{Builder, DType, Dim, Graph, Node, Op, Result, Value};

/// The maximum depth, in elementwise nodes, at which a mask's broadcasts are removed.
const MAX_MASK_DEPTH: usize = 8;

/// Returns the replacement for the result of `value_matmul`. `value_map` maps the values of
/// `old_graph` to those of `builder`.
pub(super) fn build_attention(
    builder: &mut Builder,
    old_graph: &Graph,
    matched: &AttentionMatch<'_>,
    value_matmul: &Node,
    value_map: &[Value],
) -> Result<Value> {
    let score_dims = get_batch_dims(old_graph, matched.qk_matmul.outputs[0]);
    let mut scale = matched.attention.scale;
    let [q, k] = [0, 1].map(|index| value_map[matched.qk_matmul.inputs[index].index()]);
    let q = strip_scale(builder, q, &mut scale);
    let k = strip_scale(builder, k, &mut scale);
    let k = builder.move_axis(k, score_dims.len(), score_dims.len() + 1)?;
    let k = strip_scale(builder, k, &mut scale);
    let v = value_map[value_matmul.inputs[1].index()];

    let mut batch_dims = get_batch_dims(old_graph, value_matmul.outputs[0]);
    let head_count = batch_dims.iter().product::<Dim>();
    let [k, v] = match [k, v].map(|x| match_repeat_kv(builder, x)) {
        [Some((k, key_dims)), Some((v, value_dims))]
            if key_dims == value_dims && key_dims.iter().product::<Dim>() == head_count =>
        {
            batch_dims = key_dims;
            [k, v]
        }
        _ => [
            reshape_batch_axes(builder, k, &score_dims, &batch_dims)?,
            reshape_batch_axes(builder, v, &batch_dims, &batch_dims)?,
        ],
    };
    let mut operands = vec![reshape_batch_axes(builder, q, &score_dims, &batch_dims)?, k, v];
    let mut bias = builder.scalar(DType::F32, 0.0);
    for &ScoreStep { op, output } in &matched.bias_steps {
        let mut build_operand = |value: Value| {
            let value = strip_broadcasts(builder, value_map[value.index()], MAX_MASK_DEPTH)?;
            reshape_batch_axes(builder, value, &get_batch_dims(old_graph, output), &batch_dims)
        };
        bias = match op {
            ScoreOp::AddBias(addend) => {
                let addend = build_operand(addend)?;
                let addend = builder.cast(addend, DType::F32)?;
                builder.binary(Binary::Add, bias, addend)?
            }
            ScoreOp::MaskedFill { condition, keep_if, fill } => {
                let (condition, fill) =
                    (build_operand(condition)?, builder.scalar(DType::F32, fill));
                let [if_true, if_false] = if keep_if { [bias, fill] } else { [fill, bias] };
                builder.select(condition, if_true, if_false)?
            }
            ScoreOp::Scale(factor) => builder.binary_scalar(Binary::Mul, bias, factor)?,
            ScoreOp::ClampMin(min) => builder.binary_scalar(Binary::Max, bias, min)?,
            ScoreOp::Tanh => bias,
        };
    }
    if builder.as_scalar(bias) != Some(0.0) {
        operands.push(builder.with_rank(bias, batch_dims.len() + 2)?);
    }
    let result = builder.add(Op::Attention(Attention { scale, ..matched.attention }), &operands)?;
    builder.reshape(result, old_graph.shape(value_matmul.outputs[0]))
}

/// All dims of `value` but the last two. They include the heads.
fn get_batch_dims(graph: &Graph, value: Value) -> Vec<Dim> {
    let shape = graph.shape(value);
    shape[..shape.len() - 2].to_vec()
}

/// If `x` is a tensor times a scalar, multiplies `scale` by the scalar and returns the tensor.
fn strip_scale(graph: &Graph, x: Value, scale: &mut f32) -> Value {
    let Some(Node { op: Op::Binary(function), inputs, .. }) = graph.producer(x) else { return x };
    let (source, factor) = match (function, graph.as_scalar(inputs[0]), graph.as_scalar(inputs[1]))
    {
        (Binary::Mul, _, Some(factor)) => (inputs[0], factor),
        (Binary::Mul, Some(factor), _) => (inputs[1], factor),
        (Binary::Div, _, Some(divisor)) => (inputs[0], divisor.recip()),
        _ => return x,
    };
    // A factor far from 1 may be what prevents the accumulators from overflowing.
    if !(1e-4..1e4).contains(&factor.abs()) {
        return x;
    }
    *scale *= factor as f32;
    source
}

/// Matches the `Expand` and `Reshape` by which grouped-query attention repeats keys or values.
/// Returns the tensor before the `Expand`, and the batch dims after it.
fn match_repeat_kv(graph: &Graph, x: Value) -> Option<(Value, Vec<Dim>)> {
    let reshape = graph.producer(x).filter(|node| matches!(node.op, Op::Reshape(_)));
    let expanded = reshape.map_or(x, |node| node.inputs[0]);
    let source =
        graph.producer(expanded).filter(|node| matches!(node.op, Op::Expand(_)))?.inputs[0];
    let matrix_dims = |value: Value| graph.shape(value).last_chunk::<2>();
    (matrix_dims(source) == matrix_dims(x) && matrix_dims(expanded) == matrix_dims(x))
        .then(|| (source, get_batch_dims(graph, expanded)))
}

/// Rebuilds the elementwise subgraph of `x` without its `Expand` nodes, at most `depth` nodes deep.
fn strip_broadcasts(builder: &mut Builder, x: Value, depth: usize) -> Result<Value> {
    match builder.producer(x).filter(|_| depth > 0).cloned() {
        Some(Node { op: Op::Expand(_), inputs, .. }) => {
            strip_broadcasts(builder, inputs[0], depth - 1)
        }
        Some(Node { op, inputs, .. }) if op.is_elementwise() => {
            let inputs =
                inputs.into_iter().map(|input| strip_broadcasts(builder, input, depth - 1));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            builder.add(op, &inputs)
        }
        _ => Ok(x),
    }
}

/// Reshapes `x`, whose batch axes broadcast to `old_dims`, so that they broadcast to `new_dims`.
/// Both lists have the same product.
fn reshape_batch_axes(
    builder: &mut Builder,
    x: Value,
    old_dims: &[Dim],
    new_dims: &[Dim],
) -> Result<Value> {
    let count_elements = |dims: &[Dim]| dims.iter().product::<Dim>().size().unwrap_or(0);
    let mut expanded_shape = builder.shape(x).to_vec();
    let mut new_shape = vec![Dim::from(1); new_dims.len()];
    // Pairs the shortest ranges of old and new axes that have equal element counts.
    let (mut old_axes, mut new_axes) = (0..0, 0..0);
    while old_axes.end < old_dims.len() || new_axes.end < new_dims.len() {
        let compare_prefixes = |old_end: usize, new_end: usize| {
            count_elements(&old_dims[..old_end]).cmp(&count_elements(&new_dims[..new_end]))
        };
        if old_axes.end < old_dims.len()
            && (new_axes.end == new_dims.len()
                || compare_prefixes(old_axes.end, new_axes.end).is_le())
        {
            old_axes.end += 1;
        } else {
            new_axes.end += 1;
        }
        if compare_prefixes(old_axes.end, new_axes.end).is_eq() {
            if count_elements(&expanded_shape[old_axes.clone()]) > 1 {
                expanded_shape[old_axes.clone()].clone_from_slice(&old_dims[old_axes.clone()]);
                new_shape[new_axes.clone()].clone_from_slice(&new_dims[new_axes.clone()]);
            }
            (old_axes.start, new_axes.start) = (old_axes.end, new_axes.end);
        }
    }
    new_shape.extend_from_slice(&expanded_shape[old_dims.len()..]);
    let x = builder.expand(x, &expanded_shape)?;
    builder.reshape(x, new_shape)
}
