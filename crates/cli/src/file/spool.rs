//! Buffers an output on disk until its length is known.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Result, bail};
use pulsenn::{DType, TensorView};

use super::{BLOCK_BYTES, interleave_frames};

/// Interleaved frames in an anonymous file, which the system deletes however the process ends.
pub struct Spool {
    file: BufWriter<File>,
    dtype: DType,
    shape: Vec<usize>,
    /// An array without a time axis counts as one frame.
    axis: Option<usize>,
}

impl Spool {
    pub fn new(directory: &Path, first_chunk: TensorView<'_>, axis: Option<usize>) -> Result<Self> {
        let mut file = BufWriter::with_capacity(BLOCK_BYTES, tempfile::tempfile_in(directory)?);
        match axis {
            Some(axis) => file.write_all(&interleave_frames(first_chunk, axis))?,
            None => file.write_all(first_chunk.bytes())?,
        }
        Ok(Self { file, dtype: first_chunk.dtype(), shape: first_chunk.shape().to_vec(), axis })
    }

    pub fn append_chunk(&mut self, chunk: TensorView<'_>) -> Result<()> {
        let (current, new) = (&self.shape, chunk.shape());
        let is_compatible = |&axis: &usize| {
            new.len() == current.len()
                && (0..current.len()).all(|index| index == axis || new[index] == current[index])
        };
        let Some(axis) = self.axis.filter(is_compatible) else {
            bail!("a chunk of shape {new:?} cannot be appended to the shape {current:?}");
        };
        self.file.write_all(&interleave_frames(chunk, axis))?;
        self.shape[axis] += new[axis];
        Ok(())
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The product of the sizes before the time axis.
    pub fn row_count(&self) -> usize {
        self.shape[..self.axis.unwrap_or(0)].iter().product()
    }

    /// Calls `visit` with the bytes and the frame count of each block. No block is empty.
    pub fn for_each_block(
        &mut self,
        mut visit: impl FnMut(&[u8], usize) -> Result<()>,
    ) -> Result<()> {
        let frame_count = self.axis.map_or(1, |axis| self.shape[axis]);
        let total_bytes = self.shape.iter().product::<usize>() * self.dtype.size();
        if total_bytes == 0 {
            return Ok(());
        }
        self.file.rewind()?;
        let frame_bytes = total_bytes / frame_count;
        let frames_per_block = BLOCK_BYTES.div_ceil(frame_bytes);
        let mut block = Vec::new();
        for start in (0..frame_count).step_by(frames_per_block) {
            let count = frames_per_block.min(frame_count - start);
            block.resize(count * frame_bytes, 0);
            self.file.get_mut().read_exact(&mut block)?;
            visit(&block, count)?;
        }
        Ok(())
    }
}
