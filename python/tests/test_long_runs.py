"""`run` gives the result of one pass, on both sides of the size from which it runs in chunks."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import pulsenn

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] axis0 = {0}, int64[1] axis1 = {1},
    int64[1] limit = {40000}, int64[4] before = {0, 0, 0, 0}, int64[1] no_pad = {0},
    int64[6] history = {0, 3, 0, 0, 0, 0}, int64[1] minus_three = {-3}, float fill = {-1e9}>"""
CAUSAL_MASK = """shape = Shape(x) length = Gather(shape, one) positions = Range(zero, length, one)
    rows = Unsqueeze(positions, axis1) columns = Unsqueeze(positions, axis0)
    causal = LessOrEqual(columns, rows) keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)"""
ATTEND = "masked = Where(visible, biased, fill) weights = Softmax(masked) y = MatMul(weights, x)"
FRAMEWISE_BODIES = {
    "history": "p = Pad(x, history) s = Slice(p, axis0, minus_three, axis1) y = Mul(s, other)",
    "crop": "s = Slice(x, axis0, limit, axis1) y = Tanh(s)",
    "pad to a length": """length = Shape<start = 1, end = 2>(x) missing = Sub(limit, length)
        pads = Concat<axis = 0>(before, missing, no_pad) p = Pad(x, pads) y = Tanh(p)""",
    "maximum over time": "s = Sub(x, other) y = ReduceMax(s, axis1)",
}
ATTENTION_BODIES = {
    "fully masked rows": f"""{CAUSAL_MASK} late = Greater(columns, one) visible = And(causal, late)
        biased = Identity(scores) {ATTEND}""",
    "padding mask": f"""{CAUSAL_MASK} first = Gather<axis = 2>(x, zero) nothing = Sub(first, first)
        flags = Greater(first, nothing) visible = And(causal, flags) biased = Identity(scores)
        {ATTEND}""",
    "linear bias": f"""{CAUSAL_MASK} distance = Sub(columns, rows) bias = Cast<to = 1>(distance)
        biased = Add(scores, bias) visible = Identity(causal) {ATTEND}""",
}


def assert_runs_match(body: str, shapes: list[tuple[int, int]]) -> None:
    text = f"""<ir_version: 10, opset_import: ["" : 18]>
        g (float[1,t,64] x, float[1,u,64] other) => (float[] y) {CONSTANTS} {{ {body} }}"""
    data = onnx.parser.parse_model(text).SerializeToString()
    model, session = pulsenn.load(data), onnxruntime.InferenceSession(data)
    rng = np.random.default_rng(0)
    for length, other_length in shapes:
        inputs = {
            name: rng.normal(0, 0.3, (1, size, 64)).astype(np.float32)
            for name, size in [("x", length), ("other", other_length)]
        }
        inputs["x"][0, :3, 0] = -1
        expected = session.run(None, inputs)[0]
        for _ in range(2):
            assert_allclose(model.run(inputs)["y"], expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", FRAMEWISE_BODIES)
def test_framewise_result_is_independent_of_chunking(name: str) -> None:
    # A value of 8,192 frames has 2 MiB. A length of 1 broadcasts.
    shapes = [(100, 100), (8192, 8192), (8193, 8193), (20001, 20001), (20001, 1), (100, 1)]
    assert_runs_match(FRAMEWISE_BODIES[name], shapes)


@pytest.mark.parametrize("name", ATTENTION_BODIES)
def test_attention_result_is_independent_of_length(name: str) -> None:
    assert_runs_match(ATTENTION_BODIES[name], [(300, 300), (2200, 2200)])
