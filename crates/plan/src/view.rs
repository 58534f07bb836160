//! Where the elements of a value lie.

use std::cmp::Reverse;
use std::sync::Arc;

/// Names a block of memory. The back end keeps its size and contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Buffer(pub u32);

impl Buffer {
    /// Zeros, as many as any step reads.
    pub const ZEROS: Buffer = Buffer(0);
}

/// An entry of a [`Table`] for an index that the piece does not cover.
pub const HOLE: i64 = i64::MIN;

/// An offset or a [`HOLE`] for each index of an axis. The first offset is 0.
pub type Table = Arc<[i64]>;

/// The elements of a view that lie in one buffer. Element `[i, j, ..]` is at
/// `base + axes[0][i] + axes[1][j] + ..`, unless one of those is a hole.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// Where the elements are.
    pub buffer: Buffer,
    /// The offset of the first covered element.
    pub base: i64,
    /// One table for each axis.
    pub axes: Vec<Table>,
}

/// Pieces that do not overlap. An element that none covers is zero.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// None of them is empty.
    pub pieces: Vec<Piece>,
}

/// Adds two table entries.
pub(crate) fn plus(a: i64, b: i64) -> i64 {
    if a == HOLE || b == HOLE { HOLE } else { a + b }
}

/// Makes the first offset 0, and returns it with the table. `None` if there are only holes.
pub(crate) fn rebased(entries: &[i64]) -> Option<(i64, Table)> {
    let first = *entries.iter().find(|&&entry| entry != HOLE)?;
    Some((first, entries.iter().map(|&entry| plus(entry, -first)).collect()))
}

impl Piece {
    /// Replaces one table, unless that leaves nothing covered.
    fn with_axis(&self, axis: usize, entries: &[i64]) -> Option<Piece> {
        let (first, table) = rebased(entries)?;
        let mut piece = Piece { base: self.base + first, ..self.clone() };
        piece.axes[axis] = table;
        Some(piece)
    }

    /// The number of covered elements.
    pub fn count(&self) -> usize {
        self.axes.iter().map(|table| table.iter().filter(|&&entry| entry != HOLE).count()).product()
    }

    /// The least distance between two covered indices of an axis that follow each other, among the
    /// first few. `None` if only one is covered or all are the same element.
    pub fn pitch(&self, axis: usize) -> Option<u64> {
        const SAMPLE: usize = 32;
        let covered = || self.axes[axis].iter().filter(|&&entry| entry != HOLE).take(SAMPLE);
        let distances = covered().zip(covered().skip(1)).chain(covered().zip(covered().skip(2)));
        distances.map(|(a, b)| a.abs_diff(*b)).filter(|&distance| distance > 0).min()
    }
}

impl View {
    /// A value that is zero everywhere.
    pub fn zeros(shape: &[usize]) -> View {
        View { shape: shape.to_vec(), pieces: Vec::new() }
    }

    /// A buffer that holds the axes in `order`, outermost first, with elements `width` apart.
    pub fn dense(buffer: Buffer, shape: &[usize], order: &[usize], width: usize) -> View {
        if shape.contains(&0) {
            return View::zeros(shape);
        }
        let (mut axes, mut stride) = (vec![Table::default(); shape.len()], width as i64);
        for &axis in order.iter().rev() {
            axes[axis] = (0..shape[axis] as i64).map(|index| index * stride).collect();
            stride *= shape[axis] as i64;
        }
        View { shape: shape.to_vec(), pieces: vec![Piece { buffer, base: 0, axes }] }
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the pieces cover every element.
    pub fn is_covered(&self) -> bool {
        self.pieces.iter().map(Piece::count).sum::<usize>() == self.count()
    }

    /// The only piece, if it covers every element.
    pub fn whole(&self) -> Option<&Piece> {
        self.pieces.first().filter(|piece| piece.count() == self.count())
    }

    /// The axes from the most widely spaced to the most closely, as the largest piece has them.
    pub fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.shape.len()).collect();
        if let Some(piece) = self.pieces.iter().min_by_key(|piece| Reverse(piece.count())) {
            order.sort_by_key(|&axis| Reverse(piece.pitch(axis).unwrap_or(u64::MAX)));
        }
        order
    }

    /// Axis `i` of the result is axis `perm[i]`.
    pub fn transpose(&self, perm: &[usize]) -> View {
        let permuted = |piece: &Piece| Piece {
            axes: perm.iter().map(|&a| piece.axes[a].clone()).collect(),
            ..*piece
        };
        View {
            shape: perm.iter().map(|&axis| self.shape[axis]).collect(),
            pieces: self.pieces.iter().map(permuted).collect(),
        }
    }

    /// Index `i` of the axis becomes its old index `picks[i]`, or zeros.
    pub fn pick(&self, axis: usize, picks: impl IntoIterator<Item = Option<usize>>) -> View {
        let picks: Vec<_> = picks.into_iter().collect();
        let picked = |piece: &Piece| {
            let entries: Vec<_> =
                picks.iter().map(|pick| pick.map_or(HOLE, |at| piece.axes[axis][at])).collect();
            piece.with_axis(axis, &entries)
        };
        let mut shape = self.shape.clone();
        shape[axis] = picks.len();
        View { shape, pieces: self.pieces.iter().filter_map(picked).collect() }
    }

    /// One index of an axis, which stays with size 1.
    pub fn at(&self, axis: usize, index: usize) -> View {
        self.pick(axis, [Some(index)])
    }

    /// Repeats axes of size 1.
    pub fn expand(&self, shape: &[usize]) -> View {
        let grown = (0..shape.len()).filter(|&axis| self.shape[axis] != shape[axis]);
        grown.fold(self.clone(), |view, axis| view.pick(axis, vec![Some(0); shape[axis]]))
    }

    /// Adds the pieces of a view of the same shape, which covers only other indices of `axis`.
    pub fn overlay(&mut self, other: View, axis: usize) {
        for new in other.pieces {
            let is_twin = |old: &&mut Piece| {
                old.buffer == new.buffer
                    && (0..new.axes.len()).all(|a| a == axis || old.axes[a] == new.axes[a])
            };
            let Some(old) = self.pieces.iter_mut().find(is_twin) else {
                self.pieces.push(new);
                continue;
            };
            let pairs = old.axes[axis].iter().zip(new.axes[axis].iter());
            let entries: Vec<_> =
                pairs.map(|(&a, &b)| a.max(plus(b, new.base - old.base))).collect();
            if let Some(joined) = old.with_axis(axis, &entries) {
                *old = joined;
            }
        }
    }

    /// Joins one or more views along an axis.
    pub fn concat(parts: &[View], axis: usize) -> View {
        let mut joined = View::zeros(&parts[0].shape);
        joined.shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let mut start = 0;
        for part in parts {
            let len = part.shape[axis];
            let picks = (0..joined.shape[axis])
                .map(|at: usize| at.checked_sub(start).filter(|&at| at < len));
            joined.overlay(part.pick(axis, picks), axis);
            start += len;
        }
        joined
    }
}
