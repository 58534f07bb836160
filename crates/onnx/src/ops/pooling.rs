//! Pooling operators.

use pulsenn_graph::op::{Binary, PadMode, Reduction};
use pulsenn_graph::{Builder, Error, Result, Value};

use super::arithmetic::with_compute_dtype;
use super::reduction::{build_p_norm, read_norm_order};
use super::sliding_window::SlidingWindow;
use super::unpooling::build_max_pool_indices;
use super::{Operator, multi_output, single_output};
use crate::import::NodeContext;

pub(super) const OPERATORS: &[Operator] = &[
    multi_output(
        "MaxPool",
        1,
        "auto_pad ceil_mode dilations kernel_shape pads storage_order strides",
        convert_max_pool,
    ),
    single_output(
        "AveragePool",
        1,
        "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
        convert_average_pool,
    ),
    single_output(
        "LpPool",
        1,
        "auto_pad ceil_mode dilations kernel_shape p pads strides",
        |builder, node| {
            let (x, window) = SlidingWindow::from_pool_node(builder, node)?;
            build_p_norm(builder, x, read_norm_order(node)?, |builder, x| {
                window.build_pool(builder, Reduction::Sum, x, 0.0)
            })
        },
    ),
    single_output("GlobalAveragePool", 1, "", |builder, node| {
        reduce_spatial_axes(builder, Reduction::Mean, node.input(0)?)
    }),
    single_output("GlobalMaxPool", 1, "", |builder, node| {
        reduce_spatial_axes(builder, Reduction::Max, node.input(0)?)
    }),
    single_output("GlobalLpPool", 1, "p", |builder, node| {
        build_p_norm(builder, node.input(0)?, read_norm_order(node)?, |builder, x| {
            reduce_spatial_axes(builder, Reduction::Sum, x)
        })
    }),
];

fn convert_max_pool(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Vec<Value>> {
    let (x, window) = SlidingWindow::from_pool_node(builder, node)?;
    let mut results = vec![window.build_pool(builder, Reduction::Max, x, f64::NEG_INFINITY)?];
    let is_column_major = node.bool_attr_or("storage_order", false)?;
    results.extend(
        node.has_output(1)
            .then(|| build_max_pool_indices(builder, &window, x, is_column_major))
            .transpose()?,
    );
    Ok(results)
}

fn convert_average_pool(builder: &mut Builder, node: &NodeContext<'_>) -> Result<Value> {
    let (mut x, mut window) = SlidingWindow::from_pool_node(builder, node)?;
    if node.bool_attr_or("count_include_pad", false)? {
        let mut axes = window.ceil_padding.iter().zip(&window.dilations);
        if axes.any(|(ceil_padding, &dilation)| dilation > 1 && !ceil_padding.is(0)) {
            return Err(Error::unsupported(
                "count_include_pad is not implemented for a dilated window that ceil_mode extends past the padding, where implementations disagree on the divisor",
            ));
        }
        for (axis, pads) in window.pads.iter_mut().enumerate() {
            let [before, after] = std::mem::replace(pads, [0.into(), 0.into()]);
            x = builder.pad(x, axis + 2, before, after, PadMode::Constant(0.0))?;
        }
    }
    if window.pads.iter().flatten().chain(&window.ceil_padding).all(|amount| amount.is(0)) {
        return window.build_pool(builder, Reduction::Mean, x, 0.0);
    }
    with_compute_dtype(builder, x, |builder, x| {
        let plane = builder.ty(x).with_axis(0, 1).with_axis(1, 1);
        let ones = builder.full(plane.dtype, &plane.shape, 1.0)?;
        let sums = window.build_pool(builder, Reduction::Sum, x, 0.0)?;
        let counts = window.build_pool(builder, Reduction::Sum, ones, 0.0)?;
        builder.binary(Binary::Div, sums, counts)
    })
}

fn reduce_spatial_axes(builder: &mut Builder, reduction: Reduction, x: Value) -> Result<Value> {
    builder.reduce(reduction, x, &Vec::from_iter(2..builder.ty(x).rank()))
}
