//! FLAC files. The demuxer drops frames that fail their CRC, so this module checks for gaps.

use std::io::{self, Read};

use anyhow::{Result, ensure};
use symphonia::core::formats::FormatReader;
use symphonia::core::io::{MediaSourceStream, ReadOnlySource, SeekBuffered};
use symphonia::default::formats::FlacReader as FlacDemuxer;

use super::container::TrackReader;
use super::mp3::ID3V1_BYTES;
use super::{AudioReader, AudioSpec};
use crate::file::byte_stream::ByteStream;

/// The end of a frame, including its CRC, which identifies it.
type FrameSuffix = [u8; 8];

pub struct FlacReader {
    /// `None` after the end.
    reader: Option<TrackReader<FlacDemuxer<'static>>>,
    spec: AudioSpec,
    last_suffix: Option<FrameSuffix>,
}

impl FlacReader {
    pub fn new(mut stream: ByteStream) -> Result<Self> {
        let len =
            find_id3v1_tag(&mut stream)?.map_or(u64::MAX, |offset| offset - stream.position());
        let source = Box::new(ReadOnlySource::new(stream.take(len)));
        let stream = MediaSourceStream::new(source, Default::default());
        let demuxer = FlacDemuxer::try_new(stream, Default::default());
        let reader = TrackReader::new(demuxer)?;
        Ok(Self { spec: reader.decoder.spec, reader: Some(reader), last_suffix: None })
    }

    /// Whether no final frame was dropped. Without a declared length, as from a pipe, the file must
    /// end with the last decoded frame.
    fn is_complete(&self, reader: TrackReader<FlacDemuxer<'static>>) -> bool {
        if let Some(declared_frames) = reader.track.num_frames {
            return reader.decoder.decoded_frames >= declared_frames;
        }
        let mut stream = Box::new(reader.demuxer).into_inner();
        let mut suffix = FrameSuffix::default();
        stream.seek_buffered_rev(suffix.len());
        stream.read_exact(&mut suffix).is_ok() && self.last_suffix.is_none_or(|x| x == suffix)
    }
}

/// Returns the offset of an ID3v1 tag at the end of a regular file, which the demuxer would take
/// for a part of the last frame.
fn find_id3v1_tag(stream: &mut ByteStream) -> io::Result<Option<u64>> {
    let start = stream.position();
    let offset = stream.file_len().and_then(|len| len.checked_sub(ID3V1_BYTES));
    let Some(offset) = offset.filter(|&offset| offset > start) else { return Ok(None) };
    stream.seek_to(offset)?;
    let has_tag = stream.matches_pattern(b"TAG")?;
    stream.seek_to(start)?;
    Ok(has_tag.then_some(offset))
}

impl AudioReader for FlacReader {
    fn spec(&self) -> AudioSpec {
        self.spec
    }

    fn declared_frames(&self) -> Option<u64> {
        self.reader.as_ref()?.track.num_frames
    }

    fn read_samples(&mut self) -> Result<Option<Vec<f32>>> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let Some(packet) = reader.read_packet()? else {
            let error = reader.truncation_error();
            let is_complete = self.reader.take().is_some_and(|reader| self.is_complete(reader));
            return if is_complete { Ok(None) } else { Err(error) };
        };
        let (expected, actual) = (reader.decoder.decoded_frames, packet.pts.get() as u64);
        ensure!(
            actual == expected,
            "it has damaged frames: expected the frame at sample {expected}, got the one at {actual}"
        );
        self.last_suffix = packet.data.last_chunk().copied();
        reader.decoder.decode_packet(&packet).map(Some)
    }
}
