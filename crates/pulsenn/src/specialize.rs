//! Binds a model's symbolic dims to the sizes of input tensors, and imports it for those tensors.

use pulsenn_graph::{Bindings, ErrorKind, Graph, Type};
use pulsenn_onnx::{DeclaredPort, Input};

use crate::model::ModelInner;
use crate::{Error, Result, TensorView};

/// The sizes that a call's inputs give to the model's dim names.
pub(crate) enum InputDims {
    Consistent(Bindings),
    /// One name has two sizes, as this message says. Exporters reuse names for unrelated axes, so the
    /// call may still be valid.
    Conflicting(String),
}

impl InputDims {
    /// Validates `tensors` against the ports of `model`, and collects the size of each dim name.
    pub fn bind(model: &ModelInner, tensors: &[TensorView<'_>]) -> Result<Self> {
        if tensors.len() != model.inputs.len() {
            let names: Vec<_> = model.inputs.iter().map(|port| &port.name).collect();
            let count = tensors.len();
            return Err(Error::Input(format!("the model takes the inputs {names:?}, got {count}")));
        }
        let (mut bindings, mut conflict) = (Bindings::new(), None);
        let ports = model.inputs.iter().zip(model.source.inputs());
        for ((port, declared), tensor) in ports.zip(tensors) {
            port.validate(tensor.dtype(), tensor.shape())?;
            for (dim, &size) in declared.shape.iter().flatten().zip(tensor.shape()) {
                let Some(symbol) = dim.as_symbol() else { continue };
                let first_size = bindings.entry(symbol.clone()).or_insert(size.into());
                if first_size.size() != Some(size) && conflict.is_none() {
                    let has_dim = |port: &&DeclaredPort| {
                        port.shape.iter().flatten().any(|other| other == dim)
                    };
                    let first_name =
                        &model.source.inputs().iter().find(has_dim).unwrap_or(declared).name;
                    let name = &port.name;
                    conflict = Some(format!(
                        "{dim} is {first_size} in input {first_name:?}, but {size} in input {name:?}"
                    ));
                }
            }
        }
        Ok(conflict.map_or(Self::Consistent(bindings), Self::Conflicting))
    }

    /// The size of each name, unless one has two.
    pub fn get_bindings(&self) -> Option<&Bindings> {
        if let Self::Consistent(bindings) = self { Some(bindings) } else { None }
    }

    /// Names a conflict as the cause of `error`, if the graph could not be built for the inputs.
    pub fn explain_error(&self, error: impl Into<Error>) -> Error {
        match (self, error.into()) {
            (Self::Conflicting(conflict), Error::Invalid(message)) => {
                Error::Input(format!("{conflict}: {message}"))
            }
            (_, error) => error,
        }
    }
}

pub(crate) fn get_type(tensor: &TensorView<'_>) -> Type {
    Type::new(tensor.dtype(), tensor.shape().iter().copied())
}

/// The concrete types of `tensors`, as the importer takes them.
pub(crate) fn get_input_types(tensors: &[TensorView<'_>]) -> Vec<Input> {
    tensors.iter().map(|tensor| Input::Type(get_type(tensor))).collect()
}

/// The symbolic types of the inputs of `model`, unless the file omits the rank of one.
pub(crate) fn get_declared_types(model: &ModelInner) -> Option<Vec<Input>> {
    let ports = model.source.inputs().iter();
    ports.map(|port| Some(Input::Type(Type::new(port.dtype, port.shape.as_ref()?)))).collect()
}

/// Whether a graph that was imported for `signature` is valid for `tensors`.
pub(crate) fn matches_signature(signature: &[Input], tensors: &[TensorView<'_>]) -> bool {
    let matches_input = |(input, tensor): (&Input, &TensorView<'_>)| match input {
        Input::Constant(constant) => constant.view() == *tensor,
        Input::Type(ty) => {
            let sizes = ty.shape.iter().map(|dim| dim.size());
            ty.dtype == tensor.dtype() && sizes.eq(tensor.shape().iter().map(|&size| Some(size)))
        }
    };
    signature.len() == tensors.len() && signature.iter().zip(tensors).all(matches_input)
}

/// A graph without symbolic dims, and everything that it was specialized on.
pub(crate) struct SpecializedGraph {
    pub signature: Vec<Input>,
    pub graph: Graph,
}

/// Calls `import` with the shapes of `tensors`, and with the contents of each that a shape depends on.
pub(crate) fn import_for_tensors(
    tensors: &[TensorView<'_>],
    import: impl Fn(&[Input]) -> pulsenn_graph::Result<Graph>,
) -> Result<SpecializedGraph> {
    let mut signature = get_input_types(tensors);
    loop {
        match import(&signature) {
            Ok(graph) => return Ok(SpecializedGraph { signature, graph }),
            Err(error) => match error.kind {
                ErrorKind::NeedsInput(index) if matches!(signature[index], Input::Type(_)) => {
                    signature[index] = Input::Constant(tensors[index].to_tensor());
                }
                _ => return Err(error.into()),
            },
        }
    }
}
