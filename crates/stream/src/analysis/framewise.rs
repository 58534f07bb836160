//! Rules for operators that process each frame independently, and where they move the time axis.

use pulsenn_graph::{CompactSort, Dim, Node, Op, Value};

use super::{AffineBound, Availability, Dependency, Rate, ReceptiveField, RuleMatch, RuleResult};
use super::{StreamAnalysis, StreamRule, TimeAxis};
use crate::error::Reason;

/// The output axis that a time axis of an operand maps to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AxisTarget {
    pub axis: usize,
    pub outer_len: usize,
}

impl StreamAnalysis {
    /// Returns the axis of the first output of `node` that `axis` of `operand` becomes, or `None` if
    /// the operator combines different indices of that axis.
    pub(super) fn map_operand_axis(
        &self,
        node: &Node,
        operand: usize,
        axis: usize,
    ) -> Option<usize> {
        let rank = |operand: usize| self.graph.ty(node.inputs[operand]).rank();
        let is_preserved = match (&node.op, operand) {
            (op, _) if op.is_elementwise() => true,
            (Op::Expand(_), _) => true,
            (Op::Transpose(perm), _) => return perm.iter().position(|&source| source == axis),
            (Op::Slice { axis: op_axis, .. } | Op::Pad { axis: op_axis, .. }, _)
            | (Op::Concat { axis: op_axis } | Op::CumSum { axis: op_axis }, _)
            | (Op::TopK { axis: op_axis, .. } | Op::Softmax { axis: op_axis, .. }, _)
            | (Op::GatherElements { axis: op_axis }, 0) => axis != *op_axis,
            (Op::GatherElements { axis: op_axis }, _) => {
                axis == *op_axis
                    || self.time_axes(node.inputs[0]).iter().any(|time| time.axis == axis)
            }
            (Op::Unfold { axis: op_axis, .. }, _) if axis > *op_axis => return Some(axis + 1),
            (Op::Gather { axis: op_axis }, 0) if axis > *op_axis => {
                return Some(axis + rank(1) - 1);
            }
            (Op::Unfold { axis: op_axis, .. } | Op::Gather { axis: op_axis }, 0) => axis < *op_axis,
            (Op::Gather { axis: op_axis }, _) => return Some(op_axis + axis),
            (Op::Scatter { .. }, 0 | 2) => {
                let index_rank = self.graph.shape(node.inputs[1]).last()?.size()?;
                let first_slice_axis = if operand == 0 { index_rank } else { rank(1) - 1 };
                return axis
                    .checked_sub(first_slice_axis)
                    .map(|slice_axis| index_rank + slice_axis);
            }
            (Op::MatMul, _) => axis != rank(0) - 1 - operand,
            (Op::Conv { strides, .. }, 0) if axis >= 2 => {
                strides[axis - 2] == 1 && self.graph.shape(node.inputs[1])[axis].is(1)
            }
            (Op::Conv { .. }, 0) => axis == 0,
            (Op::Pool { window, strides, .. }, _) => {
                axis < 2 || (window[axis - 2], strides[axis - 2]) == (1, 1)
            }
            (Op::GridSample(_), 0) => axis < 2,
            (Op::GridSample(_), _) => return Some(axis + usize::from(axis > 0)),
            (Op::Reduce { axes, .. }, _) => !axes.contains(&axis),
            (Op::Normalize { axis: first_axis, .. }, _) => axis < *first_axis,
            (Op::Rnn { .. }, 0) => axis == 1,
            (Op::Rnn { .. }, 2 | 3) if rank(operand) == 2 && axis == 0 => return Some(1),
            (Op::Fourier { .. }, _) => {
                axis + 2 < rank(0).max(self.graph.ty(node.outputs[0]).rank())
            }
            _ => false,
        };
        is_preserved.then_some(axis)
    }

    /// The default rule, for a node that no other rule matches.
    pub(super) fn match_framewise(&mut self, node: &Node) -> RuleResult {
        if let Op::Reshape(_) = node.op {
            return self.match_reshape(node);
        }
        if !node.op.is_concrete() && !matches!(node.op, Op::Expand(_)) {
            return Err(Reason::UsesLength.into());
        }
        let targets =
            self.map_time_axes(node, |operand, axis| self.map_operand_axis(node, operand, axis))?;
        let new_axes: Vec<_> = match &node.op {
            Op::Expand(shape) => (0..shape.len())
                .filter(|&axis| self.graph.shape(node.inputs[0])[axis].is(1))
                .filter(|&axis| shape[axis].known().is_none())
                .collect(),
            _ => Vec::new(),
        };
        self.match_with_targets(node, StreamRule::Framewise, &targets, &new_axes)
    }

    /// Returns the target of each time axis of each operand. `map_axis` takes an operand index and
    /// an axis, as [`map_operand_axis`](Self::map_operand_axis) does.
    pub(super) fn map_time_axes(
        &self,
        node: &Node,
        map_axis: impl Fn(usize, usize) -> Option<usize>,
    ) -> RuleResult<Vec<Vec<AxisTarget>>> {
        let map_operand = |(operand, &value): (usize, &Value)| {
            let map_time_axis = |time: &TimeAxis| match map_axis(operand, time.axis) {
                Some(axis) => Ok(AxisTarget { axis, outer_len: time.outer_len }),
                None if self.time_axes(value).len() > 1 => Err(Reason::TwoTimeAxes.into()),
                None => Err(Reason::GlobalReceptiveField.into()),
            };
            self.time_axes(value).iter().map(map_time_axis).collect()
        };
        node.inputs.iter().enumerate().map(map_operand).collect()
    }

    /// Applies `rule` to a node whose operands' time axes map to `targets`, and whose output has
    /// the additional time axes `new_axes`.
    pub(super) fn match_with_targets(
        &mut self,
        node: &Node,
        rule: StreamRule,
        targets: &[Vec<AxisTarget>],
        new_axes: &[usize],
    ) -> RuleResult {
        let mut output_axes = targets.concat();
        output_axes.extend(new_axes.iter().map(|&axis| AxisTarget { axis, outer_len: 1 }));
        output_axes.compact_sort_by(Ord::cmp);
        output_axes.dedup();
        if output_axes.windows(2).any(|pair| pair[0].axis == pair[1].axis) {
            return self.match_with_unequal_outer_lens(node, rule, targets, new_axes);
        }
        let shape = self.graph.shape(node.outputs[0]);
        let symbolic_axes = (0..shape.len()).filter(|&axis| shape[axis].known().is_none());
        if !symbolic_axes.eq(output_axes.iter().map(|target| target.axis)) {
            return Err(Reason::UsesLength.into());
        }
        if output_axes.len() > 2 || (output_axes.len() == 2 && node.outputs.len() > 1) {
            return Err(Reason::TwoTimeAxes.into());
        }
        let time_axes = output_axes
            .iter()
            .map(|target| self.create_time_axis(node.outputs[0], target.axis, target.outer_len))
            .collect::<RuleResult<Vec<_>>>()?;
        let find_time_index = |target| output_axes.iter().position(|other| other == target);
        let routes =
            targets.iter().map(|targets| targets.iter().filter_map(find_time_index).collect());

        let dependencies = self.list_all_dependencies(&node.inputs, ReceptiveField::identity())?;
        let mut outputs = vec![Availability::PerFrame(time_axes.clone()); node.outputs.len()];
        if let Op::Rnn { .. } = node.op {
            outputs[1..]
                .fill(Availability::PerFrame(vec![TimeAxis { axis: 0, ..time_axes[0].clone() }]));
        }
        let mut matched = match &time_axes[..] {
            [time] => RuleMatch::new(rule, Rate::PerFrame(time.len.clone()), dependencies, outputs),
            _ => RuleMatch::new(rule, Rate::Unscheduled, Vec::new(), outputs),
        };
        matched.info.routes = routes.collect();
        Ok(matched)
    }

    /// For operands that disagree on the `outer_len` of an axis. An operand that is constant along
    /// that axis, such as an RNN's initial state, is compatible with any, and gets an empty route.
    fn match_with_unequal_outer_lens(
        &mut self,
        node: &Node,
        rule: StreamRule,
        targets: &[Vec<AxisTarget>],
        new_axes: &[usize],
    ) -> RuleResult {
        let is_constant = |&operand: &usize| self.is_constant_over_time(node.inputs[operand]);
        let (constant, varying): (Vec<_>, Vec<_>) = (0..targets.len()).partition(is_constant);
        let has_time_axis =
            |operands: &[usize]| operands.iter().any(|&operand| !targets[operand].is_empty());
        if !has_time_axis(&constant) || !has_time_axis(&varying) {
            return Err(Reason::FoldedTimeAxis.into());
        }
        let mut targets = targets.to_vec();
        constant.iter().for_each(|&operand| targets[operand].clear());
        let mut matched = self.match_with_targets(node, rule, &targets, new_axes)?;
        if !matches!(matched.info.rate, Rate::PerFrame(_)) {
            return Err(Reason::FoldedTimeAxis.into());
        }
        matched.info.dependencies.retain(|dependency| {
            !matches!(dependency, Dependency::Frames(value, _) if self.is_constant_over_time(*value))
        });
        Ok(matched)
    }

    /// Whether all frames of `value` are equal, and are known before the stream starts.
    pub(super) fn is_constant_over_time(&self, value: Value) -> bool {
        let Some(node_index) = self.producer_index(value).filter(|_| self.is_lazy(value)) else {
            return false;
        };
        let is_constant = |&operand: &Value| {
            *self.availability(operand) == Availability::Static
                || self.is_constant_over_time(operand)
        };
        matches!(self.time_axes(value), [TimeAxis { outer_len: 1, .. }])
            && self.node_infos[node_index].rule == StreamRule::Framewise
            && matches!(&self.graph.nodes()[node_index].inputs[..], [operand] if is_constant(operand))
    }

    fn match_reshape(&mut self, node: &Node) -> RuleResult {
        let input = node.inputs[0];
        let static_product = |dims: &[Dim]| dims.iter().filter_map(Dim::size).product::<usize>();
        let input_shape = self.graph.shape(input).to_vec();
        let output_shape = self.graph.shape(node.outputs[0]).to_vec();
        let input_axes = self.time_axes(input).to_vec();
        let symbolic_axes: Vec<_> =
            (0..output_shape.len()).filter(|&axis| output_shape[axis].known().is_none()).collect();
        if symbolic_axes.len() != input_axes.len()
            || static_product(&input_shape) == 0
            || static_product(&output_shape) == 0
        {
            return Err(Reason::LengthDependentLayout.into());
        }
        // The product of the factors before each time axis must be equal in both shapes.
        let (mut targets, mut input_outer_len, mut output_outer_len) = (Vec::new(), 1, 1);
        for (time, &axis) in input_axes.iter().zip(&symbolic_axes) {
            input_outer_len *= time.outer_len;
            let input_factor = static_product(&input_shape[..time.axis]) * input_outer_len;
            let output_factor = static_product(&output_shape[..axis]) * output_outer_len;
            if input_factor % output_factor != 0 {
                return Err(Reason::LengthDependentLayout.into());
            }
            let outer_len = input_factor / output_factor;
            targets.push(AxisTarget { axis, outer_len });
            output_outer_len *= outer_len;
        }
        let mut matched = self.match_with_targets(node, StreamRule::Framewise, &[targets], &[])?;
        let Availability::PerFrame(output_axes) = &matched.outputs[0] else { return Ok(matched) };
        if input_axes
            .iter()
            .zip(output_axes)
            .all(|(input, output)| input.len.rate == output.len.rate)
        {
            return Ok(matched);
        }
        let ([input_time], [output_time]) = (&input_axes[..], &output_axes[..]) else {
            return Err(Reason::TwoTimeAxes.into());
        };
        let input_frame_size = static_product(&input_shape[input_time.axis..]) as i64;
        let output_frame_size = static_product(&output_shape[output_time.axis..]) as i64;
        let [first, last] = [0, output_frame_size - 1]
            .map(|element| AffineBound::new(output_frame_size, element, input_frame_size));
        let field = ReceptiveField::new(first, last);
        matched.info.rule = StreamRule::Reshape(field);
        matched.info.dependencies = vec![Dependency::Frames(input, field)];
        Ok(matched)
    }
}
