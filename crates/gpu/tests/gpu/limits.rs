//! Device limits, timeouts and run-time errors.

use std::time::Duration;

use pulsenn_gpu::{Arena, Capabilities, Compiler, Gpu};
use pulsenn_graph::op::{Binary, Cell, Unary};
use pulsenn_graph::{DType, ErrorKind, Graph, Op, Tensor, Type};

use crate::harness::{TestHarness, add_input, add_weight, build_graph, list_kernels};

fn build_negation(len: usize) -> Graph {
    build_graph(|b| {
        let x = add_input(b, &[len]);
        b.unary(Unary::Neg, x)
    })
}

#[test]
#[ignore = "needs a GPU"]
fn invalid_indices_and_divisors_are_errors() {
    let harness = TestHarness::with_all_features();
    let graph = build_graph(|b| {
        let [x, y] = ["x", "y"].map(|name| b.input(name, Type::new(DType::I64, [2])));
        let (table, indices) = (add_weight(b, &[5, 4], 1), b.binary(Binary::Div, x, y)?);
        b.add(Op::Gather { axis: 0 }, &[table, indices])
    });
    let run =
        |x: [i64; 2], y: [i64; 2]| harness.run(&graph, &[Tensor::vector(&x), Tensor::vector(&y)]);
    assert!(run([4, -5], [1, 1]).is_ok());
    for index in [5, -6, 1 << 32, i64::MIN] {
        assert!(run([0, index], [1, 1]).unwrap_err().message.contains("outside an axis of 5"));
    }
    assert!(run([9, 1], [0, 1]).unwrap_err().message.contains("division by zero"));
}

#[test]
#[ignore = "needs a GPU"]
fn sizes_beyond_the_limits_are_errors() {
    let all = Gpu::get_shared().unwrap().capabilities();
    for (capabilities, len, cause) in [
        (all, all.max_binding_bytes / 4 + 4, "a tensor"),
        (Capabilities { max_buffer_bytes: 4096, ..all }, 1000, "the inputs"),
        (Capabilities { max_workgroups_per_dimension: 3, ..all }, 10_000, "10 workgroups"),
    ] {
        let harness = TestHarness::with_capabilities(|_| capabilities);
        let error = harness.compile(&build_negation(len), &[]).err().unwrap();
        assert!(error.kind == ErrorKind::Unsupported && error.message.contains(cause), "{error}");
    }
}

/// DirectX 12 limits a buffer to 2 GiB, and WebGPU by default to 256 MiB.
#[test]
#[ignore = "needs a GPU"]
fn arena_may_exceed_the_buffer_size_limit() {
    let harness =
        TestHarness::with_capabilities(|all| Capabilities { max_buffer_bytes: 10 << 10, ..all });
    // Six intermediates of 4 KiB are live at once.
    let graph = build_graph(|b| {
        let mut values = vec![add_input(b, &[32, 32])];
        for index in 0..6 {
            let weights = add_weight(b, &[32, 32], 32 + index);
            values.push(b.matmul(values[index], weights)?);
        }
        values[..6].iter().try_fold(values[6], |product, &value| b.matmul(product, value))
    });
    harness.verify(0, &graph, &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn long_runs_are_split_into_submissions() {
    let harness = TestHarness::with_capabilities(|all| Capabilities {
        max_submission_cost: 1 << 21,
        target_workgroup_count: 2,
        ..all
    });
    let gemm = build_graph(|b| {
        let (x, weights) = (add_input(b, &[600, 40]), add_weight(b, &[40, 260], 40));
        b.matmul(x, weights)
    });
    let program = harness.verify(0, &gemm, &[]);
    assert!(program.steps().len() == 1 && program.submission_count() >= 5);

    for (cell, reverse) in [(Cell::Lstm, false), (Cell::Gru, true)] {
        let rnn = build_graph(|b| {
            let gate_size = 16 * cell.gate_count();
            let (x, weights) =
                (add_input(b, &[11, 2, gate_size]), add_weight(b, &[gate_size, 16], 16));
            let state = add_input(b, &[2, 16]);
            let cell_state_or_bias =
                add_input(b, if cell == Cell::Lstm { &[2, 16] } else { &[16] });
            let outputs =
                b.add_many(Op::Rnn { cell, reverse }, &[x, weights, state, cell_state_or_bias])?;
            outputs[1..].iter().for_each(|&state| b.output("state", state));
            Ok(outputs[0])
        });
        let program = harness.verify(0, &rnn, &[]);
        let kernels = list_kernels(&program);
        assert_eq!(kernels.iter().filter(|name| name.ends_with("x2x16")).count(), 3, "{kernels:?}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn submission_timeout_is_a_device_error() {
    let gpu = Gpu::open_with_default_limits().unwrap();
    let capabilities = Capabilities { submission_timeout: Duration::ZERO, ..gpu.capabilities() };
    let harness = TestHarness(Compiler::new(gpu).with_capabilities(capabilities));
    // Two million serial additions cannot finish before the wait starts.
    let graph = build_graph(|b| {
        let x = add_input(b, &[1 << 21]);
        b.add(Op::CumSum { axis: 0 }, &[x])
    });
    let error = harness.run(&graph, &[Tensor::zeros(DType::F32, &[1 << 21])]).unwrap_err();
    assert!(error.kind == ErrorKind::Device && error.message.contains("timeout"), "{error}");
}

#[test]
#[ignore = "needs a GPU"]
fn failed_allocation_is_a_recoverable_error() {
    let gpu = Gpu::open().unwrap();
    // Hundreds of tensors of the largest size are live at once, in one device buffer.
    let capabilities = gpu.capabilities();
    let harness = TestHarness(
        Compiler::new(gpu)
            .with_capabilities(Capabilities { max_buffer_bytes: usize::MAX, ..capabilities }),
    );
    let len = capabilities.max_binding_bytes / 4 - 16;
    let graph = build_graph(|b| {
        let x = add_input(b, &[1]);
        let mut parts = Vec::new();
        for index in 0..(1 << 38) / len.max(1 << 29) {
            let (iota, x) = (
                b.add(Op::Range { len: len.into() }, &[])?,
                b.binary_scalar(Binary::Add, x, index as f64)?,
            );
            let iota = b.cast(iota, DType::F32)?;
            let part = b.binary(Binary::Add, iota, x)?;
            parts.push(b.add(Op::CumSum { axis: 0 }, &[part])?);
        }
        let sum = parts.into_iter().try_fold(x, |sum, part| b.binary(Binary::Max, sum, part))?;
        b.slice(sum, 0, 0, 1)
    });
    let error = harness.run(&graph, &[Tensor::vector(&[1.0f32])]).unwrap_err();
    assert_eq!(error.kind, ErrorKind::Device, "{error}");
    harness.verify(0, &build_negation(8), &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn lost_device_is_an_error() {
    let harness = TestHarness(Compiler::new(Gpu::open_with_default_limits().unwrap()));
    let (program, mut arena) =
        (harness.compile(&build_negation(8), &[(0, 0)]).unwrap(), Arena::default());
    program.init_arena(&mut arena);
    program.run(&mut arena).unwrap();
    harness.0.gpu().destroy();
    let mut snapshot = arena.clone();
    let compiled = harness.compile(&build_negation(9), &[]).map(drop);
    for result in [program.run(&mut arena), program.run(&mut snapshot), compiled] {
        let error = result.unwrap_err();
        assert!(error.kind == ErrorKind::Device && error.message.contains("was lost"), "{error}");
    }
}
