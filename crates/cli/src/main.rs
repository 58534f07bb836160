//! The `pulsenn` CLI.

fn main() -> std::process::ExitCode {
    pulsenn_cli::main(std::env::args_os()).into()
}
