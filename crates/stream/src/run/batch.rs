//! Runs the steps of several streams as one batched program.
//!
//! Each stream stages its next step in its own arena. Streams that stage the same step each get a
//! slot on the batch axis of a batched program, and their state stays in that slot for as long as
//! they keep running that step together.

use std::sync::Arc;

use pulsenn_graph::{Error, Result};
use rustc_hash::FxHashMap;

use crate::{Backend, CompiledStep, Program};

/// The most slots of one program. A GEMM gains little from more rows, and the intermediate values
/// of more streams would exceed the L2 cache.
const MAX_BATCH_SIZE: usize = 32;

/// A stream's next step, with its inputs filled.
pub struct StagedStep<'a, P: Program> {
    /// The step to run.
    pub step: &'a Arc<CompiledStep<P>>,
    /// The stream's own arena, which receives the outputs.
    pub arena: &'a mut P::Arena,
}

/// The streams of a batch, by index.
pub trait BatchMembers<P: Program> {
    /// The step that stream `member` staged most recently.
    fn staged_step(&mut self, member: usize) -> Option<StagedStep<'_, P>>;
}

/// One batched program, and the streams whose states it holds.
struct BatchGroup<P: Program> {
    step: Arc<CompiledStep<P>>,
    program: Arc<P>,
    arena: P::Arena,
    /// The member in each slot.
    members: Vec<Option<usize>>,
}

#[derive(Clone, Copy)]
struct SlotAddress {
    group: usize,
    slot: usize,
}

/// Assigns streams to the slots of batched programs, and runs those programs.
pub struct BatchScheduler<P: Program> {
    groups: Vec<BatchGroup<P>>,
    /// The slot of each member whose state is not in its own arena.
    slots: FxHashMap<usize, SlotAddress>,
}

impl<P: Program> Default for BatchScheduler<P> {
    fn default() -> Self {
        Self { groups: Vec::new(), slots: FxHashMap::default() }
    }
}

impl<P: Program> BatchScheduler<P> {
    /// If `member` has a slot, copies its state to `arena`, which is its own or a clone of its own.
    pub fn copy_state(&self, member: usize, arena: &mut P::Arena) {
        let Some(&SlotAddress { group, slot }) = self.slots.get(&member) else { return };
        let group = &self.groups[group];
        group.program.copy_states((&group.arena, Some(slot)), &group.step.program, (arena, None));
    }

    /// Frees the slot of `member`, discarding the state in it.
    pub fn release_slot(&mut self, member: usize) {
        if let Some(SlotAddress { group, slot }) = self.slots.remove(&member) {
            self.groups[group].members[slot] = None;
        }
    }

    /// Moves the state of `member` back to its own `arena`, and frees its slot.
    pub fn restore_state(&mut self, member: usize, arena: &mut P::Arena) {
        self.copy_state(member, arena);
        self.release_slot(member);
    }

    /// The number of members whose state is in a slot.
    pub fn occupied_slot_count(&self) -> usize {
        self.slots.len()
    }

    /// Runs the staged steps of the members in `active`, and returns each failed member's error.
    pub fn run_staged_steps<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        members: &mut impl BatchMembers<P>,
        active: &[usize],
    ) -> Vec<(usize, Error)> {
        let mut members_by_step: Vec<(Arc<CompiledStep<P>>, Vec<usize>)> = Vec::new();
        for &member in active {
            let Some(StagedStep { step, .. }) = members.staged_step(member) else { continue };
            match members_by_step.iter_mut().find(|(other, _)| Arc::ptr_eq(other, step)) {
                Some((_, step_members)) => step_members.push(member),
                None => members_by_step.push((step.clone(), vec![member])),
            }
        }
        let mut unbatched = Vec::new();
        for (step, mut step_members) in members_by_step {
            step_members.sort_unstable();
            // A step that cannot be batched, as when it would exceed a size limit, runs unbatched.
            if step_members.len() > 1
                && step.program.is_on_host()
                && self.assign_slots(backend, members, &step, &step_members).is_ok()
            {
                // A run fails before it changes any state, so each member can then retry by itself.
                for group in self.groups.iter_mut().filter(|group| Arc::ptr_eq(&group.step, &step))
                {
                    if group.run(members).is_err() {
                        unbatched.extend(group.members.iter().flatten());
                    }
                }
            } else {
                unbatched.extend(step_members);
            }
        }
        let run_unbatched = |member: usize| {
            let StagedStep { step, arena } = members.staged_step(member)?;
            self.restore_state(member, arena);
            Some((member, step.program.run(arena).err()?))
        };
        unbatched.into_iter().filter_map(run_unbatched).collect()
    }

    /// Makes `step_members`, which is sorted, the exact set of members in the groups of `step`.
    fn assign_slots<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        members: &mut impl BatchMembers<P>,
        step: &Arc<CompiledStep<P>>,
        step_members: &[usize],
    ) -> Result<()> {
        let runs_step = |group: &BatchGroup<P>| Arc::ptr_eq(&group.step, step);
        let slots =
            self.groups.iter().filter(|group| runs_step(group)).flat_map(|group| &group.members);
        // Groups are reused while at least half full, so a member that joins or leaves moves no other.
        let member_count = step_members.len();
        let reuses_groups = (member_count..=2 * member_count).contains(&slots.clone().count());
        let is_evicted =
            |member: &usize| !reuses_groups || step_members.binary_search(member).is_err();
        for member in slots.flatten().copied().filter(is_evicted).collect::<Vec<_>>() {
            match members.staged_step(member) {
                Some(staged) => self.restore_state(member, staged.arena),
                None => self.release_slot(member),
            }
        }
        if !reuses_groups {
            self.rebuild_groups(backend, step, member_count)?;
        }
        let mut unassigned =
            step_members.iter().copied().filter(|member| !self.slots.contains_key(member));
        let mut assigned = Vec::new();
        let groups = self.groups.iter_mut().enumerate().filter(|(_, group)| runs_step(group));
        for (group_index, group) in groups {
            let free_slots =
                group.members.iter_mut().enumerate().filter(|(_, owner)| owner.is_none());
            for ((slot, owner), member) in free_slots.zip(&mut unassigned) {
                let Some(StagedStep { arena, .. }) = members.staged_step(member) else { continue };
                let target = (&mut group.arena, Some(slot));
                step.program.copy_states((arena, None), &group.program, target);
                *owner = Some(member);
                assigned.push((member, SlotAddress { group: group_index, slot }));
            }
        }
        self.slots.extend(assigned);
        Ok(())
    }

    /// Removes every empty group, and adds groups of `step` for `member_count` members.
    fn rebuild_groups<B: Backend<Program = P>>(
        &mut self,
        backend: &B,
        step: &Arc<CompiledStep<P>>,
        member_count: usize,
    ) -> Result<()> {
        let empty = self.groups.extract_if(.., |group| group.members.iter().all(Option::is_none));
        let mut free_arenas: Vec<_> = empty.map(|group| group.arena).collect();
        for (group, BatchGroup { members, .. }) in self.groups.iter().enumerate() {
            let owners = members.iter().enumerate();
            self.slots.extend(
                owners.filter_map(|(slot, &member)| Some((member?, SlotAddress { group, slot }))),
            );
        }
        for start in (0..member_count).step_by(MAX_BATCH_SIZE) {
            let batch_size = (member_count - start).min(MAX_BATCH_SIZE).next_power_of_two();
            let program = step.compile_batched(backend, batch_size)?;
            if !program.is_on_host() {
                return Err(Error::unsupported("the batched states are not in host memory"));
            }
            let mut arena = free_arenas.pop().unwrap_or_default();
            program.init_arena(&mut arena);
            let members = vec![None; batch_size];
            self.groups.push(BatchGroup { step: step.clone(), program, arena, members });
        }
        Ok(())
    }
}

impl<P: Program> BatchGroup<P> {
    /// Gathers the inputs from the members' arenas, runs the program, and scatters the outputs.
    fn run(&mut self, members: &mut impl BatchMembers<P>) -> Result<()> {
        let Some(&first_member) = self.members.iter().flatten().next() else { return Ok(()) };
        let CompiledStep { program: member_program, graph, states, .. } = &*self.step;
        let is_plain_input = |&index: &usize| states.iter().all(|&(input, _)| input != index);
        let is_plain_output = |&index: &usize| states.iter().all(|&(_, output)| output != index);
        let inputs: Vec<_> = (0..graph.inputs().len()).filter(is_plain_input).collect();
        let outputs: Vec<_> = (0..graph.outputs().len()).filter(is_plain_output).collect();
        for (slot, member) in self.members.iter().enumerate() {
            // A free slot gets a member's inputs, whose indices are known to be in range.
            let Some(staged) = members.staged_step(member.unwrap_or(first_member)) else {
                continue;
            };
            for &index in &inputs {
                let source = member_program.input(staged.arena, index);
                let target = self.program.input(&mut self.arena, index);
                target[slot * source.len()..][..source.len()].copy_from_slice(source);
            }
        }
        self.program.run(&mut self.arena)?;
        for (slot, member) in self.members.iter().enumerate() {
            let Some(staged) = member.and_then(|member| members.staged_step(member)) else {
                continue;
            };
            for &index in &outputs {
                let source = self.program.output(&self.arena, index);
                let target = member_program.output_mut(staged.arena, index);
                target.copy_from_slice(&source[slot * target.len()..][..target.len()]);
            }
        }
        Ok(())
    }
}
