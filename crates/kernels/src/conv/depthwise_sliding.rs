//! Depthwise convolution with a sliding window: inputs that adjacent outputs share are loaded once.

use std::ops::Range;
use std::sync::Arc;

use fearless_simd::prelude::*;

use crate::gemm::epilogue::{OutputWriter, TileColumns};
use crate::kernel::{KernelRequirements, L1_BLOCK_LEN, SimdKernel};
use crate::simd::SimdExt;
use crate::{AlignedBuffer, Isa, Kernel};

/// Output rows per tile, which saturate two FMA pipes of latency 4.
const MR: usize = 8;

/// Tiles of output rows in which every window of taps advances by one input per row.
pub(super) struct SlidingTiles {
    /// Taps per window. A 2-D filter has one window per filter row.
    window_len: usize,
    rows: Vec<Range<usize>>,
    /// For each tile and window, the offsets of its `MR + window_len - 1` inputs.
    input_offsets: Vec<u32>,
}

impl SlidingTiles {
    /// Detects sliding windows in an `indirection` buffer with `taps` offsets per row. Returns
    /// `None` unless the tiles are at least three quarters full.
    pub fn from_indirection(indirection: &[u32], taps: usize) -> Option<Self> {
        let m = indirection.len().checked_div(taps)?;
        [7, 5, 3].into_iter().filter(|&window_len| taps.is_multiple_of(window_len)).find_map(
            |window_len| {
                let windows = |row: usize| indirection[row * taps..][..taps].chunks(window_len);
                let is_sliding = |&row: &usize| {
                    windows(row - 1).zip(windows(row)).all(|(a, b)| a[1..] == b[..window_len - 1])
                };
                let (mut rows, mut input_offsets, mut start) = (Vec::new(), Vec::new(), 0);
                while start < m {
                    let end =
                        start + 1 + (start + 1..m.min(start + MR)).take_while(is_sliding).count();
                    for window_start in (0..taps).step_by(window_len) {
                        input_offsets.extend_from_slice(
                            &indirection[start * taps + window_start..][..window_len - 1],
                        );
                        let last_input = |row: usize| {
                            indirection[row.min(end - 1) * taps + window_start + window_len - 1]
                        };
                        input_offsets.extend((start..start + MR).map(last_input));
                    }
                    rows.push(start..end);
                    if rows.len() * MR * 3 > m * 4 {
                        return None;
                    }
                    start = end;
                }
                Some(Self { window_len, rows, input_offsets })
            },
        )
    }

    /// Builds the kernel for `isa`. `weights` is dense `[taps, channels]`.
    pub fn build(
        self,
        isa: Isa,
        channels: usize,
        weights: Arc<AlignedBuffer>,
        output: OutputWriter,
        required_arena_len: usize,
    ) -> Box<dyn Kernel> {
        let tiles_per_task = L1_BLOCK_LEN.div_ceil(MR * channels);
        let requirements = KernelRequirements {
            task_count: self.rows.len().div_ceil(tiles_per_task),
            scratch_len: MR * isa.lanes(),
            required_arena_len,
        };
        let window_count = weights.len() / channels / self.window_len;
        let conv =
            SlidingConv { tiles: self, channels, window_count, tiles_per_task, weights, output };
        match conv.tiles.window_len {
            3 => SlidingKernel::<3>(conv).compile(isa, requirements),
            5 => SlidingKernel::<5>(conv).compile(isa, requirements),
            _ => SlidingKernel::<7>(conv).compile(isa, requirements),
        }
    }
}

struct SlidingConv {
    tiles: SlidingTiles,
    channels: usize,
    window_count: usize,
    tiles_per_task: usize,
    weights: Arc<AlignedBuffer>,
    output: OutputWriter,
}

struct SlidingKernel<const WINDOW_LEN: usize>(SlidingConv);

impl<const WINDOW_LEN: usize> SimdKernel for SlidingKernel<WINDOW_LEN> {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let SlidingConv {
            ref tiles,
            channels,
            window_count,
            tiles_per_task,
            ref weights,
            ref output,
        } = self.0;
        for tile in tasks.start * tiles_per_task..tiles.rows.len().min(tasks.end * tiles_per_task) {
            let (rows, mut column) = (tiles.rows[tile].clone(), 0);
            while column < channels {
                // SAFETY: `input_offsets` covers each tile and window. Inputs and weights are rows
                // of `channels` elements, which a vector over-reads by less than
                // `OVERREAD_PADDING`.
                unsafe {
                    let mut acc = [[simd.load(output.bias.as_ptr().add(column))]; MR];
                    let mut input_offsets = tiles
                        .input_offsets
                        .as_ptr()
                        .add(tile * window_count * (MR + WINDOW_LEN - 1));
                    let (lhs, mut rhs) = (arena.add(column), weights.as_ptr().add(column));
                    for _ in 0..window_count {
                        let mut taps = [simd.splat(0.0); WINDOW_LEN];
                        for tap in &mut taps {
                            (*tap, rhs) = (simd.load(rhs), rhs.wrapping_add(channels));
                        }
                        // Unrolled by a macro, since the compiler does not unroll a loop this long.
                        macro_rules! accumulate_inputs {
                            ($($index:literal)*) => {$(if $index < MR + WINDOW_LEN - 1 {
                                let x = simd.load(lhs.add(*input_offsets.add($index) as usize));
                                for r in 0..MR {
                                    if (r..r + WINDOW_LEN).contains(&$index) {
                                        acc[r][0] = x.mul_add(taps[$index - r], acc[r][0]);
                                    }
                                }
                            })*};
                        }
                        accumulate_inputs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
                        input_offsets = input_offsets.add(MR + WINDOW_LEN - 1);
                    }
                    let tile_columns = TileColumns {
                        out: column,
                        column,
                        last_lanes: S::LANES.min(channels - column),
                    };
                    if rows.len() == MR {
                        output.write_tile(simd, acc, tile_columns, rows.start, arena);
                    } else {
                        // Indexing `acc` dynamically here would spill it in the loop above.
                        for r in 0..MR {
                            simd.store(scratch.add(r * S::LANES), acc[r][0]);
                        }
                        for (r, row) in rows.clone().enumerate() {
                            output.write_tile(
                                simd,
                                [[simd.load(scratch.add(r * S::LANES))]],
                                tile_columns,
                                row,
                                arena,
                            );
                        }
                    }
                }
                column += S::LANES;
            }
        }
    }
}
