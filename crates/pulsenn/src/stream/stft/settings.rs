//! The settings of a short-time Fourier transform.

use std::f64::consts::TAU;
use std::str::FromStr;

use crate::{Error, Result};

/// The longest frame, in samples.
const MAX_SIZE: usize = 1 << 20;
/// The least that overlapping squared windows may add up to, relative to their greatest sum.
const MIN_OVERLAP: f32 = 1e-6;

/// The weights of a frame's samples. Named windows are periodic, as PyTorch's are.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Window {
    /// `"hann"`.
    #[default]
    Hann,
    /// `"sqrt-hann"`, the square root of that.
    SqrtHann,
    /// `"hamming"`.
    Hamming,
    /// `"vorbis"`.
    Vorbis,
    /// `"rectangular"`.
    Rectangular,
    /// Any weights. Fewer than a frame has are centred in it.
    Custom(Vec<f32>),
}

impl FromStr for Window {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "hann" => Self::Hann,
            "sqrt-hann" => Self::SqrtHann,
            "hamming" => Self::Hamming,
            "vorbis" => Self::Vorbis,
            "rectangular" => Self::Rectangular,
            _ => {
                return Err(Error::Input(format!(
                    "the window must be hann, sqrt-hann, hamming, vorbis or rectangular, got {name:?}"
                )));
            }
        })
    }
}

/// How a model's spectra come from a waveform: as `torch.stft` makes them with its defaults, which
/// centre the first frame on the first sample by reflection and do not normalise.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Stft {
    pub(super) size: usize,
    pub(super) hop: usize,
    window: Window,
    pub(super) layout: Option<String>,
    pub(super) mask: bool,
}

impl Stft {
    /// Frames of `size` samples, one for every `hop`, under a Hann window.
    pub fn new(size: usize, hop: usize) -> Self {
        Self { size, hop, window: Window::Hann, layout: None, mask: false }
    }

    /// The window, both before the transform and after its inverse.
    pub fn window(self, window: Window) -> Self {
        Self { window, ..self }
    }

    /// One letter for each axis of the model's input: `t` for frames, `f` for bins, `c` for the real
    /// and imaginary parts, `b` for channels and `1` for any other axis, as in `"bftc"`. Without `c`
    /// the model takes magnitudes. After a `:` come the output's axes, where they differ. The default
    /// follows from the shapes, if they are unambiguous.
    pub fn layout(self, layout: &str) -> Self {
        Self { layout: Some(layout.into()), ..self }
    }

    /// Whether the model's output multiplies the spectrum, in place of being the new one.
    pub fn mask(self, mask: bool) -> Self {
        Self { mask, ..self }
    }

    pub(super) fn get_bin_count(&self) -> usize {
        self.size / 2 + 1
    }

    /// The window's weights, if the transform can be inverted.
    pub(super) fn compute_window(&self) -> Result<Vec<f32>> {
        let Self { size, hop, .. } = *self;
        if !(2..=MAX_SIZE).contains(&size) || !(1..=size).contains(&hop) {
            return Err(Error::Input(format!(
                "a frame has 2 to {MAX_SIZE} samples and a hop from 1 to that size, got {size} and {hop}"
            )));
        }
        let hann = |index: f64| 0.5 - 0.5 * (TAU * index / size as f64).cos();
        let weight = |index: usize| match &self.window {
            Window::Hann => hann(index as f64) as f32,
            Window::SqrtHann => hann(index as f64).sqrt() as f32,
            Window::Hamming => (0.08 + 0.92 * hann(index as f64)) as f32,
            Window::Vorbis => (TAU / 4.0 * hann(index as f64 + 0.5)).sin() as f32,
            Window::Rectangular => 1.0,
            Window::Custom(weights) => {
                let index = index.checked_sub((size - weights.len()) / 2);
                index.and_then(|index| weights.get(index).copied()).unwrap_or(0.0)
            }
        };
        if let Window::Custom(weights) = &self.window
            && (weights.len() > size || !weights.iter().all(|weight| weight.is_finite()))
        {
            return Err(Error::Input(format!("a window has at most {size} finite weights")));
        }
        let weights: Vec<_> = (0..size).map(weight).collect();
        let sum = |index: usize| weights[index..].iter().step_by(hop).map(|w| w * w).sum::<f32>();
        let max_sum = (0..hop).map(sum).fold(0.0, f32::max);
        if (0..hop).any(|index| sum(index) <= MIN_OVERLAP * max_sum) {
            return Err(Error::Input(format!(
                "windows of {size} samples leave gaps at a hop of {hop}: use a shorter hop"
            )));
        }
        Ok(weights)
    }
}
