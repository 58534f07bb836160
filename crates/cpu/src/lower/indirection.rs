//! The tables through which a product reads its left operand in place.

use pulsenn_kernels::KSegment;
use pulsenn_plan::{Address, Buffer, HOLE, View, outer_sum};

/// How output indices along a spatial axis reach input indices.
#[derive(Clone, Copy)]
pub(super) struct Window {
    pub outputs: usize,
    pub stride: usize,
    pub taps: usize,
    pub dilation: usize,
}

/// Evenly spaced terms of the sum.
pub(super) struct KSegmentOffsets {
    pub segment: KSegment,
    /// The channel and tap of each term.
    pub terms: Vec<(usize, usize)>,
    /// Where the terms start for each output row.
    pub starts: Vec<Address>,
}

impl KSegmentOffsets {
    /// Takes on `next`'s terms if they continue this column's in every row.
    fn extend(&mut self, next: &KSegmentOffsets) -> Option<()> {
        let (first, second) = self
            .starts
            .iter()
            .zip(&next.starts)
            .find(|(first, _)| first.buffer != Buffer::ZEROS)?;
        let distance = usize::try_from(i64::from(second.offset) - i64::from(first.offset)).ok()?;
        let stride = if self.segment.len == 1 { distance } else { self.segment.stride };
        let continues = distance == self.segment.len * stride
            && (next.segment.len == 1 || next.segment.stride == stride)
            && self
                .starts
                .iter()
                .zip(&next.starts)
                .all(|(first, second)| first.plus(distance as i64) == *second);
        continues.then(|| {
            self.segment = KSegment { len: self.segment.len + next.segment.len, stride };
            self.terms.extend(&next.terms);
        })
    }
}

/// The offset of each index of axis 0 from the lowest, and the view at that lowest one. `None` if
/// the pieces disagree.
pub(super) fn split_groups(view: &View) -> Option<(Vec<u32>, View)> {
    let Some(table) = view.pieces.first().map(|piece| &piece.axes[0]) else {
        return Some((vec![0; view.shape[0]], view.at(0, 0)));
    };
    let (lowest, &least) = table.iter().enumerate().min_by_key(|(_, entry)| **entry)?;
    let agree = least != HOLE && view.pieces.iter().all(|piece| piece.axes[0] == *table);
    agree.then(|| (table.iter().map(|entry| (entry - least) as u32).collect(), view.at(0, lowest)))
}

/// The channels of `[1, channels, ..]` in the order of their addresses, as runs that every piece
/// either covers with one stride or lacks.
fn channel_runs(view: &View) -> Vec<(Vec<usize>, usize)> {
    if let (Some(stride), 2.., false) =
        (view.stride(&[1], 1), view.shape[1], view.pieces.is_empty())
    {
        return vec![((0..view.shape[1]).collect(), stride)];
    }
    let place = |channel: usize| {
        let mut entries = view.pieces.iter().map(|piece| piece.axes[1][channel]).enumerate();
        Some((entries.find(|(_, entry)| *entry != HOLE)?, channel))
    };
    let mut channels: Vec<_> = (0..view.shape[1]).filter_map(place).collect();
    channels.sort_unstable();
    let mut runs: Vec<(Vec<usize>, usize)> = Vec::new();
    for ((lead, entry), channel) in channels {
        let continued = runs.last_mut().and_then(|(run, stride)| {
            let last = *run.last()?;
            let step = usize::try_from(entry.checked_sub(view.pieces[lead].axes[1][last])?).ok()?;
            let agrees = view.pieces.iter().all(|piece| {
                match (piece.axes[1][last], piece.axes[1][channel]) {
                    (a, b) if a == HOLE || b == HOLE => a == b,
                    (a, b) => b - a == step as i64,
                }
            });
            (agrees && (run.len() == 1 || step == *stride)).then(|| {
                run.push(channel);
                *stride = step;
            })
        });
        if continued.is_none() {
            runs.push((vec![channel], 1));
        }
    }
    runs
}

/// The terms of `[1, channels, spatial..]` for output rows with their spatial axes in `order`.
/// Taps that only ever see zeros are left out.
pub(super) fn columns(
    view: &View,
    windows: &[Window],
    order: &[usize],
    merge: bool,
) -> Vec<KSegmentOffsets> {
    let (runs, rows) = (channel_runs(view), windows.iter().map(|window| window.outputs).product());
    let taps: Vec<_> = windows.iter().map(|window| window.taps).collect();
    let tap_strides = pulsenn_graph::row_major_strides(&taps);
    let mut columns: Vec<KSegmentOffsets> = Vec::new();
    for tap in 0..taps.iter().product() {
        let mut starts = vec![Vec::new(); runs.len()];
        for piece in &view.pieces {
            let table = |&axis: &usize| -> Vec<i64> {
                let Window { outputs, stride, taps, dilation } = windows[axis];
                let shift = tap / tap_strides[axis] % taps * dilation;
                (0..outputs).map(|index| piece.axes[axis + 2][index * stride + shift]).collect()
            };
            let tables: Vec<_> = order.iter().map(table).collect();
            if tables.iter().any(|table| table.iter().all(|&entry| entry == HOLE)) {
                continue;
            }
            let offsets = outer_sum(tables.iter().map(Vec::as_slice));
            for ((run, _), starts) in
                runs.iter().zip(&mut starts).filter(|((run, _), _)| piece.axes[1][run[0]] != HOLE)
            {
                starts.resize(rows, Address::ZEROS);
                for (start, &offset) in
                    starts.iter_mut().zip(&offsets).filter(|(_, offset)| **offset != HOLE)
                {
                    *start = piece.address(offset + piece.axes[1][run[0]]);
                }
            }
        }
        for ((run, stride), starts) in
            runs.iter().zip(starts).filter(|(_, starts)| !starts.is_empty())
        {
            let terms = run.iter().map(|&channel| (channel, tap)).collect();
            let column = KSegmentOffsets {
                segment: KSegment { len: run.len(), stride: *stride },
                terms,
                starts,
            };
            if columns.last_mut().filter(|_| merge).and_then(|last| last.extend(&column)).is_none()
            {
                columns.push(column);
            }
        }
    }
    columns
}
