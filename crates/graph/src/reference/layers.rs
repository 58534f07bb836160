//! Neural network layers and the DFT, which compute on floats only.

use super::arithmetic::Number;
use super::indexing::{compute_offsets, iter_axis_slices, iter_indices};
use crate::op::{Cell, Reduction, Transform, Unary};
use crate::{Op, Tensor, row_major_strides};

/// Evaluates a `Conv` or a `ConvTranspose`. For each tap, both pair every position of the coarse
/// tensor (the output of a `Conv`) with one position of the fine tensor (its input).
pub(super) fn conv(op: &Op, operands: &[&Tensor], shape: &[usize]) -> Tensor {
    let (x, w) = (operands[0], operands[1]);
    let (strides, dilations, groups, crops) = match op {
        Op::ConvTranspose { strides, dilations, groups, crops } => {
            (strides, dilations, *groups, Some(crops))
        }
        Op::Conv { strides, dilations, groups } => (strides, dilations, *groups, None),
        _ => unreachable!("not a convolution"),
    };
    let is_transposed = crops.is_some();
    let (coarse, fine) = if is_transposed { (x.shape(), shape) } else { (shape, x.shape()) };
    let [coarse_len, fine_len, tap_count] =
        [coarse, fine, w.shape()].map(|shape| shape[2..].iter().product::<usize>());
    let (input, weights, group_size) = (x.to_f64s(), w.to_f64s(), w.shape()[1]);
    let mut output = vec![0.0; shape.iter().product()];
    for (tap, tap_index) in iter_indices(&w.shape()[2..]).enumerate() {
        let find_fine_offset = |coarse_index: Vec<usize>| {
            coarse_index.iter().enumerate().try_fold(0, |offset, (axis, i)| {
                let index = (i * strides[axis] + tap_index[axis] * dilations[axis]) as i64;
                let index =
                    usize::try_from(index - crops.map_or(0, |crops| crops[axis][0])).ok()?;
                (index < fine[axis + 2]).then(|| offset * fine[axis + 2] + index)
            })
        };
        let offset_pairs: Vec<_> = iter_indices(&coarse[2..])
            .enumerate()
            .filter_map(|(offset, index)| Some((offset, find_fine_offset(index)?)))
            .collect();
        for plane in 0..shape[0] * coarse[1] {
            let (batch, channel) = (plane / coarse[1], plane % coarse[1]);
            for group_channel in 0..group_size {
                let fine_channel = channel / (coarse[1] / groups) * group_size + group_channel;
                let weight = weights[(channel * group_size + group_channel) * tap_count + tap];
                let coarse_base = plane * coarse_len;
                let fine_base = (batch * fine[1] + fine_channel) * fine_len;
                for &(i, j) in &offset_pairs {
                    match is_transposed {
                        true => output[fine_base + j] += weight * input[coarse_base + i],
                        false => output[coarse_base + i] += weight * input[fine_base + j],
                    }
                }
            }
        }
    }
    Tensor::from_f64s(x.dtype(), shape, output)
}

pub(super) fn pool(
    reduction: Reduction,
    x: &Tensor,
    window: &[usize],
    strides: &[usize],
    dilations: &[usize],
    shape: &[usize],
) -> Tensor {
    let scale_strides = |spatial_factors: &[usize]| -> Vec<i64> {
        row_major_strides(x.shape())
            .into_iter()
            .zip([1, 1].iter().chain(spatial_factors))
            .map(|(stride, &factor)| stride.saturating_mul(factor) as i64)
            .collect()
    };
    let (values, taps) = (x.to_f64s(), compute_offsets(window, 0, &scale_strides(dilations)[2..]));
    let reduce_window = |start| f64::reduce(reduction, taps.iter().map(|tap| values[start + tap]));
    let window_starts = compute_offsets(shape, 0, &scale_strides(strides));
    Tensor::from_f64s(x.dtype(), shape, window_starts.into_iter().map(reduce_window))
}

pub(super) fn softmax(x: &Tensor, axis: usize, log: bool) -> Tensor {
    let mut values = x.to_f64s();
    for offsets in iter_axis_slices(x.shape(), axis) {
        let max = f64::reduce(Reduction::Max, offsets.iter().map(|&offset| values[offset]));
        let sum: f64 = offsets.iter().map(|&offset| (values[offset] - max).exp()).sum();
        for offset in offsets {
            let shifted = values[offset] - max;
            values[offset] = if log { shifted - sum.ln() } else { shifted.exp() / sum };
        }
    }
    Tensor::from_f64s(x.dtype(), x.shape(), values)
}

pub(super) fn normalize(x: &Tensor, axis: usize, center: bool, epsilon: f32) -> Tensor {
    let mut values = x.to_f64s();
    for row in values.chunks_mut(x.shape()[axis..].iter().product::<usize>().max(1)) {
        let mean = if center { f64::reduce(Reduction::Mean, row.iter().copied()) } else { 0.0 };
        let variance = f64::reduce(Reduction::Mean, row.iter().map(|value| (value - mean).powi(2)));
        row.iter_mut()
            .for_each(|value| *value = (*value - mean) / (variance + f64::from(epsilon)).sqrt());
    }
    Tensor::from_f64s(x.dtype(), x.shape(), values)
}

pub(super) fn rnn(cell: Cell, reverse: bool, operands: &[&Tensor], shape: &[usize]) -> Vec<Tensor> {
    let (step_count, batch_size, hidden_size) = (shape[0], shape[1], shape[2]);
    // `bias_or_cells` is a GRU's recurrent bias or an LSTM's cell states.
    let [x, weights, mut states, mut bias_or_cells] = [0, 1, 2, 3].map(|i| operands[i].to_f64s());
    let sigmoid = |value: f64| Unary::Sigmoid.apply_float(value);
    let mut outputs = vec![0.0; step_count * batch_size * hidden_size];
    for (step, batch) in (0..step_count).flat_map(|step| (0..batch_size).map(move |i| (step, i))) {
        let row = if reverse { step_count - 1 - step } else { step } * batch_size + batch;
        let input_term =
            |gate: usize, j: usize| x[(row * cell.gate_count() + gate) * hidden_size + j];
        let recurrent_term = |gate: usize, j: usize, state: &[f64]| -> f64 {
            let weights = &weights[(gate * hidden_size + j) * hidden_size..];
            state.iter().zip(weights).map(|(h, w)| h * w).sum()
        };
        let previous = states[batch * hidden_size..][..hidden_size].to_vec();
        let gate = |gate: usize, j: usize| input_term(gate, j) + recurrent_term(gate, j, &previous);
        // Gates 0 and 1 are a GRU's update and reset gates, or an LSTM's input and output gates.
        let gate1: Vec<_> = (0..hidden_size).map(|j| sigmoid(gate(1, j))).collect();
        let reset_state: Vec<_> = previous.iter().zip(&gate1).map(|(h, r)| h * r).collect();
        for j in 0..hidden_size {
            let gate0 = sigmoid(gate(0, j));
            let update =
                |term: f64| (1.0 - gate0) * (input_term(2, j) + term).tanh() + gate0 * previous[j];
            let state = match cell {
                Cell::Gru => {
                    update(gate1[j] * (recurrent_term(2, j, &previous) + bias_or_cells[j]))
                }
                Cell::GruResetFirst => {
                    update(recurrent_term(2, j, &reset_state) + bias_or_cells[j])
                }
                Cell::Lstm => {
                    let cell_state = &mut bias_or_cells[batch * hidden_size + j];
                    *cell_state = sigmoid(gate(2, j)) * *cell_state + gate0 * gate(3, j).tanh();
                    gate1[j] * cell_state.tanh()
                }
            };
            (states[batch * hidden_size + j], outputs[row * hidden_size + j]) = (state, state);
        }
    }
    let dtype = operands[0].dtype();
    let mut results = vec![
        Tensor::from_f64s(dtype, shape, outputs),
        Tensor::from_f64s(dtype, &shape[1..], states),
    ];
    results
        .extend((cell == Cell::Lstm).then(|| Tensor::from_f64s(dtype, &shape[1..], bias_or_cells)));
    results
}

pub(super) fn dft(transform: Transform, n: usize, x: &Tensor, shape: &[usize]) -> Tensor {
    let scale = if transform.is_inverse() { 1.0 / n as f64 } else { 1.0 };
    let twiddles = transform.compute_twiddles(n);
    let row_len = match transform {
        Transform::RealForward => n,
        Transform::RealInverse => (n / 2 + 1) * 2,
        _ => n * 2,
    };
    let mut results = Vec::new();
    for row in x.to_f64s().chunks(row_len) {
        let get_element = |j: usize| match transform {
            Transform::RealForward => (row[j], 0.0),
            Transform::RealInverse if j > n / 2 => (row[2 * (n - j)], -row[2 * (n - j) + 1]),
            _ => (row[2 * j], row[2 * j + 1]),
        };
        for k in 0..if transform == Transform::RealForward { n / 2 + 1 } else { n } {
            let (re, im) = (0..n).fold((0.0, 0.0), |sum, j| {
                let ((re, im), (sin, cos)) = (get_element(j), twiddles[j * k % n]);
                (sum.0 + re * cos - im * sin, sum.1 + re * sin + im * cos)
            });
            results.push(re * scale);
            results.extend((transform != Transform::RealInverse).then_some(im * scale));
        }
    }
    Tensor::from_f64s(x.dtype(), shape, results)
}
