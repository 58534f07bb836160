//! The WebAssembly simd128 implementation of the SIMD traits.

use std::arch::wasm32::*;

use fearless_simd::prelude::*;
use fearless_simd::wasm32::WasmSimd128;

use super::convert::{IntVector, SimdConvert};
use super::{EXPONENT_BIAS, FRACTION_BITS, SimdExt, Vector};
use crate::aligned_buffer::CACHE_LINE_LEN;

impl SimdExt for WasmSimd128 {
    /// A WebAssembly engine on x86 has 16 registers, reserves some, and needs a temporary for each
    /// multiplication.
    const MAX_MR: &[usize] = &[8, 4, 2];

    #[inline(always)]
    unsafe fn assume_available() -> Self {
        fearless_simd::Level::baseline().as_wasm_simd128().expect("the target has simd128")
    }

    #[inline(always)]
    fn shuffle(self, value: Vector<Self>, lanes: Self::u32s) -> Vector<Self> {
        let bytes = (lanes & 3) * 0x0404_0404 + 0x0302_0100;
        i8x16_swizzle(value.into(), bytes.into()).simd_into(self)
    }

    /// Uses a rounding addition, since WebAssembly's saturating float-to-int conversion takes many
    /// x86 instructions.
    #[inline(always)]
    fn ldexp(self, value: Vector<Self>, exponent: Vector<Self>) -> Vector<Self> {
        const ROUNDING_BIAS: f32 = (3 << 22) as f32;
        let biased =
            (exponent + (ROUNDING_BIAS + 2.0 * EXPONENT_BIAS as f32)).bitcast::<IntVector<Self>>();
        let half = biased >> 1;
        let first: Vector<Self> = (half << FRACTION_BITS).bitcast();
        let second: Vector<Self> = ((biased - half) << FRACTION_BITS).bitcast();
        value * first * second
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

impl SimdConvert for WasmSimd128 {
    #[inline(always)]
    unsafe fn load_u16(self, src: *const u16) -> IntVector<Self> {
        // SAFETY: `src` is valid for 8 bytes.
        unsafe { u32x4_load_extend_u16x4(src) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: `src` is valid for 4 bytes, and the load needs no alignment.
        let bytes = unsafe { v128_load32_zero(src.cast()) };
        i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(bytes)).simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: `src` is valid for 8 bytes.
        unsafe { i16x8_load_extend_i8x8(src) }.simd_into(self)
    }

    #[inline(always)]
    fn dot_i16x2(self, sums: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        i32x4_add(sums.into(), i32x4_dot_i16x8(a.into(), b.into())).simd_into(self)
    }
}
