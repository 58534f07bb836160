//! Loads a model, runs it and creates its streams.

use std::path::PathBuf;

use pulsenn::{Tensor, TensorView};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{IntoPyDict, PyBytes, PyDict};

use crate::array::{ContiguousArray, InlineVec};
use crate::error::{InputError, to_py_err};
use crate::gil::GilPolicy;
use crate::model_source::ModelSource;
use crate::port::{Port, PortNames, extract_items, wrap_ports};
use crate::stream::Stream;
use crate::waveform::Stft;

/// Loads an ONNX model from a path, or from the bytes of a file without external weights.
#[pyfunction]
#[pyo3(signature = (source, *, threads = 1, precision = "f32", device = "cpu"))]
pub fn load(
    source: &Bound<'_, PyAny>,
    threads: i64,
    precision: &str,
    device: &str,
) -> PyResult<Model> {
    if threads < 1 {
        return Err(InputError::new_err(format!("threads must be at least 1, got {threads}")));
    }
    let load_arguments =
        LoadArguments { threads, precision: precision.into(), device: device.into() };
    let device = device.parse().map_err(to_py_err)?;
    let precision = precision.parse().map_err(|error| InputError::new_err(format!("{error}")))?;
    let (py, options) = (
        source.py(),
        pulsenn::Model::options().threads(threads as usize).precision(precision).device(device),
    );
    let (model_source, model) = if let Ok(bytes) = source.extract::<PyBackedBytes>() {
        let py_bytes = source.cast().cloned().unwrap_or_else(|_| PyBytes::new(py, &bytes));
        let bytes = bytes.to_vec();
        (ModelSource::Bytes(py_bytes.unbind()), py.detach(|| options.load_bytes(bytes)))
    } else if let Ok(path) = source.extract::<PathBuf>() {
        (ModelSource::from_path(&path), py.detach(|| options.load(path)))
    } else {
        let actual = source.get_type();
        return Err(InputError::new_err(format!("expected a path or bytes, got {actual}")));
    };
    let model = model.map_err(to_py_err)?;
    let outputs = model.outputs().iter().map(|port| port.name.as_str());
    let port_names = PortNames::new(py, model.inputs(), outputs);
    Ok(Model { port_names, model, gil_policy: GilPolicy::default(), model_source, load_arguments })
}

/// An immutable model, which threads can share. `pulsenn.load` creates one.
#[pyclass(module = "pulsenn", frozen)]
pub struct Model {
    model: pulsenn::Model,
    port_names: PortNames,
    gil_policy: GilPolicy,
    model_source: ModelSource,
    load_arguments: LoadArguments,
}

/// The keyword arguments of [`load`], which a pickle passes again.
struct LoadArguments {
    threads: i64,
    precision: String,
    device: String,
}

type Keyword<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

#[pymethods]
impl Model {
    /// The inputs, in the file's order.
    #[getter]
    fn inputs(&self) -> Vec<Port> {
        wrap_ports(self.model.inputs())
    }

    /// The initializers that the file also lists as inputs. A call may pass values for them.
    #[getter]
    fn optional_inputs(&self) -> Vec<Port> {
        wrap_ports(self.model.optional_inputs())
    }

    /// The outputs, with the shapes that the file declares.
    #[getter]
    fn outputs(&self) -> Vec<Port> {
        wrap_ports(self.model.outputs())
    }

    /// The model's metadata entries, such as `sample_rate`.
    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.model.metadata().into_py_dict(py)
    }

    /// The instruction set that the model runs with.
    #[getter]
    fn instruction_set(&self) -> &'static str {
        self.model.instruction_set()
    }

    /// Runs the model on whole inputs, and returns its outputs by name.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        if !self.model.optional_inputs().is_empty()
            && inputs.len().is_ok_and(|len| len > self.model.inputs().len())
        {
            let items = extract_items(inputs)?;
            let model = self.model.with_inputs(items.iter().map(|(name, _)| name.as_str()));
            return crate::nested::run_nested(&model.map_err(to_py_err)?, inputs);
        }
        if !crate::nested::has_only_tensor_ports(&self.model) {
            return crate::nested::run_nested(&self.model, inputs);
        }
        let py = inputs.py();
        let arrays = self.port_names.extract_arrays(inputs)?;
        let views: InlineVec<TensorView<'_>> =
            arrays.iter().map(ContiguousArray::view).collect::<PyResult<_>>()?;
        let outputs =
            self.gil_policy.run_call(py, &views, || self.model.run(&views)).map_err(to_py_err)?;
        self.port_names.move_to_dict(py, outputs)
    }

    /// Creates a stream.
    ///
    /// `axes` maps each streamed input to its time axis, and `constants` binds the other inputs.
    /// For a stateful model, `state` maps each state input to the output that updates it, and
    /// `initial` sets nonzero initial values. `dims`, `max_chunk` and `capacity` preallocate all
    /// memory. No argument is needed if the roles of the inputs are unambiguous. `stft` wraps a
    /// spectrum model, so that the stream takes and returns `[channels, samples]`.
    #[pyo3(signature = (
        *, axes = None, constants = None, state = None, initial = None, dims = None,
        max_chunk = None, capacity = None, stft = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python keywords")]
    fn stream<'py>(
        &self,
        py: Python<'py>,
        axes: Keyword<'_, 'py>,
        constants: Keyword<'_, 'py>,
        state: Keyword<'_, 'py>,
        initial: Keyword<'_, 'py>,
        dims: Keyword<'_, 'py>,
        max_chunk: Keyword<'_, 'py>,
        capacity: Keyword<'_, 'py>,
        stft: Option<&Stft>,
    ) -> PyResult<Stream> {
        let extract_option =
            |keyword: Keyword<'_, 'py>| keyword.map_or(Ok(Vec::new()), extract_items);
        let mut builder = self.model.stream();
        for (name, axis) in extract_option(axes)? {
            builder = builder.axis(&name, self.extract_axis(&name, &axis)?);
        }
        for (name, value) in extract_option(constants)? {
            builder = builder.constant(&name, self.extract_tensor(&name, &value)?);
        }
        for (name, output) in extract_option(state)? {
            let output = output.extract().map_err(|_| {
                InputError::new_err(format!("state {name:?} must name an output, got {output:?}"))
            })?;
            builder = builder.state(&name, output);
        }
        for (name, value) in extract_option(initial)? {
            builder = builder.initial(&name, self.extract_tensor(&name, &value)?);
        }
        for (name, size) in extract_option(dims)? {
            builder = builder.dim(&name, extract_count(&format!("dim {name:?}"), &size)?);
        }
        if let Some(frames) = max_chunk {
            builder = builder.max_chunk(extract_count("max_chunk", frames)?);
        }
        if let Some(frames) = capacity {
            builder = builder.capacity(extract_count("capacity", frames)?);
        }
        if let Some(stft) = stft {
            builder = builder.stft(stft.0.clone());
        }
        let stream = py.detach(|| builder.clone().build()).map_err(to_py_err)?;
        Ok(Stream::new(py, stream, builder))
    }

    /// Unpickling loads the model again, with the same arguments.
    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyAny>, (Bound<'py, PyAny>,))> {
        let LoadArguments { threads, precision, device } = &self.load_arguments;
        let keywords = PyDict::new(py);
        keywords.set_item("threads", threads)?;
        keywords.set_item("precision", precision)?;
        keywords.set_item("device", device)?;
        let load = py.import("pulsenn")?.getattr("load")?;
        let partial_load =
            py.import("functools")?.call_method("partial", (load,), Some(&keywords))?;
        Ok((partial_load, (self.model_source.to_load_argument(py, &self.model)?,)))
    }

    fn __repr__(&self) -> String {
        let format_ports = |ports: &[pulsenn::Port]| {
            let ports = ports.iter().map(|port| format!("{:?}: {port}", port.name));
            ports.collect::<Vec<_>>().join(", ")
        };
        format!(
            "<Model ({}) -> ({})>",
            format_ports(self.model.inputs()),
            format_ports(self.model.outputs())
        )
    }
}

impl Model {
    fn find_input(&self, name: &str) -> PyResult<&pulsenn::Port> {
        let inputs = self.model.inputs();
        match self.model.optional_inputs().iter().find(|port| port.name == name) {
            Some(port) => Ok(port),
            None => Ok(&inputs[pulsenn::Port::find(inputs, name).map_err(to_py_err)?]),
        }
    }

    fn extract_tensor(&self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        Ok(ContiguousArray::new(name, value, self.find_input(name)?.dtype)?.view()?.to_tensor())
    }

    /// Negative axes count from the end, as in NumPy.
    fn extract_axis(&self, name: &str, axis: &Bound<'_, PyAny>) -> PyResult<usize> {
        let port = self.find_input(name)?;
        let from_end = || port.shape.as_ref()?.len().checked_add_signed(axis.extract().ok()?);
        axis.extract().ok().or_else(from_end).ok_or_else(|| {
            InputError::new_err(format!("input {name:?} is {port}, which has no axis {axis:?}"))
        })
    }
}

/// Extracts a `usize` from `value`, or raises an `InputError` about the argument `name`.
pub fn extract_count(name: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    let to_input_error =
        |_| InputError::new_err(format!("{name} must be a non-negative integer, got {value:?}"));
    value.extract().map_err(to_input_error)
}
