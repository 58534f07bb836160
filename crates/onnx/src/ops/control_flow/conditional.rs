//! The `If` operator.

use pulsenn_graph::op::Body;
use pulsenn_graph::{CompactSort, Op, Result, Value};

use super::{get_static_condition, resolve_condition, to_tensors};
use crate::import::{Importer, NodeContext, OnnxValue};
use crate::load::Subgraph;
use crate::ops::subgraph::{BodyBuilder, InputKind};

pub(super) fn convert_if(
    importer: &mut Importer,
    node: &NodeContext<'_>,
) -> Result<Vec<OnnxValue>> {
    let then_branch = node.required_attr("then_branch", NodeContext::graph_attr)?;
    let else_branch = node.required_attr("else_branch", NodeContext::graph_attr)?;
    let condition = node.input(0)?;
    // A configuration value rarely changes, so specializing on it is faster than branching.
    let is_configuration = !importer.context.is_body
        && importer.context.is_configuration(&importer.builder, condition);
    if get_static_condition(&importer.builder, condition)?.is_none()
        && !is_configuration
        && let Ok(outputs) = build_runtime_branch(importer, condition, then_branch, else_branch)
    {
        return Ok(outputs.into_iter().map(OnnxValue::Tensor).collect());
    }
    let branch = if resolve_condition(importer, condition)? { then_branch } else { else_branch };
    importer.import_subgraph(branch, Vec::new())
}

/// Adds an `If` primitive. Both bodies take the same operands: the captures of both branches, then
/// the random inputs of `then_branch`, then those of `else_branch`.
fn build_runtime_branch(
    importer: &mut Importer,
    condition: Value,
    then_branch: &Subgraph,
    else_branch: &Subgraph,
) -> Result<Vec<Value>> {
    let mut captures = [&then_branch.captures[..], &else_branch.captures].concat();
    captures.compact_sort_by(Ord::cmp);
    captures.dedup();
    let add_missing_inputs = |body: &mut BodyBuilder, importer: &Importer, operands: &[Value]| {
        for &operand in operands.iter().skip(body.count_inputs(InputKind::Invariant)) {
            body.add_input(&importer.builder, operand, InputKind::Invariant);
        }
    };
    let mut import_branch = |branch: &Subgraph, operands: &[Value]| -> Result<_> {
        let mut body = BodyBuilder::new(&importer.builder);
        body.capture_slots(importer, &captures)?;
        add_missing_inputs(&mut body, importer, operands);
        let outputs = body.import_subgraph(importer, branch, Vec::new())?;
        to_tensors(&outputs)?.into_iter().for_each(|value| body.builder.output("", value));
        body.hoist_random_inputs(importer, None)?;
        Ok(body)
    };
    let mut then_body = import_branch(then_branch, &[])?;
    let else_body = import_branch(else_branch, &then_body.operands())?;
    let operands = else_body.operands();
    add_missing_inputs(&mut then_body, importer, &operands);
    let [then, otherwise] = [then_body, else_body].map(|body| Body::new(body.builder.finish()));
    importer.builder.add_many(Op::If { then, otherwise }, &[&[condition], &operands[..]].concat())
}
