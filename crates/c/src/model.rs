//! Loads a model, and runs it on whole inputs.

use std::ffi::{CString, c_char, c_void};

use pulsenn::{Error, Result};

use crate::status::{
    Status, get_indexed, read_c_str, read_slice, require_non_null, to_c_string, write_handle,
    write_result,
};
use crate::tensor::{OwnedPort, Port, Tensor, read_tensor_views};

/// An immutable model, which threads can share.
pub struct Model {
    pub(crate) model: pulsenn::Model,
    inputs: Vec<OwnedPort>,
    outputs: Vec<OwnedPort>,
    metadata: Vec<CString>,
}

/// The outputs of a run.
pub struct Results(Vec<pulsenn::Tensor>);

/// Options for loading a model. A zero-initialized struct selects the defaults.
#[repr(C)]
pub struct Options {
    /// The number of threads for large steps, including the caller's. The default is 1.
    pub threads: usize,
    /// "f32", the default, or "f16", "bf16" or "int8" to allow lower-precision arithmetic.
    pub precision: *const c_char,
}

/// # Safety
/// `options.precision` is null or NUL-terminated.
unsafe fn load_model(
    options: Option<&Options>,
    load: impl FnOnce(pulsenn::Options) -> Result<pulsenn::Model>,
) -> Result<Model> {
    let mut load_options =
        pulsenn::Model::options().threads(options.map_or(1, |o| o.threads.max(1)));
    if let Some(options) = options.filter(|options| !options.precision.is_null()) {
        // SAFETY: the caller guarantees this function's contract.
        let precision = unsafe { read_c_str(options.precision, "precision") }?.parse();
        load_options =
            load_options.precision(precision.map_err(|error| Error::Input(format!("{error}")))?);
    }
    let model = load(load_options)?;
    Ok(Model {
        inputs: OwnedPort::from_ports(model.inputs()),
        outputs: OwnedPort::from_ports(model.outputs()),
        metadata: model.metadata().iter().map(|(_, value)| to_c_string(value)).collect(),
        model,
    })
}

/// Loads the ONNX file at `path`, which is UTF-8. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_model_load(
    path: *const c_char,
    options: Option<&Options>,
    out: *mut *mut Model,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        write_handle(out, || {
            load_model(options, |load_options| load_options.load(read_c_str(path, "path")?))
        })
    }
}

/// Loads an ONNX file without external weights from `len` `bytes`, which may be freed afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_model_load_bytes(
    bytes: *const c_void,
    len: usize,
    options: Option<&Options>,
    out: *mut *mut Model,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        let read_bytes = || read_slice(bytes.cast::<u8>(), len, "bytes");
        write_handle(out, || {
            load_model(options, |load_options| load_options.load_bytes(read_bytes()?))
        })
    }
}

/// Frees a model, unless it is null. Its streams and filters stay usable.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_model_free(model: Option<Box<Model>>) {
    drop(model);
}

/// The number of inputs.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_model_input_count(model: Option<&Model>) -> usize {
    model.map_or(0, |model| model.inputs.len())
}

/// The number of outputs.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_model_output_count(model: Option<&Model>) -> usize {
    model.map_or(0, |model| model.outputs.len())
}

/// Writes the name, type and shape of input `index` to `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_model_input(
    model: Option<&Model>,
    index: usize,
    out: *mut Port,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        write_result(out, || {
            Ok(get_indexed(&require_non_null(model, "model")?.inputs, index, "input")?.as_port())
        })
    }
}

/// Writes the name, type and shape of output `index` to `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_model_output(
    model: Option<&Model>,
    index: usize,
    out: *mut Port,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        write_result(out, || {
            Ok(get_indexed(&require_non_null(model, "model")?.outputs, index, "output")?.as_port())
        })
    }
}

/// The metadata value for `key`, such as "sample_rate", or null. It is valid as long as the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_model_metadata(
    model: Option<&Model>,
    key: *const c_char,
) -> *const c_char {
    // SAFETY: the crate's contract covers every pointer.
    let key = unsafe { read_c_str(key, "key") }.ok();
    let value = model.zip(key).and_then(|(model, key)| {
        model.metadata.get(model.model.metadata().iter().position(|entry| entry.0 == key)?)
    });
    value.map_or(std::ptr::null(), |value| value.as_ptr())
}

/// Runs the model on `count` whole `inputs`, in the order of its input ports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_model_run(
    model: Option<&Model>,
    inputs: *const Tensor,
    count: usize,
    out: *mut *mut Results,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        write_handle(out, || {
            require_non_null(model, "model")?
                .model
                .run(&read_tensor_views(inputs, count)?)
                .map(Results)
        })
    }
}

/// Writes a view of output `index` to `out`. It is valid as long as `results`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_results_get(
    results: Option<&Results>,
    index: usize,
    out: *mut Tensor,
) -> Status {
    let get_output = || {
        Ok(Tensor::from_view(Some(
            get_indexed(&require_non_null(results, "results")?.0, index, "output")?.view(),
        )))
    };
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_result(out, get_output) }
}

/// Frees results, unless they are null.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_results_free(results: Option<Box<Results>>) {
    drop(results);
}
