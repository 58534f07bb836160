//! Decodes `TensorProto`s, whose data is inline, left in the model file, or in an external file.

use std::hash::Hasher;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use pulsenn_graph::{DType, Error, Result, Tensor, Type, WeightFile, ensure, ensure_memory};
use rustc_hash::FxHasher;

use super::decode_string;
use crate::proto::data_type::*;
use crate::proto::{self, EXTERNAL_LOCATION};

/// A smaller file is read during loading and closed, so that nothing depends on it afterwards.
const MIN_OPEN_FILE_BYTES: u64 = 1 << 20;
/// A smaller tensor is read during loading, even from a file that stays open.
const MIN_LAZY_TENSOR_BYTES: usize = 64 << 10;
/// The most files that a model keeps open. Some exports have one for each weight.
const MAX_OPEN_FILES: usize = 64;

/// The bit width of a sub-byte integer type, whose elements are unpacked to one byte each.
pub(crate) type Bits = Option<u8>;

/// Like [`parse_dtype`], but also accepts sub-byte integers.
pub(crate) fn parse_element_type(code: i64) -> Result<(DType, Bits)> {
    Ok(match i32::try_from(code).unwrap_or_default() {
        UINT4 => (DType::U8, Some(4)),
        INT4 => (DType::I8, Some(4)),
        UINT2 => (DType::U8, Some(2)),
        INT2 => (DType::I8, Some(2)),
        _ => (parse_dtype(code)?, None),
    })
}

/// The element type for `code`, a member of `TensorProto.DataType`.
pub(crate) fn parse_dtype(code: i64) -> Result<DType> {
    let name = match i32::try_from(code).unwrap_or_default() {
        FLOAT => return Ok(DType::F32),
        UINT8 => return Ok(DType::U8),
        INT8 => return Ok(DType::I8),
        UINT16 => return Ok(DType::U16),
        INT16 => return Ok(DType::I16),
        INT32 => return Ok(DType::I32),
        INT64 => return Ok(DType::I64),
        BOOL => return Ok(DType::Bool),
        FLOAT16 => return Ok(DType::F16),
        DOUBLE => return Ok(DType::F64),
        UINT32 => return Ok(DType::U32),
        UINT64 => return Ok(DType::U64),
        BFLOAT16 => return Ok(DType::BF16),
        STRING => "strings",
        COMPLEX64 | COMPLEX128 => "complex numbers",
        FLOAT8E4M3FN..=FLOAT8E5M2FNUZ | FLOAT8E8M0 => "8-bit floats",
        UINT4 | INT4 | UINT2 | INT2 => "4-bit and 2-bit integers for this operator",
        FLOAT4E2M1 => "4-bit floats",
        _ => "elements of an unknown type",
    };
    Err(Error::unsupported(format!("{name} (element type {code}) are not implemented")))
}

/// Loads a model's tensors, and tracks the files that they come from.
#[derive(Default)]
pub(crate) struct WeightLoader<'a> {
    /// The path of the model's own file.
    pub path: Option<&'a Path>,
    /// That file, if it was scanned lazily.
    pub model_file: Option<Arc<WeightFile>>,
    /// The external files that stay open, by location.
    pub external_files: Vec<(String, Arc<WeightFile>)>,
    /// Has received the graph and each tensor of a model that has a `path`.
    pub hasher: FxHasher,
}

/// The byte range of a tensor in a file, and whether that file stays open.
struct DataLocation {
    file: Arc<WeightFile>,
    offset: u64,
    len: u64,
    is_open: bool,
}

impl WeightLoader<'_> {
    pub fn load_tensor(&mut self, proto_tensor: &proto::Tensor) -> Result<(Tensor, Bits)> {
        let (tensor, bits) = self
            .decode_tensor(proto_tensor)
            .map_err(|error| error.with_context(format_args!("tensor {:?}", proto_tensor.name)))?;
        if self.path.is_some() {
            self.hasher.write_u64(tensor.get_checksum());
        }
        Ok((tensor, bits))
    }

    /// The raw bytes of a tensor with external data.
    pub fn read_external_bytes(&mut self, proto_tensor: &proto::Tensor) -> Result<Vec<u8>> {
        let (dtype, bits) = parse_element_type(proto_tensor.data_type.into())?;
        let ty = Type::new(dtype, proto_tensor.dims.iter().copied());
        ty.validate()?;
        let bits = bits.map_or(8 * dtype.size() as u64, u64::from);
        let expected_len = (ty.element_count().known().unwrap_or(0) as u64 * bits).div_ceil(8);
        let DataLocation { file, offset, len, .. } =
            self.locate_external_data(proto_tensor, expected_len)?;
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        ensure_memory(len)?;
        let mut bytes = vec![0; len];
        file.read_at(offset, &mut bytes).map(|()| bytes)
    }

    fn decode_tensor(&mut self, proto_tensor: &proto::Tensor) -> Result<(Tensor, Bits)> {
        let (dtype, bits) = parse_element_type(proto_tensor.data_type.into())?;
        let ty = Type::new(dtype, proto_tensor.dims.iter().copied());
        ty.validate()?;
        let shape = ty.static_shape().unwrap_or_default();
        let Some(width) = bits else {
            let mut tensor = self.read_elements(proto_tensor, dtype, &shape)?;
            if dtype == DType::Bool {
                tensor.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
            }
            return Ok((tensor, None));
        };
        let (count, per_byte) = (shape.iter().product::<usize>(), usize::from(8 / width));
        let packed = self.read_elements(proto_tensor, DType::U8, &[count.div_ceil(per_byte)])?;
        ensure_memory(count)?;
        let mut tensor = Tensor::zeros(dtype, &shape);
        for (elements, &byte) in tensor.bytes_mut().chunks_mut(per_byte).zip(packed.bytes()) {
            for (position, element) in (1..).zip(elements) {
                let (shifted, unused_bits) = (byte << (8 - position * width), 8 - width);
                let signed = (shifted.cast_signed() >> unused_bits).cast_unsigned();
                *element = if dtype == DType::I8 { signed } else { shifted >> unused_bits };
            }
        }
        packed.check_file().map(|()| (tensor, bits))
    }

    /// Allocates only after checking that the stored size matches `shape`.
    fn read_elements(
        &mut self,
        proto_tensor: &proto::Tensor,
        dtype: DType,
        shape: &[usize],
    ) -> Result<Tensor> {
        let size = dtype.size();
        let expected_len =
            shape.iter().fold(size as u64, |bytes, &len| bytes.saturating_mul(len as u64));
        let check_len = |actual_len: u64| -> Result<usize> {
            ensure!(
                actual_len == expected_len,
                "{dtype}{shape:?} takes {expected_len} bytes, but {actual_len} are stored"
            );
            Ok(usize::try_from(expected_len).unwrap_or(usize::MAX))
        };
        let allocate = |actual_len: u64| {
            ensure_memory(check_len(actual_len)?).map(|()| Tensor::zeros(dtype, shape))
        };
        let from_list = |bits: &mut dyn ExactSizeIterator<Item = u64>| -> Result<Tensor> {
            let mut tensor = allocate(bits.len() as u64 * size as u64)?;
            for (element, bits) in tensor.bytes_mut().chunks_mut(size).zip(bits) {
                element.copy_from_slice(&bits.to_le_bytes()[..size]);
            }
            Ok(tensor)
        };
        let is_big_endian = cfg!(target_endian = "big");
        let mut tensor = match (self.locate_data(proto_tensor, dtype, expected_len)?, dtype) {
            (Some(DataLocation { file, offset, len, is_open }), _) => {
                if is_open
                    && !is_big_endian
                    && (MIN_LAZY_TENSOR_BYTES..usize::MAX).contains(&check_len(len)?)
                {
                    return Tensor::from_file(dtype, shape, file, offset);
                }
                let mut tensor = allocate(len)?;
                file.read_at(offset, tensor.bytes_mut())?;
                tensor
            }
            _ if !proto_tensor.raw_data.is_empty() => {
                let mut tensor = allocate(proto_tensor.raw_data.len() as u64)?;
                tensor.bytes_mut().copy_from_slice(&proto_tensor.raw_data);
                tensor
            }
            (_, DType::F32) => {
                from_list(&mut proto_tensor.float_data.iter().map(|x| x.to_bits().into()))?
            }
            (_, DType::F64) => {
                from_list(&mut proto_tensor.double_data.iter().map(|x| x.to_bits()))?
            }
            (_, DType::I64) => {
                from_list(&mut proto_tensor.int64_data.iter().map(|x| x.cast_unsigned()))?
            }
            (_, DType::U32 | DType::U64) => {
                from_list(&mut proto_tensor.uint64_data.iter().copied())?
            }
            _ => from_list(&mut proto_tensor.int32_data.iter().map(|x| x.cast_unsigned().into()))?,
        };
        if is_big_endian {
            tensor.bytes_mut().chunks_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(tensor)
    }

    fn locate_data(
        &mut self,
        proto_tensor: &proto::Tensor,
        dtype: DType,
        expected_len: u64,
    ) -> Result<Option<DataLocation>> {
        if proto_tensor.data_location == EXTERNAL_LOCATION {
            return self.locate_external_data(proto_tensor, expected_len).map(Some);
        }
        let (offset, len) = (proto_tensor.lazy_offset, proto_tensor.lazy_len);
        let is_lazy = len > 0 && (dtype == DType::F32 || !proto_tensor.lazy_is_float_data);
        let contains_range =
            |file: &Arc<WeightFile>| is_lazy && offset.saturating_add(len) <= file.size();
        let to_location =
            |file: Arc<WeightFile>| DataLocation { is_open: stays_open(&file), file, offset, len };
        Ok(self.model_file.clone().filter(contains_range).map(to_location))
    }

    fn locate_external_data(
        &mut self,
        proto_tensor: &proto::Tensor,
        expected_len: u64,
    ) -> Result<DataLocation> {
        let find_entry = |key: &str| {
            let entry = proto_tensor.external_data.iter().find(|entry| entry.key == key);
            entry.map(|entry| decode_string(&entry.value))
        };
        let parse_entry = |key: &str, default: u64| match find_entry(key) {
            Some(text) => text.parse().map_err(|_| {
                Error::invalid(format!(
                    "the external data {key} {text:?} is not a non-negative integer"
                ))
            }),
            None => Ok(default),
        };
        let (offset, len) = (parse_entry("offset", 0)?, parse_entry("length", expected_len)?);
        let location = find_entry("location").unwrap_or_default();
        let Some(model) = self.path else {
            return Err(Error::invalid(format!(
                "its data is in the file {location:?}; load the model by its path instead of its bytes"
            )));
        };
        let (file, is_open) = match self.external_files.iter().find(|other| other.0 == location) {
            Some(other) => (other.1.clone(), true),
            None => {
                let file = WeightFile::open(&resolve_data_path(model, Path::new(&location))?)?;
                let is_open = stays_open(&file) && self.external_files.len() < MAX_OPEN_FILES;
                self.external_files.extend(is_open.then(|| (location.clone(), file.clone())));
                (file, is_open)
            }
        };
        let (file_size, end) = (file.size(), offset.saturating_add(len));
        ensure!(
            end <= file_size,
            "{} is too short: it has {file_size} bytes, and the tensor ends at {end}",
            model.with_file_name(&location).display()
        );
        Ok(DataLocation { file, offset, len, is_open })
    }

    /// The files that tensors may still be read from.
    pub fn into_files(self) -> Vec<Arc<WeightFile>> {
        self.model_file
            .into_iter()
            .filter(|model_file| stays_open(model_file))
            .chain(self.external_files.into_iter().map(|other| other.1))
            .collect()
    }
}

fn stays_open(file: &WeightFile) -> bool {
    file.size() >= MIN_OPEN_FILE_BYTES
}

/// Resolves `location`, which must be inside the directory of `model` or, if `model` is a symbolic
/// link as in a Hugging Face cache, inside the directory of the link's target.
fn resolve_data_path(model: &Path, location: &Path) -> Result<PathBuf> {
    let directory = model
        .parent()
        .filter(|directory| !directory.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let path = directory.join(location);
    let make_outside_error =
        || Error::invalid(format!("{} is outside the model's directory", path.display()));
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(make_outside_error());
    }
    let canonicalize = |path: &Path| {
        path.canonicalize()
            .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))
    };
    let target = canonicalize(&path)?;
    let is_in_target_directory =
        canonicalize(model)?.parent().is_some_and(|directory| target.starts_with(directory));
    if !is_in_target_directory && !target.starts_with(canonicalize(directory)?) {
        return Err(make_outside_error());
    }
    ensure!(target.is_file(), "{} is not a file", path.display());
    Ok(path)
}
