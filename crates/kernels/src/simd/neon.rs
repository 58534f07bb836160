//! The NEON implementation of the SIMD traits.

use std::arch::aarch64::*;
use std::arch::asm;

use fearless_simd::aarch64::Neon;
use fearless_simd::prelude::*;

use super::convert::{IntVector, SimdConvert};
use super::{MAX_MR_32_REGISTERS, SimdExt, Vector};
use crate::aligned_buffer::CACHE_LINE_LEN;

/// Converts 32-bit lane indices to the byte indices that `tbl` takes.
#[inline(always)]
fn to_byte_indices(lanes: uint32x4_t) -> uint8x16_t {
    // SAFETY: every AArch64 has NEON.
    unsafe { vreinterpretq_u8_u32(vmlaq_n_u32(vdupq_n_u32(0x0302_0100), lanes, 0x0404_0404)) }
}

impl SimdExt for Neon {
    const MAX_MR: &[usize] = MAX_MR_32_REGISTERS;
    const PANEL_VECTORS: usize = 4;
    const HAS_FMA: bool = true;

    #[inline(always)]
    unsafe fn assume_available() -> Self {
        // SAFETY: every AArch64 has NEON.
        unsafe { Self::assume_supported() }
    }

    #[inline(always)]
    fn prefetch_l2(self, address: *const f32) {
        // SAFETY: a prefetch never faults.
        unsafe {
            asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
        }
    }

    #[inline(always)]
    fn shuffle(self, value: Vector<Self>, lanes: Self::u32s) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe {
            let bytes = vreinterpretq_u8_f32(value.into());
            vreinterpretq_f32_u8(vqtbl1q_u8(bytes, to_byte_indices((lanes & 3).into())))
                .simd_into(self)
        }
    }

    #[inline(always)]
    fn permute_blend(
        self,
        base: Vector<Self>,
        window: Vector<Self>,
        lanes: &[i8; CACHE_LINE_LEN],
    ) -> Vector<Self> {
        // SAFETY: `lanes` contains the 4 bytes that are read.
        let lanes = unsafe { self.load_i8(lanes.as_ptr()) };
        lanes.simd_lt(0).select(base, self.shuffle(window, lanes.bitcast()))
    }
}

impl SimdConvert for Neon {
    #[inline(always)]
    unsafe fn load_f16(self, src: *const u16) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and `src` is valid for 8 bytes.
        unsafe { vcvt_f32_f16(std::mem::transmute::<uint16x4_t, float16x4_t>(vld1_u16(src))) }
            .simd_into(self)
    }

    #[inline(always)]
    fn round_to_f16(self, value: Vector<Self>) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe { vcvt_f32_f16(vcvt_f16_f32(value.into())) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_u16(self, src: *const u16) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and `src` is valid for 8 bytes.
        unsafe { vreinterpretq_s32_u32(vmovl_u16(vld1_u16(src))) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and `src` is valid for 4 bytes.
        unsafe {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(src.cast::<u32>().read_unaligned()));
            vmovl_s16(vget_low_s16(vmovl_s8(bytes))).simd_into(self)
        }
    }

    #[inline(always)]
    fn lookup_palette<const BITS: u32>(
        self,
        table: &[f32; 256],
        indices: IntVector<Self>,
    ) -> Vector<Self> {
        if BITS > 4 {
            return Vector::<Self>::from_fn(self, |lane| table[usize::from(indices[lane] as u8)]);
        }
        // SAFETY: the token proves ISA support, and `table` contains the 64 bytes that are read.
        unsafe {
            let bytes = to_byte_indices(vreinterpretq_u32_s32((indices & 15).into()));
            let entries = table.as_ptr().cast::<uint8x16x4_t>().read_unaligned();
            vreinterpretq_f32_u8(vqtbl4q_u8(entries, bytes)).simd_into(self)
        }
    }
}

/// Converts the four elements of `values` to fp16 and stores them.
///
/// # Safety
/// `values` has four elements, and `dst` is writable for four fp16 values.
#[inline(always)]
pub(crate) unsafe fn store_f16(dst: *mut u16, values: &[f32]) {
    // SAFETY: the caller guarantees that source and destination are valid.
    unsafe { dst.cast::<float16x4_t>().write_unaligned(vcvt_f16_f32(vld1q_f32(values.as_ptr()))) }
}
