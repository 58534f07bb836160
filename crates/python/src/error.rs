//! The exception classes, and the conversion from `pulsenn::Error`.

use pyo3::exceptions::PyException;
use pyo3::{PyErr, create_exception};

create_exception!(pulsenn, Error, PyException, "The base class of pulsenn's errors.");
create_exception!(
    pulsenn,
    Invalid,
    Error,
    "The model cannot be read, or it or its data violate the ONNX specification."
);
create_exception!(
    pulsenn,
    Unsupported,
    Error,
    "A feature is not implemented, or a limit is exceeded."
);
create_exception!(
    pulsenn,
    InputError,
    Error,
    "The arguments do not match the model. A stream stays usable."
);
create_exception!(pulsenn, NotStreamable, Error, "An output depends on the whole input.");
create_exception!(pulsenn, DeviceError, Error, "The GPU is missing, lost or out of memory.");

pub fn to_py_err(error: pulsenn::Error) -> PyErr {
    let message = error.to_string();
    match error {
        pulsenn::Error::Invalid(_) => Invalid::new_err(message),
        pulsenn::Error::Unsupported(_) => Unsupported::new_err(message),
        pulsenn::Error::Input(_) => InputError::new_err(message),
        pulsenn::Error::NotStreamable(_) => NotStreamable::new_err(message),
        pulsenn::Error::Device(_) => DeviceError::new_err(message),
        _ => Error::new_err(message),
    }
}
