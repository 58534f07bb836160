//! The C representation of tensors and ports.

use std::ffi::{CString, c_char, c_void};
use std::ptr::null;

use pulsenn::{DType, Error, Result, Size, TensorView};
use smallvec::SmallVec;

use crate::status::{read_slice, to_c_string};

/// The type of a tensor's elements, with ONNX's numbers. A bool is a byte that holds 0 or 1.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum Type {
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    U32 = 12,
    U64 = 13,
    Bf16 = 16,
}

fn to_type_code(dtype: DType) -> i32 {
    (match dtype {
        DType::F32 => Type::F32,
        DType::U8 => Type::U8,
        DType::I8 => Type::I8,
        DType::U16 => Type::U16,
        DType::I16 => Type::I16,
        DType::I32 => Type::I32,
        DType::I64 => Type::I64,
        DType::Bool => Type::Bool,
        DType::F16 => Type::F16,
        DType::F64 => Type::F64,
        DType::U32 => Type::U32,
        DType::U64 => Type::U64,
        DType::BF16 => Type::Bf16,
    }) as i32
}

/// A borrowed, contiguous row-major array. An output that a call does not return has `dtype` 0.
#[repr(C)]
pub struct Tensor {
    /// A `PulsennType`.
    pub dtype: i32,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis.
    pub shape: *const usize,
    /// The elements.
    pub data: *const c_void,
}

impl Tensor {
    pub(crate) fn from_view(view: Option<TensorView<'_>>) -> Self {
        view.map_or(Self { dtype: 0, rank: 0, shape: null(), data: null() }, |view| Self {
            dtype: to_type_code(view.dtype()),
            rank: view.shape().len(),
            shape: view.shape().as_ptr(),
            data: view.bytes().as_ptr().cast(),
        })
    }

    /// # Safety
    /// The pointers are null, or valid for the rank and the elements.
    pub(crate) unsafe fn view(&self) -> Result<TensorView<'_>> {
        let dtype = DType::ALL.into_iter().find(|&dtype| to_type_code(dtype) == self.dtype);
        let dtype = dtype
            .ok_or_else(|| Error::Input(format!("dtype {} is not a PulsennType", self.dtype)))?;
        // SAFETY: the caller guarantees this function's contract.
        let shape = unsafe { read_slice(self.shape, self.rank, "a tensor's shape") }?;
        let len = shape.iter().try_fold(dtype.size(), |len, &size| len.checked_mul(size));
        let len = len.filter(|&len| isize::try_from(len).is_ok());
        let len =
            len.ok_or_else(|| Error::Input(format!("the byte size of shape {shape:?} overflows")))?;
        // SAFETY: as above.
        let bytes = unsafe { read_slice(self.data.cast(), len, "a tensor's data") }?;
        Ok(TensorView::from_bytes(dtype, shape, bytes)?)
    }
}

/// Validates `count` `tensors` and returns their views. Up to 16 need no allocation.
///
/// # Safety
/// As for [`read_slice`] and [`Tensor::view`].
pub(crate) unsafe fn read_tensor_views<'a>(
    tensors: *const Tensor,
    count: usize,
) -> Result<SmallVec<TensorView<'a>, 16>> {
    // SAFETY: the caller guarantees this function's contract.
    unsafe { read_slice(tensors, count, "inputs")?.iter().map(|tensor| tensor.view()).collect() }
}

/// An input or output. Its pointers are valid as long as the handle that it came from.
#[repr(C)]
pub struct Port {
    /// The name in the model's file.
    pub name: *const c_char,
    /// A `PulsennType`.
    pub dtype: i32,
    /// The number of axes, or -1 if the file does not declare it.
    pub rank: i32,
    /// The size of each axis, or -1 for a symbolic dim.
    pub shape: *const i64,
}

/// Owns the memory that a [`Port`] points to.
#[derive(Clone)]
pub(crate) struct OwnedPort {
    name: CString,
    dtype: DType,
    shape: Option<Vec<i64>>,
}

impl OwnedPort {
    pub fn from_ports(ports: &[pulsenn::Port]) -> Vec<Self> {
        let encode_size =
            |size: &Size| if let Size::Fixed(size) = size { *size as i64 } else { -1 };
        let copy_port = |port: &pulsenn::Port| Self {
            name: to_c_string(&port.name),
            dtype: port.dtype,
            shape: port.shape.as_ref().map(|shape| shape.iter().map(encode_size).collect()),
        };
        ports.iter().map(copy_port).collect()
    }

    pub fn as_port(&self) -> Port {
        let shape = self.shape.as_ref();
        Port {
            name: self.name.as_ptr(),
            dtype: to_type_code(self.dtype),
            rank: shape.map_or(-1, |shape| shape.len() as i32),
            shape: shape.map_or(null(), |shape| shape.as_ptr()),
        }
    }
}
