"""The error and time of each variant of the standalone attention API, at 4096 x 4096 x 128."""

import time
from functools import partial
from timeit import repeat
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import pulsenn

VARIANTS: list[tuple[Any, Literal["f32", "int8"], int]] = [
    (np.float32, "f32", 1),
    (np.float16, "f32", 1),
    (ml_dtypes.bfloat16, "f32", 1),
    (np.float32, "int8", 1),
    (np.float32, "int8", 3),
]


def compute_reference(operands: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """The output and the three gradients of one head, for `[q, k, v, gradient]`."""
    q, k, v, gradient = (x[0, 0].astype(np.float64) for x in operands)
    scale = q.shape[1] ** -0.5
    weights = np.exp(scale * q @ k.T)
    weights /= weights.sum(1, keepdims=True)
    output = weights @ v
    d_scores = scale * weights * (gradient @ v.T - (gradient * output).sum(1, keepdims=True))
    return [output, d_scores @ k, d_scores.T @ q, weights.T @ gradient]


def main() -> None:
    noise = np.random.default_rng(0).standard_normal((4, 1, 1, 4096, 128))
    print("type, precision, gain of q: errors of output, dQ, dK, dV; forward, backward")
    for dtype, precision, gain in VARIANTS:
        q, k, v, gradient = (x.astype(dtype) for x in (gain * noise[0], *noise[1:]))
        attention = pulsenn.Attention(precision=precision)
        forward = partial(attention.forward, q, k, v)
        output, log_sum_exp = forward()
        backward = partial(attention.backward, q, k, v, output, log_sum_exp, gradient)
        errors = [
            np.linalg.norm(actual[0, 0].astype(np.float64) - expected) / np.linalg.norm(expected)
            for actual, expected in zip(
                (output, *backward()), compute_reference([q, k, v, gradient]), strict=True
            )
        ]
        times = [
            min(repeat(forward, timer=time.thread_time, number=1)),
            min(repeat(backward, timer=time.thread_time, number=1)),
        ]
        print(
            f"{np.dtype(dtype)}, {precision}, {gain}:",
            ", ".join(f"{error:.1e}" for error in errors) + ";",
            ", ".join(f"{seconds * 1e3:.0f} ms" for seconds in times),
        )


if __name__ == "__main__":
    main()
