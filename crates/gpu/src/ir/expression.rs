//! Lazy tensors: an expression tree for one element, which a kernel evaluates where it reads it.
//!
//! View operators, padding, gathers, casts and elementwise operators only extend the tree. So one
//! GEMM kernel serves all operand layouts, padded convolutions, and weights dequantized on load.

use std::ops::Range;
use std::rc::Rc;

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{DType, Op, Origin, Tensor};

use super::{AffineMap, Buffer, StorageClass};

/// A function from the indices of `shape` to an element.
#[derive(Clone)]
pub(crate) struct Expression {
    pub shape: Vec<usize>,
    pub term: Rc<Term>,
}

/// A node of an expression tree.
pub(crate) struct Term {
    pub dtype: DType,
    pub kind: Rc<TermKind>,
    /// The term's only dependence on the indices, apart from its operands.
    pub map: Option<AffineMap>,
    pub operands: Vec<Rc<Term>>,
    /// The number of terms in the tree. A shared subtree counts once for each use.
    pub term_count: usize,
}

pub(crate) enum TermKind {
    /// A scalar, as the bits of its register representation.
    Constant(u64),
    /// The value of the map, as an `I32`.
    Index,
    /// The element of the buffer at the value of the map.
    Load(Buffer),
    /// The element of the enclosing kernel's accumulator with this index.
    Accumulator(usize),
    /// An elementwise operator.
    Apply(Op),
    /// The bits of an `F32` operand, as an `I32`.
    Bitcast,
    /// Operand 0 where the value of the map is in `0..len`, else operand 1. The operand that is
    /// not selected accesses no memory.
    SelectInRange { len: usize },
    /// An `I64` operand as an `I32` index in `0..len`. A negative index counts from the end. An
    /// index out of range fails the run.
    CheckedIndex { len: usize, origin: Origin },
    /// The operand. A zero fails the run.
    CheckedDivisor(Origin),
    /// An element of `source`. Operand `i` is the flat index over the axes `axis_ranges[i]`.
    Gather { axis_ranges: Vec<Range<usize>>, source: Expression },
}

impl Term {
    pub(super) fn new(
        dtype: DType,
        kind: Rc<TermKind>,
        map: Option<AffineMap>,
        operands: Vec<Rc<Term>>,
    ) -> Rc<Self> {
        let source_count = match &*kind {
            TermKind::Gather { source, .. } => source.term.term_count,
            _ => 0,
        };
        let operand_count: usize = operands.iter().map(|operand| operand.term_count).sum();
        Rc::new(Self { dtype, kind, map, operands, term_count: 1 + source_count + operand_count })
    }

    /// Visits the tree in pre-order. It does not enter the source of a gather, which has other indices.
    pub(super) fn visit_terms<'a>(&'a self, visit: &mut impl FnMut(&'a Term)) {
        visit(self);
        self.operands.iter().for_each(|operand| operand.visit_terms(visit));
    }
}

impl Expression {
    pub(super) fn new(
        shape: &[usize],
        dtype: DType,
        kind: TermKind,
        map: Option<AffineMap>,
        operands: &[&Self],
    ) -> Self {
        let operands = operands.iter().map(|operand| operand.term.clone()).collect();
        Self { shape: shape.to_vec(), term: Term::new(dtype, kind.into(), map, operands) }
    }

    /// The elements of `buffer`, which holds `shape` in row-major order.
    pub fn load(buffer: Buffer, dtype: DType, shape: &[usize]) -> Self {
        Self::new(shape, dtype, TermKind::Load(buffer), Some(AffineMap::row_major(shape)), &[])
    }

    /// A constant tensor: an immediate if it has one element, else a load of a weight buffer.
    pub fn from_tensor(tensor: &Tensor) -> Self {
        if tensor.len() == 1 {
            return Self::splat(tensor, tensor.shape());
        }
        let byte_len = tensor.len() * tensor.dtype().size();
        let buffer = Buffer::new(StorageClass::Weight(tensor.clone(), None), byte_len);
        Self::load(buffer, tensor.dtype(), tensor.shape())
    }

    /// The first element of `tensor`, broadcast to `shape`.
    fn splat(tensor: &Tensor, shape: &[usize]) -> Self {
        let bits = match tensor.dtype() {
            DType::F64 => tensor.to_f64s()[0].to_bits(),
            dtype if dtype.is_float() => (tensor.to_f64s()[0] as f32).to_bits().into(),
            _ => tensor.to_i64s()[0] as u64,
        };
        Self::new(shape, tensor.dtype(), TermKind::Constant(bits), None, &[])
    }

    /// `value` in this expression's dtype and shape.
    pub fn full_like(&self, value: f64) -> Self {
        Self::splat(&Tensor::from_f64s(self.dtype(), &[], [value]), &self.shape)
    }

    /// See [`TermKind::Accumulator`].
    pub fn from_accumulator(index: usize, dtype: DType, shape: &[usize]) -> Self {
        Self::new(shape, dtype, TermKind::Accumulator(index), None, &[])
    }

    /// The value of `map` at each index of `shape`.
    pub fn from_map(shape: &[usize], map: AffineMap) -> Self {
        Self::new(shape, DType::I32, TermKind::Index, Some(map), &[])
    }

    /// Each element's index along `axis`.
    pub fn iota(shape: &[usize], axis: usize) -> Self {
        Self::from_map(shape, AffineMap::for_axis(shape, axis))
    }

    /// The elementwise `op` of `operands`, which have equal ranks and broadcast.
    pub fn apply_op(op: &Op, operands: &[&Self]) -> Self {
        let axis_len = |axis: usize| operands.iter().map(|x| x.shape[axis]).max().unwrap_or(1);
        let shape: Vec<_> = (0..operands[0].shape.len()).map(axis_len).collect();
        let dtype = match op {
            Op::Cast(dtype) if *dtype == operands[0].dtype() => return operands[0].clone(),
            Op::Cast(dtype) => *dtype,
            Op::Unary(function) => function.result_dtype(operands[0].dtype()),
            Op::Binary(function) => function.result_dtype(operands[0].dtype()),
            _ => operands[1].dtype(),
        };
        Self::new(&shape, dtype, TermKind::Apply(op.clone()), None, operands)
    }

    pub fn unary(&self, function: Unary) -> Self {
        Self::apply_op(&Op::Unary(function), &[self])
    }

    pub fn binary(&self, function: Binary, rhs: &Self) -> Self {
        Self::apply_op(&Op::Binary(function), &[self, rhs])
    }

    pub fn binary_scalar(&self, function: Binary, rhs: f64) -> Self {
        self.binary(function, &self.full_like(rhs))
    }

    pub fn select(&self, if_true: &Self, if_false: &Self) -> Self {
        Self::apply_op(&Op::Select, &[self, if_true, if_false])
    }

    pub fn cast(&self, dtype: DType) -> Self {
        Self::apply_op(&Op::Cast(dtype), &[self])
    }

    /// Casts to the dtype in which reductions and GEMMs accumulate: `F32`, `I32` or `I64`.
    pub fn upcast(&self) -> Self {
        self.cast(match self.dtype() {
            DType::I64 | DType::U32 => DType::I64,
            dtype if dtype.is_float() => DType::F32,
            _ => DType::I32,
        })
    }

    /// Tests an `F32` for -inf by its bits, which is valid under a driver's fast math.
    pub fn is_negative_infinity(&self) -> Self {
        let bits = Self::new(&self.shape, DType::I32, TermKind::Bitcast, None, &[self]);
        bits.binary_scalar(Binary::Equal, f32::NEG_INFINITY.to_bits().cast_signed().into())
    }

    /// See [`TermKind::SelectInRange`].
    pub fn select_in_range(&self, map: AffineMap, len: usize, otherwise: &Self) -> Self {
        let kind = TermKind::SelectInRange { len };
        Self::new(&self.shape, self.dtype(), kind, Some(map), &[self, otherwise])
    }

    /// See [`TermKind::CheckedIndex`].
    pub fn check_index(&self, len: usize, origin: &Origin) -> Self {
        let kind = TermKind::CheckedIndex { len, origin: origin.clone() };
        Self::new(&self.shape, DType::I32, kind, None, &[self])
    }

    /// See [`TermKind::CheckedDivisor`].
    pub fn check_divisor(&self, origin: &Origin) -> Self {
        let kind = TermKind::CheckedDivisor(origin.clone());
        Self::new(&self.shape, self.dtype(), kind, None, &[self])
    }

    pub fn dtype(&self) -> DType {
        self.term.dtype
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The product of the sizes of `axes`.
    pub fn count_along(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.shape[axis]).product()
    }

    /// Replaces each load for which `replace` returns an expression. The sources of gathers are
    /// rewritten only if `enters_gathers` is set.
    pub fn replace_loads(
        &self,
        enters_gathers: bool,
        replace: &impl Fn(&Self) -> Option<Self>,
    ) -> Self {
        let kind = match &*self.term.kind {
            TermKind::Load(_) => return replace(self).as_ref().unwrap_or(self).expand(&self.shape),
            TermKind::Gather { axis_ranges, source } if enters_gathers => {
                let source = source.replace_loads(true, replace);
                TermKind::Gather { axis_ranges: axis_ranges.clone(), source }.into()
            }
            _ => self.term.kind.clone(),
        };
        let rewrite_operand = |term: &Rc<Term>| {
            let operand = Self { term: term.clone(), shape: self.shape.clone() };
            operand.replace_loads(enters_gathers, replace).term
        };
        let operands = self.term.operands.iter().map(rewrite_operand).collect();
        let term = Term::new(self.dtype(), kind, self.term.map.clone(), operands);
        Self { term, shape: self.shape.clone() }
    }

    /// Redirects the loads of `old` to the copy of it at `byte_offset` of `new`.
    pub fn relocate_buffer(&self, old: &Buffer, new: &Buffer, byte_offset: usize) -> Self {
        self.replace_loads(true, &|load| {
            let (_, map) = load.as_load().filter(|(buffer, _)| *buffer == old)?;
            let map = map.clone().add_offset((byte_offset / load.dtype().size()) as i64);
            Some(Self::new(&load.shape, load.dtype(), TermKind::Load(new.clone()), Some(map), &[]))
        })
    }
}
