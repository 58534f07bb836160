//! Finds how each node's frames depend on its operands' frames. A node without a rule is refused.

mod attention;
mod control_flow;
mod framewise;
mod interval;
mod mask_bias;
mod node_info;
mod positions;
mod range_analysis;
mod receptive_field;
mod scatter;
mod softmax_check;
mod temporal;

use std::sync::Arc;

pub(crate) use attention::KEY;
pub(crate) use node_info::{
    Availability, Dependency, NodeInfo, Rate, StreamAnalysis, StreamRule, TimeAxis,
};
use pulsenn_graph::{Dim, Graph, Node, Op, Value};
pub(crate) use receptive_field::{AffineBound, History, ReceptiveField, Span};
pub(crate) use softmax_check::{ScoreRole, SoftmaxCheck};

use crate::error::Reason;
use crate::schedule::clock::{Clock, StreamLength};
use crate::{Error, Result};

/// The longest chain of lazy nodes, which are evaluated by recursion.
const MAX_LAZY_DEPTH: usize = 128;

/// The result of a rule that applies to a node.
struct RuleMatch {
    info: NodeInfo,
    outputs: Vec<Availability>,
}

/// Why no rule applies to a node.
enum RuleFailure {
    /// `blamed_node` is the index of the node to report, if that is an earlier one.
    Refused { reason: Reason, blamed_node: Option<usize> },
    /// It is a scan that may stream once it is unrolled.
    NeedsUnrolling,
    /// It is a scatter that may stream once its data are sliced to the frames that it writes.
    NeedsSlicing(scatter::ScatterRegion),
}

impl From<Reason> for RuleFailure {
    fn from(reason: Reason) -> Self {
        RuleFailure::Refused { reason, blamed_node: None }
    }
}

type RuleResult<T = RuleMatch> = Result<T, RuleFailure>;

impl RuleMatch {
    fn new(
        rule: StreamRule,
        rate: Rate,
        dependencies: Vec<Dependency>,
        outputs: Vec<Availability>,
    ) -> Self {
        let info = NodeInfo {
            rule,
            routes: Vec::new(),
            dependencies,
            rate,
            is_lazy: false,
            score_role: ScoreRole::Independent,
            softmax_checks: Vec::new(),
        };
        Self { info, outputs }
    }

    /// For a node with one output, whose only time axis is `time`.
    fn per_frame(rule: StreamRule, dependencies: Vec<Dependency>, time: TimeAxis) -> Self {
        let rate = Rate::PerFrame(time.len.clone());
        Self::new(rule, rate, dependencies, vec![Availability::PerFrame(vec![time])])
    }
}

/// Analyzes `graph`. `time_axes` has the time axis of each input, or `None` for an unused input.
pub(crate) fn analyze_graph(graph: &Graph, time_axes: &[Option<usize>]) -> Result<StreamAnalysis> {
    let mut graph = graph.clone();
    loop {
        let mut analysis = analyze_inputs(graph, time_axes)?;
        analysis.clock.find_valid_ticks(analysis.graph.guards())?;
        let Err((node_index, failure)) = analysis.analyze_nodes() else {
            analysis.cached_values = analysis.find_cached_values();
            return analysis.check_outputs().map(|()| analysis);
        };
        graph = match failure {
            RuleFailure::NeedsUnrolling => control_flow::unroll_scan(&analysis.graph, node_index)?,
            RuleFailure::NeedsSlicing(region) => {
                scatter::slice_scatter(&analysis, node_index, &region)?
            }
            RuleFailure::Refused { reason, blamed_node } => {
                let node = &analysis.graph.nodes()[blamed_node.unwrap_or(node_index)];
                return Err(analysis.create_refusal(reason, node));
            }
        };
    }
}

/// Returns an analysis in which only the streamed inputs have time axes.
fn analyze_inputs(graph: Graph, time_axes: &[Option<usize>]) -> Result<StreamAnalysis> {
    let (mut inputs, mut symbols) = (Vec::new(), Vec::new());
    for (port, axis) in graph.inputs().iter().zip(time_axes) {
        let (Some(axis), shape) = (*axis, graph.shape(port.value)) else { continue };
        let symbolic_count = shape.iter().filter(|dim| dim.known().is_none()).count();
        let Some(symbol) = shape.get(axis).and_then(Dim::as_symbol).filter(|_| symbolic_count == 1)
        else {
            return Err(Error::Refused(format!(
                "input {:?}, {}, must have the stream's length on axis {axis} and on no other",
                port.name,
                graph.ty(port.value)
            )));
        };
        inputs.push(port.value);
        symbols.push(symbol.clone());
    }
    let clock = Clock::new(&symbols, graph.guards());
    let mut analysis = StreamAnalysis::new(graph, clock, inputs.clone());
    for (input, &axis) in inputs.into_iter().zip(time_axes.iter().flatten()) {
        let time = analysis
            .create_time_axis(input, axis, 1)
            .map_err(|_| Error::Refused("the ratio of the inputs' rates is too large".into()))?;
        analysis.availabilities[input.index()] = Availability::PerFrame(vec![time]);
    }
    Ok(analysis)
}

impl StreamAnalysis {
    /// Refuses an output whose chunks cannot be concatenated along one axis.
    fn check_outputs(&self) -> Result<()> {
        for port in self.graph.outputs() {
            let reason = match self.time_axes(port.value) {
                [] | [TimeAxis { outer_len: 1, .. }] => continue,
                [_] => Reason::FoldedTimeAxis,
                _ => Reason::TwoTimeAxes,
            };
            if let Some(node) = self.graph.producer(port.value) {
                return Err(self.create_refusal(reason, node));
            }
        }
        Ok(())
    }

    /// Returns an error that names `node`, and the earliest ancestor to which `reason` traces back.
    fn create_refusal(&self, reason: Reason, node: &Node) -> Error {
        let is_affected = |&&value: &&Value| match reason {
            Reason::FoldedTimeAxis => self.time_axes(value).iter().any(|time| time.outer_len > 1),
            Reason::TwoTimeAxes | Reason::UnmaskedAttention => self.time_axes(value).len() > 1,
            Reason::UsesFinalValue => *self.availability(value) == Availability::AtEnd,
            _ => false,
        };
        let find_parent =
            |node: &&Node| self.graph.producer(*node.inputs.iter().find(is_affected)?);
        let root_cause =
            std::iter::successors(Some(node), find_parent).last().map(|node| &node.origin);
        reason.into_error(&node.origin, root_cause.filter(|&origin| *origin != node.origin))
    }

    /// Fills `node_infos` and `availabilities`, or returns the index of the first node without a rule.
    fn analyze_nodes(&mut self) -> Result<(), (usize, RuleFailure)> {
        let mut lazy_depths = vec![0; self.graph.value_count()];
        for node_index in 0..self.graph.nodes().len() {
            let node = &self.graph.nodes()[node_index].clone();
            let RuleMatch { mut info, outputs } =
                self.match_rule(node).map_err(|failure| (node_index, failure))?;
            let depth =
                node.inputs.iter().map(|value| lazy_depths[value.index()]).max().unwrap_or(0);
            if matches!(&outputs[..], [Availability::PerFrame(axes), ..] if axes.len() > 1) {
                if depth >= 2 * MAX_LAZY_DEPTH {
                    return Err((node_index, Reason::TwoTimeAxes.into()));
                }
                (info.is_lazy, info.score_role) = (true, self.classify_score_node(node));
            } else {
                info.is_lazy = depth < MAX_LAZY_DEPTH && self.is_function_of_position(node, &info);
            }
            for (value, availability) in node.outputs.iter().zip(outputs) {
                self.availabilities[value.index()] = availability;
                lazy_depths[value.index()] = if info.is_lazy { depth + 1 } else { 0 };
            }
            self.node_infos.push(info);
        }
        Ok(())
    }

    /// Whether each output frame of `node` is the same function of its position alone.
    fn is_function_of_position(&self, node: &Node, info: &NodeInfo) -> bool {
        let is_time_invariant = matches!(
            info.rule,
            StreamRule::Framewise
                | StreamRule::Slice { .. }
                | StreamRule::Reshape(_)
                | StreamRule::Identity { .. }
                | StreamRule::Positions
                | StreamRule::TableLookup { .. }
                | StreamRule::CompareLength { .. }
        );
        let needs_no_history =
            |&value: &Value| self.time_axes(value).is_empty() || self.is_lazy(value);
        is_time_invariant && node.outputs.len() == 1 && node.inputs.iter().all(needs_no_history)
    }

    fn match_rule(&mut self, node: &Node) -> RuleResult {
        let has_time_axis = node.inputs.iter().any(|&value| !self.time_axes(value).is_empty());
        let reason =
            if has_time_axis { Reason::LengthDependentLayout } else { Reason::IrregularRate };
        let mut has_growing_output = false;
        let output_dims = node.outputs.iter().flat_map(|&value| self.graph.shape(value));
        for dim in output_dims.filter(|dim| dim.known().is_none()) {
            has_growing_output |= self.clock.analyze_length(dim).ok_or(reason)?.is_growing();
        }
        if !has_time_axis && !has_growing_output {
            return Ok(self.match_without_time_axis(node));
        }
        if let Some(matched) = self.match_positional(node)? {
            return Ok(matched);
        }
        if let Some(matched) = self.match_temporal(node)? {
            return Ok(matched);
        }
        match node.op {
            Op::Scan(_) | Op::If { .. } => self.match_control_flow(node),
            _ => self.match_framewise(node),
        }
    }

    /// For a node whose operands and outputs have no time axis.
    fn match_without_time_axis(&self, node: &Node) -> RuleMatch {
        let operands_with = |availability: Availability| {
            node.inputs
                .iter()
                .copied()
                .filter(move |&value| *self.availability(value) == availability)
        };
        let prefix_operands = operands_with(Availability::AfterPrefix);
        let (availability, rate, dependencies) =
            if operands_with(Availability::AtEnd).next().is_some() || !node.op.is_concrete() {
                let dependencies = prefix_operands.map(|value| Dependency::Suffix(value, 1));
                (Availability::AtEnd, Rate::AtEnd, dependencies.collect())
            } else if prefix_operands.clone().next().is_some() {
                let dependencies = prefix_operands.map(|value| Dependency::Prefix(value, 1));
                (Availability::AfterPrefix, Rate::Once, dependencies.collect())
            } else {
                (Availability::Static, Rate::Unscheduled, Vec::new())
            };
        RuleMatch::new(
            StreamRule::NoTimeAxis,
            rate,
            dependencies,
            vec![availability; node.outputs.len()],
        )
    }

    /// Returns the dependencies on `operand` of a node that reads it through `field`.
    fn list_dependencies(
        &self,
        operand: Value,
        field: ReceptiveField,
    ) -> RuleResult<Vec<Dependency>> {
        Ok(match self.availability(operand) {
            Availability::Static => Vec::new(),
            Availability::AfterPrefix => {
                vec![Dependency::Prefix(operand, 1), Dependency::Suffix(operand, 1)]
            }
            Availability::PerFrame(_) => vec![Dependency::Frames(operand, field)],
            Availability::AtEnd => return Err(Reason::UsesFinalValue.into()),
        })
    }

    /// Like [`list_dependencies`](Self::list_dependencies), for all of `operands`.
    fn list_all_dependencies(
        &self,
        operands: &[Value],
        field: ReceptiveField,
    ) -> RuleResult<Vec<Dependency>> {
        let mut dependencies = Vec::new();
        for &operand in operands {
            dependencies.extend(self.list_dependencies(operand, field)?);
        }
        Ok(dependencies)
    }

    /// Interprets `axis` of `value` as `outer_len` sequences.
    fn create_time_axis(
        &mut self,
        value: Value,
        axis: usize,
        outer_len: usize,
    ) -> RuleResult<TimeAxis> {
        let dim = self.graph.shape(value)[axis].div_exact(&outer_len.into());
        let len = self.clock.analyze_length(&dim.ok_or(Reason::LengthDependentLayout)?);
        let len = len.filter(|len| len.is_growing() && len.is_monotonic);
        Ok(TimeAxis { axis, outer_len, len: len.ok_or(Reason::IrregularRate)? })
    }

    fn analyze_length(&mut self, dim: &Dim) -> RuleResult<Arc<StreamLength>> {
        Ok(self.clock.analyze_length(dim).ok_or(Reason::IrregularRate)?)
    }
}
