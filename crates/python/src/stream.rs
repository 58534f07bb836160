//! The `Stream` class.

use std::sync::{Mutex, MutexGuard, TryLockError};

use pulsenn::{StreamBuilder, StreamOutput, TensorView};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::array::{ContiguousArray, InlineVec};
use crate::batch::Batch;
use crate::error::{Error, to_py_err};
use crate::gil::GilPolicy;
use crate::model::extract_count;
use crate::port::{Port, PortNames, wrap_ports};
use crate::waveform::Filter;

/// The state of a model for one signal. `Model.stream` creates one.
///
/// The results of `push` and `finish`, concatenated along `output_axes`, equal `Model.run` on the
/// concatenated input.
#[pyclass(module = "pulsenn", frozen)]
pub struct Stream {
    stream: Mutex<pulsenn::Stream>,
    port_names: PortNames,
    gil_policy: GilPolicy,
    /// The options of the stream, from which `filter` builds another.
    builder: StreamBuilder,
}

/// Never blocks: concurrent pushes have no defined order, and a blocked thread would hold the GIL.
pub fn try_lock<T>(stream: &Mutex<T>) -> PyResult<MutexGuard<'_, T>> {
    stream.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => {
            Error::new_err("another thread is using this stream: give each its own clone()")
        }
        TryLockError::Poisoned(_) => {
            Error::new_err("this stream is unusable after an internal error")
        }
    })
}

fn intern_port_names(py: Python<'_>, stream: &pulsenn::Stream) -> PortNames {
    PortNames::new(py, stream.inputs(), stream.outputs().iter().map(|output| output.name.as_str()))
}

impl Stream {
    pub fn new(py: Python<'_>, stream: pulsenn::Stream, builder: StreamBuilder) -> Self {
        Self {
            port_names: intern_port_names(py, &stream),
            stream: Mutex::new(stream),
            gil_policy: GilPolicy::default(),
            builder,
        }
    }

    pub fn lock_stream(&self) -> PyResult<MutexGuard<'_, pulsenn::Stream>> {
        try_lock(&self.stream)
    }

    fn map_outputs<'py, T: IntoPyObject<'py>>(
        &self,
        py: Python<'py>,
        get: impl Fn(&StreamOutput) -> T,
    ) -> PyResult<Bound<'py, PyDict>> {
        self.lock_stream()?
            .outputs()
            .iter()
            .map(|output| (&output.name, get(output)))
            .into_py_dict(py)
    }
}

#[pymethods]
impl Stream {
    /// The inputs that `push` takes.
    #[getter]
    fn inputs(&self) -> PyResult<Vec<Port>> {
        Ok(wrap_ports(self.lock_stream()?.inputs()))
    }

    /// The time axis of each input. None for a stateful model, where a push is one call.
    #[getter]
    fn input_axes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stream = self.lock_stream()?;
        stream.inputs().iter().map(|port| &port.name).zip(stream.input_axes()).into_py_dict(py)
    }

    /// The time axis of each output, or None where it has none.
    #[getter]
    fn output_axes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.map_outputs(py, |output| output.axis)
    }

    /// The latency of each output, in frames of the first streamed input.
    #[getter]
    fn latency<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        self.map_outputs(py, |output| output.latency)
    }

    /// The size of the state that the stream keeps between pushes.
    #[getter]
    fn state_bytes(&self) -> PyResult<usize> {
        Ok(self.lock_stream()?.state_bytes())
    }

    /// Takes the next frames of each input, and returns the output frames that are now final.
    fn push<'py>(&self, chunks: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let py = chunks.py();
        let arrays = self.port_names.extract_arrays(chunks)?;
        let views: InlineVec<TensorView<'_>> =
            arrays.iter().map(ContiguousArray::view).collect::<PyResult<_>>()?;
        let stream = &mut *self.lock_stream()?;
        let ready =
            self.gil_policy.run_call(py, &views, || stream.push(&views)).map_err(to_py_err)?;
        self.port_names.copy_to_dict(py, |index| ready.get(index))
    }

    /// Ends the input, and returns the remaining frames and the outputs without a time axis.
    fn finish<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stream = &mut *self.lock_stream()?;
        let ready = py.detach(|| stream.finish()).map_err(to_py_err)?;
        self.port_names.copy_to_dict(py, |index| ready.get(index))
    }

    /// Resets the state, to start a new signal.
    fn reset(&self) -> PyResult<()> {
        self.lock_stream()?.reset();
        Ok(())
    }

    /// Returns an independent copy, including the current state.
    fn clone(&self, py: Python<'_>) -> PyResult<Stream> {
        Ok(Stream::new(py, self.lock_stream()?.clone(), self.builder.clone()))
    }

    /// Returns a batch of `members` clones of this stream.
    fn batch(&self, members: &Bound<'_, PyAny>) -> PyResult<Batch> {
        let stream = self.lock_stream()?;
        let batch = stream.batch(extract_count("members", members)?).map_err(to_py_err)?.into();
        Ok(Batch {
            batch,
            port_names: intern_port_names(members.py(), &stream),
            builder: self.builder.clone(),
        })
    }

    /// Returns a new stream with the same options, whose output blocks have the size of its inputs.
    /// Blocks of up to `max_block` samples run as one push.
    fn filter(&self, max_block: &Bound<'_, PyAny>) -> PyResult<Filter> {
        let (builder, samples) = (self.builder.clone(), extract_count("max_block", max_block)?);
        Ok(Filter(max_block.py().detach(|| builder.filter(samples)).map_err(to_py_err)?.into()))
    }
}
