//! Operators that copy elements without arithmetic.

use super::indexing::{compute_broadcast_offsets, compute_offsets};
use super::{arithmetic, get_constant};
use crate::op::{Binary, PadMode};
use crate::{Op, Result, Tensor, ensure, row_major_strides};

/// A tensor of `shape` with the elements of `x` at `offsets`.
pub(super) fn take_elements(
    x: &Tensor,
    shape: &[usize],
    offsets: impl IntoIterator<Item = usize>,
) -> Tensor {
    fn copy<const N: usize>(
        source: &[u8],
        target: &mut [u8],
        offsets: impl Iterator<Item = usize>,
    ) {
        let source = source.as_chunks::<N>().0;
        target
            .as_chunks_mut::<N>()
            .0
            .iter_mut()
            .zip(offsets)
            .for_each(|(element, offset)| *element = source[offset]);
    }
    let mut result = Tensor::zeros(x.dtype(), shape);
    let (source, target, offsets) = (x.bytes(), result.bytes_mut(), offsets.into_iter());
    match x.dtype().size() {
        1 => copy::<1>(source, target, offsets),
        2 => copy::<2>(source, target, offsets),
        4 => copy::<4>(source, target, offsets),
        _ => copy::<8>(source, target, offsets),
    }
    result
}

pub(super) fn copy_strided(op: &Op, x: &Tensor, shape: &[usize]) -> Tensor {
    let mut strides: Vec<_> =
        row_major_strides(x.shape()).into_iter().map(|stride| stride as i64).collect();
    let mut base = 0;
    match op {
        Op::Transpose(perm) => strides = perm.iter().map(|&axis| strides[axis]).collect(),
        Op::Slice { axis, start, step, .. } => {
            base = get_constant(start).saturating_mul(strides[*axis]);
            strides[*axis] = strides[*axis].saturating_mul(*step);
        }
        Op::Unfold { axis, step, .. } => {
            strides.insert(*axis, strides[*axis].saturating_mul(*step as i64))
        }
        _ => {
            let broadcast_axes = strides.iter_mut().zip(x.shape()).filter(|(_, len)| **len == 1);
            broadcast_axes.for_each(|(step, _)| *step = 0);
        }
    }
    let mut result = Tensor::zeros(x.dtype(), shape);
    let (Some((&len, outer_shape)), Some(&step), false) =
        (shape.split_last(), strides.last(), result.is_empty())
    else {
        return take_elements(x, shape, [0]);
    };
    let copy = match x.dtype().size() {
        1 => copy_rows::<1>,
        2 => copy_rows::<2>,
        4 => copy_rows::<4>,
        _ => copy_rows::<8>,
    };
    copy(x.bytes(), result.bytes_mut(), &compute_offsets(outer_shape, base, &strides), len, step);
    result
}

/// Fills `target` with a row of `len` elements, `step` apart, from each of `starts`.
fn copy_rows<const N: usize>(
    source: &[u8],
    target: &mut [u8],
    starts: &[usize],
    len: usize,
    step: i64,
) {
    /// Cache blocking for transposed weights: this many source rows are read at a time.
    const BLOCK_COLUMNS: usize = 64;
    let (source, target) = (source.as_chunks::<N>().0, target.as_chunks_mut::<N>().0);
    let width = if step == 1 { len } else { BLOCK_COLUMNS };
    for column in (0..len).step_by(width) {
        for (row, &start) in target.chunks_mut(len).zip(starts) {
            let mut offset = start as i64 + column as i64 * step;
            for element in row[column..].iter_mut().take(width) {
                *element = source[offset as usize];
                offset = offset.wrapping_add(step);
            }
        }
    }
}

pub(super) fn concat(parts: &[&Tensor], axis: usize, shape: &[usize]) -> Tensor {
    let mut result = Tensor::zeros(parts[0].dtype(), shape);
    let (outer_len, bytes, mut offset) =
        (shape[..axis].iter().product::<usize>(), result.bytes_mut(), 0);
    for index in 0..outer_len {
        for part in parts {
            let len = part.bytes().len() / outer_len;
            bytes[offset..][..len].copy_from_slice(&part.bytes()[index * len..][..len]);
            offset += len;
        }
    }
    result
}

/// The elements of both `parts` as one vector.
fn concat_flat(parts: [&Tensor; 2]) -> Tensor {
    concat(&parts, 0, &[parts[0].len() + parts[1].len()])
}

pub(super) fn select(operands: &[&Tensor], shape: &[usize]) -> Tensor {
    let [conditions, a, b] =
        [0, 1, 2].map(|index| compute_broadcast_offsets(operands[index].shape(), shape));
    let is_true = |i: usize| operands[0].bytes()[conditions[i]] != 0;
    let offsets =
        (0..conditions.len()).map(|i| if is_true(i) { a[i] } else { operands[1].len() + b[i] });
    take_elements(&concat_flat([operands[1], operands[2]]), shape, offsets)
}

/// The offsets in `x` of a gather of `sources` along `axis`. `None` maps to the offset `x.len()`.
fn compute_gather_offsets(
    x: &Tensor,
    axis: usize,
    sources: &[Option<usize>],
) -> impl Iterator<Item = usize> {
    let (shape, fill_offset) = (x.shape(), x.len());
    let (len, inner_len) = (shape[axis], shape[axis + 1..].iter().product::<usize>());
    (0..shape[..axis].iter().product()).flat_map(move |outer_index: usize| {
        sources.iter().flat_map(move |source| {
            (0..inner_len).map(move |i| {
                source.map_or(fill_offset, |source| (outer_index * len + source) * inner_len + i)
            })
        })
    })
}

pub(super) fn pad(x: &Tensor, axis: usize, before: i64, mode: PadMode, shape: &[usize]) -> Tensor {
    let fill = if let PadMode::Constant(fill) = mode { fill } else { 0.0 };
    let sources: Vec<_> =
        (0..shape[axis] as i64).map(|i| mode.source_index(i - before, x.shape()[axis])).collect();
    take_elements(
        &concat_flat([x, &Tensor::from_f64s(x.dtype(), &[], [fill])]),
        shape,
        compute_gather_offsets(x, axis, &sources),
    )
}

fn normalize_index(index: i64, len: usize) -> Result<usize> {
    ensure!(
        (-(len as i64)..len as i64).contains(&index),
        "index {index} is outside an axis of {len}"
    );
    Ok(index.rem_euclid(len as i64) as usize)
}

pub(super) fn gather(x: &Tensor, indices: &Tensor, axis: usize, shape: &[usize]) -> Result<Tensor> {
    let sources = indices
        .to_i64s()
        .into_iter()
        .map(|index| normalize_index(index, x.shape()[axis]).map(Some));
    Ok(take_elements(
        x,
        shape,
        compute_gather_offsets(x, axis, &sources.collect::<Result<Vec<_>>>()?),
    ))
}

pub(super) fn gather_elements(x: &Tensor, indices: &Tensor, axis: usize) -> Result<Tensor> {
    let mut strides: Vec<_> =
        row_major_strides(x.shape()).into_iter().map(|stride| stride as i64).collect();
    let stride = std::mem::take(&mut strides[axis]) as usize;
    let offsets = compute_offsets(indices.shape(), 0, &strides).into_iter().zip(indices.to_i64s());
    let offsets =
        offsets.map(|(base, index)| Ok(base + normalize_index(index, x.shape()[axis])? * stride));
    Ok(take_elements(x, indices.shape(), offsets.collect::<Result<Vec<_>>>()?))
}

pub(super) fn scatter(operands: &[&Tensor], combine: Option<Binary>) -> Result<Tensor> {
    let (x, indices, updates) = (operands[0], operands[1], operands[2]);
    let (&tuple_len, batch_shape) = indices.shape().split_last().unwrap_or((&0, &[]));
    let (strides, indices) = (row_major_strides(x.shape()), indices.to_i64s());
    let (len, size) = (x.shape()[tuple_len..].iter().product::<usize>(), x.dtype().size());
    let mut result = x.clone();
    for tuple in 0..batch_shape.iter().product() {
        let offset = |axis: usize| {
            Ok(normalize_index(indices[tuple * tuple_len + axis], x.shape()[axis])? * strides[axis])
        };
        let start = (0..tuple_len).map(offset).sum::<Result<usize>>()?;
        let mut update = take_elements(updates, &[len], tuple * len..);
        if let Some(function) = combine {
            update = arithmetic::binary(
                function,
                &take_elements(&result, &[len], start..),
                &update,
                &[len],
            )?;
        }
        result.bytes_mut()[start * size..][..len * size].copy_from_slice(update.bytes());
    }
    Ok(result)
}
