//! Stateful models, which pass their own state from call to call.

use pulsenn::{Error, Model};
use pulsenn_testing::ModelBuilder;

use crate::{assert_error_contains, get_values, make_tensor};

fn load_accumulator(state: [&str; 2]) -> Model {
    let builder = ModelBuilder::default().input("x", "batch 2").input(state[0], "batch 2");
    let builder = builder.node(&format!("{} = Add x {}", state[1], state[0]));
    builder
        .node(&format!("y = Neg {}", state[1]))
        .output("y", "batch 2")
        .output(state[1], "batch 2")
        .load()
}

/// Its cache holds every frame so far.
fn load_cached_model() -> Model {
    let builder = ModelBuilder::default().input("x", "1 T").input("past.0", "1 P");
    let builder =
        builder.node("present.0 = Concat past.0 x axis=1").node("y = ReduceSum present.0");
    builder.output("y", "1 1").output("present.0", "1 Q").load()
}

#[test]
fn state_pairs_by_name_and_starts_as_zeros_of_the_batch() {
    let mut stream = load_accumulator(["h_in", "h_out"]).stream().build().unwrap();
    let x = make_tensor(&[2, 2], &[1.0, 2.0, 3.0, 4.0]);
    assert_eq!(get_values(stream.push(&[x.view()]), 0), [-1.0, -2.0, -3.0, -4.0]);
    let mut fork = stream.clone();
    stream.push(&[x.view()]).unwrap();
    assert_eq!(get_values(fork.push(&[x.view()]), 0), [-2.0, -4.0, -6.0, -8.0]);
    assert_eq!((stream.state_bytes(), stream.finish().unwrap().iter().count()), (16, 0));
}

#[test]
fn reset_returns_to_the_initial_state_and_a_bad_push_changes_nothing() {
    let (model, x) = (load_accumulator(["a", "b"]), make_tensor(&[1, 2], &[1.0, 2.0]));
    let builder = model.stream().state("a", "b").initial("a", make_tensor(&[1, 2], &[10.0, 20.0]));
    let mut stream = builder.build().unwrap();
    for _ in 0..2 {
        assert_eq!(get_values(stream.push(&[x.view()]), 0), [-11.0, -22.0]);
        let error = assert_error_contains(
            stream.push(&[make_tensor(&[2, 2], &[0.0; 4]).view()]),
            &["batch"],
        );
        assert!(matches!(error, Error::Input(_)));
        assert_eq!(get_values(stream.push(&[x.view()]), 0), [-12.0, -24.0]);
        stream.reset();
    }
}

#[test]
fn kv_cache_grows_up_to_its_capacity() {
    let mut stream = load_cached_model().stream().capacity(4).build().unwrap();
    let (two, one) = (make_tensor(&[1, 2], &[1.0, 2.0]), make_tensor(&[1, 1], &[4.0]));
    for _ in 0..2 {
        assert_eq!(get_values(stream.push(&[two.view()]), 0), [3.0]);
        assert_eq!(get_values(stream.push(&[one.view()]), 0), [7.0]);
        assert_error_contains(stream.push(&[two.view()]), &["past.0", "capacity of 4"]);
        assert_eq!(get_values(stream.push(&[one.view()]), 0), [11.0]);
        stream.reset();
    }
}

#[test]
fn ambiguous_ports_suggest_a_call() {
    assert_error_contains(load_accumulator(["a", "b"]).stream().build(), &[r#"state={"a": "#]);
    assert_error_contains(
        load_accumulator(["a", "b"]).stream().state("a", "c").build(),
        &[r#""c" is not one of"#],
    );
    assert_error_contains(
        load_accumulator(["a", "b"]).stream().state("a", "b").axis("x", 0).build(),
        &["not both"],
    );
}
