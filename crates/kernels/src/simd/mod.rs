//! Extensions to `fearless_simd`: register tile sizes, raw loads and stores, and the operations
//! that need intrinsics.

pub(crate) mod convert;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod simd128;
pub(crate) mod transpose;
#[cfg(target_arch = "x86_64")]
mod x86;

use fearless_simd::prelude::*;

use self::convert::SimdConvert;
use crate::aligned_buffer::CACHE_LINE_LEN;

/// The native `f32` vector of an instruction set.
pub(crate) type Vector<S> = <S as Simd>::f32s;
/// A lane mask for a [`Vector`].
pub(crate) type Mask<S> = <S as Simd>::mask32s;

/// [`SimdExt::MAX_MR`] for 32 vector registers. Eight rows saturate two FMA pipes of latency 4, and
/// their offsets still fit in x86-64's general registers.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) const MAX_MR_32_REGISTERS: &[usize] = &[8, 8, 8, 6];
/// [`SimdExt::MAX_MR`] for 16 vector registers: at most 12 accumulators. Four rows of three vectors
/// would need every register, and the resulting spill halves the speed.
pub(crate) const MAX_MR_16_REGISTERS: &[usize] = &[8, 6, 3];

/// Fraction bits of an `f32`.
pub(crate) const FRACTION_BITS: u32 = f32::MANTISSA_DIGITS - 1;
/// The exponent bias of an `f32`.
pub(crate) const EXPONENT_BIAS: i32 = f32::MAX_EXP - 1;

const LANE_INDICES: [u32; CACHE_LINE_LEN] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

/// The token of an instruction set that kernels are compiled for. Every method must be
/// `#[inline(always)]`.
pub(crate) trait SimdExt: Simd + SimdConvert {
    const LANES: usize = <Vector<Self> as SimdBase<Self>>::LEN;
    /// Entry `i` is the maximum MR of a register tile that is `i + 1` vectors wide.
    const MAX_MR: &[usize] = MAX_MR_16_REGISTERS;
    /// Vectors per row of a full rhs panel: the width with the fewest loads per FMA.
    const PANEL_VECTORS: usize = 2;
    /// Whether `mul_add` is known to round only once.
    const HAS_FMA: bool = false;

    /// # Safety
    /// The CPU supports this instruction set.
    unsafe fn assume_available() -> Self;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        Vector::<Self>::splat(self, value)
    }

    /// Prefetches the cache line at `address`, which need not be valid, into the L2 cache.
    #[inline(always)]
    fn prefetch_l2(self, _address: *const f32) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(_address.cast());
        }
    }

    /// Prefetches the cache line at `address`, which need not be valid, into the L1 cache.
    #[inline(always)]
    fn prefetch_l1(self, _address: *const f32) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_address.cast());
        }
    }

    /// The mask of the first `count` lanes.
    #[inline(always)]
    fn mask_first(self, count: usize) -> Mask<Self> {
        Self::u32s::from_slice(self, &LANE_INDICES[..Self::LANES]).simd_lt(count as u32)
    }

    /// # Safety
    /// `src` is readable for `LANES` elements.
    #[inline(always)]
    unsafe fn load(self, src: *const f32) -> Vector<Self> {
        // SAFETY: the caller guarantees `LANES` readable elements.
        Vector::<Self>::load_array(self, unsafe { read_array::<Self>(src) })
    }

    /// Loads `count` consecutive pairs, where `count` is in `1..=LANES`. Returns the vectors of
    /// their first and of their second elements.
    ///
    /// # Safety
    /// `src` is readable for `2 * count` elements, rounded up to whole vectors.
    #[inline(always)]
    unsafe fn load_deinterleaved(
        self,
        src: *const f32,
        count: usize,
    ) -> (Vector<Self>, Vector<Self>) {
        let second_offset = if 2 * count > Self::LANES { Self::LANES } else { 0 };
        // SAFETY: both vectors start within the pairs.
        unsafe { self.load(src).deinterleave(self.load(src.add(second_offset))) }
    }

    /// # Safety
    /// `dst` is writable for `LANES` elements.
    #[inline(always)]
    unsafe fn store(self, dst: *mut f32, value: Vector<Self>) {
        // SAFETY: the caller guarantees `LANES` writable elements.
        unsafe { dst.cast::<Array<Self>>().write(value.to_array()) }
    }

    /// Stores the first `count` lanes, where `count` is in `1..=LANES`.
    ///
    /// # Safety
    /// `dst` is writable for `count` elements.
    #[inline(always)]
    unsafe fn store_partial(self, dst: *mut f32, value: Vector<Self>, count: usize) {
        // SAFETY: only lanes below `count` are written.
        unsafe {
            if count == Self::LANES {
                return self.store(dst, value);
            }
            for lane in 0..Self::LANES - 1 {
                if lane < count {
                    *dst.add(lane) = value[lane];
                }
            }
        }
    }

    /// Broadcasts `N` consecutive elements across a vector. `N` is a power of two up to `LANES`.
    ///
    /// # Safety
    /// `src` is readable for `N` elements.
    #[inline(always)]
    unsafe fn load_repeated<const N: usize>(self, src: *const f32) -> Vector<Self> {
        let mut value = self.splat(0.0);
        for lane in 0..Self::LANES {
            // SAFETY: the index is below `N`.
            value[lane] = unsafe { *src.add(lane % N) };
        }
        value
    }

    /// Permutes `value`: lane `i` of the result is `value[lanes[i]]`.
    #[inline(always)]
    fn shuffle(self, value: Vector<Self>, lanes: Self::u32s) -> Vector<Self> {
        let mut shuffled = value;
        for lane in 0..Self::LANES {
            shuffled[lane] = value[lanes[lane] as usize % Self::LANES];
        }
        shuffled
    }

    /// Transposes the first `LANES` vectors, if the ISA has a faster sequence than interleaving.
    #[inline(always)]
    fn try_transpose(
        _block: [Vector<Self>; CACHE_LINE_LEN],
    ) -> Option<[Vector<Self>; CACHE_LINE_LEN]> {
        None
    }

    /// `value * 2^exponent`, for an integer `exponent` within ±250.
    #[inline(always)]
    fn ldexp(self, value: Vector<Self>, exponent: Vector<Self>) -> Vector<Self> {
        // Both factors are normal numbers, so only the last multiplication can round.
        let exponent = exponent.to_int::<Self::i32s>();
        let half = exponent >> 1;
        let first: Vector<Self> = ((half + EXPONENT_BIAS) << FRACTION_BITS).bitcast();
        let second: Vector<Self> = ((exponent - half + EXPONENT_BIAS) << FRACTION_BITS).bitcast();
        value * first * second
    }

    /// Copies `len` elements in ascending order, so `dst` may overlap `src` if `dst < src`.
    ///
    /// # Safety
    /// `dst` is writable for `len` elements, and `src` is readable for `len` rounded up to whole
    /// vectors.
    #[inline(always)]
    unsafe fn copy_elements(self, src: *const f32, dst: *mut f32, len: usize) {
        // SAFETY: the caller guarantees that source and destination are valid.
        unsafe {
            self.fill_with(
                dst,
                len,
                #[inline(always)]
                |offset| self.load(src.add(offset)),
            );
        }
    }

    /// Writes `len` elements. Calls `compute_vector(offset)` for each multiple of `LANES` below
    /// `len`, in ascending order.
    ///
    /// # Safety
    /// `dst` is writable for `len` elements.
    #[inline(always)]
    unsafe fn fill_with(
        self,
        dst: *mut f32,
        len: usize,
        mut compute_vector: impl FnMut(usize) -> Vector<Self>,
    ) {
        let mut offset = 0;
        // SAFETY: each store ends at or before `len`.
        unsafe {
            while offset + Self::LANES <= len {
                self.store(dst.add(offset), compute_vector(offset));
                offset += Self::LANES;
            }
            if offset < len {
                self.store_partial(dst.add(offset), compute_vector(offset), len - offset);
            }
        }
    }

    /// Lane `i` of the result is `window[lanes[i]]`, or `base[i]` where `lanes[i]` is negative.
    #[inline(always)]
    fn permute_blend(
        self,
        mut base: Vector<Self>,
        window: Vector<Self>,
        lanes: &[i8; CACHE_LINE_LEN],
    ) -> Vector<Self> {
        for lane in 0..Self::LANES {
            if lanes[lane] >= 0 {
                base[lane] = window[lanes[lane] as usize % Self::LANES];
            }
        }
        base
    }
}

type Array<S> = <Vector<S> as SimdBase<S>>::Array;

/// # Safety
/// `src` is readable for `LANES` elements.
#[inline(always)]
unsafe fn read_array<S: Simd>(src: *const f32) -> Array<S> {
    // SAFETY: the array has the alignment of one `f32`.
    unsafe { src.cast::<Array<S>>().read() }
}

pub(crate) use baseline::Portable;

#[cfg(all(any(target_arch = "x86_64", target_arch = "x86"), target_feature = "sse2"))]
mod baseline {
    pub(crate) type Portable = fearless_simd::x86::Sse2;

    impl super::SimdExt for Portable {
        #[inline(always)]
        unsafe fn assume_available() -> Self {
            // SAFETY: the target has SSE2.
            unsafe { Self::assume_supported() }
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod baseline {
    pub(crate) type Portable = fearless_simd::aarch64::Neon;
}

#[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
mod baseline {
    pub(crate) type Portable = fearless_simd::wasm32::WasmSimd128;
}

#[cfg(not(any(
    all(any(target_arch = "x86_64", target_arch = "x86"), target_feature = "sse2"),
    target_arch = "aarch64",
    all(target_arch = "wasm32", target_feature = "simd128"),
)))]
mod baseline {
    pub(crate) type Portable = fearless_simd::Fallback;

    impl super::SimdExt for Portable {
        #[inline(always)]
        unsafe fn assume_available() -> Self {
            Self::new()
        }
    }
}
