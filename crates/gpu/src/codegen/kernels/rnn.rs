//! GRU and LSTM. Each workgroup runs all time steps of one sequence of the batch.

use std::ops::Range;

use pulsenn_graph::DType;
use pulsenn_graph::op::Cell;

use super::THREAD_COUNT;
use crate::Capabilities;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::{Kernel, KernelStats};
use crate::ir::{Dispatch, Expression};

/// The element of `operand` at one of the WGSL `indices` per axis.
fn emit_element_at(shader: &mut ShaderBuilder, operand: &Expression, indices: &[&str]) -> String {
    let axes: Vec<_> = (0..indices.len()).collect();
    let groups: Vec<_> = indices.iter().copied().zip(axes.chunks(1)).collect();
    let point = shader.emit_point(&operand.shape, &groups);
    shader.emit_element(operand, &point)
}

/// Sets the range `gates` of the array `gates` to the GEMV of `weights` and the array `vector`.
fn emit_gate_gemv(
    shader: &mut ShaderBuilder,
    weights: &Expression,
    gates: Range<usize>,
    vector: &str,
) {
    let Range { start, end } = gates;
    let header = format!(
        "for (var j = {start}u * HIDDEN + thread; j < {end}u * HIDDEN; j += {THREAD_COUNT}u)"
    );
    shader.emit_barrier();
    shader.emit_block(&header, |shader| {
        shader.emit_line("var acc = 0.0;");
        shader.emit_block("for (var i = 0u; i < HIDDEN; i++)", |shader| {
            emit!(
                shader,
                "acc += {vector}[i] * {};",
                emit_element_at(shader, weights, &["j", "i"])
            );
        });
        shader.emit_line("gates[j] = acc;");
    });
    shader.emit_barrier();
}

pub(super) fn generate_rnn(
    capabilities: Capabilities,
    dispatch: &Dispatch,
    cell: Cell,
    reverse: bool,
) -> Kernel {
    let [inputs, weights, initial_state, cell_state_or_bias] =
        [0, 1, 2, 3].map(|index| &dispatch.operands[index]);
    let (step_count, batch_size, hidden_size) =
        (inputs.shape[0], initial_state.shape[0], initial_state.shape[1]);
    let mut shader = ShaderBuilder::new(capabilities, THREAD_COUNT);
    shader.declare_override("HIDDEN", hidden_size);
    shader.declare_global("var<workgroup> hidden_state: array<f32, HIDDEN>;");
    // A GRU that resets first keeps the reset hidden state here.
    shader.declare_global("var<workgroup> cell_state: array<f32, HIDDEN>;");
    shader.declare_global("var<workgroup> gates: array<f32, 4u * HIDDEN>;");

    let unit_loop = format!("for (var j = thread; j < HIDDEN; j += {THREAD_COUNT}u)");
    let emit_gate_input = |shader: &mut ShaderBuilder, gate: usize| {
        emit_element_at(shader, inputs, &["time", "group", &format!("({gate}u * HIDDEN + j)")])
    };
    let emit_gate = |shader: &mut ShaderBuilder, gate: usize| {
        format!("{} + gates[{gate}u * HIDDEN + j]", emit_gate_input(shader, gate))
    };
    let emit_output = |shader: &mut ShaderBuilder,
                       output_index: usize,
                       len,
                       time: &str,
                       value: &str| {
        let groups: [(_, &[_]); 3] = [(time, &[0]), ("group", &[1]), ("j", &[2])];
        let point = shader.emit_point(&[len, batch_size, hidden_size], &groups);
        shader.emit_store(&dispatch.outputs[output_index], DType::F32, &[point], &[value.into()]);
    };

    shader.emit_block(&unit_loop, |shader| {
        emit!(
            shader,
            "hidden_state[j] = {};",
            emit_element_at(shader, initial_state, &["group", "j"])
        );
        if cell == Cell::Lstm {
            let value = emit_element_at(shader, cell_state_or_bias, &["group", "j"]);
            emit!(shader, "cell_state[j] = {value};");
        }
    });
    let len = shader.add_parameter(step_count);
    shader.emit_block(&format!("for (var step = 0u; step < {len}; step++)"), |shader| {
        let time = if reverse { format!("{len} - 1u - step") } else { "step".into() };
        emit!(shader, "let time = {time};");
        if cell == Cell::GruResetFirst {
            emit_gate_gemv(shader, weights, 0..2, "hidden_state");
            shader.emit_block(&unit_loop, |shader| {
                emit!(shader, "cell_state[j] = hidden_state[j] * sigmoid({});", emit_gate(shader, 1));
            });
            emit_gate_gemv(shader, weights, 2..3, "cell_state");
        } else {
            emit_gate_gemv(shader, weights, 0..cell.gate_count(), "hidden_state");
        }
        shader.emit_block(&unit_loop, |shader| {
            if cell == Cell::Lstm {
                let [input, output, forget, candidate] = [0, 1, 2, 3].map(|gate| emit_gate(shader, gate));
                emit!(
                    shader,
                    "cell_state[j] = sigmoid({forget}) * cell_state[j] + sigmoid({input}) * precise_tanh({candidate});\n\
                     hidden_state[j] = sigmoid({output}) * precise_tanh(cell_state[j]);"
                );
            } else {
                let [update, reset] = [0, 1].map(|gate| format!("sigmoid({})", emit_gate(shader, gate)));
                let reset = if cell == Cell::Gru { &reset } else { "1.0" };
                let input = emit_gate_input(shader, 2);
                let bias = emit_element_at(shader, cell_state_or_bias, &["j"]);
                emit!(
                    shader,
                    "let update = {update};\n\
                     let candidate = precise_tanh({input} + {reset} * (gates[2u * HIDDEN + j] + {bias}));\n\
                     hidden_state[j] = (1.0 - update) * candidate + update * hidden_state[j];"
                );
            }
            emit_output(shader, 0, step_count, "time", "hidden_state[j]");
        });
    });
    if cell == Cell::Lstm {
        shader.emit_block(&unit_loop, |shader| emit_output(shader, 1, 1, "0u", "cell_state[j]"));
    }
    let name = format!("{cell:?} {step_count}x{batch_size}x{hidden_size}").to_lowercase();
    let weight_reads = (step_count * batch_size) as u64 * weights.element_count() as u64;
    shader.into_kernel(KernelStats::for_memory_bound(
        name,
        2 * weight_reads,
        weight_reads,
        batch_size,
    ))
}
