//! The options of a stream, and the choice of its engine.

use pulsenn_graph::{Bindings, CompactSort};
use pulsenn_stream::Limits;

use super::derived::DerivedStream;
use super::infer_roles::{Inference, infer_roles};
use super::request::{Request, Role};
use super::stateful::StatefulStream;
use super::stft::StftStream;
use super::{Engine, Phase, Stft, Stream};
use crate::{Error, Model, Port, Result, Size, Tensor};

/// Specifies how a model's inputs stream. It needs no options if the model's ports are unambiguous.
#[derive(Clone, Debug)]
#[must_use]
pub struct StreamBuilder {
    model: Model,
    axes: Vec<(String, usize)>,
    constants: Vec<(String, Tensor)>,
    states: Vec<(String, String)>,
    initial_states: Vec<(String, Tensor)>,
    dims: Vec<(String, usize)>,
    limits: Limits,
    stft: Option<Stft>,
}

impl StreamBuilder {
    pub(crate) fn new(model: Model) -> Self {
        let (axes, constants, states, initial_states, dims) = Default::default();
        let limits = Limits { max_chunk: None, capacity: None };
        Self { model, axes, constants, states, initial_states, dims, limits, stft: None }
    }

    /// Streams `input` of a whole-sequence model along `axis`.
    pub fn axis(mut self, input: &str, axis: usize) -> Self {
        self.axes.push((input.into(), axis));
        self
    }

    /// Sets `input` to `value` for the whole stream.
    pub fn constant(mut self, input: &str, value: Tensor) -> Self {
        self.constants.push((input.into(), value));
        self
    }

    /// Feeds `output` of a stateful model back to `input` on the next push.
    pub fn state(mut self, input: &str, output: &str) -> Self {
        self.states.push((input.into(), output.into()));
        self
    }

    /// Sets the state `input` to `value` for the first push. The default is zeros.
    pub fn initial(mut self, input: &str, value: Tensor) -> Self {
        self.initial_states.push((input.into(), value));
        self
    }

    /// Fixes the symbolic dim `name`, such as the batch, which the first push would otherwise fix.
    pub fn dim(mut self, name: &str, size: usize) -> Self {
        self.dims.push((name.into(), size));
        self
    }

    /// Prepares everything that a push of up to `frames` of the first streamed input needs, so that
    /// it allocates nothing, takes no lock and makes no system call. A longer push is split.
    pub fn max_chunk(mut self, frames: usize) -> Self {
        self.limits.max_chunk = Some(frames);
        self
    }

    /// Limits a growing cache, such as the KV cache of causal attention, to `frames`.
    pub fn capacity(mut self, frames: usize) -> Self {
        self.limits.capacity = Some(frames);
        self
    }

    /// Wraps a model from spectra to spectra in a short-time Fourier transform and its inverse.
    ///
    /// The stream then takes `float32[channels, samples]` under the name of the model's input, and
    /// gives as many samples under that of its first output. `max_chunk` counts samples.
    pub fn stft(mut self, stft: Stft) -> Self {
        self.stft = Some(stft);
        self
    }

    /// Creates the stream.
    ///
    /// # Errors
    /// [`Error::NotStreamable`] if an output needs the whole input, and [`Error::Input`] if the
    /// options do not match the model or are ambiguous.
    pub fn build(mut self) -> Result<Stream> {
        if self.limits.max_chunk == Some(0) || self.limits.capacity == Some(0) {
            return Err(Error::Input("max_chunk and capacity must be at least 1".into()));
        }
        if let Some(stft) = self.stft.take() {
            let max_samples = self.limits.max_chunk;
            self.limits.max_chunk = max_samples.map(|count| stft.get_max_frame_count(count));
            let (ports, engine) = StftStream::new(self.build()?, &stft, max_samples)?;
            return Ok(Stream { ports, engine: Engine::Stft(engine.into()), phase: Phase::Open });
        }
        let tensor_names = self.constants.iter().chain(&self.initial_states).map(|entry| &*entry.0);
        let axis_names = self.axes.iter().map(|entry| &*entry.0);
        let state_names = self.states.iter().map(|entry| &*entry.0);
        self.model = self.model.with_inputs(tensor_names.chain(axis_names).chain(state_names))?;

        let (roles, dims) = (self.assign_roles()?, self.resolve_dims()?);
        let Inference { roles, stateful_call } =
            match self.axes.is_empty() && self.states.is_empty() {
                true => infer_roles(&self.model, roles, &dims)?,
                false => Inference { roles, stateful_call: None },
            };
        self.build_with_roles(roles, dims).map_err(|error| match (error, stateful_call) {
            (Error::NotStreamable(message), Some(call)) => Error::NotStreamable(format!(
                "{message}. To run each push as a separate call, which does not equal the whole \
                 run, use stream({call})"
            )),
            (error, _) => error,
        })
    }

    fn build_with_roles(&self, mut roles: Vec<Role>, dims: Bindings) -> Result<Stream> {
        let model = &self.model.0;
        let mut initial_states = vec![None; model.inputs.len()];
        for (name, value) in &self.initial_states {
            let index = Port::find(&model.inputs, name)?;
            if !matches!(roles[index], Role::State(_) | Role::ZeroState) {
                return Err(Error::Input(format!("{name:?} has an initial value but is no state")));
            }
            model.inputs[index].validate(value.dtype(), value.shape())?;
            initial_states[index] = Some(value.clone());
        }
        for (role, value) in roles.iter_mut().zip(&initial_states) {
            if let (Role::ZeroState, Some(value)) = (&role, value) {
                *role = Role::Constant(value.clone());
            }
        }
        let request = Request::new(model, roles, dims)?;
        let (ports, engine) = if request.iter_streamed().next().is_some() {
            let (ports, engine) = DerivedStream::new(&self.model, request, self.limits)?;
            (ports, Engine::Derived(engine))
        } else {
            let capacity = self.limits.capacity;
            let (ports, engine) =
                StatefulStream::new(&self.model, request, initial_states, capacity)?;
            (ports, Engine::Stateful(engine))
        };
        Ok(Stream { ports, engine, phase: Phase::Open })
    }

    /// The role that the options give each input. It is [`Role::PerCall`] where they give none.
    fn assign_roles(&self) -> Result<Vec<Role>> {
        let model = &self.model.0;
        if !self.axes.is_empty() && !self.states.is_empty() {
            return Err(Error::Input(
                "give axes for a whole-sequence model or state for a stateful one, not both".into(),
            ));
        }
        let mut roles = vec![Role::PerCall; model.inputs.len()];
        let mut assign_role = |name: &str, role: Role| match std::mem::replace(
            &mut roles[Port::find(&model.inputs, name)?],
            role,
        ) {
            Role::PerCall => Ok(()),
            _ => Err(Error::Input(format!("input {name:?} is given twice"))),
        };
        for (name, axis) in &self.axes {
            assign_role(name, Role::Streamed(*axis))?;
        }
        for (name, value) in &self.constants {
            assign_role(name, Role::Constant(value.clone()))?;
        }
        for (name, output) in &self.states {
            assign_role(name, Role::State(Port::find(&model.outputs, output)?))?;
        }
        Ok(roles)
    }

    /// The sizes that the options give, whose names must be those of the model's input dims.
    fn resolve_dims(&self) -> Result<Bindings> {
        let sizes = self.model.inputs().iter().flat_map(|port| port.shape.iter().flatten());
        let mut names: Vec<_> = sizes
            .filter_map(|size| if let Size::Named(name) = size { Some(name) } else { None })
            .collect();
        names.compact_sort_by(Ord::cmp);
        names.dedup();
        let mut dims = Bindings::new();
        for (name, size) in &self.dims {
            if !names.contains(&name) {
                return Err(Error::Input(format!("{name:?} is not one of the dims {names:?}")));
            }
            dims.insert(name.as_str().into(), (*size).into());
        }
        Ok(dims)
    }
}
