//! Elementwise nodes as expressions, each of which becomes one pass over memory.

use std::rc::Rc;

use pulsenn_graph::op::{Binary, Unary};
use pulsenn_graph::{CompactSort, DType, Node, Op, Tensor, Value};
use pulsenn_kernels::{self as kernels, Arg, Elementwise, ElementwiseInput, Instruction};
use pulsenn_plan::{Buffer, View};

use super::{LoweredValue, Lowering, buffers_of};
use crate::element_storage;

/// An expression of more instructions is computed, which keeps its temporaries in the L1 cache.
const MAX_INSTRUCTIONS: usize = 24;
/// Rows grow to this length even where that repeats a constant, since each row has a fixed cost.
const MAX_REPEATED_ROW: usize = 1024;

/// A program over views that broadcast to `shape`.
#[derive(Clone)]
pub(super) struct Expression {
    shape: Vec<usize>,
    inputs: Vec<View>,
    program: Vec<Instruction>,
}

impl Expression {
    fn input(&mut self, view: View) -> Arg {
        Arg::Input(self.inputs.iter().position(|input| *input == view).unwrap_or_else(|| {
            self.inputs.push(view);
            self.inputs.len() - 1
        }))
    }

    fn push(&mut self, instruction: Instruction) -> Arg {
        self.program.push(instruction);
        Arg::Result(self.program.len() - 1)
    }

    fn binary(&mut self, function: kernels::Binary, a: Arg, b: Arg) -> Arg {
        self.push(Instruction::Binary(function, a, b))
    }

    /// Appends a sum. A product that nothing else reads joins it in one instruction.
    fn add(&mut self, a: Arg, b: Arg) -> Arg {
        for (product, other) in [(b, a), (a, b)] {
            if let Arg::Result(index) = product
                && let Instruction::Binary(kernels::Binary::Mul, x, y) = self.program[index]
                && product != other
            {
                self.push(Instruction::MulAdd(x, y, other));
                self.program.remove(index);
                let closed = |arg: &Arg| match *arg {
                    Arg::Result(later) if later > index => Arg::Result(later - 1),
                    other => other,
                };
                self.program =
                    self.program.iter().map(|instruction| with_args(instruction, closed)).collect();
                return Arg::Result(self.program.len() - 1);
            }
        }
        self.binary(kernels::Binary::Add, a, b)
    }

    /// Appends another program, and returns its result.
    fn include(&mut self, other: &Expression) -> Arg {
        let inputs: Vec<_> = other.inputs.iter().map(|view| self.input(view.clone())).collect();
        let first = self.program.len();
        let moved = |arg: &Arg| match *arg {
            Arg::Input(index) => inputs[index],
            Arg::Result(index) => Arg::Result(first + index),
            scalar => scalar,
        };
        self.program.extend(other.program.iter().map(|instruction| with_args(instruction, moved)));
        Arg::Result(self.program.len() - 1)
    }
}

fn with_args(instruction: &Instruction, new: impl Fn(&Arg) -> Arg) -> Instruction {
    match instruction {
        Instruction::Unary(function, x) => Instruction::Unary(*function, new(x)),
        Instruction::Binary(function, a, b) => Instruction::Binary(*function, new(a), new(b)),
        Instruction::MulAdd(a, b, c) => Instruction::MulAdd(new(a), new(b), new(c)),
        Instruction::Select(a, b, c) => Instruction::Select(new(a), new(b), new(c)),
    }
}

/// Appends an operator's instructions, given its operands.
type Emit = Box<dyn Fn(&mut Expression, &[Arg]) -> Arg>;

fn instructions(op: &Op, from: DType) -> Option<Emit> {
    use kernels::{Binary as B, Unary as U};
    const ZERO: Arg = Arg::Scalar(0.0);
    macro_rules! same_name {
        ($function:expr, $from:ident => $to:ident: $($name:ident)*) => {
            match $function { $($from::$name => $to::$name,)* _ => return None }
        };
    }
    let not = |e: &mut Expression, x: Arg| e.binary(B::Equal, x, ZERO);
    Some(match (op, from) {
        (Op::Select, _) => Box::new(|e, x| e.push(Instruction::Select(x[0], x[1], x[2]))),
        (Op::Cast(DType::Bool), _) => Box::new(move |e, x| {
            let is_zero = not(e, x[0]);
            not(e, is_zero)
        }),
        (Op::Cast(DType::F16), _) => Box::new(|e, x| e.push(Instruction::Unary(U::ToF16, x[0]))),
        (Op::Cast(DType::BF16), _) => Box::new(|e, x| e.push(Instruction::Unary(U::ToBf16, x[0]))),
        // A cast between the two kinds of bytes wraps around instead.
        (&Op::Cast(to @ (DType::I8 | DType::U8)), _) if !from.is_integer() => {
            Box::new(move |e, x| {
                let low = if to == DType::I8 { -128.0 } else { 0.0 };
                let raised = e.binary(B::Max, x[0], Arg::Scalar(low));
                let clamped = e.binary(B::Min, raised, Arg::Scalar(low + 255.0));
                e.push(Instruction::Unary(U::Trunc, clamped))
            })
        }
        (Op::Unary(Unary::Not), DType::Bool) => Box::new(move |e, x| not(e, x[0])),
        (Op::Unary(Unary::IsNan), _) => Box::new(move |e, x| {
            let is_number = e.binary(B::Equal, x[0], x[0]);
            not(e, is_number)
        }),
        (Op::Unary(Unary::Silu), DType::F32) => Box::new(|e, x| {
            let gate = e.push(Instruction::Unary(U::Sigmoid, x[0]));
            e.binary(B::Mul, x[0], gate)
        }),
        (Op::Unary(function), DType::F32) => {
            let function = same_name!(function, Unary => U:
                Neg Abs Sqrt Recip Exp Log Sigmoid Tanh Erf Gelu Softplus Sin Cos Atan Floor Ceil Round Sign);
            Box::new(move |e, x| e.push(Instruction::Unary(function, x[0])))
        }
        (Op::Binary(Binary::And), DType::Bool) => Box::new(|e, x| e.binary(B::Min, x[0], x[1])),
        (Op::Binary(Binary::Or), DType::Bool) => Box::new(|e, x| e.binary(B::Max, x[0], x[1])),
        (Op::Binary(Binary::Add), DType::F32) => Box::new(|e, x| e.add(x[0], x[1])),
        (Op::Binary(Binary::Equal), _) => Box::new(|e, x| e.binary(B::Equal, x[0], x[1])),
        (Op::Binary(function), DType::F32) => {
            let function =
                same_name!(function, Binary => B: Sub Mul Div Pow Min Max Leaky Less LessOrEqual);
            Box::new(move |e, x| e.binary(function, x[0], x[1]))
        }
        _ => return None,
    })
}

impl Lowering<'_> {
    /// Lowers an elementwise node over slots that are floats, if the kernel has its function.
    pub(super) fn map(&mut self, node: &Node) -> bool {
        let (output, from) = (node.outputs[0], self.dtype(node.inputs[0]));
        if !node
            .inputs
            .iter()
            .chain([&output])
            .all(|&value| element_storage::is_stored_as_f32(self.dtype(value)))
        {
            return false;
        }
        if node.op == Op::Cast(DType::F32) {
            match self.private_expression(node, node.inputs[0]) {
                Some(_) => {
                    self.values[output.index()] = self.values[node.inputs[0].index()].clone()
                }
                None => {
                    let view = self.view(node.inputs[0]);
                    self.set(output, view);
                }
            }
            return true;
        }
        let Some(emit) = instructions(&node.op, from) else { return false };
        let mut expression =
            Expression { shape: self.shape(output), inputs: Vec::new(), program: Vec::new() };
        let mut args: Vec<Arg> = Vec::new();
        for (at, &value) in node.inputs.iter().enumerate() {
            let arg = match node.inputs[..at].iter().position(|&earlier| earlier == value) {
                Some(earlier) => args[earlier],
                None => self.operand(&mut expression, node, value),
            };
            args.push(arg);
        }
        emit(&mut expression, &args);
        self.values[output.index()] = Some(LoweredValue::Expression(Rc::new(expression)));
        true
    }

    /// The expression of a value that nothing but `node` reads.
    pub(super) fn private_expression(&self, node: &Node, value: Value) -> Option<&Expression> {
        let reads = node.inputs.iter().filter(|&&input| input == value).count();
        match &self.values[value.index()] {
            Some(LoweredValue::Expression(expression)) if self.uses[value.index()] == reads => {
                Some(expression)
            }
            _ => None,
        }
    }

    fn operand(&mut self, expression: &mut Expression, node: &Node, value: Value) -> Arg {
        if let Some(number) = self.graph.as_scalar(value) {
            return Arg::Scalar(number as f32);
        }
        match self.private_expression(node, value) {
            Some(inner)
                if inner.shape == expression.shape && inner.program.len() < MAX_INSTRUCTIONS =>
            {
                expression.include(inner)
            }
            _ => expression.input(self.view(value)),
        }
    }

    /// Moves an expression's inputs instead of its result, where that costs nothing.
    pub(super) fn move_expression(&mut self, node: &Node) -> bool {
        let Some(old) = self.private_expression(node, node.inputs[0]) else { return false };
        let shape = self.shape(node.outputs[0]);
        let long =
            |shape: &[usize]| shape.iter().copied().filter(|&len| len != 1).collect::<Vec<_>>();
        let moved = |view: &View| match &node.op {
            Op::Transpose(perm) => Some(view.transpose(perm)),
            Op::Reshape(_) if long(&old.shape) == long(&shape) => {
                let mut sizes = view
                    .shape
                    .iter()
                    .zip(&old.shape)
                    .filter(|(_, full)| **full != 1)
                    .map(|(&len, _)| len);
                let shape =
                    shape.iter().map(|&full| if full == 1 { Some(1) } else { sizes.next() });
                view.reshape(&shape.collect::<Option<Vec<_>>>()?)
            }
            _ => None,
        };
        let Some(inputs) = old
            .inputs
            .iter()
            .map(moved)
            .collect::<Option<Vec<_>>>()
            .filter(|inputs| !inputs.is_empty())
        else {
            return false;
        };
        let expression = Expression { shape, inputs, program: old.program.clone() };
        self.values[node.outputs[0].index()] = Some(LoweredValue::Expression(Rc::new(expression)));
        true
    }

    pub(super) fn is_constant(&self, view: &View) -> bool {
        view.pieces.iter().all(|piece| self.weight_of(piece.buffer).is_some())
    }

    /// The elements of a constant view whose slots are floats, with the axes in `order`.
    pub(super) fn numbers(&self, view: &View, order: &[usize]) -> Vec<f32> {
        let read = |address: pulsenn_plan::Address| {
            let mut number = [0.0];
            let weight = self.weight_of(address.buffer);
            weight.inspect(|weight| weight.decode_into(address.offset as usize, &mut number));
            number[0]
        };
        view.starts(order).into_iter().map(read).collect()
    }

    /// Adds the step for an expression. Its result is laid out like its largest input.
    pub(super) fn compute(&mut self, expression: &Expression) -> View {
        let Expression { shape, inputs, program } = expression.clone();
        let (constants, variables): (Vec<_>, Vec<_>) =
            inputs.iter().partition(|view| self.is_constant(view));
        let variables: Vec<_> =
            variables.into_iter().map(|view| (view.count(), view.expand(&shape))).collect();
        let mut order = {
            let merit = |(count, view): &&(usize, View)| {
                (*count, view.contiguous(&view.order(), 1).is_some())
            };
            variables
                .iter()
                .rev()
                .max_by_key(merit)
                .map_or_else(|| super::row_major_order(shape.len()), |(_, view)| view.order())
        };
        order.compact_sort_by_key(|&axis| shape[axis] != 1);

        // Inputs that the innermost axis does not suit are copied, and then suit every axis.
        let last = order.len().saturating_sub(1);
        let suits = |this: &Self, view: &View| {
            this.is_in_arena(view) && view.stride(&order[last..], 1).is_some()
        };
        let has_rows = |split: &usize| {
            let inner = &order[*split..];
            let n: usize = inner.iter().map(|&axis| shape[axis]).product();
            let is_repeated = |view: &&View| {
                ![1, n].contains(&inner.iter().map(|&axis| view.shape[axis]).product())
            };
            variables.iter().all(|(count, view)| {
                view.stride(inner, 1).is_some() || (!suits(self, view) && *count == view.count())
            }) && (n <= MAX_REPEATED_ROW || !constants.iter().any(is_repeated))
        };
        let split = (0..last).rev().take_while(has_rows).last().unwrap_or(last);
        let (outer, inner) = order.split_at(split);
        let n: usize = inner.iter().map(|&axis| shape[axis]).product();

        let mut views = Vec::new();
        for mut view in inputs {
            if self.is_constant(&view) {
                if inner.iter().any(|&axis| view.shape[axis] > 1) {
                    let mut sizes = view.shape.clone();
                    inner.iter().for_each(|&axis| sizes[axis] = shape[axis]);
                    view = view.expand(&sizes);
                }
                if view.whole().is_none() || view.stride(inner, 1) != Some(1) {
                    view = self.constant(
                        Tensor::vector(&self.numbers(&view, &order)),
                        &view.shape,
                        &order,
                    );
                }
            } else if !suits(self, &view.expand(&shape)) {
                view = self.copy(&view, &order, 1);
                if view.expand(&shape).stride(inner, 1).is_none() {
                    view = self.copy(&view.expand(&shape), &order, 1);
                }
            }
            views.push(view.expand(&shape));
        }
        let rows: Vec<_> = views
            .iter()
            .map(|view| {
                let stride = if view.pieces.is_empty() {
                    0
                } else {
                    view.stride(inner, 1).expect("inputs suit the rows")
                };
                if !view.is_covered() {
                    self.need_zeros(n * stride);
                }
                (
                    view.pieces.first().map_or(Buffer::ZEROS, |piece| piece.buffer),
                    view.starts(outer),
                    stride,
                )
            })
            .collect();
        let (start, result) = self.allocate(&shape, &order, 1);
        let count = result.count();
        let strides: Vec<_> = rows.iter().map(|(.., stride)| *stride).collect();
        let name =
            format!("elementwise {}x{n}, {} ops, strides {strides:?}", count / n, program.len());
        self.push(
            name,
            count * program.len(),
            buffers_of(views.iter().chain([&result])),
            move |linker, _| {
                let inputs = rows.iter().map(|(buffer, starts, stride)| ElementwiseInput {
                    source: linker.source(*buffer),
                    rows: linker.table(starts),
                    stride: *stride,
                });
                let out =
                    (0..count).step_by(n).map(|row| (linker.at(start) + row) as u32).collect();
                vec![
                    Elementwise { n, inputs: inputs.collect(), program, out_rows: out }
                        .build(linker.isa)
                        .into(),
                ]
            },
        );
        result
    }
}
