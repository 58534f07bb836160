//! Weights that are prepacked for int8 and bf16 dot-product instructions.

use super::rhs_f32::panel_vectors;
use crate::cpu_info::IsaLevel;
use crate::{AlignedBuffer, Isa};

/// The dot product that each 32-bit lane computes. Every instruction set implements every kind.
/// [`Isa::int8_dot_kind`] and [`Isa::has_bf16`] tell which are fast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DotKind {
    /// Two `i16` lhs values by `i8` weights (`pmaddwd`). Unlike `pmaddubsw`, it cannot saturate.
    I16x2,
    /// Four lhs bytes by `i8` weights (VNNI or `sdot`). The lhs is unsigned, except on Arm.
    I8x4,
    /// `I8x4` for weights of magnitude up to [`REDUCED_RANGE_MAX`](Self::REDUCED_RANGE_MAX), as
    /// quantizers produce with `reduce_range`. `pmaddubsw` then cannot saturate.
    I8x4ReducedRange,
    /// Two `bfloat16` values.
    Bf16x2,
}

impl DotKind {
    /// The maximum weight magnitude for [`I8x4ReducedRange`](Self::I8x4ReducedRange).
    pub const REDUCED_RANGE_MAX: u8 = 64;

    /// Values of `k` per lane.
    pub(crate) const fn values_per_lane(self) -> usize {
        if matches!(self, DotKind::I8x4 | DotKind::I8x4ReducedRange) { 4 } else { 2 }
    }

    /// Bytes of packed weights per lane.
    pub(crate) const fn bytes_per_lane(self) -> usize {
        if matches!(self, DotKind::I16x2) { 2 } else { 4 }
    }
}

/// Prepacked weights `(value - zero_point) * scale` with per-column parameters, or `bfloat16`
/// weights.
///
/// Each `values_per_lane` consecutive lhs vectors are packed into one vector. The `k` indices
/// within a lane are therefore `LANES` apart, and packing needs no shuffle.
#[derive(Debug)]
pub struct PackedDot {
    pub(crate) isa: Isa,
    /// `[groups, k, n]`.
    pub(crate) shape: [usize; 3],
    pub(crate) kind: DotKind,
    /// Full-width panels, each with one row per element of a packed lhs row.
    qdata: AlignedBuffer,
    pub(crate) column_params: ColumnParams,
}

/// Per-column quantization parameters, padded to whole panels.
#[derive(Debug)]
pub(crate) struct ColumnParams {
    pub scales: AlignedBuffer,
    /// `i32` bit patterns.
    pub zero_points: AlignedBuffer,
    /// The sum of each column's quantized values, as `i32` bit patterns.
    pub sums: AlignedBuffer,
}

impl PackedDot {
    /// The maximum `k` for which the `i32` accumulators cannot overflow.
    pub const MAX_K: usize = 1 << 15;

    /// Packs `[groups, k, n]` weights. `get_qvalue(group, row, column)` returns the bits of an `i8`
    /// or a `bfloat16`. `get_quant_params(group, column)` returns the scale and the zero point.
    ///
    /// # Panics
    /// If `k` exceeds [`MAX_K`](Self::MAX_K), or a weight is out of range for `kind`.
    pub fn new(
        isa: Isa,
        [groups, k, n]: [usize; 3],
        kind: DotKind,
        get_qvalue: impl Fn(usize, usize, usize) -> u16,
        get_quant_params: impl Fn(usize, usize) -> (f32, i8),
    ) -> Self {
        assert!(k <= Self::MAX_K, "k = {k} exceeds MAX_K, so the i32 accumulators could overflow");
        let (lanes, values_per_lane, width) =
            (isa.lanes(), kind.values_per_lane(), panel_vectors(isa) * isa.lanes());
        let (panel_count, k_steps) = (
            groups * n.div_ceil(width),
            k.next_multiple_of(values_per_lane * lanes) / values_per_lane,
        );
        let mut qdata = AlignedBuffer::zeroed_for_weights(
            panel_count * k_steps * width * kind.bytes_per_lane() / size_of::<f32>(),
        );
        // `smmla` reads two consecutive steps of each column from one vector.
        let interleave = if values_per_lane == 4 && isa.level() >= IsaLevel::I8mm { 2 } else { 1 };
        let [scales, zero_points, sums] =
            [(); 3].map(|()| AlignedBuffer::zeroed(panel_count * width));
        let mut column_params = ColumnParams { scales, zero_points, sums };
        let starts = (0..groups).flat_map(|g| (0..n).step_by(width).map(move |first| (g, first)));
        for (panel, (g, first)) in starts.enumerate() {
            let mut column_sums = vec![0i32; width.min(n - first)];
            for i in 0..k {
                let k_step = panel * k_steps + i / (values_per_lane * lanes) * lanes + i % lanes;
                let start = ((k_step - k_step % interleave) * width + k_step % interleave)
                    * values_per_lane
                    + i / lanes % values_per_lane;
                for (column, sum) in column_sums.iter_mut().enumerate() {
                    let (qvalue, dst) = (
                        get_qvalue(g, i, first + column),
                        start + column * interleave * values_per_lane,
                    );
                    match kind {
                        DotKind::Bf16x2 => bytemuck::cast_slice_mut(&mut qdata)[dst] = qvalue,
                        _ => bytemuck::cast_slice_mut(&mut qdata)[dst] = qvalue as u8,
                    }
                    assert!(
                        kind != DotKind::I8x4ReducedRange
                            || (qvalue as i8).unsigned_abs() <= DotKind::REDUCED_RANGE_MAX
                    );
                    *sum += i32::from(qvalue as i8);
                }
            }
            for (column, sum) in column_sums.into_iter().enumerate() {
                let (scale, zero_point) = get_quant_params(g, first + column);
                let index = panel * width + column;
                column_params.scales[index] = scale;
                column_params.zero_points[index] = bytemuck::cast(i32::from(zero_point));
                column_params.sums[index] = bytemuck::cast(sum);
            }
        }
        Self { isa, shape: [groups, k, n], kind, qdata, column_params }
    }

    /// The dot product that the weights are packed for.
    pub fn dot_kind(&self) -> DotKind {
        self.kind
    }

    /// The minimum quantized lhs value for [`DotKind::I8x4`].
    pub(crate) fn min_lhs_value(&self) -> i32 {
        if self.isa.level() >= IsaLevel::Dotprod { i8::MIN.into() } else { 0 }
    }

    /// Elements per packed lhs row.
    pub(crate) fn k_steps(&self) -> usize {
        self.shape[1].next_multiple_of(self.kind.values_per_lane() * self.isa.lanes())
            / self.kind.values_per_lane()
    }

    /// The address of `panel`, counted over all groups, for panels of `width` columns.
    #[inline(always)]
    pub(crate) fn panel_ptr(&self, panel: usize, k_steps: usize, width: usize) -> *const u8 {
        self.qdata
            .as_ptr()
            .cast::<u8>()
            .wrapping_add(panel * k_steps * width * self.kind.bytes_per_lane())
    }
}
