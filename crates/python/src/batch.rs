//! Batches of streams of one model.

use std::sync::Mutex;

use pulsenn::TensorView;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};

use crate::array::{ContiguousArray, InlineVec};
use crate::error::{InputError, to_py_err};
use crate::port::PortNames;
use crate::stream::{Stream, try_lock};

/// Numbered streams that start, pause, finish and reset separately. `Stream.batch` makes one.
///
/// Each member returns what a separate stream would. Members that take the same step in one `push`
/// run it as one program. `batch[member]` is a snapshot of a member, and a stream can be assigned.
#[pyclass(module = "pulsenn", frozen)]
pub struct Batch {
    pub batch: Mutex<pulsenn::Batch>,
    pub port_names: PortNames,
    pub builder: pulsenn::StreamBuilder,
}

fn extract_member_index(member: &Bound<'_, PyAny>) -> PyResult<usize> {
    let to_input_error =
        |_| InputError::new_err(format!("members are numbered from 0, got {member:?}"));
    member.extract().map_err(to_input_error)
}

#[pymethods]
impl Batch {
    /// The number of members whose steps currently run batched with others.
    #[getter]
    fn shared(&self) -> PyResult<usize> {
        Ok(try_lock(&self.batch)?.shared())
    }

    /// Pushes `chunks`, a dict from member index to inputs, and returns each member's outputs.
    ///
    /// A member whose push fails gets its exception in place of a dict, and no other is affected.
    fn push<'py>(&self, chunks: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (py, actual) = (chunks.py(), chunks.get_type());
        let to_input_error =
            |_| InputError::new_err(format!("expected a dict of members, got {actual}"));
        let items = chunks.cast::<PyMapping>().map_err(to_input_error)?.items()?;
        let (results, mut arrays) = (PyDict::new(py), Vec::new());
        for (member, chunks) in items.extract::<Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>>()? {
            let member = extract_member_index(&member)?;
            // Inserting every key now preserves the caller's order.
            results.set_item(member, py.None())?;
            match self.port_names.extract_arrays(&chunks) {
                Ok(member_arrays) => arrays.push((member, member_arrays)),
                Err(error) => results.set_item(member, error.into_value(py))?,
            }
        }
        let views = arrays
            .iter()
            .map(|(_, member_arrays)| member_arrays.iter().map(ContiguousArray::view).collect());
        let views: Vec<InlineVec<TensorView<'_>>> = views.collect::<PyResult<_>>()?;
        let pushes: Vec<_> =
            arrays.iter().zip(&views).map(|((member, _), views)| (*member, &views[..])).collect();
        let batch = &mut *try_lock(&self.batch)?;
        py.detach(|| batch.push(&pushes)).map_err(to_py_err)?;
        for &(member, _) in &pushes {
            match batch.ready(member) {
                Ok(ready) => results.set_item(
                    member,
                    self.port_names.copy_to_dict(py, |index| ready.get(index))?,
                )?,
                Err(error) => results.set_item(member, to_py_err(error).into_value(py))?,
            }
        }
        Ok(results)
    }

    /// Ends one member's input, and returns the rest of its outputs.
    fn finish<'py>(&self, member: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (py, member, batch) =
            (member.py(), extract_member_index(member)?, &mut *try_lock(&self.batch)?);
        let ready = py.detach(|| batch.finish(member)).map_err(to_py_err)?;
        self.port_names.copy_to_dict(py, |index| ready.get(index))
    }

    /// Resets the state of `member`, to start a new signal.
    fn reset(&self, member: &Bound<'_, PyAny>) -> PyResult<()> {
        try_lock(&self.batch)?.reset(extract_member_index(member)?).map_err(to_py_err)
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(try_lock(&self.batch)?.members())
    }

    fn __getitem__(&self, member: &Bound<'_, PyAny>) -> PyResult<Stream> {
        let stream =
            try_lock(&self.batch)?.get(extract_member_index(member)?).map_err(to_py_err)?;
        Ok(Stream::new(member.py(), stream, self.builder.clone()))
    }

    fn __setitem__(&self, member: &Bound<'_, PyAny>, stream: &Stream) -> PyResult<()> {
        let stream = stream.lock_stream()?.clone();
        try_lock(&self.batch)?.set(extract_member_index(member)?, stream).map_err(to_py_err)
    }

    fn __repr__(&self) -> PyResult<String> {
        Ok(format!("<Batch of {} streams>", self.__len__()?))
    }
}
