//! Merging and splitting the axes of a view.

use std::ops::Range;

use crate::view::{plus, rebased};
use crate::{HOLE, Piece, Table, View, outer_sum};

/// The most pieces that splitting one axis of one piece may make. Beyond it, a copy is cheaper
/// than the tables of every later reader.
const MAX_SPLIT: usize = 16;

impl View {
    /// The same elements in another shape, unless that breaks the view into too many pieces.
    pub fn reshape(&self, shape: &[usize]) -> Option<View> {
        if self.pieces.is_empty() {
            return Some(View::zeros(shape));
        }
        let groups = matching_axes(&self.shape, shape);
        let mut pieces = Vec::new();
        for piece in &self.pieces {
            let mut partial = vec![Piece { axes: Vec::new(), ..*piece }];
            for (old, new) in &groups {
                let parts = regroup(&piece.axes[old.clone()], &shape[new.clone()])?;
                let extended = |head: &Piece, (base, tables): &Part| Piece {
                    buffer: head.buffer,
                    base: head.base + base,
                    axes: [head.axes.as_slice(), tables].concat(),
                };
                partial = partial
                    .iter()
                    .flat_map(|head| parts.iter().map(move |part| extended(head, part)))
                    .collect();
            }
            pieces.extend(partial);
        }
        Some(View { shape: shape.to_vec(), pieces })
    }

    /// Replaces a run of axes by others, like [`reshape`](Self::reshape).
    pub fn regroup(&self, axes: Range<usize>, sizes: &[usize]) -> Option<View> {
        self.reshape(&[&self.shape[..axes.start], sizes, &self.shape[axes.end..]].concat())
    }
}

/// The shortest runs of old and new axes that hold the same elements. No size is 0.
fn matching_axes(old: &[usize], new: &[usize]) -> Vec<(Range<usize>, Range<usize>)> {
    let (mut groups, mut i, mut j) = (Vec::new(), 0, 0);
    while i < old.len() || j < new.len() {
        let (start, mut left, mut right) = ((i, j), 1, 1);
        if old.get(i) == Some(&1) {
            i += 1;
        } else if new.get(j) == Some(&1) {
            j += 1;
        } else {
            while left == 1 || left != right {
                if left <= right {
                    (left, i) = (left * old[i], i + 1);
                } else {
                    (right, j) = (right * new[j], j + 1);
                }
            }
        }
        groups.push((start.0..i, start.1..j));
    }
    groups
}

/// An offset and the tables of some axes.
type Part = (i64, Vec<Table>);

fn regroup(tables: &[Table], sizes: &[usize]) -> Option<Vec<Part>> {
    match tables {
        [table] if sizes.len() == 1 => Some(vec![(0, vec![table.clone()])]),
        _ => split(&outer_sum(tables.iter().map(|table| &**table)), sizes),
    }
}

/// Cuts a table into rows. Rows with the same pattern form one part.
fn split(entries: &[i64], sizes: &[usize]) -> Option<Vec<Part>> {
    let (rows, rest) = match sizes {
        [] => return Some(vec![(entries[0], Vec::new())]),
        [_] => return rebased(entries).map(|(base, table)| vec![(base, vec![table])]),
        [rows, rest @ ..] => (*rows, rest),
    };
    let mut patterns: Vec<(Table, Vec<i64>)> = Vec::new();
    for (index, row) in entries.chunks(entries.len() / rows).enumerate() {
        let Some(&first) = row.iter().find(|&&entry| entry != HOLE) else { continue };
        let matches =
            |(pattern, _): &(Table, _)| pattern.iter().zip(row).all(|(&a, &b)| plus(a, first) == b);
        let at = match patterns.iter().position(matches) {
            Some(at) => at,
            None if patterns.len() == MAX_SPLIT => return None,
            None => {
                patterns.push((rebased(row)?.1, vec![HOLE; rows]));
                patterns.len() - 1
            }
        };
        patterns[at].1[index] = first;
    }
    let mut parts = Vec::new();
    for (pattern, starts) in patterns {
        let (first, outer) = rebased(&starts)?;
        for (base, mut tables) in split(&pattern, rest)? {
            tables.insert(0, outer.clone());
            parts.push((first + base, tables));
        }
    }
    (parts.len() <= MAX_SPLIT).then_some(parts)
}
