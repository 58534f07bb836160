//! Scatters. Constant indices only change a view, and others are followed by a step of their own.

use pulsenn_graph::{DType, Node, Op, Result, Tensor, row_major_strides};
use pulsenn_plan::View;

use super::view_ops::position;
use super::{Lowering, row_major_order};
use crate::exec::program::Instruction;

/// A list of indices for each axis, if the tuples are all their combinations in row-major order.
/// An assignment to a slice is exported so, with a tuple for each element.
fn as_grid(tuples: &[i64], depth: usize) -> Option<Vec<Vec<i64>>> {
    let (mut lists, mut stride) = (vec![Vec::new(); depth], depth);
    for axis in (0..depth).rev() {
        let line = tuples.chunks(stride).take_while(|tuple| tuple[..axis] == tuples[..axis]);
        lists[axis] = line.map(|tuple| tuple[axis]).collect();
        let indices = tuples.chunks(stride).zip(lists[axis].iter().cycle());
        let mut pairs = indices.flat_map(|(run, index)| run.chunks(depth).map(move |t| (t, index)));
        stride *= lists[axis].len();
        (stride > 0 && tuples.len().is_multiple_of(stride)).then_some(())?;
        pairs.all(|(tuple, index)| tuple[axis] == *index).then_some(())?;
    }
    (depth > 0).then_some(lists)
}

impl Lowering<'_> {
    /// Lays the updates over the data. Indices that form no grid index one merged axis.
    pub(super) fn scatter(
        &mut self,
        x: &View,
        indices: &Tensor,
        updates: &View,
        width: usize,
    ) -> Result<View> {
        let (&depth, counts) = indices.shape().split_last().unwrap_or((&0, &[]));
        let ((indexed, rest), tuples) = (x.shape.split_at(depth), indices.to_i64s());
        let (sizes, lists) = match as_grid(&tuples, depth) {
            Some(lists) => (indexed.to_vec(), lists),
            None => {
                let steps = row_major_strides(indexed);
                let offset = |tuple: usize| -> Result<i64> {
                    let part = |axis: usize| {
                        Ok((position(tuples[tuple * depth + axis], indexed[axis])? * steps[axis])
                            as i64)
                    };
                    (0..depth).map(part).sum()
                };
                let offsets = (0..counts.iter().product()).map(offset).collect::<Result<_>>()?;
                (vec![indexed.iter().product()], vec![offsets])
            }
        };
        let lens: Vec<_> = lists.iter().map(Vec::len).collect();
        let mut updates = self.reshape(updates, &[&lens, rest].concat(), width);
        let mut hidden = self.reshape(x, &[&sizes, rest].concat(), width);
        let mut result = View::zeros(&hidden.shape);
        for (axis, (list, &size)) in lists.iter().zip(&sizes).enumerate() {
            let mut sources = vec![None; size];
            for (at, &index) in list.iter().enumerate() {
                sources[position(index, size)?] = Some(at);
            }
            let part = |is_hit| {
                (0..size)
                    .zip(&sources)
                    .map(move |(at, source)| (source.is_some() == is_hit).then_some(at))
            };
            result.pieces.extend(hidden.pick(axis, part(false)).pieces);
            hidden = hidden.pick(axis, part(true));
            updates = updates.pick(axis, sources);
        }
        result.pieces.extend(updates.pieces);
        Ok(self.reshape(&result, &x.shape, width))
    }

    /// Lowers the node if only a run knows its indices. That is how a key-value cache takes its frames.
    ///
    /// One that alone reads a state and replaces parts to give its next value does so in place.
    /// Running that twice with the same operands leaves the same state as running it once.
    pub(super) fn write_at_indices(&mut self, node: &Node, states: &[(usize, usize)]) -> bool {
        let (&Op::Scatter { combine }, &[data, indices, updates]) = (&node.op, &node.inputs[..])
        else {
            return false;
        };
        let graph = self.graph;
        if (combine.is_none() && graph.as_constant(indices).is_some())
            || (combine.is_some() && self.dtype(data) != DType::F32)
            || node.inputs.iter().any(|&value| self.shape(value).contains(&0))
        {
            return false;
        }
        let renews = |&(input, output): &(usize, usize)| {
            graph.inputs()[input].value == data && graph.outputs()[output].value == node.outputs[0]
        };
        let (mut view, width) = (self.view(data), self.width(data));
        let order = row_major_order(view.shape.len());
        let in_place = combine.is_none()
            && self.uses[data.index()] == 1
            && states.iter().any(renews)
            && view.contiguous(&order, width).is_some();
        if !in_place {
            view = self.copy(&view, &order, width);
        }
        let start = self.dense(&view, &order, width);
        let [tuples, rows] = [indices, updates].map(|value| {
            let view = self.view(value);
            self.dense(&view, &row_major_order(view.shape.len()), self.width(value))
        });
        let mut counts = self.shape(indices);
        let depth = counts.pop().unwrap_or(0);
        let count: usize = counts.iter().product();
        let row = view.shape[depth..].iter().product::<usize>() * width;
        let axes: Vec<_> =
            view.shape.iter().copied().zip(row_major_strides(&view.shape)).take(depth).collect();

        let buffers = [start.buffer, tuples.buffer, rows.buffer];
        self.push(format!("write {count} rows of {row}"), 0, buffers, move |linker, _| {
            let [start, tuples, rows] = [start, tuples, rows].map(|address| linker.at(address));
            vec![Instruction::ScalarFallback(Box::new(move |words| {
                for tuple in 0..count {
                    let mut target = start;
                    for (at, &(len, stride)) in (tuple * depth..).zip(&axes) {
                        let slot = bytemuck::cast_slice(&words[tuples + 2 * at..][..2]);
                        let index: i64 = bytemuck::pod_read_unaligned(slot);
                        target += position(index, len)? * stride * width;
                    }
                    let source = rows + tuple * row..rows + (tuple + 1) * row;
                    let Some(function) = combine else {
                        words.copy_within(source, target);
                        continue;
                    };
                    for (from, to) in source.zip(target..) {
                        words[to] =
                            function.apply_float(words[to].into(), words[from].into()) as f32;
                    }
                }
                Ok(())
            }))]
        });
        self.set(node.outputs[0], view);
        true
    }
}
