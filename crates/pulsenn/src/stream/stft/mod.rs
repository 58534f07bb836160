//! A spectrum model between a short-time Fourier transform and its inverse: a stream of samples.

mod layout;
mod settings;
mod transform;

use std::sync::Arc;

use layout::Layout;
use pulsenn_stream::{FrameQueue, StagedStep};
use realfft::num_complex::Complex32;
pub use settings::{Stft, Window};
use transform::Transform;

use super::engine::RestoreFn;
use super::{Ready, Stream, StreamOutput, StreamPorts};
use crate::device::Program;
use crate::{DType, Error, Model, Port, Result, Size, StepTime, TensorView};

/// The most frames that one push gives a whole-sequence model, which bounds the memory of a long one.
const MAX_FRAMES: usize = 256;
/// The most samples that are set aside for a push, over all channels.
const MAX_RESERVED_SAMPLES: usize = 1 << 28;

#[derive(Clone)]
pub(super) struct StftStream {
    inner: Stream,
    /// The input and the first output of `inner`.
    layouts: [Layout; 2],
    /// The frames in each call of a stateful model.
    call_frame_count: Option<usize>,
    mask: bool,
    transform: Transform,
    /// The frames that `inner` has been given.
    pushed_frame_count: usize,
    /// Whether it is in the middle of a push.
    is_push_pending: bool,
    chunk: FrameQueue,
    /// The spectra whose results are to come, where those need them.
    pending_spectra: Option<FrameQueue>,
    /// This call's samples, as `[channels, samples]`.
    samples: FrameQueue,
    lag: Option<usize>,
}

impl Stft {
    /// The most frames that a push of this many samples brings.
    pub(super) fn get_max_frame_count(&self, samples: usize) -> usize {
        samples.div_ceil(self.hop.max(1)).min(MAX_FRAMES)
    }
}

impl StftStream {
    pub fn new(
        mut inner: Stream,
        stft: &Stft,
        max_chunk: Option<usize>,
    ) -> Result<(Arc<StreamPorts>, Self)> {
        let window = stft.compute_window()?;
        let [input, output] = inner.infer_chunk_shapes("an STFT")?;
        let (port, result) = (&inner.inputs()[0], &inner.outputs()[0]);
        let time = [inner.input_axes()[0], result.axis];
        let letters =
            stft.layout.as_deref().map(|text| text.split_once(':').unwrap_or((text, text)));
        let (letters, bins) = (letters.unzip(), stft.get_bin_count());
        let layouts = [
            Layout::new(&format!("input {:?}", port.name), &input, time[0], bins, letters.0)?,
            Layout::new(&format!("output {:?}", result.name), &output, time[1], bins, letters.1)?,
        ];
        let (channels, call_frame_count) =
            (layouts[0].get_size(b'b'), time[0].is_none().then(|| layouts[0].get_size(b't')));
        if layouts[1].get_size(b'b') != channels
            || call_frame_count
                .map_or(result.rate != Some((1, 1)), |frames| layouts[1].get_size(b't') != frames)
        {
            return Err(Error::Input(format!(
                "output {:?} must have a frame for each frame and channel of the input",
                result.name
            )));
        }
        let lag = inner.engine.lead_lag_bounds(0).map(|lead_lag_bounds| {
            lead_lag_bounds[1] + call_frame_count.map_or(0, |frames| frames - 1)
        });
        if inner.engine.lead_lag_bounds(0).is_some_and(|lead_lag_bounds| lead_lag_bounds[0] > 0) {
            return Err(Error::Input(format!(
                "output {:?} has more frames than the input",
                result.name
            )));
        }
        let frames = max_chunk.map_or(0, |samples| stft.get_max_frame_count(samples) + 1)
            + call_frame_count.unwrap_or(0);
        let pending_frame_count = frames + max_chunk.and(lag).unwrap_or(0);
        let reserved_len =
            max_chunk.unwrap_or(0).saturating_add(pending_frame_count * stft.hop + stft.size);
        if reserved_len.saturating_mul(channels) > MAX_RESERVED_SAMPLES {
            return Err(Error::Input(format!(
                "max_chunk needs a buffer past the limit of {MAX_RESERVED_SAMPLES} samples"
            )));
        }
        let latency = result.latency.unwrap_or(0) * stft.hop as i64;
        let framing_latency =
            (stft.size - 1 + call_frame_count.map_or(0, |frames| frames - 1) * stft.hop) as i64;
        let delays =
            result.delays.iter().map(|(name, frames)| (name.clone(), frames * stft.hop as i64));
        let ports = StreamPorts {
            dims: inner.ports.dims.clone(),
            inputs: vec![Port {
                shape: Some(vec![Size::Fixed(channels), Size::Named("samples".into())]),
                ..port.clone()
            }],
            axes: vec![Some(1)],
            hop: vec![stft.hop * call_frame_count.unwrap_or(inner.hop()[0])],
            outputs: vec![StreamOutput {
                name: result.name.clone(),
                axis: Some(1),
                pushed: true,
                latency: Some(framing_latency + latency),
                rate: Some((1, 1)),
                delays: [("STFT".into(), framing_latency)].into_iter().chain(delays).collect(),
            }],
        };
        let pending_spectra = (stft.mask || !layouts[1].is_complex()).then(|| {
            let mut queue = FrameQueue::new(DType::F32, vec![0, 2], 0);
            queue.reserve(pending_frame_count * channels * bins);
            queue
        });
        let engine = Self {
            transform: Transform::new(window, stft.hop, channels, reserved_len),
            chunk: FrameQueue::for_samples(1, frames * channels * bins * 2),
            pending_spectra,
            samples: FrameQueue::for_samples(channels, reserved_len),
            lag: lag.map(|frames| stft.size - 1 + frames * stft.hop),
            mask: stft.mask,
            pushed_frame_count: 0,
            is_push_pending: false,
            inner,
            layouts,
            call_frame_count,
        };
        Ok((ports.into(), engine))
    }

    pub fn model(&self) -> &Model {
        self.inner.engine.model()
    }

    pub fn push(&mut self, chunks: &[TensorView<'_>]) -> Result<()> {
        self.enqueue_chunks(chunks)?;
        self.push_frames(false)?;
        self.samples.make_contiguous();
        Ok(())
    }

    pub fn enqueue_chunks(&mut self, chunks: &[TensorView<'_>]) -> Result<()> {
        let (dtype, shape, channels) =
            (chunks[0].dtype(), chunks[0].shape(), self.samples.row_count());
        if dtype != DType::F32 || shape.len() != 2 || shape[0] != channels {
            let name = &self.inner.inputs()[0].name;
            return Err(Error::Input(format!(
                "input {name:?} must be float32[{channels}, samples], got {dtype}{shape:?}"
            )));
        }
        self.samples.clear();
        self.transform.extend(chunks[0].bytes());
        Ok(())
    }

    /// Runs every frame that is at hand through the model.
    fn push_frames(&mut self, is_ended: bool) -> Result<()> {
        while self.prepare_next_chunk(is_ended) {
            let chunk = TensorView::new(&self.layouts[0].shape, self.chunk.row::<f32>(0))?;
            self.inner.push(&[chunk]).map_err(Error::into_fatal)?;
            self.synthesize_samples();
        }
        Ok(())
    }

    pub fn stage_next_step(&mut self, restore: RestoreFn<'_>) -> Result<bool> {
        loop {
            if self.is_push_pending
                && self.inner.engine.stage_next_step(restore).map_err(Error::into_fatal)?
            {
                return Ok(true);
            }
            if std::mem::take(&mut self.is_push_pending) {
                self.synthesize_samples();
            }
            if !self.prepare_next_chunk(false) {
                self.samples.make_contiguous();
                return Ok(false);
            }
            let chunk = TensorView::new(&self.layouts[0].shape, self.chunk.row::<f32>(0))?;
            self.inner
                .engine
                .enqueue_chunks(&[chunk], &mut self.inner.ports, restore)
                .map_err(Error::into_fatal)?;
            self.is_push_pending = true;
        }
    }

    pub fn staged_step(&mut self) -> Option<StagedStep<'_, Program>> {
        self.inner.engine.staged_step()
    }

    pub fn collect_outputs(&mut self) -> Result<()> {
        self.inner.engine.collect_outputs()
    }

    /// Computes the model's next input, if there are frames for one. Silence fills up a last call.
    fn prepare_next_chunk(&mut self, is_ended: bool) -> bool {
        let remaining_count =
            self.transform.count_frames(is_ended).saturating_sub(self.pushed_frame_count);
        let frames = self.call_frame_count.unwrap_or(remaining_count.min(MAX_FRAMES));
        if remaining_count == 0 || (remaining_count < frames && !is_ended) {
            return false;
        }
        let layout = &mut self.layouts[0];
        layout.set_frames(frames);
        self.chunk.clear();
        self.chunk.grow(layout.shape.iter().product());
        let chunk = self.chunk.row_mut::<f32>(0);
        chunk.fill(0.0);
        for frame in 0..frames.min(remaining_count) {
            for channel in 0..self.samples.row_count() {
                self.transform.analyze_frame(channel, self.pushed_frame_count + frame);
                let bins = &self.transform.bins;
                layout
                    .get_frame_layout(channel, frame)
                    .write(&bins[..layout.get_size(b'f')], chunk);
                if let Some(pending_spectra) = &mut self.pending_spectra {
                    let start = pending_spectra.grow(bins.len());
                    let queued = pending_spectra.row_mut::<[f32; 2]>(0)[start..].iter_mut();
                    queued.zip(bins).for_each(|(parts, bin)| *parts = [bin.re, bin.im]);
                }
            }
        }
        self.pushed_frame_count += frames.min(remaining_count);
        self.transform.release_input(self.pushed_frame_count);
        true
    }

    /// Overlap-adds the frames of the model's last output into `samples`.
    fn synthesize_samples(&mut self) {
        let Some(result) = Ready(&self.inner).get(0) else { return };
        let (layout, tensor) = (&mut self.layouts[1], result.as_slice().unwrap_or_default());
        layout.shape.copy_from_slice(result.shape());
        let (count, is_complex) = (layout.get_size(b'f'), layout.is_complex());
        for frame in 0..layout.get_size(b't').min(
            self.pushed_frame_count
                - self.transform.get_added_frame_count().min(self.pushed_frame_count),
        ) {
            for channel in 0..self.samples.row_count() {
                let (frame_layout, bins) =
                    (layout.get_frame_layout(channel, frame), &mut self.transform.bins);
                bins[count..].fill(Complex32::ZERO);
                let pending_spectra =
                    self.pending_spectra.as_ref().map(|queue| queue.row::<[f32; 2]>(0));
                for (index, bin) in bins[..count].iter_mut().enumerate() {
                    let new = frame_layout.read(tensor, index);
                    *bin = match pending_spectra
                        .map(|parts| Complex32::new(parts[index][0], parts[index][1]))
                    {
                        Some(input_bin) if self.mask => input_bin * new,
                        Some(input_bin) if !is_complex && input_bin != Complex32::ZERO => {
                            input_bin / input_bin.norm() * new
                        }
                        _ => new,
                    };
                }
                self.pending_spectra
                    .iter_mut()
                    .for_each(|pending_spectra| pending_spectra.pop_frames(bins.len()));
                self.transform.overlap_add(channel);
            }
            self.transform.advance_frame(&mut self.samples);
        }
    }

    pub fn finish(&mut self) -> Result<()> {
        self.samples.clear();
        self.push_frames(true)?;
        self.inner.finish().map_err(Error::into_fatal)?;
        self.synthesize_samples();
        self.transform.flush(&mut self.samples);
        self.samples.make_contiguous();
        Ok(())
    }

    pub fn get_output(&self, index: usize) -> Option<TensorView<'_>> {
        self.samples.view().filter(|_| index == 0)
    }

    pub fn reset(&mut self) {
        self.inner.reset();
        self.transform.reset();
        self.pending_spectra.iter_mut().for_each(FrameQueue::clear);
        (self.pushed_frame_count, self.is_push_pending) = (0, false);
    }

    pub fn state_bytes(&self) -> usize {
        self.inner.state_bytes() + self.transform.state_bytes()
    }

    pub fn lead_lag_bounds(&self) -> Option<[usize; 2]> {
        Some([0, self.lag?])
    }

    /// The model's steps for the frames of these samples.
    pub fn profile(&mut self, chunks: &[TensorView<'_>], repeats: u32) -> Result<Vec<StepTime>> {
        self.enqueue_chunks(chunks)?;
        let frames = (self.transform.length() / self.transform.hop()).clamp(1, MAX_FRAMES);
        self.layouts[0].set_frames(self.call_frame_count.unwrap_or(frames));
        let chunk = crate::Tensor::zeros(DType::F32, &self.layouts[0].shape);
        self.inner.profile(&[chunk.view()], repeats)
    }
}
