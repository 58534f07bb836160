//! Finds the weights of a graph, and the role of each of their axes.

use rustc_hash::FxHashMap;

use crate::proto::wire::Message;
use crate::proto::{Attribute, Graph, MessageKind, Node, Tensor, ValueInfo, data_type};

/// A smaller weight would save less than its decoding nodes take.
pub(super) const MIN_ELEMENTS: i64 = 1024;
/// The most `Transpose` and `Identity` nodes between a weight and its layer.
const MAX_PASS_THROUGH_NODES: usize = 4;
/// The role of a weight's axis in its layer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum AxisRole {
    /// Output channels, or a batch axis.
    Output,
    /// The reduction over input channels, or the embedding dimension. A weight has exactly one.
    Input,
    /// A kernel axis of a convolution.
    Spatial,
}

/// A weight that can be compressed.
pub(super) struct CandidateWeight<'a> {
    /// The index of the graph's field that defines it: an initializer or a `Constant` node.
    pub field: usize,
    pub name: &'a str,
    pub tensor: &'a Message,
    pub axis_roles: Vec<AxisRole>,
}

/// For each name, its consumer nodes with the input index. `None` is a use as a graph output.
type Consumers<'a> = FxHashMap<&'a str, Vec<Option<(&'a Message, usize)>>>;

/// The large `f32` tensors that `graph` defines, and that only layers read.
pub(super) fn find_weights(graph: &Message) -> Vec<CandidateWeight<'_>> {
    let mut consumers = Consumers::default();
    graph.visit(MessageKind::Graph, &mut |graph| {
        for node in graph.get_messages(Graph::NODE) {
            for (input_index, name) in node.get_strings(Node::INPUT).enumerate() {
                consumers.entry(name).or_default().push(Some((node, input_index)));
            }
        }
        for port in graph.get_messages(Graph::OUTPUT) {
            consumers.entry(port.get_string(ValueInfo::NAME)).or_default().push(None);
        }
    });
    let mut candidates = Vec::new();
    for (field, (_, definition)) in graph.fields.iter().enumerate() {
        let Some((name, tensor)) = definition.as_message().and_then(match_constant) else {
            continue;
        };
        let dims = tensor.get_ints(Tensor::DIMS);
        let count = dims.iter().fold(1i64, |count, &size| count.saturating_mul(size));
        if tensor.get_int(Tensor::DATA_TYPE) == data_type::FLOAT.into()
            && count >= MIN_ELEMENTS
            && dims.len() >= 2
        {
            let axis_roles = infer_axis_roles(&consumers, name, dims.len(), MAX_PASS_THROUGH_NODES);
            candidates.extend(axis_roles.map(|axis_roles| CandidateWeight {
                field,
                name,
                tensor,
                axis_roles,
            }));
        }
    }
    candidates
}

fn match_constant(definition: &Message) -> Option<(&str, &Message)> {
    match definition.kind {
        MessageKind::Tensor => Some((definition.get_string(Tensor::NAME), definition)),
        MessageKind::Node if get_op_type(definition) == "Constant" => Some((
            definition.get_string(Node::OUTPUT),
            find_attribute(definition, "value")?.get_messages(Attribute::TENSOR).last()?,
        )),
        _ => None,
    }
}

fn get_op_type(node: &Message) -> &str {
    let is_standard = matches!(node.get_string(Node::DOMAIN), "" | "ai.onnx");
    if is_standard { node.get_string(Node::OP_TYPE) } else { "" }
}

fn find_attribute<'a>(node: &'a Message, name: &str) -> Option<&'a Message> {
    node.get_messages(Node::ATTRIBUTE)
        .find(|attribute| attribute.get_string(Attribute::NAME) == name)
}

/// The axis roles of `name` in its first consumer, or `None` if any consumer is not a supported
/// layer.
fn infer_axis_roles(
    consumers: &Consumers<'_>,
    name: &str,
    rank: usize,
    max_depth: usize,
) -> Option<Vec<AxisRole>> {
    let with_input_axis = |input_axis: usize| {
        Vec::from_iter(
            (0..rank)
                .map(|axis| if axis == input_axis { AxisRole::Input } else { AxisRole::Output }),
        )
    };
    let mut first = None;
    for consumer in consumers.get(name)? {
        let (node, input_index) = (*consumer)?;
        let is_set =
            |name: &str| find_attribute(node, name).is_some_and(|x| x.get_int(Attribute::INT) != 0);
        let infer_from_output = || {
            infer_axis_roles(
                consumers,
                node.get_string(Node::OUTPUT),
                rank,
                max_depth.checked_sub(1)?,
            )
        };
        let roles = match (get_op_type(node), input_index, rank) {
            ("Shape" | "Size", ..) => continue,
            ("Identity", ..) => infer_from_output()?,
            ("Transpose", ..) => {
                let perm = find_attribute(node, "perm").map(|perm| perm.get_ints(Attribute::INTS));
                let perm = perm.unwrap_or_else(|| (0..rank as i64).rev().collect());
                let transposed = infer_from_output()?;
                let source =
                    |axis| transposed.get(perm.iter().position(|&from| from == axis)?).copied();
                (0..rank as i64).map(source).collect::<Option<_>>()?
            }
            ("MatMul", 0, _) => with_input_axis(rank - 1),
            ("MatMul", 1, _) => with_input_axis(rank - 2),
            ("Gemm", 0, 2) => with_input_axis(usize::from(!is_set("transA"))),
            ("Gemm", 1, 2) => with_input_axis(usize::from(is_set("transB"))),
            ("Conv", 1, _) => {
                [&[AxisRole::Output, AxisRole::Input], &vec![AxisRole::Spatial; rank - 2][..]]
                    .concat()
            }
            ("ConvTranspose", 1, _) => {
                [&[AxisRole::Input, AxisRole::Output], &vec![AxisRole::Spatial; rank - 2][..]]
                    .concat()
            }
            ("RNN" | "GRU" | "LSTM", 1 | 2, 3) => with_input_axis(2),
            ("Gather", 0, 2) if !is_set("axis") => with_input_axis(1),
            _ => return None,
        };
        first.get_or_insert(roles);
    }
    first.filter(|axis_roles| axis_roles.contains(&AxisRole::Input))
}
