//! GEMM back ends other than the f32 microkernels: Arm's SME, the system's BLAS, and NEON's fp16
//! arithmetic.
//!
//! They use the same packed weights as the microkernels. A back end packs a block of lhs rows and
//! accumulates a *span* of columns in the scratch, and the common epilogue stores it.
//!
//! The thresholds are estimates from published throughput, and have not been measured on hardware.

mod blas;
#[cfg(target_arch = "aarch64")]
mod fp16;
#[cfg(target_arch = "aarch64")]
mod neon_fp16;
#[cfg(target_arch = "aarch64")]
mod sme_f32;

use std::ops::Range;

use super::driver::RhsSource;
use super::epilogue::{OutputWriter, TileColumns};
use super::pack::lhs::LhsRows;
use super::pack::rhs_f32::Panel;
use super::select::RhsLayout;
use super::{Gemm, GemmRhs, GroupOffsets};
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::SimdExt;
use crate::{Isa, Kernel};

/// The minimum `k` and `n` that amortize moving operands to an accelerator and results back.
const MIN_K_AND_N: usize = 32;

/// Builds the kernel of a validated, non-empty GEMM.
pub(super) type BuildFn = fn(Isa, Gemm) -> Box<dyn Kernel>;

/// Selects the back end for `gemm`, or `None` to use the microkernels.
pub(super) fn select_backend(isa: Isa, gemm: &Gemm) -> Option<BuildFn> {
    let (m, k, n) = (gemm.out_rows.len(), gemm.k(), gemm.n);
    let is_dense = match &gemm.rhs {
        // Rounding must not depend on `m`, or a stream would differ from an offline run.
        #[cfg(target_arch = "aarch64")]
        GemmRhs::WeightOnly(weights) if weights.uses_fp16_arithmetic && k > 0 => {
            return Some(fp16::build_kernel);
        }
        GemmRhs::F32(packed) => packed.panels.iter().all(|panel| panel.k_range.len() == k),
        GemmRhs::WeightOnly(weights) => !weights.uses_fp16_arithmetic,
        GemmRhs::Int4(_) => m >= super::gemv_int4::MIN_GEMM_ROWS,
        GemmRhs::Arena { .. } => true,
        GemmRhs::Dot { .. } => false,
    };
    if !is_dense || k.min(n) < MIN_K_AND_N {
        return None;
    }
    let mac_count = m.saturating_mul(k * n);
    if crate::blas::IS_LINKED
        && isa.has_blas()
        && m >= blas::MIN_ROWS
        && mac_count >= blas::MIN_MACS
    {
        return Some(blas::build_kernel);
    }
    #[cfg(target_arch = "aarch64")]
    if isa.level() >= crate::cpu_info::IsaLevel::Sme2 && mac_count >= sme_f32::MIN_MACS {
        let is_gemv = m == 1 && matches!(gemm.rhs, GemmRhs::F32(_));
        return (is_gemv || m >= sme_f32::MIN_ROWS).then_some(sme_f32::build_kernel);
    }
    None
}

/// The parts of a GEMM that every back end uses.
struct GemmContext {
    lhs: LhsRows,
    m: usize,
    block_rows: usize,
    n: usize,
    groups: Vec<GroupOffsets>,
    /// Column spans per group.
    span_count: usize,
    output: OutputWriter,
    required_arena_len: usize,
}

/// One column span of one group and row block.
struct BlockTask {
    group: usize,
    span: usize,
    rows: Range<usize>,
    /// The arena plus the group's lhs offset.
    lhs: *const f32,
    arena: *mut f32,
    scratch: *mut f32,
}

/// A GEMM back end. Its methods must be `#[inline(always)]`. They require a `task` of their own
/// `context`, with an arena and a scratch as for [`Kernel::run`].
trait GemmBackend: Send + Sync + Sized + 'static {
    /// The value of [`Kernel::profile_suffix`].
    const PROFILE_SUFFIX: &str;

    /// Packs the lhs rows of `task` into the scratch.
    unsafe fn pack_lhs<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask);

    /// Computes and stores the output of `task`, whose lhs is already packed.
    unsafe fn multiply_block<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask);
}

impl GemmContext {
    fn new(mut gemm: Gemm, block_rows: usize, span_count: usize) -> Self {
        let (required_arena_len, m, lhs) =
            (gemm.required_arena_len(), gemm.out_rows.len(), LhsRows::new(&mut gemm));
        let Gemm { n, groups, out_rows, epilogue, .. } = gemm;
        let output = OutputWriter::new(epilogue, out_rows, groups.len() * n);
        Self { lhs, m, block_rows, n, groups, span_count, output, required_arena_len }
    }

    fn compile(self, isa: Isa, backend: impl GemmBackend, scratch_len: usize) -> Box<dyn Kernel> {
        let task_count = self.m.div_ceil(self.block_rows) * self.groups.len() * self.span_count;
        let requirements = KernelRequirements {
            task_count,
            scratch_len,
            required_arena_len: self.required_arena_len,
        };
        AcceleratedGemm { context: self, backend }.compile(isa, requirements)
    }

    /// Applies the epilogue to `columns` of `task`, and stores them. `acc` has rows that are
    /// `row_stride` apart.
    ///
    /// # Safety
    /// As for the methods of [`GemmBackend`], and `acc` is readable, rounded up to whole vectors.
    #[inline(always)]
    unsafe fn write_block<S: SimdExt>(
        &self,
        simd: S,
        task: &BlockTask,
        columns: Range<usize>,
        acc: *const f32,
        row_stride: usize,
    ) {
        /// Rows per epilogue call, which amortizes its branches.
        const MR: usize = 8;
        let (out, first) = (self.groups[task.group].out as usize, task.group * self.n);
        let (arena, full_rows) = (task.arena, task.rows.len() / MR * MR);
        // SAFETY: the rows and columns belong to `task`.
        unsafe {
            for row in (0..full_rows).step_by(MR) {
                for column in columns.clone().step_by(S::LANES) {
                    let mut tile = [[simd.load(self.output.bias.as_ptr().add(first + column))]; MR];
                    for r in 0..MR {
                        tile[r][0] +=
                            simd.load(acc.add((row + r) * row_stride + column - columns.start));
                    }
                    let last_lanes = S::LANES.min(columns.end - column);
                    let tile_columns =
                        TileColumns { out: out + column, column: first + column, last_lanes };
                    self.output.write_tile(simd, tile, tile_columns, task.rows.start + row, arena);
                }
            }
            for row in full_rows..task.rows.len() {
                let (acc, out) = (acc.add(row * row_stride), out + columns.start);
                let columns = first + columns.start..first + columns.end;
                self.output.write_row(simd, acc, out, columns, task.rows.start + row, arena);
            }
        }
    }
}

/// One kernel task per [`BlockTask`].
struct AcceleratedGemm<B> {
    context: GemmContext,
    backend: B,
}

impl<B: GemmBackend> SimdKernel for AcceleratedGemm<B> {
    const PROFILE_SUFFIX: &str = B::PROFILE_SUFFIX;

    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        backwards: bool,
    ) {
        let (Self { context, backend }, mut packed_index) = (self, None);
        for index in 0..tasks.len() {
            let task_index = if backwards { tasks.end - 1 - index } else { tasks.start + index };
            let (block_and_group, span) =
                (task_index / context.span_count, task_index % context.span_count);
            let (block, group) =
                (block_and_group / context.groups.len(), block_and_group % context.groups.len());
            let rows = block * context.block_rows..context.m.min((block + 1) * context.block_rows);
            let lhs = arena.wrapping_add(context.groups[group].lhs as usize);
            let task = BlockTask { group, span, rows, lhs, arena, scratch };
            // SAFETY: `task` belongs to `context`, and the caller guarantees a valid arena and
            // scratch.
            unsafe {
                if packed_index.replace(block_and_group) != Some(block_and_group) {
                    backend.pack_lhs(simd, context, &task);
                }
                backend.multiply_block(simd, context, &task);
            }
        }
    }
}

/// An `f32` rhs, divided into spans of several panels.
struct RhsSpans {
    layout: RhsLayout,
    panels_per_group: usize,
    panels_per_span: usize,
}

impl RhsSpans {
    fn new(isa: Isa, gemm: &Gemm, panels_per_span: usize) -> Self {
        let layout = gemm.select_rhs_layout(isa);
        Self { panels_per_group: layout.panels.len() / gemm.groups.len(), layout, panels_per_span }
    }

    fn span_count(&self) -> usize {
        self.panels_per_group.div_ceil(self.panels_per_span)
    }

    /// Whether [`load_panel`](Self::load_panel) writes to its `buffer`.
    fn needs_packing(&self) -> bool {
        matches!(self.layout.rhs_source, RhsSource::PackAtRuntime(..) | RhsSource::Quantized(_))
    }

    fn span_panels(&self, task: &BlockTask) -> &[Panel] {
        let group =
            &self.layout.panels[task.group * self.panels_per_group..][..self.panels_per_group];
        &group[task.span * self.panels_per_span
            ..self.panels_per_group.min((task.span + 1) * self.panels_per_span)]
    }

    /// Returns the address and the row stride of `panel`, after packing or dequantizing it into
    /// `buffer` if necessary.
    ///
    /// # Safety
    /// `panel` belongs to this layout, `arena` is valid for `required_arena_len`, and `buffer` is
    /// writable for a panel if [`needs_packing`](Self::needs_packing).
    #[inline(always)]
    unsafe fn load_panel<S: SimdExt>(
        &self,
        panel: &Panel,
        arena: *const f32,
        buffer: *mut f32,
    ) -> (*const f32, usize) {
        let (offset, stride) = (panel.offset, self.layout.stride.unwrap_or(panel.stride(S::LANES)));
        // SAFETY: the layout planned `panel` for this rhs.
        unsafe {
            match &self.layout.rhs_source {
                RhsSource::Prepacked(packed) => return (packed.data.as_ptr().add(offset), stride),
                RhsSource::Constant(values) => return (values.as_ptr().add(offset), stride),
                RhsSource::Arena => return (arena.add(offset), stride),
                RhsSource::PackAtRuntime(rows, pack_rhs) => {
                    pack_rhs(arena.wrapping_add(offset), rows, stride, buffer)
                }
                RhsSource::Quantized(weights) => weights.dequantize(offset, stride, buffer),
            }
        }
        (buffer, stride)
    }
}
