//! The bytes or file that a model was loaded from, which its pickle stores.

use std::path::{Path, PathBuf};

use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Invalid, to_py_err};

pub enum ModelSource {
    Bytes(Py<PyBytes>),
    File(PathBuf),
}

impl ModelSource {
    pub fn from_path(path: &Path) -> Self {
        Self::File(std::path::absolute(path).unwrap_or_else(|_| path.into()))
    }

    /// Returns the `source` argument of `load` for `model`: the file's bytes, which are valid on another
    /// machine, or its path if it has external weights.
    pub fn to_load_argument<'py>(
        &self,
        py: Python<'py>,
        model: &pulsenn::Model,
    ) -> PyResult<Bound<'py, PyAny>> {
        let path = match self {
            Self::Bytes(bytes) => return Ok(bytes.bind(py).clone().into_any()),
            Self::File(path) => path,
        };
        if !path.is_file() || !model.matches_file(path) {
            return Err(Invalid::new_err(format!(
                "cannot pickle the model: {path:?} was changed or removed since it was loaded; \
                 load it from its bytes instead"
            )));
        }
        if pulsenn::external_files(path).map_err(to_py_err)?.is_empty() {
            return Ok(PyBytes::new(py, &std::fs::read(path)?).into_any());
        }
        path.into_pyobject(py)
    }
}
