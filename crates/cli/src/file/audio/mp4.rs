//! MP4 and M4A files. The demuxer ignores the edit list, which hides the encoder's priming samples,
//! so this module reads and applies it.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use symphonia::core::formats::FormatReader;
use symphonia::core::io::MediaSourceStream;
use symphonia::default::formats::IsoMp4Reader;

use super::container::TrackReader;
use super::{AudioReader, AudioSpec};
use crate::file::byte_stream::ByteStream;

pub struct Mp4Reader {
    reader: TrackReader<IsoMp4Reader<'static>>,
    /// The frames of the track that are presented.
    presented: Range<u64>,
}

impl Mp4Reader {
    pub fn new(stream: ByteStream) -> Result<Self> {
        // The index is usually at the end of the file, so a pipe cannot be decoded as it arrives.
        let mut file = stream.into_file()?;
        let mut boxes = BufReader::new(&file);
        let edits = find_movie_box(&mut boxes).and_then(|movie| read_edits(&mut boxes, &movie));
        let edits = edits.context("it is cut off or damaged")?;
        file.rewind()?;
        let stream = MediaSourceStream::new(Box::new(file), Default::default());
        let mut reader = TrackReader::new(IsoMp4Reader::try_new(stream, Default::default()))?;

        let sample_rate = f64::from(reader.decoder.spec.sample_rate);
        let timescale = reader.track.time_base.map_or(sample_rate, |base| base.denom.get().into());
        let edits: Vec<_> = edits.iter().filter(|edit| edit.track_id == reader.track.id).collect();
        let presented = match edits[..] {
            [] => read_itunes_priming(&mut reader.demuxer).unwrap_or(0)..u64::MAX,
            [edit] => {
                let start = (edit.media_time as f64 * sample_rate / timescale).round() as u64;
                let len = (edit.duration_seconds * sample_rate).ceil() as u64;
                // A fragmented file declares a duration of 0.
                start..if len == 0 { u64::MAX } else { start.saturating_add(len) }
            }
            _ => bail!("its edit list has {} segments, but only one is supported", edits.len()),
        };
        Ok(Self { reader, presented })
    }
}

impl AudioReader for Mp4Reader {
    fn spec(&self) -> AudioSpec {
        self.reader.decoder.spec
    }

    fn declared_frames(&self) -> Option<u64> {
        self.reader.track.num_frames
    }

    /// As in ffmpeg, the start is exact and the last packet is whole, since the edit's duration is
    /// often rounded to milliseconds.
    fn read_samples(&mut self) -> Result<Option<Vec<f32>>> {
        let position = self.reader.decoder.decoded_frames;
        if position >= self.presented.end {
            return Ok(None);
        }
        let Some(packet) = self.reader.read_packet()? else { return Ok(None) };
        let mut samples = self.reader.decoder.decode_packet(&packet)?;
        let end = self.reader.decoder.decoded_frames;
        let hidden_frames = (self.presented.start.clamp(position, end) - position) as usize;
        samples.drain(..hidden_frames * self.spec().channel_count);
        Ok(Some(samples))
    }
}

/// Returns the priming frames in the `iTunSMPB` tag, which Apple's encoders write in place of an
/// edit list.
fn read_itunes_priming(demuxer: &mut impl FormatReader) -> Option<u64> {
    let metadata = demuxer.metadata();
    let tag =
        metadata.current()?.media.tags.iter().find(|tag| tag.raw.key.ends_with("iTunSMPB"))?;
    u64::from_str_radix(tag.raw.value.to_string().split_whitespace().nth(1)?, 16).ok()
}

/// A segment of a track's edit list.
struct Edit {
    track_id: u32,
    /// The start of the segment, in the track's timescale.
    media_time: u64,
    duration_seconds: f64,
}

type FileReader<'a> = BufReader<&'a File>;

/// Reads a big-endian integer of `byte_count` bytes, at most 8.
fn read_integer(file: &mut FileReader<'_>, byte_count: usize) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact(&mut bytes[8 - byte_count..])?;
    Ok(u64::from_be_bytes(bytes))
}

/// Returns the byte range of the body of each box of type `name` directly within `parent`.
fn find_boxes(
    file: &mut FileReader<'_>,
    parent: &Range<u64>,
    name: &[u8; 4],
) -> io::Result<Vec<Range<u64>>> {
    let (mut bodies, mut offset) = (Vec::new(), parent.start);
    while offset.saturating_add(8) <= parent.end {
        file.seek(SeekFrom::Start(offset))?;
        let (len, box_type) = (read_integer(file, 4)?, read_integer(file, 4)?);
        let (header_len, len) = match len {
            0 => (8, parent.end - offset),
            1 => (16, read_integer(file, 8)?),
            _ => (8, len),
        };
        let end = offset.saturating_add(len.max(header_len));
        if box_type == u64::from(u32::from_be_bytes(*name)) {
            bodies.push(offset + header_len..end);
        }
        offset = end;
    }
    Ok(bodies)
}

/// Moves past the version and flags of the box `body`. Returns the byte count of its time fields.
fn enter_versioned_box(file: &mut FileReader<'_>, body: &Range<u64>) -> io::Result<usize> {
    file.seek(SeekFrom::Start(body.start))?;
    Ok(if read_integer(file, 4)? >> 24 == 1 { 8 } else { 4 })
}

/// Returns the field after the two timestamps of the header box `name` within `parent`: the
/// timescale for `mvhd`, and the track ID for `tkhd`.
fn read_header_field(
    file: &mut FileReader<'_>,
    parent: &Range<u64>,
    name: &[u8; 4],
) -> Result<u32> {
    let body = find_boxes(file, parent, name)?.pop().context("a header box is missing")?;
    let time_bytes = enter_versioned_box(file, &body)?;
    file.seek_relative(2 * time_bytes as i64)?;
    Ok(read_integer(file, 4)? as u32)
}

/// Returns the body of the `moov` box. Also checks that the last fragment and the last media data
/// are complete, since the demuxer takes the end of the file for the end of a fragmented track.
fn find_movie_box(file: &mut FileReader<'_>) -> Result<Range<u64>> {
    let whole_file = 0..file.get_ref().metadata()?.len();
    let mut find_last = |name| find_boxes(file, &whole_file, name).map(|mut boxes| boxes.pop());
    let fragment_end = find_last(b"moof")?.map_or(0, |body| body.end);
    let data_end = find_last(b"mdat")?.map_or(0, |body| body.end);
    ensure!((fragment_end..=whole_file.end).contains(&data_end), "its mdat box is incomplete");
    find_last(b"moov")?.context("it has no moov box")
}

/// Returns the edits of all tracks, except the empty ones, which only delay the presentation.
fn read_edits(file: &mut FileReader<'_>, movie: &Range<u64>) -> Result<Vec<Edit>> {
    let timescale = f64::from(read_header_field(file, movie, b"mvhd")?.max(1));
    let mut edits = Vec::new();
    for track in find_boxes(file, movie, b"trak")? {
        let Some(edit_box) = find_boxes(file, &track, b"edts")?.pop() else { continue };
        let Some(list) = find_boxes(file, &edit_box, b"elst")?.pop() else { continue };
        let track_id = read_header_field(file, &track, b"tkhd")?;
        let time_bytes = enter_versioned_box(file, &list)?;
        for _ in 0..read_integer(file, 4)?.min(list.end - list.start) {
            let duration_seconds = read_integer(file, time_bytes)? as f64 / timescale;
            let media_time = read_integer(file, time_bytes)?;
            let _playback_rate = read_integer(file, 4)?;
            let is_empty = media_time >> (8 * time_bytes - 1) == 1;
            if !is_empty {
                edits.push(Edit { track_id, media_time, duration_seconds });
            }
        }
    }
    Ok(edits)
}
