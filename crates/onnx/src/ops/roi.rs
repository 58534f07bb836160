//! Pooling over regions of interest (ROIs).

use pulsenn_graph::op::Binary::{Add, And, Div, LessOrEqual, Max, Min, Mul, Sub};
use pulsenn_graph::op::{GridPadding, Interpolation, Reduction, Unary};
use pulsenn_graph::{Builder, Dim, Op, Result, Value, ensure};

use super::arithmetic::{apply_scalar_ops, fold_binary, select_or_fill, with_compute_dtype};
use super::indexing::read_indices;
use super::sampling::{build_grid_sample, build_linear_ramp};
use super::{Operator, single_output};
use crate::import::{NodeContext, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    single_output(
        "RoiAlign",
        3,
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        convert_roi_align,
    ),
    single_output("MaxRoiPool", 2, "pooled_shape spatial_scale", convert_max_roi_pool),
];

fn convert_roi_align(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, [_, channels, ..]) = node.input_with_rank::<4>(builder, 0)?;
    let (rois, [roi_count, _]) = node.input_with_rank(builder, 1)?;
    let modes = [("half_pixel", true), ("output_half_pixel", false)];
    let has_mode = node.string_attr("coordinate_transformation_mode")?.is_some();
    let roi_align = RoiAlign {
        output_size: [
            node.positive_attr("output_height")?.unwrap_or(1),
            node.positive_attr("output_width")?.unwrap_or(1),
        ],
        scale: node.float_attr_or("spatial_scale", 1.0)?,
        is_half_pixel: node.enum_attr("coordinate_transformation_mode", &modes)?
            && (has_mode || node.opset() >= 16),
        reduction: node.enum_attr("mode", &[("avg", Reduction::Mean), ("max", Reduction::Max)])?,
    };
    let batch_indices = read_indices(builder, node, 2)?;
    let sampling_ratio = require_size(&node.int_attr("sampling_ratio")?.unwrap_or(0).into())?;
    let [height, width] = roi_align.output_size.map(Dim::from);
    let shape_per_roi = [1.into(), channels, height, width];
    if roi_count.is(0) {
        return builder.full(
            builder.ty(x).dtype,
            &[&[roi_count], &shape_per_roi[1..]].concat(),
            0.0,
        );
    }
    with_compute_dtype(builder, x, |builder, x| {
        let rois = builder.cast(rois, builder.ty(x).dtype)?;
        if sampling_ratio > 0 {
            return roi_align.pool_rois(builder, [x, rois, batch_indices], [sampling_ratio; 2]);
        }
        let all_corners = node.constant_input(builder, 1)?.to_f64s();
        let mut results = Vec::new();
        for (roi_index, corners) in all_corners.as_chunks().0.iter().enumerate() {
            let sample_counts = roi_align.count_adaptive_samples(corners);
            if sample_counts.contains(&0) {
                results.push(builder.full(builder.ty(x).dtype, &shape_per_roi, 0.0)?);
                continue;
            }
            let roi = builder.slice(rois, 0, roi_index, 1)?;
            let batch_index = builder.slice(batch_indices, 0, roi_index, 1)?;
            results.push(roi_align.pool_rois(builder, [x, roi, batch_index], sample_counts)?);
        }
        builder.concat(&results, 0)
    })
}

/// The attributes of a `RoiAlign` node.
struct RoiAlign {
    output_size: [usize; 2],
    scale: f64,
    is_half_pixel: bool,
    reduction: Reduction,
}

impl RoiAlign {
    /// The samples in each bin along the height and the width if `sampling_ratio` is 0, for the ROI
    /// with `corners` `[x1, y1, x2, y2]`. An empty or inverted ROI has none, and pools to 0.
    fn count_adaptive_samples(&self, corners: &[f64; 4]) -> [usize; 2] {
        let (offset, min_extent) = if self.is_half_pixel { (0.5, 0.0) } else { (0.0, 1.0) };
        // The ceiling depends on the rounding, so the arithmetic is in the operator's `f32`.
        let corners = corners.map(|corner| corner as f32 * self.scale as f32 - offset);
        [0, 1].map(|axis| {
            let extent = (corners[3 - axis] - corners[1 - axis]).max(min_extent);
            (extent / self.output_size[axis] as f32).ceil() as usize
        })
    }

    /// Pools each of `rois` from the image at its batch index, with `sample_counts` samples in each
    /// bin along the height and the width.
    fn pool_rois(
        &self,
        builder: &mut Builder,
        [x, rois, batch_indices]: [Value; 3],
        sample_counts: [usize; 2],
    ) -> Result<Value> {
        let dtype = builder.ty(x).dtype;
        let images = builder.add(Op::Gather { axis: 0 }, &[x, batch_indices])?;
        let corners = apply_scalar_ops(
            builder,
            rois,
            &[(Mul, self.scale), (Sub, if self.is_half_pixel { 0.5 } else { 0.0 })],
        )?;
        let corners = builder.reshape_axes(corners, 2..2, [1, 1])?;
        let (mut coordinates, mut in_range_masks) = (Vec::new(), Vec::new());
        for (axis, &samples_per_bin) in sample_counts.iter().enumerate() {
            let start = builder.index(corners, 1, 1 - axis)?;
            let end = builder.index(corners, 1, 3 - axis)?;
            let mut extent = builder.binary(Sub, end, start)?;
            if !self.is_half_pixel {
                extent = builder.binary_scalar(Max, extent, 1.0)?;
            }
            let count = self.output_size[axis].saturating_mul(samples_per_bin);
            let len = require_size(&builder.shape(x)[axis + 2])? as f64;
            let step = builder.binary_scalar(Div, extent, count as f64)?;
            let centers = build_linear_ramp(builder, dtype, count, 1 - axis, [0.5, 1.0])?;
            let offsets = builder.binary(Mul, step, centers)?;
            let coordinate = builder.binary(Add, start, offsets)?;
            in_range_masks.push(build_range_check(builder, coordinate, -1.0, len)?);
            coordinates.push(apply_scalar_ops(
                builder,
                coordinate,
                &[(Max, 0.0), (Min, len - 1.0)],
            )?);
        }
        // ONNX takes the maximum over the weighted corners, not over the interpolated samples.
        let values = match self.reduction {
            Reduction::Max => build_max_weighted_corner(builder, images, &coordinates)?,
            _ => build_grid_sample(
                builder,
                images,
                &coordinates,
                Interpolation::Linear,
                GridPadding::Border,
            )?,
        };
        let is_in_range = fold_binary(builder, And, &in_range_masks)?;
        let is_in_range = builder.unsqueeze(is_in_range, 1)?;
        let values = select_or_fill(builder, is_in_range, values, 0.0)?;
        let bins = builder.reshape_axes(
            values,
            2..4,
            [self.output_size[0], sample_counts[0], self.output_size[1], sample_counts[1]],
        )?;
        let pooled = builder.reduce(self.reduction, bins, &[3, 5])?;
        builder.reshape_axes(pooled, 2..6, self.output_size)
    }
}

/// Whether `coordinate` is in `min..=max`.
fn build_range_check(
    builder: &mut Builder,
    coordinate: Value,
    min: f64,
    max: f64,
) -> Result<Value> {
    let min = builder.scalar(builder.ty(coordinate).dtype, min);
    let is_at_least_min = builder.binary(LessOrEqual, min, coordinate)?;
    let is_at_most_max = builder.binary_scalar(LessOrEqual, coordinate, max)?;
    builder.binary(And, is_at_least_min, is_at_most_max)
}

/// The maximum of the four weighted corner values of each bilinear sample.
fn build_max_weighted_corner(
    builder: &mut Builder,
    x: Value,
    coordinates: &[Value],
) -> Result<Value> {
    let mut terms = Vec::new();
    for corner in [[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]] {
        let (mut corner_coordinates, mut factors) = (Vec::new(), Vec::new());
        for (&coordinate, offset) in coordinates.iter().zip(corner) {
            let floor = builder.unary(Unary::Floor, coordinate)?;
            let fraction = builder.binary(Sub, coordinate, floor)?;
            let weight = apply_scalar_ops(
                builder,
                fraction,
                &[(Mul, 2.0 * offset - 1.0), (Add, 1.0 - offset)],
            )?;
            corner_coordinates.push(builder.binary_scalar(Add, floor, offset)?);
            factors.push(builder.unsqueeze(weight, 1)?);
        }
        factors.push(build_grid_sample(
            builder,
            x,
            &corner_coordinates,
            Interpolation::Nearest,
            GridPadding::Border,
        )?);
        terms.push(fold_binary(builder, Mul, &factors)?);
    }
    fold_binary(builder, Max, &terms)
}

fn convert_max_roi_pool(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    /// Limits the graph size: each bin row and bin column of each ROI is a node.
    const MAX_BINS: usize = 1 << 20;
    let (x, _) = node.input_with_rank::<4>(builder, 0)?;
    let (rois, [roi_count, roi_len]) = node.input_with_rank(builder, 1)?;
    ensure!(roi_len.is(5), "expected ROIs of 5 elements, got {}", builder.ty(rois));
    node.required_attr("pooled_shape", NodeContext::ints_attr)?;
    let pooled_shape = node.positive_list_attr("pooled_shape", 2)?;
    let scale = node.float_attr_or("spatial_scale", 1.0)? as f32;
    let bin_count = require_size(&roi_count)?.saturating_mul(pooled_shape[0] + pooled_shape[1]);
    ensure!(bin_count <= MAX_BINS, "the bins exceed the limit of {MAX_BINS} rows and columns");
    let output_type =
        builder.ty(x).with_axis(0, 0).with_axis(2, pooled_shape[0]).with_axis(3, pooled_shape[1]);
    let mut results = vec![builder.full(output_type.dtype, &output_type.shape, 0.0)?];
    for roi in node.constant_input(builder, 1)?.to_f64s().as_chunks::<5>().0 {
        let mut pooled = builder.slice(x, 0, roi[0] as i64, 1)?;
        for axis in [2, 3] {
            let [first, last] = [4, 6].map(|index| (roi[index - axis] as f32 * scale).round());
            let bin_size = (last - first + 1.0).max(1.0) / pooled_shape[axis - 2] as f32;
            let len = require_size(&builder.shape(x)[axis])?;
            let bin_type = builder.ty(pooled).with_axis(axis, 1);
            let mut bins = Vec::new();
            for bin in 0..pooled_shape[axis - 2] {
                let edges = [(bin as f32 * bin_size).floor(), ((bin + 1) as f32 * bin_size).ceil()];
                let [start, end] = edges.map(|edge| ((edge + first) as usize).min(len));
                let elements = builder.slice(pooled, axis, start, end.saturating_sub(start))?;
                bins.push(match start < end {
                    true => builder.reduce(Reduction::Max, elements, &[axis])?,
                    false => builder.full(bin_type.dtype, &bin_type.shape, 0.0)?,
                });
            }
            pooled = builder.concat(&bins, axis)?;
        }
        results.push(pooled);
    }
    builder.concat(&results, 0)
}
