//! Structure-aware mutations, which keep a file a valid protobuf so that the fuzzer gets past the
//! parser.

use fastrand::Rng;
use prost::Message;
use pulsenn_graph::DType;
use pulsenn_onnx::proto;
use pulsenn_testing::onnx::{Case, mutate_model};

use crate::FuzzCase;

/// A mutator for `libfuzzer_sys::fuzz_mutator!`.
pub fn mutate_onnx_file(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let rng = &mut Rng::with_seed(seed.into());
    let mut model = proto::Model::decode(&data[..size]).unwrap_or_default();
    match rng.u8(..20) {
        0..=2 => return libfuzzer_sys::fuzzer_mutate(data, size, max_size),
        choice if choice == 3 || model.graph.is_none() => model = choose_seed_model(rng),
        4..=10 => mutate_model(&mut model, rng),
        11..=13 => drop(mutate_input_type(&mut model, rng)),
        _ => drop(append_layer(&mut model, &data[..size], rng)),
    }
    let file = model.encode_to_vec();
    if file.len() > max_size {
        return size;
    }
    data[..file.len()].copy_from_slice(&file);
    file.len()
}

/// A random model from the importer's `operators.txt`.
fn choose_seed_model(rng: &mut Rng) -> proto::Model {
    let rows = include_str!("../../crates/onnx/tests/import/operators.txt").split("\n\n");
    let rows: Vec<_> = rows.filter(|row| !row.starts_with('#')).collect();
    let row = rows[rng.usize(..rows.len())];
    Case::new(row.split("\n= ").next().unwrap_or(row)).model
}

/// Changes the element type of one input, or one dim size in every input that has that size.
fn mutate_input_type(model: &mut proto::Model, rng: &mut Rng) -> Option<()> {
    let ports = model.graph.as_mut()?.input.iter_mut();
    let mut types: Vec<_> = ports.filter_map(|port| port.ty.as_mut()?.tensor.as_mut()).collect();
    let chosen = rng.choice(&mut types)?;
    if rng.u8(..6) == 0 {
        chosen.elem_type = rng.i32(1..17);
        return Some(());
    }
    let old_size = rng.choice(&chosen.shape.as_ref()?.dim)?.value;
    let new_size = rng.choice([-1, 0, 1, 2, 3, 7, 8, 17, 33, 65]);
    let dims = types.into_iter().flat_map(|ty| &mut ty.shape).flat_map(|shape| &mut shape.dim);
    dims.filter(|dim| dim.value == old_size).for_each(|dim| dim.value = new_size);
    Some(())
}

/// Appends a random layer to one output of `model`, which `file` serializes.
fn append_layer(model: &mut proto::Model, file: &[u8], rng: &mut Rng) -> Option<()> {
    let imported = FuzzCase::new(file)?.import_static()?;
    let (graph, index) = (model.graph.as_mut()?, rng.choice(0..imported.outputs().len())?);
    let ty = imported.ty(imported.outputs()[index].value);
    let shape = ty.static_shape().filter(|shape| shape.iter().all(|&size| size < 100))?;
    let nodes = match ty.dtype {
        DType::F32 if (1..6).contains(&shape.len()) => generate_layer(&shape, rng),
        DType::F32 => format!("y = Reshape(x, {:?})", &[1, 1, -1][rng.usize(..3)..]),
        _ => "y = Cast(x, to=1)".into(),
    };
    let mut layer_graph = Case::new(&format!("(x) -> y {{ {nodes} }}")).model.graph?;
    let (output, suffix) = (graph.output.get_mut(index)?, graph.node.len());
    let x = std::mem::replace(&mut output.name, format!("y{suffix}"));
    let values =
        layer_graph.node.iter_mut().flat_map(|node| node.input.iter_mut().chain(&mut node.output));
    for name in values.chain(layer_graph.initializer.iter_mut().map(|tensor| &mut tensor.name)) {
        *name = if name == "x" { x.clone() } else { format!("{name}{suffix}") };
    }
    graph.node.extend(layer_graph.node);
    graph.initializer.extend(layer_graph.initializer);
    Some(())
}

/// The nodes of a random layer from `x`, which has `shape`, to `y`. The layers are those that graph
/// passes and the back end match.
fn generate_layer(shape: &[usize], rng: &mut Rng) -> String {
    let format_weights = |shape: &[usize]| {
        let len = shape.iter().product::<usize>();
        format!("r = Range(1.0, {}.0, 1.0) s = Sin(r) w = Reshape(s, {shape:?})", len + 1)
    };
    let (rank, axis) = (shape.len(), rng.usize(..shape.len()));
    let (output_width, spatial_rank) =
        (rng.choice([1, 2, 5, 16, 33]).unwrap_or(1), rank.saturating_sub(2));
    let mut sample_list =
        |len: usize, low: i64, high: i64| Vec::from_iter((0..len).map(|_| rng.i64(low..=high)));
    let (kernel_shape, pads, pad_amounts) = (
        sample_list(spatial_rank, 1, 4),
        sample_list(2 * spatial_rank, 0, 2),
        sample_list(2 * rank, -1, 2),
    );
    let window = format!(
        "strides={:?}, dilations={:?}, pads={pads:?}",
        sample_list(spatial_rank, 1, 2),
        sample_list(spatial_rank, 1, 2)
    );
    let (channels, sizes) = (
        shape[rank.min(2) - 1],
        Vec::from_iter(kernel_shape.iter().map(|&kernel_shape| kernel_shape as usize)),
    );
    let kind = rng.u8(if spatial_rank == 0 { 0..12 } else { 0..17 });
    let mut choose_token =
        |names: &'static str| rng.choice(Vec::from_iter(names.split(' '))).unwrap_or_default();
    match kind {
        0 => format!("y = {}(x)", choose_token("Relu Sigmoid Tanh Gelu HardSwish Neg Softplus")),
        1 => {
            let broadcast_shape =
                Vec::from_iter((0..rank).map(|index| if index == axis { shape[index] } else { 1 }));
            format!(
                "{} y = {}({})",
                format_weights(&broadcast_shape),
                choose_token("Add Mul Sub Div Max"),
                choose_token("x,w w,x")
            )
        }
        2 => format!("{} y = MatMul(x, w)", format_weights(&[shape[rank - 1], output_width])),
        3 => format!(
            "g = {}(x) y = {}(g, x)",
            choose_token("Sigmoid Relu Transpose"),
            choose_token("Mul Add MatMul")
        ),
        4 => {
            let mut perm = Vec::from_iter(0..rank);
            rng.shuffle(&mut perm);
            format!("y = Transpose(x, perm={perm:?})")
        }
        5 => format!(
            "y = Slice(x, [{}], [{}], [{axis}], [{}])",
            choose_token("0 1 -1"),
            choose_token("-1 2 99 -99"),
            choose_token("1 2 -1")
        ),
        6 => format!(
            "y = Pad(x, {pad_amounts:?}, mode=\"{}\")",
            choose_token("constant edge reflect wrap")
        ),
        7 => format!("g = Relu(x) y = Concat(x, g, x, axis={axis})"),
        8 => {
            format!("y = {}(x, [{axis}])", choose_token("ReduceMean ReduceMax ReduceSum Unsqueeze"))
        }
        9 => format!("y = {}(x, axis={axis})", choose_token("Softmax LogSoftmax Flatten")),
        10 => format!("y = Gather(x, {}, axis={axis})", choose_token("0 [-1] [1,0,1] [0,2]")),
        11 => "m = ReduceMean(x, [-1]) d = Sub(x, m) q = Pow(d, 2.0) v = ReduceMean(q, [-1]) \
               e = Add(v, 0.1) s = Sqrt(e) y = Div(d, s)"
            .into(),
        12 => format!(
            "{} y = Conv(x, w, {window})",
            format_weights(&[&[output_width, channels], &sizes[..]].concat())
        ),
        13 => format!(
            "{} y = Conv(x, w, {window}, group={channels})",
            format_weights(&[&[channels, 1], &sizes[..]].concat())
        ),
        14 => format!(
            "{} y = ConvTranspose(x, w, {window})",
            format_weights(&[&[channels, output_width], &sizes[..]].concat())
        ),
        15 => format!(
            "{} y = Conv(x, w, auto_pad=\"SAME_UPPER\")",
            format_weights(&[vec![output_width, channels], vec![3; spatial_rank]].concat())
        ),
        _ => format!(
            "y = {}(x, kernel_shape={kernel_shape:?}, {window}, ceil_mode={})",
            choose_token("MaxPool AveragePool"),
            choose_token("0 1")
        ),
    }
}
