"""With no arguments a stream is exact or refused, and a suggested call works."""

import re

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper

import pulsenn

CONSTANTS = """<int64 zero = {0}, int64[1] time = {0}, int64[1] one = {1}, int64[1] last = {-1},
    int64[1] end = {9223372036854775807}, int64[6] shift = {1, 0, 0, -1, 0, 0},
    int64[2] sizes = {1, 4}>"""
GRU = 'y, hn = GRU<hidden_size = 4{}>({}, w, r, "", "", h0)'
# Each has dependence along time that the ports h0 and hn do not carry.
STREAMABLE_BODIES = {
    "padding": "a = Pad(x, shift) b = Add(a, x) " + GRU.format("", "b"),
    "running sum": "a = CumSum(x, zero) " + GRU.format("", "a"),
    "second layer": "s = GRU<hidden_size = 4>(x, w, r) a = Squeeze(s, one) " + GRU.format("", "a"),
    "first frame": "f = Slice(x, time, one, time) a = Sub(x, f) " + GRU.format("", "a"),
    "window": """p = Slice(x, time, last, time) q = Slice(x, one, end, time) a = Sub(p, q)
        """
    + GRU.format("", "a"),
    "bounded length": "n = Constant<value_ints = [1000]>() a = Slice(x, one, n, time) "
    + GRU.format("", "a"),
    "stride": "two = Add(one, one) a = Slice(x, time, end, time, two) " + GRU.format("", "a"),
}
REFUSED_BODIES = {
    "reverse": GRU.format(', direction = "reverse"', "x"),
    "mean": "m = ReduceMean(x, time) a = Sub(x, m) " + GRU.format("", "a"),
    "softmax": "a = Softmax<axis = 0>(x) " + GRU.format("", "a"),
}
RECURRENT_PORTS = "(float[T,batch,4] x, float[1,batch,4] h0) => (float[] y, float[1,batch,4] hn)"


def load_model(ports: str, body: str) -> pulsenn.Model:
    text = f'<ir_version: 10, opset_import: ["" : 18]> g {ports} {CONSTANTS} {{ {body} }}'
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name in "wr":
        weights = rng.normal(0, 0.5, (1, 12, 4)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return pulsenn.load(model.SerializeToString())


@pytest.mark.parametrize("has_initial", [False, True])
@pytest.mark.parametrize("body", [*STREAMABLE_BODIES.values(), GRU.format("", "x")])
def test_stream_with_state_ports_equals_the_whole_run(body: str, has_initial: bool) -> None:
    model, rng = load_model(RECURRENT_PORTS, body), np.random.default_rng(1)
    x = rng.standard_normal((30, 2, 4), np.float32)
    h0 = rng.standard_normal((1, 2, 4), np.float32) * has_initial
    stream = model.stream(initial={"h0": h0}) if has_initial else model.stream()
    results = [stream.push({"x": chunk}) for chunk in np.split(x, 10)] + [stream.finish()]
    actual = np.concatenate([result["y"] for result in results if "y" in result])
    assert_allclose(actual, model.run({"x": x, "h0": h0})["y"], atol=1e-5)


def test_states_that_carry_all_history_keep_one_call_for_each_push() -> None:
    ports = "(float[T,2] x, float[1,2] cache_in) => (float[T,2] y, float[1,2] cache_out)"
    body = """joined = Concat<axis = 0>(cache_in, x) previous = Slice(joined, time, last, time)
        y = Sub(x, previous) cache_out = Slice(joined, last, end, time)"""
    for model in [load_model(ports, body), load_model(RECURRENT_PORTS, GRU.format("", "x"))]:
        assert model.stream().output_axes == {"y": None}


@pytest.mark.parametrize("name", REFUSED_BODIES)
def test_dependence_on_later_frames_is_refused_despite_state_ports(name: str) -> None:
    model = load_model(RECURRENT_PORTS, REFUSED_BODIES[name])
    with pytest.raises(pulsenn.NotStreamable, match=re.escape('state={"h0": "hn"}')):
        model.stream()


def test_conditioning_input_is_suggested_as_a_constant() -> None:
    ports = "(float[1,T] x, float[1,4] style) => (float[1,U] y, float[1,V] z)"
    body = "gain = ReduceSum(style) y = Mul(x, gain) z = {}(y)"
    model = load_model(ports, body.format("Neg"))
    with pytest.raises(pulsenn.InputError, match=re.escape('axes={"x": 1}, constants={"style"')):
        model.stream()
    stream = model.stream(axes={"x": 1}, constants={"style": np.ones((1, 4), np.float32)})
    assert stream.push({"x": np.array([[2]], np.float32)})["y"] == 8
    with pytest.raises(pulsenn.NotStreamable, match="Softmax"):
        load_model(ports, body.format("Softmax")).stream()


@pytest.mark.parametrize("past_name", ["P", "T"])
@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(
    "extra", ["Relu(x)", "NonZero(x)", 'Resize(present, "", "", sizes)'], ids=str
)
def test_growing_state_starts_empty(extra: str, has_mask: bool, past_name: str) -> None:
    mask_port, weighted = (", float[1,S] mask", "Concat<axis = 0>(present, mask)")
    ports = f"""(float[1,T] x, float[1,{past_name}] past {mask_port * has_mask})
        => (float[] mean, float[1,Q] present, float[] extra)"""
    body = f"""present = Concat<axis = 1>(past, x)
        values = {weighted if has_mask else "Abs(present)"}
        mean = ReduceMean(values) raw = {extra} extra = Cast<to = 1>(raw)"""
    stream = load_model(ports, body).stream(state={"past": "present"})
    for _ in range(2):
        for length in range(1, 4):
            chunks = {"x": np.array([[6]], np.float32), "mask": np.full((1, length), 6, np.float32)}
            assert stream.push(chunks if has_mask else {"x": chunks["x"]})["mean"] == 6
        stream.reset()


def test_state_grows_along_its_first_axis_where_shapes_depend_on_data():
    ports = "(float[T] x, float[P] past, float[S] mask) => (int64[] indices, float[Q] present)"
    body = """present = Concat<axis = 0>(past, x)
        row = Unsqueeze(present, time) mask_row = Unsqueeze(mask, time)
        rows = Concat<axis = 0>(row, mask_row) indices = NonZero(rows)"""
    stream = load_model(ports, body).stream(state={"past": "present"})
    chunks = {"x": np.float32([0, 5]), "mask": np.float32([0, 0])}
    assert stream.push(chunks)["indices"].tolist() == [[0], [1]]


def test_stream_is_built_although_a_silent_chunk_has_no_result():
    ports = "(float[3] x, float[3] h_in) => (int64[] first, float[3] h_out)"
    body = "h_out = Add(h_in, x) indices = NonZero(h_out) first = ArgMax<axis = 1>(indices)"
    assert load_model(ports, body).stream().push({"x": np.float32([0, 1, 1])})["first"] == 1
