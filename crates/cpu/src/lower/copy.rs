//! Writing a view out, for readers that cannot follow it.

use pulsenn_kernels::{CopyAxis, CopyRegion, StridedCopy};
use pulsenn_plan::{Address, Run, RunAxis, View};

use super::Lowering;

/// The runs that copy `view` to the covered view `target`, with elements of `width` words.
pub(super) fn runs(view: &View, target: &View, width: usize) -> Vec<Run> {
    let mut runs: Vec<_> = target.pieces.iter().flat_map(|piece| view.copy_to(piece)).collect();
    if width > 1 {
        runs.iter_mut().for_each(|run| run.axes.push(RunAxis { len: width, from: 1, to: 1 }));
    }
    runs
}

impl Lowering<'_> {
    /// Adds a step that does `runs` in order.
    pub(super) fn transfer(&mut self, runs: Vec<Run>) {
        if runs.is_empty() {
            return;
        }
        let words: usize =
            runs.iter().map(|run| run.axes.iter().map(|axis| axis.len).product::<usize>()).sum();
        let buffers: Vec<_> =
            runs.iter().flat_map(|run| [run.from.buffer, run.to.buffer]).collect();
        self.push(format!("copy {words} in {} runs", runs.len()), 0, buffers, move |linker, _| {
            let axis = |axis: &RunAxis| CopyAxis {
                len: axis.len,
                src_stride: axis.from as isize,
                dst_stride: axis.to as isize,
            };
            let regions = runs.iter().map(|run| CopyRegion {
                source: linker.source(run.from.buffer),
                src_offset: linker.at(run.from),
                dst_offset: linker.at(run.to),
                axes: run.axes.iter().map(axis).collect(),
            });
            vec![StridedCopy { regions: regions.collect() }.build(linker.isa).into()]
        });
    }

    /// A dense copy with the axes in `order`.
    pub(super) fn copy(&mut self, view: &View, order: &[usize], width: usize) -> View {
        let (_, target) = self.allocate(&view.shape, order, width);
        self.transfer(runs(view, &target, width));
        target
    }

    /// Whether no piece is a constant, so that kernels without a `Source` can read the view.
    pub(super) fn is_in_arena(&self, view: &View) -> bool {
        view.pieces.iter().all(|piece| self.weight_of(piece.buffer).is_none())
    }

    /// The start of the elements in the arena with the axes in `order`. They are copied if need be.
    pub(super) fn dense(&mut self, view: &View, order: &[usize], width: usize) -> Address {
        match view.contiguous(order, width) {
            Some(address) if self.is_in_arena(view) => address,
            _ => self.copy(view, order, width).contiguous(order, width).unwrap_or(Address::ZEROS),
        }
    }

    /// A view in the arena whose last axis is contiguous, and the start of each of its rows.
    pub(super) fn rows(&mut self, view: View) -> (View, Vec<Address>) {
        let (order, last) = (super::row_major_order(view.shape.len()), view.shape.len() - 1);
        let is_usable = self.is_in_arena(&view) && view.stride(&[last], 1) == Some(1);
        let view = if is_usable { view } else { self.copy(&view, &order, 1) };
        self.need_zeros(view.shape[last]);
        let starts = view.starts(&order[..last]);
        (view, starts)
    }
}
