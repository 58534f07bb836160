//! Winograd F(4, 3) along one axis: four outputs of a three-tap filter from six multiplications.
//!
//! The input and the filter are transformed to six interpolation points, multiplied there by a
//! GEMM, and transformed back. The points are 0, ±[`INNER`], ±[`OUTER`] and infinity.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::gemm::epilogue::{OutputWriter, TileColumns};
use crate::kernel::{KernelRequirements, L1_BLOCK_LEN, NoopKernel, SimdKernel, max_row_end};
use crate::simd::{SimdExt, Vector};
use crate::{Epilogue, Isa, Kernel};

/// Exactly representable and nearly reciprocal, which balances the rounding errors of the first and
/// last outputs.
const INNER: f32 = 0.625;
const OUTER: f32 = 1.5;

/// The input or the output transform, on tiles of rows of `n` channels.
#[derive(Clone, Debug)]
pub struct Winograd {
    /// Elements per row.
    pub n: usize,
    /// For each tile, the arena offsets of [`POINTS`](Self::POINTS) rows.
    pub input_rows: Vec<u32>,
    /// For each tile, `POINTS` row offsets for the input transform, or [`OUTPUTS`](Self::OUTPUTS)
    /// for the output transform.
    pub out_rows: Vec<u32>,
    /// `None` selects the input transform. `Some` selects the output transform, followed by this
    /// epilogue.
    pub epilogue: Option<Epilogue>,
}

impl Winograd {
    /// Taps of the filter.
    pub const TAPS: usize = 3;
    /// Outputs per tile.
    pub const OUTPUTS: usize = 4;
    /// Interpolation points, which is the number of inputs per tile.
    pub const POINTS: usize = 6;

    /// Row `point` of the filter transform matrix.
    pub fn filter_coefficients(point: usize) -> [f32; Self::TAPS] {
        let evaluate_at = |x: f32, other: f32| {
            [1.0, x, x * x].map(|power| power / (2.0 * x * x * (x * x - other * other)))
        };
        match point {
            0 => [1.0 / (INNER * OUTER).powi(2), 0.0, 0.0],
            1 => evaluate_at(INNER, OUTER),
            2 => evaluate_at(-INNER, OUTER),
            3 => evaluate_at(OUTER, INNER),
            4 => evaluate_at(-OUTER, INNER),
            _ => [0.0, 0.0, 1.0],
        }
    }

    /// Builds the kernel for `isa`.
    ///
    /// # Panics
    /// If the tables disagree in size.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { n, input_rows, out_rows, epilogue } = self;
        let tile_count = input_rows.len() / Self::POINTS;
        let out_rows_per_tile = if epilogue.is_some() { Self::OUTPUTS } else { Self::POINTS };
        assert_eq!(
            [input_rows.len(), out_rows.len()],
            [tile_count * Self::POINTS, tile_count * out_rows_per_tile],
            "input_rows and out_rows must cover the same whole tiles"
        );
        if tile_count * n == 0 {
            return Box::new(NoopKernel);
        }
        let mut required_arena_len = max_row_end(&input_rows, n).max(max_row_end(&out_rows, n));
        let transform = match epilogue {
            None => Transform::Input(out_rows),
            Some(epilogue) => {
                epilogue.validate(out_rows.len(), n);
                required_arena_len = required_arena_len.max(epilogue.required_arena_len(n));
                Transform::Output(Box::new(OutputWriter::new(epilogue, out_rows, n)))
            }
        };
        let tiles_per_task = L1_BLOCK_LEN.div_ceil(n);
        WinogradKernel { n, input_rows, transform, tiles_per_task }.compile(
            isa,
            KernelRequirements {
                task_count: tile_count.div_ceil(tiles_per_task),
                scratch_len: 0,
                required_arena_len,
            },
        )
    }
}

enum Transform {
    Input(Vec<u32>),
    Output(Box<OutputWriter>),
}

struct WinogradKernel {
    n: usize,
    input_rows: Vec<u32>,
    transform: Transform,
    tiles_per_task: usize,
}

const POINTS: usize = Winograd::POINTS;

/// The input transform: six inputs to the six points.
#[inline(always)]
fn transform_input<S: SimdExt>(d: [Vector<S>; POINTS]) -> [Vector<S>; POINTS] {
    let (a, b) = (INNER * INNER, OUTER * OUTER);
    let (inner_even, inner_odd) = (d[2].mul_add(-b, d[4]), d[1].mul_add(-b, d[3]));
    let (outer_even, outer_odd) = (d[2].mul_add(-a, d[4]), d[1].mul_add(-a, d[3]));
    [
        d[0].mul_add(a * b, d[2].mul_add(-a - b, d[4])),
        inner_odd.mul_add(INNER, inner_even),
        inner_odd.mul_add(-INNER, inner_even),
        outer_odd.mul_add(OUTER, outer_even),
        outer_odd.mul_add(-OUTER, outer_even),
        d[1].mul_add(a * b, d[3].mul_add(-a - b, d[5])),
    ]
}

/// The output transform: the products at the six points to four outputs, plus `bias`.
#[inline(always)]
fn transform_output<S: SimdExt>(
    d: [Vector<S>; POINTS],
    bias: Vector<S>,
) -> [Vector<S>; Winograd::OUTPUTS] {
    let (inner_even, inner_odd, outer_even, outer_odd) =
        (d[1] + d[2], d[1] - d[2], d[3] + d[4], d[3] - d[4]);
    [
        (d[0] + bias) + (inner_even + outer_even),
        inner_odd.mul_add(INNER, outer_odd.mul_add(OUTER, bias)),
        inner_even.mul_add(INNER * INNER, outer_even.mul_add(OUTER * OUTER, bias)),
        inner_odd
            .mul_add(INNER * INNER * INNER, outer_odd.mul_add(OUTER * OUTER * OUTER, d[5] + bias)),
    ]
}

/// # Safety
/// A vector is readable at each of `rows` from `base`.
#[inline(always)]
unsafe fn load_tile<S: SimdExt>(
    simd: S,
    base: *const f32,
    rows: &[u32; POINTS],
) -> [Vector<S>; POINTS] {
    let mut tile = [simd.splat(0.0); POINTS];
    for point in 0..POINTS {
        // SAFETY: the caller upholds the same preconditions.
        tile[point] = unsafe { simd.load(base.add(rows[point] as usize)) };
    }
    tile
}

impl WinogradKernel {
    /// Transforms and stores `NR_VECTORS` vectors of the outputs of `tile`, starting at `column`.
    ///
    /// # Safety
    /// As for [`Kernel::run`], and the last of those vectors starts within the row.
    #[inline(always)]
    unsafe fn write_outputs<S: SimdExt, const NR_VECTORS: usize>(
        &self,
        simd: S,
        output: &OutputWriter,
        arena: *mut f32,
        tile: usize,
        column: usize,
    ) {
        let mut acc = [[simd.splat(0.0); NR_VECTORS]; Winograd::OUTPUTS];
        // SAFETY: the rows end within `required_arena_len`, and loads over-read by less than
        // `OVERREAD_PADDING`.
        unsafe {
            for v in 0..NR_VECTORS {
                let offset = column + v * S::LANES;
                let products =
                    load_tile(simd, arena.add(offset), &self.input_rows.as_chunks().0[tile]);
                let outputs =
                    transform_output::<S>(products, simd.load(output.bias.as_ptr().add(offset)));
                for row in 0..Winograd::OUTPUTS {
                    acc[row][v] = outputs[row];
                }
            }
            let last_lanes = S::LANES.min(self.n - column - (NR_VECTORS - 1) * S::LANES);
            output.write_tile(
                simd,
                acc,
                TileColumns { out: column, column, last_lanes },
                tile * Winograd::OUTPUTS,
                arena,
            );
        }
    }
}

impl SimdKernel for WinogradKernel {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        _: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let (tiles, mut column) = (self.input_rows.as_chunks().0, 0);
        for tile in
            tasks.start * self.tiles_per_task..tiles.len().min(tasks.end * self.tiles_per_task)
        {
            while column < self.n {
                // SAFETY: the rows end within `required_arena_len`, loads over-read by less than
                // `OVERREAD_PADDING`, and stores stop at the end of the row.
                unsafe {
                    match &self.transform {
                        Transform::Input(rows) => {
                            let values = transform_input::<S>(load_tile(
                                simd,
                                arena.add(column),
                                &tiles[tile],
                            ));
                            let (rows, count) = (
                                &rows.as_chunks::<POINTS>().0[tile],
                                S::LANES.min(self.n - column),
                            );
                            for point in 0..POINTS {
                                simd.store_partial(
                                    arena.add(rows[point] as usize + column),
                                    values[point],
                                    count,
                                );
                            }
                        }
                        // Twelve vectors per call hide the latency of the activation.
                        Transform::Output(output) if column + 2 * S::LANES < self.n => {
                            self.write_outputs::<S, 3>(simd, output, arena, tile, column);
                            column += 2 * S::LANES;
                        }
                        Transform::Output(output) => {
                            self.write_outputs::<S, 1>(simd, output, arena, tile, column)
                        }
                    }
                }
                column += S::LANES;
            }
            column = 0;
        }
    }
}
