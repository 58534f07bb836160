//! The GEMM tile tables, and the selection of a tile and of split-K.

use super::Lowering;
use crate::Capabilities;
use crate::ir::GemmTile;

/// The shortest split of K. A shorter one would not amortize the sum over the splits.
const MIN_SPLIT_LEN: usize = 128;
/// The size of a cooperative matrix that [`COOPERATIVE_TILES`] is written for.
const NOMINAL_MATRIX_SIZE: usize = 16;
/// The largest workgroup, which is WebGPU's default limit.
const MAX_THREAD_COUNT: usize = 256;

const fn make_tile([m, n, k]: [usize; 3], partition: [usize; 2], is_cooperative: bool) -> GemmTile {
    GemmTile { m, n, k, partition, is_cooperative }
}

/// Largest first. The last one fits WebGPU's default limits.
const SCALAR_TILES: &[GemmTile] = &[
    make_tile([128, 128, 16], [16, 16], false),
    make_tile([128, 64, 16], [16, 16], false),
    make_tile([64, 64, 16], [16, 16], false),
];

/// Largest first.
const COOPERATIVE_TILES: &[GemmTile] = &[
    make_tile([128, 128, 32], [2, 2], true),
    make_tile([128, 64, 32], [2, 2], true),
    make_tile([64, 64, 32], [2, 2], true),
];

#[derive(Clone, Copy)]
pub(super) struct GemmSizes {
    pub batch_count: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// The tiles that `capabilities` support, largest first. Only a list of cooperative tiles can be empty.
pub(crate) fn list_gemm_tiles(capabilities: Capabilities, is_cooperative: bool) -> Vec<GemmTile> {
    let limit = capabilities.workgroup_bytes;
    if !is_cooperative {
        let fits = |tile: &GemmTile| (tile.m + tile.n) * (tile.k + 4) * size_of::<f32>() <= limit;
        return SCALAR_TILES.iter().copied().filter(fits).collect();
    }
    let (Some(size), Some(subgroup_size)) =
        (capabilities.cooperative_matrix_size, capabilities.max_subgroup_size)
    else {
        return Vec::new();
    };
    let scale_tile = |tile: &GemmTile| {
        let shape = [tile.m, tile.n, tile.k].map(|len| len * size / NOMINAL_MATRIX_SIZE);
        make_tile(shape, tile.partition, true)
    };
    let fits = |tile: &GemmTile| {
        // Upper bounds of the operand tiles and of the staged accumulators, with their padding.
        let subgroup_count = tile.partition[0] * tile.partition[1];
        let operand_bytes = (tile.m + tile.n + 16) * (tile.k + 8) * 2;
        let staging_bytes = subgroup_count * size * (2 * size + 8) * size_of::<f32>();
        operand_bytes + staging_bytes <= limit && subgroup_count * subgroup_size <= MAX_THREAD_COUNT
    };
    COOPERATIVE_TILES.iter().map(scale_tile).filter(fits).collect()
}

impl Lowering<'_> {
    /// Returns the tile for a GEMM of `sizes`, and the length of each split of K.
    pub(super) fn select_gemm_tile(
        &self,
        sizes: GemmSizes,
        allows_fp16: bool,
    ) -> (GemmTile, usize) {
        let mut tiles = list_gemm_tiles(self.capabilities, allows_fp16);
        if tiles.is_empty() {
            tiles = list_gemm_tiles(self.capabilities, false);
        }
        let target_count = self.capabilities.target_workgroup_count;
        let count_tiles = |tile: &GemmTile| {
            sizes.batch_count * sizes.m.div_ceil(tile.m) * sizes.n.div_ceil(tile.n)
        };
        let padded_area = |tile: &GemmTile| count_tiles(tile) * tile.m * tile.n;
        let smallest = tiles[tiles.len() - 1];
        let is_profitable = |tile: &GemmTile| {
            count_tiles(tile) * 4 >= target_count * 3
                && padded_area(tile) * 4 <= padded_area(&smallest) * 5
        };
        let tile = self
            .compiler
            .forced_gemm_tile
            .or(tiles.into_iter().find(is_profitable))
            .unwrap_or(smallest);
        let split_count = (target_count / count_tiles(&tile)).min(sizes.k / MIN_SPLIT_LEN).max(1);
        (tile, sizes.k.div_ceil(split_count).next_multiple_of(tile.k))
    }
}
