//! The header of an `.npy` file, which holds a Python dict literal. For the dtypes that tensors
//! have, that differs from JSON only in punctuation, so no Python parser is needed.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use pulsenn::DType;
use serde_json::Value;

pub const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// The format requires the data to start at a multiple of this offset.
const ALIGNMENT: usize = 64;
const NATIVE_BYTE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

pub struct Header {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub is_byte_swapped: bool,
    pub is_column_major: bool,
}

/// Returns NumPy's type code for `dtype` without the byte order, or `None` for `bfloat16`.
fn get_type_code(dtype: DType) -> Option<String> {
    let kind = dtype.name().chars().next().filter(|_| dtype != DType::BF16)?;
    Some(format!("{kind}{}", dtype.size()))
}

impl Header {
    /// Reads the header, and leaves `reader` at the start of the data.
    pub fn read_from(reader: &mut impl Read) -> Result<Self> {
        const INVALID: &str = "it is not an .npy file";
        let dict = read_dict(reader).context(INVALID)?;
        let shape = dict["shape"].as_array().context(INVALID)?;
        let shape = shape.iter().map(|size| usize::try_from(size.as_u64()?).ok());
        let descriptor = dict["descr"].as_str().unwrap_or_default();
        let type_code = descriptor.trim_start_matches(['<', '>', '|', '=']);
        let dtype =
            DType::ALL.into_iter().find(|&x| get_type_code(x).as_deref() == Some(type_code));
        Ok(Self {
            dtype: dtype.with_context(|| {
                format!("its elements, {}, are not real numbers", dict["descr"])
            })?,
            shape: shape.collect::<Option<_>>().context(INVALID)?,
            is_byte_swapped: !descriptor.starts_with(NATIVE_BYTE_ORDER)
                && descriptor.starts_with(['<', '>']),
            is_column_major: dict["fortran_order"].as_bool().context(INVALID)?,
        })
    }
}

fn read_dict(reader: &mut impl Read) -> Result<Value> {
    let mut prefix = [0; MAGIC.len() + 2];
    reader.read_exact(&mut prefix)?;
    let [magic @ .., major_version, _] = prefix;
    ensure!(&magic == MAGIC, "its magic string is missing");
    let mut len = [0; 4];
    reader.read_exact(&mut len[..if major_version == 1 { 2 } else { 4 }])?;
    let mut text = String::new();
    reader.take(u32::from_le_bytes(len).into()).read_to_string(&mut text)?;
    // Python 2 wrote an `L` after long integers.
    text.retain(|c| !c.is_whitespace() && c != 'L');
    let replacements = [
        ("'", "\""),
        ("(", "["),
        (")", "]"),
        (",]", "]"),
        (",}", "}"),
        ("True", "true"),
        ("False", "false"),
    ];
    let json = replacements.iter().fold(text, |text, (python, json)| text.replace(python, json));
    Ok(serde_json::from_str(&json)?)
}

/// Returns the version 1.0 header of a row-major array in native byte order.
pub fn encode_header(dtype: DType, shape: &[usize]) -> Result<Vec<u8>> {
    let code = get_type_code(dtype).with_context(|| format!("an .npy file cannot hold {dtype}"))?;
    let order = if dtype.size() == 1 { '|' } else { NATIVE_BYTE_ORDER };
    let sizes: String = shape.iter().map(|size| format!("{size}, ")).collect();
    let dict =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let prefix_len = MAGIC.len() + 4;
    let len = (prefix_len + dict.len() + 1).next_multiple_of(ALIGNMENT) - prefix_len;
    let text = format!("{dict:width$}\n", width = len - 1);
    Ok([&MAGIC[..], &[1, 0], &u16::try_from(len)?.to_le_bytes(), text.as_bytes()].concat())
}
