//! Elementwise programs of exactly rounded operations, over every operand layout.

use std::sync::Arc;

use pulsenn_kernels::{
    AlignedBuffer, Arg, Binary, Elementwise, ElementwiseInput, Instruction, Source, Unary,
};

use crate::case::{TestCase, run_cases};
use crate::math::{eval_binary, eval_unary};

fn random_input(case: &mut TestCase, m: usize, n: usize) -> ElementwiseInput {
    let stride = case.choose(&[0, 1, 1, 1, 2, 3, 19]);
    let mut rows = case.reserve_rows(m, (n * stride).max(1));
    if m > 0 && case.one_in(4) {
        rows = vec![rows[0]; m];
    }
    rows.iter().for_each(|&row| case.fill_random(row as usize, n, stride));
    let constant = case.one_in(4).then(|| Arc::new(AlignedBuffer::from_slice(&case.arena)));
    ElementwiseInput { source: constant.map_or(Source::Arena, Source::Constant), rows, stride }
}

fn random_instruction(case: &mut TestCase, input_count: usize, result_count: usize) -> Instruction {
    let [a, b, c] = [(); 3].map(|()| match case.random_usize(..5) {
        0 => Arg::Scalar(case.choose(&[0.0, 0.5, -2.0])),
        1..=3 if result_count > 0 => Arg::Result(case.random_usize(..result_count)),
        _ => Arg::Input(case.random_usize(..input_count)),
    });
    case.choose(&[
        Instruction::Unary(Unary::Neg, a),
        Instruction::Binary(Binary::Add, a, b),
        Instruction::Binary(Binary::Sub, a, b),
        Instruction::Binary(Binary::Mul, a, b),
        Instruction::Binary(Binary::Less, a, b),
        Instruction::Binary(Binary::Pow, a, Arg::Scalar(2.0)),
        // Doubling is exact, so it does not matter whether the product is rounded.
        Instruction::MulAdd(a, Arg::Scalar(2.0), c),
        Instruction::Select(a, b, c),
    ])
}

fn eval_program(program: &[Instruction], inputs: &[f64]) -> f64 {
    let mut results = Vec::new();
    for &instruction in program {
        let value = |arg| match arg {
            Arg::Input(input) => inputs[input],
            Arg::Result(result) => results[result],
            Arg::Scalar(value) => f64::from(value),
        };
        let exact = match instruction {
            Instruction::Unary(function, a) => eval_unary(function, value(a)),
            Instruction::Binary(function, a, b) => eval_binary(function, value(a), value(b)),
            Instruction::MulAdd(a, b, c) => value(a) * value(b) + value(c),
            Instruction::Select(a, b, c) => value(if value(a) != 0.0 { b } else { c }),
        };
        results.push(f64::from(exact as f32));
    }
    results.pop().unwrap_or(inputs[0])
}

#[test]
fn elementwise_programs_match_reference() {
    run_cases(500, |case| {
        let n = case.random_size(3000);
        let m = case.random_size(2 + 5000 / n.max(1));
        let inputs: Vec<_> =
            (0..case.random_usize(1..4)).map(|_| random_input(case, m, n)).collect();
        let program: Vec<_> = (0..case.random_usize(..12))
            .map(|i| random_instruction(case, inputs.len(), i))
            .collect();
        let ElementwiseInput { rows, stride, .. } = &inputs[0];
        let in_place = *stride == 1 && rows.first() != rows.get(1) && case.one_in(2);
        let out_rows = if in_place { rows.clone() } else { case.reserve_rows(m, n) };
        for (r, j) in (0..m).flat_map(|r| (0..n).map(move |j| (r, j))) {
            let read_input = |input: &ElementwiseInput| {
                case.read_value(input.rows[r] as usize + j * input.stride)
            };
            let value = eval_program(&program, &inputs.iter().map(read_input).collect::<Vec<_>>());
            case.expect_near(out_rows[r] as usize + j, value, 0.0);
        }
        case.check_kernel(Elementwise { n, inputs, program, out_rows }.build(case.isa));
    });
}
