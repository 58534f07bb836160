//! Pushes chunks through a stream.

use std::ffi::{CString, c_char};

use pulsenn::{Error, Ready, Result};

use crate::builder::Builder;
use crate::status::{
    Status, catch_ffi_error, check_pointer, get_indexed, require_non_null, to_c_string,
    write_handle, write_result,
};
use crate::tensor::{OwnedPort, Port, Tensor, read_tensor_views};

/// The state of one signal.
#[derive(Clone)]
pub struct Stream {
    stream: pulsenn::Stream,
    inputs: Vec<OwnedPort>,
    outputs: Vec<CString>,
}

/// An output of a stream. `name` is valid as long as the stream.
#[repr(C)]
pub struct StreamOutput {
    /// The name in the model's file.
    pub name: *const c_char,
    /// The time axis, or -1 for a stateful model and for an output that only `finish` returns.
    pub axis: i32,
    /// The latency in frames of the first streamed input, or 0 if there is no time axis.
    pub latency: i64,
}

/// Creates a stream with the options of `builder`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_stream_new(
    builder: Option<&Builder>,
    out: *mut *mut Stream,
) -> Status {
    let create_stream = || {
        let stream = require_non_null(builder, "builder")?.0.clone().build()?;
        let outputs = stream.outputs().iter().map(|output| to_c_string(&output.name)).collect();
        Ok(Stream { inputs: OwnedPort::from_ports(stream.inputs()), outputs, stream })
    };
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_handle(out, create_stream) }
}

/// Creates an independent copy of `stream`, including its current state.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_stream_clone(
    stream: Option<&Stream>,
    out: *mut *mut Stream,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_handle(out, || require_non_null(stream, "stream").cloned()) }
}

/// Frees a stream, unless it is null.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_stream_free(stream: Option<Box<Stream>>) {
    drop(stream);
}

/// The number of inputs that a push takes.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_stream_input_count(stream: Option<&Stream>) -> usize {
    stream.map_or(0, |stream| stream.inputs.len())
}

/// The number of outputs that are not state.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_stream_output_count(stream: Option<&Stream>) -> usize {
    stream.map_or(0, |stream| stream.outputs.len())
}

/// Writes the name, type and shape of pushed input `index` to `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_stream_input(
    stream: Option<&Stream>,
    index: usize,
    out: *mut Port,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        write_result(out, || {
            Ok(get_indexed(&require_non_null(stream, "stream")?.inputs, index, "input")?.as_port())
        })
    }
}

/// Writes the name, time axis and latency of output `index` to `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_stream_output(
    stream: Option<&Stream>,
    index: usize,
    out: *mut StreamOutput,
) -> Status {
    let describe_output = || {
        let stream = require_non_null(stream, "stream")?;
        let output = get_indexed(stream.stream.outputs(), index, "output")?;
        Ok(StreamOutput {
            name: stream.outputs[index].as_ptr(),
            axis: output.axis.map_or(-1, |axis| axis as i32),
            latency: output.latency.unwrap_or(0),
        })
    };
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_result(out, describe_output) }
}

/// Runs `call` on `stream`, and writes views of its results to `outputs`.
///
/// # Safety
/// `outputs` is null, or writable for `count` tensors.
unsafe fn write_ready_outputs(
    stream: Option<&mut Stream>,
    outputs: *mut Tensor,
    count: usize,
    call: impl FnOnce(&mut pulsenn::Stream) -> Result<Ready<'_>>,
) -> Status {
    catch_ffi_error(|| {
        let stream = require_non_null(stream, "stream")?;
        check_pointer(outputs, "outputs")?;
        let expected_count = stream.outputs.len();
        if count != expected_count {
            return Err(Error::Input(format!(
                "the stream has {expected_count} outputs, but output_count is {count}"
            )));
        }
        let ready = call(&mut stream.stream)?;
        // SAFETY: the caller guarantees this function's contract.
        (0..count).for_each(|index| unsafe {
            outputs.add(index).write(Tensor::from_view(ready.get(index)))
        });
        Ok(())
    })
}

/// Pushes one chunk per input, and writes the frames that are now final, possibly none. They are
/// valid until the stream's next call, so they cannot be that call's inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_stream_push(
    stream: Option<&mut Stream>,
    inputs: *const Tensor,
    input_count: usize,
    outputs: *mut Tensor,
    output_count: usize,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe {
        write_ready_outputs(stream, outputs, output_count, |stream| {
            stream.push(&read_tensor_views(inputs, input_count)?)
        })
    }
}

/// Ends the input, and writes the remaining frames and the outputs that have no time axis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_stream_finish(
    stream: Option<&mut Stream>,
    outputs: *mut Tensor,
    output_count: usize,
) -> Status {
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_ready_outputs(stream, outputs, output_count, pulsenn::Stream::finish) }
}

/// Resets the state, to start a new signal.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_stream_reset(stream: Option<&mut Stream>) -> Status {
    catch_ffi_error(|| require_non_null(stream, "stream").map(|stream| stream.stream.reset()))
}
