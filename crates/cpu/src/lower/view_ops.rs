//! Operators that only move elements, as changes of a view.

use pulsenn_graph::op::PadMode;
use pulsenn_graph::{Node, Op, Result, Tensor, ensure};
use pulsenn_plan::View;

use super::{LoweredValue, Lowering, row_major_order};

/// A view of more pieces is written out, which bounds the planning time of each later node.
const MAX_PIECES: usize = 64;

pub(super) fn position(index: i64, len: usize) -> Result<usize> {
    ensure!(
        (-(len as i64)..len as i64).contains(&index),
        "index {index} is outside an axis of {len}"
    );
    Ok(index.rem_euclid(len as i64) as usize)
}

impl Lowering<'_> {
    /// Lowers the node if it is movement whose pattern is known now.
    pub(super) fn movement(&mut self, node: &Node) -> Result<bool> {
        let indices = node.inputs.get(1).and_then(|&value| self.graph.as_constant(value));
        match node.op {
            Op::Reshape(_) | Op::Transpose(_) | Op::Expand(_) | Op::Slice { .. } => {}
            Op::Concat { .. } | Op::Pad { .. } | Op::Unfold { .. } => {}
            Op::Gather { .. } | Op::Scatter { combine: None } if indices.is_some() => {}
            _ => return Ok(false),
        }
        let (input, output) = (node.inputs[0], node.outputs[0]);
        if self.move_expression(node) {
            return Ok(true);
        }
        let (x, shape, width) = (self.view(input), self.shape(output), self.width(output));
        let known = |dim: &pulsenn_graph::Dim| dim.known().unwrap_or(0);
        let mut view = match (&node.op, indices) {
            _ if shape.contains(&0) => View::zeros(&shape),
            (Op::Transpose(perm), _) => x.transpose(perm),
            (Op::Expand(_), _) => x.expand(&shape),
            (Op::Slice { axis, start, step, .. }, _) => x.pick(
                *axis,
                (0..shape[*axis] as i64).map(|i| Some((known(start) + i * step) as usize)),
            ),
            (Op::Concat { axis }, _) => {
                let parts: Vec<_> = node.inputs.iter().map(|&part| self.view(part)).collect();
                self.concat(&parts, *axis, width)
            }
            (Op::Pad { axis, before, mode, .. }, _) => {
                let picks: Vec<_> = (0..shape[*axis] as i64)
                    .map(|i| mode.source_index(i - known(before), x.shape[*axis]))
                    .collect();
                let mut padded = x.pick(*axis, picks.iter().copied());
                if let PadMode::Constant(fill) = mode {
                    let fill = Tensor::from_f64s(self.dtype(output), &[], [*fill]);
                    let fill =
                        self.constant(fill, &vec![1; shape.len()], &row_major_order(shape.len()));
                    let border =
                        fill.pick(*axis, picks.iter().map(|pick| pick.is_none().then_some(0)));
                    padded.overlay(border.expand(&shape), *axis);
                }
                padded
            }
            (Op::Unfold { axis, size, step }, _) => {
                let picks: Vec<_> =
                    (0..shape[*axis] * size).map(|i| i / size * step + i % size).collect();
                self.gather(&x, *axis, &picks, &shape, width)
            }
            (Op::Gather { axis }, Some(indices)) => {
                let picks =
                    indices.to_i64s().into_iter().map(|index| position(index, x.shape[*axis]));
                self.gather(&x, *axis, &picks.collect::<Result<Vec<_>>>()?, &shape, width)
            }
            (Op::Scatter { .. }, Some(indices)) => {
                let updates = self.view(node.inputs[2]);
                self.scatter(&x, indices, &updates, width)?
            }
            _ => self.reshape(&x, &shape, width),
        };
        if view.pieces.len() > MAX_PIECES {
            view = self.copy(&view, &view.order(), width);
        }
        match self.values[input.index()] {
            Some(LoweredValue::Fusable(_, step))
                if view.pieces.iter().all(|piece| piece.buffer == x.pieces[0].buffer) =>
            {
                self.set_fusable(output, view, step);
            }
            _ => self.set(output, view),
        }
        Ok(true)
    }

    /// Reshapes a view, after writing it out if it would fall apart.
    pub(super) fn reshape(&mut self, view: &View, shape: &[usize], width: usize) -> View {
        view.reshape(shape).unwrap_or_else(|| {
            let start = self.dense(view, &row_major_order(view.shape.len()), width);
            let mut dense = View::dense(start.buffer, shape, &row_major_order(shape.len()), width);
            dense.pieces.iter_mut().for_each(|piece| piece.base = start.offset.into());
            dense
        })
    }

    fn concat(&mut self, parts: &[View], axis: usize, width: usize) -> View {
        if parts.len() <= MAX_PIECES {
            return View::concat(parts, axis);
        }
        let mut shape = parts[0].shape.clone();
        shape[axis] = parts.iter().map(|part| part.shape[axis]).sum();
        let (_, joined) = self.allocate(&shape, &parts[0].order(), width);
        let (mut runs, mut start) = (Vec::new(), 0);
        for part in parts {
            let end = start + part.shape[axis];
            runs.extend(super::copy::runs(part, &joined.pick(axis, (start..end).map(Some)), width));
            start = end;
        }
        self.transfer(runs);
        joined
    }

    /// Picks indices of an axis, which then splits to give `shape`.
    fn gather(
        &mut self,
        x: &View,
        axis: usize,
        picks: &[usize],
        shape: &[usize],
        width: usize,
    ) -> View {
        let picked = |x: &View| x.pick(axis, picks.iter().copied().map(Some));
        if let Some(view) = picked(x).reshape(shape) {
            return view;
        }
        // Overlapping frames of a padded signal are cheaper to read from a padded copy.
        let x = if x.whole().is_none() && picks.len() > x.shape[axis] {
            self.copy(x, &x.order(), width)
        } else {
            x.clone()
        };
        self.reshape(&picked(&x), shape, width)
    }
}
