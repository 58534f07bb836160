//! Opens `--input` arguments, and converts each to a tensor or a source of frames.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pulsenn::{Port, Size, Tensor};
use serde_json::Value;

use crate::file::audio::{AudioReader, AudioSource, AudioSpec, detect_format, open_audio};
use crate::file::byte_stream::ByteStream;
use crate::file::chunk_reader::ChunkReader;
use crate::file::npy::{self, NpyReader};
use crate::file::raw::RawSource;
use crate::file::{FrameSource, get_extension, npz};
use crate::session::Session;
use crate::synthetic_inputs::check_element_count;
use crate::waveform::{WaveformLayout, find_time_axis};

/// An input that is open, but whose elements have not been read.
pub enum InputSource {
    Array(NpyReader),
    /// `label` names the file in error messages.
    Audio {
        reader: Box<dyn AudioReader>,
        label: String,
    },
    /// Headerless samples on standard input.
    Raw(ByteStream),
    Literal(Value),
}

/// One of the inputs that an argument provides. Only an `.npz` file provides several.
struct Member {
    /// The name of the array in an `.npz` file.
    name: Option<String>,
    source: InputSource,
}

impl From<InputSource> for Member {
    fn from(source: InputSource) -> Self {
        Self { name: None, source }
    }
}

/// Splits `[NAME=]FILE` at the longest of `names` that matches. Both parts may contain `=`.
pub fn split_argument<'a>(argument: &'a str, names: &[&'a str]) -> (Option<&'a str>, &'a str) {
    let strip_name =
        |name: &&'a str| Some((*name, argument.strip_prefix(name)?.strip_prefix('=')?));
    match names.iter().filter_map(strip_name).max_by_key(|(name, _)| name.len()) {
        Some((name, file)) => (Some(name), file),
        None => (None, argument),
    }
}

/// Opens each of `arguments`. Returns the sources with the names of the `ports` that they bind.
pub fn open_inputs(
    session: &mut Session<'_>,
    arguments: &[String],
    ports: &[Port],
) -> Result<Vec<(String, InputSource)>> {
    let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
    let mut inputs = Vec::new();
    let mut is_stdin_used = false;
    for argument in arguments {
        let (name, text) = split_argument(argument, &names);
        let path = Path::new(text);
        if let (None, false, Some((name, _))) = (name, path.exists(), text.split_once('=')) {
            usage_error!("input {name:?} is not one of {names:?}");
        }
        let mut members: Vec<Member> = match serde_json::from_str(text) {
            _ if text == "-" => {
                if std::mem::replace(&mut is_stdin_used, true) {
                    usage_error!("only one input can come from standard input");
                }
                vec![open_stdin().context("cannot read standard input")?.into()]
            }
            Ok(literal) if !path.exists() => vec![InputSource::Literal(literal).into()],
            _ => {
                session.input_paths.push(path.into());
                open_file(path).with_context(|| format!("cannot read {path:?}"))?
            }
        };
        // If the port is known, it selects an array by name, unless the archive has only one.
        let port_name = name.or(if let [only] = names[..] { Some(only) } else { None });
        if let (Some(name), 2..) = (port_name, members.len()) {
            let available: Vec<_> = members.iter().flat_map(|member| member.name.clone()).collect();
            members.retain(|member| member.name.as_deref() == Some(name));
            if members.is_empty() {
                usage_error!("{path:?} has no array {name:?}, only {available:?}");
            }
        }
        for member in members {
            let Some(name) = port_name.map(String::from).or(member.name) else {
                usage_error!(
                    "specify which of the inputs {names:?} {text:?} is, as in NAME={text}"
                );
            };
            if !names.contains(&name.as_str()) {
                usage_error!("array {name:?} of {path:?} is not one of the inputs {names:?}");
            }
            inputs.push((name, member.source));
        }
    }
    Ok(inputs)
}

/// Opens standard input as an audio file if it starts like one, and otherwise as raw samples.
fn open_stdin() -> Result<InputSource> {
    let mut stream = ByteStream::from_stdin()?;
    ensure!(!stream.matches_pattern(npy::MAGIC)?, "it is an .npy file: pass its path");
    Ok(match detect_format(&mut stream)? {
        Some(_) => {
            InputSource::Audio { reader: open_audio(stream)?, label: "standard input".into() }
        }
        None => InputSource::Raw(stream),
    })
}

fn open_file(path: &Path) -> Result<Vec<Member>> {
    let file = File::open(path)?;
    ensure!(!file.metadata()?.is_dir(), "it is a directory");
    let to_member = |(name, array)| Member { name: Some(name), source: InputSource::Array(array) };
    let source = match get_extension(path).as_str() {
        "npz" => return Ok(npz::read_npz(file)?.into_iter().map(to_member).collect()),
        "npy" => InputSource::Array(NpyReader::new(file)?),
        _ => {
            let reader = open_audio(ByteStream::from_file(file)?)?;
            InputSource::Audio { reader, label: format!("{path:?}") }
        }
    };
    Ok(vec![source.into()])
}

impl InputSource {
    /// Reads all elements, as the tensor for `port`.
    pub fn into_tensor(self, session: &mut Session<'_>, port: &Port) -> Result<Tensor> {
        match self {
            Self::Array(mut array) => array.read_all(),
            Self::Literal(value) => convert_literal(&value, port),
            _ => ChunkReader::new(self.into_frames(session, port, None)?).read_chunk(usize::MAX),
        }
    }

    /// Returns the frames along `axis`. If that is `None`, it is inferred from the shape of `port`.
    pub fn into_frames(
        self,
        session: &mut Session<'_>,
        port: &Port,
        axis: Option<usize>,
    ) -> Result<Box<dyn FrameSource>> {
        let name = &port.name;
        match self {
            Self::Array(array) => match axis.filter(|&axis| axis < array.shape().len()) {
                Some(axis) => Ok(array.into_frames(axis)),
                None => usage_error!("input {name:?} must be {port}, got {:?}", array.shape()),
            },
            Self::Audio { reader, label } => {
                create_audio_source(session, reader, label, port, axis)
            }
            Self::Raw(stream) => {
                let declared = port.shape.as_deref().unwrap_or_default();
                let Some(axis) = find_time_axis(declared, axis) else {
                    usage_error!("input {name:?} is {port}, which has no axis for raw samples");
                };
                let mut shape: Vec<_> =
                    declared.iter().map(|size| session.resolve_size(size).unwrap_or(1)).collect();
                shape[axis] = 1;
                check_element_count(name, &shape)?;
                shape[axis] = 0;
                let empty_block = Tensor::zeros(port.dtype, &shape);
                let format = session.options.sample_format;
                Ok(Box::new(RawSource { stream, empty_block, time_axis: axis, format }))
            }
            Self::Literal(value) => usage_error!(
                "input {name:?} is streamed: pass a file, or write --constant {name}={value}"
            ),
        }
    }
}

/// Returns the frames of `reader` for `port`. A different sample rate or channel count is a usage
/// error, unless the option that converts it is set.
fn create_audio_source(
    session: &mut Session<'_>,
    reader: Box<dyn AudioReader>,
    label: String,
    port: &Port,
    axis: Option<usize>,
) -> Result<Box<dyn FrameSource>> {
    let layout = WaveformLayout::require_from_port(port, axis)?;
    let AudioSpec { sample_rate: actual_rate, channel_count: actual_channels } = reader.spec();
    let expected_rate = *session.sample_rate.get_or_insert(actual_rate);
    if actual_rate != expected_rate && !session.options.resample {
        usage_error!(
            "{label} is at {actual_rate} Hz, but the model takes {expected_rate} Hz: --resample \
             converts it"
        );
    }
    let expected_channels = layout.channel_count.unwrap_or(actual_channels);
    if actual_channels != expected_channels && !session.options.remix {
        usage_error!(
            "the number of channels is {actual_channels} in {label}, but the model takes \
             {expected_channels}: --remix converts it"
        );
    }
    let spec = AudioSpec { sample_rate: expected_rate, channel_count: expected_channels };
    Ok(Box::new(AudioSource::new(reader, label, spec, &layout, port.dtype)))
}

/// Converts a number or nested lists to the dtype of `port`. Leading axes of size 1 may be omitted.
fn convert_literal(value: &Value, port: &Port) -> Result<Tensor> {
    let (mut shape, mut items) = (Vec::new(), vec![value]);
    while let Some(Value::Array(first)) = items.first().copied() {
        let has_same_len = |item: &&Value| item.as_array().map(Vec::len) == Some(first.len());
        if !items.iter().all(has_same_len) {
            break;
        }
        shape.push(first.len());
        items = items.iter().flat_map(|item| item.as_array()).flatten().collect();
    }
    let rank = port.shape.as_deref().map_or(0, <[Size]>::len);
    shape.splice(..0, std::iter::repeat_n(1, rank.saturating_sub(shape.len())));
    let tensor = if port.dtype.is_float() {
        let numbers: Option<Vec<_>> = items.iter().map(|item| item.as_f64()).collect();
        numbers.map(|numbers| Tensor::from_f64s(port.dtype, &shape, numbers))
    } else {
        let to_integer = |item: &&Value| item.as_i64().or(item.as_bool().map(i64::from));
        items.iter().map(to_integer).collect::<Option<Vec<_>>>().and_then(|numbers| {
            let tensor = Tensor::from_i64s(port.dtype, &shape, numbers.iter().copied());
            (tensor.to_i64s() == numbers).then_some(tensor)
        })
    };
    let Some(tensor) = tensor else {
        usage_error!("input {:?} must be {port}, got {value}", port.name);
    };
    Ok(tensor)
}
