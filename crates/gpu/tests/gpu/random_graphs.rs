//! The random graphs that the CPU back end is also tested on.

use pulsenn_graph::{DType, Op, passes};
use pulsenn_testing::random_graph;

use crate::harness::{TestHarness, assert_no_host_steps, get_case_count};

/// Verifies every second random graph, from `first_seed` on.
fn verify_random_graphs(harness: &TestHarness, first_seed: u64) {
    for seed in (first_seed..get_case_count()).step_by(2) {
        let (graph, states) = random_graph::generate_graph(seed);
        let graph = if seed % 4 < 2 { passes::simplify(&graph).unwrap() } else { graph };
        let program = harness.verify(seed, &graph, &states);
        let needs_host = graph.values().any(|value| graph.ty(value).dtype == DType::F64)
            || graph.nodes().iter().any(|node| matches!(node.op, Op::Scan(_)));
        assert!(needs_host || program.steps().iter().all(|step| !step.on_host), "seed {seed}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn random_graphs_match_the_reference() {
    verify_random_graphs(&TestHarness::with_all_features(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn random_graphs_match_the_reference_with_default_limits() {
    verify_random_graphs(&TestHarness::with_default_limits(), 1);
}

#[test]
#[ignore = "needs a GPU"]
fn decomposed_attention_and_grid_sample_match_the_reference() {
    let harnesses = TestHarness::create_both();
    for seed in 0..get_case_count() * 3 / 20 {
        let grid_sample = random_graph::generate_grid_sample_graph(seed).unwrap();
        for graph in [random_graph::generate_attention_graph(seed), grid_sample] {
            assert_no_host_steps(&harnesses[seed as usize % 2].verify(seed, &graph, &[]));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_graph_matches_the_reference() {
    TestHarness::with_all_features().verify(0, &random_graph::generate_large_graph(), &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn batched_rnns_match_the_reference() {
    for seed in 0..2 {
        TestHarness::with_all_features().verify(
            seed,
            &random_graph::generate_rnn_graph(seed).unwrap(),
            &[],
        );
    }
}
