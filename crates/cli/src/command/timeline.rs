//! Visualizations of a benchmark: a histogram of call durations, and a trace of steps.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use pulsenn::{AtomicFile, StepTime};
use serde_json::{Value, json};

use crate::report::{Report, format_si};

const BIN_COUNT: usize = 10;
const MAX_BAR_WIDTH: usize = 40;

/// Adds a histogram with logarithmic bins of `sorted_seconds`, which must not be empty.
pub fn add_histogram(report: &mut Report, sorted_seconds: &[f32]) {
    let (min, max) = (
        f64::from(sorted_seconds[0]).max(1e-9),
        f64::from(sorted_seconds[sorted_seconds.len() - 1]),
    );
    let (mut bins, mut previous_count) = (Vec::new(), 0);
    for bin in 1..=BIN_COUNT {
        let upper_bound = if bin < BIN_COUNT {
            min * (max / min).powf(bin as f64 / BIN_COUNT as f64)
        } else {
            max
        };
        let cumulative_count = sorted_seconds
            .partition_point(|&time| f64::from(time) <= upper_bound)
            .max(previous_count);
        bins.push((
            upper_bound,
            cumulative_count - std::mem::replace(&mut previous_count, cumulative_count),
        ));
    }
    let max_count = bins.iter().map(|bin| bin.1).fold(1, usize::max);
    let to_row = |&(upper_bound, calls): &(f64, usize)| {
        [
            format_si(upper_bound, "s"),
            calls.to_string(),
            "#".repeat((calls * MAX_BAR_WIDTH).div_ceil(max_count)),
        ]
    };
    report.add_table(["up to", "calls", ""], bins.iter().map(to_row));
    let to_json =
        |(upper_bound, calls): &(f64, usize)| json!({"up_to_seconds": upper_bound, "calls": calls});
    report.add_field("histogram", bins.iter().map(to_json).collect::<Value>());
}

/// Writes `steps`, with their mean durations, to `path` in the Chrome trace format.
pub fn write_trace(path: &Path, steps: &[StepTime]) -> Result<()> {
    let mut elapsed_nanoseconds = 0;
    let to_event = |step: &StepTime| {
        let (start, nanoseconds) = (elapsed_nanoseconds, step.time.as_nanos());
        elapsed_nanoseconds += nanoseconds;
        json!({
            "name": step.kernel, "ph": "X", "pid": 1, "tid": 1,
            "ts": start as f64 / 1e3, "dur": nanoseconds as f64 / 1e3,
            "args": {"node": step.node, "flops": step.flops},
        })
    };
    let events: Value = steps.iter().map(to_event).collect();
    let write = || {
        let mut file = AtomicFile::create(path)?;
        let trace = json!({"displayTimeUnit": "ns", "traceEvents": events});
        file.file_mut().write_all(trace.to_string().as_bytes())?;
        file.commit().map(drop)
    };
    write().with_context(|| format!("cannot write {path:?}"))
}
