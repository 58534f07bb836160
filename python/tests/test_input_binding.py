"""Inputs that ONNX Runtime accepts: reused dim names, and values for initializers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import pulsenn

SCALING = """(float[t,2] x, float[2] gain, float[n] bias) => (float[t,2] y)
    <float[2] gain = {2, 3}, float[1] bias = {0}> { scaled = Mul(x, gain) y = Add(scaled, bias) }"""
ONES = np.ones((1, 2), np.float32)


def serialize_graph(graph: str) -> bytes:
    text = f'<ir_version: 10, opset_import: ["" : 18]> g {graph}'
    return bytes(onnx.parser.parse_model(text).SerializeToString())


def test_initializer_that_is_also_an_input_is_a_default() -> None:
    model = pulsenn.load(serialize_graph(SCALING))
    assert [port.name for port in model.inputs] == ["x"]
    assert [port.name for port in model.optional_inputs] == ["gain", "bias"]
    gain, bias = np.array([5, 7], np.float32), np.array([10, 20], np.float32)
    for inputs, expected in [
        ({}, [2, 3]),
        ({"gain": gain}, [5, 7]),
        ({"bias": bias}, [12, 23]),
        ({"bias": bias, "gain": gain + 1}, [16, 28]),
        ({}, [2, 3]),
    ]:
        assert_array_equal(model.run(inputs | {"x": ONES})["y"], [expected])
        assert_array_equal(model.stream(constants=inputs).push({"x": ONES})["y"], [expected])
    with pytest.raises(pulsenn.InputError, match='"gain" must be float32'):
        model.run({"x": ONES, "gain": np.array([1, 2, 3], np.float32)})
    with pytest.raises(pulsenn.InputError, match='"gian" is not one of'):
        model.run({"x": ONES, "gian": gain})


def test_command_line_overrides_an_initializer(tmp_path: Path) -> None:
    (tmp_path / "model.onnx").write_bytes(serialize_graph(SCALING))
    arguments = ["run", "model.onnx", "-i", "x=[[1,1]]", "-i", "gain=[5,7]", "-o", "y.npy"]
    subprocess.run([sys.executable, "-m", "pulsenn", *arguments], cwd=tmp_path, check=True)
    assert_array_equal(np.load(tmp_path / "y.npy"), [[5, 7]])


@pytest.mark.parametrize("tail", ["y = Identity(joined)", "y = Unique(joined)"])
def test_one_dim_name_may_have_two_sizes(tail: str) -> None:
    graph = f"(float[n] a, float[n] b) => (float[] y) {{ joined = Concat<axis = 0>(a, b) {tail} }}"
    model, values = pulsenn.load(serialize_graph(graph)), np.arange(6, dtype=np.float32)
    for index in [3, 2, 5, 3]:
        assert_array_equal(model.run({"a": values[:index], "b": values[index:]})["y"], values)


def test_constant_may_share_the_name_of_the_streamed_length() -> None:
    graph = "(float[n,2] x, float[n,2] memory) => (float[] y) { y = Gemm<transB = 1>(x, memory) }"
    memory = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
    stream = pulsenn.load(serialize_graph(graph)).stream(constants={"memory": memory})
    assert_array_equal(stream.push({"x": ONES})["y"], [[3, 7, 11]])


def test_float64_epsilon_of_a_decomposed_normalization_is_not_rounded():
    graph = """(double[4] x) => (double[4] y) <double epsilon = {0.1}> {
        squares = Mul(x, x) mean = ReduceMean(squares) shifted = Add(mean, epsilon)
        root = Sqrt(shifted) y = Div(x, root) }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> g {graph}')
    model.graph.initializer[0].double_data[0] = 0.1
    x = np.float64([0.1, 0.2, 0.3, 0.4])
    actual = pulsenn.load(model.SerializeToString()).run({"x": x})["y"]
    np.testing.assert_allclose(actual, x / np.sqrt(np.mean(x * x) + 0.1), rtol=1e-14)
