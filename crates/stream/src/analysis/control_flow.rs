//! Rules for `Scan` and `If`.

use pulsenn_graph::{Bindings, Graph, Node, Op, Port, Value};

use super::temporal::RecurrentPorts;
use super::{Availability, NodeInfo, Rate, ReceptiveField, RuleFailure, RuleMatch, RuleResult};
use super::{StreamAnalysis, StreamRule, TimeAxis};
use crate::Result;
use crate::error::Reason;

/// The most nodes in a graph after a scan is unrolled.
const MAX_UNROLLED_NODES: usize = 100_000;

impl StreamAnalysis {
    pub(super) fn match_control_flow(&mut self, node: &Node) -> RuleResult {
        let Op::Scan(scan) = &node.op else {
            return self.match_framewise_bodies(node).ok_or(Reason::UnsupportedBody.into());
        };
        if scan.steps.known().is_some() {
            return self.match_framewise_bodies(node).ok_or(RuleFailure::NeedsUnrolling);
        }
        if !scan.body.nodes().iter().all(|node| node.op.is_concrete()) {
            return Err(Reason::UnsupportedBody.into());
        }
        let len = self.analyze_length(&scan.steps)?;
        if !len.is_growing() || !len.is_monotonic {
            return Err(Reason::IrregularRate.into());
        }
        let ports = RecurrentPorts {
            state_operands: 0..scan.state_count,
            sequence_operands: scan.state_count..scan.state_count + scan.scan_input_count,
            sequence_outputs: scan.state_count..node.outputs.len(),
        };
        self.match_recurrent(node, TimeAxis { axis: 0, outer_len: 1, len }, ports)
    }

    /// For a node whose bodies process each frame independently, and so accept any number of frames.
    fn match_framewise_bodies(&mut self, node: &Node) -> Option<RuleMatch> {
        let time_axes = node
            .inputs
            .iter()
            .flat_map(|&value| self.time_axes(value).iter().map(move |time| (value, time)));
        let (main_operand, main_time) = time_axes.rev().max_by_key(|(_, time)| time.outer_len)?;
        let len = main_time.len.clone();
        // An operand that is constant over time, such as an initial state, adopts the outer factor
        // of a time axis that is folded into a batch. It gets no route and no dependency.
        let adopt_outer_len = |&value: &Value| {
            let [time] = self.time_axes(value) else { return None };
            let is_compatible = main_time.outer_len > 1
                && self.is_constant_over_time(value)
                && self.graph.shape(value)[time.axis]
                    == self.graph.shape(main_operand)[main_time.axis];
            is_compatible.then(|| {
                Availability::PerFrame(vec![TimeAxis { axis: time.axis, ..main_time.clone() }])
            })
        };
        let adopted: Vec<_> = node.inputs.iter().map(adopt_outer_len).collect();
        let (is_scan, state_count, scan_input_count) = match &node.op {
            Op::Scan(scan) => (true, scan.state_count, scan.scan_input_count),
            _ => (false, 0, 0),
        };
        // The first operand of an `If` is its condition.
        let first_body_operand = usize::from(!is_scan);
        // A scan removes the leading axis of its scan inputs, and adds one to its scan outputs.
        let shift_time_axis = |availability: &Availability, shift: isize| match availability {
            Availability::PerFrame(axes) => match &axes[..] {
                [time] if time.len == len => {
                    let axis = time.axis.checked_add_signed(shift)?;
                    Some(Availability::PerFrame(vec![TimeAxis { axis, ..time.clone() }]))
                }
                _ => None,
            },
            Availability::AtEnd => None,
            _ => Some(Availability::Static),
        };
        let mut outputs = None;
        for body in node.op.bodies() {
            let mut analysis =
                StreamAnalysis::new(Graph::clone(body), self.clock.clone(), Vec::new());
            for (index, port) in body.inputs().iter().enumerate() {
                let operand = first_body_operand + index;
                let availability =
                    adopted[operand].as_ref().unwrap_or(self.availability(node.inputs[operand]));
                let is_scan_input = (state_count..state_count + scan_input_count).contains(&index);
                analysis.availabilities[port.value.index()] =
                    shift_time_axis(availability, -isize::from(is_scan_input))?;
            }
            analysis.analyze_nodes().ok()?;
            let is_framewise = |info: &NodeInfo| {
                matches!(info.rule, StreamRule::NoTimeAxis | StreamRule::Framewise)
            };
            let is_supported = |availability| shift_time_axis(availability, 0).is_some();
            if !analysis.node_infos.iter().all(is_framewise)
                || !analysis.availabilities.iter().all(is_supported)
            {
                return None;
            }
            let port_availability = |port: &Port| analysis.availability(port.value);
            let body_outputs = body.outputs().iter().enumerate().map(|(index, port)| {
                shift_time_axis(
                    port_availability(port),
                    isize::from(is_scan && index >= state_count),
                )
                .filter(|availability| *availability != Availability::Static)
            });
            let body_outputs = body_outputs.collect::<Option<Vec<_>>>()?;
            let mut states = body.inputs().iter().zip(body.outputs()).take(state_count);
            if !states.all(|(input, output)| port_availability(input) == port_availability(output))
                || *outputs.get_or_insert_with(|| body_outputs.clone()) != body_outputs
            {
                return None;
            }
        }
        let (mut dependencies, mut routes) = (Vec::new(), vec![Vec::new(); node.inputs.len()]);
        for (operand, &value) in node.inputs.iter().enumerate() {
            if adopted[operand].is_none() {
                dependencies
                    .extend(self.list_dependencies(value, ReceptiveField::identity()).ok()?);
                routes[operand] = vec![0; self.time_axes(value).len()];
            }
        }
        let mut matched =
            RuleMatch::new(StreamRule::Framewise, Rate::PerFrame(len), dependencies, outputs?);
        matched.info.routes = routes;
        Some(matched)
    }
}

/// Replaces scan `node_index`, which has a static step count, by one copy of its body for each step.
pub(super) fn unroll_scan(graph: &Graph, node_index: usize) -> Result<Graph> {
    let scan_node = &graph.nodes()[node_index];
    let create_refusal = || Reason::UnsupportedBody.into_error(&scan_node.origin, None);
    let Op::Scan(scan) = &scan_node.op else { return Err(create_refusal()) };
    let count_nodes = |step_count: usize| {
        step_count.saturating_mul(scan.body.nodes().len() + 2) + graph.nodes().len()
    };
    let step_count =
        scan.steps.size().filter(|&count| count > 0 && count_nodes(count) <= MAX_UNROLLED_NODES);
    let (step_count, state_count) = (step_count.ok_or_else(create_refusal)?, scan.state_count);
    Ok(graph.rebuild(&Bindings::new(), |builder, node, value_map| {
        if !std::ptr::eq(node, scan_node) {
            return Ok(None);
        }
        let operands: Vec<_> = node.inputs.iter().map(|value| value_map[value.index()]).collect();
        let mut body_inputs = operands.clone();
        let mut scan_outputs = vec![Vec::new(); node.outputs.len() - state_count];
        for step in 0..step_count {
            for operand in state_count..state_count + scan.scan_input_count {
                body_inputs[operand] = builder.index(operands[operand], 0, step)?;
            }
            let body_outputs = builder.inline(&scan.body, &body_inputs)?;
            body_inputs[..state_count].copy_from_slice(&body_outputs[..state_count]);
            for (slices, &slice) in scan_outputs.iter_mut().zip(&body_outputs[state_count..]) {
                slices.push(slice);
            }
        }
        let mut outputs = body_inputs[..state_count].to_vec();
        for slices in scan_outputs {
            outputs.push(builder.stack(&slices, 0)?);
        }
        Ok(Some(outputs))
    })?)
}
