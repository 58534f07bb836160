//! How a model is loaded.

use std::path::Path;

use pulsenn_onnx::OnnxModel;

use crate::{Device, Error, Model, Precision, Result};

/// Settings for loading a model. [`Model::options`] gives the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) threads: usize,
    pub(crate) precision: Precision,
    pub(crate) device: Device,
}

impl Default for Options {
    fn default() -> Self {
        Self { threads: 1, precision: Precision::F32, device: Device::Cpu }
    }
}

impl Options {
    /// Lets large steps use this many threads, the caller's included, or as many as the process has
    /// cores if that is fewer. They sleep between calls, and small work stays on the caller's.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = threads;
        self
    }

    /// Permits low-precision weights and GEMMs, for speed.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Chooses where the model runs.
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Reads an ONNX file.
    pub fn load(self, path: impl AsRef<Path>) -> Result<Model> {
        self.validate()?;
        Model::new(OnnxModel::open(path.as_ref())?.into(), None, self)
    }

    /// Reads the contents of an ONNX file that holds its own weights.
    pub fn load_bytes(self, bytes: impl Into<Vec<u8>>) -> Result<Model> {
        self.validate()?;
        Model::new(OnnxModel::from_bytes(bytes.into())?.into(), None, self)
    }

    fn validate(self) -> Result<()> {
        match self.threads {
            0 => Err(Error::Input("threads must be at least 1, got 0".into())),
            _ => Ok(()),
        }
    }
}

/// The files that hold a model's external weights, relative to its directory and as it names them.
/// They need not exist yet.
pub fn external_files(model: impl AsRef<Path>) -> Result<Vec<String>> {
    Ok(pulsenn_onnx::external_files(model.as_ref())?)
}
