//! The rule for scatters with an index for every element, as exporters write a slice assignment.

use pulsenn_graph::op::Binary;
use pulsenn_graph::{Bindings, Graph, Node};

use super::framewise::AxisTarget;
use super::interval::Interval;
use super::range_analysis::RangeAnalysis;
use super::{ReceptiveField, RuleFailure, RuleResult, StreamAnalysis, StreamRule};
use crate::Result;
use crate::error::Reason;

/// A scatter writes frame `i` of its updates to frame `start + i` of its data.
pub(super) struct ScatterRegion {
    /// The time axis of the data.
    data_axis: usize,
    /// The time axis of the indices and of the updates.
    index_axis: usize,
    start: i64,
}

impl StreamAnalysis {
    /// For a scatter that writes each frame of its updates to the same frame of its data.
    pub(super) fn match_scatter(&mut self, node: &Node) -> RuleResult {
        let region = self.find_scatter_region(node).ok_or(Reason::UnboundedIndices)?;
        let [data_len, index_len] =
            [0, 1].map(|operand| &self.time_axes(node.inputs[operand])[0].len);
        if region.start > 0 || data_len != index_len {
            return Err(RuleFailure::NeedsSlicing(region));
        }
        let targets = vec![vec![AxisTarget { axis: region.data_axis, outer_len: 1 }]; 3];
        let rule = StreamRule::Scatter { time_component: region.data_axis };
        let mut matched = self.match_with_targets(node, rule, &targets, &[])?;
        // A step reads the index components separately.
        let components = self.split_scatter_indices(node.inputs[1]).unwrap_or_default();
        matched
            .info
            .dependencies
            .extend(self.list_all_dependencies(&components, ReceptiveField::identity())?);
        Ok(matched)
    }

    fn find_scatter_region(&self, node: &Node) -> Option<ScatterRegion> {
        let [[data_time], [index_time], [update_time]] =
            [0, 1, 2].map(|operand| self.time_axes(node.inputs[operand]))
        else {
            return None;
        };
        if (update_time.axis, update_time.outer_len, index_time.outer_len)
            != (index_time.axis, 1, 1)
            || index_time.len.rate != data_time.len.rate
        {
            return None;
        }
        let time_component = *self.split_scatter_indices(node.inputs[1])?.get(data_time.axis)?;
        let position = Interval::index(1, [0.0; 2]);
        let index =
            RangeAnalysis::new(self).compute_interval(time_component, [position, Interval::ANY]);
        let start = (index - position).as_constant().filter(|&start| start >= 0.0)? as i64;
        Some(ScatterRegion { data_axis: data_time.axis, index_axis: index_time.axis, start })
    }
}

/// Rewrites scatter `node_index` to operate only on `region` of its data, and concatenates the
/// frames before and after that region to its output.
pub(super) fn slice_scatter(
    analysis: &StreamAnalysis,
    node_index: usize,
    region: &ScatterRegion,
) -> Result<Graph> {
    let &ScatterRegion { data_axis, index_axis, start } = region;
    let scatter = &analysis.graph.nodes()[node_index];
    let components = analysis.split_scatter_indices(scatter.inputs[1]).unwrap_or_default();
    Ok(analysis.graph.rebuild(&Bindings::new(), |builder, node, value_map| {
        if !std::ptr::eq(node, scatter) {
            return Ok(None);
        }
        let [data, indices, updates] =
            [0, 1, 2].map(|operand| value_map[node.inputs[operand].index()]);
        let data_len = builder.shape(data)[data_axis].clone();
        let region_len = builder.shape(indices)[index_axis].clone();
        let mut components: Vec<_> =
            components.iter().map(|value| value_map[value.index()]).collect();
        components[data_axis] =
            builder.binary_scalar(Binary::Sub, components[data_axis], start as f64)?;
        let indices = builder.concat(&components, builder.ty(indices).rank() - 1)?;
        let region_data = builder.slice(data, data_axis, start, &region_len)?;
        let parts = [
            builder.slice(data, data_axis, 0, start)?,
            builder.add(node.op.clone(), &[region_data, indices, updates])?,
            builder.slice(data, data_axis, &region_len + start, data_len - &region_len - start)?,
        ];
        Ok(Some(vec![builder.concat(&parts, data_axis)?]))
    })?)
}
