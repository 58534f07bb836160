//! Checks kernels against the reference: the optional features when a device is opened, and every
//! kernel variant on request.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pulsenn_graph::op::{Attention, Band, Binary, Cell, Reduction, Unary, Zeroed};
use pulsenn_graph::{Builder, DType, Error, Graph, Op, Result, Tensor, Type, Value, reference};

use crate::lower::list_gemm_tiles;
use crate::{Arena, Capabilities, Compiler, Gpu, Program};

/// The bounds on the relative error, without and with operands that are rounded to `f16`.
const F32_TOLERANCE: f64 = 1e-5;
const FP16_TOLERANCE: f64 = 2e-3;

/// The result of checking and timing one kernel variant.
#[derive(Clone, Debug)]
pub struct KernelReport {
    /// What was computed, with the precision unless that is `f32`.
    pub case: String,
    /// The step with the most flops, as a profile names it.
    pub step: String,
    /// The norm of the difference from the reference, over the norm of the reference.
    pub error: f64,
    /// Whether `error` is within the precision's tolerance.
    pub passed: bool,
    /// Floating-point operations in one run.
    pub flops: u64,
    /// The shortest run, by the device's clock.
    pub time: Duration,
}

/// A graph with one output, with inputs for it and the reference's result.
struct TestCase {
    graph: Graph,
    inputs: Vec<Tensor>,
    expected: Tensor,
}

impl TestCase {
    fn new(
        inputs: Vec<Tensor>,
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Value>,
    ) -> Result<Self> {
        let mut builder = Builder::new();
        let add_input =
            |x: &Tensor| builder.input("x", Type::new(x.dtype(), x.shape().iter().copied()));
        let values: Vec<_> = inputs.iter().map(add_input).collect();
        let output = build(&mut builder, &values)?;
        builder.output("y", output);
        let graph = builder.finish();
        Ok(Self { expected: reference::run(&graph, &inputs)?.remove(0), graph, inputs })
    }

    /// `op` on seeded random inputs of `shapes`.
    fn from_op(op: Op, shapes: &[&[usize]]) -> Result<Self> {
        let mut rng = fastrand::Rng::with_seed(0);
        let make_input = |shape: &&[usize]| {
            Tensor::from_f64s(DType::F32, shape, std::iter::repeat_with(|| rng.f64() - 0.5))
        };
        Self::new(shapes.iter().map(make_input).collect(), |builder, inputs| {
            Ok(builder.add_many(op, inputs)?[0])
        })
    }

    /// Returns the program and the relative error of its result, which may be NaN.
    fn run(&self, compiler: &Compiler, arena: &mut Arena) -> Result<(Program, f64)> {
        let refuse_host_call = |_| Err(Error::unsupported("a self-test case has no GPU kernel"));
        let program = compiler.compile(&self.graph, &[], &refuse_host_call)?;
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let mut outputs = [Tensor::zeros(self.expected.dtype(), self.expected.shape())];
        program.init_arena(arena);
        program.run_borrowed(arena, &inputs, &mut outputs)?;
        let (actual, expected) = (outputs[0].to_f64s(), self.expected.to_f64s());
        let squared_error = |(x, y): (&f64, &f64)| if x == y { 0.0 } else { (x - y).powi(2) };
        let error: f64 = actual.iter().zip(&expected).map(squared_error).sum();
        let norm: f64 = expected.iter().filter(|x| x.is_finite()).map(|x| x * x).sum();
        Ok((program, (error / norm).sqrt()))
    }
}

fn make_attention_case(head_count: usize, len: usize, head_dim: usize) -> Result<TestCase> {
    let (band, floor) = (Band { first: None, last: Some(0) }, f32::NEG_INFINITY);
    let attention = Attention { scale: 1.0, softcap: None, band, floor, zeroed: Zeroed::Never };
    TestCase::from_op(Op::Attention(attention), &[&[head_count, len, head_dim][..]; 3])
}

/// Casts to `f16` of ties, subnormals and overflows. The reference's result is exact.
fn make_fp16_rounding_case() -> Result<TestCase> {
    let ulp = 2f64.powi(-10);
    let values =
        [1.0 + 0.5 * ulp, 1.0 + 1.5 * ulp, 1.0 + 0.75 * ulp, 3e-6, 4e-8, 65519.0, 65520.0, 1e9];
    let values = values.into_iter().flat_map(|value| [value, -value]);
    let input = Tensor::from_f64s(DType::F32, &[16], values);
    TestCase::new(vec![input], |builder, x| {
        let rounded = builder.cast(x[0], DType::F16)?;
        let rounded = builder.cast(rounded, DType::F32)?;
        builder.binary(Binary::Sub, rounded, x[0])
    })
}

/// Returns the reported capabilities of `gpu`, without each optional feature that fails its test.
pub(crate) fn verify_capabilities(gpu: &Arc<Gpu>) -> Capabilities {
    let reported = gpu.reported_capabilities();
    let mut verified = Capabilities {
        max_subgroup_size: None,
        cooperative_matrix_size: None,
        has_int64: false,
        ..reported
    };
    let mut arena = Arena::default();
    let mut try_enable = |enable: &dyn Fn(&mut Capabilities),
                          tolerance,
                          make_case: &dyn Fn() -> Result<TestCase>| {
        let mut candidate = verified;
        enable(&mut candidate);
        let compiler = Compiler::new(gpu.clone())
            .with_capabilities(candidate)
            .with_fp16(tolerance == FP16_TOLERANCE);
        if candidate != verified
            && let Ok((_, error)) = make_case().and_then(|case| case.run(&compiler, &mut arena))
            && error <= tolerance
        {
            verified = candidate;
        }
    };
    try_enable(&|candidate| candidate.has_int64 = reported.has_int64, 0.0, &|| {
        TestCase::from_op(Op::Transpose(vec![2, 0, 1]), &[&[7, 13, 11]])
    });
    try_enable(&|candidate| candidate.rounds_fp16_to_even = true, 0.0, &make_fp16_rounding_case);
    try_enable(
        &|candidate| candidate.max_subgroup_size = reported.max_subgroup_size,
        F32_TOLERANCE,
        &|| {
            TestCase::from_op(
                Op::Reduce { reduction: Reduction::Sum, axes: vec![1] },
                &[&[3, 1023]],
            )
        },
    );
    let enable_matrices = |candidate: &mut Capabilities| {
        candidate.cooperative_matrix_size =
            candidate.max_subgroup_size.and(reported.cooperative_matrix_size);
    };
    try_enable(&enable_matrices, FP16_TOLERANCE, &|| {
        TestCase::from_op(Op::MatMul, &[&[40, 48], &[48, 40]])
    });
    verified
}

/// Checks and times every kernel on `gpu`, with every GEMM tile, and with all features that the
/// driver reports. About `time_budget` is spent on timing.
pub fn benchmark_kernels(gpu: &Arc<Gpu>, time_budget: Duration) -> Result<Vec<KernelReport>> {
    let rounds_fp16_to_even = gpu.capabilities().rounds_fp16_to_even;
    let capabilities = Capabilities { rounds_fp16_to_even, ..gpu.reported_capabilities() };
    let create_compiler = |allows_fp16| {
        Compiler::new(gpu.clone()).with_capabilities(capabilities).with_fp16(allows_fp16)
    };
    let gemm = TestCase::from_op(Op::MatMul, &[&[260, 200], &[200, 264]])?;
    let conv = Op::Conv { strides: vec![1, 1], dilations: vec![1, 1], groups: 1 };
    let gemm_based = [
        ("split-K GEMM", TestCase::from_op(Op::MatMul, &[&[16, 4096], &[4096, 24]])?),
        ("convolution", TestCase::from_op(conv, &[&[1, 32, 26, 26], &[48, 32, 3, 3]])?),
        ("attention, head 64", make_attention_case(2, 200, 64)?),
        ("attention, head 128", make_attention_case(2, 200, 128)?),
    ];
    let rows: &[&[usize]] = &[&[256, 1000]];
    let gru = Op::Rnn { cell: Cell::Gru, reverse: false };
    let f32_only = [
        ("GEMV", TestCase::from_op(Op::MatMul, &[&[1, 1024], &[1024, 1024]])?),
        ("elementwise", TestCase::from_op(Op::Unary(Unary::Tanh), rows)?),
        ("transpose", TestCase::from_op(Op::Transpose(vec![1, 0]), rows)?),
        (
            "reduction",
            TestCase::from_op(Op::Reduce { reduction: Reduction::Max, axes: vec![0] }, rows)?,
        ),
        ("softmax", TestCase::from_op(Op::Softmax { axis: 1, log: false }, rows)?),
        (
            "normalization",
            TestCase::from_op(Op::Normalize { axis: 1, center: true, epsilon: 1e-5 }, rows)?,
        ),
        ("cumulative sum", TestCase::from_op(Op::CumSum { axis: 0 }, rows)?),
        (
            "top-k",
            TestCase::from_op(Op::TopK { axis: 1, k: 5.into(), largest: true }, &[&[16, 200]])?,
        ),
        ("GRU", TestCase::from_op(gru, &[&[8, 4, 96], &[96, 32], &[4, 32], &[32]])?),
    ];

    let mut variants: Vec<_> =
        f32_only.iter().map(|(name, case)| (*name, case, create_compiler(false))).collect();
    for allows_fp16 in [false, true] {
        variants.extend(
            gemm_based.iter().map(|(name, case)| (*name, case, create_compiler(allows_fp16))),
        );
        for tile in list_gemm_tiles(capabilities, allows_fp16) {
            variants.push((
                "GEMM",
                &gemm,
                Compiler { forced_gemm_tile: Some(tile), ..create_compiler(allows_fp16) },
            ));
        }
    }
    let time_per_variant = time_budget / variants.len() as u32;
    let measure_variant = |(name, case, compiler): (&str, &TestCase, Compiler)| {
        let mut arena = Arena::default();
        let (program, error) = case.run(&compiler, &mut arena)?;
        let inputs: Vec<_> = case.inputs.iter().map(Tensor::view).collect();
        let (start, mut time) = (Instant::now(), Duration::MAX);
        while time == Duration::MAX || start.elapsed() < time_per_variant {
            let mut step_times = vec![Duration::ZERO; program.steps().len()];
            program.run_timed(&mut arena, &inputs, &mut step_times)?;
            time = time.min(step_times.iter().sum());
        }
        let (suffix, tolerance) =
            if compiler.allows_fp16 { (", f16", FP16_TOLERANCE) } else { ("", F32_TOLERANCE) };
        let heaviest = program.steps().iter().max_by_key(|step| step.flops);
        Ok(KernelReport {
            case: format!("{name}{suffix}"),
            step: heaviest.map(|step| step.kernel.clone()).unwrap_or_default(),
            error,
            passed: error <= tolerance,
            flops: program.steps().iter().map(|step| step.flops).sum(),
            time,
        })
    };
    variants.into_iter().map(measure_variant).collect()
}
