//! Graph construction, with type inference, constant folding and common subexpression elimination.

mod compose;
mod copy;
mod float_lengths;
mod peephole;
mod symbolic;

use std::hash::BuildHasher;
use std::ops::Deref;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::{DType, reference};
use crate::{
    Def, Dim, Error, Graph, Guard, Node, Op, Origin, Port, Relation, Result, Tensor, Type, Value,
};

/// A folded result may have this size, or the total size of its operands. Anything larger, such as
/// a broadcast or a dequantized weight, stays a node.
const MAX_FOLDED_BYTES: usize = 64 * 1024;
/// The transpose of a larger matrix is not folded. Packing reads either layout, and the folded copy
/// would stay in memory.
const MAX_TRANSPOSED_BYTES: usize = 256 * 1024;
/// Constants up to this size are interned by content, so that nodes that use them compare equal.
const MAX_INTERNED_BYTES: usize = 64;

/// Builds a graph node by node. It infers types, folds constants and dims, applies peephole rules
/// and eliminates common subexpressions. It dereferences to the graph built so far.
#[derive(Default)]
pub struct Builder {
    graph: Graph,
    origin: Origin,
    /// Node indices by the hash of their operands and dims.
    cse_table: FxHashMap<u64, Vec<usize>>,
    interned_constants: FxHashMap<(Type, Vec<u8>), Value>,
    guard_set: FxHashSet<(Dim, Relation)>,
}

impl Deref for Builder {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl Builder {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the origin of the nodes, guards and errors that follow.
    pub fn set_origin(&mut self, origin: Origin) {
        self.origin = origin;
    }

    /// The current origin.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    fn define_value(&mut self, ty: Type, def: Def) -> Value {
        self.graph.values.push((ty, def));
        Value(self.graph.values.len() as u32 - 1)
    }

    /// Adds an input.
    pub fn input(&mut self, name: impl Into<String>, ty: Type) -> Value {
        let value = self.define_value(ty, Def::Input(self.graph.inputs.len()));
        self.graph.inputs.push(Port { name: name.into(), value });
        value
    }

    /// Adds an output.
    pub fn output(&mut self, name: impl Into<String>, value: Value) {
        self.graph.outputs.push(Port { name: name.into(), value });
    }

    /// Adds a constant.
    pub fn constant(&mut self, tensor: Tensor) -> Value {
        if tensor.byte_len() > MAX_INTERNED_BYTES {
            return self.define_value(tensor.ty(), Def::Constant(tensor));
        }
        let key = (tensor.ty(), tensor.bytes().to_vec());
        if let Some(&value) = self.interned_constants.get(&key) {
            return value;
        }
        let value = self.define_value(tensor.ty(), Def::Constant(tensor));
        self.interned_constants.insert(key, value);
        value
    }

    /// Adds a constant of rank 0.
    pub fn scalar(&mut self, dtype: DType, value: f64) -> Value {
        self.constant(Tensor::from_f64s(dtype, &[], [value]))
    }

    /// Adds a guard that `dim` satisfies `relation`, or fails if it never can.
    pub fn assume(&mut self, dim: Dim, relation: Relation) -> Result<()> {
        self.add_guard(Guard { dim, relation, origin: self.origin.clone() })
    }

    fn add_guard(&mut self, guard: Guard) -> Result<()> {
        match guard.holds() {
            Some(false) => {
                let message = format!("input sizes do not fit: the operator requires {guard}");
                return Err(Error::invalid(message).with_origin(&guard.origin));
            }
            None if self.guard_set.insert((guard.dim.clone(), guard.relation)) => {
                self.graph.guards.push(guard);
            }
            _ => {}
        }
        Ok(())
    }

    /// Applies `op` to `inputs`, and returns its first result.
    pub fn add(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        Ok(self.add_many(op, inputs)?[0])
    }

    /// Like [`add`](Self::add), and attributes the node to `origin` instead of the current origin.
    pub(crate) fn add_with_origin(
        &mut self,
        op: Op,
        inputs: &[Value],
        origin: Origin,
    ) -> Result<Value> {
        let outer_origin = std::mem::replace(&mut self.origin, origin);
        let result = self.add(op, inputs);
        self.origin = outer_origin;
        result
    }

    /// Applies `op` to `inputs`, and returns all its results.
    pub fn add_many(&mut self, op: Op, inputs: &[Value]) -> Result<Vec<Value>> {
        self.add_node(op, inputs).map_err(|error| error.with_origin(&self.origin))
    }

    fn add_node(&mut self, mut op: Op, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut guards = Vec::new();
        let operands: Vec<_> = inputs.iter().map(|&value| self.ty(value)).collect();
        let types = op.infer_types(&operands, &mut guards)?;
        for guard in guards {
            self.assume(guard.dim, guard.relation)?;
        }
        // Folding would copy a constant to which the operator is an identity.
        if let ([ty], Some(_)) =
            (types.as_slice(), inputs.first().and_then(|&x| self.as_constant(x)))
            && let Some(result) = self.apply_peephole(&op, inputs, ty)?
        {
            return Ok(vec![result]);
        }
        if let Some(results) = self.fold_constants(&op, inputs, &types)? {
            return Ok(results);
        }
        if let [ty] = types.as_slice() {
            if let Some(result) = self.fold_symbolic(&op, inputs, ty)? {
                return Ok(vec![result]);
            }
            if let Some(result) = self.apply_peephole(&op, inputs, ty)? {
                return Ok(vec![result]);
            }
        }
        let hash = FxBuildHasher.hash_one((inputs, op.dims_mut()));
        let mut candidates =
            self.cse_table.get(&hash).into_iter().flatten().map(|&index| &self.graph.nodes[index]);
        if let Some(existing) = candidates.find(|node| node.op == op && node.inputs == inputs) {
            return Ok(existing.outputs.clone());
        }
        let index = self.graph.nodes.len();
        let define = |(output_index, ty)| self.define_value(ty, Def::Node(index, output_index));
        let outputs: Vec<_> = types.into_iter().enumerate().map(define).collect();
        self.cse_table.entry(hash).or_default().push(index);
        let origin = self.origin.clone();
        self.graph.nodes.push(Node {
            op,
            inputs: inputs.to_vec(),
            outputs: outputs.clone(),
            origin,
        });
        Ok(outputs)
    }

    fn fold_constants(
        &mut self,
        op: &Op,
        inputs: &[Value],
        types: &[Type],
    ) -> Result<Option<Vec<Value>>> {
        let count_bytes = |ty: &Type| Some(ty.element_count().size()? * ty.dtype.size());
        let Some(output_bytes) = types.iter().map(count_bytes).sum::<Option<usize>>() else {
            return Ok(None);
        };
        let Some(shapes) = types.iter().map(Type::static_shape).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let results = if output_bytes == 0 {
            types.iter().zip(&shapes).map(|(ty, shape)| Tensor::zeros(ty.dtype, shape)).collect()
        } else {
            let tensors = inputs.iter().map(|&value| self.as_constant(value));
            let Some(tensors) = tensors.collect::<Option<Vec<_>>>() else { return Ok(None) };
            let input_bytes = tensors.iter().map(|tensor| tensor.byte_len()).sum::<usize>();
            let is_large_transpose = matches!(op, Op::Transpose(perm) if perm.len() <= 3)
                && output_bytes > MAX_TRANSPOSED_BYTES;
            if is_large_transpose
                || output_bytes > input_bytes.max(MAX_FOLDED_BYTES)
                || !op.is_concrete()
            {
                return Ok(None);
            }
            reference::apply(op, &tensors)?
        };
        Ok(Some(results.into_iter().map(|tensor| self.constant(tensor)).collect()))
    }

    /// Returns the graph after dead code elimination.
    pub fn finish(self) -> Graph {
        let old = self.graph;
        let mut is_live = old.mark_ancestors(old.outputs.iter().map(|port| port.value));
        old.inputs.iter().for_each(|port| is_live[port.value.index()] = true);
        let mut nodes = old.nodes;
        nodes.retain(|node| node.outputs.iter().any(|value| is_live[value.index()]));
        nodes.iter().flat_map(|node| &node.outputs).for_each(|value| is_live[value.index()] = true);

        let mut graph = Graph { nodes, values: Vec::new(), ..old };
        let mut value_map = Vec::with_capacity(is_live.len());
        for (entry, is_live) in old.values.into_iter().zip(is_live) {
            value_map.push(Value(graph.values.len() as u32));
            graph.values.extend(is_live.then_some(entry));
        }
        for (index, node) in graph.nodes.iter_mut().enumerate() {
            node.inputs.iter_mut().chain(&mut node.outputs).for_each(|v| *v = value_map[v.index()]);
            for (output_index, value) in node.outputs.iter().enumerate() {
                graph.values[value.index()].1 = Def::Node(index, output_index);
            }
        }
        for port in graph.inputs.iter_mut().chain(&mut graph.outputs) {
            port.value = value_map[port.value.index()];
        }
        graph
    }
}
