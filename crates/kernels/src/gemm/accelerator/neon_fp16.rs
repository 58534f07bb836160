//! fp16 accumulation on NEON, with the same operands, layouts and summation order as the SME
//! `*_fp16_acc` loops.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::sme_f32::LANES;
use crate::gemm::pack::rhs_weight_only::PLANES;
use crate::sme::gemm_fp16::{K_BLOCK_LEN, Strip};
use crate::sme::{TILE_COLUMNS, TILE_ROWS, TransposedLhs};

/// fp16 lanes per vector, and vectors per row of a strip.
const FP16_LANES: usize = 2 * LANES;
const NR_VECTORS: usize = 4;
/// Rows per tile. One lhs vector contains two values of `k` for each.
const MR: usize = 4;

type Row = [float16x8_t; NR_VECTORS];

/// The initial accumulators of a block.
// SAFETY: every bit pattern is a valid fp16 vector.
const ZEROS: Row = unsafe { transmute([0u16; NR_VECTORS * FP16_LANES]) };

/// For each `acc => lane`, adds the rhs row times that lane of the lhs vector to `acc`.
macro_rules! fma_row {
    ($row:expr, $lhs:expr, $($acc:expr => $lane:literal),*) => {{
        let row: Row = $row;
        for v in 0..NR_VECTORS {
            $($acc[v] = vfmaq_laneq_f16::<$lane>($acc[v], row[v], $lhs);)*
        }
    }};
}

/// For each block of `k`, its range of steps. A step is four values of `k`.
fn k_blocks(k: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> {
    let (k_steps, steps_per_block) = (k.div_ceil(PLANES), K_BLOCK_LEN / PLANES);
    (0..k_steps)
        .step_by(steps_per_block)
        .map(move |first| first..k_steps.min(first + steps_per_block))
}

/// Multiplies `rows` lhs rows by one strip. Writes 32 of the `TILE_COLUMNS` columns of `acc`, which
/// is `[tiles, k_blocks, TILE_ROWS, TILE_COLUMNS]`.
///
/// # Safety
/// The CPU has FEAT_FP16, the operands are readable for `rows` and `k` rounded up to four, and
/// `acc` is writable.
#[target_feature(enable = "fp16")]
pub(super) unsafe fn gemm(lhs: TransposedLhs, rows: usize, k: usize, strip: Strip, acc: *mut u16) {
    let block_count = k_blocks(k).len();
    for (block, k_steps) in k_blocks(k).enumerate() {
        for row in (0..rows).step_by(MR) {
            let (tile, row, mut tile_acc) = (row / TILE_ROWS, row % TILE_ROWS, [ZEROS; MR]);
            // SAFETY: the caller guarantees valid buffers.
            unsafe {
                let lhs_tile = lhs.start.add(tile * lhs.tile_stride + row);
                for k_step in k_steps.clone() {
                    let load_rhs = |i: usize| strip[i].cast::<Row>().add(k_step).read_unaligned();
                    for pair in 0..2 {
                        let lhs_values =
                            lhs_tile.add((2 * k_step + pair) * TILE_ROWS).cast::<float16x8_t>();
                        let (lhs_values, [a, b, c, d]) =
                            (lhs_values.read_unaligned(), &mut tile_acc);
                        fma_row!(load_rhs(2 * pair), lhs_values, a => 0, b => 2, c => 4, d => 6);
                        fma_row!(load_rhs(2 * pair + 1), lhs_values, a => 1, b => 3, c => 5, d => 7);
                    }
                }
                let dst = acc.add(((tile * block_count + block) * TILE_ROWS + row) * TILE_COLUMNS);
                for r in 0..MR {
                    dst.add(r * TILE_COLUMNS).cast::<Row>().write_unaligned(tile_acc[r]);
                }
            }
        }
    }
}

/// Multiplies one contiguous fp16 row by two strips. `acc` is `[k_blocks, TILE_COLUMNS]`.
///
/// # Safety
/// The CPU has FEAT_FP16, the operands are readable for `k` rounded up to four, and `acc` is
/// writable.
#[target_feature(enable = "fp16")]
pub(super) unsafe fn gemv(lhs: *const f32, k: usize, strips: [Strip; 2], acc: *mut u16) {
    for (block, k_steps) in k_blocks(k).enumerate() {
        let mut tile_acc = [ZEROS; 2];
        // SAFETY: the caller guarantees valid buffers.
        unsafe {
            for k_step in k_steps {
                let lhs_values = lhs.cast::<float16x4_t>().add(k_step).read_unaligned();
                let lhs_values = vcombine_f16(lhs_values, lhs_values);
                for (acc, strip) in tile_acc.iter_mut().zip(strips) {
                    let load_rhs = |i: usize| strip[i].cast::<Row>().add(k_step).read_unaligned();
                    fma_row!(load_rhs(0), lhs_values, acc => 0);
                    fma_row!(load_rhs(1), lhs_values, acc => 1);
                    fma_row!(load_rhs(2), lhs_values, acc => 2);
                    fma_row!(load_rhs(3), lhs_values, acc => 3);
                }
            }
            acc.add(block * TILE_COLUMNS).cast::<[Row; 2]>().write_unaligned(tile_acc);
        }
    }
}
