//! How elements of every type are stored in an arena of `f32`s.
//!
//! An element takes one `f32`, or two if it has eight bytes. `Bool`s, bytes and 16-bit floats are
//! held as the `f32` of their value, so that the float kernels move, compare and widen them. Other
//! types keep their bytes, and all bits clear is zero.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use pulsenn_graph::{DType, Element, Tensor};

/// The count of `f32`s that one element of `dtype` takes.
#[inline]
pub(crate) fn get_storage_size(dtype: DType) -> usize {
    dtype.size().div_ceil(size_of::<f32>())
}

/// Whether dense storage has the same bytes as a dense tensor.
pub(crate) fn is_native(dtype: DType) -> bool {
    dtype.size() >= size_of::<f32>()
}

/// Whether the storage holds the element's value as an `f32`.
#[inline(always)]
pub(crate) fn is_stored_as_f32(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, F32 | F16 | BF16 | I8 | U8 | Bool)
}

/// Stores dense elements.
#[inline]
pub(crate) fn encode_elements(dtype: DType, bytes: &[u8], storage: &mut [f32]) {
    fn convert_each<const N: usize>(
        bytes: &[u8],
        storage: &mut [f32],
        cell: impl Fn([u8; N]) -> f32,
    ) {
        storage
            .iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(value, &bytes)| *value = cell(bytes));
    }
    match (dtype, bytemuck::try_cast_slice::<u8, f16>(bytes)) {
        (DType::F16, Ok(fp16_values)) => {
            fp16_values.convert_to_f32_slice(&mut storage[..fp16_values.len()])
        }
        (DType::F16, _) => convert_each(bytes, storage, |bytes| f16::from_ne_bytes(bytes).into()),
        (DType::BF16, _) => convert_each(bytes, storage, |bytes| bf16::from_ne_bytes(bytes).into()),
        (DType::Bool, _) => convert_each(bytes, storage, |[byte]| f32::from(byte != 0)),
        (DType::I8, _) => convert_each(bytes, storage, |[byte]| (byte as i8).into()),
        (DType::U8, _) => convert_each(bytes, storage, |[byte]| byte.into()),
        (DType::I16 | DType::U16, _) => {
            convert_each(bytes, storage, |[a, b]| f32::from_ne_bytes([a, b, 0, 0]))
        }
        _ => bytemuck::cast_slice_mut(storage)[..bytes.len()].copy_from_slice(bytes),
    }
}

/// Reads dense elements.
#[inline]
pub(crate) fn decode_elements(dtype: DType, storage: &[f32], bytes: &mut [u8]) {
    fn convert_each<const N: usize>(
        storage: &[f32],
        bytes: &mut [u8],
        element: impl Fn(f32) -> [u8; N],
    ) {
        let elements = bytes.as_chunks_mut().0.iter_mut();
        elements.zip(storage).for_each(|(bytes, &value)| *bytes = element(value));
    }
    if let (DType::F16, Ok(fp16_values)) = (dtype, bytemuck::try_cast_slice_mut::<u8, f16>(bytes)) {
        return fp16_values.convert_from_f32_slice(&storage[..fp16_values.len()]);
    }
    match dtype {
        DType::F16 => convert_each(storage, bytes, |value| f16::from_f32(value).to_ne_bytes()),
        DType::BF16 => convert_each(storage, bytes, |value| bf16::from_f32(value).to_ne_bytes()),
        DType::Bool => convert_each(storage, bytes, |value| [u8::from(value != 0.0)]),
        DType::I8 => convert_each(storage, bytes, |value| [value as i8 as u8]),
        DType::U8 => convert_each(storage, bytes, |value| [value as u8]),
        DType::I16 | DType::U16 => {
            convert_each(storage, bytes, |value| [0, 1].map(|index| value.to_ne_bytes()[index]))
        }
        _ => bytes.copy_from_slice(&bytemuck::cast_slice(storage)[..bytes.len()]),
    }
}

/// A tensor of the dense elements at the start of `storage`.
pub(crate) fn decode_tensor(dtype: DType, shape: &[usize], storage: &[f32]) -> Tensor {
    let mut tensor = Tensor::zeros(dtype, shape);
    decode_elements(dtype, storage, tensor.bytes_mut());
    tensor
}

/// An element, widened without loss.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Number {
    Float(f64),
    Integer(i128),
}

macro_rules! conversions {
    (floats: $($float:ident $float_type:ty),*; integers: $($integer:ident $integer_type:ty),*) => {
        impl Number {
            /// The element at the start of `cell`.
            #[inline(always)]
            pub fn read(dtype: DType, cell: &[f32]) -> Number {
                fn read_element<T: Element>(cell: &[f32]) -> T {
                    bytemuck::pod_read_unaligned(&bytemuck::cast_slice(cell)[..size_of::<T>()])
                }
                match dtype {
                    DType::Bool => Number::Integer((cell[0] != 0.0).into()),
                    _ if is_stored_as_f32(dtype) && dtype.is_float() => Number::Float(cell[0].into()),
                    _ if is_stored_as_f32(dtype) => Number::Integer((cell[0] as i32).into()),
                    $(DType::$float => Number::Float(read_element::<$float_type>(cell).into()),)*
                    $(DType::$integer => Number::Integer(read_element::<$integer_type>(cell).into()),)*
                }
            }

            /// Converts like a cast, and stores the element at the start of `cell`.
            #[inline(always)]
            pub fn write(self, dtype: DType, cell: &mut [f32]) {
                fn write_element<T: Element>(number: Number, cell: &mut [f32]) {
                    let element = match number {
                        Number::Integer(integer) if !T::DTYPE.is_float() => T::from_i64(integer as i64),
                        _ => T::from_f64(number.to_f64()),
                    };
                    encode_elements(T::DTYPE, bytemuck::bytes_of(&element), cell);
                }
                match dtype {
                    DType::Bool => cell[0] = f32::from(self.to_f64() != 0.0),
                    $(DType::$float => write_element::<$float_type>(self, cell),)*
                    $(DType::$integer => write_element::<$integer_type>(self, cell),)*
                }
            }
        }
    };
}
conversions!(
    floats: F32 f32, F64 f64, F16 f16, BF16 bf16;
    integers: I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64
);

impl Number {
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Number::Float(float) => float,
            Number::Integer(integer) => integer as f64,
        }
    }
}
