//! Emits the code that evaluates an expression at one point.

use std::ops::Range;

use pulsenn_graph::{DType, Error, Op};

use super::arithmetic::{RegisterType, format_op};
use super::builder::ShaderBuilder;
use super::indexing::{AxisGroup, Point, VectorLane, VectorOffset};
use crate::ir::{Expression, Term, TermKind};

/// Whether `term` is zero wherever all its loads are.
fn preserves_zero(term: &Term) -> bool {
    match &*term.kind {
        TermKind::Load(_) | TermKind::Constant(0) => true,
        TermKind::SelectInRange { .. } | TermKind::Apply(Op::Cast(_)) => {
            term.operands.iter().all(|operand| preserves_zero(operand))
        }
        _ => false,
    }
}

impl ShaderBuilder {
    /// Returns the name of the value of `expression` at `point`, which is unspecified if `point` is
    /// inactive.
    pub fn emit_element(&mut self, expression: &Expression, point: &Point) -> String {
        self.emit_term(&expression.term, point)
    }

    /// As [`emit_element`](Self::emit_element), but the value at an inactive `point` is zero.
    pub fn emit_element_or_zero(&mut self, expression: &Expression, point: &Point) -> String {
        self.zeroes_inactive_loads = preserves_zero(&expression.term);
        let value = self.emit_element(expression, point);
        if std::mem::take(&mut self.zeroes_inactive_loads) {
            return value;
        }
        let ty = RegisterType::for_dtype(expression.dtype()).wgsl_name();
        self.emit_let(format!("select({ty}(), {value}, {})", point.is_active))
    }

    /// As [`emit_element`](Self::emit_element), with the WGSL of each accumulator at `point`.
    pub fn emit_element_with(
        &mut self,
        expression: &Expression,
        point: &Point,
        accumulators: Vec<String>,
    ) -> String {
        self.accumulators = accumulators;
        self.emit_element(expression, point)
    }

    /// The WGSL of the scalar of `dtype` whose register representation is `bits`.
    pub fn format_constant(&mut self, dtype: DType, bits: u64) -> String {
        let register_type = RegisterType::for_dtype(dtype);
        if bits == 0 {
            return format!("{}()", register_type.wgsl_name());
        }
        let mut intern_word =
            |word: u32| self.intern_parameter(("constant", vec![word.into()]), word);
        let low = intern_word(bits as u32);
        match register_type {
            RegisterType::I64 => format!("vec2({low}, {})", intern_word((bits >> 32) as u32)),
            _ => format!("bitcast<{}>({low})", register_type.wgsl_name()),
        }
    }

    fn emit_term(&mut self, term: &Term, point: &Point) -> String {
        let is_active = &point.is_active;
        let initializer = match (&*term.kind, &term.map) {
            (TermKind::Constant(bits), _) => self.format_constant(term.dtype, *bits),
            (TermKind::Index, Some(map)) => {
                format!("bitcast<i32>({})", self.emit_offset(map, point).value)
            }
            (TermKind::Load(buffer), Some(map)) => {
                return self.emit_load(buffer, term.dtype, map, point);
            }
            (TermKind::Accumulator(index), _) => return self.accumulators[*index].clone(),
            // The store of an `F16` encodes a rounded value, and the hardware's conversion is faster.
            (TermKind::Apply(Op::Cast(DType::F16)), _)
                if self.capabilities.rounds_fp16_to_even
                    && term.operands[0].dtype == DType::F32 =>
            {
                let operand = self.emit_term(&term.operands[0], point);
                format!("unpack2x16float(pack2x16float(vec2({operand}, 0.0))).x")
            }
            (TermKind::Apply(op), _) => {
                let operands: Vec<_> =
                    term.operands.iter().map(|operand| self.emit_term(operand, point)).collect();
                format_op(op, term.operands[0].dtype, &operands)
            }
            (TermKind::Bitcast, _) => {
                format!("bitcast<i32>({})", self.emit_term(&term.operands[0], point))
            }
            (&TermKind::SelectInRange { len }, Some(map)) => {
                let offset = self.emit_offset(map, point);
                // One test serves all four lanes if the range is aligned.
                let vector = offset.vector.filter(|_| len.is_multiple_of(4));
                let index = vector.map_or(offset.value, |vector| vector.base);
                let key = ("range_len", [&[len as i64], &*map.strides].concat());
                let len = self.intern_parameter(key, len as u32);
                let is_in_range = self.emit_let(format!("{index} < {len}"));
                let [inside, outside] = [(0, ""), (1, "!")].map(|(operand_index, negation)| {
                    let is_active = self.emit_let(format!("{is_active} & {negation}{is_in_range}"));
                    self.emit_term(
                        &term.operands[operand_index],
                        &Point { is_active, ..point.clone() },
                    )
                });
                if self.zeroes_inactive_loads
                    && matches!(*term.operands[1].kind, TermKind::Constant(0))
                {
                    return inside;
                }
                format!("select({outside}, {inside}, {is_in_range})")
            }
            (TermKind::CheckedIndex { len, origin }, _) => {
                let error = Error::invalid(format!("an index is outside an axis of {len}"));
                let index = self.emit_term(&term.operands[0], point);
                let len = self.intern_parameter(("index_bound", vec![*len as i64]), *len as u32);
                let index = self.emit_let(format!("normalize_index({index}, {len})"));
                self.emit_check(
                    &format!("{is_active} & ({index} >= {len})"),
                    error.with_origin(origin),
                );
                format!("i32(min({index}, {len} - 1u))")
            }
            (TermKind::CheckedDivisor(origin), _) => {
                let divisor = self.emit_term(&term.operands[0], point);
                let zero = self.format_constant(term.dtype, 0);
                let error = Error::invalid("integer division by zero").with_origin(origin);
                self.emit_check(&format!("{is_active} & all({divisor} == {zero})"), error);
                return divisor;
            }
            (TermKind::Gather { axis_ranges, source }, _) => {
                let point = self.emit_source_point(term, axis_ranges, &source.shape, point);
                return self.emit_element(source, &point);
            }
            (TermKind::Index | TermKind::Load(_) | TermKind::SelectInRange { .. }, None) => {
                unreachable!("terms of these kinds are constructed with a map")
            }
        };
        self.emit_let(initializer)
    }

    /// The point of `source_shape` that `gather` reads for `point`. It stays a vector lane if one
    /// of the indices is an aligned vector.
    fn emit_source_point(
        &mut self,
        gather: &Term,
        axis_ranges: &[Range<usize>],
        source_shape: &[usize],
        point: &Point,
    ) -> Point {
        let (mut groups, mut lane) = (Vec::new(), None);
        for (group_index, (index, axes)) in gather.operands.iter().zip(axis_ranges).enumerate() {
            let flat_index = if let (TermKind::Index, Some(map)) = (&*index.kind, &index.map) {
                let offset = self.emit_offset(map, point);
                match offset.vector {
                    Some(VectorOffset { base, lane_index }) if lane.is_none() => {
                        lane = Some(VectorLane { group_index, index: lane_index });
                        base
                    }
                    _ => offset.value,
                }
            } else {
                let index = self.emit_term(index, point);
                self.emit_let(format!("bitcast<u32>({index})"))
            };
            groups.push(AxisGroup { flat_index, axes: axes.clone().collect() });
        }
        Point { shape: source_shape.to_vec(), groups, is_active: point.is_active.clone(), lane }
    }
}
