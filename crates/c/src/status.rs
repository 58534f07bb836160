//! Status codes, error messages and the argument checks at the FFI boundary.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use pulsenn::{Error, Result};

/// The result of a call. After a failure, `pulsenn_last_error` names the cause.
#[repr(C)]
pub enum Status {
    /// The call succeeded.
    Ok = 0,
    /// The model cannot be read, or it or its data violate the ONNX specification.
    Invalid = 1,
    /// A feature is not implemented, or a limit is exceeded.
    Unsupported = 2,
    /// The arguments do not match the model or the function. A stream stays usable.
    Input = 3,
    /// An output depends on the whole input, so the model cannot be streamed.
    NotStreamable = 4,
    /// Any other error. Free the stream or filter that was passed to the call.
    Internal = 5,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's last failure, in UTF-8. It is valid until the next failure.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Converts `text` to a C string, escaping interior NUL bytes.
pub(crate) fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Runs `body`, and converts an error or a panic to a status and the thread's last error message.
pub(crate) fn catch_ffi_error(body: impl FnOnce() -> Result<()>) -> Status {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(Error::Invalid(message))) => (Status::Invalid, message),
        Ok(Err(Error::Unsupported(message))) => (Status::Unsupported, message),
        Ok(Err(Error::Input(message))) => (Status::Input, message),
        Ok(Err(Error::NotStreamable(message))) => (Status::NotStreamable, message),
        Ok(Err(error)) => (Status::Internal, error.to_string()),
        Err(_) => (Status::Internal, "a bug in pulsenn: standard error has the details".into()),
    };
    _ = LAST_ERROR.try_with(|last| last.replace(to_c_string(&message)));
    status
}

/// Returns an error that names the argument `name` if `pointer` is null.
pub(crate) fn check_pointer<T>(pointer: *const T, name: &str) -> Result<()> {
    require_non_null(NonNull::new(pointer.cast_mut()), name).map(drop)
}

/// Unwraps the nullable `argument`, or returns an error that names it as `name`.
pub(crate) fn require_non_null<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| Error::Input(format!("{name} is null")))
}

/// # Safety
/// `pointer` is null, or valid for `len` items for as long as the slice is used.
pub(crate) unsafe fn read_slice<'a, T>(
    pointer: *const T,
    len: usize,
    name: &str,
) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_pointer(pointer, name)?;
    // SAFETY: the caller guarantees this function's contract.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// # Safety
/// `pointer` is null, or a NUL-terminated string that is valid as long as the result is used.
pub(crate) unsafe fn read_c_str<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    check_pointer(pointer, name)?;
    // SAFETY: the caller guarantees this function's contract.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map_err(|_| Error::Input(format!("{name} is not UTF-8")))
}

/// Writes the boxed result of `create` to `out`, or null if that fails.
///
/// # Safety
/// `out` is null or writable.
pub(crate) unsafe fn write_handle<T>(
    out: *mut *mut T,
    create: impl FnOnce() -> Result<T>,
) -> Status {
    catch_ffi_error(|| {
        check_pointer(out, "out")?;
        // SAFETY: the caller guarantees this function's contract.
        unsafe {
            out.write(std::ptr::null_mut());
            out.write(Box::into_raw(Box::new(create()?)));
        }
        Ok(())
    })
}

/// Writes the result of `compute` to `out`, unless that fails.
///
/// # Safety
/// `out` is null or writable.
pub(crate) unsafe fn write_result<T>(out: *mut T, compute: impl FnOnce() -> Result<T>) -> Status {
    catch_ffi_error(|| {
        check_pointer(out, "out")?;
        // SAFETY: the caller guarantees this function's contract.
        compute().map(|value| unsafe { out.write(value) })
    })
}

/// Returns `items[index]`, or an error that calls an item a `kind`.
pub(crate) fn get_indexed<'a, T>(items: &'a [T], index: usize, kind: &str) -> Result<&'a T> {
    let count = items.len();
    items
        .get(index)
        .ok_or_else(|| Error::Input(format!("there is no {kind} {index} among {count}")))
}
