"""Models whose shapes depend on data, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import parse_model
from numpy.typing import NDArray

import pulsenn

GRAPHS = {
    "detector": """(float[1,4,N] x) => (float[K,4] y, float[K] s)
        <float[5,4,1] w = {1,0,0,0, 0,1,0,0, 0,0,1,0, 0,0,0,1, 1,1,1,1}, int64[1] zero = {0},
         int64[1] four = {4}, int64[1] five = {5}, int64[1] one = {1}, int64[1] max_boxes = {20},
         int64 column = {2}, float overlap = {0.3}, float floor = {2.5}> {
        h = Conv(x, w)
        corners = Slice(h, zero, four, one)
        boxes = Transpose<perm = [0, 2, 1]>(corners)
        scores = Slice(h, four, five, one)
        chosen = NonMaxSuppression(boxes, scores, max_boxes, overlap, floor)
        all = Gather<axis = 1>(chosen, column)
        kept = Slice(all, zero, four)
        rows = Squeeze(boxes, zero)
        y = Gather(rows, kept)
        line = Squeeze(scores)
        s = Gather(line, kept)
    }""",
    "branch": """(float[1,4,N] x) => (float[] y) <float zero = {0}> {
        h = Tanh(x)
        total = ReduceSum<keepdims = 0>(h)
        positive = Greater(total, zero)
        y = If(positive) <
            then_branch = a () => (float[] t) { t = Concat<axis = 2>(h, x) },
            else_branch = b () => (float[] e) {
                large = Greater(h, zero)
                indices = NonZero(large)
                e = Cast<to = 1>(indices)
            }
        >
    }""",
    "while": """(float[1,4,N] x) => (float[] y, float[] totals)
        <float limit = {300}, bool go = {1}> {
        h = Abs(x)
        y, totals = Loop("", go, h) <body = step (int64 i, bool c, float[] a)
            => (bool more, float[] b, float total) {
            b = Concat<axis = 1>(a, h)
            total = ReduceSum<keepdims = 0>(b)
            more = Less(total, limit)
        }>
    }""",
    "count": """(float[1,4,N] x) => (float[] y) <bool go = {1}, float two = {2}> {
        peak = ReduceMax<keepdims = 0>(x)
        twice = Mul(peak, two)
        n = Cast<to = 7>(twice)
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[] a) => (bool d, float[] b) {
            d = Identity(c)
            b = Sin(a)
        }>
    }""",
    "steps": """(float[1,4,N] x) => (float[] y) <float step = {0.37}> {
        low = ReduceMin<keepdims = 0>(x)
        high = ReduceMax<keepdims = 0>(x)
        y = Range(low, high, step)
    }""",
}


@pytest.mark.parametrize("name", GRAPHS)
def test_data_dependent_shapes_match_onnx_runtime(name: str) -> None:
    file = parse_model(GRAPHS[name]).SerializeToString()
    model, session = pulsenn.load(file), onnxruntime.InferenceSession(file)
    rng, shapes = np.random.default_rng(0), set()
    for length in [9, 30, 9, 2, 30, 14, 9, 2, 5, 30, 3, 9]:
        feeds = {"x": rng.standard_normal((1, 4, length), dtype=np.float32)}
        actual_outputs, expected_outputs = model.run(feeds), session.run(None, feeds)
        for actual, expected in zip(actual_outputs.values(), expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
        shapes.add(expected_outputs[0].shape)
    assert len(shapes) > 2


def test_seed_reproduces_the_sequence_of_calls() -> None:
    def run_twice(graph: onnx.ModelProto) -> list[NDArray[np.float32]]:
        model = pulsenn.load(graph.SerializeToString())
        return [model.run({"x": np.zeros(4000, np.float32)})["y"] for _ in range(2)]

    graph = "(float[N] x) => (float[N] y) {{ y = RandomNormalLike<scale = 2.0{}>(x) }}"
    seeded, unseeded = parse_model(graph.format(", seed = 3.0")), parse_model(graph.format(""))
    first, second = run_twice(seeded)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert abs(second.mean()) < 0.2 and abs(second.std() - 2) < 0.2
    np.testing.assert_array_equal(run_twice(seeded), [first, second])
    assert not np.array_equal(run_twice(unseeded)[0], run_twice(unseeded)[0])
