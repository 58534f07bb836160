//! View operators on expressions: they change only which element is read.

use std::ops::Range;
use std::rc::Rc;

use pulsenn_graph::op::{Binary, PadMode};
use pulsenn_graph::{DType, Op};

use super::{AffineMap, Expression, Term, TermKind};

/// Sliding windows along one axis.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub size: usize,
    pub stride: usize,
    pub dilation: usize,
}

/// Applies `rewrite` to every index map of `term`. Returns `None` if any call does.
fn rewrite_maps(
    term: &Term,
    rewrite: &impl Fn(&AffineMap) -> Option<AffineMap>,
) -> Option<Rc<Term>> {
    let operands = term.operands.iter().map(|operand| rewrite_maps(operand, rewrite));
    Some(Rc::new(Term {
        kind: term.kind.clone(),
        map: term.map.as_ref().map_or(Some(None), |map| rewrite(map).map(Some))?,
        operands: operands.collect::<Option<_>>()?,
        ..*term
    }))
}

/// See [`Expression::as_fp16_pairs`].
fn pair_fp16_loads(term: &Term, axis: usize) -> Option<Rc<Term>> {
    let map = match (&*term.kind, &term.map) {
        (TermKind::Apply(Op::Cast(DType::F32)), _) => {
            return pair_fp16_loads(&term.operands[0], axis);
        }
        (TermKind::Constant(0), _) => None,
        (TermKind::SelectInRange { .. }, Some(map)) if map.strides[axis] == 0 => Some(map.clone()),
        (TermKind::Load(_), Some(map)) if term.dtype == DType::F16 && map.strides[axis] == 1 => {
            let halve = |value: i64| (value % 2 == 0).then_some(value / 2);
            let pair_stride =
                |(other, &stride)| if other == axis { Some(1) } else { halve(stride) };
            let strides = map.strides.iter().enumerate().map(pair_stride).collect::<Option<_>>()?;
            Some(AffineMap { offset: halve(map.offset)?, strides })
        }
        _ => return None,
    };
    let operands = term.operands.iter().map(|operand| pair_fp16_loads(operand, axis));
    Some(Term::new(DType::I32, term.kind.clone(), map, operands.collect::<Option<_>>()?))
}

impl Expression {
    /// An expression over `shape`, with `update` applied to every index map.
    fn update_maps(&self, shape: &[usize], update: impl Fn(&mut AffineMap)) -> Self {
        let rewrite = |map: &AffineMap| {
            let mut map = map.clone();
            update(&mut map);
            Some(AffineMap::new(shape, map.offset, map.strides))
        };
        let term = rewrite_maps(&self.term, &rewrite).expect("the rewrite is infallible");
        Self { shape: shape.to_vec(), term }
    }

    fn resize_axis(&self, axis: usize, len: usize) -> Vec<usize> {
        let mut shape = self.shape.clone();
        shape[axis] = len;
        shape
    }

    /// The `I32`s that each hold two `F16`s adjacent along `axis`. Returns `None` unless the
    /// expression only loads such aligned pairs, with any zero padding.
    pub fn as_fp16_pairs(&self, axis: usize) -> Option<Self> {
        if !self.shape[axis].is_multiple_of(2) {
            return None;
        }
        let term = pair_fp16_loads(&self.term, axis)?;
        let shape = self.resize_axis(axis, self.shape[axis] / 2);
        Some(Self { shape: shape.clone(), term }.update_maps(&shape, |_| {}))
    }

    /// Broadcasts axes of size 1 to `shape`.
    pub fn expand(&self, shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), term: self.term.clone() }
    }

    /// Axis `i` of the result is the axis `axes[i]`, or for `None` a new axis of size 1. An axis
    /// that is not listed is read at index 0.
    pub fn select_axes(&self, axes: &[Option<usize>]) -> Self {
        let shape: Vec<_> =
            axes.iter().map(|axis| axis.map_or(1, |axis| self.shape[axis])).collect();
        self.update_maps(&shape, |map| {
            let strides = axes.iter().map(|axis| axis.map_or(0, |axis| map.strides[axis]));
            map.strides = strides.collect();
        })
    }

    pub fn transpose(&self, permutation: &[usize]) -> Self {
        self.select_axes(&permutation.iter().copied().map(Some).collect::<Vec<_>>())
    }

    /// The inverse of [`transpose`](Self::transpose) by `permutation`.
    pub fn transpose_inverse(&self, permutation: &[usize]) -> Self {
        let find_source = |axis: usize| permutation.iter().position(|&other| other == axis);
        self.select_axes(&(0..permutation.len()).map(find_source).collect::<Vec<_>>())
    }

    /// Swaps the last two axes.
    pub fn transpose_matrices(&self) -> Self {
        let batch_rank = self.shape.len() - 2;
        self.transpose(&(0..batch_rank).chain([batch_rank + 1, batch_rank]).collect::<Vec<_>>())
    }

    /// Inserts an axis of size 1 at `axis`.
    pub fn unsqueeze(&self, axis: usize) -> Self {
        let mut axes: Vec<_> = (0..self.shape.len()).map(Some).collect();
        axes.insert(axis, None);
        self.select_axes(&axes)
    }

    /// The indices `start + i * step` of `axis`, for `i` in `0..len`. The caller must guard any
    /// that are out of range with [`select_in_range`](Self::select_in_range).
    pub fn slice(&self, axis: usize, start: i64, len: usize, step: i64) -> Self {
        self.update_maps(&self.resize_axis(axis, len), |map| {
            map.offset += start * map.strides[axis];
            map.strides[axis] = map.strides[axis].saturating_mul(step);
        })
    }

    /// Replaces `axis` by two axes: the window index, and the index within the window.
    pub fn unfold(&self, axis: usize, Window { size, stride, dilation }: Window) -> Self {
        let mut shape = self.shape.clone();
        shape.splice(axis..=axis, [(shape[axis] - (size - 1) * dilation - 1) / stride + 1, size]);
        self.update_maps(&shape, |map| {
            let scale_stride = |factor: usize| map.strides[axis].saturating_mul(factor as i64);
            let strides = [stride, dilation].map(scale_stride);
            map.strides.splice(axis..=axis, strides);
        })
    }

    /// Reshapes to `shape` if every index map stays affine.
    pub fn try_reshape(&self, shape: &[usize]) -> Option<Self> {
        let term = rewrite_maps(&self.term, &|map| map.reshape(&self.shape, shape))?;
        Some(Self { shape: shape.to_vec(), term })
    }

    pub fn reshape(&self, shape: &[usize]) -> Self {
        self.try_reshape(shape).unwrap_or_else(|| {
            let flat_index = Self::from_map(shape, AffineMap::row_major(shape));
            self.gather_flat(shape, vec![(0..self.shape.len(), flat_index)])
        })
    }

    /// Gathers into `shape`. Each of `indices` is a range of this expression's axes, and the flat
    /// index over them.
    pub fn gather_flat(&self, shape: &[usize], indices: Vec<(Range<usize>, Self)>) -> Self {
        let (axis_ranges, indices): (_, Vec<_>) = indices.into_iter().unzip();
        let kind = TermKind::Gather { axis_ranges, source: self.clone() };
        Self::new(shape, self.dtype(), kind, None, &indices.iter().collect::<Vec<_>>())
    }

    /// Reads `axis` at `indices`, which have the result's shape. Additional axes of `indices`
    /// follow `axis`, and all other axes keep their indices.
    pub fn gather_axis(&self, axis: usize, indices: &Self) -> Self {
        let (shape, rank) = (&indices.shape, self.shape.len());
        let index_for = |source_axis: usize| match source_axis.cmp(&axis) {
            std::cmp::Ordering::Less => Self::iota(shape, source_axis),
            std::cmp::Ordering::Equal => indices.clone(),
            std::cmp::Ordering::Greater => Self::iota(shape, source_axis + shape.len() - rank),
        };
        self.gather_flat(shape, (0..rank).map(|axis| (axis..axis + 1, index_for(axis))).collect())
    }

    /// Pads `axis` to `padded_len`, with `before` elements at its start.
    pub fn pad(&self, axis: usize, before: usize, padded_len: usize, mode: PadMode) -> Self {
        let (shape, len) = (self.resize_axis(axis, padded_len), self.shape[axis]);
        let map = AffineMap::for_axis(&shape, axis).add_offset(-(before as i64));
        let (index, last_index) = (Self::from_map(&shape, map.clone()), len as f64 - 1.0);
        let indices = match mode {
            PadMode::Constant(fill) => {
                let shifted = self.slice(axis, -(before as i64), padded_len, 1);
                return shifted.select_in_range(map, len, &shifted.full_like(fill));
            }
            PadMode::Edge => {
                index.binary_scalar(Binary::Max, 0.0).binary_scalar(Binary::Min, last_index)
            }
            PadMode::Wrap => index.binary_scalar(Binary::Mod, len as f64),
            PadMode::Reflect => {
                let period = index.full_like((2.0 * last_index).max(1.0));
                let phase = index.binary(Binary::Mod, &period);
                phase.binary(Binary::Min, &period.binary(Binary::Sub, &phase))
            }
        };
        self.gather_axis(axis, &indices)
    }

    pub fn concat(&self, axis: usize, next: &Self) -> Self {
        let (first_len, len) = (self.shape[axis], self.shape[axis] + next.shape[axis]);
        let first = self.slice(axis, 0, len, 1);
        let second = next.slice(axis, -(first_len as i64), len, 1);
        first.select_in_range(AffineMap::for_axis(&first.shape, axis), first_len, &second)
    }
}
