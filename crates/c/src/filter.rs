//! Block-in, block-out processing of audio, as in a plug-in host.

use crate::builder::Builder;
use crate::status::{
    Status, catch_ffi_error, check_pointer, read_slice, require_non_null, write_handle,
};

/// A waveform stream that returns an output block for each input block, with a constant delay.
pub struct Filter {
    filter: pulsenn::Filter,
    max_block: usize,
    /// Planar buffers of `max_block` samples per channel.
    input: Vec<f32>,
    output: Vec<f32>,
}

/// Creates a filter. Blocks of up to `max_block` samples run as one push, and longer ones are split.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_filter_new(
    builder: Option<&Builder>,
    max_block: usize,
    out: *mut *mut Filter,
) -> Status {
    let create_filter = || {
        let filter = require_non_null(builder, "builder")?.0.clone().filter(max_block)?;
        let [input, output] =
            [filter.input_channels(), filter.output_channels()].map(|n| vec![0.0; n * max_block]);
        Ok(Filter { filter, max_block, input, output })
    };
    // SAFETY: the crate's contract covers every pointer.
    unsafe { write_handle(out, create_filter) }
}

/// Frees a filter, unless it is null.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_filter_free(filter: Option<Box<Filter>>) {
    drop(filter);
}

/// The delay of the output in samples, which a plug-in reports to its host.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_filter_delay(filter: Option<&Filter>) -> usize {
    filter.map_or(0, |filter| filter.filter.delay())
}

/// The number of input channels.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_filter_input_channels(filter: Option<&Filter>) -> usize {
    filter.map_or(0, |filter| filter.filter.input_channels())
}

/// The number of output channels.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_filter_output_channels(filter: Option<&Filter>) -> usize {
    filter.map_or(0, |filter| filter.filter.output_channels())
}

/// Reads `samples` from each input channel, and writes as many to each output channel, which may be
/// the same memory. A call that succeeds allocates nothing, takes no lock and makes no system call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pulsenn_filter_process(
    filter: Option<&mut Filter>,
    inputs: *const *const f32,
    outputs: *const *mut f32,
    samples: usize,
) -> Status {
    // SAFETY: the crate's contract covers every pointer, and each channel has `samples` samples.
    catch_ffi_error(|| unsafe {
        let Filter { filter, max_block, input, output } = require_non_null(filter, "filter")?;
        let inputs = read_slice(inputs, filter.input_channels(), "inputs")?;
        let outputs = read_slice(outputs, filter.output_channels(), "outputs")?;
        if samples > 0 {
            inputs.iter().try_for_each(|&channel| check_pointer(channel, "a channel"))?;
            outputs.iter().try_for_each(|&channel| check_pointer(channel, "a channel"))?;
        }
        for start in (0..samples).step_by(*max_block) {
            let len = (*max_block).min(samples - start);
            let (input, output) =
                (&mut input[..inputs.len() * len], &mut output[..outputs.len() * len]);
            for (block, source) in input.chunks_mut(len).zip(inputs) {
                source.add(start).copy_to(block.as_mut_ptr(), len);
            }
            filter.process(input, output)?;
            for (block, destination) in output.chunks(len).zip(outputs) {
                destination.add(start).copy_from(block.as_ptr(), len);
            }
        }
        Ok(())
    })
}

/// Resets the state, to start a new signal.
#[unsafe(no_mangle)]
pub extern "C" fn pulsenn_filter_reset(filter: Option<&mut Filter>) -> Status {
    catch_ffi_error(|| require_non_null(filter, "filter").map(|filter| filter.filter.reset()))
}
