//! How a model's states relate to its calls: which axes grow, and what a state starts as.

use pulsenn_graph::{Bindings, Dim, Type};
use pulsenn_onnx::{DeclaredPort, Input};

use super::programs::StatefulPrograms;
use super::state_bypass::has_state_bypass;
use crate::model::ModelInner;
use crate::stream::infer_roles::{find_time_axis, iter_length_axes};
use crate::{Error, Result, Tensor};

/// The declared dims of input `index`, which are none if the file omits its rank.
pub(super) fn get_declared_dims(model: &ModelInner, index: usize) -> &[Dim] {
    model.source.inputs()[index].shape.as_deref().unwrap_or_default()
}

impl StatefulPrograms {
    /// Whether the symbolic graph shows that the size of state `state_index` along `axis` depends on
    /// its previous size, and differs from it.
    pub(super) fn is_growing_axis(
        &self,
        model: &ModelInner,
        state_index: usize,
        axis: usize,
    ) -> bool {
        let Some(graph) = self.get_symbolic_graph(model) else { return false };
        let (input, output) = self.states[state_index];
        let dim = &graph.shape(graph.inputs()[input].value)[axis];
        let next_dim = graph.shape(graph.outputs()[output].value).get(axis);
        dim.known().is_none()
            && next_dim
                .is_some_and(|next| next != dim && next.symbols().is_superset(&dim.symbols()))
    }

    /// Zeros for state `state_index`. An axis that `dims` does not fix is empty if it is known to
    /// grow, and has `batch_size` otherwise.
    pub(super) fn make_zero_state(
        &self,
        model: &ModelInner,
        state_index: usize,
        dims: &Bindings,
        batch_size: usize,
    ) -> Result<Tensor> {
        let declared = &model.source.inputs()[self.states[state_index].0];
        let Some(shape) = &declared.shape else {
            let name = &declared.name;
            return Err(Error::Input(format!(
                "state {name:?} has no shape: give its initial value"
            )));
        };
        let get_size = |(axis, dim): (usize, &Dim)| match dim.bind(dims).size() {
            Some(size) => size,
            None if self.is_growing_axis(model, state_index, axis) => 0,
            None => batch_size,
        };
        let shape: Vec<_> = shape.iter().enumerate().map(get_size).collect();
        Type::new(declared.dtype, shape.iter().copied()).validate()?;
        Ok(Tensor::zeros(declared.dtype, &shape))
    }

    /// Whether output `output_index` has the sizes that input `input_index` fixes, in every call.
    pub fn can_feed_back(
        &self,
        model: &ModelInner,
        input_index: usize,
        output_index: usize,
    ) -> bool {
        let output_dims = match self.get_symbolic_graph(model) {
            Some(graph) => Some(graph.shape(graph.outputs()[output_index].value)),
            None => model.source.outputs()[output_index].shape.as_deref(),
        };
        let input_dims = get_declared_dims(model, input_index);
        output_dims.is_some_and(|output_dims| {
            let mut pairs = input_dims.iter().zip(output_dims);
            input_dims.len() == output_dims.len()
                && pairs.all(|(input, output)| input.known().is_none() || input == output)
        })
    }

    /// Whether the model takes a sequence of any length, of which its states are only the initial
    /// and final ones. Calls on successive chunks would then differ from one call on all of them.
    pub fn is_whole_sequence_model(&self, model: &ModelInner) -> bool {
        let state_dims =
            || self.states.iter().flat_map(|&(input, _)| get_declared_dims(model, input));
        let iter_lengths = |&index: &usize| {
            iter_length_axes(&model.inputs[index])
                .map(move |axis| &get_declared_dims(model, index)[axis])
        };
        // A dim that a state shares is a batch.
        let lengths = self.pushed_inputs.iter().flat_map(iter_lengths);
        let lengths: Vec<_> =
            lengths.filter(|&dim| state_dims().all(|other| other != dim)).collect();
        if lengths.is_empty() || self.has_kv_cache(model) {
            return false;
        }
        // Sizes for the other dims simplify the formulas, which more models import with.
        let mut sizes = Bindings::new();
        let dims = (0..model.inputs.len()).flat_map(|index| get_declared_dims(model, index));
        for symbol in dims.filter(|dim| !lengths.contains(dim)).filter_map(Dim::as_symbol) {
            sizes
                .insert(symbol.clone(), self.request.dims.get(symbol).cloned().unwrap_or(1.into()));
        }
        let bind_port = |port: &DeclaredPort| {
            Some(Input::Type(Type::new(port.dtype, port.shape.as_ref()?).bind(&sizes)))
        };
        let inputs = model.source.inputs().iter().map(bind_port).collect::<Option<_>>();
        let Some(Ok(graph)) = inputs.map(|inputs| self.import_with_constants(model, inputs)) else {
            return self.may_return_sequence(model);
        };
        let states: Vec<_> =
            self.states.iter().map(|&(input, _)| graph.inputs()[input].value).collect();
        let mut lengths = lengths.into_iter().filter_map(Dim::as_symbol);
        lengths.any(|length| {
            has_state_bypass(&graph, length, &states, self.may_return_sequence(model))
        })
    }

    /// Whether a state has a length of its own that grows. It then holds the earlier part of the
    /// sequence, by construction.
    fn has_kv_cache(&self, model: &ModelInner) -> bool {
        let pushed_dims =
            || self.pushed_inputs.iter().flat_map(|&index| get_declared_dims(model, index));
        self.states.iter().enumerate().any(|(state_index, &(input, _))| {
            let dims = get_declared_dims(model, input);
            let mut axes = iter_length_axes(&model.inputs[input])
                .filter(|&axis| pushed_dims().all(|dim| *dim != dims[axis]));
            axes.any(|axis| match self.get_symbolic_graph(model) {
                Some(_) => self.is_growing_axis(model, state_index, axis),
                None => axis > 0,
            })
        })
    }

    /// Whether the file lets a returned output have the signal's length, or any after its first axis.
    fn may_return_sequence(&self, model: &ModelInner) -> bool {
        let signal_shape = model.inputs[self.pushed_inputs[0]].shape.as_deref().unwrap_or_default();
        let signal_length =
            find_time_axis(&model.inputs[self.pushed_inputs[0]]).map(|axis| &signal_shape[axis]);
        self.returned_outputs.iter().map(|&index| &model.outputs[index]).any(|port| {
            port.shape.as_ref().is_none_or(|shape| {
                iter_length_axes(port).any(|axis| axis > 0 || Some(&shape[axis]) == signal_length)
            })
        })
    }
}
