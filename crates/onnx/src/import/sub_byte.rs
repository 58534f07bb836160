//! 4-bit and 2-bit integers, which the graph stores as one byte for each element.

use pulsenn_graph::op::Binary::{Add, Equal, Mod, Sub};
use pulsenn_graph::{Builder, DType, Result, Value};

use super::{NodeContext, OnnxValue};
use crate::load::{self, Attribute, Bits};
use crate::ops::{apply_scalar_ops, select_or_fill};

/// If the operator of `node` supports sub-byte integers, sets `node.output_bits` and presents the
/// sub-byte inputs as byte tensors. Other operators reject such inputs when they read them.
pub(super) fn propagate_bit_width(node: &mut NodeContext<'_>) -> Result<()> {
    let get_input_bits = |index: usize| match node.onnx_input(index) {
        OnnxValue::SubByte(_, bits) => Some(*bits),
        _ => None,
    };
    let get_attribute_bits = |name: &str| match node.int_attr(name)? {
        None | Some(0) => Ok(None),
        Some(code) => load::parse_element_type(code).map(|(_, bits)| bits),
    };
    node.output_bits = match node.definition.operator.name {
        "Cast" => get_attribute_bits("to")?,
        "CastLike" => get_input_bits(1),
        "QuantizeLinear" if node.has_input(2) => get_input_bits(2),
        "QuantizeLinear" => get_attribute_bits("output_dtype")?,
        "Constant" => match node.definition.attributes.first() {
            Some((_, Attribute::Tensor(_, bits))) => *bits,
            _ => None,
        },
        "DequantizeLinear" | "Shape" | "Size" => None,
        "Concat" | "Expand" | "Flatten" | "Gather" | "Reshape" | "Slice" | "Split" | "Squeeze"
        | "Transpose" | "Unsqueeze" => get_input_bits(0),
        _ => return Ok(()),
    };
    for input in &mut node.inputs {
        if let OnnxValue::SubByte(value, _) = *input {
            *input = OnnxValue::Tensor(value);
        }
    }
    Ok(())
}

/// Returns the minimum and maximum of the integer type `dtype`, restricted to `bits` if `Some`.
pub(crate) fn get_integer_range(dtype: DType, bits: Bits) -> (f64, f64) {
    let value_count = 2f64.powi(bits.map_or(8 * dtype.size() as i32, i32::from));
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let min = if is_signed { -value_count / 2.0 } else { 0.0 };
    (min, min + value_count - 1.0)
}

/// Casts `x` to `dtype`. If `bits` is `Some`, an integer wraps to that width, and an out-of-range
/// float, for which ONNX defines no result, becomes 0 as in `ml_dtypes`.
pub(crate) fn cast_to_element_type(
    builder: &mut Builder,
    mut x: Value,
    dtype: DType,
    bits: Bits,
) -> Result<Value> {
    if bits.is_some() {
        let (min, max) = get_integer_range(dtype, bits);
        let is_float = builder.ty(x).dtype.is_float();
        let integer = builder.cast(x, DType::I64)?;
        x = apply_scalar_ops(builder, integer, &[(Sub, min), (Mod, max - min + 1.0), (Add, min)])?;
        if is_float {
            let is_in_range = builder.binary(Equal, x, integer)?;
            x = select_or_fill(builder, is_in_range, x, 0.0)?;
        }
    }
    builder.cast(x, dtype)
}
