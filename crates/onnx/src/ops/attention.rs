//! Scaled dot-product attention, decomposed into primitives.

use pulsenn_graph::op::Binary::{Add, And, Div, Equal, Less, LessOrEqual, Mul, Sub};
use pulsenn_graph::op::{PadMode, Unary};
use pulsenn_graph::{Builder, DType, Dim, Error, Op, Relation, Result, Value, ensure};

use super::arithmetic::{apply_optional, fold_binary, get_compute_dtype, select_or_fill};
use super::generator::{build_iota, dim_to_scalar};
use super::indexing::read_indices;
use super::matmul::transpose_matrix;
use super::rotary::convert_rotary_embedding;
use super::{Operator, multi_output, single_output};
use crate::import::{NodeContext, reject_attribute, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    multi_output(
        "Attention",
        7,
        "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode \
         right_window_size scale softcap softmax_precision",
        convert_attention,
    ),
    single_output(
        "RotaryEmbedding",
        4,
        "interleaved num_heads rotary_embedding_dim",
        convert_rotary_embedding,
    ),
];

/// Converts `[batch, sequence, head_count * head_dim]` to `[batch, heads, sequence, head_dim]`.
/// An `x` of rank 4 is returned unchanged.
pub(super) fn split_heads(
    builder: &mut Builder,
    x: Value,
    head_count: Option<usize>,
) -> Result<Value> {
    match (builder.shape(x), head_count) {
        ([_, _, _, _], _) => Ok(x),
        ([_, _, hidden_size], Some(head_count @ 1..)) => {
            let sizes = [head_count.into(), hidden_size.div_floor(head_count)];
            let x = builder.reshape_axes(x, 2..3, sizes)?;
            builder.move_axis(x, 2, 1)
        }
        _ => Err(Error::invalid(format!(
            "expected 4 axes, or 3 and a number of heads, got {}",
            builder.ty(x)
        ))),
    }
}

/// The inverse of [`split_heads`] for an input of `original_rank`.
pub(super) fn merge_heads(builder: &mut Builder, x: Value, original_rank: usize) -> Result<Value> {
    if original_rank == 4 {
        return Ok(x);
    }
    let x = builder.move_axis(x, 1, 2)?;
    builder.reshape_axes(x, 2..4, [builder.shape(x)[2..].iter().product::<Dim>()])
}

/// Appends the keys or values `x` to the KV cache `past`, if there is one.
pub(super) fn concat_past(builder: &mut Builder, past: Option<Value>, x: Value) -> Result<Value> {
    past.map_or(Ok(x), |past| builder.concat(&[past, x], 2))
}

/// Reads input `index`, which holds one integer for each batch entry, as `[batch, 1, 1, 1]`.
pub(super) fn read_per_batch_integers(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    index: usize,
) -> Result<Value> {
    let values = read_indices(builder, node, index)?;
    builder.reshape(values, [builder.ty(values).element_count(), 1.into(), 1.into(), 1.into()])
}

/// Reads the attribute `name`, a sliding-window size. Returns `None` for -1, which is unbounded.
pub(super) fn read_window_size(node: &NodeContext<'_>, name: &str) -> Result<Option<i64>> {
    match node.int_attr(name)? {
        None | Some(-1) => Ok(None),
        Some(size) => require_size(&size.into()).map(|_| Some(size)),
    }
}

/// `softmax(mask(softcap(scale * q k^T) + bias)) v`.
///
/// `query`, `key` and `value` are `[batch, heads, sequence, head_dim]`, and `key` and `value` may
/// have fewer heads. All other tensors broadcast to `[batch, heads, queries, keys]`.
pub(super) struct Attention {
    query: Value,
    key: Value,
    value: Value,
    /// Defaults to `1 / sqrt(head_dim)`.
    pub scale: Option<f64>,
    /// 0 disables the soft cap.
    pub softcap: f64,
    pub bias: Option<Value>,
    /// A query attends to a key where all of these are true.
    pub masks: Vec<Value>,
    /// Whether all keys of a query can be masked. The output of such a query is then zero.
    pub may_be_fully_masked: bool,
    /// An extra logit for each head, which contributes only to the softmax's denominator.
    pub sink: Option<Value>,
}

/// The output of [`Attention`], and the scores after each step.
pub(super) struct AttentionOutputs {
    pub output: Value,
    pub scaled_scores: Value,
    pub capped_scores: Value,
    pub masked_scores: Value,
    pub weights: Value,
}

impl Attention {
    /// Unmasked attention with the default scale.
    pub fn new(query: Value, key: Value, value: Value) -> Self {
        Self {
            query,
            key,
            value,
            scale: None,
            softcap: 0.0,
            bias: None,
            masks: Vec::new(),
            may_be_fully_masked: false,
            sink: None,
        }
    }

    /// The position of each query among the keys, as `[.., queries, 1]`, starting at `offset`.
    pub fn build_query_positions(&self, builder: &mut Builder, offset: Value) -> Result<Value> {
        let indices = build_iota(builder, builder.shape(self.query)[2].clone(), 1)?;
        builder.binary(Add, indices, offset)
    }

    fn build_key_positions(&self, builder: &mut Builder) -> Result<Value> {
        build_iota(builder, builder.shape(self.key)[2].clone(), 0)
    }

    /// Masks the keys at positions below `first`.
    pub fn mask_keys_before(&mut self, builder: &mut Builder, first: Value) -> Result<()> {
        let positions = self.build_key_positions(builder)?;
        self.masks.push(builder.binary(LessOrEqual, first, positions)?);
        Ok(())
    }

    /// Masks the keys at positions above `last`.
    pub fn mask_keys_after(&mut self, builder: &mut Builder, last: Value) -> Result<()> {
        let positions = self.build_key_positions(builder)?;
        self.masks.push(builder.binary(LessOrEqual, positions, last)?);
        Ok(())
    }

    /// A mask that is true for the first `key_counts` keys.
    pub fn build_padding_mask(&self, builder: &mut Builder, key_counts: Value) -> Result<Value> {
        let positions = self.build_key_positions(builder)?;
        builder.binary(Less, positions, key_counts)
    }

    pub fn build_outputs(&self, builder: &mut Builder) -> Result<AttentionOutputs> {
        let dtype = builder.ty(self.query).dtype;
        let compute_dtype = get_compute_dtype(dtype);
        let head_count = builder.shape(self.query)[1].clone();
        let kv_head_count = builder.shape(self.key)[1].clone();
        let scale = match self.scale {
            Some(scale) => scale,
            None => (require_size(&builder.shape(self.query)[3])? as f64).sqrt().recip(),
        };
        // The query heads of a group get a separate axis, along which keys and values broadcast.
        let is_grouped = head_count != kv_head_count && !kv_head_count.is(1);
        let prepare_operand = |builder: &mut Builder, x: Value| {
            let is_bool = builder.ty(x).dtype == DType::Bool;
            let x = if is_bool { x } else { builder.cast(x, compute_dtype)? };
            let x = builder.with_rank(x, 4)?;
            if !is_grouped {
                return Ok(x);
            }
            let size = builder.shape(x)[1].clone();
            let group_count = if size.is(1) { &size } else { &kv_head_count };
            builder.reshape_axes(x, 1..2, [group_count, &size.div_floor(group_count)])
        };
        let query = prepare_operand(builder, self.query)?;
        let key = prepare_operand(builder, self.key)?;
        let value = prepare_operand(builder, self.value)?;
        let (key, axis) = (transpose_matrix(builder, key)?, builder.ty(query).rank() - 1);
        let dot_products = builder.matmul(query, key)?;
        let scaled = builder.binary_scalar(Mul, dot_products, scale)?;
        let mut capped = scaled;
        if self.softcap > 0.0 {
            capped = builder.binary_scalar(Div, capped, self.softcap)?;
            capped = builder.unary(Unary::Tanh, capped)?;
            capped = builder.binary_scalar(Mul, capped, self.softcap)?;
        }
        let bias = self.bias.map(|bias| prepare_operand(builder, bias)).transpose()?;
        let mut scores = apply_optional(builder, Add, capped, bias)?;
        if !self.masks.is_empty() {
            let mask = fold_binary(builder, And, &self.masks)?;
            let mask = prepare_operand(builder, mask)?;
            scores = select_or_fill(builder, mask, scores, f64::NEG_INFINITY)?;
        }
        let softmax = Op::Softmax { axis, log: false };
        let mut weights = match self.sink {
            None => builder.add(softmax, &[scores])?,
            Some(sink) => {
                let sink = prepare_operand(builder, sink)?;
                let sink = builder.expand(sink, &builder.ty(scores).with_axis(axis, 1).shape)?;
                let logits = builder.concat(&[sink, scores], axis)?;
                let weights = builder.add(softmax, &[logits])?;
                builder.slice(weights, axis, 1, builder.shape(scores)[axis].clone())?
            }
        };
        if self.may_be_fully_masked {
            // Removes the NaNs of a fully masked row, and keeps those that a NaN score causes.
            let is_masked = builder.binary_scalar(Equal, scores, f64::NEG_INFINITY)?;
            let zero = builder.scalar(compute_dtype, 0.0);
            weights = builder.select(is_masked, zero, weights)?;
        }
        let output = builder.matmul(weights, value)?;
        let mut finish_output = |x: Value| {
            let x = if is_grouped { builder.reshape_axes(x, 1..3, [&head_count])? } else { x };
            builder.cast(x, dtype)
        };
        Ok(AttentionOutputs {
            output: finish_output(output)?,
            scaled_scores: finish_output(scaled)?,
            capped_scores: finish_output(capped)?,
            masked_scores: finish_output(scores)?,
            weights: finish_output(weights)?,
        })
    }
}

fn convert_attention(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    // The softmax primitive already accumulates in the precision that this attribute can request.
    node.dtype_attr("softmax_precision")?;
    let query = split_heads(builder, node.input(0)?, node.positive_attr("q_num_heads")?)?;
    let mut read_with_past = |index: usize| {
        let new = split_heads(builder, node.input(index)?, node.positive_attr("kv_num_heads")?)?;
        concat_past(builder, node.optional_input(index + 3)?, new)
    };
    let (key, value) = (read_with_past(1)?, read_with_past(2)?);
    let (query_count, key_count) = (builder.shape(query)[2].clone(), builder.shape(key)[2].clone());
    let past_len = node.optional_input(4)?.map_or(0.into(), |past| builder.shape(past)[2].clone());
    let left_window = read_window_size(node, "left_window_size")?;
    let right_window = match node.bool_attr_or("is_causal", false)? {
        true => Some(0),
        false => read_window_size(node, "right_window_size")?,
    };
    let mut attention = Attention::new(query, key, value);
    attention.scale = node.float_attr("scale")?;
    attention.softcap = node.float_attr_or("softcap", 0.0)?;
    attention.may_be_fully_masked = node.has_input(3)
        || node.has_input(6)
        || (left_window.is_some() && &past_len + &query_count != key_count);
    if node.has_input(3) {
        let (mask, shape) = node.input_with_min_rank(builder, 3, 1)?;
        let axis = shape.len() - 1;
        let is_broadcast = shape[axis].is(1) && node.opset() < 24;
        let padding = if is_broadcast { 0.into() } else { &key_count - &shape[axis] };
        builder.assume(padding.clone(), Relation::NonNegative)?;
        if builder.ty(mask).dtype == DType::Bool {
            attention.masks.push(builder.pad(mask, axis, 0, padding, PadMode::Constant(0.0))?);
        } else {
            let bias = builder.cast(mask, get_compute_dtype(builder.ty(query).dtype))?;
            let mode = PadMode::Constant(f64::NEG_INFINITY);
            attention.bias = Some(builder.pad(bias, axis, 0, padding, mode)?);
        }
    }
    let mut offset = dim_to_scalar(builder, past_len, DType::I64)?;
    if node.has_input(6) {
        ensure!(!node.has_input(4), "past_key and nonpad_kv_seqlen are mutually exclusive");
        let key_counts = read_per_batch_integers(builder, node, 6)?;
        let query_count = dim_to_scalar(builder, query_count, DType::I64)?;
        attention.masks.push(attention.build_padding_mask(builder, key_counts)?);
        offset = builder.binary(Sub, key_counts, query_count)?;
    }
    let positions = attention.build_query_positions(builder, offset)?;
    if let Some(size) = left_window {
        let first = builder.binary_scalar(Sub, positions, size as f64)?;
        attention.mask_keys_before(builder, first)?;
    }
    if let Some(size) = right_window {
        let last = builder.binary_scalar(Add, positions, size as f64)?;
        attention.mask_keys_after(builder, last)?;
    }
    let outputs = attention.build_outputs(builder)?;
    let scores = match node.int_attr("qk_matmul_output_mode")?.unwrap_or(0) {
        0 => outputs.scaled_scores,
        1 => outputs.capped_scores,
        2 => outputs.masked_scores,
        3 => outputs.weights,
        mode => return Err(reject_attribute("qk_matmul_output_mode", mode)),
    };
    let output = merge_heads(builder, outputs.output, builder.ty(node.input(0)?).rank())?;
    Ok(vec![output, key, value, scores])
}
