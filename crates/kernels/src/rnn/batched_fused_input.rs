//! The RNN kernel for batches, with the input projection fused into the recurrence.
//!
//! One register tile accumulates all gates of a vector of hidden units, over the input and then the
//! state. The projected input, which is the largest tensor of such a layer, is never stored.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::{InputProjection, Rnn, RnnCell, cell};
use crate::aligned_buffer::{CACHE_LINE_LEN, pad_stride};
use crate::cpu_info::dispatch_isa;
use crate::gemm::L2_WEIGHTS_LEN;
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::math::sigmoid;
use crate::simd::{MAX_MR_16_REGISTERS, SimdExt, Vector};
use crate::{AlignedBuffer, Isa, Kernel};

/// The maximum sequences per task, whose frames stay in the L1 cache. Every MR divides it.
const MAX_TASK_ROWS: usize = 24;
/// The minimum fraction of the tiles that is not padding. Full tiles are up to 20% faster than
/// separate GEMMs on a Zen 3.
const MIN_UTILIZATION: f32 = 0.85;
/// Accumulators per hidden unit. A GRU's candidate gate has one for the state and one for the
/// input.
const ACC_COUNT: usize = 4;
/// The maximum accumulators per 16 registers. With 12 the compiler spills, which halves the speed.
const MAX_ACCUMULATORS: usize = 9;
/// The MR of a GRU with 32 registers.
const MAX_MR: usize = 2 * MAX_ACCUMULATORS / 3;

/// The MR of a cell with `gate_count` gates.
const fn tile_rows<S: SimdExt>(gate_count: usize) -> usize {
    let has_32_registers = S::MAX_MR.len() > MAX_MR_16_REGISTERS.len();
    (if has_32_registers { 2 * MAX_ACCUMULATORS } else { MAX_ACCUMULATORS }) / gate_count
}

pub(super) fn is_profitable(
    isa: Isa,
    cell: RnnCell,
    hidden_size: usize,
    batch_size: usize,
    input_size: usize,
) -> bool {
    let rows =
        batch_size.next_multiple_of(dispatch_isa!(isa, S => tile_rows::<S>(cell.gate_count())));
    let computed = rows.saturating_mul(hidden_size.next_multiple_of(isa.lanes()));
    (cell != RnnCell::GruResetFirst && !isa.has_matrix_unit())
        && (input_size + hidden_size).saturating_mul(cell.gate_count() * hidden_size)
            <= L2_WEIGHTS_LEN
        && (batch_size * hidden_size) as f32 >= computed as f32 * MIN_UTILIZATION
}

/// The weights of one vector of hidden units.
#[derive(Debug)]
struct Chunk {
    /// The offset in `data` of the initial accumulators. One vector per `k` and gate follows them.
    start: usize,
    /// The ranges of `k` in the input and in the state, outside which the weights are zero.
    k_ranges: [Range<usize>; 2],
}

#[derive(Debug)]
pub(super) struct PackedWeights {
    /// Elements per input row.
    pub input_size: usize,
    chunks: Vec<Chunk>,
    data: AlignedBuffer,
}

impl PackedWeights {
    pub fn new(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        r: &[f32],
        bias: Option<&[f32]>,
        input: InputProjection<'_>,
    ) -> Self {
        let (gate_count, lanes) = (cell.gate_count(), isa.lanes());
        let (input_size, mut data) =
            (input.weights.len() / (gate_count * hidden_size).max(1), Vec::new());
        let mut chunks = Vec::new();
        for first in (0..hidden_size).step_by(lanes) {
            let (start, units) = (data.len(), first..hidden_size.min(first + lanes));
            let mut push = |get_value: &dyn Fn(usize) -> f32| {
                data.extend(units.clone().map(get_value));
                data.resize(data.len().next_multiple_of(lanes), 0.0);
            };
            for gate in 0..gate_count {
                push(&|unit| input.bias.map_or(0.0, |bias| bias[gate * hidden_size + unit]));
            }
            (gate_count..ACC_COUNT).for_each(|_| push(&|unit| bias.map_or(0.0, |bias| bias[unit])));
            let k_ranges = [(input.weights, input_size), (r, hidden_size)].map(|(matrix, len)| {
                let weight = |gate, unit, k| matrix[(gate * hidden_size + unit) * len + k];
                let is_nonzero = |&k: &usize| {
                    (0..gate_count)
                        .any(|gate| units.clone().any(|unit| weight(gate, unit, k) != 0.0))
                };
                let end = (0..len).rfind(is_nonzero).map_or(0, |last| last + 1);
                let k_ranges = (0..end).find(is_nonzero).unwrap_or(0)..end;
                for k in k_ranges.clone() {
                    (0..gate_count).for_each(|gate| push(&|unit| weight(gate, unit, k)));
                }
                k_ranges
            });
            chunks.push(Chunk { start, k_ranges });
        }
        Self { input_size, chunks, data: AlignedBuffer::from_slice(&data) }
    }
}

pub(super) fn build_kernel(
    isa: Isa,
    rnn: Rnn,
    weights: Arc<PackedWeights>,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let (cell, batch_size) = (rnn.weights.cell, rnn.batch_size);
    let (task_count, padded_hidden_size) = (
        batch_size.div_ceil(MAX_TASK_ROWS),
        rnn.weights.hidden_size.next_multiple_of(CACHE_LINE_LEN),
    );
    let mr = dispatch_isa!(isa, S => tile_rows::<S>(cell.gate_count()));
    let rows_per_task = batch_size.div_ceil(task_count).next_multiple_of(mr);
    let state_count = if cell == RnnCell::Lstm { 3 } else { 2 };
    let frame_stride = pad_stride(weights.input_size + state_count * padded_hidden_size);
    let task_count = batch_size.div_ceil(rows_per_task);
    let requirements = KernelRequirements {
        task_count,
        scratch_len: rows_per_task * (frame_stride + ACC_COUNT * isa.lanes()),
        required_arena_len,
    };
    let frame_offsets = [0, 1, 2, state_count].map(|index| index * padded_hidden_size);
    match cell {
        RnnCell::Lstm => {
            BatchedKernel::<4> { rnn, weights, rows_per_task, frame_stride, frame_offsets }
                .compile(isa, requirements)
        }
        _ => BatchedKernel::<3> { rnn, weights, rows_per_task, frame_stride, frame_offsets }
            .compile(isa, requirements),
    }
}

/// A GRU if `GATES` is 3, and an LSTM if 4. The scratch contains a *frame* for each sequence of a
/// task, and then the accumulators of each.
struct BatchedKernel<const GATES: usize> {
    rnn: Rnn,
    weights: Arc<PackedWeights>,
    /// Sequences per task, a multiple of MR.
    rows_per_task: usize,
    frame_stride: usize,
    /// The offsets within a frame of two alternating hidden states, an LSTM's cell state, and the
    /// input.
    frame_offsets: [usize; 4],
}

type Tile<S, const GATES: usize> = [[Vector<S>; GATES]; MAX_MR];

impl<const GATES: usize> BatchedKernel<GATES> {
    /// Accumulates `k_range` of the frames of one tile, and advances `packed` past those weights.
    ///
    /// # Safety
    /// `lhs` points into the tile's first frame, and `packed` to the weights of `k_range`.
    #[inline(always)]
    unsafe fn accumulate<S: SimdExt>(
        &self,
        simd: S,
        tile: &mut Tile<S, GATES>,
        lhs: *const f32,
        k_range: &Range<usize>,
        packed: &mut *const f32,
    ) {
        let mut weights = [simd.splat(0.0); GATES];
        for k in k_range.clone() {
            // SAFETY: the caller upholds the same preconditions.
            unsafe {
                for weight in &mut weights {
                    (*weight, *packed) = (simd.load(*packed), packed.add(S::LANES));
                }
                for row in 0..const { tile_rows::<S>(GATES) } {
                    let lhs_value = simd.splat(*lhs.add(row * self.frame_stride + k));
                    for gate in 0..GATES {
                        tile[row][gate] = lhs_value.mul_add(weights[gate], tile[row][gate]);
                    }
                }
            }
        }
    }

    /// Stores the accumulators of `chunk` for `count` sequences, rounded up to whole tiles.
    ///
    /// # Safety
    /// `lhs_rows` are the input and the state of the first frame, and `acc` is the scratch's
    /// accumulators.
    #[inline(always)]
    unsafe fn multiply_chunk<S: SimdExt>(
        &self,
        simd: S,
        chunk: &Chunk,
        lhs_rows: [*const f32; 2],
        acc: *mut f32,
        count: usize,
    ) {
        let (mr, start) =
            (const { tile_rows::<S>(GATES) }, self.weights.data.as_ptr().wrapping_add(chunk.start));
        for first_row in (0..count).step_by(mr) {
            let acc_ptr = |row: usize, index| {
                acc.wrapping_add(((first_row + row) * ACC_COUNT + index) * S::LANES)
            };
            let [input, state] =
                lhs_rows.map(|row| row.wrapping_add(first_row * self.frame_stride));
            // SAFETY: the scratch is sized for whole tiles, and the reads follow the chunk's packed
            // layout.
            unsafe {
                let mut tile = [[simd.splat(0.0); GATES]; MAX_MR];
                for gate in 0..GATES {
                    for row in 0..mr {
                        tile[row][gate] = simd.load(start.add(gate * S::LANES));
                    }
                }
                let mut packed = start.add(ACC_COUNT * S::LANES);
                self.accumulate(simd, &mut tile, input, &chunk.k_ranges[0], &mut packed);
                if GATES < ACC_COUNT {
                    for row in 0..mr {
                        simd.store(acc_ptr(row, GATES), tile[row][GATES - 1]);
                        tile[row][GATES - 1] = simd.load(start.add(GATES * S::LANES));
                    }
                }
                self.accumulate(simd, &mut tile, state, &chunk.k_ranges[1], &mut packed);
                for row in 0..mr {
                    for gate in 0..GATES {
                        simd.store(acc_ptr(row, gate), tile[row][gate]);
                    }
                }
            }
        }
    }

    /// Computes a chunk's next states from its accumulators. Separate short passes overlap many
    /// sequences, where one pass would be bound by the latency of the activations.
    ///
    /// # Safety
    /// The states point to the chunk within the first frame, and `acc` is the scratch's
    /// accumulators.
    #[inline(always)]
    unsafe fn activate_chunk<S: SimdExt>(
        &self,
        simd: S,
        [h_prev, h_next, c]: [*mut f32; 3],
        acc: *mut f32,
        count: usize,
    ) {
        let acc_ptr =
            |row: usize, index: usize| acc.wrapping_add((row * ACC_COUNT + index) * S::LANES);
        // SAFETY: each sequence has its accumulators, and a frame with padded states.
        unsafe {
            for row in 0..count {
                simd.store(acc_ptr(row, 0), sigmoid(simd, simd.load(acc_ptr(row, 0))));
                simd.store(acc_ptr(row, 1), sigmoid(simd, simd.load(acc_ptr(row, 1))));
            }
            for row in 0..count {
                let (first, second) = (simd.load(acc_ptr(row, 0)), simd.load(acc_ptr(row, 1)));
                let (third, last) = (simd.load(acc_ptr(row, 2)), simd.load(acc_ptr(row, 3)));
                let index = row * self.frame_stride;
                let h = if GATES == 4 {
                    let c_value = simd.load(c.add(index));
                    let (h, c_value) = cell::lstm_with_activated_gates(
                        simd,
                        [first, second, third, last],
                        c_value,
                    );
                    simd.store(c.add(index), c_value);
                    h
                } else {
                    cell::update_gru(
                        simd,
                        first,
                        second.mul_add(third, last),
                        simd.load(h_prev.add(index)),
                    )
                };
                simd.store(h_next.add(index), h);
            }
        }
    }
}

impl<const GATES: usize> SimdKernel for BatchedKernel<GATES> {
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
        let (hidden_size, input_size, frame_stride) =
            (self.rnn.weights.hidden_size, self.weights.input_size, self.frame_stride);
        let row_ptr = |offset: u32| arena.wrapping_add(offset as usize);
        for task in tasks {
            let (first, count) = (
                task * self.rows_per_task,
                self.rows_per_task.min(batch_size - task * self.rows_per_task),
            );
            let [mut h_prev, mut h_next, c, x] =
                self.frame_offsets.map(|offset| scratch.wrapping_add(offset));
            let acc = scratch.wrapping_add(self.rows_per_task * frame_stride);
            // SAFETY: the rows end within `required_arena_len`, and each sequence has a frame.
            unsafe {
                for (table, state) in [(h0, h_prev), (c0, c)] {
                    for (sequence, &src) in table.iter().skip(first).take(count).enumerate() {
                        simd.copy_elements(
                            row_ptr(src),
                            state.add(sequence * frame_stride),
                            hidden_size,
                        );
                    }
                }
                for start in (0..seq_len).map(|step| step * batch_size + first) {
                    for (sequence, &src) in input_rows[start..][..count].iter().enumerate() {
                        simd.copy_elements(
                            row_ptr(src),
                            x.add(sequence * frame_stride),
                            input_size,
                        );
                    }
                    let next = input_rows
                        .get(start + batch_size..start + batch_size + count)
                        .unwrap_or_default();
                    let out_rows = &out_rows[start..][..count];
                    for (index, chunk) in self.weights.chunks.iter().enumerate() {
                        // Prefetch the next inputs and the outputs, one cache line per chunk.
                        if seq_len > 1 && index * CACHE_LINE_LEN < hidden_size.max(input_size) {
                            for &dst in next.iter().chain(out_rows) {
                                simd.prefetch_l2(row_ptr(dst).wrapping_add(index * CACHE_LINE_LEN));
                            }
                        }
                        self.multiply_chunk(simd, chunk, [x, h_prev], acc, count);
                        self.activate_chunk(
                            simd,
                            [h_prev, h_next, c].map(|state| state.add(index * S::LANES)),
                            acc,
                            count,
                        );
                    }
                    for (sequence, &dst) in out_rows.iter().enumerate() {
                        simd.copy_elements(
                            h_next.add(sequence * frame_stride),
                            row_ptr(dst),
                            hidden_size,
                        );
                    }
                    (h_prev, h_next) = (h_next, h_prev);
                }
                for (sequence, &dst) in c_out.iter().skip(first).take(count).enumerate() {
                    simd.copy_elements(c.add(sequence * frame_stride), row_ptr(dst), hidden_size);
                }
            }
        }
    }
}
