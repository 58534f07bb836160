//! What must hold on every processor. `.ci/cross` runs this on emulated ones.

use std::time::Duration;

use pulsenn::{Model, TensorView, survey};

fn get_example_path(name: &str) -> String {
    format!("{}/../../examples/denoise/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn read_samples(name: &str) -> Vec<f32> {
    let reader = hound::WavReader::open(get_example_path(name)).unwrap();
    reader.into_samples::<i16>().map(|sample| f32::from(sample.unwrap()) / 32768.0).collect()
}

/// A test of a feature that is absent would pass, so `PULSENN_EXPECT` can name what must be there.
#[test]
fn the_expected_instruction_set_is_chosen() {
    let chosen = Model::load(get_example_path("model.onnx")).unwrap().instruction_set();
    assert!(survey::instruction_sets().contains(&chosen));
    if let Ok(expected) = std::env::var("PULSENN_EXPECT") {
        assert_eq!(chosen, expected);
    }
}

#[test]
fn every_kernel_is_correct_and_large_gemms_use_the_accelerator() {
    for trial in survey::run(Duration::ZERO).unwrap() {
        assert!(trial.passed, "{trial:?}");
        let (name, has_blas) = match trial.instruction_set.strip_suffix("+blas") {
            Some(name) => (name, true),
            None => (trial.instruction_set, false),
        };
        let has_sme = name.starts_with("sme");
        let backend = match trial.case.as_str() {
            "matrix, f16" | "vector, f16" if name == "sme-f16f16" => "SME, fp16 accumulation",
            "matrix, f16" | "vector, f16" if has_sme => "SME, f32 accumulation",
            "matrix, f16" | "vector, f16" if ["dotprod", "i8mm"].contains(&name) => {
                "NEON, fp16 accumulation"
            }
            "matrix" | "matrix, f16" | "matrix by itself" | "attention" if has_blas => "BLAS",
            "matrix" | "vector" | "matrix by itself" if has_sme => "SME",
            "matrix" | "vector" | "matrix by itself" | "small matrix" | "attention" => "",
            _ => continue,
        };
        assert_eq!(trial.step.split_once(" on ").unwrap_or_default().1, backend, "{trial:?}");
    }
}

#[test]
fn denoiser_matches_the_stored_audio() {
    let (noisy, expected) = (read_samples("noisy.wav"), read_samples("denoised.wav"));
    let mut stream = Model::load(get_example_path("model.onnx")).unwrap().stream().build().unwrap();
    let (mut clean, mut rest) = (Vec::<f32>::new(), &noisy[..]);
    for len in [100, 128, 4096].into_iter().cycle() {
        let Some(chunk) = rest.split_off(..len.min(rest.len())).filter(|chunk| !chunk.is_empty())
        else {
            break;
        };
        let ready = stream.push(&[TensorView::new(&[1, chunk.len()], chunk).unwrap()]).unwrap();
        clean.extend(ready.get(0).unwrap().as_slice::<f32>().unwrap());
    }
    clean.extend(stream.finish().unwrap().get(0).unwrap().as_slice::<f32>().unwrap());
    assert_eq!(clean.len(), expected.len());
    let max_error = clean.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
    // The file's own rounding is half a step.
    assert!(max_error.unwrap() * 32768.0 < 0.55, "off by {max_error:?}");
}
