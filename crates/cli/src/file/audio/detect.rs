//! Detects the format of audio from its first bytes.

use std::io;

use crate::file::byte_stream::ByteStream;

#[derive(Clone, Copy)]
pub enum AudioFormat {
    Wav,
    Aiff,
    Flac,
    Ogg,
    Mp4,
    Mp3,
    /// Holds the format's name, for error messages.
    Unsupported(&'static str),
}

/// Signatures, in which `?` matches any byte. Each is long enough not to occur in raw samples.
const SIGNATURES: [(&[u8], AudioFormat); 17] = [
    (b"RIFF????WAVE", AudioFormat::Wav),
    (b"RF64????WAVE", AudioFormat::Wav),
    (b"BW64????WAVE", AudioFormat::Wav),
    (b"FORM????AIF", AudioFormat::Aiff),
    (b"fLaC?\0\0\x22", AudioFormat::Flac),
    (b"OggS\0", AudioFormat::Ogg),
    (b"ID3\x02\0", AudioFormat::Mp3),
    (b"ID3\x03\0", AudioFormat::Mp3),
    (b"ID3\x04\0", AudioFormat::Mp3),
    (b"RIFX????WAVE", AudioFormat::Unsupported("big-endian WAV")),
    (b"riff\x2e\x91\xcf\x11", AudioFormat::Unsupported("Wave64")),
    (b"\x1a\x45\xdf\xa3", AudioFormat::Unsupported("Matroska or WebM")),
    (b"caff\0\x01", AudioFormat::Unsupported("CAF")),
    (b".snd\0\0", AudioFormat::Unsupported("Sun AU")),
    (b"wvpk", AudioFormat::Unsupported("WavPack")),
    (b"#!AMR", AudioFormat::Unsupported("AMR")),
    (b"\x30\x26\xb2\x75\x8e\x66", AudioFormat::Unsupported("WMA")),
];

/// Consecutive frame headers that identify MP3 or AAC data without a signature.
const CONFIRMING_FRAMES: usize = 3;
const ID3_HEADER_BYTES: usize = 10;

/// Returns the format of `stream` without consuming any bytes, or `None` if it is unknown. Reads
/// only as far as a format still matches, so that it does not delay live raw samples.
pub fn detect_format(stream: &mut ByteStream) -> io::Result<Option<AudioFormat>> {
    for (signature, format) in SIGNATURES {
        if stream.matches_pattern(signature)? {
            return Ok(Some(format));
        }
    }
    // The size of an `ftyp` box. Other values are common floats, such as 0 and 0.5.
    let has_box_size =
        stream.matches_pattern(b"\0\0\0?")? && (0x10..0x3c).contains(&stream.peek_bytes(4)?[3]);
    if has_box_size && stream.matches_pattern(b"????ftyp")? {
        return Ok(Some(AudioFormat::Mp4));
    }
    if !stream.matches_pattern(b"\xff")? {
        return Ok(None);
    }
    if has_mp3_frames(stream, 0)? {
        return Ok(Some(AudioFormat::Mp3));
    }
    Ok(has_adts_frames(stream)?.then_some(AudioFormat::Unsupported("AAC in an ADTS stream")))
}

/// Consumes ID3v2 tags and any zero padding after them. Returns whether there was a tag.
pub fn skip_id3_tags(stream: &mut ByteStream) -> io::Result<bool> {
    let start = stream.position();
    while let [b'I', b'D', b'3', 2..=4, _, flags, size @ ..] =
        stream.peek_bytes(ID3_HEADER_BYTES)?
    {
        let body_bytes = size.iter().fold(0, |len, byte| len << 7 | u64::from(byte & 0x7f));
        let footer_bytes = if flags & 0x10 == 0 { 0 } else { ID3_HEADER_BYTES };
        stream.skip_bytes((ID3_HEADER_BYTES + footer_bytes) as u64 + body_bytes)?;
        while stream.matches_pattern(b"\0")? && !stream.matches_pattern(b"????ftyp")? {
            stream.skip_bytes(1)?;
        }
    }
    Ok(stream.position() > start)
}

/// Returns the byte count of the MPEG Layer III frame whose header is `offset` bytes ahead in
/// `stream`, or `None` if there is no valid header.
pub fn peek_mp3_frame_len(stream: &mut ByteStream, offset: usize) -> io::Result<Option<usize>> {
    const MPEG1_KBPS: [usize; 14] = [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320];
    const MPEG2_KBPS: [usize; 14] = [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160];
    const MPEG1_SAMPLE_RATES: [usize; 3] = [44100, 48000, 32000];
    let Some(&[0xff, id, rates]) = stream.peek_bytes(offset + 3)?.get(offset..) else {
        return Ok(None);
    };
    // The sync bits, the version and the layer, without the CRC flag.
    let (bit_rates, rate_divisor, samples_per_frame) = match id & 0xfe {
        0xfa => (MPEG1_KBPS, 1, 1152),
        0xf2 => (MPEG2_KBPS, 2, 576),
        0xe2 => (MPEG2_KBPS, 4, 576),
        _ => return Ok(None),
    };
    let kbps = bit_rates.get(usize::from(rates >> 4).wrapping_sub(1));
    let sample_rate = MPEG1_SAMPLE_RATES.get(usize::from(rates >> 2 & 3));
    let padding = usize::from(rates >> 1 & 1);
    Ok(kbps.zip(sample_rate).map(|(kbps, sample_rate)| {
        samples_per_frame / 8 * kbps * 1000 / (sample_rate / rate_divisor) + padding
    }))
}

/// Returns whether MP3 frames start `offset` bytes ahead in `stream`: [`CONFIRMING_FRAMES`]
/// consecutive ones, or fewer that end exactly with the stream.
pub fn has_mp3_frames(stream: &mut ByteStream, mut offset: usize) -> io::Result<bool> {
    for index in 0..CONFIRMING_FRAMES {
        let Some(frame_len) = peek_mp3_frame_len(stream, offset)? else {
            return Ok(index > 0 && stream.peek_bytes(offset + 1)?.len() == offset);
        };
        offset += frame_len;
    }
    Ok(true)
}

fn has_adts_frames(stream: &mut ByteStream) -> io::Result<bool> {
    const HEADER_BYTES: usize = 7;
    let mut offset = 0;
    for _ in 0..CONFIRMING_FRAMES {
        let sync = stream.peek_bytes(offset + 2)?.get(offset..);
        if !matches!(sync, Some([0xff, 0xf0 | 0xf1 | 0xf8 | 0xf9])) {
            return Ok(false);
        }
        let Some(&[high, middle, low]) = stream.peek_bytes(offset + 6)?.get(offset + 3..) else {
            return Ok(false);
        };
        let frame_len = u32::from_be_bytes([0, high & 3, middle, low]) as usize >> 5;
        offset += frame_len.max(HEADER_BYTES);
    }
    Ok(true)
}
