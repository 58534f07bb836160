//! Random graphs give the reference's results on every instruction set, run after run.
//!
//! `PULSENN_CASES` sets how many. In a build with assertions, unwritten storage holds NaN.

use fastrand::Rng;
use pulsenn_cpu::{Arena, Compiler};
use pulsenn_graph::{Graph, Tensor, passes, reference};
use pulsenn_kernels::Isa;
use pulsenn_testing::{assert_close, random_graph};

#[cfg(unix)]
#[global_allocator]
static ALLOCATOR: pulsenn_testing::GuardAllocator = pulsenn_testing::GuardAllocator;

fn assert_matches_reference(seed: u64, graph: &Graph, states: &[(usize, usize)], isa: Isa) {
    let simplified =
        if seed.is_multiple_of(2) { passes::simplify(graph).unwrap() } else { graph.clone() };
    let (compiler, borrows_inputs) =
        (Compiler::with_isa(isa), states.is_empty() && seed.is_multiple_of(3));
    let program = if borrows_inputs {
        compiler.compile_offline(&simplified)
    } else {
        compiler.compile(&simplified, states)
    };
    let program = program.unwrap();
    let context = || {
        let steps: Vec<_> = program.steps().iter().map(|step| &step.kernel).collect();
        format!("seed {seed}, {}, states {states:?}\n{graph}{steps:#?}", isa.name())
    };
    assert!(program.steps().iter().all(|step| !step.reference), "{}", context());
    let (mut arena, mut rng) = (Arena::default(), Rng::with_seed(seed));
    program.init_arena(&mut arena);
    let mut noise = |port: &pulsenn_graph::Port| {
        random_graph::random_tensor(&mut rng, &graph.ty(port.value).static_shape().unwrap())
    };
    let mut inputs: Vec<_> = graph.inputs().iter().map(&mut noise).collect();
    for (state_index, &(input, _)) in states.iter().enumerate() {
        program.load_state(&mut arena, state_index, inputs[input].bytes());
    }
    for _ in 0..2 {
        for index in (0..inputs.len()).filter(|&index| states.iter().all(|state| state.0 != index))
        {
            inputs[index] = noise(&graph.inputs()[index]);
            if !borrows_inputs {
                program.get_input_mut(&mut arena, index).copy_from_slice(inputs[index].bytes());
            }
        }
        program
            .run_with_inputs(&mut arena, &Vec::from_iter(inputs.iter().map(Tensor::view)))
            .unwrap();
        for (output, expected) in reference::run(graph, &inputs).unwrap().into_iter().enumerate() {
            match states.iter().position(|pair| pair.1 == output) {
                Some(state_index) => {
                    let state = &mut inputs[states[state_index].0];
                    program.save_state(&arena, state_index, state.bytes_mut());
                    assert_close(state.bytes(), &expected, context);
                }
                None => assert_close(program.get_output(&arena, output), &expected, context),
            }
        }
    }
}

#[test]
fn threads_give_the_same_bits_as_one() {
    let graph = random_graph::generate_large_graph();
    let input = random_graph::random_tensor(
        &mut Rng::with_seed(1),
        &graph.ty(graph.inputs()[0].value).static_shape().unwrap(),
    );
    let [serial, parallel] = [1, 3].map(|threads| {
        Compiler::new().unwrap().with_threads(threads).unwrap().compile(&graph, &[]).unwrap()
    });
    assert!(parallel.arena_bytes() > serial.arena_bytes(), "each thread has a scratch");
    let run = |program: &pulsenn_cpu::Program| {
        let mut arena = Arena::default();
        program.init_arena(&mut arena);
        program.get_input_mut(&mut arena, 0).copy_from_slice(input.bytes());
        program.run(&mut arena).unwrap();
        program.get_output(&arena, 0).to_vec()
    };
    let expected = run(&serial);
    assert_close(
        &expected,
        &reference::run(&graph, std::slice::from_ref(&input)).unwrap()[0],
        String::new,
    );
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert!((0..20).all(|_| run(&parallel) == expected)));
        }
    });
}

#[test]
fn programs_agree_with_the_reference() {
    let cases = std::env::var("PULSENN_CASES").map_or(3000, |cases| cases.parse().unwrap());
    for seed in 0..cases {
        let (graph, states) = random_graph::generate_graph(seed);
        Isa::available()
            .into_iter()
            .for_each(|isa| assert_matches_reference(seed, &graph, &states, isa));
    }
}

#[test]
fn decomposed_attention_is_fused_and_agrees_with_the_reference() {
    let cases = std::env::var("PULSENN_CASES").map_or(400, |cases| cases.parse().unwrap());
    for seed in 0..cases {
        let graph = random_graph::generate_attention_graph(seed);
        let fused = passes::fuse_attention(graph.clone()).unwrap();
        assert!(fused.nodes().iter().all(|node| node.op.name() != "Softmax"), "{seed}: {fused}");
        Isa::available()
            .into_iter()
            .for_each(|isa| assert_matches_reference(seed, &graph, &[], isa));
    }
}

#[test]
fn large_convolutions_agree_with_the_reference() {
    let mut toom_cook_count = 0;
    for seed in 0..48 {
        let graph = random_graph::generate_convolution_graph(seed).unwrap();
        Isa::available()
            .into_iter()
            .for_each(|isa| assert_matches_reference(seed, &graph, &[], isa));
        let program = Compiler::new().unwrap().compile(&graph, &[]).unwrap();
        toom_cook_count +=
            program.steps().iter().filter(|step| step.kernel.starts_with("toom")).count();
    }
    assert!(toom_cook_count >= 16, "only {toom_cook_count} were transformed");
}

#[test]
fn batched_rnns_fuse_their_input_projection() {
    // The last instruction set has no accelerator, which would keep the GEMMs.
    let (compiler, mut fused_count) = (Compiler::with_isa(Isa::available().pop().unwrap()), 0);
    for seed in 0..24 {
        let graph = random_graph::generate_rnn_graph(seed).unwrap();
        Isa::available()
            .into_iter()
            .for_each(|isa| assert_matches_reference(seed, &graph, &[], isa));
        let program = compiler.compile(&graph, &[]).unwrap();
        fused_count +=
            program.steps().iter().filter(|step| step.kernel.ends_with("inputs")).count();
    }
    assert!(fused_count >= 24, "only {fused_count} did");
}

#[test]
fn grid_samples_agree_with_the_reference() {
    for seed in 0..200 {
        let graph = random_graph::generate_grid_sample_graph(seed).unwrap();
        Isa::available()
            .into_iter()
            .for_each(|isa| assert_matches_reference(seed, &graph, &[], isa));
    }
}
