//! Every kernel at sizes that streaming audio models use. `PULSENN_ISA` selects the instruction
//! set.

use std::sync::Arc;

use divan::Bencher;
use pulsenn_kernels::*;

fn main() {
    divan::main();
}

fn select_isa() -> Isa {
    Isa::best().expect("PULSENN_ISA names an instruction set")
}

fn random_values(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(0);
    (0..len).map(|_| rng.f32() * 0.2 - 0.1).collect()
}

fn make_offsets(count: usize, stride: usize) -> Vec<usize> {
    (0..count).map(|index| index * stride).collect()
}

fn make_table(start: usize, count: usize, stride: usize) -> Vec<u32> {
    (0..count).map(|index| (start + index * stride) as u32).collect()
}

/// Parses the sizes in a name such as `33x24x16`.
fn parse_sizes<const N: usize>(name: &str) -> [usize; N] {
    let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok());
    numbers.collect::<Vec<_>>().try_into().expect("the name contains N sizes")
}

/// Rounds `offset` up to a cache line.
fn align_offset(offset: usize) -> usize {
    offset.next_multiple_of(16)
}

/// Times calls that alternate between `run` and `run_backwards`, as a stream's do.
fn time_kernel(bencher: Bencher, kernel: Box<dyn Kernel>) {
    let mut arena = AlignedBuffer::from_slice(&random_values(kernel.required_arena_len()));
    let mut scratch = AlignedBuffer::zeroed(kernel.scratch_len());
    let (arena, scratch, task_count) =
        (arena.as_mut_ptr(), scratch.as_mut_ptr(), kernel.task_count());
    let (_flush, mut backwards) = (FlushDenormals::new(), false);
    bencher.bench_local(|| {
        backwards = !backwards;
        // SAFETY: both buffers have the length that the kernel requires, and over-read padding.
        unsafe {
            match backwards {
                true => kernel.run_backwards(arena, scratch, 0..task_count),
                false => kernel.run(arena, scratch, 0..task_count),
            }
        }
    });
}

fn time_gemm(bencher: Bencher, [groups, m, k, n]: [usize; 4], weights: &[f32]) {
    let packed = PackedF32::new(
        select_isa(),
        weights,
        &make_offsets(groups, k * n),
        &make_offsets(k, n),
        &make_offsets(n, 1),
    );
    let group = |g| GroupOffsets { lhs: (g * k) as u32, rhs: 0, out: (g * n) as u32 };
    let gemm = Gemm {
        n,
        segments: vec![KSegment { len: k, stride: 1 }],
        indirection: make_table(0, m, groups * k),
        out_rows: make_table(align_offset(m * groups * k), m, groups * n),
        groups: (0..groups).map(group).collect(),
        rhs: GemmRhs::F32(Arc::new(packed)),
        epilogue: Epilogue { bias: Some(random_values(groups * n)), ..Epilogue::default() },
    };
    time_kernel(bencher, gemm.build(select_isa()));
}

/// `m x k x n`.
#[divan::bench(args = [
    "33x24x16", "65x45x16", "64x144x48", "96x64x64", "32x192x1", "129x80x2", "1x400x1200",
    "14400x64x192",
])]
fn gemm(bencher: Bencher, shape: &str) {
    let [m, k, n] = parse_sizes(shape);
    time_gemm(bencher, [1, m, k, n], &random_values(k * n));
}

#[divan::bench(args = ["16 of 1x32x16"])]
fn gemm_grouped(bencher: Bencher, shape: &str) {
    let [groups, m, k, n] = parse_sizes(shape);
    time_gemm(bencher, [groups, m, k, n], &random_values(groups * k * n));
}

#[divan::bench(args = ["3x192x64"])]
fn gemm_banded(bencher: Bencher, shape: &str) {
    let [m, k, n] = parse_sizes(shape);
    let weight = |index: usize| f32::from((index / n).abs_diff(index % n * k / n) <= k / n);
    time_gemm(bencher, [1, m, k, n], &(0..k * n).map(weight).collect::<Vec<_>>());
}

/// `rows x taps x channels`.
#[divan::bench(args = ["33x9x16", "96x3x64"])]
fn depthwise(bencher: Bencher, shape: &str) {
    let [m, taps, channels] = parse_sizes(shape);
    let depthwise = DepthwiseConv {
        channels,
        taps,
        indirection: (0..m).flat_map(|row| make_table(row * channels, taps, channels)).collect(),
        out_rows: make_table(align_offset((m + taps) * channels), m, channels),
        weights: Arc::new(AlignedBuffer::from_slice(&random_values(taps * channels))),
        epilogue: Epilogue::default(),
    };
    time_kernel(bencher, depthwise.build(select_isa()));
}

/// The first input is dense, and the second has one element per row.
fn time_elementwise(
    bencher: Bencher,
    [m, n]: [usize; 2],
    inputs: usize,
    program: Vec<Instruction>,
) {
    let input = |rows, stride| ElementwiseInput { source: Source::Arena, rows, stride };
    let inputs = [input(make_table(0, m, n), 1), input(make_table(0, m, 1), 0)][..inputs].to_vec();
    time_kernel(
        bencher,
        Elementwise { n, inputs, program, out_rows: make_table(align_offset(m * n), m, n) }
            .build(select_isa()),
    );
}

#[divan::bench(args = ["1x16", "1x528", "1x4000", "33x16", "257x2", "257x3"])]
fn elementwise_scale_rows(bencher: Bencher, shape: &str) {
    let program = vec![Instruction::Binary(Binary::Mul, Arg::Input(0), Arg::Input(1))];
    time_elementwise(bencher, parse_sizes(shape), 2, program);
}

#[divan::bench(args = ["1x16", "1x528"])]
fn elementwise_eight_steps(bencher: Bencher, shape: &str) {
    let step = |i: usize| {
        let last = i.checked_sub(1).map_or(Arg::Input(0), Arg::Result);
        Instruction::MulAdd(last, Arg::Input(0), Arg::Scalar(0.5))
    };
    time_elementwise(bencher, parse_sizes(shape), 1, (0..8).map(step).collect());
}

#[divan::bench(args = [
    Unary::Exp, Unary::Log, Unary::Sigmoid, Unary::Tanh, Unary::Erf, Unary::Softplus, Unary::Sin,
    Unary::Atan,
])]
fn elementwise_1024(bencher: Bencher, function: Unary) {
    time_elementwise(bencher, [1, 1024], 1, vec![Instruction::Unary(function, Arg::Input(0))]);
}

#[divan::bench]
fn elementwise_1024_pow(bencher: Bencher) {
    let power = Instruction::Binary(Binary::Pow, Arg::Result(0), Arg::Scalar(0.3));
    time_elementwise(
        bencher,
        [1, 1024],
        1,
        vec![Instruction::Unary(Unary::Abs, Arg::Input(0)), power],
    );
}

#[divan::bench(args = ["1x528", "33x16", "16x33", "257x2", "2x257", "3x257", "257x3", "96x64", "512x512"])]
fn transpose(bencher: Bencher, shape: &str) {
    let [m, n] = parse_sizes(shape);
    let axes = vec![
        CopyAxis { len: m, src_stride: n as isize, dst_stride: 1 },
        CopyAxis { len: n, src_stride: 1, dst_stride: m as isize },
    ];
    let region =
        CopyRegion { source: Source::Arena, src_offset: 0, dst_offset: align_offset(m * n), axes };
    time_kernel(bencher, StridedCopy { regions: vec![region] }.build(select_isa()));
}

/// `outer x len x inner`.
#[divan::bench(args = ["1x528x1", "1x33x16", "16x33x1", "257x2x1", "64x64x64"])]
fn reduce(bencher: Bencher, shape: &str) {
    let ([outer, len, inner], reduction) = (parse_sizes(shape), Reduction::SumSquares);
    let output_offset = align_offset(outer * len * inner);
    time_kernel(
        bencher,
        Reduce { reduction, scale: 1.0, outer, len, inner, input_offset: 0, output_offset }
            .build(select_isa()),
    );
}

#[divan::bench(args = ["96x24", "144x36", "1x1000"])]
fn softmax(bencher: Bencher, shape: &str) {
    let [row_count, n] = parse_sizes(shape);
    time_kernel(
        bencher,
        Softmax {
            log: false,
            row_count,
            n,
            input_offset: 0,
            output_offset: align_offset(row_count * n),
        }
        .build(select_isa()),
    );
}

#[divan::bench(args = ["1x528", "64x64", "24x36"])]
fn normalize(bencher: Bencher, shape: &str) {
    let [row_count, n] = parse_sizes(shape);
    let scale = Some(Arc::new(AlignedBuffer::from_slice(&random_values(n))));
    let (bias, residual_offset, output_offset) =
        (scale.clone(), Some(0), align_offset(row_count * n));
    let normalize = Normalize {
        center: true,
        epsilon: 1e-5,
        row_count,
        n,
        scale,
        bias,
        residual_offset,
        input_offset: 0,
        output_offset,
    };
    time_kernel(bencher, normalize.build(select_isa()));
}

/// The recurrent weights are block-diagonal, with `cell_count` independent cells.
fn time_rnn(
    bencher: Bencher,
    cell: RnnCell,
    [hidden_size, seq_len, batch_size, cell_count]: [usize; 4],
) {
    let (gates, cell_state_count) = if cell == RnnCell::Lstm { (4, batch_size) } else { (3, 0) };
    let mut r = random_values(gates * hidden_size * hidden_size);
    let get_cell_index = |unit: usize| unit % hidden_size * cell_count / hidden_size;
    (0..r.len())
        .filter(|&i| get_cell_index(i) != get_cell_index(i / hidden_size))
        .for_each(|i| r[i] = 0.0);
    let output_offset = align_offset(seq_len * batch_size * gates * hidden_size);
    let state = align_offset(output_offset + seq_len * batch_size * hidden_size);
    let c0 = make_table(state + batch_size * hidden_size, cell_state_count, hidden_size);
    let rnn = Rnn {
        weights: Arc::new(PackedRnn::new(select_isa(), cell, hidden_size, batch_size, &r, None)),
        seq_len,
        batch_size,
        input_rows: make_table(0, seq_len * batch_size, gates * hidden_size),
        h0: make_table(state, batch_size, hidden_size),
        out_rows: make_table(output_offset, seq_len * batch_size, hidden_size),
        c_out: c0.clone(),
        c0,
    };
    time_kernel(bencher, rnn.build(select_isa()));
}

/// `hidden_size x seq_len x batch_size`, and the number of independent cells in the state.
#[divan::bench(args = [
    "8x33x1 in 2", "8x1x33 in 1", "16x33x1 in 4", "16x33x1 in 1", "16x1x33 in 2", "16x1x33 in 1",
    "24x16x1 in 1", "36x1x24 in 1", "48x1x24 in 1", "64x48x1 in 1", "64x1x48 in 1",
    "256x1x1 in 1", "400x1x1 in 1", "64x100x100 in 1",
])]
fn gru(bencher: Bencher, shape: &str) {
    time_rnn(bencher, RnnCell::Gru, parse_sizes(shape));
}

#[divan::bench(args = ["128x1x1 in 1", "128x200x1 in 1"])]
fn lstm(bencher: Bencher, shape: &str) {
    time_rnn(bencher, RnnCell::Lstm, parse_sizes(shape));
}

#[divan::bench(args = [320, 512, 960])]
fn fft(bencher: Bencher, n: usize) {
    let kind = FftKind::RealForward;
    time_kernel(
        bencher,
        Fft { kind, n, row_count: 1, input_offset: 0, output_offset: align_offset(n) }
            .build(select_isa()),
    );
}
