//! Use analyses that decide which values are materialized, and in which dtype.

use pulsenn_graph::{Graph, Op, Value};

/// Whether `op` lowers to an expression that reads each element of its operands about once.
pub(super) fn is_inlinable(op: &Op) -> bool {
    op.is_elementwise()
        || matches!(op, Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Concat { .. })
}

/// By value index: whether more than one kernel would evaluate the value if it were inlined.
pub(super) fn find_shared_values(graph: &Graph) -> Vec<bool> {
    // A consumer is identified by the index of its result. Each graph output is a distinct consumer.
    let mut first_consumers = vec![None; graph.value_count()];
    let mut is_shared = vec![false; graph.value_count()];
    let mut record_use = |is_shared: &mut [bool], value: Value, consumer: Option<usize>| {
        let first =
            *first_consumers[value.index()].get_or_insert(consumer.unwrap_or(value.index()));
        is_shared[value.index()] |= consumer.is_some_and(|consumer| consumer != first);
        first
    };
    for (output_index, port) in graph.outputs().iter().enumerate() {
        record_use(&mut is_shared, port.value, Some(usize::MAX - output_index));
    }
    for node in graph.nodes().iter().rev() {
        let Some(&result) = node.outputs.first() else { continue };
        let consumer = match is_inlinable(&node.op) && !is_shared[result.index()] {
            true => record_use(&mut is_shared, result, None),
            false => result.index(),
        };
        for (input_index, &value) in node.inputs.iter().enumerate() {
            record_use(&mut is_shared, value, Some(consumer));
            is_shared[value.index()] |=
                !is_inlinable(&node.op) && node.inputs[..input_index].contains(&value);
        }
    }
    is_shared
}

/// By value index: whether the value is used only as an operand of GEMMs and attention.
///
/// A view operator passes the flag to its input and clears its own, so that the value is rounded
/// by the kernel that computes it.
pub(super) fn find_gemm_operands(graph: &Graph) -> Vec<bool> {
    let mut is_operand = vec![true; graph.value_count()];
    graph.outputs().iter().for_each(|port| is_operand[port.value.index()] = false);
    for node in graph.nodes().iter().rev() {
        let operand_count = match node.op {
            Op::MatMul | Op::Conv { .. } | Op::Attention(_) => 3,
            Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Pad { .. } => {
                usize::from(std::mem::take(&mut is_operand[node.outputs[0].index()]))
            }
            _ => 0,
        };
        node.inputs.iter().skip(operand_count).for_each(|value| is_operand[value.index()] = false);
    }
    is_operand
}
