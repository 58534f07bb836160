//! Slices tensors into chunks along an axis, and concatenates a stream's outputs.

use std::ops::Range;

use crate::{Error, Result, Tensor, TensorView};

/// The bytes that one index of `axis` spans, and the shape with `frames` along it.
fn get_frame_layout(tensor: TensorView<'_>, axis: usize, frames: usize) -> (usize, Vec<usize>) {
    let mut shape = tensor.shape().to_vec();
    shape[axis] = frames;
    (shape[axis + 1..].iter().product::<usize>() * tensor.dtype().size(), shape)
}

/// A copy of some frames along `axis`. The range stops at the tensor's end.
///
/// # Errors
/// If there is no such axis.
pub fn cut(tensor: TensorView<'_>, axis: usize, frames: Range<usize>) -> Result<Tensor> {
    let Some(&frame_count) = tensor.shape().get(axis) else {
        return Err(Error::Input(format!("the shape {:?} has no axis {axis}", tensor.shape())));
    };
    let end = frames.end.min(frame_count);
    let start = frames.start.min(end);
    let (frame_bytes, shape) = get_frame_layout(tensor, axis, end - start);
    let mut part = Tensor::zeros(tensor.dtype(), &shape);
    if !part.is_empty() {
        let rows = tensor.bytes().chunks(frame_count * frame_bytes);
        for (target, row) in part.bytes_mut().chunks_mut((end - start) * frame_bytes).zip(rows) {
            target.copy_from_slice(&row[start * frame_bytes..end * frame_bytes]);
        }
    }
    Ok(part)
}

/// The parts, one after the other along `axis`.
///
/// # Errors
/// If there are none, or if they differ in anything but their size along `axis`.
pub fn join(parts: &[TensorView<'_>], axis: usize) -> Result<Tensor> {
    let Some(&first) = parts.first().filter(|first| axis < first.shape().len()) else {
        return Err(Error::Input(format!("there is nothing to join along axis {axis}")));
    };
    for part in parts {
        let (a, b) = (first.shape(), part.shape());
        let has_same_dims = a.len() == b.len()
            && (0..a.len()).all(|other_axis| other_axis == axis || a[other_axis] == b[other_axis]);
        if !has_same_dims || part.dtype() != first.dtype() {
            let (first, part) = (first.dtype(), part.dtype());
            return Err(Error::Input(format!(
                "{first}{a:?} and {part}{b:?} do not join along axis {axis}"
            )));
        }
    }
    let frame_count = parts.iter().map(|part| part.shape()[axis]).sum();
    let (frame_bytes, shape) = get_frame_layout(first, axis, frame_count);
    let mut joined = Tensor::zeros(first.dtype(), &shape);
    let mut offset = 0;
    for part in parts.iter().filter(|part| !part.bytes().is_empty()) {
        let len = part.shape()[axis] * frame_bytes;
        for (row, source) in
            joined.bytes_mut().chunks_mut(frame_count * frame_bytes).zip(part.bytes().chunks(len))
        {
            row[offset..offset + len].copy_from_slice(source);
        }
        offset += len;
    }
    Ok(joined)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_concatenate_to_the_original() {
        let whole = Tensor::from_elements(&[2, 3, 2], 0i16..);
        let middle = cut(whole.view(), 1, 1..2).unwrap();
        assert_eq!(middle, Tensor::new(&[2, 1, 2], &[2i16, 3, 8, 9]).unwrap());
        for axis in 0..3 {
            let parts =
                [0..1, 1..1, 1..9, 9..12].map(|range| cut(whole.view(), axis, range).unwrap());
            assert_eq!(join(&parts.each_ref().map(Tensor::view), axis).unwrap(), whole);
        }
        assert!(join(&[whole.view(), middle.view()], 0).is_err());
        assert!(cut(whole.view(), 3, 0..1).is_err());
    }
}
