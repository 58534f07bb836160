//! `pulsenn bench --kernels`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pulsenn::Device;
use pulsenn::survey::{self, Trial};
use serde_json::{Value, json};

use crate::report::{Report, format_number, format_si};

pub fn run_command(seconds: f64, device: Device, json: bool) -> Result<()> {
    let time_budget = Duration::try_from_secs_f64(seconds).context("--seconds is too large")?;
    let mut report = Report::default();
    let (instruction_sets, trials) = match device {
        Device::Cpu => (survey::instruction_sets(), survey::run(time_budget)?),
        #[cfg(feature = "gpu")]
        Device::Gpu => {
            let (adapter, trials) = survey::run_on_gpu(time_budget)?;
            report.add_line("adapter", &adapter);
            report.add_field("adapter", adapter);
            (vec![device.name()], trials)
        }
        #[cfg(not(feature = "gpu"))]
        Device::Gpu => {
            anyhow::bail!("this build has no GPU back end: enable the cargo feature \"gpu\"")
        }
    };
    let failure_count = trials.iter().filter(|trial| !trial.passed).count();
    let platform = format!("{} {}", std::env::consts::ARCH, std::env::consts::OS);
    report.add_line("platform", &platform);
    report.add_field("platform", platform);
    report.add_line("instructions", instruction_sets.join(", "));
    report.add_field("instruction_sets", instruction_sets);
    report.add_line("passed", format!("{} of {}", trials.len() - failure_count, trials.len()));
    report.add_field("passed", failure_count == 0);
    let to_row = |trial: &Trial| {
        let seconds = trial.time.as_secs_f64();
        let has_throughput = trial.flops > 0 && seconds > 0.0;
        [
            trial.case.clone(),
            trial.instruction_set.into(),
            format!("{:.0e}{}", trial.error, if trial.passed { "" } else { " FAILED" }),
            format_si(seconds, "s"),
            if has_throughput {
                format_number(trial.flops as f64 / seconds / 1e9)
            } else {
                String::new()
            },
            trial.step.clone(),
        ]
    };
    report.add_table(
        ["case", "instructions", "error", "time", "GFLOP/s", "step"],
        trials.iter().map(to_row),
    );
    let to_json = |trial: &Trial| {
        json!({
            "case": trial.case, "instruction_set": trial.instruction_set, "step": trial.step,
            "passed": trial.passed, "error": trial.error, "flops": trial.flops,
            "seconds": trial.time.as_secs_f64(),
        })
    };
    report.add_field("kernels", trials.iter().map(to_json).collect::<Value>());
    report.print_report(json, false)?;
    let hint = if device == Device::Cpu { "; PULSENN_ISA can avoid them" } else { "" };
    ensure!(failure_count == 0, "{failure_count} cases differ from the reference{hint}");
    Ok(())
}
