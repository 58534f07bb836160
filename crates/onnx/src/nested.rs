//! Sequences and optionals as model inputs and outputs.

/// How a port differs from a plain tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Form {
    /// Whether the port is a sequence of tensors, each with the port's element type and shape.
    pub sequence: bool,
    /// Whether the port is an optional, which may be absent.
    pub optional: bool,
    /// The bit width of a sub-byte integer type. Each element takes one byte in a tensor.
    pub bits: Option<u8>,
}

/// A tensor, a sequence of tensors, or an absent optional.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Nested<T> {
    /// A tensor, or an optional that holds one.
    Tensor(T),
    /// A sequence, or an optional that holds one.
    Sequence(Vec<T>),
    /// An empty optional.
    Absent,
}

impl<T> Nested<T> {
    /// The tensors, in order.
    pub fn tensors(&self) -> &[T] {
        match self {
            Nested::Tensor(tensor) => std::slice::from_ref(tensor),
            Nested::Sequence(tensors) => tensors,
            Nested::Absent => &[],
        }
    }

    /// Applies `convert` to each tensor, and keeps the nesting.
    ///
    /// # Errors
    /// The first error that `convert` returns.
    pub fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T) -> Result<U, E>,
    ) -> Result<Nested<U>, E> {
        Ok(match self {
            Nested::Tensor(tensor) => Nested::Tensor(convert(tensor)?),
            Nested::Sequence(tensors) => {
                Nested::Sequence(tensors.iter().map(convert).collect::<Result<_, E>>()?)
            }
            Nested::Absent => Nested::Absent,
        })
    }

    /// Applies `convert` to each tensor, and keeps the nesting.
    pub fn map<'a, U>(&'a self, mut convert: impl FnMut(&'a T) -> U) -> Nested<U> {
        let Ok(nested) = self.try_map(|tensor| Ok::<U, std::convert::Infallible>(convert(tensor)));
        nested
    }
}
