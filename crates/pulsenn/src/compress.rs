//! Writes a copy of a model with low-precision weights, as standard ONNX.
//!
//! ```no_run
//! # fn main() -> Result<(), pulsenn::Error> {
//! use pulsenn::compress::{Compression, Encoding};
//!
//! let report = Compression::new(Encoding::Int8).write("model.onnx", "small.onnx", |_, _| {})?;
//! println!("{} bytes became {}", report.bytes_before, report.bytes_after);
//! # Ok(()) }
//! ```

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use pulsenn_onnx::compress::Document;
pub use pulsenn_onnx::compress::{Encoding, Narrowed};

use crate::check::compute_relative_error;
use crate::{AtomicFile, Error, Model, Result, TensorView};

/// The settings of a compression.
#[derive(Clone, Debug)]
pub struct Compression<'a> {
    encoding: Encoding,
    excluded_names: Vec<String>,
    external_data: bool,
    sample: Option<&'a [TensorView<'a>]>,
}

/// What a compression has saved, and what that has cost.
#[derive(Clone, Debug)]
pub struct Report {
    /// The size of the source, with its external data.
    pub bytes_before: u64,
    /// The size of the result, with its external data.
    pub bytes_after: u64,
    /// The file that holds the result's weights, if its own does not.
    pub data_file: Option<PathBuf>,
    /// Each weight that was considered.
    pub weights: Vec<Narrowed>,
    /// For each output on the sample, the norm of its change over its norm. It is infinite if its
    /// shape has changed.
    pub errors: Vec<(String, f64)>,
}

impl<'a> Compression<'a> {
    /// Converts the weights of matmuls, convolutions, RNNs and embeddings to `encoding`.
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, excluded_names: Vec::new(), external_data: false, sample: None }
    }

    /// Leaves the weights as they are whose names contain this text.
    pub fn keep(mut self, part_of_name: impl Into<String>) -> Self {
        self.excluded_names.push(part_of_name.into());
        self
    }

    /// Puts the weights in a second file, with `.data` added to the name, also below 2 GiB.
    pub fn external_data(self, external_data: bool) -> Self {
        Self { external_data, ..self }
    }

    /// Measures each output's error on these inputs, which are as for [`Model::run`].
    pub fn sample(self, inputs: &'a [TensorView<'a>]) -> Self {
        Self { sample: Some(inputs), ..self }
    }

    /// Reads `source` and writes `target`, which appears complete or not at all. `progress` gets
    /// the elements of weights that are done, and their total.
    pub fn write(
        &self,
        source: impl AsRef<Path>,
        target: impl AsRef<Path>,
        progress: impl FnMut(u64, u64),
    ) -> Result<Report> {
        let (source, target) = (source.as_ref(), target.as_ref());
        let run_sample = |path: &Path| {
            let model = Model::load(path)?;
            let Some(sample) = self.sample else { return Ok(Vec::new()) };
            let names = model.outputs().iter().map(|port| port.name.clone());
            Ok::<Vec<_>, Error>(names.zip(model.to_deterministic()?.run(sample)?).collect())
        };
        let expected = run_sample(source)?;
        let mut document = Document::read(source)?;
        let mut model_file = create_output(target, document.sources())?;
        let names = document.weights();
        if let Some(part) =
            self.excluded_names.iter().find(|&part| !names.iter().any(|name| name.contains(part)))
        {
            return Err(Error::Input(format!("no weight has {part:?} in its name")));
        }
        let is_excluded = |name: &str| self.excluded_names.iter().any(|part| name.contains(part));
        let weights = document.compress(self.encoding, is_excluded, progress)?;

        let mut data_file = None;
        if self.external_data || !document.fits() {
            let name = model_file.path().file_name().and_then(|name| name.to_str());
            let name = name.ok_or_else(|| Error::Input(format!("{target:?} is not UTF-8")))?;
            let name = format!("{name}.data");
            document.detach(&name)?;
            let data = create_output(&model_file.path().with_file_name(name), document.sources())?;
            write_output(data_file.insert(data), |out| document.write_data(out))?;
        }
        write_output(&mut model_file, |out| document.write(out))?;
        let bytes_before = sum_file_sizes(document.sources());
        drop(document);
        let data_file = data_file.map(commit_output).transpose()?;
        let written = commit_output(model_file)?;

        let errors = run_sample(&written)?.into_iter().zip(expected);
        let errors =
            errors.map(|((name, actual), (_, old))| (name, compute_relative_error(&actual, &old)));
        let bytes_after = sum_file_sizes(data_file.iter().chain([&written]));
        Ok(Report { bytes_before, bytes_after, data_file, weights, errors: errors.collect() })
    }
}

fn sum_file_sizes<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> u64 {
    files.into_iter().flat_map(|file| file.metadata()).map(|actual| actual.len()).sum()
}

fn make_write_error(path: &Path, cause: io::Error) -> Error {
    Error::Invalid(format!("cannot write {}: {cause}", path.display()))
}

/// Creates the output `target`, which must not be one of `sources`.
fn create_output(target: &Path, sources: &[PathBuf]) -> Result<AtomicFile> {
    let path = AtomicFile::resolve_path(target).map_err(|error| make_write_error(target, error))?;
    if sources.iter().any(|source| source.canonicalize().is_ok_and(|source| source == path)) {
        return Err(Error::Input(format!("{target:?} is an input: choose another output")));
    }
    AtomicFile::create(&path).map_err(|error| make_write_error(target, error))
}

fn write_output(
    file: &mut AtomicFile,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let mut writer = BufWriter::new(file.file_mut());
    let result = write(&mut writer).and_then(|()| writer.into_inner()?.sync_all());
    result.map_err(|error| make_write_error(file.path(), error))
}

fn commit_output(file: AtomicFile) -> Result<PathBuf> {
    let path = file.path().to_owned();
    file.commit().map_err(|error| make_write_error(&path, error))
}
