"""Shared fixtures: small model files, and a runner for the CLI."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

import onnx
import onnx.parser
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

GRAPHS = {
    "double": "(float[1,frames,3] x) => (float[1,frames,3] y) { y = Add(x, x) }",
    "stereo": "(float[1,2,frames] x) => (float[1,2,frames] y) { y = Neg(x) }",
    "mono": "(float[1,T] x) => (float[1,T] y) { y = Identity(x) }",
    "scale": """(float[1,T] x, float gain) => (float[1,T] y, float[1,T] negated) {
        y = Mul(x, gain)
        negated = Neg(x)
    }""",
    "add": "(float[1,T] a, float[1,T] b) => (float[1,T] y) { y = Add(a, b) }",
    # y[t] = x[t - 1] + 2 x[t] + 3 x[t + 1]
    "smooth": """(float[batch,1,T] x) => (float[batch,1,T] y) <float[1,1,3] w = {1, 2, 3}> {
        [filter] y = Conv<pads = [1, 1]>(x, w)
    }""",
    "softmax": "(float[1,T] x) => (float[1,T] y) { [normalise] y = Softmax<axis = 1>(x) }",
    "frozen": "(float[1,8] x) => (float[1,8] y) { y = Neg(x) }",
    # A stateful model that computes a running sum.
    "total": """(float[1,4] x, float[1,4] sum_in) => (float[1,4] y, float[1,4] sum_out) {
        sum_out = Add(x, sum_in)
        y = Neg(sum_out)
    }""",
    "lookup": """(int64[1,T] i) => (float[1,T] y) <float[3] table = {5, 6, 7}> {
        [pick] y = Gather(table, i)
    }""",
    "unknown": "(float[1,T] x) => (float[1,T] y) { t = Frobnicate(x) y = Twiddle(t) }",
}


def parse_model(graph: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> test {graph}')


@pytest.fixture(scope="session")
def models(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    directory = tmp_path_factory.mktemp("modèles à essayer")
    for name, graph in GRAPHS.items():
        onnx.save(parse_model(graph), directory / f"{name}.onnx")
    return {name: directory / f"{name}.onnx" for name in GRAPHS}


class Cli:
    """Runs the CLI in the test's working directory."""

    def __init__(self, program: str, models: dict[str, Path]) -> None:
        self.program, self.models = program, models

    def build_argv(self, line: str) -> list[str]:
        """`line` is a subcommand, a key of `GRAPHS` or a model path, and options."""
        command, model, *options = shlex.split(line)
        return [self.program, command, str(self.models.get(model, model)), *options]

    def run(self, line: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(self.build_argv(line), input=stdin, capture_output=True, timeout=120)

    def run_json(self, line: str) -> Any:
        """Asserts that `line` succeeds, and returns its JSON report."""
        result = self.run(f"{line} --json")
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)

    def assert_fails(self, line: str, status: int, *substrings: str, stdin: bytes = b"") -> None:
        """Asserts that `line` exits with `status`, prints `substrings`, and changes no file."""
        files_before = {path: path.read_bytes() for path in Path().iterdir()}
        result = self.run(line, stdin)
        message = result.stderr.decode()
        assert result.returncode == status and all(x in message for x in substrings), message
        assert files_before == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.fixture(scope="session")
def program() -> str:
    # Including a test target selects the features of `cargo test`, so its build is reused.
    build = ["cargo", "build", "--bin", "pulsenn", "--test", "denoise", "--message-format", "json"]
    lines = subprocess.check_output(build, cwd=Path(__file__).parents[2]).splitlines()
    built = [message for message in map(json.loads, lines) if message.get("executable")]
    (path,) = (message["executable"] for message in built if message["target"]["kind"] == ["bin"])
    return str(path)


@pytest.fixture
def cli(
    program: str, models: dict[str, Path], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> Cli:
    monkeypatch.chdir(tmp_path)
    return Cli(program, models)
