//! A loaded model.

use std::path::Path;
use std::sync::Arc;

use pulsenn_graph::{DType, Graph, Origin, passes};
use pulsenn_onnx::{Input, OnnxModel};
use pulsenn_stream::LruCache;

use crate::device::Compiler;
use crate::dynamic_shapes::{self, StagedState};
use crate::offline::{Chunking, OfflinePlans};
use crate::stream::StreamCache;
use crate::{Options, Port, Result, StepTime, StreamBuilder, Tensor, TensorView, check};

/// The name of a probe's output, which no exporter would choose.
const PROBE_NAME: &str = "\0probe";
/// The sets of overridden initializers for which a model caches a variant.
const MAX_CACHED_VARIANTS: usize = 8;

/// An immutable model. Clones share its weights and plans, also between threads.
#[derive(Clone)]
pub struct Model(pub(crate) Arc<ModelInner>);

pub(crate) struct ModelInner {
    pub source: Arc<OnnxModel>,
    /// A node whose result is an additional output, while a check searches for a mismatch.
    pub probe: Option<Origin>,
    options: Options,
    pub compiler: Compiler,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    optional_inputs: Vec<Port>,
    pub offline_plans: OfflinePlans,
    pub staged: StagedState,
    pub stream_cache: StreamCache,
    /// The results of [`Model::with_inputs`], by indices into `optional_inputs`.
    variants: LruCache<Vec<usize>, Model>,
}

impl ModelInner {
    /// The graph for `inputs` before any rewrite.
    pub fn import(&self, inputs: &[Input]) -> pulsenn_graph::Result<Graph> {
        let graph = self.source.import(inputs)?;
        match &self.probe {
            Some(origin) => check::add_probe(&graph, origin, PROBE_NAME),
            None => Ok(graph),
        }
    }

    /// The simplified graph for `inputs`.
    pub fn import_simplified(&self, inputs: &[Input]) -> pulsenn_graph::Result<Graph> {
        passes::simplify(&self.import(inputs)?)
    }

    /// Whether each call draws new random numbers, which only a staged run does.
    pub fn is_nondeterministic(&self) -> bool {
        self.source.has_random_ops() && self.probe.is_none() && !self.staged.is_deterministic
    }
}

impl Model {
    /// Reads an ONNX file.
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        Self::options().load(path)
    }

    /// Reads the contents of an ONNX file that holds its own weights.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Model> {
        Self::options().load_bytes(bytes)
    }

    /// The default load options, to change before loading a model.
    pub fn options() -> Options {
        Options::default()
    }

    /// The same model with the result of the node `origin` as its last output.
    pub(crate) fn with_probe(&self, origin: &Origin, dtype: DType) -> Result<Model> {
        Self::new(self.0.source.clone(), Some((origin.clone(), dtype)), self.0.options)
    }

    /// The same model with the same random numbers in every run, stream and import.
    pub(crate) fn to_deterministic(&self) -> Result<Model> {
        if !self.0.source.has_random_ops() {
            return Ok(self.clone());
        }
        let mut model = Self::new(self.0.source.clone(), None, self.0.options)?;
        if let Some(inner) = Arc::get_mut(&mut model.0) {
            inner.staged.is_deterministic = true;
        }
        Ok(model)
    }

    pub(crate) fn new(
        source: Arc<OnnxModel>,
        probe: Option<(Origin, DType)>,
        options: Options,
    ) -> Result<Model> {
        let (probe, dtype) = probe.unzip();
        let probe_port = dtype.map(|dtype| Port {
            name: PROBE_NAME.into(),
            dtype,
            shape: None,
            form: Default::default(),
        });
        Ok(Model(Arc::new(ModelInner {
            inputs: source.inputs().iter().map(Port::new).collect(),
            outputs: source.outputs().iter().map(Port::new).chain(probe_port).collect(),
            optional_inputs: source.optional_inputs().map(Port::new).collect(),
            offline_plans: OfflinePlans::new(source.has_random_ops() && probe.is_none()),
            source,
            probe,
            options,
            compiler: Compiler::new(options)?,
            staged: StagedState::default(),
            stream_cache: StreamCache::default(),
            variants: LruCache::new(MAX_CACHED_VARIANTS),
        })))
    }

    /// The inputs, in the order that [`run`](Self::run) takes them.
    pub fn inputs(&self) -> &[Port] {
        &self.0.inputs
    }

    /// The initializers that the file also lists as inputs. Each is a constant, unless
    /// [`with_inputs`](Self::with_inputs) names it.
    pub fn optional_inputs(&self) -> &[Port] {
        &self.0.optional_inputs
    }

    /// The same model with those [`optional_inputs`](Self::optional_inputs) that are among `names`
    /// appended to its inputs, in the file's order. Other names have no effect, so `names` may be
    /// those of all the values that a caller has.
    pub fn with_inputs<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Model> {
        let ports = self.optional_inputs();
        let mut is_named = vec![false; ports.len()];
        for name in names {
            ports.iter().zip(&mut is_named).for_each(|(port, flag)| *flag |= port.name == name);
        }
        let indices: Vec<_> = (0..ports.len()).filter(|&index| is_named[index]).collect();
        if indices.is_empty() {
            return Ok(self.clone());
        }
        self.0.variants.get_or_try_insert_with(indices, |indices| {
            Self::new(self.0.source.with_inputs(indices).into(), None, self.0.options)
        })
    }

    /// The outputs, with the shapes that the file declares.
    pub fn outputs(&self) -> &[Port] {
        &self.0.outputs
    }

    /// The file's metadata keys and values, such as `sample_rate`.
    pub fn metadata(&self) -> &[(String, String)] {
        self.0.source.metadata()
    }

    /// Whether the file at `path`, with its external data, holds what this model was loaded from.
    #[doc(hidden)]
    pub fn matches_file(&self, path: &Path) -> bool {
        OnnxModel::open(path).is_ok_and(|file| file.checksum() == self.0.source.checksum())
    }

    /// The file's operators, with the node count of each.
    pub fn operators(&self) -> Vec<(String, usize)> {
        self.0.source.operators()
    }

    /// The instruction set that the model runs with.
    pub fn instruction_set(&self) -> &'static str {
        self.0.compiler.isa_name()
    }

    /// The name of the GPU that the model runs on, if it runs on one.
    pub fn adapter(&self) -> Option<&str> {
        self.0.compiler.adapter_name()
    }

    /// Runs the model on whole `inputs`.
    pub fn run(&self, inputs: &[TensorView<'_>]) -> Result<Vec<Tensor>> {
        self.run_offline(inputs, Chunking::Allowed)
    }

    pub(crate) fn run_offline(
        &self,
        inputs: &[TensorView<'_>],
        chunking: Chunking,
    ) -> Result<Vec<Tensor>> {
        match self.0.offline_plans.get_plan(self, inputs, chunking)? {
            Some(plan) => plan.run(self, inputs),
            None => Ok(dynamic_shapes::run(self, inputs, None)?.tensors),
        }
    }

    /// Times each step of [`run`](Self::run) over `repeats` calls.
    pub fn profile(&self, inputs: &[TensorView<'_>], repeats: u32) -> Result<Vec<StepTime>> {
        match self.0.offline_plans.get_plan(self, inputs, Chunking::Allowed)? {
            Some(plan) => plan.profile(self, inputs, repeats),
            None => Ok(dynamic_shapes::run(self, inputs, Some(repeats))?.steps),
        }
    }

    /// A builder for a stream of this model.
    pub fn stream(&self) -> StreamBuilder {
        StreamBuilder::new(self.clone())
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish()
    }
}
