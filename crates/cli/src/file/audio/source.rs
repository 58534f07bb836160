//! Converts decoded audio to the sample rate, channel count, layout and dtype of a model input.

use anyhow::{Context, Result};
use pulsenn::{DType, Resampler, Tensor};

use super::{AudioReader, AudioSpec};
use crate::file::{FrameSource, cast_tensor, deinterleave_frames};
use crate::signal;
use crate::waveform::WaveformLayout;

pub struct AudioSource {
    reader: Box<dyn AudioReader>,
    /// Names the file in error messages.
    label: String,
    resampler: Option<Resampler>,
    channel_count: usize,
    empty_block: Tensor,
    time_axis: usize,
    is_at_end: bool,
}

impl AudioSource {
    /// Converts `reader` to `spec`. If the channel counts differ, each channel is the input's mean.
    pub fn new(
        reader: Box<dyn AudioReader>,
        label: String,
        spec: AudioSpec,
        layout: &WaveformLayout,
        dtype: DType,
    ) -> Self {
        let (input_rate, channel_count) = (reader.spec().sample_rate, spec.channel_count);
        let resampler = (input_rate != spec.sample_rate)
            .then(|| Resampler::new(input_rate, spec.sample_rate, channel_count));
        Self {
            reader,
            label,
            resampler,
            channel_count,
            empty_block: Tensor::zeros(dtype, &layout.get_empty_shape(channel_count)),
            time_axis: layout.time_axis,
            is_at_end: false,
        }
    }
}

impl FrameSource for AudioSource {
    fn empty_block(&self) -> Tensor {
        self.empty_block.clone()
    }

    fn time_axis(&self) -> usize {
        self.time_axis
    }

    fn frame_count(&self) -> Option<u64> {
        let count = self.reader.declared_frames()?;
        Some(self.resampler.as_ref().map_or(count, |resampler| resampler.get_output_len(count)))
    }

    fn read_block(&mut self) -> Result<Option<Tensor>> {
        if self.is_at_end {
            return Ok(None);
        }
        let samples = match self.reader.read_samples() {
            // A signal cuts a recording off at an arbitrary byte.
            Err(_) if signal::wait_for_interrupt() => None,
            result => result.with_context(|| format!("cannot read {}", self.label))?,
        };
        self.is_at_end = samples.is_none();
        let mut samples = samples.unwrap_or_default();
        let input_channels = self.reader.spec().channel_count;
        if input_channels != self.channel_count {
            let compute_mean = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
            let means = samples.chunks(input_channels).map(compute_mean);
            samples =
                means.flat_map(|mean| std::iter::repeat_n(mean, self.channel_count)).collect();
        }
        if let Some(resampler) = &mut self.resampler {
            samples = resampler.resample_block(&samples, self.is_at_end);
        }
        let (shape, bytes) = (self.empty_block.shape(), bytemuck::cast_slice(&samples));
        let block = deinterleave_frames(DType::F32, shape, self.time_axis, bytes)?;
        Ok(Some(cast_tensor(block, self.empty_block.dtype())))
    }
}
