//! ONNX values: tensors, sequences and optionals. Only tensors exist in the imported graph.

use std::rc::Rc;

use pulsenn_graph::{Error, Result, Value};

use crate::load::Bits;

/// The value that an ONNX name is bound to during an import.
#[derive(Clone, Default)]
pub(crate) enum OnnxValue {
    /// An empty optional or an omitted input. A non-empty optional is represented by its element.
    #[default]
    Absent,
    Tensor(Value),
    /// A tensor of integers with the given bit width, stored as one byte for each element.
    SubByte(Value, u8),
    Sequence(Rc<Vec<Value>>),
    /// A sequence stored as one tensor, whose leading axis may be symbolic.
    StackedSequence(Value),
    /// A loop-carried sequence inside the loop body, which may only append to it.
    LoopSequence {
        state_index: usize,
        /// The elements that the current iteration has appended.
        appended: Vec<Value>,
    },
}

impl OnnxValue {
    /// A tensor, of sub-byte integers if `bits` is `Some`.
    pub(super) fn new(value: Value, bits: Bits) -> Self {
        bits.map_or(Self::Tensor(value), |bits| Self::SubByte(value, bits))
    }

    /// Returns the graph value of an ordinary tensor, and an error for any other variant.
    pub fn to_tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::SubByte(_, bits) => {
                Err(Error::invalid(format!("{bits}-bit integers can only be moved and converted")))
            }
            Self::Absent => Err(Error::invalid("expected a tensor, got no value")),
            _ => Err(Error::invalid("expected a tensor, got a sequence")),
        }
    }

    /// The graph values that `self` refers to.
    pub(super) fn graph_values(&self) -> &[Value] {
        match self {
            Self::Absent => &[],
            Self::Tensor(value) | Self::SubByte(value, _) | Self::StackedSequence(value) => {
                std::slice::from_ref(value)
            }
            Self::Sequence(values) => values,
            Self::LoopSequence { appended, .. } => appended,
        }
    }
}
