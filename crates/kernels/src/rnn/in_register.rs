//! The RNN kernel for states of one or two vectors, which stay in registers across time steps.
//!
//! A step is bound by latency. Each *term* shuffles the state so that every hidden unit receives
//! one of the units that it depends on. Several block-diagonal cells that share a vector therefore
//! need no more terms than one.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::{Rnn, RnnCell, cell};
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::math::sigmoid;
use crate::simd::{SimdExt, Vector};
use crate::{AlignedBuffer, Isa, Kernel};

/// With more vectors of state, the accumulators do not fit in 16 registers.
pub(super) const MAX_STATE_VECTORS: usize = 2;
/// The unroll factor of the loop over terms, which alternate between two accumulators per gate.
const UNROLL: usize = 4;

/// The contribution of one state vector to the gates of one vector of hidden units.
#[derive(Debug)]
struct ShuffleTerms {
    /// For each term, the state lane that each unit reads.
    source_lanes: Vec<[u32; CACHE_LINE_LEN]>,
    /// One cache line of weights per term and gate.
    packed: AlignedBuffer,
}

impl ShuffleTerms {
    /// `weight(gate, unit, source_unit)` returns a recurrent weight.
    fn new(
        gate_count: usize,
        units: Range<usize>,
        source_units: Range<usize>,
        weight: impl Fn(usize, usize, usize) -> f32,
    ) -> Self {
        let dependencies = |unit| {
            let is_nonzero = |&source_unit: &usize| {
                (0..gate_count).any(|gate| weight(gate, unit, source_unit) != 0.0)
            };
            source_units.clone().filter(is_nonzero).collect()
        };
        let dependencies: Vec<Vec<usize>> = units.clone().map(dependencies).collect();
        let term_count =
            dependencies.iter().map(Vec::len).fold(0, usize::max).next_multiple_of(UNROLL);
        let mut source_lanes = vec![[0; CACHE_LINE_LEN]; term_count];
        let mut packed = AlignedBuffer::zeroed(term_count * gate_count * CACHE_LINE_LEN);
        for (lane, (unit, dependencies)) in units.zip(&dependencies).enumerate() {
            // A padding term has zero weight, but must still read a lane with a valid state.
            let padding_lane =
                dependencies.first().map_or(0, |source_unit| source_unit - source_units.start);
            source_lanes.iter_mut().for_each(|term| term[lane] = padding_lane as u32);
            for (term, &source_unit) in dependencies.iter().enumerate() {
                source_lanes[term][lane] = (source_unit - source_units.start) as u32;
                for gate in 0..gate_count {
                    packed[(term * gate_count + gate) * CACHE_LINE_LEN + lane] =
                        weight(gate, unit, source_unit);
                }
            }
        }
        Self { source_lanes, packed }
    }

    /// Adds the contribution of the state vector `h` to two partial accumulators per gate.
    ///
    /// # Safety
    /// The terms were packed for `GATES` gates.
    #[inline(always)]
    unsafe fn accumulate<S: SimdExt, const GATES: usize>(
        &self,
        simd: S,
        h: Vector<S>,
        partial_acc: &mut [[Vector<S>; GATES]; 2],
    ) {
        let mut packed = self.packed.as_ptr();
        for unrolled in self.source_lanes.as_chunks::<UNROLL>().0 {
            for term in 0..UNROLL {
                let shuffled =
                    simd.shuffle(h, S::u32s::from_slice(simd, &unrolled[term][..S::LANES]));
                for sum in &mut partial_acc[term % 2] {
                    // SAFETY: `packed` has a cache line per term and gate.
                    *sum = shuffled.mul_add(unsafe { simd.load(packed) }, *sum);
                    packed = packed.wrapping_add(CACHE_LINE_LEN);
                }
            }
        }
    }
}

#[derive(Debug)]
pub(super) struct PackedWeights {
    /// Shape `[unit vectors, state vectors]`.
    terms: Vec<ShuffleTerms>,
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
        let weight =
            |gate, unit, source_unit| r[(gate * hidden_size + unit) * hidden_size + source_unit];
        let vectors = (0..hidden_size)
            .step_by(isa.lanes())
            .map(|index| index..hidden_size.min(index + isa.lanes()));
        let mut terms = Vec::new();
        for units in vectors.clone() {
            let make_terms = |source_units| {
                ShuffleTerms::new(cell.gate_count(), units.clone(), source_units, weight)
            };
            terms.extend(vectors.clone().map(make_terms));
        }
        Self {
            terms,
            bias: bias
                .map_or_else(|| AlignedBuffer::zeroed(hidden_size), AlignedBuffer::from_slice),
        }
    }
}

pub(super) fn build_kernel(
    isa: Isa,
    rnn: Rnn,
    weights: Arc<PackedWeights>,
    required_arena_len: usize,
) -> Box<dyn Kernel> {
    let requirements =
        KernelRequirements { task_count: rnn.batch_size, scratch_len: 0, required_arena_len };
    match (rnn.weights.cell, rnn.weights.hidden_size <= isa.lanes()) {
        (RnnCell::Lstm, true) => {
            InRegisterKernel::<4, 1> { rnn, weights }.compile(isa, requirements)
        }
        (RnnCell::Lstm, false) => {
            InRegisterKernel::<4, MAX_STATE_VECTORS> { rnn, weights }.compile(isa, requirements)
        }
        (_, true) => InRegisterKernel::<3, 1> { rnn, weights }.compile(isa, requirements),
        (_, false) => {
            InRegisterKernel::<3, MAX_STATE_VECTORS> { rnn, weights }.compile(isa, requirements)
        }
    }
}

/// A GRU if `GATES` is 3, and an LSTM if 4. One task per sequence. State lanes past `hidden_size`
/// are unspecified.
struct InRegisterKernel<const GATES: usize, const STATE_VECTORS: usize> {
    rnn: Rnn,
    weights: Arc<PackedWeights>,
}

impl<const GATES: usize, const STATE_VECTORS: usize> InRegisterKernel<GATES, STATE_VECTORS> {
    const IS_LSTM: bool = GATES == 4;

    /// Returns vector `v` of the next `(h, c)`.
    ///
    /// # Safety
    /// `v` is below `STATE_VECTORS`, and `input` is readable for all gates and the over-read
    /// padding.
    #[inline(always)]
    unsafe fn compute_step<S: SimdExt>(
        &self,
        simd: S,
        v: usize,
        input: *const f32,
        h: [Vector<S>; STATE_VECTORS],
        c: Vector<S>,
    ) -> (Vector<S>, Vector<S>) {
        let (hidden_size, mut partial_acc) =
            (self.rnn.weights.hidden_size, [[simd.splat(0.0); GATES]; 2]);
        // SAFETY: the caller guarantees that `input` is readable, and the weights were packed for
        // this shape.
        let candidate = unsafe {
            for gate in 0..GATES {
                partial_acc[0][gate] = simd.load(input.add(gate * hidden_size + v * S::LANES));
            }
            // A GRU's reset gate multiplies the candidate's recurrent bias, but not its input.
            let candidate = partial_acc[0][GATES - 1];
            if !Self::IS_LSTM {
                partial_acc[0][GATES - 1] = simd.load(self.weights.bias.as_ptr().add(v * S::LANES));
            }
            for source in 0..STATE_VECTORS {
                self.weights.terms.get_unchecked(v * STATE_VECTORS + source).accumulate(
                    simd,
                    h[source],
                    &mut partial_acc,
                );
            }
            candidate
        };
        let mut acc = [candidate; 4];
        for gate in 0..GATES {
            acc[gate] = partial_acc[0][gate] + partial_acc[1][gate];
        }
        if Self::IS_LSTM {
            return cell::update_lstm(simd, acc, c);
        }
        let candidate = sigmoid(simd, acc[1]).mul_add(acc[2], candidate);
        (cell::update_gru(simd, sigmoid(simd, acc[0]), candidate, h[v]), c)
    }
}

impl<const GATES: usize, const STATE_VECTORS: usize> SimdKernel
    for InRegisterKernel<GATES, STATE_VECTORS>
{
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        _: *mut f32,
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
        let last_lanes = self.rnn.weights.hidden_size - (STATE_VECTORS - 1) * S::LANES;
        let lane_count = |v| if v + 1 == STATE_VECTORS { last_lanes } else { S::LANES };
        let vector_ptr = |row: u32, v: usize| arena.wrapping_add(row as usize + v * S::LANES);
        for sequence in tasks {
            // SAFETY: the rows end within `required_arena_len`, loads over-read by less than
            // `OVERREAD_PADDING`, and stores write `hidden_size` elements.
            unsafe {
                let mut h = [simd.splat(0.0); STATE_VECTORS];
                let mut c = h;
                for v in 0..STATE_VECTORS {
                    h[v] = simd.load(vector_ptr(h0[sequence], v));
                    if Self::IS_LSTM {
                        c[v] = simd.load(vector_ptr(c0[sequence], v));
                    }
                }
                for index in (0..seq_len).map(|step| step * batch_size + sequence) {
                    let (input, h_prev, v) =
                        (vector_ptr(input_rows[index], 0), h, STATE_VECTORS - 1);
                    // Unrolled by hand, since the compiler would keep the loop and spill the state.
                    (h[0], c[0]) = self.compute_step(simd, 0, input, h_prev, c[0]);
                    if v > 0 {
                        (h[v], c[v]) = self.compute_step(simd, v, input, h_prev, c[v]);
                    }
                    for v in 0..STATE_VECTORS {
                        simd.store_partial(vector_ptr(out_rows[index], v), h[v], lane_count(v));
                    }
                }
                if let Some(&row) = c_out.get(sequence) {
                    for v in 0..STATE_VECTORS {
                        simd.store_partial(vector_ptr(row, v), c[v], lane_count(v));
                    }
                }
            }
        }
    }
}
