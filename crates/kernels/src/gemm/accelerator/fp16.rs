//! fp16 GEMM on SME and NEON. One row of a weight strip is one SME streaming vector.
//!
//! Each lhs row is scaled by its own power of two, so that no fp16 accumulator can overflow.

use std::sync::Arc;

use fearless_simd::prelude::*;

use super::sme_f32::{LANES, LhsPacking};
use super::{BlockTask, GemmBackend, GemmContext, neon_fp16};
use crate::cpu_info::IsaLevel;
use crate::gemm::pack::rhs_weight_only::{F16Decoder, STRIP_VECTORS};
use crate::simd::neon::store_f16;
use crate::simd::{EXPONENT_BIAS, FRACTION_BITS, SimdExt};
use crate::sme::gemm_fp16::{self, K_BLOCK_LEN};
use crate::sme::{TILE_COLUMNS, TILE_ROWS};
use crate::{Gemm, GemmRhs, Isa, Kernel, PackedWeightOnly};

const STRIP_COLUMNS: usize = STRIP_VECTORS * LANES;
/// A scaled row is below 2 to this exponent, so that the sum over a block of `k` is at most 2^15.
const LHS_MAX_EXPONENT: i32 =
    15 - (K_BLOCK_LEN * PackedWeightOnly::FP16_ABS_MAX as usize).ilog2() as i32;

/// With `FP16_ACC`, each block of `k` is accumulated in fp16. NEON supports only that mode.
struct Fp16Backend<const SME: bool, const FP16_ACC: bool> {
    weights: Arc<PackedWeightOnly>,
    k: usize,
    packing: LhsPacking,
    /// Scratch offsets: the f32 accumulators, each row's exponent, a gathered row, and the fp16
    /// sums of each block of `k`.
    acc_offset: usize,
    exponents_offset: usize,
    row_offset: usize,
    block_acc_offset: usize,
}

pub(super) fn build_kernel(isa: Isa, gemm: Gemm) -> Box<dyn Kernel> {
    match isa.level() {
        IsaLevel::SmeF16F16 => Fp16Backend::<true, true>::build_kernel(isa, gemm),
        IsaLevel::Sme2 => Fp16Backend::<true, false>::build_kernel(isa, gemm),
        _ => Fp16Backend::<false, true>::build_kernel(isa, gemm),
    }
}

impl<const SME: bool, const FP16_ACC: bool> Fp16Backend<SME, FP16_ACC> {
    fn build_kernel(isa: Isa, gemm: Gemm) -> Box<dyn Kernel> {
        let GemmRhs::WeightOnly(weights) = gemm.rhs.clone() else {
            unreachable!("select_backend requires a WeightOnly rhs")
        };
        let (k, span_count) = (gemm.k(), gemm.n.div_ceil(TILE_COLUMNS));
        let packing = LhsPacking::new(gemm.out_rows.len(), k.div_ceil(2));
        let (acc_offset, block_rows) = (packing.scratch_len(), packing.block_rows);
        let block_acc_offset = acc_offset + block_rows * TILE_COLUMNS;
        let row_offset = block_acc_offset
            + if FP16_ACC { k.div_ceil(K_BLOCK_LEN) * block_rows * TILE_COLUMNS / 2 } else { 0 };
        let exponents_offset = row_offset + 2 * packing.row_len;
        let backend = Self {
            weights,
            k,
            packing,
            acc_offset,
            exponents_offset,
            row_offset,
            block_acc_offset,
        };
        GemmContext::new(gemm, block_rows, span_count).compile(
            isa,
            backend,
            exponents_offset + block_rows,
        )
    }
}

impl<const SME: bool, const FP16_ACC: bool> GemmBackend for Fp16Backend<SME, FP16_ACC> {
    const PROFILE_SUFFIX: &str = match (SME, FP16_ACC) {
        (true, true) => " on SME, fp16 accumulation",
        (true, false) => " on SME, f32 accumulation",
        (false, _) => " on NEON, fp16 accumulation",
    };

    #[inline(always)]
    unsafe fn pack_lhs<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask) {
        let len = 2 * self.packing.row_len;
        // SAFETY: `build` sized each scratch buffer, and a gathered row is padded to whole vectors.
        unsafe {
            self.packing.pack_rows(simd, task, |row, dst| {
                let buffer = task.scratch.add(self.row_offset);
                let src =
                    context.lhs.gather_row(simd, task.lhs, task.rows.start + row, len, buffer);
                let magnitudes =
                    (0..len).step_by(LANES).map(|offset| simd.load(src.add(offset)).abs());
                let abs_max = magnitudes
                    .fold(simd.splat(0.0), |abs_max, magnitude| abs_max.max(magnitude))
                    .reduce_max();
                let exponent =
                    (abs_max.to_bits() << 1 >> (FRACTION_BITS + 1)) as i32 - EXPONENT_BIAS + 1;
                let shift = simd.splat((LHS_MAX_EXPONENT - exponent) as f32);
                for offset in (0..len).step_by(LANES) {
                    let scaled = simd.ldexp(simd.load(src.add(offset)), shift);
                    store_f16(dst.cast::<u16>().add(offset), scaled.as_slice());
                }
                *task.scratch.add(self.exponents_offset + row) =
                    (exponent - LHS_MAX_EXPONENT) as f32;
                dst
            });
        }
    }

    #[inline(always)]
    unsafe fn multiply_block<S: SimdExt>(&self, simd: S, context: &GemmContext, task: &BlockTask) {
        let (k, strips_per_group, lhs) =
            (self.k, context.n.div_ceil(STRIP_COLUMNS), self.packing.transposed_lhs(task));
        let columns = task.span * TILE_COLUMNS..context.n.min((task.span + 1) * TILE_COLUMNS);
        // If the span has only one strip, it is passed twice.
        let strips = [columns.start, columns.end - 1].map(|column| {
            self.weights.strip_cursor::<S, F16Decoder>(
                task.group * strips_per_group + column / STRIP_COLUMNS,
            )
        });
        let (qdata, tile_rows) =
            (strips.map(|strip| strip.qdata), self.packing.block_rows.min(TILE_ROWS));
        // SAFETY: the ISA level has these instructions, and `build` sized each scratch buffer. Up
        // to three rows past a strip are finite weights or over-read padding, and are multiplied by
        // the zero padding of the lhs.
        unsafe {
            let (acc, block_acc) = (
                task.scratch.add(self.acc_offset),
                task.scratch.add(self.block_acc_offset).cast::<u16>(),
            );
            match (FP16_ACC, tile_rows) {
                (_, 1) if !SME => neon_fp16::gemv(lhs.start, k, qdata, block_acc),
                _ if !SME => {
                    for strip in 0..columns.len().div_ceil(STRIP_COLUMNS) {
                        let dst = block_acc.add(strip * STRIP_COLUMNS);
                        neon_fp16::gemm(lhs, task.rows.len(), k, qdata[strip], dst);
                    }
                }
                (true, 1) => gemm_fp16::gemv_fp16_acc(lhs.start, k, qdata, block_acc),
                (true, _) => gemm_fp16::gemm_fp16_acc(lhs, k, qdata, block_acc),
                (false, 1) => gemm_fp16::gemv_f32_acc(lhs.start, k, qdata, acc),
                (false, _) => {
                    for strip in 0..columns.len().div_ceil(STRIP_COLUMNS) {
                        gemm_fp16::gemm_f32_acc(
                            lhs,
                            k,
                            qdata[strip],
                            acc.add(strip * STRIP_COLUMNS),
                        );
                    }
                }
            }
            let block_count = k.div_ceil(K_BLOCK_LEN);
            for row in 0..task.rows.len() {
                let exponent = simd.splat(*task.scratch.add(self.exponents_offset + row));
                let first =
                    (row / TILE_ROWS * block_count * tile_rows + row % TILE_ROWS) * TILE_COLUMNS;
                for offset in (0..columns.len()).step_by(LANES) {
                    let dst = acc.add(row * TILE_COLUMNS + offset);
                    let load_block = |b: usize| {
                        simd.load_f16(block_acc.add(first + b * tile_rows * TILE_COLUMNS + offset))
                    };
                    let sum = match FP16_ACC {
                        true => (1..block_count).fold(load_block(0), |sum, b| sum + load_block(b)),
                        false => simd.load(dst),
                    };
                    let scale = simd
                        .load(strips[offset / STRIP_COLUMNS].scales.add(offset % STRIP_COLUMNS));
                    simd.store(dst, simd.ldexp(sum * scale, exponent));
                }
            }
            context.write_block(simd, task, columns, acc, TILE_COLUMNS);
        }
    }
}
