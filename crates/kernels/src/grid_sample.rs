//! Grid sampling: interpolation of an image at coordinates that are run-time data.

use std::ops::Range;

use fearless_simd::prelude::*;

use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::{KernelRequirements, NoopKernel, SimdKernel};
use crate::simd::{Mask, SimdExt, Vector};
use crate::{Isa, Kernel};

/// All taps of a task are computed before any is loaded, so that their cache misses overlap.
const POINTS_PER_TASK: usize = 4 * CACHE_LINE_LEN;
/// The maximum number of taps along one axis.
const MAX_TAPS: usize = 4;

/// Samples dense `[batch_size, spatial.., channels]` images into dense `[batch_size, point_count,
/// channels]`.
#[derive(Clone, Debug)]
pub struct GridSample {
    /// Taps along each axis: 1 for nearest neighbor, 2 for linear interpolation, and 4 for cubic
    /// convolution with a coefficient of -0.75.
    pub taps: usize,
    /// How out-of-bounds coordinates are handled.
    pub padding_mode: PaddingMode,
    /// The number of images.
    pub batch_size: usize,
    /// Elements per pixel.
    pub channels: usize,
    /// Sampled points per image.
    pub point_count: usize,
    /// The spatial axes, outermost first.
    pub axes: Vec<GridAxis>,
    /// Arena offset of the images.
    pub input_offset: usize,
    /// Arena offset of the output.
    pub output_offset: usize,
}

/// One spatial axis of a [`GridSample`].
#[derive(Clone, Copy, Debug)]
pub struct GridAxis {
    /// Length of the image along this axis.
    pub len: usize,
    /// Arena offset of this axis's dense `[batch_size, point_count]` coordinates.
    pub coordinates_offset: usize,
}

/// The value of an out-of-bounds pixel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PaddingMode {
    /// Zero, read from `channels` zeros at this arena offset.
    Zeros(usize),
    /// The nearest border pixel.
    Border,
    /// The image reflected about a point at this distance, 0 or 0.5, outside the border pixel.
    Reflection(f32),
}

impl GridSample {
    /// Builds the kernel for `isa`.
    ///
    /// # Panics
    /// If the image is empty, or `taps` is not 1, 2 or 4.
    pub fn build(self, isa: Isa) -> Box<dyn Kernel> {
        let Self { batch_size, channels, point_count, .. } = self;
        if batch_size * channels * point_count == 0 {
            return Box::new(NoopKernel);
        }
        assert!(
            self.spatial_len() > 0 && [1, 2, MAX_TAPS].contains(&self.taps),
            "the image must be non-empty and taps 1, 2 or 4: {self:?}"
        );
        let ends = [
            self.input_offset + batch_size * self.spatial_len() * channels,
            self.output_offset + batch_size * point_count * channels,
        ];
        let mut required_arena_len = self.axes.iter().fold(ends[0].max(ends[1]), |end, axis| {
            end.max(axis.coordinates_offset + batch_size * point_count)
        });
        if let PaddingMode::Zeros(start) = self.padding_mode {
            required_arena_len = required_arena_len.max(start + channels);
        }
        let scratch_len = self.taps_per_point() * 2 * POINTS_PER_TASK;
        self.compile(
            isa,
            KernelRequirements {
                task_count: batch_size * point_count.div_ceil(POINTS_PER_TASK),
                scratch_len,
                required_arena_len,
            },
        )
    }

    fn spatial_len(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    fn taps_per_point(&self) -> usize {
        self.taps.pow(self.axes.len() as u32)
    }

    /// Returns the integer coordinate of the first tap for `coordinate`, and the weight of each
    /// tap.
    #[inline(always)]
    fn compute_tap_weights<S: SimdExt>(
        &self,
        simd: S,
        coordinate: Vector<S>,
    ) -> (Vector<S>, [Vector<S>; MAX_TAPS]) {
        const CUBIC_COEFFICIENT: f32 = -0.75;
        let (floor, one) = (coordinate.floor(), simd.splat(1.0));
        let (fraction, complement) = (coordinate - floor, one - (coordinate - floor));
        match self.taps {
            1 => (coordinate.round_ties_even(), [one; MAX_TAPS]),
            2 => (floor, [complement, fraction, one, one]),
            _ => {
                let outer = fraction * complement * CUBIC_COEFFICIENT;
                let first = (fraction.mul_add(CUBIC_COEFFICIENT + 2.0, -CUBIC_COEFFICIENT - 3.0)
                    * fraction)
                    .mul_add(fraction, 1.0);
                let second = (complement
                    .mul_add(CUBIC_COEFFICIENT + 2.0, -CUBIC_COEFFICIENT - 3.0)
                    * complement)
                    .mul_add(complement, 1.0);
                (floor - 1.0, [outer * complement, first, second, outer * fraction])
            }
        }
    }

    /// Maps integer coordinates to indices in `0..len` by the padding mode. Also returns the mask
    /// of the lanes that read zero padding. Any coordinate, even NaN, gives a valid index.
    #[inline(always)]
    fn apply_padding<S: SimdExt>(
        &self,
        simd: S,
        mut coordinate: Vector<S>,
        len: usize,
    ) -> (S::u32s, Mask<S>) {
        let (last, mut is_zero) = ((len - 1) as f32, simd.mask_first(0));
        match self.padding_mode {
            PaddingMode::Zeros(_) => {
                is_zero = !(coordinate.simd_ge(0.0) & coordinate.simd_le(last))
            }
            PaddingMode::Border => {}
            PaddingMode::Reflection(margin) => {
                let (width, shifted) = ((last + 2.0 * margin).max(1.0), coordinate + margin);
                let phase = (shifted / (2.0 * width)).floor().mul_add(-2.0 * width, shifted);
                coordinate = simd.splat(width - margin) - (phase - width).abs();
            }
        }
        let coordinate = coordinate.simd_gt(0.0).select(coordinate.min(last), simd.splat(0.0));
        let index: S::u32s = coordinate.to_int::<S::i32s>().bitcast();
        (index.min((len - 1) as u32), is_zero)
    }

    /// For each tap, writes a vector of offsets and a vector of weights for the points from
    /// `point`.
    ///
    /// # Safety
    /// `point` is in range, and `table` points to that point's column of the tap table in the
    /// scratch.
    #[inline(always)]
    unsafe fn fill_tap_table<S: SimdExt>(
        &self,
        simd: S,
        arena: *const f32,
        point: usize,
        table: *mut f32,
    ) {
        /// The sentinel offset of a tap outside the image.
        const OUT_OF_BOUNDS: u32 = u32::MAX;
        let image =
            self.input_offset + point / self.point_count * self.spatial_len() * self.channels;
        let (out_of_bounds, mut count, mut stride) =
            (S::u32s::splat(simd, OUT_OF_BOUNDS), 1, self.channels);
        let entry = |tap: usize| table.wrapping_add(tap * 2 * POINTS_PER_TASK);
        // SAFETY: the scratch has two rows per tap, and the coordinate vectors start within
        // `required_arena_len`.
        unsafe {
            simd.store(entry(0), simd.splat(f32::from_bits(image as u32)));
            simd.store(entry(0).add(POINTS_PER_TASK), simd.splat(1.0));
            for &GridAxis { len, coordinates_offset } in self.axes.iter().rev() {
                let (first, weights) = self
                    .compute_tap_weights(simd, simd.load(arena.add(coordinates_offset + point)));
                // Tap 0 overwrites the entries of the previous axes, so it is processed last.
                for tap in (0..self.taps).rev() {
                    let (index, is_zero) = self.apply_padding(simd, first + tap as f32, len);
                    let axis_offset = index * stride as u32;
                    for previous_tap in 0..count {
                        let (src, dst) = (entry(previous_tap), entry(tap * count + previous_tap));
                        let offset: S::u32s = simd.load(src).bitcast();
                        let offset = (is_zero | offset.simd_eq(out_of_bounds))
                            .select(out_of_bounds, offset + axis_offset);
                        simd.store(dst, offset.bitcast());
                        simd.store(
                            dst.add(POINTS_PER_TASK),
                            simd.load(src.add(POINTS_PER_TASK)) * weights[tap],
                        );
                    }
                }
                (count, stride) = (count * self.taps, stride * len);
            }
            let PaddingMode::Zeros(zeros_offset) = self.padding_mode else { return };
            for tap in 0..count {
                let (offset, weight): (S::u32s, _) =
                    (simd.load(entry(tap)).bitcast(), simd.load(entry(tap).add(POINTS_PER_TASK)));
                let (is_out_of_bounds, zeros_offset) =
                    (offset.simd_eq(out_of_bounds), S::u32s::splat(simd, zeros_offset as u32));
                simd.store(entry(tap), is_out_of_bounds.select(zeros_offset, offset).bitcast());
                simd.store(
                    entry(tap).add(POINTS_PER_TASK),
                    is_out_of_bounds.select(simd.splat(0.0), weight),
                );
            }
        }
    }

    /// Writes the weighted sum of `TAPS` taps for each of `points`, or adds it to the output if
    /// `accumulate` is set.
    ///
    /// # Safety
    /// `points` is in range, and `table` contains their taps.
    #[inline(always)]
    unsafe fn accumulate_taps<S: SimdExt, const TAPS: usize>(
        &self,
        simd: S,
        arena: *mut f32,
        points: Range<usize>,
        table: *const f32,
        accumulate: bool,
    ) {
        let Self { channels, output_offset, .. } = *self;
        for (lane, point) in points.enumerate() {
            // SAFETY: each offset is that of a pixel or of the zeros, within `required_arena_len`.
            unsafe {
                let mut taps = [(arena.cast_const(), simd.splat(0.0)); TAPS];
                for tap in 0..TAPS {
                    let entry = table.add(tap * 2 * POINTS_PER_TASK + lane);
                    taps[tap] = (
                        arena.add(*entry.cast::<u32>() as usize),
                        simd.splat(*entry.add(POINTS_PER_TASK)),
                    );
                }
                let dst = arena.add(output_offset + point * channels);
                simd.fill_with(
                    dst,
                    channels,
                    #[inline(always)]
                    |channel| {
                        let mut sum =
                            if accumulate { simd.load(dst.add(channel)) } else { simd.splat(0.0) };
                        for (element, weight) in taps {
                            sum = simd.load(element.add(channel)).mul_add(weight, sum);
                        }
                        sum
                    },
                );
            }
        }
    }
}

impl SimdKernel for GridSample {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let (tasks_per_image, taps) =
            (self.point_count.div_ceil(POINTS_PER_TASK), self.taps_per_point());
        for task in tasks {
            let start = task / tasks_per_image * self.point_count
                + task % tasks_per_image * POINTS_PER_TASK;
            let points = start
                ..(start + POINTS_PER_TASK).min((task / tasks_per_image + 1) * self.point_count);
            // SAFETY: `points` is in range, and the scratch is sized for their taps.
            unsafe {
                for point in points.clone().step_by(S::LANES) {
                    self.fill_tap_table(simd, arena, point, scratch.add(point - start));
                }
                match taps {
                    1 => self.accumulate_taps::<S, 1>(simd, arena, points, scratch, false),
                    2 => self.accumulate_taps::<S, 2>(simd, arena, points, scratch, false),
                    4 => self.accumulate_taps::<S, 4>(simd, arena, points, scratch, false),
                    _ => {
                        for tap in (0..taps).step_by(8) {
                            let table = scratch.add(tap * 2 * POINTS_PER_TASK);
                            self.accumulate_taps::<S, 8>(
                                simd,
                                arena,
                                points.clone(),
                                table,
                                tap > 0,
                            );
                        }
                    }
                }
            }
        }
    }
}
