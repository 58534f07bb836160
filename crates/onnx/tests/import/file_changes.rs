//! A loaded model keeps its weights or reports an error, whatever happens to its files.
#![cfg(unix)]

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use prost::Message;
use pulsenn_graph::{Result, reference};
use pulsenn_onnx::{Input, OnnxModel, proto};
use pulsenn_testing::onnx::Case;

/// Large enough for the weight to stay in its file.
const WEIGHT_LEN: usize = 300_000;

/// Loads a model whose weight is `0, 1, 2, ..`, calls `change` on the file that holds the weight, and
/// then returns the weight's last element.
fn read_weight_after(is_external: bool, change: fn(&Path)) -> Result<f64> {
    let directory = tempfile::tempdir().unwrap();
    let [model_path, data_path] =
        ["model.onnx", "weights.bin"].map(|name| directory.path().join(name));
    let mut case = Case::new("(index: i64[] = [-1]) -> y { y = Gather([0.0], index) }");
    let bytes: Vec<_> = (0..WEIGHT_LEN).flat_map(|index| (index as f32).to_le_bytes()).collect();
    let weight = &mut case.graph().initializer[0];
    (weight.dims, weight.float_data) = (vec![WEIGHT_LEN as i64], Vec::new());
    if is_external {
        weight.data_location = proto::EXTERNAL_LOCATION;
        weight.external_data =
            vec![proto::Entry { key: "location".into(), value: "weights.bin".into() }];
        fs::write(&data_path, bytes).unwrap();
    } else {
        weight.raw_data = bytes.into();
    }
    fs::write(&model_path, case.model.encode_to_vec()).unwrap();
    let model = OnnxModel::open(&model_path).unwrap();
    change(if is_external { &data_path } else { &model_path });
    let graph = model.import(&[Input::Type(case.types[0].clone())])?;
    Ok(reference::run(&graph, &case.inputs)?[0].to_f64s()[0])
}

fn set_modified(path: &Path, time: SystemTime) {
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

#[test]
fn model_survives_changes_that_preserve_the_contents() {
    let changes: [fn(&Path); 6] = [
        |path| set_modified(path, SystemTime::UNIX_EPOCH),
        |path| fs::set_permissions(path, Permissions::from_mode(0o000)).unwrap(),
        |path| fs::rename(path, path.with_extension("old")).unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, fs::read(path).unwrap()).unwrap(),
        |path| {
            fs::write(path.with_extension("new"), "another file").unwrap();
            fs::rename(path.with_extension("new"), path).unwrap();
        },
    ];
    for (index, change) in changes.into_iter().enumerate() {
        for is_external in [false, true] {
            let actual = read_weight_after(is_external, change).unwrap();
            assert_eq!(actual, (WEIGHT_LEN - 1) as f64, "change {index}");
        }
    }
}

#[test]
fn overwrite_is_an_error_even_with_equal_size_and_time_stamp() {
    let changes: [fn(&Path); 2] = [
        |path| fs::write(path, "truncated").unwrap(),
        |path| {
            let modified = path.metadata().unwrap().modified().unwrap();
            let mut bytes = fs::read(path).unwrap();
            bytes[WEIGHT_LEN] ^= 1;
            fs::write(path, bytes).unwrap();
            set_modified(path, modified);
        },
    ];
    for change in changes {
        for (is_external, file_name) in [(false, "model.onnx"), (true, "weights.bin")] {
            let message = read_weight_after(is_external, change).unwrap_err().message.clone();
            assert!(message.contains(file_name) && message.contains("has changed"), "{message}");
        }
    }
}
