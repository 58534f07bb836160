//! Runs random graphs in a batch whose members start, pause and reset at random, and compares each
//! member with an unbatched stream.

use std::sync::Arc;

use fastrand::Rng;
use pulsenn_graph::Tensor;
use pulsenn_stream::{Backend, BatchMembers, BatchScheduler, Limits, Program, Runner, StagedStep};

use super::verify::select_seeds;
use super::{StreamCase, TestResult, compare_tensors};

struct Members<P: Program>(Vec<Runner<P>>);

impl<P: Program> BatchMembers<P> for Members<P> {
    fn staged_step(&mut self, member: usize) -> Option<StagedStep<'_, P>> {
        self.0[member].staged_step()
    }
}

/// Returns whether any steps ran batched.
fn verify_batch<B: Backend>(backend: &B, seed: u64) -> TestResult<bool> {
    let mut rng = Rng::with_seed(seed);
    let case = StreamCase::generate(rng.fork())?;
    let plan = Arc::new(case.create_plan()?);
    let hop = plan.hop()[0] / case.first_input_rate();
    let (member_count, hop_count) = (rng.usize(2..=5), rng.usize(1..=2));
    let limits = Limits { max_chunk: None, capacity: (!case.has_kv_cache).then_some(8) };
    let mut unbatched = vec![Runner::new(plan, limits); member_count];
    let (mut members, mut scheduler) = (Members(unbatched.clone()), BatchScheduler::default());
    let mut ran_batched = false;
    for _ in 0..24 {
        let mut active = Vec::new();
        for (member, (stream, oracle)) in members.0.iter_mut().zip(&mut unbatched).enumerate() {
            let (event, hop_count) = (rng.u8(0..24), hop_count + usize::from(rng.u8(0..12) == 0));
            let (resets, pushes) = (event == 0, event > 3);
            let chunks = case.generate_inputs(hop_count * hop, &mut rng);
            let chunks: Vec<_> = chunks.iter().map(Tensor::view).collect();
            // A push fails beyond the end of a position table.
            if resets || (pushes && oracle.push(backend, &chunks).is_err()) {
                scheduler.release_slot(member);
                stream.reset();
                oracle.reset();
            } else if pushes {
                stream.enqueue_chunks(&chunks)?;
                active.push(member);
            }
        }
        let pushed = active.clone();
        while !active.is_empty() {
            active.retain(|&member| {
                let restore_state = &mut |arena: &mut _| scheduler.restore_state(member, arena);
                members.0[member].stage_next_step(backend, restore_state).unwrap()
            });
            if let Some((_, error)) =
                scheduler.run_staged_steps(backend, &mut members, &active).pop()
            {
                return Err(error.into());
            }
            active.iter().try_for_each(|&member| members.0[member].collect_outputs())?;
            ran_batched |= scheduler.occupied_slot_count() > 0;
        }
        for member in pushed {
            for index in 0..case.graph.outputs().len() {
                match (members.0[member].output(index), unbatched[member].output(index)) {
                    (Some(actual), Some(expected)) => {
                        compare_tensors(&actual.to_tensor(), &expected.to_tensor(), 1e-4)?;
                    }
                    (actual, expected) => assert_eq!(actual, expected),
                }
            }
        }
    }
    Ok(ran_batched)
}

/// Asserts that batch members on `backend` equal unbatched streams, for `default_count` random graphs.
pub fn verify_random_batches<B: Backend>(backend: &B, default_count: u64) {
    let seeds = select_seeds(default_count);
    let case_count = seeds.clone().count();
    let runs_batched = |&seed: &u64| {
        verify_batch(backend, seed).unwrap_or_else(|error| panic!("seed {seed}: {error}"))
    };
    let batched_count = seeds.filter(runs_batched).count();
    assert!(
        batched_count >= case_count * 9 / 10,
        "only {batched_count} of {case_count} cases ran batched"
    );
}
