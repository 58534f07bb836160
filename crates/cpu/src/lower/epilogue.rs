//! Epilogue fusion: elementwise nodes that the preceding GEMM or normalization applies while its results are in registers.

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{DType, Node, Op, Tensor, row_major_strides};
use pulsenn_kernels::{Activation, Epilogue};
use pulsenn_plan::{Address, Buffer, View};

use super::{LoweredValue, Lowering, buffers_of};
use crate::link::Linker;

/// `activation(result * scale + bias + before) + after`, on a dense result of `rows` by `columns`.
#[derive(Clone, Default)]
pub(crate) struct FusedEpilogue {
    /// A normalization takes a scale and one dense residual. A product takes all but the scale.
    pub is_gemm: bool,
    pub rows: usize,
    pub columns: usize,
    pub scale: Option<Vec<f32>>,
    pub bias: Option<Vec<f32>>,
    /// A product's one scale for all columns, which comes after the bias.
    pub factor: Option<f32>,
    pub before: Option<Vec<Address>>,
    pub activation: Activation,
    pub after: Option<Vec<Address>>,
}

impl FusedEpilogue {
    /// The epilogue for a range of the columns.
    pub fn epilogue(&self, linker: &Linker<'_>, columns: std::ops::Range<usize>) -> Epilogue {
        let rows = |rows: &Vec<Address>| {
            rows.iter().map(|row| linker.at(row.plus(columns.start as i64)) as u32).collect()
        };
        Epilogue {
            bias: self.bias.as_ref().map(|bias| bias[columns.clone()].to_vec()),
            scale: self.factor,
            pre_activation_residual: self.before.as_ref().map(rows),
            activation: match &self.activation {
                Activation::Leaky(slopes) => Activation::Leaky(slopes[columns.clone()].to_vec()),
                other => other.clone(),
            },
            post_activation_residual: self.after.as_ref().map(rows),
        }
    }

    /// The same for a kernel that writes the rows at these addresses, in this order.
    pub fn reordered(mut self, out: &[Address]) -> Self {
        for residual in [&mut self.before, &mut self.after].into_iter().flatten() {
            *residual =
                out.iter().map(|row| residual[row.offset as usize / self.columns]).collect();
        }
        self
    }

    /// Takes on a function of the result and a constant, which has a number for each column.
    fn with_constant(
        &mut self,
        function: Binary,
        numbers: Vec<f32>,
        number: Option<f32>,
    ) -> Option<()> {
        let is_linear = self.activation == Activation::None;
        match (function, &self.activation, number) {
            _ if self.after.is_some() || numbers.iter().any(|number| number.is_nan()) => {
                return None;
            }
            (Binary::Add, ..) if is_linear && self.bias.is_none() && self.factor.is_none() => {
                self.bias = Some(numbers)
            }
            (Binary::Mul, ..) if !self.is_gemm && self.scale.is_none() && self.bias.is_none() => {
                self.scale = Some(numbers)
            }
            _ if !self.is_gemm => return None,
            (Binary::Mul, Activation::None, Some(_))
                if self.factor.is_none() && self.before.is_none() =>
            {
                self.factor = number
            }
            (Binary::Leaky, Activation::None, _) => self.activation = Activation::Leaky(numbers),
            (Binary::Max, Activation::None, Some(low)) => {
                self.activation = Activation::Clamp(low, f32::INFINITY)
            }
            (Binary::Min, Activation::None, Some(high)) => {
                self.activation = Activation::Clamp(f32::NEG_INFINITY, high)
            }
            (Binary::Min, &Activation::Clamp(low, f32::INFINITY), Some(high)) if low <= high => {
                self.activation = Activation::Clamp(low, high);
            }
            _ => return None,
        }
        Some(())
    }

    /// The constant's number for each column, if each column meets only one.
    fn by_column(&self, result: &View, constant: &Tensor) -> Option<Vec<f32>> {
        let (piece, numbers, columns) =
            (result.whole()?, constant.as_slice::<f32>()?, self.columns as i64);
        if let &[number] = numbers {
            return Some(vec![number; self.columns]);
        }
        let is_plain = |(axis, &len): (usize, &usize)| match len {
            1 => piece.axes[axis].iter().all(|entry| entry % columns == 0),
            _ => len == self.columns && result.stride(&[axis], 1) == Some(1),
        };
        if numbers.len() == self.columns
            && piece.base % columns == 0
            && constant.shape().iter().enumerate().all(is_plain)
        {
            return Some(numbers.to_vec());
        }
        // Each column that is met, with the index of its number. A second index ends the search.
        let gather = |pairs: &mut dyn Iterator<Item = (i64, usize)>| {
            let mut indices = vec![None; self.columns];
            for (offset, at) in pairs {
                let index = indices[offset.rem_euclid(columns) as usize].get_or_insert(at);
                (*index == at).then_some(())?;
            }
            Some(Vec::from_iter((0..).zip(indices).filter_map(|(column, at)| Some((column, at?)))))
        };
        let mut pairs = gather(&mut [(piece.base, 0)].into_iter())?;
        for ((table, stride), &len) in
            piece.axes.iter().zip(row_major_strides(constant.shape())).zip(constant.shape())
        {
            let steps = gather(&mut (0..).zip(&**table).map(|(i, &at)| (at, i % len * stride)))?;
            let sums = |&a: &(i64, usize)| steps.iter().map(move |b| (a.0 + b.0, a.1 + b.1));
            pairs = gather(&mut pairs.iter().flat_map(sums))?;
        }
        let mut found = vec![0.0; self.columns];
        pairs.iter().for_each(|&(column, at)| found[column as usize] = numbers[at]);
        Some(found)
    }
}

impl Lowering<'_> {
    /// Fuses the elementwise `node` into the epilogue of the step that produces one of its inputs.
    /// Returns false if that input has other uses or the epilogue cannot express the operator.
    pub(super) fn try_fuse_epilogue(&mut self, node: &Node) -> bool {
        let sides = if matches!(node.op, Op::Binary(function) if function.is_commutative()) {
            2
        } else {
            1
        };
        (0..sides).any(|side| self.try_fuse_operand(node, side).is_some())
    }

    fn try_fuse_operand(&mut self, node: &Node, side: usize) -> Option<()> {
        let output = node.outputs[0];
        let Some(LoweredValue::Fusable(result, mut index)) =
            self.values[node.inputs[side].index()].clone()
        else {
            return None;
        };
        (result.shape == self.shape(output) && self.dtype(output) == DType::F32).then_some(())?;
        let mut fused_epilogue = self.step(index).fused_epilogue.clone()?;
        let is_open = fused_epilogue.is_gemm
            && fused_epilogue.activation == Activation::None
            && fused_epilogue.after.is_none();
        match node.op {
            Op::Unary(Unary::Sigmoid) if is_open => fused_epilogue.activation = Activation::Sigmoid,
            Op::Unary(Unary::Tanh) if is_open => fused_epilogue.activation = Activation::Tanh,
            Op::Unary(Unary::Gelu) if is_open => fused_epilogue.activation = Activation::Gelu,
            Op::Unary(Unary::Silu) if is_open => fused_epilogue.activation = Activation::Silu,
            Op::Binary(function) => match self.graph.as_constant(node.inputs[1 - side]) {
                Some(constant) => {
                    let number =
                        self.graph.as_scalar(node.inputs[1 - side]).map(|number| number as f32);
                    fused_epilogue.with_constant(
                        function,
                        fused_epilogue.by_column(&result, constant)?,
                        number,
                    )?;
                }
                None if function == Binary::Add && fused_epilogue.after.is_none() => {
                    let other = node.inputs[1 - side];
                    if self.private_expression(node, other).is_some() {
                        return None;
                    }
                    let residual = self.view(other).expand(&result.shape);
                    let rows = Some(self.residual_rows(&fused_epilogue, &result, &residual)?);
                    *(if is_open && fused_epilogue.before.is_none() {
                        &mut fused_epilogue.before
                    } else {
                        &mut fused_epilogue.after
                    }) = rows;
                    // The residual may come from a later step.
                    let mut step = self.steps[index].take()?;
                    step.buffers.extend(buffers_of([&residual]));
                    index = self.steps.len();
                    self.steps.push(Some(step));
                }
                None => return None,
            },
            _ => return None,
        }
        self.step(index).fused_epilogue = Some(fused_epilogue);
        self.set_fusable(output, result, index);
        Some(())
    }

    /// For each row of a step's result, where the matching elements of `residual` start.
    fn residual_rows(
        &mut self,
        fused_epilogue: &FusedEpilogue,
        result: &View,
        residual: &View,
    ) -> Option<Vec<Address>> {
        self.is_in_arena(residual).then_some(())?;
        let order = result.order();
        let is_run = |split: &usize| {
            [result, residual].iter().all(|view| view.stride(&order[*split..], 1) == Some(1))
        };
        let split = (0..order.len()).rev().take_while(is_run).last().unwrap_or(order.len());
        let run: usize = order[split..].iter().map(|&axis| result.shape[axis]).product();
        let mut rows = vec![None; fused_epilogue.rows];
        for (own, other) in
            result.starts(&order[..split]).into_iter().zip(residual.starts(&order[..split]))
        {
            let start = own.offset as usize;
            let spanned =
                start / fused_epilogue.columns..(start + run).div_ceil(fused_epilogue.columns);
            for (row, slot) in spanned.clone().zip(&mut rows[spanned]) {
                let shift = (row * fused_epilogue.columns) as i64 - start as i64;
                let first = i64::from(other.offset) + shift;
                let fits = first >= 0
                    && first as usize + fused_epilogue.columns
                        <= self.memory[other.buffer.0 as usize].words;
                ((fits || other.buffer == Buffer::ZEROS)
                    && *slot.get_or_insert(other.plus(shift)) == other.plus(shift))
                .then_some(())?;
            }
        }
        self.need_zeros(fused_epilogue.columns);
        let rows: Vec<_> = rows.into_iter().map(|row| row.unwrap_or(Address::ZEROS)).collect();
        let is_dense = || {
            rows.windows(2).all(|pair| {
                pair[0] != Address::ZEROS && pair[1] == pair[0].plus(fused_epilogue.columns as i64)
            })
        };
        (fused_epilogue.is_gemm || is_dense()).then_some(rows)
    }
}
