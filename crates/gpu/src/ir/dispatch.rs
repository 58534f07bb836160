//! One kernel launch: its operation, operands, epilogue and outputs.

use pulsenn_graph::op::{Band, Binary, Cell, Reduction, Zeroed};

use super::{Buffer, Expression};

/// The keys that share a scale of the weights and of the values in int8 attention.
pub(crate) const INT8_KEY_BLOCK: usize = 64;
/// The zero point of a quantized attention weight, which is half its largest value, and the largest
/// magnitude of a quantized key. The CPU back end uses the same.
pub(crate) const INT8_ZERO_POINT: u32 = 90;
/// The lower bound of the `abs_max` that a scale is derived from. It keeps the quotients finite.
pub(crate) const INT8_MIN_ABS_MAX: f64 = 1e-30;

#[derive(Clone)]
pub(crate) struct Dispatch {
    pub op: KernelOp,
    /// Each [`KernelOp`] documents their order. They are `F32`, `I32` or `I64` unless it says otherwise.
    pub operands: Vec<Expression>,
    /// For a reduction, a GEMM or attention: the value stored in `outputs[0]`, as a function of
    /// accumulator 0. Its shape is that of the kernel's result, with the axes in memory order.
    pub epilogue: Option<Expression>,
    /// Each is written in row-major order.
    pub outputs: Vec<Buffer>,
}

#[derive(Clone)]
pub(crate) enum KernelOp {
    /// Stores its one operand, of any dtype.
    Elementwise,
    Reduce(ReduceOp),
    Gemm(GemmOp),
    Attention(AttentionOp),
    /// A GRU or LSTM, with the operands of `Op::Rnn`. The outputs are the hidden state of
    /// every step and, for an LSTM, the last cell state.
    Rnn {
        cell: Cell,
        reverse: bool,
    },
    /// The cumulative sum along axis 0 of a matrix.
    CumSum,
    /// The `I32` indices of the `k` largest or smallest elements of each row of a matrix.
    TopK {
        k: usize,
        largest: bool,
    },
    /// Operands: `I32` row indices, and a matrix of updates. Applies the updates in order to the
    /// output, an initialized matrix of `row_count` rows.
    Scatter {
        row_count: usize,
        combine: Option<Binary>,
    },
}

#[derive(Clone, Copy)]
pub(crate) enum ReduceKind {
    /// `Reduction::Mean` computes the sum.
    Reduce(Reduction),
    Softmax {
        log: bool,
        zeroed: Zeroed,
    },
    Normalize {
        center: bool,
        epsilon: f32,
    },
}

/// A reduction of the one operand, whose axes are in the memory order of the result.
#[derive(Clone)]
pub(crate) struct ReduceOp {
    pub kind: ReduceKind,
    /// The axes that index a row.
    pub row_axes: Vec<usize>,
    /// The axes that each row is reduced over.
    pub reduced_axes: Vec<usize>,
    /// Whether adjacent threads, and the lanes of a thread, take adjacent rows. Otherwise they take
    /// adjacent elements of one row.
    pub is_across_rows: bool,
}

/// The axes of a GEMM's operands, by role.
#[derive(Clone)]
pub(crate) struct GemmAxes {
    /// Starts with axis 0, the split-K index.
    pub batch: Vec<usize>,
    pub m: Vec<usize>,
    pub n: Vec<usize>,
    pub k: Vec<usize>,
}

/// The part of a GEMM that one workgroup computes in one iteration of its K loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GemmTile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The threads along M and N, or the subgroups if `is_cooperative`.
    pub partition: [usize; 2],
    /// Whether the operands are rounded to `f16` and multiplied as cooperative matrices.
    pub is_cooperative: bool,
}

/// Operands: lhs and rhs, both broadcast to all axes. The result has size 1 along the K axes.
#[derive(Clone)]
pub(crate) struct GemmOp {
    pub axes: GemmAxes,
    pub tile: GemmTile,
    /// The length of each split of K, a multiple of `tile.k`.
    pub split_len: usize,
}

/// How attention turns scores into the weights of the values.
#[derive(Clone, Copy)]
pub(crate) enum AttentionWeights {
    /// A second output, if present, receives each query's log-sum-exp.
    Softmax(Zeroed),
    /// As `Softmax`. Queries, keys and values are `I32`s that pack four int8s along K. Two more
    /// operands, `[.., key blocks, v_head_dim]`, are the values' scales and their `I32` sums.
    Int8Softmax(Zeroed),
    /// The scores are the weights, as in the backward pass. Two more operands, if present, are a
    /// second pair of queries and keys, whose dot products are accumulator 1 of the scores.
    Scores,
}

/// Operands: queries, keys and values with equal leading axes, those that `weights` adds, and last
/// the scores `[.., queries, keys]` as a function of accumulator 0, the dot products.
#[derive(Clone)]
pub(crate) struct AttentionOp {
    pub weights: AttentionWeights,
    /// Keys outside it get weight 0, and tiles outside it are skipped.
    pub band: Band,
    /// Whether the operands and the weights may be rounded to `f16`.
    pub allows_fp16: bool,
    /// The axes of the result in memory order. The last axis stays last.
    pub dim_order: Vec<usize>,
}

#[derive(Clone, Copy)]
pub(crate) struct AttentionSizes {
    pub batch_count: usize,
    pub query_count: usize,
    pub key_count: usize,
    pub qk_head_dim: usize,
    pub v_head_dim: usize,
}

impl AttentionOp {
    pub fn is_int8(&self) -> bool {
        matches!(self.weights, AttentionWeights::Int8Softmax(_))
    }

    pub fn get_sizes(&self, operands: &[Expression]) -> AttentionSizes {
        let [queries, keys, values] = [0, 1, 2].map(|index| &operands[index].shape);
        let batch_rank = queries.len() - 2;
        AttentionSizes {
            batch_count: queries[..batch_rank].iter().product(),
            query_count: queries[batch_rank],
            key_count: keys[batch_rank],
            qk_head_dim: queries[batch_rank + 1] * if self.is_int8() { 4 } else { 1 },
            v_head_dim: values[batch_rank + 1],
        }
    }
}

impl Dispatch {
    /// A dispatch without an epilogue.
    pub fn new(op: KernelOp, operands: Vec<Expression>, outputs: Vec<Buffer>) -> Self {
        Self { op, operands, epilogue: None, outputs }
    }

    /// The distinct buffers that it reads, followed by its outputs.
    pub fn collect_buffers(&self) -> Vec<&Buffer> {
        let loads = self.operands.iter().chain(&self.epilogue).flat_map(Expression::collect_loads);
        let mut buffers = Vec::new();
        for buffer in loads.map(|load| load.buffer).chain(&self.outputs) {
            if !buffers.contains(&buffer) {
                buffers.push(buffer);
            }
        }
        buffers
    }

    /// The shape of the kernel's result, with the axes in memory order.
    pub fn result_shape(&self) -> Vec<usize> {
        let mut shape = self.operands[0].shape.clone();
        match &self.op {
            KernelOp::Reduce(ReduceOp {
                kind: ReduceKind::Reduce(_), reduced_axes: axes, ..
            })
            | KernelOp::Gemm(GemmOp { axes: GemmAxes { k: axes, .. }, .. }) => {
                axes.iter().for_each(|&axis| shape[axis] = 1);
                shape
            }
            KernelOp::Attention(op) => {
                shape[op.dim_order.len() - 1] = op.get_sizes(&self.operands).v_head_dim;
                op.dim_order.iter().map(|&axis| shape[axis]).collect()
            }
            _ => shape,
        }
    }

    /// Whether each thread stores four adjacent results, as a dtype of under 4 bytes requires.
    pub fn stores_vectors(&self) -> bool {
        let shape = self.result_shape();
        let vector_axes: &[usize] = match &self.op {
            KernelOp::Reduce(op) if op.is_across_rows => &op.row_axes,
            KernelOp::Reduce(op) => &op.reduced_axes,
            KernelOp::Gemm(op) => &op.axes.n,
            KernelOp::Attention(_) => &[shape.len() - 1],
            _ => return false,
        };
        let is_inner = |axis: &usize| shape[*axis] == 1 || vector_axes.contains(axis);
        let inner_axes = (0..shape.len()).rev().take_while(is_inner);
        inner_axes.map(|axis| shape[axis]).product::<usize>().is_multiple_of(4)
    }
}
