"""Checks every engine's results against ONNX Runtime's, so that no wrong answer is timed."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from engines import Arrays, select_chunk
from models import Model
from numpy.typing import NDArray

import pulsenn

TOLERANCE = 1e-4


def assert_close(
    actual: Iterable[NDArray[Any]], expected: Iterable[NDArray[Any]], tolerance: float = TOLERANCE
) -> None:
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if a.shape != b.shape:
            raise ValueError(f"output {index} has shape {a.shape}, expected {b.shape}")
        error = np.linalg.norm(a.astype(np.float64) - b)
        norm = np.linalg.norm(b.astype(np.float64))
        if not error <= tolerance * norm:
            raise ValueError(f"output {index} has an error of {error:.1e} at a norm of {norm:.1e}")


def check_stream(stream: pulsenn.Stream, oracle: Any, model: Model, frames: list[Arrays]) -> None:
    """Pushes the frames one by one, and leaves the stream reset."""
    pushes = [stream.push(select_chunk(stream, frame)) for frame in frames]
    names = [port.name for port in oracle.get_outputs()]
    if model.axes:
        pushes.append(stream.finish())
        whole = {
            name: np.concatenate([frame[name] for frame in frames], axis)
            for name, axis in model.axes.items()
        }
        axes = stream.output_axes
        actual = [np.concatenate([push[name] for push in pushes], axes[name]) for name in names]
        assert_close(actual, oracle.run(None, frames[0] | whole))
    else:
        state = {name: frames[0][name] for name in model.state}
        calls = []
        for frame in frames:
            calls.append(dict(zip(names, oracle.run(None, frame | state), strict=True)))
            state = {name: calls[-1][output] for name, output in model.state.items()}
        actual, expected = (
            [np.stack([call[name] for call in run]) for name in pushes[0]]
            for run in (pushes, calls)
        )
        assert_close(actual, expected)
    stream.reset()
