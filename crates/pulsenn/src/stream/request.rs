//! What the programs of a stream are specialized on: the role of each input, and the fixed dims.

use std::sync::Arc;

use pulsenn_graph::Bindings;

use super::infer_roles::find_time_axis;
use crate::model::ModelInner;
use crate::{Error, Result, Tensor, TensorView};

/// What a stream does with one of the model's inputs.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Role {
    /// Each push gives a whole tensor.
    PerCall,
    /// Each push gives more frames along this axis.
    Streamed(usize),
    Constant(Tensor),
    /// The initial state of a whole-sequence model: a constant of zeros.
    ZeroState,
    /// The output with this index is its value in the next call.
    State(usize),
}

impl Role {
    pub fn get_axis(&self) -> Option<usize> {
        if let Role::Streamed(axis) = self { Some(*axis) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Request {
    /// One for each input of the model.
    pub roles: Vec<Role>,
    pub dims: Bindings,
}

impl Request {
    /// Validates the constants among `roles`, and adds their sizes to `dims`. A name that is also the
    /// length of a pushed input stays free, since exporters reuse names for unrelated lengths.
    pub fn new(model: &ModelInner, roles: Vec<Role>, dims: Bindings) -> Result<Self> {
        let mut all_dims = dims.clone();
        for (index, role) in roles.iter().enumerate() {
            if let Role::Constant(value) = role {
                bind_dims(model, index, value.view(), None, &mut all_dims)?;
            }
        }
        for (index, role) in roles.iter().enumerate() {
            let axis = match role {
                Role::PerCall => find_time_axis(&model.inputs[index]),
                _ => role.get_axis(),
            };
            let symbol = axis.and_then(|axis| get_symbol(model, index, axis));
            if let Some(symbol) = symbol.filter(|&symbol| !dims.contains_key(symbol)) {
                all_dims.remove(symbol);
            }
        }
        Ok(Self { roles, dims: all_dims })
    }

    /// The index and time axis of each streamed input.
    pub fn iter_streamed(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        self.roles.iter().enumerate().filter_map(|(index, role)| Some((index, role.get_axis()?)))
    }
}

fn get_symbol(model: &ModelInner, input_index: usize, axis: usize) -> Option<&Arc<str>> {
    model.source.inputs()[input_index].shape.as_ref()?.get(axis)?.as_symbol()
}

/// Validates `tensor` for input `input_index`, and binds the name of each axis but `skipped_axis` in
/// `dims`. Returns false if the name of a length has another size there already.
///
/// # Errors
/// If any other name has, such as that of the batch.
pub(super) fn bind_dims(
    model: &ModelInner,
    input_index: usize,
    tensor: TensorView<'_>,
    skipped_axis: Option<usize>,
    dims: &mut Bindings,
) -> Result<bool> {
    let port = &model.inputs[input_index];
    port.validate(tensor.dtype(), tensor.shape())?;
    let is_length = |symbol| {
        let mut ports = model.inputs.iter().enumerate();
        ports.any(|(index, port)| {
            find_time_axis(port).is_some_and(|axis| get_symbol(model, index, axis) == Some(symbol))
        })
    };
    let mut is_consistent = true;
    for (axis, &size) in tensor.shape().iter().enumerate() {
        let symbol = get_symbol(model, input_index, axis).filter(|_| Some(axis) != skipped_axis);
        let Some(symbol) = symbol else { continue };
        let bound = dims.entry(symbol.clone()).or_insert(size.into());
        if bound.size() != Some(size) {
            if !is_length(symbol) {
                let (symbol, name) = (symbol.escape_debug(), &port.name);
                return Err(Error::Input(format!(
                    "{symbol} is {bound} in this stream, but {size} in input {name:?}"
                )));
            }
            is_consistent = false;
        }
    }
    Ok(is_consistent)
}
