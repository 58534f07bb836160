"""Random operators in control-flow bodies, and loops with zero iterations."""

from typing import Any

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from numpy.typing import NDArray

import pulsenn

HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
CONSTANTS = """<int64 count = {16}, int64 four = {4}, int64 zero = {0}, bool always = {1},
    float low = {-1e9}, int64[1] one = {1}, int64[1] three = {3}>"""
STEP = "noise = RandomNormalLike<seed = 1.0>(state) next = Add(state, noise)"


def serialize_model(graph: str) -> bytes:
    return bytes(onnx.parser.parse_model(f"{HEADER} test {graph}").SerializeToString())


def format_loop(operands: str, nodes: str, suffix: str = "") -> str:
    """A `Loop` with one state. `suffix` separates its names from those of an inner loop."""
    return f"""Loop({operands}) <body = step (int64 i{suffix}, bool go{suffix},
        float[N] state{suffix}) => (bool again{suffix}, float[N] next{suffix}) {{ {nodes} }}>"""


CONTINUE = "again = Identity(go)"
INNER_LOOP = format_loop("four, always, state_outer", f"{STEP} {CONTINUE}")
# Each adds 16 standard normal samples to each element of `x`.
RANDOM_WALKS = {
    "scan primitive": format_loop("count, always, x", f"{STEP} {CONTINUE}"),
    "condition on data": format_loop(
        "count, always, x", f"{STEP} least = ReduceMin<keepdims = 0>(next) again = Less(low, least)"
    ),
    "unrolled": format_loop(
        '"", always, x',
        f"{STEP} last = Constant<value_int = 15>() again = Less(i, last)",
    ),
    "nested": format_loop(
        "four, always, x", f"next_outer = {INNER_LOOP} again_outer = Identity(go_outer)", "_outer"
    ),
    "branch in a loop": format_loop(
        "count, always, x",
        f"""{CONTINUE} total = ReduceSum<keepdims = 0>(state) origin = Sub(total, total)
        is_negative = Less(total, origin)
        noise = If(is_negative) <
            then_branch = a () => (float[N] p) {{ p = RandomNormalLike<seed = 1.0>(x) }},
            else_branch = b () => (float[N] q) {{ q = RandomNormalLike<seed = 2.0>(x) }}>
        next = Add(state, noise)""",
    ),
    "Scan": f"""Scan(x, ticks) <num_scan_inputs = 1,
        body = step (float[N] state, int64 tick) => (float[N] next) {{ {STEP} }}>""",
}


@pytest.mark.parametrize("name", RANDOM_WALKS)
def test_each_iteration_and_run_gets_new_random_numbers(name: str) -> None:
    nodes = f"ticks = Range(zero, count, unit) y = {RANDOM_WALKS[name]}"
    constants = CONSTANTS.replace("<", "<int64 unit = {1}, ")
    data = serialize_model(f"(float[N] x) => (float[N] y) {constants} {{ {nodes} }}")
    model, feed = pulsenn.load(data), {"x": np.zeros(2000, np.float32)}
    first, second = model.run(feed)["y"], model.run(feed)["y"]
    # Repeated numbers would give a deviation of 8 or more.
    assert abs(first.std() - 4) < 0.3 and abs(second.std() - 4) < 0.3
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    np.testing.assert_array_equal(pulsenn.load(data).run(feed)["y"], first)


def test_a_runtime_branch_gets_new_random_numbers() -> None:
    model = pulsenn.load(
        serialize_model(
            """(float x) => (float[8] y) <float zero = {0}> {
                is_negative = Less(x, zero)
                y = If(is_negative) <
                    then_branch = a () => (float[8] p) {
                        p = RandomUniform<shape = [8], low = -2.0, high = -1.0>() },
                    else_branch = b () => (float[8] q) { q = RandomUniform<shape = [8]>() }>
            }"""
        )
    )
    for x, low in [(-1, -2), (1, 0)]:
        first, second = (model.run({"x": np.array(x, np.float32)})["y"] for _ in range(2))
        assert (low <= first).all() and (first <= low + 1).all()
        assert not np.array_equal(first, second)


def test_a_stream_rejects_random_numbers_for_each_frame() -> None:
    model = pulsenn.load(
        serialize_model(
            """(float[T,2] x) => (float[T,2] y) {
                y = Scan(x) <num_scan_inputs = 1, body = step (float[2] frame) => (float[2] out) {
                    noise = RandomNormalLike(frame) out = Add(frame, noise) }>
            }"""
        )
    )
    with pytest.raises(pulsenn.NotStreamable, match="random"):
        model.stream()


def test_the_limit_on_random_numbers_counts_all_iterations() -> None:
    loop = format_loop("many, always, x", f"{STEP} {CONTINUE}")
    constants = "<int64 many = {10000}, bool always = {1}>"
    model = pulsenn.load(
        serialize_model(f"(float[N] x) => (float[N] y) {constants} {{ y = {loop} }}")
    )
    with pytest.raises(pulsenn.Error, match="limit"):
        model.run({"x": np.zeros(1 << 20, np.float32)})


SLICES = {
    "state": ("out = Neg(state)", "float[2] out"),
    "frame": ("out = Gather(x, i)", "float[2] out"),
    "window": (
        "start = Reshape(i, one) end = Add(start, three) out = Slice(x, start, end)",
        "float[3,2] out",
    ),
    "data-dependent shape": ("out = NonZero(state)", "int64[1,K] out"),
}


@pytest.mark.parametrize("name", SLICES)
@pytest.mark.parametrize("operands", ['"", flag', "count, flag", "length, always", 'length, ""'])
def test_a_loop_with_zero_iterations(operands: str, name: str) -> None:
    nodes, declaration = SLICES[name]
    dtype = declaration.split("[")[0]
    data = serialize_model(
        f"""(float[T,2] x, float[2] initial, bool flag) => (float[2] last, {dtype}[] y)
        {CONSTANTS} {{
            shape = Shape(x) length = Gather(shape, zero)
            last, y = Loop({operands}, initial) <body = step (int64 i, bool go, float[2] state)
                => (bool again, float[2] next, {declaration}) {{
                    again = Identity(go) next = Add(state, state) {nodes} }}>
        }}"""
    )
    feed: dict[str, NDArray[Any]] = {
        "x": np.zeros((0, 2), np.float32),
        "initial": np.array([1, 2], np.float32),
        "flag": np.array(False),
    }
    actual, expected = (
        engine.InferenceSession(data).run(None, feed) for engine in (pulsenn, onnxruntime)
    )
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_output, expected_output, strict=True)
