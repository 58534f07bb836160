//! Streams of stateful models: each push is one call, and some outputs are inputs of the next.

mod kv_cache;
mod programs;
mod select;
mod state_bypass;
mod state_shapes;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub(super) use programs::StatefulPrograms;
use programs::{Call, StaticType};
use pulsenn_graph::Type;
use pulsenn_stream::{KvCacheLayout, StagedStep};

use super::StreamPorts;
use super::engine::RestoreFn;
use super::request::Request;
use crate::device::{Arena, Program, Run};
use crate::{Model, Result, StepTime, Tensor, TensorView, profile};

#[derive(Clone)]
pub(super) struct StatefulStream {
    model: Model,
    programs: Arc<StatefulPrograms>,
    capacity: Option<usize>,
    /// For each state, the value that the caller gave.
    initial_states: Vec<Option<Tensor>>,
    /// The values before the first push.
    first_states: Vec<Tensor>,
    /// The current values, unless the arena holds them.
    states: Vec<Tensor>,
    /// The length of the arena's KV caches.
    past_len: usize,
    is_started: bool,
    /// Whether the arena holds the inputs of a call that has not run.
    is_pending: bool,
    call: Option<Arc<Call>>,
    arena: Arena,
}

impl StatefulStream {
    /// `initial_states` has an entry for each input of `model`.
    pub fn new(
        model: &Model,
        request: Request,
        initial_states: Vec<Option<Tensor>>,
        capacity: Option<usize>,
    ) -> Result<(Arc<StreamPorts>, Self)> {
        let programs = StatefulPrograms::get(&model.0, request)?;
        let mut stream = Self {
            model: model.clone(),
            initial_states: programs
                .states
                .iter()
                .map(|&(input, _)| initial_states[input].clone())
                .collect(),
            programs: programs.clone(),
            capacity,
            first_states: Vec::new(),
            states: Vec::new(),
            past_len: 0,
            is_started: false,
            is_pending: false,
            call: None,
            arena: Arena::default(),
        };
        let make_zero_chunk = |&index: &usize| {
            let declared = &model.0.source.inputs()[index];
            let ty =
                Type::new(declared.dtype, declared.shape.as_ref()?).bind(&programs.request.dims);
            Some(Tensor::zeros(ty.dtype, &ty.validate().ok().and(ty.static_shape())?))
        };
        if let Some(chunks) =
            programs.pushed_inputs.iter().map(make_zero_chunk).collect::<Option<Vec<_>>>()
        {
            let result = stream.prepare_call(&chunks.iter().map(Tensor::view).collect::<Vec<_>>());
            // If shapes depend on the signal, an error for zeros says nothing about other signals.
            if !programs.is_staged.load(Ordering::Relaxed) {
                result?;
            }
        }
        Ok((programs.ports.clone(), stream))
    }

    /// Whether the current call serves `chunks`.
    fn is_prepared(&self, chunks: &[TensorView<'_>]) -> bool {
        let Some(call) = self.call.as_ref().filter(|call| call.is_reusable) else { return false };
        let has_type = |(index, (ty, chunk)): (usize, (&StaticType, &TensorView<'_>))| {
            let get_size = |(axis, &size): (usize, &usize)| match &call.kv_cache {
                Some(update) if update.total_length_axes[index] == Some(axis) => {
                    self.past_len + update.new_len
                }
                _ => size,
            };
            ty.dtype == chunk.dtype()
                && ty.shape.iter().enumerate().map(get_size).eq(chunk.shape().iter().copied())
        };
        call.chunk_types.iter().zip(chunks).enumerate().all(has_type)
            && call.kv_cache.as_ref().is_none_or(|update| update.is_valid_for(self.past_len))
    }

    pub fn push(&mut self, chunks: &[TensorView<'_>]) -> Result<()> {
        self.enqueue_chunks(chunks, &mut |_| {})?;
        self.is_pending = false;
        self.call.as_ref().map_or(Ok(()), |call| call.step.program.run(&mut self.arena))?;
        self.collect_outputs()
    }

    /// Writes the inputs of a call. `restore` is called first if the program has to change.
    pub fn enqueue_chunks(
        &mut self,
        chunks: &[TensorView<'_>],
        restore: RestoreFn<'_>,
    ) -> Result<()> {
        if !self.is_prepared(chunks) {
            restore(&mut self.arena);
            self.prepare_call(chunks)?;
        }
        let Some(call) = &self.call else { return Ok(()) };
        self.past_len += call.kv_cache.as_ref().map_or(0, |update| update.new_len);
        (self.is_started, self.is_pending) = (true, true);
        write_inputs(call, &self.programs, &mut self.arena, chunks, &self.states, self.past_len);
        Ok(())
    }

    /// Returns true once for each call that is waiting to be run.
    pub fn stage_next_step(&mut self) -> bool {
        std::mem::take(&mut self.is_pending)
    }

    pub fn staged_step(&mut self) -> Option<StagedStep<'_, Program>> {
        Some(StagedStep { step: &self.call.as_ref()?.step, arena: &mut self.arena })
    }

    /// Copies the next states out of a call that has run, unless they stay in the arena.
    pub fn collect_outputs(&mut self) -> Result<()> {
        let Some(call) = self.call.as_ref().filter(|call| call.resident_states.is_empty()) else {
            return Ok(());
        };
        for (state, &(_, output)) in self.states.iter_mut().zip(&self.programs.states) {
            let (ty, bytes) =
                (&call.output_types[output], call.step.program.output(&self.arena, output));
            *state = TensorView::from_bytes(ty.dtype, &ty.shape, bytes)?.to_tensor();
        }
        Ok(())
    }

    pub fn get_output(&self, index: usize) -> Option<TensorView<'_>> {
        let (call, output) = (self.call.as_ref()?, *self.programs.returned_outputs.get(index)?);
        let (ty, bytes) =
            (&call.output_types[output], call.step.program.output(&self.arena, output));
        TensorView::from_bytes(ty.dtype, &ty.shape, bytes).ok()
    }

    pub fn reset(&mut self) {
        (self.is_started, self.is_pending) = (false, false);
        let mut pairs = self.first_states.iter().zip(&self.states);
        let has_same_shapes = pairs.all(|(first, current)| first.shape() == current.shape());
        match &self.call {
            Some(call) if has_same_shapes && call.resident_states.len() == self.states.len() => {
                for slot in 0..call.step.caches.len() {
                    call.step.clear_cache(&mut self.arena, slot, self.past_len);
                }
                std::mem::swap(&mut self.states, &mut self.first_states);
                self.load_states(false);
                std::mem::swap(&mut self.states, &mut self.first_states);
            }
            _ => self.call = None,
        }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The model's input index and output index of each state.
    pub fn state_ports(&self) -> &[(usize, usize)] {
        &self.programs.states
    }

    pub fn state_bytes(&self) -> usize {
        let get_bytes = |(state, &(_, output)): (&Tensor, &(usize, usize))| match &self.call {
            Some(call) if call.kv_cache.is_some() => {
                let ty = &call.output_types[output];
                ty.shape.iter().product::<usize>() * ty.dtype.size()
            }
            _ => state.bytes().len(),
        };
        self.states.iter().zip(&self.programs.states).map(get_bytes).sum()
    }

    pub fn profile(
        &mut self,
        chunks: &[TensorView<'_>],
        repeat_count: u32,
    ) -> Result<Vec<StepTime>> {
        self.enqueue_chunks(chunks, &mut |_| {})?;
        let Some(call) = &self.call else { return Ok(Vec::new()) };
        if let Some(inputs) = &call.staged_inputs {
            return self
                .model
                .profile(&Vec::from_iter(inputs.iter().map(Tensor::view)), repeat_count);
        }
        profile::time_steps(&call.step.program, &mut self.arena, &[], repeat_count, |arena| {
            write_inputs(call, &self.programs, arena, chunks, &self.states, self.past_len);
        })
    }
}

/// Writes the inputs of `call` to `arena`. `total_len` is the length of the caches after the call.
fn write_inputs(
    call: &Call,
    programs: &StatefulPrograms,
    arena: &mut Arena,
    chunks: &[TensorView<'_>],
    states: &[Tensor],
    total_len: usize,
) {
    let program = &call.step.program;
    for (chunk_index, (&input_index, chunk)) in
        programs.pushed_inputs.iter().zip(chunks).enumerate()
    {
        let input = program.input(arena, input_index);
        if let Some(update) = &call.kv_cache
            && let Some(axis) = update.total_length_axes[chunk_index]
        {
            let outer_len = chunk.shape()[..axis].iter().product();
            input.fill(0);
            KvCacheLayout { outer_len, capacity: update.capacity }
                .copy_frames(chunk.bytes(), input);
        } else {
            input.copy_from_slice(chunk.bytes());
        }
    }
    if let Some(update) = &call.kv_cache {
        let past_len = (total_len - update.new_len) as i64;
        program.input(arena, programs.request.roles.len()).copy_from_slice(&past_len.to_ne_bytes());
    } else if call.resident_states.is_empty() {
        for (&(input_index, _), state) in programs.states.iter().zip(states) {
            program.input(arena, input_index).copy_from_slice(state.bytes());
        }
    }
}
