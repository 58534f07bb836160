//! Reading a view as rows of evenly spaced elements.

use crate::view::plus;
use crate::{Buffer, HOLE, Piece, View};

/// A place in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The buffer.
    pub buffer: Buffer,
    /// The distance from its start.
    pub offset: u32,
}

impl Address {
    /// Where a row of zeros starts.
    pub const ZEROS: Address = Address { buffer: Buffer::ZEROS, offset: 0 };

    /// The address that lies `distance` further on. Zeros stay where they are.
    pub fn plus(self, distance: i64) -> Address {
        match self.buffer {
            Buffer::ZEROS => self,
            buffer => Address { buffer, offset: (i64::from(self.offset) + distance) as u32 },
        }
    }
}

/// The table of several axes that are merged into one.
pub fn outer_sum<'a>(tables: impl IntoIterator<Item = &'a [i64]>) -> Vec<i64> {
    tables.into_iter().fold(vec![0], |sums, table| {
        let mut longer = Vec::with_capacity(sums.len() * table.len());
        sums.iter().for_each(|&sum| longer.extend(table.iter().map(|&entry| plus(sum, entry))));
        longer
    })
}

impl Piece {
    /// The address of the piece's element at `offset` from its base.
    pub fn address(&self, offset: i64) -> Address {
        Address { buffer: self.buffer, offset: (self.base + offset) as u32 }
    }
}

impl View {
    /// The distance between the elements of the merged `axes`, if it is the same everywhere and
    /// not negative. Where nothing fixes it, it is `unit`.
    pub fn stride(&self, axes: &[usize], unit: usize) -> Option<usize> {
        let (mut stride, mut inner) = (None, 1);
        for &axis in axes.iter().rev().filter(|&&axis| self.shape[axis] > 1) {
            for table in self.pieces.iter().map(|piece| &piece.axes[axis]) {
                let step = usize::try_from(*stride.get_or_insert(table[1])).ok()? * inner;
                table
                    .iter()
                    .enumerate()
                    .all(|(index, &entry)| entry == (index * step) as i64)
                    .then_some(())?;
            }
            inner *= self.shape[axis];
        }
        Some(stride.map_or(unit, |stride| stride as usize))
    }

    /// For each index of the merged `axes`, the address where all other indices are 0. The other
    /// axes have a [`stride`](Self::stride).
    pub fn starts(&self, axes: &[usize]) -> Vec<Address> {
        let mut starts = vec![Address::ZEROS; axes.iter().map(|&axis| self.shape[axis]).product()];
        for piece in &self.pieces {
            let offsets = outer_sum(axes.iter().map(|&axis| &*piece.axes[axis]));
            for (start, offset) in
                starts.iter_mut().zip(offsets).filter(|(_, offset)| *offset != HOLE)
            {
                *start = piece.address(offset);
            }
        }
        starts
    }

    /// The start, if the view is one run of elements `width` apart with its axes in `order`.
    pub fn contiguous(&self, order: &[usize], width: usize) -> Option<Address> {
        self.whole()
            .filter(|_| self.stride(order, width) == Some(width))
            .map(|piece| piece.address(0))
    }
}
