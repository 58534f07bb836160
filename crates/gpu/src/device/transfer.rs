//! Device buffers, transfers between them and the host, and waits.

use std::ops::Range;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use pulsenn_graph::{Error, Result};
use wgpu::BufferUsages;

use super::{Gpu, device_error};
use crate::ir::pad_to_vector;

/// Queued writes stay in host memory until a submission, so one follows each upload of this size.
const FLUSH_THRESHOLD_BYTES: usize = 1 << 20;

/// Receives the result of a mapping request.
pub(super) struct PendingMap(Receiver<Result<(), wgpu::BufferAsyncError>>);

/// Requests a mapping of `buffer`, which completes after the submissions that use it.
pub(super) fn request_map(buffer: &wgpu::Buffer, mode: wgpu::MapMode) -> PendingMap {
    let (sender, receiver) = channel();
    buffer.slice(..).map_async(mode, move |result| drop(sender.send(result)));
    PendingMap(receiver)
}

impl Gpu {
    /// Creates a buffer that can back a binding of `byte_len` bytes. One for uploads starts mapped.
    pub(super) fn create_buffer(&self, byte_len: usize, usage: BufferUsages) -> wgpu::Buffer {
        let is_upload = usage.contains(BufferUsages::MAP_WRITE);
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: pad_to_vector(byte_len) as u64,
            usage: if is_upload { usage } else { usage | BufferUsages::COPY_DST },
            mapped_at_creation: is_upload,
        })
    }

    /// Creates a buffer that holds `bytes` from the next submission on.
    pub(crate) fn upload_buffer(&self, bytes: &[u8], usage: BufferUsages) -> Result<wgpu::Buffer> {
        self.catch_errors(|| {
            let buffer = self.create_buffer(bytes.len(), usage);
            self.write_buffer(&buffer, 0, bytes);
            if bytes.len() >= FLUSH_THRESHOLD_BYTES {
                self.queue.submit([]);
            }
            Ok(buffer)
        })
    }

    /// Queues a write of `bytes` at `offset`, padded with zeros to a multiple of 4 bytes.
    pub(super) fn write_buffer(&self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) {
        let (words, remainder) = bytes.as_chunks::<4>();
        if !words.is_empty() {
            self.queue.write_buffer(buffer, offset as u64, words.as_flattened());
        }
        if !remainder.is_empty() {
            let mut last_word = [0; 4];
            last_word[..remainder.len()].copy_from_slice(remainder);
            self.queue.write_buffer(buffer, (offset + size_of_val(words)) as u64, &last_word);
        }
    }

    pub(super) fn create_encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// Waits for `submission`, or for the latest one if that failed. After `timeout`, the device counts as lost.
    pub(super) fn wait_for_submission(
        &self,
        submission: Option<wgpu::SubmissionIndex>,
        timeout: Duration,
    ) -> Result<()> {
        let wait = wgpu::PollType::Wait { submission_index: submission, timeout: Some(timeout) };
        match self.device.poll(wait) {
            Ok(_) => Ok(()),
            Err(wgpu::PollError::Timeout) => {
                let reason = format!("a submission exceeded the timeout of {timeout:?}");
                Err(device_error(self.loss_reason.get_or_init(|| reason)))
            }
            Err(error) => Err(self.make_map_error(error)),
        }
    }

    /// Waits for `pending`, after the submissions that use its buffer have completed. The callback
    /// may run on another thread that polls the device.
    pub(super) fn wait_for_map(&self, pending: PendingMap) -> Result<()> {
        const POLL_INTERVAL: Duration = Duration::from_millis(10);
        let start = std::time::Instant::now();
        loop {
            match pending.0.recv_timeout(POLL_INTERVAL) {
                Ok(result) => return result.map_err(|error| self.make_map_error(error)),
                Err(error) if start.elapsed() > self.capabilities().submission_timeout => {
                    return Err(self.make_map_error(error));
                }
                Err(_) => drop(self.device.poll(wgpu::PollType::Poll)),
            }
        }
    }

    pub(super) fn make_map_error(&self, cause: impl std::fmt::Display) -> Error {
        device_error(format!("cannot map the memory of {}: {cause}", self.name()))
    }

    /// Passes the contents of the mapped `buffer` to `read`, and unmaps it.
    pub(super) fn read_and_unmap<T>(
        &self,
        buffer: &wgpu::Buffer,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let result = buffer.slice(..).get_mapped_range().map(|view| read(&view));
        buffer.unmap();
        result.map_err(|error| self.make_map_error(error))
    }

    /// Submits `encoder`, and returns the byte `range` of `source` after its commands.
    pub(super) fn download_buffer(
        &self,
        mut encoder: wgpu::CommandEncoder,
        source: &wgpu::Buffer,
        range: Range<usize>,
    ) -> Result<Vec<u8>> {
        let byte_len = range.len();
        let staging = self.create_buffer(byte_len, BufferUsages::MAP_READ);
        encoder.copy_buffer_to_buffer(source, range.start as u64, &staging, 0, byte_len as u64);
        let submission = self.queue.submit([encoder.finish()]);
        let pending = request_map(&staging, wgpu::MapMode::Read);
        self.wait_for_submission(submission, self.capabilities().submission_timeout)?;
        self.wait_for_map(pending)?;
        self.read_and_unmap(&staging, |bytes| bytes[..byte_len].to_vec())
    }
}
