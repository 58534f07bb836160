"""`compress`: its files are standard, match ONNX Runtime, and stay quantized in pulsenn."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from conftest import Cli
from numpy.typing import NDArray
from onnx import helper, numpy_helper

import pulsenn

Shapes = dict[str, tuple[int, ...]]

# The bits per weight, and a bound on a layer's error with normally distributed weights.
ENCODINGS = {
    "f16": (16, 4e-4),
    "int8": (8, 0.012),
    "int4": (4, 0.12),
    **{f"palette{bits}": (bits, 2.4 / 2**bits) for bits in range(4, 9)},
}
LAYERS: dict[str, tuple[str, Shapes]] = {
    "matmul": ("(float[3,200] x) => (float[3,192] y) { y = MatMul(x, w) }", {"w": (200, 192)}),
    "odd": ("(float[3,161] x) => (float[3,191] y) { y = MatMul(x, w) }", {"w": (161, 191)}),
    "left": ("(float[200,3] x) => (float[192,3] y) { y = MatMul(w, x) }", {"w": (192, 200)}),
    "gemm": (
        "(float[1,257] x) => (float[1,192] y) { y = Gemm<transB = 1>(x, w) }",
        {"w": (192, 257)},
    ),
    "conv": (
        "(float[1,64,9] x) => (float[1,128,9] y) { y = Conv<pads = [2, 2]>(x, w) }",
        {"w": (128, 64, 5)},
    ),
    "transposed": (
        "(float[1,96,9] x) => (float[1,96,20] y) { y = ConvTranspose<strides = [2]>(x, w) }",
        {"w": (96, 96, 4)},
    ),
    "gru": (
        """(float[4,1,96] x) => (float[4,2,1,128] y) {
            y = GRU<hidden_size = 128, direction = "bidirectional">(x, w, r)
        }""",
        {"w": (2, 384, 96), "r": (2, 384, 128)},
    ),
    "lstm": (
        "(float[4,1,96] x) => (float[4,1,1,128] y) { y = LSTM<hidden_size = 128>(x, w, r) }",
        {"w": (1, 512, 96), "r": (1, 512, 128)},
    ),
    "tied": (
        """(int64[5] x) => (float[5,320] y) {
            rows = Gather(w, x)
            transposed = Transpose(w)
            y = MatMul(rows, transposed)
        }""",
        {"w": (320, 128)},
    ),
    "loop": (
        """(float[200,1,192] x) => (float[200,1,192] y) {
            y = Scan(x) <num_scan_inputs = 1, body = step (float[1,192] a) => (float[1,192] b) {
                b = MatMul(a, w)
            }>
        }""",
        {"w": (192, 192)},
    ),
}


def build_model(graph: str, shapes: Shapes, opset: int = 11) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 6, opset_import: ["" : {opset}]> test {graph}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, dtype=np.float32) / 16
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def generate_feeds(model: onnx.ModelProto) -> dict[str, NDArray[Any]]:
    ty, rng = model.graph.input[0].type.tensor_type, np.random.default_rng(1)
    shape = [dim.dim_value for dim in ty.shape.dim]
    if ty.elem_type == onnx.TensorProto.INT64:
        return {"x": rng.integers(0, 100, shape)}
    return {"x": rng.standard_normal(shape, dtype=np.float32)}


def run_onnx_runtime(path: Path | str, feeds: dict[str, NDArray[Any]]) -> Any:
    return onnxruntime.InferenceSession(path).run(None, feeds)[0]


def relative_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compress_and_verify(
    model: onnx.ModelProto, directory: Path, weights: str, **options: Any
) -> Any:
    """Compresses to `small.onnx`, which must be valid and give the same results in both engines."""
    source, target, feeds = (
        directory / "model.onnx",
        directory / "small.onnx",
        generate_feeds(model),
    )
    if not source.exists():
        onnx.save(model, source)
    report = pulsenn.compress(source, target, weights=weights, sample=feeds, **options)
    onnx.checker.check_model(target, full_check=True)
    expected = run_onnx_runtime(target, feeds)
    assert relative_error(pulsenn.load(target).run(feeds)["y"], expected) < 1e-5
    assert report.errors["y"] == pytest.approx(
        relative_error(expected, run_onnx_runtime(source, feeds)), rel=0.02
    )
    return report


def assert_weights_stay_quantized(cli: Cli, path: str, kind: str) -> None:
    """Asserts that every GEMM dequantizes its own weights, and no other step reads them."""
    steps = cli.run_json(f"bench {path} --profile --seconds 0.01")["steps"]
    gemm_kernels = [step["kernel"] for step in steps if step["flops"] > 20000]
    assert gemm_kernels and all(f"of {kind}" in kernel for kernel in gemm_kernels), steps
    assert not any(step["reference"] or step["node"] in ("w", "r") for step in steps), steps


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("layer", LAYERS)
def test_layers(cli: Cli, tmp_path: Path, layer: str, encoding: str) -> None:
    (bits, error), (graph, shapes) = ENCODINGS[encoding], LAYERS[layer]
    report = compress_and_verify(build_model(graph, shapes), tmp_path, encoding)
    assert report.errors["y"] < error * (1.5 if layer in ("gru", "lstm", "tied") else 1)
    assert [weight[:2] for weight in report.weights] == [(name, encoding) for name in shapes]
    assert report.bytes_after == (tmp_path / "small.onnx").stat().st_size
    assert report.bytes_after < report.bytes_before * (bits + 0.8) / 32 + 6000
    if layer == "loop":  # A profile shows a loop as one step, and a dequantization as another.
        steps = cli.run_json("bench small.onnx --profile --seconds 0.01")["steps"]
        assert [step["kernel"].split()[0] for step in steps] == ["load", "scan"]
    else:
        assert_weights_stay_quantized(
            cli, "small.onnx", "palette" if "palette" in encoding else encoding
        )


@pytest.mark.parametrize("encoding", ["int8", "int4", "palette5"])
@pytest.mark.parametrize("taps", [3, 4])
def test_transposed_taps_need_not_fill_every_phase(
    cli: Cli, tmp_path: Path, encoding: str, taps: int
) -> None:
    graph = f"""(float[1,96,9] x) => (float[1,96,{24 + taps}] y) {{
        y = ConvTranspose<strides = [3]>(x, w)
    }}"""
    compress_and_verify(build_model(graph, {"w": (96, 96, taps)}), tmp_path, encoding)
    steps = cli.run_json("bench small.onnx --profile --seconds 0.01")["steps"]
    assert len(steps) <= 3, steps


def test_int4_tensors_of_other_tools_stay_quantized(cli: Cli) -> None:
    graph = """(float[3,256] x) => (float[3,192] y) {
        w = DequantizeLinear<axis = 0, block_size = 32>(codes, scales)
        y = MatMul(x, w)
    }"""
    model = build_model(graph, {"scales": (8, 192)}, opset=21)
    packed = np.random.default_rng(2).bytes(256 * 96)
    qdata = helper.make_tensor("codes", onnx.TensorProto.INT4, [256, 192], packed, raw=True)
    model.graph.initializer.append(qdata)
    onnx.save(model, "other.onnx")
    assert_weights_stay_quantized(cli, "other.onnx", "int4")


def test_old_model_keeps_its_opset(tmp_path: Path) -> None:
    model = build_model(*LAYERS["odd"], opset=7)
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [161, 191]))
    compress_and_verify(model, tmp_path, "palette7")
    result = onnx.load(tmp_path / "small.onnx")
    assert result.opset_import == model.opset_import
    assert [port.name for port in result.graph.input] == ["x"]


def test_unrelated_fields_are_preserved(tmp_path: Path) -> None:
    graph = """(float[3,64] x) => (float[3,64] y) <bool yes = {1}> {
        h = MatMul(x, kept)
        narrow_9 = MatMul(h, added)
        total = ReduceMean(added)
        y = If(yes) <
            then_branch = a () => (float[3,64] t) {
                w = Constant<value = float {0}>()
                t = MatMul(narrow_9, w)
            },
            else_branch = b () => (float[3,64] e) { e = Add(x, total) }
        >
    }"""
    model = build_model(graph, {"kept": (64, 64), "added": (64, 64), "w": (64, 64)})
    constant = model.graph.node[-1].attribute[0].g.node[0]
    constant.attribute[0].t.CopyFrom(model.graph.initializer.pop())
    model.doc_string, model.graph.node[0].doc_string = "about the model", "about a node"
    helper.set_model_props(model, {"sample_rate": "16000"})
    # Fields 999 and 998 are a string and four bytes that no version of ONNX has.
    for message in model, model.graph, model.graph.node[1], model.graph.node[-1].attribute[0].g:
        message.MergeFromString(b"\xba\x3e\x06future\xb5\x3e1234")
    report = compress_and_verify(model, tmp_path, "int4", keep=["kep"])
    assert [weight[:2] for weight in report.weights] == [("kept", "f32"), ("w", "int4")]

    result = onnx.load(tmp_path / "small.onnx")
    for file in model, result:
        branch = file.graph.node[-1].attribute[0].g
        del branch.node[:-1], branch.initializer[:], file.graph.initializer[3:]
    assert result == model
    assert (tmp_path / "small.onnx").read_bytes().count(b"future\xb5\x3e1234") == 4


@pytest.mark.parametrize("external", [False, True])
def test_external_data(tmp_path: Path, external: bool) -> None:
    graph = "(float[9,200] x) => (float[9,192] y) { h = MatMul(x, w) y = Add(h, bias) }"
    model = build_model(graph, {"w": (200, 192), "bias": (9, 192)})
    source, data = tmp_path / "model.onnx", tmp_path / "weights.bin"
    onnx.save(model, source, save_as_external_data=True, location=data.name)
    before = data.read_bytes()
    with pytest.raises(pulsenn.InputError, match="is an input"):
        pulsenn.compress(source, data, weights="int8")
    calls: list[tuple[int, int]] = []
    report = compress_and_verify(
        model, tmp_path, "int8", external_data=external, progress=lambda *x: calls.append(x)
    )
    assert calls == [(0, 38400), (38400, 38400)] and data.read_bytes() == before
    assert report.bytes_before == source.stat().st_size + len(before)
    assert report.data_file == (tmp_path / "small.onnx.data" if external else None)
    data.unlink()
    run_onnx_runtime(tmp_path / "small.onnx", generate_feeds(model))


def test_unsuitable_weights_use_a_fallback_encoding(tmp_path: Path) -> None:
    graph = """(float[1,256,9] x) => (float[1,64,3] y) {
        a = Conv<group = 256>(x, depthwise)
        b = Conv(a, few)
        y = Conv(b, thin)
    }"""
    shapes: Shapes = {"depthwise": (256, 1, 5), "few": (8, 256, 1), "thin": (64, 8, 3)}
    report = compress_and_verify(build_model(graph, shapes), tmp_path, "int4")
    assert [weight[1] for weight in report.weights] == ["f16", "int4", "int8"]

    for number, weights in [(np.nan, "int8"), (np.inf, "palette4"), (1e5, "f16")]:
        model = build_model(LAYERS["matmul"][0], {})
        tensor = numpy_helper.from_array(np.full((200, 192), number, np.float32), "w")
        model.graph.initializer.append(tensor)
        onnx.save(model, tmp_path / "odd.onnx")
        report = pulsenn.compress(tmp_path / "odd.onnx", tmp_path / "out.onnx", weights=weights)
        assert report.weights == [("w", "f32", 0.0)]
        assert onnx.load(tmp_path / "out.onnx") == model


def test_compress_subcommand(cli: Cli) -> None:
    model = build_model(*LAYERS["matmul"])
    onnx.save(model, "model.onnx")
    np.save("x.npy", generate_feeds(model)["x"])
    np.save("wrong.npy", np.zeros(3, np.float32))
    Path("link.onnx").symlink_to("model.onnx")
    line = "compress model.onnx --weights int8 -o"
    for output in "model.onnx", "link.onnx", "x.npy -i x.npy":
        cli.assert_fails(f"{line} {output}", 2, "would overwrite")
    cli.assert_fails(f"{line} missing/small.onnx", 1, "cannot write")
    cli.assert_fails(f"{line} small.onnx -i wrong.npy", 2, '"x"')
    cli.assert_fails(f"{line} small.onnx --keep typo", 2, "typo")
    cli.assert_fails(
        "compress model.onnx --weights palette3 -o small.onnx", 2, "palette4 to palette8"
    )
    cli.assert_fails("compress double --weights f16 -o small.onnx", 1, "nothing to compress")

    report = cli.run_json(f"{line} small.onnx -i x.npy")
    error = relative_error(
        run_onnx_runtime("small.onnx", generate_feeds(model)),
        run_onnx_runtime("model.onnx", generate_feeds(model)),
    )
    assert report["errors"]["y"] == pytest.approx(error, rel=0.01) and not report["made_up_inputs"]
    text = cli.run(f"{line} small.onnx").stdout.decode()
    assert all(substrings in text for substrings in ["% saved", "1 as int8", "synthetic"]), text
