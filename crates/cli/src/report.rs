//! The report that a subcommand prints, as text or JSON, and the formatting of its values.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pulsenn::{Stream, StreamOutput};
use serde_json::{Map, Value, json};

/// Whether `c` is a control or bidirectional override character, which a terminal would interpret.
fn is_terminal_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes the terminal control characters in `text`, which may come from an untrusted model file.
pub fn escape_controls(text: &str) -> String {
    text.chars()
        .map(|c| if is_terminal_control(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

/// Pretty-prints `value`, also escaping the control characters above U+001F that JSON allows.
fn format_json(value: &Value) -> String {
    let escape = |c| {
        if c > ' ' && is_terminal_control(c) { format!("\\u{:04x}", c as u32) } else { c.into() }
    };
    format!("{value:#}\n").chars().map(escape).collect()
}

/// Formats `value` with three significant digits, or with all its integer digits.
pub fn format_number(value: f64) -> String {
    let digits = if value.is_normal() { 2 - value.abs().log10().floor() as i32 } else { 0 };
    format!("{value:.*}", digits.clamp(0, 9) as usize)
}

/// Formats `value` with an SI prefix on `unit`, as in `12.5 µs` or `378 kB`.
pub fn format_si(value: f64, unit: &str) -> String {
    const PREFIXES: [&str; 8] = ["n", "µ", "m", "", "k", "M", "G", "T"];
    let exponent = if value.is_normal() { (value.abs().log10() / 3.0).floor() as i32 } else { 0 };
    let exponent = exponent.clamp(-3, if unit == "s" { 0 } else { 4 });
    format!(
        "{} {}{unit}",
        format_number(value / 1000f64.powi(exponent)),
        PREFIXES[(exponent + 3) as usize]
    )
}

/// Formats a frame `count`, with its duration if `frame_rate` is known.
pub fn format_frames(count: i64, frame_rate: Option<f64>) -> String {
    let noun = if count == 1 { "frame" } else { "frames" };
    match frame_rate {
        Some(rate) => format!("{count} {noun} ({} ms)", format_number(count as f64 / rate * 1e3)),
        None => format!("{count} {noun}"),
    }
}

/// Creates a bar for `count` items, or a counter of `unit`. It is drawn only on a terminal.
pub fn create_progress_bar(count: Option<u64>, unit: &str) -> Result<ProgressBar> {
    let (bar, template) = match count {
        Some(count) => (ProgressBar::new(count), "{wide_bar} {percent}% {eta}".into()),
        None => (ProgressBar::no_length(), format!("{{human_pos}} {unit}")),
    };
    let bar = bar.with_style(ProgressStyle::with_template(&template)?);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

/// Results in two parallel forms: labelled lines with tables, and a JSON object.
#[derive(Default)]
pub struct Report {
    lines: Vec<(String, String)>,
    tables: Vec<Table>,
    json: Map<String, Value>,
}

impl Report {
    /// Adds a line of text. Consecutive lines with the same `label` print it once.
    pub fn add_line(&mut self, label: &str, text: impl AsRef<str>) {
        self.lines.push((escape_controls(label), escape_controls(text.as_ref())));
    }

    /// Sets `key` of the JSON object.
    pub fn add_field(&mut self, key: &str, value: impl Into<Value>) {
        self.json.insert(key.into(), value.into());
    }

    pub fn into_json(self) -> Value {
        self.json.into()
    }

    /// Adds a table below the lines.
    pub fn add_table<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) {
        let mut table = Table::new();
        table.load_style(presets::NOTHING).set_header(header);
        table.add_rows(rows.map(|row| row.map(|cell| escape_controls(&cell))));
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        self.tables.push(table);
    }

    /// Adds the maximum latency over the outputs of `stream`.
    pub fn add_latency(&mut self, stream: &Stream, frame_rate: Option<f64>) {
        let latency = stream.outputs().iter().filter_map(|output| output.latency).max();
        if let Some(latency) = latency {
            self.add_line("latency", format_frames(latency, frame_rate));
        }
        self.add_field("latency_frames", latency);
        self.add_field("latency_ms", to_milliseconds(latency, frame_rate));
    }

    /// Adds `elapsed_seconds / signal_seconds`, if the signal's duration is known.
    pub fn add_real_time_factor(&mut self, elapsed_seconds: f64, signal_seconds: Option<f64>) {
        let factor = signal_seconds
            .filter(|&signal_seconds| signal_seconds > 0.0)
            .map(|signal_seconds| elapsed_seconds / signal_seconds);
        if let Some(factor) = factor {
            let speed = format_number(1.0 / factor);
            self.add_line(
                "real-time factor",
                format!("{} ({speed}x real time)", format_number(factor)),
            );
        }
        self.add_field("real_time_factor", factor);
    }

    /// Prints to standard output, or to standard error if `use_stderr`.
    pub fn print_report(self, json: bool, use_stderr: bool) -> Result<()> {
        let text = if json { format_json(&self.json.into()) } else { self.format_text() };
        match use_stderr {
            true => io::stderr().write_all(text.as_bytes())?,
            false => io::stdout().write_all(text.as_bytes())?,
        }
        Ok(())
    }

    fn format_text(&self) -> String {
        let width = self.lines.iter().map(|line| line.0.len()).max().unwrap_or(0);
        let mut text = String::new();
        let mut previous_label = "";
        for (label, line) in &self.lines {
            let visible_label = if label == previous_label { "" } else { label };
            text += &format!("{visible_label:width$}  {line}\n");
            previous_label = label;
        }
        self.tables.iter().for_each(|table| text += &format!("\n{}\n", table.trim_fmt()));
        text
    }
}

fn to_milliseconds(frames: Option<i64>, frame_rate: Option<f64>) -> Option<f64> {
    Some(frames? as f64 * 1e3 / frame_rate?)
}

pub fn stream_output_to_json(output: &StreamOutput, frame_rate: Option<f64>) -> Value {
    let delays = output.delays.iter().map(|(node, frames)| json!({"node": node, "frames": frames}));
    json!({
        "name": output.name,
        "axis": output.axis,
        "pushed": output.pushed,
        "rate": output.rate,
        "latency_frames": output.latency,
        "latency_ms": to_milliseconds(output.latency, frame_rate),
        "delays": delays.collect::<Value>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_three_significant_digits_with_si_prefix() {
        assert_eq!(format_si(12.54e-6, "s"), "12.5 µs");
        assert_eq!(format_si(4000.0, "s"), "4000 s");
        assert_eq!(format_si(378_200.0, "B"), "378 kB");
        assert_eq!(format_si(0.0, "B"), "0 B");
        assert_eq!(format_frames(255, Some(16000.0)), "255 frames (15.9 ms)");
    }
}
