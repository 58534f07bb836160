//! Layers that have an `f32` kernel of their own.

use std::sync::Arc;

use pulsenn_graph::op::{Reduction, Transform};
use pulsenn_graph::{CompactSort, Node, Op};
use pulsenn_kernels::{self as kernels, AlignedBuffer, Fft, Normalize, Reduce, Softmax};
use pulsenn_plan::Address;

use super::epilogue::FusedEpilogue;
use super::{Lowering, row_major_order};

impl Lowering<'_> {
    /// Lowers the node if it has such a kernel.
    pub(super) fn layer(&mut self, node: &Node) -> bool {
        match &node.op {
            Op::Softmax { axis, log } => {
                let (log, ([input, out], [rows, n])) = (*log, self.by_rows(node, |at| at == *axis));
                self.push(
                    format!("softmax {rows}x{n}"),
                    5 * rows * n,
                    [input.buffer, out.buffer],
                    move |linker, _| {
                        vec![
                            Softmax {
                                log,
                                row_count: rows,
                                n,
                                input_offset: linker.at(input),
                                output_offset: linker.at(out),
                            }
                            .build(linker.isa)
                            .into(),
                        ]
                    },
                );
            }
            Op::Normalize { axis, center, epsilon } => {
                self.normalize(node, *axis, *center, *epsilon)
            }
            Op::Attention(attention) => self.attention(node, *attention),
            Op::GridSample(sample) => self.sample(node, *sample),
            Op::Reduce { reduction, axes } => return self.reduce(node, *reduction, axes).is_some(),
            Op::Rnn { cell, reverse } => return self.lower_rnn(node, *cell, *reverse).is_some(),
            Op::Fourier { transform, n } => self.fourier(node, *transform, *n),
            _ => return false,
        }
        true
    }

    /// Lays out a node's operand and result alike, as dense rows over the `inner` axes.
    fn by_rows(
        &mut self,
        node: &Node,
        inner: impl Fn(usize) -> bool,
    ) -> ([Address; 2], [usize; 2]) {
        let x = self.view(node.inputs[0]);
        let mut order = x.order();
        order.compact_sort_by_key(|&axis| inner(axis));
        let n: usize =
            order.iter().filter(|&&axis| inner(axis)).map(|&axis| x.shape[axis]).product();
        ([self.dense(&x, &order, 1), self.define(node.outputs[0], &order)], [x.count() / n, n])
    }

    fn normalize(&mut self, node: &Node, axis: usize, center: bool, epsilon: f32) {
        let ([input, out], [rows, n]) = self.by_rows(node, |at| at >= axis);
        let step = self.push(
            format!("normalize {rows}x{n}"),
            7 * rows * n,
            [input.buffer, out.buffer],
            move |linker, fused_epilogue| {
                let fused_epilogue = fused_epilogue.unwrap_or_default();
                let [scale, bias] = [fused_epilogue.scale, fused_epilogue.bias]
                    .map(|numbers| Some(Arc::new(AlignedBuffer::from_slice(&numbers?))));
                let residual = fused_epilogue.after.map(|rows| linker.at(rows[0]));
                let (input_offset, output_offset) = (linker.at(input), linker.at(out));
                vec![
                    Normalize {
                        center,
                        epsilon,
                        row_count: rows,
                        n,
                        scale,
                        bias,
                        residual_offset: residual,
                        input_offset,
                        output_offset,
                    }
                    .build(linker.isa)
                    .into(),
                ]
            },
        );
        self.step(step).fused_epilogue =
            Some(FusedEpilogue { rows, columns: n, ..FusedEpilogue::default() });
        let result = self.view(node.outputs[0]);
        self.set_fusable(node.outputs[0], result, step);
    }

    /// Lays out a reduction's operand as `[outer, len, inner]`, and its result to match.
    pub(super) fn around_axes(
        &mut self,
        node: &Node,
        axes: &[usize],
    ) -> ([Address; 2], [usize; 3]) {
        let x = self.view(node.inputs[0]);
        let mut order = x.order();
        order.compact_sort_by_key(|&axis| x.shape[axis] != 1);
        let reduces = |axis: &usize| axes.contains(axis) && x.shape[*axis] > 1;
        let first = order.iter().position(reduces).unwrap_or(order.len());
        order[first..].compact_sort_by_key(|axis| !reduces(axis));
        let size = |axes: &[usize]| axes.iter().map(|&axis| x.shape[axis]).product::<usize>();
        let (outer, len) = (size(&order[..first]), size(axes));
        let input = self.dense(&x, &order, self.width(node.inputs[0]));
        ([input, self.define(node.outputs[0], &order)], [outer, len, x.count() / outer / len])
    }

    fn reduce(&mut self, node: &Node, function: Reduction, axes: &[usize]) -> Option<()> {
        let reduction = match function {
            Reduction::Sum | Reduction::Mean => kernels::Reduction::Sum,
            Reduction::Max => kernels::Reduction::Max,
            Reduction::Min => kernels::Reduction::Min,
            Reduction::Product => return None,
        };
        let ([input, out], [outer, len, inner]) = self.around_axes(node, axes);
        let scale = if function == Reduction::Mean { 1.0 / len as f32 } else { 1.0 };
        self.push(
            format!("reduce {outer}x{len}x{inner}"),
            outer * len * inner,
            [input.buffer, out.buffer],
            move |linker, _| {
                let (input_offset, output_offset) = (linker.at(input), linker.at(out));
                vec![
                    Reduce { reduction, scale, outer, len, inner, input_offset, output_offset }
                        .build(linker.isa)
                        .into(),
                ]
            },
        );
        Some(())
    }

    fn fourier(&mut self, node: &Node, transform: Transform, n: usize) {
        let x = self.view(node.inputs[0]);
        let (transform, width) = match transform {
            Transform::Forward => (kernels::FftKind::Forward, 2 * n),
            Transform::Inverse => (kernels::FftKind::Inverse, 2 * n),
            Transform::RealForward => (kernels::FftKind::RealForward, n),
            Transform::RealInverse => (kernels::FftKind::RealInverse, n / 2 * 2 + 2),
        };
        let input = self.dense(&x, &row_major_order(x.shape.len()), 1);
        let out = self.define(node.outputs[0], &row_major_order(self.shape(node.outputs[0]).len()));
        let rows = x.count() / width;
        let flops = rows * width * 5 * n.ilog2() as usize / 2;
        self.push(
            format!("fft {rows}x{n}"),
            flops,
            [input.buffer, out.buffer],
            move |linker, _| {
                vec![
                    Fft {
                        kind: transform,
                        n,
                        row_count: rows,
                        input_offset: linker.at(input),
                        output_offset: linker.at(out),
                    }
                    .build(linker.isa)
                    .into(),
                ]
            },
        );
    }
}
