"""Spectrum models as streams of samples, and blocks at a constant delay."""

from typing import Any

import numpy as np
import pytest
from conftest import parse_model
from numpy.testing import assert_allclose

import pulsenn

SIZE, HOP = 16, 4
SIGNAL = np.random.default_rng(0).standard_normal(203).astype(np.float32)
WINDOW = np.sqrt(np.hanning(SIZE + 1)[:-1])
STFT: dict[str, Any] = {"size": SIZE, "hop": HOP, "window": "sqrt-hann"}


def load_model(shape: str) -> pulsenn.Model:
    graph = f"(float[{shape}] x) => (float[{shape}] y) {{ y = Tanh(x) }}"
    return pulsenn.load(parse_model(graph).SerializeToString())


def compute_reference(transform_bins: Any) -> Any:
    padded = np.pad(SIGNAL, SIZE // 2, "reflect")
    overlap_sum, window_energy = np.zeros((2, len(padded)))
    for start in range(0, len(SIGNAL) + 1, HOP):
        frame = np.fft.irfft(transform_bins(np.fft.rfft(padded[start : start + SIZE] * WINDOW)))
        overlap_sum[start : start + SIZE] += frame * WINDOW
        window_energy[start : start + SIZE] += WINDOW**2
    valid = slice(SIZE // 2, SIZE // 2 + len(SIGNAL))
    return overlap_sum[valid] / window_energy[valid]


def apply_tanh_to_parts(bins: Any) -> Any:
    return np.tanh(bins.real) + 1j * np.tanh(bins.imag)


@pytest.mark.parametrize(
    ("shape", "mask", "transform_bins"),
    [
        ("1,9,T,2", False, apply_tanh_to_parts),
        ("1,2,T,8", False, lambda bins: np.append(apply_tanh_to_parts(bins)[:8], 0)),
        ("1,T,9,2", True, lambda bins: bins * apply_tanh_to_parts(bins)),
        ("1,T,9", True, lambda bins: bins * np.tanh(abs(bins))),
        ("1,T,9", False, lambda bins: bins / abs(bins) * np.tanh(abs(bins))),
    ],
)
def test_the_stream_equals_the_transforms_around_the_model(
    shape: str, mask: bool, transform_bins: Any
) -> None:
    stream = load_model(shape).stream(stft=pulsenn.Stft(**STFT, mask=mask))
    parts = [stream.push({"x": chunk[None]})["y"] for chunk in np.array_split(SIGNAL, 30)]
    assert_allclose(
        np.hstack([*parts, stream.finish()["y"]])[0], compute_reference(transform_bins), atol=1e-4
    )


def test_a_batch_of_waveforms() -> None:
    batch = load_model("1,9,T,2").stream(stft=pulsenn.Stft(SIZE, HOP, window=WINDOW)).batch(2)
    parts: list[Any] = []
    for chunk in np.array_split(SIGNAL[None], 50, axis=1):
        parts.append(batch.push({0: {"x": -2 * chunk}, 1: {"x": chunk}})[1])
    assert batch.shared == 2
    actual = np.hstack([part["y"] for part in [*parts, batch.finish(1)]])
    assert_allclose(actual[0], compute_reference(apply_tanh_to_parts), atol=1e-4)


def test_filter_output_has_a_constant_delay() -> None:
    block_filter = load_model("1,9,T,2").stream(stft=pulsenn.Stft(**STFT)).filter(32)
    actual = np.hstack([block_filter.process(block) for block in np.array_split(SIGNAL, 9)])
    assert block_filter.delay == SIZE - 1
    assert_allclose(
        actual[block_filter.delay :],
        compute_reference(apply_tanh_to_parts)[: -block_filter.delay],
        atol=1e-4,
    )
    with pytest.raises(pulsenn.InputError, match="1 channel"):
        block_filter.process(np.zeros((2, 8), np.float32))
