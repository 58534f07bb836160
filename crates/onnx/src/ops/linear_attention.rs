//! Layers of state-space and linear-attention models.

use pulsenn_graph::op::Binary::{Add, Mul, Sub};
use pulsenn_graph::op::{PadMode, Unary};
use pulsenn_graph::{Builder, Dim, Op, Result, Value, ensure};

use super::activation::apply_activation;
use super::arithmetic::{apply_optional, get_compute_dtype, with_compute_dtype};
use super::convolution::apply_per_channel;
use super::layout::repeat_axis;
use super::matmul::transpose_matrix;
use super::subgraph::{BodyBuilder, InputKind};
use super::{Operator, multi_output};
use crate::import::{NodeContext, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    multi_output("CausalConvWithState", 4, "activation dilation", convert_causal_conv),
    // `chunk_size` is a hint that does not change the result.
    multi_output(
        "LinearAttention",
        6,
        "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
        convert_linear_attention,
    ),
];

fn convert_causal_conv(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let (x, [_, channels, len]) = node.input_with_rank(builder, 0)?;
    let (w, [_, _, kernel_size]) = node.input_with_rank(builder, 1)?;
    let dilation = node.positive_attr("dilation")?.unwrap_or(1);
    let state_len = (kernel_size - 1) * dilation;
    let extended = match node.optional_input(3)? {
        Some(past) => builder.concat(&[past, x], 2)?,
        None => builder.pad(x, 2, &state_len, 0, PadMode::Constant(0.0))?,
    };
    let has_silu =
        node.enum_attr("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    let conv =
        Op::Conv { strides: vec![1], dilations: vec![dilation], groups: require_size(&channels)? };
    let result = with_compute_dtype(builder, extended, |builder, extended| {
        let dtype = builder.ty(extended).dtype;
        let (w, bias) = (
            builder.cast(w, dtype)?,
            node.optional_input(2)?.map(|bias| builder.cast(bias, dtype)).transpose()?,
        );
        let y = builder.add(conv, &[extended, w])?;
        let y = apply_per_channel(builder, Add, y, bias)?;
        if has_silu { apply_activation(builder, "Swish", y, None, None) } else { Ok(y) }
    })?;
    Ok(vec![result, builder.slice(extended, 2, len, state_len)?])
}

fn convert_linear_attention(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let (query, [batch_size, steps, _]) = node.input_with_rank(builder, 0)?;
    let (dtype, past) = (builder.ty(query).dtype, node.optional_input(3)?);
    let query_heads = node.required_attr("q_num_heads", NodeContext::positive_attr)?;
    let key_heads = node.required_attr("kv_num_heads", NodeContext::positive_attr)?;
    let value_heads = if node.int_attr("v_num_heads")? == Some(0) {
        None
    } else {
        node.positive_attr("v_num_heads")?
    }
    .unwrap_or(key_heads);
    let rules = [
        ("gated_delta", [true, true]),
        ("linear", [false, false]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    let required_inputs = node.enum_attr("update_rule", &rules)?;
    ensure!(
        required_inputs == [node.has_input(4), node.has_input(5)],
        "the inputs decay and beta do not match update_rule"
    );
    // Returns `[steps, batch, value_heads, rows, head_dim]`, with a row for each query head of a
    // group.
    let split_input = |builder: &mut Builder, index: usize, head_count: usize| {
        let (x, [_, _, hidden_size]) = node.input_with_rank(builder, index)?;
        let x = builder.cast(x, get_compute_dtype(dtype))?;
        let head_count = if hidden_size.is(1) { 1 } else { head_count };
        let shape = [
            head_count.min(value_heads).into(),
            (head_count / value_heads).max(1).into(),
            hidden_size.div_floor(head_count),
        ];
        let x = builder.reshape_axes(x, 2..3, shape)?;
        let x = repeat_axis(builder, x, 2, &(value_heads / head_count).max(1).into(), true)?;
        builder.move_axis(x, 1, 0)
    };
    let q = split_input(builder, 0, query_heads)?;
    let k = split_input(builder, 1, key_heads)?;
    let v = split_input(builder, 2, value_heads)?;
    let decay = node
        .has_input(4)
        .then(|| {
            split_input(builder, 4, value_heads).and_then(|decay| builder.unary(Unary::Exp, decay))
        })
        .transpose()?;
    let beta = node.has_input(5).then(|| split_input(builder, 5, value_heads)).transpose()?;
    let shape = [
        batch_size.clone(),
        value_heads.into(),
        builder.shape(k)[4].clone(),
        builder.shape(v)[4].clone(),
    ];
    let initial_state = match past {
        Some(past) => builder.cast(past, get_compute_dtype(dtype))?,
        None => builder.full(get_compute_dtype(dtype), &shape, 0.0)?,
    };

    let mut scan_body = BodyBuilder::new(builder);
    let mut state = scan_body.add_input(builder, initial_state, InputKind::State);
    let [q, k, v] = [q, k, v].map(|x| scan_body.add_input(builder, x, InputKind::Scanned));
    let [decay, beta] =
        [decay, beta].map(|x| x.map(|x| scan_body.add_input(builder, x, InputKind::Scanned)));
    let body = &mut scan_body.builder;
    let decay = decay.map(|decay| transpose_matrix(body, decay)).transpose()?;
    state = apply_optional(body, Mul, state, decay)?;
    let mut update = v;
    if let Some(beta) = beta {
        let prediction = body.matmul(k, state)?;
        let error = body.binary(Sub, v, prediction)?;
        update = body.binary(Mul, beta, error)?;
    }
    let key_column = transpose_matrix(body, k)?;
    let outer_product = body.binary(Mul, key_column, update)?;
    state = body.binary(Add, state, outer_product)?;
    let mut results = vec![state, body.matmul(q, state)?];
    results.extend(node.has_output(2).then_some(state));

    let mut results = scan_body.into_scan(builder, &results, steps.clone())?;

    let scale = match node.float_attr_or("scale", 0.0)? {
        0.0 => (require_size(&shape[2])? as f64).sqrt().recip(),
        scale => scale,
    };
    let output = builder.binary_scalar(Mul, results[1], scale)?;
    let output = builder.move_axis(output, 0, 1)?;
    let output =
        builder.reshape_axes(output, 2..5, [builder.shape(output)[2..].iter().product::<Dim>()])?;
    let state_dtype = past.map_or(dtype, |past| builder.ty(past).dtype);
    (results[0], results[1]) =
        (builder.cast(output, dtype)?, builder.cast(results[0], state_dtype)?);
    if let Some(states) = results.get_mut(2) {
        *states = builder.move_axis(*states, 0, 1)?;
        *states = builder.cast(*states, state_dtype)?;
    }
    Ok(results)
}
