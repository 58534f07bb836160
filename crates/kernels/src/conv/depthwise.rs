//! Depthwise convolution, on the GEMM driver.

use std::sync::Arc;

use super::depthwise_sliding::SlidingTiles;
use crate::gemm::driver::{GemmKernel, GemmTask, KSlice, RhsSource, transpose_table};
use crate::gemm::epilogue::OutputWriter;
use crate::gemm::microkernel::{InnerLoopKind, cover_rows};
use crate::gemm::pack::rhs_f32::{panel_vectors, split_columns};
use crate::gemm::select::MAX_BLOCK_ROWS;
use crate::kernel::{KernelRequirements, NoopKernel, max_row_end};
use crate::{AlignedBuffer, Epilogue, Isa, Kernel};

/// Elements per row block: 64 KiB, so that its input and output stay in the L2 cache for all of its
/// tasks.
const BLOCK_LEN: usize = 16 * 1024;
/// The block height is a multiple of the maximum MR.
const BLOCK_ROWS_STEP: usize = 8;

/// A depthwise convolution in channels-last layout:
///
/// ```text
/// arena[out_rows[m] + c] =
///     epilogue(sum over t of arena[indirection[m * taps + t] + c] * weights[t * channels + c])
/// ```
#[derive(Clone, Debug)]
pub struct DepthwiseConv {
    /// Elements per input and output row.
    pub channels: usize,
    /// Input rows per output row.
    pub taps: usize,
    /// The indirection buffer: for each output row, the arena offset of each tap.
    pub indirection: Vec<u32>,
    /// The arena offset of each output row.
    pub out_rows: Vec<u32>,
    /// Dense `[taps, channels]`.
    pub weights: Arc<AlignedBuffer>,
    /// The operations that are fused before the store.
    pub epilogue: Epilogue,
}

impl DepthwiseConv {
    /// Builds the kernel for `isa`.
    ///
    /// # Panics
    /// If `indirection`, `weights` or `epilogue` has the wrong size.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { channels, taps, indirection, out_rows, weights, epilogue } = self;
        let (m, lanes) = (out_rows.len(), isa.lanes());
        assert_eq!(indirection.len(), m * taps, "indirection must have one offset per row and tap");
        assert_eq!(weights.len(), taps * channels, "weights must have shape [taps, channels]");
        epilogue.validate(m, channels);
        if m * channels == 0 {
            return Box::new(NoopKernel);
        }
        let required_arena_len =
            max_row_end(&indirection, channels).max(max_row_end(&out_rows, channels));
        let required_arena_len = required_arena_len.max(epilogue.required_arena_len(channels));
        if let Some(tiles) = SlidingTiles::from_indirection(&indirection, taps) {
            let output = OutputWriter::new(epilogue, out_rows, channels);
            return tiles.build(isa, channels, weights, output, required_arena_len);
        }
        let block_rows =
            (BLOCK_LEN / channels).clamp(1, MAX_BLOCK_ROWS).next_multiple_of(BLOCK_ROWS_STEP);
        // Panels of equal width share a task, which then reads each row sequentially.
        let panels = Vec::from_iter(split_columns(channels, lanes, panel_vectors(isa)));
        let panel_runs =
            panels.chunk_by(|a, b| a.len() == b.len() && a.len().is_multiple_of(lanes));
        let mut tasks = Vec::new();
        for start in (0..m).step_by(block_rows) {
            for panel_run in panel_runs.clone() {
                let columns = &panel_run[0];
                let nr_vectors = columns.len().div_ceil(lanes);
                let tiles = cover_rows(
                    isa,
                    InnerLoopKind::Depthwise,
                    nr_vectors,
                    start..m.min(start + block_rows),
                );
                tasks.extend(tiles.map(|(rows, microkernel)| GemmTask {
                    microkernel,
                    rows,
                    k_slices: 0..taps,
                    lhs: columns.start,
                    rhs: if taps == 0 { 0 } else { columns.start },
                    rhs_stride: channels,
                    out: columns.start,
                    column: columns.start,
                    last_lanes: columns.len() - (nr_vectors - 1) * lanes,
                    panel_count: panel_run.len(),
                    panel_strides: Default::default(),
                    prefetch_distance: 0,
                    prefetch: Default::default(),
                }));
            }
        }
        Box::new(GemmKernel {
            requirements: KernelRequirements {
                task_count: tasks.len(),
                scratch_len: 0,
                required_arena_len,
            },
            tasks,
            prefetches_next_panel: false,
            k_slices: (0..taps)
                .map(|tap| KSlice { table_offset: tap * m, start_offset: 0, len: 1, stride: 0 })
                .collect(),
            indirection: transpose_table(&indirection, taps),
            rhs_source: RhsSource::Constant(weights),
            output: OutputWriter::new(epilogue, out_rows, channels),
        })
    }
}
