//! Batches: many streams of one model, whose steps run as one program.

use pulsenn_stream::{BatchMembers, BatchScheduler, StagedStep};

use super::{Phase, Ready, Stream};
use crate::device::Program;
use crate::{Error, Result, TensorView};

/// The most members of a batch.
const MAX_MEMBERS: usize = 1 << 20;

/// Numbered streams that start, pause, finish and reset separately, as a server's callers do.
///
/// Each member gives what a [`Stream`] of its own would. Members that take the same step in one
/// [`push`](Self::push) run it as one program, which reads the weights once for all of them.
///
/// ```no_run
/// # fn main() -> Result<(), pulsenn::Error> {
/// # let model = pulsenn::Model::load("enhancer.onnx")?;
/// # let (a, b) = (pulsenn::Tensor::scalar(0f32), pulsenn::Tensor::scalar(0f32));
/// let mut batch = model.stream().build()?.batch(64)?;
/// batch.push(&[(3, &[a.view()]), (7, &[b.view()])])?;
/// let ready = batch.ready(3)?;
/// batch.finish(7)?;
/// batch.reset(7)?;
/// # Ok(()) }
/// ```
pub struct Batch {
    streams: Streams,
    /// The result of the last push for each member that it included.
    outcomes: Vec<Option<Result<()>>>,
    lanes: BatchScheduler<Program>,
}

struct Streams(Vec<Stream>);

impl BatchMembers<Program> for Streams {
    fn staged_step(&mut self, member: usize) -> Option<StagedStep<'_, Program>> {
        self.0[member].engine.staged_step()
    }
}

impl Stream {
    /// A batch whose members all start as clones of this stream.
    ///
    /// # Errors
    /// [`Error::Input`] unless there are 1 to 1,048,576 members.
    pub fn batch(&self, members: usize) -> Result<Batch> {
        if !(1..=MAX_MEMBERS).contains(&members) {
            return Err(Error::Input(format!(
                "a batch has 1 to {MAX_MEMBERS} members, got {members}"
            )));
        }
        let streams = Streams(vec![self.clone(); members]);
        Ok(Batch { streams, outcomes: vec![None; members], lanes: BatchScheduler::default() })
    }
}

impl Batch {
    /// The number of members.
    pub fn members(&self) -> usize {
        self.outcomes.len()
    }

    /// Gives some members their next chunks, as [`Stream::push`] does. The others wait.
    ///
    /// # Errors
    /// If a member does not exist or is listed twice. Nothing has then changed. An error in one
    /// member's chunks or steps touches no other member, and [`ready`](Self::ready) returns it.
    pub fn push(&mut self, chunks: &[(usize, &[TensorView<'_>])]) -> Result<()> {
        let mut active_members: Vec<_> = chunks.iter().map(|chunks| chunks.0).collect();
        active_members.sort_unstable();
        active_members.last().map_or(Ok(()), |&last| self.validate_member(last))?;
        if let Some(pair) = active_members.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::Input(format!("member {} is given twice", pair[0])));
        }
        self.outcomes.fill(None);
        for &(member, chunks) in chunks {
            let stream = &mut self.streams.0[member];
            let result = stream.validate_chunks(chunks).and_then(|()| {
                stream.engine.enqueue_chunks(chunks, &mut stream.ports, &mut |arena| {
                    self.lanes.restore_state(member, arena)
                })
            });
            self.record_outcome(member, result);
        }
        let model = self.streams.0[0].engine.model().clone();
        loop {
            active_members.retain(|&member| self.stage_next_step(member));
            if active_members.is_empty() {
                return Ok(());
            }
            for (member, error) in
                self.lanes.run_staged_steps(&model.0.compiler, &mut self.streams, &active_members)
            {
                self.record_outcome(member, Err(error.into()));
            }
            for &member in &active_members {
                if let Some(Ok(())) = self.outcomes[member] {
                    let result = self.streams.0[member].engine.collect_outputs();
                    self.record_outcome(member, result);
                }
            }
        }
    }

    /// Whether a member has another step to run.
    fn stage_next_step(&mut self, member: usize) -> bool {
        let Some(Ok(())) = self.outcomes[member] else { return false };
        let engine = &mut self.streams.0[member].engine;
        engine.stage_next_step(&mut |arena| self.lanes.restore_state(member, arena)).unwrap_or_else(
            |error| {
                self.record_outcome(member, Err(error));
                false
            },
        )
    }

    fn record_outcome(&mut self, member: usize, result: Result<()>) {
        if result.as_ref().is_err_and(|error| !matches!(error, Error::Input(_))) {
            self.streams.0[member].phase = Phase::Failed;
        }
        self.outcomes[member] = Some(result);
    }

    /// What the last push gave a member.
    ///
    /// # Errors
    /// The member's own error, or [`Error::Input`] if it was not included in that push.
    pub fn ready(&self, member: usize) -> Result<Ready<'_>> {
        self.validate_member(member)?;
        let make_absent_error =
            || Err(Error::Input(format!("member {member} was not included in the last push")));
        self.outcomes[member].clone().unwrap_or_else(make_absent_error)?;
        Ok(Ready(&self.streams.0[member]))
    }

    /// Ends one member's input, as [`Stream::finish`] does.
    pub fn finish(&mut self, member: usize) -> Result<Ready<'_>> {
        self.validate_member(member)?;
        self.outcomes[member] = None;
        if let Some(staged) = self.streams.staged_step(member) {
            self.lanes.restore_state(member, staged.arena);
        }
        self.streams.0[member].finish()
    }

    /// Starts a new signal in one member.
    pub fn reset(&mut self, member: usize) -> Result<()> {
        self.release_member(member)?;
        self.streams.0[member].reset();
        Ok(())
    }

    /// A snapshot of one member, which goes on as a stream of its own.
    pub fn get(&self, member: usize) -> Result<Stream> {
        self.validate_member(member)?;
        let mut stream = self.streams.0[member].clone();
        if let Some(staged) = stream.engine.staged_step() {
            self.lanes.copy_state(member, staged.arena);
        }
        Ok(stream)
    }

    /// Replaces `member` by `stream`, which streams the same model and may be at any position.
    pub fn set(&mut self, member: usize, stream: Stream) -> Result<()> {
        let (first, other) = (&self.streams.0[0], stream.engine.model());
        let names = |stream: &Stream| -> Vec<_> {
            let inputs = stream.inputs().iter().map(|port| port.name.clone());
            inputs.chain(stream.outputs().iter().map(|output| output.name.clone())).collect()
        };
        if !std::sync::Arc::ptr_eq(&first.engine.model().0, &other.0)
            || names(first) != names(&stream)
        {
            return Err(Error::Input(
                "the members of a batch must stream the same ports of one loaded model".into(),
            ));
        }
        self.release_member(member)?;
        self.streams.0[member] = stream;
        Ok(())
    }

    /// The members whose steps currently run together with others'.
    pub fn shared(&self) -> usize {
        self.lanes.occupied_slot_count()
    }

    fn release_member(&mut self, member: usize) -> Result<()> {
        self.validate_member(member)?;
        self.outcomes[member] = None;
        self.lanes.release_slot(member);
        Ok(())
    }

    fn validate_member(&self, member: usize) -> Result<()> {
        match self.members() {
            count if member < count => Ok(()),
            count => Err(Error::Input(format!("a batch of {count} has no member {member}"))),
        }
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch").field("members", &self.members()).finish_non_exhaustive()
    }
}
