//! Kernels in which each thread loops over one row or column in order.

use pulsenn_graph::DType;
use pulsenn_graph::op::Binary;

use super::THREAD_COUNT;
use crate::Capabilities;
use crate::codegen::arithmetic::format_binary;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::indexing::Point;
use crate::codegen::{Kernel, KernelStats};
use crate::ir::{AffineMap, Dispatch};

/// A shader that has declared `global_index`, the thread's index in the dispatch.
fn start_shader(capabilities: Capabilities) -> ShaderBuilder {
    let mut shader = ShaderBuilder::new(capabilities, THREAD_COUNT);
    emit!(shader, "let global_index = group * {THREAD_COUNT}u + thread;");
    shader
}

fn emit_matrix_point(
    shader: &mut ShaderBuilder,
    shape: &[usize],
    row: &str,
    column: &str,
) -> Point {
    shader.emit_point(shape, &[(row, &[0]), (column, &[1])])
}

/// Loops `index` over `0..len`.
fn emit_loop(shader: &mut ShaderBuilder, len: usize, emit_body: impl FnOnce(&mut ShaderBuilder)) {
    let len = shader.add_parameter(len);
    shader.emit_block(&format!("for (var index = 0u; index < {len}; index++)"), emit_body);
}

pub(super) fn generate_cumsum(capabilities: Capabilities, dispatch: &Dispatch) -> Kernel {
    let (mut shader, x) = (start_shader(capabilities), &dispatch.operands[0]);
    let zero = shader.format_constant(x.dtype(), 0);
    let sum = shader.emit_var(&zero);
    emit_loop(&mut shader, x.shape[0], |shader| {
        let point = emit_matrix_point(shader, &x.shape, "index", "global_index");
        let term = shader.emit_element(x, &point);
        emit!(shader, "{sum} = {};", format_binary(Binary::Add, x.dtype(), &sum, &term));
        shader.emit_store(&dispatch.outputs[0], x.dtype(), &[point], &[sum]);
    });
    let (name, element_count) = (format!("cumsum {:?}", x.shape), x.element_count() as u64);
    let workgroup_count = x.shape[1].div_ceil(THREAD_COUNT);
    shader.into_kernel(KernelStats::for_memory_bound(
        name,
        element_count,
        element_count,
        workgroup_count,
    ))
}

/// Each thread computes the rank of one element, by comparing it with its whole row.
pub(super) fn generate_top_k(
    capabilities: Capabilities,
    dispatch: &Dispatch,
    k: usize,
    largest: bool,
) -> Kernel {
    let (mut shader, x) = (start_shader(capabilities), &dispatch.operands[0]);
    let row_len = shader.add_parameter(x.shape[1]);
    emit!(
        shader,
        "let row = global_index / {row_len};\nlet column = global_index % {row_len};\nvar rank = 0u;"
    );
    // NaN ranks above every number.
    let format_less = |lhs: &str, rhs: &str| {
        let is_less = format!("({} != 0)", format_binary(Binary::Less, x.dtype(), lhs, rhs));
        match x.dtype() {
            DType::F32 => format!("(!is_nan({lhs}) & (is_nan({rhs}) | {is_less}))"),
            _ => is_less,
        }
    };
    let point = emit_matrix_point(&mut shader, &x.shape, "row", "column");
    let value = shader.emit_element(x, &point);
    emit_loop(&mut shader, x.shape[1], |shader| {
        let point = emit_matrix_point(shader, &x.shape, "row", "index");
        let other = shader.emit_element(x, &point);
        let [lhs, rhs] = if largest { [&value, &other] } else { [&other, &value] };
        let (ranks_after, ranks_before) = (format_less(lhs, rhs), format_less(rhs, lhs));
        emit!(shader, "rank += u32({ranks_after} | (!{ranks_before} & (index < column)));");
    });
    let point = emit_matrix_point(&mut shader, &[x.shape[0], k], "row", "rank");
    shader.emit_store(&dispatch.outputs[0], DType::I32, &[point], &["i32(column)".into()]);
    let name = format!("top {k} of {:?}", x.shape);
    let comparison_count = x.element_count() as u64 * x.shape[1] as u64;
    let workgroup_count = x.element_count().div_ceil(THREAD_COUNT);
    shader.into_kernel(KernelStats::for_memory_bound(name, 0, comparison_count, workgroup_count))
}

/// Each thread takes one column, so that updates of the same row are applied in order.
pub(super) fn generate_scatter(
    capabilities: Capabilities,
    dispatch: &Dispatch,
    row_count: usize,
    combine: Option<Binary>,
) -> Kernel {
    let (rows, updates, output) =
        (&dispatch.operands[0], &dispatch.operands[1], &dispatch.outputs[0]);
    let (dtype, shape) = (updates.dtype(), [row_count, updates.shape[1]]);
    let mut shader = start_shader(capabilities);
    emit_loop(&mut shader, updates.shape[0], |shader| {
        let source = emit_matrix_point(shader, &updates.shape, "index", "global_index");
        let row = shader.emit_element(rows, &source);
        let mut value = shader.emit_element(updates, &source);
        let target = emit_matrix_point(shader, &shape, &format!("u32({row})"), "global_index");
        if let Some(function) = combine {
            let old_value = shader.emit_load(output, dtype, &AffineMap::row_major(&shape), &target);
            value = shader.emit_let(format_binary(function, dtype, &old_value, &value));
        }
        shader.emit_store(output, dtype, &[target], &[value]);
    });
    let (name, element_count) =
        (format!("scatter {:?}", updates.shape), updates.element_count() as u64);
    let workgroup_count = shape[1].div_ceil(THREAD_COUNT);
    shader.into_kernel(KernelStats::for_memory_bound(name, 0, element_count, workgroup_count))
}
