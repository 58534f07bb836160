//! Floating-point arithmetic on dims, with the rounding of the model's element type.
//!
//! The intermediate floats are dims that hold the bits of an `f64`. They occur only inside a
//! rounding error, which is an ordinary integer.

use half::{bf16, f16};

use super::{Atom, Dim};
use crate::DType;

/// The function of an [`Atom::Float`]. A unary function ignores its second operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum FloatOp {
    FromInteger,
    RoundToF32,
    RoundToF16,
    RoundToBF16,
    Floor,
    Ceil,
    Add,
    Sub,
    Mul,
    Div,
    Equal,
    /// The first operand, a float, truncated to an integer, minus the second, an integer.
    RoundingError,
}

impl FloatOp {
    pub(super) fn evaluate(self, lhs: i64, rhs: i64) -> i64 {
        let [a, b] = [lhs, rhs].map(|bits| f64::from_bits(bits.cast_unsigned()));
        let result = match self {
            Self::FromInteger => lhs as f64,
            Self::RoundToF32 => (a as f32).into(),
            Self::RoundToF16 => f16::from_f64(a).into(),
            Self::RoundToBF16 => bf16::from_f64(a).into(),
            Self::Floor => a.floor(),
            Self::Ceil => a.ceil(),
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Equal => (a == b).into(),
            Self::RoundingError => return (a as i64).saturating_sub(rhs),
        };
        result.to_bits().cast_signed()
    }

    /// The result as a dim, which is a constant if both operands are.
    pub(super) fn apply(self, lhs: Dim, rhs: Dim) -> Dim {
        match (lhs.known(), rhs.known()) {
            (Some(lhs), Some(rhs)) => self.evaluate(lhs, rhs).into(),
            _ => Dim::from_atom(Atom::Float(self, lhs, rhs)),
        }
    }
}

/// A float that is a function of dims.
#[derive(Clone)]
pub(crate) struct SymbolicFloat(Dim);

impl SymbolicFloat {
    pub fn from_constant(value: f64) -> Self {
        Self(value.to_bits().cast_signed().into())
    }

    pub fn from_integer(value: Dim) -> Self {
        Self(value).apply_unary(FloatOp::FromInteger)
    }

    pub fn apply_unary(self, op: FloatOp) -> Self {
        Self(op.apply(self.0, 0.into()))
    }

    pub fn apply_binary(self, op: FloatOp, rhs: Self) -> Self {
        Self(op.apply(self.0, rhs.0))
    }

    /// Rounds to the nearest value of the float type `dtype`.
    pub fn round_to(self, dtype: DType) -> Self {
        match dtype {
            DType::F32 => self.apply_unary(FloatOp::RoundToF32),
            DType::F16 => self.apply_unary(FloatOp::RoundToF16),
            DType::BF16 => self.apply_unary(FloatOp::RoundToBF16),
            _ => self,
        }
    }

    /// The float truncated to an integer, minus `exact`, its value in exact arithmetic.
    pub fn compute_rounding_error(self, exact: &Dim) -> Dim {
        FloatOp::RoundingError.apply(self.0, exact.clone())
    }
}
