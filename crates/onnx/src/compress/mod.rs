//! Compresses a model's weights by editing its protobuf fields, so that everything else is
//! preserved.

mod decoder;
mod find_weights;
mod quantize;

use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use half::f16;
use prost::Message as _;
use prost::bytes::Bytes;
use pulsenn_graph::{Error, Result, ensure, ensure_memory};
use rustc_hash::{FxHashMap, FxHashSet};

use self::decoder::DecoderWriter;
use self::find_weights::{CandidateWeight, MIN_ELEMENTS, find_weights};
use self::quantize::{QuantizedWeight, ScaleLayout};
use crate::load::WeightLoader;
use crate::proto::wire::{Field, Message};
use crate::proto::{EXTERNAL_LOCATION, Entry, Graph, MessageKind, Model, Opset, Tensor, ValueInfo};

/// The longest file that readers of Protocol Buffers accept.
const MAX_FILE_BYTES: u64 = i32::MAX as u64;
/// The first operator set in which `Mul` broadcasts.
const MIN_OPSET: i64 = 7;
/// The first version of the format in which an initializer need not be an input.
const MIN_IR_VERSION: i64 = 4;
/// External tensors start at multiples of this, so that they can be mapped. Smaller ones stay in
/// the model's own file, where shape inference can read them.
const PAGE_BYTES: usize = 4096;

/// How weights are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// Half precision.
    F16,
    /// Signed bytes, with a scale for each output channel.
    Int8,
    /// Signed 4-bit integers, with a scale for each block of about 32 inputs of a channel.
    Int4,
    /// Indices of 4 to 8 bits into a table that is fitted to each weight, with a scale for each
    /// output channel.
    Palette(u8),
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F16 => f.write_str("f16"),
            Self::Int8 => f.write_str("int8"),
            Self::Int4 => f.write_str("int4"),
            Self::Palette(bits) => write!(f, "palette{bits}"),
        }
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut all =
            [Self::F16, Self::Int8, Self::Int4].into_iter().chain((4..=8).map(Self::Palette));
        all.find(|encoding| encoding.to_string() == name).ok_or_else(|| {
            let choices = "f16, int8, int4 or palette4 to palette8";
            Error::invalid(format!("weights must be {choices}, got {name:?}"))
        })
    }
}

/// The result of compressing one weight.
#[derive(Clone, Debug)]
pub struct Narrowed {
    /// Its name in the file.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// How it is stored now, or `None` if it is unchanged.
    pub encoding: Option<Encoding>,
    /// The L2 norm of the quantization error, divided by that of the weight.
    pub error: f64,
}

impl Narrowed {
    /// The name of its encoding, which is `f32` if it is unchanged.
    pub fn stored_as(&self) -> String {
        self.encoding.map_or("f32".into(), |encoding| encoding.to_string())
    }
}

/// An ONNX model in memory, including its external data.
pub struct Document {
    model: Message,
    /// The tensor data that [`detach`](Self::detach) has moved out of `model`.
    data: Vec<Bytes>,
    sources: Vec<PathBuf>,
}

impl Document {
    /// Reads a file and its external data.
    pub fn read(path: &Path) -> Result<Self> {
        let to_error = |error| Error::invalid(format!("cannot read {}: {error}", path.display()));
        let metadata = path.metadata().map_err(to_error)?;
        ensure!(metadata.is_file(), "{} is not a regular file", path.display());
        ensure!(
            metadata.len() <= MAX_FILE_BYTES,
            "the file is past the limit of {MAX_FILE_BYTES} bytes"
        );
        ensure_memory(metadata.len() as usize)?;
        let mut model = Message::parse(std::fs::read(path).map_err(to_error)?.into())?;
        let mut weights = WeightLoader { path: Some(path), ..WeightLoader::default() };
        let mut sources = vec![path.to_owned()];
        model.visit_mut(MessageKind::Tensor, &mut |tensor| {
            if tensor.get_int(Tensor::DATA_LOCATION) == EXTERNAL_LOCATION.into() {
                let bytes = weights.read_external_bytes(&decode(tensor)?)?;
                let entries = tensor.get_messages(Tensor::EXTERNAL_DATA);
                let locations = entries.filter(|entry| entry.get_string(Entry::KEY) == "location");
                sources.extend(
                    locations.map(|entry| path.with_file_name(entry.get_string(Entry::VALUE))),
                );
                tensor.remove(&[Tensor::RAW_DATA, Tensor::EXTERNAL_DATA, Tensor::DATA_LOCATION]);
                tensor.fields.push((Tensor::RAW_DATA, bytes.into()));
            }
            Ok(())
        })?;
        sources.sort();
        sources.dedup();
        Ok(Self { model, data: Vec::new(), sources })
    }

    /// The files that it was read from.
    pub fn sources(&self) -> &[PathBuf] {
        &self.sources
    }

    /// The names of the weights that [`compress`](Self::compress) considers.
    pub fn weights(&self) -> Vec<&str> {
        self.find_candidates().into_iter().map(|candidate| candidate.name).collect()
    }

    /// Functions cannot have initializers, so their graphs are skipped.
    fn find_candidates(&self) -> Vec<CandidateWeight<'_>> {
        let mut candidates = Vec::new();
        for main in self.model.get_messages(Model::GRAPH) {
            main.visit(MessageKind::Graph, &mut |graph| candidates.extend(find_weights(graph)));
        }
        candidates
    }

    /// Encodes each weight whose name `is_excluded` rejects. `progress` receives the number of
    /// elements processed so far and their total.
    pub fn compress(
        &mut self,
        encoding: Encoding,
        is_excluded: impl Fn(&str) -> bool,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Vec<Narrowed>> {
        encoding.to_string().parse::<Encoding>()?;
        let count_elements = |candidate: &CandidateWeight<'_>| {
            let dims = candidate.tensor.get_ints(Tensor::DIMS);
            dims.iter().fold(1, |count: u64, &size| count.saturating_mul(size as u64))
        };
        let total = self.find_candidates().iter().map(count_elements).fold(0, u64::saturating_add);
        let mut writer = DecoderWriter::new(&self.model, self.check_compressible(total > 0)?);
        let is_legacy_ir = self.model.get_int(Model::IR_VERSION) < MIN_IR_VERSION;
        let (mut report, mut done) = (Vec::new(), 0);
        progress(done, total);
        for (_, main) in self.model.fields.iter_mut().filter(|field| field.0 == Model::GRAPH) {
            let Field::Message(main) = main else { continue };
            main.visit_mut(MessageKind::Graph, &mut |graph| {
                let (mut replaced, mut removed_inputs) =
                    (FxHashMap::default(), FxHashSet::default());
                for candidate in find_weights(graph) {
                    let requested = (!is_excluded(candidate.name)).then_some(encoding);
                    let (narrowed, fields) = compress_weight(&candidate, requested, &mut writer)?;
                    if narrowed.encoding.is_some() {
                        replaced.insert(candidate.field, fields);
                        removed_inputs.insert(narrowed.name.clone());
                    }
                    report.push(narrowed);
                    done += count_elements(&candidate);
                    progress(done, total);
                }
                // IR version 3 lists initializers as inputs, which version 4 would make
                // overridable.
                let initializers = graph.get_messages(Graph::INITIALIZER).filter(|_| is_legacy_ir);
                removed_inputs
                    .extend(initializers.map(|tensor| tensor.get_string(Tensor::NAME).into()));
                replace_weights(graph, replaced, &removed_inputs);
                Ok(())
            })?;
            main.fields.append(&mut writer.shared_initializers);
        }
        if is_legacy_ir {
            self.model.remove(&[Model::IR_VERSION]);
            self.model.fields.insert(0, (Model::IR_VERSION, MIN_IR_VERSION.into()));
        }
        Ok(report)
    }

    /// Returns the version of the standard opset, or the reason why the model cannot be compressed.
    fn check_compressible(&self, has_weights: bool) -> Result<i64> {
        let is_standard =
            |opset: &&Message| matches!(opset.get_string(Opset::DOMAIN), "" | "ai.onnx");
        let opset = self.model.get_messages(Model::OPSET_IMPORT).find(is_standard);
        let opset = opset.map_or(0, |opset| opset.get_int(Opset::VERSION));
        Err(Error::unsupported(if !has_weights {
            format!(
                "there is nothing to compress: no matmul, convolution, RNN or embedding \
                 has f32 weights of {MIN_ELEMENTS} elements or more"
            )
        } else if opset < MIN_OPSET {
            format!("compressing needs opset {MIN_OPSET} or later, and the model has {opset}")
        } else if self.model.get_bytes(Model::TRAINING_INFO).next().is_some() {
            "the model has a training graph, which needs uncompressed weights".into()
        } else {
            return Ok(opset);
        }))
    }

    /// Whether the encoded model is within the protobuf size limit.
    pub fn fits(&self) -> bool {
        self.model.encoded_len() <= MAX_FILE_BYTES
    }

    /// Converts the large tensors to external data in the file `location`, in the model's
    /// directory.
    pub fn detach(&mut self, location: &str) -> Result<()> {
        let mut offset = 0;
        self.model.visit_mut(MessageKind::Tensor, &mut |tensor| {
            let raw = tensor.get_bytes(Tensor::RAW_DATA).last().cloned();
            let Some(raw) = raw.filter(|raw| raw.len() >= PAGE_BYTES) else { return Ok(()) };
            tensor.remove(&[Tensor::RAW_DATA, Tensor::EXTERNAL_DATA, Tensor::DATA_LOCATION]);
            let (start, len) = (format!("{offset}"), raw.len().to_string());
            for (key, value) in [("location", location), ("offset", &start), ("length", &len)] {
                let entry = Message::new(MessageKind::Entry)
                    .with_field(Entry::KEY, key)
                    .with_field(Entry::VALUE, value);
                tensor.fields.push((Tensor::EXTERNAL_DATA, entry.into()));
            }
            tensor.fields.push((Tensor::DATA_LOCATION, i64::from(EXTERNAL_LOCATION).into()));
            offset += raw.len().next_multiple_of(PAGE_BYTES) as u64;
            self.data.push(raw);
            Ok(())
        })?;
        ensure!(self.fits(), "the result is past the limit of {MAX_FILE_BYTES} bytes");
        Ok(())
    }

    /// Writes the model's own file.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.model.write(out)
    }

    /// Writes the external data file of [`detach`](Self::detach).
    pub fn write_data(&self, out: &mut dyn Write) -> io::Result<()> {
        self.data.iter().try_for_each(|raw| {
            out.write_all(raw)?;
            out.write_all(&[0; PAGE_BYTES][..raw.len().next_multiple_of(PAGE_BYTES) - raw.len()])
        })
    }
}

fn decode(tensor: &Message) -> Result<Tensor> {
    let (mut bytes, name) = (Vec::new(), tensor.get_string(Tensor::NAME));
    let decoded = tensor.write(&mut bytes).and_then(|()| Ok(Tensor::decode(Bytes::from(bytes))?));
    decoded.map_err(|error| Error::invalid(format!("tensor {name:?} is damaged: {error}")))
}

/// The report and the graph fields of `candidate` in the `requested` encoding, or in the nearest
/// one that its shape and range support.
fn compress_weight(
    candidate: &CandidateWeight<'_>,
    requested: Option<Encoding>,
    writer: &mut DecoderWriter,
) -> Result<(Narrowed, Vec<(u32, Field)>)> {
    let (tensor, _) = WeightLoader::default().load_tensor(&decode(candidate.tensor)?)?;
    let (name, shape, values) =
        (candidate.name, tensor.shape(), tensor.as_slice().unwrap_or_default());
    let is_within = |limit: f32| values.iter().all(|value: &f32| value.abs() <= limit);
    let finish = |encoding, decoded: &[f32], fields| {
        let error = compute_relative_error(values, decoded);
        Ok((Narrowed { name: name.into(), shape: shape.into(), encoding, error }, fields))
    };
    let layouts = (
        ScaleLayout::per_channel(shape, &candidate.axis_roles),
        ScaleLayout::per_block(shape, &candidate.axis_roles),
    );
    // Rounding must not overflow to infinity.
    let (encoding, quantized, bits) =
        match (requested.filter(|_| is_within(f32::MAX / 2.0)), layouts) {
            (Some(Encoding::Int4), (_, Some(blocks))) => {
                (requested, QuantizedWeight::quantize_int4(values, blocks), Some(4))
            }
            (Some(Encoding::Int4 | Encoding::Int8), (Some(channels), _)) => {
                (Some(Encoding::Int8), QuantizedWeight::quantize_int8(values, channels), None)
            }
            (Some(Encoding::Palette(bits)), (Some(channels), _)) => {
                (requested, QuantizedWeight::quantize_palette(values, channels, bits), Some(bits))
            }
            (Some(_), _) if is_within(f16::MAX.into()) => {
                let rounded: Vec<f32> = values.iter().map(|&x| f16::from_f32(x).into()).collect();
                return finish(
                    Some(Encoding::F16),
                    &rounded,
                    writer.write_fp16(name, shape, values),
                );
            }
            _ => return finish(None, &[], Vec::new()),
        };
    finish(encoding, &quantized.dequantize(), writer.write_quantized(name, shape, &quantized, bits))
}

fn compute_relative_error(values: &[f32], decoded: &[f32]) -> f64 {
    let (mut error, mut energy) = (0.0, 0.0);
    for (&value, &decoded) in values.iter().zip(decoded) {
        error += (f64::from(value) - f64::from(decoded)).powi(2);
        energy += f64::from(value).powi(2);
    }
    if error == 0.0 { 0.0 } else { (error / energy).sqrt() }
}

/// Removes the `replaced` fields and `removed_inputs`, and puts the replacements first.
fn replace_weights(
    graph: &mut Message,
    mut replaced: FxHashMap<usize, Vec<(u32, Field)>>,
    removed_inputs: &FxHashSet<String>,
) {
    let (mut first, mut rest) = (Vec::new(), Vec::new());
    for (index, (tag, field)) in graph.fields.drain(..).enumerate() {
        let is_removed = |port: &Message| removed_inputs.contains(port.get_string(ValueInfo::NAME));
        match replaced.remove(&index) {
            Some(fields) => first.extend(fields),
            None if tag == Graph::INPUT && field.as_message().is_some_and(is_removed) => {}
            None => rest.push((tag, field)),
        }
    }
    graph.fields.extend(first.into_iter().chain(rest));
}
