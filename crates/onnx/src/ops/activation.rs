//! Activation functions and gated linear units.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use pulsenn_graph::op::Binary::{Add, Div, Leaky, Less, Max, Min, Mul, Sub};
use pulsenn_graph::op::Unary::{Abs, Erf, Exp, Neg, Sigmoid, Softplus, Tanh};
use pulsenn_graph::{Builder, Error, Result, Value, ensure};

use super::arithmetic::{apply_scalar_ops, select_or_fill, with_compute_dtype};
use super::{Operator, single_output};
use crate::import::NodeContext;

macro_rules! activation {
    ($name:literal, $attributes:literal) => {
        single_output($name, 1, $attributes, |builder, node| {
            let beta = node.float_attr("beta")?.or(node.float_attr("gamma")?);
            apply_activation(builder, $name, node.input(0)?, node.float_attr("alpha")?, beta)
        })
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    activation!("Celu", "alpha"),
    activation!("Elu", "alpha"),
    activation!("HardSigmoid", "alpha beta"),
    activation!("HardSwish", ""),
    activation!("LeakyRelu", "alpha"),
    activation!("Mish", ""),
    activation!("Relu", ""),
    activation!("Selu", "alpha gamma"),
    activation!("Sigmoid", ""),
    activation!("Softplus", ""),
    activation!("Softsign", ""),
    activation!("Swish", "alpha"),
    activation!("Tanh", ""),
    activation!("ThresholdedRelu", "alpha"),
    single_output("Gelu", 1, "approximate", |builder, node| {
        build_gelu(builder, node.input(0)?, is_approximate(node)?)
    }),
    single_output("GeGLU", 2, "approximate", |builder, node| {
        convert_gated_linear_unit(builder, node, |builder, x| {
            build_gelu(builder, x, is_approximate(node)?)
        })
    }),
    single_output("SwiGLU", 2, "alpha", |builder, node| {
        convert_gated_linear_unit(builder, node, |builder, x| {
            apply_activation(builder, "Swish", x, node.float_attr("alpha")?, None)
        })
    }),
    single_output("Shrink", 1, "bias lambd", convert_shrink),
];

/// Applies the activation with the ONNX operator type `name`. An `alpha` or `beta` of `None` takes
/// that operator's default. For `Selu`, `beta` is `gamma`.
pub(super) fn apply_activation(
    builder: &mut Builder,
    name: &str,
    x: Value,
    alpha: Option<f64>,
    beta: Option<f64>,
) -> Result<Value> {
    let [alpha, beta] =
        [alpha, beta].map(|value| move |default: f32| value.unwrap_or(default.into()));
    let multiply_by_gate =
        |builder: &mut Builder, x: Value, gate: Value| builder.binary(Mul, x, gate);
    let build_hard_sigmoid = |builder: &mut Builder, x: Value, slope: f64, offset: f64| {
        apply_scalar_ops(builder, x, &[(Mul, slope), (Add, offset), (Max, 0.0), (Min, 1.0)])
    };
    match name {
        "Relu" => builder.binary_scalar(Max, x, 0.0),
        "LeakyRelu" => builder.binary_scalar(Leaky, x, alpha(0.01)),
        "Sigmoid" => builder.unary(Sigmoid, x),
        "Tanh" => builder.unary(Tanh, x),
        "Softplus" => builder.unary(Softplus, x),
        _ => with_compute_dtype(builder, x, |builder, x| match name {
            "Affine" => apply_scalar_ops(builder, x, &[(Mul, alpha(1.0)), (Add, beta(0.0))]),
            "Celu" => build_elu(builder, x, alpha(1.0), alpha(1.0)),
            "Elu" => build_elu(builder, x, alpha(1.0), 1.0),
            "Selu" => {
                let elu = build_elu(builder, x, alpha(1.673_263_2), 1.0)?;
                builder.binary_scalar(Mul, elu, beta(1.050_701))
            }
            "HardSigmoid" => build_hard_sigmoid(builder, x, alpha(0.2), beta(0.5)),
            "HardSwish" => build_hard_sigmoid(builder, x, 1.0 / 6.0, 0.5)
                .and_then(|gate| multiply_by_gate(builder, x, gate)),
            "Mish" => {
                let softplus = builder.unary(Softplus, x)?;
                builder.unary(Tanh, softplus).and_then(|gate| multiply_by_gate(builder, x, gate))
            }
            "ScaledTanh" => {
                let scaled = builder.binary_scalar(Mul, x, beta(1.0))?;
                let tanh = builder.unary(Tanh, scaled)?;
                builder.binary_scalar(Mul, tanh, alpha(1.0))
            }
            "Softsign" => {
                let magnitude = builder.unary(Abs, x)?;
                let magnitude = builder.binary_scalar(Add, magnitude, 1.0)?;
                builder.binary(Div, x, magnitude)
            }
            "Swish" => {
                let scaled = builder.binary_scalar(Mul, x, alpha(1.0))?;
                builder.unary(Sigmoid, scaled).and_then(|gate| multiply_by_gate(builder, x, gate))
            }
            "ThresholdedRelu" => {
                let threshold = builder.scalar(builder.ty(x).dtype, alpha(1.0));
                let is_above = builder.binary(Less, threshold, x)?;
                select_or_fill(builder, is_above, x, 0.0)
            }
            _ => Err(Error::unsupported(format!("the activation {name:?} is not implemented"))),
        }),
    }
}

/// `max(x, 0) + output_scale * (exp(min(x, 0) / input_scale) - 1)`.
fn build_elu(
    builder: &mut Builder,
    x: Value,
    output_scale: f64,
    input_scale: f64,
) -> Result<Value> {
    let negative_part = apply_scalar_ops(builder, x, &[(Min, 0.0), (Div, input_scale)])?;
    let negative_part = builder.unary(Exp, negative_part)?;
    let negative_part =
        apply_scalar_ops(builder, negative_part, &[(Sub, 1.0), (Mul, output_scale)])?;
    let positive_part = builder.binary_scalar(Max, x, 0.0)?;
    builder.binary(Add, positive_part, negative_part)
}

fn is_approximate(node: &NodeContext<'_>) -> Result<bool> {
    node.enum_attr("approximate", &[("none", false), ("tanh", true)])
}

/// GELU, by the tanh approximation if `is_approximate`.
pub(super) fn build_gelu(builder: &mut Builder, x: Value, is_approximate: bool) -> Result<Value> {
    with_compute_dtype(builder, x, |builder, x| {
        let gate = if is_approximate {
            let square = builder.binary(Mul, x, x)?;
            let factor = apply_scalar_ops(
                builder,
                square,
                &[(Mul, 0.044715), (Add, 1.0), (Mul, FRAC_2_PI.sqrt())],
            )?;
            let inner = builder.binary(Mul, x, factor)?;
            builder.unary(Tanh, inner)?
        } else {
            let inner = builder.binary_scalar(Mul, x, FRAC_1_SQRT_2)?;
            builder.unary(Erf, inner)?
        };
        let gate = apply_scalar_ops(builder, gate, &[(Add, 1.0), (Mul, 0.5)])?;
        builder.binary(Mul, x, gate)
    })
}

/// `activation(input 0) * input 1`.
fn convert_gated_linear_unit(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    activation: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    with_compute_dtype(builder, node.input(0)?, |builder, x| {
        let gate = activation(builder, x)?;
        let value = builder.cast(node.input(1)?, builder.ty(x).dtype)?;
        builder.binary(Mul, gate, value)
    })
}

fn convert_shrink(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let x = node.input(0)?;
    let bias = node.float_attr_or("bias", 0.0)?;
    let lambda = node.float_attr_or("lambd", 0.5)?;
    ensure!(builder.ty(x).dtype.is_float(), "expected floats, got {}", builder.ty(x));
    let negated = builder.unary(Neg, x)?;
    let is_below = builder.binary_scalar(Less, x, -lambda)?;
    let is_above = builder.binary_scalar(Less, negated, -lambda)?;
    let plus_bias = builder.binary_scalar(Add, x, bias)?;
    let minus_bias = builder.binary_scalar(Sub, x, bias)?;
    let upper_part = select_or_fill(builder, is_above, minus_bias, 0.0)?;
    builder.select(is_below, plus_bias, upper_part)
}
