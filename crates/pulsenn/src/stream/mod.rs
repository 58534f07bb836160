//! Streams: the state of one signal, which a model processes chunk by chunk.

mod batch;
mod builder;
mod cache;
mod derived;
mod engine;
mod filter;
mod infer_roles;
mod request;
mod stateful;
mod stft;

use std::sync::Arc;

pub use batch::Batch;
pub use builder::StreamBuilder;
pub(crate) use cache::StreamCache;
use engine::Engine;
pub use filter::Filter;
pub(crate) use infer_roles::find_time_axis;
pub use stft::{Stft, Window};

use crate::{DType, Error, Port, Result, Size, StepTime, Tensor, TensorView};

/// The state of one signal. A clone is an independent snapshot that shares the weights.
#[derive(Clone)]
pub struct Stream {
    ports: Arc<StreamPorts>,
    engine: Engine,
    phase: Phase,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Open,
    Finished,
    /// A step failed halfway, so the state is not that of any input.
    Failed,
}

/// The inputs and outputs of a stream.
struct StreamPorts {
    /// The sizes of the dims that are fixed.
    dims: pulsenn_graph::Bindings,
    inputs: Vec<Port>,
    axes: Vec<Option<usize>>,
    hop: Vec<usize>,
    outputs: Vec<StreamOutput>,
}

/// One output of a stream.
#[derive(Clone, Debug)]
pub struct StreamOutput {
    /// The name in the model's file.
    pub name: String,
    /// The time axis. `None` for an output that only `finish` gives, and for stateful models.
    pub axis: Option<usize>,
    /// Whether `push` gives it.
    pub pushed: bool,
    /// Frames of the first streamed input that it waits for.
    pub latency: Option<i64>,
    /// Output frames for input frames, as a reduced fraction.
    pub rate: Option<(usize, usize)>,
    /// The nodes that the latency comes from, with each one's share in input frames.
    pub delays: Vec<(String, i64)>,
}

impl StreamOutput {
    fn without_time_axis(name: &str, pushed: bool) -> Self {
        Self { name: name.into(), axis: None, pushed, latency: None, rate: None, delays: vec![] }
    }
}

/// What a call gave. It borrows the stream's buffers.
#[derive(Clone, Copy, Debug)]
pub struct Ready<'a>(&'a Stream);

impl<'a> Ready<'a> {
    /// By index into [`Stream::outputs`]. `None` for outputs that this call does not give.
    pub fn get(&self, output: usize) -> Option<TensorView<'a>> {
        let is_ended =
            self.0.phase == Phase::Finished && matches!(self.0.engine, Engine::Stateful(_));
        self.0.engine.get_output(output).filter(|_| !is_ended)
    }

    /// The outputs that this call gives, with their names, in the model's order.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, TensorView<'a>)> + use<'a> {
        let ready = *self;
        let outputs = self.0.outputs().iter().enumerate();
        outputs.filter_map(move |(index, output)| Some((output.name.as_str(), ready.get(index)?)))
    }
}

impl Stream {
    /// The inputs that `push` takes, in the model's order.
    pub fn inputs(&self) -> &[Port] {
        &self.ports.inputs
    }

    /// The time axis of each of `inputs`. All `None` for a stateful model, where a push is one call.
    pub fn input_axes(&self) -> &[Option<usize>] {
        &self.ports.axes
    }

    /// The model's outputs that are not state, in its order.
    pub fn outputs(&self) -> &[StreamOutput] {
        &self.ports.outputs
    }

    /// The frames of each of `inputs` in the smallest whole step.
    pub fn hop(&self) -> &[usize] {
        &self.ports.hop
    }

    /// The size of what the stream carries from one step to the next.
    pub fn state_bytes(&self) -> usize {
        self.engine.state_bytes()
    }

    /// Takes a chunk of each of [`inputs`](Self::inputs), and gives the frames that are now final.
    ///
    /// # Errors
    /// After an [`Error::Input`] the stream is as it was. After any other error it needs a
    /// [`reset`](Self::reset).
    pub fn push(&mut self, chunks: &[TensorView<'_>]) -> Result<Ready<'_>> {
        self.validate_chunks(chunks)?;
        let result = self.engine.push(chunks, &mut self.ports);
        self.update_phase(result, Phase::Open)
    }

    /// Ends the input, and gives the remaining frames and the outputs that have no time axis.
    ///
    /// # Errors
    /// [`Error::Input`] if the model has no result for inputs of these lengths. More can then be pushed.
    pub fn finish(&mut self) -> Result<Ready<'_>> {
        self.validate_open()?;
        let result = self.engine.finish(&self.ports);
        self.update_phase(result, Phase::Finished)
    }

    /// Starts a new signal. The stream keeps its memory.
    pub fn reset(&mut self) {
        self.phase = Phase::Open;
        self.engine.reset();
    }

    /// Times each step of the plan that a steady push of these chunks runs. Works on a clone.
    pub fn profile(&self, chunks: &[TensorView<'_>], repeats: u32) -> Result<Vec<StepTime>> {
        let mut clone = self.clone();
        clone.reset();
        clone.validate_chunks(chunks)?;
        clone.engine.profile(chunks, &mut clone.ports, repeats)
    }

    /// The model's input and output for each state of a stateful model.
    pub(crate) fn state_ports(&self) -> &[(usize, usize)] {
        match &self.engine {
            Engine::Stateful(engine) => engine.state_ports(),
            _ => &[],
        }
    }

    /// The model's inputs that are states, or initial states without a value from the caller.
    pub(crate) fn find_state_inputs(&self) -> Vec<usize> {
        match &self.engine {
            Engine::Derived(engine) => engine.find_zero_states(),
            _ => self.state_ports().iter().map(|&(input, _)| input).collect(),
        }
    }

    /// Whether a value of the model relates every frame to every other, as attention scores do.
    pub(crate) fn has_attention_over_time(&self) -> bool {
        matches!(&self.engine, Engine::Derived(engine) if engine.has_two_time_axes)
    }

    /// The shapes of the only input and the first output, with no frames where they have a time
    /// axis. Dims that are still open become 1, and the stream goes back to its start.
    fn infer_chunk_shapes(&mut self, purpose: &str) -> Result<[Vec<usize>; 2]> {
        let make_error = |description: &str| {
            Error::Input(format!("{purpose} needs a stream with {description}"))
        };
        let [Port { dtype: DType::F32, shape: Some(shape), .. }] = self.inputs() else {
            return Err(make_error(
                "one input, of float32 and a stated rank: make the others constants",
            ));
        };
        let size = |(axis, size): (usize, &Size)| match size {
            _ if self.input_axes()[0] == Some(axis) => 0,
            _ => size.resolve(&self.ports.dims).unwrap_or(1),
        };
        let input: Vec<_> = shape.iter().enumerate().map(size).collect();
        pulsenn_graph::Type::new(DType::F32, input.iter().copied()).validate()?;
        self.reset();
        let ready = self.push(&[Tensor::zeros(DType::F32, &input).view()])?;
        let output = ready.get(0).filter(|output| output.dtype() == DType::F32);
        let output = output.ok_or_else(|| make_error("frames of float32 as its first output"))?;
        let shapes = [input, output.shape().to_vec()];
        self.reset();
        Ok(shapes)
    }

    fn validate_open(&self) -> Result<()> {
        let description = match self.phase {
            Phase::Open => return Ok(()),
            Phase::Finished => "has finished",
            Phase::Failed => "has failed",
        };
        Err(Error::Input(format!("the stream {description}: call reset to start a new signal")))
    }

    fn validate_chunks(&self, chunks: &[TensorView<'_>]) -> Result<()> {
        self.validate_open()?;
        if chunks.len() == self.inputs().len() {
            return Ok(());
        }
        let names: Vec<_> = self.inputs().iter().map(|port| &port.name).collect();
        Err(Error::Input(format!("the stream takes the inputs {names:?}, got {}", chunks.len())))
    }

    fn update_phase(&mut self, result: Result<()>, next: Phase) -> Result<Ready<'_>> {
        match result {
            Ok(()) => self.phase = next,
            Err(Error::Input(_)) => {}
            Err(_) => self.phase = Phase::Failed,
        }
        result.map(|()| Ready(self))
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
