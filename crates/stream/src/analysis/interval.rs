//! Interval arithmetic on values that are functions of a frame position.
//!
//! A position is written `period * q + phase`, for one `phase` and every `q >= 0`. That keeps the
//! divisions in a block mask or a resampler exact, so an interval holds for the whole stream.

use std::ops::{Add, Mul, Neg, Sub};

const INFINITY: f64 = f64::INFINITY;

/// A value that lies in `range`, and whose difference from `slope * q` lies in `offset`. Both are
/// `[min, max]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Interval {
    pub slope: f64,
    pub offset: [f64; 2],
    pub range: [f64; 2],
}

/// Sorts two endpoints. A NaN, as from `inf - inf`, makes the range unbounded.
fn sort_endpoints([a, b]: [f64; 2]) -> [f64; 2] {
    if a.is_nan() || b.is_nan() { [-INFINITY, INFINITY] } else { [a.min(b), a.max(b)] }
}

/// Multiplies two endpoints, with `0 * inf = 0`.
fn multiply_endpoints(a: f64, b: f64) -> f64 {
    if a == 0.0 || b == 0.0 { 0.0 } else { a * b }
}

impl Interval {
    pub const ANY: Self = Self::between(-INFINITY, INFINITY);
    /// An unknown `Bool`, or a probability.
    pub const UNIT: Self = Self::between(0.0, 1.0);

    pub const fn between(min: f64, max: f64) -> Self {
        Self { slope: 0.0, offset: [min, max], range: [min, max] }
    }

    pub const fn constant(value: f64) -> Self {
        Self::between(value, value)
    }

    /// A non-negative index that is `slope * q` plus a number in `offset`.
    pub fn index(slope: i64, offset: [f64; 2]) -> Self {
        Self::new(slope as f64, offset, [0.0, INFINITY])
    }

    /// Intersects `range` with what `slope` and `offset` imply.
    fn new(slope: f64, offset: [f64; 2], range: [f64; 2]) -> Self {
        let (offset, mut range) = (sort_endpoints(offset), sort_endpoints(range));
        if slope >= 0.0 {
            range[0] = range[0].max(offset[0]);
        }
        if slope <= 0.0 {
            range[1] = range[1].min(offset[1]);
        }
        Self { slope, offset: if slope == 0.0 { range } else { offset }, range }
    }

    /// A `Bool` that has `value`, or is unknown.
    pub fn from_bool(value: Option<bool>) -> Self {
        value.map_or(Self::UNIT, |value| Self::constant(f64::from(value)))
    }

    pub fn as_constant(self) -> Option<f64> {
        (self.range[0] == self.range[1]).then_some(self.range[0])
    }

    /// Whether the value is nonzero, or `None` if that is unknown.
    pub fn is_nonzero(self) -> Option<bool> {
        match self.range {
            [0.0, 0.0] => Some(false),
            [min, max] => (min > 0.0 || max < 0.0).then_some(true),
        }
    }

    /// Whether the value is below zero, or with `or_zero` at most zero, or `None` if that is unknown.
    pub fn is_negative(self, or_zero: bool) -> Option<bool> {
        let [for_min, for_max] = self.range.map(|end| end < 0.0 || (or_zero && end == 0.0));
        (for_min == for_max).then_some(for_min)
    }

    /// Applies `function`, which must be linear.
    pub fn map_linear(self, function: impl Fn(f64) -> f64) -> Self {
        Self::new(function(self.slope), self.offset.map(&function), self.range.map(&function))
    }

    /// Returns `self * step + start`.
    pub fn map_affine(self, step: i64, start: i64) -> Self {
        self.map_linear(|x| x * step as f64) + Self::constant(start as f64)
    }

    /// Rounds each endpoint with its own function. Only an integer slope is preserved.
    pub fn round_endpoints(
        self,
        round_min: impl Fn(f64) -> f64,
        round_max: impl Fn(f64) -> f64,
    ) -> Self {
        let round = |[min, max]: [f64; 2]| [round_min(min), round_max(max)];
        let range = round(self.range);
        match self.slope.fract() {
            0.0 => Self::new(self.slope, round(self.offset), range),
            _ => Self::between(range[0], range[1]),
        }
    }

    /// The convex hull of both intervals.
    pub fn union(self, other: Self) -> Self {
        let hull = |a: [f64; 2], b: [f64; 2]| [a[0].min(b[0]), a[1].max(b[1])];
        let range = hull(self.range, other.range);
        match self.slope == other.slope {
            true => Self::new(self.slope, hull(self.offset, other.offset), range),
            false => Self::between(range[0], range[1]),
        }
    }

    pub fn max(self, other: Self) -> Self {
        let max_endpoints = |a: [f64; 2], b: [f64; 2]| [a[0].max(b[0]), a[1].max(b[1])];
        let (steeper, flatter) =
            if self.slope >= other.slope { (self, other) } else { (other, self) };
        let min_offset = if steeper.slope == flatter.slope { flatter.offset[0] } else { -INFINITY };
        match (self - other).is_negative(true) {
            Some(true) => other,
            Some(false) => self,
            None => {
                let offset = max_endpoints(steeper.offset, [min_offset, flatter.offset[1]]);
                Self::new(steeper.slope, offset, max_endpoints(self.range, other.range))
            }
        }
    }

    pub fn min(self, other: Self) -> Self {
        -(-self).max(-other)
    }
}

impl Add for Interval {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let add_endpoints = |a: [f64; 2], b: [f64; 2]| [a[0] + b[0], a[1] + b[1]];
        let offset = add_endpoints(self.offset, other.offset);
        Self::new(self.slope + other.slope, offset, add_endpoints(self.range, other.range))
    }
}

impl Neg for Interval {
    type Output = Self;

    fn neg(self) -> Self {
        self.map_linear(|x| -x)
    }
}

impl Sub for Interval {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + -other
    }
}

impl Mul for Interval {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        match (self.as_constant(), other.as_constant()) {
            (_, Some(factor)) if factor.is_finite() => {
                self.map_linear(|x| multiply_endpoints(x, factor))
            }
            (Some(factor), _) if factor.is_finite() => {
                other.map_linear(|x| multiply_endpoints(x, factor))
            }
            _ => {
                let products = self.range.map(|a| other.range.map(|b| multiply_endpoints(a, b)));
                let products = products.as_flattened().iter().copied();
                let min = products.clone().fold(INFINITY, f64::min);
                Self::between(min, products.fold(-INFINITY, f64::max))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns intervals, each with a value that it contains for each `q` in `0..6`.
    fn generate_samples() -> Vec<(Interval, Vec<f64>)> {
        let mut samples = Vec::new();
        for (slope, min, width) in
            [(0, -3, 0), (0, 2, 3), (2, -5, 2), (2, 1, 0), (-1, 4, 1), (3, 0, 7)]
        {
            let offset = [min, min + width].map(f64::from);
            let interval = Interval::new(slope.into(), offset, [-INFINITY, INFINITY]);
            for endpoint in offset {
                samples.push((interval, (0..6).map(|q| f64::from(slope * q) + endpoint).collect()));
            }
        }
        samples
    }

    #[test]
    fn every_operation_contains_its_exact_result() {
        type Case = (fn(Interval, Interval) -> Interval, fn(f64, f64) -> f64);
        let cases: [Case; 8] = [
            (Interval::add, f64::add),
            (Interval::sub, f64::sub),
            (Interval::mul, f64::mul),
            (Interval::max, f64::max),
            (Interval::min, f64::min),
            (Interval::union, |a, _| a),
            (|a, b| Interval::from_bool((a - b).is_negative(false)), |a, b| f64::from(a < b)),
            (
                |a, _| a.map_linear(|x| x / 2.0).round_endpoints(f64::floor, f64::floor),
                |a, _| (a / 2.0).floor(),
            ),
        ];
        let samples = generate_samples();
        let contains = |[min, max]: [f64; 2], value| min <= value && value <= max;
        for (case_index, (interval_op, scalar_op)) in cases.into_iter().enumerate() {
            for (lhs, lhs_values) in &samples {
                for (rhs, rhs_values) in &samples {
                    let Interval { slope, offset, range } = interval_op(*lhs, *rhs);
                    for q in 0..6 {
                        let value = scalar_op(lhs_values[q], rhs_values[q]);
                        let is_contained =
                            contains(range, value) && contains(offset, value - slope * q as f64);
                        assert!(is_contained, "case {case_index}: {lhs:?}, {rhs:?}");
                    }
                }
            }
        }
    }
}
