//! The end of a stream.

use pulsenn_graph::{Bindings, Tensor};

use super::{Backend, FrameQueue, Program, Runner};
use crate::{Error, Result};

impl<P: Program> Runner<P> {
    /// Ends the input, and produces the remaining outputs. If no step has consumed any input, all of
    /// it is passed to `run_whole` instead, since the graph's guards may not hold for so few frames.
    pub fn finish<B: Backend<Program = P>, E: From<Error>>(
        &mut self,
        backend: &B,
        run_whole: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>, E>,
    ) -> Result<(), E> {
        self.clear_outputs();
        if let Some(tick @ 1..) = self.tick {
            let lengths = self.bind_input_lengths()?;
            if let Some(step) =
                self.plan.compile_final_step(backend, tick, self.capacity_tick, &lengths)?
            {
                self.run_with_external_state(&step)?;
            }
        } else {
            let results =
                run_whole(&self.inputs.iter().map(FrameQueue::to_tensor).collect::<Vec<_>>());
            // An empty stream has empty outputs, even if the model rejects an empty input.
            let is_empty = self.inputs.iter().all(FrameQueue::is_empty)
                && self.plan.timings().iter().all(Option::is_some);
            let results = if is_empty { results.unwrap_or_default() } else { results? };
            for (output, result) in self.outputs.iter_mut().zip(results) {
                output.append_result(result.view())?;
            }
        }
        self.make_outputs_contiguous();
        Ok(())
    }

    /// Binds each input's length symbol to the number of frames received.
    fn bind_input_lengths(&self) -> Result<Bindings> {
        let mut lengths = Bindings::new();
        for (index, symbol) in self.plan.analysis.clock.symbols.iter().enumerate() {
            let frame_count = self.count_received_frames(index);
            let previous = lengths.insert(symbol.clone(), frame_count.into());
            if let Some(other_count) = previous.filter(|count| !count.is(frame_count)) {
                return Err(Error::Input(format!(
                    "inputs that share the length {symbol} got {other_count} and {frame_count} frames"
                )));
            }
        }
        Ok(lengths)
    }
}
