//! A length that is computed in floating point rounds as its element type does.

use half::f16;
use pulsenn_graph::{Bindings, Dim, Graph};
use pulsenn_testing::onnx::Case;

/// The graph of `nodes`, which compute the integer `y` from `n`, the symbolic length `T`.
fn import_symbolic(nodes: &str) -> Graph {
    let text = format!("(x: u8[T=1]) -> y {{ n = Shape(x) {nodes} }}");
    Case::new(&text).symbolic().unwrap()
}

/// The value of `y`, or `None` if `length` violates a guard.
fn evaluate_length(graph: &Graph, length: i64) -> Option<i64> {
    let bound = graph.bind(&Bindings::from([("T".into(), length.into())])).ok()?;
    Some(bound.as_constant(bound.outputs()[0].value).unwrap().to_i64s()[0])
}

#[test]
fn resampled_length_rounds_as_f32_at_every_length() {
    let graph = import_symbolic(
        "m = Mul(n, 160) f = Cast(m, to=1) q = Div(f, 441.0) c = Ceil(q) y = Cast(c, to=7)",
    );
    assert_eq!(evaluate_length(&graph, 180_697), Some(65_559));
    let mut rng = fastrand::Rng::with_seed(1);
    for length in (0..32).flat_map(|bits| [0; 20].map(|_| rng.i64(0..=1 << bits))) {
        let expected = ((160 * length) as f32 / 441.0).ceil() as i64;
        assert_eq!(evaluate_length(&graph, length), Some(expected), "T = {length}");
    }
}

#[test]
fn guard_fails_exactly_where_rounding_changes_the_length() {
    type Length = fn(i64) -> i64;
    let cases: [(&str, Length, Length); 5] = [
        (
            "f = Cast(n, to=1) q = Div(f, 160.0) c = Ceil(q) y = Cast(c, to=7)",
            |n| (n as f32 / 160.0).ceil() as i64,
            |n| (n + 159) / 160,
        ),
        ("f = Cast(n, to=1) y = Cast(f, to=7)", |n| n as f32 as i64, |n| n),
        (
            "f = Cast(n, to=1) p = Mul(f, 1.5) y = Cast(p, to=7)",
            |n| (n as f32 * 1.5) as i64,
            |n| n * 3 / 2,
        ),
        (
            "f = Cast(n, to=11) d = Cast(49, to=11) q = Div(f, d) p = Mul(q, d) y = Cast(p, to=7)",
            |n| (n as f64 / 49.0 * 49.0) as i64,
            |n| n,
        ),
        (
            "f = Cast(n, to=10) y = Cast(f, to=7)",
            |n| f16::from_f64(n as f64).to_f64() as i64,
            |n| n,
        ),
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for (nodes, rounded, exact) in cases {
        let (graph, mut mismatch_count) = (import_symbolic(nodes), 0);
        for length in (0..32).flat_map(|bits| [0; 20].map(|_| rng.i64(0..=1 << bits))) {
            let expected = Some(rounded(length)).filter(|&rounded| rounded == exact(length));
            assert_eq!(evaluate_length(&graph, length), expected, "{nodes} at T = {length}");
            mismatch_count += usize::from(expected.is_none());
        }
        assert!(mismatch_count > 0, "{nodes}");
    }
}

#[test]
fn padding_to_a_multiple_stays_an_exact_formula() {
    let case = Case::new(
        "(x: f32[T=7]) -> y {
            n = Shape(x) f = Cast(n, to=1) q = Div(f, 5.0) c = Ceil(q) p = Mul(c, 5.0)
            padded_length = Cast(p, to=7) extra = Sub(padded_length, n)
            pads = Concat([0], extra, axis=0) padded = Pad(x, pads) y = Reshape(padded, [-1, 5])
        }",
    );
    let graph = case.symbolic().unwrap();
    assert_eq!(graph.shape(graph.outputs()[0].value), [Dim::symbol("T").div_ceil(5), 5.into()]);
    assert_eq!(case.run_bound().unwrap(), case.run().unwrap());
}
