//! Operators on the bit representation of elements.

use pulsenn_graph::op::Binary::{Div, Mod, Mul};
use pulsenn_graph::op::{PadMode, Reduction};
use pulsenn_graph::{Builder, DType, Error, Relation, Result, Tensor, TensorView, Value, ensure};

use super::{Operator, single_output};
use crate::import::{NodeContext, reject_attribute};

pub(super) const OPERATORS: &[Operator] = &[
    single_output("BitCast", 1, "to", convert_bit_cast),
    single_output("Pack", 1, "axis bits group_size output_type radix", convert_pack),
    single_output("Unpack", 2, "axis bits group_size radix", convert_unpack),
];

fn convert_bit_cast(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (x, target_dtype) = (node.input(0)?, node.required_attr("to", NodeContext::dtype_attr)?);
    let source_dtype = builder.ty(x).dtype;
    ensure!(
        source_dtype.size() == target_dtype.size(),
        "{source_dtype} and {target_dtype} have different bit widths"
    );
    if source_dtype == target_dtype || !(source_dtype.is_float() || target_dtype.is_float()) {
        return builder.cast(x, target_dtype);
    }
    // Evaluated at import, since no arithmetic preserves the payload of a NaN.
    let contents = node.constant_input(builder, 0)?;
    Ok(builder.constant(
        TensorView::from_bytes(target_dtype, contents.shape(), contents.bytes())?.to_tensor(),
    ))
}

/// Integers as `digit_count` digits in `base`, least significant digit first.
#[derive(Clone, Copy)]
struct PositionalFormat {
    base: i64,
    digit_count: usize,
}

impl PositionalFormat {
    /// The format of one group of values, and the binary format that stores such a group.
    fn from_attributes(node: &NodeContext<'_>) -> Result<[PositionalFormat; 2]> {
        let (base, digit_count) = match [
            node.positive_attr("bits")?,
            node.positive_attr("radix")?,
            node.positive_attr("group_size")?,
        ] {
            [Some(bits @ ..=8), None, None] => (1 << bits, 1),
            [None, Some(radix @ 2..=256), Some(digit_count)] => (radix as i64, digit_count),
            _ => return Err(Error::invalid("expected bits up to 8, or radix and group_size")),
        };
        let group_range = base
            .checked_pow(digit_count as u32)
            .ok_or_else(|| reject_attribute("group_size", digit_count))?;
        Ok([
            PositionalFormat { base, digit_count },
            PositionalFormat { base: 2, digit_count: (group_range - 1).ilog2() as usize + 1 },
        ])
    }

    fn from_dtype(dtype: DType) -> Result<PositionalFormat> {
        ensure!(matches!(dtype, DType::U8 | DType::U32), "expected uint8 or uint32, got {dtype}");
        Ok(PositionalFormat { base: 2, digit_count: 8 * dtype.size() })
    }

    fn build_place_values(self, builder: &mut Builder) -> Value {
        builder.constant(Tensor::from_elements(
            &[self.digit_count],
            (0..).map(|exponent| self.base.pow(exponent)).take(self.digit_count),
        ))
    }

    /// Replaces each integer along the last axis of `x` by its digits.
    fn split_digits(self, builder: &mut Builder, x: Value) -> Result<Value> {
        let (rank, place_values) = (builder.ty(x).rank(), self.build_place_values(builder));
        let len = &builder.shape(x)[rank - 1] * self.digit_count;
        let x = builder.unsqueeze(x, rank)?;
        let shifted = builder.binary(Div, x, place_values)?;
        let digits = builder.binary_scalar(Mod, shifted, self.base as f64)?;
        builder.reshape_axes(digits, rank - 1..rank + 1, [len])
    }

    /// The inverse of [`split_digits`](Self::split_digits). Missing trailing digits are zero.
    fn join_digits(self, builder: &mut Builder, x: Value) -> Result<Value> {
        let last_axis = builder.ty(x).rank() - 1;
        let place_values = self.build_place_values(builder);
        let len = builder.shape(x)[last_axis].clone();
        let integer_count = builder.shape(x)[last_axis].div_ceil(self.digit_count);
        let x = builder.pad(
            x,
            last_axis,
            0,
            &integer_count * self.digit_count - len,
            PadMode::Constant(0.0),
        )?;
        let x = builder.reshape_axes(
            x,
            last_axis..last_axis + 1,
            [integer_count, self.digit_count.into()],
        )?;
        let terms = builder.binary(Mul, x, place_values)?;
        let sums = builder.reduce(Reduction::Sum, terms, &[last_axis + 1])?;
        builder.squeeze(sums, last_axis + 1)
    }
}

/// Returns input 0 as `I64` with the node's `axis` moved last, that axis, and the last axis.
fn move_packed_axis_last(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<(Value, usize, usize)> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 1)?;
    let (x, axis) = (builder.cast(x, DType::I64)?, node.axis_attr(-1, shape.len())?);
    Ok((builder.move_axis(x, axis, shape.len() - 1)?, axis, shape.len() - 1))
}

fn convert_pack(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let [value_format, bit_format] = PositionalFormat::from_attributes(node)?;
    let dtype = node.dtype_attr("output_type")?.unwrap_or(DType::U8);
    let (mut x, axis, last_axis) = move_packed_axis_last(builder, node)?;
    x = value_format.join_digits(builder, x)?;
    x = bit_format.split_digits(builder, x)?;
    x = PositionalFormat::from_dtype(dtype)?.join_digits(builder, x)?;
    x = builder.cast(x, dtype)?;
    builder.move_axis(x, last_axis, axis)
}

fn convert_unpack(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let [value_format, bit_format] = PositionalFormat::from_attributes(node)?;
    let element_format = PositionalFormat::from_dtype(builder.ty(node.input(0)?).dtype)?;
    let (mut x, axis, last_axis) = move_packed_axis_last(builder, node)?;
    let value_count = node.dim_input(builder, 1)?;
    let used_bit_count = value_count.div_ceil(value_format.digit_count) * bit_format.digit_count;
    builder.assume(
        used_bit_count.div_ceil(element_format.digit_count) - &builder.shape(x)[last_axis],
        Relation::Zero,
    )?;
    x = element_format.split_digits(builder, x)?;
    x = builder.slice(x, last_axis, 0, used_bit_count)?;
    x = bit_format.join_digits(builder, x)?;
    x = value_format.split_digits(builder, x)?;
    x = builder.slice(x, last_axis, 0, value_count)?;
    x = builder.cast(x, DType::U8)?;
    builder.move_axis(x, last_axis, axis)
}
