//! Scaled dot-product attention, one query at a time.

use super::indexing::compute_broadcast_offsets;
use crate::Tensor;
use crate::op::{Attention, Zeroed};

/// The indices of the operands.
const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;
const BIAS: usize = 3;

pub(super) fn attention(attributes: &Attention, operands: &[&Tensor], shape: &[usize]) -> Tensor {
    let batch_rank = shape.len() - 2;
    let matrix_shape =
        |operand: usize| [0, 1].map(|axis| operands[operand].shape()[batch_rank + axis]);
    let ([query_count, qk_head_dim], [key_count, v_head_dim]) =
        (matrix_shape(QUERIES), matrix_shape(VALUES));
    let elements: Vec<_> = operands.iter().map(|tensor| tensor.to_f64s()).collect();
    let head_indices: Vec<_> = operands
        .iter()
        .map(|tensor| {
            compute_broadcast_offsets(&tensor.shape()[..batch_rank], &shape[..batch_rank])
        })
        .collect();
    let mut results = Vec::new();
    let heads = 0..head_indices[QUERIES].len();
    for (head, query) in heads.flat_map(|head| (0..query_count).map(move |query| (head, query))) {
        let get_row = |operand: usize, row: usize| {
            let [row_count, row_len] = matrix_shape(operand);
            let row = head_indices[operand][head] * row_count + row % row_count;
            &elements[operand][row * row_len..][..row_len]
        };
        let compute_score = |key: usize| {
            let bias =
                (operands.len() > BIAS).then(|| get_row(BIAS, query)[key % matrix_shape(BIAS)[1]]);
            let (q, k) = (get_row(QUERIES, query), get_row(KEYS, key));
            let scaled =
                (0..qk_head_dim).map(|i| q[i] * k[i]).sum::<f64>() * f64::from(attributes.scale);
            let softcap = attributes.softcap.map(f64::from);
            match bias {
                Some(bias) if bias <= attributes.floor.into() => bias,
                _ => {
                    softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh()) + bias.unwrap_or(0.0)
                }
            }
        };
        let scores =
            attributes.band.key_range(query, key_count).map(|key| (key, compute_score(key)));
        let scores: Vec<_> = scores.filter(|&(_, score)| score != f64::NEG_INFINITY).collect();
        let max = scores.iter().fold(f64::NEG_INFINITY, |max, &(_, score)| max.max(score));
        let weights: Vec<_> =
            scores.iter().map(|&(key, score)| (key, (score - max).exp())).collect();
        let weight_sum: f64 = weights.iter().map(|&(_, weight)| weight).sum();
        let is_zeroed = match attributes.zeroed {
            Zeroed::Never => key_count == 0,
            Zeroed::FullyMasked => scores.is_empty(),
            Zeroed::NonFinite => scores.is_empty() || weight_sum.is_nan(),
        };
        results.extend((0..v_head_dim).map(|column| {
            let terms = weights.iter().map(|&(key, weight)| weight * get_row(VALUES, key)[column]);
            if is_zeroed { 0.0 } else { terms.sum::<f64>() / weight_sum }
        }));
    }
    Tensor::from_f64s(operands[0].dtype(), shape, results)
}
