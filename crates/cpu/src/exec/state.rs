//! Access to the states in an arena: initializing, loading, saving and copying between programs.

use std::ops::Range;

use pulsenn_graph::DType;
use pulsenn_plan::Table;

use crate::{Arena, Program, element_storage};

/// The position of a state's elements in the arena.
pub(crate) struct StateLayout {
    pub dtype: DType,
    pub offset: usize,
    /// For each axis, the offset of each index. `None` if the state has no elements.
    pub axes: Option<Vec<Table>>,
}

impl StateLayout {
    /// Calls `visit` with the arena offset of each element, in row-major order.
    pub fn for_each_offset(&self, mut visit: impl FnMut(usize)) {
        fn visit_axes(axes: &[Table], base: usize, visit: &mut impl FnMut(usize)) {
            match axes {
                [] => visit(base),
                [last] => last.iter().for_each(|&offset| visit(base + offset as usize)),
                [first, rest @ ..] => {
                    first.iter().for_each(|&offset| visit_axes(rest, base + offset as usize, visit))
                }
            }
        }
        self.axes.iter().for_each(|axes| visit_axes(axes, self.offset, &mut visit));
    }

    /// The state's part of the arena, which is dense in any layout.
    fn get_range(&self) -> Range<usize> {
        let count_elements = |axes: &Vec<Table>| axes.iter().map(|table| table.len()).product();
        let element_count = self.axes.as_ref().map_or(0, count_elements);
        self.offset..self.offset + element_count * element_storage::get_storage_size(self.dtype)
    }

    /// The offset and the tables of the whole state, or of index `batch_slot` of its first axis.
    fn select_batch_slot(&self, batch_slot: Option<usize>) -> Option<(usize, &[Table])> {
        let axes = self.axes.as_deref()?;
        Some(match batch_slot {
            Some(index) => (self.offset + axes[0][index] as usize, &axes[1..]),
            None => (self.offset, axes),
        })
    }
}

/// Copies elements that take `storage_size` `f32`s each between two layouts of one shape.
fn copy_elements(
    source: &[f32],
    source_axes: &[Table],
    target: &mut [f32],
    target_axes: &[Table],
    storage_size: usize,
) {
    let (Some(source_table), Some(target_table)) = (source_axes.first(), target_axes.first())
    else {
        return target[..storage_size].copy_from_slice(&source[..storage_size]);
    };
    let offsets = source_table.iter().zip(target_table.iter());
    let offsets = offsets.map(|(&from, &to)| (from as usize, to as usize));
    if source_axes.len() == 1 && storage_size == 1 {
        return offsets.for_each(|(from, to)| target[to] = source[from]);
    }
    for (from, to) in offsets {
        let (source, target) = (&source[from..], &mut target[to..]);
        copy_elements(source, &source_axes[1..], target, &target_axes[1..], storage_size);
    }
}

impl Program {
    /// Initializes `arena` for this program, with all states zero. Its previous contents are lost.
    pub fn init_arena(&self, arena: &mut Arena) {
        self.init_arena_preserving_caches(arena, 0);
    }

    /// Like [`init_arena`](Self::init_arena), but leaves the first `cache_count` states unchanged.
    ///
    /// States come first in the arena and in order, and one that is only written at run-time positions
    /// is row-major. So programs whose first states are of that kind and agree in type share them.
    pub fn init_arena_preserving_caches(&self, arena: &mut Arena, cache_count: usize) {
        arena.reserve(self);
        let caches = self.states[..cache_count].iter();
        let preserved_len = caches.map(|state| state.get_range().end).max().unwrap_or(0);
        // NaN exposes any read of uninitialized storage in builds with assertions.
        if cfg!(debug_assertions) {
            arena.elements[preserved_len..self.arena_len].fill(f32::NAN);
        }
        arena.elements[preserved_len..self.zeroed_len].fill(0.0);
    }

    /// State `state_index` in the arena's layout. Elements of four or eight bytes have a tensor's
    /// representation, and all bits clear is zero for every type.
    pub fn get_state_mut<'a>(&self, arena: &'a mut Arena, state_index: usize) -> &'a mut [u8] {
        bytemuck::cast_slice_mut(&mut arena.elements[self.states[state_index].get_range()])
    }

    /// Sets state `state_index` from dense `bytes`, without allocating.
    pub fn load_state(&self, arena: &mut Arena, state_index: usize, bytes: &[u8]) {
        let (state, elements) = (&self.states[state_index], &mut arena.elements[..]);
        if state.dtype == DType::F32 {
            let mut values = bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes));
            return state.for_each_offset(|offset| elements[offset] = values.next().unwrap_or(0.0));
        }
        let mut values = bytes.chunks(state.dtype.size());
        state.for_each_offset(|offset| {
            if let Some(bytes) = values.next() {
                element_storage::encode_elements(state.dtype, bytes, &mut elements[offset..]);
            }
        });
    }

    /// Reads state `state_index` into dense `bytes`, without allocating.
    pub fn save_state(&self, arena: &Arena, state_index: usize, bytes: &mut [u8]) {
        let (state, elements) = (&self.states[state_index], &arena.elements[..]);
        if state.dtype == DType::F32 {
            let mut values = bytes.as_chunks_mut().0.iter_mut();
            return state.for_each_offset(|offset| {
                if let Some(bytes) = values.next() {
                    *bytes = elements[offset].to_ne_bytes();
                }
            });
        }
        let mut values = bytes.chunks_mut(state.dtype.size());
        state.for_each_offset(|offset| {
            if let Some(bytes) = values.next() {
                element_storage::decode_elements(state.dtype, &elements[offset..], bytes);
            }
        });
    }

    /// Copies every state to the same state of `target`. A side with a batch slot has one more
    /// leading axis, of which only that index is copied.
    pub fn copy_states(
        &self,
        (source_arena, source_slot): (&Arena, Option<usize>),
        target: &Program,
        (target_arena, target_slot): (&mut Arena, Option<usize>),
    ) {
        for (source, target) in self.states.iter().zip(&target.states) {
            if let Some((source_offset, source_axes)) = source.select_batch_slot(source_slot)
                && let Some((target_offset, target_axes)) = target.select_batch_slot(target_slot)
            {
                copy_elements(
                    &source_arena.elements[source_offset..],
                    source_axes,
                    &mut target_arena.elements[target_offset..],
                    target_axes,
                    element_storage::get_storage_size(source.dtype),
                );
            }
        }
    }
}
