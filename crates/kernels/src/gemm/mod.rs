//! Indirect GEMM, which computes matmuls and convolutions.
//!
//! [`Gemm::build`] selects an implementation by `m` and the rhs type. In the default one,
//! [`select`] plans a list of tasks and [`driver`] runs them. A task is one rhs panel against a
//! block of rows, with the [`microkernel`] that computes it.

mod accelerator;
pub(crate) mod driver;
pub(crate) mod epilogue;
mod gemv;
mod gemv_dequant;
mod gemv_int4;
pub(crate) mod microkernel;
pub(crate) mod pack;
mod qgemm;
pub(crate) mod select;

use std::sync::Arc;

pub use self::epilogue::{Activation, Epilogue};
pub use self::pack::rhs_dot::{DotKind, PackedDot};
pub use self::pack::rhs_f32::PackedF32;
pub use self::pack::rhs_int4::PackedInt4;
pub use self::pack::rhs_weight_only::{PackedWeightOnly, WeightEncoding};
pub(crate) use self::select::L2_WEIGHTS_LEN;
use crate::kernel::{NoopKernel, max_row_end, strided_len};
use crate::{Isa, Kernel};

/// The rhs of a [`Gemm`]: a `[k, n]` matrix per group.
#[derive(Clone, Debug)]
pub enum GemmRhs {
    /// Constant `f32` weights.
    F32(Arc<PackedF32>),
    /// Constant low-precision weights that are dequantized to `f32`.
    WeightOnly(Arc<PackedWeightOnly>),
    /// Constant block-quantized int4 weights, multiplied with the accuracy of `f32`.
    Int4(Arc<PackedInt4>),
    /// Constant weights for int8 or bf16 dot products, to which each lhs row is quantized.
    Dot {
        /// The weights.
        weights: Arc<PackedDot>,
        /// How the lhs is quantized for integer dot products.
        lhs_quantization: LhsQuantization,
    },
    /// Run-time values in the arena.
    Arena {
        /// For each index of `k`, the arena offset of `n` contiguous elements.
        rows: Vec<u32>,
    },
}

/// How an lhs row is quantized to integers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LhsQuantization {
    /// With the smallest scale that covers each row's range.
    PerRowDynamic,
    /// With this positive scale. The lhs elements are multiples of it, and together with 0 span at
    /// most 255 steps, so quantization is exact.
    Static(f32),
    /// With run-time parameters: each element `x` becomes `(clamp(round(x / scale) + zero_point, 0,
    /// 255) - zero_point) * scale`.
    PerTensorDynamic {
        /// The arena offset of the scale.
        scale_offset: u32,
        /// The arena offset of the zero point, which is an integer from 0 to 255 stored as `f32`.
        zero_point_offset: u32,
    },
}

/// A range of `k` whose elements have a constant stride within an lhs row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KSegment {
    /// The number of elements.
    pub len: usize,
    /// The stride between them.
    pub stride: usize,
}

/// The offsets that one group adds to the tables of a [`Gemm`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupOffsets {
    /// Added to `indirection`.
    pub lhs: u32,
    /// Added to the rows of [`GemmRhs::Arena`].
    pub rhs: u32,
    /// Added to `out_rows` and to the epilogue's residuals.
    pub out: u32,
}

/// An indirect GEMM: a matmul, or a dense or grouped convolution.
///
/// For each group `g`, row `m` and column `j < n`, with `k` running through the segments in order:
///
/// ```text
/// arena[g.out + out_rows[m] + j] = epilogue(sum over s, i of
///     arena[g.lhs + indirection[m * segments.len() + s] + i * segments[s].stride] * rhs(g, k, j))
/// ```
///
/// Padding taps point at zeros in the arena, so there is no border logic. Terms whose packed weight
/// is zero may be skipped, so an infinity or NaN that is only multiplied by zeros may not
/// propagate.
#[derive(Clone, Debug)]
pub struct Gemm {
    /// Columns per group.
    pub n: usize,
    /// The layout of `k` within an lhs row.
    pub segments: Vec<KSegment>,
    /// The indirection buffer: for each row, the arena offset of each segment.
    pub indirection: Vec<u32>,
    /// The arena offset of each output row.
    pub out_rows: Vec<u32>,
    /// Independent GEMMs of the same shape.
    pub groups: Vec<GroupOffsets>,
    /// The right-hand operand.
    pub rhs: GemmRhs,
    /// The operations that are fused before the store.
    pub epilogue: Epilogue,
}

impl Gemm {
    /// Builds the kernel for `isa`, selected by the shape and the rhs type.
    ///
    /// # Panics
    /// If the tables disagree in size, or the weights were packed for another shape or `isa`.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let (m, k) = (self.out_rows.len(), self.k());
        assert_eq!(
            self.indirection.len(),
            m * self.segments.len(),
            "indirection must have one offset per row and segment"
        );
        self.epilogue.validate(m, self.groups.len() * self.n);
        let packed_for = match &self.rhs {
            GemmRhs::F32(weights) => (weights.isa, weights.shape),
            GemmRhs::WeightOnly(weights) => (weights.isa, weights.shape),
            GemmRhs::Int4(weights) => (weights.isa, weights.shape),
            GemmRhs::Dot { weights, .. } => (weights.isa, weights.shape),
            GemmRhs::Arena { rows } => (isa, [self.groups.len(), rows.len(), self.n]),
        };
        assert_eq!(
            packed_for,
            (isa, [self.groups.len(), k, self.n]),
            "rhs must be packed for this ISA and [groups, k, n]"
        );
        if m * self.n * self.groups.len() == 0 {
            return Box::new(NoopKernel);
        }
        if let Some(build_backend) = accelerator::select_backend(isa, &self) {
            return build_backend(isa, self);
        }
        match self.rhs.clone() {
            GemmRhs::WeightOnly(weights) if m < gemv_dequant::MIN_GEMM_ROWS => {
                gemv_dequant::build_kernel(isa, self, weights)
            }
            GemmRhs::Int4(weights) if m < gemv_int4::MIN_GEMM_ROWS => {
                gemv_int4::build_kernel(isa, self, weights)
            }
            GemmRhs::Dot { weights, lhs_quantization } => {
                qgemm::build_kernel(isa, self, weights, lhs_quantization)
            }
            _ => Box::new(self.plan_tasks(isa)),
        }
    }

    fn k(&self) -> usize {
        self.segments.iter().map(|segment| segment.len).sum()
    }

    fn required_arena_len(&self) -> usize {
        let mut lhs_end = 0;
        for row in self.indirection.chunks(self.segments.len().max(1)) {
            for (&start, segment) in row.iter().zip(&self.segments).filter(|(_, s)| s.len > 0) {
                lhs_end = lhs_end.max(start as usize + strided_len(segment.len, segment.stride));
            }
        }
        let rhs_end = match &self.rhs {
            GemmRhs::Arena { rows } => max_row_end(rows, self.n),
            _ => 0,
        };
        let out_end =
            max_row_end(&self.out_rows, self.n).max(self.epilogue.required_arena_len(self.n));
        let add_offset = |end: usize, offset: u32| if end == 0 { 0 } else { end + offset as usize };
        let group_ends = |g: &GroupOffsets| {
            [add_offset(lhs_end, g.lhs), add_offset(rhs_end, g.rhs), add_offset(out_end, g.out)]
        };
        let quant_params_end = match self.rhs {
            GemmRhs::Dot {
                lhs_quantization:
                    LhsQuantization::PerTensorDynamic { scale_offset, zero_point_offset },
                ..
            } => scale_offset.max(zero_point_offset) as usize + 1,
            _ => 0,
        };
        self.groups.iter().flat_map(group_ends).fold(quant_params_end, usize::max)
    }
}
