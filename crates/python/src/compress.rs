//! Weight compression.

use std::path::PathBuf;

use pulsenn::TensorView;
use pulsenn::compress::{Compression, Report};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::array::ContiguousArray;
use crate::error::{InputError, to_py_err};
use crate::port::PortNames;

/// Writes a copy of an ONNX file with lower-precision weights, and returns a report.
///
/// `weights` is "f16", "int8", "int4", or "palette4" to "palette8". Weights whose names contain a
/// string of `keep` are unchanged. With a `sample` of inputs, each output's error is measured.
/// `progress` is called with the number of completed elements and their total.
#[pyfunction]
#[pyo3(signature = (
    source, target, *, weights, sample = None, keep = Vec::new(), external_data = false,
    progress = None
))]
#[expect(clippy::too_many_arguments, reason = "they are Python keywords")]
pub fn compress(
    py: Python<'_>,
    source: PathBuf,
    target: PathBuf,
    weights: &str,
    sample: Option<&Bound<'_, PyAny>>,
    keep: Vec<String>,
    external_data: bool,
    progress: Option<Py<PyAny>>,
) -> PyResult<Compressed> {
    let encoding = weights.parse().map_err(|error| InputError::new_err(format!("{error}")))?;
    let arrays = sample.map(|sample| {
        let model = py.detach(|| pulsenn::Model::load(&source)).map_err(to_py_err)?;
        PortNames::new(py, model.inputs(), std::iter::empty()).extract_arrays(sample)
    });
    let arrays = arrays.transpose()?;
    let views = arrays.iter().flatten().map(ContiguousArray::view);
    let views: Vec<TensorView<'_>> = views.collect::<PyResult<_>>()?;
    let mut compression = Compression::new(encoding).external_data(external_data);
    compression = keep.iter().fold(compression, Compression::keep);
    if arrays.is_some() {
        compression = compression.sample(&views);
    }
    let mut callback_result = Ok(());
    let report_progress = |completed: u64, total: u64| {
        if let (Some(progress), Ok(())) = (&progress, &callback_result) {
            callback_result = Python::attach(|py| progress.call1(py, (completed, total)).map(drop));
        }
    };
    let report =
        py.detach(|| compression.write(&source, &target, report_progress)).map_err(to_py_err)?;
    callback_result.map(|()| Compressed(report))
}

/// The sizes and errors that `pulsenn.compress` reports.
#[pyclass(module = "pulsenn", frozen)]
pub struct Compressed(Report);

#[pymethods]
impl Compressed {
    /// The size of the source, with its external data.
    #[getter]
    fn bytes_before(&self) -> u64 {
        self.0.bytes_before
    }

    /// The size of the result, with its external data.
    #[getter]
    fn bytes_after(&self) -> u64 {
        self.0.bytes_after
    }

    /// The external data file of the result, if it has one.
    #[getter]
    fn data_file(&self) -> Option<PathBuf> {
        self.0.data_file.clone()
    }

    /// The name, the encoding and the relative error of each weight.
    #[getter]
    fn weights(&self) -> Vec<(String, String, f64)> {
        let weights = self.0.weights.iter();
        weights.map(|x| (x.name.clone(), x.stored_as(), x.error)).collect()
    }

    /// Each output's relative error on the sample.
    #[getter]
    fn errors<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, pyo3::types::PyDict>> {
        self.0.errors.iter().cloned().into_py_dict(py)
    }

    fn __repr__(&self) -> String {
        let Report { bytes_before, bytes_after, errors, .. } = &self.0;
        format!("<Compressed {bytes_before} bytes to {bytes_after}, errors {errors:?}>")
    }
}
