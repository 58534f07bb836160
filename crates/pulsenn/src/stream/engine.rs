//! Dispatches a stream's calls to its kind of engine.

use std::sync::Arc;

use pulsenn_stream::StagedStep;

use super::StreamPorts;
use super::derived::DerivedStream;
use super::stateful::StatefulStream;
use super::stft::StftStream;
use crate::device::{Arena, Program};
use crate::{Model, Result, StepTime, TensorView};

/// Copies a state that a batch holds back to the stream's own arena.
pub(super) type RestoreFn<'a> = &'a mut dyn FnMut(&mut Arena);

#[derive(Clone)]
pub(super) enum Engine {
    Derived(DerivedStream),
    Stateful(StatefulStream),
    Stft(Box<StftStream>),
}

macro_rules! dispatch {
    ($engine:expr, $name:ident => $call:expr) => {
        match $engine {
            Engine::Derived($name) => $call,
            Engine::Stateful($name) => $call,
            Engine::Stft($name) => $call,
        }
    };
}

impl Engine {
    pub fn model(&self) -> &Model {
        dispatch!(self, engine => engine.model())
    }

    /// `ports` change when the first push fixes a dim.
    #[inline]
    pub fn push(&mut self, chunks: &[TensorView<'_>], ports: &mut Arc<StreamPorts>) -> Result<()> {
        match self {
            Engine::Derived(engine) => engine.push(chunks, ports),
            Engine::Stateful(engine) => engine.push(chunks),
            Engine::Stft(engine) => engine.push(chunks),
        }
    }

    /// Starts a push whose steps the caller runs: while [`stage_next_step`](Self::stage_next_step)
    /// returns true, it runs [`staged_step`](Self::staged_step) and calls
    /// [`collect_outputs`](Self::collect_outputs).
    pub fn enqueue_chunks(
        &mut self,
        chunks: &[TensorView<'_>],
        ports: &mut Arc<StreamPorts>,
        restore: RestoreFn<'_>,
    ) -> Result<()> {
        match self {
            Engine::Derived(engine) => engine.enqueue_chunks(chunks, ports),
            Engine::Stateful(engine) => engine.enqueue_chunks(chunks, restore),
            Engine::Stft(engine) => engine.enqueue_chunks(chunks),
        }
    }

    pub fn stage_next_step(&mut self, restore: RestoreFn<'_>) -> Result<bool> {
        match self {
            Engine::Derived(engine) => engine.stage_next_step(restore),
            Engine::Stateful(engine) => Ok(engine.stage_next_step()),
            Engine::Stft(engine) => engine.stage_next_step(restore),
        }
    }

    pub fn staged_step(&mut self) -> Option<StagedStep<'_, Program>> {
        dispatch!(self, engine => engine.staged_step())
    }

    pub fn collect_outputs(&mut self) -> Result<()> {
        dispatch!(self, engine => engine.collect_outputs())
    }

    pub fn finish(&mut self, ports: &StreamPorts) -> Result<()> {
        match self {
            Engine::Derived(engine) => engine.finish(ports),
            Engine::Stateful(_) => Ok(()),
            Engine::Stft(engine) => engine.finish(),
        }
    }

    #[inline]
    pub fn get_output(&self, index: usize) -> Option<TensorView<'_>> {
        dispatch!(self, engine => engine.get_output(index))
    }

    pub fn reset(&mut self) {
        dispatch!(self, engine => engine.reset());
    }

    pub fn state_bytes(&self) -> usize {
        dispatch!(self, engine => engine.state_bytes())
    }

    /// The most frames by which output `output_index` ever leads the first input, and lags it.
    pub fn lead_lag_bounds(&self, output_index: usize) -> Option<[usize; 2]> {
        match self {
            Engine::Derived(engine) => engine.plan().lead_lag_bounds(output_index),
            Engine::Stateful(_) => Some([0; 2]),
            Engine::Stft(engine) => engine.lead_lag_bounds(),
        }
    }

    pub fn profile(
        &mut self,
        chunks: &[TensorView<'_>],
        ports: &mut Arc<StreamPorts>,
        repeat_count: u32,
    ) -> Result<Vec<StepTime>> {
        match self {
            Engine::Derived(engine) => engine.profile(chunks, ports, repeat_count),
            Engine::Stateful(engine) => engine.profile(chunks, repeat_count),
            Engine::Stft(engine) => engine.profile(chunks, repeat_count),
        }
    }
}
