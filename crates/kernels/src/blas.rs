//! The binding of `cblas_sgemm`: Accelerate, which is the only interface to the AMX coprocessor of
//! Apple's M1 to M3, or OpenBLAS.

#![cfg_attr(not(any(target_vendor = "apple", feature = "openblas")), allow(dead_code))]

/// Whether this build links a BLAS.
pub(crate) const IS_LINKED: bool = cfg!(any(target_vendor = "apple", feature = "openblas"));

/// A row-major matrix.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub start: *const f32,
    /// At least the length of a row.
    pub row_stride: usize,
}

/// `out = lhs * rhs`, or `out += lhs * rhs` if `accumulate` is set. `lhs` is `[m, k]` and `rhs` is
/// `[k, n]`.
#[derive(Clone, Copy)]
pub(crate) struct Sgemm {
    /// `[m, k, n]`.
    pub shape: [usize; 3],
    pub lhs: Matrix,
    /// Whether `lhs` is stored as `[k, m]`.
    pub is_lhs_transposed: bool,
    pub rhs: Matrix,
    pub out: Matrix,
    pub accumulate: bool,
}

impl Sgemm {
    /// # Safety
    /// [`IS_LINKED`] is true. `lhs` and `rhs` are readable, `out` is writable and overlaps neither,
    /// and all sizes and strides are positive and below 2^31.
    #[cfg(any(target_vendor = "apple", feature = "openblas"))]
    pub unsafe fn run(self) {
        use std::ffi::c_int;

        const ROW_MAJOR: c_int = 101;
        const NO_TRANS: c_int = 111;
        const TRANS: c_int = 112;

        #[cfg_attr(feature = "openblas", link(name = "openblas"))]
        #[cfg_attr(not(feature = "openblas"), link(name = "Accelerate", kind = "framework"))]
        unsafe extern "C" {
            fn cblas_sgemm(
                layout: c_int,
                trans_a: c_int,
                trans_b: c_int,
                m: c_int,
                n: c_int,
                k: c_int,
                alpha: f32,
                a: *const f32,
                lda: c_int,
                b: *const f32,
                ldb: c_int,
                beta: f32,
                c: *mut f32,
                ldc: c_int,
            );
        }

        let (Self { lhs, rhs, out, .. }, [m, k, n]) = (self, self.shape.map(|len| len as c_int));
        // SAFETY: the caller guarantees valid matrices. With `beta` = 0, `out` is not read.
        unsafe {
            cblas_sgemm(
                ROW_MAJOR,
                if self.is_lhs_transposed { TRANS } else { NO_TRANS },
                NO_TRANS,
                m,
                n,
                k,
                1.0,
                lhs.start,
                lhs.row_stride as c_int,
                rhs.start,
                rhs.row_stride as c_int,
                f32::from(self.accumulate),
                out.start.cast_mut(),
                out.row_stride as c_int,
            );
        }
    }

    /// # Safety
    /// Unreachable, since no [`Isa`](crate::Isa) of this build has a BLAS.
    #[cfg(not(any(target_vendor = "apple", feature = "openblas")))]
    pub unsafe fn run(self) {
        unreachable!("no BLAS is linked");
    }
}
