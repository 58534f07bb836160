//! Reductions, softmax and the other kernels that work on rows.

use pulsenn_graph::op::{Reduction, Transform};
use pulsenn_graph::{DType, Op, Tensor, reference};

use crate::harness::{TestHarness, add_input, build_graph, list_kernels};

#[test]
#[ignore = "needs a GPU"]
fn long_rows_reduce_in_either_layout() {
    let harnesses = TestHarness::create_both();
    let make_ones = || vec![1, 1];
    let cases = [
        (vec![7, 5000], Op::Softmax { axis: 1, log: true }),
        (vec![3, 301, 20], Op::Softmax { axis: 1, log: false }),
        (vec![70, 3, 259], Op::Normalize { axis: 1, center: true, epsilon: 1e-5 }),
        (vec![400_000], Op::Reduce { reduction: Reduction::Sum, axes: vec![0] }),
        (vec![3000, 44], Op::Reduce { reduction: Reduction::Min, axes: vec![0] }),
        (vec![3, 9000], Op::TopK { axis: 1, k: 1.into(), largest: true }),
        (vec![700, 3], Op::TopK { axis: 0, k: 300.into(), largest: false }),
        (vec![2, 900, 5], Op::CumSum { axis: 1 }),
        (vec![9, 129, 2], Op::Fourier { transform: Transform::RealInverse, n: 256 }),
        (vec![2, 45, 2], Op::Fourier { transform: Transform::Inverse, n: 45 }),
        (
            vec![2, 6, 40, 41],
            Op::Pool {
                reduction: Reduction::Max,
                window: vec![3, 5],
                strides: make_ones(),
                dilations: make_ones(),
            },
        ),
    ];
    for (shape, op) in cases {
        let graph = build_graph(|b| {
            let x = add_input(b, &shape);
            Ok(*b.add_many(op, &[x])?.last().unwrap())
        });
        harnesses.iter().for_each(|harness| {
            assert!(!list_kernels(&harness.verify(0, &graph, &[])).contains(&"host"))
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn softmax_and_extrema_handle_infinities_and_nan() {
    let (masked, lowest) = (f64::NEG_INFINITY, f64::from(f32::MIN));
    let rows = [
        [masked, 1.0, masked, 1.0],
        [masked; 4],
        [lowest, masked, lowest, masked],
        [-2.0, f64::NAN, masked, 3.0],
        [-2.0, f64::INFINITY, -1.0, -3.0],
        [-2.0, -0.5, -1.0, -3.0],
    ];
    let inputs = [Tensor::from_f64s(DType::F32, &[rows.len(), 4], rows.into_iter().flatten())];
    let softmaxes = [false, true].map(|log| Op::Softmax { axis: 1, log });
    let extrema =
        [Reduction::Max, Reduction::Min].map(|reduction| Op::Reduce { reduction, axes: vec![1] });
    for op in softmaxes.into_iter().chain(extrema) {
        let graph = build_graph(|b| {
            let x = add_input(b, inputs[0].shape());
            b.add(op, &[x])
        });
        let expected = reference::run(&graph, &inputs).unwrap()[0].to_f64s();
        for harness in TestHarness::create_both() {
            let actual = harness.run(&graph, &inputs).unwrap()[0].to_f64s();
            let is_close =
                |(x, y): (&f64, &f64)| x == y || (x - y).abs() < 1e-5 || (x.is_nan() && y.is_nan());
            assert!(actual.iter().zip(&expected).all(is_close), "{graph}{actual:?}\n{expected:?}");
        }
    }
}
