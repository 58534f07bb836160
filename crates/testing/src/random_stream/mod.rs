//! Random graphs that must stream, and checks that their streams equal the reference's whole run.
//!
//! Between layers, a signal is `F32[batch, channels, time]`.

mod attention;
mod batch;
mod layers;
mod verify;

use std::ops::RangeInclusive;

pub use batch::verify_random_batches;
use fastrand::Rng;
use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{
    Builder, DType, Dim, Graph, Op, Origin, Relation, Result, Tensor, Type, Value, passes,
};
use pulsenn_stream::Plan;
pub use verify::{
    compare_tensors, read_env_number, run_stream, run_whole, slice_frames, verify_random_streams,
};

/// The time axis of every streamed input.
pub const TIME_AXIS: usize = 2;

pub type TestResult<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// What an input of a random graph holds.
#[derive(Clone, Copy, PartialEq)]
enum InputKind {
    /// Floats in `-1..1`, with `rate` frames for each frame of the length `T`.
    Signal { rate: usize },
    /// Integers in `-100..100`, saturated to the input's dtype.
    Integer,
    /// A padding mask of zeros and ones. No chunk starts with a zero or has two in a row.
    Mask,
    /// An input without a time axis that no node reads, as a constant input is after import.
    Constant,
}

impl InputKind {
    fn rate(self) -> usize {
        if let Self::Signal { rate } = self { rate } else { 1 }
    }
}

/// A random graph, and how to generate its inputs.
pub struct StreamCase {
    pub graph: Graph,
    input_kinds: Vec<InputKind>,
    /// Whether an attention may see all past frames, so that a capacity limits the length.
    has_kv_cache: bool,
}

impl StreamCase {
    /// Generates a graph of one to five layers, whose inputs are in random order.
    pub fn generate(rng: Rng) -> Result<Self> {
        let mut generator = Generator {
            builder: Builder::new(),
            rng,
            batch_size: 1,
            signals: Vec::new(),
            input_kinds: Vec::new(),
            has_kv_cache: false,
        };
        generator.add_layers()?;
        let Generator { builder, mut rng, input_kinds, has_kv_cache, .. } = generator;
        let graph = builder.finish();

        let mut order: Vec<_> = (0..input_kinds.len()).collect();
        rng.shuffle(&mut order);
        let (mut builder, mut inputs) = (Builder::new(), vec![None; order.len()]);
        for &index in &order {
            let port = &graph.inputs()[index];
            inputs[index] = Some(builder.input(&port.name, graph.ty(port.value).clone()));
        }
        let outputs = builder.inline(&graph, &inputs.into_iter().flatten().collect::<Vec<_>>())?;
        for (port, value) in graph.outputs().iter().zip(outputs) {
            builder.output(&port.name, value);
        }
        let input_kinds = order.iter().map(|&index| input_kinds[index]).collect();
        Ok(Self { graph: passes::simplify(&builder.finish())?, input_kinds, has_kv_cache })
    }

    pub fn create_plan<P>(&self) -> pulsenn_stream::Result<Plan<P>> {
        let time_axis = |&kind: &InputKind| (kind != InputKind::Constant).then_some(TIME_AXIS);
        Plan::new(&self.graph, &self.input_kinds.iter().map(time_axis).collect::<Vec<_>>())
    }

    /// The frames of the first streamed input for each frame of the length `T`.
    pub fn first_input_rate(&self) -> usize {
        self.input_kinds.iter().find(|&&kind| kind != InputKind::Constant).unwrap().rate()
    }

    /// Generates every streamed input for the length `T = frame_count`.
    pub fn generate_inputs(&self, frame_count: usize, rng: &mut Rng) -> Vec<Tensor> {
        let mut inputs = Vec::new();
        for (port, &kind) in self.graph.inputs().iter().zip(&self.input_kinds) {
            if kind == InputKind::Constant {
                continue;
            }
            let ty = self.graph.ty(port.value).with_axis(TIME_AXIS, frame_count * kind.rate());
            let (shape, mut previous) = (ty.static_shape().unwrap(), 0.0);
            let elements = (0..shape.iter().product()).map(|index: usize| {
                previous = match kind {
                    InputKind::Integer => rng.i8(-100..100).into(),
                    InputKind::Mask => f64::from(
                        index.is_multiple_of(frame_count) || previous == 0.0 || rng.bool(),
                    ),
                    _ => f64::from(rng.f32() * 2.0 - 1.0),
                };
                previous
            });
            inputs.push(Tensor::from_f64s(ty.dtype, &shape, elements));
        }
        inputs
    }
}

struct Generator {
    builder: Builder,
    rng: Rng,
    batch_size: usize,
    /// The output of every layer so far.
    signals: Vec<Value>,
    input_kinds: Vec<InputKind>,
    has_kv_cache: bool,
}

impl Generator {
    fn add_layers(&mut self) -> Result<()> {
        self.batch_size = self.draw_size(1..=2);
        let channel_count = self.draw_size(1..=3);
        let mut x = self.add_input(InputKind::Signal { rate: 1 }, DType::F32, channel_count, "T");
        if self.draw_chance(4) {
            self.input_kinds.push(InputKind::Constant);
            self.builder.input("constant", Type::new(DType::F32, [2usize]));
        }
        for index in 0..self.draw_size(1..=5) {
            self.signals.push(x);
            let (name, add_layer) = self.choose(layers::LAYERS);
            self.builder
                .set_origin(Origin { name: format!("{name} {index}").into(), op: name.into() });
            x = add_layer(self, x)?;
        }
        self.signals.push(x);
        if !self.draw_chance(10) {
            self.builder.output("y", x);
        }
        while self.builder.outputs().is_empty() || self.draw_chance(4) {
            let signal = self.choose(&self.signals.clone());
            let extra = self.add_extra_output(signal)?;
            self.builder.output("extra", extra);
        }
        Ok(())
    }

    fn draw_size(&mut self, range: RangeInclusive<usize>) -> usize {
        self.rng.usize(range)
    }

    /// Returns true with the probability `1 / denominator`.
    fn draw_chance(&mut self, denominator: usize) -> bool {
        self.rng.usize(..denominator) == 0
    }

    fn choose<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())].clone()
    }

    fn add_input(
        &mut self,
        kind: InputKind,
        dtype: DType,
        channel_count: usize,
        length: &str,
    ) -> Value {
        let shape = [self.batch_size.into(), channel_count.into(), Dim::symbol(length)];
        self.input_kinds.push(kind);
        self.builder.input(format!("input {}", self.input_kinds.len()), Type::new(dtype, shape))
    }

    /// Whether `x` has the length `T`, so that it can be combined with a new input.
    fn has_input_length(&self, x: Value) -> bool {
        self.frame_count(x) == Dim::symbol("T")
    }

    fn add_weights(&mut self, shape: &[usize]) -> Value {
        let elements = std::iter::repeat_with(|| self.rng.f32() * 1.2 - 0.6);
        let tensor = Tensor::from_elements(shape, elements);
        self.builder.constant(tensor)
    }

    fn channel_count(&self, x: Value) -> usize {
        self.builder.shape(x)[1].size().unwrap()
    }

    fn frame_count(&self, x: Value) -> Dim {
        self.builder.shape(x)[TIME_AXIS].clone()
    }

    /// Adds a scalar that holds the frame count of `x` plus `offset`.
    fn add_length_scalar(&mut self, x: Value, offset: i64) -> Result<Value> {
        self.builder.symbolic_tensor(&[], vec![self.frame_count(x) + offset])
    }

    fn add_range(&mut self, len: Dim) -> Result<Value> {
        self.builder.add(Op::Range { len }, &[])
    }

    /// Adds a linear layer from the channels of `x` to `channel_count` channels.
    fn add_projection(&mut self, x: Value, channel_count: usize) -> Result<Value> {
        let weights = self.add_weights(&[channel_count, self.channel_count(x)]);
        self.builder.matmul(weights, x)
    }

    /// Returns `x` itself, or a value without a time axis that is computed from it.
    fn add_extra_output(&mut self, x: Value) -> Result<Value> {
        let (len, count) = (self.frame_count(x), self.draw_size(1..=3));
        match self.draw_size(0..=7) {
            0 => {
                let reduction = self.choose(&[Reduction::Sum, Reduction::Max, Reduction::Min]);
                let axes = self.choose(&[&[2][..], &[1, 2], &[0, 2]]);
                self.builder.reduce(reduction, x, axes)
            }
            1 => {
                let flattened =
                    self.builder.reshape_axes(x, 1..3, [len * self.channel_count(x)])?;
                self.builder.reduce(Reduction::Mean, flattened, &[1])
            }
            2 => self.builder.slice(x, TIME_AXIS, len - count, count),
            3 => self.builder.slice(x, TIME_AXIS, count - 1, count),
            4 => {
                let indices = self.choose(&[[-1i64, -3], [2, 0]]);
                self.builder.assume(len - 3, Relation::NonNegative)?;
                let indices = self.builder.constant(Tensor::vector(&indices));
                self.builder.add(Op::Gather { axis: TIME_AXIS }, &[x, indices])
            }
            5 => {
                let transposed = self.builder.transpose(x, &[0, 2, 1])?;
                let (gram, divisor) =
                    (self.builder.matmul(x, transposed)?, self.add_length_scalar(x, 1)?);
                let divisor = self.builder.cast(divisor, DType::F32)?;
                self.builder.binary(Binary::Div, gram, divisor)
            }
            _ => Ok(x),
        }
    }
}
