//! Classification losses.

use pulsenn_graph::op::{Binary, Reduction, Unary};
use pulsenn_graph::{Builder, Op, Result, Value};

use super::arithmetic::select_or_fill;
use super::indexing::read_indices;
use super::{Operator, multi_output, single_output};
use crate::import::NodeContext;

pub(super) const OPERATORS: &[Operator] = &[
    single_output("NegativeLogLikelihoodLoss", 3, "ignore_index reduction", |builder, node| {
        build_nll_loss(builder, node, node.input(0)?)
    }),
    multi_output("SoftmaxCrossEntropyLoss", 3, "ignore_index reduction", |builder, node| {
        let log_probabilities =
            builder.add(Op::Softmax { axis: 1, log: true }, &[node.input(0)?])?;
        Ok(vec![build_nll_loss(builder, node, log_probabilities)?, log_probabilities])
    }),
];

fn sum_all_elements(builder: &mut Builder, x: Value) -> Result<Value> {
    let sum = builder.reduce(Reduction::Sum, x, &Vec::from_iter(0..builder.ty(x).rank()))?;
    builder.reshape(sum, [0; 0])
}

/// The weighted negative log-likelihood of the labels in input 1 under `log_probabilities`.
fn build_nll_loss(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    log_probabilities: Value,
) -> Result<Value> {
    let labels = read_indices(builder, node, 1)?;
    let ignore_index =
        node.int_attr("ignore_index")?.map_or(f64::NEG_INFINITY, |label| label as f64);
    let is_ignored = builder.binary_scalar(Binary::Equal, labels, ignore_index)?;
    let is_counted = builder.unary(Unary::Not, is_ignored)?;
    let labels = select_or_fill(builder, is_counted, labels, 0.0)?;
    let weights = match node.optional_input(2)? {
        Some(weights) => builder.add(Op::Gather { axis: 0 }, &[weights, labels])?,
        None => builder.scalar(builder.ty(log_probabilities).dtype, 1.0),
    };
    let labels = builder.unsqueeze(labels, 1)?;
    let label_scores = builder.add(Op::GatherElements { axis: 1 }, &[log_probabilities, labels])?;
    let label_scores = builder.squeeze(label_scores, 1)?;
    let weighted = builder.binary(Binary::Mul, label_scores, weights)?;
    let losses = builder.unary(Unary::Neg, weighted)?;
    let losses = select_or_fill(builder, is_counted, losses, 0.0)?;
    let weights = select_or_fill(builder, is_counted, weights, 0.0)?;
    match node.enum_attr(
        "reduction",
        &[("mean", Some(Reduction::Mean)), ("sum", Some(Reduction::Sum)), ("none", None)],
    )? {
        None => Ok(losses),
        Some(Reduction::Sum) => sum_all_elements(builder, losses),
        Some(_) => {
            let losses = sum_all_elements(builder, losses)?;
            let weights = sum_all_elements(builder, weights)?;
            builder.binary(Binary::Div, losses, weights)
        }
    }
}
