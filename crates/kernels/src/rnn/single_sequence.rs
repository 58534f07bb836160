//! The RNN kernel for one sequence of a mid-sized cell, whose weights are about the size of the L1
//! cache.
//!
//! The hidden units are split into chunks. All gates of a chunk are accumulated in registers, and
//! its activations overlap the multiplications of the next chunk.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::{Rnn, RnnCell, cell};
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::SimdExt;
use crate::simd::math::sigmoid;
use crate::{AlignedBuffer, Isa, Kernel};

/// Larger cells are bound by loading their weights in any layout.
pub(super) const MAX_HIDDEN_SIZE: usize = 96;

/// Leaves registers for the operands among 16.
const MAX_ACCUMULATORS: usize = 12;

#[derive(Debug)]
pub(super) struct PackedWeights {
    /// Vectors of hidden units per chunk. Over all gates that makes 8 to 12 accumulators.
    chunk_vectors: usize,
    /// Shape `[chunks, hidden_size, gates, chunk_vectors * LANES]`.
    packed: AlignedBuffer,
    /// The recurrent bias of a GRU's candidate gate, padded to whole chunks.
    bias: AlignedBuffer,
}

impl PackedWeights {
    pub fn new(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        r: &[f32],
        bias: Option<&[f32]>,
    ) -> Self {
        let (gate_count, vector_count) = (cell.gate_count(), hidden_size.div_ceil(isa.lanes()));
        let max_chunk_vectors = MAX_ACCUMULATORS / gate_count;
        let has_less_padding = vector_count.next_multiple_of(max_chunk_vectors - 1)
            < vector_count.next_multiple_of(max_chunk_vectors);
        let chunk_vectors = max_chunk_vectors - usize::from(has_less_padding);
        let (chunk_len, padded_hidden_size) = (
            chunk_vectors * isa.lanes(),
            hidden_size.next_multiple_of(chunk_vectors * isa.lanes()),
        );
        let mut packed = AlignedBuffer::zeroed(padded_hidden_size * gate_count * hidden_size);
        for (index, &weight) in r.iter().enumerate() {
            let (gate, unit, source_unit) = (
                index / hidden_size / hidden_size,
                index / hidden_size % hidden_size,
                index % hidden_size,
            );
            packed[((unit / chunk_len * hidden_size + source_unit) * gate_count + gate)
                * chunk_len
                + unit % chunk_len] = weight;
        }
        let mut padded_bias = AlignedBuffer::zeroed(padded_hidden_size);
        bias.inspect(|bias| padded_bias[..hidden_size].copy_from_slice(bias));
        Self { chunk_vectors, packed, bias: padded_bias }
    }
}

pub(super) fn build_kernel(
    isa: Isa,
    rnn: Rnn,
    weights: Arc<PackedWeights>,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let requirements = KernelRequirements {
        task_count: rnn.batch_size,
        scratch_len: 3 * weights.bias.len() + MAX_ACCUMULATORS * isa.lanes(),
        required_arena_len,
    };
    match (rnn.weights.cell, weights.chunk_vectors) {
        (RnnCell::Lstm, 2) => {
            SingleSequenceKernel::<4, 2> { rnn, weights }.compile(isa, requirements)
        }
        (RnnCell::Lstm, _) => {
            SingleSequenceKernel::<4, 3> { rnn, weights }.compile(isa, requirements)
        }
        (_, 3) => SingleSequenceKernel::<3, 3> { rnn, weights }.compile(isa, requirements),
        _ => SingleSequenceKernel::<3, 4> { rnn, weights }.compile(isa, requirements),
    }
}

/// A GRU if `GATES` is 3, and an LSTM if 4. One task per sequence. The scratch contains the
/// [`ScratchBuffers`].
struct SingleSequenceKernel<const GATES: usize, const CHUNK_VECTORS: usize> {
    rnn: Rnn,
    weights: Arc<PackedWeights>,
}

/// Pointers into the scratch. Each state has `hidden_size` elements, padded to whole chunks.
#[derive(Clone, Copy)]
struct ScratchBuffers {
    h_prev: *mut f32,
    h_next: *mut f32,
    c: *mut f32,
    /// The accumulators of one chunk.
    spill: *mut f32,
}

impl<const GATES: usize, const CHUNK_VECTORS: usize> SingleSequenceKernel<GATES, CHUNK_VECTORS> {
    /// Computes one time step for the chunk that starts at hidden unit `first`.
    ///
    /// # Safety
    /// `input` and `out` are rows of the descriptor's tables, and the buffers are in the scratch.
    #[inline(always)]
    unsafe fn update_chunk<S: SimdExt>(
        &self,
        simd: S,
        first: usize,
        input: *const f32,
        out: *mut f32,
        ScratchBuffers { h_prev, h_next, c, spill }: ScratchBuffers,
    ) {
        let (hidden_size, mut acc) =
            (self.rnn.weights.hidden_size, [[simd.splat(0.0); CHUNK_VECTORS]; GATES]);
        // SAFETY: the weights and states are padded to whole chunks. Every vector starts within its
        // row, so it over-reads by less than `OVERREAD_PADDING`.
        unsafe {
            let mut packed = self.weights.packed.as_ptr().add(first * hidden_size * GATES);
            for source_unit in 0..hidden_size {
                let h = simd.splat(*h_prev.add(source_unit));
                for gate in 0..GATES {
                    for v in 0..CHUNK_VECTORS {
                        acc[gate][v] = h.mul_add(simd.load(packed), acc[gate][v]);
                        packed = packed.add(S::LANES);
                    }
                }
            }
            // Indexing `acc` dynamically in the loop below would spill it in the loop above.
            let spilled = |gate: usize, v: usize| spill.add((gate * CHUNK_VECTORS + v) * S::LANES);
            for gate in 0..GATES {
                for v in 0..CHUNK_VECTORS {
                    simd.store(spilled(gate, v), acc[gate][v]);
                }
            }
            for v in 0..CHUNK_VECTORS.min((hidden_size - first).div_ceil(S::LANES)) {
                let unit = first + v * S::LANES;
                let mut gates = [simd.splat(0.0); 4];
                for gate in 0..GATES {
                    gates[gate] = simd.load(input.add(gate * hidden_size + unit));
                    if GATES == 4 || gate < 2 {
                        gates[gate] += simd.load(spilled(gate, v));
                    }
                }
                let h = if GATES == 4 {
                    let (h, c_next) = cell::update_lstm(simd, gates, simd.load(c.add(unit)));
                    simd.store(c.add(unit), c_next);
                    h
                } else {
                    let recurrent =
                        simd.load(spilled(2, v)) + simd.load(self.weights.bias.as_ptr().add(unit));
                    let n = sigmoid(simd, gates[1]).mul_add(recurrent, gates[2]);
                    cell::update_gru(simd, sigmoid(simd, gates[0]), n, simd.load(h_prev.add(unit)))
                };
                simd.store(h_next.add(unit), h);
                simd.store_partial(out.add(unit), h, S::LANES.min(hidden_size - unit));
            }
        }
    }
}

impl<const GATES: usize, const CHUNK_VECTORS: usize> SimdKernel
    for SingleSequenceKernel<GATES, CHUNK_VECTORS>
{
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let Rnn {
            seq_len,
            batch_size,
            ref input_rows,
            ref h0,
            ref c0,
            ref out_rows,
            ref c_out,
            ..
        } = self.rnn;
        let (hidden_size, padded_hidden_size) =
            (self.rnn.weights.hidden_size, self.weights.bias.len());
        let (chunk_len, row_ptr) =
            (CHUNK_VECTORS * S::LANES, |offset: u32| arena.wrapping_add(offset as usize));
        for sequence in tasks {
            // SAFETY: the rows end within `required_arena_len`, and the scratch is sized for the
            // buffers.
            unsafe {
                let [mut h_prev, mut h_next, c, spill] =
                    [0, 1, 2, 3].map(|index| scratch.add(index * padded_hidden_size));
                simd.copy_elements(row_ptr(h0[sequence]), h_prev, hidden_size);
                if GATES == 4 {
                    simd.copy_elements(row_ptr(c0[sequence]), c, hidden_size);
                }
                for step in 0..seq_len {
                    let index = step * batch_size + sequence;
                    for chunk in (0..padded_hidden_size).step_by(chunk_len) {
                        // Alternate the direction, so that each step starts on the weights that are
                        // still cached.
                        let first = if step % 2 == 0 {
                            chunk
                        } else {
                            padded_hidden_size - chunk_len - chunk
                        };
                        self.update_chunk(
                            simd,
                            first,
                            row_ptr(input_rows[index]),
                            row_ptr(out_rows[index]),
                            ScratchBuffers { h_prev, h_next, c, spill },
                        );
                    }
                    (h_prev, h_next) = (h_next, h_prev);
                }
                if let Some(&dst) = c_out.get(sequence) {
                    simd.copy_elements(c, row_ptr(dst), hidden_size);
                }
            }
        }
    }
}
