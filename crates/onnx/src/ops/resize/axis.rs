//! Interpolation along one axis.

use pulsenn_graph::op::{Binary, PadMode};
use pulsenn_graph::{Builder, DType, Dim, Error, Op, Relation, Result, Tensor, Value, ensure};

use crate::import::require_size;
use crate::ops::arithmetic::fold_binary;

/// Maximum number of input elements that all outputs of one axis read in total.
const MAX_TAPS: f64 = (1 << 26) as f64;

#[derive(Clone, Copy)]
pub(super) enum Filter {
    Nearest(fn(f64) -> f64),
    Linear,
    Cubic(f64),
}

/// The `coordinate_transformation_mode`, which maps an output index to an input coordinate.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CoordinateMode {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    TensorFlowHalfPixel,
    AlignCorners,
    Asymmetric,
    Crop,
}

/// The parameters for resizing one axis.
pub(super) struct AxisResize {
    pub axis: usize,
    pub input_len: Dim,
    pub output_len: Dim,
    pub scale: f64,
    pub roi: [f64; 2],
    pub filter: Filter,
    pub coordinate_mode: CoordinateMode,
    pub antialias: bool,
    pub exclude_outside: bool,
}

/// The input indices of one output element, which may be out of range, with their weights.
type Taps = Vec<(i64, f64)>;

/// The Keys cubic kernel with coefficient `a`, at a `distance` below 2.
fn compute_cubic_weight(a: f64, distance: f64) -> f64 {
    match distance.abs() {
        d if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
        d => ((d - 5.0) * d + 8.0) * d * a - 4.0 * a,
    }
}

/// Returns `scale` as `(up, down)`, if one of the two is 1 or `down` is a small power of two.
pub(super) fn to_rational_scale(scale: f64) -> Option<(i64, i64)> {
    let to_integer = |ratio: f64| {
        (ratio.fract() == 0.0 && (1.0..MAX_TAPS).contains(&ratio)).then_some(ratio as i64)
    };
    let with_denominator =
        |down: i64| Some((to_integer(scale * down as f64).filter(|&up| up <= 256)?, down));
    let integer_ratio =
        to_integer(scale).map(|up| (up, 1)).or(to_integer(1.0 / scale).map(|down| (1, down)));
    integer_ratio.or([2, 4, 8, 16].into_iter().find_map(with_denominator))
}

/// A constant of `values` along `axis`, which broadcasts against `x`.
pub(super) fn build_axis_constant(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    dtype: DType,
    values: Vec<f64>,
) -> Value {
    let mut shape = vec![1; builder.ty(x).rank()];
    shape[axis] = values.len();
    builder.constant(Tensor::from_f64s(dtype, &shape, values))
}

/// Computes consecutive outputs along `axis` from their `output_taps`. `gather` returns the input
/// elements at one index for each output.
fn sum_weighted_taps(
    builder: &mut Builder,
    output_taps: &[Taps],
    axis: usize,
    gather: impl Fn(&mut Builder, Vec<i64>) -> Result<Value>,
) -> Result<Value> {
    let mut terms = Vec::new();
    for tap_index in 0..output_taps.iter().map(Vec::len).max().unwrap_or(1) {
        let get_tap = |taps: &Taps| {
            taps.get(tap_index).copied().unwrap_or((taps.first().map_or(0, |tap| tap.0), 0.0))
        };
        let (indices, weights): (Vec<_>, Vec<_>) = output_taps.iter().map(get_tap).unzip();
        let mut term = gather(builder, indices)?;
        if weights.iter().any(|&weight| weight != 1.0) {
            let weights = build_axis_constant(builder, term, axis, builder.ty(term).dtype, weights);
            term = builder.binary(Binary::Mul, term, weights)?;
        }
        terms.push(term);
    }
    fold_binary(builder, Binary::Add, &terms)
}

impl AxisResize {
    /// Resizes `x` along `self.axis`.
    pub fn resize_axis(&self, builder: &mut Builder, x: Value) -> Result<Value> {
        use CoordinateMode::*;
        let is_periodic = match self.coordinate_mode {
            HalfPixel | TensorFlowHalfPixel | Asymmetric => true,
            HalfPixelSymmetric => self.scale.fract() == 0.0,
            PytorchHalfPixel => {
                self.scale >= 2.0 || self.output_len.known().is_none_or(|output_len| output_len > 1)
            }
            AlignCorners | Crop => false,
        };
        let output_count =
            self.output_len.known().map_or(self.scale, |output_len| output_len as f64);
        if output_count.max(1.0) * 2.0 * self.filter_radius().ceil() > MAX_TAPS {
            return Err(Error::unsupported(format!(
                "resizing {} to {} exceeds the limit of {MAX_TAPS} taps",
                self.input_len, self.output_len
            )));
        }
        if self.output_len.is(0) {
            return builder.slice(x, self.axis, 0, 0);
        }
        match to_rational_scale(self.scale) {
            Some((up, down))
                if is_periodic
                    && !self.exclude_outside
                    && (up.min(down) == 1 || self.input_len.known().is_none())
                    && self.output_len == (&self.input_len * up).div_floor(down) =>
            {
                if self.coordinate_mode == PytorchHalfPixel && self.scale < 2.0 {
                    builder.assume(&self.output_len - 2, Relation::NonNegative)?;
                }
                self.build_polyphase(builder, x, up, down)
            }
            _ => self.build_gathers(builder, x),
        }
    }

    /// Resizes by `up / down` with strided slices for each phase, which supports a symbolic length
    /// and streaming.
    fn build_polyphase(
        &self,
        builder: &mut Builder,
        x: Value,
        up: i64,
        down: i64,
    ) -> Result<Value> {
        let (axis, len) = (self.axis, self.output_len.div_ceil(up));
        // With a fractional scale, the last period may cover only one input element.
        let min_period_len = if up == 1 { down } else { 1 };
        let phases: Vec<_> = (0..up as usize).map(|phase| self.compute_taps(phase)).collect();
        let list_indices = |taps: &Taps| taps.iter().map(|tap| tap.0).collect::<Vec<_>>();
        let all_indices = phases.iter().flat_map(list_indices);
        let (before, after) = all_indices.fold((0, 0), |padding, index| {
            (padding.0.max(-index), padding.1.max(index + 1 - min_period_len))
        });
        let padded = if before + after > 0 {
            builder.pad(x, axis, before, after, PadMode::Edge)?
        } else {
            x
        };
        let mut parts = Vec::new();
        for phase_group in phases.chunk_by(|lhs, rhs| list_indices(lhs) == list_indices(rhs)) {
            let part = sum_weighted_taps(builder, phase_group, axis + 1, |builder, indices| {
                let start = (before + indices[0]).into();
                let slice = builder
                    .add(Op::Slice { axis, start, len: len.clone(), step: down }, &[padded])?;
                builder.unsqueeze(slice, axis + 1)
            })?;
            parts.push(
                builder
                    .expand(part, &builder.ty(part).with_axis(axis + 1, phase_group.len()).shape)?,
            );
        }
        let interleaved = builder.concat(&parts, axis + 1)?;
        let periods = builder.reshape_axes(interleaved, axis..axis + 2, [len * up])?;
        builder.slice(periods, axis, 0, &self.output_len)
    }

    /// Resizes a static length with one gather for each tap.
    fn build_gathers(&self, builder: &mut Builder, x: Value) -> Result<Value> {
        let last = require_size(&self.input_len)? as i64 - 1;
        ensure!(last >= 0, "cannot interpolate an empty axis");
        let output_taps: Vec<_> =
            (0..require_size(&self.output_len)?).map(|index| self.compute_taps(index)).collect();
        sum_weighted_taps(builder, &output_taps, self.axis, |builder, indices| {
            let clamped = indices.iter().map(|&index| index.clamp(0, last));
            let indices = builder.constant(Tensor::from_elements(&[indices.len()], clamped));
            builder.add(Op::Gather { axis: self.axis }, &[x, indices])
        })
    }

    /// The input coordinate of output `index`. Lengths are symbolic only in modes that do not read
    /// them.
    pub fn map_coordinate(&self, index: usize) -> f64 {
        let [input_len, output_len] =
            [&self.input_len, &self.output_len].map(|len| len.known().map(|len| len as f64));
        let (index, last) = (index as f64, input_len.unwrap_or_default() - 1.0);
        let centered = (index + 0.5) / self.scale - 0.5;
        let get_fraction = |default: f64| {
            output_len
                .filter(|&output_len| output_len > 1.0)
                .map_or(default, |output_len| index / (output_len - 1.0))
        };
        match self.coordinate_mode {
            CoordinateMode::PytorchHalfPixel if output_len == Some(1.0) => 0.0,
            CoordinateMode::HalfPixel | CoordinateMode::PytorchHalfPixel => centered,
            CoordinateMode::HalfPixelSymmetric => {
                centered
                    + input_len.zip(output_len).map_or(0.0, |(input_len, output_len)| {
                        (input_len - output_len / self.scale) / 2.0
                    })
            }
            CoordinateMode::TensorFlowHalfPixel => centered + 0.5,
            CoordinateMode::Asymmetric => index / self.scale,
            CoordinateMode::AlignCorners => get_fraction(0.0) * last,
            CoordinateMode::Crop => {
                let [start, end] = self.roi;
                (start + get_fraction(0.5) * (end - start)) * last
            }
        }
    }

    /// The factor by which antialiasing widens the filter.
    fn filter_scale(&self) -> f64 {
        if self.antialias { self.scale.min(1.0).recip() } else { 1.0 }
    }

    /// The half-width of the filter's support, in input elements.
    fn filter_radius(&self) -> f64 {
        match self.filter {
            Filter::Nearest(_) => 0.5,
            Filter::Linear => self.filter_scale(),
            Filter::Cubic(_) => 2.0 * self.filter_scale(),
        }
    }

    fn compute_taps(&self, index: usize) -> Taps {
        let coordinate =
            self.map_coordinate(index).clamp(-MAX_TAPS * MAX_TAPS, MAX_TAPS * MAX_TAPS);
        let compute_weight = |input_index: i64| {
            let distance = (input_index as f64 - coordinate) / self.filter_scale();
            if let Filter::Cubic(a) = self.filter {
                compute_cubic_weight(a, distance)
            } else {
                1.0 - distance.abs()
            }
        };
        if let Filter::Nearest(round) = self.filter {
            // Scales are `f32`, so rounding the coordinate to `f32` preserves exact ties.
            return vec![(round(f64::from(coordinate as f32)) as i64, 1.0)];
        }
        let is_included = |input_index: &i64| {
            !self.exclude_outside || (0..self.input_len.known().unwrap_or(0)).contains(input_index)
        };
        let support = (coordinate - self.filter_radius()).floor() as i64 + 1
            ..(coordinate + self.filter_radius()).ceil() as i64;
        let taps: Taps = support
            .filter(is_included)
            .map(|input_index| (input_index, compute_weight(input_index)))
            .filter(|tap| tap.1 != 0.0)
            .collect();
        let total: f64 = taps.iter().map(|tap| tap.1).sum();
        taps.into_iter().map(|(input_index, weight)| (input_index, weight / total)).collect()
    }
}
