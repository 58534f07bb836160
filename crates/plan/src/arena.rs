//! Offsets for buffers, such that those alive at the same time do not overlap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

/// A buffer's size, and the first and last step that need it.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    /// A multiple of the alignment that offsets need.
    pub size: usize,
    /// The step that first uses it.
    pub first: usize,
    /// The step that last uses it.
    pub last: usize,
}

/// The offset of each buffer, and the size of the arena.
///
/// Each buffer takes the lowest gap that fits, which keeps the working set small and hot.
pub fn place(buffers: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut order: Vec<_> = (0..buffers.len()).filter(|&index| buffers[index].size > 0).collect();
    order.sort_by_key(|&index| (buffers[index].first, usize::MAX - buffers[index].last));
    let (mut offsets, mut total) = (vec![0; buffers.len()], 0);
    // The end of each gap by its start. The last one never ends.
    let mut gaps = BTreeMap::new();
    gaps.insert(0, usize::MAX);
    // The last step, start and end of each buffer that is in use.
    let mut alive = BinaryHeap::<Reverse<(usize, usize, usize)>>::new();
    for index in order {
        let Lifetime { size, first, last } = buffers[index];
        while let Some(Reverse((_, start, end))) =
            alive.peek().copied().filter(|Reverse((last, ..))| *last < first)
        {
            alive.pop();
            let end = gaps.remove(&end).unwrap_or(end);
            let before = gaps.range(..start).next_back().filter(|(_, end)| **end == start);
            gaps.insert(before.map_or(start, |(start, _)| *start), end);
        }
        let gap = gaps.iter().find(|(start, end)| *end - *start >= size);
        let (&offset, &end) = gap.expect("the last gap holds any buffer");
        gaps.remove(&offset);
        gaps.extend((offset + size < end).then_some((offset + size, end)));
        alive.push(Reverse((last, offset, offset + size)));
        offsets[index] = offset;
        total = total.max(offset + size);
    }
    (offsets, total)
}
