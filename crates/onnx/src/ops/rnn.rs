//! `RNN`, `GRU` and `LSTM`. A standard GRU or LSTM becomes an input projection and one `Rnn`
//! primitive for each direction. Any other cell is decomposed into the body of a `Scan`.

use pulsenn_graph::op::Binary::{Add, Less, Max, Min, Mul, Sub};
use pulsenn_graph::op::{Body, Cell, Scan};
use pulsenn_graph::{Builder, Dim, Op, Result, Value, ensure};

use super::activation::apply_activation;
use super::arithmetic::{apply_optional, apply_scalar_ops, select_or_fill};
use super::generator::build_iota;
use super::indexing::read_indices;
use super::matmul::transpose_matrix;
use super::{Operator, multi_output};
use crate::import::{NodeContext, reject_attribute};

pub(super) const OPERATORS: &[Operator] = &[
    multi_output(
        "RNN",
        6,
        "activation_alpha activation_beta activations clip direction hidden_size layout",
        |builder, node| convert_rnn(builder, node, None),
    ),
    multi_output(
        "GRU",
        6,
        "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
        |builder, node| {
            let linear_before_reset = node.int_attr("linear_before_reset")?.unwrap_or(0) != 0;
            let cell = if linear_before_reset { Cell::Gru } else { Cell::GruResetFirst };
            convert_rnn(builder, node, Some(cell))
        },
    ),
    multi_output(
        "LSTM",
        8,
        "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
        |builder, node| convert_rnn(builder, node, Some(Cell::Lstm)),
    ),
];

/// An activation's name, with its `alpha` and `beta` if they are given.
struct Activation {
    name: &'static str,
    alpha: Option<f64>,
    beta: Option<f64>,
}

/// The attributes of one direction. `cell` is `None` for a plain RNN.
struct CellConfig<'a> {
    cell: Option<Cell>,
    activations: &'a [Activation],
    clip: Option<f64>,
    input_forget: bool,
    hidden_size: Dim,
}

/// The tensors of one direction, or of one time step of it.
struct CellOperands {
    /// The hidden state, followed by the cell state of an LSTM.
    states: Vec<Value>,
    /// The projected input with its biases.
    gates: Value,
    /// True for the batch entries whose sequence has not ended.
    sequence_mask: Option<Value>,
    /// The recurrent weights.
    weights: Value,
    /// A GRU's recurrent bias of the candidate gate, or an LSTM's peepholes.
    bias_or_peepholes: Option<Value>,
}

fn get_default_activations(cell: Option<Cell>) -> &'static [&'static str] {
    match cell {
        None => &["Tanh"],
        Some(Cell::Lstm) => &["Sigmoid", "Tanh", "Tanh"],
        Some(_) => &["Sigmoid", "Tanh"],
    }
}

/// Reads the activations of all directions. Each element of `activation_alpha` and
/// `activation_beta` belongs to the next activation that has such a parameter.
fn read_activations(
    node: &NodeContext<'_>,
    cell: Option<Cell>,
    direction_count: usize,
) -> Result<Vec<Activation>> {
    /// The first `BETA_COUNT` take a `beta`, and the first `ALPHA_COUNT` an `alpha`.
    const NAMES: [&str; 11] = [
        "Affine",
        "ScaledTanh",
        "HardSigmoid",
        "LeakyRelu",
        "ThresholdedRelu",
        "Elu",
        "Relu",
        "Tanh",
        "Sigmoid",
        "Softsign",
        "Softplus",
    ];
    const BETA_COUNT: usize = 3;
    const ALPHA_COUNT: usize = 6;
    let defaults = get_default_activations(cell).repeat(direction_count);
    let names = node
        .strings_attr("activations")?
        .map_or(defaults.clone(), |names| names.iter().map(String::as_str).collect());
    ensure!(
        names.len() >= defaults.len(),
        "expected {} activations, got {names:?}",
        defaults.len()
    );
    let mut alphas =
        node.floats_attr("activation_alpha")?.unwrap_or_default().iter().map(|&x| x.into());
    let mut betas =
        node.floats_attr("activation_beta")?.unwrap_or_default().iter().map(|&x| x.into());
    let parse_activation = |name: &str| {
        let index = NAMES.iter().position(|supported| supported.eq_ignore_ascii_case(name));
        let index = index.ok_or_else(|| reject_attribute("activations", name))?;
        let alpha = if index < ALPHA_COUNT { alphas.next() } else { None };
        let beta = if index < BETA_COUNT { betas.next() } else { None };
        Ok(Activation { name: NAMES[index], alpha, beta })
    };
    names.into_iter().map(parse_activation).collect()
}

pub(super) fn convert_rnn(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    cell: Option<Cell>,
) -> Result<Vec<Value>> {
    let batch_axis = usize::from(node.bool_attr_or("layout", false)?);
    let x = builder.move_axis(node.input_with_rank::<3>(builder, 0)?.0, batch_axis, 0)?;
    let (dtype, [steps, batch_size]) =
        (builder.ty(x).dtype, [0, 1].map(|axis| builder.shape(x)[axis].clone()));
    let (w, _) = node.input_with_rank::<3>(builder, 1)?;
    let (r, [direction_count, gate_size, hidden_size]) = node.input_with_rank(builder, 2)?;
    let directions: &[bool] = node.enum_attr(
        "direction",
        &[("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])],
    )?;
    let is_consistent = direction_count == directions.len().into()
        && gate_size == &hidden_size * cell.map_or(1, Cell::gate_count)
        && node.int_attr("hidden_size")?.is_none_or(|size| hidden_size.is(size));
    ensure!(
        is_consistent,
        "recurrent weights of {} do not match direction and hidden_size",
        builder.ty(r)
    );
    let activations = read_activations(node, cell, directions.len())?;
    let sequence_mask = build_sequence_mask(builder, node, &steps)?;
    let mut results = Vec::new();
    for (direction, &reverse) in directions.iter().enumerate() {
        let read_for_direction = |builder: &mut Builder, input_index: usize, axis: usize| {
            node.optional_input(input_index)?
                .map(|tensor| builder.index(tensor, axis, direction))
                .transpose()
        };
        let (mut bias, mut bias_or_peepholes) = (None, read_for_direction(builder, 7, 0)?);
        bias_or_peepholes = bias_or_peepholes
            .map(|peepholes| builder.reshape(peepholes, [&hidden_size * 3]))
            .transpose()?;
        if let Some(biases) = read_for_direction(builder, 3, 0)? {
            let biases = builder.reshape(biases, [&2.into(), &gate_size])?;
            let input_bias = builder.index(biases, 0, 0)?;
            let mut recurrent_bias = builder.index(biases, 0, 1)?;
            if matches!(cell, Some(Cell::Gru | Cell::GruResetFirst)) {
                bias_or_peepholes =
                    Some(builder.slice(recurrent_bias, 0, &hidden_size * 2, &hidden_size)?);
                let parts = [
                    builder.slice(recurrent_bias, 0, 0, &hidden_size * 2)?,
                    builder.full(dtype, std::slice::from_ref(&hidden_size), 0.0)?,
                ];
                recurrent_bias = builder.concat(&parts, 0)?;
            }
            bias = Some(builder.binary(Add, input_bias, recurrent_bias)?);
        }
        let w = builder.index(w, 0, direction)?;
        let w = transpose_matrix(builder, w)?;
        let gates = builder.matmul(x, w)?;
        let gates = apply_optional(builder, Add, gates, bias)?;
        let zeros = builder.full(dtype, &[batch_size.clone(), hidden_size.clone()], 0.0)?;
        let states = (5..if cell == Some(Cell::Lstm) { 7 } else { 6 }).map(|input_index| {
            Ok(read_for_direction(builder, input_index, batch_axis)?.unwrap_or(zeros))
        });
        let states = states.collect::<Result<_>>()?;
        let operands = CellOperands {
            states,
            gates,
            sequence_mask,
            weights: builder.index(r, 0, direction)?,
            bias_or_peepholes,
        };
        let activation_count = get_default_activations(cell).len();
        let config = CellConfig {
            cell,
            activations: &activations[direction * activation_count..][..activation_count],
            clip: node.float_attr("clip")?,
            input_forget: node.bool_attr_or("input_forget", false)?,
            hidden_size: hidden_size.clone(),
        };
        results.push(config.build_direction(builder, operands, reverse)?);
    }
    let stack_directions = |output: usize| {
        let parts: Vec<_> = results.iter().map(|results| results[output]).collect();
        let stacked = builder.stack(&parts, usize::from(output == 0))?;
        if batch_axis == 0 {
            Ok(stacked)
        } else {
            builder.move_axis(stacked, builder.ty(stacked).rank() - 2, 0)
        }
    };
    (0..results[0].len()).map(stack_directions).collect()
}

/// The `[steps, batch, 1]` mask from `sequence_lens`, or `None` if every sequence has the full
/// length.
fn build_sequence_mask(
    builder: &mut Builder,
    node: &NodeContext<'_>,
    steps: &Dim,
) -> Result<Option<Value>> {
    let Some(mut lengths) = node.optional_input(4)? else { return Ok(None) };
    while let Some(producer) = builder.producer(lengths)
        && matches!(producer.op, Op::Expand(_) | Op::Reshape(_) | Op::Cast(_))
    {
        lengths = producer.inputs[0];
    }
    if builder
        .symbolic_elements(lengths)
        .is_some_and(|lengths| lengths.iter().all(|len| len == steps))
    {
        return Ok(None);
    }
    let lengths = read_indices(builder, node, 4)?;
    let (step, lengths) = (build_iota(builder, steps, 2)?, builder.unsqueeze(lengths, 1)?);
    builder.binary(Less, step, lengths).map(Some)
}

impl CellConfig<'_> {
    /// Returns the hidden states of all steps, followed by the final states.
    fn build_direction(
        &self,
        builder: &mut Builder,
        operands: CellOperands,
        reverse: bool,
    ) -> Result<Vec<Value>> {
        let CellOperands { states, gates, sequence_mask, weights, bias_or_peepholes } = operands;
        let names = self.activations.iter().map(|activation| &activation.name);
        if let Some(cell) = self.cell
            && names.eq(get_default_activations(self.cell))
            && (self.clip.is_none() && sequence_mask.is_none() && !self.input_forget)
            && (cell != Cell::Lstm || bias_or_peepholes.is_none())
        {
            let cell_state_or_bias = match states.get(1).copied().or(bias_or_peepholes) {
                Some(operand) => operand,
                None => builder.full(
                    builder.ty(gates).dtype,
                    std::slice::from_ref(&self.hidden_size),
                    0.0,
                )?,
            };
            let operands = [gates, weights, states[0], cell_state_or_bias];
            return builder.add_many(Op::Rnn { cell, reverse }, &operands);
        }
        let (mut body, mut scan_operands) = (Builder::new(), Vec::new());
        body.set_origin(builder.origin().clone());
        let steps = builder.shape(gates)[0].clone();
        let weights = transpose_matrix(builder, weights)?;
        let mut add_body_input = |value: Value, is_scanned: bool| {
            let mut ty = builder.ty(value).clone();
            ty.shape.drain(..usize::from(is_scanned));
            scan_operands.push(if is_scanned && reverse {
                builder.reverse(value, 0)?
            } else {
                value
            });
            Ok(body.input("", ty))
        };
        let step_operands = CellOperands {
            states: states
                .iter()
                .map(|&state| add_body_input(state, false))
                .collect::<Result<_>>()?,
            gates: add_body_input(gates, true)?,
            sequence_mask: sequence_mask
                .map(|sequence_mask| add_body_input(sequence_mask, true))
                .transpose()?,
            weights: add_body_input(weights, false)?,
            bias_or_peepholes: bias_or_peepholes
                .map(|bias_or_peepholes| add_body_input(bias_or_peepholes, false))
                .transpose()?,
        };
        let mut next_states = self.build_step(&mut body, &step_operands)?;
        let mut output = next_states[0];
        if let Some(sequence_mask) = step_operands.sequence_mask {
            output = select_or_fill(&mut body, sequence_mask, output, 0.0)?;
            for (next, &state) in next_states.iter_mut().zip(&step_operands.states) {
                *next = body.select(sequence_mask, *next, state)?;
            }
        }
        next_states.into_iter().chain([output]).for_each(|value| body.output("", value));
        let body = Body::new(body.finish());
        let scan_input_count = 1 + usize::from(sequence_mask.is_some());
        let mut results = builder.add_many(
            Op::Scan(Scan { body, steps, state_count: states.len(), scan_input_count }),
            &scan_operands,
        )?;
        results.rotate_right(1);
        if let Some(sequence_mask) = sequence_mask {
            // A sequence of length 0 ends with zeros, not with its initial state.
            let is_non_empty = builder.index(sequence_mask, 0, 0)?;
            for final_state in &mut results[1..] {
                *final_state = select_or_fill(builder, is_non_empty, *final_state, 0.0)?;
            }
        }
        if reverse {
            results[0] = builder.reverse(results[0], 0)?;
        }
        Ok(results)
    }

    fn activate_gate(
        &self,
        builder: &mut Builder,
        activation_index: usize,
        x: Value,
    ) -> Result<Value> {
        let Activation { name, alpha, beta } = self.activations[activation_index];
        // The third activation of an LSTM takes the cell state, which is not clipped.
        let x = match self.clip.filter(|_| activation_index < 2) {
            Some(clip) => apply_scalar_ops(builder, x, &[(Max, -clip), (Min, clip)])?,
            None => x,
        };
        apply_activation(builder, name, x, alpha, beta)
    }

    /// Returns the next states. `step.weights` is `[hidden_size, gate_count * hidden_size]`.
    fn build_step(&self, builder: &mut Builder, step: &CellOperands) -> Result<Vec<Value>> {
        let (hidden_state, hidden_size) = (step.states[0], &self.hidden_size);
        let slice_gate = |builder: &mut Builder, x: Value, gate_index: usize| {
            builder.slice(x, builder.ty(x).rank() - 1, hidden_size * gate_index, hidden_size)
        };
        let recurrent_term = builder.matmul(hidden_state, step.weights)?;
        let pre_activations = builder.binary(Add, step.gates, recurrent_term)?;
        let build_gate = |builder: &mut Builder,
                          gate_index: usize,
                          activation_index: usize,
                          peephole_input: Option<Value>| {
            let mut pre_activation = slice_gate(builder, pre_activations, gate_index)?;
            if let (Some(peepholes), Some(cell_state)) = (step.bias_or_peepholes, peephole_input) {
                let weights = slice_gate(builder, peepholes, gate_index)?;
                let peephole_term = builder.binary(Mul, weights, cell_state)?;
                pre_activation = builder.binary(Add, pre_activation, peephole_term)?;
            }
            self.activate_gate(builder, activation_index, pre_activation)
        };
        match self.cell {
            None => Ok(vec![build_gate(builder, 0, 0, None)?]),
            Some(Cell::Lstm) => {
                let cell_state = step.states[1];
                let input = build_gate(builder, 0, 0, Some(cell_state))?;
                let candidate = build_gate(builder, 3, 1, None)?;
                let forget = match self.input_forget {
                    true => apply_scalar_ops(builder, input, &[(Mul, -1.0), (Add, 1.0)])?,
                    false => build_gate(builder, 2, 0, Some(cell_state))?,
                };
                let old_term = builder.binary(Mul, forget, cell_state)?;
                let new_term = builder.binary(Mul, input, candidate)?;
                let cell_state = builder.binary(Add, old_term, new_term)?;
                let output = build_gate(builder, 1, 0, Some(cell_state))?;
                let activated_state = self.activate_gate(builder, 2, cell_state)?;
                Ok(vec![builder.binary(Mul, output, activated_state)?, cell_state])
            }
            Some(cell) => {
                let update = build_gate(builder, 0, 0, None)?;
                let reset = build_gate(builder, 1, 0, None)?;
                let reset_term = if cell == Cell::Gru {
                    let recurrent_term = slice_gate(builder, recurrent_term, 2)?;
                    let biased =
                        apply_optional(builder, Add, recurrent_term, step.bias_or_peepholes)?;
                    builder.binary(Mul, reset, biased)?
                } else {
                    let state = builder.binary(Mul, reset, hidden_state)?;
                    let weights = slice_gate(builder, step.weights, 2)?;
                    let recurrent_term = builder.matmul(state, weights)?;
                    apply_optional(builder, Add, recurrent_term, step.bias_or_peepholes)?
                };
                let input = slice_gate(builder, step.gates, 2)?;
                let pre_activation = builder.binary(Add, input, reset_term)?;
                let candidate = self.activate_gate(builder, 1, pre_activation)?;
                let difference = builder.binary(Sub, hidden_state, candidate)?;
                let old_term = builder.binary(Mul, update, difference)?;
                Ok(vec![builder.binary(Add, candidate, old_term)?])
            }
        }
    }
}
