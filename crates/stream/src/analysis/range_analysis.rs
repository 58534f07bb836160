//! Value range analysis: an interval for a lazy value, given intervals for its frame positions.

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{DType, Node, Op, Tensor, Value, row_major_strides};
use rustc_hash::FxHashMap;

use super::interval::Interval;
use super::mask_bias::MASK_THRESHOLD;
use super::{AffineBound, Availability, ReceptiveField, ScoreRole, StreamAnalysis, StreamRule};

/// The longest period of a mask or an index, in frames.
const MAX_BLOCK_SIZE: i64 = 4096;
/// The relative distance from an integer at which a slope is rounded, as for `i * (1 / 3)` in `f32`.
const SLOPE_TOLERANCE: f64 = 2e-7;
/// The rounding error that a float may have before it is converted to an index.
const INDEX_TOLERANCE: f64 = 1e-4;
/// The most producers that are followed from a static value.
const MAX_STATIC_DEPTH: usize = 16;

/// An interval for the frame position along each time axis of a value.
pub(super) type Positions = [Interval; 2];

type RoundingFunction = fn(f64) -> f64;

/// The receptive field of the output frames `period * q + phase`: the input frames
/// `stride * q + (first..=last)`.
pub(super) struct PhaseField {
    pub stride: i64,
    pub first: i64,
    pub last: i64,
}

/// What is memoized for a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Query {
    Interval,
    MaxBias,
}

/// A value, a query, and the bits of the slope and offset of each position.
type MemoKey = (Value, Query, [[u64; 3]; 2]);

pub(super) struct RangeAnalysis<'a> {
    pub stream: &'a StreamAnalysis,
    /// Whether a clamp to the length has no effect, as is the case before the end of the stream.
    ignores_length_clamp: bool,
    /// Whether attention scores evaluate to zero, which leaves the bias.
    ignores_scores: bool,
    /// The bias at or below which a key counts as masked.
    pub mask_threshold: f64,
    /// The factor by which the period must grow to make every division exact.
    period_factor: i64,
    /// Whether no float has been rounded to an index.
    pub is_exact: bool,
    memo: FxHashMap<MemoKey, Interval>,
    constant_intervals: FxHashMap<Value, Interval>,
    /// For a table, its row axis and its column axis, the interval of each diagonal.
    diagonal_intervals: FxHashMap<(Value, usize, usize), Vec<Interval>>,
}

impl<'a> RangeAnalysis<'a> {
    pub fn new(stream: &'a StreamAnalysis) -> Self {
        Self {
            stream,
            ignores_length_clamp: false,
            ignores_scores: false,
            mask_threshold: MASK_THRESHOLD,
            period_factor: 1,
            is_exact: true,
            memo: FxHashMap::default(),
            constant_intervals: FxHashMap::default(),
            diagonal_intervals: FxHashMap::default(),
        }
    }

    /// An analysis in which a clamp to the length has no effect.
    pub fn before_end(stream: &'a StreamAnalysis) -> Self {
        Self { ignores_length_clamp: true, ..Self::new(stream) }
    }

    /// An analysis in which attention scores evaluate to zero.
    pub fn without_scores(stream: &'a StreamAnalysis) -> Self {
        Self { ignores_scores: true, ..Self::new(stream) }
    }

    /// Sets the bias at or below which a key counts as masked.
    pub fn set_mask_threshold(&mut self, threshold: f64) {
        if std::mem::replace(&mut self.mask_threshold, threshold) != threshold {
            self.memo.clear();
        }
    }

    /// Returns a receptive field that contains `find_phase_field(self, period, phase)` for each
    /// phase in order. `period` is increased until every division in the analysis is exact.
    pub fn fit_receptive_field<E>(
        &mut self,
        mut period: i64,
        mut find_phase_field: impl FnMut(&mut Self, i64, i64) -> Result<PhaseField, E>,
    ) -> Result<ReceptiveField, E> {
        let fields = loop {
            self.period_factor = 1;
            let fields: Result<Vec<_>, E> =
                (0..period).map(|phase| find_phase_field(self, period, phase)).collect();
            if self.period_factor == 1 || period * self.period_factor > MAX_BLOCK_SIZE {
                break fields?;
            }
            period *= self.period_factor;
        };
        // A bound either rises linearly or jumps once in each period. The tighter one is chosen.
        // `sign` is -1 for a lower bound and 1 for an upper bound.
        let stride = fields[0].stride;
        let fit_bound = |endpoint: fn(&PhaseField) -> i64, sign: i64| {
            let find_outermost = |offset: &dyn Fn(i64, i64) -> i64| {
                let offsets =
                    (0..).zip(&fields).map(|(phase, field)| offset(phase, endpoint(field)));
                offsets.max_by_key(|offset| sign * offset).unwrap_or(0)
            };
            let rounding = if sign < 0 { period - 1 } else { 0 };
            let linear_offset =
                find_outermost(&|phase, frame| frame * period + rounding - phase * stride);
            let linear = AffineBound::new(stride, linear_offset, period);
            let blockwise = AffineBound {
                block_size: period,
                ..AffineBound::new(stride, find_outermost(&|_, frame| frame), 1)
            };
            let sum_extent = |bound: AffineBound| {
                (0..period).map(|phase| sign * bound.evaluate(phase)).sum::<i64>()
            };
            if sum_extent(blockwise) < sum_extent(linear) { blockwise } else { linear }
        };
        Ok(ReceptiveField::new(
            fit_bound(|field| field.first, -1),
            fit_bound(|field| field.last, 1),
        ))
    }

    /// Rounds a slope that is nearly an integer. For another slope, requests a longer period in
    /// which it is one.
    pub fn round_slope(&mut self, mut interval: Interval) -> Interval {
        let makes_integer = |&factor: &i64| {
            let scaled = interval.slope * factor as f64;
            (scaled - scaled.round()).abs() <= scaled.abs() * SLOPE_TOLERANCE
        };
        match (1..=MAX_BLOCK_SIZE).find(makes_integer) {
            Some(1) => interval.slope = interval.slope.round(),
            Some(factor) => {
                self.period_factor =
                    num_integer::lcm(self.period_factor, factor).min(MAX_BLOCK_SIZE + 1);
            }
            None => {}
        }
        interval
    }

    /// Returns an interval that contains every element of `value` at `positions`.
    pub fn compute_interval(&mut self, value: Value, positions: Positions) -> Interval {
        self.memoize(value, Query::Interval, positions, |ranges| {
            ranges.evaluate_value(value, positions, 0)
        })
    }

    pub fn memoize(
        &mut self,
        value: Value,
        query: Query,
        positions: Positions,
        compute: impl FnOnce(&mut Self) -> Interval,
    ) -> Interval {
        let bits = positions
            .map(|Interval { slope, offset: [min, max], .. }| [slope, min, max].map(f64::to_bits));
        if let Some(&interval) = self.memo.get(&(value, query, bits)) {
            return interval;
        }
        let interval = compute(self);
        self.memo.insert((value, query, bits), interval);
        interval
    }

    /// Maps the output `positions` of node `node_index` to those of its `operand`.
    pub fn map_positions(
        &mut self,
        node_index: usize,
        operand: usize,
        mut positions: Positions,
    ) -> Positions {
        let info = &self.stream.node_infos[node_index];
        match info.rule {
            StreamRule::Slice { time_index, start, step } => {
                positions[time_index] = positions[time_index].map_affine(step, start);
            }
            StreamRule::Reshape(ReceptiveField { first, .. }) => {
                let offset_in_frame = Interval::between(0.0, (first.numerator - 1) as f64);
                let element = positions[0].map_affine(first.numerator, 0) + offset_in_frame;
                let frame = self.round_slope(element.map_linear(|x| x / first.denominator as f64));
                positions[0] = frame.round_endpoints(f64::floor, f64::floor);
            }
            _ => {}
        }
        route_positions(info.routes.get(operand).map_or(&[], Vec::as_slice), positions)
    }

    /// Returns the interval of `operand` for the output `positions` of node `node_index`. `depth`
    /// counts the static values that have been followed.
    pub fn evaluate_operand(
        &mut self,
        node_index: usize,
        operand: usize,
        positions: Positions,
        depth: usize,
    ) -> Interval {
        let value = self.stream.graph.nodes()[node_index].inputs[operand];
        if self.stream.time_axes(value).is_empty() {
            return self.evaluate_value(value, positions, depth + 1);
        }
        let positions = self.map_positions(node_index, operand, positions);
        self.compute_interval(value, positions)
    }

    fn evaluate_value(&mut self, value: Value, positions: Positions, depth: usize) -> Interval {
        let stream = self.stream;
        let dtype = stream.graph.ty(value).dtype;
        let unknown = if dtype == DType::Bool { Interval::UNIT } else { Interval::ANY };
        if let Some(tensor) = stream.graph.as_constant(value) {
            let compute_hull =
                || tensor.to_f64s().into_iter().map(enclose_number).reduce(Interval::union);
            return *self
                .constant_intervals
                .entry(value)
                .or_insert_with(|| compute_hull().unwrap_or(Interval::ANY));
        }
        let is_static =
            *stream.availability(value) == Availability::Static && depth < MAX_STATIC_DEPTH;
        let Some(node_index) =
            stream.producer_index(value).filter(|_| is_static || stream.is_lazy(value))
        else {
            return unknown;
        };
        if self.ignores_scores && stream.score_role(value) == ScoreRole::Score {
            return Interval::constant(0.0);
        }
        if let Some(interval) = self.evaluate_table_diagonals(node_index, positions) {
            return interval;
        }
        let node = &stream.graph.nodes()[node_index];
        let operand = |ranges: &mut Self, index: usize| {
            ranges.evaluate_operand(node_index, index, positions, depth)
        };
        match (&stream.node_infos[node_index].rule, &node.op) {
            (StreamRule::Positions, _) => positions[0],
            (StreamRule::Identity { operand: index }, _) => operand(self, *index),
            (StreamRule::CompareLength { position_operand }, Op::Binary(Binary::Min))
                if self.ignores_length_clamp =>
            {
                operand(self, *position_operand)
            }
            (StreamRule::Softmax { .. }, _) | (_, Op::Unary(Unary::Exp))
                if self.is_masked(node.inputs[0], positions) =>
            {
                Interval::constant(0.0)
            }
            (StreamRule::Softmax { .. }, _) => Interval::UNIT,
            (_, Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_))
            | (_, Op::Slice { .. } | Op::Gather { .. } | Op::Unfold { .. }) => operand(self, 0),
            (_, Op::Concat { .. }) => (0..node.inputs.len())
                .map(|index| operand(self, index))
                .reduce(Interval::union)
                .unwrap_or(unknown),
            (_, Op::Select) => match operand(self, 0).is_nonzero() {
                Some(condition) => operand(self, if condition { 1 } else { 2 }),
                None => operand(self, 1).union(operand(self, 2)),
            },
            (_, Op::Cast(_) | Op::Unary(_)) => {
                let input = operand(self, 0);
                self.evaluate_unary(node, input).unwrap_or(unknown)
            }
            (_, Op::Binary(function)) => {
                let (lhs, rhs) = (operand(self, 0), operand(self, 1));
                if *function == Binary::Mul && rhs.range[0] >= 0.0 && self.is_decomposed_trunc(node)
                {
                    return lhs;
                }
                self.evaluate_binary(*function, dtype, lhs, rhs).unwrap_or(unknown)
            }
            _ => unknown,
        }
    }

    /// Whether `product` is `floor(abs(x)) * sign(x)`, as exporters round a float toward zero.
    fn is_decomposed_trunc(&self, product: &Node) -> bool {
        let unwrap_unary = |function: Unary, value: Option<Value>| {
            let node = self.stream.graph.producer(value?)?;
            (node.op == Op::Unary(function)).then(|| node.inputs[0])
        };
        let input = unwrap_unary(Unary::Abs, unwrap_unary(Unary::Floor, Some(product.inputs[0])));
        input.is_some() && input == unwrap_unary(Unary::Sign, Some(product.inputs[1]))
    }

    /// Rounds the float `x` to an integer, allowing for its rounding error.
    fn round_float(
        &mut self,
        x: Interval,
        round_min: RoundingFunction,
        round_max: RoundingFunction,
    ) -> Interval {
        let error = if x.slope == 0.0 { 0.0 } else { INDEX_TOLERANCE };
        self.is_exact &= x.slope == 0.0;
        let offset = [x.offset[0] - error, x.offset[1] + error];
        self.round_slope(Interval { offset, ..x }).round_endpoints(round_min, round_max)
    }

    /// For a cast or a unary `node` whose operand lies in `x`. `None` if the result is unknown.
    fn evaluate_unary(&mut self, node: &Node, x: Interval) -> Option<Interval> {
        let is_float = self.stream.graph.ty(node.inputs[0]).dtype.is_float();
        let is_rounded = x.slope.fract() == 0.0
            && self.stream.graph.producer(node.inputs[0]).is_some_and(|node| {
                matches!(node.op, Op::Unary(Unary::Floor | Unary::Ceil | Unary::Round))
            });
        Some(match node.op {
            Op::Cast(DType::Bool) => Interval::from_bool(x.is_nonzero()),
            Op::Cast(DType::I32 | DType::I64) if is_float && !is_rounded => {
                let [round_min, round_max] = choose_trunc_functions(x);
                self.round_float(x, round_min, round_max)
            }
            Op::Cast(DType::I32 | DType::I64 | DType::F32 | DType::F64) => x,
            Op::Cast(dtype) if dtype.is_float() => Interval::between(x.range[0], x.range[1]),
            Op::Cast(_) if x.range[0] >= 0.0 && x.range[1] <= 1.0 && !is_float => x,
            Op::Unary(Unary::Floor) if is_float => self.round_float(x, f64::floor, f64::floor),
            Op::Unary(Unary::Ceil) if is_float => self.round_float(x, f64::ceil, f64::ceil),
            Op::Unary(Unary::Round) if is_float => {
                self.round_float(x, |x| (x - 0.5).ceil(), |x| (x + 0.5).floor())
            }
            Op::Unary(Unary::Sign) => {
                let [min, max] = x.range.map(|endpoint| Unary::Sign.apply_float(endpoint));
                Interval::between(min, max)
            }
            Op::Unary(Unary::Neg) => -x,
            Op::Unary(Unary::Abs) => x.max(-x),
            Op::Unary(Unary::Not) => Interval::from_bool(x.is_nonzero().map(|value| !value)),
            Op::Unary(Unary::Log) if x.as_constant() == Some(0.0) => {
                Interval::constant(f64::NEG_INFINITY)
            }
            _ => return None,
        })
    }

    /// For a binary node whose output has `dtype`. `None` if the result is unknown.
    fn evaluate_binary(
        &mut self,
        function: Binary,
        dtype: DType,
        lhs: Interval,
        rhs: Interval,
    ) -> Option<Interval> {
        let divisor = rhs.as_constant().filter(|&divisor| divisor > 0.0 && divisor.is_finite());
        let is_logical = dtype == DType::Bool;
        Some(match function {
            Binary::Less => Interval::from_bool((lhs - rhs).is_negative(false)),
            Binary::LessOrEqual => Interval::from_bool((lhs - rhs).is_negative(true)),
            Binary::Equal => Interval::from_bool((lhs - rhs).is_nonzero().map(|differs| !differs)),
            Binary::And if is_logical => lhs.min(rhs),
            Binary::Or if is_logical => lhs.max(rhs),
            Binary::Xor if is_logical => Interval::from_bool((lhs - rhs).is_nonzero()),
            // Integers of fewer than 32 bits wrap around.
            _ if !dtype.is_float() && !matches!(dtype, DType::I32 | DType::I64) => return None,
            Binary::Add => lhs + rhs,
            Binary::Sub => lhs - rhs,
            Binary::Mul => lhs * rhs,
            Binary::Min => lhs.min(rhs),
            Binary::Max => lhs.max(rhs),
            Binary::Div if dtype.is_float() && lhs.as_constant() == Some(0.0) => lhs,
            Binary::Div if dtype.is_float() => {
                divisor.map(|divisor| lhs.map_linear(|x| x / divisor))?
            }
            Binary::Div | Binary::Mod | Binary::Rem if !dtype.is_float() => {
                let divisor = divisor?;
                let [round_min, round_max] = match function {
                    Binary::Mod => [f64::floor as RoundingFunction; 2],
                    _ => choose_trunc_functions(lhs),
                };
                let quotient = self
                    .round_slope(lhs.map_linear(|x| x / divisor))
                    .round_endpoints(round_min, round_max);
                if function == Binary::Div {
                    return Some(quotient);
                }
                let [min, max] = (lhs - quotient * rhs).range;
                let can_be_negative = function == Binary::Rem && lhs.range[0] < 0.0;
                let min_remainder = if can_be_negative { 1.0 - divisor } else { 0.0 };
                Interval::between(min.max(min_remainder), max.min(divisor - 1.0))
            }
            _ => return None,
        })
    }

    /// Returns the axis and the index at which node `node_index` reads its first operand, if it is
    /// a lookup by position.
    fn find_lookup(
        &mut self,
        node_index: usize,
        positions: Positions,
    ) -> Option<(usize, Interval)> {
        let node = &self.stream.graph.nodes()[node_index];
        match (&self.stream.node_infos[node_index].rule, &node.op) {
            (&StreamRule::TableLookup { time_index, start, step }, Op::Slice { axis, .. }) => {
                Some((*axis, positions[time_index].map_affine(step, start)))
            }
            (StreamRule::Framewise, Op::Gather { axis })
                if self.stream.graph.ty(node.inputs[1]).rank() == 1 =>
            {
                let index = self.evaluate_operand(node_index, 1, positions, 0);
                (index.range[0] >= 0.0).then_some((*axis, index))
            }
            _ => None,
        }
    }

    /// For a constant table that is indexed by two positions, such as a stored attention mask.
    fn evaluate_table_diagonals(
        &mut self,
        node_index: usize,
        positions: Positions,
    ) -> Option<Interval> {
        let stream = self.stream;
        let rows = *stream.graph.nodes()[node_index]
            .inputs
            .first()
            .filter(|&&rows| stream.is_lazy(rows))?;
        let table = *stream.graph.producer(rows)?.inputs.first()?;
        let tensor = stream.graph.as_constant(table)?;
        let (column_axis, column) = self.find_lookup(node_index, positions)?;
        let row_positions = self.map_positions(node_index, 0, positions);
        let (row_axis, row) = self
            .find_lookup(stream.producer_index(rows)?, row_positions)
            .filter(|&(axis, _)| axis != column_axis)?;
        let diagonals = self
            .diagonal_intervals
            .entry((table, row_axis, column_axis))
            .or_insert_with(|| compute_diagonal_intervals(tensor, row_axis, column_axis));
        let main_diagonal = tensor.shape()[row_axis] as f64 - 1.0;
        let last_diagonal = diagonals.len().checked_sub(1)? as f64;
        let [first, last] = (column - row)
            .range
            .map(|offset| (offset + main_diagonal).clamp(0.0, last_diagonal) as usize);
        diagonals.get(first..=last)?.iter().copied().reduce(Interval::union)
    }
}

/// Returns the positions of an operand whose time axes map to the time indices `route`.
pub(super) fn route_positions(route: &[usize], positions: Positions) -> Positions {
    [0, 1].map(|index| route.get(index).map_or(Interval::ANY, |&time_index| positions[time_index]))
}

/// Returns how the minimum and the maximum of `x` are rounded when `x` is rounded toward zero.
fn choose_trunc_functions(x: Interval) -> [RoundingFunction; 2] {
    [
        if x.range[1] <= 0.0 { f64::ceil } else { f64::floor },
        if x.range[0] >= 0.0 { f64::floor } else { f64::ceil },
    ]
}

fn enclose_number(number: f64) -> Interval {
    if number.is_nan() { Interval::ANY } else { Interval::constant(number) }
}

/// Returns the interval of each diagonal of `table`, from the bottom left to the top right.
fn compute_diagonal_intervals(
    table: &Tensor,
    row_axis: usize,
    column_axis: usize,
) -> Vec<Interval> {
    let (shape, strides) = (table.shape(), row_major_strides(table.shape()));
    let mut diagonals =
        vec![None::<Interval>; (shape[row_axis] + shape[column_axis]).saturating_sub(1)];
    for (index, element) in table.to_f64s().into_iter().map(enclose_number).enumerate() {
        let [row, column] = [row_axis, column_axis].map(|axis| index / strides[axis] % shape[axis]);
        let diagonal = &mut diagonals[column + shape[row_axis] - 1 - row];
        *diagonal = Some(diagonal.map_or(element, |interval| interval.union(element)));
    }
    diagonals.into_iter().flatten().collect()
}
