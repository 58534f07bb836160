//! The f32 microkernels: the compiled MR x NR tile shapes, and the partition of rows among them.

mod inner_loop;
pub(crate) mod int8;
#[cfg(target_arch = "aarch64")]
mod int8_arm;

use std::ops::Range;

use self::inner_loop::{Depthwise, InnerLoop, KPacked, OuterProduct, TileOperands};
use super::driver::{GemmKernel, GemmTask, PrefetchCursor};
use super::epilogue::TileColumns;
use crate::Isa;
use crate::cpu_info::dispatch_isa;
use crate::simd::SimdExt;

/// Runs one task of a kernel, given the arena and the address of the task's rhs panel.
pub(crate) type MicrokernelFn = unsafe fn(&GemmKernel, &GemmTask, *mut f32, *const f32);

/// The loop of [`inner_loop`] that a task uses.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InnerLoopKind {
    OuterProduct,
    /// `OuterProduct` with prefetching, for weights that exceed the L2 cache.
    OuterProductPrefetch,
    /// Each column has `k_pack` lanes, and all columns together fill `vectors` vectors.
    KPacked {
        k_pack: usize,
        vectors: usize,
    },
    Depthwise,
}

/// Covers `rows` with the fewest tiles of `nr_vectors`. Yields ranges of rows, each with a
/// microkernel whose MR divides its length.
pub(crate) fn cover_rows(
    isa: Isa,
    loop_kind: InnerLoopKind,
    nr_vectors: usize,
    mut rows: Range<usize>,
) -> impl Iterator<Item = (Range<usize>, MicrokernelFn)> {
    let max_mr = dispatch_isa!(isa, S => S::MAX_MR[nr_vectors - 1]);
    std::iter::from_fn(move || {
        if rows.is_empty() {
            return None;
        }
        // Balanced heights avoid a short tile, which would be bound by FMA latency.
        let tile_count = rows.len().div_ceil(max_mr);
        let balanced_mr = rows.len().div_ceil(tile_count);
        let first_mr = if matches!(
            loop_kind,
            InnerLoopKind::OuterProduct | InnerLoopKind::OuterProductPrefetch
        ) {
            balanced_mr
        } else {
            max_mr.min(rows.len())
        };
        let (mr, microkernel) = (1..=first_mr)
            .rev()
            .find_map(|mr| {
                Some((
                    mr,
                    dispatch_isa!(isa, S => find_microkernel::<S>(loop_kind, mr, nr_vectors))?,
                ))
            })
            .expect("every inner loop has a microkernel with mr = 1");
        let count = match loop_kind {
            InnerLoopKind::OuterProduct | InnerLoopKind::OuterProductPrefetch => {
                rows.len() - tile_count * (mr - 1)
            }
            _ => rows.len() / mr,
        };
        let start = rows.start;
        rows.start += count * mr;
        Some((start..rows.start, microkernel))
    })
}

/// The microkernel of this shape, if it is compiled. Only the outer product has every `mr`, which
/// limits compile time.
fn find_microkernel<S: SimdExt>(
    loop_kind: InnerLoopKind,
    mr: usize,
    nr_vectors: usize,
) -> Option<MicrokernelFn> {
    macro_rules! select_microkernel {
        ($inner_loop:ty, $($nr_vectors:literal: $($mr:literal)*;)*) => {
            match (nr_vectors, mr) {
                $($(($nr_vectors, $mr) if const { fits_in_registers::<S>($mr, $nr_vectors) } => {
                    Some(run_microkernel::<S, $inner_loop, $mr, $nr_vectors> as MicrokernelFn)
                })*)*
                _ => None,
            }
        };
    }
    match loop_kind {
        InnerLoopKind::OuterProductPrefetch => match const { S::PANEL_VECTORS } {
            2 => select_microkernel!(OuterProduct<true>, 2: 3 4 5 6;),
            _ => select_microkernel!(OuterProduct<true>, 4: 3 4 5 6;),
        }
        .or_else(|| find_microkernel::<S>(InnerLoopKind::OuterProduct, mr, nr_vectors)),
        InnerLoopKind::OuterProduct => select_microkernel! { OuterProduct<false>,
            1: 1 2 3 4 5 6 7 8;
            2: 1 2 3 4 5 6 7 8;
            3: 1 2 3 4 5 6 7 8;
            4: 1 2 3 4 5 6;
        },
        InnerLoopKind::Depthwise => select_microkernel!(Depthwise, 1: 1 8; 2: 1 4; 3: 1 3; 4: 1 4;),
        InnerLoopKind::KPacked { k_pack: 2, vectors: 1 } => {
            select_microkernel!(KPacked<2, 1>, 1: 1 4 8;)
        }
        InnerLoopKind::KPacked { k_pack: 4, vectors: 1 } => {
            select_microkernel!(KPacked<4, 1>, 1: 1 4 8;)
        }
        InnerLoopKind::KPacked { k_pack: 8, vectors: 1 } if const { S::LANES >= 8 } => {
            select_microkernel!(KPacked<8, 1>, 1: 1 4 8;)
        }
        InnerLoopKind::KPacked { k_pack: 16, vectors: 1 } if const { S::LANES >= 16 } => {
            select_microkernel!(KPacked<16, 1>, 1: 1 4 8;)
        }
        InnerLoopKind::KPacked { k_pack: 2, vectors: 3 } if const { S::LANES >= 16 } => {
            select_microkernel!(KPacked<2, 3>, 2: 1 8;)
        }
        InnerLoopKind::KPacked { k_pack: 4, vectors: 3 } if const { S::LANES >= 16 } => {
            select_microkernel!(KPacked<4, 3>, 1: 1 8;)
        }
        InnerLoopKind::KPacked { k_pack: 8, vectors: 3 } if const { S::LANES >= 16 } => {
            select_microkernel!(KPacked<8, 3>, 1: 1 8;)
        }
        InnerLoopKind::KPacked { .. } => None,
    }
}

const fn fits_in_registers<S: SimdExt>(mr: usize, nr_vectors: usize) -> bool {
    nr_vectors <= S::MAX_MR.len() && mr <= S::MAX_MR[nr_vectors - 1]
}

/// # Safety
/// The CPU supports `S`, `task` is a task of `kernel` with this microkernel, `rhs` is its panel,
/// and `arena` is valid for `required_arena_len` and the over-read padding.
unsafe fn run_microkernel<S: SimdExt, L: InnerLoop, const MR: usize, const NR_VECTORS: usize>(
    kernel: &GemmKernel,
    task: &GemmTask,
    arena: *mut f32,
    rhs: *const f32,
) {
    // SAFETY: the task's ranges are within the kernel's tables, and the caller upholds the other
    // preconditions.
    unsafe {
        let simd = S::assume_available();
        simd.vectorize(
            #[inline(always)]
            move || {
                let (mut row, mut prefetch_address) =
                    (task.rows.start, std::ptr::without_provenance(task.prefetch.start));
                let columns =
                    if L::IS_DEPTHWISE { task.panel_count } else { 1 } * NR_VECTORS * S::LANES;
                while row < task.rows.end {
                    let is_near_end = row + task.prefetch_distance + MR > kernel.output.row_count();
                    kernel.output.prefetch_rows(
                        simd,
                        row..row + MR,
                        arena.wrapping_add(task.out),
                        columns,
                    );
                    let mut column_offset = 0;
                    while column_offset < columns {
                        let operands = TileOperands {
                            k_slices: kernel.k_slices.get_unchecked(task.k_slices.clone()),
                            indirection: kernel.indirection.as_ptr().wrapping_add(row),
                            lhs: arena.wrapping_add(task.lhs + column_offset),
                            rhs: rhs.wrapping_add(column_offset),
                            rhs_stride: task.rhs_stride,
                            bias: kernel.output.bias.as_ptr().add(task.column + column_offset),
                            prefetch: PrefetchCursor {
                                address: prefetch_address,
                                stride: task.prefetch.k_stride,
                            },
                            prefetch_distance: if is_near_end { 0 } else { task.prefetch_distance },
                        };
                        let acc = L::accumulate_tile::<S, MR, NR_VECTORS>(simd, operands);
                        let (out, column) = (task.out + column_offset, task.column + column_offset);
                        let tile_columns = TileColumns { out, column, last_lanes: task.last_lanes };
                        kernel.output.write_tile(simd, acc, tile_columns, row, arena);
                        column_offset += NR_VECTORS * S::LANES;
                    }
                    (row, prefetch_address) =
                        (row + MR, prefetch_address.wrapping_byte_add(task.prefetch.tile_stride));
                }
            },
        );
    }
}

/// The [`PackRhsFn`](super::driver::PackRhsFn) of the instruction set `S`.
///
/// # Safety
/// The CPU supports `S`, each row is readable for `width` elements, and `dst` is writable for
/// `rows.len() * width`.
pub(crate) unsafe fn pack_rhs<S: SimdExt>(
    base: *const f32,
    rows: &[u32],
    width: usize,
    dst: *mut f32,
) {
    // SAFETY: the caller guarantees ISA support and valid buffers.
    unsafe {
        let simd = S::assume_available();
        simd.vectorize(
            #[inline(always)]
            move || {
                for column in (0..width).step_by(S::LANES) {
                    for (k, &row) in rows.iter().enumerate() {
                        let values = simd.load(base.add(row as usize + column));
                        simd.store(dst.add(k * width + column), values);
                    }
                }
            },
        );
    }
}
