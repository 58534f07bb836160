//! fp16 GEMM and GEMV loops. Each function requires a CPU that
//! [`detect_level`](super::detect_level) accepts and `k >= 1`, and reads `k` rounded up to four.
//!
//! Each element of a transposed lhs is two consecutive fp16 values. The `*_f32_acc` functions
//! accumulate in f32. The `*_fp16_acc` functions require FEAT_SME_F16F16, and write one fp16 sum
//! per [`K_BLOCK_LEN`] values of `k`. Those two add in the same order, so they are bit-identical.

use super::TransposedLhs;

/// Values of `k` per fp16 sum. Storing a tile takes about a quarter of the time of one block.
pub(crate) const K_BLOCK_LEN: usize = 256;

/// The addresses of the first four rows of 32 fp16 weights. Row `i + 4` directly follows row `i`.
pub(crate) type Strip = [*const f32; 4];

/// For each of four rows, loads both strips at offset `x9` into `z0` and `z1` and the next lhs
/// value into `z2`, and runs `$multiply`.
macro_rules! multiply_four_rows {
    ($multiply:literal) => {
        multiply_four_rows!($multiply, "x1" "x5", "x2" "x6", "x3" "x7", "x4" "x8")
    };
    ($multiply:literal, $($first:literal $second:literal),*) => {
        concat!($(
            "ld1h {{z0.h}}, p0/z, [", $first, ", x9, lsl #1]\n",
            "ld1h {{z1.h}}, p0/z, [", $second, ", x9, lsl #1]\n",
            "ld1rh {{z2.h}}, p0/z, [x0]\n",
            "add x0, x0, #2\n",
            $multiply, "\n",
        )* "add x9, x9, #32")
    };
}

/// Loads one step of an lhs tile into `z0` and `z1`, and rhs rows at offset `x9` into the named
/// registers.
macro_rules! load_step {
    ($($vector:literal $row:literal),*) => {
        concat!(
            "ld1h {{z0.h}}, p0/z, [x0]\n",
            "ld1h {{z1.h}}, p0/z, [x0, #1, mul vl]\n",
            "add x0, x0, #128\n",
            $("ld1h {{", $vector, ".h}}, p0/z, [", $row, ", x9, lsl #1]\n",)*
        )
    };
}

/// Multiplies every lhs tile by one strip, and writes the first 32 columns of each row of `acc`.
///
/// # Safety
/// The operands are readable, and `acc` is writable for whole tiles.
pub(crate) unsafe fn gemm_f32_acc(lhs: TransposedLhs, k: usize, strip: Strip, acc: *mut f32) {
    macro_rules! multiply {
        () => {
            "
            zip1 z4.h, z2.h, z3.h
            zip2 z5.h, z2.h, z3.h
            fmopa za0.s, p0/m, p0/m, z0.h, z4.h
            fmopa za1.s, p0/m, p0/m, z0.h, z5.h
            fmopa za2.s, p0/m, p0/m, z1.h, z4.h
            fmopa za3.s, p0/m, p0/m, z1.h, z5.h
            "
        };
    }
    // SAFETY: the caller guarantees the CPU features and valid buffers.
    unsafe {
        streaming_asm!(
            "
            2:
            zero {{za}}
            mov x0, x16
            mov x9, #0
            mov x11, x13
            3:
            ",
            load_step!("z2" "x1", "z3" "x2"),
            multiply!(),
            load_step!("z2" "x3", "z3" "x4"),
            multiply!(),
            "
            add x9, x9, #32
            subs x11, x11, #1
            b.ne 3b
            ",
            store_za_tiles!(),
            "
            add x16, x16, x17, lsl #2
            subs x14, x14, #1
            b.ne 2b
            ";
            in("x1") strip[0], in("x2") strip[1], in("x3") strip[2], in("x4") strip[3],
            in("x13") k.div_ceil(4), in("x14") lhs.tile_count, in("x15") acc,
            in("x16") lhs.start, in("x17") lhs.tile_stride,
        );
    }
}

/// Multiplies one contiguous fp16 row by two strips, and writes one row of `acc`.
///
/// # Safety
/// The operands are readable, and `acc` is writable for one row.
pub(crate) unsafe fn gemv_f32_acc(lhs: *const f32, k: usize, [a, b]: [Strip; 2], acc: *mut f32) {
    // SAFETY: the caller guarantees the CPU features and valid buffers.
    unsafe {
        streaming_asm!(
            "
            zero {{za}}
            mov x9, #0
            mov w11, #0
            2:
            ",
            multiply_four_rows!("fmlal za.s[w11, 0:1, vgx2], {{z0.h, z1.h}}, z2.h"),
            // The even columns are in the first group of vectors, and the odd ones in the second.
            "
            subs x13, x13, #1
            b.ne 2b
            mova {{z4.d, z5.d}}, za.d[w11, 0, vgx2]
            mova {{z6.d, z7.d}}, za.d[w11, 1, vgx2]
            zip {{z0.s, z1.s}}, z4.s, z6.s
            zip {{z2.s, z3.s}}, z5.s, z7.s
            ptrue pn8.s
            st1w {{z0.s-z3.s}}, pn8, [x15]
            ";
            in("x1") a[0], in("x2") a[1], in("x3") a[2], in("x4") a[3],
            in("x5") b[0], in("x6") b[1], in("x7") b[2], in("x8") b[3],
            in("x0") lhs, in("x13") k.div_ceil(4), in("x15") acc,
        );
    }
}

/// Zeros ZA, and moves up to one block of steps from the remaining count in `x10` to `x12`.
macro_rules! start_block {
    () => {
        "
        zero {{za}}
        mov x12, #{block_steps}
        cmp x10, x12
        csel x12, x10, x12, lo
        sub x10, x10, x12
        "
    };
}

/// Multiplies every lhs tile by two strips. `acc` is `[tiles, k_blocks, TILE_ROWS, TILE_COLUMNS]`.
///
/// # Safety
/// The CPU has FEAT_SME_F16F16, the operands are readable, and `acc` is writable.
pub(crate) unsafe fn gemm_fp16_acc(
    lhs: TransposedLhs,
    k: usize,
    [a, b]: [Strip; 2],
    acc: *mut u16,
) {
    macro_rules! multiply {
        () => {
            "
            uzp {{z6.h, z7.h}}, z0.h, z1.h
            fmopa za0.h, p0/m, p0/m, z6.h, z2.h
            fmopa za1.h, p0/m, p0/m, z6.h, z3.h
            fmopa za0.h, p0/m, p0/m, z7.h, z4.h
            fmopa za1.h, p0/m, p0/m, z7.h, z5.h
            "
        };
    }
    // SAFETY: the caller guarantees the CPU features and valid buffers.
    unsafe {
        streaming_asm!(
            "
            2:
            mov x0, x16
            mov x9, #0
            mov x10, x13
            3:
            ",
            start_block!(),
            "4:",
            load_step!("z2" "x1", "z3" "x5", "z4" "x2", "z5" "x6"),
            multiply!(),
            load_step!("z2" "x3", "z3" "x7", "z4" "x4", "z5" "x8"),
            multiply!(),
            "
            add x9, x9, #32
            subs x12, x12, #1
            b.ne 4b
            mov x11, #32
            5:
            st1h {{za0h.h[w12, 0]}}, p0, [x15]
            st1h {{za1h.h[w12, 0]}}, p0, [x15, x11, lsl #1]
            add x15, x15, #128
            add w12, w12, #1
            cmp w12, #32
            b.ne 5b
            cbnz x10, 3b
            add x16, x16, x17, lsl #2
            subs x14, x14, #1
            b.ne 2b
            ";
            block_steps = const K_BLOCK_LEN / 4,
            in("x1") a[0], in("x2") a[1], in("x3") a[2], in("x4") a[3],
            in("x5") b[0], in("x6") b[1], in("x7") b[2], in("x8") b[3],
            in("x13") k.div_ceil(4), in("x14") lhs.tile_count, in("x15") acc,
            in("x16") lhs.start, in("x17") lhs.tile_stride,
        );
    }
}

/// Multiplies one contiguous fp16 row by two strips. `acc` is `[k_blocks, TILE_COLUMNS]`.
///
/// # Safety
/// The CPU has FEAT_SME_F16F16, the operands are readable, and `acc` is writable.
pub(crate) unsafe fn gemv_fp16_acc(lhs: *const f32, k: usize, [a, b]: [Strip; 2], acc: *mut u16) {
    // SAFETY: the caller guarantees the CPU features and valid buffers.
    unsafe {
        streaming_asm!(
            "
            ptrue pn8.h
            mov x9, #0
            mov w11, #0
            2:
            ",
            start_block!(),
            "3:",
            multiply_four_rows!("fmla za.h[w11, 0, vgx2], {{z0.h, z1.h}}, z2.h"),
            "
            subs x12, x12, #1
            b.ne 3b
            mova {{z0.d, z1.d}}, za.d[w11, 0, vgx2]
            st1h {{z0.h, z1.h}}, pn8, [x15]
            add x15, x15, #128
            cbnz x10, 2b
            ";
            block_steps = const K_BLOCK_LEN / 4,
            in("x1") a[0], in("x2") a[1], in("x3") a[2], in("x4") a[3],
            in("x5") b[0], in("x6") b[1], in("x7") b[2], in("x8") b[3],
            in("x0") lhs, in("x10") k.div_ceil(4), in("x15") acc,
        );
    }
}
