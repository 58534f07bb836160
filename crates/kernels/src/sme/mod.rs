//! Arm's Scalable Matrix Extension: detection, and GEMM loops that each enter streaming mode once.
//!
//! The loops require 512-bit streaming vectors. They use no SVE instruction outside streaming mode
//! and no NEON instruction inside it, since Apple's chips support neither.
//!
//! Accumulators are stored as rows of [`TILE_COLUMNS`] values, and are written for whole tiles.

use std::arch::asm;

use crate::cpu_info::IsaLevel;

/// Runs assembly in streaming mode, with `p0` all true. Operands must name their registers, and the
/// assembly may clobber any other caller-saved register.
macro_rules! streaming_asm {
    ($($line:expr),* ; $($operands:tt)*) => {{
        $crate::sme::prepare_streaming_mode();
        std::arch::asm!(
            ".arch_extension sme2",
            ".arch_extension sme-f16f16",
            "smstart",
            "ptrue p0.b",
            $($line,)*
            "smstop",
            $($operands)*
            clobber_abi("C"),
            options(nostack),
        )
    }};
}

/// Stores the four f32 ZA tiles as a 32 x 32 block at `x15`, and advances `x15` by [`TILE_ROWS`]
/// rows.
macro_rules! store_za_tiles {
    () => {
        "
        mov x9, #16
        mov w12, #0
        8:
        st1w {{za0h.s[w12, 0]}}, p0, [x15]
        st1w {{za1h.s[w12, 0]}}, p0, [x15, x9, lsl #2]
        add x10, x15, #4096
        st1w {{za2h.s[w12, 0]}}, p0, [x10]
        st1w {{za3h.s[w12, 0]}}, p0, [x10, x9, lsl #2]
        add x15, x15, #256
        add w12, w12, #1
        cmp w12, #16
        b.ne 8b
        add x15, x15, #4096
        "
    };
}

pub(crate) mod gemm_f32;
pub(crate) mod gemm_fp16;
mod lazy_save;

/// `f32` lanes per streaming vector.
pub(crate) const VECTOR_LEN: usize = 16;
/// Rows per lhs tile.
pub(crate) const TILE_ROWS: usize = 2 * VECTOR_LEN;
/// Values per row of accumulators.
pub(crate) const TILE_COLUMNS: usize = 4 * VECTOR_LEN;

/// A packed lhs: tiles of `[k_steps, TILE_ROWS]` 32-bit elements.
#[derive(Clone, Copy)]
pub(crate) struct TransposedLhs {
    pub start: *const f32,
    /// At least 1.
    pub tile_count: usize,
    /// Elements from one tile to the next.
    pub tile_stride: usize,
}

/// The ISA level of this CPU, if it has SME2 with a streaming vector length of [`VECTOR_LEN`].
pub(crate) fn detect_level() -> Option<IsaLevel> {
    let Features { has_sme2, has_f16f16 } = detect_features();
    // SAFETY: the operating system reports SME support.
    (has_sme2 && unsafe { read_vector_len() } == VECTOR_LEN).then_some(if has_f16f16 {
        IsaLevel::SmeF16F16
    } else {
        IsaLevel::Sme2
    })
}

/// # Safety
/// The CPU has SME.
unsafe fn read_vector_len() -> usize {
    let bytes: usize;
    // SAFETY: `rdsvl` only writes its output register.
    unsafe { asm!(".arch_extension sme", "rdsvl {}, #1", out(reg) bytes, options(nomem, nostack)) };
    bytes / size_of::<f32>()
}

/// Makes ZA available to a loop, by committing a caller's dormant ZA state if there is one.
///
/// # Panics
/// If this thread's streaming vector length has changed since [`detect_level`].
///
/// # Safety
/// The CPU has SME.
unsafe fn prepare_streaming_mode() {
    // SAFETY: the caller guarantees SME support.
    let vector_len = unsafe { read_vector_len() };
    assert!(
        vector_len == VECTOR_LEN,
        "this thread's SME vector length changed from {VECTOR_LEN} to {vector_len} f32 lanes"
    );
    // SAFETY: the caller guarantees SME support, and the vector length was just checked.
    unsafe { lazy_save::commit_dormant_za() }
}

/// The SME features that the operating system reports.
struct Features {
    has_sme2: bool,
    has_f16f16: bool,
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn detect_features() -> Features {
    const SME2_BIT: u32 = 37;
    const F16F16_BIT: u32 = 42;
    // SAFETY: the call only reads the process's auxiliary vector.
    let bits = unsafe { libc::getauxval(libc::AT_HWCAP2) };
    Features { has_sme2: bits >> SME2_BIT & 1 == 1, has_f16f16: bits >> F16F16_BIT & 1 == 1 }
}

#[cfg(target_vendor = "apple")]
fn detect_features() -> Features {
    let has_feature = |name: &std::ffi::CStr| {
        let (mut value, mut len) = (0i32, size_of::<i32>());
        let (dst, null) = ((&raw mut value).cast(), std::ptr::null_mut());
        // SAFETY: `name` is NUL-terminated, and at most `len` bytes are written to `value`.
        unsafe { libc::sysctlbyname(name.as_ptr(), dst, &raw mut len, null, 0) == 0 && value != 0 }
    };
    Features {
        has_sme2: has_feature(c"hw.optional.arm.FEAT_SME2"),
        has_f16f16: has_feature(c"hw.optional.arm.FEAT_SME_F16F16"),
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android", target_vendor = "apple")))]
fn detect_features() -> Features {
    Features { has_sme2: false, has_f16f16: false }
}
