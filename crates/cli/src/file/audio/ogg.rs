//! Ogg files, including chained ones. The demuxer skips damaged pages and reports them only in its
//! log, so this module turns those warnings into errors.

use std::cell::Cell;

use anyhow::{Result, bail};
use symphonia::core::errors::Error;
use symphonia::core::io::{MediaSource, MediaSourceStream, ReadOnlySource};
use symphonia::default::formats::OggReader as OggDemuxer;

use super::container::{TrackReader, find_audio_track};
use super::decoder::{PacketDecoder, check_same_spec};
use super::{AudioReader, AudioSpec};
use crate::file::byte_stream::ByteStream;

thread_local! {
    static LAST_WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

/// Stores the warnings about CRC mismatches and lost pages in [`LAST_WARNING`].
struct DamageLogger;

impl log::Log for DamageLogger {
    fn enabled(&self, metadata: &log::Metadata<'_>) -> bool {
        matches!(metadata.target(), "symphonia_format_ogg::page" | "symphonia_format_ogg::logical")
    }

    fn log(&self, record: &log::Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let message = record.args().to_string();
        // This one is about an intact page, such as one with the empty packet that ends Ogg FLAC.
        if !message.starts_with("mapping packet failed") {
            LAST_WARNING.set(Some(message));
        }
    }

    fn flush(&self) {}
}

pub struct OggReader {
    reader: TrackReader<OggDemuxer<'static>>,
}

impl OggReader {
    pub fn new(stream: ByteStream) -> Result<Self> {
        // This fails only if the logger is already installed.
        _ = log::set_logger(&DamageLogger);
        log::set_max_level(log::LevelFilter::Warn);
        LAST_WARNING.take();
        // The demuxer finds the length by seeking, if it can.
        let source: Box<dyn MediaSource> = match stream.file_len() {
            Some(_) => Box::new(stream.into_file()?),
            None => Box::new(ReadOnlySource::new(stream)),
        };
        let stream = MediaSourceStream::new(source, Default::default());
        let demuxer = OggDemuxer::try_new(stream, Default::default());
        check_no_warning()?;
        Ok(Self { reader: TrackReader::new(demuxer)? })
    }

    /// Replaces the decoder at the start of the next stream of a chained file.
    fn start_next_stream(&mut self) -> Result<()> {
        let TrackReader { demuxer, track, decoder } = &mut self.reader;
        *track = find_audio_track(demuxer)?;
        let previous = std::mem::replace(decoder, PacketDecoder::new(track)?);
        decoder.decoded_frames = previous.decoded_frames;
        check_same_spec(previous.spec, decoder.spec, decoder.decoded_frames)
    }
}

fn check_no_warning() -> Result<()> {
    match LAST_WARNING.take() {
        Some(warning) => bail!("it has a damaged page: {warning}"),
        None => Ok(()),
    }
}

impl AudioReader for OggReader {
    fn spec(&self) -> AudioSpec {
        self.reader.decoder.spec
    }

    fn declared_frames(&self) -> Option<u64> {
        self.reader.track.num_frames
    }

    fn read_samples(&mut self) -> Result<Option<Vec<f32>>> {
        let packet = self.reader.read_packet();
        check_no_warning()?;
        match packet {
            Err(error) if matches!(error.downcast_ref(), Some(Error::ResetRequired)) => {
                self.start_next_stream().map(|()| Some(Vec::new()))
            }
            packet => packet?.map(|packet| self.reader.decoder.decode_packet(&packet)).transpose(),
        }
    }
}
