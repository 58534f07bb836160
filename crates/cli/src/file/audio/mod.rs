//! Decodes audio files. Symphonia decodes all codecs, but it skips damaged data, trusts estimated
//! lengths and ignores edit lists. Each submodule adds what its format needs to return every sample
//! or an error.

#[cfg(feature = "codecs")]
mod container;
mod decoder;
mod detect;
#[cfg(feature = "codecs")]
mod flac;
#[cfg(feature = "codecs")]
mod mp3;
#[cfg(feature = "codecs")]
mod mp4;
#[cfg(feature = "codecs")]
mod ogg;
mod pcm;
mod source;

use anyhow::{Error, Result, anyhow, bail};

pub use self::detect::{AudioFormat, detect_format};
pub use self::source::AudioSource;
use super::byte_stream::ByteStream;

/// The highest sample rate of any common format. It bounds the resampler's memory.
pub const MAX_SAMPLE_RATE: u32 = 768_000;

#[derive(Clone, Copy, PartialEq)]
pub struct AudioSpec {
    pub sample_rate: u32,
    pub channel_count: usize,
}

/// The decoded samples of one audio file.
pub trait AudioReader {
    fn spec(&self) -> AudioSpec;
    /// The number of frames that the header declares, if any.
    fn declared_frames(&self) -> Option<u64>;
    /// Returns any number of interleaved frames, or `None` at the end.
    fn read_samples(&mut self) -> Result<Option<Vec<f32>>>;
}

/// Reads the header of `stream`, whose format is detected from its contents.
pub fn open_audio(mut stream: ByteStream) -> Result<Box<dyn AudioReader>> {
    detect::skip_id3_tags(&mut stream)?;
    Ok(match detect_format(&mut stream)? {
        Some(AudioFormat::Wav) => Box::new(pcm::PcmReader::open_wav(stream)?),
        Some(AudioFormat::Aiff) => Box::new(pcm::PcmReader::open_aiff(stream)?),
        Some(AudioFormat::Unsupported(name)) => {
            bail!("it is {name}, which is not supported: convert it to WAV or FLAC")
        }
        #[cfg(feature = "codecs")]
        Some(AudioFormat::Flac) => Box::new(flac::FlacReader::new(stream)?),
        #[cfg(feature = "codecs")]
        Some(AudioFormat::Ogg) => Box::new(ogg::OggReader::new(stream)?),
        #[cfg(feature = "codecs")]
        Some(AudioFormat::Mp4) => Box::new(mp4::Mp4Reader::new(stream)?),
        #[cfg(feature = "codecs")]
        Some(AudioFormat::Mp3) | None => match mp3::Mp3Reader::try_new(stream)? {
            Some(reader) => Box::new(reader),
            None => bail!("it is not an .npy, .npz, WAV, AIFF, FLAC, MP3, M4A or Ogg file"),
        },
        #[cfg(not(feature = "codecs"))]
        _ => bail!("it is not an .npy, .npz, WAV or AIFF file, and the `codecs` feature is off"),
    })
}

fn truncation_error(decoded_frames: u64, declared_frames: Option<u64>) -> Error {
    let total = declared_frames.map(|count| format!(" of {count}")).unwrap_or_default();
    anyhow!("it is cut off or damaged after {decoded_frames}{total} samples")
}
