//! `pulsenn bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pulsenn::StepTime;
use serde_json::{Value, json};

use super::timeline;
use crate::options::{Count, Options, StreamOptions, parse_positive};
use crate::report::{self, Report, format_number, format_si};
use crate::session::Session;
use crate::stream_config::StreamConfig;
use crate::synthetic_inputs::{InputGenerator, to_views};

/// Bounds the memory of the recorded timings.
const MAX_CALLS: usize = 200_000;
/// The duration of the untimed warm-up, as a fraction of `--seconds`.
const WARM_UP_FRACTION: f64 = 0.1;

#[derive(clap::Args)]
#[command(mut_arg("model", |model| {
    model.required(false).required_unless_present("kernels").default_value_if("kernels", "true", "-")
}))]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Time runs on a whole input, which is the default only for a model that cannot stream
    #[arg(long)]
    whole: bool,
    /// The length of a synthetic whole input, in hops [default: 64]
    #[arg(long)]
    steps: Option<Count>,
    /// The duration of the measurement
    #[arg(long, default_value_t = 2.0, value_parser = parse_positive)]
    seconds: f64,
    /// Sleep between pushes at the signal's real-time rate, so that the CPU caches are cold
    #[arg(long, conflicts_with = "whole")]
    paced: bool,
    /// Show the time of each step of the plan
    #[arg(long)]
    profile: bool,
    /// Write the steps of a call as a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Check and time the kernels of each instruction set of this machine, or of the GPU, in place of a model
    #[arg(long, conflicts_with_all = ["model", "inputs", "threads", "precision", "whole", "paced"])]
    kernels: bool,
    #[command(flatten)]
    stream: StreamOptions,
}

pub fn run_command(args: &Args) -> Result<()> {
    if args.kernels {
        return super::kernels::run_command(args.seconds, args.options.device, args.options.json);
    }
    let start = Instant::now();
    let mut session = Session::new(&args.options)?;
    let load_time = start.elapsed();
    let config = StreamConfig::new(&mut session, &args.stream)?;
    let provided = session.read_tensors(&args.options.inputs)?;
    if let Some(path) = &args.trace {
        session.check_not_an_input(&path.to_string_lossy(), path)?;
    }
    let needs_profile = args.profile || args.trace.is_some();
    let (model, generator) = (&session.model, InputGenerator::new(&session, &config, provided));
    let start = Instant::now();
    let stream = if args.paced {
        Ok(config.build_stream(model)?)
    } else {
        config.try_build_stream(model)?
    };
    let build_time = start.elapsed();

    let mut report = Report::default();
    let steps = match stream {
        Ok(mut stream) if !args.whole => {
            let schedule = config.choose_schedule(&session, &stream)?;
            if args.paced && schedule.period_seconds().is_none() {
                usage_error!("--paced needs the frame rate: pass --frame-rate or --rate");
            }
            let chunks = generator.generate_chunks(&stream, &schedule)?;
            let chunks = to_views(&chunks);
            let paced = if args.paced { ", paced" } else { "" };
            let chunk = report::format_frames(schedule.chunk_lens[0] as i64, schedule.frame_rate);
            report.add_line("call", format!("a push of {chunk}{paced}"));
            report.add_field("mode", if args.paced { "paced" } else { "stream" });
            report.add_field("chunk_frames", schedule.chunk_lens[0]);
            report.add_latency(&stream, schedule.frame_rate);
            let timings = measure_calls(
                args.seconds,
                schedule.period_seconds().filter(|_| args.paced),
                || {
                    // A stream that has reached the end of its position table is reset.
                    if stream.push(&chunks).is_err() {
                        stream.reset();
                        stream.push(&chunks)?;
                    }
                    Ok(())
                },
            );
            let timings = timings.map_err(|error| generator.annotate_error(error))?;
            timings.add_to_report(&mut report, load_time + build_time, model.instruction_set());
            report.add_real_time_factor(timings.mean(), schedule.period_seconds());
            needs_profile.then(|| stream.profile(&chunks, timings.profile_repeat_count()))
        }
        stream => {
            let inputs =
                generator.generate_inputs(stream.as_ref().ok(), args.steps.map(|steps| steps.0))?;
            let inputs = to_views(&inputs);
            let shapes: Vec<_> =
                inputs.iter().map(|input| format!("{:?}", input.shape())).collect();
            report.add_line("call", format!("a run on {}", shapes.join(", ")));
            report.add_field("mode", "whole");
            report.add_field("shapes", inputs.iter().map(|input| input.shape()).collect::<Value>());
            let timings = measure_calls(args.seconds, None, || Ok(model.run(&inputs).map(drop)?));
            let timings = timings.map_err(|error| generator.annotate_error(error))?;
            timings.add_to_report(&mut report, load_time, model.instruction_set());
            needs_profile.then(|| model.profile(&inputs, timings.profile_repeat_count()))
        }
    };
    let steps = steps.transpose()?.unwrap_or_default();
    if args.profile {
        describe_steps(&mut report, &steps);
    }
    if let Some(path) = &args.trace {
        timeline::write_trace(path, &steps)?;
    }
    report.print_report(args.options.json, false)
}

struct Timings {
    /// The duration of the first call, which includes planning.
    first_call: Duration,
    /// The duration of each timed call, in ascending order. Never empty.
    sorted_seconds: Vec<f32>,
}

/// Times `call` repeatedly for `seconds`. With a `period`, calls start that many seconds apart.
fn measure_calls(
    seconds: f64,
    period: Option<f64>,
    mut call: impl FnMut() -> Result<()>,
) -> Result<Timings> {
    let start = Instant::now();
    call()?;
    let first_call = start.elapsed();
    while start.elapsed().as_secs_f64() < seconds * WARM_UP_FRACTION {
        call()?;
    }
    let mut sorted_seconds = Vec::new();
    let start = Instant::now();
    while sorted_seconds.is_empty()
        || (start.elapsed().as_secs_f64() < seconds && sorted_seconds.len() < MAX_CALLS)
    {
        if let Some(period) = period {
            let deadline = Duration::try_from_secs_f64(
                (period * (sorted_seconds.len() + 1) as f64).min(seconds),
            );
            std::thread::sleep(
                deadline.context("--seconds is too large")?.saturating_sub(start.elapsed()),
            );
        }
        let call_start = Instant::now();
        call()?;
        sorted_seconds.push(call_start.elapsed().as_secs_f32());
    }
    sorted_seconds.sort_unstable_by(f32::total_cmp);
    Ok(Timings { first_call, sorted_seconds })
}

impl Timings {
    /// Returns the smallest duration that at least `fraction` of the calls did not exceed.
    fn quantile(&self, fraction: f64) -> f64 {
        self.sorted_seconds[(self.sorted_seconds.len() as f64 * fraction).ceil() as usize - 1]
            .into()
    }

    fn mean(&self) -> f64 {
        self.sorted_seconds.iter().map(|&time| f64::from(time)).sum::<f64>()
            / self.sorted_seconds.len() as f64
    }

    /// The number of calls that makes a profile take about a quarter as long as the measurement.
    fn profile_repeat_count(&self) -> u32 {
        self.sorted_seconds.len().div_ceil(4) as u32
    }

    fn add_to_report(&self, report: &mut Report, setup_time: Duration, instruction_set: &str) {
        report.add_line("instructions", instruction_set);
        report.add_field("instruction_set", instruction_set);
        let ready_seconds = (setup_time + self.first_call).as_secs_f64();
        report.add_line(
            "ready in",
            format!("{}, to the end of the first call", format_si(ready_seconds, "s")),
        );
        report.add_field("ready_seconds", ready_seconds);
        report.add_line("calls", self.sorted_seconds.len().to_string());
        report.add_field("calls", self.sorted_seconds.len());
        for (label, fraction) in [("median", 0.5), ("p99", 0.99), ("worst", 1.0)] {
            report.add_line(label, format_si(self.quantile(fraction), "s"));
            report.add_field(&format!("{label}_seconds"), self.quantile(fraction));
        }
        timeline::add_histogram(report, &self.sorted_seconds);
    }
}

fn describe_steps(report: &mut Report, steps: &[StepTime]) {
    let total_seconds: f64 = steps.iter().map(|step| step.time.as_secs_f64()).sum();
    let to_row = |step: &StepTime| {
        let seconds = step.time.as_secs_f64();
        let has_throughput = step.flops > 0 && seconds > 0.0;
        [
            format_si(seconds, "s"),
            format!("{:.1}%", 100.0 * seconds / total_seconds.max(f64::MIN_POSITIVE)),
            if has_throughput {
                format_number(step.flops as f64 / seconds / 1e9)
            } else {
                String::new()
            },
            format!("{}{}", step.kernel, if step.reference { " (no kernel)" } else { "" }),
            step.node.clone(),
        ]
    };
    report.add_table(["time", "share", "GFLOP/s", "step", "node"], steps.iter().map(to_row));
    let to_json = |step: &StepTime| {
        json!({
            "kernel": step.kernel, "node": step.node, "flops": step.flops,
            "reference": step.reference, "seconds": step.time.as_secs_f64(),
        })
    };
    report.add_field("steps", steps.iter().map(to_json).collect::<Value>());
}
