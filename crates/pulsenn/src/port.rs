//! A model's inputs and outputs.

use std::fmt;

use pulsenn_graph::{Bindings, Dim};
use pulsenn_onnx::DeclaredPort;

use crate::{DType, Error, Form, Result};

/// An input or output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// The name in the model's file.
    pub name: String,
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis, or `None` if the file does not state the rank.
    pub shape: Option<Vec<Size>>,
    /// Whether it is a sequence, is optional, or holds sub-byte integers.
    pub form: Form,
}

/// The size of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Size {
    /// The same in every call.
    Fixed(usize),
    /// Decided by the inputs of each call.
    Named(String),
}

impl Port {
    pub(crate) fn new(declared: &DeclaredPort) -> Self {
        let size = |dim: &Dim| match (dim.size(), dim.as_symbol()) {
            (Some(size), _) => Size::Fixed(size),
            (_, Some(name)) => Size::Named(name.to_string()),
            _ => Size::Named(dim.to_string()),
        };
        let shape = declared.shape.as_ref().map(|shape| shape.iter().map(size).collect());
        Self { name: declared.name.clone(), dtype: declared.dtype, shape, form: declared.form }
    }

    /// The index of the port called `name`.
    ///
    /// # Errors
    /// If there is none. The message lists the names that there are.
    pub fn find(ports: &[Port], name: &str) -> Result<usize> {
        ports.iter().position(|port| port.name == name).ok_or_else(|| {
            let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
            Error::Input(format!("{name:?} is not one of {names:?}"))
        })
    }

    /// Puts values that are given by name in the order of the inputs `ports`.
    ///
    /// # Errors
    /// If a name is unknown, repeated or missing.
    pub fn arrange<T>(
        ports: &[Port],
        named: impl IntoIterator<Item = (String, T)>,
    ) -> Result<Vec<T>> {
        let mut slots: Vec<_> = ports.iter().map(|_| None).collect();
        for (name, value) in named {
            let index = Port::find(ports, &name);
            let index = index.map_err(|error| Error::Input(format!("input {error}")))?;
            if slots[index].replace(value).is_some() {
                return Err(Error::Input(format!("input {name:?} is given twice")));
            }
        }
        let make_missing_error =
            |port: &Port| Error::Input(format!("input {:?} ({port}) is missing", port.name));
        ports
            .iter()
            .zip(slots)
            .map(|(port, slot)| slot.ok_or_else(|| make_missing_error(port)))
            .collect()
    }

    /// Checks a tensor's element type, rank and fixed sizes.
    pub(crate) fn validate(&self, dtype: DType, shape: &[usize]) -> Result<()> {
        let is_size_valid = |(expected, actual): (&Size, &usize)| !matches!(expected, Size::Fixed(size) if size != actual);
        let is_shape_valid = |expected: &Vec<Size>| {
            expected.len() == shape.len() && expected.iter().zip(shape).all(is_size_valid)
        };
        if dtype == self.dtype && self.shape.as_ref().is_none_or(is_shape_valid) {
            return Ok(());
        }
        Err(Error::Input(format!("input {:?} must be {self}, got {dtype}{shape:?}", self.name)))
    }
}

impl Size {
    /// The fixed size, or the one that `dims` gives to the name.
    pub(crate) fn resolve(&self, dims: &Bindings) -> Option<usize> {
        match self {
            Size::Fixed(size) => Some(*size),
            Size::Named(name) => dims.get(name.as_str())?.size(),
        }
    }
}

/// The element type and shape, as in `float32[1, frames, 257]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes =
            self.shape.as_ref().map(|shape| shape.iter().map(Size::to_string).collect::<Vec<_>>());
        f.write_str(if self.form.optional { "optional " } else { "" })?;
        f.write_str(if self.form.sequence { "sequence of " } else { "" })?;
        write!(f, "{}[{}]", self.dtype, sizes.map_or("..".into(), |sizes| sizes.join(", ")))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Size::Fixed(size) => write!(f, "{size}"),
            Size::Named(name) => write!(f, "{}", name.escape_debug()),
        }
    }
}
