// Functions that WGSL lacks, or specifies to only 11 bits. A shader includes those that it calls.
// Drivers may assume that no float is NaN or infinite, so tests for those compare the bits.

fn is_nan(x: f32) -> bool {
    return (bitcast<u32>(x) << 1u) > 0xff000000u;
}

fn is_finite(x: f32) -> bool {
    return (bitcast<u32>(x) << 1u) < 0xff000000u;
}

fn is_negative_infinity(x: f32) -> bool {
    return bitcast<u32>(x) == 0xff800000u;
}

// WGSL rejects a constant expression that is not finite.
fn f32_from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits);
}

fn make_nan() -> f32 {
    return f32_from_bits(0x7fc00000u);
}

fn copy_sign(magnitude: f32, sign_source: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(magnitude) | (bitcast<u32>(sign_source) & 0x80000000u));
}

fn max_with_nan(a: f32, b: f32) -> f32 {
    return select(max(a, b), make_nan(), is_nan(a) | is_nan(b));
}

fn min_with_nan(a: f32, b: f32) -> f32 {
    return select(min(a, b), make_nan(), is_nan(a) | is_nan(b));
}

// One Newton step makes an integer quotient exact.
fn divide_f32(a: f32, b: f32) -> f32 {
    let estimate = a / b;
    let refined = estimate + fma(-estimate, b, a) / b;
    return select(estimate, refined, is_finite(refined));
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(-x));
}

// 2 atanh(s), for |s| up to 1/7.
fn log_series(s: f32) -> f32 {
    let t = s * s;
    return 2.0 * s * (1.0 + t * (1.0 / 3.0 + t * (0.2 + t * (1.0 / 7.0 + t / 9.0))));
}

fn log1p(x: f32) -> f32 {
    return select(log(1.0 + x), log_series(x / (2.0 + x)), abs(x) < 0.25);
}

fn precise_log(x: f32) -> f32 {
    return select(log(x), log_series((x - 1.0) / (x + 1.0)), abs(x - 1.0) < 0.25);
}

fn precise_tanh(x: f32) -> f32 {
    let t = x * x;
    let series = x * (1.0 + t * (-1.0 / 3.0 + t * (2.0 / 15.0 + t * (-17.0 / 315.0 + t * 62.0 / 2835.0))));
    return select(copy_sign(1.0 - 2.0 / (exp(2.0 * abs(x)) + 1.0), x), series, t < 0.0625);
}

fn precise_sinh(x: f32) -> f32 {
    let t = x * x;
    let series = x * (1.0 + t * (1.0 / 6.0 + t * (1.0 / 120.0 + t / 5040.0)));
    return select(exp(x - 0.69314718) - exp(-x - 0.69314718), series, t < 0.25);
}

// log(x + root), where root is sqrt(x * x + 1).
fn asinh_from_root(x: f32, root: f32) -> f32 {
    return select(log1p(x + x * x / (1.0 + root)), log(x) + 0.69314718, x > 1e9);
}

fn precise_acosh(x: f32) -> f32 {
    let t = x - 1.0;
    let y = select(log1p(t + sqrt(t * (t + 2.0))), log(x) + 0.69314718, x > 1e9);
    return select(y, make_nan(), x < 1.0);
}

// The Taylor series for |x| < 0.5, else formula 7.1.26 of Abramowitz and Stegun.
fn erf(x: f32) -> f32 {
    let s = x * x;
    let series = 1.0 + s * (-1.0 / 3.0 + s * (0.1 + s * (-1.0 / 42.0 + s * (1.0 / 216.0 - s / 1320.0))));
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let polynomial = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(copy_sign(1.0 - polynomial * exp(-s), x), 1.12837917 * x * series, s < 0.25);
}

// The identity, in a form that the driver cannot optimize across: p[0].x is below 2^31.
fn prevent_reassociation(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ (p[0].x >> 31u));
}

// sin(x + quarters * pi / 2), with Cody-Waite range reduction.
fn precise_sin(x: f32, quarters: i32) -> f32 {
    let quadrant_index = round(x * 0.63661977);
    var r = prevent_reassociation(fma(quadrant_index, -1.5703125, x));
    r = prevent_reassociation(fma(quadrant_index, -4.837512969970703125e-4, r));
    r = clamp(fma(quadrant_index, -7.54978995489e-8, r), -1.0, 1.0);
    let t = r * r;
    let sine = r * (1.0 + t * (-1.0 / 6.0 + t * (1.0 / 120.0 + t * (-1.0 / 5040.0 + t / 362880.0))));
    let cosine = 1.0 + t * (-0.5 + t * (1.0 / 24.0 + t * (-1.0 / 720.0 + t * (1.0 / 40320.0 - t / 3628800.0))));
    let quadrant = i32(quadrant_index - 4.0 * floor(quadrant_index * 0.25)) + quarters;
    let y = select(sine, cosine, (quadrant & 1) == 1);
    return select(make_nan(), select(y, -y, (quadrant & 2) == 2), is_finite(x));
}

// Halves the angle twice, so that five terms of the Taylor series suffice.
fn precise_atan(x: f32) -> f32 {
    var s = select(abs(x), 1.0 / abs(x), abs(x) > 1.0);
    s /= 1.0 + sqrt(1.0 + s * s);
    s /= 1.0 + sqrt(1.0 + s * s);
    let t = s * s;
    let angle = 4.0 * s * (1.0 + t * (-1.0 / 3.0 + t * (0.2 + t * (-1.0 / 7.0 + t / 9.0))));
    return copy_sign(select(angle, 1.57079633 - angle, abs(x) > 1.0), x);
}

fn precise_pow(base: f32, exponent: f32) -> f32 {
    let is_integer = exponent == floor(exponent);
    if is_integer && abs(exponent) < 64.0 {
        var product = 1.0;
        var square = select(base, divide_f32(1.0, base), exponent < 0.0);
        for (var remaining = u32(abs(exponent)); remaining > 0u; remaining >>= 1u) {
            product = select(product, product * square, (remaining & 1u) == 1u);
            square *= square;
        }
        return product;
    }
    if base < 0.0 && is_finite(base) && !is_integer {
        return make_nan();
    }
    let y = select(exp(exponent * precise_log(abs(base))), 1.0, abs(base) == 1.0);
    return select(y, copy_sign(y, base), is_integer && fract(exponent * 0.5) == 0.5);
}

// Exact: each iteration subtracts the divisor times a power of two.
fn rem_f32(a: f32, b: f32) -> f32 {
    let divisor = bitcast<u32>(abs(b));
    if !is_finite(a) || is_nan(b) || divisor < 0x800000u {
        return make_nan();
    }
    var remainder = abs(a);
    for (var step = 0; step < 280 && bitcast<u32>(remainder) >= divisor; step++) {
        remainder -= bitcast<f32>(divisor + ((bitcast<u32>(remainder) - divisor) & 0x7f800000u));
    }
    return copy_sign(remainder, a);
}

fn mod_f32(a: f32, b: f32) -> f32 {
    let remainder = rem_f32(a, b);
    return select(remainder, remainder + b, (remainder != 0.0) & ((a < 0.0) != (b < 0.0)));
}

// Rounds to nearest, ties to even. WGSL does not specify the rounding mode of a conversion.
fn round_to_fp16(x: f32) -> f32 {
    let bits = bitcast<u32>(abs(x));
    var y = bitcast<f32>((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
    y = select(y, round(abs(x) * 0x1p24f) * 0x1p-24f, bits < 0x38800000u);
    y = select(y, f32_from_bits(0x7f800000u), bits >= 0x477ff000u);
    return select(copy_sign(y, x), make_nan(), is_nan(x));
}

fn round_to_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return select(bitcast<f32>((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u), make_nan(), is_nan(x));
}

fn i32_from_f32(x: f32) -> i32 {
    return select(select(i32(x), 0x7fffffff, x >= 0x1p31f), 0, is_nan(x));
}

fn u32_from_f32(x: f32) -> vec2<u32> {
    return vec2(select(select(u32(x), 0xffffffffu, x >= 0x1p32f), 0u, is_nan(x)), 0u);
}

// The caller reports b == 0. It is replaced here, since division by zero is undefined.
fn divide_i32(a: i32, b: i32) -> i32 {
    let quotient = bitcast<i32>(bitcast<u32>(abs(a)) / max(bitcast<u32>(abs(b)), 1u));
    return select(quotient, -quotient, (a ^ b) < 0);
}

fn mod_i32(a: i32, b: i32) -> i32 {
    let remainder = a - divide_i32(a, b) * b;
    return select(remainder, remainder + b, (remainder != 0) & ((a ^ b) < 0));
}

// An i64 is a vec2<u32> of its low and high words, since not every adapter has 64-bit integers.
fn i64_from_i32(x: i32) -> vec2<u32> {
    return bitcast<vec2<u32>>(vec2(x, x >> 31u));
}

fn add_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

fn sub_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn mul_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let low = vec2(a.x, b.x) & vec2(0xffffu);
    let high = vec2(a.x, b.x) >> vec2(16u);
    let first = high.x * low.y + ((low.x * low.y) >> 16u);
    let second = low.x * high.y + (first & 0xffffu);
    return vec2(a.x * b.x, high.x * high.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn is_less_i64(a: vec2<u32>, b: vec2<u32>) -> bool {
    return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}

// Negates x if the top bit of sign_word is set.
fn negate_i64_if(x: vec2<u32>, sign_word: u32) -> vec2<u32> {
    return select(x, sub_i64(vec2(0u), x), sign_word >= 0x80000000u);
}

fn abs_i64(x: vec2<u32>) -> vec2<u32> {
    return negate_i64_if(x, x.y);
}

// The truncated quotient in xy, and the remainder in zw.
fn div_rem_i64(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
    let divisor = abs_i64(b);
    var bits = vec4(abs_i64(a), 0u, 0u);
    if (bits.y | divisor.y) == 0u {
        bits = vec4(bits.x / max(divisor.x, 1u), 0u, bits.x % max(divisor.x, 1u), 0u);
    } else {
        for (var step = 0; step < 64; step++) {
            bits = (bits << vec4(1u)) | vec4(0u, bits.xyz >> vec3(31u));
            if select(bits.w > divisor.y, bits.z >= divisor.x, bits.w == divisor.y) {
                bits = vec4(bits.x | 1u, bits.y, sub_i64(bits.zw, divisor));
            }
        }
    }
    return vec4(negate_i64_if(bits.xy, a.y ^ b.y), negate_i64_if(bits.zw, a.y));
}

fn mod_i64(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    let remainder = div_rem_i64(a, b).zw;
    return select(remainder, add_i64(remainder, b), any(remainder != vec2(0u)) & ((a.y ^ b.y) >= 0x80000000u));
}

fn f32_from_i64(x: vec2<u32>) -> f32 {
    let magnitude = abs_i64(x);
    return copy_sign(f32(magnitude.y) * 0x1p32f + f32(magnitude.x), bitcast<f32>(x.y & 0x80000000u));
}

fn i64_from_f32(x: f32) -> vec2<u32> {
    let high = floor(abs(x) * 0x1p-32f);
    var y = negate_i64_if(vec2(u32(abs(x) - high * 0x1p32f), u32(high)), bitcast<u32>(x));
    y = select(y, select(vec2(0xffffffffu, 0x7fffffffu), vec2(0u, 0x80000000u), x < 0.0), high >= 0x1p31f);
    return select(y, vec2(0u), is_nan(x));
}

// Adds len to a negative index. The result is at least len if the index is out of range.
fn normalize_index(index: vec2<u32>, len: u32) -> u32 {
    let wrapped = select(index, add_i64(index, vec2(len, 0u)), index.y >= 0x80000000u);
    return select(len, wrapped.x, wrapped.y == 0u);
}

fn max_component(values: vec4<f32>) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

// The dot products of the four int8s in lhs with the four in each component of rhs.
fn dot_int8(lhs: i32, rhs: vec4<i32>) -> vec4<i32> {
    let a = bitcast<u32>(lhs);
    let b = bitcast<vec4<u32>>(rhs);
    return vec4(dot4I8Packed(a, b.x), dot4I8Packed(a, b.y), dot4I8Packed(a, b.z), dot4I8Packed(a, b.w));
}

// Converts between the bits of a float and an i32 with the same order. It is its own inverse.
fn flip_negative_bits(bits: i32) -> i32 {
    return bits ^ ((bits >> 31u) & 0x7fffffff);
}

// An i32 that orders as x does, infinities included. NaN becomes nan_key.
fn to_order_key(x: f32, nan_key: i32) -> i32 {
    return select(flip_negative_bits(bitcast<i32>(x)), nan_key, is_nan(x));
}

// The smallest and the largest i32 both decode to NaN.
fn from_order_key(key: i32) -> f32 {
    return bitcast<f32>(flip_negative_bits(key));
}

// The lowest finite float, which replaces -inf as the score of a masked key.
fn masked_score() -> f32 {
    return f32_from_bits(0xff7fffffu);
}

// The next float above masked_score(). They are 2^104 apart, so a masked key's weight is exactly 0.
fn lowest_visible_score() -> f32 {
    return f32_from_bits(0xff7ffffeu);
}

// Maps -inf to masked_score(), and the lowest finite float to lowest_visible_score().
fn make_scores_finite(scores: vec4<f32>) -> vec4<f32> {
    let bits = bitcast<vec4<u32>>(scores);
    return bitcast<vec4<f32>>(bits - vec4<u32>((bits - vec4(0xff7fffffu)) < vec4(2u)));
}

// Whether query attends to each of the four keys from first_key. band bounds key - query.
fn is_key_visible(query: u32, first_key: u32, key_count: u32, band: vec2<i32>) -> vec4<bool> {
    let key = vec4(0u, 1u, 2u, 3u) + first_key;
    let diagonal = vec4<i32>(key) - i32(query);
    return (key < vec4(key_count)) & (diagonal >= vec4(band.x)) & (diagonal <= vec4(band.y));
}
