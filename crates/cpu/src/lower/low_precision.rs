//! Which encoding a matrix of weights is packed in: its own, or one that the precision permits.

use std::sync::Arc;

use half::{bf16, f16};
use pulsenn_graph::{CompactSort, DType, QuantParam, Tensor, Weight};
use pulsenn_kernels::{
    DotKind, GemmRhs, Isa, LhsQuantization, PackedDot, PackedF32, PackedInt4, PackedWeightOnly,
    WeightEncoding,
};

use crate::Precision;

/// Smaller matrices stay in the L1 cache as floats, and keep the loops that suit small shapes.
const MIN_WEIGHTS: usize = 8 * 1024;
/// The fewest terms and columns that repay rounding each left row.
const MIN_DOT_SIZE: usize = 48;
/// The fewest weights of a group that multiply in 16 bits. Fewer would not repay a matrix unit's start.
const MIN_16_BIT_WEIGHTS: usize = 64 * 1024;

/// Weights whose element `(g, k, n)` is the sum of an entry of each table.
pub(super) struct Matrix<'a> {
    pub weight: &'a Weight,
    pub tables: [Vec<usize>; 3],
}

/// Packed weights, whatever their left operand.
pub(crate) enum Packing {
    Wide(Arc<PackedF32>),
    Coded(Arc<PackedWeightOnly>),
    Nibbled(Arc<PackedInt4>),
    Dotted(Arc<PackedDot>),
}

impl Packing {
    /// What a profile adds to the product's name.
    pub fn note(&self) -> &'static str {
        match self {
            Packing::Wide(_) => "",
            Packing::Dotted(weights) if weights.dot_kind() == DotKind::Bf16x2 => " of bf16 pairs",
            Packing::Nibbled(_) => " of int4",
            Packing::Dotted(_) => " of integers",
            Packing::Coded(coded) => match coded.encoding() {
                WeightEncoding::F16 => " of f16",
                WeightEncoding::Bf16 => " of bf16",
                WeightEncoding::Int8 => " of int8",
                WeightEncoding::Int4 => " of int4",
                WeightEncoding::Palette(_) => " of palette",
            },
        }
    }

    pub fn has_integers(&self) -> bool {
        matches!(self, Packing::Dotted(weights) if weights.dot_kind() != DotKind::Bf16x2)
    }

    pub fn right(&self, step: LhsQuantization) -> GemmRhs {
        match self {
            Packing::Wide(packed) => GemmRhs::F32(packed.clone()),
            Packing::Coded(coded) => GemmRhs::WeightOnly(coded.clone()),
            Packing::Nibbled(weights) => GemmRhs::Int4(weights.clone()),
            Packing::Dotted(weights) => {
                GemmRhs::Dot { weights: weights.clone(), lhs_quantization: step }
            }
        }
    }
}

/// The narrow arithmetic for a product, if the model or the precision allows one that is faster.
pub(super) fn dot(
    isa: Isa,
    precision: Precision,
    is_quantized: bool,
    [k, n]: [usize; 2],
) -> Option<DotKind> {
    ((MIN_DOT_SIZE..=PackedDot::MAX_K).contains(&k) && n >= MIN_DOT_SIZE).then_some(())?;
    match precision {
        _ if is_quantized => isa.int8_dot_kind(),
        Precision::Int8 => isa.int8_dot_kind(),
        Precision::Bf16 => isa.has_bf16().then_some(DotKind::Bf16x2),
        Precision::F32 | Precision::F16 => None,
    }
}

/// A factor's numbers, with the tables that find them.
struct Spread(Vec<f32>, [Vec<usize>; 3]);

impl Spread {
    fn at(&self, g: usize, i: usize, j: usize) -> f32 {
        self.0[self.1[0][g] + self.1[1][i] + self.1[2][j]]
    }
}

/// The narrowest encoding of the numbers that some bytes stand for.
struct Recoding {
    encoding: WeightEncoding,
    /// The code of each number.
    codes: Vec<u16>,
    /// What the codes are short of the numbers.
    shift: f32,
    /// The largest size of a number in use, less the shift.
    peak: f64,
}

fn recode(weight: &Weight) -> Option<Recoding> {
    let bytes = Tensor::from_i64s(weight.data.dtype(), &[256], 0..256).to_f64s();
    let numbers = weight.palette.as_ref().map_or(bytes, Tensor::to_f64s);
    let mut is_used = [false; 256];
    weight.data.bytes().iter().for_each(|&byte| is_used[usize::from(byte)] = true);
    let rows = numbers.chunks(weight.palette_width()).zip(is_used).filter(|(_, is_used)| *is_used);
    let mut used: Vec<f64> = rows.flat_map(|(row, _)| row.iter().copied()).collect();
    used.compact_sort_by(f64::total_cmp);
    used.dedup_by(|a, b| a.total_cmp(b).is_eq());
    let (low, high) = (*used.first()?, *used.last()?);
    let is_whole = used.iter().all(|number| number.fract() == 0.0 && number.abs() <= 255.0);
    let (encoding, shift) = match high - low {
        ..16.0 if is_whole => (WeightEncoding::Int4, low),
        _ if is_whole && low >= -128.0 && high < 128.0 => (WeightEncoding::Int8, 0.0),
        _ if is_whole && low >= 0.0 => (WeightEncoding::Int8, 128.0),
        _ if used.len() > 256 => return None,
        _ => {
            let index = |x: &f64| used.binary_search_by(|y| y.total_cmp(x)).unwrap_or(0) as u16;
            let encoding =
                WeightEncoding::Palette(used.iter().map(|&number| number as f32).collect());
            let codes = numbers.iter().map(index).collect();
            return Some(Recoding { encoding, codes, shift: 0.0, peak: high.max(-low) });
        }
    };
    let codes = numbers.iter().map(|number| (number - shift) as i16 as u16).collect();
    Some(Recoding { encoding, codes, shift: shift as f32, peak: (high - shift).max(shift - low) })
}

impl Matrix<'_> {
    fn shape(&self) -> [usize; 3] {
        self.tables.each_ref().map(Vec::len)
    }

    #[inline(always)]
    fn index(&self, g: usize, i: usize, j: usize) -> usize {
        self.tables[0][g] + self.tables[1][i] + self.tables[2][j]
    }

    /// `None` if the weights are best packed as floats. `is_quantized` says that the left operand is.
    pub fn pack(&self, isa: Isa, precision: Precision, is_quantized: bool) -> Option<Packing> {
        let [groups, k, n] = self.shape();
        (groups * k * n >= MIN_WEIGHTS).then_some(())?;
        let dot = |is_quantized| dot(isa, precision, is_quantized, [k, n]);
        match (self.weight.data.dtype(), precision) {
            (DType::I8 | DType::U8, _) => self.of_bytes(isa, dot(is_quantized)),
            (_, Precision::Int8) => self.to_bytes(isa, dot(false)),
            (_, Precision::Bf16) if isa.has_bf16() && dot(false).is_some() => {
                let floats = self.weight.to_f32s();
                let code = |g, i, j| bf16::from_f32(floats[self.index(g, i, j)]).to_bits();
                let dotted =
                    PackedDot::new(isa, self.shape(), DotKind::Bf16x2, code, |_, _| (1.0, 0));
                Some(Packing::Dotted(dotted.into()))
            }
            (DType::F16, Precision::F16) if self.multiplies_in_16_bits(isa) => {
                self.convert_to_16_bits(isa)
            }
            (DType::F16, _) => self.pack_stored_16_bits(isa, WeightEncoding::F16),
            (DType::BF16, _) => self.pack_stored_16_bits(isa, WeightEncoding::Bf16),
            (_, Precision::F32) => None,
            (_, Precision::F16 | Precision::Bf16) => self.convert_to_16_bits(isa),
        }
    }

    /// The scales, the zeros, and the rows that share both.
    fn factors(&self) -> Option<(Spread, Spread, usize)> {
        let spread = |factor: &Option<QuantParam>, absent: f32| match factor {
            Some(factor) => Some(Spread(
                factor.values.to_f32s().into(),
                factor.map_offset_tables(&self.tables)?,
            )),
            None => Some(Spread(vec![absent], self.shape().map(|len| vec![0; len]))),
        };
        let (scale, zero) =
            (spread(&self.weight.scale, 1.0)?, spread(&self.weight.zero_point, 0.0)?);
        let (k, row) = (self.shape()[1], |i: usize| (scale.1[1][i], zero.1[1][i]));
        let changes = (1..k).filter(|&i| row(i) != row(i - 1));
        let block = changes.fold(0, num_integer::gcd);
        // With a scale for each row of a column, the scales would outweigh the codes.
        (block == 0 || block >= 8).then_some((scale, zero, if block == 0 { k } else { block }))
    }

    fn of_bytes(&self, isa: Isa, dot: Option<DotKind>) -> Option<Packing> {
        let (Recoding { encoding, codes, shift, peak }, (scale, zero, block)) =
            (recode(self.weight)?, self.factors()?);
        let (bytes, each) = (self.weight.data.bytes(), self.weight.palette_width());
        let code = |g, i, j| {
            let at = self.index(g, i, j);
            codes[usize::from(bytes[at >> each.trailing_zeros()]) * each + (at & (each - 1))]
        };
        let is_code = |zero: &f32| f32::from((zero - shift) as i8) == zero - shift;
        match dot.filter(|&dot| dot != DotKind::Bf16x2 && block == self.shape()[1]) {
            Some(dot) if encoding == WeightEncoding::Int8 && zero.0.iter().all(is_code) => {
                let affine = |g, j| (scale.at(g, 0, j), (zero.at(g, 0, j) - shift) as i8);
                let dot = isa
                    .reduced_range_dot_kind()
                    .filter(|_| peak <= DotKind::REDUCED_RANGE_MAX.into())
                    .unwrap_or(dot);
                Some(Packing::Dotted(PackedDot::new(isa, self.shape(), dot, code, affine).into()))
            }
            _ => {
                let affine = |g, i, j| [scale.at(g, i, j), zero.at(g, i, j) - shift];
                self.coded(isa, encoding, block, code, affine)
            }
        }
    }

    fn pack_stored_16_bits(&self, isa: Isa, encoding: WeightEncoding) -> Option<Packing> {
        let (scale, _, block) = self.factors().filter(|_| self.weight.zero_point.is_none())?;
        let codes: &[u16] = bytemuck::cast_slice(self.weight.data.bytes());
        let code = |g, i, j| codes[self.index(g, i, j)];
        self.coded(isa, encoding, block, code, |g, i, j| [scale.at(g, i, j), 0.0])
    }

    /// The largest size in each column of each group, if all are finite and none is minute.
    fn peaks(&self, floats: &[f32]) -> Option<Vec<f32>> {
        let [groups, k, n] = self.shape();
        let mut peaks = vec![0u32; groups * n];
        for (g, peaks) in peaks.chunks_mut(n).enumerate() {
            for i in 0..k {
                for (j, peak) in peaks.iter_mut().enumerate() {
                    *peak = floats[self.index(g, i, j)].abs().to_bits().max(*peak);
                }
            }
        }
        let usable = |peak: u32| Some(f32::from_bits(peak)).filter(|peak| peak.is_finite());
        peaks.into_iter().map(|peak| Some(usable(peak)?.max(1e-25))).collect()
    }

    fn to_bytes(&self, isa: Isa, dot: Option<DotKind>) -> Option<Packing> {
        let (floats, [_, k, n]) = (self.weight.to_f32s(), self.shape());
        let scales: Vec<_> = self.peaks(&floats)?.iter().map(|peak| peak / 127.0).collect();
        let code = |g, i, j| {
            let scaled = floats[self.index(g, i, j)] / scales[g * n + j];
            (scaled + 0.5f32.copysign(scaled)) as i8 as u16
        };
        let Some(dot) = dot else {
            return self
                .coded(isa, WeightEncoding::Int8, k, code, |g, _, j| [scales[g * n + j], 0.0]);
        };
        let dotted = PackedDot::new(isa, self.shape(), dot, code, |g, j| (scales[g * n + j], 0));
        Some(Packing::Dotted(dotted.into()))
    }

    fn convert_to_16_bits(&self, isa: Isa) -> Option<Packing> {
        let (floats, [_, k, n]) = (self.weight.to_f32s(), self.shape());
        let gain = |peak: &f32| {
            f32::from_bits((PackedWeightOnly::FP16_ABS_MAX / peak).to_bits() & 0x7f80_0000)
        };
        let gains: Vec<_> = self.peaks(&floats)?.iter().map(gain).collect();
        let code =
            |g, i, j| f16::from_f32(floats[self.index(g, i, j)] * gains[g * n + j]).to_bits();
        let affine = |g: usize, _, j: usize| [gains[g * n + j].recip(), 0.0];
        if self.multiplies_in_16_bits(isa) {
            let coded =
                PackedWeightOnly::new(isa, self.shape(), WeightEncoding::F16, k, code, affine);
            return Some(Packing::Coded(coded.with_fp16_arithmetic().into()));
        }
        self.coded(isa, WeightEncoding::F16, k, code, affine)
    }

    fn multiplies_in_16_bits(&self, isa: Isa) -> bool {
        let [_, k, n] = self.shape();
        isa.has_f16() && k.min(n) >= MIN_DOT_SIZE && k * n >= MIN_16_BIT_WEIGHTS
    }

    fn coded(
        &self,
        isa: Isa,
        encoding: WeightEncoding,
        block: usize,
        code: impl Fn(usize, usize, usize) -> u16,
        affine: impl Fn(usize, usize, usize) -> [f32; 2],
    ) -> Option<Packing> {
        let [_, k, n] = self.shape();
        if encoding == WeightEncoding::Int4 && PackedInt4::is_profitable(isa, [k, n], block) {
            let nibbled = PackedInt4::new(isa, self.shape(), block, code, affine);
            return Some(Packing::Nibbled(nibbled.into()));
        }
        PackedWeightOnly::is_profitable(isa, &encoding, n).then(|| {
            Packing::Coded(
                PackedWeightOnly::new(isa, self.shape(), encoding, block, code, affine).into(),
            )
        })
    }
}
