//! Rules for operators that work along the time axis.

use std::ops::Range;

use pulsenn_graph::op::PadMode;
use pulsenn_graph::{Dim, Node, Op, Value};

use super::framewise::AxisTarget;
use super::{Availability, Dependency, Rate, ReceptiveField, RuleMatch, RuleResult};
use super::{StreamAnalysis, StreamRule, TimeAxis};
use crate::error::Reason;

/// The roles of the operands and outputs of an RNN or a scan along time.
pub(super) struct RecurrentPorts {
    /// The operands that hold the initial states.
    pub state_operands: Range<usize>,
    /// The operands whose first axis is time.
    pub sequence_operands: Range<usize>,
    /// The outputs whose first axis is time. The other outputs are the final states.
    pub sequence_outputs: Range<usize>,
}

impl StreamAnalysis {
    /// Returns the rule for `node`, or `None` if it does not work along a time axis.
    pub(super) fn match_temporal(&mut self, node: &Node) -> RuleResult<Option<RuleMatch>> {
        if let Op::Concat { axis } = node.op {
            return self.match_concat(node, axis);
        }
        let Some(&input) = node.inputs.first() else { return Ok(None) };
        let is_combined = |time: &TimeAxis| self.map_operand_axis(node, 0, time.axis).is_none();
        let Some(time_index) = self.time_axes(input).iter().position(is_combined) else {
            return Ok(None);
        };
        let time = self.time_axes(input)[time_index].clone();
        let has_two_time_axes = self.time_axes(input).len() > 1;
        let spatial_axis = time.axis.checked_sub(2);
        Ok(Some(match (&node.op, spatial_axis) {
            (Op::Slice { start, len, step, .. }, _) => {
                self.match_slice(node, time_index, start, len, *step)?
            }
            (Op::MatMul | Op::Reduce { .. }, _) => self.match_reduction(node)?,
            (Op::Softmax { log: false, .. }, _) if has_two_time_axes => {
                self.match_softmax(node, time_index)?
            }
            (Op::Reshape(_) | Op::Scan(_) | Op::If { .. }, _) => return Ok(None),
            _ if has_two_time_axes => return Err(Reason::TwoTimeAxes.into()),
            _ if time.outer_len > 1 => return Err(Reason::FoldedTimeAxis.into()),
            (Op::Conv { strides, dilations, .. }, Some(axis)) => {
                let tap_count = self.graph.shape(node.inputs[1])[time.axis].size();
                let tap_count = tap_count.ok_or(Reason::GlobalReceptiveField)?;
                self.match_windowed(node, strides[axis], tap_count, dilations[axis])?
            }
            (Op::Pool { window, strides, dilations, .. }, Some(axis)) => {
                self.match_windowed(node, strides[axis], window[axis], dilations[axis])?
            }
            (Op::Unfold { size, step, .. }, _) => self.match_windowed(node, *step, *size, 1)?,
            (Op::Pad { before, after, mode, .. }, _) => {
                self.match_pad(node, before, after, *mode)?
            }
            (Op::Gather { .. } | Op::GatherElements { .. }, _) => self.match_gather(node)?,
            (Op::CumSum { .. }, _) => {
                let dependencies = vec![Dependency::Frames(input, ReceptiveField::identity())];
                RuleMatch::per_frame(StreamRule::CumSum, dependencies, time)
            }
            (Op::Rnn { reverse: true, .. }, _) if time.axis == 0 => {
                return Err(Reason::Backward.into());
            }
            (Op::Rnn { .. }, _) if time.axis == 0 => {
                let state_operands = 2..node.outputs.len() + 1;
                let ports = RecurrentPorts {
                    state_operands,
                    sequence_operands: 0..1,
                    sequence_outputs: 0..1,
                };
                self.match_recurrent(node, time, ports)?
            }
            (Op::Scatter { .. }, _) => self.match_scatter(node)?,
            _ => return Ok(None),
        }))
    }

    fn match_windowed(
        &mut self,
        node: &Node,
        stride: usize,
        tap_count: usize,
        dilation: usize,
    ) -> RuleResult {
        let field =
            ReceptiveField::sliding(stride as i64, 0, ((tap_count - 1) * dilation + 1) as i64);
        if node.inputs[1..].iter().any(|&value| !self.time_axes(value).is_empty()) {
            return Err(Reason::GlobalReceptiveField.into());
        }
        let dependencies = self.list_all_dependencies(&node.inputs, field)?;
        let time =
            self.create_time_axis(node.outputs[0], self.time_axes(node.inputs[0])[0].axis, 1)?;
        Ok(RuleMatch::per_frame(StreamRule::Windowed(field), dependencies, time))
    }

    fn match_slice(
        &mut self,
        node: &Node,
        time_index: usize,
        start: &Dim,
        len: &Dim,
        step: i64,
    ) -> RuleResult {
        let input = node.inputs[0];
        let time = self.time_axes(input)[time_index].clone();
        let has_two_time_axes = self.time_axes(input).len() > 1;
        let mut targets = self.map_time_axes(node, |_, axis| Some(axis))?;
        if time.outer_len > 1 {
            // Complete sequences can be sliced from an axis that holds several.
            let count_sequences = |dim: &Dim| dim.div_exact(&time.len.dim)?.size();
            let sequence_count = count_sequences(start).and(count_sequences(len));
            let sequence_count =
                sequence_count.filter(|&count| count > 0 && step == 1 && !has_two_time_axes);
            targets[0][time_index].outer_len = sequence_count.ok_or(Reason::FoldedTimeAxis)?;
            return self.match_with_targets(node, StreamRule::Framewise, &targets, &[]);
        }
        if self.analyze_length(len)?.is_growing() {
            let start = match (start.known(), step) {
                (_, ..0) => return Err(Reason::Backward.into()),
                (None, _) => return Err(Reason::SliceFromEnd.into()),
                (_, 2..) if has_two_time_axes => return Err(Reason::TwoTimeAxes.into()),
                (Some(start), _) => start,
            };
            let rule = StreamRule::Slice { time_index, start, step };
            let mut matched = self.match_with_targets(node, rule, &targets, &[])?;
            if !has_two_time_axes {
                let field = ReceptiveField::sliding(step, start, 1);
                matched.info.dependencies = vec![Dependency::Frames(input, field)];
            }
            return Ok(matched);
        }
        if has_two_time_axes {
            return Err(Reason::TwoTimeAxes.into());
        }
        let last = start + (len - 1) * step;
        let (min_index, max_index) = if step > 0 { (start, &last) } else { (&last, start) };
        if let (Some(_), Some(max_index)) = (min_index.known(), max_index.known()) {
            return Ok(RuleMatch::prefix(input, max_index + 1));
        }
        let suffix_len = self.analyze_length(&(&time.len.dim - min_index))?.upper_bound();
        Ok(RuleMatch::suffix(input, suffix_len.ok_or(Reason::UsesLength)?))
    }

    fn match_pad(&mut self, node: &Node, before: &Dim, after: &Dim, mode: PadMode) -> RuleResult {
        let (input, before) = (node.inputs[0], before.known().ok_or(Reason::UsesLength)?);
        let after = self.analyze_length(after)?.upper_bound().ok_or(Reason::UsesLength)?;
        let count_source_frames = |pad_len: i64| match mode {
            PadMode::Constant(_) => Ok(0),
            PadMode::Edge => Ok(pad_len.min(1)),
            PadMode::Reflect => Ok(pad_len + pad_len.min(1)),
            PadMode::Wrap => Err(Reason::CircularPadding),
        };
        let suffix_len = count_source_frames(after)?;
        let dependencies = vec![
            Dependency::Frames(input, ReceptiveField::identity().shifted(-before)),
            Dependency::Prefix(input, count_source_frames(before)?),
            Dependency::Suffix(input, suffix_len),
        ];
        let time = self.create_time_axis(node.outputs[0], self.time_axes(input)[0].axis, 1)?;
        Ok(RuleMatch::per_frame(StreamRule::Pad { before, suffix_len }, dependencies, time))
    }

    fn match_concat(&mut self, node: &Node, axis: usize) -> RuleResult<Option<RuleMatch>> {
        let find_time_axis =
            |value| self.time_axes(value).iter().find(|time| time.axis == axis).cloned();
        let mut operands = node.inputs.iter().enumerate();
        let Some((streamed_operand, time)) =
            operands.find_map(|(operand, &value)| Some((operand, find_time_axis(value)?)))
        else {
            return Ok(None);
        };
        if node.inputs.iter().any(|&value| self.time_axes(value).len() > 1) {
            return Err(Reason::TwoTimeAxes.into());
        }
        // Sequences of one length are stacked, which folds an outer factor into the time axis.
        let count_sequences = |&value: &Value| {
            Some(find_time_axis(value).filter(|other| other.len == time.len)?.outer_len)
        };
        if let Some(outer_len) = node.inputs.iter().map(count_sequences).sum::<Option<usize>>() {
            let targets = vec![vec![AxisTarget { axis, outer_len }]; node.inputs.len()];
            return self.match_with_targets(node, StreamRule::Framewise, &targets, &[]).map(Some);
        }
        if time.outer_len > 1 {
            return Err(Reason::FoldedTimeAxis.into());
        }
        let (mut dependencies, mut before) = (Vec::new(), 0);
        for (operand, &value) in node.inputs.iter().enumerate() {
            let precedes_stream = operand < streamed_operand;
            match (self.availability(value), precedes_stream) {
                _ if operand == streamed_operand => continue,
                (Availability::PerFrame(_), _) => return Err(Reason::ConcatenatedStreams.into()),
                (Availability::AtEnd, true) => return Err(Reason::UsesFinalValue.into()),
                (Availability::AfterPrefix, true) => {
                    dependencies.push(Dependency::Prefix(value, 1))
                }
                (Availability::AfterPrefix, false) => {
                    dependencies.push(Dependency::Suffix(value, 1))
                }
                _ => {}
            }
            if precedes_stream {
                before += self.graph.shape(value)[axis].known().ok_or(Reason::UsesLength)?;
            }
        }
        let field = ReceptiveField::identity().shifted(-before);
        dependencies.push(Dependency::Frames(node.inputs[streamed_operand], field));
        let time = self.create_time_axis(node.outputs[0], axis, 1)?;
        Ok(Some(RuleMatch::per_frame(
            StreamRule::Concat { streamed_operand, before },
            dependencies,
            time,
        )))
    }

    /// For an RNN or a scan that takes one step for each frame of `time`.
    pub(super) fn match_recurrent(
        &mut self,
        node: &Node,
        time: TimeAxis,
        ports: RecurrentPorts,
    ) -> RuleResult {
        let mut dependencies = Vec::new();
        for (operand, &value) in node.inputs.iter().enumerate() {
            match (self.time_axes(value), ports.sequence_operands.contains(&operand)) {
                ([TimeAxis { axis: 0, outer_len: 1, .. }], true) | ([], false) => {}
                ([TimeAxis { axis: 0, .. }], true) => return Err(Reason::FoldedTimeAxis.into()),
                _ => return Err(Reason::UnsupportedBody.into()),
            }
            // An initial state is read once, and need not be retained.
            let is_state = ports.state_operands.contains(&operand);
            let is_needed = |dependency: &Dependency| {
                !(is_state && matches!(dependency, Dependency::Suffix(..)))
            };
            dependencies.extend(
                self.list_dependencies(value, ReceptiveField::identity())?
                    .into_iter()
                    .filter(is_needed),
            );
        }
        let outputs =
            (0..node.outputs.len()).map(|output| match ports.sequence_outputs.contains(&output) {
                true => Availability::PerFrame(vec![time.clone()]),
                false => Availability::AtEnd,
            });
        let rule = StreamRule::Recurrent { state_operands: ports.state_operands.collect() };
        Ok(RuleMatch::new(rule, Rate::PerFrame(time.len.clone()), dependencies, outputs.collect()))
    }

    /// For a matmul or a reduction that removes a time axis.
    fn match_reduction(&mut self, node: &Node) -> RuleResult {
        let keeps_time_axis = |(operand, &value): (usize, &Value)| {
            self.time_axes(value)
                .iter()
                .any(|time| self.map_operand_axis(node, operand, time.axis).is_some())
        };
        if node.inputs.iter().enumerate().any(keeps_time_axis) {
            return self.match_attention(node);
        }
        let time = self.time_axes(node.inputs[0])[0].clone();
        let has_same_axis = |&value: &Value| matches!(self.time_axes(value), [other] if other.outer_len == time.outer_len);
        if !node.inputs.iter().all(has_same_axis) {
            return Err(Reason::TwoTimeAxes.into());
        }
        let dependencies = self.list_all_dependencies(&node.inputs, ReceptiveField::identity())?;
        Ok(RuleMatch::new(
            StreamRule::ReduceOverTime,
            Rate::PerFrame(time.len),
            dependencies,
            vec![Availability::AtEnd],
        ))
    }
}

impl RuleMatch {
    /// For a node that reads the first `frame_count` frames of `input`.
    pub(super) fn prefix(input: Value, frame_count: i64) -> Self {
        let dependencies = vec![Dependency::Prefix(input, frame_count)];
        Self::new(
            StreamRule::Prefix(frame_count),
            Rate::Once,
            dependencies,
            vec![Availability::AfterPrefix],
        )
    }

    /// For a node that reads the last `frame_count` frames of `input`.
    pub(super) fn suffix(input: Value, frame_count: i64) -> Self {
        let dependencies = vec![Dependency::Suffix(input, frame_count)];
        Self::new(
            StreamRule::Suffix(frame_count),
            Rate::AtEnd,
            dependencies,
            vec![Availability::AtEnd],
        )
    }
}
