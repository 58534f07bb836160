//! Counts a model's operators, and checks that all are implemented.

use std::collections::{BTreeMap, BTreeSet};

use pulsenn_graph::{Error, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ops;
use crate::proto;

/// The model-local functions, by domain, name and overload.
pub(super) type Functions<'a> = FxHashMap<[&'a str; 3], &'a proto::Function>;

pub(super) fn index_functions(model: &proto::Model) -> Functions<'_> {
    model
        .functions
        .iter()
        .map(|f| ([normalize_domain(&f.domain), &f.name, &f.overload], f))
        .collect()
}

/// Maps the alias `ai.onnx` to the empty name of the standard domain.
pub(super) fn normalize_domain(name: &str) -> &str {
    if name == "ai.onnx" { "" } else { name }
}

/// A node's key among the [`Functions`].
pub(super) fn get_function_key(node: &proto::Node) -> [&str; 3] {
    [normalize_domain(&node.domain), &node.op_type, &node.overload]
}

pub(super) fn find_opset_version(opsets: &[proto::Opset], domain: &str) -> Option<i64> {
    opsets.iter().find(|opset| normalize_domain(&opset.domain) == domain).map(|opset| opset.version)
}

/// The node count of each operator, or an error that lists every unimplemented one.
pub(super) fn count_operators(
    model: &proto::Model,
    graph: &proto::Graph,
    functions: &Functions<'_>,
) -> Result<Vec<(String, usize)>> {
    let mut counts = BTreeMap::<&str, usize>::new();
    let (mut missing, mut visited_functions) = (BTreeSet::new(), FxHashSet::default());
    let mut worklist = vec![&graph.node];
    while let Some(nodes) = worklist.pop() {
        for node in nodes {
            let key @ [domain, name, _] = get_function_key(node);
            *counts.entry(name).or_default() += 1;
            let bodies = node.attribute.iter().filter_map(|attribute| attribute.graph.as_ref());
            worklist.extend(bodies.map(|body| &body.node));
            match functions.get(&key) {
                Some(function) => {
                    worklist.extend(visited_functions.insert(key).then_some(&function.node))
                }
                None => missing
                    .extend(ops::find_operator(domain, name).is_none().then_some((domain, name))),
            }
        }
    }
    if missing.is_empty() {
        return Ok(counts.into_iter().map(|(name, count)| (name.into(), count)).collect());
    }
    let describe = |(domain, name): (&str, &str)| {
        let opset = find_opset_version(&model.opset_import, domain);
        let opset = opset.map_or("no opset".into(), |version| format!("opset {version}"));
        let domain = if domain.is_empty() { "ai.onnx" } else { domain };
        format!("{} ({}, {opset})", name.escape_debug(), domain.escape_debug())
    };
    let missing: Vec<_> = missing.into_iter().map(describe).collect();
    Err(Error::unsupported(format!("these operators are not implemented: {}", missing.join(", "))))
}
