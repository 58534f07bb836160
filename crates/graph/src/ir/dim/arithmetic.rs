//! Arithmetic that keeps dims canonical. Coefficients saturate, far above the limits on shapes.

use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Neg, Sub};

use num_integer::{Integer, gcd};

use super::{Atom, Dim, Sign, Term};
use crate::CompactSort;

/// Rounds down, and gives 0 for a divisor of 0.
pub(super) fn div_floor_or_zero(a: i64, b: i64) -> i64 {
    match b {
        0 => 0,
        -1 => a.saturating_neg(),
        _ => Integer::div_floor(&a, &b),
    }
}

impl Dim {
    fn add_dim(&self, other: &Dim) -> Dim {
        let constant = self.constant.saturating_add(other.constant);
        match (&self.terms, &other.terms) {
            (terms, None) | (None, terms) => Dim { constant, terms: terms.clone() },
            _ => Dim::from_terms(constant, [self.terms(), other.terms()].concat()),
        }
    }

    fn sub_dim(&self, other: &Dim) -> Dim {
        self.add_dim(&-other)
    }

    fn mul_dim(&self, other: &Dim) -> Dim {
        if let (Some(a), Some(b)) = (self.known(), other.known()) {
            return a.saturating_mul(b).into();
        }
        let mut terms = Vec::new();
        for (lhs_atoms, a) in self.iter_all_terms() {
            for (mut atoms, b) in other.iter_all_terms() {
                atoms.extend(lhs_atoms.iter().cloned());
                atoms.compact_sort_by(Ord::cmp);
                terms.push((atoms, a.saturating_mul(b)));
            }
        }
        Dim::from_terms(0, terms)
    }

    /// The quotient, rounded down. Dividing by 0 gives 0.
    pub fn div_floor(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        match (self.known(), divisor.known()) {
            (Some(a), Some(b)) => div_floor_or_zero(a, b).into(),
            (_, Some(0)) => 0.into(),
            (_, Some(b @ 1..)) => self.div_positive(b),
            (_, Some(b)) => (-self).div_positive(b.saturating_neg()),
            (_, None) => self
                .div_exact(&divisor)
                .unwrap_or_else(|| Dim::from_atom(Atom::Div(self.clone(), divisor))),
        }
    }

    /// The quotient, rounded up.
    pub fn div_ceil(&self, divisor: impl Into<Dim>) -> Dim {
        -(-self).div_floor(divisor)
    }

    /// The remainder, with the sign of the divisor.
    pub fn modulo(&self, divisor: impl Into<Dim>) -> Dim {
        let divisor = divisor.into();
        self - self.div_floor(&divisor) * divisor
    }

    /// Moves multiples of `divisor` out of the division. The remaining coefficients share no factor
    /// with `divisor`, the first lies in `1..=divisor / 2`, and a lone nested division is merged.
    fn div_positive(&self, divisor: i64) -> Dim {
        let map_coefficients = |function: fn(i64, i64) -> i64| {
            Dim::from_terms(
                0,
                self.iter_all_terms().map(|(atoms, c)| (atoms, function(c, divisor))).collect(),
            )
        };
        let (quotient, rest) =
            (map_coefficients(i64::div_euclid), map_coefficients(i64::rem_euclid));
        if rest.terms.is_none() {
            return quotient;
        }
        let common_factor =
            rest.terms().iter().fold(divisor, |common_factor, term| gcd(common_factor, term.1));
        if common_factor > 1 {
            return quotient
                + rest.div_positive_terms(common_factor).div_positive(divisor / common_factor);
        }
        if rest.terms()[0].1 > divisor / 2 {
            // floor(x / d) = -floor((d - 1 - x) / d), which gives ceilings the same form as floors.
            return quotient - (Dim::from(divisor - 1) - rest).div_positive(divisor);
        }
        if let [(atoms, 1)] = rest.terms()
            && let [Atom::Div(inner, divisor_constant)] = atoms.as_slice()
            && let Some(combined_divisor) = divisor_constant
                .known()
                .and_then(|divisor_constant| divisor_constant.checked_mul(divisor))
        {
            return quotient
                + (inner + divisor_constant * rest.constant).div_positive(combined_divisor);
        }
        quotient + Dim::from_atom(Atom::Div(rest, divisor.into()))
    }

    fn div_positive_terms(&self, divisor: i64) -> Dim {
        Dim::from_terms(0, self.iter_all_terms().map(|(atoms, c)| (atoms, c / divisor)).collect())
    }

    /// The polynomial that gives `self` when multiplied by `divisor`, if there is one.
    pub fn div_exact(&self, divisor: &Dim) -> Option<Dim> {
        if let (Some(a), Some(b)) = (self.known(), divisor.known()) {
            return (a.checked_rem(b)? == 0).then(|| (a / b).into());
        }
        let find_leading_term = |dim: &Dim| -> Option<Term> {
            dim.iter_all_terms().max_by(|a, b| (a.0.len(), &a.0).cmp(&(b.0.len(), &b.0)))
        };
        let (factors, scale) = find_leading_term(divisor)?;
        let (mut rest, mut quotient) = (self.clone(), Dim::from(0));
        while let Some((mut atoms, coefficient)) = find_leading_term(&rest) {
            for factor in &factors {
                atoms.remove(atoms.iter().position(|atom| atom == factor)?);
            }
            if coefficient.checked_rem(scale)? != 0 {
                return None;
            }
            let term = Dim::from_terms(0, vec![(atoms, coefficient / scale)]);
            rest = rest - &term * divisor;
            quotient = quotient + term;
        }
        Some(quotient)
    }

    /// The symbolic minimum. `Ord::min` compares formulas and not values.
    pub fn min_with(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        if (self - &other).sign() == Sign::NonNegative {
            other
        } else if (&other - self).sign() == Sign::NonNegative {
            self.clone()
        } else {
            Dim::from_atom(Atom::Min(self.clone().min(other.clone()), self.clone().max(other)))
        }
    }

    /// The symbolic maximum. `Ord::max` compares formulas and not values.
    pub fn max_with(&self, other: impl Into<Dim>) -> Dim {
        let other = other.into();
        match (self.known(), other.known()) {
            (Some(a), Some(b)) => a.max(b).into(),
            _ => self + &other - self.min_with(other),
        }
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $inherent:ident),*) => {$(
        impl<D: Into<Dim>> $trait<D> for &Dim {
            type Output = Dim;
            fn $method(self, other: D) -> Dim {
                self.$inherent(&other.into())
            }
        }

        impl<D: Into<Dim>> $trait<D> for Dim {
            type Output = Dim;
            fn $method(self, other: D) -> Dim {
                self.$inherent(&other.into())
            }
        }
    )*};
}
operators!(Add add add_dim, Sub sub sub_dim, Mul mul mul_dim);

impl Neg for &Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        self * -1
    }
}

impl Neg for Dim {
    type Output = Dim;
    fn neg(self) -> Dim {
        -&self
    }
}

impl<D: Into<Dim>> Sum<D> for Dim {
    fn sum<I: Iterator<Item = D>>(dims: I) -> Dim {
        dims.fold(0.into(), Add::add)
    }
}

impl<D: Into<Dim>> Product<D> for Dim {
    fn product<I: Iterator<Item = D>>(dims: I) -> Dim {
        dims.fold(1.into(), Mul::mul)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A random formula of `T`, with its values for `T` in `0..40`.
    fn generate_formula(rng: &mut fastrand::Rng, depth: usize) -> (Dim, Vec<i64>) {
        if depth == 0 {
            let constant = rng.i64(-6..7);
            return match rng.bool() {
                true => (Dim::symbol("T"), (0..40).collect()),
                false => (constant.into(), vec![constant; 40]),
            };
        }
        let ((a, x), (b, y)) = (generate_formula(rng, depth - 1), generate_formula(rng, depth - 1));
        let divisor_constant = rng.i64(1..7);
        let combine =
            |f: &dyn Fn(i64, i64) -> i64| x.iter().zip(&y).map(|(&x, &y)| f(x, y)).collect();
        match rng.u8(0..7) {
            0 => (a + b, combine(&|x, y| x + y)),
            1 => (a - b, combine(&|x, y| x - y)),
            2 => (a * b, combine(&|x, y| x * y)),
            3 => (a.div_floor(divisor_constant), combine(&|x, _| x.div_euclid(divisor_constant))),
            4 => (
                a.div_ceil(divisor_constant),
                combine(&|x, _| (x + divisor_constant - 1).div_euclid(divisor_constant)),
            ),
            5 => (a.min_with(b), combine(&i64::min)),
            _ => (a.max_with(b), combine(&i64::max)),
        }
    }

    #[test]
    fn canonical_forms_preserve_values_and_signs() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..4000 {
            let (dim, values) = generate_formula(&mut rng, 3);
            for (t, &value) in values.iter().enumerate() {
                assert_eq!(dim.evaluate(t as i64), value, "{dim} at {t}");
                assert!(dim.bind(&[("T".into(), t.into())].into()).is(value));
                assert!(dim.sign() != Sign::NonNegative || value >= 0, "{dim} at {t}");
                assert!(dim.sign() != Sign::Negative || value < 0, "{dim} at {t}");
            }
        }
    }

    #[test]
    fn large_coefficients_keep_an_exact_sign() {
        let t = Dim::symbol("T");
        let padding = (t.div_ceil(77) * 77 - &t) * 3_719_168;
        assert_eq!((padding.sign(), (-padding).sign()), (Sign::NonNegative, Sign::Unknown));
        assert_eq!((t.div_floor(1i64 << 50) - 1).sign(), Sign::EventuallyNonNegative);
    }

    #[test]
    fn large_terms_cancel_without_overflow() {
        let power: Dim = std::iter::repeat_n(Dim::symbol("T").modulo(10), 6).product();
        assert_eq!(power.evaluate(997), 7i64.pow(6));
        assert!(power.bind(&[("T".into(), 997.into())].into()).is(7i64.pow(6)));
    }

    #[test]
    fn equal_formulas_have_one_form() {
        let (t, b) = (Dim::symbol("T"), Dim::symbol("B"));
        assert_eq!(t.div_ceil(4), (&t + 3).div_floor(4));
        assert_eq!(t.div_floor(2).div_floor(3), t.div_floor(6));
        assert_eq!((&t - 256).div_floor(128) + 1, t.div_floor(128) - 1);
        assert_eq!(((&t + 1) * &b * 6).div_exact(&((&t + 1) * 2)), Some(&b * 3));
        assert_eq!((t.div_ceil(2) * 2).min_with(&t), t);
    }
}
