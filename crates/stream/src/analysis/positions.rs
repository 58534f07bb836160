//! Rules for values that are computed from frame positions, and for gathers by such values.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{DType, Dim, Node, Op, Value};

use super::interval::Interval;
use super::range_analysis::{PhaseField, RangeAnalysis};
use super::{Availability, Dependency, ReceptiveField, RuleMatch, RuleResult};
use super::{StreamAnalysis, StreamRule, TimeAxis};
use crate::error::Reason;
use crate::schedule::clock::FrameRate;

/// The largest distance between an output frame and its receptive field, in frames.
pub(super) const MAX_DISTANCE: i64 = 1 << 24;
/// The most nodes that are followed from a scalar to the dims that it is computed from.
const MAX_DIM_DEPTH: usize = 8;

impl StreamAnalysis {
    /// Returns the rule for `node`, or `None` if it does not compute its output from positions.
    pub(super) fn match_positional(&mut self, node: &Node) -> RuleResult<Option<RuleMatch>> {
        match &node.op {
            Op::Range { .. } => {
                let time = self.create_time_axis(node.outputs[0], 0, 1)?;
                Ok(Some(RuleMatch::per_frame(StreamRule::Positions, Vec::new(), time)))
            }
            Op::Slice { axis, start, len, step } if len.known().is_none() => {
                let table = node.inputs[0];
                if self.graph.shape(table)[*axis].known().is_none() {
                    return Ok(None);
                }
                let start = start.known().ok_or(Reason::UsesLength)?;
                let time_index =
                    self.time_axes(table).iter().filter(|time| time.axis < *axis).count();
                let targets = self.map_time_axes(node, |_, axis| Some(axis))?;
                let rule = StreamRule::TableLookup { time_index, start, step: *step };
                self.match_with_targets(node, rule, &targets, &[*axis]).map(Some)
            }
            Op::Binary(
                function @ (Binary::Min | Binary::Less | Binary::LessOrEqual | Binary::Equal),
            ) => Ok(self.match_length_comparison(node, *function)),
            // These two patterns range-check and flatten an index into several axes.
            Op::Gather { .. } => {
                let data_rule = self.producer_info(node.inputs[0]).map(|info| &info.rule);
                let gathers_positions = data_rule == Some(&StreamRule::Positions);
                Ok(self.match_identity(node, 1, |[min, _]| gathers_positions && min >= 0.0))
            }
            Op::Binary(Binary::Mul)
                if *self.availability(node.inputs[1]) == Availability::AtEnd =>
            {
                Ok(self.match_identity(node, 0, |range| range == [0.0; 2]))
            }
            _ => Ok(None),
        }
    }

    /// Returns the minimum and maximum over the whole stream of a lazy `value` with one time axis.
    fn compute_value_range(&self, value: Value) -> [f64; 2] {
        let positions = [Interval::index(1, [0.0; 2]), Interval::ANY];
        RangeAnalysis::before_end(self).compute_interval(value, positions).range
    }

    /// For a node whose output equals its lazy integer `operand`, if `accepts_range` holds for the
    /// range of that operand.
    fn match_identity(
        &self,
        node: &Node,
        operand: usize,
        accepts_range: impl Fn([f64; 2]) -> bool,
    ) -> Option<RuleMatch> {
        let (input, ty) = (node.inputs[operand], self.graph.ty(node.outputs[0]));
        let [time] = self.time_axes(input) else { return None };
        if !self.is_lazy(input)
            || self.graph.ty(input) != ty
            || ty.dtype.is_float()
            || !accepts_range(self.compute_value_range(input))
        {
            return None;
        }
        let dependencies = vec![Dependency::Frames(input, ReceptiveField::identity())];
        Some(RuleMatch::binary(
            StreamRule::Identity { operand },
            dependencies,
            time.clone(),
            operand,
        ))
    }

    /// For positions that are clamped to the length or compared with it. A frame is determined once
    /// the length has grown past its position.
    fn match_length_comparison(&mut self, node: &Node, function: Binary) -> Option<RuleMatch> {
        let position_operand =
            usize::from(*self.availability(node.inputs[0]) == Availability::AtEnd);
        // Whether a position that equals the length has the same result as a smaller one.
        let is_inclusive = matches!(
            (function, position_operand),
            (Binary::Min, _) | (Binary::LessOrEqual, 0) | (Binary::Less, 1)
        );
        let positions = node.inputs[position_operand];
        let length = self.extract_dim(node.inputs[1 - position_operand], MAX_DIM_DEPTH)?;
        let [time] = self.time_axes(positions) else { return None };
        let (time, (field, _)) = (time.clone(), self.find_index_field(positions)?);
        let end = self.clock.analyze_length(&(length + i64::from(is_inclusive)))?;
        if end.rate != compute_field_rate(&time, field) || !end.is_monotonic {
            return None;
        }
        let dependencies = vec![
            Dependency::Frames(positions, ReceptiveField::identity()),
            Dependency::Length(end, field.last),
        ];
        Some(RuleMatch::binary(
            StreamRule::CompareLength { position_operand },
            dependencies,
            time,
            position_operand,
        ))
    }

    /// Returns the dim that the one-element `value` holds, following up to `depth` producers.
    fn extract_dim(&self, value: Value, depth: usize) -> Option<Dim> {
        if let Some(number) = self.graph.as_scalar(value) {
            return (number.fract() == 0.0 && depth < MAX_DIM_DEPTH)
                .then(|| Dim::from(number as i64));
        }
        if depth == 0 || !self.graph.ty(value).element_count().is(1) {
            return None;
        }
        let node = self.graph.producer(value)?;
        let extract_operand = |operand: usize| self.extract_dim(node.inputs[operand], depth - 1);
        match &node.op {
            Op::Dims { values, .. } => values.first().cloned(),
            Op::Reshape(_) | Op::Cast(DType::I32 | DType::I64 | DType::F32 | DType::F64) => {
                extract_operand(0)
            }
            Op::Binary(Binary::Add) => Some(extract_operand(0)? + extract_operand(1)?),
            Op::Binary(Binary::Sub) => Some(extract_operand(0)? - extract_operand(1)?),
            _ => None,
        }
    }

    /// Returns a field that contains the elements of each frame of `indices`, and whether they are
    /// computed without rounding a float.
    fn find_index_field(&self, indices: Value) -> Option<(ReceptiveField, bool)> {
        let (mut ranges, mut first_slope) = (RangeAnalysis::before_end(self), 0.0);
        let field = ranges.fit_receptive_field(1, |ranges, period, phase| {
            let positions = [Interval::index(period, [phase as f64; 2]), Interval::ANY];
            let interval = ranges.compute_interval(indices, positions);
            let Interval { slope, offset: [min, max], .. } = ranges.round_slope(interval);
            if phase == 0 {
                first_slope = slope;
            }
            let is_bounded =
                [slope, min, max].iter().all(|number| number.abs() <= MAX_DISTANCE as f64);
            if !(is_bounded && slope > 0.0 && slope.fract() == 0.0 && slope == first_slope) {
                return Err(());
            }
            Ok(PhaseField {
                stride: slope as i64,
                first: min.floor() as i64,
                last: max.ceil() as i64,
            })
        });
        Some((field.ok()?, ranges.is_exact))
    }

    /// For a gather along time.
    pub(super) fn match_gather(&mut self, node: &Node) -> RuleResult {
        let (data, indices) = (node.inputs[0], node.inputs[1]);
        if let Some(indices) = self.graph.as_constant(indices).map(|tensor| tensor.to_i64s()) {
            return match (indices.iter().min(), indices.iter().max()) {
                (Some(0..), Some(max @ ..MAX_DISTANCE)) => Ok(RuleMatch::prefix(data, max + 1)),
                (Some(&min), Some(..0)) if min > -MAX_DISTANCE => Ok(RuleMatch::suffix(data, -min)),
                _ => Err(Reason::UnboundedIndices.into()),
            };
        }
        let data_time = &self.time_axes(data)[0];
        let [index_time @ TimeAxis { outer_len: 1, .. }] = self.time_axes(indices) else {
            return Err(Reason::UnboundedIndices.into());
        };
        let (field, is_exact) = self.find_index_field(indices).ok_or(Reason::UnboundedIndices)?;
        // A negative index would count from the end of the stream.
        if self.compute_value_range(indices)[0] < 0.0
            || data_time.len.rate != compute_field_rate(index_time, field)
        {
            return Err(Reason::UnboundedIndices.into());
        }
        let dependencies = vec![
            Dependency::Frames(data, field),
            Dependency::Frames(indices, ReceptiveField::identity()),
            // At the end of the stream, an index that is clamped to the length precedes its field.
            Dependency::Suffix(data, 2),
        ];
        let axis = match node.op {
            Op::Gather { .. } => data_time.axis + index_time.axis,
            _ if index_time.axis == data_time.axis => index_time.axis,
            _ => return Err(Reason::UnboundedIndices.into()),
        };
        let time = TimeAxis { axis, ..index_time.clone() };
        Ok(RuleMatch::per_frame(StreamRule::Gather { field, is_exact }, dependencies, time))
    }
}

impl RuleMatch {
    /// For a node with two operands, whose output has the time axis of `streamed_operand`.
    fn binary(
        rule: StreamRule,
        dependencies: Vec<Dependency>,
        time: TimeAxis,
        streamed_operand: usize,
    ) -> Self {
        let mut matched = Self::per_frame(rule, dependencies, time);
        matched.info.routes = vec![Vec::new(); 2];
        matched.info.routes[streamed_operand].push(0);
        matched
    }
}

/// Returns the input frames per tick by which `field` advances, for outputs along `time`.
fn compute_field_rate(time: &TimeAxis, ReceptiveField { last, .. }: ReceptiveField) -> FrameRate {
    time.len.rate * FrameRate::new(last.numerator, last.block_size * last.denominator)
}
