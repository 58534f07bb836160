//! Calls whose growing states are KV caches of a fixed capacity, so that one program serves every
//! past length.

use std::sync::Arc;

use pulsenn_graph::{Bindings, Dim, Graph, Port, Relation};
use pulsenn_onnx::Input;
use pulsenn_stream::{CompiledStep, KvCacheLayout, StaticCacheGraph};

use super::programs::{Call, StatefulPrograms};
use super::state_shapes::get_declared_dims;
use crate::model::ModelInner;
use crate::stream::request::bind_dims;
use crate::{DType, Result, Tensor, TensorView};

/// The symbol for the length of the caches before a call. No exporter would choose this name.
const PAST_LENGTH: &str = "\0past";

/// How a call extends its KV caches.
pub(super) struct KvCacheUpdate {
    /// The frames that the call appends.
    pub new_len: usize,
    pub capacity: usize,
    /// The growing axis of each cache.
    pub axes: Vec<usize>,
    /// For each chunk, an axis that is as long as the caches, as that of an attention mask is.
    pub total_length_axes: Vec<Option<usize>>,
    guards: Vec<(Dim, Relation)>,
}

impl KvCacheUpdate {
    /// Whether the call is valid for caches that hold `past_len` frames before it.
    pub fn is_valid_for(&self, past_len: usize) -> bool {
        let is_satisfied = |(dim, relation): &(Dim, Relation)| match relation {
            Relation::Zero => dim.evaluate(past_len as i64) == 0,
            Relation::NonNegative => dim.evaluate(past_len as i64) >= 0,
        };
        past_len + self.new_len <= self.capacity && self.guards.iter().all(is_satisfied)
    }
}

/// The type in which a cache stores elements of `dtype`.
pub(super) fn get_storage_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// What a stream knows when it looks up a call.
pub(super) struct CallContext<'a> {
    pub chunks: &'a [TensorView<'a>],
    pub states: &'a [Tensor],
    /// The sizes that the chunks fix.
    pub dims: &'a Bindings,
    /// The length of the caches, if the arena holds them in place of `states`.
    pub past_len: Option<usize>,
    pub capacity: Option<usize>,
}

/// The sizes of one call.
struct CallSizes<'a> {
    symbolic_graph: &'a Graph,
    /// The size of each symbol, as a number or in terms of [`PAST_LENGTH`].
    dims: Bindings,
    /// The input index, output index and growing axis of each cache.
    caches: Vec<(usize, usize, usize)>,
    past_len: usize,
    new_len: usize,
}

impl StatefulPrograms {
    /// The call that extends the caches in place, if the model permits one.
    pub(super) fn get_kv_cache_call(
        &self,
        model: &ModelInner,
        context: &CallContext<'_>,
    ) -> Result<Option<Arc<Call>>> {
        let sizes = self.infer_call_sizes(model, context).filter(|_| !model.is_nondeterministic());
        let Some(CallSizes { symbolic_graph, dims, caches, past_len, new_len }) = sizes else {
            return Ok(None);
        };
        let mut capacity = context
            .capacity
            .unwrap_or_else(|| KvCacheLayout::choose_initial_capacity(symbolic_graph));
        while capacity < past_len + new_len {
            capacity *= 2;
        }
        let compile = |(dims, capacity): &(Bindings, usize)| -> Result<_> {
            let bind_port = |port: &Port| Input::Type(symbolic_graph.ty(port.value).bind(dims));
            let import = |_| {
                self.import_with_constants(
                    model,
                    symbolic_graph.inputs().iter().map(bind_port).collect(),
                )
            };
            let Ok(graph) = symbolic_graph.bind(dims).or_else(import) else { return Ok(None) };
            self.compile_kv_cache_call(model, &graph, &caches, new_len, *capacity)
        };
        let call = self.kv_cache_calls.get_or_try_insert_with((dims, capacity), compile)?;
        Ok(call.filter(|call| {
            call.kv_cache.as_ref().is_some_and(|update| update.is_valid_for(past_len))
        }))
    }

    /// Whether a state has a symbolic dim that could grow. Most models have none, and need no
    /// symbolic import to find that out.
    fn may_have_kv_cache(&self, model: &ModelInner, context: &CallContext<'_>) -> bool {
        let batch_size = context.chunks.first().and_then(|chunk| chunk.shape().first());
        let is_unbound = |(dim, size): (&Dim, _)| {
            dim.bind(context.dims).known().is_none() && Some(size) != batch_size
        };
        let mut states = context.states.iter().zip(&self.states);
        states.any(|(state, &(input, _))| {
            get_declared_dims(model, input).iter().zip(state.shape()).any(is_unbound)
        })
    }

    /// The sizes of a call, if it appends the same positive count of frames to equally long caches.
    fn infer_call_sizes(
        &self,
        model: &ModelInner,
        context: &CallContext<'_>,
    ) -> Option<CallSizes<'_>> {
        if context.chunks.is_empty()
            || !(self.is_symbolic_graph_cached() || self.may_have_kv_cache(model, context))
        {
            return None;
        }
        let symbolic_graph = self.get_symbolic_graph(model)?;

        let (mut dims, mut past_len) = (context.dims.clone(), context.past_len);
        let (mut caches, mut past_symbols) = (Vec::new(), Vec::new());
        for (state_index, (state, &(input, output))) in
            context.states.iter().zip(&self.states).enumerate()
        {
            let declared_dims = get_declared_dims(model, input);
            let axis = (0..declared_dims.len())
                .find(|&axis| self.is_growing_axis(model, state_index, axis));
            if !bind_dims(model, input, state.view(), axis, &mut dims).ok()? {
                return None;
            }
            let Some(axis) = axis else { continue };
            let cache_len = context.past_len.unwrap_or(state.shape()[axis]);
            if *past_len.get_or_insert(cache_len) != cache_len {
                return None;
            }
            past_symbols.push(declared_dims[axis].as_symbol()?.clone());
            caches.push((input, output, axis));
        }
        let (&(_, output, axis), past_len) = (caches.first()?, past_len?);
        if past_symbols.iter().any(|symbol| dims.contains_key(symbol)) {
            return None;
        }
        dims.extend(past_symbols.iter().map(|symbol| (symbol.clone(), past_len.into())));
        let output_dims = symbolic_graph.shape(symbolic_graph.outputs()[output].value);
        let total_len = output_dims[axis].bind(&dims).size()?;
        let new_len = total_len.checked_sub(past_len).filter(|&new_len| new_len > 0)?;

        // Any other dim that is as long as the caches, such as that of a mask, grows with them.
        let inputs = self.states.iter().map(|&(input, _)| input).chain([self.pushed_inputs[0]]);
        let fixed_symbols: Vec<_> = inputs
            .flat_map(|input| get_declared_dims(model, input))
            .flat_map(Dim::symbols)
            .collect();
        for (symbol, size) in &mut dims {
            if past_symbols.contains(symbol) {
                *size = Dim::symbol(PAST_LENGTH);
            } else if size.size() == Some(total_len)
                && !fixed_symbols.contains(symbol)
                && !self.request.dims.contains_key(symbol)
            {
                *size = Dim::symbol(PAST_LENGTH) + new_len;
            }
        }
        Some(CallSizes { symbolic_graph, dims, caches, past_len, new_len })
    }

    /// Compiles `graph`, whose only symbol is [`PAST_LENGTH`], if it can be given static caches.
    fn compile_kv_cache_call(
        &self,
        model: &ModelInner,
        graph: &Graph,
        caches: &[(usize, usize, usize)],
        new_len: usize,
        capacity: usize,
    ) -> Result<Option<Arc<Call>>> {
        let Ok(rewritten) = StaticCacheGraph::new(graph, caches, new_len, capacity) else {
            return Ok(None);
        };
        let is_cache = |&index: &usize| caches.iter().any(|cache| cache.0 == self.states[index].0);
        let (mut resident_states, others): (Vec<_>, Vec<_>) =
            (0..self.states.len()).partition(is_cache);
        resident_states.extend(others);
        let states: Vec<_> = resident_states.iter().map(|&index| self.states[index]).collect();
        let get_type = |port: &Port| rewritten.graph.ty(port.value);
        let (inputs, outputs) = (rewritten.graph.inputs(), rewritten.graph.outputs());
        let find_symbolic_axes = |&index: &usize| -> Vec<_> {
            let shape = graph.shape(graph.inputs()[index].value);
            (0..shape.len()).filter(|&axis| shape[axis].known().is_none()).collect()
        };
        let symbolic_axes: Vec<_> = self.pushed_inputs.iter().map(find_symbolic_axes).collect();
        if states
            .iter()
            .any(|&(input, output)| get_type(&inputs[input]) != get_type(&outputs[output]))
            || symbolic_axes.iter().any(|axes| axes.len() > 1)
        {
            return Ok(None);
        }
        Ok(Some(Arc::new(Call {
            chunk_types: self
                .pushed_inputs
                .iter()
                .map(|&index| get_type(&inputs[index]).into())
                .collect(),
            output_types: outputs.iter().map(|port| get_type(port).into()).collect(),
            is_reusable: true,
            resident_states,
            staged_inputs: None,
            kv_cache: Some(KvCacheUpdate {
                new_len,
                capacity,
                axes: caches.iter().map(|&(_, _, axis)| axis).collect(),
                total_length_axes: symbolic_axes.iter().map(|axes| axes.first().copied()).collect(),
                guards: rewritten.guards,
            }),
            step: CompiledStep::new(&model.compiler, rewritten.graph, states, rewritten.caches)?,
        })))
    }
}
