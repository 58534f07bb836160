//! Toom-Cook convolution along one axis: `9 - taps` outputs of a filter of up to five taps from
//! eight multiplications.
//!
//! For each block of tiles, the input transform, the GEMMs and the output transform run in the
//! scratch. The interpolation points are 0, infinity, and both signs of [`RADII`].

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::aligned_buffer::{CACHE_LINE_LEN, pad_stride};
use crate::gemm::epilogue::{OutputWriter, TileColumns};
use crate::kernel::{KernelRequirements, NoopKernel, SimdKernel, SubKernel, max_row_end};
use crate::simd::{SimdExt, Vector};
use crate::{Epilogue, Gemm, GemmRhs, GroupOffsets, Isa, KSegment, Kernel};

const POINTS: usize = ToomCook::POINTS;
/// Exactly representable and reciprocal, which balances the rounding errors of the first and last
/// outputs.
const RADII: [f32; 3] = [0.5, 1.0, 2.0];
/// The target elements in a block's transformed inputs and products: half of a 512 KiB L2 cache.
const BLOCK_LEN: usize = 64 * 1024;
/// The bounds on the tiles per block. The maximum MR of every microkernel width divides both.
const MIN_BLOCK_TILES: usize = 24;
const MAX_BLOCK_TILES: usize = 96;

/// A convolution whose input channels are split into segments, each with a filter of `taps` taps.
#[derive(Clone, Debug)]
pub struct ToomCook {
    /// Taps per filter, from 2 to 5.
    pub taps: usize,
    /// Elements per output row.
    pub n: usize,
    /// The number of contiguous channels in each segment.
    pub segment_lens: Vec<usize>,
    /// For each tile and segment, the arena offsets of its [`POINTS`](Self::POINTS) input rows.
    pub indirection: Vec<u32>,
    /// For each tile, the arena offsets of its `POINTS + 1 - taps` output rows.
    pub out_rows: Vec<u32>,
    /// Constant weights with one group per point, transformed by
    /// [`filter_coefficient`](Self::filter_coefficient).
    pub rhs: GemmRhs,
    /// The operations that are fused before the store.
    pub epilogue: Epilogue,
}

impl ToomCook {
    /// Interpolation points, which is the number of inputs per tile.
    pub const POINTS: usize = 8;

    /// Entry `(point, tap)` of the filter transform matrix for `taps` taps.
    pub fn filter_coefficient(taps: usize, point: usize, tap: usize) -> f32 {
        match point {
            0 => -f32::from(tap == 0),
            7 => f32::from(tap == taps - 1),
            _ => {
                let radius = f64::from(RADII[(point - 1) / 2]);
                let others = RADII.iter().map(|&other| radius.powi(2) - f64::from(other).powi(2));
                let denominator =
                    2.0 * radius.powi(2) * others.filter(|&x| x != 0.0).product::<f64>();
                let x = if point % 2 == 1 { radius } else { -radius };
                (x.powi(tap as i32) / denominator) as f32
            }
        }
    }

    /// Builds the kernel for `isa`, with one task per block of tiles.
    ///
    /// # Panics
    /// If the tables or the weights disagree in size.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { taps, n, segment_lens, indirection, out_rows, rhs, epilogue } = self;
        assert!((2..=5).contains(&taps), "taps is {taps}, outside 2..=5");
        assert!(!matches!(rhs, GemmRhs::Arena { .. }), "rhs must be constant");
        let (outputs, k) = (POINTS + 1 - taps, segment_lens.iter().sum::<usize>());
        let tile_count = out_rows.len() / outputs;
        let expected_lens = [tile_count * segment_lens.len() * POINTS, tile_count * outputs];
        assert_eq!(
            [indirection.len(), out_rows.len()],
            expected_lens,
            "indirection and out_rows must cover the same whole tiles"
        );
        epilogue.validate(out_rows.len(), n);
        if tile_count * n == 0 {
            return Box::new(NoopKernel);
        }
        let ends = indirection.chunks(POINTS).zip(segment_lens.iter().cycle());
        let required_arena_len =
            ends.map(|(rows, &len)| max_row_end(rows, len)).fold(0, usize::max);
        let required_arena_len =
            required_arena_len.max(max_row_end(&out_rows, n)).max(epilogue.required_arena_len(n));

        let block_tiles = (BLOCK_LEN / (POINTS * (k + n))) / MIN_BLOCK_TILES * MIN_BLOCK_TILES;
        let block_tiles = block_tiles.clamp(MIN_BLOCK_TILES, MAX_BLOCK_TILES);
        // The last block includes the remainder, since a short block would be bound by loading the
        // weights.
        let task_count = ((tile_count + block_tiles / 2) / block_tiles).max(1);
        let last_block_tiles = tile_count - (task_count - 1) * block_tiles;
        let row_strides = [pad_stride(k + CACHE_LINE_LEN - 1), pad_stride(n)];
        let plane_strides = row_strides
            .map(|row_stride| pad_stride(row_stride * block_tiles.max(last_block_tiles)));
        let offset = |index: usize| u32::try_from(index).expect("the scratch offset fits in u32");
        let gemms = [block_tiles, last_block_tiles].map(|count| {
            let make_table = |operand: usize| {
                (0..count)
                    .map(|row| {
                        offset(operand * POINTS * plane_strides[0] + row * row_strides[operand])
                    })
                    .collect()
            };
            let group = |point: usize| GroupOffsets {
                lhs: offset(point * plane_strides[0]),
                rhs: 0,
                out: offset(point * plane_strides[1]),
            };
            let gemm = Gemm {
                n,
                segments: vec![KSegment { len: k, stride: 1 }],
                indirection: make_table(0),
                out_rows: make_table(1),
                groups: (0..POINTS).map(group).collect(),
                rhs: rhs.clone(),
                epilogue: Epilogue::default(),
            };
            SubKernel::new(gemm.build(isa))
        });
        let gemm_scratch_len = gemms.iter().map(SubKernel::scratch_len).fold(0, usize::max);
        let requirements = KernelRequirements {
            task_count,
            scratch_len: POINTS * (plane_strides[0] + plane_strides[1]) + gemm_scratch_len,
            required_arena_len,
        };
        let output = OutputWriter::new(epilogue, out_rows, n);
        let plan = ToomCookPlan {
            n,
            segment_lens,
            indirection,
            output,
            tile_count,
            block_tiles,
            task_count,
            row_strides,
            plane_strides,
            gemms,
        };
        match outputs {
            4 => ToomCookKernel::<4>(plan).compile(isa, requirements),
            5 => ToomCookKernel::<5>(plan).compile(isa, requirements),
            6 => ToomCookKernel::<6>(plan).compile(isa, requirements),
            _ => ToomCookKernel::<7>(plan).compile(isa, requirements),
        }
    }
}

struct ToomCookPlan {
    n: usize,
    segment_lens: Vec<usize>,
    indirection: Vec<u32>,
    output: OutputWriter,
    tile_count: usize,
    block_tiles: usize,
    task_count: usize,
    /// The strides between tiles, for the transformed inputs and for the products.
    row_strides: [usize; 2],
    /// The strides between points, in the same order.
    plane_strides: [usize; 2],
    /// The GEMM of a full block, and that of the last block.
    gemms: [SubKernel; 2],
}

/// The input transform. Each result is the dot product of `d` with the polynomial that vanishes at
/// the other points.
#[inline(always)]
fn transform_input<S: SimdExt>(d: [Vector<S>; POINTS]) -> [Vector<S>; POINTS] {
    let [a, b, c] = RADII.map(|radius| radius * radius);
    let mut values = d;
    // `a * b * c` is 1, and `a + b + c` equals `a * b + a * c + b * c`.
    values[0] = (d[2] - d[4]).mul_add(a + b + c, d[6] - d[0]);
    values[7] = (d[3] - d[5]).mul_add(a + b + c, d[7] - d[1]);
    for (pair, [p, q]) in [[b, c], [a, c], [a, b]].into_iter().enumerate() {
        let even = d[2].mul_add(p * q, d[4].mul_add(-p - q, d[6]));
        let odd = d[1].mul_add(p * q, d[3].mul_add(-p - q, d[5]));
        values[2 * pair + 1] = odd.mul_add(RADII[pair], even);
        values[2 * pair + 2] = odd.mul_add(-RADII[pair], even);
    }
    values
}

#[inline(always)]
fn transform_output<S: SimdExt, const OUTPUTS: usize>(
    d: [Vector<S>; POINTS],
    bias: Vector<S>,
) -> [[Vector<S>; 1]; OUTPUTS] {
    let mut outputs = [[bias]; OUTPUTS];
    outputs[0][0] += d[0];
    outputs[OUTPUTS - 1][0] += d[7];
    for pair in 0..3 {
        let (plus, minus, mut power) = (d[2 * pair + 1], d[2 * pair + 2], 1.0);
        for index in 0..OUTPUTS {
            let part = if index % 2 == 0 { plus + minus } else { plus - minus };
            outputs[index][0] = part.mul_add(power, outputs[index][0]);
            power *= RADII[pair];
        }
    }
    outputs
}

struct ToomCookKernel<const OUTPUTS: usize>(ToomCookPlan);

impl<const OUTPUTS: usize> SimdKernel for ToomCookKernel<OUTPUTS> {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let ToomCookPlan {
            n,
            ref segment_lens,
            ref output,
            block_tiles,
            row_strides,
            plane_strides,
            ..
        } = self.0;
        let (rows, mut tile) =
            (self.0.indirection.as_chunks::<POINTS>().0, [simd.splat(0.0); POINTS]);
        // SAFETY: the rows end within `required_arena_len`, and loads over-read by less than
        // `OVERREAD_PADDING`. A transformed row is padded for the last vector of its last segment,
        // and each segment overwrites the overrun of the previous one. The GEMMs' scratch follows
        // the planes.
        unsafe {
            let products = scratch.add(POINTS * plane_strides[0]);
            for task in tasks {
                let is_last = task + 1 == self.0.task_count;
                let tiles = task * block_tiles..if is_last {
                    self.0.tile_count
                } else {
                    (task + 1) * block_tiles
                };
                for (index, tile_index) in tiles.clone().enumerate() {
                    let mut dst = scratch.add(index * row_strides[0]);
                    for (rows, &len) in
                        rows[tile_index * segment_lens.len()..].iter().zip(segment_lens)
                    {
                        for column in (0..len).step_by(S::LANES) {
                            for point in 0..POINTS {
                                tile[point] = simd.load(arena.add(rows[point] as usize + column));
                            }
                            let values = transform_input::<S>(tile);
                            for point in 0..POINTS {
                                simd.store(
                                    dst.add(point * plane_strides[0] + column),
                                    values[point],
                                );
                            }
                        }
                        dst = dst.add(len);
                    }
                }
                let gemm_scratch = products.add(POINTS * plane_strides[1]);
                self.0.gemms[usize::from(is_last)].run(scratch, gemm_scratch, task % 2 == 1);
                for (index, tile_index) in tiles.enumerate() {
                    for column in (0..n).step_by(S::LANES) {
                        for point in 0..POINTS {
                            tile[point] =
                                simd.load(products.add(
                                    point * plane_strides[1] + index * row_strides[1] + column,
                                ));
                        }
                        let bias = simd.load(output.bias.as_ptr().add(column));
                        let tile_columns = TileColumns {
                            out: column,
                            column,
                            last_lanes: S::LANES.min(n - column),
                        };
                        let outputs = transform_output::<S, OUTPUTS>(tile, bias);
                        output.write_tile(simd, outputs, tile_columns, tile_index * OUTPUTS, arena);
                    }
                }
            }
        }
    }
}
