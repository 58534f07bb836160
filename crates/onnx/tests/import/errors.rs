//! Invalid models fail with an error that names the cause, and never panic.

use prost::Message;
use pulsenn_onnx::OnnxModel;
use pulsenn_testing::onnx::{Case, mutate_model};

use crate::control_flow::build_case_with_function;
use crate::operators::list_test_rows;

fn get_error_message(case: &Case) -> String {
    case.run().map_or_else(|error| error.to_string(), |results| format!("ran: {results:?}"))
}

#[test]
fn errors_identify_other_file_formats() {
    let model =
        [&[0x08, 10], &Case::new("(x: f32[2]) -> y { y = Neg(x) }").model.encode_to_vec()[..]]
            .concat();
    let rows: [(&[u8], &str); 7] = [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"PK\x03\x04\0\0\x08\x08archive/data.pkl", "PyTorch"),
        (b"\x80\x02\x8a\nl\xfc", "PyTorch"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (&model[..model.len() / 2], "cut off"),
    ];
    for (bytes, cause) in rows {
        let message = OnnxModel::from_bytes(bytes.to_vec()).err().unwrap().message.clone();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn one_error_lists_all_unsupported_operators() {
    let case = Case::new(
        "opset 20 (x: bool[]) -> y {
            a = StringSplit(x) b = com.microsoft.BeamSearch(a)
            y = If(x, then_branch=() -> c { c = my.Thing(b) }, else_branch=() -> b {})
        }",
    );
    assert_eq!(
        get_error_message(&case),
        "these operators are not implemented: StringSplit (ai.onnx, opset 20), \
         BeamSearch (com.microsoft, opset 1), Thing (my, no opset)"
    );
}

#[test]
fn errors_name_the_invalid_node_and_the_cause() {
    let rows = [
        ("y = Relu(x, leak=1)", "attribute \"leak\" is not implemented"),
        ("y = Pad(x, [0, 1, 0, 1], mode=\"mirror\")", "\"mirror\" of attribute \"mode\""),
        ("y = ReduceSum(x, keepdims=2)", "2 of attribute \"keepdims\""),
        ("y = Softmax(x, axis=0.5)", "\"axis\" must be an integer"),
        ("y = Concat(x, x)", "\"axis\" is missing"),
        ("y = Softmax(x, axis=2)", "axis 2 is outside a tensor of rank 2"),
        ("y = Cast(x, to=8)", "strings"),
        ("y = Relu(x, x)", "at most 1 inputs, got 2"),
        ("y = Add(x)", "input 1"),
        ("y, z = Relu(x)", "no output 1"),
        ("y = Relu(undefined)", "nothing defines the value \"undefined\""),
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = Add(x, [1.0, 2.0])", "[2, 3] and [1, 2] do not broadcast"),
        ("y = Reshape(x, [4, -1])", "cannot reshape float32[2, 3] to [4, -1]"),
        ("y = Gather(x, [0, 2])", "index 2 is outside an axis of 2"),
        ("i = Reshape([0, 3], [1, 2]) y = GatherND(x, i)", "index 3 is outside an axis of 3"),
        (
            "i = Reshape([0, 3], [1, 2]) y = ScatterND(x, i, [1.0])",
            "index 3 is outside an axis of 3",
        ),
        ("i = Cast(x, to=7) y = Div(1, i)", "division by zero"),
        ("y = Resize(x, _, _, [-1, 2], keep_aspect_ratio_policy=\"not_larger\")", "got -1"),
        ("y = Dropout(x, 0.5, true)", "training mode"),
        ("y = ConstantOfShape([1000000, 1000000])", "limit"),
        ("y = Range(0, 9223372036854775807, 1)", "limit"),
        ("y = Loop(9223372036854775807, _, x, body=(i, go, a) -> go, b { b = Neg(a) })", "limit"),
        ("y = Loop(_, true, x, body=(i, go, a) -> go, b { b = Neg(a) })", "limit"),
    ];
    let find_mismatch = |(nodes, cause): &(&str, &str)| {
        let message = get_error_message(&Case::new(&format!("(x: f32[2, 3]) -> y {{ {nodes} }}")));
        (!message.starts_with("node \"y\"") || !message.contains(cause))
            .then(|| format!("{nodes}: {message}"))
    };
    assert_eq!(rows.iter().filter_map(find_mismatch).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_tensor_must_match_its_shape() {
    for (dims, cause) in [
        (vec![3], "takes 12 bytes, but 8"),
        (vec![1 << 31], "but 8"),
        (vec![1 << 40], "limit"),
        (vec![-2], "negative"),
    ] {
        let mut case = Case::new("() -> y { y = Neg([1.0, 2.0]) }");
        case.graph().initializer[0].dims = dims;
        let message = get_error_message(&case);
        assert!(message.contains("tensor \"literal1\"") && message.contains(cause), "{message}");
    }
}

#[test]
fn a_recursive_function_exceeds_the_nesting_limit() {
    let case = build_case_with_function(
        "(x: f32[1]) -> y { y = local.F(x) }",
        "(x) -> y { y = local.F(x) }",
    );
    assert!(get_error_message(&case).contains("nested graphs"), "{}", get_error_message(&case));
}

#[test]
fn mutated_models_and_input_shapes_never_panic() {
    const SEED_COUNT: u64 = 60;
    let mut panics = Vec::new();
    for (text, _) in list_test_rows() {
        let failing_seed = (0..SEED_COUNT).find(|&seed| {
            let (mut case, mut rng) = (Case::new(&text), fastrand::Rng::with_seed(seed));
            (0..rng.usize(..3)).for_each(|_| mutate_model(&mut case.model, &mut rng));
            if let Some(input) = rng.choice(&mut case.inputs).filter(|_| rng.bool()) {
                let mut shape = input.shape().to_vec();
                let axis = rng.usize(..=shape.len());
                shape.splice(
                    axis..(axis + rng.usize(..3)).min(shape.len()),
                    rng.bool().then(|| rng.usize(..4)),
                );
                *input = pulsenn_graph::Tensor::from_f64s(input.dtype(), &shape, input.to_f64s());
            }
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (case.run(), case.symbolic())))
                .is_err()
        });
        panics.extend(failing_seed.map(|seed| format!("seed {seed}: {text}")));
    }
    assert!(panics.is_empty(), "{}", panics.join("\n"));
}
