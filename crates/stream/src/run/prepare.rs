//! Prepares a stream for real-time use, in which a push neither allocates nor locks, or for profiling.

use std::cmp::Reverse;

use pulsenn_graph::{CompactSort, TensorView};

use super::plan::StepKey;
use super::{Backend, FrameQueue, OutputBuffer, Plan, Program, Runner, split_state};
use crate::schedule::clock::scale_floor;
use crate::schedule::{Progress, Schedule};
use crate::{Error, Result};

/// The most warm-up steps that are prepared. Each is a separate program.
const MAX_WARM_UP_STEPS: i64 = 1024;
/// The most bytes that are reserved for one input or output.
const MAX_RESERVED_BYTES: usize = 1 << if usize::BITS > 32 { 32 } else { 30 };

impl<P> Plan<P> {
    /// Returns the most frames by which `output` ever leads the first input, and lags it. Returns
    /// `None` if their rates differ, or if the stream has too many warm-up steps.
    pub fn lead_lag_bounds(&self, output: usize) -> Option<[usize; 2]> {
        let Schedule { first_tick, steady_tick, period, .. } = self.schedule;
        if self.timings()[output].as_ref()?.rate != (1, 1)
            || steady_tick - first_tick > MAX_WARM_UP_STEPS * period
        {
            return None;
        }
        let (value, hop) =
            (self.analysis.graph.outputs()[output].value, self.analysis.clock.hops[0]);
        let (mut max_lead, mut max_lag) = (0, (first_tick * hop - 1).max(0));
        for tick in (first_tick..=steady_tick).step_by(period as usize) {
            let lead = Progress::at_tick(&self.analysis, tick).produced(value) - tick * hop;
            (max_lead, max_lag) = (max_lead.max(lead), max_lag.max(period * hop - 1 - lead));
        }
        Some([max_lead as usize, max_lag as usize])
    }
}

impl<P: Program> Runner<P> {
    /// Compiles the shortest steady step. With `max_chunk`, compiles every step that a push can use,
    /// and allocates every buffer.
    pub fn prepare<B: Backend<Program = P>>(&mut self, backend: &B) -> Result<()> {
        let (plan, capacity_tick) = (self.plan.clone(), self.capacity_tick);
        let Schedule { first_tick, steady_tick, period, .. } = plan.schedule;
        let Some(max_chunk) = self.limits.max_chunk else {
            // The steady step of a long look-ahead is large, and a short stream never reaches it.
            if steady_tick / period <= MAX_WARM_UP_STEPS {
                self.get_or_compile_step(
                    backend,
                    StepKey::SteadyState { period_count: 1, capacity_tick },
                )?;
            }
            return Ok(());
        };
        let warm_up_count = (steady_tick - first_tick) / period;
        if warm_up_count > MAX_WARM_UP_STEPS {
            return Err(Error::Input(format!(
                "max_chunk is not supported for this model: it reaches steady state {warm_up_count} \
                 steps after its first output, and at most {MAX_WARM_UP_STEPS} are prepared"
            )));
        }
        // The queues also hold the frames that wait for the first step, or for a complete period.
        let tick_count = plan.count_ticks(max_chunk) + first_tick + period;
        for (queue, hop) in self.inputs.iter_mut().zip(&plan.analysis.clock.hops) {
            reserve_frames(queue, tick_count.saturating_mul(*hop))?;
        }
        let steady_state = Progress::at_tick(&plan.analysis, steady_tick);
        for (output, port) in self.outputs.iter_mut().zip(plan.analysis.graph.outputs()) {
            if let (OutputBuffer::Frames(queue), [time]) =
                (output, plan.analysis.time_axes(port.value))
            {
                reserve_frames(
                    queue,
                    steady_state.produced(port.value) + scale_floor(tick_count, time.len.rate) + 1,
                )?;
            }
        }

        let warm_up_keys = (first_tick..=steady_tick).step_by(period as usize).map(|end_tick| {
            let start_tick = (end_tick > first_tick).then_some(end_tick - period);
            StepKey::WarmUp { start_tick, end_tick, capacity_tick }
        });
        let max_count = plan.max_prepared_periods(self.limits);
        let powers_of_four =
            (0..).map(|exponent| 1 << (2 * exponent)).take_while(|&count| count < max_count);
        let steady_keys = powers_of_four
            .chain([max_count])
            .map(|period_count| StepKey::SteadyState { period_count, capacity_tick });
        let steps =
            warm_up_keys.chain(steady_keys).map(|key| self.get_or_compile_step(backend, key));
        let mut steps = steps.collect::<Result<Vec<_>>>()?;
        // With the largest first, the arena is allocated once.
        steps.compact_sort_by_key(|step| Reverse(step.program().arena_bytes()));
        for step in steps {
            step.program().reserve(&mut self.arena);
            split_state(&mut self.external_state, &step.ports.state_output_bytes).for_each(drop);
        }
        Ok(())
    }

    /// Pushes `chunks` repeatedly until the stream is in steady state. Returns the program that they
    /// then use, its arena, and a function that fills its inputs before each run.
    #[allow(clippy::type_complexity)]
    pub fn warm_up<'a, B: Backend<Program = P>>(
        &'a mut self,
        backend: &B,
        chunks: &[TensorView<'_>],
    ) -> Result<(&'a P, &'a mut P::Arena, impl FnMut(&mut P::Arena) + use<'a, P, B>)> {
        let tick_count = self.validate_chunks(chunks)? - self.tick.unwrap_or(0);
        if tick_count == 0 {
            return Err(Error::Input("the chunks are too short to profile".into()));
        }
        let Schedule { steady_tick, period, .. } = self.plan.schedule;
        let period_count = (tick_count / period).clamp(1, self.plan.max_step_periods);
        while self.tick.is_none_or(|tick| tick < steady_tick) {
            self.push(backend, chunks)?;
        }
        for _ in 0..=period / tick_count {
            self.append_to_queues(chunks);
        }
        let end_tick = steady_tick + period_count * period;
        if end_tick > self.capacity_tick {
            self.grow_state(end_tick);
        }
        self.load_steady_step(backend, period_count)?;
        let (schedule, inputs) = (&self.plan.schedule, &self.inputs);
        let Some(step) = &self.current_step else {
            return Err(Error::Input("no step is loaded".into()));
        };
        let fill_inputs = move |arena: &mut P::Arena| {
            for (index, chunk) in step.ports.chunks.iter().enumerate() {
                let target = step.program().input(arena, step.ports.chunk_port(index));
                inputs[chunk.input_index].peek_frames(chunk.frame_count, target);
            }
            step.set_period_index(arena, schedule, steady_tick);
        };
        Ok((step.program(), &mut self.arena, fill_inputs))
    }
}

fn reserve_frames(queue: &mut FrameQueue, frame_count: i64) -> Result<()> {
    if !matches!(
        (frame_count as usize).checked_mul(queue.bytes_per_frame()),
        Some(..=MAX_RESERVED_BYTES)
    ) {
        return Err(Error::Input(format!(
            "max_chunk needs a buffer that exceeds the limit of {MAX_RESERVED_BYTES} bytes"
        )));
    }
    queue.reserve(frame_count as usize);
    Ok(())
}
