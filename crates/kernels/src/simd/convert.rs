//! Conversions and dot products of 8- and 16-bit types. The default methods are portable.

use fearless_simd::prelude::*;
use half::f16;

use super::Vector;

/// The native `i32` vector of an instruction set.
pub(crate) type IntVector<S> = <S as Simd>::i32s;

/// Every method must be `#[inline(always)]`.
pub(crate) trait SimdConvert: Simd {
    /// Loads fp16 values and converts them to `f32`.
    ///
    /// # Safety
    /// `src` is readable for one value per lane.
    #[inline(always)]
    unsafe fn load_f16(self, src: *const u16) -> Vector<Self> {
        /// Scaling by 2^112 moves the exponent's bias from 15 to 127.
        const REBIAS: f32 = f32::from_bits((127 + 112) << 23);
        // SAFETY: the caller upholds the same preconditions.
        let bits = unsafe { self.load_u16(src) };
        let magnitude = bits & 0x7fff;
        let normal: Vector<Self> = (magnitude << 13).bitcast();
        let non_finite: Vector<Self> = ((magnitude << 13) | 0x7f80_0000).bitcast();
        // Subnormal fp16 values are converted as integers, since kernels run with denormals
        // flushed.
        let subnormal =
            magnitude.to_float::<Vector<Self>>() * f16::MIN_POSITIVE_SUBNORMAL.to_f32_const();
        let not_subnormal = magnitude.simd_lt(0x7c00).select(normal * REBIAS, non_finite);
        magnitude
            .simd_lt(0x400)
            .select(subnormal, not_subnormal)
            .copysign((bits << 16).bitcast::<Vector<Self>>())
    }

    /// Rounds each lane to the nearest fp16 value.
    #[inline(always)]
    fn round_to_f16(self, mut value: Vector<Self>) -> Vector<Self> {
        for lane in value.as_mut_slice() {
            *lane = f16::from_f32_const(*lane).to_f32_const();
        }
        value
    }

    /// Loads and zero-extends 16-bit integers.
    ///
    /// # Safety
    /// `src` is readable for one value per lane.
    #[inline(always)]
    unsafe fn load_u16(self, src: *const u16) -> IntVector<Self> {
        // SAFETY: the pointer is valid for every lane.
        IntVector::<Self>::from_fn(self, |lane| unsafe { *src.add(lane) }.into())
    }

    /// Loads and sign-extends 8-bit integers.
    ///
    /// # Safety
    /// `src` is readable for one value per lane.
    #[inline(always)]
    unsafe fn load_i8(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: the pointer is valid for every lane.
        IntVector::<Self>::from_fn(self, |lane| unsafe { *src.add(lane) }.into())
    }

    /// Stores the low byte of each lane.
    ///
    /// # Safety
    /// `dst` is writable for one byte per lane.
    #[inline(always)]
    unsafe fn store_low_bytes(self, dst: *mut u8, integers: IntVector<Self>) {
        for (lane, &integer) in integers.as_slice().iter().enumerate() {
            // SAFETY: the pointer is valid for every lane.
            unsafe { *dst.add(lane) = integer as u8 };
        }
    }

    /// Loads two bytes per lane, and sign-extends each to 16 bits.
    ///
    /// # Safety
    /// `src` is readable for two bytes per lane.
    #[inline(always)]
    unsafe fn load_i8_pairs(self, src: *const i8) -> IntVector<Self> {
        // SAFETY: the pointer is valid for every lane.
        let load_byte = |index: usize| i32::from(unsafe { *src.add(index) });
        IntVector::<Self>::from_fn(self, |lane| {
            load_byte(2 * lane) & 0xffff | load_byte(2 * lane + 1) << 16
        })
    }

    /// Indexes `table` with the low `BITS` bits of each lane of `indices`.
    #[inline(always)]
    fn lookup_palette<const BITS: u32>(
        self,
        table: &[f32; 256],
        indices: IntVector<Self>,
    ) -> Vector<Self> {
        Vector::<Self>::from_fn(self, |lane| table[indices[lane] as usize % (1 << BITS)])
    }

    /// Adds to `acc` the dot product of the two `i16` values in each lane of `a` and `b`
    /// (`pmaddwd`).
    #[inline(always)]
    fn dot_i16x2(self, acc: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        acc + ((a << 16) >> 16) * ((b << 16) >> 16) + (a >> 16) * (b >> 16)
    }

    /// Adds to `acc` the dot product of the four bytes in each lane, which are unsigned in `a` and
    /// signed in `b` (`vpdpbusd`).
    #[inline(always)]
    fn dot_i8x4(self, mut acc: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        for shift in [0, 8, 16, 24] {
            acc += ((a >> shift) & 0xff) * ((b << (24 - shift)) >> 24);
        }
        acc
    }

    /// [`dot_i8x4`](Self::dot_i8x4) where no byte of `b` has a magnitude above 64 (`pmaddubsw`).
    #[inline(always)]
    fn dot_i8x4_reduced_range(self, acc: Self::i32s, a: Self::i32s, b: Self::i32s) -> Self::i32s {
        self.dot_i8x4(acc, a, b)
    }

    /// [`dot_i8x4`](Self::dot_i8x4) of two pairs of vectors. For each 16-bit part of a lane, the
    /// magnitudes of its four products must sum to less than 2^15.
    #[inline(always)]
    fn dot_i8x8(self, acc: Self::i32s, a: [Self::i32s; 2], b: [Self::i32s; 2]) -> Self::i32s {
        self.dot_i8x4(self.dot_i8x4(acc, a[0], b[0]), a[1], b[1])
    }
}

/// Rounds each lane to the nearest `bfloat16`, which is left in the upper 16 bits.
#[inline(always)]
pub(crate) fn round_to_bf16<S: Simd>(value: Vector<S>) -> Vector<S> {
    let bits: IntVector<S> = value.bitcast();
    let rounded = value.is_nan().select(bits | 0x40_0000, bits + 0x7fff + ((bits >> 16) & 1));
    (rounded & !0xffff).bitcast()
}

#[cfg(not(any(target_arch = "aarch64", all(target_arch = "wasm32", target_feature = "simd128"))))]
impl SimdConvert for crate::simd::Portable {}
