//! Folds constant affine maps into the preceding `MatMul` or convolution: per-channel scales and
//! biases, such as a batch norm, and a second linear layer where one layer is cheaper than two.

use rustc_hash::FxHashSet;

use crate::op::{Binary, Unary};
use crate::{Builder, DType, Dim, Graph, Node, Op, Result, Value};

/// The most multiplications that composing two weights may take, about 5 ms of load time.
const MAX_COMPOSITION_COST: usize = 8 << 20;

pub(super) struct AffineFolding {
    /// Indexed by the values of the old graph.
    use_counts: Vec<usize>,
    /// Single-use values of the new graph that are a linear layer with constant weights, optionally
    /// plus a constant bias.
    foldable: FxHashSet<Value>,
}

impl AffineFolding {
    pub fn new(graph: &Graph) -> Self {
        Self { use_counts: graph.use_counts(), foldable: FxHashSet::default() }
    }

    /// Returns the replacement for the result of `node`, or `None` to copy the node.
    pub fn fold_node(
        &mut self,
        builder: &mut Builder,
        node: &Node,
        operands: &[Value],
    ) -> Result<Option<Value>> {
        let is_foldable = |index: usize| self.foldable.contains(&operands[index]);
        let result = match node.op {
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::MatMul
                if builder
                    .as_constant(operands[1])
                    .is_some_and(|weights| weights.dtype() == DType::F32) =>
            {
                if is_foldable(0)
                    && let Some(composed) = compose_linear_layers(builder, &node.op, operands)?
                {
                    Some(composed)
                } else {
                    Some(builder.add(node.op.clone(), operands)?)
                }
            }
            Op::Binary(function) => match [0, 1].map(is_foldable) {
                [true, false] => fold_elementwise(builder, function, operands[0], operands[1])?,
                [false, true] if function.is_commutative() => {
                    fold_elementwise(builder, function, operands[1], operands[0])?
                }
                _ => None,
            },
            _ => None,
        };
        if let Some(value) = result.filter(|_| self.use_counts[node.outputs[0].index()] == 1) {
            self.foldable.insert(value);
        }
        Ok(result)
    }
}

/// Splits the foldable `value`, which `node` produces, into the linear layer's result and the bias.
fn split_bias(node: &Node, value: Value) -> (Value, Option<Value>) {
    match node.op {
        Op::Binary(_) => (node.inputs[0], Some(node.inputs[1])),
        _ => (value, None),
    }
}

/// Merges `op`, a pointwise linear layer, with the foldable layer that produces `operands[0]`.
/// Returns `None` unless the merged layer takes fewer multiplications.
fn compose_linear_layers(
    builder: &mut Builder,
    op: &Op,
    operands: &[Value],
) -> Result<Option<Value>> {
    let Some(producer) = builder.producer(operands[0]) else { return Ok(None) };
    let (linear, bias) = split_bias(producer, operands[0]);
    let Some(first_layer) = builder.producer(linear).cloned() else { return Ok(None) };
    let weight_shapes = [first_layer.inputs.get(1), operands.get(1)]
        .map(|weights| Some(builder.as_constant(*weights?)?.shape().to_vec()));
    let [Some(first_shape), Some(second_shape)] = weight_shapes else { return Ok(None) };
    let rank = second_shape.len();
    let count_elements = |shape: &[usize]| shape.iter().product::<usize>();
    // The first layer maps `k` inputs per group to `hidden` channels, and the second those to `n`.
    let (channel_axis, groups, hidden, n) = match (&first_layer.op, op) {
        (Op::MatMul, Op::MatMul)
            if count_elements(&first_shape[..rank - 2]) == 1
                && count_elements(&second_shape[..rank - 2]) == 1 =>
        {
            (rank - 1, 1, second_shape[rank - 2], second_shape[rank - 1])
        }
        (Op::Conv { groups, .. }, Op::Conv { strides, groups: 1, .. })
            if count_elements(strides) * count_elements(&second_shape[2..]) == 1 =>
        {
            (1, *groups, second_shape[1], second_shape[0])
        }
        _ => return Ok(None),
    };
    let k = count_elements(&first_shape) / hidden.max(1);
    let is_per_channel = |bias: Value| {
        builder.ty(bias).element_count().is(hidden as i64)
            && builder.shape(bias)[channel_axis].is(hidden as i64)
    };
    let is_profitable = groups * k * n < hidden * (k + n) && k * hidden * n <= MAX_COMPOSITION_COST;
    if !is_profitable || !bias.is_none_or(is_per_channel) {
        return Ok(None);
    }
    let (x, first_weights) = (first_layer.inputs[0], first_layer.inputs[1]);
    let composed = if let Op::Conv { strides, dilations, .. } = first_layer.op {
        let second_weights = builder.reshape(operands[1], [n, groups, 1, hidden / groups])?;
        let first_weights = builder.reshape(first_weights, [groups, hidden / groups, k])?;
        let weights = builder.matmul(second_weights, first_weights)?;
        let shape = [&[n, groups * first_shape[1]], &first_shape[2..]].concat();
        let weights = builder.reshape(weights, shape)?;
        builder.add(Op::Conv { strides, dilations, groups: 1 }, &[x, weights])?
    } else {
        let weights = builder.matmul(first_weights, operands[1])?;
        builder.matmul(x, weights)?
    };
    let Some(bias) = bias else { return Ok(Some(composed)) };
    let bias = builder.add(op.clone(), &[bias, operands[1]])?;
    builder.binary(Binary::Add, composed, bias).map(Some)
}

/// Folds `function(x, constant)` into the weights and bias of the foldable value `x`.
fn fold_elementwise(
    builder: &mut Builder,
    function: Binary,
    x: Value,
    constant: Value,
) -> Result<Option<Value>> {
    let (Some(tensor), Some(node)) = (builder.as_constant(constant), builder.producer(x)) else {
        return Ok(None);
    };
    let mut dim_pairs = builder.shape(constant).iter().zip(builder.shape(x));
    let preserves_shape =
        dim_pairs.all(|(constant_dim, dim)| constant_dim.is(1) || constant_dim == dim);
    let is_supported =
        |value: &f64| value.is_finite() && (function != Binary::Div || value.abs() > 1e-30);
    if !preserves_shape || !tensor.to_f64s().iter().all(is_supported) {
        return Ok(None);
    }
    let (linear, bias) = split_bias(node, x);
    let (linear, bias) = match (function, bias) {
        (Binary::Add, None) => (linear, Some(constant)),
        (Binary::Sub, None) => (linear, Some(builder.unary(Unary::Neg, constant)?)),
        (Binary::Add | Binary::Sub, Some(bias)) => {
            (linear, Some(builder.binary(function, bias, constant)?))
        }
        (Binary::Mul | Binary::Div, _) => {
            let Some(scaled) = scale_weights(builder, function, linear, constant)? else {
                return Ok(None);
            };
            (scaled, bias.map(|bias| builder.binary(function, bias, constant)).transpose()?)
        }
        _ => return Ok(None),
    };
    bias.map_or(Ok(linear), |bias| builder.binary(Binary::Add, linear, bias)).map(Some)
}

/// Multiplies or divides the weights of the layer that produces `linear` by `scales`. Returns
/// `None` if `scales` varies along any axis but the output channels.
fn scale_weights(
    builder: &mut Builder,
    function: Binary,
    linear: Value,
    scales: Value,
) -> Result<Option<Value>> {
    let Some(Node { op, inputs, origin, .. }) = builder.producer(linear).cloned() else {
        return Ok(None);
    };
    let shape = builder.shape(inputs[1]).to_vec();
    let channel_axis = if op == Op::MatMul { shape.len() - 1 } else { 1 };
    let scale_count = builder.ty(scales).element_count();
    if builder.shape(scales)[channel_axis] != scale_count {
        return Ok(None);
    }
    let flatten = |dims: &[Dim]| dims.iter().product::<Dim>();
    // The weights as [groups, outer, output channels, inner].
    let grouped_shape = match op {
        Op::MatMul => {
            [1.into(), flatten(&shape[..channel_axis]), shape[channel_axis].clone(), 1.into()]
        }
        Op::ConvTranspose { groups, .. } => {
            [groups.into(), shape[0].div_floor(groups), shape[1].clone(), flatten(&shape[2..])]
        }
        _ => [1.into(), 1.into(), shape[0].clone(), flatten(&shape[1..])],
    };
    let one = Dim::from(1);
    let scale_shape = match scale_count.is(1) {
        true => [&one; 4],
        false => [&grouped_shape[0], &one, &grouped_shape[2], &one],
    };
    let scales = builder.reshape(scales, scale_shape)?;
    let weights = builder.reshape(inputs[1], grouped_shape)?;
    let weights = builder.binary(function, weights, scales)?;
    let weights = builder.reshape(weights, shape)?;
    builder.add_with_origin(op, &[inputs[0], weights], origin).map(Some)
}
