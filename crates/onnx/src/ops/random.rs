//! Random operators, each built on a [`RandomInput`].

use std::f64::consts::TAU;

use fastrand::Rng;
use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{Builder, DType, Dim, Op, Result, Type, Value};

use super::{Operator, single_output};
use crate::RandomInput;
use crate::import::{NodeContext, require_size};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("RandomNormal", 0, "dtype mean scale seed shape", convert_random_normal),
    single_output("RandomNormalLike", 1, "dtype mean scale seed", convert_random_normal),
    single_output("RandomUniform", 0, "dtype high low seed shape", convert_random_uniform),
    single_output("RandomUniformLike", 1, "dtype high low seed", convert_random_uniform),
    single_output("Bernoulli", 1, "dtype seed", convert_bernoulli),
    single_output("Multinomial", 1, "dtype sample_size seed", convert_multinomial),
];

/// The type of input 0, or else of the `shape` attribute, with the `dtype` attribute applied.
fn infer_output_type(builder: &Builder, node: &NodeContext<'_>) -> Result<Type> {
    let ty = match node.optional_input(0)? {
        Some(x) => builder.ty(x).clone(),
        None => {
            let shape = node.required_attr("shape", NodeContext::ints_attr)?;
            Type::new(DType::F32, shape.iter().copied())
        }
    };
    Ok(ty.with_dtype(node.dtype_attr("dtype")?.unwrap_or(ty.dtype)))
}

/// Samples `[0, 1)` uniformly. The result stays below 1 when it is rounded to `f32`.
fn sample_unit_interval(rng: &mut Rng) -> f64 {
    rng.f32().into()
}

fn add_random_tensor(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    ty: Type,
    sample: impl Fn(&mut Rng) -> f64 + Send + Sync + 'static,
) -> Result<Value> {
    node.context.add_random_input(builder, RandomInput::new(node, ty, sample)?)
}

/// Uses the Box-Muller transform.
fn convert_random_normal(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (mean, scale) = (node.float_attr_or("mean", 0.0)?, node.float_attr_or("scale", 1.0)?);
    add_random_tensor(builder, node, infer_output_type(builder, node)?, move |rng| {
        mean + scale * (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
    })
}

fn convert_random_uniform(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (low, high) = (node.float_attr_or("low", 0.0)?, node.float_attr_or("high", 1.0)?);
    add_random_tensor(builder, node, infer_output_type(builder, node)?, move |rng| {
        low + (high - low) * sample_unit_interval(rng)
    })
}

fn convert_bernoulli(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let probabilities = builder.cast(node.input(0)?, DType::F32)?;
    let ty = infer_output_type(builder, node)?;
    let uniform =
        add_random_tensor(builder, node, ty.with_dtype(DType::F32), sample_unit_interval)?;
    let is_success = builder.binary(Binary::Less, uniform, probabilities)?;
    builder.cast(is_success, ty.dtype)
}

/// Inverse transform sampling: the class is the number of CDF entries at or below a uniform sample.
fn convert_multinomial(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (logits, [batch_size, class_count]) = node.input_with_rank(builder, 0)?;
    let sample_count = Dim::from(node.positive_attr("sample_size")?.unwrap_or(1));
    let ty = Type::new(builder.ty(logits).dtype, [batch_size, 1.into(), sample_count]);
    let uniform = add_random_tensor(builder, node, ty, sample_unit_interval)?;
    let probabilities = builder.add(Op::Softmax { axis: 1, log: false }, &[logits])?;
    let cdf = builder.add(Op::CumSum { axis: 1 }, &[probabilities])?;
    let cdf = builder.unsqueeze(cdf, 2)?;
    let is_below = builder.binary(Binary::LessOrEqual, cdf, uniform)?;
    let is_below = builder.cast(is_below, node.dtype_attr("dtype")?.unwrap_or(DType::I32))?;
    let class = builder.reduce(Reduction::Sum, is_below, &[1])?;
    let last_class = require_size(&class_count)? as f64 - 1.0;
    let class = builder.binary_scalar(Binary::Min, class, last_class)?;
    builder.squeeze(class, 1)
}
