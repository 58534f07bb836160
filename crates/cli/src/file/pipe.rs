//! Reads a pipe on a thread, so that a signal can end the input while its producer is idle.

use std::io::{self, Read};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use crate::signal;

/// The default capacity of a Linux pipe.
const PIPE_BYTES: usize = 64 << 10;
/// The interval at which an idle reader checks for a signal.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After a signal, the total time to wait for what the producer flushes as it exits.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
/// After a signal, the limit on further bytes: the thread's block, the pipe and a final flush.
const MAX_DRAIN_BYTES: usize = 4 * PIPE_BYTES;

pub struct PipeReader {
    /// The mutex only makes the reader `Sync`, which the demuxers require.
    blocks: Mutex<Receiver<io::Result<Vec<u8>>>>,
    drain_time: Duration,
    drained_bytes: usize,
}

impl PipeReader {
    pub fn spawn(mut pipe: impl Read + Send + 'static) -> io::Result<Self> {
        let (sender, blocks) = sync_channel(0);
        std::thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; PIPE_BYTES];
            loop {
                let result = match pipe.read(&mut buffer) {
                    Ok(0) => return,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    result => result.map(|len| buffer[..len].to_vec()),
                };
                signal::start_recording();
                if sender.send(result).is_err() {
                    return;
                }
            }
        })?;
        Ok(Self { blocks: Mutex::new(blocks), drain_time: Duration::ZERO, drained_bytes: 0 })
    }

    /// Returns bytes as soon as any arrive. The result is empty at the end of the input, and after a
    /// signal once the data in transit has been returned.
    pub fn read_block(&mut self) -> io::Result<Vec<u8>> {
        let blocks = self.blocks.get_mut().expect("the mutex is never locked");
        while self.drain_time < DRAIN_TIMEOUT && self.drained_bytes < MAX_DRAIN_BYTES {
            let drain_start = signal::is_interrupted().then(Instant::now);
            let block = match blocks.recv_timeout(POLL_INTERVAL) {
                Ok(block) => block?,
                Err(RecvTimeoutError::Timeout) => Vec::new(),
                Err(RecvTimeoutError::Disconnected) => break,
            };
            if let Some(start) = drain_start {
                self.drain_time += start.elapsed();
                self.drained_bytes += block.len();
            }
            if !block.is_empty() {
                return Ok(block);
            }
        }
        Ok(Vec::new())
    }
}
