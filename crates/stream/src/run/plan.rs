//! What all streams of one graph share: its analysis, its schedule and its compiled steps.

use std::sync::Arc;

use pulsenn_graph::{Bindings, Graph, Port};

use super::{Backend, Program};
use crate::analysis::{History, StreamAnalysis, StreamRule, analyze_graph};
use crate::schedule::clock::scale_floor;
use crate::schedule::timing::compute_timings;
use crate::schedule::{Progress, Schedule};
use crate::step::{StepGraph, StepPorts, StepPosition, StepSpec};
use crate::{CompiledStep, Error, LruCache, Result, Timing};

/// Compiled steps that a plan caches. A stream also retains those that it uses.
const MAX_CACHED_STEPS: usize = 48;
/// The target element count of the largest value in a long step, so that it fits in the L2 cache.
const TARGET_STEP_ELEMENTS: i64 = 1 << 18;
/// The bounds on the periods in a long step. The lower one still gives a GEMM enough rows.
const MIN_LONG_STEP_PERIODS: i64 = 16;
const MAX_LONG_STEP_PERIODS: i64 = 4096;
/// The most periods in a step with attention, whose scores grow with the square of that number.
const MAX_ATTENTION_PERIODS: i64 = 64;

/// Identifies a step. Its KV caches and growing windows are full at `capacity_tick`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StepKey {
    /// From `start_tick`, or `None` for the first step, to an `end_tick` no later than the steady tick.
    WarmUp { start_tick: Option<i64>, end_tick: i64, capacity_tick: i64 },
    /// `period_count` periods of a stream in steady state.
    SteadyState { period_count: i64, capacity_tick: i64 },
}

/// A compiled step with the description of its ports.
pub(super) struct PlannedStep<P> {
    pub compiled: Arc<CompiledStep<P>>,
    pub capacity_tick: i64,
    pub ports: StepPorts,
}

/// A graph that is known to stream.
pub struct Plan<P> {
    pub(super) analysis: StreamAnalysis,
    pub(super) schedule: Schedule,
    /// The most periods in one step, a power of two.
    pub(super) max_step_periods: i64,
    pub(super) has_kv_cache: bool,
    pub(super) has_growing_window: bool,
    timings: Vec<Option<Timing>>,
    steps: LruCache<StepKey, Arc<PlannedStep<P>>>,
}

impl<P> Plan<P> {
    /// Analyzes `graph`, whose inputs stream along `time_axes`. Those axes must be its only symbolic
    /// dims, and an input without one must be unused.
    ///
    /// # Errors
    /// [`Error::Refused`] if an output depends on the whole input.
    pub fn new(graph: &Graph, time_axes: &[Option<usize>]) -> Result<Self> {
        if time_axes.iter().all(Option::is_none) {
            return Err(Error::Input("no input has a time axis".into()));
        }
        let mut analysis = analyze_graph(graph, time_axes)?;
        let schedule = Schedule::new(&mut analysis)?;
        Ok(Self {
            max_step_periods: choose_max_step_periods(&analysis, schedule.period),
            has_kv_cache: analysis.has_attention_history(History::KvCache),
            has_growing_window: analysis.has_attention_history(History::Growing),
            timings: compute_timings(&analysis, &schedule),
            steps: LruCache::new(MAX_CACHED_STEPS),
            analysis,
            schedule,
        })
    }

    /// The timing of each of the graph's outputs, or `None` for one without a time axis.
    pub fn timings(&self) -> &[Option<Timing>] {
        &self.timings
    }

    /// The frames of each streamed input in one period, which is the shortest step.
    pub fn hop(&self) -> Vec<usize> {
        self.analysis.clock.hops.iter().map(|hop| (hop * self.schedule.period) as usize).collect()
    }

    pub(super) fn get_or_compile_step<B: Backend<Program = P>>(
        &self,
        backend: &B,
        key: StepKey,
    ) -> Result<Arc<PlannedStep<P>>> {
        let Schedule { steady_tick, period, .. } = self.schedule;
        self.steps.get_or_try_insert_with(key, |&key| {
            let (start_tick, end_tick, capacity_tick, position) = match key {
                StepKey::WarmUp { start_tick, end_tick, capacity_tick } => {
                    (start_tick, end_tick, capacity_tick, StepPosition::Fixed)
                }
                StepKey::SteadyState { period_count, capacity_tick } => {
                    let end_tick = steady_tick + period_count * period;
                    (Some(steady_tick), end_tick, capacity_tick, StepPosition::Repeating { period })
                }
            };
            let at_capacity = &self.compute_capacity_progress(capacity_tick);
            let progress = |tick| Progress::within_capacity(&self.analysis, tick, at_capacity);
            let before = &start_tick.map_or_else(|| Progress::initial(&self.analysis), progress);
            let spec = StepSpec { before, after: &progress(end_tick), at_capacity, position };
            self.compile_step(backend, spec, capacity_tick)
        })
    }

    /// Compiles the step from `tick` to the end of inputs that have `lengths`. Returns `None` if
    /// that step would have no results.
    pub(super) fn compile_final_step<B: Backend<Program = P>>(
        &self,
        backend: &B,
        tick: i64,
        capacity_tick: i64,
        lengths: &Bindings,
    ) -> Result<Option<Arc<PlannedStep<P>>>> {
        let (analysis, graph) = (&self.analysis, &self.analysis.graph);
        for guard in graph.guards() {
            if guard.bind(lengths).holds() != Some(true) {
                return Err(Error::Input(format!(
                    "the stream cannot end at the lengths {lengths:?}: {} needs {guard}",
                    guard.origin
                )));
            }
        }
        let at_capacity = &self.compute_capacity_progress(capacity_tick);
        let before = &Progress::within_capacity(analysis, tick, at_capacity);
        let after = &Progress::at_end(analysis, lengths);
        // The schedule is in exact arithmetic, and the final lengths are rounded as in the model.
        for value in graph.values() {
            let shape = graph.shape(value);
            if before.produced(value) > after.produced(value)
                && shape.iter().any(|dim| *dim != dim.without_rounding_errors())
            {
                return Err(Error::Input(format!(
                    "the stream cannot end at the lengths {lengths:?}: the model rounds the shape \
                     {shape:?} to fewer frames than were already produced"
                )));
            }
        }
        let is_complete = |(port, timing): (&Port, &Option<Timing>)| {
            timing.is_some() && before.produced(port.value) == after.produced(port.value)
        };
        if graph.outputs().iter().zip(&self.timings).all(is_complete) {
            return Ok(None);
        }
        let spec = StepSpec { before, after, at_capacity, position: StepPosition::Final(lengths) };
        self.compile_step(backend, spec, capacity_tick).map(Some)
    }

    /// All state of a repeating step stays in the arena. For another step only the KV caches do.
    fn compile_step<B: Backend<Program = P>>(
        &self,
        backend: &B,
        spec: StepSpec<'_>,
        capacity_tick: i64,
    ) -> Result<Arc<PlannedStep<P>>> {
        let StepGraph { graph, caches, ports } = StepGraph::build(&self.analysis, spec)?;
        let is_repeating = matches!(spec.position, StepPosition::Repeating { .. });
        let state_count = if is_repeating { ports.state_input_bytes.len() } else { caches.len() };
        let states = (0..state_count).map(|slot| (slot, slot)).collect();
        let compiled = CompiledStep::new(backend, graph, states, caches)?;
        Ok(Arc::new(PlannedStep { compiled, capacity_tick, ports }))
    }
}

fn choose_max_step_periods(analysis: &StreamAnalysis, period: i64) -> i64 {
    let count_period_elements = |value| {
        let [time] = analysis.time_axes(value) else { return None };
        let frame_size = analysis
            .graph
            .ty(value)
            .with_axis(time.axis, time.outer_len)
            .element_count()
            .known()?;
        Some(frame_size.saturating_mul(scale_floor(period, time.len.rate)))
    };
    let max_elements =
        analysis.graph.values().filter_map(count_period_elements).max().unwrap_or(1).max(1);
    let mut period_count =
        (TARGET_STEP_ELEMENTS / max_elements).clamp(MIN_LONG_STEP_PERIODS, MAX_LONG_STEP_PERIODS);
    if analysis.node_infos.iter().any(|info| matches!(info.rule, StreamRule::Attention(_))) {
        period_count = period_count.min(MAX_ATTENTION_PERIODS);
    }
    1 << period_count.ilog2()
}

impl<P: Program> PlannedStep<P> {
    #[inline]
    pub fn program(&self) -> &P {
        &self.compiled.program
    }

    /// Fills the period index input, if there is one, for a run that starts at `tick`. For a step
    /// that does not repeat, `tick` must be the steady tick.
    #[inline]
    pub fn set_period_index(&self, arena: &mut P::Arena, schedule: &Schedule, tick: i64) {
        if self.ports.has_period_index {
            let period_index = (tick - schedule.steady_tick) / schedule.period;
            let port = self.ports.chunk_port(self.ports.chunks.len());
            self.program().input(arena, port).copy_from_slice(&period_index.to_ne_bytes());
        }
    }

    /// Returns the error of the first run-time check that failed in the last run.
    #[inline]
    pub fn check_failure_flags(&self, arena: &P::Arena) -> Result<()> {
        let failures = &self.ports.failures;
        if failures.is_empty() {
            return Ok(());
        }
        let flags = self.program().output(arena, self.ports.result_port(self.ports.results.len()));
        let mut flags = flags.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
        flags
            .position(|flag| flag != 0.0)
            .map_or(Ok(()), |index| Err(failures[index].clone().into()))
    }
}
