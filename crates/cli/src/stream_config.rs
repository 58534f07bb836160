//! Builds a stream and its chunk sizes from the streaming options.

use anyhow::Result;
use pulsenn::{Error, Model, Port, Stream, StreamBuilder, Tensor};

use crate::options::{Count, StreamOptions};
use crate::session::Session;
use crate::waveform::WaveformLayout;

/// Minimum samples in a default chunk of a waveform, which amortizes the overhead of a push.
const MIN_DEFAULT_CHUNK_SAMPLES: usize = 64;

/// The streaming options, with the tensors that they name loaded.
pub struct StreamConfig<'a> {
    options: &'a StreamOptions,
    dims: &'a [(String, Count)],
    pub constants: Vec<(String, Tensor)>,
    pub initial_states: Vec<(String, Tensor)>,
}

impl<'a> StreamConfig<'a> {
    pub fn new(session: &mut Session<'a>, options: &'a StreamOptions) -> Result<Self> {
        let constants = session.read_tensors(&options.constants)?;
        let initial_states = session.read_tensors(&options.initial)?;
        Ok(Self { options, dims: &session.options.dims, constants, initial_states })
    }

    pub fn create_builder(&self, model: &Model) -> StreamBuilder {
        let mut builder = model.stream();
        for (name, axis) in &self.options.axes {
            builder = builder.axis(name, *axis);
        }
        for (input, output) in &self.options.states {
            builder = builder.state(input, output);
        }
        for (name, value) in &self.constants {
            builder = builder.constant(name, value.clone());
        }
        for (name, value) in &self.initial_states {
            builder = builder.initial(name, value.clone());
        }
        if let Some(stft) = self.options.stft.clone() {
            let stft = stft.window(self.options.window.clone().unwrap_or_default());
            let stft = self.options.layout.iter().fold(stft, |stft, layout| stft.layout(layout));
            builder = builder.stft(stft.mask(self.options.mask));
        }
        self.dims.iter().fold(builder, |builder, (name, size)| builder.dim(name, size.0))
    }

    /// Builds the stream. An error that suggests a `stream(...)` call also names the CLI's options.
    pub fn build_stream(&self, model: &Model) -> Result<Stream, Error> {
        self.create_builder(model).build().map_err(|error| match error {
            Error::Input(message) if message.contains("stream(") => Error::Input(format!(
                "{message}; on the command line, write each entry as --axis INPUT=AXIS, --constant \
                 INPUT=FILE or --state INPUT=OUTPUT"
            )),
            other => other,
        })
    }

    /// Like [`build_stream`](Self::build_stream), for subcommands that also accept models that do
    /// not stream. The outer error means that explicit options do not match `model`, and the inner
    /// one is the reason why it does not stream.
    pub fn try_build_stream(&self, model: &Model) -> Result<Result<Stream, Error>> {
        let has_explicit_options = !self.options.axes.is_empty()
            || !self.options.states.is_empty()
            || self.options.stft.is_some();
        match self.build_stream(model) {
            Err(error @ Error::Input(_)) if has_explicit_options => Err(error.into()),
            result => Ok(result),
        }
    }

    /// Returns the samples per call of a stateful model's input `port`, if that is a waveform.
    pub fn get_window_len(&self, session: &Session<'_>, port: &Port) -> Option<usize> {
        let layout = WaveformLayout::from_port(port, None)?;
        let size = session.resolve_size(&port.shape.as_ref()?[layout.time_axis]);
        size.or(self.options.chunk.map(|chunk| chunk.0)).filter(|&size| size > 0)
    }

    /// Chooses the chunk size of each input of `stream`, in proportion to their hops.
    pub fn choose_schedule(&self, session: &Session<'_>, stream: &Stream) -> Result<ChunkSchedule> {
        let Some((port, &axis)) = stream.inputs().first().zip(stream.input_axes().first()) else {
            usage_error!("every input is a constant or a state, so there is nothing to push");
        };
        let requested_len = self.options.chunk.map(|chunk| chunk.0);
        let is_waveform = WaveformLayout::from_port(port, axis).is_some();
        let sample_rate =
            session.sample_rate.filter(|_| is_waveform && self.options.frame_rate.is_none());
        let frame_rate = self.options.frame_rate.or(sample_rate.map(f64::from));
        if axis.is_none() {
            let sample_count =
                sample_rate.and_then(|_| requested_len.or(self.get_window_len(session, port)));
            let chunk_lens = vec![sample_count.unwrap_or(1); stream.inputs().len()];
            return Ok(ChunkSchedule { chunk_lens, frame_rate });
        }
        let first_hop = stream.hop()[0].max(1);
        let min_len = if sample_rate.is_some() { MIN_DEFAULT_CHUNK_SAMPLES } else { 1 };
        let first_len = requested_len.unwrap_or(min_len.next_multiple_of(first_hop));
        if stream.hop().iter().any(|hop| !(first_len * hop).is_multiple_of(first_hop)) {
            usage_error!(
                "the inputs have different frame rates, so --chunk must be a multiple of {first_hop}"
            );
        }
        let chunk_lens = stream.hop().iter().map(|hop| first_len * hop / first_hop).collect();
        Ok(ChunkSchedule { chunk_lens, frame_rate })
    }
}

/// The size and real-time period of a stream's pushes.
pub struct ChunkSchedule {
    /// Frames per push of each input. One call of a stateful model counts as one frame, unless the
    /// input is a waveform.
    pub chunk_lens: Vec<usize>,
    /// Frames per second of the first input.
    pub frame_rate: Option<f64>,
}

impl ChunkSchedule {
    /// The signal duration of one push.
    pub fn period_seconds(&self) -> Option<f64> {
        Some(self.chunk_lens[0] as f64 / self.frame_rate?)
    }
}
