//! Values near zero keep their sign and magnitude where a root, logarithm or division reads them.

use fastrand::Rng;
use pulsenn_cpu::{Arena, Compiler, Isa};
use pulsenn_graph::op::{Binary, Reduction, Unary};
use pulsenn_graph::{Builder, DType, Graph, Op, Result, Tensor, Type, Value, passes, reference};

type BuildFn = fn(&mut Builder, Value, Value) -> Result<Value>;

/// Asserts that each output element is within `tolerance` of the reference's, relative to itself.
#[track_caller]
fn assert_matches_reference(graph: &Graph, inputs: &[Tensor], tolerance: f64) {
    let expected = reference::run(graph, inputs).unwrap().remove(0);
    for isa in Isa::available() {
        let simplified = passes::simplify(graph).unwrap();
        let program = Compiler::with_isa(isa).compile(&simplified, &[]).unwrap();
        let mut arena = Arena::default();
        program.init_arena(&mut arena);
        for (index, input) in inputs.iter().enumerate() {
            program.get_input_mut(&mut arena, index).copy_from_slice(input.bytes());
        }
        program.run(&mut arena).unwrap();
        let actual: &[f32] = bytemuck::cast_slice(program.get_output(&arena, 0));
        for (&actual, expected) in actual.iter().zip(expected.to_f64s()) {
            let error = (f64::from(actual) - expected).abs();
            assert!(error <= tolerance * expected.abs(), "{actual:e}, not {expected:e}:\n{graph}");
        }
    }
}

/// Each takes the non-negative `x` of shape `[2, 20]` and an epsilon.
const EPSILON_USES: [BuildFn; 8] = [
    |builder, x, epsilon| {
        let clamped = builder.binary(Binary::Max, x, epsilon)?;
        builder.unary(Unary::Log, clamped)
    },
    |builder, x, epsilon| {
        let shifted = builder.binary(Binary::Add, x, epsilon)?;
        builder.binary(Binary::Div, x, shifted)
    },
    |builder, x, epsilon| {
        let shifted = builder.binary(Binary::Add, x, epsilon)?;
        builder.binary_scalar(Binary::Pow, shifted, -0.25)
    },
    |builder, x, epsilon| {
        let sum = builder.reduce(Reduction::Sum, x, &[1])?;
        let shifted = builder.binary(Binary::Add, sum, epsilon)?;
        let norm = builder.unary(Unary::Sqrt, shifted)?;
        builder.binary(Binary::Div, x, norm)
    },
    |builder, x, epsilon| {
        let is_small = builder.binary(Binary::Less, x, epsilon)?;
        let clamped = builder.add(Op::Select, &[is_small, epsilon, x])?;
        builder.unary(Unary::Log, clamped)
    },
    |builder, x, epsilon| {
        let filters = builder.constant(Tensor::from_elements(&[20, 3], (1..).map(|n| n as f32)));
        let energy = builder.matmul(x, filters)?;
        let shifted = builder.binary(Binary::Add, energy, epsilon)?;
        builder.unary(Unary::Log, shifted)
    },
    |builder, x, epsilon| {
        let filters = builder.constant(Tensor::from_elements(&[20, 3], (1..).map(|n| n as f32)));
        let shifted = builder.binary(Binary::Add, x, epsilon)?;
        let energy = builder.matmul(shifted, filters)?;
        builder.unary(Unary::Log, energy)
    },
    |builder, x, _| builder.add(Op::Normalize { axis: 1, center: false, epsilon: 1e-40 }, &[x]),
];

#[test]
fn denormal_epsilon_is_preserved_as_constant_and_as_input() {
    let x =
        Tensor::from_elements(&[2, 20], (0..40).map(|index| if index < 20 { 0.0 } else { 3.0f32 }));
    for (build, magnitude) in EPSILON_USES.into_iter().flat_map(|f| [(f, 1e-38f32), (f, 1e-42)]) {
        for is_constant in [true, false] {
            let epsilon = Tensor::new(&[1, 1], &[magnitude]).unwrap();
            let mut builder = Builder::new();
            let ports = [builder.input("x", x.ty()), builder.input("epsilon", epsilon.ty())];
            let operand = if is_constant { builder.constant(epsilon.clone()) } else { ports[1] };
            let y = build(&mut builder, ports[0], operand).unwrap();
            builder.output("y", y);
            assert_matches_reference(&builder.finish(), &[x.clone(), epsilon], 1e-5);
        }
    }
}

#[test]
fn convolution_of_non_negative_terms_is_accurate_beside_silence() {
    let readers: [fn(&mut Builder, Value) -> Result<Value>; 3] = [
        |_, energy| Ok(energy),
        |builder, energy| builder.unary(Unary::Sqrt, energy),
        |builder, energy| {
            let clamped = builder.binary_scalar(Binary::Max, energy, 1e-12)?;
            builder.binary_scalar(Binary::Pow, clamped, -0.5)
        },
    ];
    // Winograd applies to the first two, and Toom-Cook to the third.
    let cases: [(&[usize], &[usize]); 3] = [(&[200], &[3]), (&[18, 18], &[3, 3]), (&[200], &[7])];
    let mut rng = Rng::with_seed(0);
    for ((sizes, taps), read) in cases.into_iter().flat_map(|case| readers.map(|f| (case, f))) {
        let (shape, plane_len) = ([&[1, 32], sizes].concat(), sizes.iter().product::<usize>());
        let is_silent = |index: usize| index % plane_len <= plane_len / 2;
        let power = (0..).map(|index| if is_silent(index) { 0.0 } else { rng.f64() });
        let power = Tensor::from_f64s(DType::F32, &shape, power);
        let weights =
            Tensor::from_f64s(DType::F32, &[&[32, 32], taps].concat(), (0..).map(|_| rng.f64()));
        let mut builder = Builder::new();
        let operands =
            [builder.input("x", Type::new(DType::F32, shape)), builder.constant(weights)];
        let ones = vec![1; taps.len()];
        let convolution = Op::Conv { strides: ones.clone(), dilations: ones, groups: 1 };
        let energy = builder.add(convolution, &operands).unwrap();
        let y = read(&mut builder, energy).unwrap();
        builder.output("y", y);
        assert_matches_reference(&builder.finish(), &[power], 1e-5);
    }
}
