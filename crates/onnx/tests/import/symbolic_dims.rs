//! Imports with symbolic dims: the inferred shapes, the guards, and the requests for static values.

use pulsenn_graph::{Dim, ErrorKind, Tensor, reference};
use pulsenn_onnx::Input;
use pulsenn_testing::onnx::{Case, list_operators};

#[test]
fn output_lengths_stay_symbolic() {
    let t = Dim::symbol("T");
    let rows = [
        ("y = Slice(x, [1], [9223372036854775807], [2])", &t - 1),
        ("y = Slice(x, [0], [-2], [2], [3])", t.div_floor(3)),
        ("y = MaxPool(x, kernel_shape=[3], strides=[2], auto_pad=\"SAME_UPPER\")", t.div_ceil(2)),
        ("y = Pad(x, [0, 0, -2, 0, 0, 3])", &t + 1),
        ("y = Resize(x, _, [1.0, 1.0, 300.0], mode=\"linear\")", &t * 300),
        ("y = Resize(x, _, [1.0, 1.0, 0.25])", t.div_floor(4)),
        ("y = Reshape(x, [0, 1, -1])", &t * 2),
        (
            "n = Shape(x, start=2) u = Pad(x, [0, 0, 0, 0, 0, 1]) y = Slice(u, [0], n, [2])",
            t.clone(),
        ),
    ];
    for (nodes, length) in rows {
        let graph =
            Case::new(&format!("(x: f32[1, 2, T=8]) -> y {{ {nodes} }}")).symbolic().unwrap();
        assert_eq!(graph.shape(graph.outputs()[0].value)[2], length, "{nodes}");
    }
}

#[test]
fn a_symbolic_slice_clamps_correctly_or_breaks_a_guard() {
    let bounds = [i64::MIN, -7, -3, -1, 0, 1, 3, 7, i64::MAX];
    let mut symbolic_count = 0;
    for (len, step) in (0..6i64).flat_map(|len| [1i64, 2, -1, -2].map(|step| (len, step))) {
        for (start, end) in bounds.iter().flat_map(|&start| bounds.map(|end| (start, end))) {
            let last = if step > 0 { len } else { len - 1 };
            let clamp = |index: i64, first: i64| {
                (if index < 0 { index + len } else { index }).max(first).min(last)
            };
            let first = clamp(start, 0);
            let end_index =
                if step < 0 && end == i64::MAX { -1 } else { clamp(end, step.signum().min(0)) };
            let indices =
                (0..).map(|i| first + i * step).take_while(|index| (end_index - index) * step > 0);
            let expected = [Tensor::vector(&indices.collect::<Vec<_>>())];
            let text = format!(
                "(x: i64[T={len}]) -> y {{ y = Slice(x, [{start}], [{end}], [0], [{step}]) }}"
            );
            let case = Case::new(&text);
            assert_eq!(case.run().unwrap(), expected, "{text}");
            if let Ok(actual) = case.run_bound() {
                assert_eq!(actual, expected, "{text} with a symbolic length");
                symbolic_count += 1;
            }
        }
    }
    assert!(symbolic_count > 800, "only {symbolic_count} slices were within their guards");
}

#[test]
fn a_computed_zero_in_reshape_copies_the_input_dim() {
    let rows = [
        ("f32[2, 3, T=0]", "n = Shape(x, start=2) s = Concat([-1], n, axis=0)", [0, 3]),
        ("f32[2, T=0]", "n = Shape(x, start=1) s = Concat(n, [-1], axis=0)", [2, 0]),
        ("f32[2, T=0]", "n = Shape(x, start=1) s = Concat(n, n, axis=0)", [2, 0]),
        ("f32[2, T=3]", "t = Shape(x, start=1) n = Sub(t, 3) s = Concat(n, [-1], axis=0)", [2, 3]),
    ];
    for (ty, nodes, expected) in rows {
        let case = Case::new(&format!("(x: {ty}) -> y {{ {nodes} y = Reshape(x, s) }}"));
        assert_eq!(case.run().unwrap()[0].shape(), expected, "{nodes}");
        assert!(case.run_bound().is_err(), "no guard excludes the 0 in {nodes}");
    }
}

#[test]
fn errors_request_static_sizes_or_constant_inputs() {
    let rows = [
        ("(x: f32[6], s: i64[2]) -> y { y = Reshape(x, s) }", ErrorKind::NeedsInput(1)),
        ("(a: i64[1], x: f32[2]) -> y { y = ReduceSum(x, a) }", ErrorKind::NeedsInput(0)),
        ("(x: f32[3]) -> y { r = Relu(x) y = NonZero(r) }", ErrorKind::NeedsInput(0)),
        ("(x: f32[T=4]) -> y { y = Resize(x, _, [1.3]) }", ErrorKind::NeedsSizes),
        ("(x: f32[1, T=4, 1]) -> y { y = DFT(x) }", ErrorKind::NeedsSizes),
    ];
    for (text, kind) in rows {
        assert_eq!(Case::new(text).symbolic().unwrap_err().kind, kind, "{text}");
    }
}

/// A model that applies `layer` repeatedly to the output of `first`. In `layer`, `@` is the input
/// and `#` the output.
fn build_repeated_layers(first: &str, layer: &str) -> Case {
    const DEPTH: usize = 40;
    let layers = (0..DEPTH).map(|index| {
        layer.replace('@', &format!("v{index}")).replace('#', &format!("v{}", index + 1))
    });
    let layers = layers.collect::<Vec<_>>().join(" ");
    Case::new(&format!("(x: f32[1, 1, T=99]) -> v{DEPTH} {{ v0 = {first} {layers} }}"))
}

#[test]
fn deep_models_stay_symbolic_and_oversized_expressions_need_sizes() {
    let layers = [
        "# = MaxPool(@, kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1)",
        "# = MaxPool(@, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)",
        "# = MaxPool(@, kernel_shape=[2], strides=[3], auto_pad=\"SAME_UPPER\")",
        "# = MaxPool(@, kernel_shape=[1], strides=[2], auto_pad=\"SAME_LOWER\")",
    ];
    for layer in layers {
        let case = build_repeated_layers("Identity(x)", layer);
        assert_eq!(case.run_bound().unwrap(), case.run().unwrap(), "{layer}");
    }
    let squares = build_repeated_layers("Size(x)", "s# = Add(@, 1) # = Mul(s#, s#)");
    assert_eq!(squares.symbolic().unwrap_err().kind, ErrorKind::NeedsSizes);
}

#[test]
fn shape_arithmetic_leaves_no_nodes() {
    let case = Case::new(
        "(x: f32[B=2, T=3, 4]) -> y {
            s = Shape(x) b = Gather(s, 0) t = Gather(s, 1) n = Mul(b, t) u = Unsqueeze(n, [0])
            target = Concat(u, [-1], axis=0) y = Reshape(x, target)
        }",
    );
    let graph = case.symbolic().unwrap();
    assert_eq!(list_operators(&graph), "Reshape");
    // The only guard excludes a computed 0, which would copy the input's dim.
    let guarded_dims: Vec<_> = graph.guards().iter().map(|guard| guard.dim.clone()).collect();
    assert_eq!(guarded_dims, [Dim::symbol("B") * Dim::symbol("T") - 1]);
}

#[test]
fn a_constant_input_stays_a_port_and_folds() {
    let case = Case::new("(x: f32[2], c: f32[2]) -> y { e = Neg(c) y = Add(x, e) }");
    let inputs =
        [Input::Type(case.types[0].clone()), Input::Constant(Tensor::vector(&[5f32, 7.0]))];
    let graph = case.load().unwrap().import(&inputs).unwrap();
    assert_eq!(list_operators(&graph), "Add");
    assert_eq!(reference::run(&graph, &case.inputs).unwrap(), [Tensor::vector(&[-5f32, -6.0])]);
}

#[test]
fn a_standard_gru_is_a_projection_and_one_primitive() {
    let case = Case::new(
        "(x: f32[T=3, 1, 2], w: f32[1, 6, 2], r: f32[1, 6, 2]) -> y { y = GRU(x, w, r, linear_before_reset=1) }",
    );
    let operators = list_operators(&case.symbolic().unwrap());
    let compute_operators: Vec<_> = operators
        .split(' ')
        .filter(|op| !["Reshape", "Transpose", "Expand"].contains(op))
        .collect();
    assert_eq!(compute_operators, ["MatMul", "Gru"]);
}

#[test]
fn fp16_is_rounded_only_at_the_outputs() {
    let case =
        Case::new("(x: f16[2] = [300, 400]) -> y { s = Mul(x, x) t = ReduceSum(s) y = Sqrt(t) }");
    let result = &case.run().unwrap()[0];
    assert_eq!((result.ty().to_string(), result.to_f64s()), ("float16[1]".into(), vec![500.0]));
}

#[test]
fn random_numbers_follow_their_seed_and_distribution() {
    let sample_node =
        |node: &str| Case::new(&format!("() -> y {{ y = {node} }}")).run().unwrap()[0].to_f64s();
    let sample_normal = |seed: f32| {
        sample_node(&format!("RandomNormal(shape=[10000], mean=3.0, scale=2.0, seed={seed:?})"))
    };
    assert_eq!(sample_normal(1.0), sample_normal(1.0));
    assert_ne!(sample_normal(1.0), sample_normal(2.0));
    let rows = [
        (sample_normal(1.0), 3.0, 4.0),
        (sample_node("RandomUniform(shape=[10000], low=2.0, high=8.0)"), 5.0, 3.0),
    ];
    for (values, mean, variance) in rows {
        let compute_moment =
            |power| values.iter().map(|x| (x - mean).powi(power)).sum::<f64>() / 1e4;
        assert!(compute_moment(1).abs() < 0.1 && (compute_moment(2) - variance).abs() < 0.2);
    }
}
