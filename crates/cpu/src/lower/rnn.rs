//! GRUs and LSTMs, which may take over the product before them.

use std::rc::Rc;
use std::sync::Arc;

use pulsenn_graph::op::Cell;
use pulsenn_graph::{Node, Tensor, Value};
use pulsenn_kernels::{self as kernels, Activation, InputProjection, PackedRnn, Rnn};
use pulsenn_plan::{Address, View};

use super::constant_rhs::ConstantRhs;
use super::indirection::KSegmentOffsets;
use super::{LoweredValue, Lowering, Step, Storage, buffers_of, low_precision, row_major_order};
use crate::link::Linker;
use crate::{Compiler, Precision};

/// A product of contiguous rows with one matrix of floats.
pub(crate) struct Linear {
    filters: ConstantRhs,
    /// The only column of the left operand.
    left: Rc<[KSegmentOffsets]>,
}

/// The constants of a cell.
struct Constants {
    cell: kernels::RnnCell,
    /// The hidden units and the sequences.
    sizes: [usize; 2],
    recurrent: ConstantRhs,
    /// A GRU's, of its last gate.
    bias: Option<Tensor>,
    /// The weights and the bias of the inputs, if the recurrence projects them.
    projection: Option<(ConstantRhs, Option<Vec<f32>>)>,
}

impl Constants {
    fn pack(&self, linker: &Linker<'_>) -> Arc<PackedRnn> {
        let Self { cell, sizes: [hidden, batch], ref recurrent, .. } = *self;
        let (isa, bias) = (linker.isa, self.bias.as_ref().and_then(Tensor::as_slice::<f32>));
        let bits = |bias: Option<&[f32]>| -> Vec<usize> {
            let numbers = bias.unwrap_or_default();
            [numbers.len()]
                .into_iter()
                .chain(numbers.iter().map(|x| x.to_bits() as usize))
                .collect()
        };
        let mut layout = [recurrent.layout(), bits(bias)].concat();
        layout.extend([
            cell as usize,
            PackedRnn::packs_for_single_sequence(isa, cell, hidden, batch).into(),
        ]);
        if let Some((filters, offsets)) = &self.projection {
            layout.extend([filters.layout(), bits(offsets.as_deref())].concat());
            linker.weight_cache.get_or_pack(&[recurrent.weight(), filters.weight()], layout, || {
                let input =
                    InputProjection { weights: &filters.by_column(), bias: offsets.as_deref() };
                PackedRnn::with_input_projection(
                    isa,
                    cell,
                    hidden,
                    &recurrent.by_column(),
                    bias,
                    input,
                )
            })
        } else if PackedRnn::has_specialized_kernel(hidden) {
            linker.weight_cache.get_or_pack(&[recurrent.weight()], layout, || {
                PackedRnn::new(isa, cell, hidden, batch, &recurrent.by_column(), bias)
            })
        } else {
            let terms: Vec<_> = (0..hidden).map(|unit| (unit, 0)).collect();
            let columns = |columns| recurrent.shared_columns(linker, &terms, columns);
            PackedRnn::from_gemm_rhs(isa, cell, hidden, columns, bias).into()
        }
    }
}

impl Lowering<'_> {
    /// Describes a product of one group, if it is such a plain one.
    pub(super) fn linear(
        &self,
        filters: &ConstantRhs,
        left: &Rc<[KSegmentOffsets]>,
    ) -> Option<Box<Linear>> {
        let ([column], [_, k, taps, n]) = (&left[..], filters.shape()) else { return None };
        let Compiler { isa, precision, .. } = *self.compiler;
        let is_dense = column.segment.stride == 1
            && (taps == 1 && column.terms.iter().map(|term| term.0).eq(0..k));
        let is_wide = low_precision::dot(isa, precision, filters.is_quantized(), [k, n]).is_none()
            && !(precision == Precision::F16 && isa.has_f16());
        (is_dense && is_wide)
            .then(|| Linear { filters: filters.clone(), left: left.clone() }.into())
    }

    /// Declines unless the weights are constant.
    pub(super) fn lower_rnn(&mut self, node: &Node, cell: Cell, reverse: bool) -> Option<()> {
        let shape = self.shape(node.outputs[0]);
        let (steps, batch, hidden) = (shape[0], shape[1], shape[2]);
        let mut constants = self.constants_of(node, cell, [hidden, batch])?;
        let in_order = |view: &View| {
            view.pick(0, (0..steps).map(|i| Some(if reverse { steps - 1 - i } else { i })))
        };
        let mut buffers = Vec::new();
        let mut rows = |this: &mut Self, view| {
            let (view, starts) = this.rows(view);
            buffers.extend(buffers_of([&view]));
            starts
        };
        let (x, first) = (in_order(&self.view(node.inputs[0])), self.view(node.inputs[2]));
        let mut name = format!("{cell:?} {hidden} by {batch} for {steps} steps").to_lowercase();
        let mut terms = hidden;
        let (inputs, mut read) = match self.take_projection(node.inputs[0], &x, &mut constants) {
            Some((inputs, len)) => {
                name += &format!(" from {len} inputs");
                terms += len;
                self.need_zeros(len);
                let mut read: Vec<_> = inputs.iter().map(|row| row.buffer).collect();
                read.dedup();
                (inputs, read)
            }
            None => (rows(self, x), Vec::new()),
        };
        let h0 = rows(self, first);
        let (_, all) = self.allocate(&shape, &row_major_order(3), 1);
        let out = rows(self, in_order(&all));
        self.set(node.outputs[1], in_order(&all).at(0, steps - 1).reshape(&shape[1..])?);
        self.set(node.outputs[0], all);
        let (mut c0, mut c_out) = (Vec::new(), Vec::new());
        if cell == Cell::Lstm {
            self.define(node.outputs[2], &row_major_order(2));
            let (first, last) = (self.view(node.inputs[3]), self.view(node.outputs[2]));
            (c0, c_out) = (rows(self, first), rows(self, last));
        }
        buffers.append(&mut read);
        let flops = 2 * steps * batch * terms * cell.gate_count() * hidden;
        let step = self.push(name, flops, buffers, move |linker, _| {
            let weights = constants.pack(linker);
            let [inputs, h0, c0, out, c_out] =
                [inputs, h0, c0, out, c_out].map(|rows| linker.table(&rows));
            let kernel = Rnn {
                weights,
                seq_len: steps,
                batch_size: batch,
                input_rows: inputs,
                h0,
                c0,
                out_rows: out,
                c_out,
            };
            vec![kernel.build(linker.isa).into()]
        });
        self.step(step).is_rnn = true;
        Some(())
    }

    fn constants_of(&mut self, node: &Node, cell: Cell, sizes: [usize; 2]) -> Option<Constants> {
        let weights = self.view(node.inputs[1]).transpose(&[1, 0]);
        let mut weights = weights.reshape(&[1, weights.shape[0], 1, weights.shape[1]])?;
        if weights.whole().is_none() && self.is_constant(&weights) {
            let numbers = Tensor::vector(&self.numbers(&weights, &row_major_order(4)));
            let buffer = self.buffer(Storage::Constant(numbers.into()), weights.count());
            weights = View::dense(buffer, &weights.shape, &row_major_order(4), 1);
        }
        let (weight, piece) = self.weights_of(&weights)?;
        let bias = || self.graph.as_constant(node.inputs[3]).cloned();
        let (cell, bias) = match cell {
            Cell::Gru => (kernels::RnnCell::Gru, Some(bias()?)),
            Cell::GruResetFirst => (kernels::RnnCell::GruResetFirst, Some(bias()?)),
            Cell::Lstm => (kernels::RnnCell::Lstm, None),
        };
        let recurrent = ConstantRhs::new(weight, None, piece);
        Some(Constants { cell, sizes, recurrent, bias, projection: None })
    }

    /// Drops the step that computes `gates`, if the recurrence had better do its work. Returns the
    /// left rows behind those of `view`, and their length.
    fn take_projection(
        &mut self,
        gates: Value,
        view: &View,
        constants: &mut Constants,
    ) -> Option<(Vec<Address>, usize)> {
        let Some(LoweredValue::Fusable(_, index)) = self.values[gates.index()] else { return None };
        let Step { linear: Some(linear), fused_epilogue: Some(fused_epilogue), .. } =
            self.steps[index].as_ref()?
        else {
            return None;
        };
        let (left, cell, sizes) = (&linear.left[0], constants.cell, constants.sizes);
        let terms = left.segment.len;
        let only_adds_bias = fused_epilogue.activation == Activation::None
            && (fused_epilogue.factor.is_none()
                && fused_epilogue.before.is_none()
                && fused_epilogue.after.is_none());
        let has_its_columns =
            view.shape[2] == fused_epilogue.columns && view.stride(&[2], 1) == Some(1);
        let gains = PackedRnn::should_fuse_input_projection(
            self.compiler.isa,
            cell,
            sizes[0],
            sizes[1],
            terms,
        );
        (only_adds_bias && has_its_columns && gains).then_some(())?;
        let behind = |start: &Address| {
            let offset = start.offset as usize;
            offset
                .is_multiple_of(fused_epilogue.columns)
                .then(|| left.starts[offset / fused_epilogue.columns])
        };
        let rows = view.starts(&[0, 1]).iter().map(behind).collect::<Option<_>>()?;
        constants.projection = Some((linear.filters.clone(), fused_epilogue.bias.clone()));
        self.steps[index] = None;
        Some((rows, terms))
    }
}
