//! Attention and its gradients against plain loops in `f64`, on every instruction set.

use fastrand::Rng;
use pulsenn_cpu::{Arena, AttentionCall, Compiler, Precision};
use pulsenn_graph::op::{Attention, Band, Zeroed};
use pulsenn_graph::{Builder, DType, Op, Tensor};
use pulsenn_kernels::Isa;

/// The result, the log-sum-exps, and the gradients of queries, keys and values.
fn compute_reference(call: &AttentionCall<'_>, output_gradient: &Tensor) -> [Vec<f64>; 5] {
    let [q, k, v] = call.operands.map(|tensor| tensor.to_tensor().to_f64s());
    let &[_, heads, m, qk_head_dim] = call.operands[0].shape() else { unreachable!() };
    let &[_, groups, n, v_head_dim] = call.operands[2].shape() else { unreachable!() };
    let (output_gradient, scale) = (output_gradient.to_f64s(), f64::from(call.scale));
    let mask = call.mask.map(|mask| (mask.to_tensor().to_f64s(), mask));
    let [mut out, mut log_sum_exps, mut dq, mut dk, mut dv] =
        [output_gradient.len(), q.len() / qk_head_dim, q.len(), k.len(), v.len()]
            .map(|len| vec![0.0; len]);
    let dot = |a: &[f64], b: &[f64], len| (0..len).map(|offset| a[offset] * b[offset]).sum::<f64>();
    for (row, log_sum_exp) in log_sum_exps.iter_mut().enumerate() {
        let (index, first) =
            ([row / m / heads, row / m % heads, row % m], row / m / (heads / groups) * n);
        let score = |key: usize| {
            let bias = mask.as_ref().map_or(0.0, |(numbers, mask)| {
                let shape = mask.shape();
                let offset =
                    (0..3).fold(0, |offset, axis| offset * shape[axis] + index[axis] % shape[axis]);
                if mask.dtype() == DType::Bool {
                    numbers[offset * n + key].ln()
                } else {
                    numbers[offset * n + key]
                }
            });
            (
                first + key,
                scale
                    * dot(&q[row * qk_head_dim..], &k[(first + key) * qk_head_dim..], qk_head_dim)
                    + bias,
            )
        };
        let scores: Vec<_> =
            call.band.key_range(row % m, n).map(score).filter(|x| x.1 > -1e7).collect();
        *log_sum_exp = scores.iter().map(|x| x.1.exp()).sum::<f64>().ln();
        let weights = || scores.iter().map(|&(key, score)| (key, (score - *log_sum_exp).exp()));
        let output_gradient = &output_gradient[row * v_head_dim..];
        for (key, weight) in weights() {
            (0..v_head_dim).for_each(|offset| {
                out[row * v_head_dim + offset] += weight * v[key * v_head_dim + offset]
            });
            (0..v_head_dim).for_each(|offset| {
                dv[key * v_head_dim + offset] += weight * output_gradient[offset]
            });
        }
        let mean = dot(output_gradient, &out[row * v_head_dim..], v_head_dim);
        for (key, weight) in weights() {
            let score_gradient =
                scale * weight * (dot(output_gradient, &v[key * v_head_dim..], v_head_dim) - mean);
            (0..qk_head_dim).for_each(|offset| {
                dq[row * qk_head_dim + offset] += score_gradient * k[key * qk_head_dim + offset]
            });
            (0..qk_head_dim).for_each(|offset| {
                dk[key * qk_head_dim + offset] += score_gradient * q[row * qk_head_dim + offset]
            });
        }
    }
    [out, log_sum_exps, dq, dk, dv]
}

/// The error relative to the size of `expected`, or to what a few elements of it usually have.
fn compute_error(actual: &Tensor, expected: &[f64]) -> f64 {
    let actual = actual.to_f64s();
    let squared_errors =
        actual.iter().zip(expected).filter(|(a, b)| a != b).map(|(a, b)| (a - b).powi(2));
    let squared_norm: f64 = expected.iter().filter(|x| x.is_finite()).map(|x| x * x).sum();
    (squared_errors.sum::<f64>() / squared_norm.max(0.01 * expected.len() as f64).max(4.0)).sqrt()
}

fn run_forward_and_backward(
    compiler: &Compiler,
    call: &AttentionCall<'_>,
    output_gradient: &Tensor,
) -> Vec<Tensor> {
    let mut arena = Arena::default();
    let forward = compiler.attend(&mut arena, call, None).unwrap();
    let saved = [forward[0].view(), forward[1].view(), output_gradient.view()];
    let backward = compiler.attend(&mut arena, call, Some(saved)).unwrap();
    [forward, backward].concat()
}

#[test]
fn results_and_gradients_agree_with_the_reference() {
    for seed in 0..90 {
        let mut rng = Rng::with_seed(seed);
        let (dtype, precision, tolerance) = [
            (DType::F32, Precision::F32, 2e-6),
            (DType::F16, Precision::F32, 1e-3),
            (DType::F32, Precision::Int8, 4e-2),
        ][seed as usize % 3];
        let [batch, groups, heads_per_kv_head] = [2, 2, 3].map(|max| rng.usize(1..=max));
        let [m, n] = [[2, 100][rng.usize(..2)], 200].map(|max| rng.usize(1..=max));
        let [qk_head_dim, v_head_dim] = [0; 2].map(|_| [4, 9, 20, 32, 67][rng.usize(..5)]);
        let (heads, diagonal) = (groups * heads_per_kv_head, n as i64 - m as i64);
        let band = Band {
            first: rng.bool().then(|| diagonal - rng.i64(0..90)),
            last: rng.bool().then_some(diagonal),
        };
        let [a, b, c] = [batch, heads, m].map(|len| if rng.bool() { len } else { 1 });
        let mask = match rng.usize(..4) {
            0 => Some(Tensor::from_f64s(
                DType::Bool,
                &[a, b, c, n],
                (0..).map(|offset| f64::from(offset % 151 > 70)),
            )),
            1 => Some(Tensor::from_f64s(
                DType::F32,
                &[a, b, c, n],
                (0..).map(|_| [-1e9, rng.f64()][rng.usize(..2)]),
            )),
            _ => None,
        };
        let [q, k, v, output_gradient] = [
            [heads, m, qk_head_dim],
            [groups, n, qk_head_dim],
            [groups, n, v_head_dim],
            [heads, m, v_head_dim],
        ]
        .map(|[a, b, c]| {
            Tensor::from_f64s(dtype, &[batch, a, b, c], (0..).map(|_| 3.0 * rng.f64() - 1.2))
        });
        let call = AttentionCall {
            operands: [q.view(), k.view(), v.view()],
            mask: mask.as_ref().map(Tensor::view),
            scale: (qk_head_dim as f32).sqrt().recip(),
            band,
        };
        let expected = compute_reference(&call, &output_gradient);
        for isa in Isa::available() {
            let actual = run_forward_and_backward(
                &Compiler::with_isa(isa).with_precision(precision),
                &call,
                &output_gradient,
            );
            let errors: Vec<_> =
                actual.iter().zip(&expected).map(|(a, b)| compute_error(a, b)).collect();
            assert!(
                errors.iter().all(|&x| x < tolerance),
                "seed {seed}, {}: {errors:?}",
                isa.name()
            );
        }
    }
}

/// Equal sizes everywhere put every quantized value at the limit of its range.
#[test]
fn int8_attention_does_not_saturate_and_is_deterministic_across_threads() {
    let shape = [1, 2, 256, 64];
    let ones = Tensor::from_f64s(DType::F32, &shape, std::iter::repeat(1.0));
    let keys =
        Tensor::from_f64s(DType::F32, &shape, (0..).map(|offset| [1.0, -1.0][offset / 64 % 2]));
    let operands = [ones.view(), keys.view(), keys.view()];
    let call = AttentionCall { operands, mask: None, scale: 1.0 / 16.0, band: Band::default() };
    let expected = compute_reference(&call, &ones);
    for isa in Isa::available() {
        let [serial, parallel] = [1, 3].map(|threads| {
            let compiler = Compiler::with_isa(isa).with_precision(Precision::Int8);
            run_forward_and_backward(&compiler.with_threads(threads).unwrap(), &call, &ones)
        });
        assert!(
            compute_error(&serial[0], &expected[0]) < 1e-3
                && compute_error(&serial[1], &expected[1]) < 1e-5
        );
        assert!(serial.iter().zip(&parallel).all(|(a, b)| a.bytes() == b.bytes()));
    }
}

/// Heads that lie side by side in wide rows have their keys and values packed.
#[test]
fn keys_with_large_strides_agree_with_the_reference() {
    let (mut b, mut rng) = (Builder::new(), Rng::with_seed(1));
    let input = Tensor::from_f64s(DType::F32, &[70, 256], (0..).map(|_| rng.f64() - 0.5));
    let x = b.input("x", input.ty());
    let operands = [0, 30, 60].map(|start| b.slice(x, 1, start, 20).unwrap());
    let (band, zeroed) = (Band { first: None, last: Some(0) }, Zeroed::Never);
    let attention = Attention { scale: 1.0, softcap: None, band, floor: -1e30, zeroed };
    let y = b.add(Op::Attention(attention), &operands).unwrap();
    b.output("y", y);
    let graph = b.finish();
    let expected = pulsenn_graph::reference::run(&graph, std::slice::from_ref(&input)).unwrap();
    for isa in Isa::available() {
        let (program, mut arena) =
            (Compiler::with_isa(isa).compile(&graph, &[]).unwrap(), Arena::default());
        program.init_arena(&mut arena);
        program.get_input_mut(&mut arena, 0).copy_from_slice(input.bytes());
        program.run(&mut arena).unwrap();
        let mut actual = Tensor::zeros(DType::F32, &[70, 20]);
        actual.bytes_mut().copy_from_slice(program.get_output(&arena, 0));
        assert!(compute_error(&actual, &expected[0].to_f64s()) < 2e-6);
    }
}
