//! A compiled CPU program returns the outputs of the reference evaluator, and fails only where
//! rounding can explain it.

#![no_main]

use pulsenn_cpu::{Arena, Compiler};
use pulsenn_fuzz::FuzzCase;
use pulsenn_graph::{Graph, Result, Tensor, passes};

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pulsenn_fuzz::mutate_onnx_file(data, size, max_size, seed)
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    check_file(file);
});

fn compile_and_run(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (program, mut arena) = (Compiler::new()?.compile(graph, &[])?, Arena::default());
    program.init_arena(&mut arena);
    for (index, input) in inputs.iter().enumerate() {
        program.get_input_mut(&mut arena, index).copy_from_slice(input.bytes());
    }
    program.run(&mut arena)?;
    let read_output = |(index, port): (usize, &pulsenn_graph::Port)| {
        let ty = graph.ty(port.value);
        let mut tensor = Tensor::zeros(ty.dtype, &ty.static_shape().unwrap());
        tensor.bytes_mut().copy_from_slice(program.get_output(&arena, index));
        tensor
    };
    Ok(graph.outputs().iter().enumerate().map(read_output).collect())
}

fn check_file(file: &[u8]) -> Option<()> {
    let case = FuzzCase::new(file)?;
    let graph = case.import_static().filter(pulsenn_fuzz::is_small)?;
    let graph = passes::simplify(&graph).ok()?;
    match (compile_and_run(&graph, &case.inputs), case.run_reference(&graph)?) {
        (Ok(actual), expected) => expected.assert_matches(&actual, &graph),
        (Err(error), expected) => assert!(!expected.has_reliable_values(), "{error} in\n{graph}"),
    }
    Some(())
}
