//! The SIMD kernels of pulsenn. This crate does not depend on graphs.
//!
//! A caller fills in a descriptor, such as [`Gemm`] or [`Elementwise`], and builds it for an
//! [`Isa`]. Building validates the descriptor and selects a specialized implementation. The
//! resulting [`Kernel`] runs any number of times on an arena of 4-byte elements, and allocates
//! nothing.
//!
//! All offsets, strides and lengths count elements, offset tables contain absolute arena offsets,
//! and any count may be zero. Outputs must not overlap inputs unless the descriptor allows it.

// Accumulator tiles are arrays of registers, and only indexing by constant ranges unrolls reliably.
#![allow(clippy::needless_range_loop)]

mod aligned_buffer;
mod attention;
mod blas;
mod conv;
mod copy;
mod cpu_info;
mod denormals;
mod elementwise;
mod fft;
mod gemm;
mod grid_sample;
mod index;
mod kernel;
mod reduce;
mod resample;
mod rnn;
mod simd;
#[cfg(target_os = "linux")]
mod slab;
#[cfg(target_arch = "aarch64")]
mod sme;

pub use aligned_buffer::AlignedBuffer;
pub use attention::{
    Attention, AttentionBias, AttentionGradients, KvSegment, StridedRows, ZeroedRows,
};
pub use conv::depthwise::DepthwiseConv;
pub use conv::toom_cook::ToomCook;
pub use conv::winograd::Winograd;
pub use copy::{CopyAxis, CopyRegion, StridedCopy};
pub use cpu_info::Isa;
pub use denormals::FlushDenormals;
pub use elementwise::{Arg, Binary, Elementwise, ElementwiseInput, Instruction, Unary};
pub use fft::{Fft, FftKind, plan_real_ffts};
pub use gemm::{
    Activation, DotKind, Epilogue, Gemm, GemmRhs, GroupOffsets, KSegment, LhsQuantization,
    PackedDot, PackedF32, PackedInt4, PackedWeightOnly, WeightEncoding,
};
pub use grid_sample::{GridAxis, GridSample, PaddingMode};
pub use kernel::{Kernel, OVERREAD_PADDING, Source};
pub use reduce::normalize::Normalize;
pub use reduce::softmax::Softmax;
pub use reduce::{Reduce, Reduction};
pub use resample::Resampler;
pub use rnn::{InputProjection, PackedRnn, Rnn, RnnCell};
