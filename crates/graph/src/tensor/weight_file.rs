//! Weights that are read from the model's file on demand.
//!
//! Most weights are read once, to be packed, so a resident copy would double the model's memory.
//! The file is read and not mapped: ONNX does not align its tensors, and overwriting a mapped file
//! changes results or raises `SIGBUS`.
//!
//! Loading records a checksum of each weight, and every later read verifies it. File metadata
//! cannot replace the checksum, because an overwrite can leave the same size and time stamps as a
//! `touch`. Reads are positional and take no lock, so threads and forked processes can share the
//! descriptor.

use std::fs::File;
use std::hash::Hasher;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::SystemTime;

use once_cell::race::OnceBox;
use rustc_hash::FxHasher;

use crate::{Error, Result};

/// The number of transient reads of a weight after which it becomes resident.
const MAX_TRANSIENT_READS: usize = 4;
/// Weights are read and hashed in blocks of this size, which stay in the L2 cache.
const BLOCK_BYTES: usize = 128 << 10;

/// An open model file or external data file.
pub struct WeightFile {
    file: File,
    path: PathBuf,
    version: FileVersion,
    /// The first failure to read a [`FileRange`].
    read_error: OnceBox<Error>,
}

/// The metadata that detects a write during loading, before the checksums exist.
#[derive(PartialEq)]
struct FileVersion {
    size: u64,
    modified: Option<SystemTime>,
}

impl FileVersion {
    fn query(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { size: metadata.len(), modified: metadata.modified().ok() })
    }
}

fn make_read_error(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot read {}: {cause}", path.display()))
}

#[cfg(unix)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    use std::os::windows::fs::FileExt;
    let mut filled = 0;
    while filled < buffer.len() {
        match file.seek_read(&mut buffer[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            byte_count => filled += byte_count,
        }
    }
    Ok(())
}

/// WebAssembly has neither threads nor `fork`, so nothing else moves the file offset.
#[cfg(not(any(unix, windows)))]
fn read_exact_at(mut file: &File, buffer: &mut [u8], offset: u64) -> io::Result<()> {
    use std::io::{Read, Seek};
    file.seek(io::SeekFrom::Start(offset))?;
    file.read_exact(buffer)
}

impl WeightFile {
    /// Opens `path` for reading.
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).map_err(|error| make_read_error(path, error))?;
        let version = FileVersion::query(&file).map_err(|error| make_read_error(path, error))?;
        Ok(Arc::new(Self { file, path: path.into(), version, read_error: OnceBox::new() }))
    }

    /// The size in bytes at the time of [`open`](Self::open).
    pub fn size(&self) -> u64 {
        self.version.size
    }

    /// Fills `buffer` from byte `offset`, while the model is loading.
    ///
    /// # Errors
    /// If the range passes the end of the file, or the file was modified after it was opened.
    pub fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let result = read_exact_at(&self.file, buffer, offset);
        self.check_version()?;
        result.map_err(|error| make_read_error(&self.path, error))
    }

    fn check_version(&self) -> Result<()> {
        match FileVersion::query(&self.file) {
            Ok(version) if version == self.version => Ok(()),
            Ok(_) => Err(make_read_error(&self.path, "the file was modified during loading")),
            Err(error) => Err(make_read_error(&self.path, error)),
        }
    }

    /// Fails if any weight could not be read as it was loaded. The caller must then discard
    /// everything that it computed from the file's weights.
    pub fn check(&self) -> Result<()> {
        self.read_error.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}

/// The bytes of one tensor in a [`WeightFile`].
pub(super) struct FileRange {
    pub file: Arc<WeightFile>,
    /// Whether every byte is zero.
    pub is_zero: bool,
    offset: u64,
    byte_len: usize,
    pub checksum: u64,
    read_count: AtomicUsize,
    resident: OnceBox<Vec<u64>>,
}

impl FileRange {
    /// Records the checksum of `byte_len` bytes at `offset`, with one block in memory at a time.
    pub fn new(file: Arc<WeightFile>, offset: u64, byte_len: usize) -> Result<Self> {
        let mut buffer = vec![0; byte_len.min(BLOCK_BYTES)];
        let (mut hasher, mut is_zero) = (FxHasher::default(), true);
        for start in (0..byte_len).step_by(BLOCK_BYTES) {
            let block = &mut buffer[..BLOCK_BYTES.min(byte_len - start)];
            read_exact_at(&file.file, block, offset + start as u64)
                .map_err(|error| make_read_error(&file.path, error))?;
            hasher.write(block);
            is_zero = is_zero && block.iter().all(|&byte| byte == 0);
        }
        file.check_version()?;
        let (checksum, read_count) = (hasher.finish(), AtomicUsize::new(0));
        Ok(Self { file, is_zero, offset, byte_len, checksum, read_count, resident: OnceBox::new() })
    }

    fn read_verified(&self, bytes: &mut [u8]) -> Result<()> {
        const CHANGED: &str = "the file has changed since it was loaded; load the model again";
        let WeightFile { file, path, .. } = &*self.file;
        let (mut hasher, mut offset) = (FxHasher::default(), self.offset);
        for block in bytes.chunks_mut(BLOCK_BYTES) {
            read_exact_at(file, block, offset).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => make_read_error(path, CHANGED),
                _ => make_read_error(path, error),
            })?;
            hasher.write(block);
            offset += block.len() as u64;
        }
        if hasher.finish() == self.checksum { Ok(()) } else { Err(make_read_error(path, CHANGED)) }
    }

    /// On failure, records the error for [`WeightFile::check`] and returns bytes of `0xff`, which
    /// are NaN in every float type.
    fn read_words(&self) -> Vec<u64> {
        let mut words = vec![0; self.byte_len.div_ceil(size_of::<u64>())];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..self.byte_len];
        if let Err(error) = self.read_verified(bytes) {
            self.file.read_error.get_or_init(|| Box::new(error));
            bytes.fill(u8::MAX);
        }
        words
    }

    /// Returns the contents, which stay in memory from now on. Racing threads each read a copy, and
    /// one copy is retained.
    pub fn load_resident(&self) -> &[u64] {
        self.resident.get_or_init(|| Box::new(self.read_words()))
    }

    /// Returns a temporary copy of the contents, or `None` if the caller should use
    /// [`load_resident`](Self::load_resident) because they are resident or read often.
    pub fn load_transient(&self) -> Option<Vec<u64>> {
        let is_rarely_read = self.resident.get().is_none()
            && self.read_count.fetch_add(1, Relaxed) < MAX_TRANSIENT_READS;
        is_rarely_read.then(|| self.read_words())
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::Seek;
    use std::os::unix::fs::FileExt;

    use super::*;

    const OFFSET: usize = 3;
    const BYTE_LEN: usize = 2 * BLOCK_BYTES + 21;

    fn create_range(contents: &[u8]) -> (tempfile::NamedTempFile, FileRange) {
        let temporary = tempfile::NamedTempFile::new().unwrap();
        temporary.as_file().write_all_at(contents, OFFSET as u64).unwrap();
        let file = WeightFile::open(temporary.path()).unwrap();
        (temporary, FileRange::new(file, OFFSET as u64, contents.len()).unwrap())
    }

    /// A forked process shares the descriptor's offset with its parent and siblings.
    #[test]
    fn reads_neither_use_nor_move_the_file_offset() {
        let mut contents = vec![0; BYTE_LEN];
        fastrand::Rng::with_seed(1).fill(&mut contents);
        let (_temporary, range) = create_range(&contents);
        let mut descriptor = &range.file.file;
        descriptor.seek(io::SeekFrom::Start(77)).unwrap();
        assert!(bytemuck::cast_slice::<_, u8>(&range.read_words())[..BYTE_LEN] == contents);
        assert_eq!(descriptor.stream_position().unwrap(), 77);
    }

    #[test]
    fn checksum_detects_any_flipped_bit() {
        let mut rng = fastrand::Rng::with_seed(2);
        let boundaries = [0, BLOCK_BYTES - 1, BLOCK_BYTES, BYTE_LEN - 1];
        for index in boundaries.into_iter().chain([0; 16].map(|_| rng.usize(..BYTE_LEN))) {
            let (temporary, range) = create_range(&vec![0; BYTE_LEN]);
            assert!(range.is_zero);
            temporary.as_file().write_all_at(&[1 << (index % 8)], (OFFSET + index) as u64).unwrap();
            range.load_resident();
            assert!(range.file.check().is_err(), "byte {index}");
        }
    }
}
