//! Resolves names to slots, inlines model-local functions, and sorts the nodes topologically.

use std::sync::Arc;

use pulsenn_graph::{CompactSort, Error, Origin, Result, Tensor, ensure};
use rustc_hash::FxHashMap;

use super::op_support::{self, Functions};
use super::{Attribute, Bits, Node, Slot, Subgraph, WeightLoader, decode_string};
use crate::ops;
use crate::proto::{self, attribute_type};

/// The maximum nesting depth of subgraphs and function calls, which also stops recursion.
const MAX_NESTING: usize = 24;
/// The most nodes that a model may have once its functions are expanded.
const MAX_NODES: usize = 1 << 21;

/// The main graph, and the number of slots.
pub(super) fn resolve_model<'a>(
    model: &'a proto::Model,
    graph: &'a proto::Graph,
    functions: &'a Functions<'a>,
    weights: &'a mut WeightLoader<'_>,
) -> Result<(Subgraph, usize)> {
    let mut resolver = Resolver {
        functions,
        weights,
        opsets: &model.opset_import,
        slot_count: 0,
        node_count: 0,
        tensors: FxHashMap::default(),
        op_names: FxHashMap::default(),
    };
    let graph = resolver.resolve_graph(graph, &Scope::default())?;
    Ok((graph, resolver.slot_count))
}

struct Resolver<'a, 'path> {
    functions: &'a Functions<'a>,
    weights: &'a mut WeightLoader<'path>,
    opsets: &'a [proto::Opset],
    slot_count: usize,
    node_count: usize,
    /// By address, so that all calls of a function share its weights.
    tensors: FxHashMap<*const proto::Tensor, (Tensor, Bits)>,
    op_names: FxHashMap<&'a str, Arc<str>>,
}

#[derive(Default)]
struct Scope<'a, 'outer> {
    names: FxHashMap<&'a str, Slot>,
    outer: Option<&'outer Scope<'a, 'outer>>,
    depth: usize,
    /// Inside a function: the call's attributes, and the function's opset imports.
    arguments: &'outer [(&'a str, &'a proto::Attribute)],
    opsets: &'a [proto::Opset],
}

impl<'a> Scope<'a, '_> {
    fn find_slot(&self, name: &str) -> Result<Slot> {
        match (self.names.get(name), self.outer) {
            (Some(&slot), _) => Ok(slot),
            (None, Some(outer)) => outer.find_slot(name),
            (None, None) => Err(Error::invalid(format!("nothing defines the value {name:?}"))),
        }
    }

    /// The attributes of `node`, with each `ref_attr_name` replaced by the call's attribute.
    fn resolve_attribute_refs(
        &self,
        node: &'a proto::Node,
    ) -> Vec<(&'a str, &'a proto::Attribute)> {
        let follow = |attribute: &'a proto::Attribute| match attribute.ref_attr_name.as_str() {
            "" => Some(attribute),
            name => self.arguments.iter().find(|entry| entry.0 == name).map(|entry| entry.1),
        };
        node.attribute.iter().filter_map(|a| Some((a.name.as_str(), follow(a)?))).collect()
    }
}

impl<'a> Resolver<'a, '_> {
    fn resolve_graph(
        &mut self,
        graph: &'a proto::Graph,
        outer: &Scope<'a, '_>,
    ) -> Result<Subgraph> {
        if !graph.sparse_initializer.is_empty() {
            return Err(Error::unsupported("sparse initializers are not implemented"));
        }
        let scope = Scope {
            names: FxHashMap::default(),
            outer: Some(outer),
            depth: outer.depth + 1,
            ..*outer
        };
        let [inputs, outputs] = [&graph.input, &graph.output]
            .map(|ports| ports.iter().map(|port| &port.name).collect::<Vec<_>>());
        let body = self.resolve_body(scope, &inputs, &graph.initializer, &graph.node, &outputs)?;
        let declared_outputs = graph.output.iter().map(|port| super::parse_port(port, None).ok());
        Ok(Subgraph { declared_outputs: declared_outputs.collect(), ..body })
    }

    fn resolve_body(
        &mut self,
        mut scope: Scope<'a, '_>,
        inputs: &[&'a String],
        initializers: &'a [proto::Tensor],
        nodes: &'a [proto::Node],
        outputs: &[&String],
    ) -> Result<Subgraph> {
        self.node_count += nodes.len();
        if scope.depth > MAX_NESTING || self.node_count > MAX_NODES {
            return Err(Error::unsupported(format!(
                "the model is past the limit of {MAX_NESTING} nested graphs and {MAX_NODES} nodes"
            )));
        }
        let first_slot = self.slot_count;
        let mut weights = Vec::new();
        for source in initializers {
            let slot = self.define_name(&mut scope, &source.name)?;
            let (tensor, bits) = self.load_tensor(source)?;
            weights.push((slot, tensor, bits));
        }
        let inputs: Vec<_> =
            inputs.iter().filter(|name| !scope.names.contains_key(name.as_str())).collect();
        let inputs = inputs.into_iter().map(|name| self.define_name(&mut scope, name));
        let inputs = inputs.collect::<Result<_>>()?;
        for name in nodes.iter().flat_map(|node| &node.output).filter(|name| !name.is_empty()) {
            self.define_name(&mut scope, name)?;
        }
        let local_slots = first_slot..self.slot_count;
        let nodes =
            nodes.iter().map(|node| self.resolve_node(node, &scope)).collect::<Result<Vec<_>>>()?;
        let outputs =
            outputs.iter().map(|name| scope.find_slot(name)).collect::<Result<Vec<_>>>()?;
        let read = nodes.iter().flat_map(Node::reads).chain(outputs.iter().copied());
        let mut captures: Vec<_> = read.filter(|&slot| slot < first_slot).collect();
        captures.compact_sort_by(Ord::cmp);
        captures.dedup();
        Ok(Subgraph {
            inputs,
            weights,
            nodes: sort_topologically(nodes, local_slots)?.into(),
            outputs,
            declared_outputs: Vec::new(),
            captures,
        })
    }

    fn define_name(&mut self, scope: &mut Scope<'a, '_>, name: &'a str) -> Result<Slot> {
        let previous = scope.names.insert(name, self.slot_count);
        ensure!(previous.is_none(), "the value {name:?} is defined twice");
        self.slot_count += 1;
        Ok(self.slot_count - 1)
    }

    fn load_tensor(&mut self, source: &proto::Tensor) -> Result<(Tensor, Bits)> {
        if let Some(tensor) = self.tensors.get(&std::ptr::from_ref(source)) {
            return Ok(tensor.clone());
        }
        let tensor = self.weights.load_tensor(source)?;
        self.tensors.insert(source, tensor.clone());
        Ok(tensor)
    }

    fn resolve_node(&mut self, node: &'a proto::Node, scope: &Scope<'a, '_>) -> Result<Node> {
        let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
        let op = self.op_names.entry(&node.op_type).or_insert_with(|| node.op_type.as_str().into());
        let origin = Origin { name: name.map_or("", String::as_str).into(), op: op.clone() };
        self.resolve_named_node(node, scope, origin.clone())
            .map_err(|error| error.with_origin(&origin))
    }

    fn resolve_named_node(
        &mut self,
        node: &'a proto::Node,
        scope: &Scope<'a, '_>,
        origin: Origin,
    ) -> Result<Node> {
        let slots = |names: &[String]| {
            let used_count =
                names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
            let mut slots = Vec::with_capacity(used_count);
            for name in &names[..used_count] {
                slots.push((!name.is_empty()).then(|| scope.find_slot(name)).transpose()?);
            }
            Ok::<_, Error>(slots)
        };
        let (inputs, mut outputs) = (slots(&node.input)?, slots(&node.output)?);
        // The number of outputs is part of the meaning of operators such as `Split`.
        outputs.resize(node.output.len(), None);
        let key @ [domain, name, _] = op_support::get_function_key(node);
        if let Some(function) = self.functions.get(&key) {
            let attributes = vec![("body", self.inline_function(function, node, scope)?)];
            return Ok(Node {
                operator: &ops::FUNCTION_CALL,
                opset: 0,
                origin,
                inputs,
                outputs,
                attributes,
            });
        }
        let operator = ops::find_operator(domain, name)
            .ok_or_else(|| Error::unsupported("the operator is not implemented"))?;
        let opset = op_support::find_opset_version(scope.opsets, domain)
            .or_else(|| op_support::find_opset_version(self.opsets, domain))
            // `com.microsoft` has a single version, and ONNX Runtime does not require its import.
            .or((domain == "com.microsoft").then_some(1))
            .ok_or_else(|| Error::invalid("the model names no version of its operator set"))?;
        let (max_count, actual_count) = (operator.max_input_count, inputs.len());
        if actual_count > max_count {
            return Err(Error::unsupported(format!(
                "expected at most {max_count} inputs, got {actual_count}"
            )));
        }
        let mut attributes = Vec::with_capacity(node.attribute.len());
        for (name, source) in scope.resolve_attribute_refs(node) {
            let supported =
                operator.attributes.split_ascii_whitespace().find(|supported| *supported == name);
            let supported = supported.ok_or_else(|| {
                Error::unsupported(format!("the attribute {name:?} is not implemented"))
            })?;
            attributes.push((supported, self.resolve_attribute(source, scope)?));
        }
        Ok(Node { operator, opset, origin, inputs, outputs, attributes })
    }

    fn inline_function(
        &mut self,
        function: &'a proto::Function,
        node: &'a proto::Node,
        caller: &Scope<'a, '_>,
    ) -> Result<Attribute> {
        let mut arguments = caller.resolve_attribute_refs(node);
        arguments.extend(function.defaults.iter().map(|default| (default.name.as_str(), default)));
        let scope = Scope {
            depth: caller.depth + 1,
            arguments: &arguments,
            opsets: &function.opset_import,
            ..Scope::default()
        };
        let [inputs, outputs] = [&function.input, &function.output].map(Vec::from_iter);
        Ok(Attribute::Graph(Box::new(self.resolve_body(
            scope,
            &inputs,
            &[],
            &function.node,
            &outputs,
        )?)))
    }

    fn resolve_attribute(
        &mut self,
        source: &'a proto::Attribute,
        scope: &Scope<'a, '_>,
    ) -> Result<Attribute> {
        Ok(match (source.kind, &source.tensor, &source.graph) {
            (attribute_type::FLOAT, ..) => Attribute::Float(source.float),
            (attribute_type::INT, ..) => Attribute::Int(source.int),
            (attribute_type::STRING, ..) => Attribute::String(decode_string(&source.string)),
            (attribute_type::TENSOR, Some(tensor), _) => {
                let (tensor, bits) = self.load_tensor(tensor)?;
                Attribute::Tensor(tensor, bits)
            }
            (attribute_type::GRAPH, _, Some(graph)) => {
                Attribute::Graph(Box::new(self.resolve_graph(graph, scope)?))
            }
            (attribute_type::FLOATS, ..) => Attribute::Floats(source.floats.clone()),
            (attribute_type::INTS, ..) => Attribute::Ints(source.ints.clone()),
            (attribute_type::STRINGS, ..) => Attribute::Strings(
                source.strings.iter().map(|bytes| decode_string(bytes)).collect(),
            ),
            _ => Attribute::Other,
        })
    }
}

impl Node {
    /// The node's inputs, and the slots that its subgraphs capture.
    fn reads(&self) -> impl Iterator<Item = Slot> {
        let captures = self.attributes.iter().flat_map(|(_, attribute)| match attribute {
            Attribute::Graph(body) => body.captures.as_slice(),
            _ => &[],
        });
        self.inputs.iter().flatten().chain(captures).copied()
    }
}

/// Preserves the order of `nodes`, except that a producer moves before its first consumer.
fn sort_topologically(nodes: Vec<Node>, local_slots: std::ops::Range<Slot>) -> Result<Vec<Node>> {
    let mut producers = vec![None; local_slots.len()];
    for (index, node) in nodes.iter().enumerate() {
        node.outputs
            .iter()
            .flatten()
            .for_each(|slot| producers[slot - local_slots.start] = Some(index));
    }
    let is_in_order = |(index, node): (usize, &Node)| {
        node.reads().all(|slot| {
            !local_slots.contains(&slot) || producers[slot - local_slots.start] < Some(index)
        })
    };
    if nodes.iter().enumerate().all(is_in_order) {
        return Ok(nodes);
    }
    let mut ordered = Vec::with_capacity(nodes.len());
    let mut is_visited = vec![false; nodes.len()];
    let mut worklist: Vec<_> = (0..nodes.len()).rev().map(|index| (index, false)).collect();
    let mut unsorted: Vec<_> = nodes.into_iter().map(Some).collect();
    while let Some((index, are_inputs_sorted)) = worklist.pop() {
        let Some(node) = &unsorted[index] else { continue };
        if are_inputs_sorted {
            ordered.extend(unsorted[index].take());
            continue;
        }
        if std::mem::replace(&mut is_visited[index], true) {
            return Err(Error::invalid("it is part of a cycle").with_origin(&node.origin));
        }
        worklist.push((index, true));
        let sources = node.reads().filter(|slot| local_slots.contains(slot));
        worklist
            .extend(sources.filter_map(|slot| Some((producers[slot - local_slots.start]?, false))));
    }
    Ok(ordered)
}
