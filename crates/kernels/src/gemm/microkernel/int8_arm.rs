//! int8 microkernels for Arm's `sdot` and `smmla`, which have no stable Rust intrinsics.

use std::arch::aarch64::*;
use std::arch::asm;

use super::int8::{DOT_MR, DotMicrokernels, DotOperands};
use crate::Isa;
use crate::cpu_info::IsaLevel;

/// Lanes per vector, and vectors per panel.
const LANES: usize = 4;
const NR_VECTORS: usize = 4;

/// Selects the microkernels for `isa`, which must have `sdot`.
pub(crate) fn select_microkernels(isa: Isa) -> DotMicrokernels {
    match isa.level() >= IsaLevel::I8mm {
        true => DotMicrokernels {
            single_row: run_paired_sdot_microkernel,
            full_tile: run_smmla_microkernel,
        },
        false => DotMicrokernels {
            single_row: run_sdot_microkernel::<1, 2>,
            full_tile: run_sdot_microkernel::<DOT_MR, 1>,
        },
    }
}

macro_rules! dot_asm {
    ($text:expr, $acc:expr, $a:expr, $b:expr) => {
        asm!($text, inout(vreg) $acc, in(vreg) $a, in(vreg) $b, options(pure, nomem, nostack))
    };
}

/// Processes two steps of `k` per iteration, with `ACC_SETS` independent accumulator sets.
///
/// # Safety
/// The CPU has `dotprod`, and `operands` is valid for `MR` rows.
#[target_feature(enable = "dotprod")]
unsafe fn run_sdot_microkernel<const MR: usize, const ACC_SETS: usize>(operands: DotOperands) {
    let (mut acc, mut rhs) =
        ([[[vdupq_n_s32(0); NR_VECTORS]; MR]; ACC_SETS], operands.rhs.cast::<i32>());
    // SAFETY: `k_steps` is a multiple of `LANES`, so it is even, and the caller guarantees valid
    // operands.
    unsafe {
        for k_step in (0..operands.k_steps).step_by(2) {
            let mut lhs_values = [vdup_n_s32(0); MR];
            for r in 0..MR {
                lhs_values[r] = vld1_s32(operands.lhs.add(r * operands.lhs_stride + k_step).cast());
            }
            for v in 0..NR_VECTORS {
                let weights = vld1q_s32(rhs.add(v * LANES));
                for r in 0..MR {
                    dot_asm!(
                        "sdot {:v}.4s, {:v}.16b, {:v}.4b[0]",
                        acc[0][r][v],
                        weights,
                        lhs_values[r]
                    );
                }
            }
            for v in 0..NR_VECTORS {
                let weights = vld1q_s32(rhs.add((NR_VECTORS + v) * LANES));
                for r in 0..MR {
                    let sum = &mut acc[ACC_SETS - 1][r][v];
                    dot_asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[1]", *sum, weights, lhs_values[r]);
                }
            }
            rhs = rhs.add(2 * NR_VECTORS * LANES);
        }
        for r in 0..MR {
            for v in 0..NR_VECTORS {
                let total = (1..ACC_SETS).fold(acc[0][r][v], |sum, s| vaddq_s32(sum, acc[s][r][v]));
                vst1q_s32(operands.acc.add((r * NR_VECTORS + v) * LANES).cast(), total);
            }
        }
    }
}

/// Each accumulator is a 2 x 2 tile, and each weight vector contains two steps of two columns.
///
/// # Safety
/// The CPU has `i8mm`, and `operands` is valid for a full tile with interleaved steps.
#[target_feature(enable = "neon,i8mm")]
unsafe fn run_smmla_microkernel(operands: DotOperands) {
    let (mut acc, mut rhs) =
        ([[vdupq_n_s64(0); 2 * NR_VECTORS]; DOT_MR / 2], operands.rhs.cast::<i32>());
    // SAFETY: `k_steps` is even, and the caller guarantees valid operands.
    unsafe {
        for k_step in (0..operands.k_steps).step_by(2) {
            let mut lhs_values = [vdupq_n_s32(0); DOT_MR / 2];
            for pair in 0..DOT_MR / 2 {
                let first = operands.lhs.add(2 * pair * operands.lhs_stride + k_step).cast::<i32>();
                lhs_values[pair] =
                    vcombine_s32(vld1_s32(first), vld1_s32(first.add(operands.lhs_stride)));
            }
            for v in 0..2 * NR_VECTORS {
                let weights = vld1q_s32(rhs.add(v * LANES));
                for pair in 0..DOT_MR / 2 {
                    dot_asm!(
                        "smmla {:v}.4s, {:v}.16b, {:v}.16b",
                        acc[pair][v],
                        lhs_values[pair],
                        weights
                    );
                }
            }
            rhs = rhs.add(2 * NR_VECTORS * LANES);
        }
        for pair in 0..DOT_MR / 2 {
            for v in 0..NR_VECTORS {
                let (dst, acc) =
                    (operands.acc.add((2 * pair * NR_VECTORS + v) * LANES), &acc[pair]);
                let (low, high) = (acc[2 * v], acc[2 * v + 1]);
                vst1q_s64(dst.cast(), vzip1q_s64(low, high));
                vst1q_s64(dst.add(NR_VECTORS * LANES).cast(), vzip2q_s64(low, high));
            }
        }
    }
}

/// One row on the `smmla` layout. Each column has one lane per interleaved step, and the two are
/// added at the end.
///
/// # Safety
/// The CPU has `dotprod`, and `operands` is valid for one row with interleaved steps.
#[target_feature(enable = "dotprod")]
unsafe fn run_paired_sdot_microkernel(operands: DotOperands) {
    let (mut acc, mut rhs) = ([vdupq_n_s32(0); 2 * NR_VECTORS], operands.rhs.cast::<i32>());
    // SAFETY: `k_steps` is even, and the caller guarantees valid operands.
    unsafe {
        for k_step in (0..operands.k_steps).step_by(2) {
            let lhs_values = vdupq_n_s64(operands.lhs.add(k_step).cast::<i64>().read_unaligned());
            for v in 0..2 * NR_VECTORS {
                let weights = vld1q_s32(rhs.add(v * LANES));
                dot_asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", acc[v], weights, lhs_values);
            }
            rhs = rhs.add(2 * NR_VECTORS * LANES);
        }
        for v in 0..NR_VECTORS {
            vst1q_s32(operands.acc.add(v * LANES).cast(), vpaddq_s32(acc[2 * v], acc[2 * v + 1]));
        }
    }
}
