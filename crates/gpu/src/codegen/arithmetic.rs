//! The elementwise operators in WGSL.

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{DType, Op};

/// The WGSL type that holds an element in registers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RegisterType {
    F32,
    I32,
    /// The low and the high word of 64 bits. An `F64` or a `U64` is only copied.
    I64,
}

impl RegisterType {
    pub fn for_dtype(dtype: DType) -> Self {
        match dtype {
            DType::F32 | DType::F16 | DType::BF16 => Self::F32,
            DType::I64 | DType::U64 | DType::U32 | DType::F64 => Self::I64,
            _ => Self::I32,
        }
    }

    pub fn wgsl_name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::I32 => "i32",
            Self::I64 => "vec2<u32>",
        }
    }
}

/// Whether kernels implement the elementwise `op` for a first operand of `dtype`.
pub(crate) fn is_op_supported(op: &Op, dtype: DType) -> bool {
    get_template(op, dtype).is_some()
}

/// The WGSL of `op`, with the placeholders `$0`, `$1` and `$2` for its operands.
fn get_template(op: &Op, dtype: DType) -> Option<String> {
    let register_type = RegisterType::for_dtype(dtype);
    let (template, result) = match op {
        _ if matches!(dtype, DType::F64 | DType::U64) => return None,
        Op::Select => return Some("select($2, $1, $0 != 0)".into()),
        Op::Cast(to) => (get_cast_template(register_type, *to)?, *to),
        Op::Unary(function) => {
            (get_unary_template(*function, register_type)?.into(), function.result_dtype(dtype))
        }
        Op::Binary(function) => {
            (get_binary_template(*function, register_type)?.into(), function.result_dtype(dtype))
        }
        _ => return None,
    };
    let bits = result.size() * 8;
    Some(match result {
        DType::F16 => format!("round_to_fp16({template})"),
        DType::BF16 => format!("round_to_bf16({template})"),
        DType::I8 | DType::I16 => format!("extractBits({template}, 0u, {bits}u)"),
        DType::U8 | DType::U16 => format!("({template}) & {}", (1 << bits) - 1),
        DType::U32 => format!("vec2(({template}).x, 0u)"),
        DType::Bool => format!("i32(bool({template}))"),
        _ => template,
    })
}

fn get_cast_template(from: RegisterType, to: DType) -> Option<String> {
    let template = match (from, to, RegisterType::for_dtype(to)) {
        (_, DType::F64 | DType::U64, _) => return None,
        (RegisterType::F32, DType::Bool, _) => "(bitcast<u32>($0) << 1u) != 0u",
        (RegisterType::I64, DType::Bool, _) => "any($0 != vec2(0u))",
        (RegisterType::F32, DType::I64, _) => "i64_from_f32($0)",
        (RegisterType::F32, DType::U32, _) => "u32_from_f32($0)",
        (RegisterType::F32, DType::I32, _) => "i32_from_f32($0)",
        (RegisterType::F32, _, RegisterType::I32) => {
            let value_count = 1 << (to.size() * 8);
            let min_value = if matches!(to, DType::I8 | DType::I16) { -value_count / 2 } else { 0 };
            return Some(format!(
                "clamp(i32_from_f32($0), {min_value}, {})",
                min_value + value_count - 1
            ));
        }
        (RegisterType::I32, _, RegisterType::F32) => "f32($0)",
        (RegisterType::I32, _, RegisterType::I64) => "i64_from_i32($0)",
        (RegisterType::I64, _, RegisterType::F32) => "f32_from_i64($0)",
        (RegisterType::I64, _, RegisterType::I32) => "bitcast<i32>($0.x)",
        _ => "$0",
    };
    Some(template.into())
}

fn get_unary_template(function: Unary, register_type: RegisterType) -> Option<&'static str> {
    use Unary::*;
    Some(match (function, register_type) {
        (Neg, RegisterType::I64) => "sub_i64(vec2(0u), $0)",
        (Abs, RegisterType::I64) => "abs_i64($0)",
        (Sign, RegisterType::I64) => {
            "i64_from_i32(i32(is_less_i64(vec2(0u), $0)) - i32($0.y >> 31u))"
        }
        (Neg, _) => "-$0",
        (Abs, _) => "abs($0)",
        (Sign, RegisterType::I32) => "sign($0)",
        (Not, RegisterType::I32) => "i32($0 == 0)",
        (Floor | Ceil | Round, RegisterType::I32 | RegisterType::I64) => "$0",
        (Not, _) | (_, RegisterType::I32 | RegisterType::I64) => return None,
        (Sign, _) => "select(sign($0), $0, is_nan($0))",
        (Floor, _) => "floor($0)",
        (Ceil, _) => "ceil($0)",
        (Round, _) => "round($0)",
        (Sqrt, _) => "sqrt($0)",
        (Recip, _) => "divide_f32(1.0, $0)",
        (Exp, _) => "exp($0)",
        (Log, _) => "precise_log($0)",
        (Sigmoid, _) => "sigmoid($0)",
        (Silu, _) => "$0 * sigmoid($0)",
        (Tanh, _) => "precise_tanh($0)",
        (Erf, _) => "erf($0)",
        (Gelu, _) => "0.5 * $0 * (1.0 + erf($0 * 0.70710678))",
        (Softplus, _) => "max_with_nan($0, 0.0) + log1p(exp(-abs($0)))",
        (Sin, _) => "precise_sin($0, 0)",
        (Cos, _) => "precise_sin($0, 1)",
        (Tan, _) => "precise_sin($0, 0) / precise_sin($0, 1)",
        (Asin, _) => "precise_atan($0 / sqrt((1.0 - $0) * (1.0 + $0)))",
        (Acos, _) => "2.0 * precise_atan(sqrt((1.0 - $0) / (1.0 + $0)))",
        (Atan, _) => "precise_atan($0)",
        (Sinh, _) => "precise_sinh($0)",
        (Cosh, _) => "exp($0 - 0.69314718) + exp(-$0 - 0.69314718)",
        (Asinh, _) => "copy_sign(asinh_from_root(abs($0), sqrt($0 * $0 + 1.0)), $0)",
        (Acosh, _) => "precise_acosh($0)",
        (Atanh, _) => "copy_sign(0.5 * log1p(2.0 * abs($0) / (1.0 - abs($0))), $0)",
        (IsNan, _) => "is_nan($0)",
    })
}

fn get_binary_template(function: Binary, register_type: RegisterType) -> Option<&'static str> {
    use {Binary::*, RegisterType::*};
    Some(match (function, register_type) {
        (Add, I64) => "add_i64($0, $1)",
        (Sub, I64) => "sub_i64($0, $1)",
        (Mul, I64) => "mul_i64($0, $1)",
        (Div, I64) => "div_rem_i64($0, $1).xy",
        (Rem, I64) => "div_rem_i64($0, $1).zw",
        (Mod, I64) => "mod_i64($0, $1)",
        (Min, I64) => "select($0, $1, is_less_i64($1, $0))",
        (Max, I64) => "select($0, $1, is_less_i64($0, $1))",
        (Equal, I64) => "all($0 == $1)",
        (Less, I64) => "is_less_i64($0, $1)",
        (LessOrEqual, I64) => "!is_less_i64($1, $0)",
        (Pow | Leaky, I32 | I64) | (And | Or | Xor, F32) => return None,
        (Div, I32) => "divide_i32($0, $1)",
        (Rem, I32) => "$0 - divide_i32($0, $1) * $1",
        (Mod, I32) => "mod_i32($0, $1)",
        (Min, I32) => "min($0, $1)",
        (Max, I32) => "max($0, $1)",
        (Add, _) => "$0 + $1",
        (Sub, _) => "$0 - $1",
        (Mul, _) => "$0 * $1",
        (Div, _) => "divide_f32($0, $1)",
        (Rem, _) => "rem_f32($0, $1)",
        (Mod, _) => "mod_f32($0, $1)",
        (Pow, _) => "precise_pow($0, $1)",
        (Min, _) => "min_with_nan($0, $1)",
        (Max, _) => "max_with_nan($0, $1)",
        (Leaky, _) => "select($0, $0 * $1, $0 < 0.0)",
        (Equal, _) => "$0 == $1",
        (Less, _) => "$0 < $1",
        (LessOrEqual, _) => "$0 <= $1",
        (And, _) => "$0 & $1",
        (Or, _) => "$0 | $1",
        (Xor, _) => "$0 ^ $1",
    })
}

/// The WGSL of `op` on the named `operands`. [`is_op_supported`] must hold.
pub(super) fn format_op(op: &Op, dtype: DType, operands: &[String]) -> String {
    let template = get_template(op, dtype).expect("unsupported operators run on the host");
    let substitutions = ["$0", "$1", "$2"].into_iter().zip(operands);
    substitutions.fold(template, |text, (placeholder, name)| text.replace(placeholder, name))
}

pub(super) fn format_binary(function: Binary, dtype: DType, lhs: &str, rhs: &str) -> String {
    format_op(&Op::Binary(function), dtype, &[lhs.into(), rhs.into()])
}
