"""Compatibility with external interfaces: ONNX Runtime's calls, pickles, buffers and DLPack."""

import array
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from conftest import parse_model

import pulsenn


def test_inference_session_supports_the_onnx_runtime_api(models: dict[str, Path]) -> None:
    options = pulsenn.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = pulsenn.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = pulsenn.InferenceSession(models["scale"], options, providers=["CPUExecutionProvider"])
    first = session.get_inputs()[0]
    assert (first.name, first.type, first.shape) == ("x", "tensor(float)", [1, "T"])
    assert [output.name for output in session.get_outputs()] == ["y", "negated"]
    feed = {"x": [[1.0, 2.0]], "gain": np.array(3, np.float32)}
    assert [y.tolist() for y in session.run(None, feed)] == [[[3, 6]], [[-1, -2]]]
    assert [y.tolist() for y in session.run(["negated"], feed)] == [[[-1, -2]]]
    with pytest.raises(pulsenn.InputError, match="nope"):
        session.run(["nope"], feed)


def test_a_pickle_needs_no_file(models: dict[str, Path], tmp_path: Path) -> None:
    path = Path(shutil.copy(models["double"], tmp_path / "model.onnx"))
    loaded = [pulsenn.load(path, threads=2), pulsenn.load(bytearray(path.read_bytes()))]
    pickles = [pickle.dumps(model) for model in loaded]
    path.unlink()
    x = np.ones((1, 2, 3), np.float32)
    assert all((pickle.loads(data).run({"x": x})["y"] == 2).all() for data in pickles)
    with pytest.raises(pulsenn.Invalid, match="changed or removed"):
        pickle.dumps(loaded[0])


def test_a_pickle_finds_external_weights(tmp_path: Path) -> None:
    model = parse_model("(float[3] x) => (float[3] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, np.float32), "w"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    copy = pickle.loads(pickle.dumps(pulsenn.load(tmp_path / "m.onnx")))
    assert copy.run({"x": np.ones(3, np.float32)})["y"].tolist() == [2, 2, 2]


class OnlyDlpack:
    def __init__(self, values: Any) -> None:
        self.values = values

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.values.__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return self.values.__dlpack_device__()


def test_buffers_and_dlpack_are_inputs() -> None:
    negate_model = pulsenn.load(
        parse_model("(float[T] x) => (float[T] y) { y = Neg(x) }").SerializeToString()
    )
    values = np.array([1, 2], np.float32)
    others: list[Any] = [array.array("f", values), values.data, OnlyDlpack(values)]
    for value in others:
        assert negate_model.run({"x": value})["y"].tolist() == [-1, -2]
    cast_model = parse_model(
        "(uint8[T] x) => (float[T] y) { y = Cast<to = 1>(x) }"
    ).SerializeToString()
    assert pulsenn.load(cast_model).run({"x": b"\x01\xff"})["y"].tolist() == [1, 255]


def test_package_includes_the_cli(models: dict[str, Path]) -> None:
    command = [sys.executable, "-m", "pulsenn", "run", str(models["mono"]), "-i"]
    assert "[1, 2]" in subprocess.check_output([*command, "[1,2]"], text=True)
    assert subprocess.run([*command, "x=[[[1]]]"], capture_output=True).returncode == 2


def test_pickle_depends_on_file_contents_and_not_on_time_stamps(tmp_path: Path) -> None:
    path = tmp_path / "model.onnx"

    def write_model(weight: float) -> None:
        model = parse_model("(float[1] x) => (float[?] y) { y = Mul(x, w) }")
        weights = np.full(1 << 19, weight, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, path)
        os.utime(path, (1, 1))

    write_model(2)
    loaded = pulsenn.load(path)
    path.touch()
    assert (pickle.loads(pickle.dumps(loaded)).run({"x": np.float32([1])})["y"] == 2).all()
    write_model(3)
    with pytest.raises(pulsenn.Invalid, match="changed or removed"):
        pickle.dumps(loaded)
