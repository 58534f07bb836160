//! Merges small independent RNNs into one with block-diagonal weights.
//!
//! A step of a small RNN is bound by instruction latency, however few SIMD lanes it fills.
//! Directions and groups that share a vector therefore cost no more than one.

use rustc_hash::FxHashMap;

use crate::op::{Binary, Cell};
use crate::{Bindings, Builder, CompactSort, Def, Graph, Node, Op, Result, Tensor, Value};

/// An RNN with constant weights, together with its input projection.
struct RnnLayer<'a> {
    node: &'a Node,
    cell: Cell,
    reverse: bool,
    hidden_size: usize,
    input: Value,
    input_weights: &'a [f32],
    bias: Option<&'a [f32]>,
    recurrent_weights: &'a [f32],
}

impl<'a> RnnLayer<'a> {
    fn from_node(graph: &'a Graph, node: &'a Node) -> Option<Self> {
        let Op::Rnn { cell, reverse } = node.op else { return None };
        let as_f32s = |value: Value| graph.as_constant(value)?.as_slice::<f32>();
        let hidden_size = graph.shape(node.inputs[2])[1].size().filter(|&size| size > 0)?;
        let gate_width = cell.gate_count() * hidden_size;
        let has_gate_width = |value: Value| graph.shape(value)[2].is(gate_width as i64);
        let mut projection = graph.producer(node.inputs[0])?;
        let mut bias = None;
        if projection.op == Op::Binary(Binary::Add) && has_gate_width(projection.inputs[1]) {
            bias = Some(as_f32s(projection.inputs[1]).filter(|bias| bias.len() == gate_width)?);
            projection = graph.producer(projection.inputs[0])?;
        }
        if projection.op != Op::MatMul
            || !graph.shape(projection.inputs[1])[0].is(1)
            || !has_gate_width(projection.inputs[1])
        {
            return None;
        }
        Some(Self {
            node,
            cell,
            reverse,
            hidden_size,
            input: projection.inputs[0],
            input_weights: as_f32s(projection.inputs[1])?,
            bias,
            recurrent_weights: as_f32s(node.inputs[1])?,
        })
    }
}

fn sum_hidden_sizes(group: &[RnnLayer<'_>]) -> usize {
    group.iter().map(|layer| layer.hidden_size).sum()
}

/// Merges independent RNNs of equal cell, sequence length and batch size, up to a total hidden size
/// of `max_hidden_size`.
pub fn merge_rnns(graph: Graph, max_hidden_size: usize) -> Result<Graph> {
    // A value's depth is the most RNNs on any path to it. RNNs of equal depth are independent.
    let mut depths = vec![0; graph.value_count()];
    let mut sort_keys = Vec::new();
    let mut groups: Vec<Vec<RnnLayer<'_>>> = Vec::new();
    let mut latest_groups = FxHashMap::<_, usize>::default();
    for node in graph.nodes() {
        let depth = node.inputs.iter().map(|value| depths[value.index()]).max().unwrap_or(0);
        let is_rnn = matches!(node.op, Op::Rnn { .. });
        node.outputs.iter().for_each(|value| depths[value.index()] = depth + usize::from(is_rnn));
        sort_keys.push((depth, is_rnn));
        let Some(layer) = RnnLayer::from_node(&graph, node) else { continue };
        let key = (depth, layer.cell, &graph.shape(node.inputs[0])[..2]);
        match latest_groups.get(&key) {
            Some(&index)
                if sum_hidden_sizes(&groups[index]) + layer.hidden_size <= max_hidden_size =>
            {
                groups[index].push(layer)
            }
            _ => {
                latest_groups.insert(key, groups.len());
                groups.push(vec![layer]);
            }
        }
    }
    groups.retain(|group| group.len() > 1);
    if groups.is_empty() {
        return Ok(graph);
    }
    let groups_by_first_output: FxHashMap<_, _> =
        groups.iter().map(|group| (group[0].node.outputs[0], group)).collect();
    let mut replacements = FxHashMap::default();
    sort_nodes(&graph, &sort_keys).rebuild(&Bindings::new(), |builder, node, value_map| {
        if let Some(group) = groups_by_first_output.get(&node.outputs[0]) {
            let first_outputs = group.iter().map(|layer| layer.node.outputs[0]);
            replacements.extend(first_outputs.zip(merge_group(builder, group, value_map)?));
        }
        Ok(replacements.remove(&node.outputs[0]))
    })
}

/// A copy of `graph` with its nodes stably sorted by `sort_keys`, which has one entry per node.
fn sort_nodes(graph: &Graph, sort_keys: &[(usize, bool)]) -> Graph {
    let mut order: Vec<_> = (0..sort_keys.len()).collect();
    order.compact_sort_by_key(|&index| sort_keys[index]);
    let mut sorted = Graph {
        nodes: order.iter().map(|&index| graph.nodes[index].clone()).collect(),
        ..graph.clone()
    };
    for (node_index, node) in sorted.nodes.iter().enumerate() {
        for (output_index, value) in node.outputs.iter().enumerate() {
            sorted.values[value.index()].1 = Def::Node(node_index, output_index);
        }
    }
    sorted
}

/// Builds one RNN for all layers of `group`, and returns each layer's results.
fn merge_group(
    builder: &mut Builder,
    group: &[RnnLayer<'_>],
    value_map: &[Value],
) -> Result<Vec<Vec<Value>>> {
    let (cell, hidden_size) = (group[0].cell, sum_hidden_sizes(group));
    let gate_width = cell.gate_count() * hidden_size;
    let mut input_weights = Vec::new();
    let mut bias = vec![0.0; gate_width];
    let mut recurrent_weights = vec![0.0; gate_width * hidden_size];
    let (mut inputs, mut offset) = (Vec::new(), 0);
    for layer in group {
        let layer_size = layer.hidden_size;
        let map_column =
            |column: usize| column / layer_size * hidden_size + offset + column % layer_size;
        for row in layer.input_weights.chunks(cell.gate_count() * layer_size) {
            let row_start = input_weights.len();
            input_weights.resize(row_start + gate_width, 0.0);
            for (column, &weight) in row.iter().enumerate() {
                input_weights[row_start + map_column(column)] = weight;
            }
        }
        for (column, row) in layer.recurrent_weights.chunks(layer_size).enumerate() {
            let row_start = map_column(column) * hidden_size + offset;
            recurrent_weights[row_start..][..layer_size].copy_from_slice(row);
            bias[map_column(column)] = layer.bias.map_or(0.0, |bias| bias[column]);
        }
        let input = value_map[layer.input.index()];
        inputs.push(if layer.reverse { builder.reverse(input, 0)? } else { input });
        offset += layer_size;
    }
    let add_matrix = |builder: &mut Builder, column_count: usize, values: Vec<f32>| {
        builder
            .constant(Tensor::from_elements(&[values.len() / column_count, column_count], values))
    };
    let input_weights = add_matrix(builder, gate_width, input_weights);
    let bias = add_matrix(builder, gate_width, bias);
    let x = builder.concat(&inputs, 2)?;
    let x = builder.matmul(x, input_weights)?;
    let x = builder.binary(Binary::Add, x, bias)?;
    let mut operands = vec![x, add_matrix(builder, hidden_size, recurrent_weights)];
    for input_index in [2, 3] {
        let parts: Vec<_> =
            group.iter().map(|layer| value_map[layer.node.inputs[input_index].index()]).collect();
        operands.push(builder.concat(&parts, builder.ty(parts[0]).rank() - 1)?);
    }
    let merged_results = builder.add_many(Op::Rnn { cell, reverse: false }, &operands)?;

    let mut offset = 0;
    let slice_results = |layer: &RnnLayer<'_>| {
        let slice = |&value: &Value| {
            builder.slice(value, builder.ty(value).rank() - 1, offset, layer.hidden_size)
        };
        let mut results = merged_results.iter().map(slice).collect::<Result<Vec<_>>>()?;
        if layer.reverse {
            results[0] = builder.reverse(results[0], 0)?;
        }
        offset += layer.hidden_size;
        Ok(results)
    };
    group.iter().map(slice_results).collect()
}
