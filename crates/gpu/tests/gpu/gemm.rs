//! GEMMs and convolutions of many tiles with partial edge tiles, which random graphs do not reach.

use fastrand::Rng;
use pulsenn_graph::op::{Binary, PadMode, Unary};
use pulsenn_graph::{Builder, DType, Op, Result, Tensor, Value};

use crate::harness::{
    TestHarness, add_input, add_weight, build_graph, get_case_count, list_kernels,
};

/// Two roundings to `f16`, relative to the largest result.
pub const FP16_TOLERANCE: f64 = 1e-3;

/// An input of `shape` that is rounded to `dtype`. With `is_transposed` its last two axes are stored
/// swapped.
pub fn add_operand(
    b: &mut Builder,
    shape: &[usize],
    is_transposed: bool,
    dtype: DType,
) -> Result<Value> {
    let (mut stored_shape, rank) = (shape.to_vec(), shape.len());
    let from = rank - 1 - usize::from(is_transposed);
    stored_shape.swap(from, rank - 1);
    let x = add_input(b, &stored_shape);
    let x = b.cast(x, dtype)?;
    let x = b.cast(x, DType::F32)?;
    b.move_axis(x, from, rank - 1)
}

#[test]
#[ignore = "needs a GPU"]
fn gemm_supports_every_layout_and_fuses_its_epilogue() {
    let harnesses = TestHarness::create_both();
    let shapes = [[1, 250, 72, 248], [3, 131, 37, 67], [1, 70, 1030, 9], [2, 2, 520, 260]];
    for (seed, [batch, m, k, n]) in (0..get_case_count() * 3 / 20).zip(shapes.into_iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let dtype = if seed / 4 % 3 == 2 { DType::F16 } else { DType::F32 };
        let graph = build_graph(|b| {
            let lhs = add_operand(b, &[batch, m, k], rng.bool(), dtype)?;
            let rhs = add_operand(b, &[rng.choice([1, batch]).unwrap(), k, n], rng.bool(), dtype)?;
            let (y, bias, residual) =
                (b.matmul(lhs, rhs)?, add_weight(b, &[n], 1), add_input(b, &[batch, m, n]));
            let y = b.binary(Binary::Add, y, bias)?;
            let y = b.unary(Unary::Gelu, y)?;
            b.binary(Binary::Add, y, residual)
        });
        let harness = &harnesses[usize::from(seed / 4 % 3 == 1)];
        let program = harness.verify(seed, &graph, &[]);
        let kernels = list_kernels(&program);
        assert!(
            kernels.len() <= 2 && kernels.iter().all(|name| !name.starts_with("elementwise")),
            "{kernels:?}"
        );
        let has_matrices = harness.0.gpu().capabilities().cooperative_matrix_size.is_some();
        assert_eq!(kernels[0].contains("f16"), dtype == DType::F16 && has_matrices && m > 4);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn convolution_supports_both_layouts_and_asymmetric_padding() {
    let harnesses = TestHarness::create_both();
    // The batch size, the input and output channels and the groups, then the spatial shape.
    let shapes: [([usize; 4], &[usize]); 6] = [
        ([2, 32, 72, 1], &[19, 14]),
        ([3, 3, 20, 1], &[33, 29]),
        ([2, 24, 24, 24], &[21, 18]),
        ([2, 18, 34, 2], &[150]),
        ([1, 16, 12, 1], &[5, 9, 8]),
        ([2, 12, 36, 12], &[77]),
    ];
    for (seed, ([batch, channels, output_channels, groups], spatial_shape)) in
        (0..get_case_count() * 3 / 20).zip(shapes.into_iter().cycle())
    {
        let (mut rng, rank, is_channels_last) =
            (Rng::with_seed(seed), spatial_shape.len() + 2, seed / 6 % 2 == 1);
        let mut draw_sizes =
            |max: usize| spatial_shape.iter().map(|_| rng.usize(1..=max)).collect::<Vec<_>>();
        let (kernel_shape, strides, dilations, before, after) =
            (draw_sizes(3), draw_sizes(2), draw_sizes(2), draw_sizes(3), draw_sizes(3));
        let graph = build_graph(|b| {
            let mut stored_shape = [&[batch], spatial_shape].concat();
            stored_shape.insert(if is_channels_last { rank - 1 } else { 1 }, channels);
            let x = add_input(b, &stored_shape);
            let mut x = b.move_axis(x, if is_channels_last { rank - 1 } else { 1 }, 1)?;
            for i in 0..spatial_shape.len() {
                x = b.pad(x, i + 2, before[i] - 1, after[i], PadMode::Constant(0.0))?;
            }
            let w = add_weight(
                b,
                &[&[output_channels, channels / groups], &*kernel_shape].concat(),
                channels,
            );
            let conv = Op::Conv { strides: strides.clone(), dilations: dilations.clone(), groups };
            let y = b.add(conv, &[x, w])?;
            let bias =
                add_weight(b, &[vec![output_channels], vec![1; spatial_shape.len()]].concat(), 1);
            let y = b.binary(Binary::Add, y, bias)?;
            b.output("convolved", y);
            let (w, crops) = (
                add_weight(b, &[&[output_channels, 6], &*kernel_shape].concat(), output_channels),
                vec![[0, 0]; spatial_shape.len()],
            );
            b.add(Op::ConvTranspose { strides, dilations, groups: 1, crops }, &[y, w])
        });
        assert!(
            !list_kernels(&harnesses[rng.usize(..2)].verify(seed, &graph, &[])).contains(&"host")
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn operands_are_rounded_to_fp16_only_if_allowed() {
    let harness = TestHarness::with_all_features();
    let graph = build_graph(|b| {
        let (x, w) = (add_input(b, &[2, 32, 20, 20]), add_weight(b, &[128, 32, 3, 3], 288));
        b.add(Op::Conv { strides: vec![1, 1], dilations: vec![1, 1], groups: 1 }, &[x, w])
    });
    assert!(harness.measure_error(&graph) < 1e-5);
    assert!(
        (1e-5..FP16_TOLERANCE)
            .contains(&TestHarness(harness.0.with_fp16(true)).measure_error(&graph))
    );
}

/// Each convolution rounds both of its operands. The second loads `f16` pairs if `channels` is even.
#[test]
#[ignore = "needs a GPU"]
fn intermediates_between_gemms_are_stored_as_fp16() {
    let harness = TestHarness::with_all_features();
    let harness = TestHarness(harness.0.with_fp16(true));
    for channels in [32, 18, 7] {
        let graph = build_graph(|b| {
            let conv = || Op::Conv { strides: vec![1, 1], dilations: vec![1, 1], groups: 1 };
            let (x, w) = (add_input(b, &[2, 24, 13, 11]), add_weight(b, &[channels, 24, 1, 1], 24));
            let y = b.add(conv(), &[x, w])?;
            let y = b.unary(Unary::Gelu, y)?;
            let y = b.pad(y, 2, 1, 2, PadMode::Constant(0.0))?;
            let y = b.pad(y, 3, 2, 0, PadMode::Constant(0.0))?;
            let w = add_weight(b, &[20, channels, 3, 3], 9 * channels);
            b.add(conv(), &[y, w])
        });
        assert!(harness.measure_error(&graph) < 2.0 * FP16_TOLERANCE, "{channels} channels");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn quantized_weights_stay_quantized_on_the_device() {
    const SHAPE: [usize; 2] = [136, 256];
    let add_random_integers = |b: &mut Builder, dtype: DType, shape: &[usize]| {
        let mut rng = Rng::with_seed(1);
        b.constant(Tensor::from_i64s(dtype, shape, std::iter::repeat_with(|| rng.i64(0..256))))
    };
    for (seed, bits) in [16, 8, 7, 4].into_iter().cycle().take(8).enumerate() {
        let harness = TestHarness::with_all_features();
        let graph = build_graph(|b| {
            let w = match bits {
                16 => {
                    let w = add_weight(b, &SHAPE, 256);
                    let w = b.cast(w, DType::F16)?;
                    b.cast(w, DType::F32)?
                }
                8 => {
                    let (qdata, scales) = (
                        add_random_integers(b, DType::I8, &SHAPE),
                        add_weight(b, &[SHAPE[0], 1], 1 << 20),
                    );
                    let qdata = b.cast(qdata, DType::F32)?;
                    b.binary(Binary::Mul, qdata, scales)?
                }
                // A palette, and pairs of 4-bit values with a scale per block.
                _ => {
                    let values_per_byte = 8 / bits;
                    let (qdata, table) = (
                        add_random_integers(b, DType::U8, &[SHAPE[0], SHAPE[1] / values_per_byte]),
                        add_weight(b, &[256, values_per_byte], 256),
                    );
                    let qdata = b.cast(qdata, DType::I64)?;
                    let w = b.add(Op::Gather { axis: 0 }, &[table, qdata])?;
                    let (w, scales) =
                        (b.reshape(w, [SHAPE[0], 8, 32])?, add_weight(b, &[SHAPE[0], 8, 1], 1));
                    let w = if bits == 4 { b.binary(Binary::Mul, w, scales)? } else { w };
                    b.reshape(w, SHAPE)?
                }
            };
            let (x, w) = (
                add_input(b, &[if seed < 4 { 1 } else { 40 }, SHAPE[1]]),
                b.transpose(w, &[1, 0])?,
            );
            b.matmul(x, w)
        });
        assert_eq!(harness.verify(0, &graph, &[]).steps().len(), 1);
        let quantized_bytes = SHAPE[0] * SHAPE[1] * bits.next_power_of_two() / 8;
        assert!(
            (quantized_bytes..quantized_bytes + 8192).contains(&harness.0.weight_bytes()),
            "{bits} bits"
        );
    }
}
