//! A buffered file or pipe with lookahead.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};

use super::pipe::PipeReader;

/// The size of each read from a regular file.
const READ_BYTES: u64 = 64 << 10;

enum Source {
    File { file: File, len: u64 },
    Pipe(PipeReader),
}

/// No method waits for more bytes than it was asked for, so a live pipe is never delayed.
pub struct ByteStream {
    source: Source,
    buffer: Vec<u8>,
    /// The index of the first unconsumed byte of `buffer`.
    buffer_start: usize,
    position: u64,
}

impl ByteStream {
    /// Reads `file`, which may also be a FIFO or a device.
    pub fn from_file(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self::new(match metadata.is_file() {
            true => Source::File { file, len: metadata.len() },
            false => Source::Pipe(PipeReader::spawn(file)?),
        }))
    }

    pub fn from_stdin() -> io::Result<Self> {
        Ok(Self::new(Source::Pipe(PipeReader::spawn(io::stdin())?)))
    }

    fn new(source: Source) -> Self {
        Self { source, buffer: Vec::new(), buffer_start: 0, position: 0 }
    }

    /// The offset of the next byte.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The length of a regular file, or `None` for a pipe.
    pub fn file_len(&self) -> Option<u64> {
        match self.source {
            Source::File { len, .. } => Some(len),
            Source::Pipe(_) => None,
        }
    }

    /// Returns the next `len` bytes without consuming them, or fewer at the end.
    pub fn peek_bytes(&mut self, len: usize) -> io::Result<&[u8]> {
        while self.buffer.len() - self.buffer_start < len {
            self.buffer.drain(..std::mem::take(&mut self.buffer_start));
            let added_len = match &mut self.source {
                Source::File { file, .. } => file.take(READ_BYTES).read_to_end(&mut self.buffer)?,
                Source::Pipe(pipe) => {
                    pipe.read_block()?.as_slice().read_to_end(&mut self.buffer)?
                }
            };
            if added_len == 0 {
                break;
            }
        }
        let available = &self.buffer[self.buffer_start..];
        Ok(&available[..len.min(available.len())])
    }

    /// Returns whether the next bytes match `pattern`, in which `?` matches any byte. Stops waiting
    /// at the first mismatch.
    pub fn matches_pattern(&mut self, pattern: &[u8]) -> io::Result<bool> {
        for (index, &expected) in pattern.iter().enumerate() {
            let actual = self.peek_bytes(index + 1)?.get(index);
            if actual.is_none_or(|&actual| expected != b'?' && actual != expected) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Consumes and returns a whole number of `frame_bytes`: at least one frame, and any others that
    /// are buffered, up to `max_bytes`. The result is empty if no whole frame remains.
    pub fn read_whole_frames(&mut self, frame_bytes: usize, max_bytes: u64) -> io::Result<Vec<u8>> {
        if max_bytes < frame_bytes as u64 {
            return Ok(Vec::new());
        }
        self.peek_bytes(frame_bytes)?;
        let available = &self.buffer[self.buffer_start..];
        let len = max_bytes.min(available.len() as u64) as usize / frame_bytes * frame_bytes;
        let frames = available[..len].to_vec();
        self.consume(len);
        Ok(frames)
    }

    /// Consumes `len` bytes, or all that remain.
    pub fn skip_bytes(&mut self, len: u64) -> io::Result<()> {
        io::copy(&mut self.take(len), &mut io::sink()).map(drop)
    }

    /// Moves to the absolute `position`. Fails for a pipe.
    pub fn seek_to(&mut self, position: u64) -> io::Result<()> {
        let Source::File { file, .. } = &mut self.source else {
            return Err(io::ErrorKind::NotSeekable.into());
        };
        self.position = file.seek(SeekFrom::Start(position))?;
        self.buffer_start = self.buffer.len();
        Ok(())
    }

    /// Returns the remaining bytes as a seekable file. Unless they are a whole regular file, they
    /// are copied to an anonymous one.
    #[cfg(feature = "codecs")]
    pub fn into_file(mut self) -> io::Result<File> {
        let mut file = match self.source {
            Source::File { file, .. } if self.position == 0 => file,
            _ => {
                let mut copy = tempfile::tempfile()?;
                io::copy(&mut self, &mut copy)?;
                copy
            }
        };
        file.rewind()?;
        Ok(file)
    }
}

impl BufRead for ByteStream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.peek_bytes(1)?;
        Ok(&self.buffer[self.buffer_start..])
    }

    fn consume(&mut self, len: usize) {
        self.buffer_start += len;
        self.position += len as u64;
    }
}

impl Read for ByteStream {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(output)?;
        self.consume(len);
        Ok(len)
    }
}
