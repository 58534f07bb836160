"""The standalone attention API, against NumPy in double precision."""

from typing import Any, Literal

import numpy as np
import pytest
from numpy.typing import NDArray

import pulsenn

Array = NDArray[Any]


def compute_reference(operands: list[Array], visible: Array) -> list[Array]:
    """The output and the three gradients, for `[q, k, v, gradient]` with two heads per KV head."""
    q, k, v, gradient = (x.astype(np.float64) for x in operands)
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.swapaxes(2, 3)) * visible
    weights /= weights.sum(-1, keepdims=True)
    output = weights @ v
    d_scores = (
        scale * weights * (gradient @ v.swapaxes(2, 3) - (gradient * output).sum(-1)[..., None])
    )
    dk, dv = d_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ gradient
    return [output, d_scores @ k, dk.sum(1, keepdims=True), dv.sum(1, keepdims=True)]


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [("float32", "f32", 2e-6), ("float16", "f32", 5e-4), ("float32", "int8", 3e-2)],
)
def test_gradients_of_long_inputs_match_numpy(
    dtype: str, precision: Literal["f32", "int8"], tolerance: float
) -> None:
    rng = np.random.default_rng(0)
    shapes = [(1, 2, 900, 64), (1, 1, 1100, 64), (1, 1, 1100, 64), (1, 2, 900, 64)]
    q, k, v, gradient = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    mask = rng.random((1, 1, 1, 1100)) < 0.9
    attention = pulsenn.Attention(causal=True, window=700, precision=precision, threads=2)
    output, log_sum_exp = attention.forward(q, k, v, mask=mask)
    actual_results = [
        output,
        *attention.backward(q, k, v, output, log_sum_exp, gradient, mask=mask),
    ]
    distance = np.arange(200, 1100)[:, None] - np.arange(1100)
    expected_results = compute_reference(
        [q, k, v, gradient], mask & (distance >= 0) & (distance < 700)
    )
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual.dtype.name, actual.shape) == (dtype, expected.shape)
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_invalid_arguments_are_reported() -> None:
    x = np.ones((1, 2, 3, 4), np.float32)
    attention = pulsenn.Attention()
    with pytest.raises(pulsenn.InputError, match="q must have 4 axes"):
        attention.forward(x[0], x, x)
    with pytest.raises(pulsenn.InputError, match="k must be float32"):
        attention.forward(x, x.astype(np.float16), x)
    with pytest.raises(pulsenn.InputError, match="no multiple"):
        attention.forward(x[:, :1], x, x)
    with pytest.raises(pulsenn.InputError, match="mask must be"):
        attention.forward(x, x, x, mask=x)
    with pytest.raises(pulsenn.InputError, match="log_sum_exp must be"):
        attention.backward(x, x, x, x, x, x)
    with pytest.raises(pulsenn.InputError, match="window must be at least 1"):
        pulsenn.Attention(window=0)
