//! The audio track of a container that Symphonia demultiplexes.

use anyhow::{Context, Result};
use symphonia::core::errors::Error;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::packet::Packet;

use super::decoder::PacketDecoder;
use super::truncation_error;

pub struct TrackReader<D> {
    pub demuxer: D,
    pub track: Track,
    pub decoder: PacketDecoder,
}

impl<D: FormatReader> TrackReader<D> {
    /// Selects the default audio track of `demuxer`, which is the result of parsing the header.
    pub fn new(demuxer: Result<D, Error>) -> Result<Self> {
        let demuxer = demuxer.context("its header is cut off or damaged")?;
        let track = find_audio_track(&demuxer)?;
        Ok(Self { decoder: PacketDecoder::new(&track)?, demuxer, track })
    }

    /// Returns the next packet of the track, or `None` at the end.
    pub fn read_packet(&mut self) -> Result<Option<Packet>> {
        loop {
            match self.demuxer.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                result => return result.with_context(|| self.truncation_error()),
            }
        }
    }

    pub fn truncation_error(&self) -> anyhow::Error {
        truncation_error(self.decoder.decoded_frames, self.track.num_frames)
    }
}

pub fn find_audio_track(demuxer: &impl FormatReader) -> Result<Track> {
    let track = demuxer.default_track(TrackType::Audio);
    track.cloned().context("it has no audio track, or its codec is not supported")
}
