//! The element type and symbolic shape of a value.

use std::fmt;

use crate::{Bindings, DType, Dim, Error, Result, ensure};

/// The maximum rank of a value.
pub const MAX_RANK: usize = 16;
/// The maximum element count of a value. On 32-bit targets its byte size must fit in `usize` too.
pub const MAX_ELEMENTS: u64 = if usize::BITS > 32 { 1 << 32 } else { 1 << 27 };

/// An element type and a shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<Dim>,
}

impl Type {
    /// A type with element type `dtype` and the dims of `shape`.
    pub fn new<D: Into<Dim>>(dtype: DType, shape: impl IntoIterator<Item = D>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn element_count(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The shape, if no dim is symbolic.
    pub fn static_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().map(Dim::size).collect()
    }

    /// A copy in which `axis` has `size`.
    pub fn with_axis(&self, axis: usize, size: impl Into<Dim>) -> Self {
        let mut result = self.clone();
        result.shape[axis] = size.into();
        result
    }

    /// A copy with element type `dtype`.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, shape: self.shape.clone() }
    }

    /// Substitutes `bindings` for symbols.
    pub fn bind(&self, bindings: &Bindings) -> Self {
        Self::new(self.dtype, self.shape.iter().map(|dim| dim.bind(bindings)))
    }

    /// Fails if a dim is negative, or the shape exceeds [`MAX_RANK`] or [`MAX_ELEMENTS`].
    pub fn validate(&self) -> Result<()> {
        self.shape.iter().try_for_each(Dim::validate)?;
        let known = || self.shape.iter().filter_map(Dim::known);
        ensure!(known().all(|size| size >= 0), "the result {self} would have a negative size");
        let count = known().fold(1u64, |count, size| count.saturating_mul(size.max(1) as u64));
        if self.rank() > MAX_RANK || count > MAX_ELEMENTS {
            return Err(Error::unsupported(format!(
                "{self} is past the limit of {MAX_RANK} axes and {MAX_ELEMENTS} elements"
            )));
        }
        Ok(())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
