//! The primitives that every model is composed of.
//!
//! Axes are never negative, and operands that broadcast have the same rank. Padding and biases are
//! nodes of their own, which the planner folds into addressing and epilogues.

mod attention;
mod control_flow;
mod elementwise;
mod grid_sample;
mod infer;

use std::f64::consts::TAU;

pub use attention::{Attention, Band, Zeroed};
pub use control_flow::{Body, Scan};
pub use elementwise::{Binary, Unary};
pub use grid_sample::{GridPadding, GridSample, Interpolation};

use crate::{Bindings, DType, Dim};

/// A primitive operator.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// No operands. An `I64` tensor whose elements are symbolic dims.
    Dims { shape: Vec<usize>, values: Vec<Dim> },
    /// No operands. The `I64` vector `0, 1, .., len - 1`.
    Range { len: Dim },
    /// A function of each element.
    Unary(Unary),
    /// A function of two broadcast operands of one type.
    Binary(Binary),
    /// `condition ? a : b`, over three broadcast operands.
    Select,
    /// Converts like Rust's `as`. A number is true unless it is zero.
    Cast(DType),
    /// The same elements in another shape.
    Reshape(Vec<Dim>),
    /// Axis `i` of the result is axis `perm[i]` of the operand.
    Transpose(Vec<usize>),
    /// Broadcasts to a shape of the same rank.
    Expand(Vec<Dim>),
    /// The `len` elements at `start + i * step`, all of which are in range.
    Slice { axis: usize, start: Dim, len: Dim, step: i64 },
    /// Concatenates one or more operands.
    Concat { axis: usize },
    /// Pads an axis by non-negative amounts.
    Pad { axis: usize, before: Dim, after: Dim, mode: PadMode },
    /// Replaces an axis by two, `[(len - size) / step + 1, size]`: its sliding windows.
    Unfold { axis: usize, size: usize, step: usize },
    /// Data and `I64` indices, whose axes replace `axis`. Negative indices count from the end.
    Gather { axis: usize },
    /// Data and `I64` indices of the same rank, which have the result's shape.
    GatherElements { axis: usize },
    /// Data, `I64` indices `[.., k]` and updates. Each tuple addresses a slice of the data, which
    /// is replaced by its update or combined with it.
    Scatter { combine: Option<Binary> },
    /// `[.., m, k]` times `[.., k, n]`. The leading axes broadcast.
    MatMul,
    /// Unpadded correlation of `[batch, channels, ..]` with `[filters, channels / groups, ..]`.
    Conv { strides: Vec<usize>, dilations: Vec<usize>, groups: usize },
    /// The transpose of `Conv`, with weights `[channels, filters / groups, ..]`. `crops` are
    /// removed from each spatial axis's two ends, and a negative crop adds zeros.
    ConvTranspose {
        strides: Vec<usize>,
        dilations: Vec<usize>,
        groups: usize,
        crops: Vec<[i64; 2]>,
    },
    /// Reduces unpadded windows of `[batch, channels, ..]`.
    Pool { reduction: Reduction, window: Vec<usize>, strides: Vec<usize>, dilations: Vec<usize> },
    /// Reduces the sorted `axes` to size 1.
    Reduce { reduction: Reduction, axes: Vec<usize> },
    /// The inclusive prefix sum.
    CumSum { axis: usize },
    /// The `k` largest or smallest values, sorted, and their `I64` indices. Ties favor the lower
    /// index.
    TopK { axis: usize, k: Dim, largest: bool },
    /// The softmax along an axis, or its logarithm.
    Softmax { axis: usize, log: bool },
    /// Over `axis` and all later axes: subtracts the mean if `center`, then divides by
    /// `sqrt(mean of squares + epsilon)`.
    Normalize { axis: usize, center: bool, epsilon: f32 },
    /// Fused attention. In a model, only [`fuse_attention`](crate::passes::fuse_attention) creates
    /// it.
    Attention(Attention),
    /// Interpolates an image at coordinates.
    GridSample(GridSample),
    /// One direction of a recurrent layer, after its input has been projected.
    ///
    /// The operands are `x W + biases` as `[steps, batch, gates * hidden]`, the recurrent weights
    /// `[gates * hidden, hidden]`, the initial state `[batch, hidden]`, and then a GRU's recurrent
    /// bias of the `n` gate `[hidden]` or an LSTM's initial cell state `[batch, hidden]`. The
    /// results are every state `[steps, batch, hidden]`, the final state, and an LSTM's final cell
    /// state.
    Rnn { cell: Cell, reverse: bool },
    /// A Fourier transform of length `n` over the last axes. Complex numbers are a last axis of 2.
    Fourier { transform: Transform, n: usize },
    /// Runs a body once for each index of the leading axis.
    Scan(Scan),
    /// A `Bool` with one element, then the operands of both bodies, whose results agree in type.
    If { then: Body, otherwise: Body },
}

/// The value of the elements that padding adds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PadMode {
    /// A constant.
    Constant(f64),
    /// The nearest element.
    Edge,
    /// Reflection about the border element, repeated as often as needed.
    Reflect,
    /// Circular padding.
    Wrap,
}

impl PadMode {
    /// The element that `index` reads in an axis of size `len`, or `None` for a constant. `index`
    /// may be out of range on either side.
    pub fn source_index(self, index: i64, len: usize) -> Option<usize> {
        let len = len as i64;
        let source = match self {
            _ if (0..len).contains(&index) => index,
            Self::Constant(_) => return None,
            _ if len == 0 => return None,
            Self::Edge => index.clamp(0, len - 1),
            Self::Wrap => index.rem_euclid(len),
            Self::Reflect => {
                let period = (2 * len - 2).max(1);
                index.rem_euclid(period).min(period - index.rem_euclid(period))
            }
        };
        Some(source as usize)
    }
}

/// A reduction operator. `Max` and `Min` propagate NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

/// The equations of a [`Op::Rnn`], with gates in ONNX's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// Gates `z, r, n`, with `n = tanh(x + r * (h R + bias))`.
    Gru,
    /// Gates `z, r, n`, with `n = tanh(x + (r * h) R + bias)`.
    GruResetFirst,
    /// Gates `i, o, f, c`.
    Lstm,
}

impl Cell {
    /// The number of gates.
    pub fn gate_count(self) -> usize {
        if self == Self::Lstm { 4 } else { 3 }
    }
}

/// The direction and domain of an [`Op::Fourier`]. Inverses are scaled by `1 / n`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Transform {
    /// `[.., n, 2]` to `[.., n, 2]`.
    Forward,
    /// `[.., n, 2]` to `[.., n, 2]`.
    Inverse,
    /// `[.., n]` to `[.., n / 2 + 1, 2]`.
    RealForward,
    /// `[.., n / 2 + 1, 2]` to `[.., n]`.
    RealInverse,
}

impl Transform {
    /// Whether this is an inverse transform.
    pub fn is_inverse(self) -> bool {
        matches!(self, Self::Inverse | Self::RealInverse)
    }

    /// `(sin, cos)` of each power of the `n`th root of unity. The half turn is exact, so that a
    /// real signal's Nyquist bin has no imaginary part, whose sign would select a phase of pi or
    /// -pi.
    pub fn compute_twiddles(self, n: usize) -> Vec<(f64, f64)> {
        let full_turn = if self.is_inverse() { TAU } else { -TAU };
        let compute_twiddle = |power: usize| match 2 * power == n {
            true => (0.0, -1.0),
            false => (full_turn * power as f64 / n as f64).sin_cos(),
        };
        (0..n).map(compute_twiddle).collect()
    }
}

impl Op {
    /// The variant's name.
    pub fn name(&self) -> String {
        let full = match self {
            Op::Unary(function) => format!("{function:?}"),
            Op::Binary(function) => format!("{function:?}"),
            Op::Rnn { cell, .. } => format!("{cell:?}"),
            _ => format!("{self:?}"),
        };
        full.chars().take_while(char::is_ascii_alphanumeric).collect()
    }

    /// Whether each element of the result depends only on the operands' elements at its index.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_))
    }

    /// The operator's subgraphs.
    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        let bodies = match self {
            Op::Scan(scan) => [Some(&scan.body), None],
            Op::If { then, otherwise } => [Some(then), Some(otherwise)],
            _ => [None, None],
        };
        bodies.into_iter().flatten()
    }

    /// The operator's subgraphs, mutably.
    pub fn bodies_mut(&mut self) -> Vec<&mut Body> {
        match self {
            Op::Scan(scan) => vec![&mut scan.body],
            Op::If { then, otherwise } => vec![then, otherwise],
            _ => Vec::new(),
        }
    }

    /// The dims among the operator's attributes, outside any body.
    pub fn dims_mut(&mut self) -> Vec<&mut Dim> {
        match self {
            Op::Dims { values: dims, .. } | Op::Reshape(dims) | Op::Expand(dims) => {
                dims.iter_mut().collect()
            }
            Op::Range { len: dim } | Op::TopK { k: dim, .. } => vec![dim],
            Op::Scan(scan) => vec![&mut scan.steps],
            Op::Slice { start: a, len: b, .. } | Op::Pad { before: a, after: b, .. } => vec![a, b],
            _ => Vec::new(),
        }
    }

    /// Whether no dim in the operator or its bodies is symbolic.
    pub fn is_concrete(&self) -> bool {
        self.clone().dims_mut().iter().all(|dim| dim.known().is_some())
            && self.bodies().all(|body| body.nodes().iter().all(|node| node.op.is_concrete()))
    }

    /// Substitutes `bindings` for symbols, also inside bodies.
    pub fn bind(&self, bindings: &Bindings) -> crate::Result<Op> {
        let mut bound = self.clone();
        if !bindings.is_empty() {
            bound.dims_mut().into_iter().for_each(|dim| *dim = dim.bind(bindings));
            for body in bound.bodies_mut() {
                *body = Body::new(body.bind(bindings)?);
            }
        }
        Ok(bound)
    }
}
