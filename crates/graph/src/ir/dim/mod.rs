//! Symbolic dims: canonical integer polynomials over symbols, with floor division.

mod arithmetic;
mod float;
mod sign;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

pub(crate) use float::{FloatOp, SymbolicFloat};
pub use sign::Sign;

use crate::{CompactSort, Error, ErrorKind, Result};

/// The most atoms in a dim, nested ones included. A stack of strided layers needs a few.
const MAX_ATOMS: usize = 512;

/// The value to substitute for each symbol.
pub type Bindings = BTreeMap<Arc<str>, Dim>;

/// An integer that may depend on the sizes of a graph's inputs. Symbols are never negative.
///
/// Dims that compare equal always have the same value. The converse holds for polynomials, and for
/// most floor divisions.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim {
    constant: i64,
    /// Sorted, without zero coefficients, and `None` in place of an empty list.
    terms: Option<Arc<[Term]>>,
}

/// A sorted, non-empty product of atoms, and its coefficient.
type Term = (Vec<Atom>, i64);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Symbol(Arc<str>),
    /// Rounds down. A known divisor is at least 2.
    Div(Dim, Dim),
    Min(Dim, Dim),
    Float(FloatOp, Dim, Dim),
}

impl Dim {
    /// The symbol called `name`.
    pub fn symbol(name: &str) -> Self {
        Self::from_atom(Atom::Symbol(name.into()))
    }

    fn from_atom(atom: Atom) -> Self {
        Self::from_terms(0, vec![(vec![atom], 1)])
    }

    fn from_terms(mut constant: i64, mut terms: Vec<Term>) -> Self {
        terms.compact_sort_by(Ord::cmp);
        terms.dedup_by(|next, previous| {
            let has_same_atoms = next.0 == previous.0;
            if has_same_atoms {
                previous.1 = previous.1.saturating_add(next.1);
            }
            has_same_atoms
        });
        if terms.first().is_some_and(|(atoms, _)| atoms.is_empty()) {
            constant = constant.saturating_add(terms.remove(0).1);
        }
        terms.retain(|term| term.1 != 0);
        Self { constant, terms: (!terms.is_empty()).then(|| terms.into()) }
    }

    fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The terms, and the constant as a product of no atoms.
    fn iter_all_terms(&self) -> impl Iterator<Item = Term> + '_ {
        let constant = (self.constant != 0).then(|| (Vec::new(), self.constant));
        constant.into_iter().chain(self.terms().iter().cloned())
    }

    /// The value, if it depends on no symbol.
    pub fn known(&self) -> Option<i64> {
        self.terms.is_none().then_some(self.constant)
    }

    /// The value, if it is known and not negative.
    pub fn size(&self) -> Option<usize> {
        usize::try_from(self.known()?).ok()
    }

    /// Whether the value is known to be `value`.
    pub fn is(&self, value: i64) -> bool {
        self.known() == Some(value)
    }

    /// The name, if this is a bare symbol.
    pub fn as_symbol(&self) -> Option<&Arc<str>> {
        match (self.constant, self.terms()) {
            (0, [(atoms, 1)]) => match atoms.as_slice() {
                [Atom::Symbol(name)] => Some(name),
                _ => None,
            },
            _ => None,
        }
    }

    /// Fails if the formula has more than [`MAX_ATOMS`], since arithmetic on it takes exponential
    /// time.
    pub(crate) fn validate(&self) -> Result<()> {
        match self.subtract_atom_count(MAX_ATOMS) {
            Some(_) => Ok(()),
            None => Err(Error::new(ErrorKind::NeedsSizes, "a dim's formula is too long")),
        }
    }

    fn subtract_atom_count(&self, budget: usize) -> Option<usize> {
        self.terms().iter().flat_map(|term| &term.0).try_fold(budget, |budget, atom| match atom {
            Atom::Symbol(_) => budget.checked_sub(1),
            Atom::Div(a, b) | Atom::Min(a, b) | Atom::Float(_, a, b) => {
                b.subtract_atom_count(a.subtract_atom_count(budget.checked_sub(1)?)?)
            }
        })
    }

    /// The symbols that the value depends on.
    pub fn symbols(&self) -> BTreeSet<Arc<str>> {
        let mut symbols = BTreeSet::new();
        for atom in self.terms().iter().flat_map(|term| &term.0) {
            match atom {
                Atom::Symbol(name) => symbols.extend([name.clone()]),
                Atom::Div(a, b) | Atom::Min(a, b) | Atom::Float(_, a, b) => {
                    symbols.extend(a.symbols().into_iter().chain(b.symbols()));
                }
            }
        }
        symbols
    }

    /// Substitutes `bindings` for symbols.
    pub fn bind(&self, bindings: &Bindings) -> Dim {
        self.substitute(bindings, true)
    }

    /// The value in exact arithmetic, without the rounding errors of lengths that the model
    /// computes in floating point.
    pub fn without_rounding_errors(&self) -> Dim {
        self.substitute(&Bindings::new(), false)
    }

    fn substitute(&self, bindings: &Bindings, keep_rounding_errors: bool) -> Dim {
        let recurse = |dim: &Dim| dim.substitute(bindings, keep_rounding_errors);
        let substitute_atom = |atom: &Atom| match atom {
            Atom::Symbol(name) => bindings.get(name).cloned().unwrap_or_else(|| Dim::symbol(name)),
            Atom::Div(a, b) => recurse(a).div_floor(recurse(b)),
            Atom::Min(a, b) => recurse(a).min_with(recurse(b)),
            Atom::Float(op, a, b) if keep_rounding_errors => op.apply(recurse(a), recurse(b)),
            Atom::Float(..) => 0.into(),
        };
        let (mut constant, mut symbolic_sum) = (i128::from(self.constant), Dim::from(0));
        for (atoms, coefficient) in self.terms() {
            let (mut coefficient, mut monomial) = (i128::from(*coefficient), Dim::from(1));
            for factor in atoms.iter().map(substitute_atom) {
                match factor.known() {
                    Some(factor) => coefficient = coefficient.saturating_mul(factor.into()),
                    None => monomial = monomial * factor,
                }
            }
            match monomial.known() {
                Some(_) => constant = constant.saturating_add(coefficient),
                None => symbolic_sum = symbolic_sum + monomial * saturate_to_i64(coefficient),
            }
        }
        symbolic_sum + saturate_to_i64(constant)
    }

    /// The value when every symbol is `value`. It does not allocate.
    pub fn evaluate(&self, value: i64) -> i64 {
        let evaluate_atom = |atom: &Atom| match atom {
            Atom::Symbol(_) => value,
            Atom::Div(a, b) => arithmetic::div_floor_or_zero(a.evaluate(value), b.evaluate(value)),
            Atom::Min(a, b) => a.evaluate(value).min(b.evaluate(value)),
            Atom::Float(op, a, b) => op.evaluate(a.evaluate(value), b.evaluate(value)),
        };
        saturate_to_i64(self.terms().iter().fold(
            self.constant.into(),
            |sum, (atoms, coefficient)| {
                let factors = atoms.iter().map(|atom| evaluate_atom(atom).into());
                sum.saturating_add(factors.fold((*coefficient).into(), i128::saturating_mul))
            },
        ))
    }

    /// An increment of the symbols after which the remainder of every floor division repeats.
    /// Rounding errors are ignored.
    pub fn period(&self) -> i64 {
        let atom_period = |atom: &Atom| match atom {
            Atom::Symbol(_) | Atom::Float(..) => 1,
            Atom::Div(a, b) => a.period().saturating_mul(b.known().unwrap_or(1)),
            Atom::Min(a, b) => saturating_lcm(a.period(), b.period()),
        };
        self.terms().iter().flat_map(|term| &term.0).map(atom_period).fold(1, saturating_lcm)
    }
}

/// Terms are summed in `i128`, because the terms of a power of a remainder are large and cancel.
fn saturate_to_i64(value: i128) -> i64 {
    value.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

fn saturating_lcm(a: i64, b: i64) -> i64 {
    (a / num_integer::gcd(a, b)).saturating_mul(b)
}

impl From<i64> for Dim {
    fn from(constant: i64) -> Self {
        Self { constant, terms: None }
    }
}

impl From<i32> for Dim {
    fn from(constant: i32) -> Self {
        i64::from(constant).into()
    }
}

impl From<usize> for Dim {
    fn from(constant: usize) -> Self {
        i64::try_from(constant).unwrap_or(i64::MAX).into()
    }
}

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (atoms, coefficient)) in self.terms().iter().enumerate() {
            f.write_str(match (index, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            if coefficient.unsigned_abs() != 1 {
                write!(f, "{}*", coefficient.unsigned_abs())?;
            }
            for (index, atom) in atoms.iter().enumerate() {
                f.write_str(if index == 0 { "" } else { "*" })?;
                let grouped = |dim: &Dim| match (dim.known(), dim.as_symbol()) {
                    (None, None) => format!("({dim})"),
                    _ => dim.to_string(),
                };
                match atom {
                    Atom::Symbol(name) => write!(f, "{}", name.escape_debug())?,
                    Atom::Div(a, b) => write!(f, "floor({}/{})", grouped(a), grouped(b))?,
                    Atom::Min(a, b) => write!(f, "min({a}, {b})")?,
                    Atom::Float(_, _, exact) => write!(f, "float_rounding_error({exact})")?,
                }
            }
        }
        match self.constant {
            constant if self.terms.is_none() => write!(f, "{constant}"),
            0 => Ok(()),
            constant @ 1.. => write!(f, " + {constant}"),
            constant => write!(f, " - {}", constant.unsigned_abs()),
        }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
