//! Operand packing: the lhs at run time, and one prepacked rhs layout per weight type.

pub(crate) mod lhs;
pub(crate) mod rhs_dot;
pub(crate) mod rhs_f32;
pub(crate) mod rhs_int4;
pub(crate) mod rhs_weight_only;
