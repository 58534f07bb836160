//! Staged runs against the reference, and how often they import and plan.

use pulsenn_testing::ModelBuilder;

use crate::offline::MIN_CACHED_PLANS;
use crate::{Model, Tensor, check};

/// A vector of `len` numbers, of which the first `positive_count` are.
fn make_signed_vector(len: usize, positive_count: usize, rng: &mut fastrand::Rng) -> Tensor {
    let number = |index: usize| (0.5 + rng.f32()) * if index < positive_count { 1.0 } else { -1.0 };
    Tensor::from_elements(&[len], (0..len).map(number))
}

#[track_caller]
fn assert_matches_reference(model: &Model, x: &Tensor) {
    let comparison = check::against_reference(model, &[x.view()], 1e-5).unwrap();
    assert!(comparison.passed, "{x:?}: {comparison:?}");
}

/// `ModelBuilder::load` returns the `Model` of the library build, not of this test build.
fn load_model(builder: ModelBuilder) -> Model {
    Model::options().load_bytes(builder.to_bytes()).unwrap()
}

fn get_cache_counts(model: &Model) -> (usize, usize) {
    model.0.staged.cache.lock().get_counts()
}

/// Starts a model in which `r` is the positive part of `x`, and `n` counts its numbers.
fn load_counting_model(lines: &[&str]) -> Model {
    let start = ["r = Relu x", "s = Sign r", "f = ReduceSum s", "n = Cast f to=7"];
    let mut builder =
        ModelBuilder::default().input("x", "T").output("y", "?").arange_initializer("w", &[1, 4]);
    for (name, value) in [("zero", 0), ("one", 1), ("two", 2), ("five", 5), ("open", -1)] {
        builder = builder.int64_initializer(name, &[value]);
    }
    load_model(start.iter().chain(lines).fold(builder, |builder, line| builder.node(line)))
}

#[test]
fn one_import_serves_every_size() {
    let models: [&[&str]; 7] = [
        &["i = NonZero r", "j = Transpose i", "g = GatherND x j", "y = Softmax g"],
        &["c = Cast r to=9", "g = Compress x c", "y = Slice g zero five"],
        &["y = TopK x n"],
        &["y = Slice x one n"],
        &["i = Range zero n one", "g = Gather r i", "u = Unsqueeze g one", "y = MatMul u w"],
        &["shape = Concat n one axis=0", "y = Expand w shape"],
        &["y = Unique r"],
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for lines in models {
        let model = load_counting_model(lines);
        for (len, positive_count) in [(9, 3), (9, 8), (20, 1), (12, 2), (9, 3)] {
            assert_matches_reference(&model, &make_signed_vector(len, positive_count, &mut rng));
            assert_eq!(get_cache_counts(&model).0, 2, "{lines:?}");
        }
        // Other contents of the same sizes need no plan.
        let before = get_cache_counts(&model);
        assert_matches_reference(&model, &make_signed_vector(9, 8, &mut rng));
        assert_eq!(get_cache_counts(&model), before, "{lines:?}");
        assert_matches_reference(&model, &make_signed_vector(9, 0, &mut rng));
    }
}

#[test]
fn backtracks_to_exact_sizes_when_symbols_fail() {
    let models: [&[&str]; 3] = [
        // A guard breaks for a count of 1.
        &["i = NonZero r", "j = Squeeze i", "y = Cast j to=1"],
        // A step cannot be a symbol.
        &["y = Slice x zero five zero n"],
        // The second query result is not what the last stage needs.
        &["g = Slice x zero n", "i = NonZero r", "m = Shape g", "y = Slice x zero five zero m"],
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    for lines in models {
        let model = load_counting_model(lines);
        let mut run_round = || {
            [3, 1, 2].map(|positive_count| {
                assert_matches_reference(&model, &make_signed_vector(9, positive_count, &mut rng))
            })
        };
        run_round();
        let before = get_cache_counts(&model);
        run_round();
        assert_eq!(get_cache_counts(&model), before, "{lines:?}");
    }
}

#[test]
fn a_wrong_size_names_its_node_and_leaves_the_model_usable() {
    let model = load_counting_model(&["shape = Concat n open axis=0", "y = Reshape x shape"]);
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..2 {
        let error =
            model.run(&[make_signed_vector(9, 2, &mut rng).view()]).unwrap_err().to_string();
        assert!(error.contains("\"y\" (Reshape): cannot reshape float32[9] to [2, -1]"), "{error}");
        assert_matches_reference(&model, &make_signed_vector(9, 3, &mut rng));
    }
}

#[test]
fn old_plans_are_evicted() {
    let (model, mut rng) = (load_counting_model(&["y = TopK x n"]), fastrand::Rng::with_seed(4));
    for positive_count in 1..3 * MIN_CACHED_PLANS {
        model
            .run(&[make_signed_vector(3 * MIN_CACHED_PLANS, positive_count, &mut rng).view()])
            .unwrap();
    }
    assert_eq!(get_cache_counts(&model), (2, MIN_CACHED_PLANS + 1));
}

#[test]
fn each_run_generates_new_random_numbers() {
    let model = load_counting_model(&["g = TopK x n", "y = RandomUniformLike g"]);
    let x = make_signed_vector(40, 30, &mut fastrand::Rng::with_seed(5));
    let [first, second] = [0, 1].map(|_| model.run(&[x.view()]).unwrap().remove(0));
    assert!(first.shape() == [30] && second.shape() == [30] && first != second);
    assert_eq!(get_cache_counts(&model), (2, 2));
    assert_matches_reference(&model, &x);
}

#[test]
fn stateful_stream_runs_in_stages() {
    let lines =
        ["r = Relu x", "i = NonZero r", "j = Transpose i", "y = GatherND h j", "g = Add h x"];
    let builder =
        ModelBuilder::default().input("x", "4").input("h", "4").output("y", "?").output("g", "4");
    let model = load_model(lines.iter().fold(builder, |builder, line| builder.node(line)));
    let mut stream = model.stream().state("h", "g").build().unwrap();
    for (x, y) in [
        ([1.0, -2.0, 3.0, -4.0], &[0.0, 0.0][..]),
        ([-1.0, 1.0, 1.0, 1.0], &[-2.0, 3.0, -4.0]),
        ([-1.0, 1.0, 1.0, 1.0], &[-1.0, 4.0, -3.0]),
    ] {
        let ready = stream.push(&[Tensor::vector::<f32>(&x).view()]).unwrap();
        assert_eq!(ready.get(0).unwrap().as_slice::<f32>().unwrap(), y);
    }
    // The first stage, and the second for no count and for any.
    assert_eq!(get_cache_counts(&model).0, 3);
}
