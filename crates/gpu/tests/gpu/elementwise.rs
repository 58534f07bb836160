//! Every elementwise function and every cast, on the edge cases of their domains.

use pulsenn_graph::op::{Binary, Reduction, Unary};
use pulsenn_graph::{Builder, DType, Op, Result, Tensor, Value, reference};

use crate::harness::{TestHarness, build_graph};

const FLOAT_CASES: [f64; 32] = [
    0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    2.0,
    3.0,
    6.0,
    -7.0,
    1e-6,
    -3e-5,
    0.01,
    0.24,
    0.26,
    -0.49,
    0.9,
    0.999,
    1.001,
    1.2,
    11.3,
    -20.0,
    80.0,
    -300.7,
    4097.3,
    65520.0,
    3e9,
    f64::INFINITY,
    f64::NEG_INFINITY,
    f64::NAN,
];
const INTEGER_CASES: [i64; 16] = [
    1,
    -1,
    2,
    3,
    -7,
    100,
    127,
    -127,
    255,
    40_001,
    -70_001,
    i32::MAX as i64,
    (1 << 32) + 5,
    -(3 << 40) - 9,
    i64::MAX,
    i64::MIN + 1,
];

/// Verifies the results of `build`, whose two inputs of `dtype` broadcast to every pair of edge
/// cases. Integers must be exact, and floats equal up to rounding.
fn verify_edge_cases(
    harness: &TestHarness,
    dtype: DType,
    build: impl FnOnce(&mut Builder, [Value; 2]) -> Result<Vec<Value>>,
) {
    let values = match dtype.is_float() {
        true => Tensor::from_f64s(dtype, &[FLOAT_CASES.len()], FLOAT_CASES),
        false => Tensor::from_i64s(dtype, &[INTEGER_CASES.len()], INTEGER_CASES),
    };
    let inputs = [values.reshaped(&[1, values.len()]), values.reshaped(&[values.len(), 1])];
    let mut b = Builder::new();
    let operands = inputs.each_ref().map(|input| b.input("x", input.ty()));
    for result in build(&mut b, operands).unwrap() {
        b.output(b.producer(result).map(|node| node.op.name()).unwrap_or_default(), result);
    }
    let graph = b.finish();
    let (actual, expected) =
        (harness.run(&graph, &inputs).unwrap(), reference::run(&graph, &inputs).unwrap());
    let (mut mismatches, values) = (Vec::new(), values.to_f64s());
    for ((actual, expected), port) in actual.iter().zip(&expected).zip(graph.outputs()) {
        let (name, to) = (&port.name, expected.dtype());
        let integers = actual.to_i64s().into_iter().zip(expected.to_i64s());
        for (index, ((a, b), (i, j))) in
            actual.to_f64s().into_iter().zip(expected.to_f64s()).zip(integers).enumerate()
        {
            let operands = [values[index % values.len()], values[index / values.len()]];
            let exceeds_range_reduction =
                ["Sin", "Cos", "Tan"].contains(&&**name) && operands[0] == 3e9;
            // The absolute tolerance allows for flushed denormals.
            let is_close = (a - b).abs() <= 2e-5 * b.abs().min(f64::MAX) + 1e-30 && b.is_finite();
            let is_equal = a == b || (a.is_nan() && b.is_nan());
            if !(if to.is_float() {
                is_equal || is_close || exceeds_range_reduction
            } else {
                i == j
            }) {
                mismatches.push(format!("{name} of {dtype} {operands:?} is {to} {a}, not {b}"));
            }
        }
    }
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[test]
#[ignore = "needs a GPU"]
fn float_functions_match_the_reference() {
    use {Binary::*, Unary::*};
    let harness = TestHarness::with_all_features();
    let unary = [
        Neg, Abs, Sign, Floor, Ceil, Round, Sqrt, Recip, Exp, Log, Sigmoid, Silu, Tanh, Erf,
        Softplus, Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, IsNan,
    ];
    verify_edge_cases(&harness, DType::F32, |b, [x, _]| {
        unary.iter().map(|&function| b.unary(function, x)).collect()
    });
    let binary = [Add, Sub, Mul, Div, Rem, Mod, Pow, Min, Max, Leaky, Equal, Less, LessOrEqual];
    verify_edge_cases(&harness, DType::F32, |b, [x, y]| {
        binary.iter().map(|&function| b.binary(function, x, y)).collect()
    });
}

#[test]
#[ignore = "needs a GPU"]
fn integer_functions_match_the_reference() {
    use Binary::*;
    let harness = TestHarness::with_all_features();
    for dtype in [DType::I64, DType::I32, DType::I8, DType::U16] {
        verify_edge_cases(&harness, dtype, |b, [x, y]| {
            let binary = [Add, Sub, Mul, Div, Rem, Mod, Min, Max, Equal, Less, LessOrEqual, Xor];
            let mut results =
                binary.iter().map(|&f| b.binary(f, x, y)).collect::<Result<Vec<_>>>()?;
            for function in [Unary::Neg, Unary::Abs, Unary::Sign] {
                results.push(b.unary(function, x)?);
            }
            let pairs = results[0];
            results.extend([b.reduce(Reduction::Max, pairs, &[0])?, b.matmul(pairs, pairs)?]);
            results.push(b.add(Op::CumSum { axis: 1 }, &[pairs])?);
            Ok(results)
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn casts_match_the_reference() {
    use DType::*;
    let harness = TestHarness::with_all_features();
    let types = [F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, Bool];
    for from in types {
        let targets = if matches!(from, F32 | I64) { &types[..] } else { &[F32, I64] };
        verify_edge_cases(&harness, from, |b, [x, _]| {
            targets.iter().map(|&to| b.cast(x, to)).collect()
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn scatter_applies_updates_in_order() {
    let harness = TestHarness::with_all_features();
    let data = Tensor::from_elements(&[3, 4, 5], (0..60).map(|index| index as f32));
    let indices = Tensor::new(&[4, 2], &[0i64, 1, -1, 3, 0, 1, 1, -4]).unwrap();
    let inputs =
        [data, indices, Tensor::from_elements(&[4, 5], (0..20).map(|index| index as f32 - 9.0))];
    for combine in [None, Some(Binary::Add), Some(Binary::Min)] {
        let graph = build_graph(|b| {
            let operands = inputs.each_ref().map(|input| b.input("x", input.ty()));
            b.add(Op::Scatter { combine }, &operands)
        });
        assert_eq!(harness.run(&graph, &inputs).unwrap(), reference::run(&graph, &inputs).unwrap());
    }
}
