//! Tiles of GEMM operands in workgroup memory, and the K loop that streams them.

use std::ops::Range;

use crate::codegen::arithmetic::RegisterType;
use crate::codegen::builder::{ShaderBuilder, emit};
use crate::ir::Expression;

/// A tile of one operand in `tiles`, a workgroup array of `vec4`s. It keeps the operand's memory
/// order, so that global loads and workgroup stores are both vectors.
#[derive(Clone)]
pub(super) struct SharedTile {
    /// The WGSL function `(batch, outer, k)` that loads one vector from the operand.
    loader: String,
    /// Whether that returns eight `f16`s as their bits.
    loads_fp16_bits: bool,
    /// Whether the vectors lie along K. Otherwise they lie along the outer dimension.
    pub is_k_major: bool,
    /// Its extent along M or N.
    pub outer_len: usize,
    pub k_len: usize,
    /// Whether it holds `f16`s for cooperative matrices.
    pub is_fp16: bool,
    /// Its index in `tiles`.
    pub offset: usize,
}

/// The axes of an operand that each index of its loader ranges over.
#[derive(Clone, Copy)]
pub(super) struct OperandAxes<'a> {
    pub batch: &'a [usize],
    pub outer: &'a [usize],
    pub k: &'a [usize],
}

/// Emits the function `name(batch, outer, k)`, which returns the four adjacent elements of `operand`
/// along K or the outer dimension, or zeros out of range.
pub(super) fn emit_vector_loader(
    shader: &mut ShaderBuilder,
    name: &str,
    operand: &Expression,
    axes: OperandAxes<'_>,
    is_k_major: bool,
) {
    let ty = RegisterType::for_dtype(operand.dtype()).wgsl_name();
    let signature = format!("{name}(batch: u32, outer: u32, k: u32) -> vec4<{ty}>");
    shader.emit_function(&signature, |shader| {
        let groups = [("batch", axes.batch), ("outer", axes.outer), ("k", axes.k)];
        let point = shader.emit_point(&operand.shape, &groups);
        let points = shader.emit_lanes(&point, 1 + usize::from(is_k_major), 4);
        let lanes: Vec<_> =
            points.iter().map(|point| shader.emit_element_or_zero(operand, point)).collect();
        emit!(shader, "return vec4({});", lanes.join(", "));
    });
}

impl SharedTile {
    /// A tile without a loader, which the kernel fills itself.
    pub fn new(outer_len: usize, k_len: usize, is_k_major: bool, is_fp16: bool) -> Self {
        let loader = String::new();
        Self { loader, loads_fp16_bits: false, is_k_major, outer_len, k_len, is_fp16, offset: 0 }
    }

    /// Makes this a tile of `operand`, in that operand's memory order, and emits its loader `name`.
    pub fn attach_operand(
        mut self,
        shader: &mut ShaderBuilder,
        name: &str,
        operand: &Expression,
        axes: OperandAxes<'_>,
    ) -> Self {
        self.loader = name.into();
        self.is_k_major = operand.innermost_axis().is_none_or(|axis| axes.k.contains(&axis));
        let vector_axes = if self.is_k_major { axes.k } else { axes.outer };
        let vector_axis = vector_axes.iter().rfind(|&&axis| operand.shape[axis] > 1);
        let pairs =
            vector_axis.filter(|_| self.is_fp16).and_then(|&axis| operand.as_fp16_pairs(axis));
        self.loads_fp16_bits = pairs.is_some();
        emit_vector_loader(shader, name, pairs.as_ref().unwrap_or(operand), axes, self.is_k_major);
        self
    }

    /// The rows of the tile as it is stored, and the `vec4`s in each.
    fn stored_shape(&self) -> [usize; 2] {
        if self.is_k_major {
            [self.outer_len, self.k_len / 4]
        } else {
            [self.k_len, self.outer_len / 4]
        }
    }

    /// In `vec4`s. Rows that are read together are padded by 16 bytes, to avoid bank conflicts.
    pub fn row_stride(&self) -> usize {
        self.stored_shape()[1] + if self.is_fp16 { 2 } else { usize::from(self.is_k_major) }
    }

    pub fn vector_count(&self) -> usize {
        self.stored_shape()[0] * self.row_stride()
    }

    /// The elements that a thread copies at once, which take 16 bytes of the tile.
    fn chunk_len(&self) -> usize {
        if self.is_fp16 { 8 } else { 4 }
    }

    /// The WGSL row and column of each chunk that a thread copies. Surplus threads duplicate chunks.
    fn list_chunks(&self, thread_count: usize) -> impl Iterator<Item = [String; 2]> {
        let [row_count, vectors_per_row] = self.stored_shape();
        let chunks_per_row = vectors_per_row * 4 / self.chunk_len();
        let chunk_count = row_count * chunks_per_row;
        (0..chunk_count).step_by(thread_count).map(move |first| {
            if first + thread_count <= chunk_count && thread_count.is_multiple_of(chunks_per_row) {
                // All chunks of a thread share their column, and so its index arithmetic.
                let row = format!("(thread / {chunks_per_row}u + {}u)", first / chunks_per_row);
                return [row, format!("(thread % {chunks_per_row}u)")];
            }
            let index = format!("((thread + {first}u) % {chunk_count}u)");
            [format!("({index} / {chunks_per_row}u)"), format!("({index} % {chunks_per_row}u)")]
        })
    }

    /// Loads the thread's chunks of the tile at `outer_start` and `k_start` into registers.
    /// Returns the WGSL of their `vec4`s, in the tile's element type.
    pub fn emit_prefetch(
        &self,
        shader: &mut ShaderBuilder,
        outer_start: &str,
        k_start: &str,
    ) -> Vec<String> {
        let mut vectors = Vec::new();
        for [row, column] in self.list_chunks(shader.thread_count) {
            let column = format!("{column} * {}u", self.chunk_len());
            let (outer, k) = if self.is_k_major { (row, column) } else { (column, row) };
            let (outer, k) = (format!("({outer_start} + {outer})"), format!("({k_start} + {k})"));
            let mut emit_load = |adjustment: &str| {
                shader.emit_var(&match self.is_k_major {
                    true => format!("{}(batch, {outer}, {k}{adjustment})", self.loader),
                    false => format!("{}(batch, {outer}{adjustment}, {k})", self.loader),
                })
            };
            if self.loads_fp16_bits {
                let bits = emit_load(" / 2u");
                vectors
                    .extend(["xy", "zw"].map(|pair| format!("bitcast<vec4<f16>>({bits}.{pair})")));
            } else if self.is_fp16 {
                vectors.extend(
                    ["", " + 4u"].map(|offset| format!("vec4<f16>({})", emit_load(offset))),
                );
            } else {
                vectors.push(emit_load(""));
            }
        }
        vectors
    }

    /// Stores the result of [`emit_prefetch`](Self::emit_prefetch), at the WGSL offset `base`.
    pub fn emit_store(&self, shader: &mut ShaderBuilder, vectors: &[String]) {
        let (offset, row_stride, per_chunk) =
            (self.offset, self.row_stride(), self.chunk_len() / 4);
        let chunks = self.list_chunks(shader.thread_count).zip(vectors.chunks(per_chunk));
        for ([mut row, column], vectors) in chunks {
            // Adjacent threads read rows four apart, so those rows are stored adjacently.
            if self.is_k_major && !self.is_fp16 {
                row = format!("({row} % 4u * {}u + {row} / 4u)", self.outer_len / 4);
            }
            let start =
                format!("base + {offset}u + {row} * {row_stride}u + {column} * {per_chunk}u");
            for (index, vector) in vectors.iter().enumerate() {
                emit!(shader, "tiles[{start} + {index}u] = {vector};");
            }
        }
    }

    /// Loads the 4 x 4 block with the WGSL indices `outer_block` and `k_block` of the tile at the
    /// offset `base`. Returns its elements as `[outer][k]`.
    pub fn emit_block_load(
        &self,
        shader: &mut ShaderBuilder,
        base: &str,
        outer_block: &str,
        k_block: &str,
    ) -> [[String; 4]; 4] {
        let (offset, row_stride) = (self.offset, self.row_stride());
        let vectors = [0, 1, 2, 3].map(|index| {
            let (row, column) = match self.is_k_major {
                true => (format!("{}u + {outer_block}", index * self.outer_len / 4), k_block),
                false => (format!("{k_block} * 4u + {index}u"), outer_block),
            };
            shader
                .emit_let(format!("tiles[{base} + {offset}u + ({row}) * {row_stride}u + {column}]"))
        });
        [0, 1, 2, 3].map(|outer| {
            [0, 1, 2, 3].map(|k| match self.is_k_major {
                true => format!("{}[{k}]", vectors[outer]),
                false => format!("{}[{outer}]", vectors[k]),
            })
        })
    }
}

/// Assigns consecutive offsets from `start` to `tiles`, and returns the end offset.
pub(super) fn assign_tile_offsets<'a>(
    tiles: impl IntoIterator<Item = &'a mut SharedTile>,
    start: usize,
) -> usize {
    tiles.into_iter().fold(start, |offset, tile| {
        tile.offset = offset;
        offset + tile.vector_count()
    })
}

/// Streams `tiles`, each with its WGSL start along M or N, over `k_range`. The next tiles are
/// prefetched while `emit_compute` uses those at the WGSL variables `base` and `k_start`.
///
/// With a second copy of the tiles at `double_buffer_offset`, an iteration has one barrier, not two.
pub(super) fn emit_k_loop(
    shader: &mut ShaderBuilder,
    tiles: &[(&SharedTile, &str)],
    k_range: Range<&str>,
    double_buffer_offset: Option<usize>,
    emit_compute: impl FnOnce(&mut ShaderBuilder),
) {
    let (Range { start, end }, k_len) = (k_range, tiles[0].0.k_len);
    let emit_prefetch = |shader: &mut ShaderBuilder, k_start: &str| -> Vec<_> {
        tiles
            .iter()
            .map(|(tile, outer_start)| tile.emit_prefetch(shader, outer_start, k_start))
            .collect()
    };
    let emit_store = |shader: &mut ShaderBuilder, prefetched: Vec<Vec<String>>| {
        tiles
            .iter()
            .zip(prefetched)
            .for_each(|((tile, _), vectors)| tile.emit_store(shader, &vectors));
    };
    shader.emit_block("", |shader| {
        shader.emit_line("var base = 0u;");
        let prefetched = emit_prefetch(shader, start);
        shader.emit_barrier();
        emit_store(shader, prefetched);
        let header = format!("for (var k_start = {start}; k_start < {end}; k_start += {k_len}u)");
        shader.emit_block(&header, |shader| {
            shader.emit_barrier();
            let prefetched = emit_prefetch(shader, &format!("k_start + {k_len}u"));
            shader.emit_block("", emit_compute);
            match double_buffer_offset {
                Some(offset) => emit!(shader, "base = {offset}u - base;"),
                None => shader.emit_barrier(),
            }
            emit_store(shader, prefetched);
        });
    });
}
