//! Cooperative matrices (tensor cores) with `f16` operands and `f32` accumulators.

use super::shared_tile::SharedTile;
use crate::Capabilities;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::device::device_error;

/// The adapter's cooperative matrices, as one kernel uses them.
#[derive(Clone, Copy)]
pub(super) struct Fragments {
    /// The rows and the columns of one matrix.
    pub size: usize,
    /// The subgroups that the work is partitioned among.
    pub subgroup_count: usize,
    /// The workgroup size that gives `subgroup_count` subgroups of the largest size. If the driver
    /// chooses smaller ones, the surplus subgroups duplicate the work.
    pub thread_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MatrixRole {
    A,
    B,
}

impl Fragments {
    /// Returns `None` if the adapter has no cooperative matrices.
    pub fn new(capabilities: Capabilities, subgroup_count: usize) -> Option<Self> {
        let thread_count = capabilities.max_subgroup_size? * subgroup_count;
        Some(Self { size: capabilities.cooperative_matrix_size?, subgroup_count, thread_count })
    }

    /// Declares `part`, the subgroup's index in the partition. A cooperative operation is undefined
    /// in a partial subgroup, so the run fails if there is one.
    pub fn emit_prologue(self, shader: &mut ShaderBuilder) {
        let error = device_error("the driver launched a partial subgroup for cooperative matrices");
        shader.emit_check("shuffle_width == 1u", error);
        emit!(shader, "let part = subgroup % {}u;", self.subgroup_count);
    }

    /// Declares a zeroed accumulator.
    pub fn emit_accumulator(self, shader: &mut ShaderBuilder) -> String {
        shader.emit_var(&format!("coop_mat{0}x{0}<f32, C>()", self.size))
    }

    /// Loads the matrix of `tile` that starts at the WGSL index `outer` and at `k`.
    pub fn emit_load(
        self,
        shader: &mut ShaderBuilder,
        tile: &SharedTile,
        role: MatrixRole,
        outer: &str,
        k: usize,
    ) -> String {
        let (size, offset, stride) = (self.size, tile.offset, tile.row_stride());
        let is_row_major = tile.is_k_major == (role == MatrixRole::A);
        let function = if is_row_major { "coopLoadT" } else { "coopLoad" };
        let index = match tile.is_k_major {
            true => format!("({outer}) * {stride}u + {}u", k / 4),
            false => format!("{}u + ({outer}) / 4u", k * stride),
        };
        shader.emit_let(format!(
            "{function}<coop_mat{size}x{size}<f16, {role:?}>>(&tiles[base + {offset}u + {index}], {stride}u)"
        ))
    }
}
