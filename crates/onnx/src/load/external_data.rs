//! Lists a model's external data files.

use std::collections::BTreeSet;
use std::path::Path;

use prost::Message;
use pulsenn_graph::{Result, WeightFile};

use super::{decode_string, lazy_scan};
use crate::proto;

/// The files that hold a model's external weights, as it names them, relative to its directory.
///
/// # Errors
/// If `model` cannot be read. A file that is not ONNX yields an empty list.
pub fn external_files(model: &Path) -> Result<Vec<String>> {
    let bytes = lazy_scan::scan_model(&*WeightFile::open(model)?)?;
    let model = proto::Model::decode(bytes.as_slice()).unwrap_or_default();
    let mut graphs: Vec<_> = model.graph.iter().collect();
    let mut nodes: Vec<_> = model.functions.iter().flat_map(|function| &function.node).collect();
    let mut tensors = Vec::new();
    while !graphs.is_empty() || !nodes.is_empty() {
        for graph in graphs.drain(..) {
            tensors.extend(&graph.initializer);
            nodes.extend(&graph.node);
        }
        for attribute in nodes.drain(..).flat_map(|node| &node.attribute) {
            tensors.extend(attribute.tensor.as_deref());
            graphs.extend(attribute.graph.as_deref());
        }
    }
    let entries = tensors.iter().flat_map(|tensor| &tensor.external_data);
    let names =
        entries.filter(|entry| entry.key == "location").map(|entry| decode_string(&entry.value));
    Ok(names.collect::<BTreeSet<_>>().into_iter().collect())
}
