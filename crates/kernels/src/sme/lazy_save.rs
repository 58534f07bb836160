//! The callee's side of the ZA lazy-save scheme of AAPCS64.
//!
//! A caller may leave live data in ZA during a call, with `TPIDR2_EL0` pointing to a
//! [`Tpidr2Block`]. ZA is then *dormant*. A callee that uses ZA must first store the data to the
//! block's buffer and clear `TPIDR2_EL0`, which tells the caller to restore it.

use std::arch::asm;

use super::VECTOR_LEN;

/// Bytes per horizontal slice of ZA.
const SLICE_BYTES: usize = VECTOR_LEN * size_of::<f32>();
/// The `PSTATE.ZA` bit of `SVCR`.
const SVCR_ZA: u64 = 1 << 1;

/// The descriptor of a pending lazy save, in the layout that AAPCS64 defines.
#[repr(C)]
struct Tpidr2Block {
    /// Null if there is nothing to save.
    za_save_buffer: *mut u8,
    num_za_save_slices: u16,
    /// Zero, unless the caller uses a later extension of the scheme.
    reserved: [u8; 6],
}

/// If ZA is dormant, stores its live slices to the caller's buffer and clears `TPIDR2_EL0`.
///
/// This does the work of `__arm_tpidr2_save`, which Rust's runtime libraries do not provide.
///
/// # Panics
/// If the block's reserved bytes are not zero, since its state could then not be saved in full.
///
/// # Safety
/// The CPU has SME with a streaming vector length of [`VECTOR_LEN`], and callers follow AAPCS64.
pub(super) unsafe fn commit_dormant_za() {
    let (block, svcr): (*const Tpidr2Block, u64);
    // SAFETY: the caller guarantees SME support, and reading these registers has no side effect.
    unsafe {
        asm!(
            ".arch_extension sme",
            "mrs {block}, tpidr2_el0",
            "mrs {svcr}, svcr",
            block = out(reg) block,
            svcr = out(reg) svcr,
            options(nostack, preserves_flags),
        );
    }
    // A signal handler may start with ZA off and the interrupted code's `TPIDR2_EL0`.
    if block.is_null() || svcr & SVCR_ZA == 0 {
        return;
    }
    // SAFETY: while ZA is dormant, AAPCS64 requires `TPIDR2_EL0` to point to a valid block.
    let Tpidr2Block { za_save_buffer, num_za_save_slices, reserved } = unsafe { block.read() };
    assert!(reserved == [0; 6], "the TPIDR2 block's reserved bytes are {reserved:?}, expected 0");
    let slice_count = if za_save_buffer.is_null() { 0 } else { usize::from(num_za_save_slices) };
    for slice in 0..slice_count {
        // SAFETY: ZA is on, and AAPCS64 requires a buffer of `num_za_save_slices` slices. This
        // instruction is valid outside streaming mode.
        unsafe {
            asm!(
                ".arch_extension sme",
                "str za[w12, 0], [{dst}]",
                dst = in(reg) za_save_buffer.add(slice * SLICE_BYTES),
                in("x12") slice,
                options(nostack, preserves_flags),
            );
        }
    }
    // SAFETY: the live slices are saved, so the caller can restore them.
    unsafe { asm!(".arch_extension sme", "msr tpidr2_el0, xzr", options(nostack, preserves_flags)) }
}
