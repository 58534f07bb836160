//! The file formats of inputs and outputs. All are read and written in blocks.

pub mod audio;
pub mod byte_stream;
pub mod chunk_reader;
pub mod npy;
pub mod npz;
mod pipe;
pub mod raw;
pub mod spool;
pub mod wav;

use std::borrow::Cow;
use std::path::Path;

use anyhow::Result;
use pulsenn::{DType, Tensor, TensorView};

/// The I/O block size: large enough to amortize system calls, and small enough for the L2 cache.
const BLOCK_BYTES: usize = 256 << 10;

/// A signal that is read sequentially, in blocks of frames.
pub trait FrameSource {
    /// A block of zero frames, which has the dtype and the other dims of every block.
    fn empty_block(&self) -> Tensor;
    /// The axis along which blocks are concatenated.
    fn time_axis(&self) -> usize;
    /// The total number of frames, if it is known in advance. Used only to show progress.
    fn frame_count(&self) -> Option<u64>;
    /// Returns any number of frames, or `None` at the end of the signal.
    fn read_block(&mut self) -> Result<Option<Tensor>>;
}

/// Returns the extension of `path` in lower case, or an empty string.
pub fn get_extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Returns `shape` with size `len` along `axis`.
fn with_axis_len(shape: &[usize], axis: usize, len: usize) -> Vec<usize> {
    let mut shape = shape.to_vec();
    shape[axis] = len;
    shape
}

/// Returns the byte count of one frame along `axis`, whose elements need not be contiguous.
fn count_frame_bytes(dtype: DType, shape: &[usize], axis: usize) -> usize {
    with_axis_len(shape, axis, 1).iter().product::<usize>() * dtype.size()
}

/// Transposes a row-major `[row_count, column_count]` matrix of equally sized items.
fn transpose_bytes(bytes: &[u8], row_count: usize, column_count: usize) -> Cow<'_, [u8]> {
    if row_count == 1 || column_count == 1 || bytes.is_empty() {
        return bytes.into();
    }
    let item_size = bytes.len() / (row_count * column_count);
    let mut result = Vec::with_capacity(bytes.len());
    for column in 0..column_count {
        for row in 0..row_count {
            let offset = (row * column_count + column) * item_size;
            result.extend_from_slice(&bytes[offset..][..item_size]);
        }
    }
    result.into()
}

/// Returns the bytes of `tensor` with `axis` outermost, which interleaves the channels of audio.
fn interleave_frames(tensor: TensorView<'_>, axis: usize) -> Cow<'_, [u8]> {
    transpose_bytes(tensor.bytes(), tensor.shape()[..axis].iter().product(), tensor.shape()[axis])
}

/// The inverse of [`interleave_frames`]. The length of `bytes` replaces `shape[axis]`.
fn deinterleave_frames(dtype: DType, shape: &[usize], axis: usize, bytes: &[u8]) -> Result<Tensor> {
    let frame_count = bytes.len() / count_frame_bytes(dtype, shape, axis).max(1);
    let bytes = transpose_bytes(bytes, frame_count, shape[..axis].iter().product());
    Ok(TensorView::from_bytes(dtype, &with_axis_len(shape, axis, frame_count), &bytes)?.to_tensor())
}

fn cast_tensor(tensor: Tensor, dtype: DType) -> Tensor {
    match tensor.dtype() == dtype {
        true => tensor,
        false => Tensor::from_f64s(dtype, tensor.shape(), tensor.to_f64s()),
    }
}
