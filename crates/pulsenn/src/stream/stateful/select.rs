//! Selects the call for a push whose shapes the current one does not serve, and moves the states to it.

use std::sync::Arc;

use pulsenn_graph::Bindings;

use super::StatefulStream;
use super::kv_cache::{CallContext, get_storage_dtype};
use super::programs::Call;
use super::state_shapes::get_declared_dims;
use crate::device::{Arena, Run};
use crate::stream::infer_roles::iter_length_axes;
use crate::stream::request::{Role, bind_dims};
use crate::{DType, Error, Result, Tensor, TensorView, frames};

impl StatefulStream {
    /// Initializes the arena with the program for `chunks` and the current states.
    pub(super) fn prepare_call(&mut self, chunks: &[TensorView<'_>]) -> Result<()> {
        let (model, programs) = (&*self.model.0, &*self.programs);
        let (mut dims, mut is_consistent) = (programs.request.dims.clone(), true);
        for (&index, chunk) in programs.pushed_inputs.iter().zip(chunks) {
            is_consistent &= bind_dims(model, index, *chunk, None, &mut dims)?;
        }
        let mut states = match self.is_started {
            true => self.save_states_except_caches(),
            false => self.make_initial_states(chunks, &dims)?,
        };
        let capacity = self.call.as_ref().and_then(|call| Some(call.kv_cache.as_ref()?.capacity));
        let past_len = capacity.filter(|_| self.is_started).map(|_| self.past_len);
        let capacity = self.capacity.or(capacity);
        let context = CallContext { chunks, states: &states, dims: &dims, past_len, capacity };
        let kv_cache_call = is_consistent.then(|| programs.get_kv_cache_call(model, &context));
        let call = match kv_cache_call.transpose()?.flatten() {
            Some(call) => call,
            None if self.is_started => {
                if past_len.is_some() {
                    self.save_caches(&mut states)?;
                }
                self.get_call(chunks, &states, &dims)?
            }
            None => self.get_first_call(chunks, &mut states, &dims)?,
        };
        self.validate_capacity(&call, &states)?;
        if !self.is_started {
            self.first_states.clone_from(&states);
        }
        let preserves_caches = past_len.is_some() && call.kv_cache.is_some();
        let previous = self.call.replace(call.clone()).filter(|_| preserves_caches);
        if !preserves_caches && call.kv_cache.is_some() {
            self.arena = Arena::default();
        }
        call.step.init_arena(&mut self.arena, previous.as_ref().map(|previous| &*previous.step));
        self.states = states;
        self.load_states(preserves_caches);
        Ok(())
    }

    fn make_initial_states(
        &self,
        chunks: &[TensorView<'_>],
        dims: &Bindings,
    ) -> Result<Vec<Tensor>> {
        let batch_size =
            chunks.first().and_then(|chunk| chunk.shape().first()).map_or(1, |&size| size);
        let make_state = |(index, value): (usize, &Option<Tensor>)| match value {
            Some(value) => Ok(value.clone()),
            None => self.programs.make_zero_state(&self.model.0, index, dims, batch_size),
        };
        self.initial_states.iter().enumerate().map(make_state).collect()
    }

    /// The call for exactly these shapes. `dims` holds the sizes that `chunks` fix.
    fn get_call(
        &self,
        chunks: &[TensorView<'_>],
        states: &[Tensor],
        dims: &Bindings,
    ) -> Result<Arc<Call>> {
        let mut dims = dims.clone();
        for (state, &(input, _)) in states.iter().zip(&self.programs.states) {
            bind_dims(&self.model.0, input, state.view(), None, &mut dims)?;
        }
        let (mut chunks, mut states) = (chunks.iter(), states.iter());
        let tensors = self.programs.request.roles.iter().filter_map(|role| match role {
            Role::Constant(value) => Some(value.view()),
            Role::State(_) => states.next().map(Tensor::view),
            _ => chunks.next().copied(),
        });
        self.programs.get_call(&self.model, &tensors.collect::<Vec<_>>())
    }

    /// Like [`get_call`](Self::get_call), after emptying each default state along the axes that grow.
    ///
    /// The symbolic graph does not show those if shapes depend on data. So an axis grows if the call
    /// changes its size, or if it is a length and the call has no result with a guessed size.
    fn get_first_call(
        &self,
        chunks: &[TensorView<'_>],
        states: &mut Vec<Tensor>,
        dims: &Bindings,
    ) -> Result<Arc<Call>> {
        let error = match self.get_call(chunks, states, dims) {
            Ok(call) => {
                let is_resized = |state_index: usize, axis: usize| {
                    let output_type = &call.output_types[self.programs.states[state_index].1];
                    output_type.shape[axis] != states[state_index].shape()[axis]
                };
                let Some(emptied) = self.empty_states(states, &is_resized) else { return Ok(call) };
                *states = emptied;
                return self.get_call(chunks, states, dims);
            }
            Err(error) => error,
        };
        // An unnamed first axis is more often a batch than a length.
        for first_axis in [1, 0] {
            let is_length = |state_index: usize, axis: usize| {
                let port = &self.model.inputs()[self.programs.states[state_index].0];
                axis >= first_axis && iter_length_axes(port).any(|other| other == axis)
            };
            if let Some(emptied) = self.empty_states(states, &is_length)
                && let Ok(call) = self.get_call(chunks, &emptied, dims)
            {
                *states = emptied;
                return Ok(call);
            }
        }
        Err(error)
    }

    /// `states` with size 0 for each symbolic axis of a default state for which `is_growing` holds,
    /// given the state's index and the axis. `None` if that changes nothing.
    fn empty_states(
        &self,
        states: &[Tensor],
        is_growing: &dyn Fn(usize, usize) -> bool,
    ) -> Option<Vec<Tensor>> {
        let (mut emptied, mut has_changed) = (states.to_vec(), false);
        for (index, &(input, _)) in self.programs.states.iter().enumerate() {
            let mut shape = states[index].shape().to_vec();
            for (axis, dim) in get_declared_dims(&self.model.0, input).iter().enumerate() {
                if dim.bind(&self.programs.request.dims).known().is_none()
                    && is_growing(index, axis)
                {
                    shape[axis] = 0;
                }
            }
            if self.initial_states[index].is_none() && shape != states[index].shape() {
                emptied[index] = Tensor::zeros(states[index].dtype(), &shape);
                has_changed = true;
            }
        }
        has_changed.then_some(emptied)
    }

    /// The current states. The contents of a cache that the arena holds are stale.
    fn save_states_except_caches(&self) -> Vec<Tensor> {
        let mut states = self.states.clone();
        let Some(call) = &self.call else { return states };
        for (slot, &index) in call.resident_states.iter().enumerate().skip(call.step.caches.len()) {
            call.step.program.save_state(&self.arena, slot, states[index].bytes_mut());
        }
        states
    }

    /// Reads the written frames of the arena's caches into `states`.
    fn save_caches(&self, states: &mut [Tensor]) -> Result<()> {
        let Some(call) = &self.call else { return Ok(()) };
        let axes = call.kv_cache.iter().flat_map(|update| &update.axes);
        for (slot, (&axis, &index)) in axes.zip(&call.resident_states).enumerate() {
            let ty = &call.output_types[self.programs.states[index].1];
            let bytes = call.step.save_cache(&self.arena, slot);
            let cache = TensorView::from_bytes(ty.dtype, &ty.shape, &bytes)?;
            states[index] =
                cast_tensor(&frames::cut(cache, axis, 0..self.past_len)?, states[index].dtype());
        }
        Ok(())
    }

    /// Writes `self.states` to the arena, whose caches are zeros unless it `preserves_caches`.
    pub(super) fn load_states(&mut self, preserves_caches: bool) {
        let Some(call) = &self.call else { return };
        for (slot, &index) in call.resident_states.iter().enumerate() {
            let state = &self.states[index];
            match call.kv_cache.as_ref().and_then(|update| update.axes.get(slot)) {
                None => call.step.program.load_state(&mut self.arena, slot, state.bytes()),
                Some(_) if preserves_caches => {}
                Some(&axis) => {
                    let frames = cast_tensor(state, get_storage_dtype(state.dtype()));
                    call.step.load_cache(&mut self.arena, slot, frames.bytes());
                    self.past_len = state.shape()[axis];
                }
            }
        }
    }

    fn validate_capacity(&self, call: &Call, states: &[Tensor]) -> Result<()> {
        let Some(capacity) = self.capacity else { return Ok(()) };
        for (state, &(input, output)) in states.iter().zip(&self.programs.states) {
            let mut sizes = state.shape().iter().zip(&call.output_types[output].shape);
            if sizes.any(|(old, new)| new > old && *new > capacity) {
                let name = &self.model.inputs()[input].name;
                return Err(Error::Input(format!(
                    "state {name:?} would grow past its capacity of {capacity}: call reset"
                )));
            }
        }
        Ok(())
    }
}

fn cast_tensor(tensor: &Tensor, dtype: DType) -> Tensor {
    match tensor.dtype() == dtype {
        true => tensor.clone(),
        false => Tensor::from_f64s(dtype, tensor.shape(), tensor.to_f64s()),
    }
}
