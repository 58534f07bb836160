//! Each output's rate and latency, and the nodes that contribute to the latency.

use pulsenn_graph::Value;

use super::clock::scale_floor;
use super::{Progress, Schedule};
use crate::analysis::{Dependency, StreamAnalysis};

/// When an output's frames are produced. Input frames are those of the first streamed input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timing {
    /// The time axis.
    pub axis: usize,
    /// The most input frames that an output frame waits for, beyond those that it spans.
    pub latency: i64,
    /// Output frames per input frame, as a reduced numerator and denominator.
    pub rate: (usize, usize),
    /// The name of each node that contributes to the latency, and its contribution.
    pub delays: Vec<(String, i64)>,
}

/// Returns the timing of each output, or `None` for an output without a time axis.
pub(crate) fn compute_timings(
    analysis: &StreamAnalysis,
    schedule: &Schedule,
) -> Vec<Option<Timing>> {
    let (tick, hop) = (schedule.steady_tick, analysis.clock.hops[0]);
    let progress = Progress::at_tick(analysis, tick);
    let frame_rate = |value: Value| analysis.time_axes(value)[0].len.rate;
    // The input frames received beyond the end of the first `frame_count` frames of `value`.
    let compute_lag = |value: Value, frame_count: i64| {
        tick * hop + scale_floor(-frame_count * hop, frame_rate(value).recip())
    };
    let current_lag = |value: Value| compute_lag(value, progress.produced(value));
    let compute_timing = |output: Value| {
        let time = analysis.time_axes(output).first()?;
        let latency = compute_lag(output, progress.produced(output) + 1) + schedule.period * hop;

        let path = find_critical_path(analysis, &progress, output);
        let slowest_value = *path.iter().rev().min_by_key(|&&value| frame_rate(value))?;
        let (mut lag_changes, mut previous_lag) = (Vec::new(), 0);
        for &value in path.iter().rev() {
            let name =
                analysis.graph.producer(value).map_or("hop buffering", |node| &node.origin.name);
            let buffering = if value == slowest_value { latency - current_lag(output) } else { 0 };
            lag_changes.push((name, current_lag(value) - previous_lag + buffering));
            previous_lag = current_lag(value);
        }
        let rate = time.len.rate / hop;
        let rate = (*rate.numer() as usize, *rate.denom() as usize);
        Some(Timing { axis: time.axis, latency, rate, delays: compute_net_delays(lag_changes) })
    };
    analysis.graph.outputs().iter().map(|port| compute_timing(port.value)).collect()
}

/// Returns the positive delays that remain after each negative change in `lag_changes`, as from
/// left padding, is subtracted from the later delays, and any remainder from the earlier ones.
fn compute_net_delays(lag_changes: Vec<(&str, i64)>) -> Vec<(String, i64)> {
    let (mut delays, mut lead) = (Vec::<(String, i64)>::new(), 0);
    for (name, change) in lag_changes {
        let delay = (change - lead).max(0);
        lead += delay - change;
        match delays.iter_mut().find(|(other, _)| other == name) {
            Some((_, total)) => *total += delay,
            None if delay > 0 => delays.push((name.into(), delay)),
            None => {}
        }
    }
    for (_, delay) in delays.iter_mut().rev() {
        let canceled = lead.min(*delay);
        (*delay, lead) = (*delay - canceled, lead - canceled);
    }
    delays.retain(|&(_, delay)| delay > 0);
    delays
}

/// Returns the values from `output` back to an input, each the operand that limits the one before.
fn find_critical_path(analysis: &StreamAnalysis, progress: &Progress, output: Value) -> Vec<Value> {
    let find_limiting_operand = |&value: &Value| {
        let operands =
            analysis.producer_info(value)?.dependencies.iter().filter_map(|dependency| {
                let &Dependency::Frames(operand, field) = dependency else { return None };
                Some((
                    field.last.count_frames_below(progress.produced(operand)),
                    analysis.is_lazy(operand),
                    operand,
                ))
            });
        operands.min().map(|(.., operand)| operand)
    };
    std::iter::successors(Some(output), find_limiting_operand).collect()
}
