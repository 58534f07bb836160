//! Rotary position embeddings (RoPE).

use pulsenn_graph::{Builder, Op, Result, Value, ensure};

use super::attention::{merge_heads, split_heads};
use super::indexing::read_indices;
use crate::import::NodeContext;

/// The cosines and sines of the rotation angles.
pub(super) struct RotaryTables {
    pub cos: Value,
    pub sin: Value,
    /// Whether the elements of a pair are adjacent, instead of one in each half of the head.
    pub is_interleaved: bool,
}

impl RotaryTables {
    /// Reads inputs `cos_index` and `cos_index + 1` of a `RotaryEmbedding` node, truncated to its
    /// `rotary_embedding_dim`.
    pub fn from_node(
        builder: &mut Builder,
        node: &NodeContext<'_>,
        cos_index: usize,
    ) -> Result<Self> {
        let mut read_table = |index: usize| {
            let (table, shape) = node.input_with_min_rank(builder, index, 2)?;
            match node.int_attr("rotary_embedding_dim")?.unwrap_or(0) {
                0 => Ok(table),
                rotary_dim => builder.slice(table, shape.len() - 1, 0, rotary_dim / 2),
            }
        };
        Ok(Self {
            cos: read_table(cos_index)?,
            sin: read_table(cos_index + 1)?,
            is_interleaved: node.bool_attr_or("interleaved", false)?,
        })
    }

    /// Rotates the leading pairs of each head of `x`, which is `[batch, heads, sequence, head_dim]`.
    /// The tables are `[batch, sequence, pairs]`, or `[max_position, pairs]` with `position_ids`.
    pub fn rotate_heads(
        &self,
        builder: &mut Builder,
        x: Value,
        position_ids: Option<Value>,
    ) -> Result<Value> {
        let mut gather_rows = |table: Value| {
            let rows = position_ids
                .map_or(Ok(table), |ids| builder.add(Op::Gather { axis: 0 }, &[table, ids]))?;
            let ty = builder.ty(rows);
            ensure!(ty.rank() == 3, "expected angles of shape [batch, sequence, pairs], got {ty}");
            builder.unsqueeze(rows, 1)
        };
        let (cos, sin) = (gather_rows(self.cos)?, gather_rows(self.sin)?);
        let (pair_count, head_dim) = (builder.shape(cos)[3].clone(), builder.shape(x)[3].clone());
        let rotary_dim = &pair_count * 2;
        let (pair_axis, pair_shape) = match self.is_interleaved {
            true => (4, [pair_count, 2.into()]),
            false => (3, [2.into(), pair_count]),
        };
        let pairs = builder.slice(x, 3, 0, &rotary_dim)?;
        let pairs = builder.reshape_axes(pairs, 3..4, pair_shape)?;
        let factors = [builder.unsqueeze(cos, pair_axis)?, builder.unsqueeze(sin, pair_axis)?];
        let rotated = builder.rotate_pairs(pairs, factors, pair_axis)?;
        let rotated = builder.reshape_axes(rotated, 3..5, [&rotary_dim])?;
        let unrotated = builder.slice(x, 3, &rotary_dim, head_dim - &rotary_dim)?;
        builder.concat(&[rotated, unrotated], 3)
    }
}

pub(super) fn convert_rotary_embedding(
    builder: &mut Builder,
    node: &NodeContext<'_>,
) -> Result<Value> {
    let (x, shape) = node.input_with_min_rank(builder, 0, 3)?;
    let head_count = if shape.len() == 3 { node.positive_attr("num_heads")? } else { None };
    let x = split_heads(builder, x, head_count)?;
    let position_ids = node.has_input(3).then(|| read_indices(builder, node, 3)).transpose()?;
    let rotated =
        RotaryTables::from_node(builder, node, 1)?.rotate_heads(builder, x, position_ids)?;
    merge_heads(builder, rotated, shape.len())
}
