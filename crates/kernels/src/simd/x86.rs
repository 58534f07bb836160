//! The AVX2 and AVX-512 implementations of the SIMD traits.

use std::arch::x86_64::*;

use fearless_simd::prelude::*;
use fearless_simd::x86::{Avx2, Avx512};

use super::convert::{IntVector, SimdConvert};
use super::{MAX_MR_32_REGISTERS, SimdExt, Vector};
use crate::aligned_buffer::CACHE_LINE_LEN;

impl SimdExt for Avx512 {
    const MAX_MR: &[usize] = MAX_MR_32_REGISTERS;
    const PANEL_VECTORS: usize = 4;
    const HAS_FMA: bool = true;

    #[inline(always)]
    unsafe fn assume_available() -> Self {
        // SAFETY: the caller guarantees ISA support.
        unsafe { Self::assume_supported() }
    }

    #[inline(always)]
    unsafe fn store_partial(self, dst: *mut f32, value: Vector<Self>, count: usize) {
        // SAFETY: the token proves ISA support, and the mask covers `count` lanes.
        unsafe { _mm512_mask_storeu_ps(dst, _bzhi_u32(!0, count as u32) as u16, value.into()) }
    }

    #[inline(always)]
    unsafe fn load_repeated<const N: usize>(self, src: *const f32) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and each arm reads `N` elements.
        unsafe {
            match N {
                1 => _mm512_set1_ps(*src),
                2 => _mm512_castpd_ps(_mm512_set1_pd(src.cast::<f64>().read_unaligned())),
                4 => _mm512_broadcast_f32x4(_mm_loadu_ps(src)),
                8 => _mm512_broadcast_f32x8(_mm256_loadu_ps(src)),
                _ => _mm512_loadu_ps(src),
            }
            .simd_into(self)
        }
    }

    #[inline(always)]
    fn shuffle(self, value: Vector<Self>, lanes: Self::u32s) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe { _mm512_permutexvar_ps(lanes.into(), value.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn ldexp(self, value: Vector<Self>, exponent: Vector<Self>) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe { _mm512_scalef_ps(value.into(), exponent.into()) }.simd_into(self)
    }

    #[inline(always)]
    fn permute_blend(
        self,
        base: Vector<Self>,
        window: Vector<Self>,
        lanes: &[i8; CACHE_LINE_LEN],
    ) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and `lanes` has the 16 bytes that are read.
        unsafe {
            let bytes = _mm_loadu_si128(lanes.as_ptr().cast());
            let (mask, lanes) = (!_mm_movepi8_mask(bytes), _mm512_cvtepi8_epi32(bytes));
            _mm512_mask_permutexvar_ps(base.into(), mask, lanes, window.into()).simd_into(self)
        }
    }
}

impl SimdExt for Avx2 {
    const HAS_FMA: bool = true;

    #[inline(always)]
    unsafe fn assume_available() -> Self {
        // SAFETY: the caller guarantees ISA support.
        unsafe { Self::assume_supported() }
    }

    #[inline(always)]
    unsafe fn store_partial(self, dst: *mut f32, value: Vector<Self>, count: usize) {
        // SAFETY: the token proves ISA support, and the stores cover exactly `count` lanes.
        unsafe {
            if count == Self::LANES {
                return self.store(dst, value);
            }
            // Masked stores are microcoded on AMD, and slower than these three together.
            let (mut dst, mut remaining) = (dst, _mm256_castps256_ps128(value.into()));
            if count & 4 != 0 {
                _mm_storeu_ps(dst, remaining);
                (dst, remaining) = (dst.add(4), _mm256_extractf128_ps::<1>(value.into()));
            }
            if count & 2 != 0 {
                _mm_storeu_si64(dst.cast(), _mm_castps_si128(remaining));
                (dst, remaining) = (dst.add(2), _mm_movehl_ps(remaining, remaining));
            }
            if count & 1 != 0 {
                _mm_store_ss(dst, remaining);
            }
        }
    }

    #[inline(always)]
    unsafe fn load_repeated<const N: usize>(self, src: *const f32) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and each arm reads `N` elements.
        unsafe {
            match N {
                1 => _mm256_set1_ps(*src),
                2 => _mm256_castpd_ps(_mm256_set1_pd(src.cast::<f64>().read_unaligned())),
                4 => _mm256_loadu2_m128(src, src),
                _ => _mm256_loadu_ps(src),
            }
            .simd_into(self)
        }
    }

    #[inline(always)]
    fn shuffle(self, value: Vector<Self>, lanes: Self::u32s) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe { _mm256_permutevar8x32_ps(value.into(), lanes.into()) }.simd_into(self)
    }

    /// Only the first of the three stages crosses the 128-bit boundary.
    #[inline(always)]
    fn try_transpose(
        mut block: [Vector<Self>; CACHE_LINE_LEN],
    ) -> Option<[Vector<Self>; CACHE_LINE_LEN]> {
        // SAFETY: the vector arguments prove ISA support.
        unsafe {
            let (simd, mut rows) = (Self::assume_available(), [_mm256_setzero_ps(); 8]);
            for i in 0..4 {
                let (upper, lower) = (block[i].into(), block[i + 4].into());
                rows[i] = _mm256_permute2f128_ps::<0x20>(upper, lower);
                rows[i + 4] = _mm256_permute2f128_ps::<0x31>(upper, lower);
            }
            for first in [0, 4] {
                let [a, b, c, d] = [rows[first], rows[first + 1], rows[first + 2], rows[first + 3]];
                let low = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
                let high = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
                block[first] = _mm256_unpacklo_ps(low.0, low.1).simd_into(simd);
                block[first + 1] = _mm256_unpackhi_ps(low.0, low.1).simd_into(simd);
                block[first + 2] = _mm256_unpacklo_ps(high.0, high.1).simd_into(simd);
                block[first + 3] = _mm256_unpackhi_ps(high.0, high.1).simd_into(simd);
            }
        }
        Some(block)
    }

    #[inline(always)]
    fn permute_blend(
        self,
        base: Vector<Self>,
        window: Vector<Self>,
        lanes: &[i8; CACHE_LINE_LEN],
    ) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and `lanes` contains the 8 bytes that are read.
        unsafe {
            let lanes = _mm256_cvtepi8_epi32(_mm_loadl_epi64(lanes.as_ptr().cast()));
            let permuted = _mm256_permutevar8x32_ps(window.into(), lanes);
            _mm256_blendv_ps(permuted, base.into(), _mm256_castsi256_ps(lanes)).simd_into(self)
        }
    }
}

impl SimdConvert for Avx2 {
    #[inline(always)]
    fn dot_i8x4_reduced_range(self, acc: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        // SAFETY: the token proves ISA support.
        let i16_sums = unsafe { _mm256_maddubs_epi16(a.into(), b.into()) };
        self.dot_i16x2(acc, i16_sums.simd_into(self), IntVector::<Self>::splat(self, 0x1_0001))
    }

    #[inline(always)]
    fn dot_i8x8(self, acc: Self::i32s, a: [Self::i32s; 2], b: [Self::i32s; 2]) -> Self::i32s {
        // SAFETY: the token proves ISA support.
        let i16_sums = unsafe {
            let first = _mm256_maddubs_epi16(a[0].into(), b[0].into());
            _mm256_add_epi16(first, _mm256_maddubs_epi16(a[1].into(), b[1].into()))
        };
        self.dot_i16x2(acc, i16_sums.simd_into(self), IntVector::<Self>::splat(self, 0x1_0001))
    }

    #[inline(always)]
    unsafe fn load_f16(self, src: *const u16) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and the pointer is valid for 16 bytes.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    fn round_to_f16(self, value: Vector<Self>) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe { _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value.into())) }
            .simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_u16(self, src: *const u16) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and the pointer is valid for 16 bytes.
        unsafe { _mm256_cvtepu16_epi32(_mm_loadu_si128(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and `src` is valid for 8 bytes.
        unsafe { _mm256_cvtepi8_epi32(_mm_loadl_epi64(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and the pointer is valid for 16 bytes.
        unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    fn lookup_palette<const BITS: u32>(
        self,
        table: &[f32; 256],
        indices: Self::i32s,
    ) -> Vector<Self> {
        let table = table.as_ptr();
        // SAFETY: the token proves ISA support, and no index exceeds 255.
        unsafe {
            if BITS > 4 {
                return _mm256_i32gather_ps::<4>(table, (indices & 0xff).into()).simd_into(self);
            }
            let low = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), indices.into());
            let high = _mm256_permutevar8x32_ps(_mm256_loadu_ps(table.add(8)), indices.into());
            let is_high = _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices.into()));
            _mm256_blendv_ps(low, high, is_high).simd_into(self)
        }
    }

    #[inline(always)]
    fn dot_i16x2(self, acc: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        // SAFETY: the token proves ISA support.
        unsafe { _mm256_add_epi32(acc.into(), _mm256_madd_epi16(a.into(), b.into())) }
            .simd_into(self)
    }
}

impl SimdConvert for Avx512 {
    #[inline(always)]
    unsafe fn store_low_bytes(self, dst: *mut u8, integers: IntVector<Self>) {
        // SAFETY: the token proves ISA support, and the pointer is valid for 16 bytes.
        unsafe { _mm_storeu_si128(dst.cast(), _mm512_cvtepi32_epi8(integers.into())) }
    }

    #[inline(always)]
    unsafe fn load_f16(self, src: *const u16) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and `src` is valid for 32 bytes.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    fn round_to_f16(self, value: Vector<Self>) -> Vector<Self> {
        // SAFETY: the token proves ISA support.
        unsafe { _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value.into())) }
            .simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_u16(self, src: *const u16) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and `src` is valid for 32 bytes.
        unsafe { _mm512_cvtepu16_epi32(_mm256_loadu_si256(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    unsafe fn load_i8(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: the token proves ISA support, and the pointer is valid for 16 bytes.
        unsafe { _mm512_cvtepi8_epi32(_mm_loadu_si128(src.cast())) }.simd_into(self)
    }

    #[inline(always)]
    fn lookup_palette<const BITS: u32>(
        self,
        table: &[f32; 256],
        indices: Self::i32s,
    ) -> Vector<Self> {
        // SAFETY: the token proves ISA support, and no index exceeds 255.
        unsafe {
            match BITS {
                4 => _mm512_permutexvar_ps(indices.into(), _mm512_loadu_ps(table.as_ptr())),
                _ => _mm512_i32gather_ps::<4>((indices & 0xff).into(), table.as_ptr()),
            }
            .simd_into(self)
        }
    }

    #[inline(always)]
    fn dot_i8x4(self, acc: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        // SAFETY: the token proves ISA support, which includes VNNI.
        unsafe { _mm512_dpbusd_epi32(acc.into(), a.into(), b.into()) }.simd_into(self)
    }
}
