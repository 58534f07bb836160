"""Models with past and present ports, whose KV caches grow in place."""

from typing import Any

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose

import pulsenn

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0},
    int64[1] second = {1}, int64[1] third = {2}, int64[1] last = {-1}, int64[2] middle = {1, 2},
    float mask_value = {-1e30}, float zero_bias = {0},
    float[12] table = {1,2,3,4,5,6,7,8,9,10,11,12}>"""
PREFIX = """present = Concat<axis = 2>(past, x)
    before = Shape(past) past_len = Gather(before, two)
    after = Shape(present) all = Gather(after, two)
    keys = Transpose<perm = [0, 1, 3, 2]>(present) scores = MatMul(x, keys)"""
ATTEND = "weights = Softmax(masked) y = MatMul(weights, present)"
BODIES = {
    "positions": f"""{PREFIX} i = Range(past_len, all, one) j = Range(zero, all, one)
        rows = Unsqueeze(i, second) visible = LessOrEqual(j, rows)
        masked = Where(visible, scores, mask_value) {ATTEND}""",
    "padding mask": f"{PREFIX} bias = Unsqueeze(mask, middle) masked = Add(scores, bias) {ATTEND}",
    "joined mask": f"""{PREFIX} n = Shape<start = 2, end = 3>(x) p = Unsqueeze(past_len, first)
        past_shape = Concat<axis = 0>(n, p) square = Concat<axis = 0>(n, n)
        past_bias = Expand(zero_bias, past_shape) blocked = Expand(mask_value, square)
        upper = Trilu(blocked, one) bias = Concat<axis = 1>(past_bias, upper)
        masked = Add(scores, bias) {ATTEND}""",
    "no softmax": f"{PREFIX} a = Sigmoid(scores) b = Exp(present) y = MatMul(a, b)",
    "reductions": f"""{PREFIX} mean = ReduceMean(present, third) maximum = ReduceMax(present, third)
        newest = Gather<axis = 2>(present, last) y = Sum(x, mean, maximum, newest)""",
    "running sum": f"""{PREFIX} sums = CumSum(present, two) from = Unsqueeze(past_len, first)
        to = Unsqueeze(all, first) y = Slice(sums, from, to, third)""",
    "operator": """y, present, unused = Attention<is_causal = 1>(x, x, x, "", past, other)""",
    "grouped queries": """rows = Transpose<perm = [0, 2, 1, 3]>(x)
        flat = Constant<value_ints = [1, -1, 8]>()
        q = Reshape(rows, flat) size = Shape(mask) all = Gather(size, one) total = Cast<to = 6>(all)
        less = Sub(all, one) ends = Unsqueeze(less, first) lengths = Cast<to = 6>(ends)
        y, present, unused = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            q, q, q, past, other, lengths, total)""",
    # These depend on the cache's exact length, so each call needs its own program.
    "flattened": f"{PREFIX} rows = Flatten<axis = 1>(present) y = ReduceSum(rows)",
    "reversed": f"{PREFIX} sums = CumSum<reverse = 1>(present, two) y = ReduceMax(sums, third)",
}
POSITION_TABLE = f"""{PREFIX} from = Unsqueeze(past_len, first) to = Unsqueeze(all, first)
    rows = Slice(table, from, to) column = Unsqueeze(rows, second) y = Mul(x, column)"""
FRAME_BYTES = 2 * 4 * 4


def load_model(body: str, dtype: str = "float") -> tuple[pulsenn.Model, dict[str, str]]:
    state = {"past": "present"} | ({"other": "unused"} if "other" in body else {})
    inputs = [f"{dtype}[1,2,T,4] x", *(f"{dtype}[1,2,P,4] {name}" for name in state)]
    inputs += ["float[1,S] mask"] * ("(mask," in body or "(mask)" in body)
    outputs = [f"{dtype}[] {name}" for name in ["y", *state.values()]]
    text = f"""<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
        test ({", ".join(inputs)}) => ({", ".join(outputs)}) {CONSTANTS} {{ {body} }}"""
    return pulsenn.load(onnx.parser.parse_model(text).SerializeToString()), state


def assert_pushes_match_runs(
    model: pulsenn.Model, stream: Any, state: dict[str, str], past: Any, sizes: list[int]
) -> None:
    """Asserts that a push of each of `sizes` equals a run on the previous run's caches."""
    rng, caches = np.random.default_rng(0), dict.fromkeys(state, past)
    for size in sizes:
        chunks = {"x": rng.standard_normal((1, 2, size, 4)).astype(past.dtype)}
        if any(port.name == "mask" for port in model.inputs):
            chunks["mask"] = rng.standard_normal((1, caches["past"].shape[2] + size), np.float32)
        expected = model.run(chunks | caches)
        tolerance = 1e-4 if past.dtype == np.float32 else 1e-2
        assert_allclose(stream.push(chunks)["y"], expected["y"], rtol=tolerance, atol=tolerance)
        caches = {name: expected[output] for name, output in state.items()}


@pytest.mark.parametrize("past_len", [0, 3])
@pytest.mark.parametrize("name", BODIES)
def test_each_push_equals_a_call(name: str, past_len: int) -> None:
    model, state = load_model(BODIES[name])
    past = np.random.default_rng(1).standard_normal((1, 2, past_len, 4), np.float32)
    stream = model.stream(state=state, initial=dict.fromkeys(state, past))
    sizes = [5, 1, 1, 2, *[1] * 26, 40, 1]
    for _ in range(2):
        assert_pushes_match_runs(model, stream, state, past, sizes)
        frames = past_len + sum(sizes) if name == "flattened" else 128
        assert stream.state_bytes == frames * FRAME_BYTES * len(state)
        stream.reset()


def test_half_precision_caches() -> None:
    model, state = load_model(f"{PREFIX} masked = Identity(scores) {ATTEND}", "float16")
    past = np.ones((1, 2, 2, 4), np.float16)
    stream = model.stream(state=state, initial={"past": past})
    assert_pushes_match_runs(model, stream, state, past, [3, 1, 1])
    assert stream.state_bytes == 32 * FRAME_BYTES


def test_reset_clears_nan_and_clone_is_independent() -> None:
    model, state = load_model(BODIES["positions"])
    stream, empty = model.stream(state=state), np.zeros((1, 2, 0, 4), np.float32)
    for _ in range(9):
        stream.push({"x": np.full((1, 2, 1, 4), np.nan, np.float32)})
    clone = stream.clone()
    stream.reset()
    assert_pushes_match_runs(model, stream, state, empty, [1, 1, 1])
    assert np.isnan(clone.push({"x": np.ones((1, 2, 1, 4), np.float32)})["y"]).all()


def test_position_table_limits_the_stream_length() -> None:
    model, state = load_model(POSITION_TABLE)
    stream = model.stream(state=state)
    assert_pushes_match_runs(model, stream, state, np.zeros((1, 2, 0, 4), np.float32), [9, 1])
    with pytest.raises(pulsenn.InputError):
        stream.push({"x": np.ones((1, 2, 3, 4), np.float32)})
    assert stream.push({"x": np.ones((1, 2, 1, 4), np.float32)})["y"].max() == 11


def test_members_of_a_batch_decode_at_their_own_positions() -> None:
    model, state = load_model(BODIES["positions"])
    rng, batch = np.random.default_rng(0), model.stream(state=state).batch(3)
    separate_streams = [model.stream(state=state) for _ in range(3)]
    for step in range(50):
        sizes = {m: 2 + 3 * m if step == m else 1 for m in range(3) if step >= m and step != 9 + m}
        chunks = {m: {"x": rng.standard_normal((1, 2, n, 4), np.float32)} for m, n in sizes.items()}
        for member, ready in batch.push(chunks).items():
            assert isinstance(ready, dict)
            assert_allclose(
                ready["y"], separate_streams[member].push(chunks[member])["y"], atol=1e-5
            )
    assert batch.shared == 3
