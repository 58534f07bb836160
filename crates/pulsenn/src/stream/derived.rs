//! Streams that the engine derives from a whole-sequence model and its time axes.

use std::collections::BTreeSet;
use std::sync::Arc;

use pulsenn_graph::{Dim, ErrorKind, Graph, Type};
use pulsenn_onnx::Input;
use pulsenn_stream::{Limits, Plan, Runner, StagedStep, Timing};

use super::engine::RestoreFn;
use super::infer_roles::make_fixed_axis_error;
use super::request::{Request, Role, bind_dims};
use super::{StreamOutput, StreamPorts};
use crate::device::Program;
use crate::model::ModelInner;
use crate::offline::Chunking;
use crate::{Error, Model, Port, Result, StepTime, Tensor, TensorView, profile};

/// Sizes to try for the dims that the first push will fix: that of a batch, then an image's side.
const PLACEHOLDER_SIZES: [usize; 2] = [1, 256];

/// What the streams of one request share.
#[derive(Clone)]
pub(super) struct Analysis {
    plan: Arc<Plan<Program>>,
    ports: Arc<StreamPorts>,
    has_two_time_axes: bool,
}

#[derive(Clone)]
pub(super) struct DerivedStream {
    model: Model,
    request: Arc<Request>,
    limits: Limits,
    /// Whether some dims have placeholder sizes until the first push.
    is_provisional: bool,
    /// Whether any value of the graph has two axes that grow with the stream.
    pub has_two_time_axes: bool,
    runner: Runner<Program>,
}

/// Validates the time axes of `request`, and returns the other symbols that have no size yet.
fn find_unbound_symbols(model: &ModelInner, request: &Request) -> Result<BTreeSet<Arc<str>>> {
    if let Some(index) = request.roles.iter().position(|role| *role == Role::PerCall) {
        let name = &model.inputs[index].name;
        return Err(Error::Input(format!("input {name:?} needs a time axis or a constant value")));
    }
    let (mut symbols, mut lengths) = (BTreeSet::new(), BTreeSet::new());
    for (index, axis) in request.iter_streamed() {
        let (port, shape) = (&model.inputs[index], model.source.inputs()[index].shape.as_deref());
        let name = &port.name;
        let Some(dim) = shape.and_then(|shape| shape.get(axis)) else {
            return Err(Error::Input(format!("input {name:?}, {port}, has no axis {axis}")));
        };
        let length = dim.as_symbol().ok_or_else(|| make_fixed_axis_error(port, Some(axis)))?;
        if let Some(size) = request.dims.get(length) {
            return Err(Error::Input(format!(
                "{dim} is the length of input {name:?}, but dims fixes it at {size}"
            )));
        }
        lengths.insert(length.clone());
        symbols.extend(shape.into_iter().flatten().flat_map(Dim::symbols));
    }
    symbols.retain(|symbol| !lengths.contains(symbol) && !request.dims.contains_key(symbol));
    Ok(symbols)
}

/// The value of input `index` for the whole stream, or `None` if it is streamed.
fn get_constant(model: &ModelInner, request: &Request, index: usize) -> Result<Option<Tensor>> {
    match &request.roles[index] {
        Role::Constant(value) => Ok(Some(value.clone())),
        Role::ZeroState => {
            let port = &model.inputs[index];
            let sizes = port.shape.iter().flatten().map(|size| size.resolve(&request.dims));
            let shape = sizes.collect::<Option<Vec<_>>>().filter(|_| port.shape.is_some());
            let shape = shape.ok_or_else(|| {
                let name = &port.name;
                Error::Input(format!(
                    "state {name:?} is {port}: give its initial value or its dims"
                ))
            })?;
            Type::new(port.dtype, shape.iter().copied()).validate()?;
            Ok(Some(Tensor::zeros(port.dtype, &shape)))
        }
        _ => Ok(None),
    }
}

/// Imports the model with only the time axes of `request` symbolic.
fn import_graph(model: &ModelInner, request: &Request) -> Result<Graph> {
    let get_input = |(index, declared): (usize, &pulsenn_onnx::DeclaredPort)| {
        let ty = Type::new(declared.dtype, declared.shape.iter().flatten()).bind(&request.dims);
        Ok(get_constant(model, request, index)?.map_or(Input::Type(ty), Input::Constant))
    };
    let inputs = model.source.inputs().iter().enumerate().map(get_input);
    model.import_simplified(&inputs.collect::<Result<Vec<_>>>()?).map_err(|error| {
        let (requirement, remedy) = match error.kind {
            ErrorKind::NeedsSizes => {
                ("the stream's length", "Give it a fixed size or an integer scale")
            }
            ErrorKind::NeedsInput(_) => ("all of a streamed input", "Make that input a constant"),
            _ => return error.into(),
        };
        Error::NotStreamable(format!(
            "{error}, so it cannot stream: only the end determines {requirement}. {remedy}, or run \
             the model on the whole input"
        ))
    })
}

impl Analysis {
    /// Every dim of `request` but the time axes must have a size.
    fn new(model: &ModelInner, request: &Request) -> Result<Self> {
        let graph = import_graph(model, request)?;
        let plan =
            Plan::new(&graph, &request.roles.iter().map(Role::get_axis).collect::<Vec<_>>())?;
        let describe_output = |(port, timing): (&Port, &Option<Timing>)| match timing {
            None => StreamOutput::without_time_axis(&port.name, false),
            Some(timing) => StreamOutput {
                name: port.name.clone(),
                axis: Some(timing.axis),
                pushed: true,
                latency: Some(timing.latency),
                rate: Some(timing.rate),
                delays: timing.delays.clone(),
            },
        };
        let ports = StreamPorts {
            dims: request.dims.clone(),
            inputs: request.iter_streamed().map(|(index, _)| model.inputs[index].clone()).collect(),
            axes: request.iter_streamed().map(|(_, axis)| Some(axis)).collect(),
            hop: plan.hop(),
            outputs: model.outputs.iter().zip(plan.timings()).map(describe_output).collect(),
        };
        let count_time_axes =
            |value| graph.shape(value).iter().filter(|dim| dim.known().is_none()).count();
        let has_two_time_axes = graph.values().any(|value| count_time_axes(value) > 1);
        Ok(Self { plan: Arc::new(plan), ports: Arc::new(ports), has_two_time_axes })
    }

    /// The cached analysis of `request`, with placeholder sizes for `unbound_symbols`.
    fn get(
        model: &ModelInner,
        request: &Request,
        unbound_symbols: &BTreeSet<Arc<str>>,
    ) -> Result<Self> {
        let analyze_with = |size: usize| {
            let mut request = request.clone();
            request.dims.extend(unbound_symbols.iter().map(|symbol| (symbol.clone(), size.into())));
            let analyses = &model.stream_cache.analyses;
            analyses.get_or_try_insert_with(request, |request| Self::new(model, request))
        };
        match analyze_with(PLACEHOLDER_SIZES[0]) {
            Err(Error::Invalid(message)) if !unbound_symbols.is_empty() => {
                analyze_with(PLACEHOLDER_SIZES[1]).map_err(|_| {
                    Error::Input(format!(
                        "give the sizes of {unbound_symbols:?} as dims. With 1 for each, {message}"
                    ))
                })
            }
            result => result,
        }
    }
}

/// Returns the error that building a stream for `request` would, without compiling anything.
pub(super) fn validate_streamable(model: &ModelInner, request: &Request) -> Result<()> {
    Analysis::get(model, request, &find_unbound_symbols(model, request)?).map(drop)
}

impl DerivedStream {
    pub fn new(
        model: &Model,
        request: Request,
        limits: Limits,
    ) -> Result<(Arc<StreamPorts>, Self)> {
        let unbound_symbols = find_unbound_symbols(&model.0, &request)?;
        let Analysis { plan, ports, has_two_time_axes } =
            Analysis::get(&model.0, &request, &unbound_symbols)?;
        let (is_provisional, mut runner) = (!unbound_symbols.is_empty(), Runner::new(plan, limits));
        if !is_provisional {
            runner.prepare(&model.0.compiler)?;
        }
        let request = Arc::new(request);
        Ok((
            ports,
            Self {
                model: model.clone(),
                request,
                limits,
                is_provisional,
                has_two_time_axes,
                runner,
            },
        ))
    }

    /// Replaces the placeholder sizes by those of the first `chunks`.
    #[cold]
    fn bind_first_chunks(
        &mut self,
        chunks: &[TensorView<'_>],
        ports: &mut Arc<StreamPorts>,
    ) -> Result<()> {
        let mut request = Request::clone(&self.request);
        for ((index, axis), chunk) in self.request.iter_streamed().zip(chunks) {
            bind_dims(&self.model.0, index, *chunk, Some(axis), &mut request.dims)?;
        }
        (*ports, *self) =
            Self::new(&self.model, request, self.limits).map_err(Error::into_input_error)?;
        Ok(())
    }

    pub fn push(&mut self, chunks: &[TensorView<'_>], ports: &mut Arc<StreamPorts>) -> Result<()> {
        if self.is_provisional {
            self.bind_first_chunks(chunks, ports)?;
        }
        Ok(self.runner.push(&self.model.0.compiler, chunks)?)
    }

    pub fn enqueue_chunks(
        &mut self,
        chunks: &[TensorView<'_>],
        ports: &mut Arc<StreamPorts>,
    ) -> Result<()> {
        if self.is_provisional {
            self.bind_first_chunks(chunks, ports)?;
        }
        Ok(self.runner.enqueue_chunks(chunks)?)
    }

    pub fn stage_next_step(&mut self, restore: RestoreFn<'_>) -> Result<bool> {
        Ok(self.runner.stage_next_step(&self.model.0.compiler, restore)?)
    }

    pub fn staged_step(&mut self) -> Option<StagedStep<'_, Program>> {
        self.runner.staged_step()
    }

    pub fn collect_outputs(&mut self) -> Result<()> {
        Ok(self.runner.collect_outputs()?)
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn plan(&self) -> &Plan<Program> {
        self.runner.plan()
    }

    /// The indices of the inputs that are initial states, and that the caller gave no value.
    pub fn find_zero_states(&self) -> Vec<usize> {
        let roles = &self.request.roles;
        (0..roles.len()).filter(|&index| roles[index] == Role::ZeroState).collect()
    }

    pub fn finish(&mut self, ports: &StreamPorts) -> Result<()> {
        self.runner.finish(&self.model.0.compiler, |streamed| {
            let request = Request { dims: ports.dims.clone(), ..Request::clone(&self.request) };
            let (mut streamed, mut inputs) = (streamed.iter().cloned(), Vec::new());
            for index in 0..request.roles.len() {
                inputs.extend(
                    get_constant(&self.model.0, &request, index)?.or_else(|| streamed.next()),
                );
            }
            let views: Vec<_> = inputs.iter().map(Tensor::view).collect();
            // A chunked run would be a stream that ends here again.
            self.model.run_offline(&views, Chunking::Forbidden).map_err(|error| match error {
                Error::Invalid(message) => {
                    Error::Input(format!("the stream is too short to end: {message}"))
                }
                other => other,
            })
        })
    }

    pub fn get_output(&self, index: usize) -> Option<TensorView<'_>> {
        self.runner.output(index)
    }

    pub fn reset(&mut self) {
        self.runner.reset();
    }

    pub fn state_bytes(&self) -> usize {
        self.runner.state_bytes()
    }

    pub fn profile(
        &mut self,
        chunks: &[TensorView<'_>],
        ports: &mut Arc<StreamPorts>,
        repeat_count: u32,
    ) -> Result<Vec<StepTime>> {
        if self.is_provisional {
            self.bind_first_chunks(chunks, ports)?;
        }
        let (program, arena, write_inputs) = self.runner.warm_up(&self.model.0.compiler, chunks)?;
        profile::time_steps(program, arena, &[], repeat_count, write_inputs)
    }
}
