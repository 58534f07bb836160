//! Unusual but valid model files, lazily loaded weights, and external data.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use pulsenn_graph::{Result, Tensor, reference};
use pulsenn_onnx::proto;
use pulsenn_onnx::{Input, OnnxModel};
use pulsenn_testing::onnx::Case;

#[test]
fn nodes_may_be_out_of_order_and_ports_may_be_unused() {
    let mut case = Case::new(
        "(x: f32[2], unused: i64[1]) -> y, x, literal1 { y = Neg(h) h = Add(x, [1.0, 2.0]) }",
    );
    case.graph().input.push(proto::ValueInfo { name: "literal1".into(), ty: None });
    case.model.opset_import.push(proto::Opset { domain: "ai.onnx.ml".into(), version: 3 });
    let results: Vec<_> = case.run().unwrap().iter().map(|tensor| tensor.to_f64s()).collect();
    assert_eq!(results, [[-1.0, -3.0], [0.0, 1.0], [1.0, 2.0]]);
}

#[test]
fn declared_outputs_are_only_hints() {
    let mut case = Case::new("(x: f32[2], stale: i64[7, 7]) -> y { y = Neg(x) }");
    case.graph().output[0].ty = case.graph().input[1].ty.take();
    case.graph().input.pop();
    case.inputs.pop();
    assert_eq!(case.run().unwrap()[0].ty().to_string(), "float32[2]");
}

#[test]
fn any_dim_name_loads_and_unnamed_dims_differ() {
    let mut case = Case::new("(x: f32[1, 1, 1, 1, 1, 1, 1]) -> x {}");
    let named = ["dyn.0", "floor(W/2) + 1", "?", "?", "-1", ""]
        .map(|param| proto::Dimension { value: None, param: param.into() });
    let dim = named
        .into_iter()
        .chain([proto::Dimension { value: Some(-1), param: String::new() }])
        .collect();
    case.graph().input[0].ty.as_mut().unwrap().tensor.as_mut().unwrap().shape =
        Some(proto::Shape { dim });
    let shape = case.load().unwrap().inputs()[0].shape.clone().unwrap();
    assert_eq!(format!("{shape:?}"), "[dyn.0, floor(W/2) + 1, x[2], x[3], x[4], x[5], x[6]]");
}

#[test]
fn imports_share_their_weights() {
    let case = Case::new(&format!("(x: f32[32]) -> y {{ y = Mul(x, {:?}) }}", [0.5; 32]));
    let model = case.load().unwrap();
    let [first, second] = [(); 2].map(|()| {
        let graph = model.import(&[Input::Type(case.types[0].clone())]).unwrap();
        graph.as_constant(graph.nodes()[0].inputs[1]).unwrap().clone()
    });
    assert!(Arc::ptr_eq(first.storage(), second.storage()));
}

#[test]
fn int4_converts_and_saturates_but_has_no_arithmetic() {
    let build_case = |node: &str| {
        let mut case = Case::new(&format!("() -> y {{ y = {node} }}"));
        let raw_data = vec![0x8f, 0x07].into();
        case.graph().initializer.push(proto::Tensor {
            name: "w".into(),
            dims: vec![3],
            data_type: 22,
            raw_data,
            ..Default::default()
        });
        case
    };
    assert_eq!(
        build_case("DequantizeLinear(w, 0.5)").run().unwrap()[0].to_f64s(),
        [-0.5, -4.0, 3.5]
    );
    let quantized =
        build_case("QuantizeLinear([-9.0, 1.0, 9.0], [0.5, 0.5, 0.5], w, axis=0)").run();
    assert_eq!(quantized.unwrap()[0].to_f64s(), [-8.0, -6.0, 7.0]);
    assert!(build_case("Neg(w)").run().unwrap_err().message.contains("4-bit"));
}

#[test]
fn a_long_chain_in_reverse_order_loads() {
    const NODE_COUNT: usize = 70_000;
    let nodes: Vec<_> =
        (0..NODE_COUNT).rev().map(|index| format!("v{} = Add(v{index}, one)", index + 1)).collect();
    let text =
        format!("(v0: f32[1], one: f32[1] = [1]) -> v{NODE_COUNT} {{ {} }}", nodes.join(" "));
    assert_eq!(Case::new(&text).run().unwrap()[0].to_f64s(), [NODE_COUNT as f64]);
}

/// Four bytes of padding, followed by the weights `[1, 2]`.
fn build_external_data() -> Vec<u8> {
    [9f32, 1.0, 2.0].iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn build_external_data_model(location: &str) -> Vec<u8> {
    let mut case = Case::new("() -> y { y = Neg([0.0, 0.0]) }");
    let entry = |key: &str, value: &str| proto::Entry { key: key.into(), value: value.into() };
    let weights = &mut case.graph().initializer[0];
    weights.float_data.clear();
    (weights.data_location, weights.external_data) =
        (1, vec![entry("location", location), entry("offset", "4")]);
    case.model.encode_to_vec()
}

fn write_file(directory: &Path, name: &str, bytes: Vec<u8>) -> PathBuf {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    path
}

fn run_model_file(path: &Path) -> Result<Vec<f64>> {
    Ok(reference::run(&OnnxModel::open(path)?.import(&[])?, &[])?[0].to_f64s())
}

#[test]
fn external_data_loads_from_the_model_directory() {
    let root = tempfile::tempdir().unwrap();
    write_file(root.path(), "mon modèle/data/w.bin", build_external_data());
    assert_eq!(
        run_model_file(&write_file(
            root.path(),
            "mon modèle/m.onnx",
            build_external_data_model("data/w.bin")
        ))
        .unwrap(),
        [-1.0, -2.0]
    );
}

#[test]
fn errors_name_the_path_of_invalid_external_data() {
    let root = tempfile::tempdir().unwrap();
    let outside = write_file(root.path(), "outside.bin", build_external_data());
    write_file(root.path(), "model/short.bin", build_external_data()[..8].to_vec());
    let rows = [
        ("missing.bin", "cannot read"),
        ("short.bin", "too short"),
        ("../outside.bin", "outside the model's directory"),
        (outside.to_str().unwrap(), "outside the model's directory"),
    ];
    for (location, cause) in rows {
        let message = run_model_file(&write_file(
            root.path(),
            "model/m.onnx",
            build_external_data_model(location),
        ))
        .unwrap_err()
        .message
        .clone();
        assert!(message.contains(location) && message.contains(cause), "{message}");
    }
    let message =
        OnnxModel::from_bytes(build_external_data_model("w.bin")).err().unwrap().message.clone();
    assert!(message.contains("w.bin") && message.contains("by its path"), "{message}");
}

#[cfg(unix)]
#[test]
fn symlinks_must_stay_in_the_directory_of_the_linked_model() {
    let root = tempfile::tempdir().unwrap();
    let snapshot = root.path().join("snapshot");
    fs::create_dir(&snapshot).unwrap();
    let create_symlink = |name: &str, target: &str, bytes| {
        std::os::unix::fs::symlink(write_file(root.path(), target, bytes), snapshot.join(name))
            .unwrap();
        snapshot.join(name)
    };
    create_symlink("near.bin", "blobs/1", build_external_data());
    create_symlink("far.bin", "elsewhere/2", build_external_data());
    assert_eq!(
        run_model_file(&create_symlink(
            "near.onnx",
            "blobs/3",
            build_external_data_model("near.bin")
        ))
        .unwrap(),
        [-1.0, -2.0]
    );
    let message = run_model_file(&create_symlink(
        "far.onnx",
        "blobs/4",
        build_external_data_model("far.bin"),
    ))
    .unwrap_err()
    .message
    .clone();
    assert!(message.contains("outside the model's directory"), "{message}");
}

/// A model that gathers from the weights `0..len`, stored both as an initializer and as a
/// `Constant` inside a branch.
fn build_model_with_weights(len: usize) -> Vec<u8> {
    let mut case = Case::new(
        "(index: i64[]) -> y, z {
            y = Gather([0], index)
            z = If(true, then_branch=() -> a { w = Constant() a = Gather(w, index) }, else_branch=() -> y {})
        }",
    );
    let build_iota_tensor = || proto::Tensor {
        name: "literal1".into(),
        dims: vec![len as i64],
        data_type: 7,
        raw_data: (0..len as i64).flat_map(i64::to_le_bytes).collect(),
        ..Default::default()
    };
    case.graph().initializer[0] = build_iota_tensor();
    let (name, tensor) = ("value".into(), Some(build_iota_tensor().into()));
    let branch = case.graph().node[1].attribute[0].graph.as_mut().unwrap();
    branch.node[0].attribute.push(Box::new(proto::Attribute {
        name,
        kind: 4,
        tensor,
        ..Default::default()
    }));
    [&[0x08, 10], &case.model.encode_to_vec()[..]].concat()
}

fn gather_weights(model: &OnnxModel, index: i64) -> Result<Vec<i64>> {
    let graph = model.import(&[Input::Constant(Tensor::scalar(index))])?;
    Ok(reference::run(&graph, &[Tensor::scalar(index)])?.iter().flat_map(Tensor::to_i64s).collect())
}

#[test]
fn raw_data_of_any_length_loads() {
    let root = tempfile::tempdir().unwrap();
    for len in [1, 2040, 2047, 2048, 2049, 70_000] {
        let bytes = build_model_with_weights(len);
        let truncated = write_file(root.path(), "cut.onnx", bytes[..bytes.len() * 3 / 4].to_vec());
        assert!(OnnxModel::open(&truncated).err().unwrap().message.contains("cut off"), "{len}");
        let model = OnnxModel::open(&write_file(root.path(), "m.onnx", bytes)).unwrap();
        assert_eq!(gather_weights(&model, -1).unwrap(), [len as i64 - 1; 2]);
    }
}

#[test]
fn long_float_data_loads_with_any_split() {
    const LEN: usize = 300_000;
    let root = tempfile::tempdir().unwrap();
    let open = |data_type: i32, split_index: usize| {
        let floats: Vec<_> = (0..LEN).map(|index| index as f32).collect();
        let (name, dims) = ("literal1".into(), vec![LEN as i64]);
        let [head, tail] = [&floats[..split_index], &floats[split_index..]]
            .map(|part| proto::Tensor { float_data: part.into(), ..Default::default() });
        let head = proto::Tensor { name, dims, data_type, ..head };
        // Concatenated protobuf messages merge, so this adds an initializer to the graph.
        let (tensor, mut graph) =
            ([head.encode_to_vec(), tail.encode_to_vec()].concat(), Vec::new());
        prost::encoding::bytes::encode(5, &tensor, &mut graph);
        let mut case = Case::new("(index: i64[]) -> y { y = Gather([0], index) }");
        case.graph().initializer.clear();
        let mut bytes = case.model.encode_to_vec();
        prost::encoding::bytes::encode(7, &graph, &mut bytes);
        OnnxModel::open(&write_file(root.path(), "m.onnx", bytes))
    };
    for split_index in [LEN, 1, LEN / 2, LEN - 1] {
        assert_eq!(
            gather_weights(&open(1, split_index).unwrap(), -2).unwrap(),
            [LEN as i64 - 2],
            "{split_index}"
        );
    }
    let message = open(6, LEN).err().unwrap().message.clone();
    assert!(message.contains("but 0 are stored"), "{message}");
}

#[cfg(unix)]
#[test]
fn a_large_file_may_be_removed_but_not_overwritten() {
    let (root, bytes) = (tempfile::tempdir().unwrap(), build_model_with_weights(1 << 21));
    let path = write_file(root.path(), "m.onnx", bytes.clone());
    let model = OnnxModel::open(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert_eq!(gather_weights(&model, 7).unwrap(), [7, 7]);

    let model = OnnxModel::open(&write_file(root.path(), "m.onnx", bytes)).unwrap();
    fs::write(&path, b"something else").unwrap();
    let message = gather_weights(&model, 7).unwrap_err().message.clone();
    assert!(message.contains("m.onnx") && message.contains("has changed"), "{message}");
}
