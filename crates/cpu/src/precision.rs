//! How much rounding a caller permits.

use std::str::FromStr;

use pulsenn_graph::Error;

/// The lowest precision that large matmuls and convolutions may use, for speed. Everything else
/// stays in `f32`, and so does any layer that would gain nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// What the model says, never rounded further.
    #[default]
    F32,
    /// Weights in half precision, and on Arm cores that multiply those also their operands and short partial sums.
    F16,
    /// Weights and their operands as `bfloat16`, or like `F16` on a CPU that cannot multiply those.
    Bf16,
    /// Weights in int8 with a scale for each output channel, and each row of their operands as
    /// integers of at least 8 bits.
    Int8,
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name {
            "f32" => Ok(Self::F32),
            "f16" => Ok(Self::F16),
            "bf16" => Ok(Self::Bf16),
            "int8" => Ok(Self::Int8),
            _ => Err(Error::invalid(format!(
                "precision must be f32, f16, bf16 or int8, got {name:?}"
            ))),
        }
    }
}
