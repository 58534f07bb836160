//! Elementwise arithmetic, comparisons and casts.

use pulsenn_graph::op::Binary::{self, *};
use pulsenn_graph::op::Unary::{self, *};
use pulsenn_graph::{Builder, DType, Error, Result, Tensor, Value, ensure};

use super::arithmetic::{
    apply_optional, apply_scalar_ops, fold_binary, select_or_fill, with_compute_dtype,
};
use super::phase::{build_atan, build_where};
use super::{Operator, VARIADIC, multi_output, single_output};
use crate::import::{NodeContext, cast_to_element_type};

macro_rules! unary {
    ($name:literal, $function:ident) => {
        single_output($name, 1, "", |builder, node| builder.unary(Unary::$function, node.input(0)?))
    };
}

macro_rules! binary {
    ($name:literal, $function:ident) => {
        single_output($name, 2, "", |builder, node| {
            builder.binary(Binary::$function, node.input(0)?, node.input(1)?)
        })
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    unary!("Abs", Abs),
    unary!("Acos", Acos),
    unary!("Acosh", Acosh),
    unary!("Asin", Asin),
    unary!("Asinh", Asinh),
    unary!("Atanh", Atanh),
    unary!("Ceil", Ceil),
    unary!("Cos", Cos),
    unary!("Cosh", Cosh),
    unary!("Erf", Erf),
    unary!("Exp", Exp),
    unary!("Floor", Floor),
    unary!("IsNaN", IsNan),
    unary!("Log", Log),
    unary!("Neg", Neg),
    unary!("Not", Not),
    unary!("Reciprocal", Recip),
    unary!("Round", Round),
    unary!("Sign", Sign),
    unary!("Sin", Sin),
    unary!("Sinh", Sinh),
    unary!("Sqrt", Sqrt),
    unary!("Tan", Tan),
    binary!("Add", Add),
    binary!("Sub", Sub),
    binary!("Mul", Mul),
    binary!("Div", Div),
    binary!("And", And),
    binary!("Or", Or),
    binary!("Xor", Xor),
    binary!("BitwiseAnd", And),
    binary!("BitwiseOr", Or),
    binary!("BitwiseXor", Xor),
    binary!("Equal", Equal),
    binary!("Less", Less),
    binary!("LessOrEqual", LessOrEqual),
    binary!("PRelu", Leaky),
    single_output("Greater", 2, "", |builder, node| {
        builder.binary(Less, node.input(1)?, node.input(0)?)
    }),
    single_output("GreaterOrEqual", 2, "", |builder, node| {
        builder.binary(LessOrEqual, node.input(1)?, node.input(0)?)
    }),
    single_output("Max", VARIADIC, "", |builder, node| {
        fold_binary(builder, Max, &node.all_inputs()?)
    }),
    single_output("Min", VARIADIC, "", |builder, node| {
        fold_binary(builder, Min, &node.all_inputs()?)
    }),
    single_output("Sum", VARIADIC, "", |builder, node| {
        fold_binary(builder, Add, &node.all_inputs()?)
    }),
    single_output("Mean", VARIADIC, "", |builder, node| {
        let sum = fold_binary(builder, Add, &node.all_inputs()?)?;
        builder.binary_scalar(Div, sum, node.inputs.len() as f64)
    }),
    single_output("Mod", 2, "fmod", |builder, node| {
        builder.binary(
            if node.bool_attr_or("fmod", false)? { Rem } else { Mod },
            node.input(0)?,
            node.input(1)?,
        )
    }),
    single_output("Log1p", 1, "", |builder, node| {
        with_compute_dtype(builder, node.input(0)?, build_log1p)
    }),
    single_output("Expm1", 1, "", |builder, node| {
        with_compute_dtype(builder, node.input(0)?, build_expm1)
    }),
    single_output("BitShift", 2, "direction", convert_bit_shift),
    single_output("Atan", 1, "", |builder, node| build_atan(builder, node.input(0)?)),
    single_output("Pow", 2, "", convert_pow),
    single_output("BitwiseNot", 1, "", |builder, node| {
        let x = node.input(0)?;
        let ones = builder.constant(Tensor::from_i64s(builder.ty(x).dtype, &[], [-1]));
        builder.binary(Xor, x, ones)
    }),
    single_output("IsInf", 1, "detect_negative detect_positive", convert_is_inf),
    single_output("Where", 3, "", |builder, node| {
        build_where(builder, [node.input(0)?, node.input(1)?, node.input(2)?])
    }),
    single_output("Clip", 3, "min max", convert_clip),
    // `saturate` and `round_mode` apply only to 8-bit floats, which are unsupported.
    single_output("Cast", 1, "to saturate round_mode", |builder, node| {
        cast_to_element_type(
            builder,
            node.input(0)?,
            node.required_attr("to", NodeContext::storage_dtype_attr)?,
            node.output_bits,
        )
    }),
    single_output("CastLike", 2, "saturate round_mode", |builder, node| {
        cast_to_element_type(
            builder,
            node.input(0)?,
            builder.ty(node.input(1)?).dtype,
            node.output_bits,
        )
    }),
    multi_output("Dropout", 3, "ratio seed", convert_dropout),
];

fn convert_pow(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (base, exponent) = (node.input(0)?, node.input(1)?);
    let dtype = builder.ty(base).dtype;
    let common_dtype =
        if !dtype.is_float() && builder.ty(exponent).dtype.is_float() { DType::F64 } else { dtype };
    let base = builder.cast(base, common_dtype)?;
    let exponent = builder.cast(exponent, common_dtype)?;
    let power = builder.binary(Pow, base, exponent)?;
    builder.cast(power, dtype)
}

/// `log(1 + x) * x / ((1 + x) - 1)`, in which the rounding error of `1 + x` cancels.
fn build_log1p(builder: &mut Builder, x: Value) -> Result<Value> {
    let sum = builder.binary_scalar(Add, x, 1.0)?;
    let (log, rounded) = (builder.unary(Log, sum)?, builder.binary_scalar(Sub, sum, 1.0)?);
    let correction = builder.binary(Div, x, rounded)?;
    let corrected = builder.binary(Mul, log, correction)?;
    let is_tiny = builder.binary_scalar(Equal, sum, 1.0)?;
    let is_exact = builder.binary(Equal, rounded, x)?;
    let result = builder.select(is_exact, log, corrected)?;
    builder.select(is_tiny, x, result)
}

/// `tanh(x / 2) * (exp(x) + 1)`, which avoids catastrophic cancellation near 0.
fn build_expm1(builder: &mut Builder, x: Value) -> Result<Value> {
    let (half_x, exp) = (builder.binary_scalar(Mul, x, 0.5)?, builder.unary(Exp, x)?);
    let (tanh, sum) = (builder.unary(Tanh, half_x)?, builder.binary_scalar(Add, exp, 1.0)?);
    builder.binary(Mul, tanh, sum)
}

/// Multiplies or floor-divides by a power of two. An out-of-range shift leaves only the sign.
fn convert_bit_shift(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    node.required_attr("direction", NodeContext::string_attr)?;
    let x = node.input(0)?;
    let shift = node.input(1)?;
    let is_left = node.enum_attr("direction", &[("LEFT", true), ("RIGHT", false)])?;
    let dtype = builder.ty(x).dtype;
    ensure!(dtype.is_integer(), "expected integers, got {}", builder.ty(x));
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let max_shift = (8 * dtype.size() - 1 - usize::from(is_signed && !is_left)) as f64;
    let clamped = apply_scalar_ops(builder, shift, &[(Max, 0.0), (Min, max_shift)])?;
    let two = builder.scalar(dtype, 2.0);
    let is_in_range = builder.binary(Equal, shift, clamped)?;
    let power = builder.binary(Pow, two, clamped)?;
    if is_left {
        let shifted = builder.binary(Mul, x, power)?;
        return select_or_fill(builder, is_in_range, shifted, 0.0);
    }
    let low_bits = builder.binary(Mod, x, power)?;
    let high_bits = builder.binary(Sub, x, low_bits)?;
    let shifted = builder.binary(Div, high_bits, power)?;
    let sign = apply_scalar_ops(builder, x, &[(Min, 0.0), (Max, -1.0)])?;
    builder.select(is_in_range, shifted, sign)
}

fn convert_is_inf(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let mut matches = Vec::new();
    for (name, infinity) in
        [("detect_negative", f64::NEG_INFINITY), ("detect_positive", f64::INFINITY)]
    {
        matches.push(builder.binary_scalar(
            Equal,
            node.input(0)?,
            if node.bool_attr_or(name, true)? { infinity } else { f64::NAN },
        )?);
    }
    fold_binary(builder, Or, &matches)
}

fn convert_clip(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let mut x = node.input(0)?;
    for (function, name, index) in [(Max, "min", 1), (Min, "max", 2)] {
        let bound = node.float_attr(name)?.map(|bound| builder.scalar(builder.ty(x).dtype, bound));
        x = apply_optional(builder, function, x, bound.or(node.optional_input(index)?))?;
    }
    Ok(x)
}

fn convert_dropout(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 0)?;
    if node.has_input(2)
        && node.int_input(builder, 2)? != 0
        && !(node.has_input(1) && node.float_input(builder, 1)? == 0.0)
    {
        return Err(Error::unsupported("training mode is not implemented; export in eval mode"));
    }
    let mask_dtype = if node.opset() < 10 { builder.ty(x).dtype } else { DType::Bool };
    Ok(vec![x, builder.full(mask_dtype, &shape, 1.0)?])
}
