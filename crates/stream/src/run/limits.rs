//! Limits on a stream's length and chunk size, and the capacity of its growing state.

use super::Plan;
use crate::kv_cache::MAX_INITIAL_CAPACITY;
use crate::schedule::clock::DISTANT_TICK;
use crate::schedule::{Progress, Schedule};
use crate::{Error, KvCacheLayout};

/// The capacity tick of a stream whose state has its final size.
const UNLIMITED: i64 = i64::MAX;

/// Limits that the caller sets, in frames of the first streamed input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limits {
    /// The longest push that must not allocate.
    pub max_chunk: Option<usize>,
    /// The longest stream, if it has a KV cache.
    pub capacity: Option<usize>,
}

impl<P> Plan<P> {
    /// Converts `frame_count` frames of the first input to ticks, rounding up.
    pub(super) fn count_ticks(&self, frame_count: usize) -> i64 {
        frame_count.div_ceil(self.analysis.clock.hops[0] as usize).min(DISTANT_TICK as usize) as i64
    }

    /// The caller's capacity, if a KV cache makes it a limit.
    fn capacity_limit(&self, limits: Limits) -> Option<i64> {
        limits
            .capacity
            .filter(|_| self.has_kv_cache)
            .map(|capacity| capacity.min(DISTANT_TICK as usize) as i64)
    }

    /// The most frames of the first input that a stream may take.
    pub(super) fn max_frame_count(&self, limits: Limits) -> i64 {
        let hop = self.analysis.clock.hops[0];
        let model_limit =
            self.schedule.limit.as_ref().map(|limit| (limit.max_tick + 1).saturating_mul(hop) - 1);
        model_limit.into_iter().chain(self.capacity_limit(limits)).min().unwrap_or(i64::MAX)
    }

    /// Returns the error for a push that would exceed [`max_frame_count`](Self::max_frame_count).
    pub(super) fn create_length_error(&self, limits: Limits) -> Error {
        let frame_count = self.max_frame_count(limits);
        let cause = match &self.schedule.limit {
            Some(limit) if self.capacity_limit(limits) != Some(frame_count) => {
                limit.origin.to_string()
            }
            _ => "the capacity of its KV cache".into(),
        };
        Error::Input(format!(
            "{cause} limits the stream to {frame_count} frames: call reset to start a new one"
        ))
    }

    /// Returns the progress at which the KV caches and growing windows for `capacity_tick` are full.
    pub(super) fn compute_capacity_progress(&self, capacity_tick: i64) -> Progress {
        Progress::at_tick(&self.analysis, capacity_tick.min(DISTANT_TICK))
    }

    /// Rounds `tick` up to a step boundary after the steady tick. Returns `UNLIMITED` if no state
    /// grows beyond that boundary.
    fn round_capacity_tick(&self, tick: i64) -> i64 {
        let Schedule { steady_tick, period, .. } = self.schedule;
        let boundary = steady_tick + ((tick - steady_tick).max(1) + period - 1) / period * period;
        let has_unfilled_window = || {
            let progress = self.compute_capacity_progress(boundary);
            (0..self.analysis.node_infos.len())
                .any(|node_index| progress.count_unfilled_frames(&self.analysis, node_index) > 0)
        };
        if self.has_kv_cache || has_unfilled_window() { boundary } else { UNLIMITED }
    }

    pub(super) fn choose_initial_capacity_tick(&self, limits: Limits) -> i64 {
        // A prepared stream must not allocate later, so its windows start at their full size.
        if !self.has_kv_cache && (!self.has_growing_window || limits.max_chunk.is_some()) {
            return UNLIMITED;
        }
        let period_count = match self.has_kv_cache {
            true => KvCacheLayout::choose_initial_capacity(&self.analysis.graph),
            false => MAX_INITIAL_CAPACITY,
        };
        let default_tick = period_count as i64 * self.schedule.period;
        self.round_capacity_tick(
            limits.capacity.map_or(default_tick, |capacity| self.count_ticks(capacity)),
        )
    }

    /// Doubles `capacity_tick` until it reaches `min_tick`, so that streams share a few capacities.
    pub(super) fn grow_capacity_tick(&self, mut capacity_tick: i64, min_tick: i64) -> i64 {
        while capacity_tick < min_tick {
            capacity_tick = self.round_capacity_tick(2 * capacity_tick);
        }
        capacity_tick
    }

    /// The period count of the longest step of a stream with `max_chunk`.
    pub(super) fn max_prepared_periods(&self, limits: Limits) -> i64 {
        (self.count_ticks(limits.max_chunk.unwrap_or(1)) / self.schedule.period)
            .clamp(1, self.max_step_periods)
    }
}
