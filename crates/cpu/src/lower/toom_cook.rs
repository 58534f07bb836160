//! Convolutions over many positions, with two to three times fewer multiplications along one axis.
//!
//! The axis's taps are cut into pieces of at most five. Each piece, for each tap of the other axes
//! and each run of channels, is a segment of the kernel.

use std::collections::BTreeMap;

use pulsenn_kernels::ToomCook;
use pulsenn_plan::{Address, View};

use super::constant_rhs::ConstantRhs;
use super::epilogue::FusedEpilogue;
use super::indirection::{Window, columns};
use super::{Lowering, buffers_of};

const POINTS: usize = ToomCook::POINTS;
/// What evaluating an input and interpolating a product cost, in multiplications.
const TRANSFORM_COSTS: [usize; 2] = [8, 12];
/// With fewer tiles, reading the larger weights takes longer than the multiplications saved.
const MIN_TILES: usize = 24;
/// A shorter run of channels leaves most of a vector empty.
const MIN_CHANNELS: usize = 16;

/// How one axis is cut up.
#[derive(Clone, Copy)]
pub(super) struct ToomCookTiling {
    axis: usize,
    /// Taps in a piece.
    taps: usize,
    pieces: usize,
    /// Along the axis. With a dilation, that many of them interleave.
    tiles: usize,
}

impl ToomCookTiling {
    /// The cheapest one, if it saves a quarter of the work.
    pub fn choose(windows: &[Window], [groups, channels, taps, n]: [usize; 4]) -> Option<Self> {
        let rows: usize = windows.iter().map(|window| window.outputs).product();
        let cut = |axis: usize, each: usize| {
            let (window, outputs) = (windows[axis], POINTS + 1 - each);
            let tiles = window.outputs.div_ceil(outputs * window.dilation) * window.dilation;
            let (pieces, all_tiles) = (window.taps.div_ceil(each), rows / window.outputs * tiles);
            let k = pieces * taps / window.taps * channels;
            let cost = all_tiles * POINTS * (k * (n + TRANSFORM_COSTS[0]) + n * TRANSFORM_COSTS[1]);
            (window.stride == 1
                && all_tiles >= MIN_TILES
                && 4 * cost <= 3 * rows * taps * channels * n)
                .then_some((cost, Self { axis, taps: each, pieces, tiles }))
        };
        (groups == 1 && channels >= MIN_CHANNELS && taps > 1).then_some(())?;
        let cuts =
            (0..windows.len()).flat_map(|axis| (2..=5).filter_map(move |each| cut(axis, each)));
        cuts.min_by_key(|(cost, _)| *cost).map(|(_, cut)| cut)
    }
}

impl Lowering<'_> {
    /// Like [`contract`](Self::contract), for one group.
    pub(super) fn toom(
        &mut self,
        left: View,
        windows: &[Window],
        filters: ConstantRhs,
        ToomCookTiling { axis, taps, pieces, tiles }: ToomCookTiling,
    ) -> (View, usize) {
        let ([_, channels, _, n], window, outputs) =
            (filters.shape(), windows[axis], POINTS + 1 - taps);
        let spatial: Vec<_> = left.order().into_iter().filter(|&other| other >= 2).collect();
        let (order, layout): (Vec<_>, _) =
            (spatial.iter().map(|other| other - 2).collect(), [&spatial[..], &[0, 1]].concat());
        let position = |tile: usize, step: usize| {
            (tile / window.dilation * outputs + step) * window.dilation + tile % window.dilation
        };
        let (spread, end) = (pieces * POINTS, window.outputs + (window.taps - 1) * window.dilation);
        let input = |at: usize| position(at / spread, at % spread / POINTS * taps + at % POINTS);
        let mut tiled = windows.to_vec();
        tiled[axis] = Window { outputs: tiles, stride: spread, taps: spread, dilation: 1 };
        let read = |left: &View| {
            let picks = (0..tiles * spread).map(|at| Some(input(at)).filter(|&index| index < end));
            columns(&left.pick(axis + 2, picks), &tiled, &order, false)
        };
        let is_run = |column: &super::indirection::KSegmentOffsets| {
            column.segment.stride == 1 && column.segment.len >= MIN_CHANNELS
        };
        let found = self.is_in_arena(&left).then(|| read(&left));
        let (left, found) = match found.filter(|found| found.iter().all(is_run)) {
            Some(found) => (left, found),
            None => {
                let copy = self.copy(&left, &layout, 1);
                let found = read(&copy);
                (copy, found)
            }
        };
        self.need_zeros(channels);

        // By the filter's first tap and the channels: the rows of each point, if it sees any.
        let inner: usize = windows[axis + 1..].iter().map(|window| window.taps).product();
        let mut segments = BTreeMap::<_, [Vec<Address>; POINTS]>::new();
        for column in found {
            let tap = column.terms[0].1;
            let (outer, along) = (tap / inner / spread, tap / inner % spread);
            let first = along / POINTS * taps;
            let key = (
                (outer * window.taps + first) * inner + tap % inner,
                taps.min(window.taps - first),
                column.terms.iter().map(|term| term.0).collect::<Vec<_>>(),
            );
            segments.entry(key).or_default()[along % POINTS] = column.starts;
        }
        let mut shape = vec![1, n];
        shape.extend(windows.iter().map(|window| window.outputs));
        shape[axis + 2] = tiles * outputs;
        let (_, result) = self.allocate(&shape, &layout, 1);
        let by_step = (0..outputs).map(|step| {
            result
                .pick(axis + 2, (0..tiles).map(|tile| Some(position(tile, step))))
                .starts(&spatial)
        });
        let by_step: Vec<_> = by_step.collect();
        let (count, k) = (by_step[0].len(), segments.keys().map(|key| key.2.len()).sum::<usize>());
        let out: Vec<_> =
            (0..count).flat_map(|tile| by_step.iter().map(move |rows| rows[tile])).collect();

        let name = format!("toom_cook {k}x{n} of {taps} taps by {count} tiles");
        let (flops, buffers) = (2 * POINTS * count * k * n, buffers_of([&left, &result]));
        let step = self.push(name, flops, buffers, move |linker, fused_epilogue| {
            let mut rows = Vec::with_capacity(count * segments.len() * POINTS);
            for tile in 0..count {
                let start =
                    |starts: &Vec<Address>| starts.get(tile).copied().unwrap_or(Address::ZEROS);
                rows.extend(
                    segments.values().flatten().map(|starts| linker.at(start(starts)) as u32),
                );
            }
            let terms = segments.keys().flat_map(|(first, len, channels)| {
                channels.iter().map(|&channel| [channel, *first, *len])
            });
            let kernel = ToomCook {
                taps,
                n,
                segment_lens: segments.keys().map(|key| key.2.len()).collect(),
                indirection: rows,
                out_rows: linker.table(&out),
                rhs: filters.at_points(linker, taps, inner, terms.collect()),
                epilogue: fused_epilogue.unwrap_or_default().reordered(&out).epilogue(linker, 0..n),
            };
            vec![kernel.build(linker.isa).into()]
        });
        let rows = result.count() / n;
        self.step(step).fused_epilogue =
            Some(FusedEpilogue { is_gemm: true, rows, columns: n, ..FusedEpilogue::default() });
        (result.pick(axis + 2, (0..window.outputs).map(Some)), step)
    }
}
