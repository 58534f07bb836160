//! Runs on whole inputs, with a cached plan for each recent set of shapes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pulsenn_graph::sync::{self, Mutex};
use pulsenn_graph::{BufferPool, ErrorKind, Graph};
use pulsenn_onnx::Input;
use pulsenn_stream::LruCache;

use crate::chunked::ChunkedRun;
use crate::device::{Arena, Program, Run};
use crate::model::ModelInner;
use crate::specialize::{self, InputDims, SpecializedGraph};
use crate::{DType, Model, Result, StepTime, Tensor, TensorView, profile};

/// Plans that are cached whatever their size. They share their weights and arena.
pub(crate) const MIN_CACHED_PLANS: usize = 32;
/// More are cached while all take no more than this. It holds every length of a sentence.
const MAX_CACHED_BYTES: usize = 128 << 20;
/// The least that a plan counts for, which bounds the linear search among small ones.
const MIN_PLAN_BYTES: usize = MAX_CACHED_BYTES / 1024;

/// Whether a long input may run as a [`ChunkedRun`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Chunking {
    Allowed,
    Forbidden,
}

pub(crate) struct OfflinePlans {
    /// Whether the model has been found to need [stages](crate::dynamic_shapes).
    is_staged: AtomicBool,
    /// The graph for the declared, symbolic shapes, if the file states every rank.
    symbolic_graph: OnceLock<Option<pulsenn_graph::Result<Graph>>>,
    plans: LruCache<Vec<Input>, Arc<OfflinePlan>>,
    /// The arena of the last run, unless a run is using it.
    free_arena: Mutex<Option<Arena>>,
}

pub(crate) struct OfflinePlan {
    outputs: Vec<OutputBuffer>,
    method: Method,
}

/// The type of an output, and the memory of the last one that the caller dropped.
struct OutputBuffer {
    dtype: DType,
    shape: Vec<usize>,
    pool: BufferPool,
}

enum Method {
    SinglePass(Box<Program>),
    Chunked(ChunkedRun),
}

impl OfflinePlans {
    pub fn new(is_staged: bool) -> Self {
        Self {
            is_staged: is_staged.into(),
            symbolic_graph: OnceLock::new(),
            plans: LruCache::with_budget(MIN_CACHED_PLANS, MAX_CACHED_BYTES),
            free_arena: Mutex::default(),
        }
    }

    /// The plan for `inputs`, or `None` for a model that runs in stages.
    pub fn get_plan(
        &self,
        model: &Model,
        inputs: &[TensorView<'_>],
        chunking: Chunking,
    ) -> Result<Option<Arc<OfflinePlan>>> {
        if self.is_staged.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let cached_plan = self.plans.find(|signature, plan| {
            specialize::matches_signature(signature, inputs)
                && (chunking == Chunking::Allowed || matches!(plan.method, Method::SinglePass(_)))
        });
        if cached_plan.is_some() {
            return Ok(cached_plan);
        }
        let Some(SpecializedGraph { signature, graph }) = self.specialize(&model.0, inputs)? else {
            self.is_staged.store(true, Ordering::Relaxed);
            return Ok(None);
        };
        let chunked_run =
            (chunking == Chunking::Allowed).then(|| ChunkedRun::plan(model, &graph, inputs));
        let plan = Arc::new(match chunked_run.flatten() {
            Some(chunked_run) => OfflinePlan::new(&graph, Method::Chunked(chunked_run)),
            None => OfflinePlan::compile_single_pass(model, &graph)?,
        });
        self.plans.insert_with_cost(signature, plan.clone(), plan.estimate_bytes());
        Ok(Some(plan))
    }

    /// The graph for the shapes of `tensors`, or `None` if it depends on their contents.
    fn specialize(
        &self,
        model: &ModelInner,
        tensors: &[TensorView<'_>],
    ) -> Result<Option<SpecializedGraph>> {
        let dims = InputDims::bind(model, tensors)?;
        // A probe is an output of a graph that is not split into stages.
        let needs_stages = |error: &pulsenn_graph::Error| {
            matches!(error.kind, ErrorKind::NeedsInput(_)) && model.probe.is_none()
        };
        let symbolic_graph = sync::get_or_init(&self.symbolic_graph, || {
            Some(model.import_simplified(&specialize::get_declared_types(model)?))
        });
        let bound_graph = match (symbolic_graph, dims.get_bindings()) {
            (Some(Err(error)), _) if needs_stages(error) => return Ok(None),
            (Some(Ok(graph)), Some(bindings)) => graph.bind(bindings).ok(),
            _ => None,
        };
        // Sizes that break a guard of the symbolic graph may still be valid for the file.
        let signature = specialize::get_input_types(tensors);
        match bound_graph.map_or_else(|| model.import_simplified(&signature), Ok) {
            Ok(graph) => Ok(Some(SpecializedGraph { signature, graph })),
            Err(error) if needs_stages(&error) => Ok(None),
            Err(error) if model.probe.is_none() => Err(dims.explain_error(error)),
            Err(_) => {
                specialize::import_for_tensors(tensors, |inputs| model.import_simplified(inputs))
                    .map(Some)
            }
        }
    }

    /// Calls `run` with an arena that is initialized for `program` and `inputs`.
    fn with_arena<T>(
        &self,
        program: &Program,
        run: impl FnOnce(&mut Arena) -> Result<T>,
    ) -> Result<T> {
        let mut arena = self.free_arena.lock().take().unwrap_or_default();
        program.init_arena(&mut arena);
        let result = run(&mut arena);
        *self.free_arena.lock() = Some(arena);
        result
    }
}

impl OfflinePlan {
    /// Compiles `graph`, which has no symbolic dims and may be one stage of the model.
    pub fn compile_single_pass(model: &Model, graph: &Graph) -> Result<Self> {
        Ok(Self::new(graph, Method::SinglePass(model.0.compiler.compile_offline(graph)?.into())))
    }

    fn new(graph: &Graph, method: Method) -> Self {
        let types = graph.outputs().iter().map(|port| graph.ty(port.value));
        let outputs = types.map(|ty| OutputBuffer {
            dtype: ty.dtype,
            shape: ty.static_shape().unwrap_or_default(),
            pool: BufferPool::default(),
        });
        Self { outputs: outputs.collect(), method }
    }

    /// The memory that caching the plan takes: its tables and its pooled outputs.
    fn estimate_bytes(&self) -> usize {
        let table_bytes = match &self.method {
            Method::SinglePass(program) => {
                program.table_bytes().unwrap_or(MAX_CACHED_BYTES / MIN_CACHED_PLANS)
            }
            Method::Chunked(_) => 0,
        };
        let get_bytes =
            |output: &OutputBuffer| output.dtype.size() * output.shape.iter().product::<usize>();
        (table_bytes + self.outputs.iter().map(get_bytes).sum::<usize>()).max(MIN_PLAN_BYTES)
    }

    pub fn run(&self, model: &Model, inputs: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        let allocate =
            |output: &OutputBuffer| Tensor::from_pool(output.dtype, &output.shape, &output.pool);
        let mut outputs: Vec<_> = self.outputs.iter().map(allocate).collect();
        let plans = &model.0.offline_plans;
        match &self.method {
            Method::SinglePass(program) => plans.with_arena(program, |arena| {
                program.run_offline(arena, inputs, &mut outputs)?;
                Ok(outputs)
            }),
            Method::Chunked(chunked_run) => match chunked_run.run(model, inputs, &mut outputs) {
                Ok(()) => Ok(outputs),
                // One pass defines the result. Its plan, as the most recent, serves later calls too.
                Err(error) => match plans.get_plan(model, inputs, Chunking::Forbidden) {
                    Ok(Some(plan)) => plan.run(model, inputs),
                    _ => Err(error),
                },
            },
        }
    }

    pub fn profile(
        &self,
        model: &Model,
        inputs: &[TensorView<'_>],
        repeat_count: u32,
    ) -> Result<Vec<StepTime>> {
        let plans = &model.0.offline_plans;
        match &self.method {
            Method::Chunked(chunked_run) => chunked_run.profile(model, inputs, repeat_count),
            Method::SinglePass(program) => plans.with_arena(program, |arena| {
                profile::time_steps(program, arena, inputs, repeat_count, |_| {})
            }),
        }
    }
}
