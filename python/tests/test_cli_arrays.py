"""The CLI on files that NumPy writes and reads."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from conftest import Cli, parse_model
from numpy.testing import assert_array_equal

# Long enough to be read and written in several blocks.
X = np.random.default_rng(0).integers(-99, 99, (1, 2, 70_001)).astype(np.float32)
COMMANDS = ["run {}", "stream {} --chunk 999"]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_npy_in_any_order(cli: Cli, command: str, order: Any, dtype: str) -> None:
    np.save("entrée 1.npy", np.asarray(X, dtype, order=order))
    cli.run_json(command.format("stereo") + " -i 'entrée 1.npy' -o 'sortie 1.npy'")
    assert_array_equal(np.load("sortie 1.npy"), -X, strict=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_time_in_the_middle_of_a_column_major_array(cli: Cli, command: str) -> None:
    onnx.save(parse_model("(int16[2,3,T,5] x) => (int16[2,3,T,5] y) { y = Neg(x) }"), "model.onnx")
    x = X.ravel()[:135_000].reshape(2, 3, -1, 5).astype(np.int16)
    np.save("x.npy", np.asfortranarray(x))
    cli.run_json(command.format("model.onnx") + " -i x.npy -o y.npy")
    assert_array_equal(np.load("y.npy"), -x, strict=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_an_empty_signal(cli: Cli, command: str) -> None:
    np.save("x.npy", X[..., :0])
    cli.run_json(command.format("stereo") + " -i x.npy -o y.npy")
    assert_array_equal(np.load("y.npy"), X[..., :0], strict=True)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_binds_inputs_by_name(cli: Cli, command: str, save: Any) -> None:
    save("in.npz", b=X[:, 0], a=X[:, 1])
    cli.run_json(command.format("add") + " -i in.npz -o out.npz")
    assert_array_equal(np.load("out.npz")["y"], X.sum(axis=1))


@pytest.mark.parametrize("line", ["run scale -i gain=0.5", "stream scale --constant gain=0.5"])
def test_several_outputs_and_a_literal(cli: Cli, line: str) -> None:
    x = X[:, 0, :50]
    np.save("x.npy", x)
    cli.run_json(f"{line} -i x=x.npy -o all.npz -o negated=n.npy")
    assert list(np.load("all.npz")) == ["y", "negated"]
    assert_array_equal(np.load("all.npz")["y"], x / 2)
    assert_array_equal(np.load("n.npy"), -x)


def test_small_results_are_printed(cli: Cli) -> None:
    assert cli.run_json("run lookup -i [2,0]")["outputs"][0]["values"] == [7, 5]
    assert b"y: float32[1, 2] = [7, 5]" in cli.run("run lookup -i [2,0]").stdout


def test_stateful_model_takes_one_call_per_row(cli: Cli) -> None:
    calls = X[0, 0, :20].reshape(5, 1, 4)
    np.save("x.npy", calls)
    cli.run_json("stream total -i x.npy --initial sum_in=[1,1,1,1] -o y.npy")
    assert_array_equal(np.load("y.npy"), -1 - calls.cumsum(axis=0))
    assert cli.run_json("check total")["streamed"]["errors"] == {"y": 0}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stream_needs_no_more_memory_for_a_longer_signal(cli: Cli) -> None:
    line = cli.build_argv("stream stereo -i - -o y.npy --chunk 4096")
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as child:
        assert child.stdin
        peaks = []
        for megabytes in (2, 32):
            child.stdin.write(bytes(megabytes << 20))
            status = Path(f"/proc/{child.pid}/status").read_text()
            peaks.append(int(status.split("VmHWM:")[1].split()[0]))
    assert child.returncode == 0 and np.load("y.npy").nbytes == 34 << 20
    assert peaks[1] - peaks[0] < 1024, "kilobytes"


@pytest.mark.parametrize(
    ("line", "status", "substrings"),
    [
        ("run double", 2, ['"x"', "missing"]),
        ("run double -i z=x.npy", 2, ['"z"', '["x"]']),
        ("run double -i x.npy -i x.npy", 2, ["twice"]),
        ("run add -i x.npy", 2, ["NAME=x.npy"]),
        ("run double -i absent.npy", 1, ["absent.npy"]),
        ("run double -i .", 2, ["directory"]),
        ("run double -i cut.npy -o y.npy", 1, ["cut.npy", "cut off"]),
        ("run double -i huge.npy", 1, ["huge.npy", "cut off"]),
        ("run double -i text.npy", 1, ["not an .npy"]),
        ("run double -i text.npz", 1, ["not an .npz"]),
        ("run double -i objects.npy", 1, ["not real numbers"]),
        ("run double -i wide.npy -o y.npy", 2, ["float32[1, frames, 3]", "float64[1, 4, 3]"]),
        ("stream double -i wide.npy -o y.npy", 2, ["float32", "float64"]),
        ("stream stereo -i x.npy -o y.npy", 2, ["float32[1, 2, frames]"]),
        ("run lookup -i [0.5]", 2, ["int64"]),
        ("run lookup -i [[0],[1,2]]", 2, ["int64"]),
        ("run double -i x.npy -o x.npy", 2, ["overwrite"]),
        ("stream double -i x.npy -o link.npy", 2, ["overwrite"]),
        ("run double -i x.npy -o y.txt", 2, [".npz"]),
        ("run double -i x.npy -o z=y.npy", 2, ['"z"', '["y"]']),
        ("run double -i x.npy -o y.npy -o ./y.npy", 2, ["twice"]),
        ("run double -i x.npy -o absent/y.npy", 1, ["absent/y.npy"]),
        ("run double -i x.npy -o y.wav", 2, ["--rate"]),
        ("run scale -i x=[1] -i gain=1 -o y.npy", 2, ["NAME=y.npy"]),
        ("stream lookup -i late.npy -o wide.npy", 1, ["pick"]),
        ("stream softmax -i x.npy", 1, ["normalise"]),
        ("stream frozen -i x.npy", 1, ["fixed"]),
        ("stream scale -i x.npy", 2, ["--constant"]),
        ("stream total -i late.npy", 2, ["indexes the calls"]),
        ("run unknown -i x.npy", 1, ["Frobnicate", "Twiddle"]),
        ("bench double --dim U=3", 2, ['"U"']),
        ("bench double --whole --dim frames=268435456", 2, ["limit"]),
        ("bench double --paced", 2, ["--frame-rate"]),
    ],
)
def test_errors_have_a_status_and_a_cause(
    cli: Cli, line: str, status: int, substrings: list[str]
) -> None:
    x = np.ones((1, 4, 3), np.float32)
    np.save("x.npy", x)
    np.save("wide.npy", x.astype(np.float64))
    np.save("late.npy", np.array([[0, 1, 2, 3]]))
    np.save("objects.npy", np.array([None]))
    os.link("x.npy", "link.npy")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    with open("huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**40, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    for name in ("text.npy", "text.npz"):
        Path(name).write_text("1, 2, 3\n")
    cli.assert_fails(line, status, *substrings)


def test_a_model_that_cannot_stream_is_still_inspected_checked_and_timed(cli: Cli) -> None:
    report = cli.run_json("inspect softmax")
    assert not report["streams"] and "normalise" in report["reason"]
    report = cli.run_json("check softmax")
    assert report["passed"] and "normalise" in report["streamed"]["skipped"]
    assert cli.run_json("bench softmax --dim T=9 --seconds 0.01")["shapes"] == [[1, 9]]


def test_check_names_the_first_node_that_rounds(cli: Cli) -> None:
    # Only the long sum is inexact, so only it can depend on the order and width of additions.
    graph = """(float[1,64,512] x, float[512,8] w) => (float[1,64,8] y) {
        [first] a = Neg(x) [second] b = Abs(a) [product] c = MatMul(b, w)
        [third] d = Abs(c) [last] y = Neg(d)
    }"""
    onnx.save(parse_model(graph), "model.onnx")
    result = cli.run("check model.onnx --tolerance 1e-12")
    assert result.returncode == 1
    assert b'different, first at node "product" (MatMul)' in result.stdout


def test_control_characters_in_names_are_escaped(cli: Cli) -> None:
    model = parse_model("(float[1,T] x) => (float[1,T] y) { y = Neg(x) }")
    name = "\x1b[2J\x9b\r"
    model.graph.input[0].name = model.graph.node[0].input[0] = f"x{name}"
    model.graph.output[0].name = model.graph.node[0].output[0] = f"y{name}"
    model.metadata_props.add(key=name, value=name)
    onnx.save(model, "model.onnx")
    profile = "bench --profile --seconds 0.01"
    for line in ("inspect", "inspect --json", "check", "run", "run -i [1]", profile):
        command, _, options = line.partition(" ")
        result = cli.run(f"{command} model.onnx {options}")
        text = (result.stdout + result.stderr).decode()
        assert "[2J" in text and not set(text) & set("\x1b\x9b\r"), line
