//! f32 GEMM on SME. One row of a NEON panel is one streaming vector.

use super::{BlockTask, GemmBackend, GemmContext, RhsSpans};
use crate::simd::SimdExt;
use crate::simd::transpose::load_transposed;
use crate::sme::gemm_f32::{self, RhsPanel};
use crate::sme::{TILE_COLUMNS, TILE_ROWS, TransposedLhs, VECTOR_LEN};
use crate::{Gemm, Isa, Kernel};

/// The minimum `m` other than 1. A half-filled tile is still faster than NEON.
pub(super) const MIN_ROWS: usize = TILE_ROWS / 2;
/// The minimum multiply-accumulates that amortize entering streaming mode: about 2 µs on NEON.
pub(super) const MIN_MACS: usize = 1 << 17;
/// lhs elements per block: 1 MiB, since SME reads from a shared L2 cache of several MiB.
const LHS_BLOCK_LEN: usize = 256 * 1024;
const MAX_TILES: usize = 4;
/// `f32` lanes per NEON vector.
pub(super) const LANES: usize = 4;

/// The layout of a packed lhs block in the scratch. A single row is contiguous, and more rows are a
/// [`TransposedLhs`].
pub(super) struct LhsPacking {
    /// Elements per row, a multiple of `LANES`.
    pub row_len: usize,
    /// 1, or a multiple of `TILE_ROWS`.
    pub block_rows: usize,
}

impl LhsPacking {
    pub fn new(m: usize, row_len: usize) -> Self {
        let (row_len, tile_count) = (row_len.next_multiple_of(LANES), m.div_ceil(TILE_ROWS));
        let max_tiles = (LHS_BLOCK_LEN / (TILE_ROWS * row_len)).clamp(1, MAX_TILES);
        Self {
            row_len,
            block_rows: if m == 1 {
                1
            } else {
                tile_count.div_ceil(tile_count.div_ceil(max_tiles)) * TILE_ROWS
            },
        }
    }

    /// Elements at the start of the scratch: the packed block, and then `LANES` temporary rows.
    pub fn scratch_len(&self) -> usize {
        ((self.block_rows + LANES) * self.row_len).next_multiple_of(VECTOR_LEN)
    }

    pub fn transposed_lhs(&self, task: &BlockTask) -> TransposedLhs {
        let (tile_count, tile_stride) =
            (task.rows.len().div_ceil(TILE_ROWS), TILE_ROWS * self.row_len);
        TransposedLhs { start: task.scratch, tile_count, tile_stride }
    }

    /// Packs the rows of `task`. `load_row(index, buffer)` returns the address of a row of the
    /// task, and may copy it to `buffer`.
    ///
    /// # Safety
    /// The task's scratch has at least [`scratch_len`](Self::scratch_len) elements.
    #[inline(always)]
    pub unsafe fn pack_rows<S: SimdExt>(
        &self,
        simd: S,
        task: &BlockTask,
        load_row: impl Fn(usize, *mut f32) -> *const f32,
    ) {
        let (row_len, row_count) = (self.row_len, task.rows.len());
        // SAFETY: the rows are within the block, and `row_len` is a multiple of `LANES`.
        unsafe {
            let buffer = task.scratch.add(self.block_rows * row_len);
            if self.block_rows == 1 {
                return simd.copy_elements(load_row(0, buffer), task.scratch, row_len);
            }
            for first in (0..row_count).step_by(LANES) {
                let row =
                    |r: usize| load_row((first + r).min(row_count - 1), buffer.add(r * row_len));
                let rows: [_; LANES] = std::array::from_fn(row);
                let dst =
                    task.scratch.add(first / TILE_ROWS * TILE_ROWS * row_len + first % TILE_ROWS);
                for offset in (0..row_len).step_by(LANES) {
                    let transposed = load_transposed(simd, |r| simd.load(rows[r].add(offset)));
                    for i in 0..LANES {
                        simd.store(dst.add((offset + i) * TILE_ROWS), transposed[i]);
                    }
                }
            }
        }
    }
}

/// The scratch contains the packed lhs, the accumulators, and then the packed rhs panels of a span.
struct SmeF32Backend {
    spans: RhsSpans,
    k: usize,
    packing: LhsPacking,
}

pub(super) fn build_kernel(isa: Isa, gemm: Gemm) -> Box<dyn Kernel> {
    let (k, spans) = (gemm.k(), RhsSpans::new(isa, &gemm, TILE_COLUMNS / VECTOR_LEN));
    let packing = LhsPacking::new(gemm.out_rows.len(), k);
    let scratch_len = packing.scratch_len()
        + TILE_COLUMNS * (packing.block_rows + if spans.needs_packing() { k } else { 0 });
    let context = GemmContext::new(gemm, packing.block_rows, spans.span_count());
    context.compile(isa, SmeF32Backend { spans, k, packing }, scratch_len)
}

impl GemmBackend for SmeF32Backend {
    const PROFILE_SUFFIX: &str = " on SME";

    #[inline(always)]
    unsafe fn pack_lhs<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask) {
        // SAFETY: the scratch starts with the packed lhs, and the rows belong to `task`.
        unsafe {
            self.packing.pack_rows(simd, task, |row, buffer| {
                context.lhs.gather_row(
                    simd,
                    task.lhs,
                    task.rows.start + row,
                    self.packing.row_len,
                    buffer,
                )
            });
        }
    }

    #[inline(always)]
    unsafe fn multiply_block<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask) {
        let (panels, k) = (self.spans.span_panels(task), self.k);
        // An absent panel has no columns, so it is never read.
        let mut rhs = [RhsPanel { start: task.scratch, stride: 0, column_count: 0 };
            TILE_COLUMNS / VECTOR_LEN];
        // SAFETY: the ISA level has SME, and `build_kernel` sized each scratch buffer.
        unsafe {
            let acc = task.scratch.add(self.packing.scratch_len());
            for (index, panel) in panels.iter().enumerate() {
                let buffer = acc
                    .wrapping_add(self.packing.block_rows * TILE_COLUMNS + index * k * VECTOR_LEN);
                let (start, stride) = self.spans.load_panel::<S>(panel, task.arena, buffer);
                rhs[index] = RhsPanel { start, stride, column_count: panel.columns.len() };
            }
            if self.packing.block_rows == 1 {
                gemm_f32::gemv(task.scratch, k, rhs, acc);
            } else {
                for index in (0..panels.len()).step_by(2) {
                    let pair = [rhs[index], rhs[index + 1]];
                    gemm_f32::gemm(
                        self.packing.transposed_lhs(task),
                        k,
                        pair,
                        acc.add(index * VECTOR_LEN),
                    );
                }
            }
            for (index, panel) in panels.iter().enumerate() {
                context.write_block(
                    simd,
                    task,
                    panel.columns.clone(),
                    acc.add(index * VECTOR_LEN),
                    TILE_COLUMNS,
                );
            }
        }
    }
}
