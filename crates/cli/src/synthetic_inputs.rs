//! Generates the inputs that the user does not provide, for benchmarking and checking a model.

use std::collections::HashMap;

use anyhow::Result;
use pulsenn::{Port, Size, Stream, Tensor, TensorView, frames};

use crate::options::MAX_SIZE;
use crate::session::Session;
use crate::stream_config::{ChunkSchedule, StreamConfig};
use crate::waveform::find_time_axis;

/// The default length of a synthetic signal in hops, and the default size of an unbound dim.
const DEFAULT_STEP_COUNT: usize = 64;

/// The sizes of symbolic dims, by name.
type DimSizes = HashMap<String, usize>;

/// Returns a usage error if input `name` of `shape` would exceed [`MAX_SIZE`] elements.
pub fn check_element_count(name: &str, shape: &[usize]) -> Result<()> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    if count.is_none_or(|count| count > MAX_SIZE) {
        usage_error!("input {name:?} would be {shape:?}, over the limit of {MAX_SIZE} elements");
    }
    Ok(())
}

/// Generates seeded noise for a float `port`, and otherwise ones, which are valid for most masks,
/// indices and lengths. `resolve_size` maps an axis and its declared size to its actual size.
fn generate_tensor(port: &Port, resolve_size: impl Fn(usize, &Size) -> usize) -> Result<Tensor> {
    let Some(shape) = &port.shape else {
        usage_error!("the model declares no shape for input {:?}: pass it with -i", port.name);
    };
    let shape: Vec<_> =
        shape.iter().enumerate().map(|(axis, declared)| resolve_size(axis, declared)).collect();
    check_element_count(&port.name, &shape)?;
    let seed = port.name.bytes().fold(0, |seed: u64, byte| seed.rotate_left(7) ^ u64::from(byte));
    let mut rng = fastrand::Rng::with_seed(seed);
    let next_value = || if port.dtype.is_float() { rng.f64() - 0.5 } else { 1.0 };
    Ok(Tensor::from_f64s(port.dtype, &shape, std::iter::repeat_with(next_value)))
}

/// Completes the user's inputs with synthetic ones of consistent sizes.
pub struct InputGenerator<'a> {
    session: &'a Session<'a>,
    config: &'a StreamConfig<'a>,
    provided: Vec<(String, Tensor)>,
    /// The dims that the shapes of `provided` bind.
    bound_dims: DimSizes,
}

impl<'a> InputGenerator<'a> {
    pub fn new(
        session: &'a Session<'a>,
        config: &'a StreamConfig<'a>,
        mut provided: Vec<(String, Tensor)>,
    ) -> Self {
        provided.extend(config.constants.iter().chain(&config.initial_states).cloned());
        let mut generator = Self { session, config, provided, bound_dims: HashMap::new() };
        for port in session.model.inputs() {
            let Some(tensor) = generator.find_provided(port) else { continue };
            for (declared, &size) in port.shape.iter().flatten().zip(tensor.shape()) {
                generator.bound_dims.insert(declared.to_string(), size);
            }
        }
        generator
    }

    fn find_provided(&self, port: &Port) -> Option<Tensor> {
        self.provided.iter().find(|(name, _)| *name == port.name).map(|(_, tensor)| tensor.clone())
    }

    /// Returns the size that the model or the user specifies, else the one in `defaults`, else 1.
    fn resolve_size(&self, size: &Size, defaults: &DimSizes) -> usize {
        let name = size.to_string();
        let fallback = self.bound_dims.get(&name).or(defaults.get(&name)).copied();
        self.session.resolve_size(size).or(fallback).unwrap_or(1)
    }

    /// Returns all inputs of a whole run. With a `stream`, a synthetic signal is `step_count` hops
    /// longer than its latency. Without one, `step_count` is the size of unbound dims.
    pub fn generate_inputs(
        &self,
        stream: Option<&Stream>,
        step_count: Option<usize>,
    ) -> Result<Vec<Tensor>> {
        let ports = self.session.model.inputs();
        let step_count = step_count.unwrap_or(DEFAULT_STEP_COUNT);
        let defaults = match stream {
            Some(stream) => {
                let latency = stream.outputs().iter().filter_map(|output| output.latency).max();
                let first_hop = stream.hop().first().map_or(1, |&hop| hop.max(1));
                let step_count = step_count + latency.unwrap_or(0).max(0) as usize / first_hop;
                self.bind_time_dims(stream, stream.hop().iter().map(|hop| hop * step_count))
            }
            None => ports.iter().flat_map(|port| bind_non_batch_dims(port, step_count)).collect(),
        };
        let resolve_size = |_, size: &Size| self.resolve_size(size, &defaults);
        let generate_input =
            |port| self.find_provided(port).map_or_else(|| generate_tensor(port, resolve_size), Ok);
        ports.iter().map(generate_input).collect()
    }

    /// Returns the inputs of one push to `stream`.
    pub fn generate_chunks(
        &self,
        stream: &Stream,
        schedule: &ChunkSchedule,
    ) -> Result<Vec<Tensor>> {
        let defaults = self.bind_time_dims(stream, schedule.chunk_lens.iter().copied());
        let generate_chunk = |(index, port): (usize, &Port)| {
            let (time_axis, chunk_len) = (stream.input_axes()[index], schedule.chunk_lens[index]);
            let resolve_size = |axis, size: &Size| match time_axis == Some(axis) {
                true => chunk_len,
                false => self.resolve_size(size, &defaults),
            };
            match (self.find_provided(port), time_axis) {
                (Some(tensor), Some(axis)) => Ok(frames::cut(tensor.view(), axis, 0..chunk_len)?),
                (Some(tensor), None) => Ok(tensor),
                (None, _) => generate_tensor(port, resolve_size),
            }
        };
        stream.inputs().iter().enumerate().map(generate_chunk).collect()
    }

    /// Binds the time dim of each input of `stream` to its entry of `frame_counts`, or for a
    /// stateful model to the samples per call.
    fn bind_time_dims(
        &self,
        stream: &Stream,
        frame_counts: impl Iterator<Item = usize>,
    ) -> DimSizes {
        let bind_dim = |(index, frame_count): (usize, usize)| {
            let (port, axis) = (&stream.inputs()[index], stream.input_axes()[index]);
            let shape = port.shape.as_ref()?;
            let size = match axis {
                Some(_) => frame_count,
                None => self.config.get_window_len(self.session, port)?,
            };
            Some((shape.get(find_time_axis(shape, axis)?)?.to_string(), size))
        };
        frame_counts.enumerate().filter_map(bind_dim).collect()
    }

    /// If any input is synthetic, adds to `error` that this may be its cause.
    pub fn annotate_error(&self, error: anyhow::Error) -> anyhow::Error {
        if self.session.model.inputs().iter().all(|port| self.find_provided(port).is_some()) {
            return error;
        }
        error.context("the model fails on synthetic inputs (see -i, --constant, --dim and --chunk)")
    }
}

/// Binds each dim of `port` to `size`, except a leading dim and those with "batch" in their name.
fn bind_non_batch_dims(port: &Port, size: usize) -> impl Iterator<Item = (String, usize)> {
    let shape = port.shape.as_deref().unwrap_or_default();
    let names = shape.iter().skip(usize::from(shape.len() > 1)).map(Size::to_string);
    names.filter(|name| !name.to_lowercase().contains("batch")).map(move |name| (name, size))
}

pub fn to_views(tensors: &[Tensor]) -> Vec<TensorView<'_>> {
    tensors.iter().map(Tensor::view).collect()
}
