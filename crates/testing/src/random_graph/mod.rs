//! Random graphs whose values stay near 1, so that one tolerance applies to all.

mod attention;
mod convolution;
mod grid_sample;
mod layers;

use fastrand::Rng;
use pulsenn_graph::op::{Binary, PadMode, Reduction, Unary};
use pulsenn_graph::{Builder, DType, Dim, Graph, Op, Result, Tensor, Type, Value};

pub use self::attention::generate_attention_graph;
pub use self::convolution::generate_convolution_graph;
pub use self::grid_sample::generate_grid_sample_graph;

const MAX_ELEMENTS: usize = 3000;

/// An `F32` tensor with uniformly random elements in `-1..1`.
pub fn random_tensor(rng: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor::from_elements(shape, std::iter::repeat_with(|| rng.f32() * 2.0 - 1.0))
}

/// A random graph, and the `(input, output)` indices of its states. The first input is not a state.
pub fn generate_graph(seed: u64) -> (Graph, Vec<(usize, usize)>) {
    let mut rng = Rng::with_seed(seed);
    let shape: Vec<_> =
        (0..rng.usize(2..5)).map(|_| rng.choice([1, 1, 2, 3, 4, 6, 9]).unwrap()).collect();
    let mut generator = GraphGenerator::new(rng);
    let x = generator.builder.input("x", Type::new(DType::F32, shape));
    let y = generator.add_random_chain(x, 12);
    generator.builder.output("y", y);
    let other = *generator.rng.choice(&generator.live_values).unwrap();
    generator.builder.output("other", other);
    (generator.builder.finish(), generator.states)
}

/// A graph whose steps are large enough for threads, with one of each kind of kernel.
pub fn generate_large_graph() -> Graph {
    let mut generator = GraphGenerator::new(Rng::with_seed(0));
    let mut build_layers = || {
        let x = generator.builder.input("x", Type::new(DType::F32, [1, 64, 30, 30]));
        let w = generator.add_constant(&[64, 64, 3, 3], 576);
        let x = generator
            .builder
            .add(Op::Conv { strides: vec![1, 1], dilations: vec![1, 1], groups: 1 }, &[x, w])?;
        let x = generator.builder.add(Op::Softmax { axis: 3, log: true }, &[x])?;
        let x = generator.builder.reshape(x, [28, 64, 28])?;
        let x = generator.add_rnn(x, 40)?;
        let x =
            generator.builder.add(Op::Normalize { axis: 2, center: true, epsilon: 0.1 }, &[x])?;
        generator.builder.unary(Unary::Erf, x)
    };
    let y = build_layers().unwrap();
    generator.builder.output("y", y);
    generator.builder.finish()
}

/// Two recurrent layers over a batch that fills the tiles of any instruction set.
pub fn generate_rnn_graph(seed: u64) -> Result<Graph> {
    let mut generator = GraphGenerator::new(Rng::with_seed(seed));
    let (batch, steps) = (generator.choose(&[11, 12, 24, 35]), generator.rng.usize(1..4));
    let shape = [batch, steps, generator.rng.usize(1..40)];
    let x = generator.builder.input("x", Type::new(DType::F32, shape));
    let x = generator.builder.transpose(x, &[1, 0, 2])?;
    let mut x = generator.builder.pad(x, 0, generator.rng.usize(..2), 0, PadMode::Constant(0.0))?;
    for _ in 0..2 {
        let hidden = generator.choose(&[8, 15, 16, 32, 48]);
        x = generator.add_rnn(x, hidden)?;
    }
    for value in [x].into_iter().chain(generator.live_values) {
        generator.builder.output("y", value);
    }
    Ok(generator.builder.finish())
}

struct GraphGenerator {
    rng: Rng,
    builder: Builder,
    live_values: Vec<Value>,
    states: Vec<(usize, usize)>,
    is_scan_body: bool,
}

impl GraphGenerator {
    fn new(rng: Rng) -> Self {
        Self {
            rng,
            builder: Builder::new(),
            live_values: Vec::new(),
            states: Vec::new(),
            is_scan_body: false,
        }
    }

    fn shape(&self, x: Value) -> Vec<usize> {
        self.builder.ty(x).static_shape().unwrap()
    }

    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn add_constant(&mut self, shape: &[usize], fan_in: usize) -> Value {
        let values = random_tensor(&mut self.rng, shape)
            .to_f64s()
            .into_iter()
            .map(|x| x / (fan_in as f64).sqrt());
        self.builder.constant(Tensor::from_f64s(DType::F32, shape, values))
    }

    /// A constant, or usually an earlier value if one has the element count of `shape`.
    fn add_operand(&mut self, shape: &[usize], fan_in: usize) -> Result<Value> {
        let count = Dim::from(shape.iter().product::<usize>());
        let candidates: Vec<_> = self
            .live_values
            .iter()
            .copied()
            .filter(|&x| self.builder.ty(x).element_count() == count)
            .collect();
        match self.rng.choice(candidates).filter(|_| self.rng.u8(..4) > 0) {
            Some(x) => self.builder.reshape(x, shape.iter().copied()),
            None => Ok(self.add_constant(shape, fan_in)),
        }
    }

    /// Flattened index tuples into `shape`: a few arbitrary ones, or a Cartesian product.
    fn generate_index_tuples(&mut self, shape: &[usize]) -> Vec<i64> {
        let (is_grid, count) = (self.rng.bool(), self.rng.usize(1..5));
        let index = |rng: &mut Rng, len: usize| rng.i64(-(len as i64)..len as i64);
        if !is_grid {
            let lens = shape.iter().cycle().take(count * shape.len());
            return lens.map(|&len| index(&mut self.rng, len)).collect();
        }
        let mut tuples = vec![Vec::new()];
        for &len in shape {
            let list: Vec<_> =
                (0..self.rng.usize(1..4)).map(|_| index(&mut self.rng, len)).collect();
            let extended =
                |prefix: Vec<i64>| list.iter().map(move |&index| [&prefix[..], &[index]].concat());
            tuples = tuples.into_iter().flat_map(extended).collect();
        }
        tuples.concat()
    }

    fn add_random_chain(&mut self, mut x: Value, max_count: usize) -> Value {
        self.live_values.push(x);
        for _ in 0..self.rng.usize(1..=max_count) {
            let next = match self.rng.u8(..3) {
                0 => self.add_data_movement(x),
                1 => self.add_elementwise(x),
                _ => self.add_layer(x),
            };
            let is_within_limit =
                |y: &Value| (1..=MAX_ELEMENTS).contains(&self.shape(*y).iter().product());
            if let Some(y) = next
                .ok()
                .filter(is_within_limit)
                .filter(|&y| (1..6).contains(&self.builder.ty(y).rank()))
            {
                self.live_values.push(y);
                x = y;
            }
        }
        x
    }

    fn add_data_movement(&mut self, x: Value) -> Result<Value> {
        let mut shape = self.shape(x);
        let axis = self.rng.usize(..shape.len());
        let len = shape[axis];
        match self.rng.u8(..10) {
            0 => {
                let mut perm: Vec<_> = (0..shape.len()).collect();
                self.rng.shuffle(&mut perm);
                self.builder.transpose(x, &perm)
            }
            1 => self.builder.reshape_axes(
                x,
                axis..axis + 2,
                [len * shape.get(axis + 1).unwrap_or(&1)],
            ),
            2 => {
                let factor = self.rng.usize(1..4);
                self.builder.reshape_axes(
                    x,
                    axis..axis + 1,
                    if self.rng.bool() { [factor, len / factor] } else { [len / factor, factor] },
                )
            }
            3 => {
                let (start, len, step) = (
                    self.rng.usize(..len).into(),
                    self.rng.usize(1..=len).into(),
                    self.choose(&[1, 1, 2, -1]),
                );
                self.builder.add(Op::Slice { axis, start, len, step }, &[x])
            }
            4 => {
                let mode = self.choose(&[
                    PadMode::Constant(0.0),
                    PadMode::Constant(0.0),
                    PadMode::Constant(0.5),
                    PadMode::Edge,
                    PadMode::Reflect,
                ]);
                self.builder.pad(x, axis, self.rng.usize(..3), self.rng.usize(..3), mode)
            }
            5 => {
                let mut parts = [x, self.add_operand(&shape, 1)?];
                self.rng.shuffle(&mut parts);
                self.builder.concat(&parts, axis)
            }
            6 => {
                let indices = [self.rng.usize(1..3), self.rng.usize(1..4)];
                let indices = Tensor::from_elements(
                    &indices,
                    std::iter::repeat_with(|| self.rng.i64(-(len as i64)..len as i64)),
                );
                let indices = self.builder.constant(indices);
                self.builder.add(Op::Gather { axis }, &[x, indices])
            }
            7 => self.builder.add(
                Op::Unfold { axis, size: self.rng.usize(1..=len), step: self.rng.usize(1..3) },
                &[x],
            ),
            8 => {
                let (indices, tuple_len) = (self.generate_index_tuples(&shape[..=axis]), axis + 1);
                let tuples = indices.len() / tuple_len;
                let indices =
                    self.builder.constant(Tensor::from_elements(&[tuples, tuple_len], indices));
                let updates = self.add_operand(&[&[tuples], &shape[tuple_len..]].concat(), 1)?;
                self.builder.add(Op::Scatter { combine: None }, &[x, indices, updates])
            }
            _ if self.is_scan_body => Ok(x),
            _ => {
                // A state whose next value is a history buffer or an unrelated value.
                shape[axis] = self.rng.usize(1..6);
                let state =
                    self.builder.input("state", Type::new(DType::F32, shape.iter().copied()));
                let concatenated = self.builder.concat(&[state, x], axis)?;
                let next = match self.rng.u8(..4) {
                    0 => self.add_operand(&shape, 1)?,
                    1 => self.builder.slice(
                        concatenated,
                        axis,
                        self.rng.usize(..=len),
                        shape[axis],
                    )?,
                    _ => self.builder.slice(concatenated, axis, len, shape[axis])?,
                };
                self.states.push((self.builder.inputs().len() - 1, self.builder.outputs().len()));
                self.builder.output("next", next);
                self.live_values.push(state);
                Ok(concatenated)
            }
        }
    }

    fn add_elementwise(&mut self, x: Value) -> Result<Value> {
        let non_broadcast_odds = self.rng.u8(..4);
        let shape: Vec<_> = self
            .shape(x)
            .into_iter()
            .map(|len| if self.rng.u8(..3) < non_broadcast_odds { len } else { 1 })
            .collect();
        match self.rng.u8(..10) {
            0 | 1 => {
                let function = self.choose(&[
                    Unary::Sigmoid,
                    Unary::Tanh,
                    Unary::Silu,
                    Unary::Neg,
                    Unary::Abs,
                    Unary::Asinh,
                ]);
                self.builder.unary(function, x)
            }
            2 => {
                // The branches are equal where the comparison is close, so rounding cannot flip the
                // result.
                let other = self.add_operand(&shape, 1)?;
                let condition = self.builder.binary(Binary::Less, x, other)?;
                self.builder.select(condition, other, x)
            }
            3 => {
                let x_f64 = self.builder.cast(x, DType::F64)?;
                let x_f64 = self.add_dtype_generic_op(x_f64)?;
                let x_f64 = self.builder.binary_scalar(Binary::Mul, x_f64, 0.5)?;
                self.builder.cast(x_f64, DType::F32)
            }
            _ => {
                use Binary::*;
                let (function, other) = (
                    self.choose(&[Add, Add, Add, Sub, Mul, Max, Min, Leaky]),
                    self.add_operand(&shape, 1)?,
                );
                if self.rng.bool() {
                    self.builder.binary(function, x, other)
                } else {
                    self.builder.binary(function, other, x)
                }
            }
        }
    }

    fn add_dtype_generic_op(&mut self, x: Value) -> Result<Value> {
        let axis = self.rng.usize(..self.shape(x).len());
        match self.rng.u8(..4) {
            0 => self.builder.move_axis(x, axis, 0),
            1 => self.builder.pad(x, axis, 1, 2, PadMode::Constant(self.rng.u8(..2).into())),
            2 => self.builder.reduce(Reduction::Mean, x, &[axis]),
            _ => self.builder.add(Op::CumSum { axis }, &[x]),
        }
    }
}
