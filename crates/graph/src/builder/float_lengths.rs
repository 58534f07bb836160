//! Folds lengths that a model computes in floating point, such as `ceil(float(T) / hop)`.
//!
//! The result is the formula in exact arithmetic, which streaming can analyze. Its difference from
//! the model's rounded arithmetic is a dim too, and is either added or guarded to be zero.

use crate::ir::{FloatOp, SymbolicFloat};
use crate::op::{Binary, Unary};
use crate::{Builder, Dim, Op, Relation, Result, Value};

/// The largest denominator of a float constant, such as the 1/128 of a hop.
const MAX_DENOMINATOR: i64 = 1 << 16;
/// The maximum depth of a traced expression, in nodes.
const MAX_TRACE_DEPTH: usize = 8;

/// A float scalar that depends only on dims.
struct FloatLength {
    /// `numerator / denominator` is the value in exact arithmetic.
    numerator: Dim,
    /// Positive.
    denominator: i64,
    /// The value with each operation rounded to its element type.
    rounded: SymbolicFloat,
}

impl FloatLength {
    fn from_integer(value: Dim) -> Self {
        Self {
            rounded: SymbolicFloat::from_integer(value.clone()),
            numerator: value,
            denominator: 1,
        }
    }

    /// Returns `None` unless `value` is a multiple of `1 / MAX_DENOMINATOR`.
    fn from_constant(value: f64) -> Option<Self> {
        let scaled = value * MAX_DENOMINATOR as f64;
        if scaled.fract() != 0.0 || scaled.abs() >= 2f64.powi(48) {
            return None;
        }
        let divisor = num_integer::gcd(scaled as i64, MAX_DENOMINATOR);
        Some(Self {
            numerator: (scaled as i64 / divisor).into(),
            denominator: MAX_DENOMINATOR / divisor,
            rounded: SymbolicFloat::from_constant(value),
        })
    }

    fn apply_unary(self, function: Unary) -> Option<Self> {
        let (op, numerator) = match function {
            Unary::Neg => return self.apply_binary(Binary::Mul, Self::from_constant(-1.0)?),
            Unary::Floor => (FloatOp::Floor, self.numerator.div_floor(self.denominator)),
            Unary::Ceil => (FloatOp::Ceil, self.numerator.div_ceil(self.denominator)),
            _ => return None,
        };
        Some(Self { numerator, denominator: 1, rounded: self.rounded.apply_unary(op) })
    }

    fn apply_binary(self, function: Binary, rhs: Self) -> Option<Self> {
        let scaled_lhs = &self.numerator * rhs.denominator;
        let scaled_rhs = &rhs.numerator * self.denominator;
        let (op, numerator, factor) = match function {
            Binary::Add => (FloatOp::Add, scaled_lhs + scaled_rhs, rhs.denominator),
            Binary::Sub => (FloatOp::Sub, scaled_lhs - scaled_rhs, rhs.denominator),
            Binary::Mul => (FloatOp::Mul, self.numerator * rhs.numerator, rhs.denominator),
            Binary::Div => (FloatOp::Div, scaled_lhs, rhs.numerator.known().filter(|&n| n > 0)?),
            _ => return None,
        };
        let denominator = self.denominator.checked_mul(factor)?;
        Some(Self { numerator, denominator, rounded: self.rounded.apply_binary(op, rhs.rounded) })
    }

    /// Follows the producers of `value`, at most `depth` nodes deep.
    fn trace(builder: &Builder, value: Value, depth: usize) -> Option<Self> {
        let ty = builder.ty(value);
        if !ty.dtype.is_float() {
            return None;
        }
        if let Some(constant) = builder.as_scalar(value) {
            return Self::from_constant(constant);
        }
        let node = builder.producer(value).filter(|_| depth > 0 && ty.element_count().is(1))?;
        let trace_input = |index: usize| Self::trace(builder, node.inputs[index], depth - 1);
        let result = match node.op {
            Op::Reshape(_) => return trace_input(0),
            Op::Cast(_) => match builder.symbolic_elements(node.inputs[0]) {
                Some(mut elements) => Self::from_integer(elements.pop()?),
                None => trace_input(0)?,
            },
            Op::Unary(function) => return trace_input(0)?.apply_unary(function),
            Op::Binary(function) => trace_input(0)?.apply_binary(function, trace_input(1)?)?,
            _ => return None,
        };
        Some(Self { rounded: result.rounded.round_to(ty.dtype), ..result })
    }
}

/// Whether `length` changes the rate by a fraction such as a resampler's 160/441. Its intermediate
/// product leaves the range of exact `f32` integers within seconds of audio.
fn is_resampled_length(length: &Dim) -> bool {
    let period = length.period();
    let increment =
        length.evaluate(period.saturating_mul(2)).saturating_sub(length.evaluate(period));
    period.count_ones() > 1
        && increment > 1
        && num_integer::gcd(increment, period) == 1
        && *length == length.without_rounding_errors()
}

impl Builder {
    /// The float scalar `value` truncated to an integer, if it depends only on dims.
    pub(super) fn fold_float_length(&mut self, value: Value) -> Result<Option<Dim>> {
        let Some(length) = FloatLength::trace(self, value, MAX_TRACE_DEPTH) else {
            return Ok(None);
        };
        let Some(exact) = self.divide_truncating(&length.numerator, &length.denominator.into())?
        else {
            return Ok(None);
        };
        let error = length.rounded.compute_rounding_error(&exact);
        error.validate()?;
        if is_resampled_length(&exact) {
            return Ok(Some(exact + error));
        }
        // Later operators rely on identities of the exact formula, such as its divisibility.
        self.assume(error, Relation::Zero)?;
        Ok(Some(exact))
    }

    /// The constant `dividend / divisor`, if both floats are multiples of the same dim. Exporters
    /// compute the scale of a `Resize` that way.
    pub(super) fn fold_length_ratio(
        &mut self,
        dividend: Value,
        divisor: Value,
    ) -> Result<Option<f64>> {
        let trace = |value: Value| {
            FloatLength::trace(self, value, MAX_TRACE_DEPTH)
                .filter(|length| length.denominator == 1 && length.numerator.known().is_none())
        };
        let (Some(lhs), Some(rhs)) = (trace(dividend), trace(divisor)) else { return Ok(None) };
        let find_multiple = |a: &Dim, b: &Dim| Some(a.div_exact(b)?.known()? as f64);
        let ratio = find_multiple(&lhs.numerator, &rhs.numerator)
            .or_else(|| find_multiple(&rhs.numerator, &lhs.numerator).map(f64::recip));
        let Some(ratio) = ratio else { return Ok(None) };
        if self.is_negative(&(&rhs.numerator - 1))? != Some(false) {
            return Ok(None);
        }
        let dtype = self.ty(dividend).dtype;
        let actual = lhs.rounded.apply_binary(FloatOp::Div, rhs.rounded).round_to(dtype);
        let expected = SymbolicFloat::from_constant(ratio).round_to(dtype);
        let is_equal = actual.apply_binary(FloatOp::Equal, expected);
        self.assume(is_equal.compute_rounding_error(&1.into()), Relation::Zero)?;
        Ok(Some(ratio))
    }
}
