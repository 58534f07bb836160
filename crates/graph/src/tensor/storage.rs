//! Tensor memory, and a pool that reuses it.

use std::sync::{Arc, Weak};

use super::weight_file::FileRange;
use crate::sync::Mutex;
use crate::{Error, Result};

/// Fails if the system cannot allocate `byte_count` bytes, where the allocation itself would abort.
pub fn ensure_memory(byte_count: usize) -> Result<()> {
    /// Smaller requests are not probed, to save the system calls.
    const MIN_PROBED_BYTES: usize = 64 << 20;
    let mut probe = Vec::<u8>::new();
    if byte_count >= MIN_PROBED_BYTES
        && std::hint::black_box(&mut probe).try_reserve_exact(byte_count).is_err()
    {
        let message = format!("cannot allocate {} MiB of memory", byte_count >> 20);
        return Err(Error::unsupported(message));
    }
    Ok(())
}

/// A tensor's bytes, stored as `u64`s so that every element type is aligned.
#[doc(hidden)]
pub struct Storage {
    /// Empty if `file_range` is set.
    words: Vec<u64>,
    pub(super) file_range: Option<Box<FileRange>>,
    /// The [`BufferPool`] that receives `words` on drop.
    pool: Weak<Mutex<Vec<u64>>>,
}

impl Storage {
    pub(super) fn from_words(words: Vec<u64>) -> Self {
        Self { words, file_range: None, pool: Weak::new() }
    }

    pub(super) fn zeroed(byte_len: usize) -> Self {
        Self::from_words(vec![0; byte_len.div_ceil(size_of::<u64>())])
    }

    pub(super) fn from_file_range(range: FileRange) -> Self {
        Self { words: Vec::new(), file_range: Some(range.into()), pool: Weak::new() }
    }

    pub(super) fn words(&self) -> &[u64] {
        self.file_range.as_ref().map_or(&self.words, |range| range.load_resident())
    }

    pub(super) fn words_mut(&mut self) -> &mut [u64] {
        if self.file_range.is_some() {
            *self = self.clone();
        }
        &mut self.words
    }
}

impl Clone for Storage {
    fn clone(&self) -> Self {
        Self::from_words(self.words().to_vec())
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            *pool.lock() = std::mem::take(&mut self.words);
        }
    }
}

/// Retains the buffer of its most recently dropped tensor for the next allocation. Page faults on
/// fresh memory take longer than many models take to write their output.
#[derive(Default)]
pub struct BufferPool(Arc<Mutex<Vec<u64>>>);

impl BufferPool {
    pub(super) fn allocate(&self, byte_len: usize) -> Storage {
        let word_count = byte_len.div_ceil(size_of::<u64>());
        let mut words = std::mem::take(&mut *self.0.lock());
        if words.len() != word_count {
            words = vec![0; word_count];
        }
        Storage { words, file_range: None, pool: Arc::downgrade(&self.0) }
    }
}
