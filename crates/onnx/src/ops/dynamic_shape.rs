//! Operators whose output shape depends on their input data. Each has a [`DynamicShapeOp`] that
//! runs between two stages, or during the import if its operands are constant.

use std::cmp::Ordering;

use pulsenn_graph::{
    Builder, CompactSort, DType, Dim, Op, Relation, Result, Tensor, Type, Value, ensure,
    row_major_strides,
};

use super::{Operator, multi_output, single_output};
use crate::import::NodeContext;
use crate::{DynamicShapeOp, DynamicShapeOutput};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("NonZero", 1, "", |builder, node| build_non_zero(builder, node, node.input(0)?)),
    single_output("Compress", 2, "axis", |builder, node| {
        let ((x, axis), condition) = (read_input_and_axis(builder, node)?, node.input(1)?);
        let condition = builder.reshape(condition, [builder.ty(condition).element_count()])?;
        let indices = build_non_zero(builder, node, condition)?;
        let indices = builder.squeeze(indices, 0)?;
        builder.add(Op::Gather { axis }, &[x, indices])
    }),
    multi_output("Unique", 1, "axis sorted", convert_unique),
    single_output("NonMaxSuppression", 5, "center_point_box", convert_non_max_suppression),
];

fn to_index_tensor(indices: Vec<usize>) -> Tensor {
    Tensor::from_elements(&[indices.len()], indices.into_iter().map(|index| index as i64))
}

/// Returns input 0 and the attribute `axis`, or the flattened input and 0 without that attribute.
fn read_input_and_axis(builder: &mut Builder, node: &NodeContext<'_>) -> Result<(Value, usize)> {
    let x = node.input(0)?;
    match node.int_attr("axis")? {
        Some(_) => Ok((x, node.axis_attr(0, builder.ty(x).rank())?)),
        None => Ok((builder.reshape(x, [builder.ty(x).element_count()])?, 0)),
    }
}

fn build_non_zero(builder: &mut Builder, node: &NodeContext<'_>, x: Value) -> Result<Value> {
    let op = DynamicShapeOp { name: "NonZero", function: find_non_zero };
    let rank = builder.ty(x).rank();
    let infer_types = |count: &Dim| vec![Type::new(DType::I64, [&rank.into(), count])];
    Ok(node.context.apply_dynamic_op(builder, op, &[x], infer_types)?.values[0])
}

fn find_non_zero(operands: &[Tensor]) -> Result<DynamicShapeOutput> {
    let (shape, values) = (operands[0].shape(), operands[0].to_f64s());
    let offsets: Vec<_> = (0..values.len()).filter(|&index| values[index] != 0.0).collect();
    let axes = row_major_strides(shape).into_iter().zip(shape);
    let indices = axes
        .flat_map(|(stride, len)| offsets.iter().map(move |index| (index / stride % len) as i64));
    Ok((offsets.len(), vec![Tensor::from_elements(&[shape.len(), offsets.len()], indices)]))
}

fn convert_unique(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let (x, axis) = read_input_and_axis(builder, node)?;
    let (rows, len) = (builder.move_axis(x, axis, 0)?, builder.shape(x)[axis].clone());
    let sorted = builder.constant(Tensor::scalar(i64::from(node.bool_attr_or("sorted", true)?)));
    let infer_types =
        |count: &Dim| [count, &len, count].map(|dim| Type::new(DType::I64, [dim])).to_vec();
    let op = DynamicShapeOp { name: "Unique", function: find_unique };
    let mut results =
        node.context.apply_dynamic_op(builder, op, &[rows, sorted], infer_types)?.values;
    results.insert(0, builder.add(Op::Gather { axis }, &[x, results[0]])?);
    Ok(results)
}

/// Groups the equal rows of `operands[0]`, in sorted order unless `operands[1]` is 0. Returns the
/// first row index of each group, the group index of each row, and the size of each group.
fn find_unique(operands: &[Tensor]) -> Result<DynamicShapeOutput> {
    let rows = &operands[0];
    // The integer key separates integers that round to the same `f64`. NaNs sort last.
    let keys: Vec<_> = rows.to_f64s().into_iter().zip(rows.to_i64s()).collect();
    let compare_elements = |lhs: &(f64, i64), rhs: &(f64, i64)| {
        lhs.partial_cmp(rhs).unwrap_or(lhs.0.is_nan().cmp(&rhs.0.is_nan()))
    };
    let (row_count, row_len) = (rows.shape()[0], rows.shape()[1..].iter().product::<usize>());
    let compare_rows = |lhs: &usize, rhs: &usize| {
        let mut orderings = (0..row_len).map(|index| {
            compare_elements(&keys[lhs * row_len + index], &keys[rhs * row_len + index])
        });
        orderings.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut order = Vec::from_iter(0..row_count);
    order.compact_sort_by(compare_rows);
    let mut groups: Vec<_> = order.chunk_by(|lhs, rhs| compare_rows(lhs, rhs).is_eq()).collect();
    if operands[1].to_i64s() == [0] {
        groups.compact_sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; row_count];
    for (index, group) in groups.iter().enumerate() {
        group.iter().for_each(|&row| inverse[row] = index);
    }
    let (first_rows, counts) = groups.iter().map(|group| (group[0], group.len())).unzip();
    Ok((groups.len(), [first_rows, inverse, counts].map(to_index_tensor).to_vec()))
}

/// Intersection over union of two boxes, each given as `[min, max]` along both axes.
fn compute_iou(first: &[[f32; 2]; 2], second: &[[f32; 2]; 2]) -> f32 {
    let compute_area = |bounds: &[[f32; 2]; 2]| {
        bounds.iter().map(|[min, max]| (max - min).max(0.0)).product::<f32>()
    };
    let intersection =
        compute_area(&[0, 1].map(|axis| {
            [first[axis][0].max(second[axis][0]), first[axis][1].min(second[axis][1])]
        }));
    if intersection > 0.0 {
        intersection / (compute_area(first) + compute_area(second) - intersection)
    } else {
        0.0
    }
}

fn convert_non_max_suppression(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (boxes, [batch_size, box_count, coordinate_count]) = node.input_with_rank(builder, 0)?;
    let (scores, [score_batch_size, _, score_count]) = node.input_with_rank(builder, 1)?;
    for difference in [batch_size - score_batch_size, box_count - score_count, coordinate_count - 4]
    {
        let may_match = difference.known().is_none_or(|difference| difference == 0);
        ensure!(
            may_match,
            "scores of {} do not match boxes of {}",
            builder.ty(scores),
            builder.ty(boxes)
        );
        builder.assume(difference, Relation::Zero)?;
    }
    let mut operands = vec![builder.cast(boxes, DType::F32)?, builder.cast(scores, DType::F32)?];
    for (index, default) in [(2, 0.0), (3, 0.0), (4, f64::NEG_INFINITY)] {
        operands.push(
            node.optional_input(index)?.unwrap_or_else(|| builder.scalar(DType::F32, default)),
        );
    }
    operands
        .push(builder.scalar(DType::Bool, node.bool_attr_or("center_point_box", false)?.into()));
    let op = DynamicShapeOp { name: "NonMaxSuppression", function: suppress_overlapping_boxes };
    let infer_types = |count: &Dim| vec![Type::new(DType::I64, [count, &3.into()])];
    Ok(node.context.apply_dynamic_op(builder, op, &operands, infer_types)?.values[0])
}

/// Greedy NMS. `operands` are the boxes, the scores, `max_output_boxes_per_class`, `iou_threshold`,
/// `score_threshold` and `center_point_box`.
fn suppress_overlapping_boxes(operands: &[Tensor]) -> Result<DynamicShapeOutput> {
    let parameters: Vec<_> = operands[2..].iter().flat_map(Tensor::to_f64s).collect();
    ensure!(
        operands[2..].iter().all(|x| x.len() == 1),
        "max_output_boxes_per_class and the thresholds must be scalars"
    );
    let max_per_class = parameters[0] as usize;
    let iou_threshold = parameters[1];
    let score_threshold = parameters[2];
    let to_bounds = |corners: &[f32; 4]| {
        [0, 1].map(|axis| match (corners[axis], corners[axis + 2]) {
            (center, extent) if parameters[3] != 0.0 => {
                [center - extent / 2.0, center + extent / 2.0]
            }
            (lhs, rhs) => [lhs.min(rhs), lhs.max(rhs)],
        })
    };
    let [boxes, scores] = [0, 1].map(|index| operands[index].as_slice::<f32>().unwrap_or_default());
    let boxes: Vec<_> = boxes.as_chunks().0.iter().map(to_bounds).collect();
    let (class_count, box_count) = (operands[1].shape()[1], operands[1].shape()[2]);
    let mut selected_indices = Vec::new();
    for (row, scores) in scores.chunks(box_count.max(1)).enumerate() {
        let boxes = &boxes[row / class_count * box_count..];
        let mut candidates: Vec<_> =
            (0..box_count).filter(|&index| f64::from(scores[index]) > score_threshold).collect();
        candidates.compact_sort_by(|&lhs, &rhs| scores[rhs].total_cmp(&scores[lhs]));
        let mut selected_boxes: Vec<usize> = Vec::new();
        for index in candidates {
            if selected_boxes.len() < max_per_class
                && selected_boxes.iter().all(|&other| {
                    f64::from(compute_iou(&boxes[index], &boxes[other])) <= iou_threshold
                })
            {
                selected_boxes.push(index);
            }
        }
        selected_indices.extend(
            selected_boxes
                .into_iter()
                .flat_map(|index| [row / class_count, row % class_count, index]),
        );
    }
    let row_count = selected_indices.len() / 3;
    Ok((row_count, vec![to_index_tensor(selected_indices).reshaped(&[row_count, 3])]))
}
