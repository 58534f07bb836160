"""Irregular models run and invalid ones are rejected, in Python and in a memory-limited CLI."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import Cli, parse_model
from numpy.testing import assert_array_equal

import pulsenn

X = np.array([1, 2], np.float32)
MODEL = Path("m.onnx")
ModelWriter = Callable[[], object]


def build_model(nodes: str, weights: str = "", output: str = "float[2]") -> onnx.ModelProto:
    initializers = f"<{weights}>" if weights else ""
    return parse_model(f"(float[2] x) => ({output} y) {initializers} {{ {nodes} }}")


def create_graph_writer(nodes: str, weights: str = "", output: str = "float[2]") -> ModelWriter:
    return lambda: onnx.save(build_model(nodes, weights, output), MODEL)


def create_bytes_writer(data: bytes) -> ModelWriter:
    return lambda: MODEL.write_bytes(data)


def write_external_model(location: str, stored: int = 8) -> None:
    """Adds weights that are the end of the `stored` bytes of `w.bin`."""
    model = build_model("y = Add(x, w)")
    tensor = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location=1)
    tensor.external_data.add(key="location", value=location)
    MODEL.write_bytes(model.SerializeToString())
    with Path("w.bin").open("wb") as file:
        file.seek(max(stored - 8, 0))
        file.write(X.tobytes()[:stored])


def write_symlinked_model() -> None:
    """Both files are links to blobs, as in a Hugging Face cache."""
    write_external_model("w.bin")
    Path("blobs").mkdir()
    for index, name in enumerate(["m.onnx", "w.bin"]):
        Path(name).symlink_to(shutil.move(name, f"blobs/{index}"))


def write_stale_types_model() -> None:
    model = build_model("h = Identity(x) y = Add(h, x)", output="int64[7, 7]")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", 7, ["floor(W/2) + 1"]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "?"
    onnx.save(model, MODEL)


def write_unsorted_model() -> None:
    model = build_model("y = Identity(h) h = Add(x, w)", "float[2] w = {1, 2}")
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [2]))
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    onnx.save(model, MODEL)


def write_misshapen_model() -> None:
    model = build_model("y = Add(x, w)", "float[2] w = {1, 2}")
    model.graph.initializer[0].dims[0] = 1 << 30
    onnx.save(model, MODEL)


def write_nested_model() -> None:
    nodes = "y = Neg(x)"
    for _ in range(30):
        branch = f"b () => (float[2] y) {{ {nodes} }}"
        nodes = f"y = If(go) <then_branch = {branch}, else_branch = b () => (float[2] x) {{}}>"
    onnx.save(build_model(nodes, "bool go = {1}"), MODEL)


IRREGULAR_MODELS: dict[str, ModelWriter] = {
    "stale types": write_stale_types_model,
    "unsorted": write_unsorted_model,
    "external": lambda: write_external_model("w.bin"),
    "cached": write_symlinked_model,
    "constant output": create_graph_writer("y = Constant<value_floats = [2.0, 4.0]>()"),
}
BODY = "<body = b (int64 i, bool c, float[2] a) => (bool c, float[2] n) { n = Neg(a) }>"
INVALID_MODELS: dict[str, tuple[ModelWriter, list[str]]] = {
    "pointer": (
        create_bytes_writer(b"version https://git-lfs.github.com/spec/v1\n"),
        ["Git LFS pointer"],
    ),
    "page": (create_bytes_writer(b"<!DOCTYPE html>" + b"<p>" * 50_000), ["HTML page"]),
    "checkpoint": (create_bytes_writer(b"PK\3\4" + bytes(100_000)), ["PyTorch"]),
    "safetensors": (create_bytes_writer(b"\2\0\0\0\0\0\0\0{}"), ["safetensors"]),
    "empty": (create_bytes_writer(b""), ["empty"]),
    "cut": (create_bytes_writer(build_model("y = Neg(x)").SerializeToString()[:30]), ["cut off"]),
    "operators": (
        create_graph_writer("h = Spin(x) y = my.Turn(h)"),
        ["Spin (ai.onnx, opset 19)", "Turn (my"],
    ),
    "attribute": (
        create_graph_writer('[odd] y = Pad<mode = "fold">(x, p)', "int64[2] p = {1, 1}"),
        ["odd", "mode"],
    ),
    "missing data": (lambda: write_external_model("gone.bin"), ["gone.bin"]),
    "short data": (lambda: write_external_model("w.bin", 4), ["w.bin", "too short"]),
    "outside data": (lambda: write_external_model("../w.bin"), ["../w.bin", "outside"]),
    "cycle": (create_graph_writer("[loop] y = Neg(h) h = Neg(y)"), ["loop", "cycle"]),
    "missing value": (create_graph_writer("y = Neg(ghost)"), ["ghost"]),
    "misshapen": (write_misshapen_model, ['tensor "w"', "8 are stored"]),
    "gather": (
        create_graph_writer("i = Cast<to = 7>(x) [pick] y = Gather(x, i)"),
        ["pick", "index 2"],
    ),
    "scatter": (
        create_graph_writer("i = Cast<to = 7>(x) [put] y = ScatterElements(x, i, x)"),
        ["put", "index 2"],
    ),
    "division": (
        create_graph_writer("i = Cast<to = 7>(x) z = Sub(i, i) [by] y = Div(i, z)"),
        ["by", "zero"],
    ),
    "elements": (
        create_graph_writer("y = Expand(x, s)", "int64[2] s = {9000000000, 2}"),
        ["limit"],
    ),
    "arena": (create_graph_writer("y = Expand(x, s)", "int64[3] s = {40000, 40000, 2}"), ["limit"]),
    "noise": (create_graph_writer("y = RandomNormal<shape = [2000000000]>()"), ["limit"]),
    "search": (
        create_graph_writer("h = ConstantOfShape(s) y = NonZero(h)", "int64[1] s = {4000000000}"),
        ["limit"],
    ),
    "nesting": (write_nested_model, ["limit"]),
    "iterations": (
        create_graph_writer(f'y = Loop(n, "", x) {BODY}', "int64 n = {1000000000000}"),
        ["limit"],
    ),
    "endless": (create_graph_writer(f'y = Loop("", go, x) {BODY}', "bool go = {1}"), ["limit"]),
}


def run_with_memory_limit(cli: Cli) -> subprocess.CompletedProcess[str]:
    np.save("x.npy", X)
    set_limit = f"ulimit -v {1 << 20};" if sys.platform == "linux" else ""
    command = [
        "sh",
        "-c",
        f'{set_limit} exec "$@"',
        "sh",
        *cli.build_argv("run m.onnx -i x.npy -o y.npy"),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def assert_rejected(result: subprocess.CompletedProcess[str], substrings: list[str]) -> None:
    assert result.returncode == 1 and all(substring in result.stderr for substring in substrings), (
        result.stderr
    )
    assert not Path("y.npy").exists()


@pytest.mark.parametrize("name", IRREGULAR_MODELS)
def test_irregular_models_run(cli: Cli, name: str) -> None:
    IRREGULAR_MODELS[name]()
    assert_array_equal(pulsenn.load(MODEL).run({"x": X})["y"], 2 * X)
    assert run_with_memory_limit(cli).returncode == 0
    assert_array_equal(np.load("y.npy"), 2 * X)


@pytest.mark.parametrize("name", INVALID_MODELS)
def test_invalid_models_are_rejected_with_the_cause(cli: Cli, name: str) -> None:
    write_model, substrings = INVALID_MODELS[name]
    write_model()
    assert_rejected(run_with_memory_limit(cli), substrings)
    with pytest.raises(pulsenn.Error) as caught:
        pulsenn.load(MODEL).run({"x": X})
    assert all(substring in str(caught.value) for substring in substrings), caught.value


@pytest.mark.skipif(sys.platform != "linux", reason="other systems ignore the limit")
@pytest.mark.parametrize("shape", ["1, 300000000, 2", "20000, 20000, 2"])
def test_allocation_failure_is_an_error(cli: Cli, shape: str) -> None:
    create_graph_writer("y = Expand(x, s)", f"int64[3] s = {{{shape}}}")()
    assert_rejected(run_with_memory_limit(cli), ["MiB of memory"])


def test_weights_beyond_four_gigabytes_into_a_file(cli: Cli) -> None:
    write_external_model("w.bin", (1 << 32) + 8)
    model = onnx.load(MODEL, load_external_data=False)
    model.graph.initializer[-1].external_data.add(key="offset", value=str(1 << 32))
    MODEL.write_bytes(model.SerializeToString())
    assert_array_equal(pulsenn.load(MODEL).run({"x": X})["y"], 2 * X)
