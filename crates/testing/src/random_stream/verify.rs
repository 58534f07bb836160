//! Compares streams with the reference's whole run, for random lengths and chunk sizes.
//!
//! `PULSENN_STREAM_CASES` sets the number of cases, and `PULSENN_STREAM_SEED` the first seed.

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use pulsenn_graph::{Bindings, Graph, Op, Tensor, reference};
use pulsenn_stream::{Backend, Limits, Runner};

use super::{StreamCase, TIME_AXIS, TestResult};

/// The longest random signal.
const MAX_FRAME_COUNT: usize = 80;

pub fn read_env_number(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

pub(super) fn select_seeds(default_count: u64) -> Range<u64> {
    let first_seed = read_env_number("PULSENN_STREAM_SEED").unwrap_or(0);
    first_seed..first_seed + read_env_number("PULSENN_STREAM_CASES").unwrap_or(default_count)
}

/// Copies the part of `frames` that `tensor` has.
pub fn slice_frames(tensor: &Tensor, frames: Range<usize>) -> Tensor {
    let end = frames.end.min(tensor.shape()[TIME_AXIS]);
    let start = frames.start.min(end);
    let op = Op::Slice { axis: TIME_AXIS, start: start.into(), len: (end - start).into(), step: 1 };
    reference::apply(&op, &[tensor]).unwrap().remove(0)
}

/// Evaluates `graph` with the reference. An input without a time axis is filled with zeros.
pub fn run_whole(graph: &Graph, streamed_inputs: &[Tensor]) -> pulsenn_stream::Result<Vec<Tensor>> {
    let (mut streamed_inputs, mut inputs, mut lengths) =
        (streamed_inputs.iter(), Vec::new(), Bindings::new());
    for port in graph.inputs() {
        let ty = graph.ty(port.value);
        inputs.push(match ty.static_shape() {
            Some(shape) => Tensor::zeros(ty.dtype, &shape),
            None => {
                let input = streamed_inputs.next().unwrap();
                let symbol = ty.shape[TIME_AXIS].as_symbol().unwrap();
                lengths.insert(symbol.clone(), input.shape()[TIME_AXIS].into());
                input.clone()
            }
        });
    }
    Ok(reference::run(&graph.bind(&lengths)?, &inputs)?)
}

/// Pushes each of `inputs` in chunks of its own random sizes, finishes `stream`, and returns its
/// concatenated outputs. Between pushes, `stream` is sometimes replaced by a clone.
pub fn run_stream<B: Backend>(
    backend: &B,
    graph: &Graph,
    stream: &mut Runner<B::Program>,
    inputs: &[Tensor],
    rng: &mut Rng,
) -> TestResult<Vec<Tensor>> {
    let mut output_chunks = vec![Vec::new(); graph.outputs().len()];
    let mut collect_outputs = |stream: &Runner<B::Program>| {
        for (index, chunks) in output_chunks.iter_mut().enumerate() {
            chunks.extend(stream.output(index).map(|chunk| chunk.to_tensor()));
        }
    };
    let (hops, mut offsets) = (stream.plan().hop(), vec![0; inputs.len()]);
    let (chunking, hop_count) = (rng.usize(0..4), rng.usize(1..4));
    while inputs.iter().zip(&offsets).any(|(input, &offset)| offset < input.shape()[TIME_AXIS]) {
        let mut chunks = Vec::new();
        for ((input, offset), hop) in inputs.iter().zip(&mut offsets).zip(&hops) {
            let chunk_size = [1, hop_count * hop, rng.usize(0..4), rng.usize(0..30)][chunking];
            chunks.push(slice_frames(input, *offset..*offset + chunk_size));
            *offset += chunk_size;
        }
        stream.push(backend, &chunks.iter().map(Tensor::view).collect::<Vec<_>>())?;
        collect_outputs(stream);
        if rng.u8(0..8) == 0 {
            *stream = stream.clone();
        }
    }
    stream.finish(backend, |inputs| run_whole(graph, inputs))?;
    collect_outputs(stream);
    let outputs =
        output_chunks.iter().zip(stream.plan().timings()).map(|(chunks, timing)| match timing {
            Some(timing) => {
                let chunks: Vec<_> = chunks.iter().collect();
                Ok(reference::apply(&Op::Concat { axis: timing.axis }, &chunks)?.remove(0))
            }
            None if chunks.len() == 1 => Ok(chunks[0].clone()),
            None => Err("an output without a time axis must be returned exactly once".into()),
        });
    outputs.collect()
}

/// Requires equal integers, and floats within `tolerance` times the largest magnitude in `expected`.
/// That magnitude counts as at least 0.01, since a smaller result comes from cancellation and has
/// the rounding error of its operands.
pub fn compare_tensors(actual: &Tensor, expected: &Tensor, tolerance: f64) -> TestResult {
    let (actual_values, expected_values) = (actual.to_f64s(), expected.to_f64s());
    let finite_values = expected_values.iter().filter(|value| value.is_finite());
    let abs_max = finite_values.fold(0.01f64, |abs_max, value| abs_max.max(value.abs()));
    let max_error = if expected.dtype().is_float() { tolerance * abs_max } else { 0.0 };
    let is_close =
        |(a, b): (&f64, &f64)| (a - b).abs() <= max_error || a == b || (a.is_nan() && b.is_nan());
    if actual.ty() == expected.ty() && actual_values.iter().zip(&expected_values).all(is_close) {
        return Ok(());
    }
    let (actual_type, expected_type) = (actual.ty(), expected.ty());
    Err(format!(
        "actual {actual_type} {actual_values:?}\nexpected {expected_type} {expected_values:?}"
    )
    .into())
}

/// Runs two signals through one stream, and returns how many of them had a result to compare.
fn verify_case<B: Backend>(
    backend: &B,
    case: &StreamCase,
    rng: &mut Rng,
    tolerance: f64,
) -> TestResult<usize> {
    // Without a KV cache, a small capacity makes long windows grow several times.
    let capacity = match case.has_kv_cache {
        true => (rng.u8(0..8) == 0).then_some(MAX_FRAME_COUNT * case.first_input_rate()),
        false => rng.bool().then(|| rng.usize(1..8)),
    };
    let max_chunk = (rng.u8(0..4) == 0).then(|| rng.usize(1..12));
    let mut stream = Runner::new(Arc::new(case.create_plan()?), Limits { max_chunk, capacity });
    stream.prepare(backend)?;
    let mut compared_count = 0;
    for max_frame_count in [rng.choice([20, 20, 40, MAX_FRAME_COUNT]).unwrap(), 12] {
        let frame_count = rng.usize(1..=max_frame_count);
        let inputs = case.generate_inputs(frame_count, rng);
        match (
            run_stream(backend, &case.graph, &mut stream, &inputs, rng),
            run_whole(&case.graph, &inputs),
        ) {
            (Ok(actual), Ok(expected)) => {
                for (actual, expected) in actual.iter().zip(&expected) {
                    compare_tensors(actual, expected, tolerance)?;
                }
                compared_count += 1;
            }
            (Err(_), Err(_)) => {}
            (Ok(_), Err(error)) => {
                return Err(
                    format!("{frame_count} frames: only the whole run fails: {error}").into()
                );
            }
            (Err(error), Ok(_)) => return Err(format!("{frame_count} frames: {error}").into()),
        }
        stream.reset();
    }
    Ok(compared_count)
}

/// Asserts that the streams of `default_count` random graphs on `backend` equal the whole runs.
pub fn verify_random_streams<B: Backend>(backend: &B, default_count: u64, tolerance: f64) {
    let seeds = select_seeds(default_count);
    let (case_count, mut compared_count, mut failures) = (seeds.clone().count(), 0, Vec::new());
    for seed in seeds {
        let mut rng = Rng::with_seed(seed);
        let case =
            StreamCase::generate(rng.fork()).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        match verify_case(backend, &case, &mut rng, tolerance) {
            Ok(count) => compared_count += count,
            Err(error) => {
                failures.push((case.graph.nodes().len(), seed, format!("{error}\n{}", case.graph)))
            }
        }
    }
    failures.sort();
    for (_, seed, report) in failures.iter().take(20) {
        println!("seed {seed}: {:.160}", report.lines().next().unwrap_or_default());
    }
    if let Some((_, seed, report)) = failures.first() {
        panic!(
            "{} of {case_count} cases failed. The smallest is seed {seed}: {report}",
            failures.len()
        );
    }
    println!("{case_count} graphs, {compared_count} signals compared");
    assert!(compared_count >= case_count || case_count < 100, "too few signals had a result");
}
