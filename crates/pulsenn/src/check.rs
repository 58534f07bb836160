//! Compares two evaluations of a model, and finds the first node at which they differ.

use pulsenn_graph::{Builder, ErrorKind, Graph, Origin, Value, reference};

use crate::specialize::{InputDims, import_for_tensors};
use crate::{Error, Model, Port, Ready, Result, Stream, StreamBuilder, Tensor, TensorView, frames};

/// The sizes of successive pushes, in steps and single frames. They reach the plans for one step
/// and for many, from aligned and unaligned positions.
const PUSH_SIZES: [(usize, usize); 7] = [(1, 0), (0, 1), (0, 0), (3, 0), (1, 0), (17, 1), (2, 3)];
/// Calls of a stateful model. Each starts from the state that the last one left.
const CALL_COUNT: usize = 8;

/// The differences between two evaluations of a model.
#[derive(Clone, Debug)]
pub struct Comparison {
    /// Whether every error is within the tolerance.
    pub passed: bool,
    /// For each output, the norm of the difference over the norm of the expected result. It is
    /// infinite if their shapes differ, or if only one has a NaN or an infinity somewhere.
    pub errors: Vec<(String, f64)>,
    /// A node of the file whose result differs while those that it reads agree.
    pub first_node: Option<String>,
}

/// The actual and the expected value of each output.
type OutputPairs = Vec<(Tensor, Tensor)>;

/// Compares [`Model::run`] with the reference evaluation of the graph before it is simplified.
pub fn against_reference(
    model: &Model,
    inputs: &[TensorView<'_>],
    tolerance: f64,
) -> Result<Comparison> {
    let tensors: Vec<_> = inputs.iter().map(TensorView::to_tensor).collect();
    compare(model, inputs, tolerance, |model| {
        let expected = reference::run(&import_unsimplified(model, inputs)?, &tensors)?;
        Ok(model.run(inputs)?.into_iter().zip(expected).collect())
    })
}

/// Compares the stream that `describe` gives with [`Model::run`] on all of the model's `inputs`.
///
/// Pushes have `chunk` frames of the first streamed input, or else uneven sizes. A stateful model
/// is called several times on the same frame, starting from the state in `inputs`.
pub fn streamed(
    model: &Model,
    describe: impl Fn(&Model) -> StreamBuilder,
    inputs: &[TensorView<'_>],
    chunk: Option<usize>,
    tolerance: f64,
) -> Result<Comparison> {
    if chunk == Some(0) {
        return Err(Error::Input("a chunk must have at least 1 frame".into()));
    }
    compare(model, inputs, tolerance, |model| {
        let set_initial = |builder: StreamBuilder, index: usize| {
            builder.initial(&model.inputs()[index].name, inputs[index].to_tensor())
        };
        let state_inputs = describe(model).build()?.find_state_inputs();
        let stream = state_inputs.into_iter().fold(describe(model), set_initial).build()?;
        match stream.input_axes().iter().any(Option::is_some) {
            true => run_derived_stream(model, stream, inputs, chunk),
            false => run_stateful_stream(model, stream, inputs),
        }
    })
}

/// The inputs that a push takes, out of all of the model's.
fn select_pushed_inputs<'a, T>(
    model: &Model,
    stream: &Stream,
    inputs: &'a [T],
) -> Result<Vec<&'a T>> {
    let input = |port: &Port| Ok(&inputs[Port::find(model.inputs(), &port.name)?]);
    stream.inputs().iter().map(input).collect()
}

fn run_derived_stream(
    model: &Model,
    mut stream: Stream,
    inputs: &[TensorView<'_>],
    chunk: Option<usize>,
) -> Result<OutputPairs> {
    let expected = model.run(inputs)?;
    let axes = stream.input_axes().iter().map(|axis| axis.unwrap_or(0));
    let signals = select_pushed_inputs(model, &stream, inputs)?
        .into_iter()
        .zip(axes)
        .zip(stream.hop().to_vec());
    let signals: Vec<_> = signals.map(|((&input, axis), hop)| (input, axis, hop.max(1))).collect();
    let mut parts = vec![Vec::new(); expected.len()];
    let mut append_outputs = |ready: Ready<'_>| {
        for (index, parts) in parts.iter_mut().enumerate() {
            parts.extend(ready.get(index).map(|part| part.to_tensor()));
        }
    };
    let (step, mut start) = (signals[0].2, 0usize);
    for (hop_count, frame_count) in PUSH_SIZES.into_iter().cycle() {
        let end = start.saturating_add(chunk.unwrap_or(hop_count * step + frame_count));
        let scale_frame = |frame: usize, hop: usize| frame.saturating_mul(hop) / step;
        let cut = |&(input, axis, hop)| {
            frames::cut(input, axis, scale_frame(start, hop)..scale_frame(end, hop))
        };
        let chunks = signals.iter().map(cut).collect::<Result<Vec<_>>>()?;
        append_outputs(stream.push(&chunks.iter().map(Tensor::view).collect::<Vec<_>>())?);
        if signals.iter().all(|&(input, axis, hop)| scale_frame(end, hop) >= input.shape()[axis]) {
            break;
        }
        start = end;
    }
    append_outputs(stream.finish()?);
    let joined = |(parts, output): (&Vec<Tensor>, &crate::StreamOutput)| match &parts[..] {
        [only] => Ok(only.clone()),
        _ => frames::join(
            &parts.iter().map(Tensor::view).collect::<Vec<_>>(),
            output.axis.unwrap_or(0),
        ),
    };
    let joined = parts.iter().zip(stream.outputs()).map(joined).collect::<Result<Vec<_>>>()?;
    Ok(joined.into_iter().zip(expected).collect())
}

fn run_stateful_stream(
    model: &Model,
    mut stream: Stream,
    inputs: &[TensorView<'_>],
) -> Result<OutputPairs> {
    let chunks: Vec<_> =
        select_pushed_inputs(model, &stream, inputs)?.into_iter().copied().collect();
    let mut inputs: Vec<_> = inputs.iter().map(TensorView::to_tensor).collect();
    let mut results = vec![(Vec::new(), Vec::new()); model.outputs().len()];
    for _ in 0..CALL_COUNT {
        let expected = model.run(&inputs.iter().map(Tensor::view).collect::<Vec<_>>())?;
        for (name, part) in stream.push(&chunks)?.iter() {
            let index = Port::find(model.outputs(), name)?;
            results[index].0.extend(part.to_tensor().to_f64s());
            results[index].1.extend(expected[index].to_f64s());
        }
        for &(input, output) in stream.state_ports() {
            inputs[input] = expected[output].clone();
        }
    }
    Ok(results
        .iter()
        .map(|(actual, expected)| (Tensor::vector(actual), Tensor::vector(expected)))
        .collect())
}

fn import_unsimplified(model: &Model, inputs: &[TensorView<'_>]) -> Result<Graph> {
    Ok(import_for_tensors(inputs, |inputs| model.0.import(inputs))?.graph)
}

fn compare(
    model: &Model,
    inputs: &[TensorView<'_>],
    tolerance: f64,
    run_both: impl Fn(&Model) -> Result<OutputPairs>,
) -> Result<Comparison> {
    InputDims::bind(&model.0, inputs)?;
    let pairs = run_both(&model.to_deterministic()?)?;
    let errors: Vec<_> =
        pairs.iter().map(|(actual, expected)| compute_relative_error(actual, expected)).collect();
    let mismatch = errors.iter().position(|&error| error > tolerance);
    let mut first_node = None;
    if let Some(output) = mismatch {
        let graph = import_unsimplified(model, inputs)?;
        // A node whose result is not available from both evaluations is skipped.
        let differs = |origin: &Origin| {
            let dtype = graph.ty(get_node_result(&graph, origin)?).dtype;
            let (actual, expected) =
                run_both(&model.with_probe(origin, dtype).ok()?).ok()?.pop()?;
            let has_same_rank = actual.shape().len() == expected.shape().len();
            has_same_rank.then(|| compute_relative_error(&actual, &expected) > tolerance)
        };
        first_node = bisect(&graph, graph.outputs()[output].value, differs).map(Origin::to_string);
    }
    // A state of a stateful model stays inside the stream, and shows only in later outputs.
    let named_errors = model.outputs().iter().zip(errors).zip(&pairs);
    let reported =
        named_errors.filter(|((_, error), (_, expected))| *error != 0.0 || !expected.is_empty());
    let errors = reported.map(|((port, error), _)| (port.name.clone(), error)).collect();
    Ok(Comparison { passed: mismatch.is_none(), errors, first_node })
}

pub(crate) fn compute_relative_error(actual: &Tensor, expected: &Tensor) -> f64 {
    if actual.shape() != expected.shape() || actual.dtype() != expected.dtype() {
        return f64::INFINITY;
    }
    let (mut difference, mut size) = (0.0, 0.0);
    for (a, b) in actual.to_f64s().into_iter().zip(expected.to_f64s()) {
        if a.is_finite() && b.is_finite() {
            difference += (a - b) * (a - b);
            size += b * b;
        } else if a != b && !(a.is_nan() && b.is_nan()) {
            return f64::INFINITY;
        }
    }
    if difference == 0.0 { 0.0 } else { (difference / size).sqrt() }
}

/// Bisects the ancestors of `mismatch`, until one is left.
fn bisect(
    graph: &Graph,
    mismatch: Value,
    differs: impl Fn(&Origin) -> Option<bool>,
) -> Option<&Origin> {
    let mut faulty_origin = &graph.producer(mismatch)?.origin;
    let mut suspects = graph.mark_ancestors([mismatch]);
    loop {
        let candidates = graph.nodes().iter().filter(|node| node.origin != *faulty_origin);
        let candidates: Vec<_> =
            candidates.filter(|node| node.outputs.iter().any(|v| suspects[v.index()])).collect();
        let Some(middle) = candidates.get(candidates.len() / 2) else { return Some(faulty_origin) };
        let sources = graph.mark_ancestors(get_node_result(graph, &middle.origin));
        let is_different = differs(&middle.origin);
        if let Some(differs) = is_different {
            suspects
                .iter_mut()
                .zip(sources)
                .for_each(|(suspect, source)| *suspect &= source == differs);
        }
        let parts = graph.nodes().iter().filter(|node| node.origin == middle.origin);
        parts.flat_map(|node| &node.outputs).for_each(|value| suspects[value.index()] = false);
        if is_different == Some(true) {
            faulty_origin = &middle.origin;
        }
    }
}

/// The first result of the last primitive that a node of the file became.
fn get_node_result(graph: &Graph, origin: &Origin) -> Option<Value> {
    graph.nodes().iter().rfind(|node| node.origin == *origin)?.outputs.first().copied()
}

/// The graph with one more output: the result of a node of the file.
pub(crate) fn add_probe(
    graph: &Graph,
    origin: &Origin,
    name: &str,
) -> pulsenn_graph::Result<Graph> {
    let probed = get_node_result(graph, origin);
    let mut builder = Builder::new();
    let input =
        |port: &pulsenn_graph::Port| builder.input(&port.name, graph.ty(port.value).clone());
    let inputs: Vec<_> = graph.inputs().iter().map(input).collect();
    let mut probe = None;
    let outputs =
        builder.inline_with(graph, &inputs, &Default::default(), |builder, node, new| {
            if node.outputs.first() != probed.as_ref() {
                return Ok(None);
            }
            let operands: Vec<_> = node.inputs.iter().map(|value| new[value.index()]).collect();
            let results = builder.add_many(node.op.clone(), &operands)?;
            probe = results.first().copied();
            Ok(Some(results))
        })?;
    graph.outputs().iter().zip(outputs).for_each(|(port, value)| builder.output(&port.name, value));
    let make_folded_error =
        || pulsenn_graph::Error::new(ErrorKind::Invalid, "the node has no result of its own");
    builder.output(name, probe.ok_or_else(make_folded_error)?);
    Ok(builder.finish())
}

#[cfg(test)]
mod tests {
    use pulsenn_graph::op::{Binary, Unary};
    use pulsenn_graph::{DType, Op, Type};

    use super::*;

    /// Two chains, `a0` to `a4` and `b0` to `b4`, that meet in `sum`.
    fn build_two_chains() -> Graph {
        let mut builder = Builder::new();
        let mut ends = ["a", "b"].map(|name| builder.input(name, Type::new(DType::F32, [2usize])));
        for depth in 0..5 {
            for (chain, end) in ["a", "b"].iter().zip(&mut ends) {
                builder.set_origin(Origin {
                    name: format!("{chain}{depth}").into(),
                    op: "Tanh".into(),
                });
                *end = builder.add(Op::Unary(Unary::Tanh), &[*end]).unwrap();
            }
        }
        builder.set_origin(Origin { name: "sum".into(), op: "Add".into() });
        let sum = builder.add(Op::Binary(Binary::Add), &ends).unwrap();
        builder.output("y", sum);
        builder.finish()
    }

    #[test]
    fn bisection_finds_any_faulty_node() {
        let graph = build_two_chains();
        for faulty in graph.nodes() {
            let differs = |origin: &Origin| {
                let unknown = &*origin.name == "b3" && *origin != faulty.origin;
                (!unknown).then(|| {
                    graph.mark_ancestors(get_node_result(&graph, origin))[faulty.outputs[0].index()]
                })
            };
            assert_eq!(bisect(&graph, graph.outputs()[0].value, differs), Some(&faulty.origin));
        }
    }

    #[test]
    fn probe_outputs_the_node_result() {
        let graph = build_two_chains();
        let probed = add_probe(&graph, &graph.nodes()[1].origin, "probe").unwrap();
        let inputs = [Tensor::vector(&[1.0f32, 2.0]), Tensor::vector(&[0.0f32, 100.0])];
        assert_eq!(reference::run(&probed, &inputs).unwrap()[1], Tensor::vector(&[0.0f32, 1.0]));
    }

    #[test]
    fn only_matching_nans_are_equal() {
        let error = |a: [f32; 2], b: [f32; 2]| {
            compute_relative_error(&Tensor::vector(&a), &Tensor::vector(&b))
        };
        assert_eq!(error([f32::NAN, 5.0], [f32::NAN, 4.0]), 0.25);
        assert_eq!(error([f32::NAN, 4.0], [3.0, 4.0]), f64::INFINITY);
        assert_eq!(error([1.0, 0.0], [0.0, 0.0]), f64::INFINITY);
        assert_eq!(error([0.0, 0.0], [0.0, 0.0]), 0.0);
    }
}
