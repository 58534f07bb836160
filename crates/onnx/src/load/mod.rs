//! Loads an ONNX file: resolves names to slots, sorts the nodes and decodes the weights.

mod detect_format;
mod external_data;
mod lazy_scan;
mod op_support;
mod resolve;
mod weights;

use std::hash::{BuildHasher, Hasher, RandomState};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Bytes;
use pulsenn_graph::{DType, Dim, Error, Origin, Result, Tensor, WeightFile};
use rustc_hash::FxHashMap;

use crate::ops::Operator;
use crate::{DeclaredPort, Form, proto};
pub use external_data::external_files;
pub(crate) use weights::{Bits, WeightLoader, parse_dtype, parse_element_type};

/// The model-wide index of one definition of a name, in any graph or function call.
pub(crate) type Slot = usize;

#[derive(Clone)]
pub(crate) struct Model {
    pub graph: Subgraph,
    pub slots: usize,
    pub inputs: Vec<DeclaredPort>,
    /// The initializers that the main graph also lists as inputs.
    pub optional_inputs: Vec<(Slot, DeclaredPort)>,
    pub outputs: Vec<DeclaredPort>,
    pub metadata: Vec<(String, String)>,
    pub operators: Vec<(String, usize)>,
    /// The open files that back lazily loaded weights.
    pub files: Vec<Arc<WeightFile>>,
    /// Seeds the random constants of nodes that have no `seed` attribute.
    pub random_seed: u64,
    /// Of the graph and the weights, if the model was read from a file.
    pub checksum: Option<u64>,
}

/// The main graph, the body of a control operator, or that of one call of a function.
#[derive(Clone)]
pub(crate) struct Subgraph {
    pub inputs: Vec<Slot>,
    pub weights: Vec<(Slot, Tensor, Bits)>,
    /// In topological order.
    pub nodes: Arc<[Node]>,
    pub outputs: Vec<Slot>,
    /// The declared type of each output, if it has one. Empty for the body of a function.
    pub declared_outputs: Vec<Option<DeclaredPort>>,
    /// The slots that it reads from enclosing graphs.
    pub captures: Vec<Slot>,
}

pub(crate) struct Node {
    pub operator: &'static Operator,
    /// The version of the operator's domain.
    pub opset: i64,
    pub origin: Origin,
    pub inputs: Vec<Option<Slot>>,
    pub outputs: Vec<Option<Slot>>,
    pub attributes: Vec<(&'static str, Attribute)>,
}

pub(crate) enum Attribute {
    Float(f32),
    Int(i64),
    String(String),
    Tensor(Tensor, Bits),
    Graph(Box<Subgraph>),
    Floats(Vec<f32>),
    Ints(Vec<i64>),
    Strings(Vec<String>),
    /// An attribute type that no operator reads.
    Other,
}

pub(crate) fn open(path: &Path) -> Result<Model> {
    let mut weights = WeightLoader { path: Some(path), ..WeightLoader::default() };
    if path.is_file() {
        let bytes = lazy_scan::scan_model(weights.model_file.insert(WeightFile::open(path)?))?;
        return parse_model(bytes, weights);
    }
    // A pipe can be read only once, and may never end.
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(lazy_scan::MAX_MESSAGE_BYTES).read_to_end(&mut bytes))
        .map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))?;
    if bytes.len() as u64 == lazy_scan::MAX_MESSAGE_BYTES {
        Err(lazy_scan::make_size_limit_error())
    } else {
        parse_model(bytes, weights)
    }
}

pub(crate) fn from_bytes(bytes: Vec<u8>) -> Result<Model> {
    parse_model(bytes, WeightLoader::default())
}

fn parse_model(bytes: Vec<u8>, mut weights: WeightLoader<'_>) -> Result<Model> {
    let (bytes, path) = (Bytes::from(bytes), weights.path);
    if path.is_some() {
        weights.hasher.write(&bytes);
    }
    let make_format_error = |cause: &str| {
        let subject = path.map_or("the data".into(), |path| path.display().to_string());
        Error::invalid(format!(
            "{subject} is not an ONNX model: {}",
            detect_format::describe_format(&bytes, cause)
        ))
    };
    let model = proto::Model::decode(bytes.clone())
        .map_err(|error| make_format_error(&error.to_string()))?;
    let graph = model.graph.as_ref().ok_or_else(|| make_format_error("it has no graph"))?;
    if model.opset_import.is_empty() {
        return Err(make_format_error("it names no operator set"));
    }
    let functions = op_support::index_functions(&model);
    let operators = op_support::count_operators(&model, graph, &functions)?;
    let initializer_indices: FxHashMap<_, usize> =
        graph.initializer.iter().map(|tensor| &tensor.name).zip(0..).collect();
    let ports = &graph.input;
    let inputs = ports.iter().filter(|port| !initializer_indices.contains_key(&port.name));
    let inputs = inputs.map(|port| parse_port(port, None)).collect::<Result<_>>()?;
    let outputs = graph.output.iter().map(|port| parse_port(port, Some(DType::F32)));
    let outputs = outputs.collect::<Result<_>>()?;
    let (graph, slots) = resolve::resolve_model(&model, graph, &functions, &mut weights)?;
    let parse_optional_input = |port: &proto::ValueInfo| {
        let (slot, tensor, _): &(Slot, Tensor, Bits) =
            &graph.weights[*initializer_indices.get(&port.name)?];
        Some((*slot, parse_port(port, Some(tensor.dtype())).ok()?))
    };
    let optional_inputs = ports.iter().filter_map(parse_optional_input).collect();
    let entry = |entry: &proto::Entry| (entry.key.clone(), decode_string(&entry.value));
    let metadata = model.metadata_props.iter().map(entry).collect();
    Ok(Model {
        graph,
        slots,
        inputs,
        optional_inputs,
        outputs,
        metadata,
        operators,
        checksum: path.map(|_| weights.hasher.finish()),
        files: weights.into_files(),
        // `fastrand`'s global generator would allocate a thread handle that a C host never frees.
        random_seed: RandomState::new().build_hasher().finish(),
    })
}

fn decode_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// `fallback` is the element type of a port that declares none.
fn parse_port(port: &proto::ValueInfo, fallback: Option<DType>) -> Result<DeclaredPort> {
    let name = port.name.clone();
    let add_context = |error: Error| error.with_context(format_args!("port {name:?}"));
    let (ty, optional) = unwrap_container(port.ty.as_ref(), |ty| &ty.optional);
    let (ty, sequence) = unwrap_container(ty, |ty| &ty.sequence);
    let tensor = ty.and_then(|ty| ty.tensor.as_ref());
    let (dtype, bits) = match tensor.map_or(0, |tensor| tensor.elem_type) {
        0 => Ok((
            fallback.ok_or_else(|| add_context(Error::invalid("no tensor type is declared")))?,
            None,
        )),
        code => parse_element_type(code.into()).map_err(add_context),
    }?;
    let dim = |(axis, dim): (usize, &proto::Dimension)| match (dim.value, dim.param.as_str()) {
        (Some(size @ 0..), _) => Dim::from(size),
        (_, "" | "?" | "-1" | "None") => Dim::symbol(&format!("{name}[{axis}]")),
        (_, symbol) => Dim::symbol(symbol),
    };
    let shape = tensor.and_then(|tensor| tensor.shape.as_ref());
    let shape = shape.map(|shape| shape.dim.iter().enumerate().map(dim).collect());
    Ok(DeclaredPort { dtype, shape, name, form: Form { sequence, optional, bits } })
}

/// The element type and true if `ty` is such a `container`, and otherwise `ty` and false.
fn unwrap_container(
    ty: Option<&proto::Type>,
    container: fn(&proto::Type) -> &Option<proto::Container>,
) -> (Option<&proto::Type>, bool) {
    match ty.map(container) {
        Some(Some(container)) => (container.element.as_deref(), true),
        _ => (ty, false),
    }
}
