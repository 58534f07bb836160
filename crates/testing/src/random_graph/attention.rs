//! Random decompositions of attention, as exporters write them.

use fastrand::Rng;
use pulsenn_graph::op::{Binary, PadMode, Unary};
use pulsenn_graph::{Builder, DType, Graph, Op, Result, Type, Value};

use super::random_tensor;

struct AttentionGenerator {
    builder: Builder,
    rng: Rng,
    x: Value,
}

/// The length of the graph's input, from which every operand is sliced.
const INPUT_LEN: usize = 1 << 16;

impl AttentionGenerator {
    fn choose<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    /// A constant or a view of the input, in one of the layouts that preceding layers produce.
    fn add_operand(&mut self, shape: [usize; 4]) -> Result<Value> {
        match self.rng.usize(..12) {
            0 => Ok(self.builder.constant(random_tensor(&mut self.rng, &shape))),
            _ => self.add_input_view(shape),
        }
    }

    fn add_input_view(&mut self, shape: [usize; 4]) -> Result<Value> {
        let perm = self.choose(&[[0, 1, 2, 3], [0, 2, 1, 3], [0, 2, 1, 3], [0, 1, 3, 2]]);
        let count = shape.iter().product::<usize>();
        let elements =
            self.builder.slice(self.x, 0, self.rng.usize(..=INPUT_LEN - count), count)?;
        let elements = self.builder.reshape(elements, perm.map(|axis| shape[axis]))?;
        self.builder.transpose(elements, &perm)
    }

    /// Keys or values, of which `past_len` come from a KV cache, repeated for the heads of each
    /// group.
    fn add_keys_or_values(
        &mut self,
        [batch, groups, keys, qk_head_dim]: [usize; 4],
        past_len: usize,
        heads: usize,
    ) -> Result<Value> {
        let mut x = self.add_operand([batch, groups, keys - past_len, qk_head_dim])?;
        if past_len > 0 && self.rng.usize(..4) == 0 {
            x = self.builder.pad(x, 2, past_len, 0, PadMode::Constant(0.0))?;
        } else if past_len > 0 {
            let cache = self.add_operand([batch, groups, past_len, qk_head_dim])?;
            x = self.builder.concat(&[cache, x], 2)?;
        }
        if self.rng.usize(..10) == 0 {
            x = self.builder.reverse(x, 2)?;
        }
        let x = self.builder.unsqueeze(x, 2)?;
        let x =
            self.builder.expand(x, &[batch, groups, heads, keys, qk_head_dim].map(Into::into))?;
        self.builder.reshape_axes(x, 1..3, [groups * heads])
    }

    /// A condition that broadcasts to the scores, and that may leave a query without keys.
    fn add_mask(&mut self, shape: [usize; 4]) -> Result<Value> {
        let key = self.builder.add(Op::Range { len: shape[3].into() }, &[])?;
        match self.rng.usize(..5) {
            0 | 1 => {
                let query = self.builder.add(Op::Range { len: shape[2].into() }, &[])?;
                let query = self.builder.unsqueeze(query, 1)?;
                let distance = self.builder.binary(Binary::Sub, key, query)?;
                let last = self.choose(&[0.0, -1.0, shape[3] as f64 - shape[2] as f64]);
                let causal = self.builder.binary_scalar(Binary::LessOrEqual, distance, last)?;
                let window = self.choose(&[1.0, 5.0, 70.0, 999.0]);
                let is_outside_window =
                    self.builder.binary_scalar(Binary::LessOrEqual, distance, last - window)?;
                let is_inside_window = self.builder.unary(Unary::Not, is_outside_window)?;
                self.builder.binary(Binary::And, causal, is_inside_window)
            }
            2 => {
                let rows = self.choose(&[1, shape[2]]);
                let length = self.add_operand([shape[0], 1, rows, 1])?;
                let length = self.builder.unary(Unary::Abs, length)?;
                let length = self.builder.binary_scalar(Binary::Mul, length, shape[3] as f64)?;
                let key = self.builder.cast(key, DType::F32)?;
                let operands = self.choose(&[[key, length], [length, key]]);
                self.builder.binary(Binary::Less, operands[0], operands[1])
            }
            3 => {
                let (first, second) = (self.add_mask(shape)?, self.add_mask(shape)?);
                self.builder.binary(Binary::And, first, second)
            }
            _ => {
                let values = self.add_broadcast_operand(shape)?;
                self.builder.binary_scalar(Binary::Less, values, 0.2)
            }
        }
    }

    fn add_broadcast_operand(&mut self, shape: [usize; 4]) -> Result<Value> {
        let shape = shape.map(|len| self.choose(&[1, len, len]));
        self.add_operand(shape)
    }

    fn add_attention(&mut self) -> Result<Value> {
        let [batch, groups, heads] = [2, 2, 3].map(|max_len| self.rng.usize(1..=max_len));
        let max_len = if batch * groups * heads > 2 { 30 } else { 150 };
        let [queries, keys] = [self.choose(&[1, 4, max_len]), self.choose(&[max_len, 150])]
            .map(|max_len| self.rng.usize(1..=max_len));
        let [qk_head_dim, v_head_dim] =
            [0; 2].map(|_| self.choose(&[1, 4, 9, 16, 20, 33, 64]).min(4000 / keys));
        let (shape, past_len) = ([batch, groups * heads, queries, keys], self.rng.usize(..keys));
        let past_len = self.choose(&[0, past_len]);
        let q = self.add_input_view([batch, shape[1], queries, qk_head_dim])?;
        let q = self.builder.binary_scalar(Binary::Mul, q, 1.0 + self.rng.usize(..2) as f64)?;
        let k = self.add_keys_or_values([batch, groups, keys, qk_head_dim], past_len, heads)?;
        let v = self.add_keys_or_values([batch, groups, keys, v_head_dim], past_len, heads)?;
        let k = self.builder.transpose(k, &[0, 1, 3, 2])?;
        let is_flat = self.rng.bool();
        let flatten_heads = |b: &mut Builder, x| {
            if is_flat { b.reshape_axes(x, 0..2, [batch * shape[1]]) } else { Ok(x) }
        };
        let (q, k, v) = (
            flatten_heads(&mut self.builder, q)?,
            flatten_heads(&mut self.builder, k)?,
            flatten_heads(&mut self.builder, v)?,
        );
        let scores = self.builder.matmul(q, k)?;
        let scores = self.builder.reshape(scores, shape)?;
        let mut scores =
            self.builder.binary_scalar(Binary::Div, scores, 1.0 + self.rng.usize(..3) as f64)?;
        if self.rng.usize(..6) == 0 {
            scores = self.builder.unary(Unary::Tanh, scores)?;
            scores = self.builder.binary_scalar(Binary::Mul, scores, 3.0)?;
        }
        let fill = self.choose(&[f64::NEG_INFINITY, f64::NEG_INFINITY, f32::MIN.into(), -1e4]);
        let [zero, fill_value] = [0.0, fill].map(|value| self.builder.scalar(DType::F32, value));
        if fill != -1e4 && self.rng.usize(..4) == 0 {
            let bias = self.add_broadcast_operand(shape)?;
            scores = self.builder.binary(Binary::Add, bias, scores)?;
        }
        let mask = self.add_mask(shape)?;
        match self.rng.usize(..4) {
            0 => {}
            1 if fill != -1e4 => {
                let bias = self.builder.select(mask, zero, fill_value)?;
                scores = self.builder.binary(Binary::Add, scores, bias)?;
            }
            _ => scores = self.builder.select(mask, scores, fill_value)?,
        }
        let scores = flatten_heads(&mut self.builder, scores)?;
        let axis = self.builder.ty(scores).rank() - 1;
        let mut weights = self.builder.add(Op::Softmax { axis, log: false }, &[scores])?;
        if fill.is_infinite() {
            let is_masked = match self.rng.bool() {
                true => self.builder.unary(Unary::IsNan, weights)?,
                false => self.builder.binary_scalar(Binary::Equal, scores, fill)?,
            };
            weights = self.builder.select(is_masked, zero, weights)?;
        }
        self.builder.matmul(weights, v)
    }
}

/// A graph with one input and one decomposed attention.
pub fn generate_attention_graph(seed: u64) -> Graph {
    let mut b = Builder::new();
    let x = b.input("x", Type::new(DType::F32, [INPUT_LEN]));
    let mut generator = AttentionGenerator { builder: b, rng: Rng::with_seed(seed), x };
    let result = generator.add_attention().unwrap();
    generator.builder.output("y", result);
    generator.builder.finish()
}
