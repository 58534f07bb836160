//! Regroups the blocks of a [`FrameSource`] into chunks of the length that the model takes.

use anyhow::Result;
use pulsenn::{Tensor, frames};

use super::{FrameSource, with_axis_len};

pub struct ChunkReader {
    source: Box<dyn FrameSource>,
    block: Tensor,
    /// The index of the first unread frame of `block`.
    position: usize,
    is_at_end: bool,
}

impl ChunkReader {
    pub fn new(source: Box<dyn FrameSource>) -> Self {
        Self { block: source.empty_block(), source, position: 0, is_at_end: false }
    }

    pub fn source(&self) -> &dyn FrameSource {
        &*self.source
    }

    /// Returns the next `frame_count` frames, or fewer at the end. Never reads a block ahead, so a
    /// live source does not delay a complete chunk.
    pub fn read_chunk(&mut self, frame_count: usize) -> Result<Tensor> {
        let axis = self.source.time_axis();
        let (mut parts, mut remaining) = (Vec::new(), frame_count);
        loop {
            while remaining > 0 && !self.is_at_end && self.position == self.block.shape()[axis] {
                match self.source.read_block()? {
                    Some(block) => (self.block, self.position) = (block, 0),
                    None => self.is_at_end = true,
                }
            }
            let range = self.position..self.position.saturating_add(remaining);
            let part = frames::cut(self.block.view(), axis, range)?;
            self.position += part.shape()[axis];
            remaining -= part.shape()[axis];
            let is_last = remaining == 0 || self.is_at_end;
            if is_last && parts.is_empty() {
                return Ok(part);
            }
            parts.push(part);
            if is_last {
                let parts: Vec<_> = parts.iter().map(Tensor::view).collect();
                return Ok(frames::join(&parts, axis)?);
            }
        }
    }

    /// Returns `frame_count` frames of zeros.
    pub fn create_zeros(&self, frame_count: usize) -> Tensor {
        let shape = with_axis_len(self.block.shape(), self.source.time_axis(), frame_count);
        Tensor::zeros(self.block.dtype(), &shape)
    }
}
