//! Runs models whose ports include sequences, optionals or sub-byte integers.

use numpy::PyArrayDescr;
use pulsenn::{DType, Form, Model, Nested, Port, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use crate::array::{ContiguousArray, get_descriptor, into_numpy};
use crate::error::{InputError, Unsupported, to_py_err};
use crate::port::extract_items;

/// Whether every port is a plain tensor.
pub fn has_only_tensor_ports(model: &Model) -> bool {
    model.inputs().iter().chain(model.outputs()).all(|port| port.form == Form::default())
}

/// Returns the `numpy.dtype` object for the elements of `port`.
pub fn get_port_descriptor<'py>(
    py: Python<'py>,
    port: &Port,
) -> PyResult<Bound<'py, PyArrayDescr>> {
    let Some(bits) = port.form.bits else { return get_descriptor(py, port.dtype).cloned() };
    let name = format!("{}int{bits}", if port.dtype == DType::U8 { "u" } else { "" });
    let to_import_error =
        |_| Unsupported::new_err(format!("{name} arrays need `pip install ml_dtypes`"));
    let scalar = py.import("ml_dtypes").and_then(|module| module.getattr(&name));
    PyArrayDescr::new(py, scalar.map_err(to_import_error)?)
}

fn extract_array<'py>(port: &Port, value: &Bound<'py, PyAny>) -> PyResult<ContiguousArray<'py>> {
    if port.form.bits.is_none() {
        return ContiguousArray::new(&port.name, value, port.dtype);
    }
    let (name, expected) = (&port.name, get_port_descriptor(value.py(), port)?);
    let actual = value.getattr("dtype").unwrap_or_else(|_| value.get_type().into_any());
    if !actual.eq(&expected)? {
        return Err(InputError::new_err(format!(
            "input {name:?} must hold {expected}, got {actual}"
        )));
    }
    ContiguousArray::new(name, &value.call_method1("astype", (port.dtype.name(),))?, port.dtype)
}

fn extract_input<'py>(
    port: &Port,
    value: &Bound<'py, PyAny>,
) -> PyResult<Nested<ContiguousArray<'py>>> {
    let is_list = value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    Ok(if value.is_none() {
        Nested::Absent
    } else if port.form.sequence && is_list {
        Nested::Sequence(
            value.try_iter()?.map(|x| extract_array(port, &x?)).collect::<PyResult<_>>()?,
        )
    } else {
        Nested::Tensor(extract_array(port, value)?)
    })
}

fn convert_output<'py>(
    py: Python<'py>,
    port: &Port,
    value: Nested<Tensor>,
) -> PyResult<Bound<'py, PyAny>> {
    let to_array = |tensor: Tensor| {
        let is_sub_byte = port.form.bits.is_some() && tensor.dtype() == port.dtype;
        let array = into_numpy(py, tensor)?.into_any();
        if is_sub_byte {
            array.call_method1("astype", (get_port_descriptor(py, port)?,))
        } else {
            Ok(array)
        }
    };
    match value {
        Nested::Tensor(tensor) => to_array(tensor),
        Nested::Sequence(tensors) => {
            Ok(PyList::new(py, tensors.into_iter().map(to_array).collect::<PyResult<Vec<_>>>()?)?
                .into_any())
        }
        Nested::Absent => Ok(py.None().into_bound(py)),
    }
}

/// Sequences are lists, and an absent optional is `None`.
pub fn run_nested<'py>(model: &Model, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    let (py, values) =
        (inputs.py(), Port::arrange(model.inputs(), extract_items(inputs)?).map_err(to_py_err)?);
    let arrays = model.inputs().iter().zip(&values).map(|(port, value)| extract_input(port, value));
    let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    let views = arrays.iter().map(|array| array.try_map(ContiguousArray::view));
    let views = views.collect::<PyResult<Vec<_>>>()?;
    let (results, dict) =
        (py.detach(|| model.run_nested(&views)).map_err(to_py_err)?, PyDict::new(py));
    for (port, result) in model.outputs().iter().zip(results) {
        dict.set_item(&port.name, convert_output(py, port, result)?)?;
    }
    Ok(dict)
}
