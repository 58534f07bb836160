//! `pulsenn compress`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use pulsenn::compress::{Compression, Encoding, Narrowed};
use serde_json::{Value, json};

use crate::options::{Options, StreamOptions};
use crate::report::{Report, create_progress_bar, format_number, format_si};
use crate::session::Session;
use crate::stream_config::StreamConfig;
use crate::synthetic_inputs::{InputGenerator, to_views};

#[derive(clap::Args)]
#[command(mut_arg("precision", |arg| arg.hide(true)), mut_arg("threads", |arg| arg.hide(true)))]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// The ONNX file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The encoding of the weights: f16, int8, int4, or palette4 to palette8
    #[arg(long, value_name = "ENCODING")]
    weights: Encoding,
    /// Do not compress the weights whose names contain this text
    #[arg(long, value_name = "TEXT")]
    keep: Vec<String>,
    /// Store the weights in an external file, FILE.data [default: only above 2 GiB]
    #[arg(long)]
    external_data: bool,
}

pub fn run_command(args: &Args) -> Result<()> {
    let mut session = Session::new(&args.options)?;
    let default_options = StreamOptions::default();
    let config = StreamConfig::new(&mut session, &default_options)?;
    let provided = session.read_tensors(&args.options.inputs)?;
    for output_path in [args.output.clone(), args.output.with_added_extension("data")] {
        session.check_not_an_input(&output_path.to_string_lossy(), &output_path)?;
    }
    let (model, has_user_inputs) = (&session.model, !provided.is_empty());
    let has_all_inputs = provided.len() == model.inputs().len();
    let generator = InputGenerator::new(&session, &config, provided);
    let sample = generator
        .generate_inputs(config.build_stream(model).ok().as_ref(), None)
        .and_then(|sample| {
            if !has_all_inputs {
                model
                    .run(&to_views(&sample))
                    .map_err(|error| generator.annotate_error(error.into()))?;
            }
            Ok(sample)
        });
    // A failure on purely synthetic inputs does not prevent the compression.
    let sample = if has_user_inputs { Ok(sample?) } else { sample };

    let inputs = sample.as_deref().map(to_views);
    let mut compression = Compression::new(args.weights).external_data(args.external_data);
    compression = args.keep.iter().fold(compression, Compression::keep);
    if let Ok(inputs) = &inputs {
        compression = compression.sample(inputs);
    }
    let progress = create_progress_bar(Some(1), "bytes")?;
    let result =
        compression.write(&session.model_path, &args.output, move |completed, total| {
            progress.set_length(total);
            progress.set_position(completed);
        })?;

    let mut report = Report::default();
    let [before, after] = [result.bytes_before, result.bytes_after].map(|bytes| bytes as f64);
    let percent_saved = format_number(100.0 * (1.0 - after / before));
    let sizes = format!("{} to {}", format_si(before, "B"), format_si(after, "B"));
    report.add_line("size", format!("{sizes} ({percent_saved}% saved)"));
    report.add_field("bytes_before", result.bytes_before);
    report.add_field("bytes_after", result.bytes_after);
    let data_file = result.data_file.map(|file| file.display().to_string());
    data_file.iter().for_each(|file| report.add_line("data", file));
    report.add_field("data_file", data_file);
    describe_weights(&mut report, &result.weights);

    const ERROR_LABEL: &str = "output error";
    for (name, error) in &result.errors {
        report.add_line(ERROR_LABEL, format!("{name}: {error:.1e}"));
    }
    match &sample {
        Ok(_) if has_all_inputs => {}
        Ok(_) => report.add_line(ERROR_LABEL, "on synthetic inputs; pass real ones with -i"),
        Err(reason) => report.add_line(ERROR_LABEL, format!("not measured: {reason:#}")),
    }
    report.add_field("errors", result.errors.into_iter().collect::<Value>());
    report.add_field("made_up_inputs", !has_all_inputs);
    report.print_report(args.options.json, false)
}

fn describe_weights(report: &mut Report, weights: &[Narrowed]) {
    let mut by_encoding = BTreeMap::<String, Vec<&Narrowed>>::new();
    weights
        .iter()
        .for_each(|weight| by_encoding.entry(weight.stored_as()).or_default().push(weight));
    for (encoding, group) in by_encoding {
        let worst =
            group.iter().filter(|x| x.error > 0.0).max_by(|a, b| a.error.total_cmp(&b.error));
        let worst = worst.map(|x| format!(", with errors up to {:.1e} ({})", x.error, x.name));
        report.add_line(
            "weights",
            format!("{} as {encoding}{}", group.len(), worst.unwrap_or_default()),
        );
    }
    let to_json = |weight: &Narrowed| {
        let Narrowed { name, shape, error, .. } = weight;
        json!({"name": name, "shape": shape, "encoding": weight.stored_as(), "error": error})
    };
    report.add_field("weights", weights.iter().map(to_json).collect::<Value>());
}
