//! A compiled step, and the KV caches that it shares with other steps.

use std::sync::Arc;

use pulsenn_graph::{Graph, Result, Type};

use crate::transform::batch_axis::add_batch_axis;
use crate::{Backend, KvCacheLayout, LruCache, Program};

/// Batched programs that one step retains. Batch sizes are powers of two.
const MAX_CACHED_BATCH_SIZES: usize = 8;

/// The program for one step of a stream, with the graph that it was compiled from.
pub struct CompiledStep<P> {
    /// Runs the step for one stream.
    pub program: P,
    /// The layouts of the first states, which are KV caches and are written only by a scatter.
    pub caches: Vec<KvCacheLayout>,
    pub(super) graph: Graph,
    /// The input index and output index of each state.
    pub(super) states: Vec<(usize, usize)>,
    batched_programs: LruCache<usize, Arc<P>>,
}

impl<P> CompiledStep<P> {
    /// Compiles `graph` with `states`, as [`Backend::compile`] does.
    pub fn new<B: Backend<Program = P>>(
        backend: &B,
        graph: Graph,
        states: Vec<(usize, usize)>,
        caches: Vec<KvCacheLayout>,
    ) -> Result<Arc<Self>> {
        let program = backend.compile(&graph, &states)?;
        let batched_programs = LruCache::new(MAX_CACHED_BATCH_SIZES);
        Ok(Arc::new(Self { program, caches, graph, states, batched_programs }))
    }

    /// Returns the program whose inputs and outputs all have a leading axis of `batch_size` streams.
    pub(super) fn compile_batched<B: Backend<Program = P>>(
        &self,
        backend: &B,
        batch_size: usize,
    ) -> Result<Arc<P>> {
        self.batched_programs.get_or_try_insert_with(batch_size, |_| {
            backend.compile(&add_batch_axis(&self.graph, batch_size)?, &self.states).map(Arc::new)
        })
    }

    fn state_type(&self, slot: usize) -> &Type {
        self.graph.ty(self.graph.inputs()[self.states[slot].0].value)
    }

    /// Returns the bytes of a zero tensor with the type of state `slot`.
    fn allocate_state(&self, slot: usize) -> Vec<u8> {
        let ty = self.state_type(slot);
        vec![0; ty.element_count().size().unwrap_or(0) * ty.dtype.size()]
    }
}

impl<P: Program> CompiledStep<P> {
    /// Initializes `arena`, which is new or holds the KV caches of `previous`. On the host they are
    /// copied only if this step has another capacity.
    pub fn init_arena(&self, arena: &mut P::Arena, previous: Option<&Self>) {
        let is_on_host =
            self.program.is_on_host() && previous.is_none_or(|step| step.program.is_on_host());
        let needs_copy =
            |step: &&Self| step.caches != self.caches || !(is_on_host || self.caches.is_empty());
        let Some(previous) = previous.filter(needs_copy) else {
            return match is_on_host {
                true => self.program.init_arena_preserving_caches(arena, self.caches.len()),
                false => self.program.init_arena(arena),
            };
        };
        if !is_on_host {
            let outer_lens: Vec<_> = self.caches.iter().map(|cache| cache.outer_len).collect();
            if self.program.try_move_caches(arena, &previous.program, &outer_lens) {
                return;
            }
        }
        let mut previous_arena = std::mem::take(arena);
        self.init_arena(arena, None);
        for (slot, cache) in self.caches.iter().enumerate() {
            if is_on_host {
                let source = previous.program.state_mut(&mut previous_arena, slot);
                cache.copy_frames(source, self.program.state_mut(arena, slot));
            } else {
                self.load_cache(arena, slot, &previous.save_cache(&previous_arena, slot));
            }
        }
    }

    /// Zeroes at least the first `frame_count` frames of KV cache `slot`.
    pub fn clear_cache(&self, arena: &mut P::Arena, slot: usize, frame_count: usize) {
        if self.program.is_on_host() {
            self.caches[slot].clear_frames(self.program.state_mut(arena, slot), frame_count);
        } else {
            self.program.load_state(arena, slot, &self.allocate_state(slot));
        }
    }

    /// Copies `frames`, the bytes of a dense tensor, to KV cache `slot`, which must be all zeros.
    pub fn load_cache(&self, arena: &mut P::Arena, slot: usize, frames: &[u8]) {
        if self.program.is_on_host() && self.state_type(slot).dtype.size() >= size_of::<f32>() {
            return self.caches[slot].copy_frames(frames, self.program.state_mut(arena, slot));
        }
        let mut bytes = self.allocate_state(slot);
        self.caches[slot].copy_frames(frames, &mut bytes);
        self.program.load_state(arena, slot, &bytes);
    }

    /// Returns KV cache `slot` at its full capacity, as the bytes of a dense tensor.
    pub fn save_cache(&self, arena: &P::Arena, slot: usize) -> Vec<u8> {
        let mut bytes = self.allocate_state(slot);
        self.program.save_state(arena, slot, &mut bytes);
        bytes
    }
}
