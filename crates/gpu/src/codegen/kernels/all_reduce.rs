//! A butterfly all-reduce within a workgroup.

use std::ops::Range;

use pulsenn_graph::DType;
use pulsenn_graph::op::Binary;

use crate::codegen::arithmetic::{RegisterType, format_binary};
use crate::codegen::builder::{ShaderBuilder, emit};

/// Combines each of `variables` with `function`, among the threads whose indices differ only in the
/// bits in `bit_range`, a range of WGSL powers of two. All those threads receive the result.
///
/// Control flow must be uniform in the workgroup.
pub(super) fn emit_all_reduce(
    shader: &mut ShaderBuilder,
    variables: &[String],
    function: Binary,
    dtype: DType,
    bit_range: Range<&str>,
) {
    let (ty, thread_count) = (RegisterType::for_dtype(dtype).wgsl_name(), shader.thread_count);
    let array = format!("all_reduce_{dtype}");
    shader.declare_shared(&array, ty, variables.len() * thread_count);
    let emit_combine = |shader: &mut ShaderBuilder, variable: &str, other: String| {
        let other = shader.emit_let(other);
        emit!(shader, "{variable} = {};", format_binary(function, dtype, variable, &other));
    };
    let Range { start, end } = bit_range;
    shader.emit_block(&format!("for (var bit = {start}; bit < {end}; bit <<= 1u)"), |shader| {
        if shader.capabilities.max_subgroup_size.is_some() {
            shader.emit_block("if bit < shuffle_width", |shader| {
                for variable in variables {
                    emit_combine(shader, variable, format!("subgroupShuffleXor({variable}, bit)"));
                }
            });
            shader.emit_line("else");
        }
        shader.emit_block("", |shader| {
            let slots = (0..).step_by(thread_count).zip(variables);
            shader.emit_barrier();
            for (offset, variable) in slots.clone() {
                emit!(shader, "{array}[{offset}u + thread] = {variable};");
            }
            shader.emit_barrier();
            for (offset, variable) in slots {
                emit_combine(shader, variable, format!("{array}[{offset}u + (thread ^ bit)]"));
            }
        });
    });
}
