//! Elementwise operators, with their exact scalar semantics.

use crate::DType;

/// A function of one element. `Not` takes `Bool`, and `IsNan` returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Sign,
    Floor,
    Ceil,
    /// Rounds half to even.
    Round,
    Sqrt,
    Recip,
    Exp,
    Log,
    Sigmoid,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    Tanh,
    Erf,
    Softplus,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    Not,
    IsNan,
}

/// A function of two elements. Comparisons return `Bool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round toward zero.
    Div,
    /// The remainder with the sign of the dividend.
    Rem,
    /// The remainder with the sign of the divisor.
    Mod,
    Pow,
    /// Propagates NaN.
    Min,
    /// Propagates NaN.
    Max,
    /// Multiplies the first operand by the second where the first is negative.
    Leaky,
    Equal,
    Less,
    LessOrEqual,
    /// Logical for `Bool`, and bitwise for integers. So are `Or` and `Xor`.
    And,
    Or,
    Xor,
}

impl Unary {
    /// The result's type for an operand of `dtype`.
    pub fn result_dtype(self, dtype: DType) -> DType {
        if self == Self::IsNan { DType::Bool } else { dtype }
    }

    /// The function on floats.
    pub fn apply_float(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
            Self::Sqrt => x.sqrt(),
            Self::Recip => x.recip(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Silu => x * Self::Sigmoid.apply_float(x),
            Self::Gelu => x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)) / 2.0,
            Self::Tanh => x.tanh(),
            Self::Erf => libm::erf(x),
            Self::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Tan => x.tan(),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Asinh => x.asinh(),
            Self::Acosh => x.acosh(),
            Self::Atanh => x.atanh(),
            Self::Not => f64::from(x == 0.0),
            Self::IsNan => f64::from(x.is_nan()),
        }
    }

    /// The function on integers and `Bool`s, widened to `i128` so that `u64` keeps its order.
    pub fn apply_integer(self, x: i128) -> i128 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Floor | Self::Ceil | Self::Round => x,
            _ => self.apply_float(x as f64) as i128,
        }
    }
}

impl Binary {
    /// The result's type for operands of `dtype`.
    pub fn result_dtype(self, dtype: DType) -> DType {
        if matches!(self, Self::Equal | Self::Less | Self::LessOrEqual) {
            DType::Bool
        } else {
            dtype
        }
    }

    /// Whether the operands may be swapped.
    pub fn is_commutative(self) -> bool {
        use Binary::*;
        matches!(self, Add | Mul | Min | Max | Equal | And | Or | Xor)
    }

    /// The function on floats.
    #[inline]
    pub fn apply_float(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Mod if a % b != 0.0 && (a < 0.0) != (b < 0.0) => a % b + b,
            Self::Mod => a % b,
            Self::Pow => a.powf(b),
            Self::Min | Self::Max if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Leaky if a < 0.0 => a * b,
            Self::Leaky => a,
            Self::Equal => f64::from(a == b),
            Self::Less => f64::from(a < b),
            Self::LessOrEqual => f64::from(a <= b),
            Self::And => f64::from(a != 0.0 && b != 0.0),
            Self::Or => f64::from(a != 0.0 || b != 0.0),
            Self::Xor => f64::from((a != 0.0) != (b != 0.0)),
        }
    }

    /// The function on integers and `Bool`s, or `None` for a division by zero.
    #[inline]
    pub fn apply_integer(self, a: i128, b: i128) -> Option<i128> {
        Some(match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b)?,
            Self::Rem => a.checked_rem(b)?,
            Self::Mod => (a.checked_rem(b)? + b) % b,
            Self::Pow => match u32::try_from(b) {
                Ok(b) => a.wrapping_pow(b),
                Err(_) => self.apply_float(a as f64, b as f64) as i128,
            },
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::Leaky if a < 0 => a.wrapping_mul(b),
            Self::Leaky => a,
            Self::Equal => (a == b).into(),
            Self::Less => (a < b).into(),
            Self::LessOrEqual => (a <= b).into(),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        })
    }
}
