//! Round-to-nearest weight quantization: each element becomes `levels[index] * scale`.

use half::f16;
use pulsenn_graph::row_major_strides;

use super::find_weights::AxisRole;

/// The number of inputs that share an int4 scale is the divisor of the input count in
/// [`BLOCK_SIZES`] that is nearest to this.
const PREFERRED_BLOCK_SIZE: usize = 32;
const BLOCK_SIZES: std::ops::RangeInclusive<usize> = 16..=128;
/// Candidate levels for a block's largest magnitude. Below -8 it is clipped, for a finer scale.
const EXTREME_LEVELS: [f32; 5] = [-8.0, -7.0, -7.5, -8.5, -9.0];
/// A palette is fitted to a histogram of this many bins from -1 to 1, 64 for each of 256 levels.
const BIN_COUNT: usize = 1 << 14;
/// Few are needed, because the initial levels are close to the optimum.
const LLOYD_ITERATIONS: usize = 32;

/// A weight's shape, and that of its scales, which broadcast to it.
pub(super) struct ScaleLayout {
    pub shape: Vec<usize>,
    pub scale_shape: Vec<usize>,
}

pub(super) struct QuantizedWeight {
    pub layout: ScaleLayout,
    pub scales: Vec<f32>,
    /// In increasing order.
    pub levels: Vec<f32>,
    pub indices: Vec<u8>,
}

impl ScaleLayout {
    /// One scale per output channel, or `None` if a channel has too few elements to amortize it.
    pub fn per_channel(shape: &[usize], axes: &[AxisRole]) -> Option<Self> {
        let layout = Self::from_axes(shape, axes);
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        (count(shape) / count(&layout.scale_shape) >= *BLOCK_SIZES.start()).then_some(layout)
    }

    /// One scale per block of each channel's inputs, or `None` if there are too few for a block.
    pub fn per_block(shape: &[usize], axes: &[AxisRole]) -> Option<Self> {
        let axis = axes.iter().position(|&axis| axis == AxisRole::Input)?;
        let input_count =
            Some(shape[axis]).filter(|input_count| input_count >= BLOCK_SIZES.start())?;
        let divisors = BLOCK_SIZES.filter(|&block| input_count.is_multiple_of(block));
        let block = divisors
            .min_by_key(|block| block.abs_diff(PREFERRED_BLOCK_SIZE))
            .unwrap_or(input_count);
        let mut layout = Self::from_axes(shape, axes);
        layout.shape.splice(axis..=axis, [input_count / block, block]);
        layout.scale_shape.insert(axis, input_count / block);
        Some(layout)
    }

    fn from_axes(shape: &[usize], axes: &[AxisRole]) -> Self {
        let scale_dims =
            |(&size, &axis): (&usize, &AxisRole)| if axis == AxisRole::Output { size } else { 1 };
        Self {
            shape: shape.to_vec(),
            scale_shape: shape.iter().zip(axes).map(scale_dims).collect(),
        }
    }

    /// Calls `visit` with the index of each element and that of its scale, in row-major order.
    fn for_each_element(&self, mut visit: impl FnMut(usize, usize)) {
        let scale_dims = row_major_strides(&self.scale_shape).into_iter().zip(&self.scale_shape);
        let scale_strides: Vec<_> =
            scale_dims.map(|(stride, &len)| if len == 1 { 0 } else { stride }).collect();
        let (last, outer) = (self.shape.len() - 1, row_major_strides(&self.shape));
        for start in (0..self.shape.iter().product()).step_by(self.shape[last]) {
            let axis_offset =
                |axis: usize| start / outer[axis] % self.shape[axis] * scale_strides[axis];
            let first: usize = (0..last).map(axis_offset).sum();
            (0..self.shape[last])
                .for_each(|index| visit(start + index, first + index * scale_strides[last]));
        }
    }

    /// For each scale, the value of largest magnitude among its elements, with its sign.
    fn find_extremes(&self, values: &[f32]) -> Vec<f32> {
        let mut extremes = vec![0f32; self.scale_shape.iter().product()];
        self.for_each_element(|index, group| {
            if values[index].abs() > extremes[group].abs() {
                extremes[group] = values[index];
            }
        });
        extremes
    }

    fn quantize(
        self,
        values: &[f32],
        scales: Vec<f32>,
        levels: Vec<f32>,
        nearest: impl Fn(f32) -> u8,
    ) -> QuantizedWeight {
        let mut indices = Vec::with_capacity(values.len());
        self.for_each_element(|index, group| {
            indices.push(nearest(divide_by_scale(values[index], scales[group])))
        });
        QuantizedWeight { layout: self, scales, levels, indices }
    }
}

fn divide_by_scale(value: f32, scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { value / scale }
}

/// The index of the nearest of the integers from `-half_range` to `half_range - 1`.
fn round_to_index(value: f32, half_range: i16) -> u8 {
    (value + f32::from(half_range) + 0.5).min(f32::from(2 * half_range - 1)) as u8
}

fn list_integer_levels(half_range: i16) -> Vec<f32> {
    (-half_range..half_range).map(f32::from).collect()
}

impl QuantizedWeight {
    pub fn quantize_int8(values: &[f32], layout: ScaleLayout) -> Self {
        let scales =
            layout.find_extremes(values).iter().map(|extreme| extreme.abs() / 127.0).collect();
        layout
            .quantize(values, scales, list_integer_levels(128), |value| round_to_index(value, 128))
    }

    /// Each scale has the sign that maps its block's extreme to the negative levels, which reach
    /// -8.
    pub fn quantize_int4(values: &[f32], layout: ScaleLayout) -> Self {
        let extremes = layout.find_extremes(values);
        let is_in_fp16_range =
            |extreme: &f32| *extreme == 0.0 || (1e-3..1e5).contains(&extreme.abs());
        let use_fp16_scales = extremes.iter().all(is_in_fp16_range);
        let round_scale =
            |scale: f32| if use_fp16_scales { f16::from_f32(scale).into() } else { scale };
        let mut best = vec![(f64::INFINITY, 0.0); extremes.len()];
        for level in EXTREME_LEVELS {
            let mut candidates: Vec<_> =
                extremes.iter().map(|extreme| (0.0, round_scale(extreme / level))).collect();
            layout.for_each_element(|index, group| {
                let (error, scale) = &mut candidates[group];
                let level =
                    f32::from(round_to_index(divide_by_scale(values[index], *scale), 8)) - 8.0;
                *error += f64::from(level * *scale - values[index]).powi(2);
            });
            for (best, candidates) in best.iter_mut().zip(candidates).filter(|(a, b)| b.0 < a.0) {
                *best = candidates;
            }
        }
        let scales = best.into_iter().map(|best| best.1).collect();
        layout.quantize(values, scales, list_integer_levels(8), |value| round_to_index(value, 8))
    }

    pub fn quantize_palette(values: &[f32], layout: ScaleLayout, bits: u8) -> Self {
        let scales: Vec<_> = layout.find_extremes(values).into_iter().map(f32::abs).collect();
        let bin =
            |value: f32| (((value + 1.0) * (BIN_COUNT / 2) as f32) as usize).min(BIN_COUNT - 1);
        // Each value is weighted by its squared scale, as its squared error is.
        let mut histogram = vec![(0.0, 0.0); BIN_COUNT];
        layout.for_each_element(|index, group| {
            let (value, weight) =
                (divide_by_scale(values[index], scales[group]), f64::from(scales[group]));
            let (mass, moment) = &mut histogram[bin(value)];
            *mass += weight * weight;
            *moment += weight * weight * f64::from(value);
        });
        histogram.retain(|(mass, _)| *mass > 0.0);
        let levels = fit_levels(&histogram, 1 << bits);
        let boundaries: Vec<_> = levels.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect();
        layout.quantize(values, scales, levels, |x| {
            boundaries.partition_point(|&boundary| boundary < x) as u8
        })
    }

    /// The values that `indices` and `scales` represent.
    pub fn dequantize(&self) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.indices.len());
        self.layout.for_each_element(|index, group| {
            values.push(self.levels[usize::from(self.indices[index])] * self.scales[group]);
        });
        values
    }
}

/// Fits at most `count` levels by Lloyd's algorithm. Each of `bins` is a mass and a first moment.
fn fit_levels(bins: &[(f64, f64)], count: usize) -> Vec<f32> {
    let centroid = |&(mass, moment): &(f64, f64)| moment / mass;
    if bins.len() <= count {
        let levels = bins.iter().map(|bin| centroid(bin) as f32);
        return levels.chain(bins.is_empty().then_some(0.0)).collect();
    }
    // The optimal density of levels is proportional to the cube root of the values' density.
    let bin_width = |index: usize| {
        centroid(&bins[(index + 1).min(bins.len() - 1)]) - centroid(&bins[index.max(1) - 1])
    };
    let accumulate = |total: &mut f64, index: usize| {
        *total += (bins[index].0 * bin_width(index) * bin_width(index)).cbrt();
        Some(*total)
    };
    let cumulative: Vec<_> = (0..bins.len()).scan(0.0, accumulate).collect();
    let start = |level: usize| {
        let quantile = cumulative[bins.len() - 1] * (level as f64 + 0.5) / count as f64;
        centroid(&bins[cumulative.partition_point(|&total| total < quantile)])
    };
    let mut levels: Vec<_> = (0..count).map(start).collect();
    levels.dedup();
    for _ in 0..LLOYD_ITERATIONS {
        let (mut clusters, mut cluster) = (vec![(0.0, 0.0); levels.len()], 0);
        for bin in bins {
            while levels
                .get(cluster + 1)
                .is_some_and(|&next| levels[cluster].midpoint(next) < centroid(bin))
            {
                cluster += 1;
            }
            clusters[cluster] = (clusters[cluster].0 + bin.0, clusters[cluster].1 + bin.1);
        }
        for (level, cluster) in
            levels.iter_mut().zip(&clusters).filter(|(_, cluster)| cluster.0 > 0.0)
        {
            *level = centroid(cluster);
        }
    }
    levels.into_iter().map(|level| level as f32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const AXES: [AxisRole; 2] = [AxisRole::Input, AxisRole::Output];

    fn compute_error(values: &[f32], quantized: &QuantizedWeight) -> f64 {
        super::super::compute_relative_error(values, &quantized.dequantize())
    }

    /// The bounds are a little above the errors of the best scalar quantizers of a normal
    /// distribution: 0.097 with 16 levels, and `1.65 / levels` with many.
    #[test]
    fn normal_values_are_quantized_near_the_optimum() {
        let (mut rng, shape) = (fastrand::Rng::with_seed(1), [640, 96]);
        let normal =
            |index: usize| ((0..12).map(|_| rng.f32()).sum::<f32>() - 6.0) * (index % 96) as f32;
        let values: Vec<_> = (0..640 * 96).map(normal).collect();
        let per_channel = || ScaleLayout::per_channel(&shape, &AXES).unwrap();
        assert!(
            compute_error(&values, &QuantizedWeight::quantize_int8(&values, per_channel())) < 0.008
        );
        let blocks = ScaleLayout::per_block(&shape, &AXES).unwrap();
        assert_eq!(
            (&blocks.shape[..], &blocks.scale_shape[..]),
            (&[20, 32, 96][..], &[20, 1, 96][..])
        );
        assert!(compute_error(&values, &QuantizedWeight::quantize_int4(&values, blocks)) < 0.085);
        for bits in 4..=8 {
            let error = compute_error(
                &values,
                &QuantizedWeight::quantize_palette(&values, per_channel(), bits),
            );
            assert!(error < 1.7 / f64::from(1 << bits), "{bits} bits: {error}");
        }
    }

    #[test]
    fn zeros_and_extreme_magnitudes_stay_finite() {
        for magnitude in [0.0, 1e-44, 1e-30, 1.0, 3e37] {
            let values: Vec<_> =
                (0..64 * 32).map(|index| magnitude * (index % 7 - 3) as f32).collect();
            let layout = || ScaleLayout::per_channel(&[64, 32], &AXES).unwrap();
            let palette = QuantizedWeight::quantize_palette(&values, layout(), 5);
            for quantized in [
                QuantizedWeight::quantize_int8(&values, layout()),
                QuantizedWeight::quantize_int4(&values, layout()),
                palette,
            ] {
                let limit = if magnitude == 1e-44 { 1.0 } else { 0.1 };
                assert!(compute_error(&values, &quantized) <= limit, "{magnitude}");
            }
        }
    }
}
