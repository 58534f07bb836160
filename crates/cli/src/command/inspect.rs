//! `pulsenn inspect`.

use anyhow::Result;
use pulsenn::{Device, Port, Size, StepTime, Stream};
use serde_json::{Value, json};

use crate::options::{Options, StreamOptions};
use crate::report::{self, Report, format_si, stream_output_to_json};
use crate::session::Session;
use crate::stream_config::{ChunkSchedule, StreamConfig};
use crate::synthetic_inputs::{InputGenerator, to_views};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    stream: StreamOptions,
}

pub fn run_command(args: &Args) -> Result<()> {
    let mut session = Session::new(&args.options)?;
    let config = StreamConfig::new(&mut session, &args.stream)?;
    let provided = session.read_tensors(&args.options.inputs)?;
    let (model, generator) = (&session.model, InputGenerator::new(&session, &config, provided));
    let mut report = Report::default();
    describe_model(&mut report, &session);
    match config.try_build_stream(model)? {
        Ok(mut stream) => {
            let schedule = config.choose_schedule(&session, &stream)?;
            let steps = generator.generate_chunks(&stream, &schedule).and_then(|chunks| {
                // The first push binds the dims that the state depends on.
                stream.push(&to_views(&chunks))?;
                Ok(stream.profile(&to_views(&chunks), 1)?)
            });
            describe_stream(&mut report, &stream, &schedule);
            let chunk = report::format_frames(schedule.chunk_lens[0] as i64, schedule.frame_rate);
            describe_cost(&mut report, steps, &format!("a push of {chunk}"));
        }
        Err(reason) => {
            report.add_line("streams", format!("no: {reason}"));
            report.add_field("streams", false);
            report.add_field("reason", reason.to_string());
            let mut shapes = Vec::new();
            let steps = generator.generate_inputs(None, None).and_then(|inputs| {
                shapes.extend(inputs.iter().map(|input| format!("{:?}", input.shape())));
                Ok(model.profile(&to_views(&inputs), 1)?)
            });
            describe_cost(&mut report, steps, &format!("a run on {}", shapes.join(", ")));
        }
    }
    report.print_report(args.options.json, false)
}

fn describe_model(report: &mut Report, session: &Session<'_>) {
    let model = &session.model;
    for (label, ports) in [("inputs", model.inputs()), ("outputs", model.outputs())] {
        ports.iter().for_each(|port| report.add_line(label, format!("{}: {port}", port.name)));
        report.add_field(label, ports.iter().map(port_to_json).collect::<Value>());
    }
    for (key, value) in model.metadata() {
        const MAX_CHARS: usize = 80;
        let ellipsis = if value.chars().count() > MAX_CHARS { "..." } else { "" };
        report.add_line("metadata", format!("{key} = {value:.MAX_CHARS$}{ellipsis}"));
    }
    report.add_field("metadata", model.metadata().iter().cloned().collect::<Value>());
    if let Some(adapter) = model.adapter() {
        report.add_line("adapter", adapter);
        report.add_field("adapter", adapter);
    }
    let mut operators = model.operators();
    operators.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    for row in operators.chunks(6) {
        let row: Vec<_> = row.iter().map(|(name, count)| format!("{count} {name}")).collect();
        report.add_line("operators", row.join(", "));
    }
    report.add_field("operators", operators.into_iter().collect::<Value>());
}

fn port_to_json(port: &Port) -> Value {
    let size = |size: &Size| match size {
        Size::Fixed(size) => json!(size),
        Size::Named(name) => json!(name),
    };
    let shape = port.shape.as_ref().map(|shape| shape.iter().map(size).collect::<Value>());
    json!({"name": port.name, "dtype": port.dtype.name(), "shape": shape})
}

fn describe_stream(report: &mut Report, stream: &Stream, schedule: &ChunkSchedule) {
    let format_frames = |count| report::format_frames(count, schedule.frame_rate);
    report.add_field("streams", true);
    let mut inputs = Vec::new();
    for ((port, axis), hop) in stream.inputs().iter().zip(stream.input_axes()).zip(stream.hop()) {
        let description = match axis {
            Some(axis) => format!("along axis {axis}, in steps of {hop}"),
            None => "one call per push of a stateful model".into(),
        };
        report.add_line("streams", format!("{}: {description}", port.name));
        inputs.push(json!({"name": port.name, "axis": axis, "hop": hop}));
    }
    report.add_field("stream_inputs", inputs);
    for output in stream.outputs() {
        let description = match (output.axis, output.rate) {
            (Some(axis), Some((output_frames, input_frames))) => {
                format!("along axis {axis}, {output_frames} for every {input_frames} of the input")
            }
            (Some(axis), None) => format!("along axis {axis}"),
            _ if output.pushed => "from each push".into(),
            _ => "at the end".into(),
        };
        let latency_text =
            output.latency.map(|latency| format!(", latency {}", format_frames(latency)));
        report.add_line(
            "produces",
            format!("{}: {description}{}", output.name, latency_text.unwrap_or_default()),
        );
        for (node, delay) in &output.delays {
            report.add_line("produces", format!("  {} from {node}", format_frames(*delay)));
        }
    }
    let outputs =
        stream.outputs().iter().map(|output| stream_output_to_json(output, schedule.frame_rate));
    report.add_field("stream_outputs", outputs.collect::<Value>());
    report.add_line("state", format_si(stream.state_bytes() as f64, "B"));
    report.add_field("state_bytes", stream.state_bytes());
}

/// For a model on the GPU, lists the `steps` that fall back to the CPU.
fn describe_device_split(report: &mut Report, steps: &[StepTime]) {
    let (gpu, cpu): (Vec<_>, Vec<_>) = steps.iter().partition(|step| step.device == Device::Gpu);
    if gpu.is_empty() {
        return;
    }
    report.add_line("split", format!("{} steps on the GPU, {} on the CPU", gpu.len(), cpu.len()));
    cpu.iter()
        .for_each(|step| report.add_line("split", format!("  {}: {}", step.node, step.kernel)));
    let cpu: Value =
        cpu.iter().map(|step| json!({"node": step.node, "kernel": step.kernel})).collect();
    report.add_field("split", json!({"gpu_steps": gpu.len(), "cpu_steps": cpu}));
}

/// Adds the cost of `call`. An error in `steps`, which synthetic inputs can cause, is not fatal.
fn describe_cost(report: &mut Report, steps: Result<Vec<StepTime>>, call: &str) {
    match steps {
        Ok(steps) => {
            let flops: u64 = steps.iter().map(|step| step.flops).sum();
            let reference_count = steps.iter().filter(|step| step.reference).count();
            let count = steps.len();
            let cost = json!({
                "call": call, "flops": flops, "steps": count, "reference_steps": reference_count,
            });
            report.add_line("cost", format!("{} for {call}", format_si(flops as f64, "FLOP")));
            report.add_line(
                "cost",
                format!("{count} steps, of which {reference_count} have no kernel"),
            );
            describe_device_split(report, &steps);
            report.add_field("cost", cost);
        }
        Err(error) => {
            report.add_line("cost", format!("unknown: {error:#}"));
            report.add_field("cost", json!({"error": format!("{error:#}")}));
        }
    }
}
