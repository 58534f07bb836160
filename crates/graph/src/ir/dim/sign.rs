//! Sign analysis, which bounds a dim by a polynomial.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Atom, Dim};

/// The sign of a dim over all values of its symbols.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// Never negative.
    NonNegative,
    /// Always negative.
    Negative,
    /// Non-negative for all sufficiently large symbols.
    EventuallyNonNegative,
    /// Negative for all sufficiently large symbols.
    EventuallyNegative,
    /// None of the above can be proved.
    Unknown,
}

/// A polynomial without a constant, and bounds on a dim's difference from it. All are fractions
/// over one denominator, and operations return `None` on overflow.
#[derive(Clone)]
struct Bounds {
    terms: BTreeMap<Vec<Arc<str>>, i128>,
    low: i128,
    high: i128,
    denominator: i128,
}

impl Bounds {
    fn from_constant(value: i128) -> Self {
        Self { terms: BTreeMap::new(), low: value, high: value, denominator: 1 }
    }

    fn from_monomial(symbols: Vec<Arc<str>>) -> Self {
        Self { terms: [(symbols, 1)].into(), ..Self::from_constant(0) }
    }

    /// Multiplies the numerators.
    fn checked_mul_numerators(mut self, factor: i128) -> Option<Self> {
        for numerator in self.terms.values_mut().chain([&mut self.low, &mut self.high]) {
            *numerator = numerator.checked_mul(factor)?;
        }
        Some(Self { low: self.low.min(self.high), high: self.low.max(self.high), ..self })
    }

    /// Rescales both to their least common denominator.
    fn align_denominators(self, other: Self) -> Option<[Self; 2]> {
        let common = num_integer::gcd(self.denominator, other.denominator);
        let denominator = (self.denominator / common).checked_mul(other.denominator)?;
        let rescale = |bounds: Self| {
            let factor = denominator / bounds.denominator;
            Self { denominator, ..bounds }.checked_mul_numerators(factor)
        };
        Some([rescale(self)?, rescale(other)?])
    }

    fn checked_add_bounds(self, other: Self) -> Option<Self> {
        let [mut sum, other] = self.align_denominators(other)?;
        for (symbols, coefficient) in other.terms {
            let total = sum.terms.entry(symbols).or_default();
            *total = total.checked_add(coefficient)?;
        }
        sum.terms.retain(|_, coefficient| *coefficient != 0);
        Some(Self {
            low: sum.low.checked_add(other.low)?,
            high: sum.high.checked_add(other.high)?,
            ..sum
        })
    }

    fn from_atom(atom: &Atom) -> Option<Self> {
        match atom {
            Atom::Symbol(name) => Some(Self::from_monomial(vec![name.clone()])),
            Atom::Div(a, b) => {
                // Rounding down drops a remainder of less than the divisor.
                let divisor = i128::from(b.known()?);
                let exact = Self::from_dim(a)?
                    .checked_add_bounds(Self { low: 1 - divisor, ..Self::from_constant(0) })?;
                Some(Self { denominator: exact.denominator.checked_mul(divisor)?, ..exact })
            }
            // A rounding error is an `i64`.
            Atom::Float(..) => {
                Some(Self { low: i64::MIN.into(), high: i64::MAX.into(), ..Self::from_constant(0) })
            }
            Atom::Min(a, b) => {
                let [a, b] = Self::from_dim(a)?.align_denominators(Self::from_dim(b)?)?;
                let has_same_terms = a.terms == b.terms;
                has_same_terms.then(|| Self {
                    low: a.low.min(b.low),
                    high: a.high.min(b.high),
                    ..a
                })
            }
        }
    }

    fn from_dim(dim: &Dim) -> Option<Self> {
        let mut sum = Self::from_constant(dim.constant.into());
        for (atoms, coefficient) in dim.terms() {
            let term = match atoms.as_slice() {
                [atom] => Self::from_atom(atom)?,
                _ => {
                    let name = |atom: &Atom| match atom {
                        Atom::Symbol(name) => Some(name.clone()),
                        _ => None,
                    };
                    Self::from_monomial(atoms.iter().map(name).collect::<Option<_>>()?)
                }
            };
            sum = sum.checked_add_bounds(term.checked_mul_numerators((*coefficient).into())?)?;
        }
        Some(sum)
    }
}

impl Dim {
    /// The sign over all values of the symbols.
    pub fn sign(&self) -> Sign {
        if let Some(value) = self.known() {
            return if value < 0 { Sign::Negative } else { Sign::NonNegative };
        }
        if self.has_only_non_negative_terms() {
            return Sign::NonNegative;
        }
        let Some(Bounds { terms, low, high, denominator }) = Bounds::from_dim(self) else {
            return Sign::Unknown;
        };
        let (has_positive_term, has_negative_term) =
            (terms.values().any(|&c| c > 0), terms.values().any(|&c| c < 0));
        match (has_positive_term, has_negative_term) {
            (_, false) if low > -denominator => Sign::NonNegative,
            (false, _) if high < 0 => Sign::Negative,
            (true, false) => Sign::EventuallyNonNegative,
            (false, true) => Sign::EventuallyNegative,
            _ => Sign::Unknown,
        }
    }

    fn has_only_non_negative_terms(&self) -> bool {
        let is_non_negative = |atom: &Atom| match atom {
            Atom::Symbol(_) => true,
            Atom::Float(..) => false,
            Atom::Div(a, b) | Atom::Min(a, b) => {
                a.sign() == Sign::NonNegative && b.sign() == Sign::NonNegative
            }
        };
        self.constant >= 0
            && self.terms().iter().all(|(atoms, c)| *c > 0 && atoms.iter().all(is_non_negative))
    }
}
