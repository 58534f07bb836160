//! How many frames of each value have been produced, and must be retained, at a tick.
//!
//! A node produces every frame that its dependencies allow and that exists even if the stream ends
//! at that tick.

use pulsenn_graph::{Bindings, Value};

use super::clock::StreamLength;
use crate::analysis::{Availability, Dependency, History, Rate, Span, StreamAnalysis, StreamRule};

/// The frame counters of a stream at one tick.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Progress {
    /// By value index, the number of frames so far.
    produced: Vec<i64>,
    /// By value index, the first frame that is still needed. Frames before 0 are stored as zeros.
    first_retained: Vec<i64>,
    /// By node index, the number of frames processed, or `None` before the node can start.
    pub processed: Vec<Option<i64>>,
}

impl Progress {
    /// The counters before the first step.
    pub fn initial(analysis: &StreamAnalysis) -> Self {
        let zeros = vec![0; analysis.graph.value_count()];
        Self {
            produced: zeros.clone(),
            first_retained: zeros,
            processed: vec![None; analysis.node_infos.len()],
        }
    }

    /// The counters after `tick` ticks of input, with every window at its full size.
    pub fn at_tick(analysis: &StreamAnalysis, tick: i64) -> Self {
        Self::compute(analysis, tick, None)
    }

    /// Like [`at_tick`](Self::at_tick), with growing windows sized for a stream up to `at_capacity`.
    pub fn within_capacity(analysis: &StreamAnalysis, tick: i64, at_capacity: &Self) -> Self {
        Self::compute(analysis, tick, Some(at_capacity))
    }

    fn compute(analysis: &StreamAnalysis, tick: i64, at_capacity: Option<&Self>) -> Self {
        let mut progress = Self::initial(analysis);
        progress.first_retained.fill(i64::MAX);
        for (input, hop) in analysis.streamed_inputs.iter().zip(&analysis.clock.hops) {
            progress.produced[input.index()] = tick * hop;
        }
        for (node_index, (node, info)) in
            analysis.graph.nodes().iter().zip(&analysis.node_infos).enumerate()
        {
            let mut frame_count = match &info.rate {
                Rate::PerFrame(len) => len.evaluate(tick).max(0),
                Rate::Once => 1,
                Rate::Unscheduled | Rate::AtEnd => 0,
            };
            let mut has_started = true;
            for dependency in &info.dependencies {
                match dependency {
                    Dependency::Frames(value, field) => {
                        frame_count = frame_count
                            .min(field.last.count_frames_below(progress.produced(*value)));
                    }
                    Dependency::Length(len, bound) => {
                        frame_count = frame_count.min(bound.count_frames_below(len.evaluate(tick)));
                    }
                    Dependency::Prefix(value, len) => {
                        has_started &= progress.produced(*value) >= *len
                    }
                    Dependency::Suffix(..) => {}
                }
            }
            frame_count *= i64::from(has_started);
            for dependency in &info.dependencies {
                let (value, first_needed) = match *dependency {
                    Dependency::Frames(value, field) => match (field.history, at_capacity) {
                        (History::KvCache, _) => continue,
                        (History::Growing, Some(at_capacity)) => {
                            let unfilled_count =
                                at_capacity.count_unfilled_frames(analysis, node_index);
                            (value, field.first.evaluate(frame_count) + unfilled_count)
                        }
                        _ => (value, field.first.evaluate(frame_count)),
                    },
                    Dependency::Prefix(value, _) if !has_started => (value, 0),
                    // A concatenated prefix is read with the first output frames, which may be later.
                    Dependency::Prefix(value, _) if frame_count == 0 && !info.rule.has_state() => {
                        (value, 0)
                    }
                    Dependency::Suffix(value, len) => (value, progress.produced(value) - len),
                    _ => continue,
                };
                let first_retained = &mut progress.first_retained[value.index()];
                *first_retained = first_needed.min(*first_retained);
            }
            node.outputs.iter().for_each(|value| progress.produced[value.index()] = frame_count);
            progress.processed[node_index] = has_started.then_some(frame_count);
        }
        // An output without a time axis is returned by the final step.
        for port in analysis.graph.outputs() {
            if *analysis.availability(port.value) == Availability::AfterPrefix {
                progress.first_retained[port.value.index()] = 0;
            }
        }
        for value in analysis.graph.values() {
            let (produced, first_retained) =
                (progress.produced(value), &mut progress.first_retained[value.index()]);
            *first_retained = match analysis.availability(value) {
                Availability::PerFrame(_) if !analysis.is_lazy(value) => {
                    produced.min(*first_retained)
                }
                Availability::AfterPrefix => (*first_retained).clamp(0, produced),
                _ => produced,
            };
        }
        progress
    }

    /// The counters after the final step, for inputs that have `lengths`.
    pub fn at_end(analysis: &StreamAnalysis, lengths: &Bindings) -> Self {
        let mut progress = Self::initial(analysis);
        let bind_length = |len: &StreamLength| len.dim.bind(lengths).known().unwrap_or(0);
        for &input in &analysis.streamed_inputs {
            progress.produced[input.index()] = bind_length(&analysis.time_axes(input)[0].len);
        }
        for (node_index, (node, info)) in
            analysis.graph.nodes().iter().zip(&analysis.node_infos).enumerate()
        {
            let frame_count =
                if let Rate::PerFrame(len) = &info.rate { bind_length(len) } else { 1 };
            node.outputs.iter().for_each(|value| progress.produced[value.index()] = frame_count);
            progress.processed[node_index] = Some(frame_count);
        }
        progress.first_retained.clone_from(&progress.produced);
        progress
    }

    /// The number of frames of `value` so far.
    pub fn produced(&self, value: Value) -> i64 {
        self.produced[value.index()]
    }

    /// The frames of `value` that the state holds, apart from a KV cache.
    pub fn history(&self, value: Value) -> Span {
        let end = self.produced(value);
        Span::new(self.first_retained[value.index()].min(end), end)
    }

    /// Returns how many frames of the growing window of node `node_index` are still before frame 0
    /// at this progress. A stream that goes no further need not store them.
    pub fn count_unfilled_frames(&self, analysis: &StreamAnalysis, node_index: usize) -> i64 {
        match analysis.node_infos[node_index].rule {
            StreamRule::Attention(window) if window.history == History::Growing => {
                (-window.first.evaluate(self.processed[node_index].unwrap_or(0))).max(0)
            }
            _ => 0,
        }
    }
}
