//! Loops and branches. Each body is planned once, and runs in a buffer of the outer arena.

use std::ops::Range;

use pulsenn_graph::{Builder, Graph, Node, Op, Result, Value};
use pulsenn_plan::Address;

use super::{Lowering, Ports, Storage, row_major_order};
use crate::exec::program::Instruction;
use crate::{Program, element_storage};

/// A planned body, and where its operands and results lie in the outer arena.
struct Call {
    program: Program,
    base: usize,
    /// `None` for a constant, which the body holds itself.
    inputs: Vec<Option<usize>>,
    outputs: Vec<usize>,
    scanned: usize,
    steps: usize,
}

impl Call {
    fn run(&self, words: &mut [f32]) -> Result<()> {
        let (program, states) = (&self.program, self.program.states.len());
        let inner = |bytes: &Range<usize>| {
            self.base + bytes.start / size_of::<f32>()..self.base + bytes.end / size_of::<f32>()
        };
        let load = |words: &mut [f32], port: usize, step: usize| {
            let to = inner(&program.inputs[port]);
            if let Some(from) = self.inputs[port].map(|start| start + step * to.len()) {
                words.copy_within(from..from + to.len(), to.start);
            }
        };
        // Copies between a dense state outside and the body's own layout.
        let exchange = |words: &mut [f32], slot: usize, mut outside: usize, inward: bool| {
            let width = element_storage::get_storage_size(program.states[slot].dtype);
            program.states[slot].for_each_offset(|at| {
                let (from, to) =
                    if inward { (outside, self.base + at) } else { (self.base + at, outside) };
                (0..width).for_each(|word| words[to + word] = words[from + word]);
                outside += width;
            });
        };
        words[self.base..][..program.zeroed_len].fill(0.0);
        (0..states).for_each(|slot| exchange(words, slot, self.inputs[slot].unwrap_or(0), true));
        (states + self.scanned..self.inputs.len()).for_each(|port| load(words, port, 0));
        for step in 0..self.steps {
            (states..states + self.scanned).for_each(|port| load(words, port, step));
            program.run_steps(&mut words[self.base..], &[], step % 2 == 1, |_| {})?;
            for (bytes, start) in program.outputs.iter().zip(&self.outputs).skip(states) {
                words.copy_within(inner(bytes), start + step * inner(bytes).len());
            }
        }
        (0..states).for_each(|slot| exchange(words, slot, self.outputs[slot], false));
        Ok(())
    }
}

impl Lowering<'_> {
    pub(super) fn region(&mut self, node: &Node) -> Result<()> {
        let (operands, states, scanned, steps) = match &node.op {
            Op::Scan(scan) => (
                &node.inputs[..],
                scan.state_count,
                scan.scan_input_count,
                scan.steps.size().unwrap_or(0),
            ),
            _ => (&node.inputs[1..], 0, 0, 1),
        };
        let pairs: Vec<_> = (0..states).map(|slot| (slot, slot)).collect();
        let is_held = |(at, value): (usize, &Value)| {
            at >= states + scanned && self.graph.as_constant(*value).is_some()
        };
        let held: Vec<_> = operands.iter().enumerate().map(is_held).collect();
        let plan = |body: &Graph| {
            let mut builder = Builder::new();
            let mut inputs = Vec::new();
            for ((port, &operand), &held) in body.inputs().iter().zip(operands).zip(&held) {
                let ty = body.ty(port.value).clone();
                inputs.push(match self.graph.as_constant(operand).filter(|_| held) {
                    Some(tensor) => {
                        builder.input("", pulsenn_graph::Type::new(ty.dtype, [0]));
                        builder.constant(tensor.clone())
                    }
                    None => builder.input("", ty),
                });
            }
            builder.inline(body, &inputs)?.into_iter().for_each(|value| builder.output("", value));
            self.compiler.compile_with_ports(&builder.finish(), &pairs, Ports::Slots)
        };
        let programs = node.op.bodies().map(|body| plan(body)).collect::<Result<Vec<_>>>()?;

        let dense = |this: &mut Self, value: Value| {
            let view = this.view(value);
            this.dense(&view, &row_major_order(view.shape.len()), this.width(value))
        };
        let condition = matches!(node.op, Op::If { .. }).then(|| dense(self, node.inputs[0]));
        let inputs: Vec<_> = operands
            .iter()
            .zip(held)
            .map(|(&value, held)| (!held).then(|| dense(self, value)))
            .collect();
        let outputs: Vec<_> = node
            .outputs
            .iter()
            .map(|&value| self.define(value, &row_major_order(self.shape(value).len())))
            .collect();
        let words = programs.iter().map(|program| program.arena_len).max().unwrap_or(0);
        let base = Address { buffer: self.buffer(Storage::Scratch, words), offset: 0 };

        let inner = || programs.iter().flat_map(|program| &program.steps);
        let (flops, reference) = (
            inner().map(|step| step.flops as usize).sum::<usize>(),
            inner().any(|step| step.reference),
        );
        let name = format!(
            "{} of {} steps, {steps} times",
            node.op.name().to_lowercase(),
            inner().count()
        );
        let addresses = inputs.iter().flatten().chain(&outputs).chain(&condition).chain([&base]);
        let buffers: Vec<_> = addresses.map(|address| address.buffer).collect();
        let step = self.push(name, flops.saturating_mul(steps), buffers, move |linker, _| {
            let call = |program| Call {
                program,
                base: linker.at(base),
                inputs: inputs
                    .iter()
                    .map(|input| input.map(|address| linker.at(address)))
                    .collect(),
                outputs: outputs.iter().map(|&address| linker.at(address)).collect(),
                scanned,
                steps,
            };
            let (calls, condition): (Vec<_>, _) =
                (programs.into_iter().map(call).collect(), condition.map(|at| linker.at(at)));
            vec![Instruction::ScalarFallback(Box::new(move |words| {
                calls[usize::from(condition.is_some_and(|at| words[at] == 0.0))].run(words)
            }))]
        });
        self.step(step).info.reference = reference;
        Ok(())
    }
}
