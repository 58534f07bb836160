//! Attention over many tiles, with every kind of mask.

use fastrand::Rng;
use pulsenn_gpu::{Arena, AttentionCall};
use pulsenn_graph::op::{Attention, Band, Binary, Zeroed};
use pulsenn_graph::{DType, Op, Result, Tensor, reference};
use pulsenn_testing::assert_close;
use pulsenn_testing::random_graph::random_tensor;

use crate::gemm::{FP16_TOLERANCE, add_operand};
use crate::harness::{TestHarness, add_input, build_graph, get_case_count, list_kernels};

#[test]
#[ignore = "needs a GPU"]
fn attention_supports_any_head_size_and_mask() {
    let harnesses = TestHarness::create_both();
    // The query count, the key count and the two head sizes.
    let shapes = [
        [150, 150, 64, 64],
        [70, 203, 20, 7],
        [2, 90, 32, 32],
        [33, 65, 4, 136],
        [131, 97, 40, 24],
    ];
    for (seed, [m, n, qk_head_dim, v_head_dim]) in
        (0..get_case_count() * 3 / 16).zip(shapes.into_iter().cycle())
    {
        let (mut rng, is_fp16) = (Rng::with_seed(seed), seed / 5 % 3 == 2);
        let bands = [(None, None), (None, Some(0)), (Some(-20), Some(3)), (None, Some(-9))];
        let (first, last) = rng.choice(bands).unwrap();
        let attention = Attention {
            scale: rng.choice([0.25, 4.0]).unwrap(),
            softcap: (rng.u8(..4) == 0).then_some(3.0),
            band: Band { first, last },
            floor: f32::NEG_INFINITY,
            zeroed: Zeroed::FullyMasked,
        };
        let graph = build_graph(|b| {
            let dtype = if is_fp16 { DType::F16 } else { DType::F32 };
            let shapes = [[2, 3, m, qk_head_dim], [2, 1, n, qk_head_dim], [2, 1, n, v_head_dim]];
            let operands =
                shapes.iter().map(|shape| add_operand(b, shape, rng.u8(..3) == 0, dtype));
            let mut operands = operands.collect::<Result<Vec<_>>>()?;
            if rng.bool() {
                let (bias, masked) =
                    (add_input(b, &[1, 3, m, n]), b.scalar(DType::F32, f64::NEG_INFINITY));
                let is_masked = b.binary_scalar(Binary::Less, bias, -0.5)?;
                operands.push(b.select(is_masked, masked, bias)?);
            }
            b.add(Op::Attention(attention), &operands)
        });
        match is_fp16 {
            true => assert!(harnesses[0].measure_error(&graph) < FP16_TOLERANCE, "seed {seed}"),
            false => assert!(
                !list_kernels(&harnesses[seed as usize % 2].verify(seed, &graph, &[]))
                    .contains(&"host")
            ),
        }
    }
}

/// A bias of -inf masks a key. The lowest finite bias does not: a row of those is uniform.
#[test]
#[ignore = "needs a GPU"]
fn fully_masked_rows_differ_from_rows_with_the_lowest_bias() {
    const KEY_COUNT: usize = 100;
    let (masked, lowest) = (f64::NEG_INFINITY, f64::from(f32::MIN));
    let get_bias = |index: usize| match (index / KEY_COUNT % 4, index % KEY_COUNT) {
        (0, _) | (1, ..70) | (2, 50..) => masked,
        (1, _) => 0.5,
        _ => lowest,
    };
    let fp16_harness = TestHarness(TestHarness::with_all_features().0.with_fp16(true));
    let [all_features, default_limits] = TestHarness::create_both();
    for (harness, query_count, zeroed, tolerance) in [
        (&all_features, 8, Zeroed::Never, 1e-5),
        (&all_features, 4, Zeroed::FullyMasked, 1e-5),
        (&default_limits, 8, Zeroed::FullyMasked, 1e-5),
        (&fp16_harness, 8, Zeroed::FullyMasked, FP16_TOLERANCE),
    ] {
        let mut rng = Rng::with_seed(0);
        let mut inputs: Vec<_> = [query_count, KEY_COUNT, KEY_COUNT]
            .map(|len| random_tensor(&mut rng, &[len, 16]))
            .into();
        inputs.push(Tensor::from_f64s(DType::F32, &[query_count, KEY_COUNT], (0..).map(get_bias)));
        let (band, floor) = (Band::default(), f32::NEG_INFINITY);
        let graph = build_graph(|b| {
            let operands: Vec<_> = inputs.iter().map(|input| add_input(b, input.shape())).collect();
            b.add(
                Op::Attention(Attention { scale: 0.25, softcap: None, band, floor, zeroed }),
                &operands,
            )
        });
        let [actual, expected] = [harness.run(&graph, &inputs), reference::run(&graph, &inputs)]
            .map(|outputs| outputs.unwrap()[0].to_f64s());
        let is_close =
            |(x, y): (&f64, &f64)| (x - y).abs() < tolerance || (x.is_nan() && y.is_nan());
        assert!(actual.iter().zip(&expected).all(is_close), "{graph}{actual:?}\n{expected:?}");
    }
}

/// These dispatches read more buffers than WebGPU's default limit.
#[test]
#[ignore = "needs a GPU"]
fn int8_attention_and_gradients_run_with_default_limits() {
    let mut rng = Rng::with_seed(0);
    let [q, k, v, output_gradient] = [(); 4].map(|()| random_tensor(&mut rng, &[1, 2, 70, 12]));
    let mask = random_tensor(&mut rng, &[1, 1, 70, 70]);
    let [expected, actual] = TestHarness::create_both().map(|harness| {
        let (compiler, mut arena) = (harness.0.with_int8_attention(true), Arena::default());
        let operands = [&q, &k, &v].map(Tensor::view);
        let call = AttentionCall {
            operands,
            mask: Some(mask.view()),
            scale: 0.3,
            band: Band::default(),
            saved: None,
        };
        let forward = compiler.run_attention(&mut arena, call).unwrap();
        let saved = Some([&forward[0], &forward[1], &output_gradient].map(Tensor::view));
        let gradients =
            compiler.run_attention(&mut arena, AttentionCall { saved, ..call }).unwrap();
        [forward, gradients].concat()
    });
    for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
        assert_close(actual.bytes(), expected, || format!("result {index}"));
    }
}
