//! The `pulsenn` CLI as a library function, which the binary and the Python package both call.

#![forbid(unsafe_code)]

/// Returns early with a formatted usage error, for which the exit status is 2.
macro_rules! usage_error {
    ($($message:tt)*) => {
        return Err(pulsenn::Error::Input(format!($($message)*)).into())
    };
}

mod command;
mod directory;
mod file;
mod hub;
mod inputs;
mod options;
mod outputs;
mod report;
mod session;
mod signal;
mod stream_config;
mod synthetic_inputs;
mod waveform;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};

use command::{bench, check, compress, inspect, run, stream};

/// Runs an ONNX model whole or as a stream, with the same result.
#[derive(Parser)]
#[command(name = "pulsenn", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run on the whole input at once
    Run(run::Args),
    /// Run chunk by chunk, in constant memory
    Stream(stream::Args),
    /// Show the ports, operators and cost, whether the model streams, its latency and its state
    Inspect(inspect::Args),
    /// Compare fast against reference and streamed against whole, and find the first node to differ
    Check(check::Args),
    /// Measure the median, p99 and worst time of a call
    Bench(bench::Args),
    /// Write a copy with lower-precision weights, and report the size saved and the output error
    Compress(compress::Args),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pulsenn", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Runs the command line `arguments`, and returns the exit status. Call it once per process: it
/// installs signal handlers, and exits on `--help` and on arguments that it cannot parse.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = Cli::parse_from(arguments).command;
    let result = signal::install_handler().and_then(|()| match command {
        Command::Completions { shell } => print_completions(shell),
        Command::Run(args) => run::run_command(&args),
        Command::Stream(args) => stream::run_command(&args),
        Command::Inspect(args) => inspect::run_command(&args),
        Command::Check(args) => check::run_command(&args),
        Command::Bench(args) => bench::run_command(&args),
        Command::Compress(args) => compress::run_command(&args),
    });
    let Err(error) = result else {
        return signal::get_exit_status().unwrap_or(0);
    };
    let is_broken_pipe =
        error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe);
    if !is_broken_pipe {
        let message = format!("{error:#}");
        let lines: Vec<_> = message.split('\n').map(report::escape_controls).collect();
        // If standard error is closed, the exit status still reports the failure.
        let _ = writeln!(io::stderr(), "error: {}", lines.join("\n  "));
    }
    match error.downcast_ref() {
        Some(pulsenn::Error::Input(_)) => 2,
        _ => 1,
    }
}
