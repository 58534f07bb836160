//! `pulsenn run`.

use std::time::Instant;

use anyhow::Result;
use pulsenn::Port;

use crate::directory;
use crate::options::Options;
use crate::outputs::{Concatenation, OutputOptions, OutputWriter};
use crate::report::{Report, format_si};
use crate::session::Session;
use crate::synthetic_inputs::to_views;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    outputs: OutputOptions,
}

pub fn run_command(args: &Args) -> Result<()> {
    directory::run_for_each_file(&mut Session::new(&args.options)?, &args.outputs, run_once)
}

fn run_once(
    session: &mut Session<'_>,
    inputs: &[String],
    outputs: &OutputOptions,
) -> Result<Report> {
    let inputs = session.read_tensors(inputs)?;
    let inputs = Port::arrange(session.model.inputs(), inputs)?;
    let names: Vec<_> = session.model.outputs().iter().map(|port| port.name.as_str()).collect();
    let mut outputs = OutputWriter::new(outputs, session, &names)?;

    let start = Instant::now();
    let results = session.model.run(&to_views(&inputs))?;
    let elapsed_seconds = start.elapsed().as_secs_f64();
    for (index, result) in results.iter().enumerate() {
        outputs.append_chunk(index, result.view(), Concatenation::Single)?;
    }

    let mut report = Report::default();
    outputs.commit_files(&mut report)?;
    report.add_line("time", format!("{}, with planning", format_si(elapsed_seconds, "s")));
    report.add_field("seconds", elapsed_seconds);
    Ok(report)
}
