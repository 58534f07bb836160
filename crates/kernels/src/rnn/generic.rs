//! The RNN kernel for any size: each time step is a GEMM and an elementwise pass in the scratch.

use std::ops::Range;

use super::{Rnn, RnnCell, cell};
use crate::aligned_buffer::{CACHE_LINE_LEN, pad_stride};
use crate::kernel::{KernelRequirements, SimdKernel, SubKernel};
use crate::simd::SimdExt;
use crate::simd::math::sigmoid;
use crate::{Epilogue, Gemm, GemmRhs, GroupOffsets, Isa, KSegment, Kernel};

/// The maximum sequences per task. Every maximum MR divides it, and the gates of this many rows of
/// a mid-sized cell stay in the L1 cache.
const MAX_TASK_ROWS: usize = 24;

/// The weights of a range of gates that one GEMM computes.
#[derive(Debug)]
struct GateWeights {
    range: Range<usize>,
    rhs: GemmRhs,
    bias: Option<Vec<f32>>,
}

/// One GEMM for all gates, or two for a reset-first GRU: z and r, and then the candidate.
#[derive(Debug)]
pub(super) struct PackedWeights(Vec<GateWeights>);

impl PackedWeights {
    pub fn new(
        cell: RnnCell,
        hidden_size: usize,
        pack_rhs: impl Fn(Range<usize>) -> GemmRhs,
        bias: Option<&[f32]>,
    ) -> Self {
        let pack = |range: Range<usize>| {
            let bias = bias.filter(|_| range.end == cell.gate_count());
            let bias =
                bias.map(|last| [&vec![0.0; (range.len() - 1) * hidden_size], last].concat());
            GateWeights {
                rhs: pack_rhs(range.start * hidden_size..range.end * hidden_size),
                range,
                bias,
            }
        };
        Self(match cell {
            RnnCell::GruResetFirst => vec![pack(0..2), pack(2..3)],
            _ => vec![pack(0..cell.gate_count())],
        })
    }
}

/// The layout of one sequence's *frame* in the scratch. The hidden state is at offset 0, and each
/// field is padded to whole cache lines.
#[derive(Clone, Copy)]
struct FrameLayout {
    /// An LSTM's cell state, or a GRU's reset gate multiplied by its operand.
    inner_offset: usize,
    /// A GRU's update gate.
    update_offset: usize,
    /// The GEMM outputs, with `hidden_size` elements per gate.
    gates_offset: usize,
    len: usize,
}

pub(super) fn build_kernel(
    isa: Isa,
    rnn: Rnn,
    weights: &PackedWeights,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let (cell, hidden_size, batch_size) =
        (rnn.weights.cell, rnn.weights.hidden_size, rnn.batch_size);
    let padded_hidden_size = hidden_size.next_multiple_of(CACHE_LINE_LEN);
    let len = pad_stride(3 * padded_hidden_size + cell.gate_count() * hidden_size);
    let frame = FrameLayout {
        inner_offset: padded_hidden_size,
        update_offset: 2 * padded_hidden_size,
        gates_offset: 3 * padded_hidden_size,
        len,
    };
    let gemm = |row_count: usize, gates: &GateWeights| {
        let make_table = |start: usize| {
            let offset =
                |row| u32::try_from(row * len + start).expect("the scratch offset fits in u32");
            (0..row_count).map(offset).collect()
        };
        let gemm = Gemm {
            n: gates.range.len() * hidden_size,
            segments: vec![KSegment { len: hidden_size, stride: 1 }],
            indirection: make_table(if gates.range.start == 0 { 0 } else { frame.inner_offset }),
            out_rows: make_table(frame.gates_offset + gates.range.start * hidden_size),
            groups: vec![GroupOffsets::default()],
            rhs: gates.rhs.clone(),
            epilogue: Epilogue { bias: gates.bias.clone(), ..Epilogue::default() },
        };
        SubKernel::new(gemm.build(isa))
    };
    let gemms = |row_count| weights.0.iter().map(|gates| gemm(row_count, gates)).collect();
    let task_count = batch_size.div_ceil(MAX_TASK_ROWS);
    let (full_rows, last_rows) =
        (batch_size.min(MAX_TASK_ROWS), batch_size - (task_count - 1) * MAX_TASK_ROWS);
    let kernel =
        GenericKernel { rnn, frame, full_gemms: gemms(full_rows), last_gemms: gemms(last_rows) };
    let gemm_scratch =
        kernel.full_gemms.iter().chain(&kernel.last_gemms).map(SubKernel::scratch_len);
    let scratch_len = full_rows * len + gemm_scratch.max().unwrap_or(0);
    kernel.compile(isa, KernelRequirements { task_count, scratch_len, required_arena_len })
}

struct GenericKernel {
    rnn: Rnn,
    frame: FrameLayout,
    /// The GEMMs of a full task, which use the scratch as their arena.
    full_gemms: Vec<SubKernel>,
    /// The GEMMs of the last task.
    last_gemms: Vec<SubKernel>,
}

/// One time step of a task's sequences. Its methods require that `input_rows` and `out_rows` are
/// valid in `arena`, and that `scratch` has a frame per row.
#[derive(Clone, Copy)]
struct TimeStep<'a> {
    arena: *mut f32,
    scratch: *mut f32,
    input_rows: &'a [u32],
    out_rows: &'a [u32],
    hidden_size: usize,
    frame: FrameLayout,
}

/// One vector of hidden units of one sequence.
struct UnitVector {
    input: *const f32,
    frame: *mut f32,
    out: *mut f32,
    /// The number of valid lanes.
    count: usize,
}

impl TimeStep<'_> {
    #[inline(always)]
    fn for_each_vector<S: SimdExt>(self, visit: impl Fn(UnitVector)) {
        for (row, (&input, &out)) in self.input_rows.iter().zip(self.out_rows).enumerate() {
            let mut unit = 0;
            while unit < self.hidden_size {
                visit(UnitVector {
                    input: self.arena.wrapping_add(input as usize + unit),
                    frame: self.scratch.wrapping_add(row * self.frame.len + unit),
                    out: self.arena.wrapping_add(out as usize + unit),
                    count: S::LANES.min(self.hidden_size - unit),
                });
                unit += S::LANES;
            }
        }
    }

    /// Computes a GRU's update gate, and multiplies the values at `reset_offset` in the frame by
    /// its reset gate.
    ///
    /// # Safety
    /// See [`TimeStep`].
    #[inline(always)]
    unsafe fn apply_gru_gates<S: SimdExt>(self, simd: S, reset_offset: usize) {
        let FrameLayout { inner_offset, update_offset, gates_offset, .. } = self.frame;
        self.for_each_vector::<S>(
            #[inline(always)]
            // SAFETY: the frame's fields are padded, and loads over-read by less than
            // `OVERREAD_PADDING`.
            |UnitVector { input, frame, .. }| unsafe {
                let r = simd.load(input.add(self.hidden_size))
                    + simd.load(frame.add(gates_offset + self.hidden_size));
                simd.store(
                    frame.add(inner_offset),
                    sigmoid(simd, r) * simd.load(frame.add(reset_offset)),
                );
                let z = simd.load(input) + simd.load(frame.add(gates_offset));
                simd.store(frame.add(update_offset), sigmoid(simd, z));
            },
        );
    }

    /// Computes a GRU's next state. The recurrent part of the candidate gate is at
    /// `recurrent_offset` in the frame.
    ///
    /// # Safety
    /// See [`TimeStep`].
    #[inline(always)]
    unsafe fn finish_gru_step<S: SimdExt>(self, simd: S, recurrent_offset: usize) {
        self.for_each_vector::<S>(
            #[inline(always)]
            // SAFETY: the frame's fields are padded, and loads over-read by less than
            // `OVERREAD_PADDING`.
            |UnitVector { input, frame, out, count }| unsafe {
                let n = simd.load(input.add(2 * self.hidden_size))
                    + simd.load(frame.add(recurrent_offset));
                let h = cell::update_gru(
                    simd,
                    simd.load(frame.add(self.frame.update_offset)),
                    n,
                    simd.load(frame),
                );
                simd.store(frame, h);
                simd.store_partial(out, h, count);
            },
        );
    }

    /// # Safety
    /// See [`TimeStep`].
    #[inline(always)]
    unsafe fn run_lstm_step<S: SimdExt>(self, simd: S) {
        let FrameLayout { inner_offset, gates_offset, .. } = self.frame;
        self.for_each_vector::<S>(
            #[inline(always)]
            // SAFETY: the frame's fields are padded, and loads over-read by less than
            // `OVERREAD_PADDING`.
            |UnitVector { input, frame, out, count }| unsafe {
                let mut gates = [simd.splat(0.0); 4];
                for gate in 0..4 {
                    let offset = gate * self.hidden_size;
                    gates[gate] =
                        simd.load(input.add(offset)) + simd.load(frame.add(gates_offset + offset));
                }
                let (h, c) = cell::update_lstm(simd, gates, simd.load(frame.add(inner_offset)));
                simd.store(frame.add(inner_offset), c);
                simd.store(frame, h);
                simd.store_partial(out, h, count);
            },
        );
    }
}

impl SimdKernel for GenericKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        mut backwards: bool,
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
        let (cell, hidden_size, frame) =
            (self.rnn.weights.cell, self.rnn.weights.hidden_size, self.frame);
        let (padded_hidden_size, last_gate_offset) =
            (hidden_size.next_multiple_of(S::LANES), frame.gates_offset + 2 * hidden_size);
        let gemm_scratch = scratch.wrapping_add(batch_size.min(MAX_TASK_ROWS) * frame.len);
        for task in tasks {
            let rows = task * MAX_TASK_ROWS..batch_size.min((task + 1) * MAX_TASK_ROWS);
            let gemms = if rows.end == batch_size { &self.last_gemms } else { &self.full_gemms };
            // SAFETY: the rows end within `required_arena_len`, and the scratch has a frame per
            // sequence of the task. The GEMMs access only those frames, and their own scratch
            // follows.
            unsafe {
                for (table, frame_offset) in [(h0, 0), (c0, frame.inner_offset)] {
                    for (row, &src) in
                        table.get(rows.clone()).unwrap_or_default().iter().enumerate()
                    {
                        simd.copy_elements(
                            arena.add(src as usize),
                            scratch.add(row * frame.len + frame_offset),
                            padded_hidden_size,
                        );
                    }
                }
                for step in 0..seq_len {
                    let indices = step * batch_size + rows.start..step * batch_size + rows.end;
                    let (input_rows, out_rows) = (&input_rows[indices.clone()], &out_rows[indices]);
                    let step =
                        TimeStep { arena, scratch, input_rows, out_rows, hidden_size, frame };
                    gemms[0].run(scratch, gemm_scratch, backwards);
                    if cell == RnnCell::Lstm {
                        step.run_lstm_step(simd);
                    } else {
                        let reset_first = gemms.get(1);
                        step.apply_gru_gates(
                            simd,
                            if reset_first.is_some() { 0 } else { last_gate_offset },
                        );
                        if let Some(gemm) = reset_first {
                            gemm.run(scratch, gemm_scratch, backwards);
                        }
                        step.finish_gru_step(
                            simd,
                            if reset_first.is_some() {
                                last_gate_offset
                            } else {
                                frame.inner_offset
                            },
                        );
                    }
                    backwards = !backwards;
                }
                for (row, &dst) in c_out.get(rows).unwrap_or_default().iter().enumerate() {
                    simd.copy_elements(
                        scratch.add(row * frame.len + frame.inner_offset),
                        arena.add(dst as usize),
                        hidden_size,
                    );
                }
            }
        }
    }
}
