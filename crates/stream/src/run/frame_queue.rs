//! A FIFO queue of tensor frames.

use std::ops::Range;

use bytemuck::Pod;
use pulsenn_graph::{DType, Tensor, TensorView};

/// A tensor that grows at the end of its time axis and shrinks at the start.
///
/// Each index of the axes before the time axis is a row, such as an audio channel, and the frames
/// of a row are contiguous. A clone has the same reserved capacity.
#[derive(Clone)]
pub struct FrameQueue {
    dtype: DType,
    /// The size of `time_axis` is the number of queued frames.
    shape: Vec<usize>,
    time_axis: usize,
    row_count: usize,
    /// The size of one frame of one row.
    frame_bytes: usize,
    /// The distance between rows, in frames.
    row_stride: usize,
    /// The index of the first queued frame in each row.
    start: usize,
    /// `u64` aligns every element type. The reserved capacity is the length, which a clone keeps.
    storage: Vec<u64>,
}

impl FrameQueue {
    /// An empty queue for chunks that have `shape`, apart from their size along `time_axis`.
    pub fn new(dtype: DType, mut shape: Vec<usize>, time_axis: usize) -> Self {
        shape[time_axis] = 0;
        Self {
            row_count: shape[..time_axis].iter().product(),
            frame_bytes: shape[time_axis + 1..].iter().product::<usize>() * dtype.size(),
            dtype,
            shape,
            time_axis,
            row_stride: 0,
            start: 0,
            storage: Vec::new(),
        }
    }

    /// An empty queue of `F32[channel_count, samples]`, with `capacity` samples reserved.
    pub fn for_samples(channel_count: usize, capacity: usize) -> Self {
        let mut queue = Self::new(DType::F32, vec![channel_count, 0], 1);
        queue.reserve(capacity);
        queue
    }

    /// The number of queued frames.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape[self.time_axis]
    }

    /// Whether no frame is queued.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The product of the axes before the time axis.
    #[inline]
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    /// The size of one frame over all rows.
    pub(super) fn bytes_per_frame(&self) -> usize {
        self.row_count * self.frame_bytes
    }

    /// Returns the number of frames in `chunk`, or `None` if its dtype or another axis differs.
    #[inline]
    pub(super) fn count_frames(&self, chunk: &TensorView<'_>) -> Option<usize> {
        let axis_matches =
            |(axis, (expected, actual))| expected == actual || axis == self.time_axis;
        let shape_matches = self.shape.len() == chunk.shape().len()
            && self.shape.iter().zip(chunk.shape()).enumerate().all(axis_matches);
        (shape_matches && chunk.dtype() == self.dtype).then(|| chunk.shape()[self.time_axis])
    }

    /// Formats the expected dtype and shape of a chunk, for error messages.
    pub(super) fn format_chunk_type(&self) -> String {
        let mut sizes: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        sizes[self.time_axis] = "frames".into();
        format!("{}[{}]", self.dtype, sizes.join(", "))
    }

    /// Removes all frames.
    #[inline]
    pub fn clear(&mut self) {
        (self.shape[self.time_axis], self.start) = (0, 0);
    }

    /// Allocates storage so that no method allocates while up to `frame_count` frames are queued.
    pub fn reserve(&mut self, frame_count: usize) {
        let len = (frame_count * self.bytes_per_frame()).div_ceil(size_of::<u64>());
        if len > self.storage.len() {
            self.storage.resize(len, 0);
        }
    }

    /// Moves the queued frames to the start of rows that are `row_stride` frames apart.
    fn set_row_stride(&mut self, row_stride: usize) {
        self.reserve(row_stride);
        let (frame_bytes, row_bytes) = (self.frame_bytes, self.len() * self.frame_bytes);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.storage);
        if row_bytes > 0 {
            // Rows move toward the front first and apart second, so that none overwrites another.
            let min_stride = row_stride.min(self.row_stride);
            for row in 0..self.row_count {
                let source = (row * self.row_stride + self.start) * frame_bytes;
                let target = row * min_stride * frame_bytes;
                if source != target {
                    bytes.copy_within(source..source + row_bytes, target);
                }
            }
            for row in (1..self.row_count).rev().filter(|_| row_stride > min_stride) {
                let source = row * min_stride * frame_bytes;
                bytes.copy_within(source..source + row_bytes, row * row_stride * frame_bytes);
            }
        }
        (self.row_stride, self.start) = (row_stride, 0);
    }

    /// Appends `frame_count` frames with unspecified contents, and returns the index of the first.
    /// The caller fills them through [`row_mut`](Self::row_mut).
    #[inline]
    pub fn grow(&mut self, frame_count: usize) -> usize {
        let (old_len, new_len) = (self.len(), self.len() + frame_count);
        if self.start + new_len > self.row_stride {
            let capacity = size_of_val(self.storage.as_slice()) / self.bytes_per_frame().max(1);
            self.set_row_stride(if new_len <= capacity {
                capacity
            } else {
                new_len.max(2 * old_len)
            });
        }
        self.shape[self.time_axis] = new_len;
        old_len
    }

    #[inline]
    fn row_byte_range(&self, row: usize) -> Range<usize> {
        let start = (row * self.row_stride + self.start) * self.frame_bytes;
        start..start + self.len() * self.frame_bytes
    }

    /// The queued frames of `row`. `T` must be the element type, an array of it, or `u8`.
    #[inline]
    pub fn row<T: Pod>(&self, row: usize) -> &[T] {
        let bytes: &[u8] = bytemuck::cast_slice(&self.storage);
        bytemuck::cast_slice(&bytes[self.row_byte_range(row)])
    }

    /// Like [`row`](Self::row), for writing.
    #[inline]
    pub fn row_mut<T: Pod>(&mut self, row: usize) -> &mut [T] {
        let range = self.row_byte_range(row);
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.storage);
        bytemuck::cast_slice_mut(&mut bytes[range])
    }

    /// Appends `source`, the bytes of a dense tensor of `frame_count` frames.
    pub fn push_frames(&mut self, frame_count: usize, source: &[u8]) {
        let offset = self.grow(frame_count) * self.frame_bytes;
        for (row, frames) in
            source.chunks_exact((frame_count * self.frame_bytes).max(1)).enumerate()
        {
            self.row_mut(row)[offset..].copy_from_slice(frames);
        }
    }

    /// Copies the first `frame_count` frames to `target`, the bytes of a dense tensor.
    pub(super) fn peek_frames(&self, frame_count: usize, target: &mut [u8]) {
        let row_bytes = frame_count * self.frame_bytes;
        for (row, frames) in target.chunks_exact_mut(row_bytes.max(1)).enumerate() {
            frames.copy_from_slice(&self.row(row)[..row_bytes]);
        }
    }

    /// Removes the first `frame_count` frames, which must be queued.
    #[inline]
    pub fn pop_frames(&mut self, frame_count: usize) {
        self.shape[self.time_axis] -= frame_count;
        self.start = if self.is_empty() { 0 } else { self.start + frame_count };
    }

    /// Removes the gaps between rows, as [`view`](Self::view) requires.
    pub fn make_contiguous(&mut self) {
        if self.row_stride != self.len() {
            self.set_row_stride(self.len());
        }
    }

    /// The queued frames. The queue must be empty, or unchanged since
    /// [`make_contiguous`](Self::make_contiguous).
    pub fn view(&self) -> Option<TensorView<'_>> {
        let bytes = &bytemuck::cast_slice(&self.storage)[..self.len() * self.bytes_per_frame()];
        TensorView::from_bytes(self.dtype, &self.shape, bytes).ok()
    }

    pub(super) fn to_tensor(&self) -> Tensor {
        let mut tensor = Tensor::zeros(self.dtype, &self.shape);
        self.peek_frames(self.len(), tensor.bytes_mut());
        tensor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_keep_their_order_through_growth_and_compaction() {
        let (mut queue, mut expected) = (FrameQueue::for_samples(3, 4), Vec::new());
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..200 {
            let frames: Vec<_> = (0..rng.usize(0..7)).map(|_| rng.f32()).collect();
            let start = queue.grow(frames.len());
            for row in 0..3 {
                let samples = queue.row_mut::<f32>(row)[start..].iter_mut();
                samples.zip(&frames).for_each(|(sample, frame)| *sample = frame + row as f32);
            }
            expected.extend(frames);
            let popped_count = rng.usize(0..=expected.len());
            queue.pop_frames(popped_count);
            expected.drain(..popped_count);

            let rows = (0..3).flat_map(|row| expected.iter().map(move |frame| frame + row as f32));
            let expected = Tensor::from_elements(&[3, expected.len()], rows);
            assert_eq!(queue.to_tensor(), expected);
            if rng.bool() {
                queue.make_contiguous();
                assert_eq!(queue.view(), Some(expected.view()));
            }
        }
    }
}
