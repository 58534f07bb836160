//! Layer normalization and RMS normalization.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::reduce_op::{RowGroups, Sum, reduce_rows};
use crate::kernel::{KernelRequirements, NoopKernel, SimdKernel};
use crate::simd::SimdExt;
use crate::{AlignedBuffer, Isa, Kernel};

/// Normalizes each row of a dense `[row_count, n]` matrix. `d` is a row, minus its mean if `center`
/// is set:
///
/// ```text
/// out[r, j] = d[j] / sqrt(mean(d^2) + epsilon) * scale[j] + bias[j] + residual[r, j]
/// ```
///
/// The output may alias the input or the residual exactly.
#[derive(Clone, Debug)]
pub struct Normalize {
    /// Whether to subtract each row's mean.
    pub center: bool,
    /// Added to the variance.
    pub epsilon: f32,
    /// The number of rows.
    pub row_count: usize,
    /// Elements per row.
    pub n: usize,
    /// A factor per column.
    pub scale: Option<Arc<AlignedBuffer>>,
    /// A bias per column.
    pub bias: Option<Arc<AlignedBuffer>>,
    /// Arena offset of a dense `[row_count, n]` residual, which is added last.
    pub residual_offset: Option<usize>,
    /// Arena offset of the input.
    pub input_offset: usize,
    /// Arena offset of the output.
    pub output_offset: usize,
}

impl Normalize {
    /// Builds the kernel for `isa`.
    ///
    /// # Panics
    /// If `scale` or `bias` does not have `n` elements.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { row_count, n, residual_offset, input_offset, output_offset, .. } = self;
        for columns in self.scale.iter().chain(&self.bias) {
            assert_eq!(columns.len(), n, "scale and bias must have n elements");
        }
        if row_count * n == 0 {
            return Box::new(NoopKernel);
        }
        let groups = RowGroups::new(row_count, n, isa.lanes());
        let required_arena_len =
            input_offset.max(output_offset).max(residual_offset.unwrap_or(0)) + row_count * n;
        let requirements = KernelRequirements {
            task_count: groups.group_count(),
            scratch_len: 0,
            required_arena_len,
        };
        NormalizeKernel { normalize: self, groups }.compile(isa, requirements)
    }
}

/// One task per row group.
struct NormalizeKernel {
    normalize: Normalize,
    groups: RowGroups,
}

impl SimdKernel for NormalizeKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        _: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let Normalize { center, epsilon, n, residual_offset, input_offset, output_offset, .. } =
            self.normalize;
        let scale = self.normalize.scale.as_deref().map(AlignedBuffer::as_ptr);
        let bias = self.normalize.bias.as_deref().map(AlignedBuffer::as_ptr);
        for group in tasks {
            let rows = self.groups.row_range(group);
            // SAFETY: the rows end within `required_arena_len`, `scale` and `bias` have `n`
            // elements, and the last vector of a row over-reads by less than `OVERREAD_PADDING`.
            unsafe {
                let src = arena.add(input_offset + rows.start * n);
                let mut means = simd.splat(0.0);
                if center {
                    let sums = reduce_rows::<S, Sum>(
                        simd,
                        rows.len(),
                        n,
                        #[inline(always)]
                        |r, j| simd.load(src.add(r * n + j)),
                    );
                    means = sums / n as f32;
                }
                let square_sums = reduce_rows::<S, Sum>(
                    simd,
                    rows.len(),
                    n,
                    #[inline(always)]
                    |r, j| {
                        let centered = simd.load(src.add(r * n + j)) - means[r];
                        centered * centered
                    },
                );
                let inverse_deviations =
                    simd.splat(1.0) / square_sums.mul_add(1.0 / n as f32, epsilon).sqrt();
                for (r, row) in rows.enumerate() {
                    let (mean, inverse_deviation) =
                        (simd.splat(means[r]), simd.splat(inverse_deviations[r]));
                    simd.fill_with(
                        arena.add(output_offset + row * n),
                        n,
                        #[inline(always)]
                        |j| {
                            let mut values =
                                (simd.load(src.add(r * n + j)) - mean) * inverse_deviation;
                            if let Some(scale) = scale {
                                values *= simd.load(scale.add(j));
                            }
                            if let Some(bias) = bias {
                                values += simd.load(bias.add(j));
                            }
                            if let Some(residual_offset) = residual_offset {
                                values += simd.load(arena.add(residual_offset + row * n + j));
                            }
                            values
                        },
                    );
                }
            }
        }
    }
}
