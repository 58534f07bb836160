//! Operators that slice, split or pad axes.

use pulsenn_graph::op::{Binary, PadMode};
use pulsenn_graph::{Builder, DType, Dim, Error, Op, Relation, Result, Sign, Value, ensure};

use super::arithmetic::select_or_fill;
use super::generator::{build_diagonal_offsets, build_iota, clamp_to_non_negative};
use super::{Operator, multi_output, single_output};
use crate::import::stage::is_data_dependent;
use crate::import::{NodeContext, require_known};

/// A slice bound of at least this magnitude means "to the end". Exporters write the maximum 32-bit
/// or 64-bit integer, or 10^9.
const UNBOUNDED: i64 = 999_999_999;

pub(super) const OPERATORS: &[Operator] = &[
    single_output("Slice", 5, "starts ends axes", convert_slice),
    multi_output("Split", 2, "axis split num_outputs", convert_split),
    single_output("Pad", 4, "mode pads value", convert_pad),
    single_output("CenterCropPad", 2, "axes", convert_center_crop_pad),
    single_output("Trilu", 2, "upper", convert_trilu),
];

fn convert_slice(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let mut x = node.input(0)?;
    let axes = node.axes_attr_or_input(builder, 3, builder.ty(x).rank())?;
    let steps = node.dims_attr_or_input(builder, "steps", 4)?;
    if steps.iter().flatten().all(|step| step.is(1))
        && let &[axis] = axes.as_deref().unwrap_or(&[0])
        && let Some(frame) = gather_frame_at_counter(builder, node, x, axis)?
    {
        return Ok(frame);
    }
    let (Some(starts), Some(ends)) = (
        node.dims_attr_or_input(builder, "starts", 1)?,
        node.dims_attr_or_input(builder, "ends", 2)?,
    ) else {
        return Err(Error::invalid("starts and ends are required"));
    };
    let axes = axes.unwrap_or_else(|| (0..starts.len().min(builder.ty(x).rank())).collect());
    let steps = steps.unwrap_or_else(|| vec![1.into(); starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} differ in length"
    );
    for (index, axis) in axes.into_iter().enumerate() {
        let size = builder.shape(x)[axis].clone();
        let step = require_known(&steps[index])?.max(-i64::MAX);
        ensure!(step != 0, "a step must not be 0");
        let (min_end, max_bound) = if step > 0 { (0, size.clone()) } else { (-1, &size - 1) };
        let start = normalize_bound(builder, &starts[index], &size, 0, &max_bound)?;
        // Exporters write these ends for "unbounded" in either direction, as ONNX Runtime reads them.
        let is_unbounded = [i32::MAX.into(), i64::MAX].iter().any(|&end| ends[index].is(end));
        let end = match step < 0 && is_unbounded {
            true => min_end.into(),
            false => normalize_bound(builder, &ends[index], &size, min_end, &max_bound)?,
        };
        if step < 0 && start.known().is_none() {
            // An empty slice records no guards, and a clamped start would make it non-empty.
            builder.assume(start.clone(), Relation::NonNegative)?;
        }
        let len = clamp_to_non_negative(builder, (end - &start).div_ceil(step))?;
        x = builder.add(Op::Slice { axis, start, len, step }, &[x])?;
    }
    Ok(x)
}

/// Counts a negative slice bound `index` from the end of an axis of `size`, and clamps it to
/// `min..=max`.
///
/// A symbolic bound is clamped only if it is out of range for all sizes, is so periodically, or
/// depends on data. Otherwise the guards of the slice require it to be in range.
fn normalize_bound(
    builder: &mut Builder,
    index: &Dim,
    size: &Dim,
    min: i64,
    max: &Dim,
) -> Result<Dim> {
    match (index.known(), size.known()) {
        (Some(UNBOUNDED..), None) => return Ok(max.clone()),
        (Some(index), None) if index <= -UNBOUNDED => return Ok(min.into()),
        _ => {}
    }
    let is_negative = builder.is_negative(index)?;
    if is_negative.is_none() {
        builder.assume(index.clone(), Relation::NonNegative)?;
    }
    let mut index = if is_negative == Some(true) { index + size } else { index.clone() };
    let needs_clamp = |margin: Dim| match margin.sign() {
        Sign::Negative => true,
        Sign::NonNegative => false,
        _ if is_data_dependent(&margin) => true,
        Sign::Unknown => margin.symbols().len() == 1,
        _ => false,
    };
    if is_negative == Some(true) && needs_clamp(&index - min) {
        index = index.max_with(min);
    }
    Ok(if needs_clamp(max - &index) { index.min_with(max) } else { index })
}

/// If the slice has a fixed length and advances with a loop counter, returns it as a `Gather`,
/// which the loop turns into a scanned input.
fn gather_frame_at_counter(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    x: Value,
    axis: usize,
) -> Result<Option<Value>> {
    let (Some(counter), Some(start), Some(end)) =
        (&node.context.loop_counter, node.optional_input(1)?, node.optional_input(2)?)
    else {
        return Ok(None);
    };
    let (Some(starts), Some(ends)) =
        (counter.match_affine(builder, start), counter.match_affine(builder, end))
    else {
        return Ok(None);
    };
    let (&[first @ 0..=i64::MAX], &[last], Some(size)) =
        (&starts.offsets[..], &ends.offsets[..], builder.shape(x).get(axis))
    else {
        return Ok(None);
    };
    let hop = starts.stride;
    if hop < 1 || hop != ends.stride || last <= first {
        return Ok(None);
    }
    if !counter.trip_count.is(0) {
        builder.assume(size - (&counter.trip_count - 1) * hop - last, Relation::NonNegative)?;
    }
    let start = builder.cast(start, DType::I64)?;
    let offsets = build_iota(builder, last - first, 0)?;
    let indices = builder.binary(Binary::Add, offsets, start)?;
    builder.add(Op::Gather { axis }, &[x, indices]).map(Some)
}

/// Splits `axis` of `x` into consecutive parts of `sizes`, which must sum to its length.
pub(super) fn split_axis(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    sizes: &[Dim],
) -> Result<Vec<Value>> {
    let remainder = &builder.shape(x)[axis] - sizes.iter().sum::<Dim>();
    ensure!(
        remainder.known().is_none_or(|remainder| remainder == 0),
        "parts of {sizes:?} do not sum to axis {axis} of {}",
        builder.ty(x)
    );
    builder.assume(remainder, Relation::Zero)?;
    let mut start = Dim::from(0);
    let slice_part = |size: &Dim| {
        let part = builder.slice(x, axis, &start, size);
        start = &start + size;
        part
    };
    sizes.iter().map(slice_part).collect()
}

fn convert_split(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let (axis, output_count) = (node.axis_attr(0, shape.len())?, node.definition.outputs.len());
    let sizes = node.dims_attr_or_input(builder, "split", 1)?.unwrap_or_else(|| {
        let size = shape[axis].div_ceil(output_count);
        let get_end = |part: usize| (&size * part).min_with(&shape[axis]);
        (0..output_count).map(|part| get_end(part + 1) - get_end(part)).collect()
    });
    let part_count = node.positive_attr("num_outputs")?.unwrap_or(sizes.len());
    ensure!(part_count == output_count, "expected {part_count} outputs, got {output_count}");
    split_axis(builder, x, axis, &sizes)
}

fn convert_pad(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    let pads = node
        .dims_attr_or_input(builder, "pads", 1)?
        .ok_or_else(|| Error::invalid("pads is required"))?;
    let axes = node
        .axes_attr_or_input(builder, 3, shape.len())?
        .unwrap_or_else(|| (0..shape.len()).collect());
    ensure!(pads.len() == 2 * axes.len(), "expected {} pads, got {pads:?}", 2 * axes.len());
    let fill = node.optional_input(2)?.filter(|&fill| !builder.ty(fill).element_count().is(0));
    // A computed fill, or an integer that an `f64` cannot represent, is applied by a `Select`.
    let static_fill = match fill {
        Some(fill) => builder
            .as_scalar(fill)
            .filter(|static_fill| builder.ty(fill).dtype.is_float() || static_fill.abs() < 9e15),
        None => Some(node.float_attr_or("value", 0.0)?),
    };
    let constant = PadMode::Constant(static_fill.unwrap_or(0.0));
    let modes = [
        ("constant", constant),
        ("reflect", PadMode::Reflect),
        ("edge", PadMode::Edge),
        ("wrap", PadMode::Wrap),
    ];
    let mode = node.enum_attr("mode", &modes)?;
    let pad_axes = |builder: &mut Builder, x: Value| {
        axes.iter().enumerate().try_fold(x, |x, (index, &axis)| {
            pad_axis(builder, x, axis, [&pads[index], &pads[index + axes.len()]], mode)
        })
    };
    let result = pad_axes(builder, x)?;
    let Some(fill) = fill.filter(|_| static_fill.is_none() && mode == constant) else {
        return Ok(result);
    };
    let is_inside = builder.full(DType::Bool, &shape, 1.0)?;
    let (is_inside, fill) = (pad_axes(builder, is_inside)?, builder.reshape(fill, [0; 0])?);
    builder.select(is_inside, result, fill)
}

/// Pads `axis` by `amounts` before and after. A negative amount removes elements.
fn pad_axis(
    builder: &mut Builder,
    x: Value,
    axis: usize,
    amounts: [&Dim; 2],
    mode: PadMode,
) -> Result<Value> {
    let (mut added, mut removed) = (amounts.map(Dim::clone), [0, 0].map(Dim::from));
    for side in 0..2 {
        if amounts[side].sign() != Sign::NonNegative
            && builder.is_negative(&(amounts[side] - 1))? == Some(true)
        {
            (added[side], removed[side]) = (0.into(), -amounts[side]);
        }
    }
    let [before, after] = added;
    let remove_ends = |builder: &mut Builder, x: Value| {
        builder.slice(x, axis, &removed[0], &builder.shape(x)[axis] - &removed[0] - &removed[1])
    };
    if !matches!(mode, PadMode::Constant(_)) {
        let x = remove_ends(builder, x)?;
        return if before.is(0) && after.is(0) {
            Ok(x)
        } else {
            builder.pad(x, axis, before, after, mode)
        };
    }
    // Padding first keeps the result defined if more is removed than the input has.
    let x = builder.pad(x, axis, before, after, mode)?;
    remove_ends(builder, x)
}

fn convert_center_crop_pad(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (mut x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    let axes = node
        .axes_attr_or_input(builder, 2, shape.len())?
        .unwrap_or_else(|| (0..shape.len()).collect());
    let sizes = node.dims_input(builder, 1)?;
    ensure!(sizes.len() == axes.len(), "expected {} sizes, got {sizes:?}", axes.len());
    for (axis, size) in axes.into_iter().zip(sizes) {
        let padding = require_known(&(size - &shape[axis]))?;
        x = builder.pad(x, axis, padding / 2, padding - padding / 2, PadMode::Constant(0.0))?;
    }
    Ok(x)
}

fn convert_trilu(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 2)?;
    let offsets =
        build_diagonal_offsets(builder, &shape[shape.len() - 2], &shape[shape.len() - 1])?;
    let k = node.optional_input(1)?.unwrap_or_else(|| builder.scalar(DType::I64, 0.0));
    let (lhs, rhs) = if node.bool_attr_or("upper", true)? { (k, offsets) } else { (offsets, k) };
    let is_kept = builder.binary(Binary::LessOrEqual, lhs, rhs)?;
    select_or_fill(builder, is_kept, x, 0.0)
}
