//! The engine's mutex, and the critical sections that a `fork` waits for.
//!
//! A forked child has only the thread that called `fork`, so a lock or a lazy initialization that
//! another thread held would never be released there. Every such critical section holds a
//! [`ForkGuard`], and the back end registers [`prepare_fork`] and its counterparts with the system.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{OnceLock, PoisonError};
use std::time::Duration;

/// The bit of [`STATE`] that is set while a thread forks.
const FORK_PENDING: usize = 1 << (usize::BITS - 1);
/// Short beside a `fork` and beside planning, which is the longest critical section.
const POLL_INTERVAL: Duration = Duration::from_micros(100);

/// [`FORK_PENDING`], and the count of threads that are in a critical section.
static STATE: AtomicUsize = AtomicUsize::new(0);
static FORK_GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static GUARD_DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Adds `increment` to [`STATE`] once no fork is pending.
fn add_to_state(increment: usize) {
    let mut state = 0;
    while let Err(actual) = STATE.compare_exchange_weak(state, state + increment, Acquire, Relaxed)
    {
        if actual & FORK_PENDING != 0 {
            std::thread::sleep(POLL_INTERVAL);
        }
        state = actual & !FORK_PENDING;
    }
}

/// Delays a `fork` on any other thread until it is dropped. Guards on one thread may nest.
///
/// Its holder must not wait for another thread that has yet to acquire a guard.
#[must_use]
pub struct ForkGuard(PhantomData<*const ()>);

impl ForkGuard {
    /// Enters a critical section, after any `fork` that is in progress.
    pub fn acquire() -> Self {
        if GUARD_DEPTH.replace(GUARD_DEPTH.get() + 1) == 0 {
            add_to_state(1);
        }
        Self(PhantomData)
    }
}

impl Drop for ForkGuard {
    fn drop(&mut self) {
        if GUARD_DEPTH.replace(GUARD_DEPTH.get() - 1) == 1 {
            STATE.fetch_sub(1, Release);
        }
    }
}

/// Blocks new critical sections, and waits until those of other threads have ended.
pub extern "C" fn prepare_fork() {
    add_to_state(FORK_PENDING);
    let own_count = usize::from(GUARD_DEPTH.get() > 0);
    while STATE.load(Acquire) != FORK_PENDING + own_count {
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Undoes [`prepare_fork`] in the parent process.
pub extern "C" fn resume_parent() {
    STATE.fetch_sub(FORK_PENDING, Release);
}

/// Undoes [`prepare_fork`] in the child process.
pub extern "C" fn resume_child() {
    FORK_GENERATION.fetch_add(1, Relaxed);
    resume_parent();
}

/// The count of forks that led to this process. Threads of an earlier generation do not exist here.
pub fn get_fork_generation() -> u32 {
    FORK_GENERATION.load(Relaxed)
}

/// [`OnceLock::get_or_init`], with `init` as a critical section.
pub fn get_or_init<T>(cell: &OnceLock<T>, init: impl FnOnce() -> T) -> &T {
    cell.get().unwrap_or_else(|| {
        let _guard = ForkGuard::acquire();
        cell.get_or_init(init)
    })
}

/// A mutex that is never held across a `fork`. It ignores poisoning, so `T` must stay valid if its
/// holder panics, as a cache does.
#[derive(Debug, Default)]
pub struct Mutex<T>(std::sync::Mutex<T>);

/// Exclusive access to the value of a [`Mutex`].
pub struct MutexGuard<'a, T> {
    // Fields drop in order: the mutex is unlocked before a `fork` may proceed.
    inner: std::sync::MutexGuard<'a, T>,
    _fork_guard: ForkGuard,
}

impl<T> Mutex<T> {
    /// An unlocked mutex that holds `value`.
    pub const fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    /// Blocks until this thread has exclusive access.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let _fork_guard = ForkGuard::acquire();
        MutexGuard { inner: self.0.lock().unwrap_or_else(PoisonError::into_inner), _fork_guard }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}
