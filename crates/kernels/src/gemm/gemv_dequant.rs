//! GEMV with weight-only quantization, for up to 3 rows. The weights are dequantized in registers.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use super::epilogue::OutputWriter;
use super::pack::rhs_weight_only::{
    PackedWeightOnly, STRIP_VECTORS, WeightDecoder, WeightEncoding, prefetch_qdata, with_decoder,
};
use super::{Gemm, GroupOffsets};
use crate::kernel::{KernelRequirements, SimdKernel};
use crate::simd::SimdExt;
use crate::{Isa, Kernel};

/// From this many rows, dequantizing a panel once is cheaper than dequantizing it for each row.
pub(crate) const MIN_GEMM_ROWS: usize = 4;

/// A range of `k` within one segment and one quantization block.
struct BlockSlice {
    /// The start of the segment's row offsets in the indirection buffer.
    table_offset: usize,
    start_offset: usize,
    len: usize,
    stride: usize,
    ends_block: bool,
}

/// One task per strip and group.
struct DequantGemvKernel<D> {
    weights: Arc<PackedWeightOnly>,
    slices: Vec<BlockSlice>,
    /// `[segments, m]` arena offsets.
    indirection: Vec<u32>,
    m: usize,
    groups: Vec<GroupOffsets>,
    output: OutputWriter,
    decoder: PhantomData<D>,
}

pub(crate) fn build_kernel(
    isa: Isa,
    mut gemm: Gemm,
    weights: Arc<PackedWeightOnly>,
) -> Box<dyn Kernel> {
    let (required_arena_len, m, k) = (gemm.required_arena_len(), gemm.out_rows.len(), gemm.k());
    let indirection = gemm.merge_segments();
    let (mut slices, mut k_index) = (Vec::new(), 0);
    for (index, segment) in gemm.segments.iter().enumerate() {
        let mut segment_index = 0;
        while segment_index < segment.len {
            let len =
                (segment.len - segment_index).min(weights.block_len - k_index % weights.block_len);
            let (start_offset, stride) = (segment_index * segment.stride, segment.stride);
            (segment_index, k_index) = (segment_index + len, k_index + len);
            let ends_block = k_index == k || k_index % weights.block_len == 0;
            slices.push(BlockSlice {
                table_offset: index * m,
                start_offset,
                len,
                stride,
                ends_block,
            });
        }
    }
    let Gemm { n, groups, out_rows, epilogue, .. } = gemm;
    let task_count = groups.len() * n.div_ceil(STRIP_VECTORS * isa.lanes());
    let output = OutputWriter::new(epilogue, out_rows, groups.len() * n);
    with_decoder!(&weights.encoding.clone(), D => {
        DequantGemvKernel { weights, slices, indirection, m, groups, output, decoder: PhantomData::<D> }
            .compile(isa, KernelRequirements { task_count, scratch_len: 0, required_arena_len })
    })
}

impl<D: WeightDecoder> DequantGemvKernel<D> {
    /// Adds the product of lhs row `row` and strip number `strip` to `totals`.
    ///
    /// # Safety
    /// `strip` and `row` are in range, and `lhs` is the arena plus the group's offset.
    #[inline(always)]
    unsafe fn compute_strip_row<S: SimdExt>(
        &self,
        simd: S,
        strip: usize,
        row: usize,
        lhs: *const f32,
        totals: *mut f32,
    ) {
        let (mut cursor, zero) = (self.weights.strip_cursor::<S, D>(strip), simd.splat(0.0));
        // The zero point is applied once per block, multiplied by the block's sum of lhs values.
        let (mut acc, mut lhs_sum) = ([zero; STRIP_VECTORS], zero);
        // SAFETY: the slices are within the lhs row, and together cover the strip's rows and
        // blocks.
        unsafe {
            for slice in &self.slices {
                let start = *self.indirection.get_unchecked(slice.table_offset + row) as usize
                    + slice.start_offset;
                let mut src = lhs.add(start);
                for _ in 0..slice.len {
                    let lhs_value = simd.splat(*src);
                    if D::BITS < 16 {
                        lhs_sum += lhs_value;
                    }
                    let qdata = cursor.next_row::<S, D>();
                    prefetch_qdata(simd, qdata, D::row_len::<S>());
                    for v in 0..STRIP_VECTORS {
                        let rhs_values = D::decode(simd, qdata, v, &self.weights.palette);
                        acc[v] = lhs_value.mul_add(rhs_values, acc[v]);
                    }
                    src = src.wrapping_add(slice.stride);
                }
                if slice.ends_block {
                    for v in 0..STRIP_VECTORS {
                        let offset = v * S::LANES;
                        let centered =
                            simd.load(cursor.zero_points.add(offset)).mul_add(-lhs_sum, acc[v]);
                        let (scale, total) =
                            (simd.load(cursor.scales.add(offset)), totals.add(offset));
                        simd.store(total, centered.mul_add(scale, simd.load(total)));
                    }
                    (acc, lhs_sum) = ([zero; STRIP_VECTORS], zero);
                    cursor.scales = cursor.scales.add(STRIP_VECTORS * S::LANES);
                    cursor.zero_points = cursor.zero_points.add(cursor.zero_points_stride);
                }
            }
        }
    }
}

impl<D: WeightDecoder> SimdKernel for DequantGemvKernel<D> {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        _: *mut f32,
        tasks: Range<usize>,
        backwards: bool,
    ) {
        let (n, width) = (self.weights.shape[2], STRIP_VECTORS * S::LANES);
        for index in 0..tasks.len() {
            let strip = if backwards { tasks.end - 1 - index } else { tasks.start + index };
            let (g, first) = (strip / n.div_ceil(width), strip % n.div_ceil(width) * width);
            let (group, columns) = (self.groups[g], g * n + first..g * n + n.min(first + width));
            for row in 0..self.m {
                let mut totals = [simd.splat(0.0); STRIP_VECTORS];
                let totals = totals.as_mut_ptr().cast::<f32>();
                // SAFETY: `strip` and `row` are in range, and the operands end within
                // `required_arena_len`.
                unsafe {
                    self.compute_strip_row(simd, strip, row, arena.add(group.lhs as usize), totals);
                    let out = group.out as usize + first;
                    self.output.write_row(simd, totals, out, columns.clone(), row, arena);
                }
            }
        }
    }
}
