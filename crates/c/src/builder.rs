//! The builder that holds the options of a stream.

use std::ffi::c_char;

use pulsenn::{Result, Stft, StreamBuilder};

use crate::model::Model;
use crate::status::{Status, catch_ffi_error, read_c_str, require_non_null, write_handle};
use crate::tensor::Tensor;

/// The options of a stream or a filter. One builder can create any number of them.
pub struct Builder(pub(crate) StreamBuilder);

/// Replaces `builder` with the result of `update`. On an error, it is unchanged.
fn update_builder(
    builder: Option<&mut Builder>,
    update: impl FnOnce(StreamBuilder) -> Result<StreamBuilder>,
) -> Status {
    catch_ffi_error(|| {
        let builder = require_non_null(builder, "builder")?;
        update(builder.0.clone()).map(|updated| builder.0 = updated)
    })
}

/// Creates a builder for `model`. No option is needed if the roles of its inputs are unambiguous.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_new(
    model: Option<&Model>,
    out: *mut *mut Builder,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_handle(out, || Ok(Builder(require_non_null(model, "model")?.model.stream()))) }
}

/// Frees a builder, unless it is null.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_builder_free(builder: Option<Box<Builder>>) {
    drop(builder);
}

/// Sets `axis` as the time axis of `input`, for a whole-sequence model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_axis(
    builder: Option<&mut Builder>,
    input: *const c_char,
    axis: usize,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    update_builder(
        builder,
        |current| Ok(current.axis(unsafe { read_c_str(input, "input") }?, axis)),
    )
}

/// Binds `input` to a copy of `value` for the whole stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_constant(
    builder: Option<&mut Builder>,
    input: *const c_char,
    value: Option<&Tensor>,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    update_builder(builder, |current| unsafe {
        Ok(current.constant(
            read_c_str(input, "input")?,
            require_non_null(value, "value")?.view()?.to_tensor(),
        ))
    })
}

/// Declares a state of a stateful model: `output` is fed back to `input` on the next push.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_state(
    builder: Option<&mut Builder>,
    input: *const c_char,
    output: *const c_char,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    update_builder(builder, |current| unsafe {
        Ok(current.state(read_c_str(input, "input")?, read_c_str(output, "output")?))
    })
}

/// Sets the initial value of the state `input` to a copy of `value`. The default is zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_initial(
    builder: Option<&mut Builder>,
    input: *const c_char,
    value: Option<&Tensor>,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    update_builder(builder, |current| unsafe {
        Ok(current.initial(
            read_c_str(input, "input")?,
            require_non_null(value, "value")?.view()?.to_tensor(),
        ))
    })
}

/// Binds the symbolic dim `name`, such as the batch size, which the first push otherwise binds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_dim(
    builder: Option<&mut Builder>,
    name: *const c_char,
    size: usize,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    update_builder(builder, |current| Ok(current.dim(unsafe { read_c_str(name, "name") }?, size)))
}

/// Prepares for pushes of up to `frames`, so that no push allocates, locks or makes a system call.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_builder_max_chunk(
    builder: Option<&mut Builder>,
    frames: usize,
) -> Status {
    update_builder(builder, |current| Ok(current.max_chunk(frames)))
}

/// Sets the capacity of each growing state, such as a KV cache, to `frames`.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_builder_capacity(builder: Option<&mut Builder>, frames: usize) -> Status {
    update_builder(builder, |current| Ok(current.capacity(frames)))
}

/// Wraps a spectrum model in a short-time Fourier transform and its inverse. `window`, such as
/// "sqrt-hann", and `layout`, such as "bftc", may be null. With `mask`, the model's output multiplies
/// the spectrum.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_builder_stft(
    builder: Option<&mut Builder>,
    size: usize,
    hop: usize,
    window: *const c_char,
    layout: *const c_char,
    mask: bool,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    update_builder(builder, |current| unsafe {
        let mut stft = Stft::new(size, hop).mask(mask);
        if !window.is_null() {
            stft = stft.window(read_c_str(window, "window")?.parse()?);
        }
        Ok(current.stft(if layout.is_null() {
            stft
        } else {
            stft.layout(read_c_str(layout, "layout")?)
        }))
    })
}
