//! Writes results to the destinations that `--output` arguments name. Files are written atomically.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pulsenn::{AtomicFile, DType, TensorView};
use serde_json::{Value, json};

use crate::file::raw::{self, SampleFormat};
use crate::file::spool::Spool;
use crate::file::{get_extension, npy, npz, wav};
use crate::inputs::split_argument;
use crate::options::parse_sample_rate;
use crate::report::Report;
use crate::session::Session;
use crate::signal;
use crate::waveform::MAX_CHANNELS;

/// The report prints the values of an output that has at most this many elements.
const MAX_PRINTED_ELEMENTS: usize = 16;

#[derive(clap::Args)]
pub struct OutputOptions {
    /// An .npy or .wav file for one output, an .npz file for all, - for raw samples, or a directory if an input is one
    #[arg(short, long = "output", value_name = "[NAME=]FILE")]
    pub outputs: Vec<String>,
    /// The sample rate of output WAV files [default: the model's]
    #[arg(long, value_name = "HZ", value_parser = parse_sample_rate, help_heading = "Audio")]
    output_rate: Option<u32>,
}

impl OutputOptions {
    /// Returns a copy whose only `--output` argument is `output`.
    pub fn with_output(&self, output: String) -> Self {
        Self { outputs: vec![output], output_rate: self.output_rate }
    }

    pub fn uses_stdout(&self) -> bool {
        self.outputs.iter().any(|output| output == "-" || output.ends_with("=-"))
    }
}

/// How the successive chunks of an output are combined.
#[derive(Clone, Copy)]
pub enum Concatenation {
    /// The output has only one chunk.
    Single,
    AlongAxis(usize),
    /// Each chunk is one call of a stateful model. Arrays stack them, and audio concatenates them.
    PerCall,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Npy,
    Npz,
    Wav { sample_rate: u32 },
    Raw,
}

/// The file or standard output that one `--output` argument names.
struct Destination {
    /// The path as the user wrote it.
    label: String,
    /// The absolute path, with symbolic links resolved.
    path: PathBuf,
    format: Format,
    members: Vec<Member>,
    channel_count: usize,
}

/// A model output that is written to a [`Destination`].
struct Member {
    output_index: usize,
    /// `None` until the first chunk.
    spool: Option<Spool>,
}

/// What the report states about an output.
#[derive(Clone)]
struct Summary {
    dtype: DType,
    /// The shape of all chunks so far.
    shape: Vec<usize>,
    /// Set for an output of at most [`MAX_PRINTED_ELEMENTS`].
    elements: Option<Vec<f64>>,
}

pub struct OutputWriter {
    names: Vec<String>,
    summaries: Vec<Option<Summary>>,
    destinations: Vec<Destination>,
    sample_format: SampleFormat,
}

impl OutputWriter {
    /// Validates `options` for the outputs `names` before the model runs. The inputs of `session`
    /// must already be open, because they determine the sample rate and must not be overwritten.
    pub fn new(options: &OutputOptions, session: &Session<'_>, names: &[&str]) -> Result<Self> {
        let sample_rate = options.output_rate.or(session.sample_rate);
        let mut destinations: Vec<Destination> = Vec::new();
        for argument in &options.outputs {
            let destination = Destination::new(argument, names, sample_rate)?;
            let Destination { label, path, .. } = &destination;
            session.check_not_an_input(label, path)?;
            if destinations.iter().any(|other| other.path == *path) {
                usage_error!("{label:?} is given as an output twice");
            }
            destinations.push(destination);
        }
        Ok(Self {
            names: names.iter().map(|&name| name.into()).collect(),
            summaries: vec![None; names.len()],
            destinations,
            sample_format: session.options.sample_format,
        })
    }

    /// Appends `chunk` to output `output_index` in each of its destinations.
    pub fn append_chunk(
        &mut self,
        output_index: usize,
        chunk: TensorView<'_>,
        concatenation: Concatenation,
    ) -> Result<()> {
        let (dtype, stacked_shape) = (chunk.dtype(), [&[1], chunk.shape()].concat());
        let (array, axis) = match concatenation {
            Concatenation::Single => (chunk, None),
            Concatenation::AlongAxis(axis) => (chunk, Some(axis)),
            Concatenation::PerCall => {
                (TensorView::from_bytes(dtype, &stacked_shape, chunk.bytes())?, Some(0))
            }
        };
        match (&mut self.summaries[output_index], axis) {
            (Some(summary), Some(axis)) => summary.shape[axis] += array.shape()[axis],
            (summary, _) => {
                let is_small = chunk.bytes().len() <= MAX_PRINTED_ELEMENTS * dtype.size();
                let elements = (is_small && axis.is_none()).then(|| chunk.to_tensor().to_f64s());
                *summary = Some(Summary { dtype, shape: array.shape().to_vec(), elements });
            }
        }
        let name = &self.names[output_index];
        let sample_axis = find_sample_axis(chunk, concatenation);
        for destination in &mut self.destinations {
            let Some(member_index) = destination.find_member(output_index) else { continue };
            match destination.format {
                Format::Npy | Format::Npz => destination.spool_chunk(member_index, array, axis),
                Format::Raw => raw::write_stdout(chunk, sample_axis, self.sample_format),
                Format::Wav { .. } => {
                    destination.channel_count = count_channels(name, chunk, sample_axis)?;
                    destination.spool_chunk(member_index, chunk, sample_axis)
                }
            }
            .with_context(|| format!("cannot write output {name:?} to {:?}", destination.label))?;
        }
        Ok(())
    }

    /// Writes all files, commits them once all are complete, and adds each output to `report`.
    pub fn commit_files(mut self, report: &mut Report) -> Result<()> {
        let mut written = Vec::new();
        for destination in self.destinations.iter_mut().filter(|x| x.format != Format::Raw) {
            let file = destination.write_file(&self.names, self.sample_format);
            let file = file.with_context(|| format!("cannot write {:?}", destination.label))?;
            written.push((file, &*destination));
        }
        let _guard = signal::defer_exit();
        for (file, destination) in written {
            file.commit().with_context(|| format!("cannot write {:?}", destination.label))?;
        }
        self.describe_outputs(report);
        Ok(())
    }

    fn describe_outputs(&self, report: &mut Report) {
        let mut entries = Vec::new();
        for (index, (name, summary)) in self.names.iter().zip(&self.summaries).enumerate() {
            let Some(Summary { dtype, shape, elements }) = summary else { continue };
            let destinations = self.destinations.iter().filter(|x| x.find_member(index).is_some());
            let files: Vec<_> = destinations.map(|x| x.label.as_str()).collect();
            let suffix = match elements {
                _ if !files.is_empty() => format!(" -> {}", files.join(", ")),
                Some(elements) => format!(" = [{}]", format_elements(*dtype, elements)),
                None => " (not written: see --output)".into(),
            };
            report.add_line("output", format!("{name}: {dtype}{shape:?}{suffix}"));
            entries.push(json!({
                "name": name, "dtype": dtype.name(), "shape": shape, "values": elements, "files": files,
            }));
        }
        report.add_field("outputs", Value::Array(entries));
    }
}

/// Formats `elements` of `dtype` without the extra digits of their conversion to `f64`.
fn format_elements(dtype: DType, elements: &[f64]) -> String {
    let fits_f32 = dtype.is_float() && dtype != DType::F64;
    let format_element = |&x: &f64| if fits_f32 { (x as f32).to_string() } else { x.to_string() };
    elements.iter().map(format_element).collect::<Vec<_>>().join(", ")
}

/// Returns the stream's time axis if there is one, else an empty axis of `chunk`, else its longest.
fn find_sample_axis(chunk: TensorView<'_>, concatenation: Concatenation) -> Option<usize> {
    match concatenation {
        Concatenation::AlongAxis(axis) => Some(axis),
        _ => (0..chunk.shape().len()).max_by_key(|&axis| chunk.shape()[axis].wrapping_sub(1)),
    }
}

/// Returns the channel count of output `name`, or a usage error if `chunk` is not a waveform.
fn count_channels(name: &str, chunk: TensorView<'_>, sample_axis: Option<usize>) -> Result<usize> {
    let (dtype, shape) = (chunk.dtype(), chunk.shape());
    let other_axes = shape.iter().enumerate().filter(|&(axis, _)| Some(axis) != sample_axis);
    let channel_count = other_axes.map(|(_, size)| size).product();
    if !dtype.is_float() || !(1..=MAX_CHANNELS).contains(&channel_count) {
        usage_error!(
            "output {name:?} is {dtype}{shape:?}, which is not a waveform: write an .npy file"
        );
    }
    Ok(channel_count)
}

impl Destination {
    /// Parses `argument`, `[NAME=]FILE`, for a model with the outputs `names`.
    fn new(argument: &str, names: &[&str], sample_rate: Option<u32>) -> Result<Self> {
        let (name, label) = split_argument(argument, names);
        let path = Path::new(label);
        let unknown_name =
            label.split_once('=').filter(|(name, _)| !name.chars().any(std::path::is_separator));
        if let (None, Some((name, _))) = (name, unknown_name) {
            usage_error!("output {name:?} is not one of {names:?}");
        }
        let format = match (get_extension(path).as_str(), sample_rate) {
            _ if label == "-" => Format::Raw,
            ("npy", _) => Format::Npy,
            ("npz", _) => Format::Npz,
            ("wav", Some(sample_rate)) => Format::Wav { sample_rate },
            ("wav", None) => usage_error!("the sample rate of {label:?} is unknown: pass --rate"),
            _ => usage_error!("expected an .npy, .npz or .wav file or - as output, got {label:?}"),
        };
        let selected = (0..names.len()).filter(|&index| name.is_none_or(|x| x == names[index]));
        let members: Vec<_> =
            selected.map(|output_index| Member { output_index, spool: None }).collect();
        if members.len() != 1 && format != Format::Npz {
            usage_error!(
                "the outputs are {names:?}: choose one, as in NAME={label}, or write .npz"
            );
        }
        let path =
            if format == Format::Raw { Ok(path.into()) } else { AtomicFile::resolve_path(path) };
        let path = path.with_context(|| format!("cannot write {label:?}"))?;
        Ok(Self { label: label.into(), path, format, members, channel_count: 1 })
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn find_member(&self, output_index: usize) -> Option<usize> {
        self.members.iter().position(|member| member.output_index == output_index)
    }

    fn spool_chunk(
        &mut self,
        member_index: usize,
        chunk: TensorView<'_>,
        axis: Option<usize>,
    ) -> Result<()> {
        match &mut self.members[member_index].spool {
            Some(spool) => spool.append_chunk(chunk)?,
            None => {
                self.members[member_index].spool = Some(Spool::new(self.directory(), chunk, axis)?)
            }
        }
        Ok(())
    }

    /// Encodes the spooled chunks. The returned file does not have its final path yet.
    fn write_file(&mut self, names: &[String], sample_format: SampleFormat) -> Result<AtomicFile> {
        let mut file = AtomicFile::create(&self.path)?;
        let mut arrays = self.members.iter_mut().filter_map(|member| {
            Some((names[member.output_index].as_str(), member.spool.as_mut()?))
        });
        let writer = file.file_mut();
        if self.format == Format::Npz {
            npz::write_npz(writer, arrays)?;
            return Ok(file);
        }
        let (_, spool) = arrays.next().context("the input is empty, so the model never ran")?;
        match self.format {
            Format::Wav { sample_rate } => wav::write_wav(
                writer,
                spool,
                self.channel_count as u16,
                sample_rate,
                sample_format,
            )?,
            _ => npy::write_npy(writer, spool)?,
        }
        Ok(file)
    }
}
