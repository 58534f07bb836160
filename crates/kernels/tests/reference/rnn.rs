//! GRUs and LSTMs.

use std::sync::Arc;

use pulsenn_kernels::{InputProjection, PackedRnn, Rnn, RnnCell};

use crate::case::{TOLERANCE, run_cases, sigmoid};

/// Advances `h` and `c` by one step.
fn run_reference_step(
    cell: RnnCell,
    r: &[f32],
    bias: Option<&[f32]>,
    x: &[f64],
    h: &mut [f64],
    c: &mut [f64],
) {
    let hidden_size = h.len();
    let project = |gate: usize, unit: usize, state: &[f64]| -> f64 {
        let weights = &r[(gate * hidden_size + unit) * hidden_size..];
        state.iter().zip(weights).map(|(h, &weight)| h * f64::from(weight)).sum()
    };
    let h_prev = h.to_vec();
    let sum =
        |gate: usize, unit: usize| x[gate * hidden_size + unit] + project(gate, unit, &h_prev);
    let gate = |gate, unit| sigmoid(sum(gate, unit));
    let reset: Vec<_> = (0..hidden_size).map(|unit| gate(1, unit) * h_prev[unit]).collect();
    for unit in 0..hidden_size {
        let bias = bias.map_or(0.0, |bias| f64::from(bias[unit]));
        let recurrent = match cell {
            RnnCell::Gru => gate(1, unit) * (project(2, unit, &h_prev) + bias),
            RnnCell::GruResetFirst => project(2, unit, &reset) + bias,
            RnnCell::Lstm => {
                c[unit] = gate(2, unit) * c[unit] + gate(0, unit) * sum(3, unit).tanh();
                h[unit] = gate(1, unit) * c[unit].tanh();
                continue;
            }
        };
        let z = gate(0, unit);
        h[unit] = (1.0 - z) * (x[2 * hidden_size + unit] + recurrent).tanh() + z * h_prev[unit];
    }
}

fn project_input(
    InputProjection { weights, bias }: InputProjection<'_>,
    x: &[f64],
    gate: usize,
) -> f64 {
    let terms = x.iter().zip(&weights[gate * x.len()..]).map(|(x, &weight)| x * f64::from(weight));
    terms.sum::<f64>() + bias.map_or(0.0, |bias| bias[gate].into())
}

#[test]
fn rnn_matches_reference() {
    run_cases(500, |case| {
        let cell = case.choose(&[RnnCell::Gru, RnnCell::GruResetFirst, RnnCell::Lstm]);
        let (hidden_size, seq_len, batch_size, is_lstm) = (
            case.random_size(100),
            case.random_size(8),
            case.random_size(60),
            cell == RnnCell::Lstm,
        );
        let gate_count = if is_lstm { 4 } else { 3 };
        let block = case.choose(&[usize::MAX, usize::MAX, 4, 7]);
        let mut r = case.random_values(gate_count * hidden_size * hidden_size);
        for (index, weight) in r.iter_mut().enumerate() {
            let is_in_block =
                index / hidden_size % hidden_size / block == index % hidden_size / block;
            *weight *= f32::from(is_in_block) / (hidden_size as f32).sqrt();
        }
        let bias = case.random_option(|case| case.random_values(hidden_size)).filter(|_| !is_lstm);
        let input_size = case
            .random_option(|case| case.random_size(70))
            .filter(|_| cell != RnnCell::GruResetFirst);
        let mut w = case.random_values(gate_count * hidden_size * input_size.unwrap_or(0));
        for (index, weight) in w.iter_mut().enumerate() {
            let input_size = input_size.unwrap();
            let is_in_block =
                index / input_size % hidden_size / block == index % input_size / block;
            *weight *= f32::from(is_in_block) / (input_size as f32).sqrt();
        }
        let input_bias = case.random_option(|case| case.random_values(gate_count * hidden_size));
        let projection = InputProjection { weights: &w, bias: input_bias.as_deref() };
        let input_rows =
            case.random_rows(seq_len * batch_size, input_size.unwrap_or(gate_count * hidden_size));
        let h0 = case.random_rows(batch_size, hidden_size);
        let c0 = case.random_rows(if is_lstm { batch_size } else { 0 }, hidden_size);
        let mut out_rows = case.reserve_rows(seq_len * batch_size, hidden_size);
        let separate = case.reserve_rows(c0.len(), hidden_size);
        let c_out = case.choose(&[separate, c0.clone(), Vec::new()]);
        if seq_len > 0 && case.one_in(2) {
            out_rows[(seq_len - 1) * batch_size..].copy_from_slice(&h0);
        }
        for (sequence, &start) in h0.iter().enumerate() {
            let mut h = case.read_row(start as usize, hidden_size);
            let mut c = c0
                .get(sequence)
                .map_or(Vec::new(), |&row| case.read_row(row as usize, hidden_size));
            let mut results = Vec::new();
            for index in (0..seq_len).map(|step| step * batch_size + sequence) {
                let mut x = case.read_row(
                    input_rows[index] as usize,
                    input_size.unwrap_or(gate_count * hidden_size),
                );
                if input_size.is_some() {
                    x = (0..gate_count * hidden_size)
                        .map(|gate| project_input(projection, &x, gate))
                        .collect();
                }
                run_reference_step(cell, &r, bias.as_deref(), &x, &mut h, &mut c);
                results.push((out_rows[index], h.clone()));
            }
            results.extend(c_out.get(sequence).map(|&row| (row, c)));
            for (row, values) in results {
                for (unit, value) in values.into_iter().enumerate() {
                    case.expect_near(row as usize + unit, value, TOLERANCE);
                }
            }
        }
        let (isa, bias, packed_batch_size) =
            (case.isa, bias.as_deref(), case.choose(&[batch_size, batch_size, 1]));
        let weights = Arc::new(match input_size {
            Some(_) => {
                PackedRnn::with_input_projection(isa, cell, hidden_size, &r, bias, projection)
            }
            None => PackedRnn::new(isa, cell, hidden_size, packed_batch_size, &r, bias),
        });
        case.check_kernel(
            Rnn { weights, seq_len, batch_size, input_rows, h0, c0, out_rows, c_out }
                .build(case.isa),
        );
    });
}
