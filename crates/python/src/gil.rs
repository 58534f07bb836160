//! Decides which calls release the GIL.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use pulsenn::TensorView;
use pyo3::Python;

/// Reacquiring the GIL from a busy thread costs up to the interpreter's switch interval, 5 ms by
/// default, so a call shorter than a twentieth of that keeps it.
const LONG_CALL_SECONDS: f32 = 250e-6;

/// The last call's seconds per input byte, as the bits of an `f32`.
pub struct GilPolicy(AtomicU32);

impl Default for GilPolicy {
    fn default() -> Self {
        Self(AtomicU32::new(f32::INFINITY.to_bits()))
    }
}

impl GilPolicy {
    /// Runs `call`, releasing the GIL if the size of `inputs` predicts at least [`LONG_CALL_SECONDS`].
    pub fn run_call<T: Send>(
        &self,
        py: Python<'_>,
        inputs: &[TensorView<'_>],
        call: impl FnOnce() -> T + Send,
    ) -> T {
        let bytes = inputs.iter().map(|input| input.bytes().len()).sum::<usize>().max(1) as f32;
        let timed_call = || {
            let start = Instant::now();
            let result = call();
            self.0.store((start.elapsed().as_secs_f32() / bytes).to_bits(), Relaxed);
            result
        };
        let predicted_seconds = f32::from_bits(self.0.load(Relaxed)) * bytes;
        if predicted_seconds < LONG_CALL_SECONDS { timed_call() } else { py.detach(timed_call) }
    }
}
