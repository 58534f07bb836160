//! `If`, `Loop`, `Scan` and calls of model-local functions.
//!
//! Each converter first tries to keep its body as a subgraph, which requires types that do not
//! depend on data. Otherwise it inlines the taken branch or unrolls the loop, and queries the
//! values that decide the control flow.

mod conditional;
mod loops;
mod scan;
mod unroll;

use pulsenn_graph::{Builder, DType, Result, Value, ensure};

use super::{Operator, VARIADIC, with_importer};
use crate::import::{Importer, NodeContext, OnnxValue, require_known};

pub(super) const OPERATORS: &[Operator] = &[
    with_importer("If", 1, "then_branch else_branch", conditional::convert_if),
    with_importer("Loop", VARIADIC, "body", loops::convert_loop),
    with_importer(
        "Scan",
        VARIADIC,
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
         scan_output_directions",
        scan::convert_scan,
    ),
];

/// A call of a model-local function, which is inlined.
pub(crate) static FUNCTION_CALL: Operator =
    with_importer("", VARIADIC, "body", |importer, node| {
        let body = node.required_attr("body", NodeContext::graph_attr)?;
        let mut inputs = node.inputs.clone();
        inputs.resize(inputs.len().max(body.inputs.len()), OnnxValue::Absent);
        importer.import_subgraph(body, inputs)
    });

fn to_tensors(values: &[OnnxValue]) -> Result<Vec<Value>> {
    values.iter().map(OnnxValue::to_tensor).collect()
}

/// Returns the value of `condition` if it is a constant. Fails unless it is a single bool.
fn get_static_condition(builder: &Builder, condition: Value) -> Result<Option<bool>> {
    let ty = builder.ty(condition);
    ensure!(
        ty.dtype == DType::Bool && require_known(&ty.element_count())? == 1,
        "expected one bool as the condition, got {ty}"
    );
    Ok(builder.as_scalar(condition).map(|value| value != 0.0))
}

/// Returns the value of `condition`, with a graph break if it depends on data.
fn resolve_condition(importer: &mut Importer, condition: Value) -> Result<bool> {
    get_static_condition(&importer.builder, condition)?;
    let tensor = importer.retry_with_queries(|importer| {
        importer.context.resolve_tensor(&importer.builder, condition)
    })?;
    Ok(tensor.bytes() != [0])
}
