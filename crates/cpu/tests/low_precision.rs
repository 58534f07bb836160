//! Low-precision weights select the low-precision kernels, and give the reference's results.

use fastrand::Rng;
use pulsenn_cpu::{Arena, Compiler, Precision};
use pulsenn_graph::op::{Binary, Cell, PadMode, Reduction, Unary};
use pulsenn_graph::{Builder, DType, Graph, Op, Tensor, Type, Value, passes, reference};
use pulsenn_kernels::Isa;

/// Large enough that no widening is folded.
const K: usize = 288;
const N: usize = 250;

struct GraphGenerator {
    builder: Builder,
    rng: Rng,
}

impl GraphGenerator {
    fn new(seed: u64) -> Self {
        Self { builder: Builder::new(), rng: Rng::with_seed(seed) }
    }

    fn add_floats(&mut self, dtype: DType, shape: &[usize], size: f64) -> Value {
        let values = std::iter::repeat_with(|| (self.rng.f64() * 2.0 - 1.0) * size);
        self.builder.constant(Tensor::from_f64s(dtype, shape, values))
    }

    fn add_quantized_values(
        &mut self,
        dtype: DType,
        shape: &[usize],
        end: i64,
        target_dtype: DType,
    ) -> Value {
        let values = std::iter::repeat_with(|| self.rng.i64(0..end));
        let quantized_values = self.builder.constant(Tensor::from_i64s(dtype, shape, values));
        self.builder.cast(quantized_values, target_dtype).unwrap()
    }

    fn add_binary(&mut self, function: Binary, a: Value, b: Value) -> Value {
        self.builder.binary(function, a, b).unwrap()
    }

    fn input(&mut self, shape: &[usize]) -> Value {
        self.builder.input("x", Type::new(DType::F32, shape.iter().copied()))
    }

    /// `[n, k]` weights, stored in this way.
    fn add_weights(&mut self, kind: &str, [n, k]: [usize; 2]) -> Value {
        let (numbers, blocks) = match kind {
            "f32" => return self.add_floats(DType::F32, &[n, k], 0.1),
            "f16" | "bf16" => {
                let dtype = if kind == "f16" { DType::F16 } else { DType::BF16 };
                let fp16_weights = self.add_floats(dtype, &[n, k], 0.1);
                return self.builder.cast(fp16_weights, DType::F32).unwrap();
            }
            "int8" => (self.add_quantized_values(DType::U8, &[n, 1, k], 256, DType::F32), 1),
            "int4" => {
                let int4_values =
                    (0..512).map(|index| ((index / 2) >> (index % 2 * 4) & 15) as f32);
                let table = self.builder.constant(Tensor::from_elements(&[256, 2], int4_values));
                let bytes = self.add_quantized_values(DType::U8, &[n, k / 2], 256, DType::I64);
                let quantized_values =
                    self.builder.add(Op::Gather { axis: 0 }, &[table, bytes]).unwrap();
                (self.builder.reshape(quantized_values, [n, k / 16, 16]).unwrap(), k / 16)
            }
            _ => {
                let table = self.add_floats(
                    DType::F32,
                    &[if self.rng.clone().bool() { 16 } else { 64 }],
                    0.1,
                );
                let indices = self.add_quantized_values(DType::U8, &[n, k], 64, DType::I64);
                let size = self.builder.ty(table).element_count().size().unwrap() as f64;
                let indices = self.builder.binary_scalar(Binary::Min, indices, size - 1.0).unwrap();
                return self.builder.add(Op::Gather { axis: 0 }, &[table, indices]).unwrap();
            }
        };
        let zero_point = self.add_quantized_values(
            DType::U8,
            &[n, blocks, 1],
            if blocks > 1 { 16 } else { 256 },
            DType::F32,
        );
        let scale =
            self.add_floats(DType::F32, &[n, blocks, 1], if blocks > 1 { 1e-2 } else { 1e-3 });
        let centered = self.add_binary(Binary::Sub, numbers, zero_point);
        let scaled = self.add_binary(Binary::Mul, centered, scale);
        self.builder.reshape(scaled, [n, k]).unwrap()
    }

    /// `x` quantized to uint8, minus its zero point.
    fn quantize_input(&mut self, x: Value, target_dtype: DType) -> Value {
        let scaled = self.builder.binary_scalar(Binary::Mul, x, 256.0).unwrap();
        let bytes = self.builder.cast(scaled, DType::U8).unwrap();
        let quantized_values = self.builder.cast(bytes, target_dtype).unwrap();
        self.builder.binary_scalar(Binary::Sub, quantized_values, 100.0).unwrap()
    }

    fn add_matmul(&mut self, x: Value, weights: Value) -> Value {
        let transposed = self.builder.transpose(weights, &[1, 0]).unwrap();
        self.builder.matmul(x, transposed).unwrap()
    }

    fn add_convolution(&mut self, x: Value, weights: Value) -> Value {
        let x = self.builder.pad(x, 2, 1, 1, PadMode::Constant(0.0)).unwrap();
        let filters = self.builder.reshape(weights, [N, K / 3, 3]).unwrap();
        let op = Op::Conv { strides: vec![2], dilations: vec![1], groups: 1 };
        self.builder.add(op, &[x, filters]).unwrap()
    }

    fn finish(mut self, result: Value) -> Graph {
        self.builder.output("y", result);
        self.builder.finish()
    }
}

/// The relative error, and the steps' names.
fn measure_error(graph: &Graph, isa: Isa, precision: Precision) -> (f64, String) {
    let compiler = Compiler::with_isa(isa).with_precision(precision);
    let program = compiler.compile(&passes::simplify(graph).unwrap(), &[]).unwrap();
    let (mut rng, ty) = (Rng::with_seed(7), graph.ty(graph.inputs()[0].value));
    let noise = std::iter::repeat_with(|| rng.f64() * if ty.dtype.is_float() { 1.0 } else { 99.0 });
    let input = Tensor::from_f64s(ty.dtype, &ty.static_shape().unwrap(), noise);
    let mut arena = Arena::default();
    program.init_arena(&mut arena);
    program.get_input_mut(&mut arena, 0).copy_from_slice(input.bytes());
    program.run(&mut arena).unwrap();
    let expected = reference::run(graph, &[input]).unwrap()[0].to_f64s();
    let actual: &[f32] = bytemuck::cast_slice(program.get_output(&arena, 0));
    let error: f64 = actual.iter().zip(&expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
    let steps: Vec<_> = program.steps().iter().map(|step| step.kernel.as_str()).collect();
    // A decoded panel is up to a quarter of the weights, and the smallest table two thirds.
    assert!(
        program.arena_bytes() < K * N * size_of::<f32>() / 2,
        "a weight was widened by {steps:?}"
    );
    assert!(program.steps().iter().all(|step| !step.reference), "{steps:?}");
    ((error / expected.iter().map(|x| x * x).sum::<f64>()).sqrt(), steps.join("; "))
}

const KINDS: [&str; 5] = ["f16", "bf16", "int8", "int4", "palette"];

#[test]
fn gemms_and_convolutions_decode_their_weights() {
    for (seed, kind) in (0..).zip(KINDS.repeat(4)) {
        let (mut generator, rows) = (GraphGenerator::new(seed), [1, 3, 11][seed as usize % 3]);
        let weights = generator.add_weights(kind, [N, K]);
        let result = if seed % 2 == 0 || kind == "int4" {
            let x = generator.input(&[rows, K]);
            generator.add_matmul(x, weights)
        } else {
            let x = generator.input(&[1, K / 3, rows + 2]);
            generator.add_convolution(x, weights)
        };
        let graph = generator.finish(result);
        for isa in Isa::available() {
            let (error, steps) = measure_error(&graph, isa, Precision::F32);
            assert!(error < 2e-6 && steps.contains(&format!("of {kind}")), "{error}: {steps}");
        }
    }
}

#[test]
fn rnns_and_gathers_decode_their_weights() {
    for (seed, kind) in (0..).zip(KINDS) {
        let (mut generator, hidden) = (GraphGenerator::new(seed), 160);
        let (table, weights) = (
            generator.add_weights(kind, [100, 3 * hidden]),
            generator.add_weights(kind, [3 * hidden, hidden]),
        );
        let batch = 1 + seed as usize;
        let tokens = generator.builder.input("tokens", Type::new(DType::I64, [2, batch]));
        let x = generator.builder.add(Op::Gather { axis: 0 }, &[table, tokens]).unwrap();
        let (initial_state, bias) = (
            generator.add_floats(DType::F32, &[batch, hidden], 1.0),
            generator.add_floats(DType::F32, &[hidden], 1.0),
        );
        let op = Op::Rnn { cell: Cell::Gru, reverse: false };
        let states = generator.builder.add(op, &[x, weights, initial_state, bias]).unwrap();
        let graph = generator.finish(states);
        for isa in Isa::available() {
            let (error, steps) = measure_error(&graph, isa, Precision::F32);
            assert!(error < 2e-6, "{kind} is off by {error}: {steps}");
        }
    }
}

#[test]
fn quantized_operands_use_the_int8_gemm() {
    for seed in 0..8 {
        let (mut generator, is_conv, is_integer) =
            (GraphGenerator::new(seed), seed & 1 > 0, seed & 2 > 0);
        let rows = if seed & 4 > 0 { 1 } else { 9 };
        let x = generator.input(&if is_conv { vec![1, K / 3, rows + 2] } else { vec![rows, K] });
        let (x, weights) = if is_integer {
            let quantized_values =
                generator.add_quantized_values(DType::I8, &[N, K], 256, DType::I32);
            (
                generator.quantize_input(x, DType::I32),
                generator.builder.binary_scalar(Binary::Sub, quantized_values, 3.0).unwrap(),
            )
        } else {
            let quantized_values = generator.quantize_input(x, DType::F32);
            (
                generator.builder.binary_scalar(Binary::Mul, quantized_values, 0.01).unwrap(),
                generator.add_weights("int8", [N, K]),
            )
        };
        let accumulators = if is_conv {
            generator.add_convolution(x, weights)
        } else {
            generator.add_matmul(x, weights)
        };
        let result = generator.builder.cast(accumulators, DType::F32).unwrap();
        let graph = generator.finish(result);
        for isa in Isa::available() {
            let (error, steps) = measure_error(&graph, isa, Precision::F32);
            assert!(error < 2e-6, "seed {seed} is off by {error}: {steps}");
            assert_eq!(steps.contains("of integers"), isa.int8_dot_kind().is_some(), "{steps}");
        }
    }
}

#[test]
fn gemm_fuses_dynamic_quantization() {
    // The last scale is too small for the range, so that both ends saturate.
    for (seed, (rows, levels)) in (0..).zip([(1, 255.0), (9, 255.0), (14, 700.0)]) {
        let mut generator = GraphGenerator::new(seed);
        let x = generator.input(&[rows, K]);
        let quantized_values = generator.add_quantized_values(DType::I8, &[K, N], 256, DType::I32);
        let columns = generator.add_floats(DType::F32, &[if seed == 1 { 1 } else { N }], 0.01);
        let mut build = || {
            let b = &mut generator.builder;
            let x = b.binary_scalar(Binary::Sub, x, 0.25)?;
            let max = b.reduce(Reduction::Max, x, &[0, 1])?;
            let max = b.reshape(max, [0; 0])?;
            let scale = b.binary_scalar(Binary::Div, max, levels * 0.75)?;
            let zero_point = b.binary_scalar(Binary::Mul, max, 85.0)?;
            let zero_point = b.cast(zero_point, DType::U8)?;
            let (scaled, shift) =
                (b.binary(Binary::Div, x, scale)?, b.cast(zero_point, DType::F32)?);
            let rounded = b.unary(Unary::Round, scaled)?;
            let shifted = b.binary(Binary::Add, rounded, shift)?;
            let raised = b.binary_scalar(Binary::Max, shifted, 0.0)?;
            let clamped = b.binary_scalar(Binary::Min, raised, 255.0)?;
            let bytes = b.cast(clamped, DType::U8)?;
            let (bytes, zero_point) = (b.cast(bytes, DType::I32)?, b.cast(zero_point, DType::I32)?);
            let lhs = b.binary(Binary::Sub, bytes, zero_point)?;
            let accumulators = b.matmul(lhs, quantized_values)?;
            let (accumulators, factor) =
                (b.cast(accumulators, DType::F32)?, b.binary(Binary::Mul, scale, columns)?);
            b.binary(Binary::Mul, accumulators, factor)
        };
        let result = build().unwrap();
        let graph = generator.finish(result);
        for isa in Isa::available() {
            let (error, steps) = measure_error(&graph, isa, Precision::F32);
            assert!(error < 2e-6, "seed {seed} is off by {error}: {steps}");
            let passes = steps.matches(&format!("x{},", rows * K)).count();
            let is_fused = steps.ends_with("of integers") && passes == 1;
            assert_eq!(is_fused, isa.int8_dot_kind().is_some(), "{steps}");
        }
    }
}

#[test]
fn each_precision_stays_within_its_tolerance() {
    let limits = [("f32", 1e-6), ("f16", 4e-4), ("bf16", 4e-3), ("int8", 8e-3)];
    for (rows, (name, limit)) in [1, 9].into_iter().flat_map(|rows| limits.map(|l| (rows, l))) {
        let mut generator = GraphGenerator::new(0);
        let (x, weights) = (generator.input(&[rows, K]), generator.add_weights("f32", [N, K]));
        let result = generator.add_matmul(x, weights);
        let graph = generator.finish(result);
        for isa in Isa::available() {
            let (error, steps) = measure_error(&graph, isa, name.parse().unwrap());
            // Rounding the lhs, and each of 256 partial sums, adds errors of their own.
            let limit = match name {
                "f16" if steps.contains("on SME, f32 accumulation") => 6e-4,
                "f16" if steps.contains("fp16 accumulation") => 3e-3,
                _ => limit,
            };
            assert!(error < limit && (error > 1e-5) == (name != "f32"), "{name}: {error}, {steps}");
        }
    }
}
