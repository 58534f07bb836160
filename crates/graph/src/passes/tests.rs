//! Each pass preserves the results, and changes the graph as its snapshot shows.
//!
//! After an intended change, run the tests with `INSTA_UPDATE=always` and review the diff.

use fastrand::Rng;

use super::*;
use crate::op::{Binary, Cell, Reduction, Scan, Unary};
use crate::{DType, Tensor, Type, reference};

type Pass = fn(&Graph) -> Result<Graph>;

/// Float elements are multiples of 1/64, which print exactly in snapshots.
fn generate_tensor(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let elements = std::iter::repeat_with(|| match dtype.is_float() {
        true => f64::from(rng.i8(-32..=32)) / 64.0,
        false => rng.u8(1..100).into(),
    });
    Tensor::from_f64s(dtype, shape, elements)
}

fn add_typed_weight(b: &mut Builder, dtype: DType, shape: &[usize]) -> Value {
    let mut rng = Rng::with_seed(b.value_count() as u64);
    b.constant(generate_tensor(&mut rng, dtype, shape))
}

fn add_weight(b: &mut Builder, shape: &[usize]) -> Value {
    add_typed_weight(b, DType::F32, shape)
}

/// A graph with one `F32` input of `shape`, from which `build` computes the output.
fn build_graph(shape: &[usize], build: impl FnOnce(&mut Builder, Value) -> Result<Value>) -> Graph {
    let mut b = Builder::new();
    let x = b.input("x", Type::new(DType::F32, shape.iter().copied()));
    let y = build(&mut b, x).unwrap();
    b.output("y", y);
    b.finish()
}

/// Returns the graph after `pass`, and asserts that its first output is unchanged.
fn run_and_verify(pass: Pass, before: &Graph) -> Graph {
    let after = pass(before).unwrap();
    let mut rng = Rng::with_seed(7);
    let types = before.inputs().iter().map(|port| before.ty(port.value));
    let inputs: Vec<_> =
        types.map(|ty| generate_tensor(&mut rng, ty.dtype, &ty.static_shape().unwrap())).collect();
    let [expected, actual] =
        [before, &after].map(|graph| reference::run(graph, &inputs).unwrap().remove(0));
    assert_eq!(expected.ty(), actual.ty());
    let is_close =
        expected.to_f64s().iter().zip(actual.to_f64s()).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close, "{before}\nbecame\n{after}");
    after
}

pub(super) fn assert_pass_snapshot(name: &str, pass: Pass, before: &Graph) {
    let after = run_and_verify(pass, before);
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, format!("# Before\n{before}\n# After\n{after}"));
    });
}

fn list_operators(graph: &Graph) -> Vec<String> {
    graph.nodes().iter().map(|node| node.op.name()).collect()
}

fn make_conv(groups: usize) -> Op {
    Op::Conv { strides: vec![1], dilations: vec![1], groups }
}

#[test]
fn folds_batch_norm_into_conv() {
    let graph = build_graph(&[2, 4, 9], |b, x| {
        let weights = add_weight(b, &[6, 2, 3]);
        let mut y =
            b.add(Op::Conv { strides: vec![2], dilations: vec![1], groups: 2 }, &[x, weights])?;
        for function in [Binary::Add, Binary::Mul, Binary::Sub] {
            let constant = add_weight(b, &[6, 1]);
            y = b.binary(function, y, constant)?;
        }
        Ok(y)
    });
    assert_pass_snapshot("fold_batch_norm", simplify, &graph);
}

#[test]
fn composes_linear_layers_only_if_profitable() {
    let build_convs = |channel_count: usize| {
        build_graph(&[1, channel_count, 9], |b, x| {
            let [first_weights, bias, second_weights] =
                [&[8, 1, 3][..], &[8, 1], &[7, 8, 1]].map(|shape| add_weight(b, shape));
            let y = b.add(make_conv(channel_count), &[x, first_weights])?;
            let y = b.binary(Binary::Add, y, bias)?;
            b.add(make_conv(1), &[y, second_weights])
        })
    };
    assert_pass_snapshot("compose_convs", simplify, &build_convs(2));
    assert_eq!(list_operators(&run_and_verify(simplify, &build_convs(8))), ["Conv", "Add", "Conv"]);

    let build_matmuls = |hidden_size: usize| {
        build_graph(&[3, 6], |b, x| {
            let [first_weights, second_weights] =
                [[6, hidden_size], [hidden_size, 5]].map(|shape| add_weight(b, &shape));
            let y = b.matmul(x, first_weights)?;
            b.matmul(y, second_weights)
        })
    };
    assert_pass_snapshot("compose_matmuls", simplify, &build_matmuls(9));
    assert_eq!(list_operators(&run_and_verify(simplify, &build_matmuls(2))), ["MatMul", "MatMul"]);
}

#[test]
fn does_not_fold_a_per_row_scale() {
    let graph = build_graph(&[5, 5], |b, x| {
        let (weights, scale) = (add_weight(b, &[5, 5]), add_weight(b, &[5, 1]));
        let y = b.matmul(x, weights)?;
        b.binary(Binary::Mul, y, scale)
    });
    assert_eq!(list_operators(&run_and_verify(simplify, &graph)), ["MatMul", "Mul"]);
}

#[test]
fn fuses_layer_norm() {
    let graph = build_graph(&[3, 4, 5], |b, x| {
        let mean = b.reduce(Reduction::Mean, x, &[1, 2])?;
        let centered = b.binary(Binary::Sub, x, mean)?;
        let squares = b.binary_scalar(Binary::Pow, centered, 2.0)?;
        let variance = b.reduce(Reduction::Mean, squares, &[1, 2])?;
        let variance = b.binary_scalar(Binary::Add, variance, 1e-3)?;
        let deviation = b.unary(Unary::Sqrt, variance)?;
        b.binary(Binary::Div, centered, deviation)
    });
    assert_pass_snapshot("fuse_normalization", simplify, &graph);
}

#[test]
fn fuses_silu() {
    let graph = build_graph(&[8], |b, x| {
        let gate = b.unary(Unary::Sigmoid, x)?;
        b.binary(Binary::Mul, gate, x)
    });
    assert_pass_snapshot("fuse_silu", simplify, &graph);
}

#[test]
fn fuses_gelu() {
    let graph = build_graph(&[8], |b, x| {
        let scaled = b.binary_scalar(Binary::Div, x, std::f64::consts::SQRT_2)?;
        let erf = b.unary(Unary::Erf, scaled)?;
        let gate = b.binary_scalar(Binary::Add, erf, 1.0)?;
        let gated = b.binary(Binary::Mul, x, gate)?;
        b.binary_scalar(Binary::Mul, gated, 0.5)
    });
    assert_pass_snapshot("fuse_gelu", simplify, &graph);
}

#[test]
fn fuses_softmax() {
    let graph = build_graph(&[3, 8], |b, x| {
        let max = b.reduce(Reduction::Max, x, &[1])?;
        let shifted = b.binary(Binary::Sub, x, max)?;
        let exponentials = b.unary(Unary::Exp, shifted)?;
        let sum = b.reduce(Reduction::Sum, exponentials, &[1])?;
        b.binary(Binary::Div, exponentials, sum)
    });
    assert_pass_snapshot("fuse_softmax", simplify, &graph);
}

#[test]
fn sinks_matmul_scales() {
    let graph = build_graph(&[4, 4], |b, x| {
        let [lhs, rhs] = [0.5, 0.25].map(|scale| b.binary_scalar(Binary::Mul, x, scale));
        b.matmul(lhs?, rhs?)
    });
    assert_pass_snapshot("sink_matmul_scales", simplify, &graph);
}

#[test]
fn fuses_rotary_embedding() {
    let graph = build_graph(&[2, 3, 8], |b, x| {
        let (cos, sin) = (add_weight(b, &[3, 8]), add_weight(b, &[3, 8]));
        let (first_half, second_half) = (b.slice(x, 2, 0, 4)?, b.slice(x, 2, 4, 4)?);
        let negated = b.unary(Unary::Neg, second_half)?;
        let rotated = b.concat(&[negated, first_half], 2)?;
        let (cos_term, sin_term) =
            (b.binary(Binary::Mul, x, cos)?, b.binary(Binary::Mul, rotated, sin)?);
        b.binary(Binary::Add, cos_term, sin_term)
    });
    assert_pass_snapshot("fuse_rotary_embedding", simplify, &graph);
}

#[test]
fn lowers_conv_transpose() {
    let graph = build_graph(&[1, 4, 6], |b, x| {
        let weights = add_weight(b, &[4, 3, 4]);
        let (strides, dilations, crops) = (vec![2], vec![1], vec![[1, 1]]);
        b.add(Op::ConvTranspose { strides, dilations, groups: 1, crops }, &[x, weights])
    });
    assert_pass_snapshot("lower_conv_transpose", simplify, &graph);
}

#[test]
fn lowers_conv_transpose_with_random_attributes() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..300 {
        let (spatial_rank, groups, group_filters) =
            (rng.usize(1..3), rng.usize(1..3), rng.usize(1..3));
        let [sizes, kernel_shape, strides, dilations] = [5..8, 1..6, 1..5, 1..4]
            .map(|range| Vec::from_iter((0..spatial_rank).map(|_| rng.usize(range.clone()))));
        let crops = (0..spatial_rank).map(|_| [rng.i64(-2..3), rng.i64(-2..3)]).collect();
        let graph = build_graph(&[&[2, 4], sizes.as_slice()].concat(), |b, x| {
            let weights = add_weight(b, &[&[4, group_filters], kernel_shape.as_slice()].concat());
            let y =
                b.add(Op::ConvTranspose { strides, dilations, groups, crops }, &[x, weights])?;
            let scale =
                add_weight(b, &[&[groups * group_filters], &[1, 1][..spatial_rank]].concat());
            b.binary(Binary::Mul, y, scale)
        });
        let operators = list_operators(&run_and_verify(simplify, &graph));
        assert!(operators.contains(&"Conv".into()));
        assert!(!operators.iter().any(|op| op == "ConvTranspose" || op == "Mul"));
    }
}

#[test]
fn converts_integer_gemm_to_float() {
    let graph = build_graph(&[2, 8], |b, x| {
        let scaled = b.binary_scalar(Binary::Mul, x, 100.0)?;
        let (lhs, rhs) = (b.cast(scaled, DType::I8)?, add_typed_weight(b, DType::I8, &[8, 4]));
        let (lhs, rhs) = (b.cast(lhs, DType::I32)?, b.cast(rhs, DType::I32)?);
        let lhs = b.binary_scalar(Binary::Sub, lhs, 3.0)?;
        let accumulators = b.matmul(lhs, rhs)?;
        b.cast(accumulators, DType::F32)
    });
    assert_pass_snapshot("convert_integer_gemm_to_float", simplify, &graph);
}

#[test]
fn hoists_dynamic_quantization_scales() {
    let graph = build_graph(&[2, 8], |b, x| {
        let max = b.reduce(Reduction::Max, x, &[0, 1])?;
        let scale = b.binary_scalar(Binary::Mul, max, 1.0 / 64.0)?;
        let zero_point = b.binary_scalar(Binary::Mul, max, 200.0)?;
        let zero_point = b.cast(zero_point, DType::U8)?;
        let zero_point = b.cast(zero_point, DType::F32)?;
        let mut lhs = b.binary(Binary::Div, x, scale)?;
        lhs = b.unary(Unary::Round, lhs)?;
        lhs = b.binary(Binary::Add, lhs, zero_point)?;
        lhs = b.binary_scalar(Binary::Max, lhs, 0.0)?;
        lhs = b.binary_scalar(Binary::Min, lhs, 255.0)?;
        lhs = b.cast(lhs, DType::U8)?;
        lhs = b.cast(lhs, DType::F32)?;
        lhs = b.binary(Binary::Sub, lhs, zero_point)?;
        let (rhs, rhs_scale) = (add_weight(b, &[8, 4]), add_weight(b, &[4]));
        let accumulators = b.matmul(lhs, rhs)?;
        let combined_scale = b.binary(Binary::Mul, scale, rhs_scale)?;
        b.binary(Binary::Mul, accumulators, combined_scale)
    });
    assert_pass_snapshot("hoist_scales", simplify, &graph);
}

/// The constants are large enough that the builder does not fold their casts.
#[test]
fn folds_fp16_quantization_scales() {
    const BLOCK_COUNT: usize = 17_000;
    let graph = build_graph(&[1, 8], |b, x| {
        let quantized = add_typed_weight(b, DType::I8, &[8, BLOCK_COUNT]);
        let scales = add_typed_weight(b, DType::F16, &[1, BLOCK_COUNT]);
        let (quantized, scales) = (b.cast(quantized, DType::F32)?, b.cast(scales, DType::F32)?);
        let weights = b.binary(Binary::Mul, quantized, scales)?;
        b.matmul(x, weights)
    });
    assert_pass_snapshot("fold_quant_params", simplify, &graph);
}

#[test]
fn merges_small_rnns() {
    let build_rnns = |cell: Cell| {
        build_graph(&[6, 2, 3], |b, x| {
            let mut results = Vec::new();
            for (hidden, reverse) in [(4, false), (5, true), (16, false)] {
                let gate_width = cell.gate_count() * hidden;
                let extra_shape: &[usize] =
                    if cell == Cell::Lstm { &[2, hidden] } else { &[hidden] };
                let [input_weights, bias, recurrent_weights, initial_state, extra] = [
                    &[3, gate_width][..],
                    &[gate_width],
                    &[gate_width, hidden],
                    &[2, hidden],
                    extra_shape,
                ]
                .map(|shape| add_weight(b, shape));
                let gates = b.matmul(x, input_weights)?;
                let gates = b.binary(Binary::Add, gates, bias)?;
                let operands = [gates, recurrent_weights, initial_state, extra];
                results.push(b.add(Op::Rnn { cell, reverse }, &operands)?);
            }
            b.concat(&results, 2)
        })
    };
    let pass: Pass = |graph| merge_rnns(graph.clone(), 16);
    assert_pass_snapshot("merge_rnns", pass, &build_rnns(Cell::Gru));
    for cell in [Cell::GruResetFirst, Cell::Lstm] {
        let operators = list_operators(&run_and_verify(pass, &build_rnns(cell)));
        assert_eq!(operators.iter().filter(|op| **op == format!("{cell:?}")).count(), 2);
    }
}

#[test]
fn unrolls_short_scan() {
    let mut body = Builder::new();
    let [state, row] = ["state", "row"].map(|name| body.input(name, Type::new(DType::F32, [3])));
    let sum = body.binary(Binary::Add, state, row).unwrap();
    body.output("next_state", sum);
    body.output("partial_sum", sum);
    let body = Body::new(body.finish());
    let graph = build_graph(&[2, 3], |b, x| {
        let scan = Scan { body, steps: 2.into(), state_count: 1, scan_input_count: 1 };
        let initial_state = add_weight(b, &[3]);
        Ok(b.add_many(Op::Scan(scan), &[initial_state, x])?[1])
    });
    let pass: Pass = |graph| {
        rewrite_nodes(graph, |builder, node, operands| match &node.op {
            Op::Scan(scan) => unroll_scan(builder, (scan, operands), 8, |body| Ok(body.clone())),
            _ => Ok(None),
        })
    };
    assert_pass_snapshot("unroll_scan", pass, &graph);
}
