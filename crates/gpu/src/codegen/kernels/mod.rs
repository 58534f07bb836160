//! The kernel templates. Each emits its loops around the expressions of a dispatch.

mod all_reduce;
mod attention;
mod cooperative_matrix;
mod elementwise;
mod gemm;
mod reduce;
mod register_tile;
mod rnn;
mod serial;
mod shared_tile;

use super::builder::ShaderBuilder;
use super::indexing::Point;
use super::{Kernel, KernelStats};
use crate::Capabilities;
use crate::ir::{Dispatch, KernelOp};

/// The default workgroup size: WebGPU's default limit, and a multiple of every subgroup size.
const THREAD_COUNT: usize = 256;
/// The cost of evaluating one element of a memory-bound kernel, relative to one GEMM flop.
const COST_PER_ELEMENT: u64 = 128;

pub(crate) fn generate_kernel(capabilities: Capabilities, dispatch: &Dispatch) -> Kernel {
    match &dispatch.op {
        KernelOp::Elementwise => elementwise::generate_elementwise(capabilities, dispatch),
        KernelOp::Reduce(op) => reduce::generate_reduce(capabilities, dispatch, op),
        KernelOp::Gemm(op) => gemm::generate_gemm(capabilities, dispatch, op),
        KernelOp::Attention(op) => attention::generate_attention(capabilities, dispatch, op),
        &KernelOp::Rnn { cell, reverse } => {
            rnn::generate_rnn(capabilities, dispatch, cell, reverse)
        }
        KernelOp::CumSum => serial::generate_cumsum(capabilities, dispatch),
        &KernelOp::TopK { k, largest } => {
            serial::generate_top_k(capabilities, dispatch, k, largest)
        }
        &KernelOp::Scatter { row_count, combine } => {
            serial::generate_scatter(capabilities, dispatch, row_count, combine)
        }
    }
}

impl KernelStats {
    fn for_compute_bound(name: String, flops: u64, workgroup_count: usize) -> Self {
        Self { name, flops, cost: flops, workgroup_count }
    }

    fn for_memory_bound(
        name: String,
        flops: u64,
        element_count: u64,
        workgroup_count: usize,
    ) -> Self {
        Self { name, flops, cost: element_count * COST_PER_ELEMENT, workgroup_count }
    }
}

/// Applies the epilogue of `dispatch` to one of `accumulators` per point, and stores the results.
fn emit_epilogue(
    shader: &mut ShaderBuilder,
    dispatch: &Dispatch,
    points: &[Point],
    accumulators: &[String],
) {
    let epilogue = dispatch.epilogue.as_ref().expect("deferred dispatches have an epilogue");
    let emit_value = |(point, accumulator): (&Point, &String)| {
        shader.emit_element_with(epilogue, point, vec![accumulator.clone()])
    };
    let values: Vec<_> = points.iter().zip(accumulators).map(emit_value).collect();
    shader.emit_store(&dispatch.outputs[0], epilogue.dtype(), points, &values);
}

/// [`emit_epilogue`] for the WGSL `vec4` named `vector`, at the variables `batch`, `row` and
/// `column`. `axes` are the axes of the result that each of those ranges over.
fn emit_vector_epilogue(
    shader: &mut ShaderBuilder,
    dispatch: &Dispatch,
    axes: [&[usize]; 3],
    vector: &str,
) {
    let groups = [("batch", axes[0]), ("row", axes[1]), ("column", axes[2])];
    let point = shader.emit_point(&dispatch.result_shape(), &groups);
    let points = shader.emit_lanes(&point, 2, 4);
    emit_epilogue(shader, dispatch, &points, &[0, 1, 2, 3].map(|lane| format!("{vector}[{lane}]")));
}
