//! The command-line options that several subcommands share, and their value parsers.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use pulsenn::{Stft, Window};

use crate::file::audio::MAX_SAMPLE_RATE;
use crate::file::raw::SampleFormat;

/// Upper limit of a size on the command line, and of a synthetic tensor's element count.
pub const MAX_SIZE: usize = 1 << 28;

#[derive(clap::Args)]
pub struct Options {
    /// An ONNX file, or hf:OWNER/REPO/FILE for one on the Hugging Face Hub
    pub model: PathBuf,
    /// An .npy, .npz or audio file, a number or list such as 3 or [1,2], or - for standard input
    #[arg(short, long = "input", value_name = "[NAME=]FILE")]
    pub inputs: Vec<String>,
    /// The size of a symbolic dim that no input file determines
    #[arg(long = "dim", value_name = "NAME=SIZE", value_parser = parse_pair::<Count>)]
    pub dims: Vec<(String, Count)>,
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,
    /// The number of threads for large steps
    #[arg(long, value_name = "N", default_value = "1")]
    pub threads: NonZeroUsize,
    /// The lowest precision allowed for weights and matrix multiplications: f32, f16, bf16 or int8
    #[arg(long, value_name = "TYPE", default_value = "f32")]
    pub precision: pulsenn::Precision,
    /// The device that runs the model: cpu or gpu
    #[arg(long, value_name = "DEVICE", default_value = "cpu")]
    pub device: pulsenn::Device,
    /// The model's sample rate [default: its sample_rate metadata, else the file's]
    #[arg(long, value_name = "HZ", value_parser = parse_sample_rate, help_heading = "Audio")]
    pub rate: Option<u32>,
    /// Convert audio to the model's sample rate
    #[arg(long, help_heading = "Audio")]
    pub resample: bool,
    /// Downmix audio to mono, and copy it to each of the model's channels
    #[arg(long, help_heading = "Audio")]
    pub remix: bool,
    /// The sample format of raw audio and of output WAV files
    #[arg(long, value_name = "FORMAT", default_value = "f32", help_heading = "Audio")]
    pub sample_format: SampleFormat,
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Streaming")]
pub struct StreamOptions {
    /// The time axis of an input [default: its only symbolic axis that is not a batch axis]
    #[arg(long = "axis", value_name = "INPUT=AXIS", value_parser = parse_pair::<usize>)]
    pub axes: Vec<(String, usize)>,
    /// An input that is constant for the whole stream
    #[arg(long = "constant", value_name = "INPUT=FILE")]
    pub constants: Vec<String>,
    /// A state input and output of a stateful model [default: ports that are paired by name]
    #[arg(long = "state", value_name = "INPUT=OUTPUT", value_parser = parse_pair::<String>)]
    pub states: Vec<(String, String)>,
    /// The initial value of a state [default: zeros]
    #[arg(long, value_name = "INPUT=FILE")]
    pub initial: Vec<String>,
    /// Frames of the first streamed input per push [default: the model's hop]
    #[arg(long, value_name = "FRAMES")]
    pub chunk: Option<Count>,
    /// Frames per second, for an input that is not a waveform
    #[arg(long, value_name = "HZ", value_parser = parse_positive)]
    pub frame_rate: Option<f64>,
    /// Wrap a spectrum model in an STFT and its inverse, so that it processes waveforms
    #[arg(long, value_name = "SIZE,HOP", value_parser = parse_stft, help_heading = "Spectrum models")]
    pub stft: Option<Stft>,
    /// The STFT window: hann, sqrt-hann, hamming, vorbis or rectangular [default: hann]
    #[arg(long, requires = "stft", help_heading = "Spectrum models")]
    pub window: Option<Window>,
    /// One letter per axis, as in bftc: b channels, f bins, t frames, c real and imaginary, or 1
    #[arg(long, requires = "stft", help_heading = "Spectrum models")]
    pub layout: Option<String>,
    /// The model's output is a mask that multiplies the spectrum
    #[arg(long, requires = "stft", help_heading = "Spectrum models")]
    pub mask: bool,
}

/// An integer in `1..=MAX_SIZE`.
#[derive(Clone, Copy)]
pub struct Count(pub usize);

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = text.parse().ok().filter(|count| (1..=MAX_SIZE).contains(count));
        count.map(Count).ok_or_else(|| format!("expected an integer from 1 to {MAX_SIZE}"))
    }
}

fn parse_stft(text: &str) -> Result<Stft, String> {
    let (size, hop) = text.split_once(',').ok_or("expected a size and a hop, as in 512,256")?;
    Ok(Stft::new(size.parse::<Count>()?.0, hop.parse::<Count>()?.0))
}

fn parse_pair<T: FromStr<Err: ToString>>(text: &str) -> Result<(String, T), String> {
    let (name, value) = text.rsplit_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.parse().map_err(|error: T::Err| error.to_string())?))
}

pub fn parse_sample_rate(text: &str) -> Result<u32, String> {
    let rate = text.trim().parse().ok().filter(|rate| (1..=MAX_SAMPLE_RATE).contains(rate));
    rate.ok_or_else(|| format!("expected an integer from 1 to {MAX_SAMPLE_RATE}"))
}

pub fn parse_positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number: &f64| number.is_normal() && *number > 0.0);
    number.ok_or_else(|| "expected a number greater than 0".into())
}
