//! Blockwise sample rate conversion, with the filter's delay compensated. It is in this crate to
//! share the instantiation of `rustfft`, which is slow to compile, with [`Fft`](crate::Fft).

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

/// Input frames per call of the filter.
const CHUNK_FRAMES: usize = 1024;

/// A streaming FFT resampler for interleaved `f32` audio.
pub struct Resampler {
    filter: Fft<f32>,
    channel_count: usize,
    input_rate: u64,
    output_rate: u64,
    pending: Vec<f32>,
    /// Frames received so far.
    input_frames: u64,
    /// Frames that the filter has produced, including its delay.
    output_frames: u64,
}

impl Resampler {
    /// Converts `channel_count` channels from `input_rate` to `output_rate`. None may be zero.
    pub fn new(input_rate: u32, output_rate: u32, channel_count: usize) -> Self {
        let filter = Fft::new(
            input_rate as usize,
            output_rate as usize,
            CHUNK_FRAMES,
            channel_count,
            FixedSync::Input,
        )
        .expect("the sample rates are positive");
        Self {
            filter,
            channel_count,
            input_rate: input_rate.into(),
            output_rate: output_rate.into(),
            pending: Vec::new(),
            input_frames: 0,
            output_frames: 0,
        }
    }

    /// Returns the number of output frames for `frame_count` input frames.
    pub fn get_output_len(&self, frame_count: u64) -> u64 {
        frame_count.saturating_mul(self.output_rate).div_ceil(self.input_rate)
    }

    /// Resamples interleaved `samples`. If `is_last`, also flushes the filter.
    pub fn resample_block(&mut self, samples: &[f32], is_last: bool) -> Vec<f32> {
        self.pending.extend_from_slice(samples);
        self.input_frames += (samples.len() / self.channel_count) as u64;
        let start = self.filter.output_delay() as u64;
        let end = start + self.get_output_len(self.input_frames);
        let chunk_samples = CHUNK_FRAMES * self.channel_count;
        let mut result = Vec::new();
        while self.pending.len() >= chunk_samples || (is_last && self.output_frames < end) {
            self.pending.resize(self.pending.len().max(chunk_samples), 0.0);
            let input = InterleavedSlice::new(&self.pending, self.channel_count, CHUNK_FRAMES)
                .expect("a whole chunk is pending");
            let output = self
                .filter
                .process(&input, None)
                .expect("the chunk has the filter's size")
                .take_data();
            self.pending.drain(..chunk_samples);
            for frame in output.chunks(self.channel_count) {
                if (start..end).contains(&self.output_frames) {
                    result.extend_from_slice(frame);
                }
                self.output_frames += 1;
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn preserves_frequency_phase_and_duration() {
        let generate_tone = |rate: u32, frame_count: u32| -> Vec<f32> {
            (0..frame_count).map(|n| (n as f64 * 600.0 / f64::from(rate)).sin() as f32).collect()
        };
        for (input_rate, output_rate) in [(48000, 16000), (44100, 16000), (8000, 16000)] {
            let mut resampler = Resampler::new(input_rate, output_rate, 1);
            let mut result = Vec::new();
            for block in generate_tone(input_rate, input_rate / 2).chunks(700) {
                result.extend(resampler.resample_block(block, false));
            }
            result.extend(resampler.resample_block(&[], true));
            assert_eq!(result.len(), output_rate as usize / 2);
            // The delay is compensated to the nearest frame, and the phase advances 0.04 per frame.
            let errors = result
                .iter()
                .zip(generate_tone(output_rate, output_rate / 2))
                .map(|(a, b)| (a - b).abs());
            let max_error = errors.skip(500).take(7000).fold(0.0, f32::max);
            assert!(max_error < 0.04, "{input_rate} to {output_rate}: {max_error}");
        }
    }
}
