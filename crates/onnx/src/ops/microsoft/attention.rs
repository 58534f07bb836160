//! `RotaryEmbedding`, `MultiHeadAttention` and `GroupQueryAttention`. Where the schemas leave a
//! case open, the results are those of ONNX Runtime's CPU kernels.

use pulsenn_graph::op::Binary::{Add, And, Equal, Less, LessOrEqual, Max, Min, Mul, Sub};
use pulsenn_graph::op::{PadMode, Reduction};
use pulsenn_graph::{Builder, DType, Dim, Error, Relation, Result, Value, ensure};

use super::ensure_disabled;
use crate::import::{NodeContext, reject_attribute, require_size};
use crate::ops::arithmetic::{apply_optional, fold_binary, select_or_fill};
use crate::ops::attention::{
    Attention, concat_past, merge_heads, read_per_batch_integers, read_window_size, split_heads,
};
use crate::ops::generator::{build_iota, dim_to_scalar};
use crate::ops::indexing::{read_indices, scatter_along_axis};
use crate::ops::normalization::build_normalization;
use crate::ops::rotary::RotaryTables;
use crate::ops::slicing::split_axis;

pub(super) fn convert_rotary_embedding(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Value> {
    ensure_disabled(node, "is_packed_batching")?;
    if let Some(scale) = node.float_attr("scale")?.filter(|&scale| scale != 1.0) {
        return Err(reject_attribute("scale", scale));
    }
    let (x, shape) = node.input_with_min_rank(builder, 0, 3)?;
    let tables = RotaryTables::from_node(builder, node, 2)?;
    let head_count = match node.int_attr("num_heads")?.unwrap_or(0) {
        0 => shape[2].div_floor(&builder.shape(tables.cos)[1] * 2),
        head_count => head_count.into(),
    };
    let head_count = (shape.len() == 3).then(|| require_size(&head_count)).transpose()?;
    let x = split_heads(builder, x, head_count)?;
    let mut position_ids = read_indices(builder, node, 1)?;
    // A single position is that of the first token.
    if builder.ty(position_ids).rank() < 2 {
        let token_indices = build_iota(builder, builder.shape(x)[2].clone(), 0)?;
        position_ids = builder.binary(Add, token_indices, position_ids)?;
        position_ids = builder.unsqueeze(position_ids, 0)?;
    }
    let rotated = tables.rotate_heads(builder, x, Some(position_ids))?;
    merge_heads(builder, rotated, shape.len())
}

/// Reads the attribute `scale`, where 0 selects the default.
fn read_scale(node: &NodeContext<'_>) -> Result<Option<f64>> {
    Ok(node.float_attr("scale")?.filter(|&scale| scale != 0.0))
}

pub(super) fn convert_multi_head_attention(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Vec<Value>> {
    let head_count = node.required_attr("num_heads", NodeContext::positive_attr)?;
    let mut operands = [node.input(0)?, node.input(1)?, node.input(2)?];
    let mut bias_offset = Dim::from(0);
    for x in &mut operands {
        // Keys and values of rank 4 come from a cache, and already include the projection bias.
        if let (Some(bias), [_, _, hidden_size]) =
            (node.optional_input(3)?, &builder.shape(*x).to_vec()[..])
        {
            let bias = builder.slice(bias, 0, &bias_offset, hidden_size)?;
            *x = builder.binary(Add, *x, bias)?;
            bias_offset = bias_offset + hidden_size;
        }
        *x = split_heads(builder, *x, Some(head_count))?;
    }
    let [query, new_key, new_value] = operands;
    let key = concat_past(builder, node.optional_input(6)?, new_key)?;
    let value = concat_past(builder, node.optional_input(7)?, new_value)?;
    let mut attention = Attention::new(query, key, value);
    attention.scale = read_scale(node)?;
    attention.bias = node.optional_input(5)?;
    if node.has_input(4) {
        let is_valid = read_key_padding_mask(builder, node, &attention, query)?;
        let zero = builder.scalar(builder.ty(query).dtype, 0.0);
        let fill = node.float_attr_or("mask_filter_value", -10000.0)?;
        let padding_bias = select_or_fill(builder, is_valid, zero, fill)?;
        attention.bias = Some(apply_optional(builder, Add, padding_bias, attention.bias)?);
    }
    let [query_count, new_key_count, key_count] =
        [query, new_key, key].map(|x| builder.shape(x)[2].clone());
    if node.bool_attr_or("unidirectional", false)? && !query_count.is(1) {
        // The causal mask starts after the past keys, and the last query attends to all keys. That
        // exception matters only if there are more new keys than queries.
        let past_len = dim_to_scalar(builder, &key_count - &new_key_count, DType::I64)?;
        let mut last_keys = attention.build_query_positions(builder, past_len)?;
        let surplus = new_key_count - &query_count;
        if surplus.known().map_or(query_count.known().is_some(), |surplus| surplus > 0) {
            let query_indices = build_iota(builder, &query_count, 1)?;
            let last_query = dim_to_scalar(builder, query_count - 1, DType::I64)?;
            let is_last_query = builder.binary(Equal, query_indices, last_query)?;
            let last_key = dim_to_scalar(builder, key_count - 1, DType::I64)?;
            last_keys = builder.select(is_last_query, last_key, last_keys)?;
        } else {
            builder.assume(-surplus, Relation::NonNegative)?;
        }
        attention.mask_keys_after(builder, last_keys)?;
    }
    let output = attention.build_outputs(builder)?.output;
    Ok(vec![merge_heads(builder, output, 3)?, key, value])
}

/// Reads the `key_padding_mask` of `MultiHeadAttention` as a mask that is true for valid keys.
fn read_key_padding_mask(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    attention: &Attention,
    query: Value,
) -> Result<Value> {
    let (mask, shape) = node.input_with_min_rank(builder, 4, 1)?;
    if let [len] = &shape[..] {
        // The key counts may be followed by `2 * batch_size + 2` offsets into packed sequences.
        let batch_size = builder.shape(query)[0].clone();
        if *len != &batch_size * 3 + 2 {
            builder.assume(len - &batch_size, Relation::Zero)?;
        }
        let key_counts = read_per_batch_integers(builder, node, 4)?;
        let key_counts = builder.slice(key_counts, 0, 0, batch_size)?;
        return attention.build_padding_mask(builder, key_counts);
    }
    ensure!(shape.len() <= 3, "expected a padding mask of up to 3 axes, got {}", builder.ty(mask));
    let mask = builder.reshape_axes(mask, 1..1, vec![1; 4 - shape.len()])?;
    let zero = builder.scalar(builder.ty(mask).dtype, 0.0);
    builder.binary(Less, zero, mask)
}

pub(super) fn convert_group_query_attention(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Vec<Value>> {
    ensure_plain_kv_cache(node)?;
    let [mut query, mut key, mut value] = read_grouped_operands(builder, node)?;
    let [batch_size, query_count] = [0, 2].map(|axis| builder.shape(query)[axis].clone());
    // Without new keys, the node attends to a KV cache that another layer has written.
    let has_new_keys = !builder.shape(key)[2].is(0);
    let total_len = node.dim_input(builder, 6)?;
    let last_keys = read_per_batch_integers(builder, node, 5)?;
    let offsets = build_query_offsets(builder, node, last_keys, &query_count, &total_len)?;
    let row_offsets = builder.reshape(offsets, [&batch_size, &1.into()])?;
    let token_indices = build_iota(builder, &query_count, 0)?;
    let token_positions = builder.binary(Add, row_offsets, token_indices)?;
    if node.bool_attr_or("do_rotary", false)? {
        let position_ids = match node.has_input(9) {
            true => read_position_ids(builder, node, row_offsets, token_indices)?,
            false => token_positions,
        };
        let is_interleaved = node.bool_attr_or("rotary_interleaved", false)?;
        let tables = RotaryTables { cos: node.input(7)?, sin: node.input(8)?, is_interleaved };
        query = tables.rotate_heads(builder, query, Some(position_ids))?;
        if has_new_keys {
            key = tables.rotate_heads(builder, key, Some(position_ids))?;
        }
    }
    let write_indices = builder.unsqueeze(token_positions, 1)?;
    let write_shape = [batch_size, builder.shape(key)[1].clone(), query_count.clone()];
    let write_indices = builder.expand(write_indices, &write_shape)?;
    for (past_index, x) in [(3, &mut key), (4, &mut value)] {
        if !node.has_input(past_index) {
            continue;
        }
        // A preallocated cache keeps its capacity, and any other grows to `total_len`.
        let (past, [_, _, capacity, _]) = node.input_with_rank(builder, past_index)?;
        let growth = (&total_len - capacity).max_with(0);
        let cache = builder.pad(past, 2, 0, growth, PadMode::Constant(0.0))?;
        *x = match has_new_keys {
            true => scatter_along_axis(builder, [cache, write_indices, *x], 2, None)?,
            false => cache,
        };
    }

    let mut attention = Attention::new(query, key, value);
    attention.scale = read_scale(node)?;
    attention.softcap = node.float_attr_or("softcap", 0.0)?;
    if node.has_input(10) {
        // The bias has `total_len` columns, and a preallocated cache has masked keys after them.
        let (bias, shape) = node.input_with_min_rank(builder, 10, 1)?;
        let axis = shape.len() - 1;
        let padding =
            if shape[axis].is(1) { 0.into() } else { &builder.shape(key)[2] - &shape[axis] };
        builder.assume(padding.clone(), Relation::NonNegative)?;
        attention.bias = Some(builder.pad(bias, axis, 0, padding, PadMode::Constant(0.0))?);
    }
    if let Some(sink) = node.optional_input(11)? {
        let shape = [builder.ty(sink).element_count(), 1.into(), 1.into()];
        attention.sink = Some(builder.reshape(sink, shape)?);
    } else if node.int_attr("smooth_softmax")? == Some(1) {
        attention.sink = Some(builder.scalar(DType::F32, 0.0));
    }

    // In a right-padded prompt, some queries lie after the last valid key of their batch entry.
    let is_full_length = |last_keys: Vec<Dim>| last_keys.iter().all(|last| last + 1 == total_len);
    let may_have_padding = node.has_input(16)
        || !(query_count.is(1)
            || builder.symbolic_elements(node.input(5)?).is_some_and(is_full_length));
    let positions = attention.build_query_positions(builder, offsets)?;
    let is_causal = node.bool_attr_or("causal", true)?;
    let last = match (is_causal, may_have_padding) {
        (true, true) => builder.binary(Min, positions, last_keys)?,
        (true, false) => positions,
        (false, _) => last_keys,
    };
    let mut has_keys = None;
    if let Some(window_size) = read_window_size(node, "local_window_size")? {
        ensure!(is_causal, "local_window_size must be -1 if causal is 0, got {window_size}");
        let first = builder.binary_scalar(Sub, positions, (window_size - 1) as f64)?;
        attention.mask_keys_before(builder, first)?;
        if may_have_padding || window_size == 0 {
            has_keys = Some(builder.binary(LessOrEqual, first, last)?);
        }
    }
    attention.mask_keys_after(builder, last)?;

    let outputs = attention.build_outputs(builder)?;
    let output = has_keys.map_or(Ok(outputs.output), |has_keys| {
        select_or_fill(builder, has_keys, outputs.output, 0.0)
    })?;
    let mut results = vec![merge_heads(builder, output, 3)?, key, value];
    let scores = match node.int_attr("qk_output")?.unwrap_or(0) {
        0 => return Ok(results),
        1 => outputs.masked_scores,
        2 => outputs.weights,
        mode => return Err(reject_attribute("qk_output", mode)),
    };
    let mask = fold_binary(builder, And, &attention.masks)?;
    let scores = select_or_fill(builder, mask, scores, 0.0)?;
    results.push(builder.slice(scores, 3, 0, total_len)?);
    Ok(results)
}

/// Rejects the quantized and the sliding-window KV cache of `GroupQueryAttention`.
fn ensure_plain_kv_cache(node: &NodeContext<'_>) -> Result<()> {
    ensure_disabled(node, "sliding_window_cache")?;
    ensure_disabled(node, "kv_cache_bit_width")?;
    node.enum_attr("k_quant_type", &[("NONE", ())])?;
    node.enum_attr("v_quant_type", &[("NONE", ())])?;
    if node.has_input(12) || node.has_input(13) {
        return Err(Error::unsupported("the inputs k_scale and v_scale are not implemented"));
    }
    Ok(())
}

/// Reads the query, key and value of `GroupQueryAttention` as `[batch, heads, sequence, head_dim]`,
/// and applies the optional RMS normalization of queries and keys.
fn read_grouped_operands(builder: &mut Builder, node: &NodeContext<'_>) -> Result<[Value; 3]> {
    let head_count = node.required_attr("num_heads", NodeContext::positive_attr)?;
    let kv_head_count = node.required_attr("kv_num_heads", NodeContext::positive_attr)?;
    let head_counts = [head_count, kv_head_count, kv_head_count];
    let (first_input, [_, _, _]) = node.input_with_rank(builder, 0)?;
    let mut operands = if node.has_input(1) {
        let split_input = |(index, count)| split_heads(builder, node.input(index)?, Some(count));
        head_counts.into_iter().enumerate().map(split_input).collect::<Result<_>>()?
    } else {
        let packed = split_heads(builder, first_input, Some(head_counts.iter().sum()))?;
        split_axis(builder, packed, 1, &head_counts.map(Dim::from))?
    };
    let default_epsilon = node.float_attr_or("qk_norm_epsilon", 1e-6)?;
    for (x, (index, name)) in
        operands.iter_mut().zip([(14, "q_norm_epsilon"), (15, "k_norm_epsilon")])
    {
        if let Some(weight) = node.optional_input(index)? {
            let epsilon = node.float_attr(name)?.unwrap_or(default_epsilon);
            let normalized = build_normalization(builder, *x, 3, false, epsilon)?;
            *x = builder.binary(Mul, normalized, weight)?;
        }
    }
    Ok([operands[0], operands[1], operands[2]])
}

/// The position of the first query of each batch entry, as `[batch, 1, 1, 1]`.
///
/// The queries end at `last_keys`, except that a first prompt starts at 0 even if it is padded.
fn build_query_offsets(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    last_keys: Value,
    query_count: &Dim,
    total_len: &Dim,
) -> Result<Value> {
    let key_counts = builder.binary_scalar(Add, last_keys, 1.0)?;
    if node.has_input(16) {
        let valid_query_counts = read_per_batch_integers(builder, node, 16)?;
        return builder.binary(Sub, key_counts, valid_query_counts);
    }
    let max_offset = dim_to_scalar(builder, total_len - query_count, DType::I64)?;
    let query_count = dim_to_scalar(builder, query_count, DType::I64)?;
    let offsets = builder.binary(Sub, key_counts, query_count)?;
    let offsets = builder.binary(Min, max_offset, offsets)?;
    builder.binary_scalar(Max, offsets, 0.0)
}

/// Reads the `position_ids` of `GroupQueryAttention`. In a first prompt, where all `offsets` are 0,
/// the positions count up from the first element and the other elements are ignored.
fn read_position_ids(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    offsets: Value,
    token_indices: Value,
) -> Result<Value> {
    node.input_with_rank::<2>(builder, 9)?;
    let position_ids = read_indices(builder, node, 9)?;
    if node.has_input(16) {
        return Ok(position_ids);
    }
    let first_id = builder.slice(position_ids, 0, 0, 1)?;
    let first_id = builder.slice(first_id, 1, 0, 1)?;
    let consecutive_ids = builder.binary(Add, first_id, token_indices)?;
    let max_offset = builder.reduce(Reduction::Max, offsets, &[0])?;
    let is_first_prompt = builder.binary_scalar(Equal, max_offset, 0.0)?;
    builder.select(is_first_prompt, consecutive_ids, position_ids)
}
