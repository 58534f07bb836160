//! The recurrent part of a GRU or an LSTM, over whole sequences.

mod batched_fused_input;
mod cell;
mod generic;
mod in_register;
mod single_sequence;

use std::ops::Range;
use std::sync::Arc;

use crate::kernel::{NoopKernel, max_row_end};
use crate::{GemmRhs, Isa, Kernel, PackedF32};

/// A batch of this size hides the latency of a step, and amortizes each weight load.
const MIN_LARGE_BATCH: usize = 4;

/// The cell equations. `x` is the input of a step, and the gates are in ONNX's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RnnCell {
    /// Gates z, r and n, with `n = tanh(xn + r * (h . Rn + bias))`.
    Gru,
    /// Gates z, r and n, with `n = tanh(xn + (r * h) . Rn + bias)`.
    GruResetFirst,
    /// Gates i, o, f and c.
    Lstm,
}

impl RnnCell {
    fn gate_count(self) -> usize {
        match self {
            RnnCell::Gru | RnnCell::GruResetFirst => 3,
            RnnCell::Lstm => 4,
        }
    }
}

/// The linear layer from the input of a step to its gates.
#[derive(Clone, Copy, Debug)]
pub struct InputProjection<'a> {
    /// Dense `[gates * hidden_size, input_size]`.
    pub weights: &'a [f32],
    /// `gates * hidden_size` biases.
    pub bias: Option<&'a [f32]>,
}

/// The selected RNN kernel, with the weights in its layout.
#[derive(Debug)]
enum RnnWeights {
    InRegister(Arc<in_register::PackedWeights>),
    SingleSequence(Arc<single_sequence::PackedWeights>),
    BatchedFusedInput(Arc<batched_fused_input::PackedWeights>),
    Generic(generic::PackedWeights),
}

/// Prepacked weights for an [`Rnn`] with any sequence length and batch size.
#[derive(Debug)]
pub struct PackedRnn {
    isa: Isa,
    cell: RnnCell,
    hidden_size: usize,
    variant: RnnWeights,
}

impl PackedRnn {
    /// Packs `r`, which is dense `[gates * hidden_size, hidden_size]` as in ONNX, for the fastest
    /// kernel at `batch_size`. `bias` is the recurrent bias of a GRU's candidate gate. As in a
    /// [`Gemm`](crate::Gemm), terms whose weight is zero may be skipped.
    ///
    /// # Panics
    /// If `r` or `bias` has the wrong size, or `bias` is given for an LSTM.
    pub fn new(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        batch_size: usize,
        r: &[f32],
        bias: Option<&[f32]>,
    ) -> Self {
        validate_weights(cell, hidden_size, Some(r), bias);
        if !Self::packs_for_single_sequence(isa, cell, hidden_size, batch_size) {
            let pack_rhs = |rows: Range<usize>| {
                let k_offsets: Vec<_> = (0..hidden_size).collect();
                let n_offsets: Vec<_> = rows.map(|n| n * hidden_size).collect();
                GemmRhs::F32(Arc::new(PackedF32::new(isa, r, &[0], &k_offsets, &n_offsets)))
            };
            return Self::from_gemm_rhs(isa, cell, hidden_size, pack_rhs, bias);
        }
        let variant = match fits_in_registers(isa, hidden_size) {
            true => RnnWeights::InRegister(
                in_register::PackedWeights::new(isa, cell, hidden_size, r, bias).into(),
            ),
            false => RnnWeights::SingleSequence(
                single_sequence::PackedWeights::new(isa, cell, hidden_size, r, bias).into(),
            ),
        };
        Self { isa, cell, hidden_size, variant }
    }

    /// Whether [`new`](Self::new) selects a kernel that processes one sequence at a time. Its
    /// result depends on `batch_size` only through this.
    pub fn packs_for_single_sequence(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        batch_size: usize,
    ) -> bool {
        let is_small_batch = if fits_in_registers(isa, hidden_size) {
            batch_size < MIN_LARGE_BATCH
        } else {
            batch_size == 1
        };
        cell != RnnCell::GruResetFirst
            && Self::has_specialized_kernel(hidden_size)
            && is_small_batch
    }

    /// Whether `hidden_size` is small enough for the specialized kernels, which
    /// [`from_gemm_rhs`](Self::from_gemm_rhs) never uses.
    pub fn has_specialized_kernel(hidden_size: usize) -> bool {
        hidden_size <= single_sequence::MAX_HIDDEN_SIZE
    }

    /// Like [`new`](Self::new), for the generic kernel. `pack_rhs(rows)` returns the transpose of
    /// those rows of `r` as any constant rhs.
    pub fn from_gemm_rhs(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        pack_rhs: impl Fn(Range<usize>) -> GemmRhs,
        bias: Option<&[f32]>,
    ) -> Self {
        validate_weights(cell, hidden_size, None, bias);
        let variant =
            RnnWeights::Generic(generic::PackedWeights::new(cell, hidden_size, pack_rhs, bias));
        Self { isa, cell, hidden_size, variant }
    }

    /// Whether [`with_input_projection`](Self::with_input_projection) is faster than a separate
    /// GEMM for inputs of `input_size` elements.
    pub fn should_fuse_input_projection(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        batch_size: usize,
        input_size: usize,
    ) -> bool {
        batch_size >= MIN_LARGE_BATCH
            && batched_fused_input::is_profitable(isa, cell, hidden_size, batch_size, input_size)
    }

    /// Like [`new`](Self::new), for an RNN that also computes the projection `input`.
    ///
    /// # Panics
    /// As `new` does, for [`RnnCell::GruResetFirst`], and if `input` has the wrong size.
    pub fn with_input_projection(
        isa: Isa,
        cell: RnnCell,
        hidden_size: usize,
        r: &[f32],
        bias: Option<&[f32]>,
        input: InputProjection<'_>,
    ) -> Self {
        validate_weights(cell, hidden_size, Some(r), bias);
        assert_ne!(cell, RnnCell::GruResetFirst, "GruResetFirst cannot fuse an input projection");
        let gate_units = cell.gate_count() * hidden_size;
        assert!(
            input.weights.len().is_multiple_of(gate_units),
            "input.weights must have shape [gates * hidden_size, input_size]"
        );
        assert!(
            input.bias.is_none_or(|bias| bias.len() == gate_units),
            "input.bias must have {gate_units} elements"
        );
        let weights =
            batched_fused_input::PackedWeights::new(isa, cell, hidden_size, r, bias, input);
        Self { isa, cell, hidden_size, variant: RnnWeights::BatchedFusedInput(weights.into()) }
    }
}

fn fits_in_registers(isa: Isa, hidden_size: usize) -> bool {
    hidden_size <= in_register::MAX_STATE_VECTORS * isa.lanes()
}

fn validate_weights(cell: RnnCell, hidden_size: usize, r: Option<&[f32]>, bias: Option<&[f32]>) {
    let expected_len = cell.gate_count() * hidden_size * hidden_size;
    assert!(
        r.is_none_or(|r| r.len() == expected_len),
        "r must have shape [gates * hidden_size, hidden_size]"
    );
    assert!(
        bias.is_none_or(|bias| bias.len() == hidden_size),
        "bias must have {hidden_size} elements"
    );
    assert!(
        bias.is_none() || cell != RnnCell::Lstm,
        "bias must be None for an LSTM, whose biases are in its input"
    );
}

/// Runs a batch of sequences. The inputs already contain `x . W` plus the biases, unless the
/// weights include an [`InputProjection`].
///
/// The last step's `out_rows` may alias `h0`, and `c_out` may alias `c0`. If `seq_len` is 0, `c0`
/// is copied to `c_out`.
#[derive(Clone, Debug)]
pub struct Rnn {
    /// The cell and its weights.
    pub weights: Arc<PackedRnn>,
    /// Time steps per sequence.
    pub seq_len: usize,
    /// The number of sequences.
    pub batch_size: usize,
    /// `[seq_len, batch_size]` arena offsets of the inputs, in execution order.
    pub input_rows: Vec<u32>,
    /// For each sequence, the arena offset of its initial hidden state.
    pub h0: Vec<u32>,
    /// For each sequence of an LSTM, the arena offset of its initial cell state. Empty for a GRU.
    pub c0: Vec<u32>,
    /// `[seq_len, batch_size]` arena offsets for the hidden state after each step.
    pub out_rows: Vec<u32>,
    /// For each sequence of an LSTM, the arena offset for its final cell state. May be empty.
    pub c_out: Vec<u32>,
}

impl Rnn {
    /// Builds the kernel for `isa`. Tasks partition the batch.
    ///
    /// # Panics
    /// If the tables disagree in size, or the weights were packed for another `isa`.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let weights = self.weights.clone();
        let PackedRnn { cell, hidden_size, .. } = *weights;
        assert_eq!(weights.isa, isa, "weights must be packed for this ISA");
        assert_eq!(
            self.input_rows.len(),
            self.seq_len * self.batch_size,
            "input_rows must have shape [seq_len, batch_size]"
        );
        assert_eq!(
            self.out_rows.len(),
            self.input_rows.len(),
            "out_rows must have shape [seq_len, batch_size]"
        );
        assert_eq!(self.h0.len(), self.batch_size, "h0 must have one offset per sequence");
        let cell_state_count = if cell == RnnCell::Lstm { self.batch_size } else { 0 };
        assert_eq!(
            self.c0.len(),
            cell_state_count,
            "c0 must have one offset per sequence for an LSTM, and none for a GRU"
        );
        assert!(
            self.c_out.is_empty() || self.c_out.len() == cell_state_count,
            "c_out must be empty or as long as c0"
        );
        if self.batch_size * hidden_size == 0 {
            return Box::new(NoopKernel);
        }
        let state_ends = [&self.h0, &self.c0, &self.out_rows, &self.c_out]
            .map(|rows| max_row_end(rows, hidden_size));
        let input_size = match &weights.variant {
            RnnWeights::BatchedFusedInput(weights) => weights.input_size,
            _ => cell.gate_count() * hidden_size,
        };
        let required_arena_len =
            state_ends.into_iter().fold(max_row_end(&self.input_rows, input_size), usize::max);
        match &weights.variant {
            RnnWeights::InRegister(weights) => {
                in_register::build_kernel(isa, self, weights.clone(), required_arena_len)
            }
            RnnWeights::SingleSequence(weights) => {
                single_sequence::build_kernel(isa, self, weights.clone(), required_arena_len)
            }
            RnnWeights::BatchedFusedInput(weights) => {
                batched_fused_input::build_kernel(isa, self, weights.clone(), required_arena_len)
            }
            RnnWeights::Generic(weights) => {
                generic::build_kernel(isa, self, weights, required_arena_len)
            }
        }
    }
}
