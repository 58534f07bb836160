//! f32 GEMV (m = 1). Each microkernel reads up to four packed rhs panels, to hide FMA latency.
//!
//! One row against one panel has too few accumulators, and reads a single stream of weights. Four
//! panels raised a 2 MB GEMV from 57 to 75 GB/s on a Zen 3.

use fearless_simd::prelude::*;

use super::driver::{GemmKernel, GemmTask};
use super::epilogue::TileColumns;
use super::microkernel::MicrokernelFn;
use crate::Isa;
use crate::cpu_info::dispatch_isa;
use crate::simd::SimdExt;

/// The offsets between consecutive panels of a multi-panel task. They may wrap.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct PanelStrides {
    lhs: usize,
    rhs: usize,
    out: usize,
    column: usize,
}

impl PanelStrides {
    fn from_tasks(a: &GemmTask, b: &GemmTask) -> Option<PanelStrides> {
        let is_compatible = (a.k_slices == b.k_slices && a.rhs_stride == b.rhs_stride)
            && a.last_lanes == b.last_lanes;
        is_compatible.then_some(PanelStrides {
            lhs: b.lhs.wrapping_sub(a.lhs),
            rhs: b.rhs.wrapping_sub(a.rhs),
            out: b.out.wrapping_sub(a.out),
            column: b.column.wrapping_sub(a.column),
        })
    }
}

/// Merges up to [`MAX_PANELS`] tasks with constant offsets into one multi-panel task.
/// `column_count` is `n` of one group.
pub(crate) fn merge_gemv_tasks(
    isa: Isa,
    mut tasks: Vec<GemmTask>,
    column_count: usize,
) -> Vec<GemmTask> {
    // The same columns of different groups are compatible, and so are adjacent panels of one group.
    tasks.sort_by_key(|task| task.column % column_count);
    let (mut merged, mut remaining) = (Vec::new(), tasks.as_slice());
    while let [first, others @ ..] = remaining {
        let panel_strides =
            others.first().and_then(|second| PanelStrides::from_tasks(first, second));
        let has_same_strides = |pair: &&[GemmTask]| {
            panel_strides.is_some() && PanelStrides::from_tasks(&pair[0], &pair[1]) == panel_strides
        };
        let max_panel_count =
            1 + remaining.windows(2).take(MAX_PANELS - 1).take_while(has_same_strides).count();
        let (panel_strides, nr_vectors) =
            (panel_strides.unwrap_or_default(), first.rhs_stride / isa.lanes());
        let microkernel = |panel_count| {
            Some((
                panel_count,
                dispatch_isa!(isa, S => find_microkernel::<S>(panel_count, nr_vectors, panel_strides.lhs == 0))?,
            ))
        };
        let (panel_count, microkernel) =
            (2..=max_panel_count).rev().find_map(microkernel).unwrap_or((1, first.microkernel));
        merged.push(GemmTask { microkernel, panel_strides, ..first.clone() });
        remaining = &remaining[panel_count..];
    }
    merged
}

const MAX_PANELS: usize = 4;

fn find_microkernel<S: SimdExt>(
    panel_count: usize,
    nr_vectors: usize,
    shares_lhs: bool,
) -> Option<MicrokernelFn> {
    macro_rules! select_microkernel {
        ($($panel_count:literal $nr_vectors:literal,)*) => {
            match (panel_count, nr_vectors, shares_lhs) {
                $(($panel_count, $nr_vectors, true) if const { $nr_vectors <= S::MAX_MR.len() } => Some(run_gemv_microkernel::<S, $panel_count, $nr_vectors, true> as MicrokernelFn),
                ($panel_count, $nr_vectors, false) if const { $nr_vectors <= S::MAX_MR.len() } => Some(run_gemv_microkernel::<S, $panel_count, $nr_vectors, false> as MicrokernelFn),)*
                _ => None,
            }
        };
    }
    select_microkernel!(4 1, 4 2, 3 2, 3 3, 2 4,)
}

/// # Safety
/// As for any [`MicrokernelFn`]. `SHARES_LHS` requires that all panels read the same lhs row.
unsafe fn run_gemv_microkernel<
    S: SimdExt,
    const PANELS: usize,
    const NR_VECTORS: usize,
    const SHARES_LHS: bool,
>(
    kernel: &GemmKernel,
    task: &GemmTask,
    arena: *mut f32,
    rhs: *const f32,
) {
    // SAFETY: each panel offset is that of a merged task, which is within the kernel's tables.
    unsafe {
        let simd = S::assume_available();
        simd.vectorize(
            #[inline(always)]
            move || {
                let panel_offset = |start: usize, stride: usize, panel: usize| {
                    start.wrapping_add(stride.wrapping_mul(panel))
                };
                let mut acc = [[simd.splat(0.0); NR_VECTORS]; PANELS];
                for p in 0..PANELS {
                    let bias = kernel.output.bias.as_ptr().add(panel_offset(
                        task.column,
                        task.panel_strides.column,
                        p,
                    ));
                    for v in 0..NR_VECTORS {
                        acc[p][v] = simd.load(bias.add(v * S::LANES));
                    }
                }
                let mut rhs = rhs;
                for slice in kernel.k_slices.get_unchecked(task.k_slices.clone()) {
                    let start = *kernel.indirection.get_unchecked(slice.table_offset) as usize
                        + slice.start_offset;
                    let mut lhs = arena.wrapping_add(task.lhs + start);
                    for _ in 0..slice.len {
                        for p in 0..PANELS {
                            let lhs_value = simd.splat(*lhs.wrapping_add(if SHARES_LHS {
                                0
                            } else {
                                panel_offset(0, task.panel_strides.lhs, p)
                            }));
                            let weights =
                                rhs.wrapping_add(panel_offset(0, task.panel_strides.rhs, p));
                            for v in 0..NR_VECTORS {
                                acc[p][v] = lhs_value
                                    .mul_add(simd.load(weights.add(v * S::LANES)), acc[p][v]);
                            }
                        }
                        (lhs, rhs) = (
                            lhs.wrapping_add(slice.stride),
                            rhs.wrapping_add(NR_VECTORS * S::LANES),
                        );
                    }
                }
                let spilled = acc;
                for (p, acc) in spilled.iter().enumerate() {
                    let (out, column) = (
                        panel_offset(task.out, task.panel_strides.out, p),
                        panel_offset(task.column, task.panel_strides.column, p),
                    );
                    kernel.output.write_tile(
                        simd,
                        [*acc],
                        TileColumns { out, column, last_lanes: task.last_lanes },
                        0,
                        arena,
                    );
                }
            },
        );
    }
}
