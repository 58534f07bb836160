//! The worker threads of one model.

use pulsenn_graph::sync::{Mutex, get_fork_generation};
use pulsenn_graph::{Error, Result};

/// The threads besides the caller's. A forked child starts its own on first use.
pub(crate) struct ThreadPool {
    worker_count: usize,
    workers: Mutex<Workers>,
}

/// Threads that exist only in the process that started them.
struct Workers {
    fork_generation: u32,
    /// `None` only while it is dropped.
    pool: Option<rayon_core::ThreadPool>,
}

impl Workers {
    fn start(worker_count: usize) -> Result<Self> {
        let builder = rayon_core::ThreadPoolBuilder::new().num_threads(worker_count);
        let pool = builder.thread_name(|_| "pulsenn".into()).build().map_err(|error| {
            Error::invalid(format!("cannot start {} threads: {error}", worker_count + 1))
        })?;
        Ok(Self { fork_generation: get_fork_generation(), pool: Some(pool) })
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // Stopping the parent's threads would take locks that they may have held during the fork.
        if self.fork_generation != get_fork_generation() {
            std::mem::forget(self.pool.take());
        }
    }
}

impl ThreadPool {
    /// Starts `worker_count` threads, which sleep until [`spawn_workers`](Self::spawn_workers).
    pub fn new(worker_count: usize) -> Result<Self> {
        Ok(Self { worker_count, workers: Mutex::new(Workers::start(worker_count)?) })
    }

    /// The count of threads in a parallel region, the caller's included.
    pub fn get_thread_count(&self) -> usize {
        self.worker_count + 1
    }

    /// Queues one call of `job` for each worker index from 1 on, and does not wait for them.
    pub fn spawn_workers(&self, job: impl FnOnce(usize) + Clone + Send + 'static) -> Result<()> {
        let mut workers = self.workers.lock();
        if workers.fork_generation != get_fork_generation() {
            *workers = Workers::start(self.worker_count)?;
        }
        let Some(pool) = &workers.pool else { return Ok(()) };
        for worker_index in 1..=self.worker_count {
            let job = job.clone();
            pool.spawn(move || job(worker_index));
        }
        Ok(())
    }
}
