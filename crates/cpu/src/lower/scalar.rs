//! Plain loops for every element type. Like kernels, they allocate nothing as they run.

use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{
    DType, Error, Node, Op, Result, Tensor, Value, Weight, ensure, reference, row_major_strides,
};
use pulsenn_plan::{Address, View};

use super::{Lowering, row_major_order};
use crate::element_storage::{self, Number};
use crate::exec::program::{Instruction, ScalarFallback};
use crate::link::Linker;

/// Dense row-major elements, in the arena or in a constant.
struct Operand {
    constant: Option<Tensor>,
    /// A narrow table, which is only copied from.
    table: Option<Weight>,
    start: usize,
    dtype: DType,
    shape: Vec<usize>,
    /// In words, and 0 along axes of size 1.
    strides: Vec<usize>,
}

impl Operand {
    fn slots<'a>(&'a self, words: &'a [f32]) -> &'a [f32] {
        &self.constant.as_ref().map_or(words, |slots| bytemuck::cast_slice(slots.bytes()))
            [self.start..]
    }

    fn get(&self, words: &[f32], index: usize) -> Number {
        Number::read(
            self.dtype,
            &self.slots(words)[index * element_storage::get_storage_size(self.dtype)..],
        )
    }

    fn set(&self, words: &mut [f32], index: usize, number: Number) {
        number.write(
            self.dtype,
            &mut words[self.start + index * element_storage::get_storage_size(self.dtype)..],
        );
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The sizes before, of and after an axis.
    fn around(&self, axis: usize) -> [usize; 3] {
        [
            self.shape[..axis].iter().product(),
            self.shape[axis],
            self.shape[axis + 1..].iter().product(),
        ]
    }

    /// An element that indexes an axis of `len`.
    fn position(&self, words: &[f32], at: usize, len: usize) -> Result<usize> {
        let index = self.get(words, at).to_f64();
        ensure!(
            (-(len as f64)..len as f64).contains(&index),
            "index {index} is outside an axis of {len}"
        );
        Ok((index as i64).rem_euclid(len as i64) as usize)
    }

    /// Copies `count` elements to `target`.
    fn copy(&self, words: &mut [f32], from: usize, count: usize, target: &Operand, to: usize) {
        let width = element_storage::get_storage_size(self.dtype);
        let (from, to) = (self.start + from * width, target.start + to * width);
        if let Some(table) = &self.table {
            return table.decode_into(from, &mut words[to..][..count]);
        }
        match &self.constant {
            Some(slots) => words[to..][..count * width]
                .copy_from_slice(&bytemuck::cast_slice(slots.bytes())[from..][..count * width]),
            None => words.copy_within(from..from + count * width, to),
        }
    }
}

#[inline(always)]
fn combine(function: Binary, a: Number, b: Number) -> Result<Number> {
    match (a, b) {
        (Number::Integer(a), Number::Integer(b)) => match function.apply_integer(a, b) {
            // Dropping the bits that no element type has keeps long sums and products in range.
            Some(result) => Ok(Number::Integer(result << 62 >> 62)),
            None => Err(Error::invalid("integer division by zero")),
        },
        _ => Ok(Number::Float(function.apply_float(a.to_f64(), b.to_f64()))),
    }
}

/// Visits the offsets of three broadcast operands for each element of `shape`.
fn walk(
    shape: &[usize],
    operands: [&[usize]; 3],
    at: [usize; 3],
    visit: &mut impl FnMut([usize; 3]) -> Result<()>,
) -> Result<()> {
    let Some((&len, rest)) = shape.split_first() else { return visit(at) };
    (0..len).try_for_each(|i| {
        walk(
            rest,
            operands.map(|strides| &strides[1..]),
            [0, 1, 2].map(|k| at[k] + i * operands[k][0]),
            visit,
        )
    })
}

/// One line of an elementwise node. It is inlined for the usual types, which then fold away.
#[inline(always)]
fn line(
    op: &Op,
    x: [&Operand; 3],
    y: &Operand,
    [from, to]: [DType; 2],
    at: [usize; 3],
    out: usize,
    words: &mut [f32],
) -> Result<()> {
    let steps = x.map(|x| x.strides.last().copied().unwrap_or(0));
    for i in 0..y.shape.last().copied().unwrap_or(1) {
        let get = |k: usize, dtype| Number::read(dtype, &x[k].slots(words)[at[k] + i * steps[k]..]);
        let result = match (op, get(0, from)) {
            (Op::Unary(function), Number::Float(x)) => Number::Float(function.apply_float(x)),
            (Op::Unary(function), Number::Integer(x)) => Number::Integer(function.apply_integer(x)),
            (Op::Binary(function), a) => combine(*function, a, get(1, from))?,
            (Op::Select, flag) => get(if flag.to_f64() != 0.0 { 1 } else { 2 }, to),
            (_, x) => x,
        };
        result.write(to, &mut words[y.start + (out + i) * element_storage::get_storage_size(to)..]);
    }
    Ok(())
}

fn elementwise(op: &Op, x: &[Operand], y: &Operand, words: &mut [f32]) -> Result<()> {
    let (x, mut out) = ([0, 1, 2].map(|k| &x[k % x.len()]), 0);
    let (len, outer) = y.shape.split_last().unwrap_or((&1, &[]));
    walk(outer, x.map(|x| x.strides.as_slice()), [0; 3], &mut |at| {
        macro_rules! by_types {
            ($($from:ident $to:ident,)*) => {
                match [x[0].dtype, y.dtype] {
                    $([DType::$from, DType::$to] => line(op, x, y, [DType::$from, DType::$to], at, out, words),)*
                    types => line(op, x, y, types, at, out, words),
                }
            };
        }
        by_types!(I64 I64, I64 Bool, I64 F32, F32 F64, F64 F64, F64 F32, I32 F32, F32 I32,)?;
        out += len;
        Ok(())
    })
}

/// The first index and the step of each line of `[outer, len, inner]`.
fn lines([outer, len, inner]: [usize; 3]) -> impl Iterator<Item = usize> {
    (0..outer * inner).map(move |line| line / inner * len * inner + line % inner)
}

fn run(op: &Op, x: &[Operand], y: &[Operand], words: &mut [f32]) -> Result<()> {
    match op {
        Op::Range { .. } => {
            (0..y[0].len()).for_each(|i| y[0].set(words, i, Number::Integer(i as i128)))
        }
        Op::CumSum { axis } => {
            let sizes @ [_, len, inner] = x[0].around(*axis);
            for first in lines(sizes) {
                let mut total = x[0].get(words, first);
                y[0].set(words, first, total);
                for at in (1..len).map(|i| first + i * inner) {
                    total = combine(Binary::Add, total, x[0].get(words, at))?;
                    y[0].set(words, at, total);
                }
            }
        }
        Op::Reduce { reduction, .. } => {
            let function = match reduction {
                Reduction::Sum | Reduction::Mean => Binary::Add,
                Reduction::Product => Binary::Mul,
                Reduction::Max => Binary::Max,
                Reduction::Min => Binary::Min,
            };
            let sizes @ [_, len, inner] = x[0].around(1);
            for (index, first) in lines(sizes).enumerate() {
                let mut rest = (1..len).map(|i| x[0].get(words, first + i * inner));
                let total = rest.try_fold(x[0].get(words, first), |total, next| {
                    combine(function, total, next)
                })?;
                let count =
                    Number::Integer(if *reduction == Reduction::Mean { len as i128 } else { 1 });
                y[0].set(words, index, combine(Binary::Div, total, count)?);
            }
        }
        Op::Gather { axis } => {
            let ([outer, len, inner], picks) = (x[0].around(*axis), x[1].len());
            for row in 0..outer * picks {
                let from = row / picks * len + x[1].position(words, row % picks, len)?;
                x[0].copy(words, from * inner, inner, &y[0], row * inner);
            }
        }
        Op::GatherElements { axis } => {
            for index in 0..x[1].len() {
                let (mut rest, mut from, mut stride) = (index, 0, 1);
                for (at, (&used, &len)) in x[1].shape.iter().zip(&x[0].shape).enumerate().rev() {
                    from += stride
                        * if at == *axis { x[1].position(words, index, len)? } else { rest % used };
                    (rest, stride) = (rest / used, stride * len);
                }
                x[0].copy(words, from, 1, &y[0], index);
            }
        }
        Op::TopK { axis, largest, .. } => top(&x[0], y, *axis, *largest, words),
        _ => return elementwise(op, x, &y[0], words),
    }
    Ok(())
}

/// Keeps the best so far sorted in the outputs, and inserts each element in its place.
fn top(x: &Operand, y: &[Operand], axis: usize, largest: bool, words: &mut [f32]) {
    let (sizes @ [_, len, inner], kept @ [_, k, _]) = (x.around(axis), y[0].around(axis));
    let above = |a: Number, b: Number| a > b || (a.to_f64().is_nan() && !b.to_f64().is_nan());
    for (from, to) in lines(sizes).zip(lines(kept)) {
        for index in 0..len {
            let (value, mut at) = (x.get(words, from + index * inner), index.min(k));
            let beats =
                |other: Number| if largest { above(value, other) } else { above(other, value) };
            while at > 0 && beats(y[0].get(words, to + (at - 1) * inner)) {
                if at < k {
                    y.iter()
                        .for_each(|y| y.copy(words, to + (at - 1) * inner, 1, y, to + at * inner));
                }
                at -= 1;
            }
            if at < k {
                y[0].set(words, to + at * inner, value);
                y[1].set(words, to + at * inner, Number::Integer(index as i128));
            }
        }
    }
}

/// Computes an operator's results from its operands.
type Body = fn(&Op, &[Operand], &[Operand], &mut [f32]) -> Result<()>;

/// An operand before linking.
type Pending = (Address, DType, Vec<usize>);

fn link(linker: &Linker<'_>, pending: Vec<Pending>, gathers: bool) -> Vec<Operand> {
    let operand = |(at, (address, dtype, shape)): (usize, Pending)| {
        let is_table = gathers && at == 0 && element_storage::is_stored_as_f32(dtype);
        let table = linker.weight(address.buffer).filter(|_| is_table).map(Weight::load_resident);
        let scaled = row_major_strides(&shape).into_iter().zip(&shape).map(|(stride, &len)| {
            if len == 1 { 0 } else { stride * element_storage::get_storage_size(dtype) }
        });
        let strides = scaled.collect();
        Operand {
            constant: if table.is_some() { None } else { linker.slots(address.buffer) },
            table,
            start: linker.at(address),
            dtype,
            shape,
            strides,
        }
    };
    pending.into_iter().enumerate().map(operand).collect()
}

impl Lowering<'_> {
    /// Lowers the node if it has a plain loop.
    pub(super) fn scalar(&mut self, node: &Node) -> bool {
        /// Inserting into a longer list is slower than the reference's sort.
        const MAX_INSERTED: usize = 512;
        let ports = match &node.op {
            Op::Reduce { axes, .. } => {
                let ([input, out], [outer, len, inner]) = self.around_axes(node, axes);
                let dtype = self.dtype(node.inputs[0]);
                [
                    vec![(input, dtype, vec![outer, len, inner])],
                    vec![(out, dtype, vec![outer * inner])],
                ]
            }
            Op::TopK { k, .. } if k.size().is_some_and(|k| k <= MAX_INSERTED) => {
                self.dense_ports(node)
            }
            Op::Range { .. }
            | Op::CumSum { .. }
            | Op::Gather { .. }
            | Op::GatherElements { .. } => self.dense_ports(node),
            op if op.is_elementwise() => self.dense_ports(node),
            _ => return false,
        };
        self.routine(node, "loop", ports, run);
        true
    }

    /// Lowers any node to its reference.
    pub(super) fn reference(&mut self, node: &Node) {
        let ports = self.dense_ports(node);
        let step = self.routine(node, "reference", ports, |op, x, y, words| {
            let tensors: Vec<Tensor> = x
                .iter()
                .map(|x| element_storage::decode_tensor(x.dtype, &x.shape, x.slots(words)))
                .collect();
            for (y, result) in
                y.iter().zip(reference::apply(op, &tensors.iter().collect::<Vec<_>>())?)
            {
                element_storage::encode_elements(y.dtype, result.bytes(), &mut words[y.start..]);
            }
            Ok(())
        });
        self.step(step).info.reference = true;
    }

    fn dense_ports(&mut self, node: &Node) -> [Vec<Pending>; 2] {
        let input = |this: &mut Self, value: Value| {
            let (view, width): (View, _) = (this.view(value), this.width(value));
            let order = row_major_order(view.shape.len());
            let start =
                view.contiguous(&order, width).unwrap_or_else(|| this.dense(&view, &order, width));
            (start, this.dtype(value), view.shape)
        };
        let inputs = node.inputs.iter().map(|&value| input(self, value)).collect();
        let output = |&value: &Value| {
            (
                self.define(value, &row_major_order(self.shape(value).len())),
                self.dtype(value),
                self.shape(value),
            )
        };
        [inputs, node.outputs.iter().map(output).collect()]
    }

    fn routine(
        &mut self,
        node: &Node,
        kind: &str,
        [inputs, outputs]: [Vec<Pending>; 2],
        body: Body,
    ) -> usize {
        let buffers: Vec<_> =
            inputs.iter().chain(&outputs).map(|(address, ..)| address.buffer).collect();
        let (op, name) = (
            node.op.clone(),
            format!("{kind} {} {}", node.op.name(), self.graph.ty(node.outputs[0])),
        );
        let gathers = kind == "loop" && matches!(op, Op::Gather { .. } | Op::GatherElements { .. });
        self.push(name, 0, buffers, move |linker, _| {
            let (inputs, outputs) = (link(linker, inputs, gathers), link(linker, outputs, false));
            let routine: ScalarFallback =
                Box::new(move |words| body(&op, &inputs, &outputs, words));
            vec![Instruction::ScalarFallback(routine)]
        })
    }
}
