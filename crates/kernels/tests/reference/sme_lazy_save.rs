//! SME kernels under a caller that has left ZA dormant, as the lazy-save scheme of AAPCS64 allows.

use std::arch::asm;
use std::sync::Arc;

use half::f16;
use pulsenn_kernels::{
    Epilogue, Gemm, GemmRhs, GroupOffsets, KSegment, Kernel, PackedF32, PackedWeightOnly,
    WeightEncoding,
};

use crate::case::{TestCase, run_cases};

/// ZA is a square of this many bytes, with 512-bit streaming vectors.
const SLICE_BYTES: usize = 64;
/// The initial value of the save buffer.
const UNWRITTEN: u8 = 0xa5;

type Za = [[u8; SLICE_BYTES]; SLICE_BYTES];

#[repr(C, align(16))]
struct SaveBuffer(Za);

#[repr(C, align(16))]
struct Tpidr2Block {
    za_save_buffer: *mut SaveBuffer,
    num_za_save_slices: u16,
    reserved: [u8; 6],
}

struct SmeRegisters {
    tpidr2: u64,
    svcr: u64,
}

/// Turns ZA on, loads `contents` into it, and sets up a lazy save through `block`.
///
/// # Safety
/// The CPU has SME with 512-bit vectors, and `block` and its buffer outlive the dormant state.
unsafe fn make_za_dormant(contents: &Za, block: &Tpidr2Block) {
    // SAFETY: the caller guarantees SME support, and each load reads one slice of `contents`.
    unsafe {
        asm!(".arch_extension sme", "smstart za");
        for (index, slice) in contents.iter().enumerate() {
            asm!(
                ".arch_extension sme",
                "ldr za[w12, 0], [{}]",
                in(reg) slice.as_ptr(),
                in("x12") index,
            );
        }
        asm!(".arch_extension sme", "msr tpidr2_el0, {}", in(reg) block);
    }
}

/// Returns the current SME registers, and then abandons any lazy save and turns ZA off.
///
/// # Safety
/// The CPU has SME.
unsafe fn take_sme_registers() -> SmeRegisters {
    let (tpidr2, svcr);
    // SAFETY: the caller guarantees SME support.
    unsafe {
        asm!(
            ".arch_extension sme",
            "mrs {tpidr2}, tpidr2_el0",
            "mrs {svcr}, svcr",
            "msr tpidr2_el0, xzr",
            "smstop za",
            tpidr2 = out(reg) tpidr2,
            svcr = out(reg) svcr,
        );
    }
    SmeRegisters { tpidr2, svcr }
}

/// Builds a GEMM of `m` rows that is large enough for SME, and expects its exact result.
fn build_sme_gemm(case: &mut TestCase, m: usize, uses_fp16: bool) -> Box<dyn Kernel> {
    let n = 64;
    let k = (1 << 17) / (m * n);
    let weights: Vec<f32> = (0..k * n).map(|_| case.rng.i8(-1..=1).into()).collect();
    let (indirection, out_rows) = (case.reserve_rows(m, k), case.reserve_rows(m, n));
    for (&row, &out_row) in indirection.iter().zip(&out_rows) {
        let lhs: Vec<f32> = (0..k).map(|_| case.rng.i8(-1..=1).into()).collect();
        case.arena[row as usize..][..k].copy_from_slice(&lhs);
        for j in 0..n {
            let sum: f32 = (0..k).map(|i| lhs[i] * weights[i * n + j]).sum();
            case.expect_near(out_row as usize + j, sum.into(), 0.0);
        }
    }
    let rhs = if uses_fp16 {
        let packed = PackedWeightOnly::new(
            case.isa,
            [1, k, n],
            WeightEncoding::F16,
            k,
            |_, i, j| f16::from_f32(weights[i * n + j] * 8192.0).to_bits(),
            |_, _, _| [1.0 / 8192.0, 0.0],
        );
        GemmRhs::WeightOnly(Arc::new(packed.with_fp16_arithmetic()))
    } else {
        let k_offsets: Vec<_> = (0..k).map(|i| i * n).collect();
        let n_offsets: Vec<_> = (0..n).collect();
        GemmRhs::F32(Arc::new(PackedF32::new(case.isa, &weights, &[0], &k_offsets, &n_offsets)))
    };
    let gemm = Gemm {
        n,
        segments: vec![KSegment { len: k, stride: 1 }],
        indirection,
        out_rows,
        groups: vec![GroupOffsets::default()],
        rhs,
        epilogue: Epilogue::default(),
    };
    gemm.build(case.isa)
}

/// Checks an SME GEMM that starts with `slice_count` live slices in a dormant ZA. `None` passes a
/// null save buffer.
fn check_lazy_save(m: usize, uses_fp16: bool, slice_count: Option<usize>) {
    run_cases(1, |case| {
        if !["sme2", "sme-f16f16"].contains(&case.isa.name()) {
            return;
        }
        let kernel = build_sme_gemm(case, m, uses_fp16);
        assert!(kernel.profile_suffix().contains("on SME"), "the GEMM must run on SME");
        let mut contents: Za = [[0; SLICE_BYTES]; SLICE_BYTES];
        case.rng.fill(contents.as_flattened_mut());
        let mut buffer = SaveBuffer([[UNWRITTEN; SLICE_BYTES]; SLICE_BYTES]);
        let block = Tpidr2Block {
            za_save_buffer: slice_count.map_or(std::ptr::null_mut(), |_| &raw mut buffer),
            num_za_save_slices: slice_count.unwrap_or(SLICE_BYTES) as u16,
            reserved: [0; 6],
        };

        // SAFETY: the ISA has SME with 512-bit vectors, and the dormant state ends in this block.
        let registers = unsafe {
            make_za_dormant(&contents, &block);
            case.check_kernel(kernel);
            take_sme_registers()
        };

        assert_eq!(registers.tpidr2, 0, "TPIDR2_EL0 must be null after a committed save");
        assert_eq!(registers.svcr, 0, "streaming mode and ZA must be off after the kernel");
        let mut expected = contents;
        expected[slice_count.unwrap_or(0)..].fill([UNWRITTEN; SLICE_BYTES]);
        assert!(buffer.0 == expected, "the buffer must contain exactly the live slices");
    });
}

#[test]
fn every_sme_loop_commits_a_dormant_za() {
    for (m, uses_fp16) in [(1, false), (16, false), (1, true), (16, true)] {
        check_lazy_save(m, uses_fp16, Some(SLICE_BYTES));
    }
}

#[test]
fn a_lazy_save_stores_only_the_live_slices() {
    for slice_count in [None, Some(0), Some(5)] {
        check_lazy_save(16, false, slice_count);
    }
}
