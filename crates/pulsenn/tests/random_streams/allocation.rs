//! What a push allocates, as measured by a counting allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;

use pulsenn::{Model, Stft, Tensor};
use pulsenn_graph::op::{Binary, PadMode};
use pulsenn_graph::{Builder, DType, Dim, Graph, Op, Result, Type};
use pulsenn_stream::{Limits, Plan, Runner};
use pulsenn_testing::ModelBuilder;
use pulsenn_testing::random_stream::{
    StreamCase, TIME_AXIS, compare_tensors, read_env_number, run_whole, slice_frames,
};

use crate::create_compiler;

#[derive(Clone, Copy, Debug, PartialEq)]
struct AllocatorUsage {
    /// Allocations and deallocations.
    call_count: usize,
    allocated_bytes: usize,
}

const NO_USAGE: AllocatorUsage = AllocatorUsage { call_count: 0, allocated_bytes: 0 };

thread_local! {
    static USAGE: Cell<AllocatorUsage> = const { Cell::new(NO_USAGE) };
}

fn record_call(bytes: usize) {
    let AllocatorUsage { call_count, allocated_bytes } = USAGE.get();
    USAGE.set(AllocatorUsage {
        call_count: call_count + 1,
        allocated_bytes: allocated_bytes + bytes,
    });
}

struct CountingAllocator;

// SAFETY: every call is forwarded unchanged to the system allocator, and counting does not allocate.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_call(layout.size());
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        record_call(0);
        // SAFETY: `pointer` came from `System`, with this `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Returns the current thread's allocator usage while `action` runs.
fn measure_allocations(action: impl FnOnce()) -> AllocatorUsage {
    USAGE.set(NO_USAGE);
    action();
    USAGE.get()
}

fn load_denoiser() -> Model {
    Model::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/model.onnx")).unwrap()
}

#[test]
fn a_prepared_stream_and_its_clone_do_not_allocate() {
    let original = load_denoiser().stream().max_chunk(700).build().unwrap();
    let chunk_sizes = [1, 0, 700, 128, 128, 128, 127, 640, 700, 3, 700];
    let chunks =
        chunk_sizes.map(|size| Tensor::from_elements(&[1, size], std::iter::repeat(0.1f32)));
    for mut stream in [original.clone(), original] {
        let (chunks, mut frame_count) = (chunks.clone(), 0);
        let audio_thread = std::thread::spawn(move || {
            let usage = measure_allocations(|| {
                for _ in 0..2 {
                    for chunk in &chunks {
                        frame_count +=
                            stream.push(&[chunk.view()]).unwrap().get(0).unwrap().shape()[1];
                    }
                    stream.reset();
                }
            });
            (usage, frame_count)
        });
        let (usage, frame_count) = audio_thread.join().unwrap();
        assert_eq!(usage, NO_USAGE);
        assert!(frame_count > 6000, "{frame_count}");
    }
}

#[test]
fn a_filter_does_not_allocate_with_or_without_an_stft() {
    let spectrum_model =
        ModelBuilder::default().input("x", "1 T 65 2").node("y = Tanh x").output("y", "1 T 65 2");
    let stft_builder = spectrum_model.load().stream().stft(Stft::new(128, 32).mask(true));
    let (input, mut output) = ([0.1; 1000], [0.0; 1000]);
    for builder in [load_denoiser().stream(), stft_builder] {
        let mut filter = builder.filter(300).unwrap().clone();
        let usage = measure_allocations(|| {
            for len in [1, 0, 300, 1000, 128, 128, 299, 300, 300] {
                filter.process(&input[..len], &mut output[..len]).unwrap();
            }
            filter.reset();
        });
        assert_eq!(usage, NO_USAGE);
        assert!(output.iter().any(|&sample| sample != 0.0));
    }
}

#[test]
fn a_token_neither_compiles_nor_copies_the_kv_cache_of_a_stateful_model() {
    const CAPACITY: usize = 4096;
    let model = ModelBuilder::default()
        .input("x", "1 T 64")
        .input("past", "1 P 64")
        .node("present = Concat past x axis=1")
        .node("keys = Transpose present perm=0,2,1")
        .node("scores = MatMul x keys")
        .node("weights = Softmax scores")
        .node("y = MatMul weights present")
        .output("y", "1 T 64")
        .output("present", "1 Q 64")
        .load();
    let mut stream = model.stream().state("past", "present").capacity(CAPACITY).build().unwrap();
    let [prompt, token] = [20, 1].map(|len| Tensor::zeros(DType::F32, &[1, len, 64]));
    let mut push_chunk = |chunk: &Tensor| assert!(stream.push(&[chunk.view()]).is_ok());
    push_chunk(&prompt);
    push_chunk(&token);
    assert_eq!(measure_allocations(|| (0..100).for_each(|_| push_chunk(&token))), NO_USAGE);
    let usage = measure_allocations(|| [&prompt, &token].into_iter().for_each(&mut push_chunk));
    assert!(usage.allocated_bytes < 100 * 64 * 4, "switching programs takes {usage:?}");
}

#[test]
fn a_thousand_streams_share_their_weights() {
    const WEIGHT_BYTES: usize = 370_000;
    let (model, chunk) = (load_denoiser(), Tensor::zeros(DType::F32, &[1, 128]));
    let mut streams = Vec::with_capacity(1001);
    let mut open_stream = || {
        let mut stream = model.stream().max_chunk(128).build().unwrap();
        (0..3).for_each(|_| assert!(stream.push(&[chunk.view()]).is_ok()));
        streams.push(stream);
    };
    open_stream();
    let stream_bytes =
        measure_allocations(|| (0..1000).for_each(|_| open_stream())).allocated_bytes / 1000;
    assert!(stream_bytes < WEIGHT_BYTES / 4, "each stream takes {stream_bytes} bytes");
}

#[test]
fn no_prepared_push_of_a_random_graph_allocates() {
    const MAX_CHUNK: usize = 5;
    let compiler = create_compiler();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let case = StreamCase::generate(rng.fork()).unwrap();
        let [max_chunk, capacity] =
            [MAX_CHUNK, 80].map(|frames| Some(frames * case.first_input_rate()));
        let mut stream =
            Runner::new(Arc::new(case.create_plan().unwrap()), Limits { max_chunk, capacity });
        stream.prepare(&compiler).unwrap();
        for _ in 0..12 {
            let chunks = case.generate_inputs(rng.usize(0..=MAX_CHUNK), &mut rng);
            let (chunks, mut succeeded): (Vec<_>, _) =
                (chunks.iter().map(Tensor::view).collect(), false);
            let usage = measure_allocations(|| succeeded = stream.push(&compiler, &chunks).is_ok());
            // A push beyond the end of a position table allocates its error message.
            assert!(usage == NO_USAGE || !succeeded, "seed {seed}: {usage:?}\n{}", case.graph);
        }
    }
}

/// Returns a graph with two outputs: attention over a window of four frames, whose keys are shifted
/// one frame ahead, and the running mean of the input.
fn build_window_and_mean_graph() -> Result<Graph> {
    let (mut builder, len) = (Builder::new(), Dim::symbol("T"));
    let x = builder.input("x", Type::new(DType::F32, [1.into(), 2.into(), len.clone()]));
    let (queries, keys) =
        (builder.transpose(x, &[0, 2, 1])?, builder.pad(x, 2, -1, 1, PadMode::Edge)?);
    let key_positions = builder.add(Op::Range { len }, &[])?;
    let query_positions = builder.unsqueeze(key_positions, 1)?;
    let is_past = builder.binary(Binary::LessOrEqual, key_positions, query_positions)?;
    let ages = builder.binary(Binary::Sub, query_positions, key_positions)?;
    let is_recent = builder.binary_scalar(Binary::Less, ages, 4.0)?;
    let is_visible = builder.binary(Binary::And, is_past, is_recent)?;
    let (scores, mask_value) = (builder.matmul(queries, keys)?, builder.scalar(DType::F32, -1e30));
    let scores = builder.select(is_visible, scores, mask_value)?;
    let weights = builder.add(Op::Softmax { axis: 2, log: false }, &[scores])?;
    let weights = builder.transpose(weights, &[0, 2, 1])?;
    let attention = builder.matmul(keys, weights)?;
    builder.output("attention", attention);

    let sums = builder.add(Op::CumSum { axis: 2 }, &[x])?;
    let counts = builder.binary_scalar(Binary::Add, key_positions, 1.0)?;
    let counts = builder.cast(counts, DType::F32)?;
    let means = builder.binary(Binary::Div, sums, counts)?;
    builder.output("means", means);
    Ok(builder.finish())
}

/// `PULSENN_STREAM_FRAMES` sets the length.
#[test]
fn a_long_stream_neither_allocates_nor_drifts() {
    const CHUNK_SIZE: usize = 16;
    let frame_count = read_env_number("PULSENN_STREAM_FRAMES").unwrap_or(100_000) as usize;
    let (graph, compiler) = (build_window_and_mean_graph().unwrap(), create_compiler());
    let plan = Arc::new(Plan::new(&graph, &[Some(TIME_AXIS)]).unwrap());
    let mut stream = Runner::new(plan, Limits { max_chunk: Some(CHUNK_SIZE), capacity: None });
    stream.prepare(&compiler).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let chunk = Tensor::from_elements(&[1, 2, CHUNK_SIZE], std::iter::repeat_with(|| rng.f32()));
    let usage = measure_allocations(|| {
        (0..frame_count / CHUNK_SIZE)
            .for_each(|_| stream.push(&compiler, &[chunk.view()]).unwrap());
    });
    assert_eq!(usage, NO_USAGE);

    // The input is periodic, so the last frames equal those of one period, apart from the latency.
    let expected = run_whole(&graph, std::slice::from_ref(&chunk)).unwrap();
    for (index, latency, compared_count) in [(0, 1, 8), (1, 0, 1)] {
        let start = CHUNK_SIZE - compared_count;
        let actual = slice_frames(&stream.output(index).unwrap().to_tensor(), start..CHUNK_SIZE);
        let expected = slice_frames(&expected[index], start - latency..CHUNK_SIZE - latency);
        compare_tensors(&actual, &expected, 1e-6).unwrap();
    }
}
