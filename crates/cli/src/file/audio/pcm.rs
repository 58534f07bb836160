//! WAV, RF64 and AIFF files. This module finds the sample data and its true length, and Symphonia
//! parses the format chunk and converts the samples.

use std::io::{self, BufRead, Cursor, Read};

use anyhow::{Context, Result, bail, ensure};
use symphonia::core::formats::FormatReader;
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use symphonia::default::formats::{AiffReader, WavReader};

use super::decoder::PacketDecoder;
use super::{AudioReader, AudioSpec, truncation_error};
use crate::file::byte_stream::ByteStream;

/// The container's ID, length and form type.
const FILE_HEADER_BYTES: usize = 12;
const CHUNK_HEADER_BYTES: usize = 8;
/// The limit on the size of a format chunk.
const MAX_FORMAT_BYTES: u32 = 4096;
/// The offset and block size fields at the start of AIFF's `SSND` chunk.
const SSND_PREFIX_BYTES: u64 = 8;
const UNSUPPORTED_FORMAT: &str = "its codec is not supported, or its format chunk is damaged";

/// What distinguishes the RIFF container from AIFF's.
struct Container {
    id: &'static [u8; 4],
    format_id: &'static [u8; 4],
    data_id: &'static [u8; 4],
    decode_len: fn([u8; 4]) -> u32,
    encode_len: fn(u32) -> [u8; 4],
}

const RIFF: Container = Container {
    id: b"RIFF",
    format_id: b"fmt ",
    data_id: b"data",
    decode_len: u32::from_le_bytes,
    encode_len: u32::to_le_bytes,
};
const AIFF: Container = Container {
    id: b"FORM",
    format_id: b"COMM",
    data_id: b"SSND",
    decode_len: u32::from_be_bytes,
    encode_len: u32::to_be_bytes,
};

struct ChunkHeader {
    id: [u8; 4],
    len: u32,
}

/// The result of reading a file up to the start of its data chunk's body.
struct Header {
    /// A minimal valid file with the same format chunk, for Symphonia to parse.
    format_probe: MediaSourceStream<'static>,
    /// `None` if the data extends to the end of the file.
    data_len: Option<u64>,
}

impl Container {
    /// Returns `None` at the end of `stream`.
    fn read_chunk_header(&self, stream: &mut ByteStream) -> io::Result<Option<ChunkHeader>> {
        let (&[id, len], []) = stream.peek_bytes(CHUNK_HEADER_BYTES)?.as_chunks() else {
            return Ok(None);
        };
        stream.consume(CHUNK_HEADER_BYTES);
        Ok(Some(ChunkHeader { id, len: (self.decode_len)(len) }))
    }

    fn encode_chunk(&self, id: &[u8; 4], body: &[u8]) -> Vec<u8> {
        [id, &(self.encode_len)(body.len() as u32), body, &[0][..body.len() % 2]].concat()
    }

    fn read_header(&self, stream: &mut ByteStream) -> Result<Header> {
        let mut file_header = [[0; 4]; FILE_HEADER_BYTES / 4];
        stream.read_exact(file_header.as_flattened_mut())?;
        let [_, container_len, form_type] = file_header;
        let container_end = u64::from((self.decode_len)(container_len)) + CHUNK_HEADER_BYTES as u64;
        let (mut format, mut rf64_data_len, mut early_data_position) = (None, None, None);
        let (format, declared_len) = loop {
            let position = stream.position();
            let chunk = self.read_chunk_header(stream)?;
            let ChunkHeader { id, len } = chunk.context("it is cut off before its samples")?;
            if &id == self.data_id {
                match format {
                    Some(format) => break (format, len),
                    None => early_data_position = Some(position),
                }
            } else if &id == self.format_id {
                format = Some(stream.peek_bytes(len.min(MAX_FORMAT_BYTES) as usize)?.to_vec());
                if let Some(position) = early_data_position {
                    stream.seek_to(position).context("its samples precede its format chunk")?;
                    continue;
                }
            } else if &id == b"ds64" {
                let sizes = stream.peek_bytes(16)?.as_chunks().0;
                rf64_data_len = sizes.get(1).map(|&len| u64::from_le_bytes(len));
            }
            stream.skip_bytes(u64::from(len).next_multiple_of(2))?;
        };

        let is_finalized = stream.file_len() == Some(container_end);
        let data_len = match rf64_data_len {
            Some(len) => Some(len).filter(|&len| len != u64::MAX),
            None if is_placeholder(declared_len) && !is_finalized => None,
            None => Some(declared_len.into()),
        };
        // A length of 0 is also a placeholder, unless metadata follows directly.
        let is_unwritten = data_len == Some(0)
            && !matches!(stream.peek_bytes(4)?, b"LIST" | b"id3 " | b"ID3 " | b"cue ");

        let format_chunk = self.encode_chunk(self.format_id, &format);
        let data_chunk = self.encode_chunk(self.data_id, &vec![0; u16::MAX.into()]);
        let file =
            self.encode_chunk(self.id, &[&form_type[..], &format_chunk, &data_chunk].concat());
        let format_probe = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
        Ok(Header { format_probe, data_len: data_len.filter(|_| !is_unwritten) })
    }
}

/// Whether `len` is what a writer declares when it cannot seek back: just under 4 GiB (ffmpeg),
/// about 2 GiB (sox and arecord), or 0x7f000000 (sox, for AIFF). Sox rounds it to whole frames.
fn is_placeholder(len: u32) -> bool {
    matches!(len, 0xffff_0000..|0x7fff_0000..=0x8000_0000| 0x7eff_0000..=0x7f00_0008)
}

pub struct PcmReader {
    stream: ByteStream,
    container: &'static Container,
    decoder: PacketDecoder,
    frame_bytes: usize,
    /// The declared offset of the end of the samples.
    data_end: Option<u64>,
    declared_frames: Option<u64>,
}

impl PcmReader {
    pub fn open_wav(mut stream: ByteStream) -> Result<Self> {
        let Header { format_probe, data_len } = RIFF.read_header(&mut stream)?;
        let probe = WavReader::try_new(format_probe, Default::default());
        Self::new(stream, &RIFF, &mut probe.context(UNSUPPORTED_FORMAT)?, data_len)
    }

    pub fn open_aiff(mut stream: ByteStream) -> Result<Self> {
        let Header { format_probe, data_len } = AIFF.read_header(&mut stream)?;
        let offset = stream.peek_bytes(4)?.first_chunk().map_or(0, |&x| u32::from_be_bytes(x));
        let prefix_len = SSND_PREFIX_BYTES + u64::from(offset);
        stream.skip_bytes(prefix_len)?;
        let data_len = data_len.map(|len| len.saturating_sub(prefix_len));
        let probe = AiffReader::try_new(format_probe, Default::default());
        Self::new(stream, &AIFF, &mut probe.context(UNSUPPORTED_FORMAT)?, data_len)
    }

    fn new(
        stream: ByteStream,
        container: &'static Container,
        probe: &mut dyn FormatReader,
        data_len: Option<u64>,
    ) -> Result<Self> {
        let decoder = PacketDecoder::new(probe.tracks().first().context(UNSUPPORTED_FORMAT)?)?;
        let packet = probe.next_packet()?.context(UNSUPPORTED_FORMAT)?;
        let frame_bytes = packet.data.len().checked_div(packet.dur.get() as usize);
        let frame_bytes = frame_bytes.filter(|&len| len > 0).context(UNSUPPORTED_FORMAT)?;
        let data_end = data_len.map(|len| stream.position().saturating_add(len));
        let declared_frames = data_len.map(|len| len / frame_bytes as u64);
        Ok(Self { stream, container, decoder, frame_bytes, data_end, declared_frames })
    }

    /// Checks that the samples reach `data_end`, and that no second file follows them.
    fn check_end(&mut self, data_end: u64) -> Result<()> {
        let decoded_frames = self.decoder.decoded_frames;
        if Some(decoded_frames) < self.declared_frames {
            bail!(truncation_error(decoded_frames, self.declared_frames));
        }
        self.stream.skip_bytes(data_end - self.stream.position())?;
        loop {
            if self.stream.position() % 2 == 1 && self.stream.matches_pattern(b"\0")? {
                self.stream.consume(1);
            }
            let chunk = self.container.read_chunk_header(&mut self.stream)?;
            let Some(chunk) = chunk.filter(|chunk| chunk.id != [0; 4]) else { return Ok(()) };
            ensure!(
                !matches!(&chunk.id, b"RIFF" | b"RF64" | b"FORM"),
                "a second file is appended after {decoded_frames} samples: pass the files separately"
            );
            self.stream.skip_bytes(chunk.len.into())?;
        }
    }
}

impl AudioReader for PcmReader {
    fn spec(&self) -> AudioSpec {
        self.decoder.spec
    }

    fn declared_frames(&self) -> Option<u64> {
        self.declared_frames
    }

    fn read_samples(&mut self) -> Result<Option<Vec<f32>>> {
        let remaining_bytes = self.data_end.map_or(u64::MAX, |end| end - self.stream.position());
        let bytes = self.stream.read_whole_frames(self.frame_bytes, remaining_bytes)?;
        if bytes.is_empty() {
            return self.data_end.map_or(Ok(()), |end| self.check_end(end)).map(|()| None);
        }
        let packet = Packet::new(0, Default::default(), Default::default(), bytes);
        self.decoder.decode_packet(&packet).map(Some)
    }
}
