//! Fork-join parallel-for over the tasks of one step.
//!
//! The calling thread is worker 0. Pool threads spin for the length of one run, and claim task ranges
//! from an atomic counter. The caller waits only for claimed ranges, so a busy pool costs only speed.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use pulsenn_graph::{Error, Result};
use pulsenn_kernels::FlushDenormals;

use super::ThreadPool;

/// Task ranges of a step for each thread, which balance threads of unequal speed.
const RANGES_PER_THREAD: usize = 8;
/// Polls after which a waiting thread yields, some tens of microseconds.
const MAX_SPIN_COUNT: u32 = 2000;
/// The value of [`WorkQueue::cursor`] once the region has ended.
const CLOSED: u64 = u64::MAX;

/// Runs a range of tasks. The arguments are the step's index, the range and the worker's index.
type TaskFn<'a> = dyn Fn(usize, Range<usize>, usize) + Sync + 'a;

struct WorkQueue {
    /// The step's index in the high 32 bits, and the count of its unclaimed ranges in the low 32.
    cursor: AtomicU64,
    task_count: AtomicUsize,
    range_count: AtomicUsize,
    unfinished_count: AtomicUsize,
    /// The message of the first task that panicked.
    panic_message: OnceLock<String>,
    /// Valid while any claimed range is unfinished.
    run_tasks: *const TaskFn<'static>,
}

// SAFETY: `run_tasks` points to a `Sync` closure, and the other fields are `Send` and `Sync`.
unsafe impl Send for WorkQueue {}
// SAFETY: as above.
unsafe impl Sync for WorkQueue {}

impl WorkQueue {
    /// Claims and runs one task range. Returns false if none is left.
    fn run_next_range(&self, worker_index: usize) -> bool {
        let claim = |cursor: u64| (cursor != CLOSED && cursor as u32 > 0).then(|| cursor - 1);
        #[allow(deprecated, reason = "the compiler that tests Arm has no `try_update`")]
        let Ok(cursor) = self.cursor.fetch_update(AcqRel, Acquire, claim) else { return false };
        let (task_count, range_count) =
            (self.task_count.load(Relaxed), self.range_count.load(Relaxed));
        let range_index = range_count - cursor as u32 as usize;
        let get_start = |range_index: usize| range_index * task_count / range_count;
        let tasks = get_start(range_index)..get_start(range_index + 1);
        // SAFETY: `parallel_for` keeps the closure alive until this range is counted as finished.
        let run_tasks = unsafe { &*self.run_tasks };
        // A panic that left a pool thread would abort the process.
        let run_range = || run_tasks((cursor >> 32) as usize, tasks, worker_index);
        if let Err(payload) = catch_unwind(AssertUnwindSafe(run_range)) {
            let formatted = payload.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(payload.downcast_ref::<&str>().copied());
            _ = self.panic_message.set(message.unwrap_or("no message").into());
        }
        self.unfinished_count.fetch_sub(1, Release);
        true
    }
}

/// Spins for the first [`MAX_SPIN_COUNT`] polls, and yields after that.
fn back_off(poll_count: &mut u32) {
    *poll_count = poll_count.saturating_add(1);
    if *poll_count < MAX_SPIN_COUNT { std::hint::spin_loop() } else { std::thread::yield_now() }
}

/// The time during which the pool's threads serve one run. They sleep again once it is dropped.
pub(super) struct ParallelRegion<'a> {
    queue: Arc<WorkQueue>,
    thread_count: usize,
    run_tasks: PhantomData<&'a TaskFn<'a>>,
}

impl<'a> ParallelRegion<'a> {
    /// Wakes the threads of `pool`, each of which calls `run_tasks` with a worker index of its own.
    pub fn new(pool: &ThreadPool, run_tasks: &'a TaskFn<'a>) -> Result<Self> {
        // SAFETY: only the lifetime changes, and `parallel_for` outlasts every use of the pointer.
        let run_tasks =
            unsafe { std::mem::transmute::<*const TaskFn<'a>, *const TaskFn<'static>>(run_tasks) };
        let queue = Arc::new(WorkQueue {
            cursor: 0.into(),
            task_count: 0.into(),
            range_count: 0.into(),
            unfinished_count: 0.into(),
            panic_message: OnceLock::new(),
            run_tasks,
        });
        let thread_count = pool.get_thread_count();
        let region = Self { queue: queue.clone(), thread_count, run_tasks: PhantomData };
        pool.spawn_workers(move |worker_index| {
            let (_mode, mut poll_count) = (FlushDenormals::new(), 0);
            while queue.cursor.load(Relaxed) != CLOSED {
                if queue.run_next_range(worker_index) {
                    poll_count = 0;
                } else {
                    back_off(&mut poll_count);
                }
            }
        })?;
        Ok(region)
    }

    /// Runs tasks `0..task_count` of step `step_index` on all workers, and blocks until they finish.
    ///
    /// # Errors
    /// If a task panicked on any thread.
    pub fn parallel_for(&self, step_index: usize, task_count: usize) -> Result<()> {
        let queue = &*self.queue;
        let range_count = task_count.min(self.thread_count * RANGES_PER_THREAD);
        queue.task_count.store(task_count, Relaxed);
        queue.range_count.store(range_count, Relaxed);
        queue.unfinished_count.store(range_count, Relaxed);
        queue.cursor.store((step_index as u64) << 32 | range_count as u64, Release);
        while queue.run_next_range(0) {}
        let mut poll_count = 0;
        while queue.unfinished_count.load(Acquire) > 0 {
            back_off(&mut poll_count);
        }
        match queue.panic_message.get() {
            Some(message) => Err(Error::invalid(format!("a kernel panicked: {message}"))),
            None => Ok(()),
        }
    }
}

impl Drop for ParallelRegion<'_> {
    fn drop(&mut self) {
        self.queue.cursor.store(CLOSED, Release);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn panic_on_pool_thread_is_an_error_and_leaves_the_pool_usable() {
        let pool = ThreadPool::new(1).unwrap();
        // Each of the two tasks waits for the other, so the pool's thread runs one of them.
        let barrier = Barrier::new(2);
        let run_tasks = |step_index: usize, _: Range<usize>, worker_index: usize| {
            barrier.wait();
            assert!(step_index != 0 || worker_index == 0, "worker {worker_index} failed");
        };
        let run_step =
            |step_index| ParallelRegion::new(&pool, &run_tasks)?.parallel_for(step_index, 2);
        assert!(run_step(0).unwrap_err().to_string().contains("worker 1 failed"));
        run_step(1).unwrap();
    }
}
