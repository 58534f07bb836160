//! The WebAssembly module behind the JavaScript package. An instance holds one model.
//!
//! JavaScript writes a request to the buffer from [`reserve_request`] and calls a function, which
//! returns the address of its reply: 0 and the results, or an error code and a message.
//! Streams are passed by their address.

mod message;

use std::cell::{OnceCell, RefCell};

use pulsenn::{Error, Model, Port, Result, Size, Stream, TensorView};

use message::{Reply, Request};

thread_local! {
    static MODEL: OnceCell<Model> = const { OnceCell::new() };
    static REQUEST: RefCell<Vec<u64>> = RefCell::default();
    static REPLY: RefCell<Reply> = RefCell::default();
}

fn get_model() -> Result<Model> {
    MODEL
        .with(|model| model.get().cloned())
        .ok_or_else(|| Error::Input("no model is loaded".into()))
}

/// Runs `handler` on the current request. Returns the address of its reply, or of its error.
fn handle_request(handler: impl FnOnce(&mut Request<'_>, &mut Reply) -> Result<()>) -> *const u32 {
    REPLY.with_borrow_mut(|reply| {
        reply.0.clear();
        reply.write_number(0);
        if let Err(error) =
            REQUEST.with_borrow(|request| handler(&mut Request::new(request), reply))
        {
            reply.0.clear();
            reply.write_number(match error {
                Error::Input(_) => 1,
                Error::NotStreamable(_) => 2,
                Error::Unsupported(_) => 3,
                _ => 4,
            });
            reply.write_string(&error.to_string());
        }
        reply.0.as_ptr()
    })
}

/// Calls `run` on the request's tensors, in the order of `ports`.
fn with_inputs<T>(
    request: &mut Request<'_>,
    ports: &[Port],
    run: impl FnOnce(&[TensorView<'_>]) -> Result<T>,
) -> Result<T> {
    let inputs = Port::arrange(ports, request.read_named(Request::read_tensor)?)?;
    let views = inputs.iter().zip(ports).map(|(input, port)| input.view(&port.name));
    run(&views.collect::<Result<Vec<_>>>()?)
}

fn write_ports(reply: &mut Reply, ports: &[Port]) {
    reply.write_list(ports, |reply, port| {
        reply.write_string(&port.name);
        reply.write_string(port.dtype.name());
        reply.write_list(&port.shape, |reply, shape| {
            reply.write_list(shape, |reply, size| {
                reply.write_number(matches!(size, Size::Fixed(_)).into());
                reply.write_string(&size.to_string());
            });
        });
    });
}

/// A stream, with a copy of its input ports that can be borrowed during a push.
#[derive(Clone)]
pub struct StreamHandle {
    stream: Stream,
    ports: Vec<Port>,
}

/// Resizes the request buffer to `bytes`. Returns its address, or null if memory is exhausted.
#[unsafe(no_mangle)]
pub extern "C" fn reserve_request(bytes: usize) -> *mut u64 {
    REQUEST.with_borrow_mut(|request| {
        let len = bytes.div_ceil(size_of::<u64>());
        if request.try_reserve_exact(len.saturating_sub(request.len())).is_err() {
            return std::ptr::null_mut();
        }
        request.resize(len, 0);
        request.shrink_to_fit();
        request.as_mut_ptr()
    })
}

/// Takes a precision and an ONNX file. Returns the inputs, the outputs and the metadata.
#[unsafe(no_mangle)]
pub extern "C" fn load_model() -> *const u32 {
    handle_request(|request, reply| {
        let precision = request.read_string()?.parse().map_err(Error::from);
        let precision = precision.map_err(|error| Error::Input(error.to_string()))?;
        let model = Model::options().precision(precision).load_bytes(request.read_bytes()?)?;
        write_ports(reply, model.inputs());
        write_ports(reply, model.outputs());
        reply.write_list(model.metadata(), |reply, (key, value)| {
            reply.write_string(key);
            reply.write_string(value);
        });
        reply.write_string(model.instruction_set());
        MODEL
            .with(|slot| slot.set(model))
            .map_err(|_| Error::Input("a model is already loaded".into()))
    })
}

/// Takes named inputs, and returns named outputs.
#[unsafe(no_mangle)]
pub extern "C" fn run_model() -> *const u32 {
    handle_request(|request, reply| {
        let model = get_model()?;
        let outputs = with_inputs(request, model.inputs(), |inputs| model.run(inputs))?;
        let names = model.outputs().iter().map(|port| port.name.as_str());
        reply.write_tensors(names.zip(outputs.iter().map(|tensor| tensor.view())));
        Ok(())
    })
}

/// Takes the options of a stream. Returns its inputs, hops, outputs and address.
#[unsafe(no_mangle)]
pub extern "C" fn create_stream() -> *const u32 {
    handle_request(|request, reply| {
        let mut builder = get_model()?.stream();
        for (input, axis) in request.read_named(Request::read_number)? {
            builder = builder.axis(&input, axis);
        }
        for (input, value) in request.read_named(Request::read_tensor)? {
            builder = builder.constant(&input, value.view(&input)?.to_tensor());
        }
        for (input, output) in request.read_named(Request::read_string)? {
            builder = builder.state(&input, &output);
        }
        for (input, value) in request.read_named(Request::read_tensor)? {
            builder = builder.initial(&input, value.view(&input)?.to_tensor());
        }
        for (name, size) in request.read_named(Request::read_number)? {
            builder = builder.dim(&name, size);
        }
        for frames in request.read_list(Request::read_number)? {
            builder = builder.max_chunk(frames);
        }
        for frames in request.read_list(Request::read_number)? {
            builder = builder.capacity(frames);
        }
        let stream = builder.build()?;
        write_ports(reply, stream.inputs());
        reply.write_list(stream.hop().iter().copied(), Reply::write_number);
        reply.write_list(stream.outputs(), |reply, output| {
            reply.write_string(&output.name);
            reply.write_list(output.axis, Reply::write_number);
            reply.write_list(output.latency, |reply, frames| {
                reply.write_string(&frames.to_string())
            });
        });
        let ports = stream.inputs().to_vec();
        reply.write_number(
            Box::into_raw(Box::new(StreamHandle { stream, ports })).expose_provenance(),
        );
        Ok(())
    })
}

/// Takes named chunks, and returns the frames that are now final.
#[unsafe(no_mangle)]
pub extern "C" fn push_chunks(StreamHandle { stream, ports }: &mut StreamHandle) -> *const u32 {
    handle_request(|request, reply| {
        reply.write_tensors(with_inputs(request, ports, |chunks| stream.push(chunks))?.iter());
        Ok(())
    })
}

/// Returns the remaining frames.
#[unsafe(no_mangle)]
pub extern "C" fn finish_stream(handle: &mut StreamHandle) -> *const u32 {
    handle_request(|_, reply| {
        reply.write_tensors(handle.stream.finish()?.iter());
        Ok(())
    })
}

/// Resets the state, to start a new signal.
#[unsafe(no_mangle)]
pub extern "C" fn reset_stream(handle: &mut StreamHandle) -> *const u32 {
    handle.stream.reset();
    handle_request(|_, _| Ok(()))
}

/// Returns the address of an independent copy.
#[unsafe(no_mangle)]
pub extern "C" fn clone_stream(handle: &StreamHandle) -> *const u32 {
    handle_request(|_, reply| {
        reply.write_number(Box::into_raw(Box::new(handle.clone())).expose_provenance());
        Ok(())
    })
}

/// Frees a stream.
#[unsafe(no_mangle)]
pub extern "C" fn drop_stream(_handle: Box<StreamHandle>) {}
