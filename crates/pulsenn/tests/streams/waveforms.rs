//! Spectrum models as streams of samples, and blocks of samples at a constant delay.

use pulsenn::{Error, Model, Stft, StreamBuilder, Window};
use pulsenn_testing::ModelBuilder;

use crate::{assert_error_contains, get_values, make_tensor};

fn make_noise(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// Doubles a spectrum of this shape.
fn load_doubling_model(shape: &str) -> Model {
    ModelBuilder::default().input("x", shape).node("y = Add x x").output("y", shape).load()
}

/// The same as a stateful model, with a state that it only passes on.
fn load_stateful_doubling_model(shape: &str) -> Model {
    let builder = ModelBuilder::default().input("x", shape).input("h_in", "1").node("y = Add x x");
    builder.node("h_out = Neg h_in").output("y", shape).output("h_out", "1").load()
}

/// The same, from frames that it pads and shifts back.
fn load_look_ahead_model() -> Model {
    let builder = ModelBuilder::default()
        .input("x", "1 T 9 2")
        .int64_initializer("ahead", &[0, -2, 0, 0, 0, 2, 0, 0]);
    let builder =
        builder.node("next = Pad x ahead").node("zero = Sub next next").node("a = Add x x");
    builder.node("y = Add a zero").output("y", "1 T 9 2").load()
}

fn make_stream_builders() -> Vec<StreamBuilder> {
    let stft = |hop: usize| Stft::new(16, hop);
    vec![
        load_doubling_model("1 T 9 2").stream().stft(stft(4)),
        load_doubling_model("1 2 9 T").stream().stft(stft(8).window(Window::SqrtHann)),
        load_doubling_model("T 9").stream().stft(stft(5).window(Window::Hamming)),
        load_doubling_model("1 T 8 2").stream().stft(Stft::new(15, 3).window(Window::Vorbis)),
        load_stateful_doubling_model("1 9 1 2").stream().stft(stft(8)),
        load_stateful_doubling_model("3 9 2").stream().stft(stft(4).layout("tfc")),
        load_look_ahead_model().stream().stft(stft(4).window(Window::Custom(vec![1.0; 10]))),
    ]
}

#[track_caller]
fn assert_doubled(actual: &[f32], signal: &[f32]) {
    assert_eq!(actual.len(), signal.len());
    assert!(actual.iter().zip(signal).all(|(y, x)| (y - 2.0 * x).abs() < 1e-4), "{actual:?}");
}

#[test]
fn the_transform_inverts_for_every_length_and_chunking() {
    for builder in make_stream_builders() {
        let mut stream = builder.build().unwrap();
        for (len, chunk) in [(0, 1), (1, 1), (3, 2), (8, 8), (9, 1), (64, 7), (1500, 1500)] {
            let (signal, mut actual) = (make_noise(len), Vec::new());
            for chunk in signal.chunks(chunk) {
                actual.extend(get_values(
                    stream.push(&[make_tensor(&[1, chunk.len()], chunk).view()]),
                    0,
                ));
            }
            actual.extend(get_values(stream.finish(), 0));
            assert_doubled(&actual, &signal);
            stream.reset();
        }
    }
}

#[test]
fn filter_has_exactly_the_minimal_delay() {
    let plain = [load_doubling_model("1 T").stream(), load_stateful_doubling_model("1 6").stream()];
    let delays = [15, 15, 15, 14, 15, 23, 23, 0, 5];
    for (builder, delay) in make_stream_builders().into_iter().chain(plain).zip(delays) {
        let (mut filter, signal) = (builder.filter(10).unwrap(), make_noise(200));
        assert_eq!(filter.delay(), delay);
        for block in [1, 10, 7, 64] {
            let mut actual = vec![f32::NAN; signal.len()];
            for (input, output) in signal.chunks(block).zip(actual.chunks_mut(block)) {
                filter.process(input, output).unwrap();
            }
            assert!(actual[..delay].iter().all(|&sample| sample == 0.0));
            assert_doubled(&actual[delay..], &signal[..signal.len() - delay]);
            filter.reset();
        }
    }
}

#[test]
fn filter_separates_channels() {
    let spectral = load_doubling_model("2 T 9 2").stream().stft(Stft::new(16, 4));
    for builder in
        [load_doubling_model("1 2 T").stream(), load_doubling_model("T 2").stream(), spectral]
    {
        let (mut filter, signal) = (builder.filter(8).unwrap(), make_noise(100));
        let (mut actual, delay) = (vec![0.0; 100], filter.delay());
        let error =
            assert_error_contains(filter.process(&signal[1..], &mut actual), &["2 channels"]);
        assert!(matches!(error, Error::Input(_)));
        filter.process(&signal, &mut actual).unwrap();
        for (actual, signal) in actual.chunks(50).zip(signal.chunks(50)) {
            assert_doubled(&actual[delay..], &signal[..50 - delay]);
        }
    }
}

#[test]
fn invalid_stft_settings_are_named() {
    let with = |stft: Stft| load_doubling_model("1 T 9 2").stream().stft(stft).build();
    assert_error_contains(with(Stft::new(512, 256)), &["[1, frames, 9, 2]", "257 bins"]);
    assert_error_contains(with(Stft::new(16, 4).layout("bftc")), &["bftc"]);
    assert_error_contains(with(Stft::new(16, 16)), &["gaps"]);
    assert_error_contains(with(Stft::new(16, 0)), &["hop"]);
    assert_error_contains(
        with(Stft::new(16, 4).window(Window::Custom(vec![1.0; 17]))),
        &["at most 16"],
    );
    assert_error_contains("blackman".parse::<Window>(), &["sqrt-hann"]);
    assert_error_contains(
        load_doubling_model("1 T 257").stream().filter(8),
        &["not a waveform", "STFT"],
    );
    let mut stream = with(Stft::new(16, 4)).unwrap();
    assert_error_contains(
        stream.push(&[make_tensor(&[2], &[0.0; 2]).view()]),
        &["float32[1, samples]"],
    );
}
