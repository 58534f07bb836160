//! `Resize` and `Upsample`, as separable interpolation along one axis at a time.

mod axis;

use pulsenn_graph::{Builder, CompactSort, DType, Dim, Error, Result, Value, ensure};

use self::axis::{AxisResize, CoordinateMode, Filter, build_axis_constant, to_rational_scale};
use super::arithmetic::{select_or_fill, with_compute_dtype};
use super::{Operator, single_output};
use crate::import::{NodeContext, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    single_output(
        "Resize",
        4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value keep_aspect_ratio_policy mode nearest_mode",
        convert_resize,
    ),
    single_output("Upsample", 2, "mode scales", convert_resize),
];

fn convert_resize(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    let is_legacy = node.opset() < 11;
    let axes = node
        .axes_attr_or_input(builder, 4, shape.len())?
        .unwrap_or_else(|| (0..shape.len()).collect());
    let rounding: fn(f64) -> f64 = node.enum_attr(
        "nearest_mode",
        &[
            ("round_prefer_floor", (|x| (x - 0.5).ceil()) as fn(f64) -> f64),
            ("round_prefer_ceil", |x| (x + 0.5).floor()),
            ("floor", f64::floor),
            ("ceil", f64::ceil),
        ],
    )?;
    let filter = node.enum_attr(
        "mode",
        &[
            ("nearest", Filter::Nearest(rounding)),
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
            ("cubic", Filter::Cubic(node.float_attr_or("cubic_coeff_a", -0.75)?)),
        ],
    )?;
    let coordinate_mode = node.enum_attr(
        "coordinate_transformation_mode",
        &[
            (
                "half_pixel",
                if is_legacy { CoordinateMode::Asymmetric } else { CoordinateMode::HalfPixel },
            ),
            ("half_pixel_symmetric", CoordinateMode::HalfPixelSymmetric),
            ("pytorch_half_pixel", CoordinateMode::PytorchHalfPixel),
            ("tf_half_pixel_for_nn", CoordinateMode::TensorFlowHalfPixel),
            ("align_corners", CoordinateMode::AlignCorners),
            ("asymmetric", CoordinateMode::Asymmetric),
            ("tf_crop_and_resize", CoordinateMode::Crop),
        ],
    )?;
    let rois = match coordinate_mode {
        CoordinateMode::Crop => node.constant_input(builder, 1)?.to_f64s(),
        _ => [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat(),
    };
    ensure!(rois.len() == 2 * axes.len(), "expected {} bounds, got {rois:?}", 2 * axes.len());
    let input_lens: Vec<_> = axes.iter().map(|&axis| shape[axis].clone()).collect();
    let mut axis_resizes = Vec::new();
    for (index, (output_len, scale)) in
        read_output_sizes(builder, node, &input_lens)?.into_iter().enumerate()
    {
        let filter = match filter {
            Filter::Nearest(_) if is_legacy => {
                Filter::Nearest(if scale < 1.0 { f64::ceil } else { f64::floor })
            }
            _ => filter,
        };
        axis_resizes.push(AxisResize {
            axis: axes[index],
            input_len: input_lens[index].clone(),
            output_len,
            scale,
            roi: [rois[index], rois[index + axes.len()]],
            filter,
            coordinate_mode,
            antialias: node.bool_attr_or("antialias", false)?,
            exclude_outside: node.bool_attr_or("exclude_outside", false)?,
        });
    }
    axis_resizes.retain(|resize| resize.scale != 1.0 || resize.roi != [0.0, 1.0]);
    // Resizing an inner axis copies single elements, so it runs while the tensor is smallest.
    axis_resizes.compact_sort_by_key(|resize| {
        if resize.scale < 1.0 { resize.axis } else { usize::MAX - resize.axis }
    });
    let resize_all_axes = |builder: &mut Builder, x: Value| {
        let mut x = axis_resizes.iter().try_fold(x, |x, resize| resize.resize_axis(builder, x))?;
        for resize in axis_resizes.iter().filter(|_| coordinate_mode == CoordinateMode::Crop) {
            let last = require_size(&resize.input_len)? as f64 - 1.0;
            let is_inside = (0..require_size(&resize.output_len)?)
                .map(|index| f64::from((0.0..=last).contains(&resize.map_coordinate(index))));
            let is_inside =
                build_axis_constant(builder, x, resize.axis, DType::Bool, is_inside.collect());
            x = select_or_fill(
                builder,
                is_inside,
                x,
                node.float_attr_or("extrapolation_value", 0.0)?,
            )?;
        }
        Ok(x)
    };
    if matches!(filter, Filter::Nearest(_)) {
        return resize_all_axes(builder, x);
    }
    if !builder.ty(x).dtype.is_float() {
        return Err(Error::unsupported(format!(
            "interpolating {} is not implemented",
            builder.ty(x)
        )));
    }
    with_compute_dtype(builder, x, resize_all_axes)
}

/// Returns the output length and the scale for each of `input_lens`.
fn read_output_sizes(
    builder: &Builder,
    node: &NodeContext<'_>,
    input_lens: &[Dim],
) -> Result<Vec<(Dim, f64)>> {
    let is_given = |index: usize| {
        Ok::<_, Error>(
            node.optional_input(index)?.is_some_and(|x| !builder.ty(x).element_count().is(0)),
        )
    };
    let axis_count = input_lens.len();
    if node.opset() < 11 || is_given(2)? {
        let scales = match node.floats_attr("scales")? {
            Some(scales) => scales.iter().map(|&scale| scale.into()).collect(),
            None => node.constant_input(builder, if node.opset() < 11 { 1 } else { 2 })?.to_f64s(),
        };
        let is_valid = scales.len() == axis_count && scales.iter().all(|&scale| scale > 0.0);
        ensure!(is_valid, "expected {axis_count} positive scales, got {scales:?}");
        let apply_scale = |(len, scale): (&Dim, f64)| match (len.known(), to_rational_scale(scale))
        {
            (None, Some((up, down))) => Ok(((len * up).div_floor(down), scale)),
            _ => Ok((Dim::from((require_size(len)? as f32 * scale as f32) as i64), scale)),
        };
        return input_lens.iter().zip(scales).map(apply_scale).collect();
    }
    let sizes = node.dims_input(builder, 3)?;
    ensure!(sizes.len() == axis_count, "expected {axis_count} sizes, got {sizes:?}");
    let compute_scale = |(output_len, input_len): (&Dim, &Dim)| match output_len
        .div_exact(input_len)
        .and_then(|ratio| ratio.known())
    {
        _ if output_len == input_len => Ok(1.0),
        Some(ratio) => Ok(ratio as f64),
        None => Ok(require_size(output_len)? as f64 / require_size(input_len)? as f64),
    };
    let scales = sizes.iter().zip(input_lens).map(compute_scale).collect::<Result<Vec<_>>>()?;
    let indices = 0..axis_count;
    let compare_scales = |lhs: &usize, rhs: &usize| scales[*lhs].total_cmp(&scales[*rhs]);
    let policies = [
        ("stretch", None),
        ("not_larger", indices.clone().min_by(compare_scales)),
        ("not_smaller", indices.max_by(compare_scales)),
    ];
    let Some(index) = node.enum_attr("keep_aspect_ratio_policy", &policies)? else {
        return Ok(sizes.into_iter().zip(scales).collect());
    };
    // The scale is the ratio `up / down`. Integer arithmetic rounds an exact half up.
    let up = require_size(&sizes[index])? as u64;
    let down = require_size(&input_lens[index])? as u64;
    ensure!(down > 0, "cannot keep the aspect ratio of an empty axis");
    let scale_len = |len: &Dim| {
        let rounded = (2 * require_size(len)? as u64 * up + down) / (2 * down);
        Ok(((rounded as i64).into(), scales[index]))
    };
    input_lens.iter().map(scale_len).collect()
}
