//! The runner: one stream's input queues, state and outputs.

mod backend;
mod batch;
mod compiled_step;
mod finish;
mod frame_queue;
mod limits;
mod plan;
mod prepare;
mod steps;

use std::sync::Arc;

pub use backend::{Backend, Program};
pub use batch::{BatchMembers, BatchScheduler, StagedStep};
pub use compiled_step::CompiledStep;
pub use frame_queue::FrameQueue;
pub use limits::Limits;
pub use plan::Plan;
use plan::{PlannedStep, StepKey};
use pulsenn_graph::{Tensor, TensorView};

use crate::schedule::Progress;
use crate::step::ChunkInput;
use crate::{Error, Result};

/// One stream of a [`Plan`]. A clone is a snapshot.
pub struct Runner<P: Program> {
    plan: Arc<Plan<P>>,
    limits: Limits,
    /// The ticks that steps have consumed, or `None` before the first step.
    tick: Option<i64>,
    /// How far the current push advances, or `None` if the input does not complete the first step.
    target: Option<PushTarget>,
    /// The tick at which the most recently staged steady step ends.
    staged_end_tick: i64,
    /// The tick at which the KV caches and the growing windows are full.
    capacity_tick: i64,
    /// The most frames of the first input that the stream may take.
    max_frame_count: i64,
    inputs: Vec<FrameQueue>,
    outputs: Vec<OutputBuffer>,
    /// The state apart from KV caches, while the arena does not hold it.
    external_state: Vec<u8>,
    arena: P::Arena,
    /// The step that the arena is initialized for.
    current_step: Option<Arc<PlannedStep<P>>>,
    /// The period count of `current_step`, if it is steady and the arena holds the state.
    loaded_period_count: Option<i64>,
    /// Whether the last push left its results in the arena, instead of in `outputs`.
    outputs_in_arena: bool,
    /// Steps that this stream can reuse without locking the plan's cache.
    retained_steps: Vec<(StepKey, Arc<PlannedStep<P>>)>,
    /// The number of steady periods in the last push that had any.
    previous_period_count: i64,
}

#[derive(Clone, Copy)]
struct PushTarget {
    /// The last step boundary that the queued input reaches.
    tick: i64,
    /// The number of steady periods up to `tick`.
    period_count: i64,
}

/// What the last call produced of one output.
#[derive(Clone)]
enum OutputBuffer {
    Frames(FrameQueue),
    /// An output without a time axis.
    Final(Option<Tensor>),
}

impl<P: Program> Clone for Runner<P> {
    fn clone(&self) -> Self {
        Self {
            plan: self.plan.clone(),
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            external_state: self.external_state.clone(),
            arena: self.arena.clone(),
            current_step: self.current_step.clone(),
            retained_steps: self.retained_steps.clone(),
            ..*self
        }
    }
}

impl<P: Program> Runner<P> {
    /// A stream at its start. It compiles each step on first use.
    pub fn new(plan: Arc<Plan<P>>, limits: Limits) -> Self {
        let analysis = &plan.analysis;
        let create_queue = |value| {
            let (ty, time) = (analysis.graph.ty(value), analysis.time_axes(value).first()?);
            Some(FrameQueue::new(ty.dtype, ty.with_axis(time.axis, 0).static_shape()?, time.axis))
        };
        let output_queues = analysis.graph.outputs().iter().map(|port| create_queue(port.value));
        Self {
            inputs: analysis
                .streamed_inputs
                .iter()
                .filter_map(|&input| create_queue(input))
                .collect(),
            outputs: output_queues
                .map(|queue| queue.map_or(OutputBuffer::Final(None), OutputBuffer::Frames))
                .collect(),
            capacity_tick: plan.choose_initial_capacity_tick(limits),
            max_frame_count: plan.max_frame_count(limits),
            plan,
            limits,
            tick: None,
            target: None,
            staged_end_tick: 0,
            external_state: Vec::new(),
            arena: P::Arena::default(),
            current_step: None,
            loaded_period_count: None,
            outputs_in_arena: false,
            retained_steps: Vec::new(),
            previous_period_count: 0,
        }
    }

    /// The plan that the stream runs.
    pub fn plan(&self) -> &Arc<Plan<P>> {
        &self.plan
    }

    /// The size of the steady state, with KV caches and growing windows at their current capacity.
    pub fn state_bytes(&self) -> usize {
        let (analysis, at_capacity) =
            (&self.plan.analysis, self.plan.compute_capacity_progress(self.capacity_tick));
        let steady_state =
            Progress::within_capacity(analysis, self.plan.schedule.steady_tick, &at_capacity);
        analysis.count_state_bytes(&steady_state, &at_capacity)
    }

    /// Starts a new signal. The capacity of the state is kept.
    pub fn reset(&mut self) {
        (self.tick, self.loaded_period_count, self.target) = (None, None, None);
        self.clear_caches();
        self.inputs.iter_mut().for_each(FrameQueue::clear);
        self.clear_outputs();
    }

    /// What the last call produced of the graph's output `index`.
    #[inline]
    pub fn output(&self, index: usize) -> Option<TensorView<'_>> {
        match (self.outputs.get(index)?, &self.current_step) {
            (OutputBuffer::Frames(_), Some(step)) if self.outputs_in_arena => {
                let result_index =
                    step.ports.results.iter().position(|result| result.output_index == index)?;
                self.plan.view_result(step, &self.arena, result_index).ok()
            }
            (OutputBuffer::Frames(queue), _) => queue.view(),
            (OutputBuffer::Final(tensor), _) => tensor.as_ref().map(Tensor::view),
        }
    }

    /// Takes one chunk of each streamed input, and runs every step that `chunks` complete.
    ///
    /// # Errors
    /// After an [`Error::Input`] the stream is unchanged. After any other error it needs a reset.
    pub fn push<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        chunks: &[TensorView<'_>],
    ) -> Result<()> {
        if self.try_run_loaded_step(chunks)? {
            return Ok(());
        }
        self.enqueue_chunks(chunks)?;
        while self.stage_next_step(backend, &mut |_| {})? {
            self.staged_step().map_or(Ok(()), |staged| staged.step.program.run(staged.arena))?;
            self.collect_outputs()?;
        }
        Ok(())
    }

    /// Starts a push whose steps the caller runs, through [`stage_next_step`](Self::stage_next_step).
    pub fn enqueue_chunks(&mut self, chunks: &[TensorView<'_>]) -> Result<()> {
        let (input_tick, schedule) = (self.validate_chunks(chunks)?, &self.plan.schedule);
        let start_tick = self.tick.unwrap_or(0).max(schedule.steady_tick);
        self.target = schedule
            .find_last_boundary(input_tick)
            .map(|tick| PushTarget { tick, period_count: (tick - start_tick) / schedule.period });
        self.clear_outputs();
        self.append_to_queues(chunks);
        Ok(())
    }

    /// `chunks` must have been validated.
    fn append_to_queues(&mut self, chunks: &[TensorView<'_>]) {
        for (queue, chunk) in self.inputs.iter_mut().zip(chunks) {
            queue.push_frames(queue.count_frames(chunk).unwrap_or(0), chunk.bytes());
        }
    }

    /// The fast path: if `chunks` are exactly the inputs of the loaded steady step, runs it without
    /// any queue and returns true.
    #[inline]
    fn try_run_loaded_step(&mut self, chunks: &[TensorView<'_>]) -> Result<bool> {
        let (Some(period_count), Some(step), Some(tick)) =
            (self.loaded_period_count, &self.current_step, self.tick)
        else {
            return Ok(false);
        };
        let end_tick = tick + period_count * self.plan.schedule.period;
        let matches_port =
            |((queue, chunk), port): ((&FrameQueue, &TensorView<'_>), &ChunkInput)| {
                queue.is_empty() && queue.count_frames(chunk) == Some(port.frame_count)
            };
        if end_tick * self.plan.analysis.clock.hops[0] > self.max_frame_count
            || end_tick > self.capacity_tick
            || chunks.len() != self.inputs.len()
            || !self.inputs.iter().zip(chunks).zip(&step.ports.chunks).all(matches_port)
        {
            return Ok(false);
        }
        for (index, chunk) in chunks.iter().enumerate() {
            step.program()
                .input(&mut self.arena, step.ports.chunk_port(index))
                .copy_from_slice(chunk.bytes());
        }
        step.set_period_index(&mut self.arena, &self.plan.schedule, tick);
        self.staged_end_tick = end_tick;
        step.program().run(&mut self.arena)?;
        step.check_failure_flags(&self.arena)?;
        (self.tick, self.outputs_in_arena, self.previous_period_count) =
            (Some(end_tick), true, period_count);
        Ok(true)
    }

    /// Checks the types and the total length, and returns the tick that all inputs reach with `chunks`.
    fn validate_chunks(&self, chunks: &[TensorView<'_>]) -> Result<i64> {
        let (analysis, expected_count, actual_count) =
            (&self.plan.analysis, self.inputs.len(), chunks.len());
        if expected_count != actual_count {
            return Err(Error::Input(format!(
                "expected {expected_count} chunks, got {actual_count}"
            )));
        }
        let (mut tick, mut first_input_frames, hops) = (i64::MAX, i64::MAX, &analysis.clock.hops);
        for (index, (queue, chunk)) in self.inputs.iter().zip(chunks).enumerate() {
            let Some(chunk_len) = queue.count_frames(chunk) else {
                let port = analysis
                    .graph
                    .inputs()
                    .iter()
                    .find(|port| port.value == analysis.streamed_inputs[index]);
                let (name, expected) =
                    (port.map_or("", |port| &port.name), queue.format_chunk_type());
                let (dtype, shape) = (chunk.dtype(), chunk.shape());
                return Err(Error::Input(format!(
                    "input {name:?} must be {expected}, got {dtype}{shape:?}"
                )));
            };
            let frame_count = self.count_received_frames(index) + chunk_len as i64;
            tick = tick.min(frame_count / hops[index]);
            first_input_frames =
                first_input_frames.min(frame_count.saturating_mul(hops[0]) / hops[index]);
        }
        if first_input_frames > self.max_frame_count {
            return Err(self.plan.create_length_error(self.limits));
        }
        Ok(tick)
    }

    /// Returns the consumed and the queued frames of streamed input `index`.
    fn count_received_frames(&self, index: usize) -> i64 {
        self.tick.unwrap_or(0) * self.plan.analysis.clock.hops[index]
            + self.inputs[index].len() as i64
    }

    fn clear_outputs(&mut self) {
        self.outputs_in_arena = false;
        for output in &mut self.outputs {
            match output {
                OutputBuffer::Frames(queue) => queue.clear(),
                OutputBuffer::Final(tensor) => *tensor = None,
            }
        }
    }

    fn make_outputs_contiguous(&mut self) {
        for output in &mut self.outputs {
            if let OutputBuffer::Frames(queue) = output {
                queue.make_contiguous();
            }
        }
    }
}

impl OutputBuffer {
    fn append_result(&mut self, result: TensorView<'_>) -> Result<()> {
        match self {
            OutputBuffer::Final(tensor) => *tensor = Some(result.to_tensor()),
            OutputBuffer::Frames(queue) => {
                let frame_count = queue.count_frames(&result).ok_or_else(|| {
                    let (actual, expected) = (result.shape(), queue.format_chunk_type());
                    Error::Input(format!("the stream is too short: an output has the shape {actual:?}, expected {expected}"))
                })?;
                queue.push_frames(frame_count, result.bytes());
            }
        }
        Ok(())
    }
}

/// Splits `state` into tensors of `byte_counts`, growing it if necessary. Yields each with its slot.
fn split_state<'a>(
    state: &'a mut Vec<u8>,
    byte_counts: &'a [usize],
) -> impl Iterator<Item = (usize, &'a mut [u8])> {
    state.resize(state.len().max(byte_counts.iter().sum()), 0);
    let mut rest = state.as_mut_slice();
    byte_counts.iter().filter_map(move |&byte_count| rest.split_off_mut(..byte_count)).enumerate()
}
