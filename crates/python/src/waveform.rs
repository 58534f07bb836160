//! Waveform streams: the STFT around a spectrum model, and block processing for plug-in hosts.

use std::sync::Mutex;

use pulsenn::{DType, Tensor, Window};
use pyo3::prelude::*;

use crate::array::{ContiguousArray, into_numpy};
use crate::error::{InputError, to_py_err};
use crate::model::extract_count;
use crate::stream::try_lock;

/// The STFT that computes a model's input from a waveform, as `torch.stft` does by default.
///
/// `window` is "hann", "sqrt-hann", "hamming", "vorbis", "rectangular" or an array. `layout` has one
/// letter per axis of the model's input, as in "bftc": channels, bins, frames, and real and imaginary
/// parts, or `1`. With `mask`, the model's output multiplies the spectrum.
#[pyclass(module = "pulsenn", frozen)]
pub struct Stft(pub pulsenn::Stft);

#[pymethods]
impl Stft {
    #[new]
    #[pyo3(signature = (size, hop, *, window = None, layout = None, mask = false))]
    fn new(
        size: &Bound<'_, PyAny>,
        hop: &Bound<'_, PyAny>,
        window: Option<&Bound<'_, PyAny>>,
        layout: Option<&str>,
        mask: bool,
    ) -> PyResult<Self> {
        let mut stft =
            pulsenn::Stft::new(extract_count("size", size)?, extract_count("hop", hop)?).mask(mask);
        if let Some(window) = window {
            stft = stft.window(match window.extract::<&str>() {
                Ok(name) => name.parse().map_err(to_py_err)?,
                Err(_) => {
                    let weights =
                        ContiguousArray::new("window", window, DType::F32)?.view()?.to_tensor();
                    Window::Custom(weights.to_f64s().into_iter().map(|w| w as f32).collect())
                }
            });
        }
        Ok(Self(layout.into_iter().fold(stft, pulsenn::Stft::layout)))
    }

    fn __repr__(&self) -> String {
        format!("<{:?}>", self.0)
    }
}

/// Returns an output block for each input block, with a constant `delay`. See `Stream.filter`.
#[pyclass(module = "pulsenn", frozen)]
pub struct Filter(pub Mutex<pulsenn::Filter>);

#[pymethods]
impl Filter {
    /// The delay of the output in samples. That many initial samples are zero.
    #[getter]
    fn delay(&self) -> PyResult<usize> {
        Ok(try_lock(&self.0)?.delay())
    }

    /// Takes `float32[channels, samples]`, or `[samples]` of one channel, and returns as many.
    fn process<'py>(&self, block: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, filter) = (block.py(), &mut *try_lock(&self.0)?);
        let block = ContiguousArray::new("block", block, DType::F32)?.view()?.to_tensor();
        let (input_channels, output_channels) = (filter.input_channels(), filter.output_channels());
        let (input, shape) = match (block.as_slice::<f32>(), block.shape()) {
            (Some(input), &[len]) if (input_channels, output_channels) == (1, 1) => {
                (input, vec![len])
            }
            (Some(input), &[len]) if input_channels == 1 => (input, vec![output_channels, len]),
            (Some(input), &[channels, len]) if channels == input_channels => {
                (input, vec![output_channels, len])
            }
            _ => {
                return Err(InputError::new_err(format!(
                    "a block must be float32 samples of {input_channels} channel(s), got {}",
                    block.ty()
                )));
            }
        };
        let mut output = vec![0.0; shape.iter().product()];
        py.detach(|| filter.process(input, &mut output)).map_err(to_py_err)?;
        Ok(into_numpy(py, Tensor::from_elements(&shape, output))?.into_any())
    }

    /// Resets the state, to start a new signal.
    fn reset(&self) -> PyResult<()> {
        try_lock(&self.0)?.reset();
        Ok(())
    }

    fn __repr__(&self) -> PyResult<String> {
        Ok(format!("<Filter with a delay of {} samples>", self.delay()?))
    }
}
