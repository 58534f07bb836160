//! `pulsenn stream`.

use std::time::{Duration, Instant};

use anyhow::Result;
use pulsenn::{Port, Ready, Stream, StreamOutput, Tensor, frames};

use crate::directory;
use crate::file::chunk_reader::ChunkReader;
use crate::inputs::{self, InputSource};
use crate::options::{Count, Options, StreamOptions};
use crate::outputs::{Concatenation, OutputOptions, OutputWriter};
use crate::report::{Report, create_progress_bar, format_frames, format_si};
use crate::session::Session;
use crate::signal;
use crate::stream_config::StreamConfig;
use crate::synthetic_inputs::{check_element_count, to_views};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    outputs: OutputOptions,
    #[command(flatten)]
    stream: StreamOptions,
}

/// How the frames of an input are grouped into pushes.
enum Framing {
    /// Consecutive chunks along the time axis.
    Chunks,
    /// The first axis of the file indexes the calls of a stateful model.
    Calls,
    /// A stateful model takes a sliding window of samples, zero-padded at both ends of the signal.
    Window(Tensor),
}

struct StreamInput {
    reader: ChunkReader,
    framing: Framing,
}

impl StreamInput {
    /// `time_axis` is `None` for an input of a stateful model.
    fn new(
        session: &mut Session<'_>,
        config: &StreamConfig<'_>,
        port: &Port,
        time_axis: Option<usize>,
        source: InputSource,
    ) -> Result<Self> {
        let name = &port.name;
        if let (None, InputSource::Array(array)) = (time_axis, &source) {
            let actual = array.shape();
            if port.shape.as_ref().is_some_and(|shape| shape.len() + 1 != actual.len()) {
                usage_error!(
                    "input {name:?} is {port} in each call, so its file needs a leading axis that \
                     indexes the calls, got {actual:?}"
                );
            }
            let reader = ChunkReader::new(source.into_frames(session, port, Some(0))?);
            return Ok(Self { reader, framing: Framing::Calls });
        }
        let reader = ChunkReader::new(source.into_frames(session, port, time_axis)?);
        if time_axis.is_some() {
            return Ok(Self { reader, framing: Framing::Chunks });
        }
        let Some(window_len) = config.get_window_len(session, port) else {
            usage_error!(
                "input {name:?} is {port}: pass --chunk for the samples per call, or an .npy file \
                 whose first axis indexes the calls"
            );
        };
        check_element_count(name, &[window_len])?;
        Ok(Self { framing: Framing::Window(reader.create_zeros(window_len)), reader })
    }

    /// Reads up to `chunk_len` frames. Returns the tensor to push and the number of frames read.
    fn read_push(&mut self, chunk_len: usize) -> Result<(Tensor, usize)> {
        let axis = self.reader.source().time_axis();
        let chunk = self.reader.read_chunk(chunk_len)?;
        let frame_count = chunk.shape()[axis];
        let tensor = match &mut self.framing {
            Framing::Calls if frame_count == 1 => chunk.reshaped(&chunk.shape()[1..]),
            Framing::Window(window) => {
                let padding = self.reader.create_zeros(chunk_len - frame_count);
                let extended = frames::join(&[window.view(), chunk.view(), padding.view()], axis)?;
                *window = frames::cut(extended.view(), axis, chunk_len..usize::MAX)?;
                window.clone()
            }
            _ => chunk,
        };
        Ok((tensor, frame_count))
    }
}

pub fn run_command(args: &Args) -> Result<()> {
    let mut session = Session::new(&args.options)?;
    let config = StreamConfig::new(&mut session, &args.stream)?;
    directory::run_for_each_file(&mut session, &args.outputs, |session, inputs, outputs| {
        stream_once(session, &config, args.stream.chunk, inputs, outputs)
    })
}

fn stream_once(
    session: &mut Session<'_>,
    config: &StreamConfig<'_>,
    requested_len: Option<Count>,
    input_arguments: &[String],
    output_options: &OutputOptions,
) -> Result<Report> {
    let mut stream = config.build_stream(&session.model)?;
    let sources = inputs::open_inputs(session, input_arguments, stream.inputs())?;
    let mut inputs = Vec::new();
    for (index, source) in Port::arrange(stream.inputs(), sources)?.into_iter().enumerate() {
        let (port, time_axis) = (&stream.inputs()[index], stream.input_axes()[index]);
        inputs.push(StreamInput::new(session, config, port, time_axis, source)?);
    }
    let schedule = config.choose_schedule(session, &stream)?;
    let names: Vec<_> = stream.outputs().iter().map(|output| output.name.as_str()).collect();
    let mut writer = OutputWriter::new(output_options, session, &names)?;

    let mut chunk_lens = schedule.chunk_lens.clone();
    for (input, chunk_len) in inputs.iter().zip(&mut chunk_lens) {
        match &input.framing {
            Framing::Chunks => {}
            Framing::Calls => *chunk_len = 1,
            Framing::Window(window) => {
                let window_len = window.shape()[input.reader.source().time_axis()];
                *chunk_len = requested_len.map_or(window_len, |count| count.0);
                if *chunk_len > window_len {
                    usage_error!(
                        "a call takes {window_len} samples, so --chunk {chunk_len} would skip some"
                    );
                }
            }
        }
    }
    let StreamStats { push_count, model_time } =
        push_all_chunks(&mut stream, &mut inputs, &chunk_lens, &mut writer)?;

    let mut report = Report::default();
    writer.commit_files(&mut report)?;
    let model_seconds = model_time.as_secs_f64();
    let signal_seconds = schedule.period_seconds().map(|period| period * push_count);
    let chunk = format_frames(schedule.chunk_lens[0] as i64, schedule.frame_rate);
    report.add_line("pushes", format!("{} of {chunk}", push_count.ceil()));
    report.add_field("pushes", push_count.ceil() as u64);
    report.add_field("chunk_frames", schedule.chunk_lens[0]);
    report.add_latency(&stream, schedule.frame_rate);
    let suffix =
        signal_seconds.map(|seconds| format!(" for {} of signal", format_si(seconds, "s")));
    report.add_line("time", format_si(model_seconds, "s") + &suffix.unwrap_or_default());
    report.add_field("seconds", model_seconds);
    report.add_field("signal_seconds", signal_seconds);
    report.add_real_time_factor(model_seconds, signal_seconds);
    Ok(report)
}

/// Cuts the `chunks` of a push, which have `frame_counts` frames, to the same number of hops.
fn truncate_to_shortest(
    stream: &Stream,
    chunks: &mut [Tensor],
    frame_counts: &mut [usize],
) -> Result<()> {
    let hop_counts = frame_counts.iter().zip(stream.hop()).map(|(count, &hop)| count / hop.max(1));
    let hop_count = hop_counts.min().unwrap_or(0);
    for (index, chunk) in chunks.iter_mut().enumerate() {
        frame_counts[index] = hop_count * stream.hop()[index];
        if let Some(axis) = stream.input_axes()[index] {
            *chunk = frames::cut(chunk.view(), axis, 0..frame_counts[index])?;
        }
    }
    Ok(())
}

struct StreamStats {
    /// A partial last chunk counts as a fraction.
    push_count: f64,
    /// The time in `push` and `finish`, without I/O.
    model_time: Duration,
}

/// Pushes `inputs` to their end in chunks of `chunk_lens` frames, then finishes `stream`.
fn push_all_chunks(
    stream: &mut Stream,
    inputs: &mut [StreamInput],
    chunk_lens: &[usize],
    writer: &mut OutputWriter,
) -> Result<StreamStats> {
    let get_concatenation = |output: &StreamOutput| match output.axis {
        Some(axis) => Concatenation::AlongAxis(axis),
        None if output.pushed => Concatenation::PerCall,
        None => Concatenation::Single,
    };
    let concatenations: Vec<_> = stream.outputs().iter().map(get_concatenation).collect();
    let mut write_outputs = |ready: Ready<'_>| {
        concatenations.iter().enumerate().try_for_each(|(index, &concatenation)| {
            ready
                .get(index)
                .map_or(Ok(()), |chunk| writer.append_chunk(index, chunk, concatenation))
        })
    };
    let is_stateful = stream.input_axes().iter().all(Option::is_none);
    let progress = create_progress_bar(inputs[0].reader.source().frame_count(), "frames")?;
    let (mut total_frames, mut model_time) = (0, Duration::ZERO);
    for push_index in 0u64.. {
        let pushes = inputs.iter_mut().zip(chunk_lens).map(|(input, &len)| input.read_push(len));
        let (mut tensors, mut frame_counts): (Vec<_>, Vec<_>) = pushes.collect::<Result<_>>()?;
        // A signal ends only the live input, so the others are cut to its length.
        let is_last = inputs.len() > 1 && signal::is_interrupted() && frame_counts != chunk_lens;
        if is_last {
            truncate_to_shortest(stream, &mut tensors, &mut frame_counts)?;
        }
        // An empty signal is still pushed once, which validates its dtype and binds its other dims.
        if frame_counts.iter().all(|&count| count == 0) && (push_index > 0 || is_stateful) {
            break;
        }
        if is_stateful && let Some(index) = frame_counts.iter().position(|&count| count == 0) {
            let name = &stream.inputs()[index].name;
            usage_error!("input {name:?} ends after {push_index} calls, before the others");
        }
        let views = to_views(&tensors);
        let start = Instant::now();
        let ready = stream.push(&views)?;
        model_time += start.elapsed();
        write_outputs(ready)?;
        total_frames += frame_counts[0] as u64;
        progress.set_position(total_frames);
        if is_last {
            break;
        }
    }
    let start = Instant::now();
    let ready = stream.finish()?;
    model_time += start.elapsed();
    write_outputs(ready)?;
    Ok(StreamStats { push_count: total_frames as f64 / chunk_lens[0] as f64, model_time })
}
