//! Copying a view as a few strided runs.

use crate::{Address, HOLE, Piece, View};

/// One loop of a [`Run`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunAxis {
    /// The number of iterations.
    pub len: usize,
    /// The step in the source.
    pub from: i64,
    /// The step in the target.
    pub to: i64,
}

/// A copy that nested loops can do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first element's source.
    pub from: Address,
    /// The first element's target.
    pub to: Address,
    /// The loops, in no particular order.
    pub axes: Vec<RunAxis>,
}

/// A run along one axis of a view, relative to the bases of the two pieces.
#[derive(Clone)]
struct Nest {
    from: i64,
    to: i64,
    axes: Vec<RunAxis>,
}

/// Folds evenly spaced neighbours of the same form into loops, until there are none.
fn nests(from: &[i64], to: &[i64]) -> Vec<Nest> {
    let covered = from.iter().zip(to).filter(|(from, _)| **from != HOLE);
    let mut nests: Vec<_> =
        covered.map(|(&from, &to)| Nest { from, to, axes: Vec::new() }).collect();
    loop {
        let (mut folded, mut rest) = (Vec::new(), nests.as_slice());
        while let [first, others @ ..] = rest {
            let (from, to) =
                others.first().map_or((0, 0), |next| (next.from - first.from, next.to - first.to));
            let follows = |(nest, i): &(&Nest, i64)| {
                (nest.from, nest.to) == (first.from + i * from, first.to + i * to)
                    && nest.axes == first.axes
            };
            let len = rest.iter().zip(0..).take_while(follows).count();
            let mut nest = first.clone();
            nest.axes.extend((len > 1).then_some(RunAxis { len, from, to }));
            folded.push(nest);
            rest = &rest[len..];
        }
        if folded.len() == nests.len() {
            return folded;
        }
        nests = folded;
    }
}

impl Piece {
    /// The runs that copy this piece to its place in `target`, which has no holes.
    pub fn copy_to(&self, target: &Piece) -> Vec<Run> {
        let start = Run { from: self.address(0), to: target.address(0), axes: Vec::new() };
        self.axes.iter().zip(&target.axes).fold(vec![start], |runs, (from, to)| {
            let nests = nests(from, to);
            let extended = |run: &Run, nest: &Nest| Run {
                from: run.from.plus(nest.from),
                to: run.to.plus(nest.to),
                axes: [run.axes.as_slice(), &nest.axes].concat(),
            };
            runs.iter().flat_map(|run| nests.iter().map(move |nest| extended(run, nest))).collect()
        })
    }
}

impl View {
    /// The runs that copy this view to `target`, in order. Zeros come first, and fill all of it.
    pub fn copy_to(&self, target: &Piece) -> Vec<Run> {
        let zeros = (!self.is_covered()).then(|| Piece {
            buffer: crate::Buffer::ZEROS,
            base: 0,
            axes: self.shape.iter().map(|&len| vec![0; len].into()).collect(),
        });
        zeros.iter().chain(&self.pieces).flat_map(|piece| piece.copy_to(target)).collect()
    }
}

impl Run {
    /// The lowest and highest offset that it reads, and that it writes.
    pub fn extents(&self) -> [(i64, i64); 2] {
        let extent = |start: Address, step: fn(&RunAxis) -> i64| {
            self.axes.iter().fold(
                (start.offset.into(), start.offset.into()),
                |(low, high): (i64, i64), axis| {
                    let span = step(axis) * (axis.len as i64 - 1);
                    (low + span.min(0), high + span.max(0))
                },
            )
        };
        [extent(self.from, |axis| axis.from), extent(self.to, |axis| axis.to)]
    }
}
