//! The streaming short-time Fourier transform and its inverse.

use std::sync::Arc;

use pulsenn_graph::op::PadMode;
use pulsenn_stream::FrameQueue;
use realfft::num_complex::Complex32;
use realfft::{ComplexToReal, RealToComplex};

/// Both directions of one transform, for some channels.
#[derive(Clone)]
pub(super) struct Transform {
    window: Arc<[f32]>,
    hop: usize,
    forward: Arc<dyn RealToComplex<f32>>,
    inverse: Arc<dyn ComplexToReal<f32>>,
    samples: Vec<f32>,
    scratch: Vec<Complex32>,
    /// One frame's spectrum, which [`analyze_frame`](Self::analyse) fills and [`overlap_add`](Self::add) takes.
    pub bins: Vec<Complex32>,
    /// For each channel, the input from the sample `dropped_len` on.
    input: FrameQueue,
    dropped_len: usize,
    /// For each channel and then for the squared windows, the sums from the next frame's start on.
    sums: Vec<Vec<f32>>,
    /// Where those sums start, counted from half a frame before the first sample.
    start: usize,
}

impl Transform {
    /// Allocates for pushes of `reserved_len` samples.
    pub fn new(window: Vec<f32>, hop: usize, channels: usize, reserved_len: usize) -> Self {
        let size = window.len();
        let (forward, inverse) = pulsenn_cpu::plan_real_ffts(size);
        Self {
            scratch: vec![
                Complex32::ZERO;
                forward.get_scratch_len().max(inverse.get_scratch_len())
            ],
            samples: vec![0.0; size],
            bins: forward.make_output_vec(),
            input: FrameQueue::for_samples(channels, reserved_len + 2 * size),
            sums: vec![vec![0.0; size]; channels + 1],
            window: window.into(),
            hop,
            forward,
            inverse,
            dropped_len: 0,
            start: 0,
        }
    }

    pub fn reset(&mut self) {
        self.input.clear();
        self.sums.iter_mut().for_each(|sums| sums.fill(0.0));
        (self.dropped_len, self.start) = (0, 0);
    }

    pub fn state_bytes(&self) -> usize {
        (self.input.row_count() + self.sums.len()) * size_of_val(&*self.window)
    }

    pub fn hop(&self) -> usize {
        self.hop
    }

    /// The count of frames that have been overlap-added.
    pub fn get_added_frame_count(&self) -> usize {
        self.start / self.hop
    }

    /// The samples of each channel so far.
    pub fn length(&self) -> usize {
        self.dropped_len + self.input.len()
    }

    /// Takes the bytes of `[channels, samples]`.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.input.push_frames(bytes.len() / size_of::<f32>() / self.input.row_count(), bytes);
    }

    /// The count of frames that the input determines, or of all its frames if it `is_ended`.
    pub fn count_frames(&self, is_ended: bool) -> usize {
        let (size, length) = (self.window.len(), self.length());
        match is_ended {
            true if length > 0 => (length - size % 2) / self.hop + 1,
            _ if length <= size / 2 => 0,
            _ => (length + size / 2 - size) / self.hop + 1,
        }
    }

    /// Computes one frame. The signal is mirrored at its ends, as often as a short one needs.
    pub fn analyze_frame(&mut self, channel: usize, frame: usize) {
        let (input, length) = (self.input.row::<f32>(channel), self.length() as i64);
        let first = (frame * self.hop) as i64 - self.window.len() as i64 / 2;
        for ((sample, weight), index) in self.samples.iter_mut().zip(&*self.window).zip(first..) {
            let index = PadMode::Reflect.source_index(index, length as usize);
            *sample = weight * index.map_or(0.0, |index| input[index - self.dropped_len]);
        }
        // It fails only for buffers of another length than it was planned for.
        let _ =
            self.forward.process_with_scratch(&mut self.samples, &mut self.bins, &mut self.scratch);
    }

    /// Drops the input that no frame from this one on can need, even mirrored.
    pub fn release_input(&mut self, frame: usize) {
        let first_retained = (frame * self.hop).saturating_sub(self.window.len() / 2 + 1);
        let count =
            first_retained.min(self.length().saturating_sub(1)).saturating_sub(self.dropped_len);
        self.input.pop_frames(count);
        self.dropped_len += count;
    }

    /// Adds the next frame of a channel to the output.
    pub fn overlap_add(&mut self, channel: usize) {
        let size = self.window.len();
        // The imaginary parts of the first and last bin mean nothing. It drops them, and reports that.
        let _ =
            self.inverse.process_with_scratch(&mut self.bins, &mut self.samples, &mut self.scratch);
        let scale = (size as f32).recip();
        for ((sum, sample), weight) in
            self.sums[channel].iter_mut().zip(&self.samples).zip(&*self.window)
        {
            *sum += sample * weight * scale;
        }
    }

    /// Ends a frame that every channel has added, and gives the samples that no later one reaches.
    pub fn advance_frame(&mut self, output: &mut FrameQueue) {
        let squares = self.sums.last_mut().into_iter().flatten();
        squares.zip(&*self.window).for_each(|(sum, weight)| *sum += weight * weight);
        self.emit_samples(self.hop, output);
    }

    /// Appends the remaining samples to `output`, up to the length of the input.
    pub fn flush(&mut self, output: &mut FrameQueue) {
        let size = self.window.len();
        self.emit_samples((self.length() + size / 2).saturating_sub(self.start).min(size), output);
    }

    fn emit_samples(&mut self, count: usize, output: &mut FrameQueue) {
        let (size, length) = (self.window.len(), self.length());
        let clamp_position = |index: usize| index.saturating_sub(self.start).min(count);
        let range = clamp_position(size / 2)..clamp_position(size / 2 + length);
        let squares = &self.sums[output.row_count()][range.clone()];
        let start = output.grow(range.len());
        for (channel, sums) in self.sums[..output.row_count()].iter().enumerate() {
            let samples = output.row_mut::<f32>(channel)[start..].iter_mut();
            for ((sample, sum), &square) in samples.zip(&sums[range.clone()]).zip(squares) {
                *sample = if square > 1e-11 { sum / square } else { 0.0 };
            }
        }
        for sums in &mut self.sums {
            sums.copy_within(count.., 0);
            sums[size - count..].fill(0.0);
        }
        self.start += count;
    }
}
