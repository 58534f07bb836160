//! Batched one-dimensional FFTs.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex32;
use rustfft::{Fft as ComplexFft, FftPlanner};

use crate::aligned_buffer::CACHE_LINE_LEN;
use crate::kernel::NoopKernel;
use crate::{Isa, Kernel};

/// The direction and domain of an [`Fft`]. A complex value is two elements, real part first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FftKind {
    /// From `[row_count, n, 2]` to `[row_count, n, 2]`.
    Forward,
    /// From `[row_count, n, 2]` to `[row_count, n, 2]`, scaled by `1 / n`.
    Inverse,
    /// From `[row_count, n]` to `[row_count, n / 2 + 1, 2]`.
    RealForward,
    /// From `[row_count, n / 2 + 1, 2]` to `[row_count, n]`, scaled by `1 / n`. The imaginary parts
    /// of the DC and Nyquist bins are ignored.
    RealInverse,
}

/// An FFT of each row of a dense matrix.
#[derive(Clone, Debug)]
pub struct Fft {
    /// The direction and domain.
    pub kind: FftKind,
    /// The transform length.
    pub n: usize,
    /// The number of rows.
    pub row_count: usize,
    /// Arena offset of the input.
    pub input_offset: usize,
    /// Arena offset of the output.
    pub output_offset: usize,
}

/// Plans the forward and inverse real FFTs of length `n`. Other crates call this so that `rustfft`
/// is instantiated only once.
pub fn plan_real_ffts(n: usize) -> (Arc<dyn RealToComplex<f32>>, Arc<dyn ComplexToReal<f32>>) {
    let mut planner = RealFftPlanner::new();
    (planner.plan_fft_forward(n), planner.plan_fft_inverse(n))
}

impl Fft {
    /// Plans the transform. `rustfft` does its own dispatch, so `_isa` is ignored.
    pub fn build(self, _isa: Isa) -> Box<dyn Kernel> {
        let n = self.n;
        if self.row_count * n == 0 {
            return Box::new(NoopKernel);
        }
        let (complex_len, half_spectrum_len) = (2 * n, 2 * (n / 2 + 1));
        let (plan, input_row_len, output_row_len) = match self.kind {
            FftKind::Forward => {
                (Plan::Complex(FftPlanner::new().plan_fft_forward(n)), complex_len, complex_len)
            }
            FftKind::Inverse => {
                (Plan::Complex(FftPlanner::new().plan_fft_inverse(n)), complex_len, complex_len)
            }
            FftKind::RealForward => {
                (Plan::FromReal(RealFftPlanner::new().plan_fft_forward(n)), n, half_spectrum_len)
            }
            FftKind::RealInverse => {
                (Plan::ToReal(RealFftPlanner::new().plan_fft_inverse(n)), half_spectrum_len, n)
            }
        };
        let plan_scratch_len = match &plan {
            Plan::Complex(fft) => fft.get_outofplace_scratch_len(),
            Plan::FromReal(fft) => fft.get_scratch_len(),
            Plan::ToReal(fft) => fft.get_scratch_len(),
        };
        Box::new(FftKernel {
            description: self,
            plan,
            input_row_len,
            output_row_len,
            plan_scratch_len,
        })
    }
}

enum Plan {
    Complex(Arc<dyn ComplexFft<f32>>),
    FromReal(Arc<dyn RealToComplex<f32>>),
    ToReal(Arc<dyn ComplexToReal<f32>>),
}

/// One task per row. The plans overwrite their input, so each row is first copied to the scratch.
struct FftKernel {
    description: Fft,
    plan: Plan,
    input_row_len: usize,
    output_row_len: usize,
    /// In complex values.
    plan_scratch_len: usize,
}

impl FftKernel {
    fn transform_row(&self, input: &mut [f32], out: &mut [f32], plan_scratch: &mut [Complex32]) {
        let Fft { kind, n, .. } = self.description;
        if matches!(kind, FftKind::Inverse | FftKind::RealInverse) {
            let scale = 1.0 / n as f32;
            input.iter_mut().for_each(|value| *value *= scale);
        }
        let result = match &self.plan {
            Plan::Complex(fft) => {
                return fft.process_outofplace_with_scratch(
                    as_complex(input),
                    as_complex(out),
                    plan_scratch,
                );
            }
            Plan::FromReal(fft) => fft.process_with_scratch(input, as_complex(out), plan_scratch),
            Plan::ToReal(fft) => {
                let bins = as_complex(input);
                bins[0].im = 0.0;
                if n.is_multiple_of(2) {
                    bins[n / 2].im = 0.0;
                }
                fft.process_with_scratch(bins, out, plan_scratch)
            }
        };
        result.expect("the buffer lengths match the FFT plan");
    }
}

fn as_complex(values: &mut [f32]) -> &mut [Complex32] {
    // SAFETY: `Complex32` is `repr(C)` with two `f32` fields, and the result covers only `values`.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), values.len() / 2) }
}

impl Kernel for FftKernel {
    fn task_count(&self) -> usize {
        self.description.row_count
    }

    fn scratch_len(&self) -> usize {
        self.input_row_len.next_multiple_of(CACHE_LINE_LEN) + 2 * self.plan_scratch_len
    }

    fn required_arena_len(&self) -> usize {
        let Fft { row_count, input_offset, output_offset, .. } = self.description;
        (input_offset + row_count * self.input_row_len)
            .max(output_offset + row_count * self.output_row_len)
    }

    unsafe fn run(&self, arena: *mut f32, scratch: *mut f32, tasks: Range<usize>) {
        // SAFETY: the scratch has `scratch_len` elements, and this call uses it exclusively.
        let scratch = unsafe { slice::from_raw_parts_mut(scratch, self.scratch_len()) };
        let (input_copy, plan_scratch) =
            scratch.split_at_mut(self.input_row_len.next_multiple_of(CACHE_LINE_LEN));
        let (input_copy, plan_scratch) =
            (&mut input_copy[..self.input_row_len], as_complex(plan_scratch));
        for row in tasks {
            // SAFETY: both rows end within `required_arena_len`, and no other task uses the output
            // row.
            let out = unsafe {
                let input = arena.add(self.description.input_offset + row * self.input_row_len);
                input_copy.copy_from_slice(slice::from_raw_parts(input, self.input_row_len));
                let out = arena.add(self.description.output_offset + row * self.output_row_len);
                slice::from_raw_parts_mut(out, self.output_row_len)
            };
            self.transform_row(input_copy, out, plan_scratch);
        }
    }
}
