"""Recurrent layers across frequency, with the time axis folded into their batch axis."""

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import parse_model

import pulsenn

# The operator with its attributes, its gate count, its direction count, and its optional inputs.
LAYERS = {
    "RNN": ("RNN<hidden_size = 3>", 1, 1, ""),
    "bidirectional RNN": (
        'RNN<hidden_size = 3, direction = "bidirectional", activations = ["Relu", "Tanh"]>',
        1,
        2,
        ', "", "", initial',
    ),
    "GRU": ("GRU<hidden_size = 3>", 3, 1, ""),
    "clipped GRU": ("GRU<hidden_size = 3, clip = 0.5>", 3, 1, ', "", "", initial'),
    "LSTM with peepholes": ("LSTM<hidden_size = 3>", 4, 1, ', "", "", "", "", peepholes'),
}


@pytest.mark.parametrize("bin_count", [2, 70])
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("name", LAYERS)
def test_the_stream_equals_the_whole_run(name: str, batch_size: int, bin_count: int) -> None:
    layer, gate_count, direction_count, optional_inputs = LAYERS[name]
    model = parse_model(
        f"""(float[{batch_size},T,{bin_count},2] x) => (float[] y, float[] last)
        <int64[3] folded = {{-1, {bin_count}, 2}}, int64[1] one = {{1}},
        int64[3] unfolded = {{{batch_size}, -1, {bin_count * direction_count * 3}}},
        int64[3] last_shape = {{{batch_size}, -1, {direction_count * 3}}}> {{
            rows = Reshape(x, folded)
            row_count = Shape<end = 1>(rows)
            state_shape = Concat<axis = 0>(one, row_count, one)
            initial = Expand(h0, state_shape)
            steps = Transpose<perm = [1, 0, 2]>(rows)
            states, final = {layer}(steps, w, r{optional_inputs})
            by_row = Transpose<perm = [2, 0, 1, 3]>(states)
            y = Reshape(by_row, unfolded)
            final_by_row = Transpose<perm = [1, 0, 2]>(final)
            last = Reshape(final_by_row, last_shape)
        }}"""
    )
    rng = np.random.default_rng(0)
    shapes = {"w": (gate_count * 3, 2), "r": (gate_count * 3, 3), "h0": (1, 3), "peepholes": (9,)}
    for key, shape in shapes.items():
        weights = rng.uniform(-0.5, 0.5, (direction_count, *shape)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, key))
    x = rng.standard_normal((batch_size, 9, bin_count, 2)).astype(np.float32)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    stream = pulsenn.load(model.SerializeToString()).stream()
    parts = [stream.push({"x": chunk}) for chunk in np.split(x, [1, 1, 4, 5], axis=1)]
    parts.append(stream.finish())
    for key, expected_output in zip(["y", "last"], expected, strict=True):
        actual = np.concatenate([part[key] for part in parts], axis=1)
        np.testing.assert_allclose(actual, expected_output, atol=1e-5)
