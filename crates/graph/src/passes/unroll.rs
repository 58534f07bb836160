//! Loop unrolling.

use crate::op::Scan;
use crate::{Builder, Graph, Result, Value};

/// Unrolls `scan` and returns its results. `prepare_body` rewrites the body first.
///
/// Returns `None` if the trip count is zero or symbolic, or if it exceeds 1 and either the body has
/// control flow or the result would have more than `max_node_count` nodes.
pub fn unroll_scan(
    builder: &mut Builder,
    (scan, operands): (&Scan, &[Value]),
    max_node_count: usize,
    prepare_body: impl FnOnce(&Graph) -> Result<Graph>,
) -> Result<Option<Vec<Value>>> {
    let (trip_count, body_nodes) = (scan.steps.size().unwrap_or(0), scan.body.nodes());
    let is_too_large = trip_count.saturating_mul(body_nodes.len().max(1)) > max_node_count;
    let has_control_flow = body_nodes.iter().any(|node| node.op.bodies().next().is_some());
    if trip_count == 0 || (trip_count > 1 && (is_too_large || has_control_flow)) {
        return Ok(None);
    }
    let (body, state_count) = (prepare_body(&scan.body)?, scan.state_count);
    let mut inputs = operands.to_vec();
    let mut scan_outputs = vec![Vec::new(); body.outputs().len() - state_count];
    for iteration in 0..trip_count {
        for index in state_count..state_count + scan.scan_input_count {
            inputs[index] = builder.index(operands[index], 0, iteration)?;
        }
        let results = builder.inline(&body, &inputs)?;
        inputs[..state_count].copy_from_slice(&results[..state_count]);
        for (slices, &slice) in scan_outputs.iter_mut().zip(&results[state_count..]) {
            slices.push(slice);
        }
    }
    inputs.truncate(state_count);
    for slices in scan_outputs {
        inputs.push(builder.stack(&slices, 0)?);
    }
    Ok(Some(inputs))
}
