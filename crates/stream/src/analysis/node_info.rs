//! The result of the analysis, which the schedule and the step builder read.

use std::sync::Arc;

use pulsenn_graph::{Def, Graph, Guard, Op, Value};

use super::{AffineBound, History, ReceptiveField, ScoreRole, SoftmaxCheck};
use crate::schedule::clock::{Clock, StreamLength};

/// An axis of `outer_len * len` elements, which holds `outer_len` consecutive sequences.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TimeAxis {
    pub axis: usize,
    pub outer_len: usize,
    pub len: Arc<StreamLength>,
}

/// When a value can be computed.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Availability {
    /// Before the stream starts.
    Static,
    /// After a fixed number of frames. The schedule counts it as one frame without an axis.
    AfterPrefix,
    /// Frame by frame. Attention scores have two time axes, and every other value has one. A
    /// "time index" is an index into this list.
    PerFrame(Vec<TimeAxis>),
    /// When the stream ends.
    AtEnd,
}

/// What a node waits for, and what must be retained for it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Dependency {
    /// For each output frame, a receptive field of the value.
    Frames(Value, ReceptiveField),
    /// This many first frames of the value, before any output frame.
    Prefix(Value, i64),
    /// This many most recent frames of the value, at all times.
    Suffix(Value, i64),
    /// For each output frame, that the length exceeds the bound.
    Length(Arc<StreamLength>, AffineBound),
}

/// How a step computes a node's output frames.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum StreamRule {
    /// Neither the operands nor the outputs have a time axis.
    NoTimeAxis,
    /// The node's operator is applied to the same frames of its operands.
    Framewise,
    /// The node's operator is applied to a sliding window of its first operand.
    Windowed(ReceptiveField),
    /// A slice along a time axis.
    Slice { time_index: usize, start: i64, step: i64 },
    /// The output equals `operand`, which is computed from positions.
    Identity { operand: usize },
    /// A reshape that changes the size of a frame.
    Reshape(ReceptiveField),
    /// Padding along time. The right padding is computed from the last `suffix_len` frames.
    Pad { before: i64, suffix_len: i64 },
    /// A concatenation along time, in which `before` other frames precede `streamed_operand`.
    Concat { streamed_operand: usize, before: i64 },
    /// Each frame's position.
    Positions,
    /// A slice of a static axis, such as a position table's, which becomes a time axis.
    TableLookup { time_index: usize, start: i64, step: i64 },
    /// A gather along time by indices that are computed from positions and lie in `field`.
    /// `is_exact` is false if a float is rounded to compute them.
    Gather { field: ReceptiveField, is_exact: bool },
    /// A scatter that writes each frame of its updates to the same frame of its data. Its indices
    /// are concatenated from components, of which `time_component` holds the positions.
    Scatter { time_component: usize },
    /// Positions that are clamped to the length or compared with it.
    CompareLength { position_operand: usize },
    /// An RNN or scan along time, whose initial states are `state_operands`.
    Recurrent { state_operands: Vec<usize> },
    /// A cumulative sum along time.
    CumSum,
    /// A reduction over time, or a matmul that contracts it.
    ReduceOverTime,
    /// A selection from this many first frames.
    Prefix(i64),
    /// A selection from this many last frames.
    Suffix(i64),
    /// A softmax over keys, of which a step sees only the attention window.
    Softmax { key_time_index: usize },
    /// A sum over a window of keys. In its routes, time index 0 is the query and 1 is the key.
    Attention(ReceptiveField),
}

impl StreamRule {
    /// Whether the node carries an accumulator or a recurrent state from step to step.
    pub fn has_state(&self) -> bool {
        matches!(self, Self::Recurrent { .. } | Self::CumSum | Self::ReduceOverTime)
    }
}

/// How a node advances as input arrives.
#[derive(Clone, Debug)]
pub(crate) enum Rate {
    /// It is static, or has two time axes and is computed by its consumer.
    Unscheduled,
    /// It runs once, when its dependencies are met.
    Once,
    /// It processes this many frames in total.
    PerFrame(Arc<StreamLength>),
    /// It runs in the final step.
    AtEnd,
}

/// What the analysis has found for one node.
#[derive(Clone, Debug)]
pub(crate) struct NodeInfo {
    pub rule: StreamRule,
    /// For each time axis of each operand, the node's own time index that it maps to.
    pub routes: Vec<Vec<usize>>,
    pub dependencies: Vec<Dependency>,
    pub rate: Rate,
    /// Whether each consumer recomputes the frames that it needs, so that no history is stored.
    pub is_lazy: bool,
    pub score_role: ScoreRole,
    /// For an attention sum, the run-time checks of the softmaxes that it uses.
    pub softmax_checks: Vec<SoftmaxCheck>,
}

/// A graph with the availability of each value and the streaming rule of each node.
pub(crate) struct StreamAnalysis {
    pub graph: Graph,
    pub clock: Clock,
    pub streamed_inputs: Vec<Value>,
    /// By value index.
    pub availabilities: Vec<Availability>,
    /// By node index.
    pub node_infos: Vec<NodeInfo>,
    /// The values that have a KV cache.
    pub cached_values: Vec<Value>,
    /// Limits on the length under which the analysis holds, in addition to the graph's guards.
    pub length_limits: Vec<Guard>,
}

impl StreamAnalysis {
    /// An analysis in which every value is still static.
    pub fn new(graph: Graph, clock: Clock, streamed_inputs: Vec<Value>) -> Self {
        Self {
            availabilities: vec![Availability::Static; graph.value_count()],
            graph,
            clock,
            streamed_inputs,
            node_infos: Vec::new(),
            cached_values: Vec::new(),
            length_limits: Vec::new(),
        }
    }

    pub fn availability(&self, value: Value) -> &Availability {
        &self.availabilities[value.index()]
    }

    /// The time axes of `value`, in axis order.
    pub fn time_axes(&self, value: Value) -> &[TimeAxis] {
        match self.availability(value) {
            Availability::PerFrame(axes) => axes,
            _ => &[],
        }
    }

    /// The index of the node that defines `value`.
    pub fn producer_index(&self, value: Value) -> Option<usize> {
        match self.graph.def(value) {
            Def::Node(node_index, _) => Some(*node_index),
            _ => None,
        }
    }

    /// The analysis of the node that defines `value`.
    pub fn producer_info(&self, value: Value) -> Option<&NodeInfo> {
        self.producer_index(value).map(|node_index| &self.node_infos[node_index])
    }

    pub fn is_lazy(&self, value: Value) -> bool {
        self.producer_info(value).is_some_and(|info| info.is_lazy)
    }

    /// Returns one value for each component of a scatter's `indices`, if they are a concatenation
    /// of single components.
    pub fn split_scatter_indices(&self, indices: Value) -> Option<Vec<Value>> {
        let axis = self.graph.ty(indices).rank().checked_sub(1)?;
        let concat = self.graph.producer(indices).filter(|node| node.op == Op::Concat { axis });
        let components = concat.map_or(vec![indices], |node| node.inputs.clone());
        components.iter().all(|&value| self.graph.shape(value)[axis].is(1)).then_some(components)
    }

    /// Whether some attention stores its keys as `history`.
    pub fn has_attention_history(&self, history: History) -> bool {
        let mut rules = self.node_infos.iter().map(|info| &info.rule);
        rules.any(|rule| matches!(rule, StreamRule::Attention(field) if field.history == history))
    }
}
