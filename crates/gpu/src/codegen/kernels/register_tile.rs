//! The accumulators of one thread in a GEMM without cooperative matrices.

use super::shared_tile::SharedTile;
use crate::codegen::builder::{ShaderBuilder, emit};

/// The threads of a workgroup as a grid over M and N. Each takes 4 x 4 blocks of the result.
#[derive(Clone, Copy)]
pub(super) struct ThreadGrid {
    pub m: usize,
    pub n: usize,
}

impl ThreadGrid {
    /// Declares `thread_m` and `thread_n`. Consecutive threads lie along N.
    pub fn emit_coordinates(self, shader: &mut ShaderBuilder) {
        emit!(shader, "let thread_m = thread / {0}u;\nlet thread_n = thread % {0}u;", self.n);
    }

    /// The row of the tile that is the thread's row `index`.
    pub fn format_row(self, index: impl std::fmt::Display) -> String {
        format!("(thread_m * 4u + u32({index}) / 4u * {}u + u32({index}) % 4u)", self.m * 4)
    }

    /// The column of the tile at which the thread's vector `index` starts.
    pub fn format_column(self, index: usize) -> String {
        format!("(thread_n * 4u + {}u)", index * self.n * 4)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Multiplication {
    F32,
    I32,
    /// Each element of the tiles packs four int8s along K.
    PackedInt8,
}

pub(super) struct RegisterTile {
    grid: ThreadGrid,
    multiplication: Multiplication,
    /// By row, the `vec4` variables that each hold four adjacent columns.
    pub rows: Vec<Vec<String>>,
}

impl RegisterTile {
    /// Declares the thread's zeroed accumulators of a workgroup's `m` x `n` tile.
    pub fn new(
        shader: &mut ShaderBuilder,
        grid: ThreadGrid,
        multiplication: Multiplication,
        m: usize,
        n: usize,
    ) -> Self {
        let zero =
            if multiplication == Multiplication::F32 { "vec4<f32>()" } else { "vec4<i32>()" };
        let emit_row = |_| (0..n / grid.n / 4).map(|_| shader.emit_var(zero)).collect();
        Self { grid, multiplication, rows: (0..m / grid.m).map(emit_row).collect() }
    }

    /// Accumulates `lhs * rhs` over the K extent of `rhs`. `lhs` is read at the WGSL offset
    /// `lhs_base`, and `rhs` at `base`.
    pub fn emit_multiply(
        &self,
        shader: &mut ShaderBuilder,
        lhs: &SharedTile,
        lhs_base: &str,
        rhs: &SharedTile,
    ) {
        let header = format!("for (var k_block = 0u; k_block < {}u; k_block++)", rhs.k_len / 4);
        shader.emit_block(&header, |shader| {
            let mut emit_blocks =
                |tile: &SharedTile, base, coordinate: &str, thread_count| -> Vec<_> {
                    let starts = (0..tile.outer_len / 4).step_by(thread_count);
                    let blocks = starts.map(|start| format!("({coordinate} + {start}u)"));
                    blocks
                        .map(|block| tile.emit_block_load(shader, base, &block, "k_block"))
                        .collect()
                };
            let lhs_blocks = emit_blocks(lhs, lhs_base, "thread_m", self.grid.m);
            let rhs_blocks = emit_blocks(rhs, "base", "thread_n", self.grid.n);
            for k in 0..4 {
                for (vector_index, block) in rhs_blocks.iter().enumerate() {
                    let lanes = block.each_ref().map(|column| &*column[k]).join(", ");
                    let rhs_vector = shader.emit_let(format!("vec4({lanes})"));
                    for (row, lhs_row) in self.rows.iter().zip(lhs_blocks.iter().flatten()) {
                        let (acc, lhs_value) = (&row[vector_index], &lhs_row[k]);
                        match self.multiplication {
                            Multiplication::PackedInt8 => {
                                emit!(shader, "{acc} += dot_int8({lhs_value}, {rhs_vector});");
                            }
                            _ => emit!(shader, "{acc} += {lhs_value} * {rhs_vector};"),
                        }
                    }
                }
            }
        });
    }

    /// Calls `store_result(batch, row, column, accumulator, ..)` for every accumulator, with its
    /// row's variable from each of `row_arguments`. This overwrites all those variables.
    ///
    /// An epilogue is slow to compile, so a loop shifts the rows through one copy of it.
    pub fn emit_stores(&self, shader: &mut ShaderBuilder, row_arguments: &[&[String]]) {
        let row_count = self.rows.len();
        let header = format!("for (var row_index = 0u; row_index < {row_count}u; row_index++)");
        shader.emit_block(&header, |shader| {
            let arguments: String =
                row_arguments.iter().map(|rows| format!(", {}", rows[0])).collect();
            for (vector_index, acc) in self.rows[0].iter().enumerate() {
                let (row, column) =
                    (self.grid.format_row("row_index"), self.grid.format_column(vector_index));
                emit!(
                    shader,
                    "store_result(batch, row + {row}, column + {column}, {acc}{arguments});"
                );
            }
            let list_variables = |index: usize| {
                self.rows[index].iter().chain(row_arguments.iter().map(move |rows| &rows[index]))
            };
            for index in 1..row_count {
                for (target, source) in list_variables(index - 1).zip(list_variables(index)) {
                    emit!(shader, "{target} = {source};");
                }
            }
        });
    }
}
