//! The self-test, and the kernels that depend on the subgroup size. CI runs these at several sizes.

use std::time::Duration;

use pulsenn_gpu::{Capabilities, Gpu, benchmark_kernels};
use pulsenn_graph::Op;
use pulsenn_graph::op::{Attention, Band, Zeroed};

use crate::harness::{TestHarness, add_input, build_graph};

#[test]
#[ignore = "needs a GPU"]
fn self_test_keeps_every_reported_feature() {
    let gpu = Gpu::get_shared().unwrap();
    let (verified, reported) = (gpu.capabilities(), gpu.reported_capabilities());
    println!("{}: {verified:?}", gpu.name());
    assert_eq!(Capabilities { rounds_fp16_to_even: false, ..verified }, reported);
    if let Ok(expected_size) = std::env::var("PULSENN_EXPECTED_SUBGROUP_SIZE") {
        assert_eq!(verified.max_subgroup_size, Some(expected_size.parse().unwrap()));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_kernel_variant_matches_the_reference() {
    let reports = benchmark_kernels(&Gpu::get_shared().unwrap(), Duration::ZERO).unwrap();
    let failures: Vec<_> = reports.iter().filter(|report| !report.passed).collect();
    assert!(!reports.is_empty() && failures.is_empty(), "{failures:#?}");
}

/// A driver may choose any subgroup size up to the reported one.
#[test]
#[ignore = "needs a GPU"]
fn subgroups_may_be_smaller_than_reported() {
    let harness = TestHarness::with_capabilities(|all| Capabilities {
        max_subgroup_size: all.max_subgroup_size.map(|size| 2 * size),
        ..all
    });
    let harness = TestHarness(harness.0.with_fp16(true));
    let (band, floor) = (Band::default(), f32::NEG_INFINITY);
    let attention = Attention { scale: 0.2, softcap: None, band, floor, zeroed: Zeroed::Never };
    for (op, operand_count) in [(Op::MatMul, 2), (Op::Attention(attention), 3)] {
        let graph = build_graph(|b| {
            let operands: Vec<_> = (0..operand_count).map(|_| add_input(b, &[2, 40, 40])).collect();
            b.add(op, &operands)
        });
        assert!(harness.measure_error(&graph) < 1e-3);
    }
}
