//! Errors in building or evaluating a graph.

use std::ops::{Deref, DerefMut};

use crate::Origin;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The model or its inputs are invalid.
    Invalid,
    /// The model is valid, but uses an unimplemented feature or exceeds a limit.
    Unsupported,
    /// The graph can be built only once its symbolic dims are known.
    NeedsSizes,
    /// The graph can be built only once the contents of the input with this index are known.
    NeedsInput(usize),
    /// The device is missing, lost or out of memory.
    Device,
}

/// Boxed [`ErrorDetails`], which keeps the code of each `?` small.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<ErrorDetails>);

impl Deref for Error {
    type Target = ErrorDetails;

    fn deref(&self) -> &ErrorDetails {
        &self.0
    }
}

impl DerefMut for Error {
    fn deref_mut(&mut self) -> &mut ErrorDetails {
        &mut self.0
    }
}

/// An error's category and message, and the node that caused it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}{message}", origin.as_ref().map(|origin| format!("{origin}: ")).unwrap_or_default())]
pub struct ErrorDetails {
    /// The category, on which callers dispatch.
    pub kind: ErrorKind,
    /// The description, with the expected and actual values.
    pub message: String,
    /// The node, where one is known.
    pub origin: Option<Origin>,
}

impl Error {
    /// An error without a node.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails { kind, message: message.into(), origin: None }))
    }

    /// An [`ErrorKind::Invalid`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An [`ErrorKind::Unsupported`] error.
    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// Prefixes the message with `context`.
    pub fn with_context(mut self, context: impl std::fmt::Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Sets the node to `origin`, unless one is already set.
    pub fn with_origin(mut self, origin: &Origin) -> Self {
        self.origin.get_or_insert_with(|| origin.clone());
        self
    }
}

/// Returns an [`ErrorKind::Invalid`] error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($message)+)).into());
        }
    };
}
