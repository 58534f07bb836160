//! The GEMM driver (macro-kernel): the task list, and the loop that calls a microkernel per task.

use std::ops::Range;
use std::sync::Arc;

use super::PackedF32;
use super::epilogue::OutputWriter;
use super::gemv::PanelStrides;
use super::microkernel::MicrokernelFn;
use crate::kernel::KernelRequirements;
use crate::simd::SimdExt;
use crate::{AlignedBuffer, Kernel};

/// The part of a [`KSegment`](crate::KSegment) that a panel multiplies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct KSlice {
    /// The start of the segment's row offsets in [`GemmKernel::indirection`].
    pub table_offset: usize,
    /// Elements from the start of the segment to the start of this slice.
    pub start_offset: usize,
    pub len: usize,
    pub stride: usize,
}

/// One or more rhs panels against a range of rows that is a multiple of the microkernel's MR.
#[derive(Clone)]
pub(crate) struct GemmTask {
    pub microkernel: MicrokernelFn,
    pub rows: Range<usize>,
    /// The range of [`GemmKernel::k_slices`] that covers the panel's rows.
    pub k_slices: Range<usize>,
    /// The group's offset, added to each lhs row.
    pub lhs: usize,
    /// The offset of the panel in the [`RhsSource`].
    pub rhs: usize,
    /// The row stride of the panel that the microkernel receives.
    pub rhs_stride: usize,
    /// Added to each output row: the group's offset plus the panel's first column.
    pub out: usize,
    /// The panel's first column, counted over all groups.
    pub column: usize,
    /// Valid lanes in the panel's last vector.
    pub last_lanes: usize,
    /// Adjacent full panels that a depthwise task completes before its next rows. Otherwise 1.
    pub panel_count: usize,
    /// Used only by the multi-panel GEMV microkernels.
    pub panel_strides: PanelStrides,
    pub prefetch: PanelPrefetch,
    /// How many rows ahead to prefetch the lhs. 0 if it is expected to be cached.
    pub prefetch_distance: usize,
}

/// The part of the next rhs panel that a task prefetches. Strides are in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct PanelPrefetch {
    /// An address, which need not be valid.
    pub start: usize,
    /// The stride between the parts of consecutive tiles.
    pub tile_stride: usize,
    /// The stride per step of `k`.
    pub k_stride: usize,
}

/// The position of a microkernel within its [`PanelPrefetch`].
#[derive(Clone, Copy)]
pub(crate) struct PrefetchCursor {
    /// The next address to prefetch. It need not be valid.
    pub address: *const f32,
    /// Bytes to advance per step of `k`.
    pub stride: usize,
}

impl PrefetchCursor {
    /// Prefetches `address` into the L2 cache, and advances by `stride`.
    #[inline(always)]
    pub fn prefetch_next<S: SimdExt>(&mut self, simd: S) {
        simd.prefetch_l2(self.address);
        self.address = self.address.wrapping_byte_add(self.stride);
    }
}

/// `len` bytes to prefetch. `start` need not be valid.
pub(crate) struct ByteRange {
    pub start: *const f32,
    pub len: usize,
}

/// Where the driver gets each rhs panel.
pub(crate) enum RhsSource {
    Prepacked(Arc<PackedF32>),
    Constant(Arc<AlignedBuffer>),
    /// Read in place from the arena, with a constant row stride.
    Arena,
    /// Packed into the scratch from the arena rows at these offsets.
    PackAtRuntime(Vec<u32>, PackRhsFn),
    /// Dequantized into the scratch.
    Quantized(Arc<dyn DequantizePanel>),
}

/// Quantized weights that are converted to `f32` one panel at a time.
pub(crate) trait DequantizePanel: Send + Sync {
    /// `n` rounded up to the packed width, which is the column offset between groups.
    fn padded_n(&self) -> usize;

    /// The memory to prefetch while the panel of `width` columns at `column` is multiplied.
    fn next_panel_range(&self, column: usize, width: usize) -> ByteRange;

    /// Writes the dense `[k, width]` panel at `column`, which is counted over all groups.
    ///
    /// # Safety
    /// `column` starts a panel, `width` is a multiple of `LANES`, and `dst` is writable for `k *
    /// width` elements.
    unsafe fn dequantize(&self, column: usize, width: usize, dst: *mut f32);
}

/// Copies `width` elements, a multiple of `LANES`, from each of `rows` at `base` to the dense panel
/// `dst`.
pub(crate) type PackRhsFn = unsafe fn(base: *const f32, rows: &[u32], width: usize, dst: *mut f32);

/// The kernel of an f32 GEMM or a depthwise convolution, with one task per [`GemmTask`].
pub(crate) struct GemmKernel {
    pub(crate) tasks: Vec<GemmTask>,
    pub(crate) k_slices: Vec<KSlice>,
    /// The indirection buffer, as `[segments, m]` arena offsets.
    pub(crate) indirection: Vec<u32>,
    pub(crate) rhs_source: RhsSource,
    pub(crate) output: OutputWriter,
    pub(crate) requirements: KernelRequirements,
    /// Whether each task prefetches for the next one, in which case `run_backwards` keeps the
    /// order.
    pub(crate) prefetches_next_panel: bool,
}

impl GemmKernel {
    /// # Safety
    /// As for [`Kernel::run`], and `tasks` belong to this kernel.
    #[inline(always)]
    unsafe fn run_tasks<'a>(
        &self,
        tasks: impl Iterator<Item = &'a GemmTask>,
        arena: *mut f32,
        scratch: *mut f32,
    ) {
        // SAFETY: each task was planned for these tables and this rhs, its microkernel was selected
        // by an `Isa`, and the scratch is sized for the widest panel.
        unsafe {
            let base = match &self.rhs_source {
                RhsSource::Prepacked(packed) => packed.data.as_ptr(),
                RhsSource::Constant(values) => values.as_ptr(),
                RhsSource::Arena => arena,
                source => {
                    let mut packed_panel = None;
                    for task in tasks {
                        let (rhs, width) = (task.rhs, task.rhs_stride);
                        match source {
                            _ if packed_panel.replace((rhs, width)) == Some((rhs, width)) => {}
                            RhsSource::PackAtRuntime(rows, pack_rhs) => {
                                pack_rhs(arena.wrapping_add(rhs), rows, width, scratch)
                            }
                            RhsSource::Quantized(weights) => {
                                weights.dequantize(rhs, width, scratch)
                            }
                            _ => {}
                        }
                        (task.microkernel)(self, task, arena, scratch);
                    }
                    return;
                }
            };
            for task in tasks {
                (task.microkernel)(self, task, arena, base.add(task.rhs));
            }
        }
    }
}

impl Kernel for GemmKernel {
    fn task_count(&self) -> usize {
        self.requirements.task_count
    }

    fn scratch_len(&self) -> usize {
        self.requirements.scratch_len
    }

    fn required_arena_len(&self) -> usize {
        self.requirements.required_arena_len
    }

    unsafe fn run(&self, arena: *mut f32, scratch: *mut f32, task_range: Range<usize>) {
        // SAFETY: the caller upholds the same preconditions.
        unsafe { self.run_tasks(self.tasks[task_range].iter(), arena, scratch) }
    }

    unsafe fn run_backwards(&self, arena: *mut f32, scratch: *mut f32, task_range: Range<usize>) {
        // SAFETY: the caller upholds the same preconditions, and tasks are independent.
        unsafe {
            match self.prefetches_next_panel {
                true => self.run(arena, scratch, task_range),
                false => self.run_tasks(self.tasks[task_range].iter().rev(), arena, scratch),
            }
        }
    }
}

/// Transposes a row-major `table` of `column_count` columns.
pub(crate) fn transpose_table(table: &[u32], column_count: usize) -> Vec<u32> {
    let mut transposed = Vec::with_capacity(table.len());
    for column in 0..column_count {
        transposed.extend(table.iter().skip(column).step_by(column_count));
    }
    transposed
}
