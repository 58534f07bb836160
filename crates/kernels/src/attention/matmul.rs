//! The small matmul inside attention, on unpacked strided operands.

use fearless_simd::prelude::*;

use crate::simd::SimdExt;

/// The unroll factor of the loop over `k`.
const K_UNROLL: usize = 4;

/// `out = lhs * rhs`, or `out += lhs * rhs` if `accumulate` is set. `lhs` is `[rows, k]` and `rhs`
/// is `[k, vectors * LANES]`.
#[derive(Clone, Copy)]
pub(super) struct Matmul {
    pub rows: usize,
    pub k: usize,
    pub vectors: usize,
    pub lhs: *const f32,
    /// The strides of `lhs` along its rows axis and along `k`.
    pub lhs_strides: [usize; 2],
    pub rhs: *const f32,
    pub rhs_stride: usize,
    pub out: *mut f32,
    pub out_stride: usize,
    pub accumulate: bool,
}

impl Matmul {
    /// # Safety
    /// `lhs` and `rhs` are readable, and `out` is writable and overlaps neither.
    #[inline(never)]
    pub unsafe fn run<S: SimdExt>(&self, simd: S) {
        // SAFETY: the tiles cover each row and vector exactly once.
        simd.vectorize(
            #[inline(always)]
            move || unsafe {
                let mut vector = 0;
                // One or two rows need wide tiles to hide FMA latency.
                while self.rows <= 2 && vector + 4 <= self.vectors {
                    let is_wide = vector + 8 <= self.vectors;
                    for row in 0..self.rows {
                        match is_wide {
                            true => self.run_microkernel::<S, 1, 8>(simd, row, vector),
                            false => self.run_microkernel::<S, 1, 4>(simd, row, vector),
                        }
                    }
                    vector += if is_wide { 8 } else { 4 };
                }
                while vector + 2 <= self.vectors {
                    self.run_column_strip::<S, 2>(simd, vector);
                    vector += 2;
                }
                if vector < self.vectors {
                    self.run_column_strip::<S, 1>(simd, vector);
                }
            },
        )
    }

    /// # Safety
    /// As for [`run`](Self::run), and `vector + NR_VECTORS <= self.vectors`.
    #[inline(always)]
    unsafe fn run_column_strip<S: SimdExt, const NR_VECTORS: usize>(&self, simd: S, vector: usize) {
        let (max_mr, mut row) = (S::MAX_MR[NR_VECTORS - 1].min(8), 0);
        while row < self.rows {
            // Balance the last two tiles, since a short tile is bound by FMA latency.
            let mr = match self.rows - row {
                remaining if remaining <= max_mr => remaining,
                remaining if remaining < max_mr + 4 => remaining / 2,
                _ => max_mr,
            };
            macro_rules! dispatch_mr {
                ($($mr:literal)*) => {
                    match mr {
                        // SAFETY: `row + mr <= self.rows`.
                        $($mr if $mr <= max_mr => unsafe {
                            self.run_microkernel::<S, $mr, NR_VECTORS>(simd, row, vector)
                        })*
                        _ => {}
                    }
                };
            }
            dispatch_mr!(1 2 3 4 5 6 7 8);
            row += mr;
        }
    }

    /// # Safety
    /// As for [`run`](Self::run), and the tile is within `rows` and `vectors`.
    #[inline(always)]
    unsafe fn run_microkernel<S: SimdExt, const MR: usize, const NR_VECTORS: usize>(
        &self,
        simd: S,
        row: usize,
        vector: usize,
    ) {
        let Self { lhs_strides: [row_stride, k_stride], rhs_stride, out_stride, .. } = *self;
        let mut acc = [[simd.splat(0.0); NR_VECTORS]; MR];
        let mut lhs = self.lhs.wrapping_add(row * row_stride);
        let mut rhs = self.rhs.wrapping_add(vector * S::LANES);
        // SAFETY: every access is within this tile's part of an operand.
        unsafe {
            macro_rules! accumulate_steps {
                ($count:expr, $row_stride:expr, $k_stride:expr) => {
                    for step in 0..$count {
                        for r in 0..MR {
                            let lhs_value =
                                simd.splat(*lhs.add(r * $row_stride + step * $k_stride));
                            for v in 0..NR_VECTORS {
                                let rhs_vector = simd.load(rhs.add(v * S::LANES));
                                acc[r][v] = rhs_vector.mul_add(lhs_value, acc[r][v]);
                            }
                        }
                        rhs = rhs.wrapping_add(rhs_stride);
                    }
                    lhs = lhs.wrapping_add($count * $k_stride);
                };
            }
            // The dominant tile shapes are unrolled, with one lhs stride as a constant.
            let mut remaining = self.k;
            if NR_VECTORS == 2 && MR + 2 >= S::MAX_MR[1] {
                while k_stride == 1 && remaining >= K_UNROLL {
                    accumulate_steps!(K_UNROLL, row_stride, 1);
                    remaining -= K_UNROLL;
                }
                while row_stride == 1 && remaining >= K_UNROLL {
                    accumulate_steps!(K_UNROLL, 1, k_stride);
                    remaining -= K_UNROLL;
                }
            }
            for _ in 0..remaining {
                accumulate_steps!(1, row_stride, k_stride);
            }
            let (out, accumulate) =
                (self.out.add(row * out_stride + vector * S::LANES), self.accumulate);
            for r in 0..MR {
                for v in 0..NR_VECTORS {
                    let dst = out.add(r * out_stride + v * S::LANES);
                    simd.store(
                        dst,
                        if accumulate { acc[r][v] + simd.load(dst) } else { acc[r][v] },
                    );
                }
            }
        }
    }
}
