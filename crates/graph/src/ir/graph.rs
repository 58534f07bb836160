//! The SSA graph: values, and the nodes that define them in topological order.

use std::fmt;
use std::sync::Arc;

use crate::{Bindings, Dim, Op, Result, Sign, Tensor, Type, ensure};

/// An SSA value: the identifier of a tensor within one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) u32);

impl Value {
    /// A dense index below [`Graph::value_count`], for side tables.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The definition of a value.
#[derive(Clone, Debug)]
pub enum Def {
    /// The graph input with this index.
    Input(usize),
    /// A weight or a folded result.
    Constant(Tensor),
    /// A node's index, and the index of its output.
    Node(usize, usize),
}

/// The node in the model file from which a graph node, guard or error derives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The node's name, or its first output's where it has none.
    pub name: Arc<str>,
    /// The operator type in the file.
    pub op: Arc<str>,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {:?} ({})", self.name, self.op.escape_debug())
    }
}

/// One application of an operator.
#[derive(Clone, Debug)]
pub struct Node {
    /// The operator.
    pub op: Op,
    /// Its operands.
    pub inputs: Vec<Value>,
    /// Its results.
    pub outputs: Vec<Value>,
    /// The source node, for errors and profiles.
    pub origin: Origin,
}

/// A named input or output.
#[derive(Clone, Debug)]
pub struct Port {
    /// The name that callers use.
    pub name: String,
    /// The value.
    pub value: Value,
}

/// How a [`Guard`]'s dim compares with zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    /// It is zero.
    Zero,
    /// It is zero or more.
    NonNegative,
}

/// A condition on symbolic dims under which a graph was built.
#[derive(Clone, Debug)]
pub struct Guard {
    /// The quantity that is constrained.
    pub dim: Dim,
    /// The constraint.
    pub relation: Relation,
    /// The node that made the assumption.
    pub origin: Origin,
}

impl Guard {
    /// Whether the condition holds, or `None` if that depends on the symbols.
    pub fn holds(&self) -> Option<bool> {
        match (self.relation, self.dim.sign()) {
            (_, Sign::Negative) => Some(false),
            (Relation::Zero, _) => self.dim.known().map(|value| value == 0),
            (Relation::NonNegative, sign) => (sign == Sign::NonNegative).then_some(true),
        }
    }

    /// Substitutes `bindings` for symbols.
    pub fn bind(&self, bindings: &Bindings) -> Guard {
        Guard { dim: self.dim.bind(bindings), ..self.clone() }
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} 0", self.dim, if self.relation == Relation::Zero { "=" } else { ">=" })
    }
}

/// An SSA graph whose nodes are in topological order.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) values: Vec<(Type, Def)>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) inputs: Vec<Port>,
    pub(crate) outputs: Vec<Port>,
    pub(crate) guards: Vec<Guard>,
}

impl Graph {
    /// The nodes, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The inputs, including unused ones.
    pub fn inputs(&self) -> &[Port] {
        &self.inputs
    }

    /// The outputs. Two may share a value, and a value may be an input or a constant.
    pub fn outputs(&self) -> &[Port] {
        &self.outputs
    }

    /// The conditions under which the graph is equivalent to its source model.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    /// The number of values.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// Every value, in the order of definition.
    pub fn values(&self) -> impl Iterator<Item = Value> + use<> {
        self.values_from(0)
    }

    /// The values whose index is at least `index`.
    pub fn values_from(&self, index: usize) -> impl Iterator<Item = Value> + use<> {
        (index as u32..self.values.len() as u32).map(Value)
    }

    /// A value's type.
    pub fn ty(&self, value: Value) -> &Type {
        &self.values[value.index()].0
    }

    /// A value's shape.
    pub fn shape(&self, value: Value) -> &[Dim] {
        &self.ty(value).shape
    }

    /// The definition of a value.
    pub fn def(&self, value: Value) -> &Def {
        &self.values[value.index()].1
    }

    /// A value's contents, if it is a constant.
    pub fn as_constant(&self, value: Value) -> Option<&Tensor> {
        match self.def(value) {
            Def::Constant(tensor) => Some(tensor),
            _ => None,
        }
    }

    /// The element of `value`, if it is a constant with exactly one.
    pub fn as_scalar(&self, value: Value) -> Option<f64> {
        self.as_constant(value).filter(|tensor| tensor.len() == 1).map(|tensor| tensor.to_f64s()[0])
    }

    /// The node that defines a value.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        match self.def(value) {
            Def::Node(node, _) => Some(&self.nodes[*node]),
            _ => None,
        }
    }

    /// For each value, its number of uses as an operand or a graph output.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.values.len()];
        let operands = self.nodes.iter().flat_map(|node| &node.inputs);
        for value in operands.chain(self.outputs.iter().map(|port| &port.value)) {
            counts[value.index()] += 1;
        }
        counts
    }

    /// For each value, whether it is one of `roots` or an ancestor of one.
    pub fn mark_ancestors(&self, roots: impl IntoIterator<Item = Value>) -> Vec<bool> {
        let mut is_ancestor = vec![false; self.values.len()];
        roots.into_iter().for_each(|root| is_ancestor[root.index()] = true);
        for node in self.nodes.iter().rev() {
            if node.outputs.iter().any(|value| is_ancestor[value.index()]) {
                node.inputs.iter().for_each(|value| is_ancestor[value.index()] = true);
            }
        }
        is_ancestor
    }

    /// Fails if a weight could not be read from its file. Call it after computing with the weights.
    pub fn check_weights(&self) -> Result<()> {
        self.values()
            .filter_map(|value| self.as_constant(value))
            .try_for_each(Tensor::check_file)?;
        self.nodes
            .iter()
            .flat_map(|node| node.op.bodies())
            .try_for_each(|body| body.check_weights())
    }

    /// Checks that the nodes are in topological order and that every type equals the inferred one.
    pub fn verify(&self) -> Result<()> {
        for (index, node) in self.nodes.iter().enumerate() {
            let verify_node = || {
                for &value in &node.inputs {
                    let is_forward_reference = matches!(self.def(value), Def::Node(producer_index, _) if *producer_index >= index);
                    ensure!(!is_forward_reference, "an operand is defined after its use");
                }
                node.op.bodies().try_for_each(|body| body.verify())?;
                let operands: Vec<_> = node.inputs.iter().map(|&value| self.ty(value)).collect();
                let inferred = node.op.infer_types(&operands, &mut Vec::new())?;
                let stored = node.outputs.iter().map(|&value| self.ty(value));
                ensure!(stored.eq(&inferred), "result types differ from the inferred {inferred:?}");
                Ok(())
            };
            verify_node().map_err(|error: crate::Error| error.with_origin(&node.origin))?;
        }
        Ok(())
    }
}

/// One line for each input, node and output.
impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |value: &Value| match self.as_constant(*value) {
            Some(tensor) => format!("{tensor:?}"),
            None => format!("%{}", value.0),
        };
        for port in &self.inputs {
            writeln!(f, "{}: {} = input {:?}", name(&port.value), self.ty(port.value), port.name)?;
        }
        for node in &self.nodes {
            let results = node.outputs.iter().map(|v| format!("{}: {}", name(v), self.ty(*v)));
            let results: Vec<_> = results.collect();
            let operands: Vec<_> = node.inputs.iter().map(name).collect();
            writeln!(f, "{} = {:?} {}", results.join(", "), node.op, operands.join(", "))?;
        }
        for guard in &self.guards {
            writeln!(f, "guard {guard}")?;
        }
        self.outputs
            .iter()
            .try_for_each(|port| writeln!(f, "output {:?} = {}", port.name, name(&port.value)))
    }
}
