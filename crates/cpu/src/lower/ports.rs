//! Inputs, outputs, and states that are updated in place.

use pulsenn_graph::{CompactSort, DType, Origin, Result, Value, ensure};
use pulsenn_plan::{Address, Buffer, Run, View};

use super::{Lowered, Lowering, Storage, copy, row_major_order};
use crate::element_storage;
use crate::exec::program::Instruction;

/// How a program's inputs and outputs hold their elements.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ports {
    /// As tensors do, for callers.
    Bytes,
    /// The same, and each run is lent its inputs.
    Borrowed,
    /// As the arena does, for bodies.
    Slots,
}

#[derive(Default)]
pub(super) struct Placed {
    inputs: Vec<(Address, usize)>,
    outputs: Vec<(Address, usize)>,
    states: Vec<(DType, View)>,
    /// The layout of what is written to each state.
    written: Vec<Vec<usize>>,
}

const ABSENT: (Address, usize) = (Address::ZEROS, 0);

impl Lowering<'_> {
    pub(super) fn place_inputs(
        &mut self,
        states: &[(usize, usize)],
        ports: Ports,
        orders: Option<Vec<Vec<usize>>>,
    ) -> Result<()> {
        let graph = self.graph;
        for (slot, &(input, output)) in states.iter().enumerate() {
            let (value, next) =
                (graph.inputs()[input].value, graph.ty(graph.outputs()[output].value));
            ensure!(graph.ty(value) == next, "a state of {} cannot become {next}", graph.ty(value));
            let (shape, width) = (self.shape(value), self.width(value));
            let buffer = self.buffer(Storage::Cleared, shape.iter().product::<usize>() * width);
            let order = orders
                .as_ref()
                .map_or_else(|| row_major_order(shape.len()), |orders| orders[slot].clone());
            let view = View::dense(buffer, &shape, &order, width);
            self.set(value, view.clone());
            self.ports.states.push((self.dtype(value), view));
        }
        for port in graph.inputs() {
            if self.values[port.value.index()].is_some() {
                self.ports.inputs.push(ABSENT);
                continue;
            }
            let (dtype, shape, width) =
                (self.dtype(port.value), self.shape(port.value), self.width(port.value));
            let (count, order) = (shape.iter().product::<usize>(), row_major_order(shape.len()));
            let storage = match ports {
                Ports::Borrowed => Storage::Borrowed(self.ports.inputs.len()),
                _ => Storage::Input,
            };
            let start = Address { buffer: self.buffer(storage, count * width), offset: 0 };
            self.set(port.value, View::dense(start.buffer, &shape, &order, width));
            let converts = ports != Ports::Slots && !element_storage::is_native(dtype);
            if converts {
                let slots = self.define(port.value, &order);
                self.convert(dtype, count, start, slots, true);
            }
            self.ports.inputs.push((
                start,
                count * if converts { dtype.size() } else { width * size_of::<f32>() },
            ));
        }
        Ok(())
    }

    /// Adds a step that moves narrow elements between a tensor's bytes and the arena's slots.
    fn convert(
        &mut self,
        dtype: DType,
        count: usize,
        bytes: Address,
        words: Address,
        inward: bool,
    ) {
        self.push(
            format!("convert {count} {dtype}"),
            0,
            [bytes.buffer, words.buffer],
            move |linker, _| {
                let ranges = [bytes, words].map(|start| linker.at(start)..linker.at(start) + count);
                vec![Instruction::ScalarFallback(Box::new(move |arena| {
                    if let Ok([bytes, words]) = arena.get_disjoint_mut(ranges.clone()) {
                        let bytes = &mut bytemuck::cast_slice_mut(bytes)[..count * dtype.size()];
                        if inward {
                            element_storage::encode_elements(dtype, bytes, words)
                        } else {
                            element_storage::decode_elements(dtype, words, bytes)
                        }
                    }
                    Ok(())
                }))]
            },
        );
    }

    pub(super) fn place_outputs(&mut self, states: &[(usize, usize)], ports: Ports) {
        let graph = self.graph;
        for (index, port) in graph.outputs().iter().enumerate() {
            self.origin = Origin { name: port.name.as_str().into(), op: "output".into() };
            let is_state = states.iter().any(|&(_, output)| output == index);
            let placed = if is_state { ABSENT } else { self.place_output(port.value, ports) };
            self.ports.outputs.push(placed);
        }
        let next: Vec<_> =
            states.iter().map(|&(_, output)| self.view(graph.outputs()[output].value)).collect();
        self.origin = Origin { name: "state".into(), op: "output".into() };
        self.update_states(next);
    }

    fn place_output(&mut self, value: Value, ports: Ports) -> (Address, usize) {
        let (dtype, width, order) =
            (self.dtype(value), self.width(value), row_major_order(self.shape(value).len()));
        let mut view = self.view(value);
        // Inputs and states change before the caller reads the output.
        if view
            .pieces
            .iter()
            .any(|piece| !matches!(self.memory[piece.buffer.0 as usize].storage, Storage::Scratch))
        {
            view = self.copy(&view, &order, width);
        }
        let (start, count) = (self.dense(&view, &order, width), view.count());
        if ports == Ports::Slots || element_storage::is_native(dtype) {
            return (start, count * width * size_of::<f32>());
        }
        let (bytes, _) = self.allocate(&[count], &[0], 1);
        self.convert(dtype, count, bytes, start, false);
        (bytes, count * dtype.size())
    }

    /// Writes each state's next value over it. What stays where it is costs nothing, and history
    /// shifts down in place. Anything else that reads a state goes through a copy.
    fn update_states(&mut self, next: Vec<View>) {
        let states = self.ports.states.clone();
        let (mut staged, mut shifts, mut writes) = (Vec::new(), Vec::new(), Vec::new());
        for ((dtype, state), next) in states.iter().zip(next) {
            let (own, width) = (
                state.pieces.first().map(|piece| piece.buffer),
                element_storage::get_storage_size(*dtype),
            );
            let fresh =
                next.pieces.iter().filter(|piece| Some(piece.buffer) != own).cloned().collect();
            self.ports.written.push(View { pieces: fresh, shape: next.shape.clone() }.order());

            let is_state = |buffer: Buffer| {
                buffer != Buffer::ZEROS
                    && matches!(self.memory[buffer.0 as usize].storage, Storage::Cleared)
            };
            let (mut moves, fresh): (Vec<_>, Vec<_>) = copy::runs(&next, state, width)
                .into_iter()
                .partition(|run| is_state(run.from.buffer));
            moves.retain(|run| !(keeps_strides(run) && run.from == run.to));
            moves.compact_sort_by_key(|run| run.to.offset);
            if next.is_covered() && are_shifts(&moves) {
                shifts.extend(moves);
                writes.extend(fresh);
            } else {
                let (_, stage) = self.allocate(&state.shape, &state.order(), width);
                staged.extend(copy::runs(&next, &stage, width));
                writes.extend(copy::runs(&stage, state, width));
            }
        }
        self.transfer(staged);
        shifts.extend(writes);
        self.transfer(shifts);
    }

    /// The layouts that suit what is written to the states, unless they have them already.
    pub fn better_state_orders(&self) -> Option<Vec<Vec<usize>>> {
        let suits = |((dtype, state), order): (&(DType, View), &Vec<usize>)| {
            state.pieces.is_empty()
                || state.contiguous(order, element_storage::get_storage_size(*dtype)).is_some()
        };
        (!self.ports.states.iter().zip(&self.ports.written).all(suits))
            .then(|| self.ports.written.clone())
    }

    pub fn finish(self) -> Lowered {
        let Placed { inputs, outputs, states, .. } = self.ports;
        Lowered {
            memory: self.memory,
            steps: self.steps.into_iter().flatten().collect(),
            inputs,
            outputs,
            states,
        }
    }
}

fn keeps_strides(run: &Run) -> bool {
    run.axes.iter().all(|axis| axis.from == axis.to)
}

/// Whether each run moves down within its own buffer, and overwrites nothing that a later one reads.
fn are_shifts(runs: &[Run]) -> bool {
    let mut written = -1;
    runs.iter().all(|run| {
        let [(first_read, _), (_, last_written)] = run.extents();
        let moves_down = run.from.buffer == run.to.buffer
            && run.to.offset < run.from.offset
            && keeps_strides(run);
        let is_safe = moves_down && run.axes.iter().all(|axis| axis.to > 0) && first_read > written;
        written = written.max(last_written);
        is_safe
    })
}
