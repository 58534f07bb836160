//! The floating-point mode that treats denormal numbers as zero.

use std::marker::PhantomData;

/// Flushes denormal inputs and results to zero on this thread until it is dropped.
///
/// A decaying recurrent state passes through the denormals, where many CPUs are a hundred times
/// slower. On targets other than x86-64 and AArch64 this does nothing.
#[derive(Debug)]
#[must_use = "the caller's mode is restored as soon as the guard is dropped"]
pub struct FlushDenormals {
    saved_mode: control::Register,
    /// The mode is per thread, so the guard must not be `Send`.
    thread: PhantomData<*const ()>,
}

impl FlushDenormals {
    /// Saves the thread's mode and turns flushing on.
    #[inline]
    pub fn new() -> Self {
        Self::set_enabled(true)
    }

    /// Saves the thread's mode, and turns flushing on if `is_enabled` or else off.
    #[inline]
    pub fn set_enabled(is_enabled: bool) -> Self {
        let saved_mode = control::read_register();
        control::write_register(if is_enabled {
            saved_mode | control::FLUSH_BITS
        } else {
            saved_mode & !control::FLUSH_BITS
        });
        Self { saved_mode, thread: PhantomData }
    }
}

impl Default for FlushDenormals {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for FlushDenormals {
    #[inline]
    fn drop(&mut self) {
        control::write_register(self.saved_mode);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub type Register = u32;
    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub const FLUSH_BITS: Register = 1 << 15 | 1 << 6;

    #[inline]
    pub fn read_register() -> Register {
        let mut value: Register = 0;
        // SAFETY: the instruction writes the four bytes of `value` and nothing else.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    #[inline]
    pub fn write_register(value: Register) {
        // SAFETY: `value` came from `read_register` with at most `FLUSH_BITS` changed, so no reserved bit is set and
        // no exception is unmasked. No kernel's memory accesses depend on a denormal's value.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub type Register = u64;
    /// FPCR's flush-to-zero bit, which covers inputs and results.
    pub const FLUSH_BITS: Register = 1 << 24;

    #[inline]
    pub fn read_register() -> Register {
        let value;
        // SAFETY: reading FPCR has no side effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nomem, nostack, preserves_flags)) };
        value
    }

    #[inline]
    pub fn write_register(value: Register) {
        // SAFETY: `value` came from `read_register` with at most `FLUSH_BITS` changed, so no trap is enabled. No
        // kernel's memory accesses depend on a denormal's value.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub type Register = u32;
    pub const FLUSH_BITS: Register = 0;

    pub fn read_register() -> Register {
        0
    }

    pub fn write_register(_: Register) {}
}
