//! The interface between a stream and a device.

use pulsenn_graph::{Graph, Result};

/// Compiles graphs without symbolic dims.
pub trait Backend {
    /// The compiled form of a graph.
    type Program: Program;

    /// Compiles `graph`. Each of `states` is the index of an input and of an output of the same
    /// type. Such a state stays in the arena, and each run moves the output to the input.
    fn compile(&self, graph: &Graph, states: &[(usize, usize)]) -> Result<Self::Program>;
}

/// An immutable execution plan that runs in an arena. Tensors are passed as dense bytes.
pub trait Program {
    /// The memory that programs run in. A clone is a snapshot.
    type Arena: Clone + Default;

    /// Grows `arena` so that [`init_arena`](Self::init_arena) does not allocate. Its contents are
    /// preserved.
    fn reserve(&self, arena: &mut Self::Arena);
    /// The required arena size, or 0 if it is unknown.
    fn arena_bytes(&self) -> usize {
        0
    }
    /// Initializes `arena` for this program, discarding its contents.
    fn init_arena(&self, arena: &mut Self::Arena);
    /// The buffer of input `index`, which is not a state. It must be filled before every run.
    fn input<'a>(&self, arena: &'a mut Self::Arena, index: usize) -> &'a mut [u8];
    /// Computes the outputs.
    fn run(&self, arena: &mut Self::Arena) -> Result<()>;
    /// The buffer of output `index`, which is not a state.
    fn output<'a>(&self, arena: &'a Self::Arena, index: usize) -> &'a [u8];
    /// Copies `bytes` to state `slot`.
    fn load_state(&self, arena: &mut Self::Arena, slot: usize, bytes: &[u8]);
    /// Copies state `slot` to `bytes`.
    fn save_state(&self, arena: &Self::Arena, slot: usize, bytes: &mut [u8]);
    /// Like [`init_arena`](Self::init_arena), but the KV caches that `previous` left in `arena`, with
    /// one of `outer_lens` each, are resized within device memory. Returns false, and changes
    /// nothing, if the device cannot do that.
    fn try_move_caches(
        &self,
        _arena: &mut Self::Arena,
        _previous: &Self,
        _outer_lens: &[usize],
    ) -> bool {
        false
    }

    /// Whether the states are in host memory. The methods below are called only if they are.
    /// Otherwise KV caches are copied from program to program, and streams are not batched.
    fn is_on_host(&self) -> bool;
    /// Like [`init_arena`](Self::init_arena), but the first `cache_count` states are preserved, or
    /// are zero in a new arena. They must be written only by a scatter, and the previous program of
    /// `arena` must have had the same ones.
    fn init_arena_preserving_caches(&self, arena: &mut Self::Arena, cache_count: usize);
    /// KV cache `slot` in row-major order. Elements of four or eight bytes are encoded as in a
    /// tensor, and zero bytes encode zero for every element type.
    fn state_mut<'a>(&self, arena: &'a mut Self::Arena, slot: usize) -> &'a mut [u8];
    /// The buffer of output `index`, for a caller that has computed it in a batched program.
    fn output_mut<'a>(&self, arena: &'a mut Self::Arena, index: usize) -> &'a mut [u8];
    /// Copies every state from `source` to the same state of `target_program` in `target`. Each
    /// side is an arena and, for a batched program, the index on its leading batch axis.
    fn copy_states(
        &self,
        source: (&Self::Arena, Option<usize>),
        target_program: &Self,
        target: (&mut Self::Arena, Option<usize>),
    );
}
