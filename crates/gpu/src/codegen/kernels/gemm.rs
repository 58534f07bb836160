//! The tiled GEMM. Its operands are expressions, so it also runs convolutions.

use pulsenn_graph::DType;

use super::cooperative_matrix::{Fragments, MatrixRole};
use super::emit_vector_epilogue;
use super::register_tile::{Multiplication, RegisterTile, ThreadGrid};
use super::shared_tile::{OperandAxes, SharedTile, assign_tile_offsets, emit_k_loop};
use crate::Capabilities;
use crate::codegen::arithmetic::RegisterType;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::{Kernel, KernelStats};
use crate::ir::{Dispatch, GemmOp, GemmTile};

pub(super) fn generate_gemm(
    capabilities: Capabilities,
    dispatch: &Dispatch,
    op: &GemmOp,
) -> Kernel {
    let (GemmOp { axes, tile, split_len }, lhs) = (op, &dispatch.operands[0]);
    let part_count = tile.partition[0] * tile.partition[1];
    let fragments = Fragments::new(capabilities, part_count).filter(|_| tile.is_cooperative);
    let thread_count = fragments.map_or(part_count, |fragments| fragments.thread_count);
    let mut shader = ShaderBuilder::new(capabilities, thread_count);

    let operands = [("load_lhs", &axes.m, tile.m), ("load_rhs", &axes.n, tile.n)];
    let mut tiles = [0, 1].map(|index| {
        let (name, outer, outer_len) = operands[index];
        let axes = OperandAxes { batch: &axes.batch, outer, k: &axes.k };
        SharedTile::new(outer_len, tile.k, true, tile.is_cooperative).attach_operand(
            &mut shader,
            name,
            &dispatch.operands[index],
            axes,
        )
    });
    let acc_type = RegisterType::for_dtype(lhs.dtype()).wgsl_name();
    let signature =
        format!("store_result(batch: u32, row: u32, column: u32, acc: vec4<{acc_type}>)");
    shader.emit_function(&signature, |shader| {
        emit_vector_epilogue(shader, dispatch, [&axes.batch, &axes.m, &axes.n], "acc");
    });

    let (element_type, vector_bytes) =
        if tile.is_cooperative { ("f16", 8) } else { (acc_type, 16) };
    let vector_count = assign_tile_offsets(&mut tiles, 0);
    let double_buffer_bytes = 2 * vector_count * vector_bytes;
    let spare_bytes = capabilities.workgroup_bytes.saturating_sub(double_buffer_bytes);
    let cooperative =
        fragments.map(|fragments| CooperativeGemm::new(&mut shader, fragments, tile, spare_bytes));
    let is_double_buffered =
        shader.workgroup_bytes + double_buffer_bytes <= capabilities.workgroup_bytes;
    let double_buffer_offset = is_double_buffered.then_some(vector_count);
    let array_len = vector_count + double_buffer_offset.unwrap_or(0);
    shader.declare_shared("tiles", &format!("vec4<{element_type}>"), array_len);

    let [m, n, k] = [&axes.m, &axes.n, &axes.k].map(|axes| lhs.count_along(axes));
    let (split_count, batch_count) = (lhs.shape[0], lhs.count_along(&axes.batch[1..]));
    let tile_counts = [m.div_ceil(tile.m), n.div_ceil(tile.n)];
    let [m_tiles, n_tiles, batch_len, split_len, k_len] =
        [tile_counts[0], tile_counts[1], batch_count, *split_len, k]
            .map(|value| shader.add_parameter(value));
    emit!(
        shader,
        "let column = group % {n_tiles} * {}u;\nlet row = group / {n_tiles} % {m_tiles} * {}u;\n\
         let batch = group / {n_tiles} / {m_tiles};\nlet k_first = batch / {batch_len} * {split_len};\n\
         let k_end = min(k_first + {split_len}, {k_len});",
        tile.n,
        tile.m
    );
    let [lhs_tile, rhs_tile] = &tiles;
    let emit_main_loop = |shader: &mut ShaderBuilder, emit_compute: &dyn Fn(&mut ShaderBuilder)| {
        let tiles = [(lhs_tile, "row"), (rhs_tile, "column")];
        emit_k_loop(shader, &tiles, "k_first".."k_end", double_buffer_offset, emit_compute);
    };
    if let Some(cooperative) = cooperative {
        let accumulators = cooperative.emit_accumulators(&mut shader);
        emit_main_loop(&mut shader, &|shader| {
            cooperative.emit_multiply(shader, lhs_tile, rhs_tile, &accumulators)
        });
        cooperative.emit_stores(&mut shader, &accumulators);
    } else {
        let grid = ThreadGrid { m: tile.partition[0], n: tile.partition[1] };
        grid.emit_coordinates(&mut shader);
        let multiplication =
            if lhs.dtype() == DType::F32 { Multiplication::F32 } else { Multiplication::I32 };
        let accumulators = RegisterTile::new(&mut shader, grid, multiplication, tile.m, tile.n);
        emit_main_loop(&mut shader, &|shader| {
            accumulators.emit_multiply(shader, lhs_tile, "base", rhs_tile)
        });
        accumulators.emit_stores(&mut shader, &[]);
    }
    shader.into_kernel(KernelStats::for_compute_bound(
        format!(
            "gemm {batch_count}x{m}x{k}x{n} {element_type} {}x{}x{}/{split_count}",
            tile.m, tile.n, tile.k
        ),
        [2, batch_count, m, k, n].into_iter().map(|factor| factor as u64).product(),
        split_count * batch_count * tile_counts[0] * tile_counts[1],
    ))
}

/// The cooperative-matrix form of a GEMM tile. The distribution of a matrix's elements among threads
/// is opaque, so the accumulators reach the epilogue through the workgroup array `staging`.
#[derive(Clone, Copy)]
struct CooperativeGemm {
    fragments: Fragments,
    /// The subgroups along N.
    parts_n: usize,
    /// The rows and the columns of one subgroup.
    part_shape: [usize; 2],
    /// The columns that a subgroup stages at once, for one row of matrices.
    staged_columns: usize,
}

impl CooperativeGemm {
    /// Stages two matrices per subgroup if they fit `spare_bytes`, the workgroup memory that
    /// double-buffered operand tiles leave, and else one.
    fn new(
        shader: &mut ShaderBuilder,
        fragments: Fragments,
        tile: &GemmTile,
        spare_bytes: usize,
    ) -> Self {
        let part_shape = [tile.m / tile.partition[0], tile.n / tile.partition[1]];
        let staged_columns = part_shape[1].min(2 * fragments.size);
        let mut gemm = Self { fragments, parts_n: tile.partition[1], part_shape, staged_columns };
        let row_count = fragments.subgroup_count * fragments.size;
        if row_count * gemm.row_stride() * size_of::<[f32; 4]>() > spare_bytes {
            gemm.staged_columns = fragments.size;
        }
        shader.declare_shared("staging", "vec4<f32>", row_count * gemm.row_stride());
        gemm
    }

    /// In `vec4`s, padded to avoid bank conflicts.
    fn row_stride(self) -> usize {
        self.staged_columns / 4 + 2
    }

    /// The first row and column of the subgroup with the WGSL index `part`.
    fn format_origin(self, part: &str) -> [String; 2] {
        let (parts_n, [rows, columns]) = (self.parts_n, self.part_shape);
        [format!("{part} / {parts_n}u * {rows}u"), format!("{part} % {parts_n}u * {columns}u")]
    }

    /// Declares the subgroup's accumulators, in row-major order.
    fn emit_accumulators(self, shader: &mut ShaderBuilder) -> Vec<String> {
        self.fragments.emit_prologue(shader);
        let matrix_count = self.part_shape[0] * self.part_shape[1] / self.fragments.size.pow(2);
        (0..matrix_count).map(|_| self.fragments.emit_accumulator(shader)).collect()
    }

    fn emit_multiply(
        self,
        shader: &mut ShaderBuilder,
        lhs: &SharedTile,
        rhs: &SharedTile,
        accumulators: &[String],
    ) {
        let (size, [row, column]) = (self.fragments.size, self.format_origin("part"));
        let per_row = self.part_shape[1] / size;
        for k in (0..lhs.k_len).step_by(size) {
            for (index, acc) in accumulators.iter().enumerate() {
                let row = format!("{row} + {}u", index / per_row * size);
                let column = format!("{column} + {}u", index % per_row * size);
                let a = self.fragments.emit_load(shader, lhs, MatrixRole::A, &row, k);
                let b = self.fragments.emit_load(shader, rhs, MatrixRole::B, &column, k);
                emit!(shader, "{acc} = coopMultiplyAdd({a}, {b}, {acc});");
            }
        }
    }

    /// Passes all accumulators to `store_result`. An epilogue is slow to compile, so it is in a loop.
    fn emit_stores(self, shader: &mut ShaderBuilder, accumulators: &[String]) {
        let Fragments { size, subgroup_count, thread_count } = self.fragments;
        let (staged_columns, stride) = (self.staged_columns, self.row_stride());
        let rounds = accumulators.chunks(staged_columns / size);
        let emit_stage = |shader: &mut ShaderBuilder, accumulators: &[String]| {
            for (index, acc) in accumulators.iter().enumerate() {
                let pointer =
                    format!("&staging[part * {}u + {}u]", size * stride, index * size / 4);
                emit!(shader, "coopStoreT({acc}, {pointer}, {stride}u);");
            }
        };
        let emit_drain = |shader: &mut ShaderBuilder| {
            shader.emit_barrier();
            let (vectors_per_row, rounds_per_row) =
                (staged_columns / 4, self.part_shape[1] / staged_columns);
            let vector_count = subgroup_count * size * vectors_per_row;
            let [part_row, part_column] = self.format_origin(&format!("staged_row / {size}u"));
            let emit_body = |shader: &mut ShaderBuilder| {
                emit!(
                    shader,
                    "let staged_row = (first + thread) / {vectors_per_row}u % {}u;\n\
                     let vector = thread % {vectors_per_row}u;\n\
                     store_result(batch, row + {part_row} + round / {rounds_per_row}u * {size}u + staged_row % {size}u, \
                     column + {part_column} + round % {rounds_per_row}u * {staged_columns}u + vector * 4u, \
                     staging[staged_row * {stride}u + vector]);",
                    subgroup_count * size
                );
            };
            let header =
                format!("for (var first = 0u; first < {vector_count}u; first += {thread_count}u)");
            shader.emit_block(&header, emit_body);
        };
        shader.emit_block(
            &format!("for (var round = 0u; round < {}u; round++)", rounds.len()),
            |shader| {
                shader.emit_barrier();
                for (round, accumulators) in rounds.enumerate() {
                    shader.emit_block(&format!("if round == {round}u"), |shader| {
                        emit_stage(shader, accumulators)
                    });
                }
                emit_drain(shader);
            },
        );
    }
}
