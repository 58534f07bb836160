//! The dispatch IR, at which lowering ends. It is plain data, and contains no shader text.

mod affine_map;
mod analysis;
mod buffer;
mod dispatch;
mod expression;
mod view_ops;

use std::ops::Range;

use pulsenn_graph::{DType, Origin};

pub(crate) use self::affine_map::{AffineMap, CoalescedAxis};
pub(crate) use self::buffer::{
    BINDING_ALIGNMENT, Buffer, StorageClass, WeightPacking, align_binding, pad_to_vector,
};
pub(crate) use self::dispatch::{
    AttentionOp, AttentionSizes, AttentionWeights, Dispatch, GemmAxes, GemmOp, GemmTile,
    INT8_KEY_BLOCK, INT8_MIN_ABS_MAX, INT8_ZERO_POINT, KernelOp, ReduceKind, ReduceOp,
};
pub(crate) use self::expression::{Expression, Term, TermKind};
pub(crate) use self::view_ops::Window;
use crate::HostFunction;

/// A lowered graph, whose buffers have no addresses yet.
#[derive(Default)]
pub(crate) struct Module {
    pub steps: Vec<Step>,
    /// The byte range of each graph input in the arena. It is empty for a state.
    pub inputs: Vec<Range<usize>>,
    pub input_bytes: usize,
    /// `None` for a state, or for an output without elements.
    pub outputs: Vec<Option<Buffer>>,
    /// The byte range of each state in the state buffer.
    pub states: Vec<Range<usize>>,
    pub state_bytes: usize,
    pub state_updates: Vec<StateUpdate>,
}

/// A copy into the state buffer at the end of each run.
pub(crate) struct StateUpdate {
    pub source: Buffer,
    pub byte_offset: usize,
}

pub(crate) struct Step {
    pub origin: Origin,
    pub kind: StepKind,
}

pub(crate) enum StepKind {
    Dispatch(Dispatch),
    Host(HostCall),
}

/// A node without a GPU kernel, which runs on the CPU.
pub(crate) struct HostCall {
    /// The name in profiles.
    pub name: String,
    pub function: HostFunction,
    pub inputs: Vec<DenseTensor>,
    pub outputs: Vec<Buffer>,
}

/// A tensor in row-major order that fills `buffer`.
pub(crate) struct DenseTensor {
    pub buffer: Buffer,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl StepKind {
    /// The buffers that the step reads or writes.
    pub fn collect_buffers(&self) -> Vec<&Buffer> {
        match self {
            Self::Dispatch(dispatch) => dispatch.collect_buffers(),
            Self::Host(call) => {
                call.inputs.iter().map(|input| &input.buffer).chain(&call.outputs).collect()
            }
        }
    }
}
