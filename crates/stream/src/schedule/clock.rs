//! The clock: one tick count for all streamed inputs, and how dims grow with it.

use std::sync::Arc;

use num_integer::{Integer, lcm};
use pulsenn_graph::{Bindings, CompactSort, Dim, Guard, Origin, Relation};
use rustc_hash::FxHashMap;

use crate::Result;
use crate::error::Reason;

/// Frames per tick.
pub(crate) type FrameRate = num_rational::Ratio<i64>;

/// A tick by which every length has reached its periodic pattern.
pub(crate) const DISTANT_TICK: i64 = 1 << 36;
/// The longest period of a length, in ticks.
pub(crate) const MAX_PERIOD: i64 = 1 << 16;
/// The most frames per tick, so that frame counts at [`DISTANT_TICK`] fit in an `i64`.
const MAX_RATE: i64 = 1 << 24;
/// The largest numerator or denominator in a ratio of input rates, so that products do not overflow.
const MAX_RATIO_TERM: i64 = 1 << 14;

/// A dim that changes at a constant rate with the tick, apart from a periodic remainder.
#[derive(Debug, PartialEq)]
pub(crate) struct StreamLength {
    /// In terms of the graph's symbols.
    pub dim: Dim,
    /// In terms of the tick.
    tick_dim: Dim,
    pub rate: FrameRate,
    /// The number of ticks after which the remainder repeats.
    pub period: i64,
    /// Whether it never decreases as the tick increases.
    pub is_monotonic: bool,
}

impl StreamLength {
    /// `bindings` must leave at most one symbol in `dim`, which is the tick.
    fn new(dim: &Dim, bindings: &Bindings) -> Option<Self> {
        let tick_dim = dim.without_rounding_errors().bind(bindings);
        let period = Some(tick_dim.period()).filter(|period| (1..=MAX_PERIOD).contains(period))?;
        let start = DISTANT_TICK / period * period;
        let measure_growth = |ticks: i64| {
            i128::from(tick_dim.evaluate(start + ticks)) - i128::from(tick_dim.evaluate(start))
        };
        let growth = measure_growth(period);
        let is_linear = measure_growth(start) * i128::from(period) == growth * i128::from(start);
        if !is_linear || growth.abs() > i128::from(MAX_RATE * period) {
            return None;
        }
        let is_monotonic = (start..=start + period).map(|tick| tick_dim.evaluate(tick)).is_sorted();
        let rate = FrameRate::new(growth as i64, period);
        Some(Self { dim: dim.clone(), tick_dim, rate, period, is_monotonic })
    }

    /// Returns the length if the stream ends at `tick`.
    pub fn evaluate(&self, tick: i64) -> i64 {
        self.tick_dim.evaluate(tick)
    }

    pub fn is_growing(&self) -> bool {
        *self.rate.numer() > 0
    }

    /// The maximum of a length whose rate is zero.
    pub fn upper_bound(&self) -> Option<i64> {
        let lengths = (DISTANT_TICK..DISTANT_TICK + self.period).map(|tick| self.evaluate(tick));
        lengths.max().filter(|_| *self.rate.numer() == 0)
    }
}

/// After `n` ticks, streamed input `i` has supplied `n * hops[i]` frames.
#[derive(Clone)]
pub(crate) struct Clock {
    /// The symbol of each streamed input's length.
    pub symbols: Vec<Arc<str>>,
    pub hops: Vec<i64>,
    /// Each symbol in terms of the tick.
    bindings: Bindings,
    lengths: FxHashMap<Dim, Option<Arc<StreamLength>>>,
}

/// The last tick that a guard allows, and the node that the guard comes from.
pub(crate) struct TickLimit {
    pub max_tick: i64,
    pub origin: Origin,
}

/// The ticks at which a graph's guards allow a result.
pub(crate) struct ValidTicks {
    /// From this tick on, no guard requires a longer stream.
    pub min_tick: i64,
    pub limit: Option<TickLimit>,
}

/// An input's rate, relative to the other inputs that guards tie it to.
#[derive(Clone, Copy)]
struct RelativeRate {
    group: Option<usize>,
    rate: FrameRate,
}

impl Clock {
    /// Finds the hops under which the dims that `guards` relate grow at equal rates.
    pub fn new(symbols: &[Arc<str>], guards: &[Guard]) -> Self {
        let compute_partial_rate = |dim: &Dim, symbol: &Arc<str>| {
            let others = symbols.iter().filter(|other| *other != symbol);
            let mut bindings = Bindings::new();
            bindings.extend(others.map(|other| (other.clone(), Dim::from(MAX_PERIOD))));
            StreamLength::new(dim, &bindings).map(|length| length.rate)
        };
        let find_input = |symbol: &Arc<str>| symbols.iter().position(|other| other == symbol);
        let is_small = |rate: FrameRate| rate.numer().abs().max(*rate.denom()) <= MAX_RATIO_TERM;
        let mut inputs: Vec<_> = symbols
            .iter()
            .map(|symbol| RelativeRate { group: find_input(symbol), rate: FrameRate::ONE })
            .collect();
        let mut guards: Vec<_> = guards.iter().collect();
        guards.compact_sort_by_key(|guard| guard.relation != Relation::Zero);
        for Guard { dim, .. } in guards {
            let Ok(pair) = <[_; 2]>::try_from(Vec::from_iter(dim.symbols())) else { continue };
            let [Some(a), Some(b)] =
                pair.each_ref().map(|symbol| Some(inputs[find_input(symbol)?]))
            else {
                continue;
            };
            let [Some(a_slope), Some(b_slope)] =
                pair.each_ref().map(|symbol| compute_partial_rate(dim, symbol))
            else {
                continue;
            };
            let signs_differ = a_slope.numer().signum() * b_slope.numer().signum() < 0;
            if a.group != b.group
                && signs_differ
                && [a_slope, b_slope, a.rate, b.rate].into_iter().all(is_small)
            {
                let factor = -a_slope * a.rate / (b_slope * b.rate);
                for input in
                    inputs.iter_mut().filter(|input| input.group == b.group && is_small(factor))
                {
                    *input = RelativeRate { group: a.group, rate: input.rate * factor };
                }
            }
        }
        let compute_hop = |input: &RelativeRate| {
            let group = inputs.iter().filter(|other| other.group == input.group);
            (input.rate * group.fold(1, |denominator, other| lcm(denominator, *other.rate.denom())))
                .to_integer()
        };
        let (hops, tick): (Vec<_>, _) =
            (inputs.iter().map(compute_hop).collect(), Dim::symbol("tick"));
        let mut bindings = Bindings::new();
        bindings
            .extend(symbols.iter().zip(&hops).map(|(symbol, &hop)| (symbol.clone(), &tick * hop)));
        Self { symbols: symbols.to_vec(), hops, bindings, lengths: FxHashMap::default() }
    }

    /// Returns how `dim` changes with the tick, or `None` if its rate is not constant.
    pub fn analyze_length(&mut self, dim: &Dim) -> Option<Arc<StreamLength>> {
        let create = || StreamLength::new(dim, &self.bindings).map(Arc::new);
        self.lengths.entry(dim.clone()).or_insert_with(create).clone()
    }

    /// Refuses a guard that fixes the length. A guard that does not bound the length is ignored
    /// here, and is checked at the end of the stream.
    pub fn find_valid_ticks<'a>(
        &mut self,
        guards: impl IntoIterator<Item = &'a Guard>,
    ) -> Result<ValidTicks> {
        let mut valid = ValidTicks { min_tick: 0, limit: None };
        for Guard { dim, relation, origin } in guards {
            let Some(length) = self.analyze_length(dim) else { continue };
            let is_violated = |&tick: &i64| length.evaluate(tick) < 0;
            let find_violation = |start: i64| (start..start + length.period).find(is_violated);
            match (relation, length.rate.numer().signum()) {
                (_, 0) => {}
                (Relation::Zero, _) => return Err(Reason::StaticTimeAxis.into_error(origin, None)),
                (_, 1) if find_violation(valid.min_tick).is_none() => {}
                (_, 1) => {
                    let start = find_first(|tick| !is_violated(&tick)).unwrap_or(DISTANT_TICK);
                    let last_violation = (start..start + length.period).rfind(is_violated);
                    valid.min_tick =
                        valid.min_tick.max(last_violation.map_or(start, |tick| tick + 1));
                }
                _ => {
                    let Some(start) = find_first(|tick| find_violation(tick).is_some()) else {
                        continue;
                    };
                    let max_tick = find_violation(start).unwrap_or(DISTANT_TICK) - 1;
                    if valid.limit.as_ref().is_none_or(|limit| max_tick < limit.max_tick) {
                        valid.limit = Some(TickLimit { max_tick, origin: origin.clone() });
                    }
                }
            }
        }
        Ok(valid)
    }
}

/// Returns the first number in `0..=DISTANT_TICK` that satisfies the monotonic `predicate`, by
/// exponential search.
pub(crate) fn find_first(mut predicate: impl FnMut(i64) -> bool) -> Option<i64> {
    let (mut low, mut high) = (-1, 0);
    while !predicate(high) {
        if high >= DISTANT_TICK {
            return None;
        }
        (low, high) = (high, (2 * high).max(1));
    }
    while high - low > 1 {
        let middle = (low + high) / 2;
        *if predicate(middle) { &mut high } else { &mut low } = middle;
    }
    Some(high)
}

/// Returns `floor(count * rate)`.
pub(crate) fn scale_floor(count: i64, rate: FrameRate) -> i64 {
    let product = i128::from(count) * i128::from(*rate.numer());
    Integer::div_floor(&product, &i128::from(*rate.denom())) as i64
}
