//! Rewrites a stateful model whose KV caches grow into one graph for every length up to a capacity.
//!
//! A growing axis gets the static size that it has when the caches are full. Only its first indices
//! are valid, and the rest are padding. The past length becomes an input, and each operator along
//! such an axis is rewritten to ignore the padding. An operator without a rule fails the rewrite.

mod rules;

use pulsenn_graph::op::PadMode;
use pulsenn_graph::{Bindings, Builder, DType, Def, Dim, Graph, Node, Op, Relation};
use pulsenn_graph::{Error, Result, Type, Value, ensure};

use crate::kv_cache::{CacheWrite, IndexConstants, KvCacheLayout};

/// A graph whose KV caches have one static capacity.
pub struct StaticCacheGraph {
    /// Its last input is the past length, as one `I64`. Caches of 16-bit floats hold `F32`.
    pub graph: Graph,
    /// The layout of each cache.
    pub caches: Vec<KvCacheLayout>,
    /// The conditions that the past length must satisfy.
    pub guards: Vec<(Dim, Relation)>,
}

/// A value of the rewritten graph.
#[derive(Clone, Copy)]
struct PaddedValue {
    value: Value,
    /// Whether its padding is known to be zero.
    has_zero_padding: bool,
}

impl From<Value> for PaddedValue {
    fn from(value: Value) -> Self {
        Self { value, has_zero_padding: false }
    }
}

struct Rewriter<'a> {
    source: &'a Graph,
    builder: Builder,
    /// Binds the past length so that the call fills the caches.
    at_capacity: Bindings,
    past_len: Value,
    /// By index of a value of `source`.
    use_counts: Vec<usize>,
    index_constants: IndexConstants,
}

impl StaticCacheGraph {
    /// Rewrites `source`, whose only symbol is the past length, and which appends `new_len` frames.
    /// Each of `caches` is the index of a past input, the index of its present output, and the
    /// growing axis.
    ///
    /// # Errors
    /// If an operator needs the true size of a growing axis.
    pub fn new(
        source: &Graph,
        caches: &[(usize, usize, usize)],
        new_len: usize,
        capacity: usize,
    ) -> Result<Self> {
        let symbols =
            source.inputs().iter().flat_map(|port| source.shape(port.value)).flat_map(Dim::symbols);
        let mut at_capacity = Bindings::new();
        at_capacity.extend(symbols.map(|symbol| (symbol, (capacity - new_len).into())));
        ensure!(at_capacity.len() == 1, "the caches must share one length");
        let (mut builder, use_counts) = (Builder::new(), source.use_counts());
        let mut value_map: Vec<Option<PaddedValue>> = vec![None; source.value_count()];
        for (index, port) in source.inputs().iter().enumerate() {
            let mut ty = source.ty(port.value).bind(&at_capacity);
            if let Some(&(.., axis)) = caches.iter().find(|&&(input, ..)| input == index) {
                ensure!(
                    use_counts[port.value.index()] == 1,
                    "cache {:?} is read before it is extended",
                    port.name
                );
                ty = ty.with_axis(axis, capacity);
                if matches!(ty.dtype, DType::F16 | DType::BF16) {
                    ty.dtype = DType::F32;
                }
            }
            ty.validate()?;
            value_map[port.value.index()] = Some(builder.input(&port.name, ty).into());
        }
        let past_len = builder.input("length", Type::new(DType::I64, [1]));
        let index_constants = IndexConstants::default();
        let mut rewriter =
            Rewriter { source, builder, at_capacity, past_len, use_counts, index_constants };
        for value in source.values() {
            if let Def::Constant(tensor) = source.def(value) {
                value_map[value.index()] = Some(rewriter.builder.constant(tensor.clone()).into());
            }
        }
        let mut extended_count = 0;
        for node in source.nodes() {
            rewriter.builder.set_origin(node.origin.clone());
            let operands: Vec<_> =
                node.inputs.iter().flat_map(|value| value_map[value.index()]).collect();
            let cache = caches
                .iter()
                .find(|&&(_, output, _)| source.outputs()[output].value == node.outputs[0]);
            let outputs = match cache {
                Some(&(input, _, axis)) => {
                    extended_count += 1;
                    let value = rewriter.emit_cache_update(node, &operands, input, axis)?;
                    vec![PaddedValue { value, has_zero_padding: true }]
                }
                None => rewriter.emit_node(node, &operands)?,
            };
            for (value, output) in node.outputs.iter().zip(outputs) {
                value_map[value.index()] = Some(output);
            }
        }
        ensure!(extended_count == caches.len(), "each cache must be extended exactly once");
        for (index, port) in source.outputs().iter().enumerate() {
            let is_static = source.ty(port.value).static_shape().is_some();
            let is_cache = caches.iter().any(|&(_, output, _)| output == index);
            ensure!(is_static || is_cache, "output {:?} grows, but is not a cache", port.name);
            if let Some(output) = value_map[port.value.index()] {
                rewriter.builder.output(&port.name, output.value);
            }
        }
        let create_layout = |&(input, _, axis): &(usize, usize, usize)| {
            let outer_len =
                source.shape(source.inputs()[input].value)[..axis].iter().product::<Dim>();
            KvCacheLayout { outer_len: outer_len.size().unwrap_or(0), capacity }
        };
        let graph = rewriter.builder.finish();
        graph.verify()?;
        Ok(Self {
            graph,
            caches: caches.iter().map(create_layout).collect(),
            guards: source
                .guards()
                .iter()
                .map(|guard| (guard.dim.clone(), guard.relation))
                .collect(),
        })
    }
}

impl Rewriter<'_> {
    /// Rewrites `node`, which extends the cache in input `input_index` along `axis`, as a scatter
    /// into that input.
    fn emit_cache_update(
        &mut self,
        node: &Node,
        operands: &[PaddedValue],
        input_index: usize,
        axis: usize,
    ) -> Result<Value> {
        let source = self.source;
        let (past, cache) =
            (source.inputs()[input_index].value, self.builder.inputs()[input_index].value);
        let (dtype, total_len) =
            (self.builder.ty(cache).dtype, &source.shape(node.outputs[0])[axis]);
        let fills_cache = total_len.bind(&self.at_capacity) == self.builder.shape(cache)[axis];
        ensure!(
            fills_cache && rules::has_unit_slope(total_len),
            "the caches must share one length"
        );
        let is_zero_padded_past = |pad: &Node| {
            matches!(&pad.op, Op::Pad { before, mode, .. } if before.is(0) && *mode == PadMode::Constant(0.0))
                && pad.inputs == [past]
                && self.use_counts[pad.outputs[0].index()] == 1
        };
        match (&node.op, &node.inputs[..]) {
            (&Op::Concat { axis: concat_axis }, &[first, frames])
                if concat_axis == axis
                    && first == past
                    && source.ty(frames).static_shape().is_some() =>
            {
                let frames = self.builder.cast(operands[1].value, dtype)?;
                let start = self.emit_dim(&source.shape(past)[axis])?;
                let write = CacheWrite { cache, frames, start, time_axis: axis };
                self.index_constants.emit_cache_write(&mut self.builder, write)
            }
            // The unwritten frames of the cache take the place of the zero padding.
            (Op::Scatter { combine: None }, &[padded, indices, _])
                if source.producer(padded).is_some_and(is_zero_padded_past)
                    && source.ty(indices).static_shape().is_some() =>
            {
                let last_axis = source.ty(indices).rank() - 1;
                let index_rank = source.shape(indices)[last_axis].size().unwrap_or(0);
                ensure!(axis < index_rank, "its indices do not address the growing axis {axis}");
                let slice_component =
                    |index| self.builder.slice(operands[1].value, last_axis, index, 1);
                let mut components =
                    (0..index_rank).map(slice_component).collect::<Result<Vec<_>>>()?;
                components[axis] = self.emit_checked_indices(components[axis], total_len)?;
                let indices = self.builder.concat(&components, last_axis)?;
                let frames = self.builder.cast(operands[2].value, dtype)?;
                self.builder.add(node.op.clone(), &[cache, indices, frames])
            }
            _ => Err(Error::unsupported("it changes a cache other than by appending frames")),
        }
    }
}
