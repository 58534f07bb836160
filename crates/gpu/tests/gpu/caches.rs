//! The caches of shaders, pipelines and weights, and KV caches.

use pulsenn_gpu::{Arena, CacheSizes, Capabilities, Compiler, Gpu};
use pulsenn_graph::op::{Attention, Band, Binary, Zeroed};
use pulsenn_graph::{DType, Op, Tensor, Type};

use crate::harness::{TestHarness, add_input, add_weight, build_graph};

/// A harness on a device of its own, whose caches are empty.
fn open_private_device() -> TestHarness {
    TestHarness(Compiler::new(Gpu::open_with_default_limits().unwrap()))
}

#[test]
#[ignore = "needs a GPU"]
fn cached_pipelines_serve_other_row_counts() {
    let harness = open_private_device();
    let build_layers = |rows: usize| {
        build_graph(|b| {
            let (x, w) = (add_input(b, &[rows, 24]), add_weight(b, &[24, 20], 24));
            let y = b.matmul(x, w)?;
            let y = b.add(Op::Softmax { axis: 1, log: true }, &[y])?;
            b.reverse(y, 0)
        })
    };
    for rows in [12, 172, 12] {
        harness.verify(0, &build_layers(rows), &[]);
        assert_eq!(
            harness.0.gpu().get_cache_sizes(),
            CacheSizes { shader_count: 3, pipeline_count: 3 },
            "{rows} rows"
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn override_constants_create_pipelines_of_one_shader() {
    let harness = open_private_device();
    for (len, pipeline_count) in [(32, 1), (4096, 2), (32, 2)] {
        let softmax = build_graph(|b| {
            let x = add_input(b, &[3, len]);
            b.add(Op::Softmax { axis: 1, log: true }, &[x])
        });
        harness.verify(0, &softmax, &[]);
        assert_eq!(
            harness.0.gpu().get_cache_sizes(),
            CacheSizes { shader_count: 1, pipeline_count }
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn programs_share_weights() {
    let harness = TestHarness::with_all_features();
    let symbolic = build_graph(|b| {
        let rows = pulsenn_graph::Dim::symbol("rows");
        let (x, w) =
            (b.input("x", Type::new(DType::F32, [rows, 64.into()])), add_weight(b, &[64, 32], 64));
        b.matmul(x, w)
    });
    for rows in [1, 9] {
        harness.verify(0, &symbolic.bind(&[("rows".into(), rows.into())].into()).unwrap(), &[]);
        assert_eq!(harness.0.weight_bytes(), 64 * 32 * 4);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kv_cache_moves_between_programs_on_the_device() {
    let harness = TestHarness::with_all_features();
    // Each run adds 1 to a cache of two rows, and to a second state.
    let compile_step = |capacity: usize| {
        let graph = build_graph(|b| {
            let (cache, counter) = (add_input(b, &[2, capacity]), add_input(b, &[1]));
            let cache = b.binary_scalar(Binary::Add, cache, 1.0)?;
            b.output("cache", cache);
            b.binary_scalar(Binary::Add, counter, 1.0)
        });
        harness.compile(&graph, &[(0, 0), (1, 1)]).unwrap()
    };
    let (programs, mut arena) = ([2, 2, 3].map(compile_step), Arena::default());
    programs[0].init_arena(&mut arena);
    programs[0].load_state(&mut arena, 0, Tensor::vector(&[10.0f32, 20.0, 30.0, 40.0]).bytes());
    programs[0].run(&mut arena).unwrap();
    for [previous, next] in programs.array_windows() {
        assert!(next.try_init_arena_with_caches(&mut arena, previous, &[2]));
        next.run(&mut arena).unwrap();
    }
    for (slot, expected) in [(1, &[1.0f32][..]), (0, &[13.0, 23.0, 1.0, 33.0, 43.0, 1.0])] {
        let mut actual = Tensor::zeros(DType::F32, &[expected.len()]);
        programs[2].save_state(&arena, slot, actual.bytes_mut());
        assert_eq!(actual, Tensor::vector(expected));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn encoder_layer_compiles_no_pipeline_for_new_sentence_lengths() {
    const HEAD_COUNT: usize = 12;
    const HEAD_DIM: usize = 32;
    const WIDTH: usize = HEAD_COUNT * HEAD_DIM;
    let gpu = Gpu::open().unwrap();
    let capabilities = Capabilities { target_workgroup_count: 256, ..gpu.capabilities() };
    let harness = TestHarness(Compiler::new(gpu).with_capabilities(capabilities));
    let weights = Tensor::zeros(DType::F32, &[WIDTH, WIDTH]);
    let compile_layer = |len: usize| {
        let graph = build_graph(|b| {
            let (x, mask) = (add_input(b, &[1, len, WIDTH]), add_input(b, &[1, 1, 1, len]));
            let weights = b.constant(weights.clone());
            let heads = b.matmul(x, weights)?;
            let heads = b.reshape(heads, [1, len, HEAD_COUNT, HEAD_DIM])?;
            let heads = b.transpose(heads, &[0, 2, 1, 3])?;
            let (band, floor, zeroed) = (Band::default(), f32::MIN, Zeroed::Never);
            let attention = Attention { scale: 0.2, softcap: None, band, floor, zeroed };
            let y = b.add(Op::Attention(attention), &[heads, heads, heads, mask])?;
            let y = b.transpose(y, &[0, 2, 1, 3])?;
            let y = b.reshape(y, [1, len, WIDTH])?;
            let y = b.matmul(y, weights)?;
            let y = b.binary(Binary::Add, y, x)?;
            b.add(Op::Normalize { axis: 2, center: true, epsilon: 1e-12 }, &[y])
        });
        harness.compile(&graph, &[]).unwrap();
        harness.0.gpu().get_cache_sizes()
    };
    // One length that is a multiple of four, and one that is not.
    let [_, expected] = [8, 9].map(compile_layer);
    for len in (5..50).chain([64, 65, 127, 128]) {
        assert_eq!(compile_layer(len), expected, "length {len}");
    }
}
