"""Streams of whole-sequence models and of stateful models."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import parse_model
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import pulsenn

# Small integers, whose sums are exact in any order.
X = np.random.default_rng(0).integers(-9, 9, (2, 1, 40)).astype(np.float32)
PADDED = np.pad(X, [(0, 0), (0, 0), (1, 1)])
SMOOTHED = PADDED[..., :-2] + 2 * X + 3 * PADDED[..., 2:]


@pytest.mark.parametrize("options", [{}, {"axes": {"x": -1}, "dims": {"batch": 2}, "max_chunk": 4}])
@pytest.mark.parametrize("split_points", [[], [0, 0, 1, 7, 7, 39], list(range(40))])
def test_any_chunking_matches_the_whole_run(
    models: dict[str, Path], split_points: list[int], options: dict[str, Any]
) -> None:
    stream = pulsenn.load(models["smooth"]).stream(**options)
    assert (stream.input_axes, stream.output_axes) == ({"x": 2}, {"y": 2})
    assert stream.latency == {"y": 1}
    parts = [stream.push({"x": chunk})["y"] for chunk in np.split(X, split_points, axis=2)]
    assert sum(part.shape[2] for part in parts) == 39
    assert_array_equal(np.concatenate([*parts, stream.finish()["y"]], axis=2), SMOOTHED)


def test_clone_is_independent(models: dict[str, Path]) -> None:
    stream = pulsenn.load(models["smooth"]).stream()
    stream.push({"x": X[..., :10]})
    clone = stream.clone()
    stream.push({"x": -X})
    assert_array_equal(clone.push({"x": X[..., 10:]})["y"], SMOOTHED[..., 9:-1])


def test_reset_clears_the_state_after_finish(models: dict[str, Path]) -> None:
    stream = pulsenn.load(models["smooth"]).stream()
    assert np.isnan(stream.push({"x": X * np.nan})["y"]).all()
    stream.finish()
    with pytest.raises(pulsenn.InputError, match="reset"):
        stream.push({"x": X})
    stream.reset()
    assert_array_equal(stream.push({"x": X})["y"], SMOOTHED[..., :-1])


def test_constants(models: dict[str, Path]) -> None:
    stream = pulsenn.load(models["scale"]).stream(axes={"x": 1}, constants={"gain": np.float32(3)})
    assert [port.name for port in stream.inputs] == ["x"]
    assert_array_equal(stream.push({"x": X[0]})["y"], 3 * X[0])


def test_stateful_model_keeps_its_state(models: dict[str, Path]) -> None:
    model, ones = pulsenn.load(models["total"]), np.ones((1, 4), np.float32)
    explicit_stream = model.stream(state={"sum_in": "sum_out"}, initial={"sum_in": 10 * ones})
    for stream, start in ((model.stream(), 0), (explicit_stream, 10)):
        for _ in range(2):
            results = [stream.push({"x": ones}) for _ in range(3)]
            assert list(results[0]) == ["y"]
            assert [-result["y"][0, 0] - start for result in results] == [1, 2, 3]
            stream.reset()
        assert stream.state_bytes == 16


@pytest.mark.parametrize(
    ("name", "options", "error", "pattern"),
    [
        ("softmax", {}, pulsenn.NotStreamable, "normalise"),
        ("frozen", {"axes": {"x": 1}}, pulsenn.NotStreamable, "fixed"),
        ("smooth", {"axes": {"z": 1}}, pulsenn.InputError, '"z"'),
        ("smooth", {"axes": {"x": -4}}, pulsenn.InputError, "axis -4"),
        ("smooth", {"axes": {"x": 3}}, pulsenn.InputError, "axis 3"),
        ("smooth", {"max_chunk": -1}, pulsenn.InputError, "max_chunk"),
        ("total", {"state": {"sum_in": 1}}, pulsenn.InputError, "name an output"),
        ("scale", {}, pulsenn.InputError, r'axes=\{"x": 1\}'),
    ],
)
def test_stream_errors_name_the_cause(
    models: dict[str, Path],
    name: str,
    options: dict[str, Any],
    error: type[pulsenn.Error],
    pattern: str,
) -> None:
    assert issubclass(error, pulsenn.Error)
    with pytest.raises(error, match=pattern):
        pulsenn.load(models[name]).stream(**options)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scale", [1.5, 0.75])
def test_resizing_by_a_fraction_streams(mode: str, scale: float) -> None:
    graph = parse_model(f"""(float[2,1,T] x) => (float[2,1,U] y)
        <float[3] scales = {{1, 1, {scale}}}> {{
        y = Resize<mode = "{mode}">(x, "", scales)
    }}""")
    stream = pulsenn.load(graph.SerializeToString()).stream()
    for length in range(2, 12):
        parts = [stream.push({"x": X[..., index : index + 1]})["y"] for index in range(length)]
        expected: Any = ReferenceEvaluator(graph).run(None, {"x": X[..., :length]})
        assert_allclose(np.concatenate([*parts, stream.finish()["y"]], 2), expected[0], atol=1e-4)
        stream.reset()
