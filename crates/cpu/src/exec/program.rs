//! A flat list of instructions over one arena, and the loop that runs them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pulsenn_graph::{Origin, Result, TensorView};
use pulsenn_kernels::{FlushDenormals, Kernel};

use super::parallel::ParallelRegion;
use super::{Arena, StateLayout, ThreadPool};
use crate::denormals::DenormalPolicy;
use crate::lower::Packing;

/// Safe code that works on the arena, for an operator that has no SIMD kernel.
pub(crate) type ScalarFallback = Box<dyn Fn(&mut [f32]) -> Result<()> + Send + Sync>;

/// The executable form of a step.
pub(crate) enum Instruction {
    /// A kernel and its task count.
    Kernel(Box<dyn Kernel>, usize),
    ScalarFallback(ScalarFallback),
    /// Copies the borrowed input with this index into the arena.
    LoadInput(usize),
}

/// The description of a step in a profile.
#[derive(Clone, Debug)]
pub struct StepInfo {
    /// The kernel and its sizes.
    pub kernel: String,
    /// The node that the step was lowered from.
    pub origin: Origin,
    /// Floating-point operations in one run.
    pub flops: u64,
    /// Whether the step has no kernel, and runs the reference implementation.
    pub reference: bool,
}

/// How a program uses threads besides the caller's.
pub(crate) struct Parallelism {
    pub pool: Arc<ThreadPool>,
    /// For each step, whether its tasks are split among the threads.
    pub is_parallel: Vec<bool>,
}

/// An immutable plan for one graph without symbolic dims. Lengths and offsets count `f32` elements.
pub struct Program {
    pub(crate) instructions: Vec<Instruction>,
    pub(crate) steps: Vec<StepInfo>,
    /// Byte ranges of the arena, which are empty for states.
    pub(crate) inputs: Vec<Range<usize>>,
    pub(crate) outputs: Vec<Range<usize>>,
    pub(crate) states: Vec<StateLayout>,
    /// The length of the arena's prefix that starts as zeros: the states and the zero padding.
    pub(crate) zeroed_len: usize,
    /// The offset of the first thread's scratch, and the length of each thread's.
    pub(crate) scratch_offset: usize,
    pub(crate) scratch_len: usize,
    pub(crate) parallelism: Option<Parallelism>,
    pub(crate) denormal_policy: DenormalPolicy,
    pub(crate) table_bytes: usize,
    /// Keeps the packed weights in the weight cache, for later programs.
    pub(crate) _packings: Vec<Arc<Packing>>,
    /// Covers every kernel's accesses and scratch, with the padding for over-reads.
    pub(crate) arena_len: usize,
}

impl Program {
    /// The dense bytes of input `index`, which is not a state, to be filled before a run.
    #[inline]
    pub fn get_input_mut<'a>(&self, arena: &'a mut Arena, index: usize) -> &'a mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut arena.elements)[self.inputs[index].clone()]
    }

    /// The dense, aligned bytes of output `index`, which is not a state.
    #[inline]
    pub fn get_output<'a>(&self, arena: &'a Arena, index: usize) -> &'a [u8] {
        &bytemuck::cast_slice(&arena.elements)[self.outputs[index].clone()]
    }

    /// Like [`get_output`](Self::get_output), for a caller that has computed the output elsewhere.
    pub fn get_output_mut<'a>(&self, arena: &'a mut Arena, index: usize) -> &'a mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut arena.elements)[self.outputs[index].clone()]
    }

    /// Runs every step. On one thread, only a step that falls back to the reference allocates.
    pub fn run(&self, arena: &mut Arena) -> Result<()> {
        self.run_with_inputs(arena, &[])
    }

    /// Like [`run`](Self::run), for a program from
    /// [`compile_offline`](crate::Compiler::compile_offline).
    ///
    /// # Panics
    /// If `inputs` have other sizes than the graph's.
    #[inline]
    pub fn run_with_inputs(&self, arena: &mut Arena, inputs: &[TensorView<'_>]) -> Result<()> {
        self.run_observed(arena, inputs, |_| {})
    }

    /// Like [`run_with_inputs`](Self::run_with_inputs), and adds each step's time to `step_times`.
    pub fn run_timed(
        &self,
        arena: &mut Arena,
        inputs: &[TensorView<'_>],
        step_times: &mut [Duration],
    ) -> Result<()> {
        let mut step_start = Instant::now();
        self.run_observed(arena, inputs, |step_index| {
            let now = Instant::now();
            step_times[step_index] += now - std::mem::replace(&mut step_start, now);
        })
    }

    #[inline]
    fn run_observed(
        &self,
        arena: &mut Arena,
        inputs: &[TensorView<'_>],
        after_step: impl FnMut(usize),
    ) -> Result<()> {
        let _mode = FlushDenormals::new();
        arena.runs_in_reverse ^= true;
        self.run_steps(&mut arena.elements, inputs, arena.runs_in_reverse, after_step)
    }

    /// Runs every step on `elements`, and calls `after_step` with the index of each.
    #[inline]
    pub(crate) fn run_steps(
        &self,
        elements: &mut [f32],
        borrowed_inputs: &[TensorView<'_>],
        runs_in_reverse: bool,
        mut after_step: impl FnMut(usize),
    ) -> Result<()> {
        let preserves_denormals = self.denormal_policy.should_preserve(|index| {
            let in_arena = || &bytemuck::cast_slice(elements)[self.inputs[index].clone()];
            borrowed_inputs.get(index).map_or_else(in_arena, TensorView::bytes)
        });
        let set_mode =
            |step_index| preserves_denormals.then(|| self.denormal_policy.set_mode(step_index));
        let base = AtomicPtr::new(elements[..self.arena_len].as_mut_ptr());
        let run_tasks = |step_index: usize, tasks: Range<usize>, worker_index: usize| {
            let Instruction::Kernel(kernel, _) = &self.instructions[step_index] else { return };
            let _mode = set_mode(step_index);
            // SAFETY: linking made `arena_len` cover each kernel's accesses and each worker's
            // scratch. `elements` is borrowed exclusively, and workers get disjoint tasks.
            unsafe {
                let arena = base.load(Relaxed);
                let scratch = arena.add(self.scratch_offset + worker_index * self.scratch_len);
                if runs_in_reverse {
                    kernel.run_backwards(arena, scratch, tasks)
                } else {
                    kernel.run(arena, scratch, tasks)
                }
            }
        };
        let region = match &self.parallelism {
            Some(Parallelism { pool, is_parallel }) => {
                Some((ParallelRegion::new(pool, &run_tasks)?, is_parallel))
            }
            None => None,
        };
        for (step_index, instruction) in self.instructions.iter().enumerate() {
            // SAFETY: this is the borrowed `elements`, and no kernel is running.
            let get_elements =
                || unsafe { std::slice::from_raw_parts_mut(base.load(Relaxed), self.arena_len) };
            let add_origin =
                |error: pulsenn_graph::Error| error.with_origin(&self.steps[step_index].origin);
            match (instruction, &region) {
                (&Instruction::Kernel(_, task_count), Some((region, is_parallel)))
                    if is_parallel[step_index] =>
                {
                    region.parallel_for(step_index, task_count).map_err(add_origin)?;
                }
                (&Instruction::Kernel(_, task_count), _) => run_tasks(step_index, 0..task_count, 0),
                (Instruction::ScalarFallback(fallback), _) => {
                    let _mode = set_mode(step_index);
                    fallback(get_elements()).map_err(add_origin)?;
                }
                (&Instruction::LoadInput(index), _) => {
                    bytemuck::cast_slice_mut(get_elements())[self.inputs[index].clone()]
                        .copy_from_slice(borrowed_inputs[index].bytes());
                }
            }
            after_step(step_index);
        }
        Ok(())
    }

    /// The steps, in order.
    pub fn steps(&self) -> &[StepInfo] {
        &self.steps
    }

    /// An estimate of the memory that the program itself takes, besides the weights.
    pub fn table_bytes(&self) -> usize {
        self.table_bytes
    }

    /// The memory that a run needs, besides the weights.
    pub fn arena_bytes(&self) -> usize {
        self.arena_len * size_of::<f32>()
    }
}
