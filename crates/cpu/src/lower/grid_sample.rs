//! Sampling, with the channels last so that each tap is a run of words.

use pulsenn_graph::Node;
use pulsenn_graph::op::{GridPadding, GridSample, Interpolation};
use pulsenn_kernels as kernels;
use pulsenn_plan::Address;

use super::{Lowering, row_major_order};

fn channels_last(rank: usize) -> Vec<usize> {
    let mut order = row_major_order(rank);
    order[1..].rotate_left(1);
    order
}

impl Lowering<'_> {
    pub(super) fn sample(&mut self, node: &Node, sample: GridSample) {
        let (image, shape) = (self.view(node.inputs[0]), self.shape(node.outputs[0]));
        let (batch, channels, points) = (shape[0], shape[1], shape[2..].iter().product());
        let input = self.dense(&image, &channels_last(image.shape.len()), 1);
        let mut axes = Vec::new();
        for (&coordinates, &len) in node.inputs[1..].iter().zip(&image.shape[2..]) {
            let view = self.view(coordinates);
            axes.push((len, self.dense(&view, &row_major_order(view.shape.len()), 1)));
        }
        let out = self.define(node.outputs[0], &channels_last(shape.len()));
        self.need_zeros(channels);
        let taps: usize = match sample.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Linear => 2,
            Interpolation::Cubic => 4,
        };
        let all = taps.pow(axes.len() as u32);
        let name = format!("grid_sample {}x{channels}, {all} taps", batch * points);
        let buffers: Vec<_> =
            axes.iter().map(|axis| axis.1).chain([input, out]).map(|at| at.buffer).collect();
        self.push(name, 2 * all * batch * channels * points, buffers, move |linker, _| {
            let padding_mode = match sample.padding {
                GridPadding::Zeros => kernels::PaddingMode::Zeros(linker.at(Address::ZEROS)),
                GridPadding::Border => kernels::PaddingMode::Border,
                GridPadding::ReflectAtCenters => kernels::PaddingMode::Reflection(0.0),
                GridPadding::ReflectAtEdges => kernels::PaddingMode::Reflection(0.5),
            };
            let axes = axes
                .iter()
                .map(|&(len, start)| kernels::GridAxis {
                    len,
                    coordinates_offset: linker.at(start),
                })
                .collect();
            let (input_offset, output_offset) = (linker.at(input), linker.at(out));
            let kernel = kernels::GridSample {
                taps,
                padding_mode,
                batch_size: batch,
                channels,
                point_count: points,
                axes,
                input_offset,
                output_offset,
            };
            vec![kernel.build(linker.isa).into()]
        });
    }
}
