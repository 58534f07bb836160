//! The int8 and bf16 dot-product microkernels of the [quantized GEMM](crate::gemm::qgemm).

use fearless_simd::prelude::*;

use crate::aligned_buffer::CACHE_LINE_LEN;
#[cfg(target_arch = "aarch64")]
use crate::cpu_info::IsaLevel;
use crate::cpu_info::dispatch_isa;
use crate::gemm::driver::PrefetchCursor;
use crate::simd::convert::IntVector;
use crate::simd::{SimdExt, Vector};
use crate::{DotKind, PackedDot};

/// Rows of a full tile, which uses 12 of 16 registers or 24 of 32.
pub(crate) const DOT_MR: usize = 6;

/// How far ahead the single-row microkernel prefetches its weights, in elements.
const PREFETCH_DISTANCE: usize = 256;

/// Multiplies packed lhs rows by one rhs panel, and stores the accumulators as a dense tile.
pub(crate) type DotMicrokernelFn = unsafe fn(DotOperands);

/// The microkernels for one ISA and [`DotKind`].
#[derive(Clone, Copy)]
pub(crate) struct DotMicrokernels {
    pub single_row: DotMicrokernelFn,
    /// Computes [`DOT_MR`] rows.
    pub full_tile: DotMicrokernelFn,
}

#[derive(Clone, Copy)]
pub(crate) struct DotOperands {
    pub lhs: *const f32,
    pub lhs_stride: usize,
    pub k_steps: usize,
    pub rhs: *const u8,
    pub acc: *mut f32,
    /// A full tile's share of the next panel.
    pub prefetch: PrefetchCursor,
}

impl PackedDot {
    /// Selects the microkernels for the ISA and the dot kind of these weights.
    pub(crate) fn select_microkernels(&self) -> DotMicrokernels {
        #[cfg(target_arch = "x86_64")]
        if self.kind == DotKind::Bf16x2 && self.isa.has_bf16() {
            return DotMicrokernels {
                single_row: run_native_bf16_microkernel::<1>,
                full_tile: run_native_bf16_microkernel::<DOT_MR>,
            };
        }
        #[cfg(target_arch = "aarch64")]
        if self.kind.values_per_lane() == 4 && self.isa.level() >= IsaLevel::Dotprod {
            return super::int8_arm::select_microkernels(self.isa);
        }
        fn select_generic<S: SimdExt, const KIND: usize>() -> DotMicrokernels {
            match const { S::PANEL_VECTORS } {
                2 => DotMicrokernels {
                    single_row: run_microkernel::<S, KIND, 1, 2>,
                    full_tile: run_microkernel::<S, KIND, DOT_MR, 2>,
                },
                _ => DotMicrokernels {
                    single_row: run_microkernel::<S, KIND, 1, 4>,
                    full_tile: run_microkernel::<S, KIND, DOT_MR, 4>,
                },
            }
        }
        dispatch_isa!(self.isa, S => match self.kind {
            DotKind::I16x2 => select_generic::<S, { DotKind::I16x2 as usize }>(),
            #[cfg(target_arch = "x86_64")]
            DotKind::I8x4ReducedRange => select_generic::<S, { DotKind::I8x4ReducedRange as usize }>(),
            DotKind::Bf16x2 => select_generic::<S, { DotKind::Bf16x2 as usize }>(),
            _ => select_generic::<S, { DotKind::I8x4 as usize }>(),
        })
    }
}

/// # Safety
/// The CPU supports `S`, and `operands` is valid for an `MR` x `NR_VECTORS` tile of this `KIND`.
unsafe fn run_microkernel<
    S: SimdExt,
    const KIND: usize,
    const MR: usize,
    const NR_VECTORS: usize,
>(
    operands: DotOperands,
) {
    // SAFETY: the caller upholds the same preconditions.
    unsafe {
        let simd = S::assume_available();
        simd.vectorize(
            #[inline(always)]
            move || {
                let kind = const {
                    [DotKind::I16x2, DotKind::I8x4, DotKind::I8x4ReducedRange, DotKind::Bf16x2]
                        [KIND]
                };
                let as_f32 = |bits: IntVector<S>| bits.bitcast::<Vector<S>>();
                accumulate_tile::<S, MR, NR_VECTORS>(
                    simd,
                    kind,
                    operands,
                    #[inline(always)]
                    |acc, a, b| match kind {
                        DotKind::I16x2 => simd.dot_i16x2(acc, a, b),
                        DotKind::I8x4 => simd.dot_i8x4(acc, a, b),
                        DotKind::I8x4ReducedRange => simd.dot_i8x4_reduced_range(acc, a, b),
                        DotKind::Bf16x2 => {
                            let low = as_f32(a << 16).mul_add(as_f32(b << 16), as_f32(acc));
                            as_f32(a & !0xffff).mul_add(as_f32(b & !0xffff), low).bitcast()
                        }
                    },
                );
            },
        );
    }
}

/// # Safety
/// As for [`run_microkernel`], and the CPU has the features of the AVX-512 level and BF16.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "adx,aes,avx512bf16,avx512bitalg,avx512bw,avx512cd,avx512dq,avx512f")]
#[target_feature(enable = "avx512ifma,avx512vbmi,avx512vbmi2,avx512vl,avx512vnni,avx512vpopcntdq")]
#[target_feature(enable = "bmi1,bmi2,cmpxchg16b,fma,fxsr,gfni,lzcnt,movbe,pclmulqdq,popcnt,rdrand")]
#[target_feature(enable = "rdseed,sha,vaes,vpclmulqdq,xsave,xsavec,xsaveopt,xsaves")]
unsafe fn run_native_bf16_microkernel<const MR: usize>(operands: DotOperands) {
    use std::arch::x86_64::{__m512, __m512bh, __m512i, _mm512_dpbf16_ps};
    use std::mem::transmute;

    use fearless_simd::x86::Avx512;
    // SAFETY: the caller upholds the same preconditions, and all transmuted types are 64 bytes of
    // plain data.
    unsafe {
        let simd = Avx512::assume_available();
        accumulate_tile::<Avx512, MR, { Avx512::PANEL_VECTORS }>(
            simd,
            DotKind::Bf16x2,
            operands,
            |acc, a, b| {
                let acc = _mm512_dpbf16_ps(
                    transmute::<__m512i, __m512>(acc.into()),
                    transmute::<__m512i, __m512bh>(a.into()),
                    transmute::<__m512i, __m512bh>(b.into()),
                );
                transmute::<__m512, __m512i>(acc).simd_into(simd)
            },
        );
    }
}

/// # Safety
/// `operands` is valid for an `MR` x `NR_VECTORS` tile of this `kind`.
#[inline(always)]
unsafe fn accumulate_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
    simd: S,
    kind: DotKind,
    DotOperands { lhs, lhs_stride, k_steps, mut rhs, acc: dst, mut prefetch }: DotOperands,
    accumulate: impl Fn(IntVector<S>, IntVector<S>, IntVector<S>) -> IntVector<S>,
) {
    let zero = IntVector::<S>::splat(simd, 0);
    // A single row alternates between two accumulator sets, which halves the dependency chain.
    let (mut acc, acc_sets) = ([[[zero; NR_VECTORS]; MR]; 2], if MR == 1 { 2 } else { 1 });
    // SAFETY: `k_steps` is a multiple of `LANES`, so it is even, and the caller guarantees valid
    // operands.
    unsafe {
        for k_step in (0..k_steps).step_by(acc_sets) {
            for set in 0..acc_sets {
                if MR > 1 {
                    prefetch.prefetch_next(simd);
                } else {
                    for line in 0..(NR_VECTORS * S::LANES * kind.bytes_per_lane()).div_ceil(64) {
                        simd.prefetch_l1(
                            rhs.cast::<f32>()
                                .wrapping_add(PREFETCH_DISTANCE + line * CACHE_LINE_LEN),
                        );
                    }
                }
                let mut weights = [zero; NR_VECTORS];
                for v in 0..NR_VECTORS {
                    weights[v] = match kind {
                        DotKind::I16x2 => simd.load_i8_pairs(rhs.cast()),
                        _ => simd.load(rhs.cast()).bitcast(),
                    };
                    rhs = rhs.add(S::LANES * kind.bytes_per_lane());
                }
                for r in 0..MR {
                    let lhs_value = *lhs.cast::<i32>().add(r * lhs_stride + k_step + set);
                    let lhs_vector = IntVector::<S>::splat(simd, lhs_value);
                    for v in 0..NR_VECTORS {
                        acc[set][r][v] = accumulate(acc[set][r][v], lhs_vector, weights[v]);
                    }
                }
            }
        }
        for r in 0..MR {
            for v in 0..NR_VECTORS {
                let (first, second) = (acc[0][r][v], acc[1][r][v]);
                let total = match kind {
                    _ if acc_sets == 1 => first.bitcast(),
                    DotKind::Bf16x2 => first.bitcast::<Vector<S>>() + second.bitcast::<Vector<S>>(),
                    _ => (first + second).bitcast(),
                };
                simd.store(dst.add((r * NR_VECTORS + v) * S::LANES), total);
            }
        }
    }
}
