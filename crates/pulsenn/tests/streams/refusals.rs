//! What cannot stream is refused by name, with the reason.

use pulsenn::Error;
use pulsenn_testing::ModelBuilder;

use crate::assert_error_contains;

/// Nodes over `x`, `[1, T, 2]`, in which `bad` is the first that cannot stream, and why.
const CASES: &[(&[&str], &str)] = &[
    (&["bad = Softmax x axis=1"], "depends on all frames"),
    (&["bad = LayerNormalization x pair axis=1"], "depends on all frames"),
    (&["bad = CumSum x one reverse=1"], "backward in time"),
    (&["mean = ReduceMean x one", "bad = Sub x mean"], "only the end of the stream"),
    (&["mean = ReduceMean x one", "a = Neg mean", "bad = Sub x a"], "starts at node \"mean\""),
    (&["twice = Concat x x axis=1", "bad = CumSum twice one"], "starts at node \"twice\""),
    (
        &["n = Shape x start=1 end=2", "f = Cast n to=1", "bad = Div x f"],
        "only the end of the stream",
    ),
    (&["bad = Pad x pads mode=wrap"], "wraps"),
    (&["bad = Concat x pair3 x axis=1"], "where the stream ends"),
    (&["bad = Reshape x rows"], "where it puts a frame"),
    (&["t = Transpose x perm=0,2,1", "bad = Reshape t flat"], "outer factor"),
    (&["bad = Reshape x frozen"], "fixed when the model was exported"),
    (&["t = Transpose x perm=0,2,1", "bad = MatMul x t"], "pairs every frame"),
    (
        &["t = Transpose x perm=0,2,1", "s = MatMul x t", "bad = Softmax s", "z = MatMul bad x"],
        "far ahead",
    ),
    (
        &["t = Transpose x perm=0,2,1", "s = MatMul x t", "u = Trilu s", "bad = MatMul u x"],
        "far ahead",
    ),
    // A mask after the softmax leaves the future in its denominator.
    (
        &[
            "t = Transpose x perm=0,2,1",
            "s = MatMul x t",
            "bad = Softmax s",
            "m = Trilu bad upper=0",
            "z = MatMul m x",
        ],
        "far ahead",
    ),
    (&["i = ArgMax x axis=2", "bad = GatherElements x i axis=1"], "no window bounds"),
];

#[test]
fn each_refusal_names_the_node_and_the_reason() {
    for (nodes, reason) in CASES {
        let mut builder =
            ModelBuilder::default().input("x", "1 T 2").arange_initializer("pair", &[2]);
        builder = builder
            .arange_initializer("pair3", &[1, 1, 2])
            .int64_initializer("one", &[1])
            .int64_initializer("pads", &[0, 1, 0, 0, 0, 0]);
        builder = builder
            .int64_initializer("rows", &[2, -1])
            .int64_initializer("flat", &[-1])
            .int64_initializer("frozen", &[8, 2]);
        let last = nodes[nodes.len() - 1].split(' ').next().unwrap();
        let model =
            nodes.iter().fold(builder, |builder, node| builder.node(node)).output(last, "").load();
        let error =
            assert_error_contains(model.stream().axis("x", 1).build(), &["\"bad\"", reason]);
        assert!(matches!(error, Error::NotStreamable(_)), "{nodes:?}");
    }
}

#[test]
fn static_time_axis_error_suggests_a_new_export() {
    let model =
        ModelBuilder::default().input("x", "1 8").node("y = Neg x").output("y", "1 8").load();
    assert_error_contains(model.stream().build(), &["fixed", "dynamic"]);
    assert_error_contains(model.stream().axis("x", 1).build(), &["axis 1", "fixed", "dynamic"]);
}
