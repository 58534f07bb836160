//! Block-quantized int4 weights, prepacked for int8 dot-product instructions.
//!
//! The [int4 GEMV](crate::gemm::gemv_int4) multiplies them as integers, and a GEMM dequantizes a
//! panel into the scratch for all its rows.

use fearless_simd::prelude::*;

use super::rhs_f32::panel_vectors;
use crate::cpu_info::{IsaLevel, dispatch_isa};
use crate::gemm::driver::{ByteRange, DequantizePanel};
use crate::simd::convert::IntVector;
use crate::simd::{SimdExt, Vector};
use crate::{AlignedBuffer, Isa, PackedDot};

/// Rows that are packed into one `u32`. The first four are the low nibbles of its bytes.
pub(crate) const VALUES_PER_U32: usize = 8;

/// Prepacked weights `(value - zero_point) * scale`, with a scale and a zero point per block of
/// rows and column.
#[derive(Debug)]
pub struct PackedInt4 {
    pub(crate) isa: Isa,
    /// `[groups, k, n]`.
    pub(crate) shape: [usize; 3],
    /// Rows per quantization block, a multiple of 8. The last block is padded.
    pub(crate) block_len: usize,
    /// The zero point, if all blocks have the same one.
    zero_point: Option<f32>,
    /// For each block of each panel: one row per 8 values of `k`, the scales, and any zero points.
    data: AlignedBuffer,
}

const fn nibble_shift(row: usize) -> u32 {
    (row % 4 * 8 + row % VALUES_PER_U32 / 4 * 4) as u32
}

impl PackedInt4 {
    /// Whether this layout is faster than [`PackedWeightOnly`](crate::PackedWeightOnly) for
    /// `[k, n]` weights in blocks of `block_len` rows.
    pub fn is_profitable(isa: Isa, [k, n]: [usize; 2], block_len: usize) -> bool {
        matches!(isa.level(), IsaLevel::Avx2 | IsaLevel::Avx512)
            && (block_len.is_multiple_of(VALUES_PER_U32) || block_len >= k)
            && (2 * VALUES_PER_U32..=PackedDot::MAX_K).contains(&block_len)
            && 3 * n > panel_vectors(isa) * isa.lanes()
    }

    /// Packs `[groups, k, n]` weights. The arguments are those of
    /// [`PackedWeightOnly::new`](crate::PackedWeightOnly::new).
    ///
    /// # Panics
    /// If `block_len` is 0, exceeds [`PackedDot::MAX_K`], or is below `k` and not a multiple of 8.
    pub fn new(
        isa: Isa,
        [groups, k, n]: [usize; 3],
        block_len: usize,
        get_qvalue: impl Fn(usize, usize, usize) -> u16,
        get_quant_params: impl Fn(usize, usize, usize) -> [f32; 2],
    ) -> Self {
        assert!(
            (1..=PackedDot::MAX_K).contains(&block_len),
            "block_len is {block_len}, outside 1..=MAX_K"
        );
        assert!(
            block_len.is_multiple_of(VALUES_PER_U32) || block_len >= k,
            "block_len is {block_len}, neither a multiple of 8 nor at least k"
        );
        let block_len = block_len.min(k.max(1)).next_multiple_of(VALUES_PER_U32);
        let starts = (0..groups).flat_map(|g| (0..k).step_by(block_len).map(move |i| (g, i)));
        let mut zero_points = starts.flat_map(|(g, i)| (0..n).map(move |j| (g, i, j)));
        let zero_point = zero_points.next().map(|(g, i, j)| get_quant_params(g, i, j)[1]);
        let zero_point = zero_point.filter(|&zero_point| {
            zero_points.all(|(g, i, j)| get_quant_params(g, i, j)[1] == zero_point)
        });

        let mut packed = Self {
            isa,
            shape: [groups, k, n],
            block_len,
            zero_point,
            data: AlignedBuffer::zeroed(0),
        };
        let (width, rows_per_block) = (panel_vectors(isa) * isa.lanes(), packed.rows_per_block());
        packed.data = AlignedBuffer::zeroed_for_weights(
            groups * n.div_ceil(width) * packed.block_count() * rows_per_block * width,
        );
        let panels = (0..groups).flat_map(|g| (0..n).step_by(width).map(move |first| (g, first)));
        let blocks = panels.flat_map(|panel| (0..k).step_by(block_len).map(move |i| (panel, i)));
        for (((g, first), start), data) in
            blocks.zip(packed.data.chunks_mut(rows_per_block * width))
        {
            let (qdata, quant_params) = data.split_at_mut(block_len / VALUES_PER_U32 * width);
            let qdata: &mut [u32] = bytemuck::cast_slice_mut(qdata);
            for (column, j) in (first..n.min(first + width)).enumerate() {
                for i in 0..block_len.min(k - start) {
                    qdata[i / VALUES_PER_U32 * width + column] |=
                        u32::from(get_qvalue(g, start + i, j) & 15) << nibble_shift(i);
                }
                let slots = quant_params[column..].iter_mut().step_by(width);
                slots
                    .zip(get_quant_params(g, start, j))
                    .for_each(|(slot, parameter)| *slot = parameter);
            }
        }
        packed
    }

    pub(crate) fn block_count(&self) -> usize {
        self.shape[1].div_ceil(self.block_len)
    }

    /// Packed rows per block, including its scales and zero points.
    #[inline(always)]
    pub(crate) fn rows_per_block(&self) -> usize {
        self.block_len / VALUES_PER_U32 + 1 + usize::from(self.zero_point.is_none())
    }

    /// The address of the first block of `panel`, which is counted over all groups.
    #[inline(always)]
    pub(crate) fn panel_ptr<S: SimdExt>(&self, panel: usize) -> *const f32 {
        self.data.as_ptr().wrapping_add(
            panel * self.block_count() * self.rows_per_block() * S::PANEL_VECTORS * S::LANES,
        )
    }

    /// Loads `[scales, zero_points]` for one vector of columns of a block.
    ///
    /// # Safety
    /// `qdata` points to those columns in the block's first row.
    #[inline(always)]
    pub(crate) unsafe fn load_quant_params<S: SimdExt>(
        &self,
        simd: S,
        qdata: *const f32,
    ) -> [Vector<S>; 2] {
        let width = S::PANEL_VECTORS * S::LANES;
        // SAFETY: the quantization parameters follow the block's values.
        unsafe {
            let scales = qdata.add(self.block_len / VALUES_PER_U32 * width);
            match self.zero_point {
                Some(zero_point) => [simd.load(scales), simd.splat(zero_point)],
                None => [simd.load(scales), simd.load(scales.add(width))],
            }
        }
    }

    /// # Safety
    /// As for [`DequantizePanel::dequantize`], and the CPU supports `S`.
    unsafe fn dequantize_with<S: SimdExt>(&self, column: usize, width: usize, dst: *mut f32) {
        let (k, panel_width) = (self.shape[1], S::PANEL_VECTORS * S::LANES);
        // SAFETY: the panel contains every block, and `dst` has `k` rows.
        unsafe {
            let simd = S::assume_available();
            simd.vectorize(
                #[inline(always)]
                move || {
                    let mut block = self.panel_ptr::<S>(column / panel_width);
                    for start in (0..k).step_by(self.block_len) {
                        for offset in (0..width).step_by(S::LANES) {
                            let [scale, zero_point] =
                                self.load_quant_params(simd, block.add(offset));
                            for first in
                                (start..k.min(start + self.block_len)).step_by(VALUES_PER_U32)
                            {
                                let src = block
                                    .add((first - start) / VALUES_PER_U32 * panel_width + offset);
                                let packed: IntVector<S> = simd.load(src).bitcast();
                                for i in (0..VALUES_PER_U32).take_while(|i| first + i < k) {
                                    let qdata: Vector<S> =
                                        ((packed >> nibble_shift(i)) & 15).to_float();
                                    let dst = dst.add((first + i) * width + offset);
                                    simd.store(dst, (qdata - zero_point) * scale);
                                }
                            }
                        }
                        block = block.add(self.rows_per_block() * panel_width);
                    }
                },
            );
        }
    }
}

impl DequantizePanel for PackedInt4 {
    fn padded_n(&self) -> usize {
        self.shape[2].next_multiple_of(panel_vectors(self.isa) * self.isa.lanes())
    }

    fn next_panel_range(&self, column: usize, _: usize) -> ByteRange {
        let width = panel_vectors(self.isa) * self.isa.lanes();
        let row_count = self.block_count() * self.rows_per_block();
        let start = self.data.as_ptr().wrapping_add((column + width) * row_count);
        ByteRange { start, len: width * row_count * size_of::<f32>() }
    }

    unsafe fn dequantize(&self, column: usize, width: usize, dst: *mut f32) {
        // SAFETY: the caller upholds the same preconditions, and an `Isa` proves CPU support.
        unsafe { dispatch_isa!(self.isa, S => self.dequantize_with::<S>(column, width, dst)) }
    }
}
