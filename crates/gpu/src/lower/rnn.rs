//! GRU and LSTM layers.

use pulsenn_graph::DType;
use pulsenn_graph::op::Cell;

use super::Lowering;
use super::gemm::pack_weights;
use crate::ir::{Buffer, Dispatch, Expression, KernelOp};

/// The largest hidden size. One workgroup computes a sequence, so a larger layer is faster on the CPU.
const MAX_HIDDEN_SIZE: usize = 1280;
/// The workgroup memory of one hidden unit: its hidden state, its cell state and four gates.
const BYTES_PER_UNIT: usize = 6 * size_of::<f32>();
/// The ratio of a GPU's peak throughput to that of one workgroup of the latency-bound RNN kernel.
const WORKGROUP_SLOWDOWN: usize = 256;

impl Lowering<'_> {
    /// Returns the outputs of `Op::Rnn`, or `None` if the hidden size exceeds the limit.
    pub(super) fn lower_rnn(
        &mut self,
        cell: Cell,
        reverse: bool,
        operands: &[Expression],
    ) -> Option<Vec<Expression>> {
        let (step_count, state_shape) = (operands[0].shape[0], operands[2].shape.clone());
        let (batch_size, hidden_size) = (state_shape[0], state_shape[1]);
        if hidden_size > MAX_HIDDEN_SIZE.min(self.capabilities.workgroup_bytes / BYTES_PER_UNIT) {
            return None;
        }
        let [inputs, weights, mut hidden_state, mut cell_state_or_bias] =
            [0, 1, 2, 3].map(|index| self.materialize_unless_cheap(&operands[index].upcast()));
        let weights = pack_weights(&weights, &[1, 0], self.compiler.allows_fp16);

        // A workgroup cannot be split between submissions, so a long sequence is split in time.
        let step_cost = 2 * cell.gate_count() * hidden_size * hidden_size * WORKGROUP_SLOWDOWN;
        let chunk_len = (self.capabilities.max_submission_cost / step_cost as u64).max(1);
        let chunk_len = chunk_len.min(step_count as u64) as usize;
        let mut chunks = Vec::new();
        for steps_done in (0..step_count).step_by(chunk_len) {
            let len = chunk_len.min(step_count - steps_done);
            let start = if reverse { step_count - steps_done - len } else { steps_done };
            let shape = [len, batch_size, hidden_size];
            let mut outputs = vec![Buffer::new_scratch(DType::F32, &shape)];
            let chunk = Expression::load(outputs[0].clone(), DType::F32, &shape);
            let chunk_inputs = inputs.slice(0, start as i64, len, 1);
            let operands =
                vec![chunk_inputs, weights.clone(), hidden_state, cell_state_or_bias.clone()];
            if cell == Cell::Lstm {
                outputs.push(Buffer::new_scratch(DType::F32, &state_shape));
                cell_state_or_bias = Expression::load(outputs[1].clone(), DType::F32, &state_shape);
            }
            self.push_dispatch(Dispatch::new(KernelOp::Rnn { cell, reverse }, operands, outputs));
            let last_step = if reverse { 0 } else { len as i64 - 1 };
            hidden_state = chunk.slice(0, last_step, 1, 1).reshape(&state_shape);
            chunks.push(chunk);
        }
        if reverse {
            chunks.reverse();
        }
        let mut results = vec![self.lower_concat(&chunks, 0), hidden_state];
        results.extend((cell == Cell::Lstm).then_some(cell_state_or_bias));
        Some(results)
    }
}
