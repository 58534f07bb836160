"""Loading a model and running it whole."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from conftest import parse_model
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

import pulsenn

ROOT = Path(__file__).parents[2]
X = np.arange(12, dtype=np.float32).reshape(1, 4, 3)


def test_ports_describe_the_file(models: dict[str, Path]) -> None:
    model = pulsenn.load(models["scale"])
    ports = [(port.name, port.dtype, port.shape) for port in model.inputs]
    assert ports == [("x", np.dtype("float32"), (1, "T")), ("gain", np.dtype("float32"), ())]
    assert [port.name for port in model.outputs] == ["y", "negated"]
    assert pulsenn.load(ROOT / "examples/denoise/model.onnx").metadata == {"sample_rate": "16000"}


def test_loads_from_a_path_a_string_or_bytes(models: dict[str, Path]) -> None:
    path = models["double"]
    for source in (path, str(path), path.read_bytes(), bytearray(path.read_bytes())):
        assert_array_equal(pulsenn.load(source).run({"x": X})["y"], 2 * X, strict=True)


def create_irregular_arrays() -> dict[str, NDArray[Any]]:
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    assert not unaligned.flags.aligned and not unaligned.flags.writeable
    return {
        "strided": np.repeat(X, 2, axis=1)[:, ::2],
        "reversed": X[:, ::-1],
        "broadcast": np.broadcast_to(X[:, :1], X.shape),
        "fortran": np.asfortranarray(X),
        "unaligned and read-only": unaligned,
        "swapped": X.astype(X.dtype.newbyteorder()),
        "empty": X[:, :0],
        "not finite": np.array([[[np.nan, np.inf, -np.inf]]], np.float32),
    }


@pytest.mark.parametrize("kind", create_irregular_arrays())
def test_result_is_independent_of_array_layout(models: dict[str, Path], kind: str) -> None:
    x = create_irregular_arrays()[kind]
    model, expected = pulsenn.load(models["double"]), 2 * x.astype(np.float32)
    assert_array_equal(model.run({"x": x})["y"], expected, strict=True)
    assert_array_equal(model.stream().push({"x": x})["y"], expected, strict=True)


def test_scalars_and_other_mappings(models: dict[str, Path]) -> None:
    model = pulsenn.load(models["scale"])
    for gain in (np.float32(3), np.array(3, np.float32)):
        outputs = model.run(MappingProxyType({"gain": gain, "x": X[:, 1]}))
        assert list(outputs) == ["y", "negated"]
        assert_array_equal(outputs["y"], 3 * X[:, 1])


TYPES: dict[str, Any] = {
    "float": np.float32,
    "double": np.float64,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "bool": np.bool_,
    **{f"{u}int{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}


@pytest.mark.parametrize("name", TYPES)
def test_every_element_type_passes_through(name: str) -> None:
    graph = parse_model(f"({name}[2,3] x) => ({name}[3,2] y) {{ y = Transpose(x) }}")
    x = np.arange(6).reshape(2, 3).astype(TYPES[name])
    y = pulsenn.load(graph.SerializeToString()).run({"x": x})["y"]
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, (3, 2), x.T.tobytes())


def test_results_own_their_memory(models: dict[str, Path]) -> None:
    model = pulsenn.load(models["double"])
    for call in (model.run, model.stream().push):
        first = call({"x": X})["y"]
        call({"x": -X})
        assert first.flags.owndata and first.flags.writeable
        assert_array_equal(first, 2 * X)


def test_threads_share_a_model(models: dict[str, Path]) -> None:
    model = pulsenn.load(models["double"])
    inputs = [np.full((1, 200_000 + n % 3, 3), n, np.float32) for n in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: model.run({"x": x})["y"], inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_array_equal(y, 2 * x)


@pytest.mark.parametrize(
    ("inputs", "substrings"),
    [
        ({}, ['"x"', "missing"]),
        ({"z": X}, ['"z"', '["x"]']),
        ({"x": X, "z": X}, ['"z"']),
        ({"x": X.astype(np.float64)}, ['"x"', "float32[1, frames, 3]", "float64"]),
        ({"x": X[0]}, ["float32[1, frames, 3]", "[4, 3]"]),
        ({"x": X[..., :2]}, ["float32[1, frames, 3]", "[1, 4, 2]"]),
        ({"x": X.astype(np.complex64)}, ['"x"', "complex64"]),
        ({"x": None}, ['"x"', "object"]),
        ({"x": [[1], [1, 2]]}, ['"x"', "not an array"]),
        ({0: X}, ["names"]),
        (X, ["dict", "ndarray"]),
    ],
)
def test_invalid_inputs_are_reported(
    models: dict[str, Path], inputs: Any, substrings: list[str]
) -> None:
    model = pulsenn.load(models["double"])
    stream = model.stream()
    for call in (model.run, stream.push):
        with pytest.raises(pulsenn.InputError) as caught:
            call(inputs)
        assert all(substring in str(caught.value) for substring in substrings), caught.value
        assert_array_equal(call({"x": X})["y"], 2 * X)


def test_inputs_must_agree_on_a_dim(models: dict[str, Path]) -> None:
    with pytest.raises(pulsenn.InputError, match='T is 3 in input "a", but 4 in input "b"'):
        pulsenn.load(models["add"]).run({"a": X[:, 0], "b": X[:, :, 0]})


def test_an_index_out_of_range_names_the_node(models: dict[str, Path]) -> None:
    with pytest.raises(pulsenn.Error, match="pick"):
        pulsenn.load(models["lookup"]).run({"i": [[0, 3]]})


def test_invalid_models_are_reported(models: dict[str, Path], tmp_path: Path) -> None:
    with pytest.raises(pulsenn.Invalid, match=r"absent\.onnx"):
        pulsenn.load(tmp_path / "absent.onnx")
    with pytest.raises(pulsenn.Invalid, match="LFS"):
        pulsenn.load(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(pulsenn.Unsupported, match=r"Frobnicate.*Twiddle"):
        pulsenn.load(models["unknown"])
    with pytest.raises(pulsenn.InputError, match="path or bytes"):
        pulsenn.load(3)  # type: ignore[arg-type]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"threads": 0}, pulsenn.InputError),
        ({"precision": "f8"}, pulsenn.InputError),
        ({"device": "tpu"}, pulsenn.InputError),
    ],
)
def test_options_are_never_ignored(
    models: dict[str, Path], options: dict[str, Any], error: type[pulsenn.Error]
) -> None:
    with pytest.raises(error, match=next(iter(options))):
        pulsenn.load(models["double"], **options)


def test_the_readme_example_runs(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(ROOT)
    (code,) = re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)
    variables: dict[str, Any] = {}
    exec(code, variables)
    assert variables["clean"].shape == (1, 16000)
