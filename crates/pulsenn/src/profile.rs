//! Where a call spends its time.

use std::time::Duration;

use crate::device::{Arena, Program};
use crate::{Device, Result, TensorView};

/// One step of a plan, and what it costs.
#[derive(Clone, Debug)]
pub struct StepTime {
    /// The kernel and its sizes.
    pub kernel: String,
    /// The node of the model's file that the step came from.
    pub node: String,
    /// Where it runs. On a model for the GPU, a step without a kernel runs on the CPU.
    pub device: Device,
    /// Floating-point operations in one call.
    pub flops: u64,
    /// Whether the step has no kernel, and runs the slow reference instead.
    pub reference: bool,
    /// The mean time of one call, which includes reading the clock.
    pub time: Duration,
}

/// Runs a program `repeat_count` times. `write_inputs` writes the inputs that are not `borrowed_inputs` before each run.
pub(crate) fn time_steps(
    program: &Program,
    arena: &mut Arena,
    borrowed_inputs: &[TensorView<'_>],
    repeat_count: u32,
    mut write_inputs: impl FnMut(&mut Arena),
) -> Result<Vec<StepTime>> {
    let mut steps = program.steps();
    let mut times = vec![Duration::ZERO; steps.len()];
    for _ in 0..repeat_count {
        write_inputs(arena);
        program.run_timed(arena, borrowed_inputs, &mut times)?;
    }
    steps.iter_mut().zip(times).for_each(|(step, time)| step.time = time / repeat_count.max(1));
    Ok(steps)
}
