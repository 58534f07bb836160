//! Inputs and outputs, and the dicts that are keyed by their names.

use numpy::PyArrayDescr;
use pulsenn::{Size, TensorView};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString, PyTuple};

use crate::array::{ContiguousArray, InlineVec, into_numpy, to_numpy};
use crate::error::{InputError, to_py_err};

/// An input or output of a model.
#[pyclass(module = "pulsenn", frozen, eq)]
#[derive(PartialEq)]
pub struct Port(pulsenn::Port);

#[pymethods]
impl Port {
    /// The name in the model's file.
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    /// The type of the elements.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArrayDescr>> {
        crate::nested::get_port_descriptor(py, &self.0)
    }

    /// The size or symbolic name of each axis, or None if the file does not declare the rank.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let Some(shape) = &self.0.shape else { return Ok(None) };
        let sizes = shape.iter().map(|size| match size {
            Size::Fixed(size) => size.into_bound_py_any(py),
            Size::Named(name) => name.into_bound_py_any(py),
        });
        PyTuple::new(py, sizes.collect::<PyResult<Vec<_>>>()?).map(Some)
    }

    fn __repr__(&self) -> String {
        format!("<Port {:?}: {}>", self.0.name, self.0)
    }
}

pub fn wrap_ports(ports: &[pulsenn::Port]) -> Vec<Port> {
    ports.iter().cloned().map(Port).collect()
}

/// Returns the items of `mapping`, whose keys must be strings, in its order.
pub fn extract_items<'py>(
    mapping: &Bound<'py, PyAny>,
) -> PyResult<Vec<(String, Bound<'py, PyAny>)>> {
    let items = mapping.cast::<PyMapping>().ok().and_then(|mapping| mapping.items().ok());
    items.and_then(|items| items.extract().ok()).ok_or_else(|| {
        let actual = mapping.get_type();
        InputError::new_err(format!("expected a dict whose keys are names, got {actual}"))
    })
}

/// The input and output names of a call, interned so that dict lookups do not rehash them.
pub struct PortNames {
    inputs: Vec<(pulsenn::Port, Py<PyString>)>,
    outputs: Vec<Py<PyString>>,
}

impl PortNames {
    pub fn new<'a>(
        py: Python<'_>,
        inputs: &[pulsenn::Port],
        outputs: impl Iterator<Item = &'a str>,
    ) -> Self {
        let intern = |name: &str| PyString::intern(py, name).unbind();
        Self {
            inputs: inputs.iter().map(|port| (port.clone(), intern(&port.name))).collect(),
            outputs: outputs.map(intern).collect(),
        }
    }

    /// Returns the arrays of `mapping`, in the order of the inputs.
    pub fn extract_arrays<'py>(
        &self,
        mapping: &Bound<'py, PyAny>,
    ) -> PyResult<InlineVec<ContiguousArray<'py>>> {
        let mut arrays = InlineVec::new();
        match mapping.cast_exact::<PyDict>() {
            Ok(dict) if dict.len() == self.inputs.len() => {
                for (port, key) in &self.inputs {
                    let Some(value) = dict.get_item(key)? else {
                        return self.extract_from_mapping(mapping);
                    };
                    arrays.push(ContiguousArray::new(&port.name, &value, port.dtype)?);
                }
                Ok(arrays)
            }
            _ => self.extract_from_mapping(mapping),
        }
    }

    /// The slow path, which accepts any mapping and reports missing or unknown names.
    #[cold]
    fn extract_from_mapping<'py>(
        &self,
        mapping: &Bound<'py, PyAny>,
    ) -> PyResult<InlineVec<ContiguousArray<'py>>> {
        let ports: Vec<_> = self.inputs.iter().map(|(port, _)| port.clone()).collect();
        let values = pulsenn::Port::arrange(&ports, extract_items(mapping)?).map_err(to_py_err)?;
        let pairs = ports.iter().zip(&values);
        pairs.map(|(port, value)| ContiguousArray::new(&port.name, value, port.dtype)).collect()
    }

    /// Returns a dict that takes ownership of `outputs`.
    pub fn move_to_dict<'py>(
        &self,
        py: Python<'py>,
        outputs: Vec<pulsenn::Tensor>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        for (key, tensor) in self.outputs.iter().zip(outputs) {
            dict.set_item(key, into_numpy(py, tensor)?)?;
        }
        Ok(dict)
    }

    /// Returns a dict with a copy of each output for whose index `get_output` returns a tensor.
    pub fn copy_to_dict<'py, 'a>(
        &self,
        py: Python<'py>,
        get_output: impl Fn(usize) -> Option<TensorView<'a>>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let dict = PyDict::new(py);
        for (index, key) in self.outputs.iter().enumerate() {
            if let Some(tensor) = get_output(index) {
                dict.set_item(key, to_numpy(py, tensor)?)?;
            }
        }
        Ok(dict)
    }
}
