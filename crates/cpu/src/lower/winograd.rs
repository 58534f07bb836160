//! Convolutions with three taps along an axis, in half the multiplications for each such axis.

use pulsenn_kernels::Winograd;
use pulsenn_plan::{Address, View};

use super::constant_rhs::ConstantRhs;
use super::epilogue::FusedEpilogue;
use super::gemm::Operand;
use super::indirection::Window;
use super::{Lowering, buffers_of};

/// The transforms cost about as much as 24 multiplications for each input and output channel, when
/// their operands stay in the L2 cache. These are the fewest channels from which that is regained.
const MIN_CHANNELS: usize = 32;
/// The same for operands of more than [`CACHED_WORDS`].
const MIN_CHANNELS_UNCACHED: usize = 64;
const CACHED_WORDS: usize = 32 * 1024;
/// The fewest rows of the products after one and after two transforms. Each doubles the weights,
/// and with fewer rows, reading them takes longer than the multiplications saved.
const MIN_ROWS: [usize; 2] = [12, 32];

/// The spatial axis that is worth transforming next, if there is one.
pub(super) fn axis(
    windows: &[Window],
    [groups, channels, _, n]: [usize; 4],
    depth: usize,
) -> Option<usize> {
    let rows: usize = windows.iter().map(|window| window.outputs).product();
    let least = if rows * groups * channels.max(n) <= CACHED_WORDS {
        MIN_CHANNELS
    } else {
        MIN_CHANNELS_UNCACHED
    };
    ((groups == 1 || depth > 0) && channels.min(n) >= least).then_some(())?;
    let fewest = *MIN_ROWS.get(depth)?;
    windows.iter().rposition(|window| {
        let tiles = window.outputs.div_ceil(Winograd::OUTPUTS);
        (window.taps, window.stride, window.dilation) == (Winograd::TAPS, 1, 1)
            && 3 * tiles * Winograd::POINTS <= 2 * window.outputs * Winograd::TAPS
            && rows / window.outputs * tiles >= fewest
    })
}

/// Whether exactly one axis is worth transforming.
pub(super) fn is_single(windows: &[Window], sizes: [usize; 4]) -> bool {
    axis(windows, sizes, 0)
        .is_some_and(|first| axis(&transformed(windows, first), sizes, 1).is_none())
}

/// The windows of the products after a transform of one axis.
fn transformed(windows: &[Window], axis: usize) -> Vec<Window> {
    let (mut inner, tiles) = (windows.to_vec(), windows[axis].outputs.div_ceil(Winograd::OUTPUTS));
    inner[axis] = Window { outputs: tiles, stride: 1, taps: 1, dilation: 1 };
    inner
}

/// Whether the transforms would pass through memory, and gain from only one axis.
pub(super) fn prefers_toom_cook(windows: &[Window], [_, channels, _, n]: [usize; 4]) -> bool {
    let rows: usize = windows.iter().map(|window| window.outputs).product();
    rows * channels.max(n) > CACHED_WORDS
        && windows.iter().filter(|window| window.taps == Winograd::TAPS).count() < 2
}

/// The rows of `[groups, channels, spatial..]` with the axes in `order`, one tile after the other.
/// `picks` lists the tiles' indices along `axis`.
fn tile_rows(
    view: &View,
    order: &[usize],
    axis: usize,
    each: usize,
    picks: Vec<Option<usize>>,
) -> Vec<Address> {
    let picked = view.pick(axis, picks);
    let inner: usize = order
        .iter()
        .skip_while(|&&other| other != axis)
        .skip(1)
        .map(|&other| picked.shape[other])
        .product();
    let starts = picked.starts(order);
    let tile = |first: usize| {
        (0..each).map(move |point| (first / inner * each + point) * inner + first % inner)
    };
    (0..starts.len() / each).flat_map(tile).map(|at| starts[at]).collect()
}

impl Lowering<'_> {
    /// Like [`contract`](Self::contract), through a transform of one spatial axis.
    pub(super) fn winograd(
        &mut self,
        left: View,
        windows: &[Window],
        mut filters: ConstantRhs,
        along: usize,
        depth: usize,
    ) -> (View, usize) {
        let ([groups, channels, _, n], axis) = (filters.shape(), along + 2);
        let (outputs, tiles) =
            (windows[along].outputs, windows[along].outputs.div_ceil(Winograd::OUTPUTS));
        let spatial: Vec<_> = left.order().into_iter().filter(|&other| other >= 2).collect();
        let (order, layout) = ([&spatial[..], &[0]].concat(), [&spatial[..], &[0, 1]].concat());
        // Each group's rows lie together, which suits the products.
        let by_point = [&[0], &spatial[..], &[1]].concat();

        let is_usable = self.is_in_arena(&left) && left.stride(&[1], 1) == Some(1);
        let left = if is_usable { left } else { self.copy(&left, &layout, 1) };
        self.need_zeros(channels);
        let index = |at: usize| at / Winograd::POINTS * Winograd::OUTPUTS + at % Winograd::POINTS;
        let picks = (0..tiles * Winograd::POINTS)
            .map(|at| Some(index(at)).filter(|&index| index < outputs + Winograd::TAPS - 1));
        let rows = tile_rows(&left, &order, axis, Winograd::POINTS, picks.collect());
        let mut shape = left.shape.clone();
        (shape[0], shape[axis]) = (groups * Winograd::POINTS, tiles);
        let (_, values) = self.allocate(&shape, &by_point, 1);
        self.transform(channels, rows, values.starts(&order), buffers_of([&left, &values]), false);

        filters.transform(windows[along + 1..].iter().map(|window| window.taps).product());
        let inner = transformed(windows, along);
        let (products, _) = self.contract(values, &inner, Operand::ConstantRhs(filters), depth + 1);

        let mut shape = products.shape.clone();
        (shape[0], shape[axis]) = (groups, tiles * Winograd::OUTPUTS);
        let (_, result) = self.allocate(&shape, &layout, 1);
        let out_rows = tile_rows(
            &result,
            &order,
            axis,
            Winograd::OUTPUTS,
            (0..shape[axis]).map(Some).collect(),
        );
        let step = self.transform(
            n,
            products.starts(&order),
            out_rows,
            buffers_of([&products, &result]),
            true,
        );
        self.step(step).fused_epilogue = Some(FusedEpilogue {
            is_gemm: true,
            rows: result.count() / n,
            columns: n,
            ..FusedEpilogue::default()
        });
        (result.pick(axis, (0..outputs).map(Some)), step)
    }

    fn transform(
        &mut self,
        n: usize,
        rows: Vec<Address>,
        out: Vec<Address>,
        buffers: Vec<pulsenn_plan::Buffer>,
        back: bool,
    ) -> usize {
        let name = format!("winograd {} {}x{n}", if back { "out" } else { "in" }, out.len());
        self.push(name, 4 * rows.len() * n, buffers, move |linker, fused_epilogue| {
            let epilogue = fused_epilogue
                .map(|fused_epilogue| fused_epilogue.reordered(&out).epilogue(linker, 0..n));
            vec![
                Winograd {
                    n,
                    input_rows: linker.table(&rows),
                    out_rows: linker.table(&out),
                    epilogue,
                }
                .build(linker.isa)
                .into(),
            ]
        })
    }
}
