//! The `com.microsoft` contrib operators that ONNX Runtime's optimizers and quantizers emit.

mod attention;
mod quantized;

use pulsenn_graph::op::Binary::{Add, Max, Min, Mul};
use pulsenn_graph::{Builder, DType, Result, Value};

use super::activation::{apply_activation, build_gelu};
use super::arithmetic::{apply_optional, apply_scalar_ops};
use super::convolution::convert_conv;
use super::matmul::{build_scaled_matmul, convert_gemm};
use super::normalization::{build_norm_statistics, build_normalization};
use super::{Operator, multi_output, single_output};
use crate::import::{NodeContext, reject_attribute};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("com.microsoft.Gelu", 1, "", |builder, node| {
        build_gelu(builder, node.input(0)?, false)
    }),
    single_output("com.microsoft.BiasGelu", 2, "", |builder, node| {
        convert_bias_gelu(builder, node, false)
    }),
    single_output("com.microsoft.FastGelu", 2, "", |builder, node| {
        convert_bias_gelu(builder, node, true)
    }),
    single_output("com.microsoft.QuickGelu", 1, "alpha", |builder, node| {
        let alpha = node.float_attr_or("alpha", 1.702)?;
        apply_activation(builder, "Swish", node.input(0)?, Some(alpha), None)
    }),
    single_output(
        "com.microsoft.FusedConv",
        4,
        "activation activation_params auto_pad dilations group kernel_shape pads strides",
        convert_fused_conv,
    ),
    single_output(
        "com.microsoft.FusedGemm",
        3,
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
        convert_fused_gemm,
    ),
    single_output(
        "com.microsoft.FusedMatMul",
        2,
        "alpha transA transB transBatchA transBatchB",
        convert_fused_matmul,
    ),
    multi_output("com.microsoft.SkipLayerNormalization", 5, "epsilon", |builder, node| {
        convert_skip_layer_norm(builder, node, true)
    }),
    multi_output(
        "com.microsoft.SkipSimplifiedLayerNormalization",
        4,
        "epsilon",
        |builder, node| convert_skip_layer_norm(builder, node, false),
    ),
    // `accuracy_level` permits lower-precision arithmetic, and never requires it.
    single_output(
        "com.microsoft.MatMulNBits",
        6,
        "K N accuracy_level bits block_size weight_prepacked",
        quantized::convert_matmul_n_bits,
    ),
    single_output(
        "com.microsoft.GatherBlockQuantized",
        4,
        "bits block_size gather_axis quantize_axis",
        quantized::convert_gather_block_quantized,
    ),
    single_output(
        "com.microsoft.MatMulIntegerToFloat",
        7,
        "",
        quantized::convert_matmul_integer_to_float,
    ),
    single_output(
        "com.microsoft.DynamicQuantizeMatMul",
        5,
        "",
        quantized::convert_dynamic_quantize_matmul,
    ),
    multi_output(
        "com.microsoft.DynamicQuantizeLSTM",
        12,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget",
        quantized::convert_dynamic_quantize_lstm,
    ),
    single_output(
        "com.microsoft.RotaryEmbedding",
        4,
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        attention::convert_rotary_embedding,
    ),
    multi_output(
        "com.microsoft.MultiHeadAttention",
        8,
        "mask_filter_value num_heads scale unidirectional",
        attention::convert_multi_head_attention,
    ),
    multi_output(
        "com.microsoft.GroupQueryAttention",
        17,
        "causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads \
         local_window_size num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved \
         scale sliding_window_cache smooth_softmax softcap v_quant_type",
        attention::convert_group_query_attention,
    ),
];

/// Rejects a positive value of the attribute `name`, which would enable an unimplemented feature.
fn ensure_disabled(node: &NodeContext<'_>, name: &str) -> Result<()> {
    match node.int_attr(name)? {
        Some(value @ 1..) => Err(reject_attribute(name, value)),
        _ => Ok(()),
    }
}

fn convert_bias_gelu(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    is_approximate: bool,
) -> Result<Value> {
    let x = apply_optional(builder, Add, node.input(0)?, node.optional_input(1)?)?;
    build_gelu(builder, x, is_approximate)
}

fn convert_fused_conv(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let y = convert_conv(builder, node)?;
    let y = apply_optional(builder, Add, y, node.optional_input(3)?)?;
    let parameters = node.floats_attr("activation_params")?.unwrap_or_default();
    let parameters = [0, 1].map(|index| parameters.get(index).copied().map(f64::from));
    match (node.string_attr("activation")?, parameters) {
        (None | Some(""), _) => Ok(y),
        (Some("Clip"), [Some(min), Some(max)]) => {
            apply_scalar_ops(builder, y, &[(Max, min), (Min, max)])
        }
        (Some(name), [alpha, beta]) => apply_activation(builder, name, y, alpha, beta),
    }
}

fn convert_fused_gemm(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let y = convert_gemm(builder, node)?;
    let name = node.required_attr("activation", NodeContext::string_attr)?;
    let beta_name = if name == "Selu" { "activation_gamma" } else { "activation_beta" };
    let (alpha, beta) = (node.float_attr("activation_alpha")?, node.float_attr(beta_name)?);
    apply_activation(builder, name, y, alpha, beta)
}

fn convert_fused_matmul(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let mut operands = [node.input(0)?, node.input(1)?];
    for (x, name) in operands.iter_mut().zip(["transBatchA", "transBatchB"]) {
        if node.bool_attr_or(name, false)? {
            *x = builder.move_axis(*x, 0, builder.ty(*x).rank().saturating_sub(2))?;
        }
    }
    build_scaled_matmul(builder, node, operands)
}

/// Layer normalization of `input + skip + bias` if `center`, and RMS normalization otherwise.
fn convert_skip_layer_norm(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    center: bool,
) -> Result<Vec<Value>> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let (axis, epsilon) = (shape.len() - 1, node.float_attr_or("epsilon", 1e-12)?);
    let beta = if center { node.optional_input(3)? } else { None };
    let sum = builder.binary(Add, x, node.input(1)?)?;
    let sum = apply_optional(builder, Add, sum, node.optional_input(3 + usize::from(center))?)?;
    let normalized = build_normalization(builder, sum, axis, center, epsilon)?;
    let scaled = builder.binary(Mul, normalized, node.input(2)?)?;
    let [mean, inverse_std] = match node.has_output(1) || node.has_output(2) {
        true => build_norm_statistics(builder, sum, axis, center, epsilon, DType::F32)?,
        false => [sum; 2],
    };
    Ok(vec![apply_optional(builder, Add, scaled, beta)?, mean, inverse_std, sum])
}
