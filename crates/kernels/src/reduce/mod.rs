//! Reductions along one axis, and the softmax and normalization kernels that are built on them.

pub(crate) mod normalize;
pub(crate) mod reduce_op;
pub(crate) mod softmax;

use std::marker::PhantomData;
use std::ops::Range;

use self::reduce_op::{Max, Min, ReduceOp, RowGroups, Sum, reduce_rows, reduce_vectors};
use crate::kernel::{KernelRequirements, NoopKernel, SimdKernel};
use crate::simd::{SimdExt, Vector};
use crate::{Isa, Kernel};

/// The operation of a [`Reduce`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    /// The sum, whose error grows with the logarithm of its length.
    Sum,
    /// The sum of the squares.
    SumSquares,
    /// The maximum, or NaN if any element is NaN. An empty reduction gives minus infinity.
    Max,
    /// The minimum, or NaN if any element is NaN. An empty reduction gives infinity.
    Min,
}

/// Reduces dense `[outer, len, inner]` to dense `[outer, inner]`.
#[derive(Clone, Debug)]
pub struct Reduce {
    /// The operation.
    pub reduction: Reduction,
    /// Multiplies each result.
    pub scale: f32,
    /// The product of the dimensions before the reduced axis.
    pub outer: usize,
    /// The length of the reduced axis.
    pub len: usize,
    /// The product of the dimensions after the reduced axis.
    pub inner: usize,
    /// Arena offset of the input.
    pub input_offset: usize,
    /// Arena offset of the output.
    pub output_offset: usize,
}

impl Reduce {
    /// Builds the kernel for `isa`.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        match self.reduction {
            _ if self.outer * self.inner == 0 => Box::new(NoopKernel),
            Reduction::Sum => self.build_with_op::<Sum, false>(isa),
            Reduction::SumSquares => self.build_with_op::<Sum, true>(isa),
            Reduction::Max => self.build_with_op::<Max, false>(isa),
            Reduction::Min => self.build_with_op::<Min, false>(isa),
        }
    }

    fn build_with_op<F: ReduceOp, const SQUARE: bool>(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { outer, len, inner, input_offset, output_offset, .. } = self;
        let groups = RowGroups::new(outer, len, isa.lanes());
        let task_count =
            if inner == 1 { groups.group_count() } else { outer * inner.div_ceil(isa.lanes()) };
        let input_end = if len == 0 { 0 } else { input_offset + outer * len * inner };
        let requirements = KernelRequirements {
            task_count,
            scratch_len: 0,
            required_arena_len: input_end.max(output_offset + outer * inner),
        };
        ReduceKernel::<F, SQUARE> { reduce: self, groups, op: PhantomData }
            .compile(isa, requirements)
    }
}

/// A task is a row group if `inner` is 1, and one vector of outputs otherwise.
struct ReduceKernel<F, const SQUARE: bool> {
    reduce: Reduce,
    groups: RowGroups,
    op: PhantomData<F>,
}

impl<F: ReduceOp, const SQUARE: bool> ReduceKernel<F, SQUARE> {
    #[inline(always)]
    fn map_input<S: SimdExt>(values: Vector<S>) -> Vector<S> {
        if SQUARE { values * values } else { values }
    }
}

impl<F: ReduceOp, const SQUARE: bool> SimdKernel for ReduceKernel<F, SQUARE> {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        _: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let Reduce { scale, len, inner, input_offset, output_offset, .. } = self.reduce;
        // SAFETY: every vector starts within the input, so it over-reads by less than
        // `OVERREAD_PADDING`, and only the outputs of `tasks` are stored.
        unsafe {
            // Rows of two elements, such as complex numbers, would leave most lanes unused.
            if inner == 1 && len == 2 {
                for group in tasks {
                    let rows = self.groups.row_range(group);
                    let (a, b) = simd
                        .load_deinterleaved(arena.add(input_offset + 2 * rows.start), rows.len());
                    let totals = F::combine::<S>(Self::map_input::<S>(a), Self::map_input::<S>(b));
                    simd.store_partial(
                        arena.add(output_offset + rows.start),
                        totals * scale,
                        rows.len(),
                    );
                }
                return;
            }
            if inner == 1 {
                for group in tasks {
                    let rows = self.groups.row_range(group);
                    let src = arena.wrapping_add(input_offset + rows.start * len);
                    let totals = reduce_rows::<S, F>(
                        simd,
                        rows.len(),
                        len,
                        #[inline(always)]
                        |r, j| Self::map_input::<S>(simd.load(src.add(r * len + j))),
                    );
                    simd.store_partial(
                        arena.add(output_offset + rows.start),
                        totals * scale,
                        rows.len(),
                    );
                }
                return;
            }
            let vectors_per_row = inner.div_ceil(S::LANES);
            let (mut row, mut column) =
                (tasks.start / vectors_per_row, tasks.start % vectors_per_row * S::LANES);
            for _ in tasks {
                let src = arena.wrapping_add(input_offset + row * len * inner + column);
                let totals = reduce_vectors::<S, F>(simd, len, &{
                    #[inline(always)]
                    |index| Self::map_input::<S>(simd.load(src.add(index * inner)))
                });
                let dst = arena.add(output_offset + row * inner + column);
                simd.store_partial(dst, totals * scale, S::LANES.min(inner - column));
                column += S::LANES;
                if column >= inner {
                    (row, column) = (row + 1, 0);
                }
            }
        }
    }
}
