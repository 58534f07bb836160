//! Every kind of layer that streams, with random sizes.

use pulsenn_graph::op::{Binary, Body, Cell, PadMode, Reduction, Scan, Transform, Unary};
use pulsenn_graph::{Builder, DType, Dim, Op, Port, Relation, Result, Tensor, Type, Value};

use super::attention::add_attention;
use super::{Generator, InputKind};

type Layer = fn(&mut Generator, Value) -> Result<Value>;

pub(super) const LAYERS: &[(&str, Layer)] = &[
    ("attention", add_attention),
    ("attention", add_attention),
    ("attention", add_attention),
    ("integer arithmetic", add_integer_arithmetic),
    ("integer arithmetic", add_integer_arithmetic),
    ("frequency rnn", add_frequency_rnn),
    ("convolution", add_convolution),
    ("convolution", add_convolution),
    ("subtract first frame", subtract_first_frame),
    ("stft", add_stft),
    ("framewise op", add_framewise_op),
    ("resampling gather", add_resampling_gather),
    ("concat", add_concat),
    ("pad", add_pad),
    ("pool", add_pool),
    ("position encoding", add_position_encoding),
    ("temporal rnn", add_temporal_rnn),
    ("reshape", add_reshape),
    ("running mean", add_running_mean),
    ("channel scan", add_channel_scan),
    ("temporal scan", add_temporal_scan),
    ("scatter", add_scatter),
    ("faster input", add_faster_input),
    ("skip connection", add_skip_connection),
    ("skip connection", add_skip_connection),
    ("slice", add_slice),
    ("stacked sequences", add_stacked_sequences),
    ("transposed convolution", add_transposed_convolution),
];

fn add_pad(g: &mut Generator, x: Value) -> Result<Value> {
    let modes = [PadMode::Constant(0.0), PadMode::Constant(0.5), PadMode::Edge, PadMode::Reflect];
    let (mode, before) = (g.choose(&modes), g.rng.i64(-1..4));
    let after = match g.draw_size(0..=3) {
        0 => (-g.frame_count(x)).modulo(g.draw_size(2..=4)),
        _ => g.rng.i64(-1..4).into(),
    };
    g.builder.pad(x, 2, before, after, mode)
}

fn add_convolution(g: &mut Generator, x: Value) -> Result<Value> {
    let x = if g.rng.bool() { add_pad(g, x)? } else { x };
    let (groups, filters) = g.choose(&[(1, 1), (1, 3), (g.channel_count(x), g.channel_count(x))]);
    let shape = [filters, g.channel_count(x) / groups, g.draw_size(1..=4)];
    let (weights, bias) = (g.add_weights(&shape), g.add_weights(&[filters, 1]));
    let (strides, dilations) = (vec![g.choose(&[1, 1, 2, 3])], vec![g.draw_size(1..=2)]);
    let y = g.builder.add(Op::Conv { strides, dilations, groups }, &[x, weights])?;
    g.builder.binary(Binary::Add, y, bias)
}

fn add_transposed_convolution(g: &mut Generator, x: Value) -> Result<Value> {
    let shape = [g.channel_count(x), g.draw_size(1..=2), g.draw_size(1..=5)];
    let (weights, crops) = (g.add_weights(&shape), vec![[g.rng.i64(0..3), g.rng.i64(-1..3)]]);
    let (strides, dilations) = (vec![g.draw_size(1..=3)], vec![g.draw_size(1..=2)]);
    g.builder.add(Op::ConvTranspose { strides, dilations, groups: 1, crops }, &[x, weights])
}

fn add_pool(g: &mut Generator, x: Value) -> Result<Value> {
    let reduction = g.choose(&[Reduction::Mean, Reduction::Max]);
    let [window, strides, dilations] = [3, 3, 2].map(|max| vec![g.draw_size(1..=max)]);
    g.builder.add(Op::Pool { reduction, window, strides, dilations }, &[x])
}

fn add_stft(g: &mut Generator, x: Value) -> Result<Value> {
    let (size, step) = (g.draw_size(1..=4), g.draw_size(1..=3));
    let frames = g.builder.add(Op::Unfold { axis: 2, size, step }, &[x])?;
    let bins =
        g.builder.add(Op::Fourier { transform: Transform::RealForward, n: size }, &[frames])?;
    let weights = g.add_weights(&[size / 2 + 1, 2]);
    let bins = g.builder.binary(Binary::Mul, bins, weights)?;
    let sums = g.builder.reduce(Reduction::Sum, bins, &[3, 4])?;
    g.builder.reshape_axes(sums, 3..5, [0; 0])
}

fn add_slice(g: &mut Generator, x: Value) -> Result<Value> {
    let (start, step) = (g.draw_size(0..=3), g.rng.i64(1..3));
    let len = (g.frame_count(x) - start - g.draw_size(0..=2)).div_ceil(step);
    g.builder.add(Op::Slice { axis: 2, start: start.into(), len, step }, &[x])
}

fn add_framewise_op(g: &mut Generator, x: Value) -> Result<Value> {
    match g.draw_size(0..=4) {
        0 => g.builder.unary(Unary::Tanh, x),
        1 => g.builder.add(Op::Softmax { axis: 1, log: g.rng.bool() }, &[x]),
        2 => g.builder.add(Op::TopK { axis: 1, k: 1.into(), largest: true }, &[x]),
        3 => g.builder.pad(x, 1, 1, 0, PadMode::Edge),
        _ => {
            let rows = g.builder.transpose(x, &[2, 0, 1])?;
            let rows =
                g.builder.add(Op::Normalize { axis: 2, center: true, epsilon: 0.5 }, &[rows])?;
            g.builder.transpose(rows, &[1, 2, 0])
        }
    }
}

/// Adds an earlier signal, resampled to the rate of `x` and sliced to the shorter length.
fn add_skip_connection(g: &mut Generator, x: Value) -> Result<Value> {
    /// A length that every stride divides.
    const LONG_LENGTH: i64 = 6i64.pow(10);
    let earlier = g.choose(&g.signals.clone());
    let measure_rate = |signal| {
        let rate = g.input_kinds.iter().map(|kind| kind.rate()).max().unwrap();
        let count_frames = |length: i64| {
            let lengths = [("T".into(), length.into()), ("U".into(), Dim::from(length) * rate)];
            g.frame_count(signal).bind(&lengths.into_iter().collect()).evaluate(0)
        };
        count_frames(2 * LONG_LENGTH) - count_frames(LONG_LENGTH)
    };
    let (target_rate, source_rate) = (measure_rate(x), measure_rate(earlier));
    let factor = (1..=4).find(|factor| source_rate * factor % target_rate == 0);
    let Some(factor) = factor.filter(|factor| source_rate * factor / target_rate <= 4) else {
        return Ok(x);
    };
    let (shape, step) = (g.builder.shape(earlier).to_vec(), source_rate * factor / target_rate);
    let repeated = g.builder.unsqueeze(earlier, 3)?;
    let repeated = g.builder.expand(repeated, &[&shape[..], &[factor.into()]].concat())?;
    let repeated = g.builder.reshape_axes(repeated, 2..4, [&shape[2] * factor])?;
    let len = g.frame_count(repeated).div_ceil(step);
    let skip = g.builder.add(Op::Slice { axis: 2, start: 0.into(), len, step }, &[repeated])?;
    let skip = g.add_projection(skip, g.channel_count(x))?;
    let len = g.frame_count(x).min_with(g.frame_count(skip));
    let (x, skip) = (g.builder.slice(x, 2, 0, &len)?, g.builder.slice(skip, 2, 0, &len)?);
    g.builder.binary(Binary::Add, x, skip)
}

/// Adds an input of length `U` and a higher rate, which only the graph's guards relate to `T`.
fn add_faster_input(g: &mut Generator, x: Value) -> Result<Value> {
    let has_length_u = |port: &Port| g.builder.shape(port.value).contains(&Dim::symbol("U"));
    if g.builder.inputs().iter().any(has_length_u) || !g.has_input_length(x) {
        return Ok(x);
    }
    let (rate, channel_count) = (g.draw_size(1..=3), g.draw_size(1..=3));
    let input = g.add_input(InputKind::Signal { rate }, DType::F32, channel_count, "U");
    let tap_count = rate + g.draw_size(0..=2);
    let padded = g.builder.pad(input, 2, 0, tap_count - rate, PadMode::Constant(0.0))?;
    let weights = g.add_weights(&[g.channel_count(x), channel_count, tap_count]);
    let op = Op::Conv { strides: vec![rate], dilations: vec![1], groups: 1 };
    let downsampled = g.builder.add(op, &[padded, weights])?;
    g.builder.binary(Binary::Add, x, downsampled)
}

/// Applies integer operators, which may overflow, to a new input or to the frame positions. The
/// result is added to `x`, and is also an output, by itself or reduced over time.
fn add_integer_arithmetic(g: &mut Generator, x: Value) -> Result<Value> {
    let dtype = g.choose(&[DType::I64, DType::I32, DType::I16, DType::I8, DType::U8]);
    let positions = g.add_range(g.frame_count(x))?;
    let positions = g.builder.cast(positions, dtype)?;
    let mut integers = match g.has_input_length(x) && g.rng.bool() {
        true => g.add_input(InputKind::Integer, dtype, 1, "T"),
        false => g.builder.with_rank(positions, 3)?,
    };
    for _ in 0..g.draw_size(1..=3) {
        let function = g.choose(&[
            Binary::Add,
            Binary::Sub,
            Binary::Mul,
            Binary::Min,
            Binary::Max,
            Binary::Xor,
        ]);
        let (division, constant) =
            (g.choose(&[Binary::Div, Binary::Mod, Binary::Rem]), g.draw_size(2..=9) as f64);
        integers = match g.draw_size(0..=5) {
            0 => g.builder.binary_scalar(function, integers, constant)?,
            1 => g.builder.binary(function, integers, positions)?,
            2 => g.builder.binary_scalar(division, integers, constant)?,
            3 => {
                let divisors = g.builder.binary_scalar(Binary::Max, positions, 1.0)?;
                g.builder.binary(division, integers, divisors)?
            }
            4 => g.builder.add(Op::CumSum { axis: 2 }, &[integers])?,
            _ => {
                let (shift, mode) =
                    (g.choose(&[-1, 2]), g.choose(&[PadMode::Constant(3.0), PadMode::Edge]));
                let shifted = g.builder.pad(integers, 2, shift, -shift, mode)?;
                g.builder.binary(function, integers, shifted)?
            }
        };
    }
    let output = match g.choose(&[
        None,
        Some(Reduction::Sum),
        Some(Reduction::Mean),
        Some(Reduction::Max),
        Some(Reduction::Min),
    ]) {
        Some(reduction) => g.builder.reduce(reduction, integers, &[2])?,
        None => integers,
    };
    g.builder.output("integers", output);
    let remainders = g.builder.binary_scalar(Binary::Mod, integers, 3.0)?;
    let remainders = g.builder.cast(remainders, DType::F32)?;
    g.builder.binary(Binary::Add, x, remainders)
}

/// Concatenates constants, or the signal's own first or last frames, before and after it.
fn add_concat(g: &mut Generator, x: Value) -> Result<Value> {
    let add_part = |g: &mut Generator, max_kind: usize| {
        let count = g.draw_size(1..=2);
        match g.draw_size(0..=max_kind) {
            0 => Ok(g.add_weights(&[g.batch_size, g.channel_count(x), count - 1])),
            1 => g.builder.slice(x, 2, 1, count).and_then(|part| g.builder.reverse(part, 2)),
            _ => g.builder.slice(x, 2, g.frame_count(x) - count, count),
        }
    };
    let parts = [add_part(g, 1)?, add_part(g, 1)?, x, add_part(g, 2)?];
    g.builder.concat(&parts, 2)
}

fn subtract_first_frame(g: &mut Generator, x: Value) -> Result<Value> {
    let start = g.draw_size(0..=3);
    let first = g.builder.slice(x, 2, start, 1)?;
    let first = g.builder.unary(Unary::Tanh, first)?;
    g.builder.binary(Binary::Sub, x, first)
}

/// Reshapes channels into frames, or frames into channels.
fn add_reshape(g: &mut Generator, x: Value) -> Result<Value> {
    let (channel_count, group) = (g.channel_count(x), g.draw_size(1..=3));
    let len = g.frame_count(x).div_floor(group);
    let x = g.builder.slice(x, 2, 0, &len * group)?;
    let rows = g.builder.transpose(x, &[0, 2, 1])?;
    let width = g.choose(&[1, group, group * channel_count]);
    let rows = g.builder.reshape_axes(
        rows,
        1..3,
        [len * (group * channel_count / width), width.into()],
    )?;
    let y = g.builder.transpose(rows, &[0, 2, 1])?;
    g.add_projection(y, 2)
}

/// Concatenates two signals along time, applies a linear layer, and splits them again.
fn add_stacked_sequences(g: &mut Generator, x: Value) -> Result<Value> {
    let (other, len) = (g.builder.unary(Unary::Sin, x)?, g.frame_count(x));
    let both = g.builder.concat(&[x, other], 2)?;
    let both = g.add_projection(both, 2)?;
    let (first, second) =
        (g.builder.slice(both, 2, 0, &len)?, g.builder.slice(both, 2, &len, &len)?);
    g.builder.binary(Binary::Sub, first, second)
}

/// Adds an RNN over `[steps, batch_size, features]`, with a hidden size of 2.
fn add_rnn(g: &mut Generator, x: Value, initial_state: Value, reverse: bool) -> Result<Vec<Value>> {
    let cell = g.choose(&[Cell::Gru, Cell::GruResetFirst, Cell::Lstm]);
    let input = g.add_weights(&[g.builder.shape(x)[2].size().unwrap(), 2 * cell.gate_count()]);
    let (gates, weights) =
        (g.builder.matmul(x, input)?, g.add_weights(&[2 * cell.gate_count(), 2]));
    let cell_state_or_bias = if cell == Cell::Lstm { initial_state } else { g.add_weights(&[2]) };
    g.builder
        .add_many(Op::Rnn { cell, reverse }, &[gates, weights, initial_state, cell_state_or_bias])
}

fn add_temporal_rnn(g: &mut Generator, x: Value) -> Result<Value> {
    let initial_state = match g.draw_size(0..=3) {
        0 => g.add_projection(x, 2).and_then(|y| g.builder.index(y, 2, 1))?,
        _ => g.add_weights(&[g.batch_size, 2]),
    };
    let steps = g.builder.transpose(x, &[2, 0, 1])?;
    let results = add_rnn(g, steps, initial_state, false)?;
    if g.draw_size(0..=3) == 0 {
        g.builder.output("last state", results[results.len() - 1]);
    }
    g.builder.transpose(results[0], &[1, 2, 0])
}

/// Adds an RNN across the channels, with time folded into its batch axis.
fn add_frequency_rnn(g: &mut Generator, x: Value) -> Result<Value> {
    let (rows, channel_count) = (g.frame_count(x) * g.batch_size, g.channel_count(x));
    let steps = g.builder.transpose(x, &[1, 0, 2])?;
    let steps = g.builder.reshape(steps, [channel_count.into(), rows.clone(), 1.into()])?;
    let (initial_state, reverse) = (g.add_weights(&[1, 2]), g.rng.bool());
    let initial_state = g.builder.expand(initial_state, &[rows, 2.into()])?;
    let results = add_rnn(g, steps, initial_state, reverse)?;
    let mut y = results[1];
    if g.rng.bool() {
        // A look-ahead makes the stream buffer the folded states.
        let ahead = g.builder.pad(x, 2, -1, 1, PadMode::Edge)?;
        let ahead = g.builder.index(ahead, 1, 0)?;
        let ahead = g.builder.reshape(ahead, [g.frame_count(x) * g.batch_size, 1.into()])?;
        y = g.builder.binary(Binary::Mul, y, ahead)?;
    }
    let y = g.builder.reshape(y, [g.batch_size.into(), g.frame_count(x), 2.into()])?;
    g.builder.transpose(y, &[0, 2, 1])
}

fn add_running_mean(g: &mut Generator, x: Value) -> Result<Value> {
    let (sums, counts) =
        (g.builder.add(Op::CumSum { axis: 2 }, &[x])?, g.add_range(g.frame_count(x))?);
    let counts = g.builder.binary_scalar(Binary::Add, counts, 1.0)?;
    let counts = g.builder.cast(counts, DType::F32)?;
    g.builder.binary(Binary::Div, sums, counts)
}

fn add_position_encoding(g: &mut Generator, x: Value) -> Result<Value> {
    let (range, len) = (g.add_range(g.frame_count(x))?, g.frame_count(x));
    let encoding = match g.draw_size(0..=3) {
        0 => {
            let (table, start) = (g.add_weights(&[g.channel_count(x), 400]), g.draw_size(0..=2));
            g.builder.slice(table, 1, start, len)?
        }
        1 => {
            let (table, phase) =
                (g.add_weights(&[3]), g.builder.binary_scalar(Binary::Mod, range, 3.0)?);
            g.builder.add(Op::Gather { axis: 0 }, &[table, phase])?
        }
        2 => {
            let offset = g.rng.i64(-2..1);
            let end = g.add_length_scalar(x, offset)?;
            let function = g.choose(&[Binary::Less, Binary::LessOrEqual, Binary::Equal]);
            let (a, b) = g.choose(&[(range, end), (end, range)]);
            let comparison = g.builder.binary(function, a, b)?;
            g.builder.cast(comparison, DType::F32)?
        }
        _ => g
            .builder
            .cast(range, DType::F32)
            .and_then(|angle| g.builder.unary(Unary::Cos, angle))?,
    };
    g.builder.binary(Binary::Add, x, encoding)
}

/// Resamples by indices, which are clamped to both ends.
fn add_resampling_gather(g: &mut Generator, x: Value) -> Result<Value> {
    let (up, down, offset) = (g.draw_size(1..=3), g.draw_size(1..=2), g.rng.i64(-2..3));
    g.builder.assume(g.frame_count(x) - 1, Relation::NonNegative)?;
    let mut indices = g.add_range((g.frame_count(x) * up).div_floor(down))?;
    indices = g.builder.binary_scalar(Binary::Mul, indices, down as f64)?;
    if g.rng.bool() {
        indices = g.builder.binary_scalar(Binary::Div, indices, up as f64)?;
    } else {
        indices = g.builder.cast(indices, DType::F32)?;
        indices = g.builder.binary_scalar(Binary::Div, indices, up as f64)?;
        indices = g.builder.unary(Unary::Floor, indices)?;
        indices = g.builder.cast(indices, DType::I64)?;
    }
    let (taps, last) =
        (g.builder.constant(Tensor::vector(&[offset, offset + 1])), g.add_length_scalar(x, -1)?);
    indices = g.builder.unsqueeze(indices, 1)?;
    indices = g.builder.binary(Binary::Add, indices, taps)?;
    indices = g.builder.binary_scalar(Binary::Max, indices, 0.0)?;
    indices = g.builder.binary(Binary::Min, indices, last)?;
    if g.draw_size(0..=3) == 0 {
        let first = g.builder.index(indices, 1, 0)?;
        let first = g
            .builder
            .expand(first, &g.builder.ty(x).with_axis(2, &g.builder.shape(first)[0]).shape)?;
        return g.builder.add(Op::GatherElements { axis: 2 }, &[x, first]);
    }
    let pairs = g.builder.add(Op::Gather { axis: 2 }, &[x, indices])?;
    let means = g.builder.reduce(Reduction::Mean, pairs, &[3])?;
    g.builder.squeeze(means, 3)
}

/// Scatters with an index for every element, as exporters write `x[:, :1, 2:-1] = y`.
fn add_scatter(g: &mut Generator, x: Value) -> Result<Value> {
    let (updates, start, end_offset) =
        (g.add_projection(x, 1)?, g.draw_size(0..=2), g.draw_size(0..=1));
    let (updates, mut parts) =
        (g.builder.slice(updates, 2, 0, g.frame_count(x) - start - end_offset)?, Vec::new());
    let shape = g.builder.shape(updates).to_vec();
    for axis in 0..3 {
        let range = g.add_range(shape[axis].clone())?;
        let range = g.builder.binary_scalar(
            Binary::Add,
            range,
            if axis == 2 { start as f64 } else { 0.0 },
        )?;
        let coordinates = g.builder.reshape(
            range,
            (0..4).map(|index| if index == axis { shape[index].clone() } else { 1.into() }),
        )?;
        parts.push(g.builder.expand(coordinates, &[&shape[..], &[1.into()]].concat())?);
    }
    if g.rng.bool() {
        // The data choose the channel, as they do after a `TopK`.
        let top_channels =
            g.builder.add_many(Op::TopK { axis: 1, k: 1.into(), largest: true }, &[x])?[1];
        let top_channels = g.builder.slice(top_channels, 2, 0, &shape[2])?;
        parts[1] = g.builder.unsqueeze(top_channels, 3)?;
    }
    let indices = g.builder.concat(&parts, 3)?;
    g.builder.add(Op::Scatter { combine: None }, &[x, indices, updates])
}

/// Builds a scan whose state and input slice have type `ty`. Its next state and its output are
/// `tanh(update_state(state) + slice)`.
fn build_scan(
    ty: Type,
    steps: Dim,
    update_state: impl FnOnce(&mut Builder, Value) -> Result<Value>,
) -> Result<Op> {
    let mut builder = Builder::new();
    let (state, slice) = (builder.input("state", ty.clone()), builder.input("slice", ty));
    let state = update_state(&mut builder, state)?;
    let sum = builder.binary(Binary::Add, state, slice)?;
    let next = builder.unary(Unary::Tanh, sum)?;
    builder.output("next", next);
    builder.output("output", next);
    Ok(Op::Scan(Scan {
        body: Body::new(builder.finish()),
        steps,
        state_count: 1,
        scan_input_count: 1,
    }))
}

fn add_temporal_scan(g: &mut Generator, x: Value) -> Result<Value> {
    let (initial_state, steps) =
        (g.add_weights(&[g.batch_size, g.channel_count(x)]), g.frame_count(x));
    let ty = g.builder.ty(initial_state).clone();
    let op =
        build_scan(ty, steps, |builder, state| builder.binary_scalar(Binary::Mul, state, 0.5))?;
    let frames = g.builder.transpose(x, &[2, 0, 1])?;
    let results = g.builder.add_many(op, &[initial_state, frames])?;
    if g.draw_size(0..=3) == 0 {
        g.builder.output("last state", results[0]);
    }
    g.builder.transpose(results[1], &[1, 2, 0])
}

/// Adds a scan across the channels, whose body may shift its state in time.
fn add_channel_scan(g: &mut Generator, x: Value) -> Result<Value> {
    let (shape, shift) = ([g.batch_size.into(), g.frame_count(x)], g.rng.i64(-1..2));
    let (initial_state, slices) =
        (g.builder.full(DType::F32, &shape, 0.1)?, g.builder.transpose(x, &[1, 0, 2])?);
    let shift_state =
        |builder: &mut Builder, state| builder.pad(state, 1, shift, -shift, PadMode::Constant(0.0));
    let op = build_scan(Type::new(DType::F32, shape), g.channel_count(x).into(), shift_state)?;
    let results = g.builder.add_many(op, &[initial_state, slices])?;
    g.builder.transpose(results[1], &[1, 0, 2])
}
