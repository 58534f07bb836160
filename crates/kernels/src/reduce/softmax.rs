//! Softmax and log-softmax over rows.

use std::ops::Range;

use super::reduce_op::{FastMax, RowGroups, Sum, reduce_rows};
use crate::kernel::{KernelRequirements, NoopKernel, SimdKernel};
use crate::simd::{SimdExt, math};
use crate::{Isa, Kernel};

/// The softmax of each row of a dense `[row_count, n]` matrix. The output may alias the input
/// exactly.
///
/// Minus infinity gets a weight of zero. A row becomes NaN if it contains NaN or infinity, or only
/// minus infinity.
#[derive(Clone, Debug)]
pub struct Softmax {
    /// Whether to compute the log-softmax.
    pub log: bool,
    /// The number of rows.
    pub row_count: usize,
    /// Elements per row.
    pub n: usize,
    /// Arena offset of the input.
    pub input_offset: usize,
    /// Arena offset of the output.
    pub output_offset: usize,
}

impl Softmax {
    /// Builds the kernel for `isa`.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { row_count, n, input_offset, output_offset, .. } = self;
        if row_count * n == 0 {
            return Box::new(NoopKernel);
        }
        let groups = RowGroups::new(row_count, n, isa.lanes());
        let scratch_len = groups.rows_per_group * n.next_multiple_of(isa.lanes());
        let requirements = KernelRequirements {
            task_count: groups.group_count(),
            scratch_len,
            required_arena_len: input_offset.max(output_offset) + row_count * n,
        };
        SoftmaxKernel { softmax: self, groups }.compile(isa, requirements)
    }
}

/// One task per row group. The scratch contains the group's unnormalized rows, padded to whole
/// vectors.
struct SoftmaxKernel {
    softmax: Softmax,
    groups: RowGroups,
}

impl SimdKernel for SoftmaxKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let Softmax { log, n, input_offset, output_offset, .. } = self.softmax;
        let padded_n = n.next_multiple_of(S::LANES);
        for group in tasks {
            let rows = self.groups.row_range(group);
            // SAFETY: the rows end within `required_arena_len`, the last vector of a row over-reads
            // by less than `OVERREAD_PADDING`, and the scratch is sized for a group's padded rows.
            unsafe {
                let (src, dst) = (
                    arena.add(input_offset + rows.start * n),
                    arena.add(output_offset + rows.start * n),
                );
                let row_maxima = reduce_rows::<S, FastMax>(
                    simd,
                    rows.len(),
                    n,
                    #[inline(always)]
                    |r, j| simd.load(src.add(r * n + j)),
                );
                let sums = reduce_rows::<S, Sum>(
                    simd,
                    rows.len(),
                    n,
                    #[inline(always)]
                    |r, j| {
                        let shifted = simd.load(src.add(r * n + j)) - row_maxima[r];
                        let weight = math::exp_nonpositive(simd, shifted);
                        simd.store(
                            scratch.add(r * padded_n + j),
                            if log { shifted } else { weight },
                        );
                        weight
                    },
                );
                let normalizers = if log { math::log(simd, sums) } else { simd.splat(1.0) / sums };
                for r in 0..rows.len() {
                    let normalizer = simd.splat(normalizers[r]);
                    simd.fill_with(
                        dst.add(r * n),
                        n,
                        #[inline(always)]
                        |j| {
                            let unnormalized = simd.load(scratch.add(r * padded_n + j));
                            if log { unnormalized - normalizer } else { unnormalized * normalizer }
                        },
                    );
                }
            }
        }
    }
}
