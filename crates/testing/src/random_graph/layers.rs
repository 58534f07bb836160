//! The layers of a random graph: matmuls, convolutions, reductions, RNNs and loops.

use pulsenn_graph::op::{Binary, Body, Cell, PadMode, Reduction, Scan, Transform, Unary};
use pulsenn_graph::{DType, Op, Result, Type, Value};

use super::GraphGenerator;

impl GraphGenerator {
    pub(super) fn add_layer(&mut self, x: Value) -> Result<Value> {
        let shape = self.shape(x);
        let (rank, axis) = (shape.len(), self.rng.usize(..shape.len()));
        let mut spatial =
            |max_count: usize| (2..rank).map(|_| self.rng.usize(1..=max_count)).collect::<Vec<_>>();
        let (window, strides, dilations) = (spatial(3), spatial(2), spatial(2));
        let (n, last) = (self.choose(&[1, 2, 3, 6, 9, 17]), shape[rank - 1]);
        let kind_count = if self.rng.u8(..8) == 0 { 15 } else { 14 };
        match self.rng.u8(..kind_count) {
            0..=2 => {
                let mut sizes: Vec<_> =
                    shape.iter().map(|&len| if self.rng.u8(..3) == 0 { len } else { 1 }).collect();
                sizes.splice(rank.saturating_sub(2).., [last, n]);
                let w = self.add_operand(&sizes, last)?;
                self.builder.matmul(x, w)
            }
            3 if rank > 1 => {
                let w = self.add_operand(&[n, shape[rank - 2]], shape[rank - 2])?;
                self.builder.matmul(w, x)
            }
            4..=6 if rank > 2 => {
                let groups = self.choose(&[1, 1, 2, shape[1]]);
                let (channels, filters) = (shape[1] / groups, groups * self.choose(&[1, 2, n]));
                let w = self.add_operand(
                    &[&[filters, channels], window.as_slice()].concat(),
                    1 + channels * 3,
                )?;
                let x = (2..rank).try_fold(x, |x, axis| {
                    self.builder.pad(
                        x,
                        axis,
                        self.rng.usize(..3),
                        self.rng.usize(..3),
                        PadMode::Constant(0.0),
                    )
                })?;
                self.builder.add(Op::Conv { strides, dilations, groups }, &[x, w])
            }
            7 if rank > 2 => {
                let (groups, filters) = (self.choose(&[1, shape[1]]), self.rng.usize(1..4));
                let w = self
                    .add_constant(&[&[shape[1], filters], window.as_slice()].concat(), shape[1]);
                let crops = (2..rank).map(|_| [self.rng.i64(0..2), self.rng.i64(-1..2)]).collect();
                self.builder.add(Op::ConvTranspose { strides, dilations, groups, crops }, &[x, w])
            }
            8 => {
                let reduction =
                    self.choose(&[Reduction::Mean, Reduction::Max, Reduction::Min, Reduction::Sum]);
                let axes: Vec<_> = (0..rank).filter(|_| self.rng.bool()).collect();
                let (mut x, mut window) = (x, window);
                if axis >= 2 && self.rng.bool() {
                    x = self.builder.pad(x, axis, 5, 7, PadMode::Wrap)?;
                    window[axis - 2] += 4;
                }
                let op = if self.rng.u8(..3) > 0 {
                    Op::Pool { reduction, window, strides, dilations }
                } else {
                    Op::Reduce { reduction, axes }
                };
                let y = self.builder.add(op, &[x])?;
                self.builder.unary(Unary::Tanh, y)
            }
            9 => self
                .builder
                .add(Op::Normalize { axis, center: self.rng.bool(), epsilon: 0.1 }, &[x]),
            10 => {
                let k = self.rng.usize(1..=shape[axis]).into();
                let fourier = Op::Fourier { transform: Transform::RealForward, n: last };
                let ops = [
                    Op::Softmax { axis, log: self.rng.bool() },
                    Op::TopK { axis, k, largest: self.rng.bool() },
                    fourier,
                ];
                self.builder.add(self.rng.choice(ops).unwrap(), &[x])
            }
            11 | 12 if rank == 3 => {
                let directions = (0..self.rng.usize(1..3)).map(|_| self.add_rnn(x, n));
                let directions = directions.collect::<Result<Vec<_>>>()?;
                self.builder.concat(&directions, 2)
            }
            14 if (3..5).contains(&rank) => {
                // Wide enough for Winograd's transforms, which change only the rounding.
                let (channels, filters, ones) =
                    (self.choose(&[32, 35, 64]), self.choose(&[32, 41, 64]), vec![1; rank - 2]);
                let conv = Op::Conv { strides: ones.clone(), dilations: ones.clone(), groups: 1 };
                let mut x = (2..rank).try_fold(x, |x, axis| {
                    self.builder.pad(x, axis, self.rng.usize(..14), 2, PadMode::Wrap)
                })?;
                for (input_channels, output_channels, taps) in
                    [(shape[1], channels, 1), (channels, filters, 3), (filters, 2, 1)]
                {
                    let w = self.add_constant(
                        &[vec![output_channels, input_channels], vec![taps; rank - 2]].concat(),
                        input_channels * taps,
                    );
                    let padded =
                        self.builder.pad(x, 2, taps / 2, taps / 2, PadMode::Constant(0.0))?;
                    let padded = self.builder.pad(
                        padded,
                        rank - 1,
                        (rank - 3) * (taps - 1),
                        0,
                        PadMode::Constant(0.0),
                    )?;
                    let y = self.builder.add(conv.clone(), &[padded, w])?;
                    x = if input_channels == output_channels {
                        self.builder.binary(Binary::Add, x, y)?
                    } else {
                        self.builder.unary(Unary::Tanh, y)?
                    };
                }
                Ok(x)
            }
            13 if !self.is_scan_body => self.add_scan(x),
            _ => Ok(x),
        }
    }

    pub(super) fn add_rnn(&mut self, x: Value, hidden: usize) -> Result<Value> {
        let (shape, cell) =
            (self.shape(x), self.choose(&[Cell::Gru, Cell::Gru, Cell::GruResetFirst, Cell::Lstm]));
        let gates = cell.gate_count() * hidden;
        let (w, bias, r) = (
            self.add_constant(&[shape[2], gates], shape[2]),
            self.add_constant(&[gates], 1),
            self.add_constant(&[gates, hidden], hidden),
        );
        let x = self.builder.matmul(x, w)?;
        let x = self.builder.binary(Binary::Add, x, bias)?;
        let initial_state = self.add_operand(&[shape[1], hidden], 1)?;
        let last = if cell == Cell::Lstm {
            self.add_operand(&[shape[1], hidden], 1)?
        } else {
            self.add_constant(&[hidden], 1)
        };
        let results = self
            .builder
            .add_many(Op::Rnn { cell, reverse: self.rng.bool() }, &[x, r, initial_state, last])?;
        self.live_values.extend(&results[1..]);
        Ok(results[0])
    }

    fn add_scan(&mut self, x: Value) -> Result<Value> {
        let x = self.builder.unsqueeze(x, 1)?;
        let extra = self.choose(&[0, 40]);
        let x = self.builder.pad(x, 0, 0, extra, PadMode::Wrap)?;
        let shape = self.shape(x);
        let mut body =
            GraphGenerator { is_scan_body: true, ..GraphGenerator::new(self.rng.fork()) };
        let [state, slice, invariant] = ["state", "slice", "fixed"].map(|name| {
            body.builder.input(name, Type::new(DType::F32, shape[1..].iter().copied()))
        });
        let sum = body.builder.binary(Binary::Add, slice, invariant)?;
        let sum = body.builder.binary(Binary::Sub, sum, state)?;
        let next = body.builder.binary_scalar(Binary::Mul, sum, 0.5)?;
        body.live_values.push(state);
        let y = body.add_random_chain(next, 6);
        body.builder.output("next", next);
        body.builder.output("y", y);
        let scan = Scan {
            body: Body::new(body.builder.finish()),
            steps: shape[0].into(),
            state_count: 1,
            scan_input_count: 1,
        };
        let operands = [self.add_operand(&shape[1..], 1)?, x, self.add_operand(&shape[1..], 1)?];
        let results = self.builder.add_many(Op::Scan(scan), &operands)?;
        Ok(self.choose(&results))
    }
}
