//! The accuracy and the special cases of each elementwise function.

use pulsenn_kernels::{Arg, Binary, Elementwise, ElementwiseInput, Instruction, Source, Unary};

use crate::case::{TOLERANCE, TestCase, run_cases, sigmoid};

const SAMPLE_COUNT: usize = 4000;

pub fn eval_unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Sqrt => x.sqrt(),
        Unary::Recip => x.recip(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sigmoid => sigmoid(x),
        Unary::Tanh => x.tanh(),
        Unary::Erf => libm::erf(x),
        Unary::Gelu => x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)) / 2.0,
        Unary::Softplus => x.max(0.0) + (-x.abs()).exp().ln_1p(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Atan => x.atan(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Trunc if x.is_nan() => 0.0,
        Unary::Trunc => x.trunc() + 0.0,
        Unary::ToF16 => half::f16::from_f32(x as f32).into(),
        Unary::ToBf16 => half::bf16::from_f32(x as f32).into(),
        Unary::Sign if x == 0.0 => 0.0,
        Unary::Sign => x.signum(),
    }
}

pub fn eval_binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => a.powf(b),
        Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::Leaky if a < 0.0 => a * b,
        Binary::Leaky => a,
        Binary::Equal => f64::from(a == b),
        Binary::Less => f64::from(a < b),
        Binary::LessOrEqual => f64::from(a <= b),
    }
}

fn special_values() -> Vec<f32> {
    let extremes = [f32::INFINITY, f32::NAN, f32::MAX, f32::MIN_POSITIVE, 1e-41, 1e-20];
    let ordinary =
        [0.0, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 88.7, 88.8, 104.0, 8192.0, 8388609.0];
    extremes.into_iter().chain(ordinary).flat_map(|x| [x, -x]).collect()
}

/// Values of every magnitude, concentrated where the functions are nonlinear.
fn random_samples(case: &mut TestCase) -> Vec<f32> {
    let sample = |case: &mut TestCase| match case
        .choose(&[0.0, 1e-3, 1.0, 4.0, 12.0, 110.0, 9000.0])
    {
        0.0 => Some(f32::from_bits(case.rng.u32(..))).filter(|x| !x.is_nan()).unwrap_or(f32::NAN),
        range => case.random_values(1)[0] * range,
    };
    (0..SAMPLE_COUNT).map(|_| sample(case)).collect()
}

/// Checks `instruction` against `expected`. The tolerance is relative to each expected magnitude,
/// or to `min_magnitude` if that is larger.
fn check_instruction(
    case: &mut TestCase,
    instruction: Instruction,
    operands: &[Vec<f32>],
    expected: Vec<f64>,
    min_magnitude: f64,
) {
    let input = |values: &Vec<f32>| ElementwiseInput {
        source: Source::Arena,
        rows: vec![case.append_values(values) as u32],
        stride: 1,
    };
    let (inputs, n) = (operands.iter().map(input).collect(), expected.len());
    let out = case.reserve(n);
    for (j, value) in expected.into_iter().enumerate() {
        // A denormal result may be flushed.
        let flushed = if value.abs() < f32::MIN_POSITIVE.into() { value.abs() } else { 0.0 };
        case.expect_near(out + j, value, flushed + TOLERANCE * value.abs().max(min_magnitude));
    }
    case.check_kernel(
        Elementwise { n, inputs, program: vec![instruction], out_rows: vec![out as u32] }
            .build(case.isa),
    );
}

macro_rules! unary_tests {
    ($($name:ident: $function:ident $min_magnitude:expr,)*) => {$(
        #[test]
        fn $name() {
            run_cases(8, |case| {
                let xs = [special_values(), random_samples(case)].concat();
                let expected = xs.iter().map(|&x| eval_unary(Unary::$function, x.into())).collect();
                let instruction = Instruction::Unary(Unary::$function, Arg::Input(0));
                check_instruction(case, instruction, &[xs], expected, $min_magnitude);
            });
        }
    )*};
}

const RELATIVE: f64 = f32::MIN_POSITIVE as f64;
const ABSOLUTE: f64 = 1.0;

unary_tests! {
    neg: Neg RELATIVE, abs: Abs RELATIVE, sqrt: Sqrt RELATIVE, recip: Recip RELATIVE,
    exp: Exp RELATIVE, log: Log RELATIVE, logistic: Sigmoid RELATIVE, tanh: Tanh RELATIVE,
    erf: Erf RELATIVE, softplus: Softplus RELATIVE, sin: Sin ABSOLUTE, cos: Cos ABSOLUTE,
    atan: Atan RELATIVE, floor: Floor RELATIVE, ceil: Ceil RELATIVE, round: Round RELATIVE,
    sign: Sign RELATIVE,
    trunc: Trunc RELATIVE,
    to_f16: ToF16 RELATIVE,
    to_bf16: ToBf16 RELATIVE,
}

macro_rules! binary_tests {
    ($($name:ident: $function:ident,)*) => {$(
        #[test]
        fn $name() {
            run_cases(8, |case| {
                let pairs = special_values().into_iter().flat_map(|a| special_values().into_iter().map(move |b| (a, b)));
                let pairs = pairs.chain(random_samples(case).into_iter().zip(random_samples(case)));
                let (a, b): (Vec<_>, Vec<_>) = pairs.unzip();
                let expected = |(&a, &b): (&f32, &f32)| eval_binary(Binary::$function, a.into(), b.into());
                let expected = a.iter().zip(&b).map(expected).collect();
                let instruction = Instruction::Binary(Binary::$function, Arg::Input(0), Arg::Input(1));
                check_instruction(case, instruction, &[a, b], expected, RELATIVE);
            });
        }
    )*};
}

binary_tests! {
    add: Add, sub: Sub, mul: Mul, div: Div, pow: Pow, min: Min, max: Max, leaky: Leaky,
    equal: Equal, less: Less, less_or_equal: LessOrEqual,
}
