//! The native module of the `pulsenn` Python package.

mod array;
mod attention;
mod batch;
mod compress;
mod error;
mod gil;
mod model;
mod model_source;
mod nested;
mod port;
mod stream;
mod waveform;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::attention::Attention;
    #[pymodule_export]
    use crate::batch::Batch;
    #[pymodule_export]
    use crate::compress::{Compressed, compress};
    #[pymodule_export]
    use crate::error::{DeviceError, Error, InputError, Invalid, NotStreamable, Unsupported};
    #[pymodule_export]
    use crate::model::{Model, load};
    #[pymodule_export]
    use crate::port::Port;
    #[pymodule_export]
    use crate::stream::Stream;
    #[pymodule_export]
    use crate::waveform::{Filter, Stft};

    /// Runs the CLI with `arguments`, and returns the exit status.
    #[pyfunction]
    fn _command(arguments: Vec<std::ffi::OsString>) -> u8 {
        pulsenn_cli::main(arguments)
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
