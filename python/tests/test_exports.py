"""Graphs as exporters write them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from conftest import parse_model
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

import pulsenn

EXPORTS = Path(__file__).parent / "exports"

# As tf2onnx writes Keras layers: channels last between transposes, int32 sizes and SAME padding.
CHANNELS_LAST = """(float[unk__1, unk__2, unk__3, 3] x) => (float[unk__4, unk__5, 2] y) {
    first = Transpose<perm = [0, 3, 1, 2]>(x)
    conv = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(first, filters)
    last = Transpose<perm = [0, 2, 3, 1]>(conv)
    biased = Add(last, bias)
    low = Constant<value_float = 0.0>()
    high = Constant<value_float = 6.0>()
    active = Clip(biased, low, high)
    again = Transpose<perm = [0, 3, 1, 2]>(active)
    deep = Conv<group = 4, pads = [1, 1, 1, 1]>(again, depthwise)
    scales = Constant<value_floats = [1.0, 1.0, 2.0, 2.0]>()
    both = Concat<axis = 1>(deep, again)
    large = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(
        both, "", scales)
    pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [0, 0, 1, 1]>(large)
    back = Transpose<perm = [0, 2, 3, 1]>(pooled)
    sizes = Shape(back)
    narrow = Cast<to = 6>(sizes)
    zero = Constant<value_ints = [0]>()
    one = Constant<value_ints = [1]>()
    batch = Slice(narrow, zero, one)
    rest = Constant<value = int32[2] {-1, 8}>()
    packed = Concat<axis = 0>(batch, rest)
    wide = Cast<to = 7>(packed)
    rows = Reshape(back, wide)
    y = MatMul(rows, dense)
}"""


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["vision", "text", "speech"])
def test_pytorch_exports_match_pytorch(name: str, exporter: str) -> None:
    model, arrays = (
        pulsenn.load(EXPORTS / f"{name}.{exporter}.onnx"),
        np.load(EXPORTS / "arrays.npz"),
    )
    # The newer exporter freezes a recurrent layer's length in the file.
    for length in [11] if (name, exporter) == ("speech", "dynamo") else [6, 11]:
        y = model.run({"x": arrays[f"{name} x {length}"]})["y"]
        assert_allclose(y, arrays[f"{name} y {length}"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("chunk", [1, 2, 5])
@pytest.mark.parametrize("file", ["filters.torchscript", "filters.dynamo", "windows.dynamo"])
def test_streamed_pytorch_exports_match_pytorch(file: str, chunk: int) -> None:
    model, arrays = pulsenn.load(EXPORTS / f"{file}.onnx"), np.load(EXPORTS / "arrays.npz")
    for length in [6, 11]:
        x, y = (arrays[f"{file.split('.')[0]} {port} {length}"] for port in "xy")
        stream = model.stream()
        parts = [stream.push({"x": x[:, i : i + chunk]})["y"] for i in range(0, length, chunk)]
        assert sum(part.shape[1] for part in parts) > 0
        assert_allclose(np.concatenate([*parts, stream.finish()["y"]], 1), y, rtol=1e-4, atol=1e-5)


def test_channels_last_between_transposes() -> None:
    rng, proto = np.random.default_rng(0), parse_model(CHANNELS_LAST)
    shapes = {"filters": (4, 3, 3, 3), "bias": (4,), "depthwise": (4, 1, 3, 3), "dense": (8, 2)}
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, np.float32)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    model = pulsenn.load(proto.SerializeToString())
    for size in [(1, 8, 8, 3), (2, 7, 10, 3)]:
        x = rng.standard_normal(size, np.float32)
        (expected,) = np.asarray(ReferenceEvaluator(proto).run(None, {"x": x}))
        assert_allclose(model.run({"x": x})["y"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits"), [("UINT8", 8), ("UINT8", 4), ("UINT8", 2), ("UINT4", 4), ("INT4", 4)]
)
def test_gather_block_quantized_matches_onnx_runtime(
    kind: str, bits: int, has_zero_points: bool
) -> None:
    proto = parse_model(f"""(int64[2,3] indices) => (float[2,3,48] y) {{
        y = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>(
            qdata, indices, scales{", zeros" * has_zero_points})
    }}""")
    proto.opset_import.add(domain="com.microsoft", version=1)
    rng, packed = np.random.default_rng(0), 8 // bits if kind == "UINT8" else 1
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    tables = {"scales": rng.standard_normal((5, 3), np.float32)}
    for name, count in [("qdata", 48), ("zeros", 3)][: 1 + has_zero_points]:
        tables[name] = rng.integers(0, 256, (5, -(-count // packed))).astype(dtype)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in tables.items())
    file, feed = proto.SerializeToString(), {"indices": np.array([[0, 4, 1], [-2, 2, 4]])}
    (expected,) = onnxruntime.InferenceSession(file).run(None, feed)
    assert_allclose(pulsenn.load(file).run(feed)["y"], expected, rtol=1e-6)
