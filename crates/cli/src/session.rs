//! A loaded model, with the state that the inputs and outputs of a subcommand share.

use std::path::{Path, PathBuf};

use anyhow::Result;
use pulsenn::{Error, Model, Port, Size, Tensor};

use crate::hub;
use crate::inputs::{self, InputSource};
use crate::options::{Options, parse_sample_rate};

pub struct Session<'a> {
    pub options: &'a Options,
    pub model: Model,
    /// The local path of the model file.
    pub model_path: PathBuf,
    /// The model's sample rate: `--rate`, else its metadata, else that of the first audio input.
    pub sample_rate: Option<u32>,
    /// The files opened for reading so far, which no output may overwrite.
    pub input_paths: Vec<PathBuf>,
}

impl<'a> Session<'a> {
    /// Loads the model, and checks that each `--dim` names one of its symbolic dims.
    pub fn new(options: &'a Options) -> Result<Self> {
        let local_model = hub::resolve_model(&options.model)?;
        let model = Model::options()
            .device(options.device)
            .threads(options.threads.get())
            .precision(options.precision)
            .load(&local_model.path);
        if let Err(Error::Invalid(_)) = model {
            local_model.evict_downloads();
        }
        let (model, model_path) = (model?, local_model.path);
        let rate_entry = model.metadata().iter().find(|(key, _)| key == "sample_rate");
        let sample_rate = options.rate.or_else(|| parse_sample_rate(&rate_entry?.1).ok());
        for (name, _) in &options.dims {
            let mut sizes = model.inputs().iter().flat_map(|port| port.shape.iter().flatten());
            if !sizes.any(|size| matches!(size, Size::Named(declared) if declared == name)) {
                usage_error!("no input has a dim {name:?}: `pulsenn inspect` lists them");
            }
        }
        Ok(Self { options, model, sample_rate, input_paths: vec![model_path.clone()], model_path })
    }

    /// Returns a usage error that names `label` if `output_path` is one of the input files.
    pub fn check_not_an_input(&self, label: &str, output_path: &Path) -> Result<()> {
        let is_same_file = |input_path: &PathBuf| {
            input_path.is_file()
                && output_path.is_file()
                && same_file::is_same_file(input_path, output_path).unwrap_or(false)
        };
        if self.input_paths.iter().any(is_same_file) {
            usage_error!("writing {label:?} would overwrite an input: choose another path");
        }
        Ok(())
    }

    /// Returns the value of `size` if it is static or given by `--dim`.
    pub fn resolve_size(&self, size: &Size) -> Option<usize> {
        match size {
            Size::Fixed(size) => Some(*size),
            Size::Named(name) => {
                self.options.dims.iter().rfind(|(dim, _)| dim == name).map(|(_, size)| size.0)
            }
        }
    }

    /// Reads each `[NAME=]FILE` of `arguments` completely. Returns input names with their tensors.
    /// An optional input that `arguments` name becomes an input of the session's model.
    pub fn read_tensors(&mut self, arguments: &[String]) -> Result<Vec<(String, Tensor)>> {
        let optional_names: Vec<_> =
            self.model.optional_inputs().iter().map(|port| port.name.as_str()).collect();
        let get_name = |argument| inputs::split_argument(argument, &optional_names).0;
        self.model =
            self.model.with_inputs(arguments.iter().map(String::as_str).filter_map(get_name))?;
        let ports = self.model.inputs().to_vec();
        let sources = inputs::open_inputs(self, arguments, &ports)?;
        let read_tensor = |(name, source): (String, InputSource)| {
            let tensor = source.into_tensor(self, &ports[Port::find(&ports, &name)?])?;
            Ok((name, tensor))
        };
        sources.into_iter().map(read_tensor).collect()
    }
}
