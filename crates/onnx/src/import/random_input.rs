//! Random operators as graph inputs.
//!
//! The graph has no random primitive. A random tensor is an extra input of a stage, or a constant
//! in a single-graph import. In a control-flow body it is a body input that is hoisted into the
//! enclosing graph, and gains a leading iteration axis for each scan that it is hoisted out of.

use std::hash::BuildHasher;
use std::sync::Arc;

use fastrand::Rng;
use pulsenn_graph::{
    Bindings, Builder, Dim, Error, ErrorKind, Origin, Result, Tensor, Type, Value,
};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::graph_context::MAX_EVALUATED_ELEMENTS;
use super::{GraphContext, Importer, NodeContext};

/// The output of a random operator, which is generated before the graph that reads it runs.
#[derive(Clone)]
pub struct RandomInput {
    /// Has one leading axis for each `None` in `iterations`.
    ty: Type,
    origin: Origin,
    /// The node's `seed` attribute.
    seed: Option<u64>,
    /// Replaces a missing `seed` where a result must be reproducible. Unique to the node and to
    /// the loaded model.
    fallback_seed: u64,
    /// The iteration index in each enclosing loop, outermost first, or `None` for all iterations
    /// of a scan. Each iteration has its own seed, so unrolling a loop does not change the numbers.
    iterations: Vec<Option<usize>>,
    sample: Arc<dyn Fn(&mut Rng) -> f64 + Send + Sync>,
}

/// The random inputs of the graph or body that is being built.
#[derive(Default)]
pub(super) struct RandomState {
    /// Chosen at random when the model is loaded.
    pub model_seed: u64,
    /// The current iteration index of each loop that is being unrolled, outermost first.
    unrolled_iterations: Vec<usize>,
    /// Graph inputs that have not yet been hoisted or assigned to a stage.
    pending_inputs: Vec<(Value, RandomInput)>,
    /// The number of elements of each node over all iterations so far, by `fallback_seed`.
    element_counts: FxHashMap<u64, usize>,
}

impl RandomInput {
    /// A tensor of type `ty` for `node`, whose elements come from successive calls of `sample`.
    pub(crate) fn new(
        node: &NodeContext<'_>,
        ty: Type,
        sample: impl Fn(&mut Rng) -> f64 + Send + Sync + 'static,
    ) -> Result<Self> {
        Ok(Self {
            ty,
            origin: node.definition.origin.clone(),
            seed: node.float_attr("seed")?.map(f64::to_bits),
            // Output slots are unique, also among the calls of one function.
            fallback_seed: FxBuildHasher.hash_one(&node.definition.outputs),
            iterations: Vec::new(),
            sample: Arc::new(sample),
        })
    }

    /// The tensors of all `iteration_count` iterations of a scan, stacked along a leading axis.
    pub(crate) fn with_iteration_axis(mut self, iteration_count: &Dim) -> Self {
        self.ty.shape.insert(0, iteration_count.clone());
        self.iterations.insert(0, None);
        self
    }

    /// Generates the tensor for the sizes in `bindings`.
    ///
    /// Each `call_index` gives new numbers, which are reproducible if the node has a seed. `None`
    /// gives the numbers that a single-graph import of the same loaded model holds as constants.
    pub fn generate(&self, bindings: &Bindings, call_index: Option<usize>) -> Result<Tensor> {
        let ty = self.ty.bind(bindings);
        let Some(shape) = ty.static_shape() else {
            let message = format!("a random tensor needs a static shape, got {ty}");
            return Err(Error::new(ErrorKind::NeedsSizes, message).with_origin(&self.origin));
        };
        ty.validate()
            .and_then(|()| ensure_within_limit(ty.element_count().size().unwrap_or(0)))
            .map_err(|error| error.with_origin(&self.origin))?;
        let node_seed = match (self.seed, call_index) {
            (Some(seed), _) => seed,
            (None, Some(_)) => fastrand::u64(..),
            (None, None) => self.fallback_seed,
        };
        let scan_count = self.iterations.iter().filter(|index| index.is_none()).count();
        let (scan_lens, block_shape) = shape.split_at(scan_count);
        let elements = (0..).flat_map(|block_index| {
            let key = (call_index.unwrap_or(0), self.hash_iterations(scan_lens, block_index));
            let mut rng = Rng::with_seed(node_seed ^ FxBuildHasher.hash_one(key));
            std::iter::repeat_with(move || (self.sample)(&mut rng))
                .take(block_shape.iter().product())
        });
        Ok(Tensor::from_f64s(ty.dtype, &shape, elements.take(shape.iter().product())))
    }

    /// Hashes the iteration indices of the block at row-major `block_index` within `scan_lens`.
    fn hash_iterations(&self, scan_lens: &[usize], mut block_index: usize) -> u64 {
        let mut scan_lens = scan_lens.iter().rev();
        self.iterations.iter().rev().fold(0, |hash, iteration| {
            let index = iteration.unwrap_or_else(|| {
                let len = scan_lens.next().copied().unwrap_or(1);
                let index = block_index % len;
                block_index /= len;
                index
            });
            FxBuildHasher.hash_one((hash, index + 1))
        })
    }
}

fn ensure_within_limit(element_count: usize) -> Result<()> {
    if element_count > MAX_EVALUATED_ELEMENTS {
        return Err(Error::unsupported(format!(
            "{element_count} random numbers exceed the limit of {MAX_EVALUATED_ELEMENTS} for one \
             node over all loop iterations"
        )));
    }
    Ok(())
}

impl GraphContext {
    /// Adds `input` to `builder`: as a constant in the main graph of a single-graph import, and as
    /// a graph input otherwise.
    pub fn add_random_input(&self, builder: &mut Builder, mut input: RandomInput) -> Result<Value> {
        input.ty.validate()?;
        let mut state = self.random_state.borrow_mut();
        input.iterations.splice(..0, state.unrolled_iterations.iter().copied().map(Some));
        if !self.is_body {
            input.fallback_seed ^= state.model_seed;
            let count = state.element_counts.entry(input.fallback_seed).or_default();
            let total = count.saturating_add(input.ty.element_count().size().unwrap_or(0));
            ensure_within_limit(total)?;
            *count = total;
            if self.query_state().is_none() {
                return Ok(builder.constant(input.generate(&Bindings::new(), None)?));
            }
        }
        let value = builder.input("", input.ty.clone());
        state.pending_inputs.push((value, input));
        Ok(value)
    }

    /// Returns the random inputs that were added since the last call, in order.
    pub fn take_random_inputs(&self) -> Vec<(Value, RandomInput)> {
        std::mem::take(&mut self.random_state.borrow_mut().pending_inputs)
    }
}

impl Importer<'_> {
    /// Calls `import` for iteration `index` of an unrolled loop, which gets its own random numbers.
    pub fn with_iteration<T>(&mut self, index: usize, import: impl FnOnce(&mut Self) -> T) -> T {
        self.context.random_state.borrow_mut().unrolled_iterations.push(index);
        let result = import(self);
        self.context.random_state.borrow_mut().unrolled_iterations.pop();
        result
    }
}
