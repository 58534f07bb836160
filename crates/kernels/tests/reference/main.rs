//! Every kernel against a plain `f64` reference, on seeded random cases and every instruction set.

mod accelerator;
mod case;
mod copy;
mod elementwise;
mod fft;
mod gemm;
mod math;
mod quantized;
mod reduce;
mod rnn;
#[cfg(target_arch = "aarch64")]
mod sme_lazy_save;

#[cfg(unix)]
#[global_allocator]
static ALLOCATOR: pulsenn_testing::GuardAllocator = pulsenn_testing::GuardAllocator;
