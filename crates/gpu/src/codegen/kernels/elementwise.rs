//! Stores an expression: fused elementwise operators, copies, gathers and resizing.

use super::THREAD_COUNT;
use crate::Capabilities;
use crate::codegen::builder::ShaderBuilder;
use crate::codegen::{Kernel, KernelStats};
use crate::ir::Dispatch;

pub(super) fn generate_elementwise(capabilities: Capabilities, dispatch: &Dispatch) -> Kernel {
    let value = &dispatch.operands[0];
    let (element_count, dtype) = (value.element_count(), value.dtype());
    let lane_count = if element_count.is_multiple_of(4) || dtype.size() < 4 { 4 } else { 1 };
    let mut shader = ShaderBuilder::new(capabilities, THREAD_COUNT);
    let index = shader.emit_let(format!("(group * {THREAD_COUNT}u + thread) * {lane_count}u"));
    let axes: Vec<_> = (0..value.shape.len()).collect();
    let point = shader.emit_point(&value.shape, &[(&index, &axes)]);
    let points = shader.emit_lanes(&point, 0, lane_count);
    let values: Vec<_> = points.iter().map(|point| shader.emit_element(value, point)).collect();
    shader.emit_store(&dispatch.outputs[0], dtype, &points, &values);
    let name = format!("elementwise {dtype}{:?}", value.shape);
    let workgroup_count = element_count.div_ceil(THREAD_COUNT * lane_count);
    shader.into_kernel(KernelStats::for_memory_bound(
        name,
        0,
        element_count as u64,
        workgroup_count,
    ))
}
