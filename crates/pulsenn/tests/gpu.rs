//! The public interface gives the CPU's results on the GPU.
//!
//! These tests need an adapter, so they run with `--include-ignored`.

#![cfg(feature = "gpu")]

use fastrand::Rng;
use pulsenn::{Attention, AttentionInputs, AttentionOptions, DType, Device, Precision, Tensor};
use pulsenn_testing::ModelBuilder;

const DEVICES: [Device; 2] = [Device::Cpu, Device::Gpu];

fn make_noise(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_f64s(dtype, shape, (0..).map(|_| 3.0 * rng.f64() - 1.2))
}

/// The difference of each pair of elements, which is zero for equal infinities, and the finite size
/// of the expected one.
fn compute_errors(actual: &Tensor, expected: &Tensor) -> (Vec<f64>, Vec<f64>) {
    assert_eq!(actual.ty(), expected.ty());
    let error = |(a, b): (f64, f64)| {
        (if a == b { 0.0 } else { (a - b).abs() }, if b.is_finite() { b.abs() } else { 0.0 })
    };
    actual.to_f64s().into_iter().zip(expected.to_f64s()).map(error).unzip()
}

#[track_caller]
fn assert_close(actual: &[Tensor], expected: &[Tensor], tolerance: f64) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let (errors, sizes) = compute_errors(actual, expected);
        let max_error = tolerance * sizes.into_iter().fold(0.0, f64::max);
        assert!(
            errors.iter().all(|&error| error <= max_error),
            "result {index}, of {}",
            actual.ty()
        );
    }
}

/// Attention with four heads.
struct Case {
    /// Groups, queries, keys, the size of a key and that of a value.
    sizes: [usize; 5],
    dtype: DType,
    mask: Option<DType>,
    causal: bool,
    window: Option<usize>,
}

const CASES: [Case; 3] = [
    Case {
        sizes: [2, 70, 150, 20, 9],
        dtype: DType::F32,
        mask: Some(DType::Bool),
        causal: true,
        window: Some(50),
    },
    Case {
        sizes: [4, 90, 33, 7, 72],
        dtype: DType::F32,
        mask: Some(DType::F32),
        causal: true,
        window: None,
    },
    Case { sizes: [1, 2, 80, 32, 32], dtype: DType::F16, mask: None, causal: false, window: None },
];

impl Case {
    /// The output, the log-sum-exps and the three gradients.
    fn run(&self, device: Device, precision: Precision) -> Vec<Tensor> {
        let Self { sizes: [groups, m, n, size, width], dtype, mask, causal, window } = *self;
        let mut rng = Rng::with_seed(m as u64);
        let [q, k, v, output_gradient] =
            [[4, m, size], [groups, n, size], [groups, n, width], [4, m, width]]
                .map(|[a, b, c]| make_noise(&mut rng, dtype, &[2, a, b, c]));
        let mask_value = if mask == Some(DType::Bool) { 0.0 } else { -1e9 };
        let biases = (0..).map(|_| [mask_value, rng.f64()][rng.usize(..2)]);
        let mask = mask.map(|dtype| Tensor::from_f64s(dtype, &[1, 4, m, n], biases));
        let mask = mask.as_ref().map(Tensor::view);
        let inputs = AttentionInputs { q: q.view(), k: k.view(), v: v.view(), mask };
        let options = AttentionOptions { causal, window, device, precision, ..Default::default() };
        let attention = Attention::new(options).unwrap();
        let saved = attention.forward(inputs).unwrap();
        let gradients = attention.backward(
            inputs,
            saved.output.view(),
            saved.log_sum_exp.view(),
            output_gradient.view(),
        );
        [&[saved.output, saved.log_sum_exp][..], &gradients.unwrap()].concat()
    }
}

#[test]
#[ignore = "needs a GPU"]
fn attention_and_its_gradients_are_those_of_the_cpu() {
    for case in CASES {
        let [expected, actual] = DEVICES.map(|device| case.run(device, Precision::F32));
        assert_close(&actual, &expected, if case.dtype == DType::F16 { 2e-3 } else { 1e-5 });
    }
}

/// Only a few values that lie halfway round differently. So the devices are much closer to each other
/// than int8 is to f32.
#[test]
#[ignore = "needs a GPU"]
fn int8_attention_quantizes_like_the_cpu() {
    let distance = |actual: &Tensor, expected: &Tensor| {
        compute_errors(actual, expected).0.iter().map(|error| error * error).sum::<f64>().sqrt()
    };
    let long = Case { sizes: [1, 3, 70, 70, 130], dtype: DType::F32, ..CASES[2] };
    for case in [&CASES[0], &long] {
        let [expected, actual] = DEVICES.map(|device| case.run(device, Precision::Int8));
        for (index, exact) in case.run(Device::Cpu, Precision::F32).iter().enumerate() {
            let ratio =
                distance(&actual[index], &expected[index]) / distance(&expected[index], exact);
            assert!(ratio < 0.05, "result {index} of {:?}: {ratio}", case.sizes);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn shapes_may_depend_on_data() {
    let builder = ModelBuilder::default().input("x", "N").node("positive = Relu x");
    let builder = builder.node("at = NonZero positive").node("kept = Gather x at");
    let builder = builder.node("y = Softmax kept").output("y", "1 K");
    let (models, mut rng) = (DEVICES.map(|device| builder.load_on(device)), Rng::with_seed(0));
    for len in [40, 40, 1000] {
        let x = make_noise(&mut rng, DType::F32, &[len]);
        let [expected, actual] = models.each_ref().map(|model| model.run(&[x.view()]).unwrap());
        assert_close(&actual, &expected, 1e-5);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn kv_cache_grows_and_is_cloned() {
    let builder = ModelBuilder::default().input("x", "1 T 4").input("past.0", "1 P 4");
    let builder = builder.node("present.0 = Concat past.0 x axis=1");
    let builder =
        builder.node("keys = Transpose present.0 perm=0,2,1").node("scores = MatMul x keys");
    let builder = builder.node("weights = Softmax scores").node("y = MatMul weights present.0");
    let builder = builder.output("y", "1 T 4").output("present.0", "1 Q 4");
    let mut streams = DEVICES.map(|device| builder.load_on(device).stream().build().unwrap());
    let mut rng = Rng::with_seed(0);
    for frames in [1, 1, 300, 1, 1] {
        let x = make_noise(&mut rng, DType::F32, &[1, frames, 4]);
        let [expected, actual] = streams
            .each_mut()
            .map(|stream| stream.push(&[x.view()]).unwrap().get(0).unwrap().to_tensor());
        assert_close(&[actual], &[expected], 1e-5);
        if frames > 1 {
            streams = streams.clone();
        }
    }
}
