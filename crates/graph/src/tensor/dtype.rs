//! The types of a tensor's elements.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements. A `Bool` is a byte that holds 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum DType {
    F32,
    F64,
    F16,
    BF16,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
}

impl DType {
    /// Every type.
    pub const ALL: [DType; 13] = {
        use DType::*;
        [F32, F64, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, Bool]
    };

    /// The size of an element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::Bool => 1,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// The name that NumPy uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::Bool => "bool",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that a tensor can hold. Conversions behave like `as`.
pub trait Element: bytemuck::Pod + PartialOrd + Send + Sync {
    /// The matching run-time type.
    const DTYPE: DType;
    /// The nearest `f64`.
    fn to_f64(self) -> f64;
    /// The value as an integer. A `u64` keeps its bits.
    fn to_i64(self) -> i64;
    /// The nearest float, or the integer toward zero.
    fn from_f64(value: f64) -> Self;
    /// The nearest float, or the integer's low bits.
    fn from_i64(value: i64) -> Self;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident),* ; $($half:ty: $half_dtype:ident),*) => {
        $(impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
            fn to_f64(self) -> f64 { self as f64 }
            fn to_i64(self) -> i64 { self as i64 }
            fn from_f64(value: f64) -> Self { value as Self }
            fn from_i64(value: i64) -> Self { value as Self }
        })*
        $(impl Element for $half {
            const DTYPE: DType = DType::$half_dtype;
            fn to_f64(self) -> f64 { self.into() }
            fn to_i64(self) -> i64 { f64::from(self) as i64 }
            fn from_f64(value: f64) -> Self { <$half>::from_f64(value) }
            fn from_i64(value: i64) -> Self { <$half>::from_f64(value as f64) }
        })*
    };
}
elements!(
    f32: F32, f64: F64, i8: I8, i16: I16, i32: I32, i64: I64, u8: U8, u16: U16, u32: U32, u64: U64;
    f16: F16, bf16: BF16
);

/// Evaluates an expression with a type name bound to a [`DType`]'s [`Element`], `u8` for `Bool`.
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        with_element!(@ $dtype, $name, $body, F32: f32, F64: f64, F16: half::f16, BF16: half::bf16,
            I8: i8, I16: i16, I32: i32, I64: i64, U8: u8, U16: u16, U32: u32, U64: u64, Bool: u8)
    };
    (@ $dtype:expr, $name:ident, $body:expr, $($variant:ident: $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $name = $rust;
                $body
            })*
        }
    };
}
pub(crate) use with_element;
