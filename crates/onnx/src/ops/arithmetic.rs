//! Short elementwise expressions that converters build on.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Builder, DType, Error, Result, Value};

/// Combines one or more `operands` with `function`, from left to right.
pub(super) fn fold_binary(
    builder: &mut Builder,
    function: Binary,
    operands: &[Value],
) -> Result<Value> {
    let (&first, rest) = operands
        .split_first()
        .ok_or_else(|| Error::invalid("expected at least 1 operand, got 0"))?;
    rest.iter().try_fold(first, |result, &next| builder.binary(function, result, next))
}

/// Applies each `(function, scalar)` of `steps` to `x` in order, with the scalar as the rhs.
pub(crate) fn apply_scalar_ops(
    builder: &mut Builder,
    x: Value,
    steps: &[(Binary, f64)],
) -> Result<Value> {
    steps.iter().try_fold(x, |x, &(function, scalar)| builder.binary_scalar(function, x, scalar))
}

/// Returns `function(x, y)`, or `x` if `y` is `None`.
pub(super) fn apply_optional(
    builder: &mut Builder,
    function: Binary,
    x: Value,
    y: Option<Value>,
) -> Result<Value> {
    y.map_or(Ok(x), |y| builder.binary(function, x, y))
}

/// Returns `x` where `condition` is true, and `fill` elsewhere.
pub(crate) fn select_or_fill(
    builder: &mut Builder,
    condition: Value,
    x: Value,
    fill: f64,
) -> Result<Value> {
    let fill = builder.scalar(builder.ty(x).dtype, fill);
    builder.select(condition, x, fill)
}

/// The type for intermediate results of `dtype`: `F32` for 16-bit floats, and otherwise `dtype`.
pub(super) fn get_compute_dtype(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

/// Casts `x` to its compute dtype, applies `build`, and casts the result back.
pub(super) fn with_compute_dtype(
    builder: &mut Builder,
    x: Value,
    build: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Value> {
    let dtype = builder.ty(x).dtype;
    let promoted = builder.cast(x, get_compute_dtype(dtype))?;
    let result = build(builder, promoted)?;
    builder.cast(result, dtype)
}
