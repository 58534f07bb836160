//! The interpreter that runs an elementwise program on one block at a time.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::blocks::{Blocks, InputAccess, OutputAccess};
use super::program::{OperandSlot, Operation, Program, Step};
use super::{Binary, Elementwise, Unary};
use crate::aligned_buffer::pad_stride;
use crate::kernel::SimdKernel;
use crate::simd::convert::round_to_bf16;
use crate::simd::{SimdExt, math};
use crate::{Isa, Source};

/// One task per block. The scratch contains the registers, a slot per input, and the table of
/// operand bases.
pub(super) struct Interpreter {
    program: Program,
    blocks: Blocks,
    sources: Vec<Source>,
}

/// A block of elements, or one vector that is broadcast to the block.
#[derive(Clone, Copy)]
struct Operand {
    data: *const f32,
    /// ANDed with each index: all ones for a block, and zero for a broadcast vector.
    index_mask: usize,
    line_stride: usize,
}

impl Operand {
    fn from_block(data: *const f32, line_stride: usize) -> Self {
        Self { data, index_mask: !0, line_stride }
    }

    fn from_vector(data: *const f32) -> Self {
        Self { data, index_mask: 0, line_stride: 0 }
    }

    /// # Safety
    /// `bases[slot.base]` is initialized.
    #[inline(always)]
    unsafe fn from_slot(slot: OperandSlot, bases: *const Operand) -> Self {
        // SAFETY: the caller upholds the same preconditions.
        let base = unsafe { bases.add(slot.base).read() };
        Self { data: base.data.wrapping_add(slot.offset), ..base }
    }
}

/// The lines that a step writes.
#[derive(Clone, Copy)]
struct Destination {
    data: *mut f32,
    line_len: usize,
    line_stride: usize,
}

impl Destination {
    /// A register, whose lines are padded to `line_len`.
    #[inline(always)]
    fn from_register(data: *mut f32, line_len: usize) -> Self {
        Self { data, line_len, line_stride: line_len }
    }
}

impl Interpreter {
    pub fn new(elementwise: Elementwise, isa: Isa) -> Self {
        let blocks = Blocks::new(isa, &elementwise);
        let max_block_len = blocks
            .blocks
            .iter()
            .map(|block| block.line_count * block.line_len.next_multiple_of(isa.lanes()))
            .max()
            .unwrap_or(0);
        // A padded stride avoids 4K aliasing between slots, which makes loads wait for unrelated
        // stores.
        let slot_len = pad_stride(max_block_len);
        let program = Program::new(&elementwise.program, elementwise.inputs.len(), slot_len);
        Self {
            program,
            blocks,
            sources: elementwise.inputs.into_iter().map(|input| input.source).collect(),
        }
    }

    pub fn task_count(&self) -> usize {
        self.blocks.blocks.len()
    }

    pub fn scratch_len(&self) -> usize {
        let base_count = OperandSlot::FIRST_INPUT + self.sources.len();
        self.input_slot_offset(self.sources.len())
            + base_count * size_of::<Operand>() / size_of::<f32>()
    }

    /// The scratch offset of the slot of input number `input`.
    #[inline(always)]
    fn input_slot_offset(&self, input: usize) -> usize {
        (self.program.register_count + input) * self.program.slot_len
    }
}

impl SimdKernel for Interpreter {
    #[inline(always)]
    unsafe fn run<S: SimdExt>(
        &self,
        simd: S,
        arena: *mut f32,
        scratch: *mut f32,
        tasks: Range<usize>,
        _: bool,
    ) {
        let Blocks { blocks, input_accesses, gathers, out_rows, n } = &self.blocks;
        let input_count = self.sources.len();
        // SAFETY: every offset was checked against its constant or included in
        // `required_arena_len`, a slot fits any padded block, and over-reads are shorter than
        // `OVERREAD_PADDING`. `bases` is aligned, and initialized before a block's first step.
        unsafe {
            let bases = scratch.add(self.input_slot_offset(input_count)).cast::<Operand>();
            bases
                .add(OperandSlot::SCALARS)
                .write(Operand::from_vector(self.program.scalars.as_ptr()));
            for task in tasks {
                let (block, input_accesses) =
                    (&blocks[task], &input_accesses[task * input_count..]);
                let padded_line_len = block.line_len.next_multiple_of(S::LANES);
                bases
                    .add(OperandSlot::REGISTERS)
                    .write(Operand::from_block(scratch, padded_line_len));
                for (input, (access, source)) in
                    input_accesses.iter().zip(&self.sources).enumerate()
                {
                    let (src, slot) =
                        (source.base_ptr(arena), scratch.add(self.input_slot_offset(input)));
                    bases.add(OperandSlot::FIRST_INPUT + input).write(match *access {
                        InputAccess::InPlace { offset, line_stride } => {
                            Operand::from_block(src.add(offset), line_stride)
                        }
                        InputAccess::Broadcast { offset } => {
                            simd.store(slot, simd.splat(*src.add(offset)));
                            Operand::from_vector(slot)
                        }
                        InputAccess::Gather { offset, gather_index } => {
                            gathers[gather_index].run(simd, src.add(offset), slot);
                            Operand::from_block(slot, padded_line_len)
                        }
                    });
                }
                // The last step reads each element before it writes it, so it may use any register.
                let output = match block.output {
                    OutputAccess::InPlace { offset, line_stride } => Destination {
                        data: arena.add(offset),
                        line_len: block.line_len,
                        line_stride,
                    },
                    OutputAccess::Rows(_) => Destination::from_register(scratch, padded_line_len),
                };
                let mut steps = self.program.steps.iter();
                while let Some(step) = steps.next() {
                    let dst = if steps.len() == 0 {
                        output
                    } else {
                        Destination::from_register(scratch.add(step.result_offset), padded_line_len)
                    };
                    run_step(simd, step, bases, dst, block.line_count);
                }
                if let OutputAccess::Rows(rows) = &block.output {
                    for (r, &row) in out_rows[rows.clone()].iter().enumerate() {
                        simd.copy_elements(
                            scratch
                                .add(r * if block.line_count > 1 { padded_line_len } else { *n }),
                            arena.add(row as usize),
                            *n,
                        );
                    }
                }
            }
        }
    }
}

/// Runs `step` on `line_count` lines.
///
/// # Safety
/// The destination is writable for `line_count` lines. The step's `bases` are initialized, and its
/// operands are readable for `line_len` rounded up to whole vectors. An operand that overlaps the
/// destination starts at the same address.
#[inline(always)]
unsafe fn run_step<S: SimdExt>(
    simd: S,
    step: &Step,
    bases: *const Operand,
    Destination { data: dst, line_len: len, line_stride }: Destination,
    line_count: usize,
) {
    macro_rules! apply_op {
        (|$($name:ident),*| $result:expr) => { apply_op!(false, |$($name),*| $result) };
        // Unrolled, since loop overhead would dominate a cheap operation.
        (cheap |$($name:ident),*| $result:expr) => { apply_op!(true, |$($name),*| $result) };
        ($unroll:literal, |$($name:ident),*| $result:expr) => {{
            let [$($name,)* ..] = step.operands;
            // SAFETY: the caller guarantees valid operands and a valid destination.
            unsafe {
                $(let $name = Operand::from_slot($name, bases);)*
                for line in 0..line_count {
                    $(let mut $name = ($name.data.add(line * $name.line_stride), $name.index_mask);)*
                    let (mut dst, mut len) = (dst.add(line * line_stride), len);
                    while $unroll && len >= 4 * S::LANES {
                        for offset in [0, 1, 2, 3].map(|v| v * S::LANES) {
                            $(let $name = simd.load($name.0.add(offset & $name.1));)*
                            simd.store(dst.add(offset), $result);
                        }
                        $($name.0 = $name.0.add((4 * S::LANES) & $name.1);)*
                        (dst, len) = (dst.add(4 * S::LANES), len - 4 * S::LANES);
                    }
                    simd.fill_with(dst, len, #[inline(always)] |offset| {
                        $(let $name = simd.load($name.0.add(offset & $name.1));)*
                        $result
                    })
                }
            }
        }};
    }
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    match step.operation {
        Operation::Copy => apply_op!(|x| x),
        Operation::MulAdd => apply_op!(cheap | a, b, c | a.mul_add(b, c)),
        Operation::Select => apply_op!(|a, b, c| a.simd_eq(zero).select(c, b)),
        Operation::Unary(function) => match function {
            Unary::Neg => apply_op!(|x| -x),
            Unary::Abs => apply_op!(|x| x.abs()),
            Unary::Sqrt => apply_op!(|x| x.sqrt()),
            Unary::Recip => apply_op!(|x| one / x),
            Unary::Exp => apply_op!(|x| math::exp(simd, x)),
            Unary::Log => apply_op!(|x| math::log(simd, x)),
            Unary::Sigmoid => apply_op!(|x| math::sigmoid(simd, x)),
            Unary::Tanh => apply_op!(|x| math::tanh(simd, x)),
            Unary::Erf => apply_op!(|x| math::erf(simd, x)),
            Unary::Gelu => apply_op!(|x| math::gelu(simd, x)),
            Unary::Softplus => apply_op!(|x| math::softplus(simd, x)),
            Unary::Sin => apply_op!(|x| math::sin(simd, x)),
            Unary::Cos => apply_op!(|x| math::cos(simd, x)),
            Unary::Atan => apply_op!(|x| math::atan(simd, x)),
            Unary::Floor => apply_op!(|x| x.floor()),
            Unary::Ceil => apply_op!(|x| x.ceil()),
            Unary::Round => apply_op!(|x| x.round_ties_even()),
            Unary::Sign => apply_op!(|x| math::sign(simd, x)),
            Unary::Trunc => apply_op!(|x| x.is_nan().select(zero, x.trunc() + zero)),
            Unary::ToF16 => apply_op!(|x| simd.round_to_f16(x)),
            Unary::ToBf16 => apply_op!(|x| round_to_bf16::<S>(x)),
        },
        Operation::Binary(function) => match function {
            Binary::Add => apply_op!(cheap | a, b | a + b),
            Binary::Sub => apply_op!(cheap | a, b | a - b),
            Binary::Mul => apply_op!(cheap | a, b | a * b),
            Binary::Div => apply_op!(|a, b| a / b),
            Binary::Pow => apply_op!(|a, b| math::pow(simd, a, b)),
            Binary::Min => apply_op!(cheap | a, b | math::min::<S>(a, b)),
            Binary::Max => apply_op!(cheap | a, b | math::max::<S>(a, b)),
            Binary::Leaky => apply_op!(cheap | a, b | math::leaky_relu::<S>(a, b)),
            Binary::Equal => apply_op!(|a, b| a.simd_eq(b).select(one, zero)),
            Binary::Less => apply_op!(|a, b| a.simd_lt(b).select(one, zero)),
            Binary::LessOrEqual => apply_op!(|a, b| a.simd_le(b).select(one, zero)),
        },
    }
}
