//! `pulsenn check`.

use anyhow::{Result, ensure};
use pulsenn::check::{self, Comparison};
use serde_json::{Value, json};

use crate::options::{Count, Options, StreamOptions, parse_positive};
use crate::report::Report;
use crate::session::Session;
use crate::stream_config::StreamConfig;
use crate::synthetic_inputs::{InputGenerator, to_views};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// The length of a synthetic input beyond the latency, in hops [default: 64]
    #[arg(long)]
    steps: Option<Count>,
    /// The maximum relative error of an output: the norm of its error divided by its norm
    #[arg(long, default_value_t = 1e-4, value_parser = parse_positive)]
    tolerance: f64,
    #[command(flatten)]
    stream: StreamOptions,
}

pub fn run_command(args: &Args) -> Result<()> {
    let mut session = Session::new(&args.options)?;
    let config = StreamConfig::new(&mut session, &args.stream)?;
    let provided = session.read_tensors(&args.options.inputs)?;
    let model = &session.model;
    let stream = config.try_build_stream(model)?;
    let steps = args.steps.map(|steps| steps.0);
    let generator = InputGenerator::new(&session, &config, provided);
    let inputs = generator.generate_inputs(stream.as_ref().ok(), steps)?;
    let inputs = to_views(&inputs);

    let mut report = Report::default();
    let against_reference = check::against_reference(model, &inputs, args.tolerance);
    let against_reference =
        against_reference.map_err(|error| generator.annotate_error(error.into()))?;
    describe_comparison(&mut report, "fast against reference", "reference", &against_reference);
    let mut passed = against_reference.passed;
    const STREAMED: &str = "streamed against whole";
    match stream {
        Ok(_) => {
            let chunk = args.stream.chunk.map(|chunk| chunk.0);
            let streamed = check::streamed(
                model,
                |model| config.create_builder(model),
                &inputs,
                chunk,
                args.tolerance,
            )?;
            describe_comparison(&mut report, STREAMED, "streamed", &streamed);
            passed &= streamed.passed;
        }
        Err(reason) => {
            report.add_line(STREAMED, format!("not checked: {reason}"));
            report.add_field("streamed", json!({"skipped": reason.to_string()}));
        }
    }
    report.add_field("passed", passed);
    report.print_report(args.options.json, false)?;
    ensure!(passed, "results differ by more than {:e}", args.tolerance);
    Ok(())
}

fn describe_comparison(report: &mut Report, label: &str, key: &str, comparison: &Comparison) {
    let Comparison { passed, errors, first_node } = comparison;
    match first_node {
        _ if *passed => report.add_line(label, "equal"),
        Some(node) => report.add_line(label, format!("different, first at {node}")),
        None => report.add_line(label, "different"),
    }
    for (name, error) in errors {
        report.add_line(label, format!("  {name}: relative error {error:.1e}"));
    }
    let errors: Value = errors.iter().cloned().collect();
    report.add_field(key, json!({"passed": passed, "errors": errors, "first_node": first_node}));
}
