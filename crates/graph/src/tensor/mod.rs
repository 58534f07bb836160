//! Dense arrays in row-major order.

mod dtype;
mod storage;
mod weight;
mod weight_file;

use std::fmt;
use std::sync::Arc;

use self::dtype::with_element;
pub use self::dtype::{DType, Element};
pub use self::storage::{BufferPool, Storage, ensure_memory};
pub use self::weight::{QuantParam, Weight};
use self::weight_file::FileRange;
pub use self::weight_file::WeightFile;
use crate::{Dim, Result, Type, ensure};

/// A dense row-major array. Clones share their elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Arc<Storage>,
}

/// A borrowed dense row-major array.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TensorView<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a [u8],
}

/// The stride of each axis, in elements, of a dense row-major array of `shape`.
pub fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Self { dtype, shape: shape.to_vec(), storage: Arc::new(Storage::zeroed(bytes)) }
    }

    /// A tensor from `pool`, for the caller to overwrite. It holds zeros or an earlier tensor's
    /// data.
    #[doc(hidden)]
    pub fn from_pool(dtype: DType, shape: &[usize], pool: &BufferPool) -> Self {
        let bytes = shape.iter().product::<usize>() * dtype.size();
        Self { dtype, shape: shape.to_vec(), storage: Arc::new(pool.allocate(bytes)) }
    }

    /// A tensor whose elements are at byte `offset` of `file`. They are loaded on first access and
    /// then stay in memory. Call [`check_file`](Self::check_file) after computing with them.
    ///
    /// # Errors
    /// If the elements cannot be read for their checksum.
    #[doc(hidden)]
    pub fn from_file(
        dtype: DType,
        shape: &[usize],
        file: Arc<WeightFile>,
        offset: u64,
    ) -> Result<Self> {
        let range = FileRange::new(file, offset, shape.iter().product::<usize>() * dtype.size())?;
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            storage: Arc::new(Storage::from_file_range(range)),
        })
    }

    /// An equal tensor for one use. Accessing it does not make a file-backed `self` resident.
    #[doc(hidden)]
    pub fn load_transient(&self) -> Self {
        match self.storage.file_range.as_ref().and_then(|range| range.load_transient()) {
            Some(words) => Self { storage: Arc::new(Storage::from_words(words)), ..self.clone() },
            None => self.clone(),
        }
    }

    /// Fails if the tensor is backed by a file from which a read has failed.
    #[doc(hidden)]
    pub fn check_file(&self) -> Result<()> {
        self.storage.file_range.as_ref().map_or(Ok(()), |range| range.file.check())
    }

    /// A checksum of the bytes. That of a file-backed tensor was recorded when it was loaded.
    #[doc(hidden)]
    pub fn get_checksum(&self) -> u64 {
        match &self.storage.file_range {
            Some(range) => range.checksum,
            None => std::hash::BuildHasher::hash_one(&rustc_hash::FxBuildHasher, self.bytes()),
        }
    }

    /// Whether every bit is zero.
    pub fn is_zero(&self) -> bool {
        match &self.storage.file_range {
            Some(range) => range.is_zero,
            None => self.bytes().iter().all(|&byte| byte == 0),
        }
    }

    /// The size of the elements in bytes.
    pub fn byte_len(&self) -> usize {
        self.len() * self.dtype.size()
    }

    /// A copy of `elements`.
    ///
    /// # Errors
    /// If their number does not match `shape`.
    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Ok(TensorView::new(shape, elements)?.to_tensor())
    }

    /// A tensor of rank 0.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::vector(&[value]).reshaped(&[])
    }

    /// A tensor of rank 1.
    pub fn vector<T: Element>(elements: &[T]) -> Self {
        Self::from_elements(&[elements.len()], elements.iter().copied())
    }

    /// Takes as many of `elements` as `shape` holds. Any that are missing are zero.
    pub fn from_elements<T: Element>(
        shape: &[usize],
        elements: impl IntoIterator<Item = T>,
    ) -> Self {
        Self::from_iter_as(T::DTYPE, shape, elements.into_iter())
    }

    /// Like [`from_elements`](Self::from_elements), converting each value to `dtype`.
    pub fn from_f64s(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let values = values.into_iter();
        match dtype {
            DType::Bool => {
                Self::from_iter_as(dtype, shape, values.map(|value| u8::from(value != 0.0)))
            }
            _ => {
                with_element!(dtype, T => Self::from_iter_as(dtype, shape, values.map(<T as Element>::from_f64)))
            }
        }
    }

    /// Like [`from_elements`](Self::from_elements), converting each value to `dtype`.
    pub fn from_i64s(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = i64>) -> Self {
        let values = values.into_iter();
        match dtype {
            DType::Bool => {
                Self::from_iter_as(dtype, shape, values.map(|value| u8::from(value != 0)))
            }
            _ => {
                with_element!(dtype, T => Self::from_iter_as(dtype, shape, values.map(T::from_i64)))
            }
        }
    }

    fn from_iter_as<T: Element>(
        dtype: DType,
        shape: &[usize],
        values: impl Iterator<Item = T>,
    ) -> Self {
        let mut tensor = Self::zeros(dtype, shape);
        let elements: &mut [T] = bytemuck::cast_slice_mut(tensor.bytes_mut());
        elements.iter_mut().zip(values).for_each(|(element, value)| *element = value);
        tensor
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The element type and shape.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape.iter().map(|&size| Dim::from(size)))
    }

    /// The elements in the machine's byte order.
    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(self.storage.words())[..self.byte_len()]
    }

    /// The elements for writing. They are copied first if a clone shares them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let len = self.byte_len();
        &mut bytemuck::cast_slice_mut(Arc::make_mut(&mut self.storage).words_mut())[..len]
    }

    /// The elements, if they are `T`s. `Bool`s are read as `u8`.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        self.view().as_slice()
    }

    /// The elements, converted.
    pub fn to_f64s(&self) -> Vec<f64> {
        with_element!(self.dtype, T => self.convert_elements(<T as Element>::to_f64))
    }

    /// The elements, converted.
    pub fn to_i64s(&self) -> Vec<i64> {
        with_element!(self.dtype, T => self.convert_elements(T::to_i64))
    }

    fn convert_elements<T: Element, U>(&self, convert: impl Fn(T) -> U) -> Vec<U> {
        bytemuck::cast_slice::<u8, T>(self.bytes()).iter().map(|&value| convert(value)).collect()
    }

    /// The same elements, shared, in another shape.
    ///
    /// # Panics
    /// If `shape` holds another number of elements.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(shape.iter().product::<usize>(), self.len(), "element counts differ");
        Self { shape: shape.to_vec(), ..self.clone() }
    }

    /// Borrows the tensor.
    pub fn view(&self) -> TensorView<'_> {
        TensorView { dtype: self.dtype, shape: &self.shape, bytes: self.bytes() }
    }

    /// The shared elements. Their address identifies a weight while a `Weak` to them is held.
    #[doc(hidden)]
    pub fn storage(&self) -> &Arc<Storage> {
        &self.storage
    }
}

/// Tensors are equal if their types, shapes and bits are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.view() == other.view()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_PRINTED_ELEMENTS: usize = 16;
        match self.len() {
            0..=MAX_PRINTED_ELEMENTS => write!(f, "{} {:?}", self.ty(), self.to_f64s()),
            _ => write!(f, "{}", self.ty()),
        }
    }
}

impl<'a> TensorView<'a> {
    /// Borrows `elements`.
    ///
    /// # Errors
    /// If their number does not match `shape`.
    pub fn new<T: Element>(shape: &'a [usize], elements: &'a [T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Borrows elements in the machine's byte order. They need not be aligned.
    ///
    /// # Errors
    /// If their number does not match `shape`.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        let expected_len =
            shape.iter().try_fold(dtype.size(), |total, &size| total.checked_mul(size));
        let actual_len = bytes.len();
        ensure!(
            expected_len == Some(actual_len),
            "{actual_len} bytes do not match a {dtype} tensor of shape {shape:?}"
        );
        Ok(Self { dtype, shape, bytes })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// The elements in the machine's byte order.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The elements, if they are aligned `T`s. `Bool`s are read as `u8`.
    pub fn as_slice<T: Element>(&self) -> Option<&'a [T]> {
        let stored = if self.dtype == DType::Bool { DType::U8 } else { self.dtype };
        match self.bytes {
            _ if stored != T::DTYPE => None,
            [] => Some(&[]),
            bytes => bytemuck::try_cast_slice(bytes).ok(),
        }
    }

    /// Copies the elements.
    pub fn to_tensor(&self) -> Tensor {
        let mut tensor = Tensor::zeros(self.dtype, self.shape);
        tensor.bytes_mut().copy_from_slice(self.bytes);
        tensor
    }
}
