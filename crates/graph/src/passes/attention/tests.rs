//! The fused form of each decomposition. The back ends' tests cover random decompositions.

use super::*;
use crate::op::{Unary, Zeroed};
use crate::passes::tests::assert_pass_snapshot;
use crate::{Builder, Tensor, Type, reference};

const MASKED: f64 = f64::NEG_INFINITY;
const F32_MIN: f64 = f32::MIN as f64;

/// Whether `key - query` lies in `first..=last`, as `[len, len]`.
fn build_window_mask(b: &mut Builder, len: usize, first: f64, last: f64) -> Result<Value> {
    let key = b.add(Op::Range { len: len.into() }, &[])?;
    let query = b.unsqueeze(key, 1)?;
    let [first_key, last_key] =
        [first, last].map(|offset| b.binary_scalar(Binary::Add, query, offset));
    let lower_bound = b.binary(Binary::LessOrEqual, first_key?, key)?;
    let upper_bound = b.binary(Binary::LessOrEqual, key, last_key?)?;
    b.binary(Binary::And, lower_bound, upper_bound)
}

fn build_masked_fill(b: &mut Builder, is_visible: Value, x: Value, fill: f64) -> Result<Value> {
    let fill = b.scalar(DType::F32, fill);
    b.select(is_visible, x, fill)
}

fn build_softmax(b: &mut Builder, scores: Value) -> Result<Value> {
    b.add(Op::Softmax { axis: b.ty(scores).rank() - 1, log: false }, &[scores])
}

/// Grouped-query attention with 4 heads in 2 groups. `build_weights` receives the scores and a
/// padding mask, which is an input.
fn build_graph(
    len: usize,
    build_weights: impl FnOnce(&mut Builder, Value, Value) -> Result<Value>,
) -> Result<Graph> {
    let mut b = Builder::new();
    let [q, k, v] = [("q", 2), ("k", 1), ("v", 1)]
        .map(|(name, group_size)| b.input(name, Type::new(DType::F32, [1, 2, group_size, len, 3])));
    let padding_mask = b.input("padding_mask", Type::new(DType::Bool, [1, 1, 1, len]));
    let [q, k, v] = [q, k, v].map(|x| {
        let x = b.expand(x, &[1, 2, 2, len, 3].map(Into::into))?;
        b.reshape(x, [1, 4, len, 3])
    });
    let (q, k) = (b.binary_scalar(Binary::Mul, q?, 0.5)?, b.transpose(k?, &[0, 1, 3, 2])?);
    let scores = b.matmul(q, k)?;
    let weights = build_weights(&mut b, scores, padding_mask)?;
    let y = b.matmul(weights, v?)?;
    b.output("y", y);
    Ok(b.finish())
}

/// Fuses the graph of [`build_graph`], and returns the attention's attributes and operand shapes.
/// For a short `len` it also compares the results, with a padding mask that masks the first key.
fn fuse_and_verify(
    len: usize,
    build_weights: impl FnOnce(&mut Builder, Value, Value) -> Result<Value>,
) -> Option<(Attention, Vec<Vec<usize>>)> {
    let before = build_graph(len, build_weights).unwrap();
    let after = fuse_attention(before.clone()).unwrap();
    if len < 100 {
        let mut rng = fastrand::Rng::with_seed(1);
        let inputs = before.inputs().iter().map(|port| {
            let ty = before.ty(port.value);
            let elements = (0..).map(|index| rng.f64() * index.min(1) as f64);
            Tensor::from_f64s(ty.dtype, &ty.static_shape().unwrap(), elements)
        });
        let inputs: Vec<_> = inputs.collect();
        let [expected, actual] =
            [&before, &after].map(|graph| reference::run(graph, &inputs).unwrap()[0].to_f64s());
        let is_close = |(a, b): (&f64, f64)| (a - b).abs() < 1e-5 || (a.is_nan() && b.is_nan());
        assert!(expected.iter().zip(actual).all(is_close), "{before}\nbecame\n{after}");
    }
    after.nodes().iter().find_map(|node| {
        let Op::Attention(attention) = node.op else { return None };
        Some((
            attention,
            node.inputs.iter().map(|&x| after.ty(x).static_shape().unwrap()).collect(),
        ))
    })
}

#[test]
fn fuses_causal_grouped_query_attention() {
    let graph = build_graph(5, |b, scores, padding_mask| {
        let causal_mask = build_window_mask(b, 5, -99.0, 0.0)?;
        let scores = build_masked_fill(b, causal_mask, scores, MASKED)?;
        let scores = build_masked_fill(b, padding_mask, scores, MASKED)?;
        build_softmax(b, scores)
    });
    assert_pass_snapshot("fuse_attention", |graph| fuse_attention(graph.clone()), &graph.unwrap());
}

#[test]
fn sliding_window_becomes_a_band_and_kv_heads_are_shared() {
    for (len, fill) in [(9, MASKED), (9, F32_MIN), (300, -1e9), (16384, MASKED)] {
        let (attention, shapes) = fuse_and_verify(len, |b, scores, _| {
            let (mask, zero) = (build_window_mask(b, len, -3.0, 0.0)?, b.scalar(DType::F32, 0.0));
            let bias = build_masked_fill(b, mask, zero, fill)?;
            let scores = b.binary_scalar(Binary::Div, scores, 4.0)?;
            let scores = b.binary(Binary::Add, scores, bias)?;
            build_softmax(b, scores)
        })
        .unwrap();
        assert_eq!(attention.band, Band { first: Some(-3), last: Some(0) });
        assert_eq!(attention.scale, 0.125);
        assert_eq!(shapes, [2, 1, 1].map(|group_size| [1, 2, group_size, len, 3]));
    }
}

#[test]
fn padding_mask_stays_one_row_unless_the_fill_is_finite() {
    for (fill, row_count) in [(MASKED, 1), (F32_MIN, 20), (-1e4, 20)] {
        let (attention, shapes) = fuse_and_verify(20, |b, scores, padding_mask| {
            let causal_mask = build_window_mask(b, 20, -99.0, 0.0)?;
            let padding_mask = b.expand(padding_mask, &[1, 1, 20, 20].map(Into::into))?;
            let mask = b.binary(Binary::And, causal_mask, padding_mask)?;
            let scores = build_masked_fill(b, mask, scores, fill)?;
            build_softmax(b, scores)
        })
        .unwrap();
        assert_eq!(attention.band.last.is_some(), row_count == 1);
        assert_eq!(shapes[3], [1, 1, 1, row_count, 20]);
    }
}

#[test]
fn masks_after_the_softmax_are_fused() {
    let cases = [
        ("is_nan", Zeroed::NonFinite),
        ("equal", Zeroed::FullyMasked),
        ("same", Zeroed::FullyMasked),
    ];
    for (predicate, expected) in cases {
        let fused = fuse_and_verify(5, |b, scores, _| {
            let mask = build_window_mask(b, 5, -99.0, -1.0)?;
            let fill = if predicate == "same" { -1e4 } else { MASKED };
            let scores = build_masked_fill(b, mask, scores, fill)?;
            let (weights, zero) = (build_softmax(b, scores)?, b.scalar(DType::F32, 0.0));
            let is_masked = match predicate {
                "is_nan" => b.unary(Unary::IsNan, weights)?,
                "equal" => b.binary_scalar(Binary::Equal, scores, MASKED)?,
                _ => return b.select(mask, weights, zero),
            };
            b.select(is_masked, zero, weights)
        });
        assert_eq!(fused.unwrap().0.zeroed, expected);
    }
}

#[test]
fn weights_with_another_use_are_not_fused() {
    let fused = fuse_and_verify(5, |b, scores, _| {
        let weights = build_softmax(b, scores)?;
        b.output("attention_map", weights);
        Ok(weights)
    });
    assert_eq!(fused, None);
}
