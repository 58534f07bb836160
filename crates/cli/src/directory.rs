//! Runs a subcommand on each file of an input directory.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pulsenn::Port;
use serde_json::{Value, json};

use crate::file::audio::detect_format;
use crate::file::byte_stream::ByteStream;
use crate::file::get_extension;
use crate::inputs::split_argument;
use crate::outputs::OutputOptions;
use crate::report::{Report, create_progress_bar};
use crate::session::Session;

/// Files with these extensions are audio inputs, and fail if they are damaged or not supported.
const AUDIO_EXTENSIONS: &str = "3gp aac ac3 aif aifc aiff alac amr ape au awb bwf caf dsf dts eac3 \
    flac gsm m4a m4b mka mp1 mp2 mp3 mp4 mpc oga ogg opus ra rf64 snd sph spx tta voc w64 wav wave \
    weba webm wma wv";

/// A `[NAME=]FILE` argument.
struct PathArgument {
    /// `NAME=`, or an empty string.
    prefix: String,
    path: PathBuf,
}

impl PathArgument {
    fn parse(argument: &str, ports: &[Port]) -> Self {
        let names: Vec<_> = ports.iter().map(|port| port.name.as_str()).collect();
        let (_, path) = split_argument(argument, &names);
        Self { prefix: argument[..argument.len() - path.len()].into(), path: path.into() }
    }

    fn format_with_path(&self, path: &Path) -> String {
        format!("{}{}", self.prefix, path.display())
    }
}

/// Calls `process` with the `--input` arguments and `outputs`, and prints its report. If an input is
/// a directory, calls it for each file in that directory, and continues after failures.
pub fn run_for_each_file(
    session: &mut Session<'_>,
    outputs: &OutputOptions,
    mut process: impl FnMut(&mut Session<'_>, &[String], &OutputOptions) -> Result<Report>,
) -> Result<()> {
    let (options, model) = (session.options, session.model.clone());
    let inputs = options.inputs.iter().map(|text| PathArgument::parse(text, model.inputs()));
    let Some((input_index, input)) = inputs.enumerate().find(|(_, input)| input.path.is_dir())
    else {
        let report = process(session, &options.inputs, outputs)?;
        return report.print_report(options.json, outputs.uses_stdout());
    };
    let output = parse_output_directory(outputs, model.outputs(), &input.path)?;
    let has_single_output = !output.prefix.is_empty() || model.outputs().len() == 1;
    let Listing { files, skipped } = list_directory(&input.path, &output.path, has_single_output)?;
    fs::create_dir_all(&output.path)
        .with_context(|| format!("cannot create the directory {:?}", output.path))?;

    let (sample_rate, input_paths) = (session.sample_rate, session.input_paths.clone());
    let (mut report, mut entries, mut errors) = (Report::default(), Vec::new(), Vec::new());
    let progress = create_progress_bar(Some(files.len() as u64), "files")?;
    for (output_path, input_path) in progress.wrap_iter(files.iter()) {
        (session.sample_rate, session.input_paths) = (sample_rate, input_paths.clone());
        let mut inputs = options.inputs.clone();
        inputs[input_index] = input.format_with_path(input_path);
        let outputs = outputs.with_output(output.format_with_path(output_path));
        let name = input_path.to_string_lossy();
        match process(session, &inputs, &outputs) {
            Ok(file_report) => {
                report.add_line("wrote", format!("{} from {name}", output_path.display()));
                entries.push(json!({"input": name, "report": file_report.into_json()}));
            }
            Err(error) => {
                let message = format!("{name}: {error:#}");
                report.add_line("failed", &message);
                errors.push(message);
                entries.push(json!({"input": name, "error": format!("{error:#}")}));
            }
        }
    }
    for path in &skipped {
        report
            .add_line("skipped", format!("{}: not a visible audio or array file", path.display()));
    }
    report.add_field("files", entries);
    report.add_field("skipped", skipped.iter().map(|x| x.to_string_lossy()).collect::<Value>());
    report.print_report(options.json, false)?;
    if !errors.is_empty() {
        bail!("{} of {} files failed\n{}", errors.len(), files.len(), errors.join("\n"));
    }
    Ok(())
}

/// Returns the only `--output` argument, which must name a directory other than `input_directory`.
fn parse_output_directory(
    outputs: &OutputOptions,
    ports: &[Port],
    input_directory: &Path,
) -> Result<PathArgument> {
    let is_directory = |path: &Path| path != "-" && (path.is_dir() || path.extension().is_none());
    let output = outputs.outputs.first().map(|text| PathArgument::parse(text, ports));
    let Some(output) = output.filter(|x| outputs.outputs.len() == 1 && is_directory(&x.path))
    else {
        usage_error!(
            "{input_directory:?} is a directory, so pass one directory for the results, as in -o \
             results"
        );
    };
    if same_file::is_same_file(input_directory, &output.path).unwrap_or(false) {
        usage_error!(
            "writing to {:?} would overwrite the inputs: choose another path",
            output.path
        );
    }
    Ok(output)
}

struct Listing {
    /// Maps each output path to its input path.
    files: BTreeMap<PathBuf, PathBuf>,
    /// Subdirectories, hidden files and files of other types.
    skipped: Vec<PathBuf>,
}

fn list_directory(
    input_directory: &Path,
    output_directory: &Path,
    has_single_output: bool,
) -> Result<Listing> {
    let (mut files, mut skipped) = (BTreeMap::new(), Vec::new());
    let entries = fs::read_dir(input_directory);
    for entry in entries.with_context(|| format!("cannot read {input_directory:?}"))? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        // A broken link does not exist, and fails as an input.
        let is_ignored =
            name.as_encoded_bytes().starts_with(b".") || (path.exists() && !path.is_file());
        let output_extension = match get_extension(&path).as_str() {
            "npy" if !is_ignored && has_single_output => "npy",
            "npy" | "npz" if !is_ignored => "npz",
            extension if !is_ignored && is_audio_file(&path, extension) => "wav",
            _ => {
                skipped.push(path);
                continue;
            }
        };
        let output_path = output_directory.join(name).with_extension(output_extension);
        if let Some(other) = files.insert(output_path, path.clone()) {
            usage_error!("{other:?} and {path:?} would have results of the same name");
        }
    }
    if files.is_empty() {
        usage_error!("{input_directory:?} contains no audio, .npy or .npz file");
    }
    skipped.sort();
    Ok(Listing { files, skipped })
}

/// Whether `path` is audio, by its lower-case `extension` or else by its contents.
fn is_audio_file(path: &Path, extension: &str) -> bool {
    let detect = || detect_format(&mut ByteStream::from_file(File::open(path)?)?);
    AUDIO_EXTENSIONS.split(' ').any(|known| known == extension) || matches!(detect(), Ok(Some(_)))
}
