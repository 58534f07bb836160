//! The [`Kernel`] trait, and the adapter that implements it for a generic SIMD loop.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use crate::cpu_info::dispatch_isa;
use crate::simd::SimdExt;
use crate::{AlignedBuffer, Isa};

/// Elements past [`Kernel::required_arena_len`] that a kernel may read. They are never written and
/// never affect a result, so they may be NaN. [`AlignedBuffer`] gives constants and scratch the
/// same padding.
pub const OVERREAD_PADDING: usize = 16;

/// Elements per block of a memory-bound kernel: 8 KiB, so that its input, output and temporaries
/// fit in a 32 KiB L1 cache together.
pub(crate) const L1_BLOCK_LEN: usize = 2048;

/// An executable kernel with fixed shapes, offsets and instruction set.
pub trait Kernel: Send + Sync {
    /// The number of independent tasks. Any partition of `0..task_count()`, run in any order or on
    /// several threads, gives bit-identical results.
    fn task_count(&self) -> usize;

    /// Elements of 64-byte aligned scratch that a call needs. Its initial contents are arbitrary.
    fn scratch_len(&self) -> usize;

    /// One past the highest arena offset that is read or written.
    fn required_arena_len(&self) -> usize;

    /// The suffix of the step's name in a profile, which names the accelerator if one is used.
    fn profile_suffix(&self) -> &'static str {
        ""
    }

    /// Writes exactly the outputs of `tasks`. Only a BLAS may allocate, lock or make system calls.
    ///
    /// # Safety
    /// `arena` is valid for `required_arena_len() + OVERREAD_PADDING` elements, and `scratch` for
    /// `scratch_len() + OVERREAD_PADDING`. `tasks` is within `0..task_count()`. No other thread
    /// accesses `scratch` or the outputs of `tasks`, or writes their inputs.
    unsafe fn run(&self, arena: *mut f32, scratch: *mut f32, tasks: Range<usize>);

    /// Bit-identical to [`run`](Self::run), but traverses the weights in reverse order. Alternating
    /// the two starts each call on the weights that are still cached.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn run_backwards(&self, arena: *mut f32, scratch: *mut f32, tasks: Range<usize>) {
        // SAFETY: the two methods have the same contract.
        unsafe { self.run(arena, scratch, tasks) }
    }
}

/// The buffer that an operand's offsets index.
#[derive(Clone, Debug)]
pub enum Source {
    /// The arena that is passed to [`Kernel::run`].
    Arena,
    /// A constant buffer that the kernel keeps alive.
    Constant(Arc<AlignedBuffer>),
}

impl Source {
    #[inline(always)]
    pub(crate) fn base_ptr(&self, arena: *const f32) -> *const f32 {
        match self {
            Source::Arena => arena,
            Source::Constant(buffer) => buffer.as_ptr(),
        }
    }

    /// The arena length that reading up to offset `end` requires. Panics if `end` exceeds the
    /// length of a constant.
    pub(crate) fn required_arena_len(&self, end: usize) -> usize {
        match self {
            Source::Arena => end,
            Source::Constant(buffer) => {
                assert!(
                    end <= buffer.len(),
                    "read end {end} exceeds constant length {}",
                    buffer.len()
                );
                0
            }
        }
    }
}

/// The values that the [`Kernel`] methods of the same names return.
#[derive(Clone, Copy, Default)]
pub(crate) struct KernelRequirements {
    pub task_count: usize,
    pub scratch_len: usize,
    pub required_arena_len: usize,
}

/// A kernel that is written once, generically over the instruction set.
pub(crate) trait SimdKernel: Send + Sync + Sized + 'static {
    /// The value of [`Kernel::profile_suffix`].
    const PROFILE_SUFFIX: &str = "";

    /// Implementations must be `#[inline(always)]`, so that they are compiled with the target
    /// features of `S`.
    ///
    /// # Safety
    /// As for [`Kernel::run`], with the ISA and requirements that were passed to
    /// [`SimdKernel::compile`].
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        backwards: bool,
    );

    /// Instantiates the kernel for `isa`.
    fn compile(self, isa: Isa, requirements: KernelRequirements) -> Box<dyn Kernel> {
        dispatch_isa!(isa, S => Box::new(CompiledKernel { kernel: self, requirements, level: PhantomData::<S> }))
    }
}

struct CompiledKernel<S, K> {
    kernel: K,
    requirements: KernelRequirements,
    level: PhantomData<S>,
}

impl<S: SimdExt, K: SimdKernel> CompiledKernel<S, K> {
    /// # Safety
    /// As for [`Kernel::run`].
    #[inline(never)]
    unsafe fn run_vectorized(
        &self,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        backwards: bool,
    ) {
        debug_assert!(tasks.end <= self.requirements.task_count);
        // SAFETY: `compile` took `S` from an `Isa`, and the caller upholds the other preconditions.
        unsafe {
            let simd = S::assume_available();
            simd.vectorize(
                #[inline(always)]
                move || self.kernel.run(simd, arena, scratch, tasks, backwards),
            );
        }
    }
}

impl<S: SimdExt, K: SimdKernel> Kernel for CompiledKernel<S, K> {
    fn task_count(&self) -> usize {
        self.requirements.task_count
    }

    fn scratch_len(&self) -> usize {
        self.requirements.scratch_len
    }

    fn required_arena_len(&self) -> usize {
        self.requirements.required_arena_len
    }

    fn profile_suffix(&self) -> &'static str {
        K::PROFILE_SUFFIX
    }

    unsafe fn run(&self, arena: *mut f32, scratch: *mut f32, tasks: Range<usize>) {
        // SAFETY: the caller upholds the same preconditions.
        unsafe { self.run_vectorized(arena, scratch, tasks, false) }
    }

    unsafe fn run_backwards(&self, arena: *mut f32, scratch: *mut f32, tasks: Range<usize>) {
        // SAFETY: the caller upholds the same preconditions.
        unsafe { self.run_vectorized(arena, scratch, tasks, true) }
    }
}

/// A kernel nested in another one, which runs all of its tasks in one call.
pub(crate) struct SubKernel {
    kernel: Box<dyn Kernel>,
    task_count: usize,
}

impl SubKernel {
    pub fn new(kernel: Box<dyn Kernel>) -> Self {
        let task_count = kernel.task_count();
        Self { kernel, task_count }
    }

    pub fn scratch_len(&self) -> usize {
        self.kernel.scratch_len()
    }

    /// # Safety
    /// As for [`Kernel::run`].
    #[inline(always)]
    pub unsafe fn run(&self, arena: *mut f32, scratch: *mut f32, backwards: bool) {
        // SAFETY: the caller upholds the same preconditions.
        unsafe {
            match backwards {
                true => self.kernel.run_backwards(arena, scratch, 0..self.task_count),
                false => self.kernel.run(arena, scratch, 0..self.task_count),
            }
        }
    }
}

/// The kernel of a descriptor with no outputs.
pub(crate) struct NoopKernel;

impl Kernel for NoopKernel {
    fn task_count(&self) -> usize {
        1
    }

    fn scratch_len(&self) -> usize {
        0
    }

    fn required_arena_len(&self) -> usize {
        0
    }

    unsafe fn run(&self, _: *mut f32, _: *mut f32, _: Range<usize>) {}
}

/// One past the last element of the rows of length `len` at the offsets `rows`, or 0 if they are
/// empty.
pub(crate) fn max_row_end(rows: &[u32], len: usize) -> usize {
    rows.iter().max().filter(|_| len > 0).map_or(0, |&row| row as usize + len)
}

/// The distance from the first to one past the last of `len` elements with the given `stride`.
pub(crate) fn strided_len(len: usize, stride: usize) -> usize {
    if len == 0 { 0 } else { (len - 1) * stride + 1 }
}
