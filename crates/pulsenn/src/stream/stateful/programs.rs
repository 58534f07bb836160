//! What the streams of one stateful model share: its ports, and a program for each set of shapes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pulsenn_graph::{Bindings, Graph, Type, sync};
use pulsenn_onnx::Input;
use pulsenn_stream::{CompiledStep, LruCache};

use super::kv_cache::KvCacheUpdate;
use crate::device::Program;
use crate::model::ModelInner;
use crate::specialize::{self, InputDims, SpecializedGraph, get_type};
use crate::stream::request::{Request, Role};
use crate::stream::{StreamOutput, StreamPorts};
use crate::{DType, Error, Model, Result, Tensor, TensorView, dynamic_shapes};

/// The programs of each kind that are cached. Each length of a prompt needs one.
const MAX_CACHED_CALLS: usize = 32;

pub(in crate::stream) struct StatefulPrograms {
    pub(super) request: Request,
    pub(super) ports: Arc<StreamPorts>,
    /// The indices of the model's inputs that a push gives, and of the outputs that it returns.
    pub(super) pushed_inputs: Vec<usize>,
    pub(super) returned_outputs: Vec<usize>,
    /// The input index and output index of each state.
    pub(super) states: Vec<(usize, usize)>,
    /// The graph for the declared, symbolic shapes, if the model has one.
    symbolic_graph: OnceLock<Option<Graph>>,
    /// Whether shapes depend on the signal's values, so that each push is a staged run.
    pub(super) is_staged: AtomicBool,
    calls: LruCache<Vec<Input>, Arc<Call>>,
    /// By dims and capacity, the call that extends the KV caches in place, if there is one.
    pub(super) kv_cache_calls: LruCache<(Bindings, usize), Option<Arc<Call>>>,
}

/// A tensor type without symbolic dims.
pub(super) struct StaticType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl From<&Type> for StaticType {
    fn from(ty: &Type) -> Self {
        Self { dtype: ty.dtype, shape: ty.static_shape().unwrap_or_default() }
    }
}

/// The program for one set of shapes.
pub(super) struct Call {
    pub chunk_types: Vec<StaticType>,
    /// One for each output of the model.
    pub output_types: Vec<StaticType>,
    /// The indices of the states that stay in the arena, in the program's order: all or none.
    pub resident_states: Vec<usize>,
    /// Whether the next push can run the same program if its chunks have the same shapes.
    pub is_reusable: bool,
    pub kv_cache: Option<KvCacheUpdate>,
    /// The inputs of a staged run, whose results the program holds as constants.
    pub staged_inputs: Option<Vec<Tensor>>,
    pub step: Arc<CompiledStep<Program>>,
}

impl StatefulPrograms {
    /// The cached programs of `model` for `request`.
    pub fn get(model: &ModelInner, request: Request) -> Result<Arc<Self>> {
        let create = |request: &Request| Ok(Arc::new(Self::new(model, request)));
        model.stream_cache.stateful_programs.get_or_try_insert_with(request, create)
    }

    fn new(model: &ModelInner, request: &Request) -> Self {
        let (mut pushed_inputs, mut states) = (Vec::new(), Vec::new());
        for (index, role) in request.roles.iter().enumerate() {
            match role {
                Role::PerCall => pushed_inputs.push(index),
                Role::State(output) => states.push((index, *output)),
                _ => {}
            }
        }
        let is_returned = |&index: &usize| states.iter().all(|&(_, output)| output != index);
        let returned_outputs: Vec<_> = (0..model.outputs.len()).filter(is_returned).collect();
        let describe_output =
            |&index: &usize| StreamOutput::without_time_axis(&model.outputs[index].name, true);
        let ports = Arc::new(StreamPorts {
            dims: request.dims.clone(),
            inputs: pushed_inputs.iter().map(|&index| model.inputs[index].clone()).collect(),
            axes: vec![None; pushed_inputs.len()],
            hop: vec![1; pushed_inputs.len()],
            outputs: returned_outputs.iter().map(describe_output).collect(),
        });
        Self {
            request: request.clone(),
            ports,
            pushed_inputs,
            returned_outputs,
            states,
            symbolic_graph: OnceLock::new(),
            is_staged: AtomicBool::new(false),
            calls: LruCache::new(MAX_CACHED_CALLS),
            kv_cache_calls: LruCache::new(MAX_CACHED_CALLS),
        }
    }

    /// The simplified graph for `inputs`, with the request's constants in place of theirs.
    pub(super) fn import_with_constants(
        &self,
        model: &ModelInner,
        mut inputs: Vec<Input>,
    ) -> pulsenn_graph::Result<Graph> {
        for (input, role) in inputs.iter_mut().zip(&self.request.roles) {
            if let Role::Constant(value) = role {
                *input = Input::Constant(value.clone());
            }
        }
        model.import_simplified(&inputs)
    }

    /// Whether [`get_symbolic_graph`](Self::get_symbolic_graph) would return without importing.
    pub(super) fn is_symbolic_graph_cached(&self) -> bool {
        self.symbolic_graph.get().is_some()
    }

    pub(super) fn get_symbolic_graph(&self, model: &ModelInner) -> Option<&Graph> {
        let import =
            || self.import_with_constants(model, specialize::get_declared_types(model)?).ok();
        sync::get_or_init(&self.symbolic_graph, import).as_ref()
    }

    /// The graph for `tensors`, or `None` if it depends on their contents beyond integer scalars.
    fn specialize(
        &self,
        model: &ModelInner,
        tensors: &[TensorView<'_>],
        dims: &InputDims,
    ) -> Result<Option<SpecializedGraph>> {
        // Most stateful models have one set of shapes, and need no symbolic import.
        let has_other_shapes =
            self.is_symbolic_graph_cached() || self.calls.find(|_, _| true).is_some();
        if has_other_shapes
            && let Some(bindings) = dims.get_bindings()
            && let Some(Ok(graph)) =
                self.get_symbolic_graph(model).map(|graph| graph.bind(bindings))
        {
            let signature = specialize::get_input_types(tensors);
            return Ok(Some(SpecializedGraph { signature, graph }));
        }
        let is_signal = |input: &Input| matches!(input, Input::Constant(value) if value.dtype().is_float() || value.len() > 1);
        let specialized = specialize::import_for_tensors(tensors, |inputs| {
            if inputs.iter().any(is_signal) && model.probe.is_none() {
                self.is_staged.store(true, Ordering::Relaxed);
                return Ok(Graph::default());
            }
            self.import_with_constants(model, inputs.into())
        });
        let specialized =
            specialized.map_err(|error| dims.explain_error(error).into_input_error())?;
        Ok((!self.is_staged.load(Ordering::Relaxed)).then_some(specialized))
    }

    /// The call for `tensors`, which has one for each input of the model.
    pub(super) fn get_call(&self, model: &Model, tensors: &[TensorView<'_>]) -> Result<Arc<Call>> {
        if let Some(call) =
            self.calls.find(|signature, _| specialize::matches_signature(signature, tensors))
        {
            return Ok(call);
        }
        let dims = InputDims::bind(&model.0, tensors)?;
        let specialized =
            match model.0.is_nondeterministic() || self.is_staged.load(Ordering::Relaxed) {
                true => None,
                false => self.specialize(&model.0, tensors, &dims)?,
            };
        let (signature, graph) = match specialized {
            Some(SpecializedGraph { signature, graph }) => (Some(signature), graph),
            None => (
                None,
                dynamic_shapes::run_to_constant_graph(model, tensors)
                    .map_err(Error::into_input_error)?,
            ),
        };
        let get_output_type = |index: usize| graph.ty(graph.outputs()[index].value);
        for &(input, output) in &self.states {
            let (port, ty) = (&model.0.inputs[input], get_output_type(output));
            port.validate(ty.dtype, &ty.static_shape().unwrap_or_default()).map_err(|_| {
                let (output_name, input_name) = (&model.0.outputs[output].name, &port.name);
                Error::Input(format!(
                    "output {output_name:?} is {ty}, which cannot feed {input_name:?}, {port}"
                ))
            })?;
        }
        let keeps_type =
            |&(input, output): &_| get_type(&tensors[input]) == *get_output_type(output);
        let is_in_place = signature.is_some() && self.states.iter().all(keeps_type);
        let states = if is_in_place { self.states.clone() } else { Vec::new() };
        let mut inputs = signature.iter().flatten();
        let call = Arc::new(Call {
            chunk_types: self
                .pushed_inputs
                .iter()
                .map(|&index| (&get_type(&tensors[index])).into())
                .collect(),
            output_types: (0..graph.outputs().len())
                .map(|index| get_output_type(index).into())
                .collect(),
            resident_states: (0..states.len()).collect(),
            is_reusable: is_in_place && inputs.all(|input| matches!(input, Input::Type(_))),
            kv_cache: None,
            staged_inputs: signature
                .is_none()
                .then(|| tensors.iter().map(TensorView::to_tensor).collect()),
            step: CompiledStep::new(&model.0.compiler, graph, states, Vec::new())?,
        });
        if let Some(signature) = signature {
            self.calls.insert(signature, call.clone());
        }
        Ok(call)
    }
}
