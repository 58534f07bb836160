//! Queries on expressions: the buffers that they read, their layout and their precision.

use std::cmp::Reverse;

use pulsenn_graph::{DType, Op};

use super::{AffineMap, Buffer, Expression, Term, TermKind};

/// One load of an expression.
pub(crate) struct Load<'a> {
    pub buffer: &'a Buffer,
    /// `None` inside the source of a gather, which has other indices.
    pub map: Option<&'a AffineMap>,
}

impl Expression {
    /// The buffer and its index map, if the expression is a single load.
    pub fn as_load(&self) -> Option<(&Buffer, &AffineMap)> {
        match (&*self.term.kind, &self.term.map) {
            (TermKind::Load(buffer), Some(map)) => Some((buffer, map)),
            _ => None,
        }
    }

    /// The operand, if the expression is a cast from a dtype of under 4 bytes to `F32` or `I32`.
    pub fn strip_upcast(&self) -> Option<Self> {
        let (TermKind::Apply(Op::Cast(DType::F32 | DType::I32)), [term]) =
            (&*self.term.kind, &*self.term.operands)
        else {
            return None;
        };
        (term.dtype.size() < 4).then(|| Self { shape: self.shape.clone(), term: term.clone() })
    }

    pub fn collect_loads(&self) -> Vec<Load<'_>> {
        let mut loads = Vec::new();
        self.term.visit_terms(&mut |term| match &*term.kind {
            TermKind::Load(buffer) => loads.push(Load { buffer, map: term.map.as_ref() }),
            TermKind::Gather { source, .. } => {
                let source_loads = source.collect_loads().into_iter();
                loads.extend(source_loads.map(|load| Load { map: None, ..load }));
            }
            _ => {}
        });
        loads
    }

    /// Whether it reads only weights, and so has the same value in every run.
    pub fn is_constant(&self) -> bool {
        self.collect_loads().iter().all(|load| load.buffer.is_weight())
    }

    /// Whether it is at most one load, with any padding and casts.
    pub fn is_simple_load(&self) -> bool {
        let mut is_simple = self.collect_loads().len() <= 1;
        self.term.visit_terms(&mut |term| {
            is_simple &= matches!(
                &*term.kind,
                TermKind::Constant(_)
                    | TermKind::Load(_)
                    | TermKind::SelectInRange { .. }
                    | TermKind::Apply(Op::Cast(_))
            );
        });
        is_simple
    }

    /// Whether every element is exactly representable as an `F16`.
    pub fn is_exact_in_fp16(&self) -> bool {
        fn is_exact(term: &Term) -> bool {
            match &*term.kind {
                _ if matches!(term.dtype, DType::F16 | DType::I8 | DType::U8) => true,
                TermKind::Constant(bits) => *bits == 0,
                TermKind::Gather { source, .. } => is_exact(&source.term),
                TermKind::SelectInRange { .. } | TermKind::Apply(Op::Cast(DType::F32)) => {
                    term.operands.iter().all(|operand| is_exact(operand))
                }
                _ => false,
            }
        }
        is_exact(&self.term)
    }

    /// Whether it contains an `Op::Select`.
    pub fn has_select(&self) -> bool {
        let mut has_select = false;
        self.term.visit_terms(&mut |term| {
            has_select |= matches!(*term.kind, TermKind::Apply(Op::Select));
        });
        has_select
    }

    /// Whether the elements may differ along `axis`.
    pub fn varies_along(&self, axis: usize) -> bool {
        let mut varies = false;
        self.term.visit_terms(&mut |term| {
            varies |= term.map.iter().any(|map| map.strides[axis] != 0);
        });
        varies
    }

    /// The absolute memory stride of each axis, in the load that reads the most elements.
    fn estimate_strides(&self) -> Vec<u64> {
        let (mut best_count, mut best_strides) = (0, vec![0; self.shape.len()]);
        self.term.visit_terms(&mut |term| {
            let mut strides = vec![0; self.shape.len()];
            let mut add_map = |map: &AffineMap, scale: u64| {
                for (total, stride) in strides.iter_mut().zip(&map.strides) {
                    *total += stride.unsigned_abs() * scale;
                }
            };
            match (&*term.kind, &term.map) {
                (TermKind::Load(_), Some(map)) => add_map(map, 1),
                (TermKind::Gather { axis_ranges, source }, _) => {
                    let source_strides = source.estimate_strides();
                    for (axes, index) in axis_ranges.iter().zip(&term.operands) {
                        let scale = source_strides[axes.clone()].iter().rfind(|&&scale| scale > 0);
                        let scale = scale.copied().unwrap_or(0);
                        index.visit_terms(&mut |term| {
                            term.map.iter().for_each(|map| add_map(map, scale));
                        });
                    }
                }
                _ => {}
            }
            let strided_axes = self.shape.iter().zip(&strides).filter(|(_, stride)| **stride > 0);
            let read_count: usize = strided_axes.map(|(len, _)| len).product();
            if read_count > best_count {
                (best_count, best_strides) = (read_count, strides);
            }
        });
        best_strides
    }

    /// The axes by decreasing memory stride. An axis with stride 0 keeps its position.
    pub fn dim_order(&self) -> Vec<usize> {
        let strides = self.estimate_strides();
        let mut sorted: Vec<_> = (0..strides.len()).filter(|&axis| strides[axis] > 0).collect();
        sorted.sort_by_key(|&axis| Reverse(strides[axis]));
        let mut sorted = sorted.into_iter();
        let next_axis = |axis: usize| if strides[axis] > 0 { sorted.next() } else { Some(axis) };
        (0..strides.len()).filter_map(next_axis).collect()
    }

    /// The axis with the smallest nonzero memory stride.
    pub fn innermost_axis(&self) -> Option<usize> {
        let strides = self.estimate_strides();
        (0..strides.len()).rev().filter(|&axis| strides[axis] > 0).min_by_key(|&axis| strides[axis])
    }
}
