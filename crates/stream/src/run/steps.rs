//! Selects a stream's next step, and moves the state and the frames in and out of its arena.

use std::sync::Arc;

use pulsenn_graph::TensorView;

use super::plan::{PlannedStep, StepKey};
use super::{Backend, Plan, Program, Runner, split_state};
use crate::schedule::clock::scale_floor;
use crate::schedule::{Progress, Schedule};
use crate::{Result, StagedStep};

/// Steps that a stream without `max_chunk` retains. A prepared stream retains all.
const MAX_RETAINED_STEPS: usize = 8;

impl<P: Program> Runner<P> {
    /// Runs any warm-up steps for the queued input, and then fills the inputs of the next steady
    /// step. Returns false if there is none, which ends the push. Otherwise the caller runs
    /// [`staged_step`](Self::staged_step) and calls [`collect_outputs`](Self::collect_outputs).
    ///
    /// A caller that runs steps in a batch may keep the state there. `restore_state` must then copy
    /// it back to the given arena, and is called before the stream changes to another program.
    pub fn stage_next_step<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        restore_state: &mut dyn FnMut(&mut P::Arena),
    ) -> Result<bool> {
        let Schedule { first_tick, steady_tick, period, .. } = self.plan.schedule;
        let Some(target) = self.target else {
            self.make_outputs_contiguous();
            return Ok(false);
        };
        while self.tick.is_none_or(|tick| tick < target.tick.min(steady_tick)) {
            // A prepared stream has one warm-up step for each period.
            let end_tick = match (self.limits.max_chunk, self.tick) {
                (None, _) => target.tick.min(steady_tick),
                (_, None) => first_tick,
                (_, Some(tick)) => tick + period,
            };
            let key = StepKey::WarmUp {
                start_tick: self.tick,
                end_tick,
                capacity_tick: self.capacity_tick,
            };
            let step = self.get_or_compile_step(backend, key)?;
            self.run_with_external_state(&step)?;
            self.tick = Some(end_tick);
        }
        let tick = self.tick.unwrap_or(0);
        if tick >= target.tick {
            if target.period_count > 0 {
                self.previous_period_count = target.period_count;
            }
            self.make_outputs_contiguous();
            return Ok(false);
        }
        let period_count =
            self.choose_period_count((target.tick - tick) / period, target.period_count);
        if target.tick > self.capacity_tick {
            restore_state(&mut self.arena);
            self.grow_state(target.tick);
        }
        if self.loaded_period_count != Some(period_count) {
            restore_state(&mut self.arena);
            self.load_steady_step(backend, period_count)?;
        }
        self.fill_step_inputs(tick);
        self.staged_end_tick = tick + period_count * period;
        Ok(true)
    }

    /// The step that the arena is initialized for.
    pub fn staged_step(&mut self) -> Option<StagedStep<'_, P>> {
        Some(StagedStep { step: &self.current_step.as_ref()?.compiled, arena: &mut self.arena })
    }

    /// Appends the results of the staged step, which must have run, to the outputs.
    pub fn collect_outputs(&mut self) -> Result<()> {
        self.tick = Some(self.staged_end_tick);
        self.append_step_results()
    }

    /// Returns the size of the next step, when `remaining_count` of a push's `total_count` periods
    /// are left. A push as long as the previous one gets a step of its size, and others are split
    /// into powers of four.
    fn choose_period_count(&self, remaining_count: i64, total_count: i64) -> i64 {
        let max_count = match self.limits.max_chunk {
            Some(_) => self.plan.max_prepared_periods(self.limits),
            None if total_count == self.previous_period_count => {
                total_count.min(self.plan.max_step_periods)
            }
            None => self.plan.max_step_periods,
        };
        if remaining_count >= max_count { max_count } else { 1 << (remaining_count.ilog2() & !1) }
    }

    pub(super) fn get_or_compile_step<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        key: StepKey,
    ) -> Result<Arc<PlannedStep<P>>> {
        if let Some((_, step)) = self.retained_steps.iter().rfind(|(other, _)| *other == key) {
            return Ok(step.clone());
        }
        let step = self.plan.get_or_compile_step(backend, key)?;
        if self.limits.max_chunk.is_none() && self.retained_steps.len() == MAX_RETAINED_STEPS {
            self.retained_steps.remove(0);
        }
        self.retained_steps.push((key, step.clone()));
        Ok(step)
    }

    /// Raises the capacity of a steady stream to at least `min_tick`. Growing windows are extended
    /// here, and KV caches when the next step initializes the arena.
    pub(super) fn grow_state(&mut self, min_tick: i64) {
        self.unload_state();
        let (plan, capacity_tick) =
            (&self.plan, self.plan.grow_capacity_tick(self.capacity_tick, min_tick));
        if plan.has_growing_window {
            let [old, new] = [self.capacity_tick, capacity_tick].map(|tick| {
                Progress::within_capacity(
                    &plan.analysis,
                    plan.schedule.steady_tick,
                    &plan.compute_capacity_progress(tick),
                )
            });
            self.external_state = plan.analysis.extend_histories(&self.external_state, &old, &new);
        }
        self.capacity_tick = capacity_tick;
    }

    /// Moves the state, apart from KV caches, from the arena to `external_state`.
    fn unload_state(&mut self) {
        let (Some(_), Some(step)) = (self.loaded_period_count.take(), &self.current_step) else {
            return;
        };
        for (slot, bytes) in split_state(&mut self.external_state, &step.ports.state_input_bytes)
            .skip(step.compiled.caches.len())
        {
            step.program().save_state(&self.arena, slot, bytes);
        }
    }

    /// Initializes the arena for `step`, preserving the KV caches.
    fn switch_step(&mut self, step: &Arc<PlannedStep<P>>) {
        self.unload_state();
        let previous = self.current_step.replace(step.clone());
        step.compiled
            .init_arena(&mut self.arena, previous.as_ref().map(|previous| &*previous.compiled));
    }

    /// Zeroes the frames of the KV caches that have been written.
    pub(super) fn clear_caches(&mut self) {
        let (Some(step), analysis) = (&self.current_step, &self.plan.analysis) else { return };
        let end_tick =
            std::mem::take(&mut self.staged_end_tick).max(self.plan.schedule.steady_tick);
        for (slot, (cache, &value)) in
            step.compiled.caches.iter().zip(&analysis.cached_values).enumerate()
        {
            let unwritten_count =
                scale_floor(step.capacity_tick - end_tick, analysis.time_axes(value)[0].len.rate);
            let written_count = (cache.capacity as i64 - unwritten_count).max(0);
            step.compiled.clear_cache(&mut self.arena, slot, written_count as usize);
        }
    }

    /// Switches to the steady step of `period_count` periods, and moves the state into the arena.
    pub(super) fn load_steady_step<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        period_count: i64,
    ) -> Result<()> {
        let key = StepKey::SteadyState { period_count, capacity_tick: self.capacity_tick };
        let step = self.get_or_compile_step(backend, key)?;
        self.switch_step(&step);
        for (slot, bytes) in split_state(&mut self.external_state, &step.ports.state_input_bytes)
            .skip(step.compiled.caches.len())
        {
            step.program().load_state(&mut self.arena, slot, bytes);
        }
        self.loaded_period_count = Some(period_count);
        Ok(())
    }

    /// Runs a warm-up or final `step`, which reads and writes `external_state`.
    pub(super) fn run_with_external_state(&mut self, step: &Arc<PlannedStep<P>>) -> Result<()> {
        self.switch_step(step);
        let cache_count = step.compiled.caches.len();
        for (slot, bytes) in
            split_state(&mut self.external_state, &step.ports.state_input_bytes).skip(cache_count)
        {
            step.program().input(&mut self.arena, slot).copy_from_slice(bytes);
        }
        self.fill_step_inputs(self.plan.schedule.steady_tick);
        step.program().run(&mut self.arena)?;
        for (slot, bytes) in
            split_state(&mut self.external_state, &step.ports.state_output_bytes).skip(cache_count)
        {
            bytes.copy_from_slice(step.program().output(&self.arena, slot));
        }
        self.append_step_results()
    }

    /// Moves frames from the input queues to the current step, which starts at `tick`.
    fn fill_step_inputs(&mut self, tick: i64) {
        let Some(step) = &self.current_step else { return };
        for (index, chunk) in step.ports.chunks.iter().enumerate() {
            let queue = &mut self.inputs[chunk.input_index];
            queue.peek_frames(
                chunk.frame_count,
                step.program().input(&mut self.arena, step.ports.chunk_port(index)),
            );
            queue.pop_frames(chunk.frame_count);
        }
        step.set_period_index(&mut self.arena, &self.plan.schedule, tick);
    }

    /// Appends the results of the current step to the outputs, unless one of its checks failed.
    fn append_step_results(&mut self) -> Result<()> {
        let Some(step) = &self.current_step else { return Ok(()) };
        step.check_failure_flags(&self.arena)?;
        for (index, result) in step.ports.results.iter().enumerate() {
            self.outputs[result.output_index].append_result(self.plan.view_result(
                step,
                &self.arena,
                index,
            )?)?;
        }
        Ok(())
    }
}

impl<P: Program> Plan<P> {
    /// Borrows result `index` of `step` from `arena`.
    #[inline]
    pub(super) fn view_result<'a>(
        &self,
        step: &'a PlannedStep<P>,
        arena: &'a P::Arena,
        index: usize,
    ) -> pulsenn_graph::Result<TensorView<'a>> {
        let (graph, result) = (&self.analysis.graph, &step.ports.results[index]);
        let dtype = graph.ty(graph.outputs()[result.output_index].value).dtype;
        TensorView::from_bytes(
            dtype,
            &result.shape,
            step.program().output(arena, step.ports.result_port(index)),
        )
    }
}
