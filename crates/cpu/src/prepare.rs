//! Rewrites that suit this back end and need known sizes.

use pulsenn_graph::op::{Binary, Reduction};
use pulsenn_graph::{Builder, DType, Error, ErrorKind, Graph, Op, Result, Tensor, Value, passes};
use pulsenn_kernels::Isa;

/// Reductions over at most this many elements become elementwise chains, which fuse with their
/// neighbours. It covers complex magnitudes and the usual pooling windows.
const MAX_CHAIN_LEN: usize = 4;
/// Loops are unrolled up to this many nodes, which exposes a stream's one-frame scans to fusion.
const MAX_UNROLLED_NODES: usize = 256;
/// The recurrent kernel keeps a state of up to this many vectors in registers.
const MAX_MERGED_VECTORS: usize = 2;

pub(crate) fn prepare_graph(graph: &Graph, isa: Isa) -> Result<Graph> {
    if let Some(value) = graph.values().find(|&value| graph.ty(value).static_shape().is_none()) {
        return Err(Error::new(
            ErrorKind::NeedsSizes,
            format!("cannot plan a value of {}", graph.ty(value)),
        ));
    }
    let simplified = has_conv_transpose(graph).then(|| passes::simplify(graph)).transpose()?;
    let expanded = decompose_ops(simplified.as_ref().unwrap_or(graph))?;
    let expanded = transpose_gemvs(passes::fuse_attention(expanded)?)?;
    passes::merge_rnns(expanded, MAX_MERGED_VECTORS * isa.lanes())
}

/// Rewrites a row times a transposed variable as the variable times a column, which reads it in
/// place. Attention whose weights are an output multiplies one query by its keys in this way.
fn transpose_gemvs(graph: Graph) -> Result<Graph> {
    let find_transposed_axis = |graph: &Graph, operands: &[Value]| {
        let (last, node) = (graph.ty(operands[0]).rank() - 1, graph.producer(operands[1])?);
        let is_transposed = matches!(&node.op, Op::Transpose(perm) if perm[last - 1] == last);
        (is_transposed && get_axis_len(graph, operands[0], last - 1) == 1).then_some(last)
    };
    // A matmul with one matrix is a layer, whose weights may be computed from constants.
    let find_batched_gemv = |graph: &Graph, op: &Op, operands: &[Value]| {
        let last = (*op == Op::MatMul).then(|| find_transposed_axis(graph, operands))??;
        let is_batched =
            |&value: &Value| (0..last - 1).any(|axis| get_axis_len(graph, value, axis) > 1);
        operands.iter().all(is_batched).then_some(last)
    };
    if !graph.nodes().iter().any(|node| find_batched_gemv(&graph, &node.op, &node.inputs).is_some())
    {
        return Ok(graph);
    }
    passes::rewrite_nodes(&graph, |builder, node, operands| {
        let Some(last) = find_batched_gemv(builder, &node.op, operands) else { return Ok(None) };
        let [column, matrix] =
            [0, 1].map(|index| builder.move_axis(operands[index], last, last - 1));
        let product = builder.matmul(matrix?, column?)?;
        Ok(Some(vec![builder.move_axis(product, last, last - 1)?]))
    })
}

/// Whether the graph holds a transposed convolution, as it does if its weights had symbolic sizes.
fn has_conv_transpose(graph: &Graph) -> bool {
    graph.nodes().iter().any(|node| {
        matches!(node.op, Op::ConvTranspose { .. })
            || node.op.bodies().any(|body| has_conv_transpose(body))
    })
}

fn decompose_ops(graph: &Graph) -> Result<Graph> {
    passes::rewrite_nodes(graph, |builder, node, operands| match &node.op {
        Op::Pool { reduction, window, strides, dilations } => {
            let mut x = operands[0];
            for i in 0..window.len() {
                let along = [window[i], strides[i], dilations[i]];
                x = match try_sum_windows(builder, *reduction, x, i + 2, along)? {
                    Some(sums) => sums,
                    None => pool_axis(builder, *reduction, x, i + 2, along)?,
                };
            }
            Ok(Some(vec![x]))
        }
        Op::Reduce { reduction, axes } => match axes.as_slice() {
            &[axis]
                if (1..=MAX_CHAIN_LEN).contains(&get_axis_len(builder, operands[0], axis))
                    && builder.ty(operands[0]).dtype.is_float() =>
            {
                let taps = get_axis_len(builder, operands[0], axis);
                Ok(Some(vec![pool_axis(builder, *reduction, operands[0], axis, [taps, 1, 1])?]))
            }
            _ => Ok(None),
        },
        Op::Scan(scan) => {
            passes::unroll_scan(builder, (scan, operands), MAX_UNROLLED_NODES, decompose_ops)
        }
        _ => Ok(None),
    })
}

fn get_axis_len(graph: &Graph, value: Value, axis: usize) -> usize {
    graph.shape(value)[axis].size().unwrap_or(0)
}

/// Long windows that overlap, as a depthwise convolution. Reducing them would copy each one out.
fn try_sum_windows(
    builder: &mut Builder,
    reduction: Reduction,
    x: Value,
    axis: usize,
    [taps, stride, dilation]: [usize; 3],
) -> Result<Option<Value>> {
    let (rank, groups) = (builder.ty(x).rank(), get_axis_len(builder, x, 1));
    let overlaps =
        taps > MAX_CHAIN_LEN && stride < taps && get_axis_len(builder, x, axis) > taps * dilation;
    let is_sum = matches!(reduction, Reduction::Sum | Reduction::Mean);
    if !overlaps || !is_sum || groups == 0 || builder.ty(x).dtype != DType::F32 {
        return Ok(None);
    }
    let along =
        |len: usize| Vec::from_iter((2..rank).map(|index| if index == axis { len } else { 1 }));
    let shape = [&[groups, 1], &along(taps)[..]].concat();
    let ones = builder.constant(Tensor::from_elements(&shape, std::iter::repeat(1.0f32)));
    let convolution = Op::Conv { strides: along(stride), dilations: along(dilation), groups };
    let sums = builder.add(convolution, &[x, ones])?;
    let factor = if reduction == Reduction::Mean { 1.0 / taps as f64 } else { 1.0 };
    builder.binary_scalar(Binary::Mul, sums, factor).map(Some)
}

/// Pools along one axis.
fn pool_axis(
    builder: &mut Builder,
    reduction: Reduction,
    x: Value,
    axis: usize,
    [taps, stride, dilation]: [usize; 3],
) -> Result<Value> {
    let frames =
        builder.add(Op::Unfold { axis, size: (taps - 1) * dilation + 1, step: stride }, &[x])?;
    if taps > MAX_CHAIN_LEN {
        let spaced =
            Op::Slice { axis: axis + 1, start: 0.into(), len: taps.into(), step: dilation as i64 };
        let frames = builder.add(spaced, &[frames])?;
        let reduced = builder.reduce(reduction, frames, &[axis + 1])?;
        return builder.squeeze(reduced, axis + 1);
    }
    let function = match reduction {
        Reduction::Sum | Reduction::Mean => Binary::Add,
        Reduction::Product => Binary::Mul,
        Reduction::Max => Binary::Max,
        Reduction::Min => Binary::Min,
    };
    let len = builder.shape(frames)[axis].clone();
    let tap = |builder: &mut Builder, tap: usize| {
        builder.add(
            Op::Slice {
                axis,
                start: (tap * dilation).into(),
                len: len.clone(),
                step: stride as i64,
            },
            &[x],
        )
    };
    let mut total = tap(builder, 0)?;
    for index in 1..taps {
        let next = tap(builder, index)?;
        total = builder.binary(function, total, next)?;
    }
    builder.binary_scalar(
        Binary::Div,
        total,
        if reduction == Reduction::Mean { taps as f64 } else { 1.0 },
    )
}
