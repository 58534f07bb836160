//! Decides when a run may flush denormal numbers to zero.
//!
//! A decaying state passes through the denormals, where many CPUs are a hundred times slower, so runs
//! flush by default. That would turn an epsilon such as 1e-38 into zero, and its logarithm into -inf.

use pulsenn_graph::op::PadMode;
use pulsenn_graph::{DType, Graph, Op, Value};
use pulsenn_kernels::FlushDenormals;

/// The conditions under which a program computes with denormals.
#[derive(Default)]
pub(crate) struct DenormalPolicy {
    /// Whether the model has a denormal constant that decides a result.
    pub has_denormal_constant: bool,
    /// The indices of the `f32` inputs whose denormals would decide a result.
    pub sensitive_inputs: Vec<usize>,
    /// The sorted indices of the RNN steps, which always flush: their gates have no singularity.
    pub rnn_steps: Vec<usize>,
}

impl DenormalPolicy {
    /// Whether a run must preserve denormals. `get_input` returns the bytes of an input by its index.
    #[inline]
    pub fn should_preserve<'a>(&self, get_input: impl Fn(usize) -> &'a [u8]) -> bool {
        self.has_denormal_constant
            || self.sensitive_inputs.iter().any(|&index| contains_denormal(get_input(index)))
    }

    /// Sets the thread's mode for step `step_index` of a run that preserves denormals.
    #[cold]
    pub fn set_mode(&self, step_index: usize) -> FlushDenormals {
        FlushDenormals::set_enabled(self.rnn_steps.binary_search(&step_index).is_ok())
    }
}

/// Tests the bits of the `f32`s in `bytes`, which works in any floating-point mode and vectorizes.
fn contains_denormal(bytes: &[u8]) -> bool {
    let is_denormal = |&bytes: &[u8; 4]| {
        (u32::from_ne_bytes(bytes) << 1).wrapping_sub(1) < (f32::MIN_POSITIVE.to_bits() << 1) - 1
    };
    bytes.as_chunks().0.iter().fold(false, |has_any, bytes| has_any | is_denormal(bytes))
}

/// Whether `number` is not zero, and too small for a normal `f32`.
fn is_below_normal_range(number: f64) -> bool {
    number != 0.0 && number.abs() < f32::MIN_POSITIVE.into()
}

/// Whether `graph` has a denormal scalar or attribute, or a denormal in an elementwise constant that
/// `is_singular` marks. The weights of a GEMM do not count: training leaves denormals in dead channels.
pub(crate) fn has_denormal_constant(graph: &Graph, is_singular: &[bool]) -> bool {
    let is_denormal = |&value: &Value| {
        graph.as_constant(value).is_some_and(|tensor| match tensor.len() {
            1 => tensor.dtype().is_float() && is_below_normal_range(tensor.to_f64s()[0]),
            _ => {
                let is_relevant = is_singular[value.index()] && tensor.dtype() == DType::F32;
                is_relevant && contains_denormal(tensor.load_transient().bytes())
            }
        })
    };
    graph.nodes().iter().any(|node| match node.op {
        Op::Normalize { epsilon, .. } => is_below_normal_range(epsilon.into()),
        Op::Pad { mode: PadMode::Constant(number), .. } => is_below_normal_range(number),
        Op::Binary(_) | Op::Select | Op::Expand(_) | Op::Concat { .. } => {
            node.inputs.iter().any(is_denormal)
        }
        Op::Scan(_) | Op::If { .. } => {
            let is_singular = crate::singularities::find_singular_operands;
            node.inputs.iter().any(is_denormal)
                || node.op.bodies().any(|body| has_denormal_constant(body, &is_singular(body)))
        }
        _ => false,
    })
}

/// The indices of the `f32` inputs of `graph` that `is_singular` marks, except those among `states`.
pub(crate) fn find_sensitive_inputs(
    graph: &Graph,
    is_singular: &[bool],
    states: &[(usize, usize)],
) -> Vec<usize> {
    let is_sensitive = |&index: &usize| {
        let value = graph.inputs()[index].value;
        is_singular[value.index()]
            && graph.ty(value).dtype == DType::F32
            && states.iter().all(|&(input_index, _)| input_index != index)
    };
    (0..graph.inputs().len()).filter(is_sensitive).collect()
}
