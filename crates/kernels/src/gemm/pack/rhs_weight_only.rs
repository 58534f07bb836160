//! Weight-only quantization: low-precision weights that are dequantized to `f32`, so the arithmetic
//! is that of an f32 GEMM.
//!
//! Columns are stored in *strips* of eight vectors. A GEMV dequantizes a strip in registers, and a
//! GEMM dequantizes a panel into the scratch for all its rows.

use fearless_simd::prelude::*;

use crate::aligned_buffer::{CACHE_LINE_LEN, pad_stride};
use crate::cpu_info::dispatch_isa;
use crate::gemm::driver::{ByteRange, DequantizePanel};
use crate::simd::convert::IntVector;
use crate::simd::{SimdExt, Vector};
use crate::{AlignedBuffer, Isa};

/// Vectors per strip: the nibbles of a 32-bit element, and enough accumulators for two FMA pipes.
pub(crate) const STRIP_VECTORS: usize = 8;
/// Consecutive rows are interleaved over this many planes. The SME loops read four streams.
pub(crate) const PLANES: usize = if cfg!(target_arch = "aarch64") { 4 } else { 1 };
/// In elements. For weights in the L3 cache of a Zen 5, 2 KiB was fastest.
const PREFETCH_DISTANCE: usize = 512;
/// The maximum `PANEL_VECTORS` of any instruction set.
pub(crate) const MAX_PANEL_VECTORS: usize = 4;

/// The storage type of a quantized weight.
#[derive(Clone, Debug, PartialEq)]
pub enum WeightEncoding {
    /// fp16.
    F16,
    /// `bfloat16`.
    Bf16,
    /// A signed 8-bit integer.
    Int8,
    /// An unsigned 4-bit integer.
    Int4,
    /// An index into at most 256 values.
    Palette(Vec<f32>),
}

impl WeightEncoding {
    /// Bits per packed weight.
    pub fn bits(&self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 16,
            Self::Int4 => 4,
            Self::Palette(entries) if entries.len() <= 16 => 4,
            Self::Int8 | Self::Palette(_) => 8,
        }
    }
}

/// Prepacked weights `(value - zero_point) * scale`, with a scale and a zero point per block of
/// rows and column.
#[derive(Debug)]
pub struct PackedWeightOnly {
    pub(crate) isa: Isa,
    /// `[groups, k, n]`.
    pub(crate) shape: [usize; 3],
    pub(crate) encoding: WeightEncoding,
    /// Rows per quantization block. The last block may be shorter.
    pub(crate) block_len: usize,
    /// For each strip of each group, `k` rows of quantized values.
    qdata: AlignedBuffer,
    /// Elements per plane of `qdata`.
    plane_len: usize,
    /// For each strip, one row per block, divided by [`WeightDecoder::decoded_scale`].
    scales: AlignedBuffer,
    /// The layout of `scales`, or a single row if all zero points are equal.
    zero_points: AlignedBuffer,
    pub(crate) palette: Box<[f32; 256]>,
    /// Whether a GEMM may round its lhs and partial sums to fp16.
    pub(crate) uses_fp16_arithmetic: bool,
}

/// A read position within a strip.
#[derive(Clone, Copy)]
pub(crate) struct StripCursor {
    /// The next row of each plane, in the order of use.
    pub qdata: [*const f32; PLANES],
    pub scales: *const f32,
    pub zero_points: *const f32,
    /// The stride of `zero_points` between blocks, which is 0 if they are uniform.
    pub zero_points_stride: usize,
}

impl StripCursor {
    /// Returns the next row of quantized values, and advances.
    #[inline(always)]
    pub fn next_row<S: SimdExt, D: WeightDecoder>(&mut self) -> *const f32 {
        let row = self.qdata[0];
        let next_row = row.wrapping_add(D::row_len::<S>());
        self.qdata =
            std::array::from_fn(|index| self.qdata.get(index + 1).copied().unwrap_or(next_row));
        row
    }
}

#[allow(clippy::modulo_one, reason = "there are more planes on Arm")]
impl PackedWeightOnly {
    /// The magnitude to scale each column's largest fp16 weight to. It leaves headroom against both
    /// overflow and underflow.
    pub const FP16_ABS_MAX: f32 = 16384.0;

    /// Whether `encoding` saves memory for `n` columns, after padding them to whole strips.
    pub fn is_profitable(isa: Isa, encoding: &WeightEncoding, n: usize) -> bool {
        n.next_multiple_of(STRIP_VECTORS * isa.lanes()) * encoding.bits().max(8) < n * 24
    }

    /// Packs `[groups, k, n]` weights. `get_qvalue(group, row, column)` returns the bits of a
    /// weight. `get_quant_params(group, row, column)` returns `[scale, zero_point]` of the block
    /// that starts at `row`.
    ///
    /// # Panics
    /// If `block_len` is 0, or a palette has more than 256 entries.
    pub fn new(
        isa: Isa,
        [groups, k, n]: [usize; 3],
        encoding: WeightEncoding,
        block_len: usize,
        get_qvalue: impl Fn(usize, usize, usize) -> u16,
        get_quant_params: impl Fn(usize, usize, usize) -> [f32; 2],
    ) -> Self {
        let (lanes, bits) = (isa.lanes(), encoding.bits());
        let (width, block_count) = (STRIP_VECTORS * lanes, k.div_ceil(block_len));
        let (strip_count, row_len) = (groups * n.div_ceil(width), width * bits / 32);
        let plane_len = pad_stride((strip_count * k).div_ceil(PLANES) * row_len);
        let mut qdata = AlignedBuffer::zeroed_for_weights(PLANES * plane_len);
        let mut scales = AlignedBuffer::zeroed(strip_count * block_count * width);
        let mut zero_points = scales.clone();
        let decoded_scales: Vec<f32> = (0..width)
            .map(|column| with_decoder!(&encoding, D => D::decoded_scale(column / lanes)))
            .collect();
        let (mut first_zero_point, mut is_uniform) = (None, true);
        let starts = (0..groups).flat_map(|g| (0..n).step_by(width).map(move |first| (g, first)));
        for (strip, (g, first)) in starts.enumerate() {
            let count = width.min(n - first);
            for i in 0..k {
                let index = strip * k + i;
                let row =
                    &mut qdata[index % PLANES * plane_len + index / PLANES * row_len..][..row_len];
                let qdata = (first..first + count).map(|j| get_qvalue(g, i, j));
                match bits {
                    16 => bytemuck::cast_slice_mut(row).iter_mut().zip(qdata).for_each(assign),
                    8 => {
                        let bytes = qdata.map(|qvalue| qvalue as u8);
                        bytemuck::cast_slice_mut(row).iter_mut().zip(bytes).for_each(assign);
                    }
                    _ => {
                        let packed: &mut [u32] = bytemuck::cast_slice_mut(row);
                        for (column, qvalue) in qdata.enumerate() {
                            let shift = 4 * (column >> lanes.trailing_zeros());
                            packed[column & (lanes - 1)] |= u32::from(qvalue & 15) << shift;
                        }
                    }
                }
            }
            for index in 0..block_count {
                for (column, decoded_scale) in decoded_scales[..count].iter().enumerate() {
                    let [scale, zero_point] =
                        get_quant_params(g, index * block_len, first + column);
                    let dst = (strip * block_count + index) * width + column;
                    (scales[dst], zero_points[dst]) =
                        (scale / decoded_scale, zero_point * decoded_scale);
                    is_uniform &= *first_zero_point.get_or_insert(zero_point) == zero_point;
                }
            }
        }
        if let Some(zero_point) = first_zero_point.filter(|_| is_uniform) {
            zero_points = AlignedBuffer::from_slice(
                &decoded_scales
                    .iter()
                    .map(|decoded_scale| zero_point * decoded_scale)
                    .collect::<Vec<_>>(),
            );
        }
        let mut palette = Box::new([0.0; 256]);
        if let WeightEncoding::Palette(entries) = &encoding {
            palette[..entries.len()].copy_from_slice(entries);
        }
        Self {
            isa,
            shape: [groups, k, n],
            encoding,
            block_len,
            qdata,
            plane_len,
            scales,
            zero_points,
            palette,
            uses_fp16_arithmetic: false,
        }
    }

    /// Allows a GEMM to round its lhs and partial sums to fp16 if [`Isa::has_f16`]. Each output row
    /// remains independent of the other rows.
    ///
    /// # Panics
    /// Unless the weights are fp16 with magnitudes up to [`FP16_ABS_MAX`](Self::FP16_ABS_MAX), in
    /// one block with no zero points.
    pub fn with_fp16_arithmetic(self) -> Self {
        let is_per_column = self.block_len >= self.shape[1]
            && self.zero_points.iter().all(|&zero_point| zero_point == 0.0);
        assert!(
            self.encoding == WeightEncoding::F16 && is_per_column,
            "fp16 arithmetic requires F16 weights with per-column scales and no zero points"
        );
        let qdata: &[u16] = bytemuck::cast_slice(&self.qdata);
        let abs_max = qdata.iter().fold(0, |abs_max, qvalue| abs_max.max(qvalue & 0x7fff));
        assert!(
            half::f16::from_bits(abs_max).to_f32() <= Self::FP16_ABS_MAX,
            "a weight's magnitude exceeds FP16_ABS_MAX"
        );
        Self { uses_fp16_arithmetic: self.isa.has_f16(), ..self }
    }

    /// The storage type of the weights.
    pub fn encoding(&self) -> &WeightEncoding {
        &self.encoding
    }

    /// A cursor at the start of `strip`, which is counted over all groups.
    #[inline(always)]
    pub(crate) fn strip_cursor<S: SimdExt, D: WeightDecoder>(&self, strip: usize) -> StripCursor {
        let (k, width) = (self.shape[1], STRIP_VECTORS * S::LANES);
        let first = strip * k.div_ceil(self.block_len) * width;
        let has_block_zero_points = usize::from(self.zero_points.len() == self.scales.len());
        StripCursor {
            qdata: std::array::from_fn(|i| {
                let index = strip * k + i;
                self.qdata.as_ptr().wrapping_add(
                    index % PLANES * self.plane_len + index / PLANES * D::row_len::<S>(),
                )
            }),
            scales: self.scales.as_ptr().wrapping_add(first),
            zero_points: self.zero_points.as_ptr().wrapping_add(first * has_block_zero_points),
            zero_points_stride: width * has_block_zero_points,
        }
    }
}

impl DequantizePanel for PackedWeightOnly {
    fn padded_n(&self) -> usize {
        self.shape[2].next_multiple_of(STRIP_VECTORS * self.isa.lanes())
    }

    /// A panel is a fraction of each row of its strip, so it prefetches the same fraction of the
    /// next strip's first plane.
    fn next_panel_range(&self, column: usize, width: usize) -> ByteRange {
        let to_bytes = |columns: usize| columns * self.shape[1] * self.encoding.bits() / 8 / PLANES;
        let offset = to_bytes(column + STRIP_VECTORS * self.isa.lanes());
        ByteRange { start: self.qdata.as_ptr().wrapping_byte_add(offset), len: to_bytes(width) }
    }

    unsafe fn dequantize(&self, column: usize, width: usize, dst: *mut f32) {
        // SAFETY: the caller upholds the same preconditions, and an `Isa` proves CPU support.
        unsafe {
            dispatch_isa!(self.isa, S => with_decoder!(&self.encoding, D => dequantize_panel::<S, D>(self, column, width, dst)))
        }
    }
}

/// Prefetches `len` elements at [`PREFETCH_DISTANCE`] past `qdata`.
#[inline(always)]
pub(crate) fn prefetch_qdata<S: SimdExt>(simd: S, qdata: *const f32, len: usize) {
    for line in 0..len.div_ceil(CACHE_LINE_LEN) {
        simd.prefetch_l1(qdata.wrapping_add(PREFETCH_DISTANCE + line * CACHE_LINE_LEN));
    }
}

fn assign<T>((slot, value): (&mut T, T)) {
    *slot = value;
}

/// # Safety
/// The CPU supports `S`, the `width` columns are whole vectors of one strip, and `dst` is writable
/// for `k * width` elements.
unsafe fn dequantize_panel<S: SimdExt, D: WeightDecoder>(
    weights: &PackedWeightOnly,
    column: usize,
    width: usize,
    dst: *mut f32,
) {
    // SAFETY: the strip has `k` rows and parameters for each block, and the caller upholds the
    // other preconditions.
    unsafe {
        let simd = S::assume_available();
        simd.vectorize(
            #[inline(always)]
            move || {
                let (k, strip_width) = (weights.shape[1], STRIP_VECTORS * S::LANES);
                let (mut cursor, first) =
                    (weights.strip_cursor::<S, D>(column / strip_width), column % strip_width);
                for (index, start) in (0..k).step_by(weights.block_len).enumerate() {
                    // The panel width divides the strip width, so all of its vectors are readable.
                    let mut quant_params = [[simd.splat(0.0); 2]; MAX_PANEL_VECTORS];
                    for v in 0..S::PANEL_VECTORS {
                        let column_offset = first + v * S::LANES;
                        quant_params[v] = [
                            simd.load(cursor.scales.add(index * strip_width + column_offset)),
                            simd.load(
                                cursor
                                    .zero_points
                                    .add(index * cursor.zero_points_stride + column_offset),
                            ),
                        ];
                    }
                    for i in start..k.min(start + weights.block_len) {
                        let qdata = cursor.next_row::<S, D>();
                        let panel_offset = if D::BITS < 8 { 0 } else { first * D::BITS / 32 };
                        prefetch_qdata(
                            simd,
                            qdata.add(panel_offset),
                            S::PANEL_VECTORS * S::LANES * D::BITS / 32,
                        );
                        for v in (0..S::PANEL_VECTORS).take_while(|v| v * S::LANES < width) {
                            let values =
                                D::decode(simd, qdata, first / S::LANES + v, &weights.palette);
                            let [scale, zero_point] = quant_params[v];
                            simd.store(
                                dst.add(i * width + v * S::LANES),
                                (values - zero_point) * scale,
                            );
                        }
                    }
                }
            },
        );
    }
}

/// Converts one [`WeightEncoding`] to `f32` vectors.
pub(crate) trait WeightDecoder: Send + Sync + 'static {
    const BITS: usize;

    #[inline(always)]
    fn row_len<S: SimdExt>() -> usize {
        STRIP_VECTORS * S::LANES * Self::BITS / 32
    }

    /// The power of two by which `decode` scales vector `v`.
    fn decoded_scale(_v: usize) -> f32 {
        1.0
    }

    /// Decodes vector `v` of `row`, multiplied by [`Self::decoded_scale`].
    ///
    /// # Safety
    /// `row` is a row of a strip, and `v` is below [`STRIP_VECTORS`].
    unsafe fn decode<S: SimdExt>(
        simd: S,
        row: *const f32,
        v: usize,
        palette: &[f32; 256],
    ) -> Vector<S>;
}

macro_rules! define_decoders {
    ($($name:ident: $bits:literal, |$simd:ident, $row:ident, $v:ident, $palette:pat_param| $body:expr $(, $decoded_scale:expr)?;)*) => {$(
        pub(crate) struct $name;

        impl WeightDecoder for $name {
            const BITS: usize = $bits;

            $(fn decoded_scale($v: usize) -> f32 {
                $decoded_scale
            })?

            #[inline(always)]
            unsafe fn decode<S: SimdExt>($simd: S, $row: *const f32, $v: usize, $palette: &[f32; 256]) -> Vector<S> {
                // SAFETY: the caller guarantees that `row` has a value for each lane of vector `v`.
                unsafe { $body }
            }
        }
    )*};
}

define_decoders! {
    F16Decoder: 16, |simd, row, v, _| simd.load_f16(row.cast::<u16>().add(v * S::LANES));
    Bf16Decoder: 16, |simd, row, v, _| {
        (simd.load_u16(row.cast::<u16>().add(v * S::LANES)) << 16).bitcast()
    };
    Int8Decoder: 8, |simd, row, v, _| simd.load_i8(row.cast::<i8>().add(v * S::LANES)).to_float();
    // Masking a nibble in place saves its shift.
    Int4Decoder: 4, |simd, row, v, _| {
        let packed: IntVector<S> = simd.load(row).bitcast();
        ((packed >> (v as u32 / 4 * 16)) & (15 << (v % 4 * 4))).to_float()
    }, (1 << (v % 4 * 4)) as f32;
    Palette8Decoder: 8, |simd, row, v, palette| {
        simd.lookup_palette::<8>(palette, simd.load_i8(row.cast::<i8>().add(v * S::LANES)))
    };
    Palette4Decoder: 4, |simd, row, v, palette| {
        simd.lookup_palette::<4>(palette, simd.load(row).bitcast::<IntVector<S>>() >> (v as u32 * 4))
    };
}

/// Evaluates `$body` with the type `$name` bound to the [`WeightDecoder`] of `$encoding`.
macro_rules! with_decoder {
    ($encoding:expr, $name:ident => $body:expr) => {
        with_decoder!(@ $encoding, $name, $body, (WeightEncoding::F16, _) F16Decoder,
            (WeightEncoding::Bf16, _) Bf16Decoder, (WeightEncoding::Int8, _) Int8Decoder, (WeightEncoding::Int4, _) Int4Decoder,
            (WeightEncoding::Palette(_), 4) Palette4Decoder, (WeightEncoding::Palette(_), _) Palette8Decoder)
    };
    (@ $encoding:expr, $name:ident, $body:expr, $(($kind:pat, $bits:pat) $decoder:ident),*) => {
        match ($encoding, $encoding.bits()) {
            $(($kind, $bits) => {
                type $name = $crate::gemm::pack::rhs_weight_only::$decoder;
                $body
            })*
        }
    };
}
pub(crate) use with_decoder;
