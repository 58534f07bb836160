//! Attention with long windows, position biases, fully masked rows and large scores: a stream is
//! exact or fails, and its state grows with the frames that it has received.

use std::sync::Arc;

use fastrand::Rng;
use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{Builder, DType, Dim, Graph, Op, Origin, Result, Tensor, Type};
use pulsenn_stream::{Limits, Plan, Runner};
use pulsenn_testing::random_stream::{
    TIME_AXIS, TestResult, compare_tensors, run_stream, run_whole,
};

use crate::reference_backend::{ReferenceBackend, ReferenceProgram};

const FRAME_BYTES: usize = 2 * size_of::<f32>();

#[derive(Clone, Copy, Debug, PartialEq)]
enum MaskForm {
    /// No mask, and ALiBi in both directions.
    Absent,
    Select,
    Add,
    /// Selects the mask value before the softmax, and zero after it.
    SelectAndZero,
}

/// Causal self-attention over `x`, `[1, 2, T]`, which is its own keys and values. A padding mask,
/// `[1, 1, T]`, is the second input.
#[derive(Clone, Copy, Debug)]
struct AttentionModel {
    form: MaskForm,
    mask_value: f64,
    window: Option<usize>,
    alibi_slope: f64,
}

const CAUSAL: AttentionModel =
    AttentionModel { form: MaskForm::Select, mask_value: -1e9, window: None, alibi_slope: 0.0 };

impl AttentionModel {
    fn build_graph(self) -> Result<Graph> {
        let (mut builder, len) = (Builder::new(), Dim::symbol("T"));
        let x = builder.input("x", Type::new(DType::F32, [1.into(), 2.into(), len.clone()]));
        let padding_mask =
            builder.input("mask", Type::new(DType::Bool, [1.into(), 1.into(), len.clone()]));
        let key_positions = builder.add(Op::Range { len }, &[])?;
        let query_positions = builder.unsqueeze(key_positions, 1)?;
        let ages = builder.binary(Binary::Sub, query_positions, key_positions)?;
        let is_past = builder.binary(Binary::LessOrEqual, key_positions, query_positions)?;
        let mut is_visible = builder.binary(Binary::And, is_past, padding_mask)?;
        if let Some(window) = self.window {
            let is_recent = builder.binary_scalar(Binary::Less, ages, window as f64)?;
            is_visible = builder.binary(Binary::And, is_visible, is_recent)?;
        }
        let queries = builder.transpose(x, &[0, 2, 1])?;
        let mut scores = builder.matmul(queries, x)?;
        if self.alibi_slope != 0.0 {
            let distances =
                if self.form == MaskForm::Absent { builder.unary(Unary::Abs, ages)? } else { ages };
            let distances = builder.cast(distances, DType::F32)?;
            let bias = builder.binary_scalar(Binary::Mul, distances, -self.alibi_slope)?;
            scores = builder.binary(Binary::Add, scores, bias)?;
        }
        let [zero, mask_value] =
            [0.0, self.mask_value].map(|number| builder.scalar(DType::F32, number));
        scores = match self.form {
            MaskForm::Absent => scores,
            MaskForm::Select | MaskForm::SelectAndZero => {
                builder.select(is_visible, scores, mask_value)?
            }
            MaskForm::Add => {
                let mask = builder.select(is_visible, zero, mask_value)?;
                builder.binary(Binary::Add, scores, mask)?
            }
        };
        builder.set_origin(Origin { name: "weights".into(), op: "Softmax".into() });
        let mut weights = builder.add(Op::Softmax { axis: 2, log: false }, &[scores])?;
        if self.form == MaskForm::SelectAndZero {
            weights = builder.select(is_visible, weights, zero)?;
        }
        let weights = builder.transpose(weights, &[0, 2, 1])?;
        let y = builder.matmul(x, weights)?;
        builder.output("y", y);
        Ok(builder.finish())
    }

    fn create_stream(self) -> TestResult<Runner<ReferenceProgram>> {
        let plan = Plan::new(&self.build_graph()?, &[Some(TIME_AXIS); 2])?;
        let mut stream = Runner::new(Arc::new(plan), Limits::default());
        stream.prepare(&ReferenceBackend)?;
        Ok(stream)
    }

    /// Streams `inputs`, asserts that the result equals the whole run, and returns the state size.
    /// An error is the stream's own.
    fn verify_stream(self, inputs: &[Tensor], seed: u64) -> TestResult<usize> {
        let (graph, mut stream) = (self.build_graph()?, self.create_stream()?);
        let actual =
            run_stream(&ReferenceBackend, &graph, &mut stream, inputs, &mut Rng::with_seed(seed))?;
        if let Err(error) =
            compare_tensors(&actual[0], &run_whole(&graph, inputs).unwrap()[0], 1e-5)
        {
            panic!("{self:?}: {error}");
        }
        Ok(stream.state_bytes())
    }
}

/// Returns a signal in `-amplitude..amplitude`, and its padding mask.
fn generate_inputs(frame_count: usize, amplitude: f32, is_valid: fn(usize) -> bool) -> [Tensor; 2] {
    let mut rng = Rng::with_seed(0);
    let samples = std::iter::repeat_with(|| amplitude * (rng.f32() * 2.0 - 1.0));
    let mask = (0..frame_count).map(|frame| i64::from(is_valid(frame)));
    [
        Tensor::from_elements(&[1, 2, frame_count], samples),
        Tensor::from_i64s(DType::Bool, &[1, 1, frame_count], mask),
    ]
}

#[track_caller]
fn assert_error_contains<T>(result: TestResult<T>, expected: &str) {
    let message = result.err().expect("the stream must fail").to_string();
    assert!(message.contains(expected) && message.contains("\"weights\""), "{message}");
}

#[test]
fn an_input_that_is_a_kv_cache_may_precede_other_inputs() {
    for seed in 0..8 {
        CAUSAL.verify_stream(&generate_inputs(50, 1.0, |_| true), seed).unwrap();
    }
}

#[test]
fn alibi_is_a_bias_and_not_a_window() {
    for alibi_slope in [0.5, 1.0 / 256.0] {
        let model = AttentionModel { alibi_slope, ..CAUSAL };
        let state_bytes = model.verify_stream(&generate_inputs(100, 1.0, |_| true), 0).unwrap();
        assert!(state_bytes <= 2 * 128 * FRAME_BYTES, "{state_bytes}");
        assert_error_contains(
            AttentionModel { form: MaskForm::Absent, ..model }.create_stream(),
            "far ahead",
        );
    }
}

#[test]
fn a_long_window_grows_with_the_stream_and_stops_at_its_size() {
    let inputs = generate_inputs(1100, 1.0, |frame| frame % 5 != 3);
    let measure_state = |window: usize| {
        let model = AttentionModel { window: Some(window), ..CAUSAL };
        // Each stored frame has the signal, which is both keys and values, and one mask byte.
        let states = [
            model.create_stream().unwrap().state_bytes(),
            model.verify_stream(&inputs, 3).unwrap(),
        ];
        states.map(|bytes| bytes / (FRAME_BYTES + 1))
    };
    assert_eq!(measure_state(600), [256, 599]);
    assert_eq!(measure_state(10_000_000), [256, 2048]);
}

#[test]
fn a_fully_masked_row_fails_if_its_result_depends_on_future_frames() {
    let left_padded = generate_inputs(20, 1.0, |frame| frame >= 3);
    let right_padded = generate_inputs(20, 1.0, |frame| frame < 12);
    for (seed, mask_value) in (0..).zip([-1e4, -1e9, f32::MIN.into(), f64::NEG_INFINITY]) {
        for form in [MaskForm::Select, MaskForm::Add, MaskForm::SelectAndZero] {
            let causal = AttentionModel { form, mask_value, ..CAUSAL };
            let windowed = AttentionModel { window: Some(4), ..causal };
            causal.verify_stream(&right_padded, seed).unwrap();
            for result in [
                causal.verify_stream(&left_padded, seed),
                windowed.verify_stream(&right_padded, seed),
            ] {
                if mask_value.is_finite() && form != MaskForm::SelectAndZero {
                    assert_error_contains(result, "all keys of a query are masked");
                } else {
                    result.unwrap();
                }
            }
        }
    }
}

#[test]
fn nan_propagates_through_a_fully_masked_row() {
    let inputs = generate_inputs(5, f32::NAN, |_| false);
    let mut stream = AttentionModel { mask_value: -1e9, ..CAUSAL }.create_stream().unwrap();
    stream.push(&ReferenceBackend, &inputs.each_ref().map(Tensor::view)).unwrap();
    let values = stream.output(0).unwrap().to_tensor().to_f64s();
    assert!(!values.is_empty() && values.iter().all(|value| value.is_nan()));
}

#[test]
fn scores_that_reach_the_mask_value_fail() {
    let inputs = generate_inputs(20, 200.0, |_| true);
    for form in [MaskForm::Select, MaskForm::Add] {
        let model = AttentionModel { form, mask_value: -1e4, ..CAUSAL };
        assert_error_contains(model.verify_stream(&inputs, 0), "score exceeds 4500");
        model.verify_stream(&generate_inputs(20, 30.0, |_| true), 0).unwrap();
        AttentionModel { mask_value: -1e9, ..model }.verify_stream(&inputs, 0).unwrap();
    }
}

#[test]
fn a_bias_that_would_cancel_an_added_mask_limits_the_length() {
    let model =
        AttentionModel { form: MaskForm::Add, mask_value: -1e4, alibi_slope: 100.0, window: None };
    model.verify_stream(&generate_inputs(50, 1.0, |_| true), 0).unwrap();
    assert_error_contains(
        model.verify_stream(&generate_inputs(120, 1.0, |_| true), 0),
        "limits the stream to",
    );
}
