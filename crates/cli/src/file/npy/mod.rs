//! Reads and writes NumPy's `.npy` files.

mod header;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;

use anyhow::{Result, ensure};
use pulsenn::Tensor;

use self::header::Header;
pub use self::header::MAGIC;
use super::spool::Spool;
use super::{BLOCK_BYTES, FrameSource, count_frame_bytes, transpose_bytes, with_axis_len};

/// Random access to the array in an `.npy` file.
pub struct NpyReader {
    file: File,
    data_offset: u64,
    header: Header,
}

impl NpyReader {
    /// Reads the header, and checks that `file` is long enough for its shape.
    pub fn new(mut file: File) -> Result<Self> {
        let header = Header::read_from(&mut file)?;
        let Header { dtype, shape, .. } = &header;
        let data_offset = file.stream_position()?;
        let available_bytes = file.metadata()?.len().saturating_sub(data_offset);
        // Empty axes count as 1, so that no stride can overflow either.
        let max_bytes =
            shape.iter().try_fold(dtype.size(), |len, &size| len.checked_mul(size.max(1)));
        ensure!(
            max_bytes.is_some_and(|len| shape.contains(&0) || len as u64 <= available_bytes),
            "it is cut off: {available_bytes} bytes are too few for {dtype}{shape:?}"
        );
        Ok(Self { file, data_offset, header })
    }

    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    pub fn read_all(&mut self) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(self.header.dtype, &self.header.shape);
        self.file.seek(SeekFrom::Start(self.data_offset))?;
        self.file.read_exact(tensor.bytes_mut())?;
        Ok(self.normalize_layout(tensor))
    }

    fn read_frames(&mut self, axis: usize, frames: Range<usize>) -> Result<Tensor> {
        let mut tensor = Tensor::zeros(
            self.header.dtype,
            &with_axis_len(&self.header.shape, axis, frames.len()),
        );
        let inner_dims = if self.header.is_column_major {
            &self.header.shape[..axis]
        } else {
            &self.header.shape[axis + 1..]
        };
        let frame_stride = inner_dims.iter().product::<usize>() * self.header.dtype.size();
        for (row, bytes) in
            tensor.bytes_mut().chunks_mut((frames.len() * frame_stride).max(1)).enumerate()
        {
            let offset = (row * self.header.shape[axis] + frames.start) * frame_stride;
            self.file.seek(SeekFrom::Start(self.data_offset + offset as u64))?;
            self.file.read_exact(bytes)?;
        }
        Ok(self.normalize_layout(tensor))
    }

    /// Converts `tensor` from the file's memory order and byte order to row-major and native.
    fn normalize_layout(&self, mut tensor: Tensor) -> Tensor {
        let shape = tensor.shape().to_vec();
        let bytes = tensor.bytes_mut();
        if self.header.is_byte_swapped {
            bytes.chunks_mut(self.header.dtype.size()).for_each(<[u8]>::reverse);
        }
        if self.header.is_column_major && !bytes.is_empty() {
            // Each pass moves the innermost axis to the front of the axes that are still reversed.
            for (axis, &size) in shape.iter().enumerate() {
                let inner_len: usize = shape[axis + 1..].iter().product();
                for block in bytes.chunks_mut(size * inner_len * self.header.dtype.size()) {
                    let transposed = transpose_bytes(block, inner_len, size).into_owned();
                    block.copy_from_slice(&transposed);
                }
            }
        }
        tensor
    }

    /// Returns the frames along `axis`, which must be less than the rank.
    pub fn into_frames(self, axis: usize) -> Box<dyn FrameSource> {
        Box::new(NpySource { array: self, axis, position: 0 })
    }
}

struct NpySource {
    array: NpyReader,
    axis: usize,
    position: usize,
}

impl FrameSource for NpySource {
    fn empty_block(&self) -> Tensor {
        Tensor::zeros(
            self.array.header.dtype,
            &with_axis_len(&self.array.header.shape, self.axis, 0),
        )
    }

    fn time_axis(&self) -> usize {
        self.axis
    }

    fn frame_count(&self) -> Option<u64> {
        Some(self.array.header.shape[self.axis] as u64)
    }

    fn read_block(&mut self) -> Result<Option<Tensor>> {
        let Header { dtype, shape, .. } = &self.array.header;
        let count = BLOCK_BYTES.div_ceil(count_frame_bytes(*dtype, shape, self.axis).max(1));
        let frames = self.position..shape[self.axis].min(self.position + count);
        self.position = frames.end;
        (!frames.is_empty()).then(|| self.array.read_frames(self.axis, frames)).transpose()
    }
}

/// Writes the array in `spool` to `file`, in row-major order.
pub fn write_npy(file: &mut File, spool: &mut Spool) -> Result<()> {
    let (dtype, shape) = (spool.dtype(), spool.shape().to_vec());
    file.write_all(&header::encode_header(dtype, &shape)?)?;

    // Each index of the axes before the time axis is a row of the file, which each block extends.
    let row_count = spool.row_count();
    let row_bytes = (shape.iter().product::<usize>() * dtype.size() / row_count.max(1)) as u64;
    let mut offset = file.stream_position()?;
    spool.for_each_block(|bytes, frame_count| {
        let parts = transpose_bytes(bytes, frame_count, row_count);
        for (row, part) in parts.chunks(bytes.len() / row_count).enumerate() {
            file.seek(SeekFrom::Start(offset + row as u64 * row_bytes))?;
            file.write_all(part)?;
        }
        offset += (bytes.len() / row_count) as u64;
        Ok(())
    })
}
