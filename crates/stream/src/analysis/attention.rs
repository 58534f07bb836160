//! The rule for attention over time: a sum over keys whose weights are zero outside a window.
//!
//! Values with two time axes are lazy. A step computes them for its own queries and their window of
//! keys, with the model's own mask at the true positions, so any window that contains the unmasked
//! keys is correct.

use pulsenn_graph::op::Reduction;
use pulsenn_graph::{Dim, Guard, Node, Op, Relation, Value};
use rustc_hash::FxHashSet;

use super::framewise::AxisTarget;
use super::interval::Interval;
use super::mask_bias::{MASK_THRESHOLD, STRONG_MASK_THRESHOLD};
use super::positions::MAX_DISTANCE;
use super::range_analysis::{PhaseField, Positions, RangeAnalysis, route_positions};
use super::{AffineBound, Dependency, History, ReceptiveField, RuleFailure, RuleMatch, RuleResult};
use super::{SoftmaxCheck, StreamAnalysis, StreamRule, TimeAxis};
use crate::error::Reason;
use crate::kv_cache::MAX_INITIAL_CAPACITY;
use crate::schedule::clock::{DISTANT_TICK, MAX_PERIOD, find_first, scale_floor};

/// The time indices in the routes of an attention sum.
const QUERY: usize = 0;
pub(crate) const KEY: usize = 1;
/// A window that reaches further than this many frames is not allocated before it is filled.
const LONG_WINDOW: i64 = MAX_INITIAL_CAPACITY as i64;

/// The frame that a time axis holds: the sum's [`QUERY`] or [`KEY`] frame, plus `offset`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct AxisRole {
    role: usize,
    offset: i64,
}

/// A value that an attention sum is computed from, with the role of each of its time axes.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Ancestor {
    value: Value,
    axes: Vec<AxisRole>,
}

/// A softmax over keys that an attention sum is computed from.
struct Softmax {
    node_index: usize,
    /// Its operand.
    scores: Ancestor,
}

/// An attention sum, with the lazy values between it and the values that have a history.
struct AttentionPattern<'a> {
    sum: &'a Node,
    routes: Vec<Vec<usize>>,
    query_time: TimeAxis,
    key_time: TimeAxis,
    /// The nearest ancestors with at most one time axis.
    leaves: Vec<Ancestor>,
    softmaxes: Vec<Softmax>,
}

/// Bounds on the bias of one softmax, over all queries.
#[derive(Clone, Copy)]
struct BiasBounds {
    max_outside_window: f64,
    min_at_own_key: f64,
}

impl Softmax {
    /// Maps the `positions` of the sum's query and key to those of the scores.
    fn map_positions(&self, positions: Positions) -> Positions {
        [0, 1].map(|index| {
            let AxisRole { role, offset } = self.scores.axes[index];
            positions[role].map_affine(1, offset)
        })
    }

    fn is_masked(&self, ranges: &mut RangeAnalysis<'_>, positions: Positions) -> bool {
        ranges.is_masked(self.scores.value, self.map_positions(positions))
    }

    fn compute_max_bias(&self, ranges: &mut RangeAnalysis<'_>, positions: Positions) -> f64 {
        ranges.compute_max_bias(self.scores.value, self.map_positions(positions))
    }
}

impl AttentionPattern<'_> {
    /// Whether the keys at `positions` contribute to no softmax and to no term of the sum.
    fn is_masked(&self, ranges: &mut RangeAnalysis<'_>, positions: Positions) -> bool {
        let has_zero_factor = self.sum.inputs.iter().zip(&self.routes).any(|(&value, route)| {
            ranges.compute_interval(value, route_positions(route, positions)).is_nonzero()
                == Some(false)
        });
        has_zero_factor && self.softmaxes.iter().all(|softmax| softmax.is_masked(ranges, positions))
    }

    /// Blames the first softmax, if there is one.
    fn refuse(&self, reason: Reason) -> RuleFailure {
        RuleFailure::Refused {
            reason,
            blamed_node: self.softmaxes.first().map(|softmax| softmax.node_index),
        }
    }
}

impl StreamAnalysis {
    /// For a softmax over one of two time axes. Its mask is analyzed with the sum that uses it.
    pub(super) fn match_softmax(&mut self, node: &Node, key_time_index: usize) -> RuleResult {
        let targets = self.map_time_axes(node, |_, axis| Some(axis))?;
        if targets[0][key_time_index].outer_len > 1 {
            return Err(Reason::FoldedTimeAxis.into());
        }
        self.match_with_targets(node, StreamRule::Softmax { key_time_index }, &targets, &[])
    }

    /// For a matmul or a reduction that removes one time axis and keeps another.
    pub(super) fn match_attention(&mut self, node: &Node) -> RuleResult {
        let pattern = self.find_attention_pattern(node)?;
        let (window, checks) = self.find_window(&pattern)?;
        for softmax in &pattern.softmaxes {
            let limit = self.find_length_limit(softmax, window, &pattern.key_time);
            self.length_limits.extend(limit);
        }
        let checks_scores = checks.iter().any(|check| check.max_score.is_some());
        let mut dependencies = vec![Dependency::Length(pattern.key_time.len, window.last)];
        for Ancestor { value, axes } in pattern.leaves {
            let AxisRole { role, offset } =
                axes.first().copied().unwrap_or(AxisRole { role: QUERY, offset: 0 });
            let field =
                if role == KEY { window } else { ReceptiveField::identity() }.shifted(offset);
            dependencies.extend(self.list_dependencies(value, field)?);
            if role == KEY && checks_scores {
                dependencies.extend(self.list_dependencies(value, field.last_frame_only())?);
            }
        }
        let mut matched =
            RuleMatch::per_frame(StreamRule::Attention(window), dependencies, pattern.query_time);
        (matched.info.routes, matched.info.softmax_checks) = (pattern.routes, checks);
        Ok(matched)
    }

    fn find_attention_pattern<'a>(&mut self, sum: &'a Node) -> RuleResult<AttentionPattern<'a>> {
        let (mut query_targets, mut key_axes, mut routes) = (Vec::new(), Vec::new(), Vec::new());
        for (operand, &value) in sum.inputs.iter().enumerate() {
            let assign_role = |time: &TimeAxis| match self.map_operand_axis(sum, operand, time.axis)
            {
                Some(axis) => {
                    query_targets.push(AxisTarget { axis, outer_len: time.outer_len });
                    QUERY
                }
                None => {
                    key_axes.push(time.clone());
                    KEY
                }
            };
            routes.push(self.time_axes(value).iter().map(assign_role).collect::<Vec<_>>());
        }
        query_targets.dedup();
        let is_sum = matches!(sum.op, Op::MatMul | Op::Reduce { reduction: Reduction::Sum, .. });
        let all_have_keys =
            key_axes.len() == sum.inputs.len() && key_axes.iter().all(|time| time.outer_len == 1);
        let (&[AxisTarget { axis, outer_len }], true) =
            (&query_targets[..], is_sum && all_have_keys)
        else {
            return Err(Reason::TwoTimeAxes.into());
        };
        let query_time = self.create_time_axis(sum.outputs[0], axis, outer_len)?;

        let list_operands = |node: &Node, routes: &[Vec<usize>], axes: &[AxisRole]| -> Vec<_> {
            let route_axes =
                |route: &Vec<usize>| route.iter().map(|&time_index| axes[time_index]).collect();
            node.inputs
                .iter()
                .zip(routes)
                .map(|(&value, route)| Ancestor { value, axes: route_axes(route) })
                .collect()
        };
        let (mut leaves, mut softmaxes, mut visited) =
            (Vec::new(), Vec::new(), FxHashSet::default());
        let mut worklist =
            list_operands(sum, &routes, &[QUERY, KEY].map(|role| AxisRole { role, offset: 0 }));
        while let Some(ancestor) = worklist.pop() {
            if !visited.insert(ancestor.clone()) {
                continue;
            }
            let Some(node_index) =
                self.producer_index(ancestor.value).filter(|_| ancestor.axes.len() > 1)
            else {
                leaves.push(ancestor);
                continue;
            };
            let (node, info, mut axes) =
                (&self.graph.nodes()[node_index], &self.node_infos[node_index], ancestor.axes);
            match info.rule {
                StreamRule::Slice { time_index, start, .. } => axes[time_index].offset += start,
                StreamRule::Softmax { key_time_index } => {
                    if axes[key_time_index] != (AxisRole { role: KEY, offset: 0 }) {
                        let reason = Reason::GlobalReceptiveField;
                        return Err(RuleFailure::Refused { reason, blamed_node: Some(node_index) });
                    }
                    let scores = Ancestor { value: node.inputs[0], axes: axes.clone() };
                    softmaxes.push(Softmax { node_index, scores });
                }
                _ => {}
            }
            worklist.extend(list_operands(node, &info.routes, &axes));
        }
        Ok(AttentionPattern {
            sum,
            routes,
            query_time,
            key_time: key_axes.swap_remove(0),
            leaves,
            softmaxes,
        })
    }

    /// Returns the window outside which all keys are masked, and the run-time checks for it.
    fn find_window(
        &self,
        pattern: &AttentionPattern<'_>,
    ) -> RuleResult<(ReceptiveField, Vec<SoftmaxCheck>)> {
        let (query_len, key_len) = (&pattern.query_time.len, &pattern.key_time.len);
        let keys_per_query = key_len.rate / query_len.rate;
        // Keys that are concatenated before the stream shift each query's own key.
        let prefix_len = key_len.evaluate(DISTANT_TICK)
            - scale_floor(query_len.evaluate(DISTANT_TICK), keys_per_query);

        let (mut is_unbounded_left, mut bias_bounds) = (false, Vec::new());
        let mut bias_ranges = RangeAnalysis::without_scores(self);
        let find_phase_field = |ranges: &mut RangeAnalysis<'_>, period: i64, phase: i64| {
            if phase == 0 {
                let bounds = BiasBounds {
                    max_outside_window: f64::NEG_INFINITY,
                    min_at_own_key: f64::INFINITY,
                };
                (is_unbounded_left, bias_bounds) = (false, vec![bounds; pattern.softmaxes.len()]);
            }
            let (stride, own_key) =
                (scale_floor(period, keys_per_query), scale_floor(phase, keys_per_query));
            let pair_with = |keys: [f64; 2]| {
                [Interval::index(period, [phase as f64; 2]), Interval::index(stride, keys)]
            };
            let keys_ahead =
                |distance: i64| pair_with([(own_key + distance) as f64, f64::INFINITY]);
            let keys_behind =
                |distance: i64| pair_with([f64::NEG_INFINITY, (own_key - distance) as f64]);
            let ahead = find_max_distance(ranges, pattern, &keys_ahead)
                .ok_or_else(|| pattern.refuse(Reason::UnmaskedAttention))?;
            let behind = find_max_distance(ranges, pattern, &keys_behind);
            is_unbounded_left |= behind.is_none();

            let own_keys = [own_key, own_key + prefix_len].map(|key| pair_with([key as f64; 2]));
            let outside_window =
                [Some(keys_ahead(ahead + 1)), behind.map(|behind| keys_behind(behind + 1))];
            for (softmax, bounds) in pattern.softmaxes.iter().zip(&mut bias_bounds) {
                if own_keys.iter().all(|&positions| softmax.is_masked(ranges, positions)) {
                    return Err(pattern.refuse(Reason::SelfMasked));
                }
                for positions in outside_window.into_iter().flatten() {
                    bounds.max_outside_window =
                        bounds.max_outside_window.max(softmax.compute_max_bias(ranges, positions));
                }
                let [aligned_bias, shifted_bias] = own_keys.map(|positions| {
                    bias_ranges
                        .compute_interval(softmax.scores.value, softmax.map_positions(positions))
                        .range[0]
                });
                bounds.min_at_own_key = bounds.min_at_own_key.min(aligned_bias.max(shifted_bias));
            }
            Ok(PhaseField { stride, first: own_key - behind.unwrap_or(0), last: own_key + ahead })
        };
        let mut window = RangeAnalysis::new(self)
            .fit_receptive_field(*keys_per_query.denom(), find_phase_field)?;
        if is_unbounded_left {
            window.first = AffineBound::new(*keys_per_query.numer(), 0, *keys_per_query.denom());
            window.history = History::KvCache;
        } else if window.first.evaluate(0) < -LONG_WINDOW {
            window.history = History::Growing;
        }

        let period = num_integer::lcm(query_len.period, key_len.period).min(MAX_PERIOD);
        let last_query_has_own_key = |tick| {
            scale_floor(query_len.evaluate(tick) - 1, keys_per_query) + prefix_len
                < key_len.evaluate(tick)
        };
        let own_keys_exist =
            prefix_len >= 0 && (DISTANT_TICK..DISTANT_TICK + period).all(last_query_has_own_key);
        let checks = pattern.softmaxes.iter().zip(bias_bounds).filter_map(|(softmax, bounds)| {
            let key_time_index = usize::from(softmax.scores.axes[1].role == KEY);
            let check = SoftmaxCheck {
                node_index: softmax.node_index,
                key_time_index,
                query_offset: softmax.scores.axes[1 - key_time_index].offset,
                mask_value: bounds.max_outside_window,
                min_row_bias: None,
                max_score: None,
            };
            self.complete_softmax_check(
                check,
                if own_keys_exist { bounds.min_at_own_key } else { f64::NEG_INFINITY },
            )
        });
        Ok((window, checks.collect()))
    }

    /// Limits the number of keys if a bias that grows with the position, such as ALiBi, would
    /// eventually cancel half of a finite mask value that is added to it.
    fn find_length_limit(
        &self,
        softmax: &Softmax,
        window: ReceptiveField,
        key_time: &TimeAxis,
    ) -> Option<Guard> {
        let (mut ranges, first_masked_key) =
            (RangeAnalysis::new(self), window.last.evaluate(0) + 1);
        let mut compute_max_bias = |key_count: i64| {
            let keys = [first_masked_key, first_masked_key + key_count].map(|key| key as f64);
            softmax
                .compute_max_bias(&mut ranges, [Interval::constant(0.0), Interval::index(0, keys)])
        };
        let bias_limit = (compute_max_bias(0) / 2.0).max(STRONG_MASK_THRESHOLD);
        if compute_max_bias(MAX_DISTANCE) <= bias_limit {
            return None;
        }
        let max_key_count =
            first_masked_key + find_first(|key_count| compute_max_bias(key_count) > bias_limit)?;
        let origin = self.graph.nodes()[softmax.node_index].origin.clone();
        Some(Guard {
            dim: Dim::from(max_key_count) - &key_time.len.dim,
            relation: Relation::NonNegative,
            origin,
        })
    }
}

/// Returns the distance to the farthest unmasked key in one direction, or `None` if that is
/// unbounded. `keys_from` gives the positions of a query and of all keys from a distance on.
///
/// A mask lowers the bias abruptly. A bias such as ALiBi, which crosses the threshold gradually and
/// far from the query, does not define a window.
fn find_max_distance(
    ranges: &mut RangeAnalysis<'_>,
    pattern: &AttentionPattern<'_>,
    keys_from: &dyn Fn(i64) -> Positions,
) -> Option<i64> {
    let mut max_distance = None;
    for threshold in [MASK_THRESHOLD, STRONG_MASK_THRESHOLD] {
        ranges.set_mask_threshold(threshold);
        if !pattern.is_masked(ranges, keys_from(MAX_DISTANCE)) {
            break;
        }
        let first_masked = find_first(|distance| {
            distance >= MAX_DISTANCE || pattern.is_masked(ranges, keys_from(distance))
        });
        let distance = (first_masked.unwrap_or(MAX_DISTANCE) - 1).max(0);
        let is_gradual = distance > LONG_WINDOW && {
            ranges.set_mask_threshold(threshold / 2.0);
            pattern.is_masked(ranges, keys_from(distance))
        };
        if !is_gradual {
            max_distance = Some(distance);
            break;
        }
    }
    ranges.set_mask_threshold(MASK_THRESHOLD);
    max_distance
}
