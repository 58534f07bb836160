//! Runs every subcommand on the example model. Tests with other models are in `python/tests`.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

fn get_example_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/denoise").join(name)
}

fn create_command(command: &str, model: &Path, options: &[&str]) -> Command {
    let mut program = Command::new(env!("CARGO_BIN_EXE_pulsenn"));
    program.arg(command).arg(model).args(options);
    program
}

fn capture_stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn run_json(command: &str, options: &[&str]) -> Value {
    let text = capture_stdout(
        create_command(command, &get_example_path("model.onnx"), options).arg("--json"),
    );
    serde_json::from_str(&text).unwrap()
}

fn read_samples(path: &Path) -> Vec<f64> {
    let mut reader = hound::WavReader::open(path).unwrap();
    assert_eq!((reader.spec().sample_rate, reader.spec().channels), (16000, 1));
    match reader.spec().sample_format {
        hound::SampleFormat::Int => reader.samples::<i16>().map(|x| x.unwrap().into()).collect(),
        hound::SampleFormat::Float => reader.samples::<f32>().map(|x| x.unwrap().into()).collect(),
    }
}

/// Runs `command` on the noisy example. Returns the output samples and the text report.
fn denoise_example(command: &str, options: &[&str]) -> (Vec<f64>, String) {
    let directory = tempfile::tempdir().unwrap();
    let mut program =
        create_command(command, &get_example_path("model.onnx"), &["-o", "clean.wav", "-i"]);
    let text = capture_stdout(
        program.arg(get_example_path("noisy.wav")).args(options).current_dir(&directory),
    );
    assert_eq!(directory.path().read_dir().unwrap().count(), 1, "no temporary file is left");
    (read_samples(&directory.path().join("clean.wav")), text)
}

fn dot_product(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn assert_close(actual: &[f64], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len());
    let difference: Vec<_> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
    let error = (dot_product(&difference, &difference) / dot_product(expected, expected)).sqrt();
    assert!(error < 1e-5, "relative error {error}");
}

/// The scale-invariant signal-to-distortion ratio, in decibels.
fn compute_si_sdr(estimate: &[f64], speech: &[f64]) -> f64 {
    let [estimate, speech] = [estimate, &speech[..estimate.len()]].map(|signal| {
        let mean = signal.iter().sum::<f64>() / signal.len() as f64;
        signal.iter().map(|x| x - mean).collect::<Vec<_>>()
    });
    let target_energy = dot_product(&estimate, &speech).powi(2) / dot_product(&speech, &speech);
    10.0 * (target_energy / (dot_product(&estimate, &estimate) - target_energy)).log10()
}

#[test]
fn stream_matches_whole_run_and_removes_noise() {
    let ((streamed, text), (whole, _)) =
        (denoise_example("stream", &[]), denoise_example("run", &[]));
    assert_close(&streamed, &whole);

    let (noisy, speech) = (
        read_samples(&get_example_path("noisy.wav")),
        read_samples(&get_example_path("speech.wav")),
    );
    assert_eq!(streamed.len(), noisy.len() / 128 * 128);
    let gain = compute_si_sdr(&streamed, &speech) - compute_si_sdr(&noisy, &speech);
    assert!(gain >= 6.0, "gain of {gain} dB");

    let find_line = |label| text.lines().find(|line| line.starts_with(label)).unwrap_or_default();
    assert!(find_line("latency").ends_with(" ms)"), "{text}");
    assert!(find_line("real-time factor").ends_with("x real time)"), "{text}");
}

#[test]
#[ignore = "needs a GPU"]
#[cfg(feature = "gpu")]
fn gpu_stream_matches_cpu_run() {
    let on_gpu = ["--device", "gpu"];
    assert_close(&denoise_example("stream", &on_gpu).0, &denoise_example("run", &[]).0);
    let split = &run_json("inspect", &on_gpu)["split"];
    assert!(
        split["gpu_steps"].as_u64() > Some(0) && split["cpu_steps"] == Value::Array(Vec::new())
    );
}

#[test]
#[cfg(all(feature = "gpu", target_os = "linux"))]
fn missing_or_software_gpu_is_an_error() {
    let assert_fails = |command: &mut Command, expected_text: &str| {
        let output = command.env_remove("PULSENN_SOFTWARE_GPU").output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(expected_text), "{message}");
    };
    let inspect =
        || create_command("inspect", &get_example_path("model.onnx"), &["--device", "gpu"]);
    assert_fails(
        inspect().env("VK_DRIVER_FILES", "absent.json").env("VK_ICD_FILENAMES", "absent.json"),
        "no GPU adapter",
    );
    if std::env::var("VK_ICD_FILENAMES").is_ok_and(|driver| driver.contains("lvp_icd")) {
        assert_fails(&mut inspect(), "PULSENN_SOFTWARE_GPU=1");
    }
}

#[test]
fn inspect_finds_the_time_axis_and_the_latency() {
    let report = run_json("inspect", &[]);
    assert_eq!(report["inputs"][0]["shape"], serde_json::json!([1, "samples"]));
    assert_eq!(report["operators"]["GRU"], 2);
    assert_eq!(report["stream_inputs"][0]["axis"], 1);
    let output = &report["stream_outputs"][0];
    let frames = output["latency_frames"].as_f64().unwrap();
    assert!((128.0..=256.0).contains(&frames), "a window of 256 with a hop of 128: {frames}");
    assert_eq!(output["latency_ms"], frames / 16.0);
    assert!(report["state_bytes"].as_u64() > Some(0));
}

#[test]
fn check_passes_both_comparisons() {
    let report = run_json("check", &["--steps", "24"]);
    for comparison in ["reference", "streamed"] {
        assert!(report[comparison]["errors"]["clean"].as_f64().unwrap() < 1e-5, "{report}");
    }
}

#[test]
fn bench_reports_ordered_times_and_a_profile() {
    for (options, mode) in
        [(&[][..], "stream"), (&["--paced"], "paced"), (&["--whole", "--steps", "4"], "whole")]
    {
        let report = run_json("bench", &[options, &["--seconds", "0.05", "--profile"]].concat());
        assert_eq!(report["mode"], mode);
        let times = ["median", "p99", "worst"].map(|key| report[format!("{key}_seconds")].as_f64());
        assert!(times[0] > Some(0.0) && times.is_sorted(), "{report}");
        assert!(!report["steps"].as_array().unwrap().is_empty());
    }
}

#[test]
fn bench_checks_the_kernels_without_a_model() {
    let bench = |options: &[&str]| create_command("bench", Path::new("--json"), options);
    let text = capture_stdout(&mut bench(&["--kernels", "--seconds", "0.01"]));
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(report["passed"], true);
    assert!(report["kernels"][0]["seconds"].as_f64() > Some(0.0), "{report}");
    for invalid_options in [&[][..], &["--kernels", "model.onnx"]] {
        assert_eq!(bench(invalid_options).output().unwrap().status.code(), Some(2));
    }
}

#[test]
fn failures_and_usage_errors_have_distinct_exit_statuses() {
    let directory = tempfile::tempdir().unwrap();
    let (model, get_path) = (get_example_path("model.onnx"), |name| directory.path().join(name));
    std::fs::copy(get_example_path("noisy.wav"), get_path("in.wav")).unwrap();
    std::fs::write(get_path("cut.onnx"), &std::fs::read(&model).unwrap()[..5000]).unwrap();
    let cases: [(&Path, &[&str], i32, &str); 7] = [
        (&get_path("absent.onnx"), &["-i", "in.wav"], 1, "absent.onnx"),
        (&get_path("cut.onnx"), &["-i", "in.wav"], 1, "cut"),
        (&model, &["-i", "absent.wav", "-o", "out.wav"], 1, "absent.wav"),
        (&model, &["-i", "nosy=in.wav", "-o", "out.wav"], 2, "[\"noisy\"]"),
        (&model, &["-i", "in.wav", "-o", "./in.wav"], 2, "overwrite"),
        (&model, &["-i", "in.wav", "-o", "out.wav", "--rate", "8000"], 2, "--resample"),
        (&model, &["--loud"], 2, "--loud"),
    ];
    for command in ["run", "stream"] {
        for (model, options, status, expected_text) in cases {
            let output =
                create_command(command, model, options).current_dir(&directory).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.code(), Some(status), "{message}");
            assert!(message.contains(expected_text) && output.stdout.is_empty(), "{message}");
        }
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 2, "nothing was written");
}
