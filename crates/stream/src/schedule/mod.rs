//! The ticks at which steps end, and the tick from which all steps are the same.

pub(crate) mod clock;
mod progress;
pub(crate) mod timing;

use clock::{DISTANT_TICK, MAX_PERIOD, TickLimit, ValidTicks, find_first, scale_floor};
use num_integer::lcm;
pub(crate) use progress::Progress;
use pulsenn_graph::Value;

use crate::analysis::{Dependency, Rate, StreamAnalysis};
use crate::error::Reason;
use crate::{Error, Result};

/// The most ticks that a stream may take to reach steady state.
const MAX_WARM_UP: i64 = 1 << 28;
/// The most repetitions that are compared to verify a candidate period.
const MAX_COMPARED_PERIODS: i64 = 256;

/// Steps end at `first_tick` and at every `period` ticks after it. These are the step boundaries.
pub(crate) struct Schedule {
    pub period: i64,
    pub first_tick: i64,
    /// The step boundary from which every period does the same work.
    pub steady_tick: i64,
    pub limit: Option<TickLimit>,
}

impl Schedule {
    pub fn new(analysis: &mut StreamAnalysis) -> Result<Self> {
        let guards = analysis.graph.guards().iter().chain(&analysis.length_limits);
        let ValidTicks { min_tick, limit } = analysis.clock.find_valid_ticks(guards)?;
        let analysis = &*analysis;
        let (min_period, max_period) = find_period_bounds(analysis)?;
        let distant_tick = DISTANT_TICK / max_period * max_period;
        let progress = |tick: i64| Progress::at_tick(analysis, tick);

        // A length's periodic remainder often has no effect, and then a shorter period suffices.
        let min_multiple =
            (max_period / min_period + MAX_COMPARED_PERIODS - 1) / MAX_COMPARED_PERIODS;
        let is_periodic = |&(period, phase): &(i64, i64)| {
            let (start, base) = (distant_tick + phase, progress(distant_tick + phase));
            (1..max_period / period).all(|count| {
                is_time_shift(analysis, &base, &progress(start + count * period), count * period)
            })
        };
        let with_phase = |period| (period, choose_phase(analysis, distant_tick, period));
        let (period, phase) = (min_multiple..)
            .map(|multiple| multiple * min_period)
            .take_while(|&period| period < max_period)
            .filter(|period| max_period % period == 0)
            .map(with_phase)
            .find(is_periodic)
            .unwrap_or_else(|| with_phase(max_period));

        let boundary = |index: i64| phase + index * period;
        let steady_state = progress(distant_tick + phase);
        let is_steady = |index: i64| {
            boundary(index) > MAX_WARM_UP
                || is_time_shift(
                    analysis,
                    &progress(boundary(index)),
                    &steady_state,
                    distant_tick - index * period,
                )
        };
        let steady_tick =
            find_first(is_steady).map(boundary).filter(|&tick| tick.max(min_tick) <= MAX_WARM_UP);
        let steady_tick = steady_tick.ok_or_else(|| {
            Error::Refused(format!(
                "the stream does not reach steady state within {MAX_WARM_UP} frames"
            ))
        })?;
        let has_output = |tick: i64| {
            let progress = progress(tick);
            list_streamed_outputs(analysis).any(|value| progress.produced(value) > 0)
        };
        // Until a step has consumed input, a stream can still finish as a whole run.
        let first_tick = if steady_tick == 0 && min_tick <= period && !has_output(0) {
            0
        } else {
            let needs_step =
                |tick: i64| tick >= min_tick.max(1) && (tick >= steady_tick || has_output(tick));
            boundary(find_first(|index| needs_step(boundary(index))).unwrap_or(0))
        };
        Ok(Self { period, first_tick, steady_tick: steady_tick.max(first_tick), limit })
    }

    /// Returns the last step boundary at or before `tick`.
    pub fn find_last_boundary(&self, tick: i64) -> Option<i64> {
        (tick >= self.first_tick).then(|| tick - (tick - self.first_tick) % self.period)
    }
}

/// Returns the graph's outputs that have a time axis.
fn list_streamed_outputs(analysis: &StreamAnalysis) -> impl Iterator<Item = Value> + '_ {
    let outputs = analysis.graph.outputs().iter().map(|port| port.value);
    outputs.filter(|&value| !analysis.time_axes(value).is_empty())
}

/// Whether `later` is `earlier` advanced by `tick_count` ticks at each node's own rate.
fn is_time_shift(
    analysis: &StreamAnalysis,
    earlier: &Progress,
    later: &Progress,
    tick_count: i64,
) -> bool {
    let nodes_match = analysis.node_infos.iter().enumerate().all(|(node_index, info)| {
        let shift = if let Rate::PerFrame(len) = &info.rate {
            scale_floor(tick_count, len.rate)
        } else {
            0
        };
        earlier.processed[node_index].map(|count| count + shift) == later.processed[node_index]
    });
    nodes_match
        && analysis
            .graph
            .values()
            .all(|value| earlier.history(value).len() == later.history(value).len())
}

/// Returns the fewest ticks in which every node advances by an integer number of frames, and the
/// number of ticks after which all lengths repeat their pattern.
fn find_period_bounds(analysis: &StreamAnalysis) -> Result<(i64, i64)> {
    let (mut min_period, mut max_period) = (1, 1);
    for (node, info) in analysis.graph.nodes().iter().zip(&analysis.node_infos) {
        let time_axes = node.outputs.iter().flat_map(|&value| analysis.time_axes(value));
        let (mut lengths, mut block_size): (Vec<_>, _) =
            (time_axes.map(|time| &time.len).collect(), 1);
        for dependency in &info.dependencies {
            match dependency {
                Dependency::Frames(_, field) => {
                    block_size =
                        lcm(block_size, lcm(field.first.block_size, field.last.block_size));
                }
                Dependency::Length(len, bound) => {
                    block_size = lcm(block_size, bound.block_size);
                    lengths.push(len);
                }
                _ => {}
            }
        }
        if let Rate::PerFrame(len) = &info.rate {
            min_period = lcm(min_period, *(len.rate / block_size).denom());
            lengths.push(len);
        }
        for len in lengths {
            min_period = lcm(min_period.min(MAX_PERIOD + 1), *len.rate.denom());
            max_period = lcm(lcm(max_period, len.period), min_period);
            if max_period > MAX_PERIOD {
                return Err(Reason::IrregularRate.into_error(&node.origin, None));
            }
        }
    }
    Ok((min_period, max_period))
}

/// Returns the offset within `period` at which the most output becomes available, so that a step
/// boundary there minimizes the latency. `start_tick` is a steady-state multiple of `period`.
fn choose_phase(analysis: &StreamAnalysis, start_tick: i64, period: i64) -> i64 {
    /// The output since `start_tick`, in ticks of input, after `offset` more ticks.
    #[derive(Clone, Copy)]
    struct Sample {
        offset: i64,
        output: f64,
    }

    if period == 1 {
        return 0;
    }
    let start = Progress::at_tick(analysis, start_tick);
    let take_sample = |offset: i64| {
        let progress = Progress::at_tick(analysis, start_tick + offset);
        let measure_output = |value: Value| {
            let rate = analysis.time_axes(value)[0].len.rate;
            (progress.produced(value) - start.produced(value)) as f64 * *rate.denom() as f64
                / *rate.numer() as f64
        };
        Sample { offset, output: list_streamed_outputs(analysis).map(measure_output).sum() }
    };
    // Bisects each interval that could contain a larger jump, the later half first.
    let (mut max_jump, mut phase) = (0.0, 0);
    let mut intervals = vec![[Sample { offset: 0, output: 0.0 }, take_sample(period)]];
    while let Some([left, right]) = intervals.pop() {
        if right.output - left.output <= max_jump + 1e-6 {
            continue;
        }
        if right.offset - left.offset == 1 {
            (max_jump, phase) = (right.output - left.output, right.offset % period);
        } else {
            let middle = take_sample((left.offset + right.offset) / 2);
            intervals.extend([[left, middle], [middle, right]]);
        }
    }
    phase
}
