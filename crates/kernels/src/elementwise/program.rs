//! Register allocation: resolves the operands of an elementwise program to slots.

use super::{Arg, Binary, Instruction, Unary};
use crate::AlignedBuffer;
use crate::aligned_buffer::CACHE_LINE_LEN;

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Copy,
    Unary(Unary),
    Binary(Binary),
    MulAdd,
    Select,
}

/// The location of an operand: `offset` elements past entry `base` of the per-block table of base
/// addresses.
#[derive(Clone, Copy)]
pub(super) struct OperandSlot {
    pub base: usize,
    pub offset: usize,
}

impl OperandSlot {
    pub const REGISTERS: usize = 0;
    /// The base of [`Program::scalars`].
    pub const SCALARS: usize = 1;
    /// Input `i` has the base `FIRST_INPUT + i`.
    pub const FIRST_INPUT: usize = 2;
}

pub(super) struct Step {
    pub operation: Operation,
    /// An operation with fewer than three operands repeats its last one.
    pub operands: [OperandSlot; 3],
    /// The scratch offset of the destination register.
    pub result_offset: usize,
}

pub(super) struct Program {
    /// Never empty.
    pub steps: Vec<Step>,
    /// Each scalar, broadcast to a cache line.
    pub scalars: AlignedBuffer,
    pub register_count: usize,
    /// Elements per register.
    pub slot_len: usize,
}

impl Program {
    pub fn new(instructions: &[Instruction], input_count: usize, slot_len: usize) -> Self {
        let mut decoded: Vec<_> =
            instructions.iter().map(|&instruction| decode_instruction(instruction)).collect();
        if decoded.is_empty() {
            decoded.push((Operation::Copy, [Arg::Input(0); 3]));
        }
        let mut last_use: Vec<usize> = (0..decoded.len()).collect();
        for (index, (_, args)) in decoded.iter().enumerate() {
            for &arg in args {
                match arg {
                    Arg::Input(input) => assert!(
                        input < input_count,
                        "input index {input} is out of range for {input_count} inputs"
                    ),
                    Arg::Result(result) => {
                        assert!(
                            result < index,
                            "instruction {index} uses result {result} before it is computed"
                        );
                        last_use[result] = index;
                    }
                    Arg::Scalar(_) => {}
                }
            }
        }

        let (mut steps, mut scalars) = (Vec::<Step>::new(), Vec::new());
        // For each register, the last step that reads its value. That step may overwrite it.
        let mut busy_until: Vec<usize> = Vec::new();
        for (index, (operation, args)) in decoded.into_iter().enumerate() {
            let operands = args.map(|arg| match arg {
                Arg::Input(input) => {
                    OperandSlot { base: OperandSlot::FIRST_INPUT + input, offset: 0 }
                }
                Arg::Result(result) => OperandSlot {
                    base: OperandSlot::REGISTERS,
                    offset: steps[result].result_offset,
                },
                Arg::Scalar(value) => {
                    let bits = value.to_bits();
                    let scalar_index =
                        find_or_push(&mut scalars, bits, |&existing| existing == bits);
                    OperandSlot {
                        base: OperandSlot::SCALARS,
                        offset: scalar_index * CACHE_LINE_LEN,
                    }
                }
            });
            let register = find_or_push(&mut busy_until, 0, |&until| until <= index);
            busy_until[register] = last_use[index];
            steps.push(Step { operation, operands, result_offset: register * slot_len });
        }
        let splatted: Vec<f32> =
            scalars.iter().flat_map(|&bits| [f32::from_bits(bits); CACHE_LINE_LEN]).collect();
        Self {
            steps,
            scalars: AlignedBuffer::from_slice(&splatted),
            register_count: busy_until.len(),
            slot_len,
        }
    }
}

fn find_or_push<T>(items: &mut Vec<T>, new: T, is_match: impl Fn(&T) -> bool) -> usize {
    items.iter().position(is_match).unwrap_or_else(|| {
        items.push(new);
        items.len() - 1
    })
}

fn decode_instruction(instruction: Instruction) -> (Operation, [Arg; 3]) {
    match instruction {
        Instruction::Unary(function, a) => (Operation::Unary(function), [a; 3]),
        // `a * a` equals `pow(a, 2)` in every special case, and avoids the scalar fallback for
        // negative `a`.
        Instruction::Binary(Binary::Pow, a, Arg::Scalar(2.0)) => {
            (Operation::Binary(Binary::Mul), [a; 3])
        }
        Instruction::Binary(function, a, b) => (Operation::Binary(function), [a, b, b]),
        Instruction::MulAdd(a, b, c) => (Operation::MulAdd, [a, b, c]),
        Instruction::Select(a, b, c) => (Operation::Select, [a, b, c]),
    }
}
