//! Decodes the packets of one track to interleaved `f32` samples.

use anyhow::{Context, Result, anyhow, ensure};
use symphonia::core::codecs::audio::{AudioCodecId, AudioDecoder, well_known};
use symphonia::core::errors::Error;
use symphonia::core::formats::Track;
use symphonia::core::packet::Packet;

use super::{AudioSpec, MAX_SAMPLE_RATE};

pub struct PacketDecoder {
    decoder: Box<dyn AudioDecoder>,
    pub spec: AudioSpec,
    /// The number of frames returned so far.
    pub decoded_frames: u64,
}

impl PacketDecoder {
    pub fn new(track: &Track) -> Result<Self> {
        let parameters = track.codec_params.as_ref().and_then(|parameters| parameters.audio());
        let parameters = parameters.context("its audio codec is not supported")?;
        let codecs = symphonia::default::get_codecs();
        let decoder = codecs.make_audio_decoder(parameters, &Default::default());
        let decoder = decoder.map_err(|error| match error {
            Error::Unsupported(_) => {
                anyhow!("its audio codec{} is not supported", describe_codec(parameters.codec))
            }
            error => error.into(),
        })?;
        // The codec's own header overrides the container's, which says stereo for mono AAC.
        let parameters = decoder.codec_params();
        let sample_rate = parameters.sample_rate.unwrap_or(0);
        let channel_count = parameters.channels.as_ref().map_or(0, |channels| channels.count());
        ensure!(
            (1..=MAX_SAMPLE_RATE).contains(&sample_rate) && channel_count > 0,
            "its header declares {channel_count} channels at {sample_rate} Hz"
        );
        Ok(Self { decoder, spec: AudioSpec { sample_rate, channel_count }, decoded_frames: 0 })
    }

    pub fn decode_packet(&mut self, packet: &Packet) -> Result<Vec<f32>> {
        let position = self.decoded_frames;
        let block = self.decoder.decode(packet);
        let block =
            block.with_context(|| format!("it has a damaged frame at sample {position}"))?;
        let spec =
            AudioSpec { sample_rate: block.spec().rate(), channel_count: block.num_planes() };
        check_same_spec(self.spec, spec, position)?;
        let mut samples = Vec::new();
        block.copy_to_vec_interleaved(&mut samples);
        self.decoded_frames += block.frames() as u64;
        Ok(samples)
    }
}

/// Returns an error if the stream changes from `expected` to `actual` at frame `position`.
pub fn check_same_spec(expected: AudioSpec, actual: AudioSpec, position: u64) -> Result<()> {
    ensure!(
        actual == expected,
        "it changes from {} channels at {} Hz to {} at {} Hz at sample {position}",
        expected.channel_count,
        expected.sample_rate,
        actual.channel_count,
        actual.sample_rate
    );
    Ok(())
}

/// Returns the name of an unsupported `codec` in parentheses, or an empty string.
fn describe_codec(codec: AudioCodecId) -> &'static str {
    match codec {
        well_known::CODEC_ID_OPUS => " (Opus)",
        well_known::CODEC_ID_AAC => " (AAC other than mono or stereo AAC-LC)",
        well_known::CODEC_ID_AC3 | well_known::CODEC_ID_EAC3 => " (AC-3)",
        well_known::CODEC_ID_ADPCM_MS | well_known::CODEC_ID_ADPCM_IMA_WAV => " (ADPCM)",
        _ => "",
    }
}
