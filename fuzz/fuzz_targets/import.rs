//! Any file is rejected or imports as a valid graph, with equal outputs for symbolic and static
//! dims.

#![no_main]

use pulsenn_fuzz::FuzzCase;
use pulsenn_graph::reference;

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pulsenn_fuzz::mutate_onnx_file(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    check_file(file);
});

fn check_file(file: &[u8]) -> Option<()> {
    let case = FuzzCase::new(file)?;
    let (symbolic_graph, graph) = (case.import_symbolic(), case.import_static()?);
    graph.verify().unwrap();
    let (expected, symbolic_graph) = (case.run_reference(&graph)?, symbolic_graph?);
    symbolic_graph.verify().unwrap();
    let bound = symbolic_graph.bind(&case.sizes).ok()?;
    expected.assert_matches(&reference::run(&bound, &case.inputs).ok()?, &symbolic_graph);
    Some(())
}
