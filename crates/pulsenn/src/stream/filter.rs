//! A waveform stream as a plug-in host calls it: a block in, a block of the same size out.

use pulsenn_stream::FrameQueue;

use super::{Phase, Stream, StreamBuilder};
use crate::{Error, Result, TensorView};

/// The most channels. A longer axis holds features, not audio channels.
const MAX_CHANNELS: usize = 32;

/// Fills each block of samples at once, with the stream's result a constant [`delay`](Self::delay)
/// late. It allocates nothing, takes no lock and makes no system call, for blocks of any size.
///
/// ```no_run
/// # fn main() -> Result<(), pulsenn::Error> {
/// let model = pulsenn::Model::load("denoiser.onnx")?;
/// let mut filter = model.stream().filter(512)?;
/// let (input, mut output) = ([0.0; 480], [0.0; 480]);
/// filter.process(&input, &mut output)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Filter {
    stream: Stream,
    /// How the stream's input and its first output hold samples.
    layouts: [SampleLayout; 2],
    /// The samples in each call of a stateful model.
    call_len: Option<usize>,
    max_block: usize,
    delay: usize,
    chunk: Vec<f32>,
    /// For each channel, the samples that wait for the stream, and for the caller.
    input: FrameQueue,
    output: FrameQueue,
}

/// A tensor with a time axis, perhaps one of channels, and otherwise axes of 1.
#[derive(Clone)]
struct SampleLayout {
    shape: Vec<usize>,
    time_axis: usize,
    channels: usize,
}

impl SampleLayout {
    /// A stateful model's time axis is its longest.
    fn new(description: &str, shape: Vec<usize>, time_axis: Option<usize>) -> Result<Self> {
        let time_axis = time_axis.or((0..shape.len()).max_by_key(|&axis| shape[axis]));
        let others = (0..shape.len()).filter(|&axis| Some(axis) != time_axis && shape[axis] != 1);
        match (time_axis, &others.map(|axis| shape[axis]).collect::<Vec<_>>()[..]) {
            (Some(time_axis), []) => Ok(Self { shape, time_axis, channels: 1 }),
            (Some(time_axis), &[channels @ 2..=MAX_CHANNELS]) => {
                Ok(Self { shape, time_axis, channels })
            }
            _ => Err(Error::Input(format!(
                "{description} is not a waveform of up to {MAX_CHANNELS} channels: give a spectrum model an STFT"
            ))),
        }
    }

    /// Where a channel's samples lie in a tensor of `len` samples.
    fn iter_offsets(
        &self,
        channel: usize,
        len: usize,
    ) -> impl ExactSizeIterator<Item = usize> + use<> {
        let stride: usize = self.shape[self.time_axis + 1..].iter().product();
        let start = if stride > 1 { channel } else { channel * len };
        (0..len).map(move |sample| start + sample * stride)
    }
}

impl StreamBuilder {
    /// Makes the stream, for a host that gives and takes blocks of samples. Blocks of up to
    /// `max_block` samples run as one push, and longer ones are split.
    ///
    /// # Errors
    /// As [`build`](Self::build), and [`Error::Input`] unless the stream has one input, and a first
    /// output with a sample for each of its samples.
    pub fn filter(self, max_block: usize) -> Result<Filter> {
        let mut stream = self.max_chunk(max_block).build()?;
        let [input, output] = stream.infer_chunk_shapes("a filter")?;
        let (input_layout, output_layout, time_axis) =
            (&stream.inputs()[0], &stream.outputs()[0], stream.input_axes()[0]);
        let layouts = [
            SampleLayout::new(
                &format!("input {:?}, {input_layout},", input_layout.name),
                input,
                time_axis,
            )?,
            SampleLayout::new(
                &format!("output {:?}", output_layout.name),
                output,
                output_layout.axis,
            )?,
        ];
        let [input_len, output_len] = layouts.each_ref().map(|side| side.shape[side.time_axis]);
        let call_len = time_axis.is_none().then_some(input_len);
        let lead_lag_bounds = stream
            .engine
            .lead_lag_bounds(0)
            .filter(|_| call_len.is_none_or(|len| len > 0 && len == output_len));
        let [max_lead, max_lag] = lead_lag_bounds.ok_or_else(|| {
            Error::Input(format!(
                "a filter needs output {:?} to have a sample for each sample of the input",
                output_layout.name
            ))
        })?;
        let buffered_len = call_len.map_or(0, |len| len - 1);
        let (max_input_len, delay) = (max_block + buffered_len, max_lag + buffered_len);
        let mut filter = Filter {
            chunk: vec![0.0; max_input_len * layouts[0].channels],
            input: FrameQueue::for_samples(layouts[0].channels, max_input_len),
            output: FrameQueue::for_samples(layouts[1].channels, delay + max_lead + max_input_len),
            stream,
            layouts,
            call_len,
            max_block,
            delay,
        };
        filter.reset();
        Ok(filter)
    }
}

impl Filter {
    /// The samples by which the output is late, which a plug-in reports to its host. They are zeros
    /// at the start. What a stateful model delays inside its own state is additional.
    pub fn delay(&self) -> usize {
        self.delay
    }

    /// The channels of the input.
    pub fn input_channels(&self) -> usize {
        self.input.row_count()
    }

    /// The channels of the output.
    pub fn output_channels(&self) -> usize {
        self.output.row_count()
    }

    /// Takes a block and fills one of as many samples. Each holds its channels one after the other.
    ///
    /// # Errors
    /// [`Error::Input`] if the sizes do not fit, and nothing has changed. After any other error the
    /// output is silent, and the filter needs a [`reset`](Self::reset).
    pub fn process(&mut self, input: &[f32], output: &mut [f32]) -> Result<()> {
        let (input_layout, output_layout) = (self.input.row_count(), self.output.row_count());
        let len = input.len() / input_layout;
        if input.len() != len * input_layout || output.len() != len * output_layout {
            return Err(Error::Input(format!(
                "blocks of {} and {} samples are not equally long for {input_layout} and {output_layout} channels",
                input.len(),
                output.len()
            )));
        }
        for start in (0..len).step_by(self.max_block) {
            let count = self.max_block.min(len - start);
            let offset = self.input.grow(count);
            for (channel, samples) in input.chunks(len).enumerate() {
                self.input.row_mut(channel)[offset..].copy_from_slice(&samples[start..][..count]);
            }
            if let Err(error) = self.push_buffered() {
                output.fill(0.0);
                self.input.clear();
                self.stream.phase = Phase::Failed;
                return Err(error.into_fatal());
            }
            for (channel, samples) in output.chunks_mut(len).enumerate() {
                samples[start..][..count].copy_from_slice(&self.output.row(channel)[..count]);
            }
            self.output.pop_frames(count);
        }
        Ok(())
    }

    /// Pushes all the input that the stream can take.
    fn push_buffered(&mut self) -> Result<()> {
        let [input_layout, output_layout] = &mut self.layouts;
        while self.input.len() >= self.call_len.unwrap_or(1) {
            let len = self.call_len.unwrap_or(self.input.len());
            let chunk = &mut self.chunk[..len * input_layout.channels];
            for channel in 0..input_layout.channels {
                let queued =
                    input_layout.iter_offsets(channel, len).zip(self.input.row::<f32>(channel));
                queued.for_each(|(offset, &sample)| chunk[offset] = sample);
            }
            self.input.pop_frames(len);
            input_layout.shape[input_layout.time_axis] = len;
            let ready = self.stream.push(&[TensorView::new(&input_layout.shape, chunk)?])?;
            let samples =
                ready.get(0).and_then(|result| result.as_slice::<f32>()).unwrap_or_default();
            let sample_count = samples.len() / output_layout.channels;
            let start = self.output.grow(sample_count);
            for channel in 0..output_layout.channels {
                let queued = self.output.row_mut::<f32>(channel)[start..].iter_mut();
                queued
                    .zip(output_layout.iter_offsets(channel, sample_count))
                    .for_each(|(sample, offset)| *sample = samples[offset]);
            }
        }
        Ok(())
    }

    /// Starts a new signal.
    pub fn reset(&mut self) {
        self.stream.reset();
        self.input.clear();
        self.output.clear();
        self.output.grow(self.delay);
        for channel in 0..self.output.row_count() {
            self.output.row_mut(channel).fill(0.0f32);
        }
    }
}

impl std::fmt::Debug for Filter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Filter").field("delay", &self.delay).finish_non_exhaustive()
    }
}
