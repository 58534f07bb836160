//! Streams that are derived from whole-sequence models.

use pulsenn::{DType, Model, Tensor};
use pulsenn_testing::ModelBuilder;

use crate::{assert_error_contains, get_values, make_tensor};

fn make_signal_builder() -> ModelBuilder {
    ModelBuilder::default().input("x", "1 1 T").output("y", "1 1 U")
}

fn make_ones(frames: usize) -> Tensor {
    make_tensor(&[1, 1, frames], &vec![1.0; frames])
}

#[test]
fn latency_matches_emitted_frames_and_names_its_layers() {
    let builder =
        make_signal_builder().arange_initializer("w", &[1, 1, 3]).node("ahead = Conv x w pads=0,2");
    let builder = builder
        .node("causal = Conv ahead w pads=2,0")
        .node("y = Conv causal w pads=3,3 dilations=3,");
    let mut stream = builder.load().stream().build().unwrap();
    let output = stream.outputs()[0].clone();
    assert_eq!((output.latency, output.rate), (Some(5), Some((1, 1))));
    assert_eq!(output.delays, [("ahead".into(), 2), ("y".into(), 3)]);
    assert_eq!(stream.state_bytes(), (2 + 2 + 6) * 4);
    let counts: Vec<_> =
        (0..8).map(|_| get_values(stream.push(&[make_ones(1).view()]), 0).len()).collect();
    assert_eq!(counts, [0, 0, 0, 0, 0, 1, 1, 1]);
    assert_eq!(get_values(stream.finish(), 0).len(), 5);
}

#[test]
fn a_strided_layer_gives_each_frame_as_soon_as_its_window_is_full() {
    let builder =
        make_signal_builder().arange_initializer("w", &[1, 1, 10]).node("y = Conv x w strides=4,");
    let mut stream = builder.load().stream().build().unwrap();
    assert_eq!((stream.hop(), stream.outputs()[0].latency), (&[4][..], Some(6)));
    let has_output = |_: &usize| !get_values(stream.push(&[make_ones(1).view()]), 0).is_empty();
    assert_eq!((1..20).filter(has_output).collect::<Vec<_>>(), [10, 14, 18]);
}

#[test]
fn too_short_stream_accepts_more_input() {
    let builder = make_signal_builder().arange_initializer("w", &[1, 1, 4]).node("y = Conv x w");
    let mut stream = builder.load().stream().build().unwrap();
    assert_eq!(get_values(stream.finish(), 0), []);
    assert_error_contains(stream.push(&[make_ones(1).view()]), &["reset"]);
    stream.reset();
    stream.push(&[make_ones(2).view()]).unwrap();
    assert_error_contains(stream.finish(), &["too short", "\"y\""]);
    assert_eq!(get_values(stream.push(&[make_ones(2).view()]), 0), [10.0]);
}

#[test]
fn inputs_of_two_rates_may_be_pushed_unevenly() {
    let builder = make_signal_builder().input("z", "1 1 S").arange_initializer("w", &[1, 1, 2]);
    let builder = builder.node("half = Conv x w strides=2,").node("y = Add half z");
    let mut stream = builder.load().stream().build().unwrap();
    assert_eq!(stream.hop(), [2, 1]);
    assert_eq!(get_values(stream.push(&[make_ones(5).view(), make_ones(0).view()]), 0), []);
    assert_eq!(get_values(stream.push(&[make_ones(0).view(), make_ones(3).view()]), 0), [4.0; 2]);
    assert_error_contains(stream.finish(), &["cannot end", "\"y\""]);
    assert_eq!(get_values(stream.push(&[make_ones(1).view(), make_ones(0).view()]), 0), [4.0]);
    assert_eq!(get_values(stream.finish(), 0), []);
}

#[test]
fn a_mean_over_time_comes_from_finish() {
    let builder =
        make_signal_builder().node("y = Neg x").node("mean = ReduceMean x").output("mean", "1 1 1");
    let mut stream = builder.load().stream().build().unwrap();
    assert!(!stream.outputs()[1].pushed);
    for value in [1.0, 2.0, 6.0] {
        assert!(stream.push(&[make_tensor(&[1, 1, 1], &[value]).view()]).unwrap().get(1).is_none());
    }
    assert_eq!(get_values(stream.finish(), 1), [3.0]);
}

#[test]
fn a_position_table_limits_the_stream() {
    let builder = make_signal_builder()
        .arange_initializer("table", &[5])
        .int64_initializer("zero", &[0])
        .node("len = Shape x start=2");
    let model = builder.node("rows = Slice table zero len").node("y = Mul x rows").load();
    let mut stream = model.stream().build().unwrap();
    for position in 1..=4 {
        assert_eq!(get_values(stream.push(&[make_ones(1).view()]), 0), [position as f32]);
    }
    assert_error_contains(stream.push(&[make_ones(2).view()]), &["\"rows\"", "5 frames"]);
    assert_eq!(get_values(stream.push(&[make_ones(1).view()]), 0), [5.0]);
    assert_error_contains(stream.push(&[make_ones(1).view()]), &["5 frames"]);
}

/// Each frame is the sum of its products with all frames so far, times those frames.
fn load_causal_model() -> Model {
    let builder = make_signal_builder()
        .node("queries = Transpose x perm=0,2,1")
        .node("scores = MatMul queries x");
    let builder = builder.node("past = Trilu scores upper=0").node("sums = MatMul past queries");
    builder.node("y = Transpose sums perm=0,2,1").load()
}

#[test]
fn kv_cache_grows_unless_it_has_a_capacity() {
    let mut stream = load_causal_model().stream().build().unwrap();
    let small = stream.state_bytes();
    (1..200)
        .for_each(|n| assert_eq!(get_values(stream.push(&[make_ones(1).view()]), 0), [n as f32]));
    assert!(stream.state_bytes() > small);
    let mut stream = load_causal_model().stream().capacity(3).build().unwrap();
    assert_eq!(get_values(stream.push(&[make_ones(3).view()]), 0), [1.0, 2.0, 3.0]);
    assert_error_contains(stream.push(&[make_ones(1).view()]), &["capacity", "3 frames"]);
}

#[test]
fn the_first_push_fixes_the_batch() {
    let model = ModelBuilder::default()
        .input("x", "batch T")
        .node("y = Neg x")
        .output("y", "batch T")
        .load();
    let mut stream = model.stream().build().unwrap();
    assert_error_contains(
        stream.push(&[Tensor::zeros(DType::F64, &[2, 1]).view()]),
        &["float32", "float64"],
    );
    assert_eq!(
        get_values(stream.push(&[make_tensor(&[2, 1], &[1.0, 2.0]).view()]), 0),
        [-1.0, -2.0]
    );
    assert_error_contains(
        stream.push(&[make_tensor(&[1, 1], &[1.0]).view()]),
        &["\"x\"", "[2, frames]", "[1, 1]"],
    );
    assert_error_contains(model.stream().dim("T", 3).build(), &["is the length of"]);
    assert_error_contains(model.stream().axis("x", 2).build(), &["no axis 2"]);
}

#[test]
fn profile_times_the_steady_step_and_preserves_the_state() {
    let builder = make_signal_builder().arange_initializer("w", &[1, 1, 3]).node("y = Conv x w");
    let mut stream = builder.load().stream().build().unwrap();
    assert!(stream.profile(&[make_ones(2).view()], 3).unwrap().iter().any(|step| step.node == "y"));
    assert_eq!(get_values(stream.push(&[make_ones(2).view()]), 0), []);
}

#[test]
fn the_length_may_choose_among_the_first_frames() {
    let builder = ModelBuilder::default()
        .input("x", "T")
        .int64_initializer("zero", &[0])
        .int64_initializer("two", &[2]);
    let builder =
        builder.node("head = Slice x zero two").node("n = Shape x").node("at = Mod n two");
    let model = builder.node("y = Gather head at").output("y", "1").load();
    let mut stream = model.stream().build().unwrap();
    for (frames, chosen) in [(&[1.0, 2.0, 3.0, 4.0][..], 1.0), (&[1.0, 2.0, 3.0, 4.0, 5.0], 2.0)] {
        stream.push(&[make_tensor(&[frames.len()], frames).view()]).unwrap();
        assert_eq!(get_values(stream.finish(), 0), [chosen]);
        stream.reset();
    }
}
