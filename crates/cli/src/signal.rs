//! SIGINT and SIGTERM, which end a recording as the end of its input would, and otherwise exit.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;

/// Signals within this time of the first count as one: `timeout` and shell wrappers send two.
const DUPLICATE_WINDOW: Duration = Duration::from_secs(1);
/// The time by which a signal may lag the exit of another process that it was also sent to.
const DELIVERY_TIMEOUT: Duration = Duration::from_millis(200);

struct Signal {
    /// 128 plus the signal's number, as a shell reports it.
    exit_status: u8,
    time: Instant,
}

static FIRST_SIGNAL: OnceLock<Signal> = OnceLock::new();
static IS_RECORDING: AtomicBool = AtomicBool::new(false);
static EXIT_LOCK: Mutex<()> = Mutex::new(());

#[cfg(unix)]
pub fn install_handler() -> Result<()> {
    use signal_hook::consts::{SIGINT, SIGTERM};
    let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
    std::thread::Builder::new().spawn(move || signals.forever().for_each(handle_signal))?;
    Ok(())
}

#[cfg(not(unix))]
pub fn install_handler() -> Result<()> {
    const SIGINT: i32 = 2;
    Ok(ctrlc::set_handler(|| handle_signal(SIGINT))?)
}

fn handle_signal(number: i32) {
    let exit_status = 128 + number as u8;
    let first = FIRST_SIGNAL.get_or_init(|| Signal { exit_status, time: Instant::now() });
    if IS_RECORDING.load(Ordering::Relaxed) && first.time.elapsed() < DUPLICATE_WINDOW {
        return;
    }
    let _guard = defer_exit();
    std::process::exit(exit_status.into());
}

/// Records that data has arrived from a pipe. From now on, the first signal does not exit.
pub fn start_recording() {
    IS_RECORDING.store(true, Ordering::Relaxed);
}

/// Delays the exit on a signal until the guard is dropped.
pub fn defer_exit() -> MutexGuard<'static, ()> {
    EXIT_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the exit status for the first signal, if one has been received.
pub fn get_exit_status() -> Option<u8> {
    FIRST_SIGNAL.get().map(|signal| signal.exit_status)
}

pub fn is_interrupted() -> bool {
    FIRST_SIGNAL.get().is_some()
}

/// Returns whether a signal explains the failure of a pipe during a recording. Ctrl-C goes to every
/// process of a pipeline, so this waits for up to [`DELIVERY_TIMEOUT`].
pub fn wait_for_interrupt() -> bool {
    let start = Instant::now();
    while IS_RECORDING.load(Ordering::Relaxed)
        && !is_interrupted()
        && start.elapsed() < DELIVERY_TIMEOUT
    {
        std::thread::sleep(DELIVERY_TIMEOUT / 20);
    }
    is_interrupted()
}
