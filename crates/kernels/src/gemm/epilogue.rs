//! The GEMM epilogue: bias, scale, residuals and activation, fused with the store of a tile.

use std::ops::Range;

use crate::AlignedBuffer;
use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::max_row_end;
use crate::simd::{SimdExt, Vector, math};

/// An output larger than this, 512 KiB, does not stay in the L2 cache with its operands.
const L2_OUTPUT_LEN: usize = 128 * 1024;

/// The activation function of an [`Epilogue`].
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Activation {
    /// The identity.
    #[default]
    None,
    /// Clamps to `[low, high]`, and propagates NaN. ReLU is `Clamp(0.0, f32::INFINITY)`.
    Clamp(f32, f32),
    /// Leaky ReLU or PReLU: multiplies negative values by the slope of their column.
    Leaky(Vec<f32>),
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * Φ(x)`, where `Φ` is the standard normal CDF.
    Gelu,
}

/// `out = activation((acc + bias) * scale + pre_activation_residual) + post_activation_residual`.
///
/// `bias` and the slopes have one entry per column of each group. A residual has one arena offset
/// per output row, and may alias the output row.
#[derive(Clone, Debug, Default)]
pub struct Epilogue {
    /// Added to each column.
    pub bias: Option<Vec<f32>>,
    /// Multiplies every column.
    pub scale: Option<f32>,
    /// Rows added before the activation.
    pub pre_activation_residual: Option<Vec<u32>>,
    /// The activation function.
    pub activation: Activation,
    /// Rows added after the activation.
    pub post_activation_residual: Option<Vec<u32>>,
}

impl Epilogue {
    pub(crate) fn validate(&self, row_count: usize, column_count: usize) {
        assert!(
            self.bias.as_ref().is_none_or(|bias| bias.len() == column_count),
            "bias must have {column_count} elements"
        );
        if let Activation::Leaky(slopes) = &self.activation {
            assert_eq!(slopes.len(), column_count, "Leaky must have one slope per column");
        }
        for residual in self.pre_activation_residual.iter().chain(&self.post_activation_residual) {
            assert_eq!(residual.len(), row_count, "a residual must have one offset per row");
        }
    }

    pub(crate) fn required_arena_len(&self, n: usize) -> usize {
        self.pre_activation_residual
            .iter()
            .chain(&self.post_activation_residual)
            .map(|rows| max_row_end(rows, n))
            .max()
            .unwrap_or(0)
    }
}

/// An [`Activation`] without its slopes, which [`OutputWriter`] stores.
#[derive(Clone, Copy)]
enum ActivationKind {
    Identity,
    Clamp(f32, f32),
    Leaky,
    Smooth(SmoothActivation),
}

#[derive(Clone, Copy)]
enum SmoothActivation {
    Sigmoid,
    Tanh,
    Silu,
    Gelu,
}

/// The position of a tile along `n`.
#[derive(Clone, Copy)]
pub(crate) struct TileColumns {
    /// Added to the offset of each output row.
    pub out: usize,
    /// The index of the first column, counted over all groups.
    pub column: usize,
    /// Valid lanes in the tile's last vector.
    pub last_lanes: usize,
}

/// Applies a validated [`Epilogue`] and stores to `out_rows`. An absent residual is an empty table.
pub(crate) struct OutputWriter {
    pub bias: AlignedBuffer,
    scale: f32,
    slopes: AlignedBuffer,
    activation: ActivationKind,
    pre_activation_residual: Vec<u32>,
    post_activation_residual: Vec<u32>,
    out_rows: Vec<u32>,
    exceeds_l2: bool,
}

impl OutputWriter {
    pub fn new(epilogue: Epilogue, out_rows: Vec<u32>, column_count: usize) -> Self {
        let (activation, slopes) = match epilogue.activation {
            Activation::None => (ActivationKind::Identity, Vec::new()),
            Activation::Clamp(low, high) => (ActivationKind::Clamp(low, high), Vec::new()),
            Activation::Leaky(slopes) => (ActivationKind::Leaky, slopes),
            Activation::Sigmoid => (ActivationKind::Smooth(SmoothActivation::Sigmoid), Vec::new()),
            Activation::Tanh => (ActivationKind::Smooth(SmoothActivation::Tanh), Vec::new()),
            Activation::Gelu => (ActivationKind::Smooth(SmoothActivation::Gelu), Vec::new()),
            Activation::Silu => (ActivationKind::Smooth(SmoothActivation::Silu), Vec::new()),
        };
        Self {
            bias: epilogue.bias.map_or_else(
                || AlignedBuffer::zeroed(column_count),
                |b| AlignedBuffer::from_slice(&b),
            ),
            scale: epilogue.scale.unwrap_or(1.0),
            slopes: AlignedBuffer::from_slice(&slopes),
            activation,
            pre_activation_residual: epilogue.pre_activation_residual.unwrap_or_default(),
            post_activation_residual: epilogue.post_activation_residual.unwrap_or_default(),
            exceeds_l2: out_rows.len() * column_count > L2_OUTPUT_LEN,
            out_rows,
        }
    }

    pub fn row_count(&self) -> usize {
        self.out_rows.len()
    }

    /// If the output exceeds the L2 cache, prefetches the first `len` elements of `rows` and of
    /// their residuals, so that the misses overlap the computation of the tile.
    #[inline(always)]
    pub fn prefetch_rows<S: SimdExt>(
        &self,
        simd: S,
        rows: Range<usize>,
        base: *const f32,
        len: usize,
    ) {
        if self.exceeds_l2 {
            for table in
                [&self.pre_activation_residual, &self.post_activation_residual, &self.out_rows]
            {
                for &row in table.get(rows.clone()).unwrap_or_default() {
                    for line in 0..len.div_ceil(CACHE_LINE_LEN) {
                        simd.prefetch_l2(base.wrapping_add(row as usize + line * CACHE_LINE_LEN));
                    }
                }
            }
        }
    }

    /// Applies the epilogue to the tile whose first row is `row`, and stores it. `acc` already
    /// includes the bias.
    ///
    /// # Safety
    /// The tile is within the output, and `arena` is valid for `required_arena_len` and the
    /// over-read padding.
    #[inline(always)]
    pub unsafe fn write_tile<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        &self,
        simd: S,
        mut acc: [[Vector<S>; NR_VECTORS]; MR],
        TileColumns { out, column, last_lanes }: TileColumns,
        row: usize,
        arena: *mut f32,
    ) {
        // SAFETY: each table has an entry per row or column, every row ends within
        // `required_arena_len`, and a row's last vector over-reads by less than `OVERREAD_PADDING`.
        unsafe {
            let base = arena.add(out);
            if self.scale != 1.0 {
                for r in 0..MR {
                    for v in 0..NR_VECTORS {
                        acc[r][v] *= self.scale;
                    }
                }
            }
            if !self.pre_activation_residual.is_empty() {
                add_residual(simd, &mut acc, base, self.pre_activation_residual.as_ptr().add(row));
            }
            match self.activation {
                ActivationKind::Identity => {}
                ActivationKind::Clamp(low, high) => {
                    for r in 0..MR {
                        for v in 0..NR_VECTORS {
                            acc[r][v] = math::clamp(simd, acc[r][v], low, high);
                        }
                    }
                }
                ActivationKind::Leaky => {
                    for v in 0..NR_VECTORS {
                        let slopes = simd.load(self.slopes.as_ptr().add(column + v * S::LANES));
                        for r in 0..MR {
                            acc[r][v] = math::leaky_relu::<S>(acc[r][v], slopes);
                        }
                    }
                }
                ActivationKind::Smooth(function) => {
                    let mut spilled = acc;
                    apply_activation(simd, function, spilled.as_flattened_mut());
                    acc = spilled;
                }
            }
            if !self.post_activation_residual.is_empty() {
                add_residual(simd, &mut acc, base, self.post_activation_residual.as_ptr().add(row));
            }
            let rows = self.out_rows.as_ptr().add(row);
            for r in 0..MR {
                let dst = base.add(*rows.add(r) as usize);
                for v in 0..NR_VECTORS - 1 {
                    simd.store(dst.add(v * S::LANES), acc[r][v]);
                }
                simd.store_partial(
                    dst.add((NR_VECTORS - 1) * S::LANES),
                    acc[r][NR_VECTORS - 1],
                    last_lanes,
                );
            }
        }
    }

    /// Applies the epilogue to `columns` of one row, and stores them. `acc` does not include the
    /// bias.
    ///
    /// # Safety
    /// As for [`write_tile`](Self::write_tile), and `acc` is readable for `columns`, rounded up to
    /// whole vectors.
    #[inline(always)]
    pub unsafe fn write_row<S: SimdExt>(
        &self,
        simd: S,
        acc: *const f32,
        out: usize,
        columns: Range<usize>,
        row: usize,
        arena: *mut f32,
    ) {
        for offset in (0..columns.len()).step_by(S::LANES) {
            let (column, last_lanes) =
                (columns.start + offset, S::LANES.min(columns.len() - offset));
            // SAFETY: the caller upholds the same preconditions.
            unsafe {
                let sum = simd.load(acc.add(offset)) + simd.load(self.bias.as_ptr().add(column));
                self.write_tile(
                    simd,
                    [[sum]],
                    TileColumns { out: out + offset, column, last_lanes },
                    row,
                    arena,
                );
            }
        }
    }
}

/// # Safety
/// `rows` points to `MR` offsets from `base`, each readable for `NR_VECTORS` vectors.
#[inline(always)]
unsafe fn add_residual<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
    simd: S,
    acc: &mut [[Vector<S>; NR_VECTORS]; MR],
    base: *const f32,
    rows: *const u32,
) {
    for r in 0..MR {
        for v in 0..NR_VECTORS {
            // SAFETY: the caller guarantees that `rows` and its targets are readable.
            acc[r][v] += unsafe { simd.load(base.add(*rows.add(r) as usize + v * S::LANES)) };
        }
    }
}

/// Applies `function` in memory and out of line, so that all tile shapes share one copy of the
/// polynomials.
#[inline(never)]
fn apply_activation<S: SimdExt>(simd: S, function: SmoothActivation, values: &mut [Vector<S>]) {
    simd.vectorize(
        #[inline(always)]
        move || {
            for x in values {
                *x = match function {
                    SmoothActivation::Sigmoid => math::sigmoid(simd, *x),
                    SmoothActivation::Tanh => math::tanh(simd, *x),
                    SmoothActivation::Gelu => math::gelu(simd, *x),
                    SmoothActivation::Silu => *x * math::sigmoid(simd, *x),
                };
            }
        },
    );
}
