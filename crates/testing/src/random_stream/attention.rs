//! Attention over time, with every kind of mask and bias, and every way to apply them.

use pulsenn_graph::op::{Binary, Reduction, Unary};
use pulsenn_graph::{DType, Op, Result, Tensor, Value};

use super::{Generator, InputKind, TIME_AXIS};

/// The side length of a stored mask.
const TABLE_SIZE: usize = 100;
/// A window that is long enough to be allocated gradually.
const LONG_WINDOW: i64 = 300;

/// The keys that a query sees, in frames or blocks relative to its own.
#[derive(Clone, Copy)]
struct MaskShape {
    /// `None` for all past keys.
    behind: Option<i64>,
    ahead: i64,
    /// The number of constant keys before the signal's.
    prefix_len: usize,
}

/// Returns the query positions as `[queries, 1]`, and the key positions as `[keys]`.
fn add_positions(g: &mut Generator, x: Value, prefix_len: usize) -> Result<[Value; 2]> {
    let (queries, keys) =
        (g.add_range(g.frame_count(x))?, g.add_range(g.frame_count(x) + prefix_len)?);
    let queries = g.builder.binary_scalar(Binary::Add, queries, prefix_len as f64)?;
    Ok([g.builder.unsqueeze(queries, 1)?, keys])
}

/// Returns whether each query sees each key, as `[queries, keys]`.
fn add_position_mask(g: &mut Generator, x: Value, shape: MaskShape) -> Result<Value> {
    let MaskShape { behind, ahead, prefix_len } = shape;
    g.has_kv_cache |= behind.is_none();
    if behind != Some(LONG_WINDOW) && g.draw_chance(6) {
        let is_visible = |index: usize| {
            let age = (index / TABLE_SIZE + prefix_len) as i64 - (index % TABLE_SIZE) as i64;
            i64::from(age >= -ahead && behind.is_none_or(|behind| age <= behind))
        };
        let table = Tensor::from_i64s(DType::Bool, &[TABLE_SIZE; 2], (0..).map(is_visible));
        let table = g.builder.constant(table);
        let rows = g.builder.slice(table, 0, 0, g.frame_count(x))?;
        return g.builder.slice(rows, 1, 0, g.frame_count(x) + prefix_len);
    }
    let ([queries, keys], block_size) =
        (add_positions(g, x, prefix_len)?, g.choose(&[1.0, 1.0, 2.0, 3.0]));
    let queries = g.builder.binary_scalar(Binary::Div, queries, block_size)?;
    let keys = g.builder.binary_scalar(Binary::Div, keys, block_size)?;
    let last_keys = g.builder.binary_scalar(Binary::Add, queries, ahead as f64)?;
    let is_visible = g.builder.binary(Binary::LessOrEqual, keys, last_keys)?;
    let Some(behind) = behind else { return Ok(is_visible) };
    let ages = g.builder.binary(Binary::Sub, queries, keys)?;
    let is_recent = g.builder.binary_scalar(Binary::LessOrEqual, ages, behind as f64)?;
    g.builder.binary(Binary::And, is_visible, is_recent)
}

/// Returns a bias that depends on positions: ALiBi in three forms, or a relative position table.
fn add_position_bias(g: &mut Generator, x: Value, prefix_len: usize) -> Result<Value> {
    let [queries, keys] = add_positions(g, x, prefix_len)?;
    let distances = g.builder.binary(Binary::Sub, keys, queries)?;
    let positions = match g.draw_size(0..=3) {
        0 => distances,
        1 => keys,
        2 => g
            .builder
            .unary(Unary::Abs, distances)
            .and_then(|abs| g.builder.unary(Unary::Neg, abs))?,
        _ => {
            let (table, indices) =
                (g.add_weights(&[7]), g.builder.binary_scalar(Binary::Add, distances, 3.0)?);
            let indices = g.builder.binary_scalar(Binary::Max, indices, 0.0)?;
            let indices = g.builder.binary_scalar(Binary::Min, indices, 6.0)?;
            return g.builder.add(Op::Gather { axis: 0 }, &[table, indices]);
        }
    };
    let (positions, slope) = (g.builder.cast(positions, DType::F32)?, g.choose(&[0.25, 0.004]));
    g.builder.binary_scalar(Binary::Mul, positions, slope)
}

/// Returns keys or values: a projection of `source`, `source` itself, or a new streamed input.
fn add_keys_or_values(g: &mut Generator, source: Value) -> Result<Value> {
    match g.draw_size(0..=3) {
        0 => Ok(source),
        1 if g.has_input_length(source) => {
            Ok(g.add_input(InputKind::Signal { rate: 1 }, DType::F32, 2, "T"))
        }
        _ => g.add_projection(source, 2),
    }
}

/// Returns attention weights that are zero where `is_visible` is false.
fn add_attention_weights(g: &mut Generator, scores: Value, is_visible: Value) -> Result<Value> {
    let mask_value = g.choose(&[f64::NEG_INFINITY, f32::MIN.into(), -1e9, -1e4]);
    let [zero, mask_value] = [0.0, mask_value].map(|number| g.builder.scalar(DType::F32, number));
    let (softmax, form) = (Op::Softmax { axis: 2, log: false }, g.draw_size(0..=5));
    let builder = &mut g.builder;
    match form {
        0 => builder
            .select(is_visible, scores, mask_value)
            .and_then(|masked| builder.add(softmax, &[masked])),
        1 => {
            let (gates, mask) =
                (builder.unary(Unary::Sigmoid, scores)?, builder.cast(is_visible, DType::F32)?);
            builder.binary(Binary::Mul, gates, mask)
        }
        2 | 3 => {
            let mask = builder.select(is_visible, zero, mask_value)?;
            let masked = builder.binary(Binary::Add, scores, mask)?;
            let weights = builder.add(softmax, &[masked])?;
            builder.binary_scalar(Binary::Mul, weights, if form == 2 { 1.0 } else { 0.5 })
        }
        _ => {
            let mut masked = builder.select(is_visible, scores, mask_value)?;
            if form == 4 {
                let row_max = builder.reduce(Reduction::Max, masked, &[2])?;
                masked = builder.binary(Binary::Sub, masked, row_max)?;
            }
            let exponentials = builder.unary(Unary::Exp, masked)?;
            let sums = builder.reduce(Reduction::Sum, exponentials, &[2])?;
            builder.binary(Binary::Div, exponentials, sums)
        }
    }
}

pub(super) fn add_attention(g: &mut Generator, x: Value) -> Result<Value> {
    let shape = MaskShape {
        behind: g.choose(&[None, None, Some(0), Some(1), Some(3), Some(LONG_WINDOW)]),
        ahead: g.choose(&[0, 0, 1, 2]),
        prefix_len: g.choose(&[0, 0, 0, 2]),
    };
    let prefix = g.add_weights(&[g.batch_size, g.channel_count(x), shape.prefix_len]);
    let source = g.builder.concat(&[prefix, x], TIME_AXIS)?;
    let (keys, values) = (add_keys_or_values(g, source)?, add_keys_or_values(g, source)?);
    let queries = g.add_projection(x, g.channel_count(keys))?;
    let queries = g.builder.unary(Unary::Tanh, queries)?;
    let queries = g.builder.transpose(queries, &[0, 2, 1])?;
    let mut scores = g.builder.matmul(queries, keys)?;
    if g.draw_chance(3) {
        let bias = add_position_bias(g, x, shape.prefix_len)?;
        scores = g.builder.binary(Binary::Add, scores, bias)?;
    }
    let mut is_visible = add_position_mask(g, x, shape)?;
    // Any two adjacent keys include an unmasked one, so no row is fully masked.
    if shape.behind != Some(0) && g.has_input_length(source) && g.rng.bool() {
        let dtype = g.choose(&[DType::Bool, DType::I64, DType::F32]);
        let padding_mask = g.add_input(InputKind::Mask, dtype, 1, "T");
        let padding_mask = g.builder.cast(padding_mask, DType::Bool)?;
        is_visible = g.builder.binary(Binary::And, is_visible, padding_mask)?;
    }
    let weights = add_attention_weights(g, scores, is_visible)?;
    if g.draw_chance(5) {
        let (weights, values) = (g.builder.unsqueeze(weights, 1)?, g.builder.unsqueeze(values, 2)?);
        let terms = g.builder.binary(Binary::Mul, weights, values)?;
        let sums = g.builder.reduce(Reduction::Sum, terms, &[3])?;
        return g.builder.squeeze(sums, 3);
    }
    let weights = g.builder.transpose(weights, &[0, 2, 1])?;
    g.builder.matmul(values, weights)
}
