//! Element offsets of strided views of row-major tensors.

use crate::row_major_strides;

/// `base + index · strides` for every index of `shape`, in row-major order.
pub(super) fn compute_offsets(shape: &[usize], base: i64, strides: &[i64]) -> Vec<usize> {
    let mut offsets = vec![base as usize];
    for (&len, &stride) in shape.iter().zip(strides) {
        let mut extended = Vec::with_capacity(offsets.len() * len);
        for &offset in &offsets {
            extended.extend((0..len as i64).map(|i| (offset as i64 + i * stride) as usize));
        }
        offsets = extended;
    }
    offsets
}

/// For each element of `target_shape`, the offset in `source_shape` that broadcasts to it.
pub(super) fn compute_broadcast_offsets(
    source_shape: &[usize],
    target_shape: &[usize],
) -> Vec<usize> {
    let strides = row_major_strides(source_shape)
        .into_iter()
        .zip(source_shape)
        .map(|(stride, &len)| if len == 1 { 0 } else { stride as i64 });
    compute_offsets(target_shape, 0, &strides.collect::<Vec<_>>())
}

/// The offsets of each one-dimensional slice of `shape` along `axis`.
pub(super) fn iter_axis_slices(
    shape: &[usize],
    axis: usize,
) -> impl Iterator<Item = Vec<usize>> + use<> {
    let (outer_len, len) = (shape[..axis].iter().product::<usize>(), shape[axis]);
    let inner_len: usize = shape[axis + 1..].iter().product();
    (0..outer_len * inner_len).map(move |slice| {
        (0..len).map(|i| (slice / inner_len * len + i) * inner_len + slice % inner_len).collect()
    })
}

/// Each multi-index of `shape`, in row-major order.
pub(super) fn iter_indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    let strides = row_major_strides(shape);
    (0..shape.iter().product()).map(move |offset: usize| {
        strides.iter().zip(shape).map(|(stride, len)| offset / stride % len).collect()
    })
}
