//! The error type.

use pulsenn_graph::ErrorKind;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model cannot be read, or it or its data break a rule.
    #[error("{0}")]
    Invalid(String),
    /// The model uses something that is not implemented, or is past a limit.
    #[error("{0}")]
    Unsupported(String),
    /// The inputs or options of a call do not fit the model. A stream stays usable.
    #[error("{0}")]
    Input(String),
    /// An output needs the whole input.
    #[error("{0}")]
    NotStreamable(String),
    /// The GPU is missing, lost or out of memory.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// Makes an input error fatal, for a call that has already changed its stream.
    pub(crate) fn into_fatal(self) -> Self {
        match self {
            Error::Input(message) => Error::Invalid(message),
            other => other,
        }
    }

    /// Attributes to a call's inputs a graph that cannot be built for them.
    pub(crate) fn into_input_error(self) -> Self {
        match self {
            Error::Invalid(message) => Error::Input(message),
            other => other,
        }
    }
}

impl From<pulsenn_stream::Error> for Error {
    fn from(error: pulsenn_stream::Error) -> Self {
        match error {
            pulsenn_stream::Error::Refused(message) => Error::NotStreamable(message),
            pulsenn_stream::Error::Input(message) => Error::Input(message),
            pulsenn_stream::Error::Graph(error) => error.into(),
        }
    }
}

impl From<pulsenn_graph::Error> for Error {
    fn from(error: pulsenn_graph::Error) -> Self {
        match error.kind {
            ErrorKind::Invalid => Error::Invalid(error.to_string()),
            ErrorKind::Device => Error::Device(error.to_string()),
            _ => Error::Unsupported(error.to_string()),
        }
    }
}
