//! `simplify` preserves the outputs of a graph.

#![no_main]

use pulsenn_fuzz::FuzzCase;
use pulsenn_graph::{passes, reference};

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pulsenn_fuzz::mutate_onnx_file(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    check_file(file);
});

fn check_file(file: &[u8]) -> Option<()> {
    let case = FuzzCase::new(file)?;
    let graph = case.import_static()?;
    let expected = case.run_reference(&graph)?;
    let simplified = passes::simplify(&graph).unwrap_or_else(|error| panic!("{error} in\n{graph}"));
    let symbolic_graph =
        case.import_symbolic().and_then(|symbolic_graph| passes::simplify(&symbolic_graph).ok());
    for graph in symbolic_graph
        .and_then(|symbolic_graph| symbolic_graph.bind(&case.sizes).ok())
        .into_iter()
        .chain([simplified])
    {
        match reference::run(&graph, &case.inputs) {
            Ok(actual) => expected.assert_matches(&actual, &graph),
            Err(error) => assert!(!expected.has_reliable_values(), "{error} in\n{graph}"),
        }
    }
    Some(())
}
