//! Checks and times each kind of kernel with each instruction set of this machine.

use std::time::{Duration, Instant};

use pulsenn_cpu::{Arena, Compiler, Isa};
use pulsenn_graph::op::{Attention, Band, Binary, Cell, Reduction, Transform, Unary, Zeroed};
use pulsenn_graph::{Builder, Graph, Op, Type, Value, passes, reference};

use crate::check::compute_relative_error;
use crate::{DType, Precision, Result, Tensor, TensorView};

/// One small graph, run with one instruction set.
#[derive(Clone, Debug)]
pub struct Trial {
    /// What it computes, and at which precision unless that is `f32`.
    pub case: String,
    /// The name that `PULSENN_ISA` takes.
    pub instruction_set: &'static str,
    /// The step that does most of the work, as a profile names it.
    pub step: String,
    /// The norm of the difference from the reference, over the reference's norm.
    pub error: f64,
    /// Whether the error is within what the precision permits.
    pub passed: bool,
    /// Floating-point operations in one run.
    pub flops: u64,
    /// The shortest run.
    pub time: Duration,
}

/// The instruction sets of this machine, fastest first.
pub fn instruction_sets() -> Vec<&'static str> {
    Isa::available().into_iter().map(Isa::name).collect()
}

/// As [`run`], for every kernel variant of the GPU. Returns the adapter's name and the trials,
/// whose `instruction_set` is `gpu`.
#[cfg(feature = "gpu")]
pub fn run_on_gpu(time_budget: Duration) -> Result<(String, Vec<Trial>)> {
    let gpu = pulsenn_gpu::Gpu::get_shared()?;
    let to_trial = |report| {
        let pulsenn_gpu::KernelReport { case, step, error, passed, flops, time } = report;
        Trial { case, instruction_set: "gpu", step, error, passed, flops, time }
    };
    let reports = pulsenn_gpu::benchmark_kernels(&gpu, time_budget)?;
    Ok((gpu.name().into(), reports.into_iter().map(to_trial).collect()))
}

/// Runs every case at least once, and spends about `time` in all on timing them.
pub fn run(time: Duration) -> Result<Vec<Trial>> {
    let (isas, mut trials) = (Isa::available(), Vec::new());
    let trial_count: usize = CASES.iter().map(|case| case.2.len() * isas.len()).sum();
    for (name, shape, precisions, build) in CASES {
        let mut builder = Builder::new();
        let x = builder.input("x", Type::new(DType::F32, shape.iter().copied()));
        let y = build(&mut builder, x)?;
        builder.output("y", y);
        let (graph, input) = (builder.finish(), make_noise(shape, 1.0));
        let expected = reference::run(&graph, std::slice::from_ref(&input))?.remove(0);
        let graph = passes::simplify(&graph)?;
        for &(suffix, precision, tolerance) in precisions {
            for &isa in &isas {
                let compiler = Compiler::with_isa(isa).with_precision(precision);
                let trial =
                    run_trial(&compiler, &graph, [&input, &expected], time / trial_count as u32)?;
                let (case, passed) = (format!("{name}{suffix}"), trial.error <= tolerance);
                trials.push(Trial { case, passed, ..trial });
            }
        }
    }
    Ok(trials)
}

fn run_trial(
    compiler: &Compiler,
    graph: &Graph,
    [input, expected]: [&Tensor; 2],
    budget: Duration,
) -> Result<Trial> {
    let (program, mut arena) = (compiler.compile(graph, &[])?, Arena::default());
    program.init_arena(&mut arena);
    let (start, mut time) = (Instant::now(), Duration::MAX);
    while time == Duration::MAX || start.elapsed() < budget {
        program.get_input_mut(&mut arena, 0).copy_from_slice(input.bytes());
        let before = Instant::now();
        program.run(&mut arena)?;
        time = time.min(before.elapsed());
    }
    let actual =
        TensorView::from_bytes(DType::F32, expected.shape(), program.get_output(&arena, 0))?;
    let heaviest = program.steps().iter().max_by_key(|step| step.flops);
    Ok(Trial {
        case: String::new(),
        instruction_set: compiler.isa_name(),
        step: heaviest.map(|step| step.kernel.clone()).unwrap_or_default(),
        error: compute_relative_error(&actual.to_tensor(), expected),
        passed: false,
        flops: program.steps().iter().map(|step| step.flops).sum(),
        time,
    })
}

/// A suffix for the case's name, a precision, and its tolerance.
type PrecisionCase = (&'static str, Precision, f64);
type BuildFn = fn(&mut Builder, Value) -> pulsenn_graph::Result<Value>;

const F32_ONLY: &[PrecisionCase] = &[("", Precision::F32, 1e-5)];
const ALL_PRECISIONS: &[PrecisionCase] = &[
    F32_ONLY[0],
    (", f16", Precision::F16, 4e-3),
    (", bf16", Precision::Bf16, 4e-3),
    (", int8", Precision::Int8, 1e-2),
];

/// A name, the input's shape, the precisions, and the rest of the graph.
const CASES: [(&str, &[usize], &[PrecisionCase], BuildFn); 19] = [
    ("matrix", &[64, 256], ALL_PRECISIONS, |builder, x| add_matmul(builder, x, [256, 256])),
    ("vector", &[1, 512], ALL_PRECISIONS, |builder, x| add_matmul(builder, x, [512, 512])),
    ("small matrix", &[32, 24], F32_ONLY, |builder, x| add_matmul(builder, x, [24, 16])),
    ("vector by int4", &[1, 512], F32_ONLY, |builder, x| {
        let quantized = add_int4_weights(builder, DType::F32)?;
        let weights = builder.binary_scalar(Binary::Mul, quantized, 0.01)?;
        builder.matmul(x, weights)
    }),
    ("vector by palette", &[1, 512], F32_ONLY, |builder, x| {
        let (table, quantized) =
            (builder.constant(make_noise(&[16], 0.1)), add_int4_weights(builder, DType::I64)?);
        let weights = builder.add(Op::Gather { axis: 0 }, &[table, quantized])?;
        builder.matmul(x, weights)
    }),
    ("matrix by itself", &[104, 104], F32_ONLY, |builder, x| builder.matmul(x, x)),
    ("convolution", &[1, 32, 200], F32_ONLY, |builder, x| {
        add_convolution(builder, x, &[32, 32, 5], 1)
    }),
    ("image convolution", &[1, 32, 18, 18], F32_ONLY, |builder, x| {
        add_convolution(builder, x, &[32, 32, 3, 3], 1)
    }),
    ("depthwise", &[1, 64, 100], F32_ONLY, |builder, x| {
        add_convolution(builder, x, &[64, 1, 7], 64)
    }),
    ("small GRU", &[32, 1, 48], F32_ONLY, |builder, x| add_gru(builder, x, 16)),
    ("GRU", &[8, 1, 384], F32_ONLY, |builder, x| add_gru(builder, x, 128)),
    ("attention", &[128, 64], F32_ONLY, |builder, x| add_attention(builder, x, 128)),
    ("attention of one query", &[512, 64], F32_ONLY, |builder, x| add_attention(builder, x, 1)),
    ("softmax", &[64, 100], F32_ONLY, |builder, x| {
        builder.add(Op::Softmax { axis: 1, log: false }, &[x])
    }),
    ("normalisation", &[64, 100], F32_ONLY, |builder, x| {
        builder.add(Op::Normalize { axis: 1, center: true, epsilon: 1e-5 }, &[x])
    }),
    ("reduction", &[64, 100], F32_ONLY, |builder, x| builder.reduce(Reduction::Sum, x, &[1])),
    ("elementwise", &[4096], F32_ONLY, |builder, x| {
        let activated = builder.unary(Unary::Tanh, x)?;
        builder.binary(Binary::Mul, activated, x)
    }),
    ("transposition", &[96, 64], F32_ONLY, |builder, x| builder.transpose(x, &[1, 0])),
    ("Fourier", &[4, 512], F32_ONLY, |builder, x| {
        builder.add(Op::Fourier { transform: Transform::RealForward, n: 512 }, &[x])
    }),
];

/// Numbers within `magnitude` of zero that are the same on every machine.
fn make_noise(shape: &[usize], magnitude: f64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(shape.iter().product::<usize>() as u64);
    Tensor::from_f64s(
        DType::F32,
        shape,
        std::iter::repeat_with(|| (rng.f64() * 2.0 - 1.0) * magnitude),
    )
}

fn add_int4_weights(builder: &mut Builder, dtype: DType) -> pulsenn_graph::Result<Value> {
    let mut rng = fastrand::Rng::with_seed(0);
    let quantized = std::iter::repeat_with(|| rng.i64(0..16));
    let quantized = builder.constant(Tensor::from_i64s(DType::U8, &[512, 512], quantized));
    builder.cast(quantized, dtype)
}

fn add_matmul(builder: &mut Builder, x: Value, shape: [usize; 2]) -> pulsenn_graph::Result<Value> {
    let weights = builder.constant(make_noise(&shape, 0.1));
    builder.matmul(x, weights)
}

fn add_convolution(
    builder: &mut Builder,
    x: Value,
    shape: &[usize],
    groups: usize,
) -> pulsenn_graph::Result<Value> {
    let (weights, ones) = (builder.constant(make_noise(shape, 0.1)), vec![1; shape.len() - 2]);
    builder.add(Op::Conv { strides: ones.clone(), dilations: ones, groups }, &[x, weights])
}

fn add_gru(builder: &mut Builder, x: Value, hidden: usize) -> pulsenn_graph::Result<Value> {
    let [weights, initial_state, bias] = [&[3 * hidden, hidden][..], &[1, hidden], &[hidden]]
        .map(|shape| builder.constant(make_noise(shape, 0.1)));
    builder.add(Op::Rnn { cell: Cell::Gru, reverse: false }, &[x, weights, initial_state, bias])
}

fn add_attention(builder: &mut Builder, x: Value, queries: usize) -> pulsenn_graph::Result<Value> {
    let (band, floor) = (Band::default(), f32::NEG_INFINITY);
    let attention = Attention { scale: 0.125, softcap: None, band, floor, zeroed: Zeroed::Never };
    let queries = builder.slice(x, 0, 0, queries)?;
    builder.add(Op::Attention(attention), &[queries, x, x])
}
