//! Large GEMMs on the system's BLAS.

use super::{BlockTask, GemmBackend, GemmContext, RhsSpans};
use crate::blas::{Matrix, Sgemm};
use crate::gemm::pack::lhs::StridedMatrix;
use crate::gemm::pack::rhs_f32::panel_vectors;
use crate::simd::SimdExt;
use crate::{Gemm, Isa, Kernel};

/// The minimum `m` that amortizes unpacking the rhs panels.
pub(super) const MIN_ROWS: usize = 64;
/// The minimum multiply-accumulates that amortize a call.
pub(super) const MIN_MACS: usize = 1 << 20;
/// The maximum rows, and the approximate maximum columns, of one call.
const MAX_ROWS: usize = 512;
const TARGET_COLUMNS: usize = 256;

/// The scratch contains a block's accumulators, and then the unpacked rhs of a span, one packed
/// panel and the block's lhs at the offsets below.
struct BlasBackend {
    spans: RhsSpans,
    k: usize,
    /// The row stride of the unpacked rhs and of the accumulators.
    row_stride: usize,
    /// The lhs, if the BLAS can read it without packing.
    in_place_lhs: Option<StridedMatrix>,
    rhs_offset: usize,
    panel_offset: usize,
    lhs_offset: usize,
}

pub(super) fn build_kernel(isa: Isa, gemm: Gemm) -> Box<dyn Kernel> {
    let (m, k) = (gemm.out_rows.len(), gemm.k());
    let spans = RhsSpans::new(isa, &gemm, TARGET_COLUMNS / (panel_vectors(isa) * isa.lanes()));
    let max_panel_stride =
        spans.layout.panels.iter().fold(0, |max, p| max.max(p.stride(isa.lanes())));
    let row_stride = max_panel_stride * spans.panels_per_span.min(spans.panels_per_group);
    let context = GemmContext::new(gemm, m.div_ceil(m.div_ceil(MAX_ROWS)), spans.span_count());
    let (in_place_lhs, rhs_offset) = (context.lhs.as_matrix(), context.block_rows * row_stride);
    let panel_offset = rhs_offset + k * row_stride;
    let lhs_offset = panel_offset + if spans.needs_packing() { k * max_panel_stride } else { 0 };
    let scratch_len = lhs_offset + if in_place_lhs.is_some() { 0 } else { context.block_rows * k };
    context.compile(
        isa,
        BlasBackend { spans, k, row_stride, in_place_lhs, rhs_offset, panel_offset, lhs_offset },
        scratch_len,
    )
}

impl GemmBackend for BlasBackend {
    const PROFILE_SUFFIX: &str = " on BLAS";

    #[inline(always)]
    unsafe fn pack_lhs<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask) {
        for (index, row) in task.rows.clone().enumerate().filter(|_| self.in_place_lhs.is_none()) {
            // SAFETY: the scratch is sized for every row of a block.
            unsafe {
                let dst = task.scratch.add(self.lhs_offset + index * self.k);
                let src = context.lhs.gather_row(simd, task.lhs, row, self.k, dst);
                if src != dst {
                    simd.copy_elements(src, dst, self.k);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_block<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask) {
        let (panels, row_stride) = (self.spans.span_panels(task), self.row_stride);
        let columns = panels[0].columns.start..panels[panels.len() - 1].columns.end;
        // SAFETY: `build_kernel` sized each scratch buffer, and `row_stride` covers the span's
        // panels.
        unsafe {
            let (weights, buffer) =
                (task.scratch.add(self.rhs_offset), task.scratch.add(self.panel_offset));
            for panel in panels {
                let (src, stride) = self.spans.load_panel::<S>(panel, task.arena, buffer);
                let dst = weights.add(panel.columns.start - columns.start);
                for i in 0..self.k {
                    simd.copy_elements(
                        src.add(i * stride),
                        dst.add(i * row_stride),
                        panel.columns.len(),
                    );
                }
            }
            let lhs = match self.in_place_lhs {
                Some(StridedMatrix { offset, row_stride }) => Matrix {
                    start: task.lhs.add(offset + task.rows.start * row_stride),
                    row_stride,
                },
                None => Matrix { start: task.scratch.add(self.lhs_offset), row_stride: self.k },
            };
            let [rhs, out] = [weights, task.scratch].map(|start| Matrix { start, row_stride });
            let shape = [task.rows.len(), self.k, columns.len()];
            Sgemm { shape, lhs, is_lhs_transposed: false, rhs, out, accumulate: false }.run();
            context.write_block(simd, task, columns, task.scratch, row_stride);
        }
    }
}
