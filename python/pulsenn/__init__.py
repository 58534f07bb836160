"""Runs an ONNX model whole or as a stream, with the same result."""

from ._native import (
    Attention,
    Batch,
    Compressed,
    Error,
    Filter,
    InputError,
    Invalid,
    Model,
    NotStreamable,
    Port,
    Stft,
    Stream,
    Unsupported,
    __version__,
    compress,
    load,
)

__all__ = [
    "Attention",
    "Batch",
    "Compressed",
    "Error",
    "Filter",
    "InputError",
    "Invalid",
    "Model",
    "NotStreamable",
    "Port",
    "Stft",
    "Stream",
    "Unsupported",
    "__version__",
    "compress",
    "load",
]
