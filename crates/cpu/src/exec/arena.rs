//! The working memory of a run.

use pulsenn_kernels::AlignedBuffer;

use crate::Program;

/// The memory that programs run in. A clone is a snapshot.
#[derive(Clone)]
pub struct Arena {
    pub(super) elements: AlignedBuffer,
    /// Flips with each run, so that a kernel starts on the weights that are still in the cache.
    pub(super) runs_in_reverse: bool,
}

impl Default for Arena {
    fn default() -> Self {
        Self { elements: AlignedBuffer::zeroed(0), runs_in_reverse: false }
    }
}

impl Arena {
    /// Grows to fit `program`, keeping the contents, so that [`Program::init_arena`] allocates nothing.
    pub fn reserve(&mut self, program: &Program) {
        if self.elements.len() < program.arena_len {
            let mut elements = AlignedBuffer::zeroed(program.arena_len);
            elements[..self.elements.len()].copy_from_slice(&self.elements);
            self.elements = elements;
        }
    }
}
