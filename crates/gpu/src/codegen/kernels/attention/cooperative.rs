//! Attention whose two GEMMs use cooperative matrices.
//!
//! A subgroup keeps its queries and its output accumulators as matrices. The distribution of a
//! matrix's elements among threads is opaque, so the scores pass through the workgroup array
//! `staging`, as do the accumulators when they are rescaled.

use super::{AttentionKernel, AttentionTile, ScoreVector, VALUES};
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::codegen::kernels::THREAD_COUNT;
use crate::codegen::kernels::cooperative_matrix::{Fragments, MatrixRole};
use crate::codegen::kernels::shared_tile::{SharedTile, assign_tile_offsets};

/// The largest head whose matrices fit a subgroup's registers.
const MAX_HEAD_DIM: usize = 128;
/// The smallest subgroup size of any adapter. So this many threads can share a row by shuffles.
const MAX_THREADS_PER_ROW: usize = 4;
/// The accumulators are rescaled only when a score exceeds `row_max` by this much, which is rare.
/// Weights then reach e⁸, well within the range of `f16`.
const RESCALE_THRESHOLD: &str = "8.0";

#[derive(Clone, Copy)]
struct Variant {
    subgroup_count: usize,
    /// The rows of matrices of one subgroup.
    matrix_rows: usize,
    /// The keys of a tile, in matrices.
    key_matrices: usize,
}

/// Fastest first.
const VARIANTS: [Variant; 1] = [Variant { subgroup_count: 4, matrix_rows: 1, key_matrices: 2 }];

struct CooperativeAttention<'a> {
    kernel: &'a AttentionKernel<'a>,
    fragments: Fragments,
    matrix_rows: usize,
    /// Its `key_count` is also the width of `staging`.
    tile: AttentionTile,
}

/// The applicable variants, fastest first.
pub(super) fn generate_variants(
    kernel: &AttentionKernel<'_>,
) -> impl Iterator<Item = (ShaderBuilder, AttentionTile)> {
    let (qk_head_dim, v_head_dim) = (kernel.sizes.qk_head_dim, kernel.sizes.v_head_dim);
    let is_applicable = kernel.op.allows_fp16 && qk_head_dim.max(v_head_dim) <= MAX_HEAD_DIM;
    VARIANTS.into_iter().filter(move |_| is_applicable).filter_map(move |variant| {
        let Variant { subgroup_count, matrix_rows, key_matrices } = variant;
        let fragments = Fragments::new(kernel.capabilities, subgroup_count)?;
        let key_count = key_matrices * fragments.size;
        let tile = AttentionTile {
            query_count: subgroup_count * matrix_rows * fragments.size,
            key_count,
            column_count: v_head_dim.next_multiple_of(key_count),
        };
        let attention = CooperativeAttention { kernel, fragments, matrix_rows, tile };
        let is_supported = fragments.thread_count <= THREAD_COUNT
            && (1..=MAX_THREADS_PER_ROW).contains(&attention.threads_per_row());
        is_supported.then(|| (attention.generate_shader(), tile))
    })
}

/// Lists of matrices are in column-major order throughout.
impl CooperativeAttention<'_> {
    fn threads_per_row(&self) -> usize {
        self.fragments.thread_count / self.tile.query_count
    }

    /// In `vec4`s, padded to avoid bank conflicts.
    fn staging_stride(&self) -> usize {
        self.tile.key_count / 4 + 1
    }

    /// The WGSL index, within the thread's row of `staging`, of each vector that it processes.
    fn list_vectors(&self) -> impl Iterator<Item = String> + use<> {
        let threads_per_row = self.threads_per_row();
        let vector_count = self.tile.key_count / 4 / threads_per_row;
        (0..vector_count)
            .map(move |index| format!("(thread % {threads_per_row}u * {vector_count}u + {index}u)"))
    }

    fn format_staged(&self, vector: &str) -> String {
        format!("staging[thread_row * {}u + {vector}]", self.staging_stride())
    }

    /// The first row of the subgroup's matrix row `index`.
    fn format_first_row(&self, index: usize) -> String {
        format!("(part * {}u + {index}u) * {}u", self.matrix_rows, self.fragments.size)
    }

    /// The pointer and stride arguments for the subgroup's matrix `index` in `staging`.
    fn format_staging_arguments(&self, index: usize) -> String {
        let (row, stride) =
            (self.format_first_row(index % self.matrix_rows), self.staging_stride());
        let column = index / self.matrix_rows * self.fragments.size / 4;
        format!("&staging[{row} * {stride}u + {column}u], {stride}u")
    }

    fn emit_stage(&self, shader: &mut ShaderBuilder, matrices: &[String]) {
        for (index, matrix) in matrices.iter().enumerate() {
            emit!(shader, "coopStoreT({matrix}, {});", self.format_staging_arguments(index));
        }
        shader.emit_barrier();
    }

    /// Loads the subgroup's matrices of a tile of queries or weights, which was just written.
    fn emit_lhs_loads(&self, shader: &mut ShaderBuilder, tile: &SharedTile) -> Vec<String> {
        shader.clear_cse_table();
        let mut matrices = Vec::new();
        for k in (0..tile.k_len).step_by(self.fragments.size) {
            for row in (0..self.matrix_rows).map(|index| self.format_first_row(index)) {
                matrices.push(self.fragments.emit_load(shader, tile, MatrixRole::A, &row, k));
            }
        }
        matrices
    }

    fn emit_multiply(
        &self,
        shader: &mut ShaderBuilder,
        lhs: &[String],
        rhs: &SharedTile,
        accumulators: &[String],
    ) {
        let starts = || (0..).step_by(self.fragments.size);
        for (k, lhs) in starts().zip(lhs.chunks(self.matrix_rows)) {
            for (column, accumulators) in starts().zip(accumulators.chunks(self.matrix_rows)) {
                let b =
                    self.fragments.emit_load(shader, rhs, MatrixRole::B, &format!("{column}u"), k);
                for (a, acc) in lhs.iter().zip(accumulators) {
                    emit!(shader, "{acc} = coopMultiplyAdd({a}, {b}, {acc});");
                }
            }
        }
    }

    /// Combines `variable` among the threads that share a row.
    fn emit_row_all_reduce(
        &self,
        shader: &mut ShaderBuilder,
        variable: &str,
        combine: fn(&str, &str) -> String,
    ) {
        for bit in (0..self.threads_per_row().ilog2()).map(|exponent| 1 << exponent) {
            let other = format!("subgroupShuffleXor({variable}, {bit}u)");
            emit!(shader, "{variable} = {};", combine(variable, &other));
        }
    }

    /// Turns the staged dot products into the tile `weights`. It declares the row's `rescale`
    /// factor, and sets `needs_rescale` if that is not 1.
    fn emit_softmax(&self, shader: &mut ShaderBuilder, weights: &SharedTile) {
        let emit_scores = |vector: String| {
            let (dots, first_key) = (self.format_staged(&vector), format!("{vector} * 4u"));
            let variable = shader.emit_var(&format!(
                "compute_scores(batch, row + thread_row, key + {first_key}, {dots})"
            ));
            ScoreVector { variable, query: "thread_row".into(), first_key }
        };
        let scores: Vec<_> = self.list_vectors().map(emit_scores).collect();
        self.kernel.emit_band_mask(shader, self.tile, &scores);
        let maxima = scores[1..].iter().fold(scores[0].variable.clone(), |maxima, scores| {
            format!("max({maxima}, {})", scores.variable)
        });
        let tile_max = shader.emit_var(&format!("max_component({maxima})"));
        self.emit_row_all_reduce(shader, &tile_max, |lhs, rhs| format!("max({lhs}, {rhs})"));
        // In the first tile the accumulators are zero, and need no rescaling.
        emit!(
            shader,
            "var rescale = 1.0;\nif {tile_max} > row_max + {RESCALE_THRESHOLD} {{\n\
             rescale = exp(row_max - {tile_max});\nrow_max = {tile_max};\nrow_sum *= rescale;\n\
             if key != key_first {{ needs_rescale = 1u; }}\n}}"
        );
        for (vector, scores) in self.list_vectors().zip(scores) {
            let weight = shader.emit_let(format!("exp({} - row_max)", scores.variable));
            emit!(
                shader,
                "row_sum += dot({weight}, vec4(1.0));\ntiles[thread_row * {}u + {vector}] = vec4<f16>({weight});",
                weights.row_stride()
            );
        }
    }

    /// Multiplies each row of `accumulators`, which fill `staging`, by its `rescale`.
    fn emit_rescale(&self, shader: &mut ShaderBuilder, accumulators: &[String]) {
        self.emit_stage(shader, accumulators);
        self.list_vectors()
            .for_each(|vector| emit!(shader, "{} *= rescale;", self.format_staged(&vector)));
        shader.emit_barrier();
        let size = self.fragments.size;
        for (index, acc) in accumulators.iter().enumerate() {
            let arguments = self.format_staging_arguments(index);
            emit!(shader, "{acc} = coopLoadT<coop_mat{size}x{size}<f32, C>>({arguments});");
        }
        shader.emit_barrier();
    }

    fn generate_shader(&self) -> ShaderBuilder {
        let Self { kernel, fragments, tile, .. } = *self;
        let AttentionTile { query_count, key_count, column_count } = tile;
        let qk_head_dim = kernel.sizes.qk_head_dim.next_multiple_of(key_count);
        let mut shader = kernel.start_shader(fragments.thread_count, tile);
        let weights = SharedTile::new(query_count, key_count, true, true);
        // The queries pass through the memory of the weights.
        let queries = kernel.attach_operand(&mut shader, 0, weights.clone());
        let mut keys = kernel.attach_operand(
            &mut shader,
            1,
            SharedTile::new(key_count, qk_head_dim, true, true),
        );
        let mut values = kernel.attach_operand(
            &mut shader,
            VALUES,
            SharedTile::new(column_count, key_count, true, true),
        );
        let keys_offset = weights.vector_count().max(queries.vector_count());
        shader.declare_shared(
            "tiles",
            "vec4<f16>",
            assign_tile_offsets([&mut keys, &mut values], keys_offset),
        );
        shader.declare_shared("staging", "vec4<f32>", query_count * self.staging_stride());
        shader.declare_global("var<workgroup> needs_rescale: u32;");
        shader.workgroup_bytes += 16;
        fragments.emit_prologue(&mut shader);
        emit!(
            shader,
            "let base = 0u;\nlet thread_row = thread / {}u;\nneeds_rescale = 0u;\n\
             var row_max = lowest_visible_score();\nvar row_sum = 0.0;",
            self.threads_per_row()
        );

        let first_keys = keys.emit_prefetch(&mut shader, "key_first", "0u");
        let prefetch_queries =
            |k: usize| queries.emit_prefetch(&mut shader, "row", &format!("{k}u"));
        let query_chunks: Vec<_> =
            (0..qk_head_dim).step_by(key_count).map(prefetch_queries).collect();
        keys.emit_store(&mut shader, &first_keys);
        let mut query_matrices = Vec::new();
        for vectors in query_chunks {
            shader.emit_barrier();
            queries.emit_store(&mut shader, &vectors);
            shader.emit_barrier();
            query_matrices.extend(self.emit_lhs_loads(&mut shader, &queries));
        }
        let staged_count = key_count / fragments.size * self.matrix_rows;
        let output: Vec<_> = (0..column_count / key_count * staged_count)
            .map(|_| fragments.emit_accumulator(&mut shader))
            .collect();

        // Matrix loads from the tiles alternate with the threads' stores, with a barrier between.
        let header = format!("for (var key = key_first; key < key_end; key += {key_count}u)");
        shader.emit_block(&header, |shader| {
            let next_keys = keys.emit_prefetch(shader, &format!("key + {key_count}u"), "0u");
            let current_values = values.emit_prefetch(shader, "0u", "key");
            let dots: Vec<_> =
                (0..staged_count).map(|_| fragments.emit_accumulator(shader)).collect();
            self.emit_multiply(shader, &query_matrices, &keys, &dots);
            self.emit_stage(shader, &dots);
            self.emit_softmax(shader, &weights);
            keys.emit_store(shader, &next_keys);
            values.emit_store(shader, &current_values);
            shader.emit_block("if workgroupUniformLoad(&needs_rescale) == 1u", |shader| {
                shader.emit_line("needs_rescale = 0u;");
                output
                    .chunks(staged_count)
                    .for_each(|accumulators| self.emit_rescale(shader, accumulators));
            });
            let weight_matrices = self.emit_lhs_loads(shader, &weights);
            self.emit_multiply(shader, &weight_matrices, &values, &output);
        });

        self.emit_row_all_reduce(&mut shader, "row_sum", |lhs, rhs| format!("{lhs} + {rhs}"));
        for (column, accumulators) in (0..).step_by(key_count).zip(output.chunks(staged_count)) {
            shader.emit_barrier();
            self.emit_stage(&mut shader, accumulators);
            for vector in self.list_vectors() {
                let acc = self.format_staged(&vector);
                emit!(
                    shader,
                    "store_result(batch, row + thread_row, {column}u + {vector} * 4u, {acc}, row_sum, row_max);"
                );
            }
        }
        shader
    }
}
