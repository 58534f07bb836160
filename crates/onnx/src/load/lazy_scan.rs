//! Reads a model file's structure without reading its large weights.
//!
//! The result is the file's own encoding, except that each long `raw_data`, or `float_data` with
//! the same layout, is replaced by its byte range in the file. Malformed fields are copied
//! unchanged, for the decoder to reject.

use std::ops::Range;

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use pulsenn_graph::{Error, Result, WeightFile, ensure_memory};

use crate::proto::{MAX_DEPTH, MessageKind, Tensor};

/// A shorter field is copied without being parsed. This is also the size of the read buffer.
const MIN_LAZY_FIELD_BYTES: u64 = 16 << 10;
/// The maximum size of a field's key and the varint after it.
const MAX_HEADER_BYTES: u64 = 15;

/// The size limit of a protobuf message.
pub(super) const MAX_MESSAGE_BYTES: u64 = 1 << 31;

pub(super) fn make_size_limit_error() -> Error {
    let advice = "keep its weights as raw or external data";
    Error::unsupported(format!(
        "the model is past the limit of {MAX_MESSAGE_BYTES} bytes; {advice}"
    ))
}

pub(super) fn scan_model(file: &WeightFile) -> Result<Vec<u8>> {
    let mut scanner = Scanner { file, window: Vec::new(), window_start: 0, output: Vec::new() };
    scanner.scan_message(MessageKind::Model, 0..file.size(), 0)?;
    Ok(scanner.output)
}

struct Scanner<'a> {
    file: &'a WeightFile,
    /// A read buffer with the file's bytes from `window_start`.
    window: Vec<u8>,
    window_start: u64,
    output: Vec<u8>,
}

impl Scanner<'_> {
    /// The tag and the payload range of the first field in `range`, or `None` if it is malformed. A
    /// varint's payload range is empty.
    fn read_field_header(&mut self, range: Range<u64>) -> Result<Option<(u32, Range<u64>)>> {
        let end = range.end.min(range.start + MAX_HEADER_BYTES);
        if range.start < self.window_start || end > self.window_start + self.window.len() as u64 {
            self.window_start = range.start;
            self.window.resize(
                (self.file.size() - self.window_start).min(MIN_LAZY_FIELD_BYTES) as usize,
                0,
            );
            self.file.read_at(self.window_start, &mut self.window)?;
        }
        let mut rest = &self.window
            [(range.start - self.window_start) as usize..(end - self.window_start) as usize];
        let parsed = decode_key(&mut rest).ok().and_then(|(tag, wire_type)| match wire_type {
            WireType::LengthDelimited => Some((tag, decode_varint(&mut rest).ok()?)),
            WireType::Varint => decode_varint(&mut rest).ok().map(|_| (tag, 0)),
            WireType::ThirtyTwoBit => Some((tag, 4)),
            WireType::SixtyFourBit => Some((tag, 8)),
            WireType::StartGroup | WireType::EndGroup => None,
        });
        let start = end - rest.len() as u64;
        let is_in_range = |&(_, len): &(u32, u64)| len <= range.end - start;
        Ok(parsed.filter(is_in_range).map(|(tag, len)| (tag, start..start + len)))
    }

    fn copy_range(&mut self, range: Range<u64>) -> Result<()> {
        let (output_offset, len) = (self.output.len(), range.end - range.start);
        if output_offset as u64 + len >= MAX_MESSAGE_BYTES {
            return Err(make_size_limit_error());
        }
        ensure_memory(len as usize)?;
        self.output.resize(output_offset + len as usize, 0);
        self.file.read_at(range.start, &mut self.output[output_offset..])
    }

    /// Whether `tensor` has exactly one data field. Repeated `float_data` fields are concatenated.
    fn has_single_data_field(&mut self, mut tensor: Range<u64>) -> Result<bool> {
        let mut field_count = 0;
        while field_count < 2
            && !tensor.is_empty()
            && let Some((tag, value)) = self.read_field_header(tensor.clone())?
        {
            field_count += usize::from(matches!(tag, Tensor::FLOAT_DATA | Tensor::RAW_DATA));
            tensor.start = value.end;
        }
        Ok(field_count == 1)
    }

    fn scan_message(&mut self, kind: MessageKind, range: Range<u64>, depth: usize) -> Result<()> {
        let (mut copied_until, mut next, mut is_split) = (range.start, range.start, false);
        while next < range.end {
            let Some((tag, value)) = self.read_field_header(next..range.end)? else {
                // The start of the malformed field is enough for the decoder's error message.
                return self.copy_range(copied_until..range.end.min(next + MIN_LAZY_FIELD_BYTES));
            };
            let (field_start, len) =
                (std::mem::replace(&mut next, value.end), value.end - value.start);
            let is_tensor_data = match (kind, tag) {
                (MessageKind::Tensor, Tensor::RAW_DATA) => true,
                (MessageKind::Tensor, Tensor::FLOAT_DATA)
                    if len >= MIN_LAZY_FIELD_BYTES && !is_split =>
                {
                    is_split = !self.has_single_data_field(range.clone())?;
                    !is_split
                }
                _ => false,
            };
            let nested_kind = kind.find_nested_kind(tag).filter(|_| depth < MAX_DEPTH);
            if len < MIN_LAZY_FIELD_BYTES || (nested_kind.is_none() && !is_tensor_data) {
                continue;
            }
            self.copy_range(std::mem::replace(&mut copied_until, next)..field_start)?;
            let Some(nested_kind) = nested_kind else {
                let values = [value.start, len, (tag == Tensor::FLOAT_DATA).into()];
                for (tag, value) in
                    [Tensor::LAZY_OFFSET, Tensor::LAZY_LEN, Tensor::LAZY_IS_FLOAT_DATA]
                        .into_iter()
                        .zip(values)
                {
                    encode_key(tag, WireType::Varint, &mut self.output);
                    encode_varint(value, &mut self.output);
                }
                continue;
            };
            encode_key(tag, WireType::LengthDelimited, &mut self.output);
            let output_offset = self.output.len();
            self.scan_message(nested_kind, value, depth + 1)?;
            let mut len = Vec::new();
            encode_varint((self.output.len() - output_offset) as u64, &mut len);
            self.output.splice(output_offset..output_offset, len);
        }
        self.copy_range(copied_until..range.end)
    }
}
