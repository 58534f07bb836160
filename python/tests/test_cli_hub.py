"""`hf:` models, against a mock Hub on 127.0.0.1."""

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from conftest import Cli, parse_model

MODEL = parse_model("(float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString()
MODEL_PATH = "/owner/repo/resolve/main/m.onnx"
RUN_LINE = "run hf:owner/repo/m.onnx -i [1,2]"


@dataclass
class Response:
    body: bytes = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    # After the body, hold the connection open until the client closes it.
    stalls: bool = False


class MockHub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.responses: dict[str, Response] = {}
        # The Authorization header of each request.
        self.authorizations: list[str | None] = []


class RequestHandler(BaseHTTPRequestHandler):
    server: MockHub

    def do_GET(self) -> None:
        self.server.authorizations.append(self.headers.get("Authorization"))
        response = self.server.responses.get(self.path, Response(status=404))
        if response.status:
            self.send_response(response.status)
            headers = {"Content-Length": str(len(response.body)), **response.headers}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)
        if response.stalls:
            self.rfile.read()

    def log_message(self, *arguments: Any) -> None:
        pass


@contextlib.contextmanager
def start_hub() -> Iterator[MockHub]:
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(program: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockHub]:
    """Requests `program` so that it is built before HOME changes."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "XDG_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with start_hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


def assert_model_runs(cli: Cli) -> None:
    assert cli.run_json(RUN_LINE)["outputs"][0]["values"] == [-1, -2]


def test_model_is_downloaded_with_its_weights_and_cached(cli: Cli, hub: MockHub) -> None:
    model = parse_model("(float[3] x) => (float[3] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(3, np.float32), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, size_threshold=0, location="w 1")
    for name in ("m.onnx", "w 1"):
        path = f"/owner/repo/resolve/main/onnx/{name}".replace(" ", "%20")
        hub.responses[path] = Response(Path(name).read_bytes())
    for _ in range(2):
        report = cli.run_json("run hf:owner/repo/onnx/m.onnx -i [1,2,3]")
        assert report["outputs"][0]["values"] == [2, 3, 4] and len(hub.authorizations) == 2
    missing = cli.run("inspect hf:owner/repo/absent.onnx")
    assert missing.returncode == 1 and b"404" in missing.stderr
    assert cli.run("inspect hf:owner/repo/../m.onnx").returncode == 2


def test_downloaded_model_can_be_compressed(cli: Cli, hub: MockHub) -> None:
    model = parse_model("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w"))
    hub.responses[MODEL_PATH] = Response(model.SerializeToString())
    report = cli.run_json("compress hf:owner/repo/m.onnx -o small.onnx --weights f16")
    assert Path("small.onnx").stat().st_size == report["bytes_after"] < 0.6 * report["bytes_before"]


@pytest.mark.parametrize(
    ("variable", "hub_cache", "download_directory"),
    [
        ("UNRELATED", "home/.cache/huggingface/hub", "home/.cache/huggingface/pulsenn"),
        ("XDG_CACHE_HOME", "custom/huggingface/hub", "custom/huggingface/pulsenn"),
        ("HF_HOME", "custom/hub", "custom/pulsenn"),
        ("HF_HUB_CACHE", "custom", "custom/pulsenn"),
    ],
)
def test_cache_location_follows_the_environment(
    cli: Cli,
    hub: MockHub,
    monkeypatch: pytest.MonkeyPatch,
    variable: str,
    hub_cache: str,
    download_directory: str,
) -> None:
    monkeypatch.setenv(variable, str(Path("custom").absolute()))
    hub.responses[MODEL_PATH] = Response(MODEL)
    assert_model_runs(cli)
    Path(download_directory, "owner/repo/m.onnx").unlink()
    for name, contents in [("refs/main", b"abc"), ("snapshots/abc/m.onnx", MODEL)]:
        path = Path(hub_cache, "models--owner--repo", name)
        path.parent.mkdir(parents=True)
        path.write_bytes(contents)
    assert_model_runs(cli)
    assert len(hub.authorizations) == 1


def test_offline_mode_uses_only_the_cache(
    cli: Cli, hub: MockHub, monkeypatch: pytest.MonkeyPatch
) -> None:
    hub.responses[MODEL_PATH] = Response(MODEL)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    cli.assert_fails(RUN_LINE, 1, "HF_HUB_OFFLINE")
    assert hub.authorizations == []
    for value in ("0", "true"):
        monkeypatch.setenv("HF_HUB_OFFLINE", value)
        assert_model_runs(cli)
    assert len(hub.authorizations) == 1


def test_token_follows_only_same_origin_redirects(
    cli: Cli, hub: MockHub, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HF_TOKEN", "dummy")
    with start_hub() as cdn:
        hub.responses[MODEL_PATH] = Response(status=307, headers={"Location": "/moved?a=b"})
        hub.responses["/moved?a=b"] = Response(status=302, headers={"Location": f"{cdn.url}/a"})
        cdn.responses["/a"] = Response(status=302, headers={"Location": "/b"})
        cdn.responses["/b"] = Response(MODEL)
        assert_model_runs(cli)
    assert hub.authorizations == ["Bearer dummy"] * 2 and cdn.authorizations == [None] * 2


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response(b"Sign in", headers={"Content-Type": "text/html; charset=utf-8"}), "HTML"),
        (Response(b"\n<!DOCTYPE html>"), "HTML"),
        (Response(b'{"error": "unavailable"}'), "JSON"),
        (Response(MODEL[:20], headers={"Content-Length": "99"}), "cannot download"),
        (Response(MODEL[:20], headers={"Content-Length": "99"}, stalls=True), "timeout"),
        (Response(status=0, stalls=True), "timeout"),
        (Response(status=401), "HF_TOKEN"),
        (Response(status=302, headers={"Location": MODEL_PATH}), "redirects"),
    ],
)
def test_bad_response_is_reported_and_not_cached(
    cli: Cli, hub: MockHub, monkeypatch: pytest.MonkeyPatch, response: Response, cause: str
) -> None:
    hub.responses[MODEL_PATH] = response
    with monkeypatch.context() as patch:
        if response.stalls:
            patch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
        result = cli.run(RUN_LINE)
    assert result.returncode == 1 and cause in result.stderr.decode()
    assert not any(path.is_file() for path in Path().rglob("*"))
    hub.responses[MODEL_PATH] = Response(MODEL)
    assert_model_runs(cli)
