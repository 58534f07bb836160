//! Streams of models that compute a length in floating point.

use pulsenn::{Model, Result, Tensor};
use pulsenn_testing::ModelBuilder;

/// A model with the nodes `lines`, in which `n` is the length of the input `x`.
fn load_model(constants: &[(&str, &[i64])], lines: &[&str]) -> Model {
    let mut builder = ModelBuilder::default().input("x", "T").output("y", "U");
    for (name, get_values) in constants {
        builder = builder.int64_initializer(name, get_values);
    }
    ["n = Shape x"].iter().chain(lines).fold(builder, |builder, line| builder.node(line)).load()
}

/// The output of a stream of `read_samples`, after asserting that an offline run gives `expected_len`.
fn stream_samples(model: &Model, samples: &[f32], expected_len: usize) -> Result<Vec<f32>> {
    let offline = model.run(&[Tensor::vector(samples).view()]).unwrap().remove(0);
    assert_eq!(offline.shape(), [expected_len]);
    let (mut stream, mut output) = (model.stream().build().unwrap(), Vec::new());
    for chunk in samples.chunks(4410) {
        let ready = stream.push(&[Tensor::vector(chunk).view()]).unwrap();
        output.extend_from_slice(ready.get(0).unwrap().as_slice::<f32>().unwrap());
    }
    output.extend_from_slice(stream.finish()?.get(0).unwrap().as_slice::<f32>().unwrap());
    assert!(offline.as_slice::<f32>().unwrap() == output);
    Ok(output)
}

fn generate_ramp(len: usize) -> Vec<f32> {
    (0..len).map(|index| index as f32).collect()
}

#[test]
fn resampler_streams_with_the_f32_output_length() {
    let constants: [(&str, &[i64]); 6] = [
        ("zero", &[0]),
        ("new_rate", &[160]),
        ("old_rate", &[441]),
        ("pads", &[0, 441]),
        ("signal_shape", &[1, 1, -1]),
        ("flat_shape", &[-1]),
    ];
    let lines = [
        "padded = Pad x pads",
        "signal = Reshape padded signal_shape",
        "pooled = MaxPool signal kernel_shape=441, strides=441,",
        "frames = Transpose pooled perm=0,2,1",
        "phases = Expand frames new_rate",
        "resampled = Reshape phases flat_shape",
        "scaled = Mul n new_rate",
        "dividend = Cast scaled to=1",
        "divisor = Cast old_rate to=1",
        "quotient = Div dividend divisor",
        "rounded = Ceil quotient",
        "length = Cast rounded to=7",
        "y = Slice resampled zero length",
    ];
    let model = load_model(&constants, &lines);
    // Exact arithmetic gives 65560 for the last length.
    for (len, expected_len) in [(1000, 363), (4410, 1600), (180_697, 65_559)] {
        assert_eq!(
            stream_samples(&model, &generate_ramp(len), expected_len).unwrap().len(),
            expected_len
        );
    }
}

#[test]
fn stream_fails_to_finish_only_where_rounding_changes_a_length() {
    let lines = [
        "dividend = Cast n to=10",
        "divisor = Cast hop to=10",
        "quotient = Div dividend divisor",
        "rounded = Ceil quotient",
        "frame_count = Cast rounded to=7",
        "padded_length = Mul frame_count hop",
        "extra = Sub padded_length n",
        "pads = Concat zero extra axis=0",
        "y = Pad x pads",
    ];
    let model = load_model(&[("zero", &[0]), ("hop", &[4])], &lines);
    for (len, expected_len) in [(10, 12), (2047, 2048), (5003, 5004)] {
        assert_eq!(
            stream_samples(&model, &generate_ramp(len), expected_len).unwrap().len(),
            expected_len
        );
    }
    // In fp16, 5001 rounds to 5000.
    let error = stream_samples(&model, &generate_ramp(5001), 5000).unwrap_err();
    assert!(error.to_string().contains("float_rounding_error"), "{error}");
}
