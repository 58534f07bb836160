//! The canonical form of a `Dim` expression has the expression's values, and its `sign` is sound.

#![no_main]

use pulsenn_graph::{Bindings, Dim, Sign};

/// The values of the symbols `A` and `B` at which expressions are evaluated.
const POINTS: [[i64; 2]; 8] =
    [[0, 0], [1, 0], [0, 1], [1, 1], [2, 7], [13, 3], [64, 64], [997, 120]];
/// Longer programs mostly build expressions that a graph would reject.
const MAX_INSTRUCTIONS: usize = 14;

/// A dim, with its exact value at each of `POINTS`.
type Expression = (Dim, [i128; POINTS.len()]);

fn divide_floor(a: i128, b: i128) -> i128 {
    (a * b.signum()).div_euclid(b.abs())
}

/// Applies one three-byte instruction to two of the earlier `expressions`, or to one and a
/// constant.
fn apply_instruction(
    expressions: &[Expression],
    [opcode, lhs_byte, rhs_byte]: [u8; 3],
) -> Expression {
    let constant = |value: i64| (Dim::from(value), [value.into(); POINTS.len()]);
    let get_operand = |index: u8| expressions[usize::from(index) % expressions.len()].clone();
    let ((a, x), (b, y)) = match opcode / 9 % 4 {
        0 => (get_operand(lhs_byte), get_operand(rhs_byte)),
        1 => (get_operand(lhs_byte), constant(i64::from(rhs_byte) << (lhs_byte / 16))),
        _ => (get_operand(lhs_byte), constant(rhs_byte.cast_signed().into())),
    };
    // An exact quotient assumes that its divisor is not 0.
    let opcode = if matches!(opcode % 9, 3..=5) && y.contains(&0) { 0 } else { opcode };
    let (dim, value): (Dim, fn(i128, i128) -> i128) = match opcode % 9 {
        0 => (a + b, |x, y| x + y),
        1 => (a - b, |x, y| x - y),
        2 => (a * b, |x, y| x * y),
        3 => (a.div_floor(b), divide_floor),
        4 => (a.div_ceil(b), |x, y| -divide_floor(-x, y)),
        5 => (a.modulo(b), |x, y| x - divide_floor(x, y) * y),
        6 => (a.min_with(b), i128::min),
        7 => (a.max_with(b), i128::max),
        _ => {
            assert!(a.div_exact(&b).is_none_or(|quotient| quotient * &b == a), "{a} / {b}");
            (-a, |x, _| -x)
        }
    };
    (dim, std::array::from_fn(|index| value(x[index], y[index])))
}

libfuzzer_sys::fuzz_target!(|program: &[u8]| {
    let symbol = |name, index: usize| (Dim::symbol(name), POINTS.map(|point| point[index].into()));
    let mut expressions: Vec<Expression> = vec![symbol("A", 0), symbol("B", 1)];
    for &instruction in program.as_chunks().0.iter().take(MAX_INSTRUCTIONS) {
        let (dim, values) = apply_instruction(&expressions, instruction);
        // Coefficients saturate far above the limits on sizes.
        let (text, is_too_large) = (dim.to_string(), |value: &i128| value.abs() >= 1 << 32);
        let mut coefficients = text.split(|c: char| !c.is_ascii_digit());
        if values.iter().any(is_too_large)
            || text.len() > 400
            || coefficients.any(|digits| digits.len() > 9)
        {
            return;
        }
        for ([a, b], value) in POINTS.into_iter().zip(values) {
            let bound = dim.bind(&Bindings::from([("A".into(), a.into()), ("B".into(), b.into())]));
            assert_eq!(bound.known().map(i128::from), Some(value), "{dim} at {a}, {b}");
            let impossible = if value < 0 { Sign::NonNegative } else { Sign::Negative };
            assert_ne!(dim.sign(), impossible, "{dim} is {value} at {a}, {b}");
        }
        expressions.push((dim, values));
    }
});
