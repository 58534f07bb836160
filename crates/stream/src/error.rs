//! Errors, and the reasons why a node cannot stream.

use pulsenn_graph::Origin;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// An output depends on the whole input.
    #[error("{0}")]
    Refused(String),
    /// The arguments of a call are invalid for the stream, which is unchanged.
    #[error("{0}")]
    Input(String),
    /// A step could not be built or run.
    #[error(transparent)]
    Graph(#[from] pulsenn_graph::Error),
}

/// Why a node cannot stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Backward,
    GlobalReceptiveField,
    UsesLength,
    UsesFinalValue,
    UnmaskedAttention,
    SelfMasked,
    TwoTimeAxes,
    FoldedTimeAxis,
    LengthDependentLayout,
    ConcatenatedStreams,
    UnboundedIndices,
    CircularPadding,
    StaticTimeAxis,
    IrregularRate,
    UnsupportedBody,
    SliceFromEnd,
}

impl Reason {
    /// Returns the cause, and an alternative that streams.
    fn describe_cause(self) -> (&'static str, &'static str) {
        match self {
            Self::Backward => (
                "it runs backward in time, so its first frame depends on the last one",
                "Use a forward-only layer, with a convolution before it for look-ahead",
            ),
            Self::GlobalReceptiveField => (
                "each of its frames depends on all frames",
                "Apply it within a frame, or over a window or a running sum (CumSum) of past frames",
            ),
            Self::UsesLength => (
                "its frames depend on the stream's length, which is known only at the end",
                "Count from the start instead, with a frame's position (Range) or a fixed size",
            ),
            Self::UsesFinalValue => (
                "its frames use a value that only the end of the stream determines, such as a mean \
                 over time, a final state or the length",
                "Use a running value (CumSum, Range, an RNN), or pass it as a constant input",
            ),
            Self::UnmaskedAttention => (
                "it attends to frames arbitrarily far ahead",
                "Apply a causal, sliding-window or block mask that the model computes from frame \
                 indices",
            ),
            Self::SelfMasked => (
                "its mask excludes each query's own frame, and the softmax of a fully masked row \
                 covers the whole stream",
                "Let each frame attend to itself",
            ),
            Self::TwoTimeAxes => (
                "it pairs every frame with every other",
                "Only attention may have two time axes: mask the pairs, and sum over the keys",
            ),
            Self::FoldedTimeAxis => (
                "time shares an axis with an outer factor here, so the axis holds several sequences",
                "Reshape time onto an axis of its own first",
            ),
            Self::LengthDependentLayout => (
                "where it puts a frame depends on the stream's length",
                "Transpose instead, or do not merge axes before the time axis with axes after it",
            ),
            Self::ConcatenatedStreams => (
                "its later operands start where the stream ends",
                "Concatenate along another axis, or only a fixed number of frames",
            ),
            Self::UnboundedIndices => (
                "it selects frames by indices that no window bounds",
                "Compute the indices from each frame's position, as a multiple plus an offset",
            ),
            Self::CircularPadding => (
                "its padding wraps the end of the stream around to the start",
                "Use constant, edge or reflect padding",
            ),
            Self::StaticTimeAxis => (
                "it accepts only one length, so the time axis was fixed when the model was exported",
                "Export again with a dynamic time axis, taking sizes from the input's shape",
            ),
            Self::IrregularRate => (
                "its number of frames does not grow at a constant rate with the input",
                "Use integer strides and scale factors, with a period of at most 65,536 frames",
            ),
            Self::UnsupportedBody => (
                "its body combines frames in a way that cannot be analyzed",
                "Scan the streamed tensors frame by frame, or move those layers out of the body",
            ),
            Self::SliceFromEnd => (
                "it counts its frames from the end of the stream",
                "Start the slice at a fixed index",
            ),
        }
    }

    /// Refuses the node at `origin`. `root_cause` is an earlier node that introduces the problem.
    pub fn into_error(self, origin: &Origin, root_cause: Option<&Origin>) -> Error {
        let (cause, alternative) = self.describe_cause();
        let root_cause =
            root_cause.map_or(String::new(), |node| format!(" That starts at {node}."));
        Error::Refused(format!(
            "{origin} cannot stream: {cause}.{root_cause} {alternative}, or run the model on the \
             whole input"
        ))
    }
}
