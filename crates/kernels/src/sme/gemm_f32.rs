//! f32 GEMM and GEMV loops. Each function requires a CPU that [`detect_level`](super::detect_level)
//! accepts, and `k >= 1`.

use super::TransposedLhs;

/// `k` rows of at most one streaming vector of columns.
#[derive(Clone, Copy)]
pub(crate) struct RhsPanel {
    pub start: *const f32,
    /// The row stride.
    pub stride: usize,
    pub column_count: usize,
}

/// Multiplies every lhs tile by two panels, and writes the first 32 columns of each row of `acc`.
///
/// # Safety
/// The operands are readable for `k` steps, and `acc` is writable for whole tiles.
pub(crate) unsafe fn gemm(lhs: TransposedLhs, k: usize, [a, b]: [RhsPanel; 2], acc: *mut f32) {
    // SAFETY: the caller guarantees the CPU features and valid buffers.
    unsafe {
        streaming_asm!(
            "
            whilelt p1.s, xzr, x5
            whilelt p2.s, xzr, x6
            2:
            zero {{za}}
            mov x0, x16
            mov x9, #0
            mov x10, #0
            mov x11, x13
            3:
            ld1w {{z0.s}}, p0/z, [x0]
            ld1w {{z1.s}}, p0/z, [x0, #1, mul vl]
            ld1w {{z2.s}}, p1/z, [x1, x9, lsl #2]
            ld1w {{z3.s}}, p2/z, [x2, x10, lsl #2]
            add x0, x0, #128
            add x9, x9, x3
            add x10, x10, x4
            fmopa za0.s, p0/m, p0/m, z0.s, z2.s
            fmopa za1.s, p0/m, p0/m, z0.s, z3.s
            fmopa za2.s, p0/m, p0/m, z1.s, z2.s
            fmopa za3.s, p0/m, p0/m, z1.s, z3.s
            subs x11, x11, #1
            b.ne 3b
            ",
            store_za_tiles!(),
            "
            add x16, x16, x17, lsl #2
            subs x14, x14, #1
            b.ne 2b
            ";
            in("x1") a.start, in("x3") a.stride, in("x5") a.column_count,
            in("x2") b.start, in("x4") b.stride, in("x6") b.column_count,
            in("x13") k, in("x14") lhs.tile_count, in("x15") acc,
            in("x16") lhs.start, in("x17") lhs.tile_stride,
        );
    }
}

/// Multiplies one contiguous row of `k` elements by four panels, and writes one row of `acc`.
///
/// # Safety
/// The operands are readable for `k` steps, and `acc` is writable for one row.
pub(crate) unsafe fn gemv(lhs: *const f32, k: usize, [a, b, c, d]: [RhsPanel; 4], acc: *mut f32) {
    // SAFETY: the caller guarantees the CPU features and valid buffers.
    unsafe {
        streaming_asm!(
            "
            whilelt p1.s, xzr, x9
            whilelt p2.s, xzr, x10
            whilelt p3.s, xzr, x11
            whilelt p4.s, xzr, x12
            zero {{za}}
            mov w11, #0
            2:
            ld1w {{z0.s}}, p1/z, [x1]
            ld1w {{z1.s}}, p2/z, [x2]
            ld1w {{z2.s}}, p3/z, [x3]
            ld1w {{z3.s}}, p4/z, [x4]
            ld1rw {{z4.s}}, p0/z, [x0]
            add x0, x0, #4
            add x1, x1, x5, lsl #2
            add x2, x2, x6, lsl #2
            add x3, x3, x7, lsl #2
            add x4, x4, x8, lsl #2
            fmla za.s[w11, 0, vgx4], {{z0.s-z3.s}}, z4.s
            subs x13, x13, #1
            b.ne 2b
            mova {{z0.d-z3.d}}, za.d[w11, 0, vgx4]
            ptrue pn8.s
            st1w {{z0.s-z3.s}}, pn8, [x15]
            ";
            in("x1") a.start, in("x5") a.stride, in("x9") a.column_count,
            in("x2") b.start, in("x6") b.stride, in("x10") b.column_count,
            in("x3") c.start, in("x7") c.stride, in("x11") c.column_count,
            in("x4") d.start, in("x8") d.stride, in("x12") d.column_count,
            in("x0") lhs, in("x13") k, in("x15") acc,
        );
    }
}
