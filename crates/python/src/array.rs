//! Conversions between NumPy arrays and tensors.

use std::ffi::c_int;
use std::ptr::{self, null_mut};

use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API, npy_intp};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pulsenn::{DType, Tensor, TensorView};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyMemoryView};
use smallvec::SmallVec;

use crate::error::{InputError, Unsupported, to_py_err};

/// Holds the shapes and inputs of most models without allocating.
pub type InlineVec<T> = SmallVec<T, 4>;

/// Returns the cached `numpy.dtype` object for `dtype`.
pub fn get_descriptor(py: Python<'_>, dtype: DType) -> PyResult<&Bound<'_, PyArrayDescr>> {
    type CachedDescriptor = PyOnceLock<Py<PyArrayDescr>>;
    static DESCRIPTORS: [CachedDescriptor; DType::ALL.len()] =
        [const { CachedDescriptor::new() }; DType::ALL.len()];
    let cached = DESCRIPTORS[dtype as usize].get_or_try_init(py, || {
        // Importing the package registers the dtype with NumPy.
        if dtype == DType::BF16 && py.import("ml_dtypes").is_err() {
            return Err(Unsupported::new_err("bfloat16 arrays need `pip install ml_dtypes`"));
        }
        Ok(PyArrayDescr::new(py, dtype.name())?.unbind())
    })?;
    Ok(cached.bind(py))
}

/// A C-contiguous NumPy array in native byte order.
pub struct ContiguousArray<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
    /// A copy, since another thread can assign the array a new shape.
    shape: InlineVec<usize>,
}

impl<'py> ContiguousArray<'py> {
    /// Borrows `value`, or copies it if it has another layout. `name` is for error messages.
    /// Elements are never cast: `expected_dtype` only selects the fast path.
    pub fn new(name: &str, value: &Bound<'py, PyAny>, expected_dtype: DType) -> PyResult<Self> {
        let expected_descriptor = get_descriptor(value.py(), expected_dtype)?;
        let (array, dtype) = match value.cast::<PyUntypedArray>() {
            Ok(array)
                if array.is_c_contiguous() && array.dtype().is_equiv_to(expected_descriptor) =>
            {
                (array.clone(), expected_dtype)
            }
            _ => convert_to_contiguous(name, value)?,
        };
        Ok(Self { shape: InlineVec::from(array.shape()), array, dtype })
    }

    pub fn view(&self) -> PyResult<TensorView<'_>> {
        let len = self.shape.iter().product::<usize>() * self.dtype.size();
        let bytes = match len {
            0 => &[],
            // SAFETY: the array was contiguous with this shape and element size, so it has `len`
            // bytes. The reference that `self` holds keeps them alive and makes `resize` fail.
            // Callers must not write to an input during a call, as with any NumPy function.
            _ => unsafe { std::slice::from_raw_parts(get_data_pointer(&self.array), len) },
        };
        TensorView::from_bytes(self.dtype, &self.shape, bytes)
            .map_err(|error| to_py_err(error.into()))
    }
}

#[cold]
fn convert_to_contiguous<'py>(
    name: &str,
    value: &Bound<'py, PyAny>,
) -> PyResult<(Bound<'py, PyUntypedArray>, DType)> {
    let py = value.py();
    let asarray = py.import("numpy")?.getattr("asarray")?;
    let converted = if value.is_instance_of::<PyBytes>() {
        asarray.call1((PyMemoryView::from(value)?,))
    } else if value.hasattr("__dlpack__")? && !value.hasattr("__array__")? {
        py.import("numpy")?.call_method1("from_dlpack", (value,))
    } else {
        asarray.call1((value,))
    };
    let array = converted.map_err(|cause| {
        InputError::new_err(format!("input {name:?} is not an array: {}", cause.value(py)))
    })?;
    let actual: String = array.getattr("dtype")?.getattr("name")?.extract()?;
    let dtype = DType::ALL.into_iter().find(|dtype| dtype.name() == actual).ok_or_else(|| {
        InputError::new_err(format!("input {name:?} must hold real numbers, got {actual}"))
    })?;
    Ok((asarray.call1((array, get_descriptor(py, dtype)?, "C"))?.cast_into()?, dtype))
}

fn get_data_pointer(array: &Bound<'_, PyUntypedArray>) -> *mut u8 {
    // SAFETY: the pointer is to a live NumPy array, and the thread is attached to the interpreter.
    unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data.cast() }
}

/// Creates a row-major array that borrows `data`, or allocates its own memory if that is null.
///
/// # Safety
/// `data` is null, or aligned and writable for the whole tensor for as long as the array lives.
unsafe fn create_array<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    data: *mut u8,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let descriptor = get_descriptor(py, dtype)?.clone();
    let mut sizes: InlineVec<npy_intp> = shape.iter().map(|&size| size as npy_intp).collect();
    // SAFETY: NumPy takes over the descriptor's reference and reads `sizes.len()` sizes. It returns
    // an array of that type and shape, or null.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            sizes.len() as c_int,
            sizes.as_mut_ptr(),
            null_mut(),
            data.cast(),
            if data.is_null() { 0 } else { npyffi::NPY_ARRAY_WRITEABLE },
            null_mut(),
        );
        Ok(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked())
    }
}

/// Returns a new array that owns a copy of `tensor`.
pub fn to_numpy<'py>(
    py: Python<'py>,
    tensor: TensorView<'_>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    // SAFETY: the new array has exactly as many bytes as the tensor, and nothing refers to them yet.
    unsafe {
        let array = create_array(py, tensor.dtype(), tensor.shape(), null_mut())?;
        ptr::copy_nonoverlapping(
            tensor.bytes().as_ptr(),
            get_data_pointer(&array),
            tensor.bytes().len(),
        );
        Ok(array)
    }
}

/// Keeps the elements of an array alive.
#[pyclass(module = "pulsenn", frozen)]
struct TensorOwner(#[expect(dead_code, reason = "only the array reads them")] Tensor);

/// Converts `tensor` to an array. A large tensor's memory is moved and not copied.
pub fn into_numpy(py: Python<'_>, mut tensor: Tensor) -> PyResult<Bound<'_, PyUntypedArray>> {
    /// Copying fewer bytes is faster than creating a [`TensorOwner`].
    const MIN_ZERO_COPY_BYTES: usize = 64 << 10;
    if tensor.bytes().len() < MIN_ZERO_COPY_BYTES {
        return to_numpy(py, tensor.view());
    }
    let (shape, dtype, elements) = (tensor.shape().to_vec(), tensor.dtype(), tensor.bytes_mut());
    // SAFETY: `bytes_mut` made the elements uniquely owned, and they do not move with the tensor.
    // Nothing reads the tensor again, and the array takes over the reference that keeps it alive.
    unsafe {
        let array = create_array(py, dtype, &shape, elements.as_mut_ptr())?;
        let owner = Bound::new(py, TensorOwner(tensor))?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}
