//! MP3 files. Symphonia's demuxer stops at a declared or estimated length and skips damaged bytes,
//! so this module splits the frames itself, and uses that demuxer only to parse the Xing header.

use std::collections::VecDeque;
use std::io::{BufRead, Cursor};

use anyhow::{Result, bail, ensure};
use symphonia::core::formats::FormatReader;
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::default::formats::MpaReader;

use super::container::find_audio_track;
use super::decoder::PacketDecoder;
use super::detect::{has_mp3_frames, peek_mp3_frame_len, skip_id3_tags};
use super::{AudioReader, AudioSpec, truncation_error};
use crate::file::byte_stream::ByteStream;

/// The size of the largest frame, and so of the partial frame that may start a captured stream.
const MAX_FRAME_BYTES: usize = 1441;
pub const ID3V1_BYTES: u64 = 128;
const APE_HEADER_BYTES: usize = 32;

/// Sample positions count from the start of the first audio frame, so they include the delay.
pub struct Mp3Reader {
    stream: ByteStream,
    decoder: PacketDecoder,
    /// MPEG frames that have been read but not decoded.
    lookahead: VecDeque<Vec<u8>>,
    /// The encoder's and decoder's delay, which is dropped from the start.
    delay: u64,
    /// The position at which the encoder's padding starts, if the Xing header declares a length.
    /// `None` once more frames than declared have been found, as in concatenated files.
    declared_end: Option<u64>,
    padding: u64,
}

/// Opens the single MPEG frame `frame`. The result has no packet if that is a Xing or VBRI header.
fn parse_frame(frame: &[u8]) -> Result<MpaReader<'_>> {
    let stream = MediaSourceStream::new(Box::new(Cursor::new(frame)), Default::default());
    Ok(MpaReader::try_new(stream, Default::default())?)
}

impl Mp3Reader {
    /// Returns `None` if `stream` does not start with MP3 frames.
    pub fn try_new(mut stream: ByteStream) -> Result<Option<Self>> {
        let Some(offset) = find_first_frame(&mut stream)? else { return Ok(None) };
        stream.consume(offset);
        let frame_len = peek_mp3_frame_len(&mut stream, 0)?.unwrap_or(0);
        let frame = stream.peek_bytes(frame_len)?.to_vec();
        let mut demuxer = parse_frame(&frame)?;
        let track = find_audio_track(&demuxer)?;
        let is_header = demuxer.next_packet()?.is_none();
        if is_header {
            stream.consume(frame.len());
        }
        let delay = track.delay.unwrap_or(0).into();
        let declared_frames = track.num_frames.filter(|&count| is_header && count > 0);
        Ok(Some(Self {
            stream,
            decoder: PacketDecoder::new(&track)?,
            lookahead: VecDeque::new(),
            delay,
            declared_end: declared_frames.map(|count| delay + count),
            padding: track.padding.unwrap_or(0).into(),
        }))
    }

    /// The samples per channel in an MPEG frame: 1152 in MPEG-1, and 576 at lower rates.
    fn samples_per_frame(&self) -> u64 {
        if self.decoder.spec.sample_rate >= 32000 { 1152 } else { 576 }
    }

    /// Returns the next MPEG frame, or `None` if only tags or other trailing bytes remain.
    fn read_frame(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let has_tags = skip_tags(&mut self.stream)?;
            let Some(frame_len) = peek_mp3_frame_len(&mut self.stream, 0)? else {
                return self.check_no_frames_remain().map(|()| None);
            };
            let frame = self.stream.peek_bytes(frame_len)?.to_vec();
            if frame.len() < frame_len {
                bail!(truncation_error(self.count_output_frames(), self.declared_frames()));
            }
            self.stream.consume(frame_len);
            // As in ffmpeg, the Xing header of a concatenated file is dropped if it follows a tag,
            // and is otherwise decoded as silence.
            if !has_tags || parse_frame(&frame)?.next_packet()?.is_some() {
                return Ok(Some(frame));
            }
        }
    }

    /// Consumes the rest of the stream, which starts with bytes that are not a frame.
    fn check_no_frames_remain(&mut self) -> Result<()> {
        let start = self.stream.position();
        while !self.stream.fill_buf()?.is_empty() {
            let end = self.stream.position();
            let has_frames = has_mp3_frames(&mut self.stream, 0)?;
            ensure!(!has_frames, "it has damaged frames from byte {start} to {end}");
            self.stream.consume(1);
        }
        Ok(())
    }

    /// Reads ahead to find out if the file ends where it declares. If not, its padding is kept.
    fn confirm_declared_end(&mut self, declared_end: u64) -> Result<()> {
        let remaining = (declared_end + self.padding).saturating_sub(self.decoder.decoded_frames);
        let expected_count = remaining.div_ceil(self.samples_per_frame()) as usize;
        while self.lookahead.len() <= expected_count {
            let Some(frame) = self.read_frame()? else { return Ok(()) };
            self.lookahead.push_back(frame);
        }
        self.declared_end = None;
        Ok(())
    }

    fn count_output_frames(&self) -> u64 {
        self.decoder.decoded_frames.saturating_sub(self.delay)
    }
}

/// Returns the offset of the first frame. At offset 0, a single valid header is sufficient.
fn find_first_frame(stream: &mut ByteStream) -> Result<Option<usize>> {
    for offset in 0..MAX_FRAME_BYTES {
        if has_mp3_frames(stream, offset)? {
            return Ok(Some(offset));
        }
    }
    Ok(peek_mp3_frame_len(stream, 0)?.map(|_| 0))
}

/// Consumes ID3v1, ID3v2 and APEv2 tags. Returns whether there were any.
fn skip_tags(stream: &mut ByteStream) -> Result<bool> {
    let start = stream.position();
    loop {
        if stream.matches_pattern(b"TAG")? {
            stream.skip_bytes(ID3V1_BYTES)?;
        } else if stream.matches_pattern(b"APETAGEX????????")? {
            let len = u32::from_le_bytes(stream.peek_bytes(16)?.as_chunks().0[3]);
            stream.skip_bytes(APE_HEADER_BYTES as u64 + u64::from(len))?;
        } else if !skip_id3_tags(stream)? {
            return Ok(stream.position() > start);
        }
    }
}

impl AudioReader for Mp3Reader {
    fn spec(&self) -> AudioSpec {
        self.decoder.spec
    }

    fn declared_frames(&self) -> Option<u64> {
        self.declared_end.map(|end| end - self.delay)
    }

    fn read_samples(&mut self) -> Result<Option<Vec<f32>>> {
        let start = self.decoder.decoded_frames;
        let end = start + self.samples_per_frame();
        if let Some(declared_end) = self.declared_end.filter(|&declared_end| declared_end < end) {
            self.confirm_declared_end(declared_end)?;
        }
        let frame = match self.lookahead.pop_front() {
            Some(frame) => Some(frame),
            None => self.read_frame()?,
        };
        let Some(frame) = frame else {
            // One frame may be missing, because some encoders count the Xing header as a frame.
            if self.declared_end.is_some_and(|declared_end| declared_end + self.padding > end) {
                bail!(truncation_error(self.count_output_frames(), self.declared_frames()));
            }
            return Ok(None);
        };
        let packet = Packet::new(0, Default::default(), Default::default(), frame);
        let mut samples = self.decoder.decode_packet(&packet)?;
        let channel_count = self.spec().channel_count;
        let to_index =
            |position: u64| (position.clamp(start, end) - start) as usize * channel_count;
        samples.truncate(to_index(self.declared_end.unwrap_or(end)));
        samples.drain(..to_index(self.delay).min(samples.len()));
        Ok(Some(samples))
    }
}
