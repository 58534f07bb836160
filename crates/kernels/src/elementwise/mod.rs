//! Fused chains of elementwise operations.
//!
//! The output is partitioned into blocks that fit the L1 cache. For each block, non-contiguous
//! inputs are gathered, and then each instruction runs over the whole block.

mod blocks;
mod interpreter;
mod program;

use crate::kernel::{KernelRequirements, NoopKernel, SimdKernel, max_row_end, strided_len};
use crate::{Isa, Kernel, Source};

/// An operand of an [`Instruction`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arg {
    /// An index into [`Elementwise::inputs`].
    Input(usize),
    /// The result of the earlier instruction with this index.
    Result(usize),
    /// A broadcast constant.
    Scalar(f32),
}

/// A function of one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    /// `-x`.
    Neg,
    /// `|x|`.
    Abs,
    /// The square root.
    Sqrt,
    /// `1 / x`.
    Recip,
    /// `e^x`.
    Exp,
    /// The natural logarithm.
    Log,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// The error function.
    Erf,
    /// `x * (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// `ln(1 + exp(x))`.
    Softplus,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
    /// The arctangent.
    Atan,
    /// Rounds down.
    Floor,
    /// Rounds up.
    Ceil,
    /// Rounds to the nearest integer, and ties to the even one.
    Round,
    /// -1, 0 or 1, and NaN for NaN.
    Sign,
    /// Rounds toward zero, and maps NaN to 0.
    Trunc,
    /// Rounds to the nearest fp16 value.
    ToF16,
    /// Rounds to the nearest `bfloat16` value.
    ToBf16,
}

/// A function of two operands. Comparisons give 1 or 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`.
    Div,
    /// `a^b`, with the special cases of C's `powf`.
    Pow,
    /// The minimum, or NaN if either operand is NaN.
    Min,
    /// The maximum, or NaN if either operand is NaN.
    Max,
    /// Leaky ReLU or PReLU: `a * b` where `a` is negative, and `a` elsewhere.
    Leaky,
    /// `a == b`.
    Equal,
    /// `a < b`.
    Less,
    /// `a <= b`.
    LessOrEqual,
}

/// One instruction of an [`Elementwise`] program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    /// A function of one operand.
    Unary(Unary, Arg),
    /// A function of two operands.
    Binary(Binary, Arg, Arg),
    /// `a * b + c`, rounded once or twice.
    MulAdd(Arg, Arg, Arg),
    /// The second operand where the first is not zero, and the third elsewhere.
    Select(Arg, Arg, Arg),
}

/// An operand whose element `(r, j)` is `source[rows[r] + j * stride]`.
#[derive(Clone, Debug)]
pub struct ElementwiseInput {
    /// The buffer that `rows` index.
    pub source: Source,
    /// The offset of each row.
    pub rows: Vec<u32>,
    /// The stride within a row. Zero broadcasts.
    pub stride: usize,
}

/// Writes the program's last result for element `(r, j)` of the inputs to `arena[out_rows[r] + j]`.
///
/// The output may alias an input that has the same rows and a stride of 1.
#[derive(Clone, Debug)]
pub struct Elementwise {
    /// Elements per output row.
    pub n: usize,
    /// The operands that [`Arg::Input`] indexes.
    pub inputs: Vec<ElementwiseInput>,
    /// The instructions, in order. An empty program copies the first input, bit for bit.
    pub program: Vec<Instruction>,
    /// The arena offset of each output row.
    pub out_rows: Vec<u32>,
}

impl Elementwise {
    /// Builds the kernel for `isa`: partitions the output into blocks and allocates registers.
    ///
    /// # Panics
    /// If the tables disagree in size, an input exceeds its constant, or an [`Arg`] is out of
    /// range.
    pub fn build(mut self, isa: Isa) -> Box<dyn Kernel> {
        let mut required_arena_len = max_row_end(&self.out_rows, self.n);
        for input in &self.inputs {
            assert_eq!(
                input.rows.len(),
                self.out_rows.len(),
                "each input must have one offset per output row"
            );
            required_arena_len =
                required_arena_len.max(input.source.required_arena_len(max_row_end(
                    &input.rows,
                    strided_len(self.n, input.stride),
                )));
        }
        if self.n * self.out_rows.len() == 0 {
            return Box::new(NoopKernel);
        }
        self.merge_contiguous_rows();
        let interpreter = interpreter::Interpreter::new(self, isa);
        let requirements = KernelRequirements {
            task_count: interpreter.task_count(),
            scratch_len: interpreter.scratch_len(),
            required_arena_len,
        };
        interpreter.compile(isa, requirements)
    }

    /// Merges all rows into one if they are contiguous in every operand.
    fn merge_contiguous_rows(&mut self) {
        let n = self.n;
        if has_constant_stride(&self.out_rows, n)
            && self.inputs.iter().all(|input| has_constant_stride(&input.rows, n * input.stride))
        {
            self.n *= self.out_rows.len();
            self.out_rows.truncate(1);
            self.inputs.iter_mut().for_each(|input| input.rows.truncate(1));
        }
    }
}

fn has_constant_stride(rows: &[u32], stride: usize) -> bool {
    rows.windows(2).all(|pair| pair[0] as usize + stride == pair[1] as usize)
}
