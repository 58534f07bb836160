//! Interleaved samples without a header, on standard input and output.

use std::io::{self, Write};

use anyhow::{Context, Result, ensure};
use pulsenn::{DType, Tensor, TensorView};

use super::byte_stream::ByteStream;
use super::{FrameSource, cast_tensor, count_frame_bytes, deinterleave_frames, interleave_frames};
use crate::signal;

/// The encoding of float samples in raw audio and in output WAV files.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum SampleFormat {
    F32,
    S16,
}

const FULL_SCALE: f64 = 32768.0;

impl SampleFormat {
    /// Returns the dtype that encodes `dtype`. Integers and booleans are stored unchanged.
    fn get_storage_dtype(self, dtype: DType) -> DType {
        match self {
            _ if !dtype.is_float() => dtype,
            Self::F32 => DType::F32,
            Self::S16 => DType::I16,
        }
    }

    /// Converts a float `tensor` to this format, rounding to nearest and saturating.
    pub fn encode_samples(self, tensor: TensorView<'_>) -> Tensor {
        let tensor = tensor.to_tensor();
        if self == Self::S16 && tensor.dtype().is_float() {
            let samples = tensor.to_f64s().into_iter().map(|x| (x * FULL_SCALE).round());
            return Tensor::from_f64s(DType::I16, tensor.shape(), samples);
        }
        let storage_dtype = self.get_storage_dtype(tensor.dtype());
        cast_tensor(tensor, storage_dtype)
    }

    fn decode_samples(self, tensor: Tensor, dtype: DType) -> Tensor {
        if self == Self::S16 && dtype.is_float() {
            let samples = tensor.to_f64s().into_iter().map(|x| x / FULL_SCALE);
            return Tensor::from_f64s(dtype, tensor.shape(), samples);
        }
        cast_tensor(tensor, dtype)
    }
}

/// Returns the frames on standard input as soon as they arrive.
pub struct RawSource {
    pub stream: ByteStream,
    pub empty_block: Tensor,
    pub time_axis: usize,
    pub format: SampleFormat,
}

impl FrameSource for RawSource {
    fn empty_block(&self) -> Tensor {
        self.empty_block.clone()
    }

    fn time_axis(&self) -> usize {
        self.time_axis
    }

    fn frame_count(&self) -> Option<u64> {
        None
    }

    fn read_block(&mut self) -> Result<Option<Tensor>> {
        let (dtype, shape) = (self.empty_block.dtype(), self.empty_block.shape());
        let storage_dtype = self.format.get_storage_dtype(dtype);
        let frame_bytes = count_frame_bytes(storage_dtype, shape, self.time_axis).max(1);
        let bytes = self.stream.read_whole_frames(frame_bytes, u64::MAX);
        let bytes = bytes.context("cannot read standard input")?;
        if bytes.is_empty() {
            let partial_bytes = self.stream.peek_bytes(frame_bytes)?.len();
            ensure!(
                partial_bytes == 0 || signal::wait_for_interrupt(),
                "standard input ends {partial_bytes} bytes into a frame of {frame_bytes}"
            );
            return Ok(None);
        }
        let block = deinterleave_frames(storage_dtype, shape, self.time_axis, &bytes)?;
        Ok(Some(self.format.decode_samples(block, dtype)))
    }
}

/// Writes `tensor`, interleaved along `axis`, and flushes so that a live consumer is not delayed.
pub fn write_stdout(
    tensor: TensorView<'_>,
    axis: Option<usize>,
    format: SampleFormat,
) -> Result<()> {
    let samples = format.encode_samples(tensor);
    let bytes = axis.map_or(samples.bytes().into(), |axis| interleave_frames(samples.view(), axis));
    let mut stdout = io::stdout().lock();
    match stdout.write_all(&bytes).and_then(|()| stdout.flush()) {
        // Ctrl-C also ends the consumer, but the other outputs must still be written.
        Err(_) if signal::wait_for_interrupt() => Ok(()),
        result => Ok(result?),
    }
}
