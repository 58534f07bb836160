//! Builds the step graph that advances a stream from one tick to another.
//!
//! A "model value" belongs to the analyzed graph, and a "step value" to the graph being built.

mod frames;
mod kv_cache;
mod nodes;
mod softmax_check;
mod state;

use pulsenn_graph::{Bindings, Builder, DType, Error, Graph, Result, Type, Value, ensure};
use rustc_hash::FxHashMap;

use crate::analysis::{Availability, Rate, Span, StreamAnalysis};
use crate::kv_cache::{IndexConstants, KvCacheLayout};
use crate::schedule::Progress;

/// Where in the stream a step can run.
#[derive(Clone, Copy)]
pub(crate) enum StepPosition<'a> {
    /// Only at the ticks that it is built for.
    Fixed,
    /// At those ticks, or any multiple of `period` ticks later. That multiple is the period index.
    Repeating { period: i64 },
    /// At the end of the stream, for inputs that have these lengths.
    Final(&'a Bindings),
}

/// What to build a step for.
#[derive(Clone, Copy)]
pub(crate) struct StepSpec<'a> {
    pub before: &'a Progress,
    pub after: &'a Progress,
    /// The progress at which the KV caches and the growing windows are full.
    pub at_capacity: &'a Progress,
    pub position: StepPosition<'a>,
}

/// A step's input that takes frames of a streamed input.
pub(crate) struct ChunkInput {
    /// The index among the streamed inputs.
    pub input_index: usize,
    pub frame_count: usize,
}

/// A step's output that holds some or all of a model output.
pub(crate) struct ResultOutput {
    /// The index among the model's outputs.
    pub output_index: usize,
    pub shape: Vec<usize>,
}

/// The inputs and outputs of a step graph.
///
/// The inputs are the state, the chunks and the period index, in that order. The outputs are the
/// next state, the results and the failure flags. The state starts with the KV caches.
pub(crate) struct StepPorts {
    /// The size of each state tensor before and after the step. It is 0 for a KV cache.
    pub state_input_bytes: Vec<usize>,
    pub state_output_bytes: Vec<usize>,
    pub chunks: Vec<ChunkInput>,
    pub results: Vec<ResultOutput>,
    /// Whether the step has the period index input, one `I64`. It needs that to compute positions.
    pub has_period_index: bool,
    /// The error for each failure flag. The flags are one `F32` vector, present if there are any.
    pub failures: Vec<Error>,
}

impl StepPorts {
    /// The input index of `chunks[index]`. The period index follows the last chunk.
    #[inline]
    pub fn chunk_port(&self, index: usize) -> usize {
        self.state_input_bytes.len() + index
    }

    /// The output index of `results[index]`. The failure flags follow the last result.
    #[inline]
    pub fn result_port(&self, index: usize) -> usize {
        self.state_output_bytes.len() + index
    }
}

/// A step as an ordinary graph without symbolic dims.
pub(crate) struct StepGraph {
    pub graph: Graph,
    pub caches: Vec<KvCacheLayout>,
    pub ports: StepPorts,
}

/// A step value that holds consecutive frames of a model value.
#[derive(Clone, Copy)]
struct FrameBuffer {
    frames: Value,
    first_frame: i64,
}

struct StepBuilder<'a> {
    analysis: &'a StreamAnalysis,
    spec: StepSpec<'a>,
    builder: Builder,
    /// By index of a model value without a time axis, its step value.
    untimed_values: Vec<Option<Value>>,
    /// By index of a model value with a time axis, its history followed by its new frames.
    frame_buffers: Vec<Option<FrameBuffer>>,
    /// For a model value that has a KV cache, that cache after the writes emitted so far.
    caches: FxHashMap<Value, Value>,
    /// By node index, its recurrent states or its accumulator.
    node_states: Vec<Vec<Value>>,
    /// The spans of lazy model values that have been emitted.
    lazy_values: FxHashMap<(Value, Vec<Span>), Value>,
    /// Like `lazy_values`, with attention scores replaced by zero.
    biases: FxHashMap<(Value, Vec<Span>), Value>,
    /// One-element vectors that are nonzero if the step must fail, each with its error.
    failure_flags: Vec<(Value, Error)>,
    index_constants: IndexConstants,
    period_index: Option<Value>,
}

impl StepGraph {
    pub fn build(analysis: &StreamAnalysis, spec: StepSpec<'_>) -> Result<Self> {
        let value_count = analysis.graph.value_count();
        let mut step = StepBuilder {
            analysis,
            spec,
            builder: Builder::new(),
            untimed_values: vec![None; value_count],
            frame_buffers: vec![None; value_count],
            caches: FxHashMap::default(),
            node_states: vec![Vec::new(); analysis.node_infos.len()],
            lazy_values: FxHashMap::default(),
            biases: FxHashMap::default(),
            failure_flags: Vec::new(),
            index_constants: IndexConstants::default(),
            period_index: None,
        };
        let caches = step.add_cache_inputs()?;
        let mut state_input_bytes = vec![0; caches.len()];
        state_input_bytes.extend(step.add_state_inputs());
        let chunks = step.add_chunk_inputs()?;
        let chunk_ports = &step.builder.inputs()[state_input_bytes.len()..][..chunks.len()];
        let chunk_values: Vec<_> = chunk_ports.iter().map(|port| port.value).collect();
        for (node_index, node) in analysis.graph.nodes().iter().enumerate() {
            step.builder.set_origin(node.origin.clone());
            step.advance_node(node_index).map_err(|error| error.with_origin(&node.origin))?;
        }
        step.add_cache_outputs();
        let mut state_output_bytes = vec![0; caches.len()];
        if !step.is_final() {
            state_output_bytes.extend(step.add_state_outputs()?);
        }
        let results = step.add_result_outputs()?;
        let failures = step.add_failure_output(&chunk_values)?;
        let has_period_index = step.period_index.is_some();
        let graph = step.builder.finish();
        graph.verify()?;
        let ports = StepPorts {
            state_input_bytes,
            state_output_bytes,
            chunks,
            results,
            has_period_index,
            failures,
        };
        Ok(Self { graph, caches, ports })
    }
}

impl<'a> StepBuilder<'a> {
    /// The lengths of the inputs, which only the final step knows.
    fn final_lengths(&self) -> Option<&'a Bindings> {
        if let StepPosition::Final(lengths) = self.spec.position { Some(lengths) } else { None }
    }

    fn is_final(&self) -> bool {
        self.final_lengths().is_some()
    }

    /// The frames of the model value `value` that this step produces.
    fn new_frames(&self, value: Value) -> Span {
        Span::new(self.spec.before.produced(value), self.spec.after.produced(value))
    }

    fn add_chunk_inputs(&mut self) -> Result<Vec<ChunkInput>> {
        let (mut ports, mut chunks) = (Vec::new(), Vec::new());
        for (input_index, &input) in self.analysis.streamed_inputs.iter().enumerate() {
            let frame_count = self.new_frames(input).len();
            if frame_count > 0 {
                let ty = self
                    .analysis
                    .graph
                    .ty(input)
                    .with_axis(self.analysis.time_axes(input)[0].axis, frame_count);
                ty.validate()?;
                chunks.push((input, self.builder.input("chunk", ty)));
                ports.push(ChunkInput { input_index, frame_count: frame_count as usize });
            }
        }
        // Appending to a KV cache declares the period index, which must follow all chunks.
        for (input, chunk) in chunks {
            self.append_frames(input, chunk)?;
        }
        Ok(ports)
    }

    /// Emits the frames that node `node_index` produces in this step, if any.
    fn advance_node(&mut self, node_index: usize) -> Result<()> {
        let (node, info) =
            (&self.analysis.graph.nodes()[node_index], &self.analysis.node_infos[node_index]);
        let [before, after] =
            [self.spec.before, self.spec.after].map(|progress| progress.processed[node_index]);
        let span = Span::new(before.unwrap_or(0), after.unwrap_or(0));
        ensure!(
            span.start <= span.end,
            "its frame count decreases from {} to {} as the stream grows",
            span.start,
            span.end
        );
        let runs_in_step = match info.rate {
            _ if info.is_lazy => false,
            Rate::Unscheduled => true,
            Rate::AtEnd => self.is_final(),
            _ if info.rule.has_state() => after.is_some(),
            _ => !span.is_empty(),
        };
        if !runs_in_step {
            return Ok(());
        }
        let outputs = match info.rule.has_state() {
            true => self.emit_stateful_node(node_index, span)?,
            false => self.emit_node(node_index, &[span])?.into_iter().map(Some).collect(),
        };
        for (&model_value, step_value) in node.outputs.iter().zip(outputs) {
            match (self.analysis.availability(model_value), step_value) {
                (Availability::PerFrame(_), Some(frames)) => {
                    self.append_frames(model_value, frames)?
                }
                _ => self.untimed_values[model_value.index()] = step_value,
            }
        }
        Ok(())
    }

    fn add_result_outputs(&mut self) -> Result<Vec<ResultOutput>> {
        let mut results = Vec::new();
        for (output_index, port) in self.analysis.graph.outputs().iter().enumerate() {
            let span = self.new_frames(port.value);
            let value = match self.analysis.availability(port.value) {
                Availability::PerFrame(_) if span.is_empty() => continue,
                Availability::PerFrame(_) => self.emit_value(port.value, &[span])?,
                _ if self.is_final() => self.emit_value(port.value, &[])?,
                _ => continue,
            };
            let shape = self.builder.ty(value).static_shape().unwrap_or_default();
            results.push(ResultOutput { output_index, shape });
            self.builder.output(&port.name, value);
        }
        Ok(results)
    }

    /// Returns the period index input, declaring it on first use.
    fn emit_period_index(&mut self) -> Value {
        let builder = &mut self.builder;
        *self
            .period_index
            .get_or_insert_with(|| builder.input("period index", Type::new(DType::I64, [1])))
    }
}
