//! The Rust snippets of the docs. `python/tests/test_docs.py` checks that they are all here.

use pulsenn::{Device, Error, Model, Result, Stft, Window};
use pulsenn_testing::ModelBuilder;

use crate::make_tensor;

fn load_negation_model(shape: &str) -> Model {
    ModelBuilder::default().input("x", shape).output("y", shape).node("y = Neg x").load()
}

#[test]
fn readme_snippet_runs() -> Result<()> {
    // No other test of this program has a relative path.
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).unwrap();
    let model = pulsenn::Model::load("examples/denoise/model.onnx")?;
    let mut stream = model.stream().build()?;
    let ready = stream.push(&[pulsenn::TensorView::new(&[1, 128], &[0.0f32; 128])?])?;
    assert_eq!(ready.get(0).unwrap().shape()[0], 1);
    Ok(())
}

#[test]
fn constant_snippet_runs() -> Result<()> {
    let builder =
        ModelBuilder::default().input("spec", "1 T 2").input("speaker", "2").output("y", "1 T 2");
    let model = builder.node("y = Add spec speaker").load();
    let (speaker, chunk) = (make_tensor(&[2], &[10.0, 20.0]), make_tensor(&[1, 1, 2], &[1.0, 2.0]));
    let mut stream = model.stream().axis("spec", 1).constant("speaker", speaker).build()?;
    let ready = stream.push(&[chunk.view()])?; // borrows the stream's buffers
    assert_eq!(crate::get_values(Ok(ready), 0), [11.0, 22.0]);
    Ok(())
}

#[test]
fn batch_snippet_runs() -> Result<()> {
    let (model, a, b) =
        (load_negation_model("1 T"), make_tensor(&[1, 1], &[1.0]), make_tensor(&[1, 1], &[2.0]));
    let mut batch = model.stream().build()?.batch(64)?;
    batch.push(&[(3, &[a.view()]), (7, &[b.view()])])?;
    let ready = batch.ready(3)?;
    assert_eq!(crate::get_values(Ok(ready), 0), [-1.0]);
    Ok(())
}

#[test]
fn stft_snippet_runs() -> Result<()> {
    let model = load_negation_model("1 257 T 2");
    let mut stream = model.stream().stft(Stft::new(512, 256).window(Window::SqrtHann)).build()?;
    let samples =
        crate::get_values(stream.push(&[make_tensor(&[1, 2048], &[0.5; 2048]).view()]), 0);
    assert!((samples[1000] + 0.5).abs() < 1e-5);
    Ok(())
}

#[test]
fn filter_snippet_runs() -> Result<()> {
    struct Host(usize);
    impl Host {
        fn set_latency(&mut self, samples: usize) {
            self.0 = samples;
        }
    }
    let (model, mut host, input, output) =
        (load_negation_model("1 T"), Host(9), &[1.0, 2.0], &mut [0.0; 2]);
    let mut filter = model.stream().filter(512)?; // blocks of up to 512 run as one push
    host.set_latency(filter.delay());
    filter.process(input, output)?; // channels one after the other
    assert_eq!((host.0, *output), (0, [-1.0, -2.0]));
    Ok(())
}

#[test]
fn gpu_snippet_reports_a_missing_model() {
    let load = || -> Result<Model> {
        let model = Model::options().device(Device::Gpu).load("resnet50.onnx")?;
        Ok(model)
    };
    assert!(matches!(load(), Err(Error::Invalid(_) | Error::Device(_) | Error::Unsupported(_))));
}
