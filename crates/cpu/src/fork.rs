//! Makes `fork` wait for the engine's critical sections.

/// Registers the handlers of [`pulsenn_graph::sync`] with the system, once for each process.
pub(crate) fn register_fork_handlers() {
    #[cfg(unix)]
    {
        use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

        use pulsenn_graph::sync::{prepare_fork, resume_child, resume_parent};

        // A `Once` would itself be a lock that a fork could find held.
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if !IS_REGISTERED.swap(true, Relaxed) {
            // SAFETY: the handlers only use atomics and sleep, which a forked child may do.
            unsafe {
                libc::pthread_atfork(Some(prepare_fork), Some(resume_parent), Some(resume_child))
            };
        }
    }
}
